"""What a derived tensor's sources held, and the test on each call that they still do.

A tensor's version misses writes through `.data`, NumPy and pointers, so bytes are compared.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eagertrace.graph.ir.memory import extent, strided_copy
from eagertrace.graph.ir.types import reads_as_stored
from eagertrace.ops.private.torch_tensors import read_pointer, version_of

MOST_COMPARED = 1 << 16  # Bytes. Nothing that is derived from a larger tensor is kept.
_SAMPLES, _SAMPLE_BYTES = 4, 64
_OWNED = "_eagertrace_owned"


def own(tensor: Tensor) -> None:
    """Note that a graph has made this constant for itself, as it does with int8 weights.

    Of those, the version and a few samples are enough, so they may be packed whatever their size.
    """
    if tensor.dtype is torch.int8 and not tensor.is_inference():
        setattr(tensor, _OWNED, True)


def is_plain(tensor: Tensor) -> bool:
    is_own_class = type(tensor) in (Tensor, torch.nn.Parameter)
    return is_own_class and tensor.is_cpu and reads_as_stored(tensor)


def can_follow(tensor: Tensor) -> bool:
    """Whether checking it on each call is cheap."""
    return is_plain(tensor) and (extent(tensor) <= MOST_COMPARED or hasattr(tensor, _OWNED))


class Snapshot(NamedTuple):
    source: Tensor
    values: Tensor  # To derive from.
    pointer: int
    version: int | None  # If it is only sampled.
    windows: list[Any]  # On the source's memory, which they keep alive.
    contents: list[bytes]


def snapshot(source: Tensor) -> Snapshot:
    """Another thread may be writing, so both the result and the test go by one private copy."""
    held = source.detach()
    size = extent(held)
    if held.untyped_storage().nbytes() < size:
        raise RuntimeError("the memory of a weight has been released")
    if size <= MOST_COMPARED:
        values, version, pieces = strided_copy(held), None, [(0, size)]
    else:
        # Torch counts a write once it is over, so one that is under way shows on a later call.
        values, version = held, version_of(source)
        starts = range(0, size - _SAMPLE_BYTES + 1, (size - _SAMPLE_BYTES) // (_SAMPLES - 1))
        pieces = [(start, _SAMPLE_BYTES) for start in starts]
    windows = [_window(held, *piece) for piece in pieces]
    contents = [bytes(_window(values, *piece)) for piece in pieces]
    return Snapshot(source, values, read_pointer(held), version, windows, contents)


def _window(tensor: Tensor, start: int, size: int) -> Any:
    window = (ctypes.c_char * size).from_address(read_pointer(tensor) + start)
    window.owner = tensor  # type: ignore[attr-defined]
    return window


class SnapshotCheck:
    """Tests many snapshots at once, with no Python loop over them."""

    def __init__(self, snapshots: Iterable[Snapshot]) -> None:
        # Several tensors may have been derived from one state of a source.
        distinct = {(id(s.source), s.pointer, s.version, *s.contents): s for s in snapshots}
        every = distinct.values()
        self._sources = [each.source for each in every]
        self._pointers = [each.pointer for each in every]
        self._sampled = [each.source for each in every if each.version is not None]
        self._versions = [each.version for each in every if each.version is not None]
        self._windows = [window for each in every for window in each.windows]
        self._contents = [content for each in every for content in each.contents]

    def holds(self) -> bool:
        if list(map(read_pointer, self._sources)) != self._pointers:
            return False
        if self._sampled and list(map(version_of, self._sampled)) != self._versions:
            return False
        return all(map(bytes.startswith, self._contents, self._windows))  # A memcmp for each.

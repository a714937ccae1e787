"""A graph's tensors in a file: each stored once, with its layout and what it shares kept."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from eagertrace.graph.formats.files import FormatError
from eagertrace.graph.formats.schema import NAMED, field, integers, shown, torch_name
from eagertrace.graph.ir.memory import dense_strides, extent
from eagertrace.ops.private.torch_tensors import storage_id


def order_of(shape: Sequence[int], strides: Sequence[int]) -> dict[str, Any]:
    """The entry that says how the dimensions lie in memory, unless that is row-major."""
    order = sorted(range(len(shape)), key=lambda dim: (-strides[dim], shape[dim] == 1, dim))
    is_plain = tuple(strides) == strides_of(shape, {}) or 0 in strides
    return {} if is_plain else {"order": order}


def strides_of(shape: Sequence[int], record: Any) -> tuple[int, ...]:
    """Strides without gaps, for dimensions in a record's order."""
    order = integers(record, "order", list(range(len(shape))))
    if sorted(order) != list(range(len(shape))):
        raise FormatError(f"{order} is not an order of {len(shape)} dimensions")
    strides = dense_strides([max(size, 1) for size in shape], order)
    if any(stride >= 2**63 for stride in strides):
        raise FormatError(f"the shape {list(shape)} is too large")
    return strides


def store(named: Sequence[tuple[str, Tensor]]) -> tuple[dict[str, Tensor], dict[int, Any]]:
    """What to write, by key; and by each tensor's id, the record that leads back to it."""
    stored: dict[str, Tensor] = {}
    records: dict[int, Any] = {}
    for group in _overlapping(named):
        name, first = group[0]
        key = name.encode(errors="replace").decode()  # The header is UTF-8.
        while key in stored or key == "__metadata__":
            key += "_"
        if len(group) == 1 and extent(first) >= first.nbytes:
            plain = first.detach().resolve_conj().resolve_neg()
            stored[key] = plain.cpu().contiguous()
            records[id(first)] = {"tensor": key, **order_of(first.shape, first.stride())}
            continue
        if any(t.dtype != first.dtype or t.is_conj() or t.is_neg() for _, t in group):
            names = " and ".join(name for name, _ in group)
            raise FormatError(f"{names} read the same memory in different ways.")
        start, end = _span(first)[0], max(_span(tensor)[1] for _, tensor in group)
        stored[key] = first.detach().as_strided([(end - start) // first.itemsize], [1]).cpu()
        for _, tensor in group:
            offset = tensor.storage_offset() - first.storage_offset()
            window = {"shape": [*tensor.shape], "strides": [*tensor.stride()], "offset": offset}
            records[id(tensor)] = {"tensor": key, "window": window}
    return stored, records


def _span(tensor: Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset()) * tensor.itemsize
    return start, start + extent(tensor)


def _overlapping(named: Sequence[tuple[str, Tensor]]) -> list[list[tuple[str, Tensor]]]:
    """The distinct tensors, in groups that share memory. Each starts with its lowest."""
    distinct = {id(tensor): (name, tensor) for name, tensor in reversed(named)}.values()
    for name, tensor in distinct:
        is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
        is_known = torch_name(tensor.dtype) in NAMED["dtype"]
        if not is_dense or not is_known or tensor.dtype is torch.complex128:
            raise FormatError(f"{name} is not a dense tensor of a dtype that a file can hold.")
    groups: list[list[tuple[str, Tensor]]] = []
    reach = (0, 0)
    for name, tensor in sorted(distinct, key=lambda each: (storage_id(each[1]), _span(each[1]))):
        start, end = ((storage_id(tensor), at) for at in _span(tensor))
        if start >= reach:
            groups.append([])
        groups[-1].append((name, tensor))
        reach = max(reach, end)
    return groups


class Reader:
    """Makes tensors of records. However many there are, it copies each stored tensor once."""

    def __init__(self, keys: set[str], read: Callable[[str], Tensor], device: torch.device) -> None:
        self._keys, self._read, self._device = keys, read, device
        self._copies: dict[str, Tensor] = {}

    def __call__(self, record: Any) -> Tensor:
        key = field(record, "tensor", str)
        if key not in self._copies:
            self._copies[key] = self._copy(key, record)
        whole = self._copies[key]
        if "window" not in record:
            return whole
        window = field(record, "window", dict)
        shape, strides = integers(window, "shape"), integers(window, "strides")
        offset = field(window, "offset", int)
        last = offset + sum(max(size - 1, 0) * step for size, step in zip(shape, strides))
        is_inside = offset >= 0 and (last < whole.numel() or (0 in shape and last <= whole.numel()))
        if whole.ndim != 1 or len(shape) != len(strides) or not is_inside:
            raise FormatError(f"a window does not lie within the tensor {shown(key)}")
        return whole.as_strided(shape, strides, offset)

    def _copy(self, key: str, record: Any) -> Tensor:
        """Memory of its own, so that nothing that happens to the file later can reach it."""
        if key not in self._keys:
            raise FormatError(f"the tensor {shown(key)} is missing")
        stored = self._read(key)
        if torch_name(stored.dtype) not in NAMED["dtype"]:
            raise FormatError(f"the tensor {shown(key)} has the unknown dtype {stored.dtype}")
        strides = strides_of(stored.shape, record)
        tensor = torch.empty_strided(stored.shape, strides, dtype=stored.dtype, device=self._device)
        # Kernels take a bool's byte to be 0 or 1, which casting from bytes makes sure of.
        return tensor.copy_(stored.view(torch.uint8) if stored.dtype is torch.bool else stored)

"""Noticing every write to a weight. `_version` misses `.data`, fused optimizers and NumPy.

A layer weight is armed: its memory is marked copy-on-write, and torch clears that mark before
anything may write. Where a write could get past the mark, the bytes are compared with a copy.
"""

from __future__ import annotations

import bisect
import ctypes
import functools
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from eagertrace.graph.ir.memory import extent
from eagertrace.ops.private import torch_private
from eagertrace.ops.private.torch_private import is_copy_on_write, read_pointer

LOCK = threading.RLock()
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)

_MADV_PAGEOUT = 21
COMPARE_LIMIT = 1 << 16  # Bytes. Other than layer weights, only tensors this small are followed.
RESTLESS_CHANGES = 3  # Changes in quick succession after which deriving costs more than it saves.
QUIET_CALLS = 4  # Calls without a change that pay for deriving once.

_watched: weakref.WeakValueDictionary[int, Watched] = weakref.WeakValueDictionary()
_armed_at: weakref.WeakValueDictionary[int, Watched] = weakref.WeakValueDictionary()
_epoch = 0  # Moves with every generation, so that one comparison stands for all of them.


def can_watch(tensor: Tensor) -> bool:
    """Whether following a tensor is cheap next to using it."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or not tensor.is_cpu:
        return False
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    return isinstance(tensor, torch.nn.Parameter) or extent(tensor) <= COMPARE_LIMIT


def watch(tensor: Tensor) -> Watched:
    """The one owner of a tensor's mark. A second one could hide a write by arming again."""
    with LOCK:
        if (watched := _watched.get(id(tensor))) is None:
            watched = _watched[id(tensor)] = Watched(tensor)
        return watched


class Watched:
    """A tensor, and a generation that moves whenever a refresh finds it changed."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.generation = 0
        self.pointer = 0
        self.is_armed = False
        self.copy: bytes | None = None  # The last bytes seen, while it is not armed.

    def memory(self) -> memoryview:
        return memoryview((ctypes.c_char * extent(self.tensor)).from_address(self.pointer))

    def is_in_place(self) -> bool:
        """Whether its memory is where it was, and still marked if it was armed."""
        has_moved = read_pointer(self.tensor) != self.pointer
        return not has_moved and (not self.is_armed or is_copy_on_write(self.tensor))

    def refresh(self, files: _PrivateFiles) -> None:
        global _epoch
        if self.is_armed and self.is_in_place():
            return
        if self.tensor.untyped_storage().nbytes() < extent(self.tensor):
            raise RuntimeError("the memory of a weight has been released")
        self.pointer = read_pointer(self.tensor)
        same = self.copy is not None and _equal(self.copy, self.memory())
        self.is_armed = self._arm(files)
        if not same or self.is_armed:
            self.copy = None if self.is_armed else bytes(self.memory())
            self.generation += not same
            _epoch += 1

    def _arm(self, files: _PrivateFiles) -> bool:
        tensor = self.tensor
        # Growing an armed storage fails inside torch, and buffers and sharded weights do grow.
        if not isinstance(tensor, torch.nn.Parameter) or not tensor.numel() or _is_distributed():
            return False
        with torch.inference_mode(False), torch.enable_grad():
            if not torch_private.is_sole_holder(tensor):
                return False
        storage = tensor.untyped_storage()
        if not torch_private.has_plain_memory(storage):
            if not (torch_private.is_storage_slice(storage) and self.pointer in files):
                return False
            mapped = self.pointer
            torch_private.move_to_plain_memory(storage)
            _page_out(mapped, extent(tensor))
        elif not storage.resizable():
            # It may have no allocator, as after `torch.load`, and copying on a write needs one.
            torch_private.move_to_plain_memory(storage)
        with torch.no_grad():
            torch_private.lazy_clone(tensor)
        self.pointer = read_pointer(tensor)
        previous = _armed_at.get(self.pointer)
        if previous is not None and previous.pointer == self.pointer:
            previous.is_armed = False  # `a.data = b.data` moved this memory from one to the other.
        _armed_at[self.pointer] = self
        return True

    def __del__(self) -> None:
        if self.is_armed:
            self.tensor.data_ptr()  # Asking for writable memory clears the mark.


class WatchList:
    """Many watched tensors, with one quick test for all."""

    def __init__(self, watched: Sequence[Watched]) -> None:
        self.watched = watched
        self.restlessness = 0  # Rises with each change, and falls with each call without one.
        self._generations: list[int] | None = None
        self._seen: tuple[int, Callable[[], bool]] | None = None

    @property
    def is_restless(self) -> bool:
        return self.restlessness >= RESTLESS_CHANGES * QUIET_CALLS

    def unchanged(self) -> bool:
        """True only if nothing changed since `refresh`. False is no proof of a change."""
        seen = self._seen
        if seen is None:
            return False
        if self.restlessness:
            self.restlessness -= 1
        return seen[0] == _epoch and seen[1]()

    def refresh(self) -> bool:
        """Look at every tensor, and tell whether any has changed."""
        self._seen = None
        files = _PrivateFiles()
        for item in self.watched:
            item.refresh(files)
        before, self._generations = self._generations, [item.generation for item in self.watched]
        if before is not None and before != self._generations:
            self.restlessness += QUIET_CALLS + 1
        compared = [item for item in self.watched if not item.is_armed]
        # A large weight that could not be armed comes here on each call, and is tried again.
        if all(len(item.copy or b"") <= COMPARE_LIMIT for item in compared):
            self._stamp(compared)
        return before != self._generations

    def _stamp(self, compared: list[Watched]) -> None:
        from eagertrace.graph.runtime.bridge import stamp

        words = [each for item in self.watched for each in torch_private.memory_words(item.tensor)]
        # Another thread may have written since the refresh, and the words would hide that.
        if all(item.is_in_place() for item in self.watched):
            spans = [(item.pointer, item.copy) for item in compared if item.copy]
            self._seen = _epoch, stamp(words, spans)


def _equal(copy: bytes, memory: memoryview) -> bool:
    return len(copy) == len(memory) and copy.startswith(memory)  # A memcmp, which == is not.


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _page_out(start: int, size: int) -> None:
    """Let Linux take back pages of a checkpoint that its other tensors keep mapped.

    It is only advice, and loses no data: a page that is read again comes back.
    """
    first = start + -start % mmap.PAGESIZE
    if length := max(start + size - first, 0) // mmap.PAGESIZE * mmap.PAGESIZE:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(length), _MADV_PAGEOUT)


class _PrivateFiles:
    """The files that are mapped for this process alone, as they are when first asked for."""

    @functools.cached_property
    def _maps(self) -> list[bytes]:
        maps = Path("/proc/self/maps")  # Linux takes most of a millisecond to write it.
        return maps.read_bytes().splitlines() if maps.exists() else []

    def __contains__(self, pointer: int) -> bool:
        def start_of(line: bytes) -> int:
            return int(line.partition(b"-")[0], 16)

        if not (following := bisect.bisect(self._maps, pointer, key=start_of)):
            return False
        span, permissions, _, _, inode, *_ = self._maps[following - 1].split()
        is_inside = pointer < int(span.partition(b"-")[2], 16)
        return is_inside and permissions.endswith(b"p") and inode != b"0"

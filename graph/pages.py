"""Memory for packed weights and arenas."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import platform

import torch

_HUGE_PAGE = 2 << 20
# From this size on, memory stays out of the heap, where it would pin the holes around it.
_OWN_PAGES = 256 << 10


def zeros(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """On huge pages where the system has them, since each new page stalls a stream of reads."""
    size = math.prod(shape) * dtype.itemsize
    if size < _OWN_PAGES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros(shape, dtype=dtype, device="cpu")
    if size < _HUGE_PAGE:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        return torch.frombuffer(pages, dtype=dtype).view(shape)
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # It would keep the holes that folding weights leaves.
    pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    start = -memory.data_ptr() % _HUGE_PAGE
    with contextlib.suppress(OSError):  # It is only advice, which some systems do not take.
        pages.madvise(mmap.MADV_HUGEPAGE, start, size)
    return memory[start : start + size].view(dtype).view(shape)

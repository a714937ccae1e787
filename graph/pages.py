"""Memory for packed weights and arenas."""

from __future__ import annotations

import math

import torch

from eagertrace.ops.private import system

# From this size on, memory stays out of the heap, where it would pin the holes around it.
_OWN_PAGES = 256 << 10


def zeros(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """On huge pages where the system has them, since each new page stalls a stream of reads."""
    size = math.prod(shape) * dtype.itemsize
    memory = system.own_pages(size) if size >= _OWN_PAGES else None
    if memory is None:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    return memory.view(dtype).view(shape)

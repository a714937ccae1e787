"""The processor that code is generated for."""

from functools import cache
from typing import NamedTuple, Protocol

import torch


class Element(Protocol):
    """A `Type`, which lies above."""

    @property
    def size(self) -> int: ...


class Target(NamedTuple):
    """An instruction set, and what kernels need to know about it.

    Code that emits a kernel learns of the host only here, since the disk cache goes by these facts.
    """

    isa: str  # "avx512", "avx2", "neon" or "generic"
    vector_bytes: int
    registers: int
    triple: str
    cpu: str
    features: str

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def cache_bytes(self) -> int:
        """The size of a core's second-level cache."""
        return _cache_bytes()

    def lanes(self, element: Element) -> int:
        return self.vector_bytes // element.size


@cache
def _cache_bytes() -> int:
    reported = int(torch.cpu.get_capabilities().get("l2_cache_size") or 1 << 20)
    return min(reported, 2 << 20)  # A larger one is shared between cores.

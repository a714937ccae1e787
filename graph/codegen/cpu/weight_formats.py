"""How a weight lies in memory, and how a kernel loads a vector of it.

Kernels that read a weight in place do so only through `Weights.load`, by the index of an element.
So a format that is narrower than its sums, or has scales beside its codes, is one more record.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from eagertrace.graph.codegen.cpu.axes import quotient
from eagertrace.graph.codegen.kernel import KernelCall
from eagertrace.graph.codegen.llvm.values import I8, Index, Register, Type, pointer
from eagertrace.graph.codegen.loops.primitives import TYPES, widened

CACHE_LINE = 64  # Bytes.
RUN = 8  # Consecutive elements.


class Levels(NamedTuple):
    """How `fixed_point.py` reads a format whose elements are small integers times scales."""

    load: Callable[..., tuple[list[Register], Register]]
    """Takes the parts, the index of a row, a step along it and, at its end, the count that remains.

    Gives two vectors of bytes, which hold a `RUN` of levels in each 32-bit lane, and a vector of
    the runs' scales.
    """
    order: Callable[[int], list[list[int]]]
    """For vectors of so many lanes: which element each of those bytes is."""


def _fma(activations: Register, weights: Register, sums: Register) -> Register:
    return sums.builder.fma(activations, weights, sums)


class WeightFormat(NamedTuple):
    parts: tuple[torch.dtype, ...]  # Of the tensors that hold a weight. The first is its bulk.
    bits: int  # Of an element in the first.
    dtype: torch.dtype  # What it is widened to.
    load: Callable[[Sequence[Register], Index, int, Register | None], Register]
    """Takes the parts, an index, a count of lanes and a mask. Masked-off lanes are zero."""
    block: int = 1  # If it is more, that is the only count of lanes that `load` takes.
    levels: Levels | None = None
    multiply_add: Callable[[Register, Register, Register], Register] = _fma

    @property
    def is_narrow(self) -> bool:
        """Whether a load has to widen it."""
        return self.parts != (self.dtype,)

    @property
    def per_line(self) -> int:
        """Elements in a cache line."""
        return 8 * CACHE_LINE // self.bits


def _load_as_it_is(
    parts: Sequence[Register], index: Index, lanes: int, mask: Register | None
) -> Register:
    return parts[0].builder.load(parts[0] + index, lanes, mask)


def plain(dtype: torch.dtype) -> WeightFormat:
    return WeightFormat((dtype,), 8 * dtype.itemsize, widened(dtype), _load_as_it_is)


class Weights:
    """A place in a weight while a kernel is emitted. Adding to it moves on by so many elements."""

    def __init__(self, format: WeightFormat, parts: Sequence[Register], index: Index = 0) -> None:
        self.format, self.parts, self.index = format, parts, index

    @staticmethod
    def take(format: WeightFormat, call: KernelCall) -> Weights:
        return Weights(format, [call.pointer(dtype) for dtype in format.parts])

    @staticmethod
    def at(address: Register) -> Weights:
        """In plain memory, such as a panel that was packed."""
        dtype = next(each for each, type in TYPES.items() if type == address.type.pointee)
        return Weights(plain(dtype), [address])

    @staticmethod
    def received(format: WeightFormat, arguments: Sequence[Register]) -> Weights:
        """In a function that was given `arguments()` last."""
        *parts, index = arguments[-len(format.parts) - 1 :]
        return Weights(format, parts, index)

    def arguments(self) -> list[Index]:
        return [*self.parts, self.index]

    @property
    def element(self) -> Type:
        return TYPES[self.format.dtype]

    def __add__(self, steps: Index) -> Weights:
        return Weights(self.format, self.parts, self.index + steps)

    def load(self, lanes: int, mask: Register | None = None) -> Register:
        return self.format.load(self.parts, self.index, lanes, mask)

    def address(self) -> Register:
        """Of a byte, to prefetch from."""
        return self.parts[0].to(pointer(I8)) + self.bytes(self.index)

    def bytes(self, count: Index) -> Index:
        bits = self.format.bits
        return count * (bits // 8) if bits >= 8 else quotient(count, 8 // bits)

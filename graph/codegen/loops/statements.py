"""Statements: one primitive each, from windows on memory to a window on memory.

A statement visits `total` positions. Where it reads and writes is a function of the position
alone, so two statements with the same `Access` meet the same element at the same moment, whatever
shapes their tensors had. That is all that fusion needs to know.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from eagertrace.graph.codegen.kernel import Banding, Kernel, Operand
from eagertrace.ops.checks import CheckFailed
from eagertrace.ops.variables.expressions import exact_quotient, hint, is_one, same, surely


class Unsupported(Exception):
    """Why a node stays with torch."""


# What each bit of the failure word stands for.
ERRORS = {
    CheckFailed: "a value that Python read when recording is now different",
    IndexError: "an index is out of range",
    ValueError: "an operand is outside the range that its op allows",
}


class Storage(enum.Enum):
    ARENA = "lives for part of one call"
    PRIVATE = "like the arena, but each thread has its own"
    INPUT = "a tensor of the caller's"
    OUTPUT = "a fresh tensor for the caller"
    NUMBER = "no memory: every element is one number, known now or passed by the caller"
    INDEX = "no memory: each element is its own offset"

    __hash__ = object.__hash__  # That of an enum runs Python.


@dataclass(eq=False, slots=True)
class Buffer:
    """A stretch of memory with no address yet, or a stand-in for one that needs no memory."""

    place: Storage
    dtype: torch.dtype
    count: int = 0
    number: Any = None  # A plain one, or an expression.
    formula: tuple[str, tuple[Buffer, ...]] | None = None  # For a number made from others.
    terms: int = 1  # The size of that formula.
    age: int = -1  # The position of the statement that first fills it.
    alias: Buffer | None = None  # Whose memory it borrows.

    @property
    def is_memory(self) -> bool:
        return self.place is not Storage.NUMBER and self.place is not Storage.INDEX

    @property
    def outlives_call(self) -> bool:
        return self.place is Storage.INPUT or self.place is Storage.OUTPUT


Axes = tuple[tuple[int, int], ...]  # Sizes and strides, innermost first, merged where they can be.


class Access(NamedTuple):
    buffer: Buffer
    offset: int
    axes: Axes

    def stride_at(self, cut: int) -> int:
        """How far the address moves when the position moves by `cut`."""
        for size, stride in self.axes:
            if (further := exact_quotient(cut, size)) is None:
                return stride * cut
            cut = further
        return 0

    def cuts(self) -> list[int]:
        """The numbers of positions after which the address jumps."""
        found = [1]
        for size, _ in self.axes:
            found.append(found[-1] * size)
        return found

    @property
    def reach(self) -> int:
        return sum((size - 1) * stride for size, stride in self.axes)

    def may_cross(self, other: Access) -> bool:
        """Whether the two might touch one element of their buffer at different positions."""
        # A set tells whether they are written alike, as `same` does, and much more quickly.
        return other not in {self} and not surely(lambda: not self._may_meet(other))

    def _may_meet(self, other: Access) -> bool:
        distance = other.offset - self.offset
        if surely(lambda: distance > self.reach) or surely(lambda: -distance > other.reach):
            return False
        if not same(self.axes, other.axes):
            return True
        # Interleaved twins, such as the chunks of a row, meet only if their axes span the distance.
        left, reach = {distance}, self.reach
        for size, stride in sorted(self.axes, key=lambda axis: -hint(axis[1])):
            reach -= (size - 1) * stride
            if stride <= reach or not stride:
                return True
            nearest = [(rest, rest // stride + up) for rest in left for up in (0, 1)]
            left = {rest - steps * stride for rest, steps in nearest if abs(steps) < size}
            left = {rest for rest in left if abs(rest) <= reach}
        return bool(left)

    def repeated(self, inner: int, times: int) -> Access | None:
        """The access that goes over each stretch of `inner` positions several times."""
        axes = list(self.axes)
        position = 0
        while not is_one(inner):
            size, stride = axes[position]
            if (outer := exact_quotient(size, inner)) is not None:
                axes[position : position + 1] = (inner, stride), (outer, stride * inner)
                size = inner
            if (inner := exact_quotient(inner, size)) is None:
                return None
            position += 1
        axes.insert(position, (times, 0))
        return Access(self.buffer, self.offset, merged(axes))


def merged(axes: Sequence[tuple[int, int]]) -> Axes:
    result: list[tuple[int, int]] = []
    for size, stride in axes:
        if is_one(size):
            continue
        if result and same(result[-1][0] * result[-1][1], stride):
            result[-1] = (result[-1][0] * size, result[-1][1])
        else:
            result.append((size, stride))
    return tuple(result)


def access(window: Any, order: Sequence[int]) -> Access:
    """Visit a window with its dimensions nested in `order`, outermost first."""
    axes = [(window.shape[dim], window.strides[dim]) for dim in reversed(order)]
    return Access(window.memory, window.offset, merged(axes))


_buffer_of = operator.attrgetter("buffer")


class Statement(NamedTuple):
    """`target = primitive(*sources)`. A reduction combines `depth` positions, `inner` apart."""

    primitive: str
    target: Access | None
    sources: tuple[Access, ...]
    total: int
    depth: int = 1
    inner: int = 1
    node: Any = None  # The node that it is a part of.

    @property
    def is_reduction(self) -> bool:
        return not is_one(self.depth)

    @property
    def read(self) -> Iterator[Buffer]:
        return map(_buffer_of, self.sources)


class Step(NamedTuple):
    """One call of a kernel, on operands that still name buffers. `work` counts instructions."""

    kernel: Kernel
    arguments: Sequence[Any]
    work: int
    nodes: Sequence[Any] = ()  # Those that it computes, in whole or in part.
    writes: Collection[Buffer] | None = None  # If unknown, barriers go before and after it.
    banding: Banding | None = None
    is_replicated: bool = False  # Then each thread does all of it, in private memory.


@dataclass(eq=False)
class KernelSteps:
    """The steps that a template made for one node. One with no steps is a fence."""

    steps: list[Step] = field(default_factory=list)
    writes: set[Buffer] = field(default_factory=set)
    results: list[Any] = field(default_factory=list)  # The epilogues that its steps await.
    node: Any = None

    @property
    def reads(self) -> set[Buffer]:
        arguments = (argument for step in self.steps for argument in step.arguments)
        return {argument.memory for argument in arguments if isinstance(argument, Operand)}


def memory_order(strides: Sequence[int]) -> list[int]:
    """Dimensions from the outermost in memory to the innermost."""
    return sorted(range(len(strides)), key=hint(tuple(strides)).__getitem__, reverse=True)

"""Loops described by their strides, which lets one kernel serve many layouts and operations."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import Register
from eagertrace.graph.codegen.specs import Loose
from eagertrace.ops.variables.expressions import exact_quotient, is_one, same


class Axis(NamedTuple):
    """A loop, and how far one step of it moves in both operands and in the result.

    The fields are numbers or expressions, and may be registers while a kernel is emitted.
    """

    size: Any
    left: Any = 0
    right: Any = 0
    row: Any = 0  # The result is addressed by row and column, since its epilogue needs both.
    column: Any = 0


Axes = tuple[Axis, ...]


class Gemm(NamedTuple):
    """result[batch, row, column] = Σ left[batch, row, depth] * right[batch, depth, column]"""

    batch: Axes
    rows: Axes
    depth: Axes
    columns: Axis


def is_fixed(size: Any) -> bool:
    """Whether a size is the same on each call. Only then may it shape the code."""
    return isinstance(size, int)


def is_multiple(size: Any, of: int) -> bool:
    """Whether that is sure, whatever the call."""
    return not isinstance(size, Register) and exact_quotient(size, of) is not None


def is_exactly(size: Any, *numbers: int) -> bool:
    return is_fixed(size) and size in numbers


def volume(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def ceil_div(count: Any, size: Any) -> Any:
    return quotient(count + (size - 1), size)


def quotient(count: Any, size: Any) -> Any:
    """Of numbers that are not negative, which takes less code than a signed division."""
    if not isinstance(count, Register) and not isinstance(size, Register):
        return count // size
    builder = count.builder if isinstance(count, Register) else size.builder
    return builder.value(count).divide_unsigned(size)


def merged(axes: Iterable[Axis]) -> Axes:
    """The same walk, outermost axis first, in as few axes as possible but at least one."""
    result: list[Axis] = []
    for axis in axes:
        if result and same(result[-1][1:], [stride * axis.size for stride in axis[1:]]):
            result[-1] = axis._replace(size=result[-1].size * axis.size)
        elif not is_one(axis.size):
            result.append(axis)
    return tuple(result) or (Axis(1),)


def open_ended(axes: Axes) -> Axes:
    """Forget the outermost size, which `locate` does not need, so that more kernels are equal."""
    return (axes[0]._replace(size=0), *axes[1:])


def loosened(axes: Axes, kept: int) -> Axes:
    """Have the numbers of a lone axis be arguments, so that matrices of all sizes share a kernel.

    Steps of 0, 1 and `kept` make for better code, and several axes mean divisions, which are quick
    only by constants.
    """
    if len(axes) > 1:
        return axes
    in_code = Axis(size=(0, 1), left=(0, 1), right=(0, 1, kept), row=(0, 1), column=(0,))
    fields = zip(axes[0], in_code)
    return (Axis(*(n if is_exactly(n, *allowed) else Loose(n) for n, allowed in fields)),)


def unravel(index: Any, sizes: Sequence[Any]) -> list[Any]:
    """Split a flat index into one for each of `sizes`, and one more in front."""
    indices = []
    for size in reversed(sizes):
        index, inner = quotient(index, size), index
        indices.append(inner - index * size)
    return [index, *reversed(indices)]


def offsets(indices: Sequence[Any], axes: Sequence[Axis]) -> Axis:
    totals = [0, 0, 0, 0]
    for index, axis in zip(indices, axes):
        for field, stride in enumerate(axis[1:]):
            if not isinstance(stride, int) or stride:
                totals[field] += index * stride
    return Axis(1, *totals)


def locate(index: Any, axes: Sequence[Axis]) -> Axis:
    """The offsets at a flat index into `axes`."""
    return offsets(unravel(index, [axis.size for axis in axes[1:]]), axes)


@contextmanager
def pieces(
    b: Builder, start: Any, stop: Any, length: Any, most: Any
) -> Iterator[tuple[Any, Any, Any]]:
    """Loop over a flat range of lines of `length`, in even pieces of at most `most` of one line.

    Gives the line, the place in it, and the size of the piece.
    """
    position = b.variable(start)
    with b.forever() as loop:
        b.leave(loop, position.value >= stop)
        line, first = unravel(position.value, [length])
        remaining = b.minimum(length - first, stop - position.value)
        count = quotient(remaining, ceil_div(remaining, most))
        position.value += count
        yield line, first, count


def steps_with_tail(
    b: Builder, count: Any, size: int, is_ragged: bool
) -> Iterator[tuple[Any, Any]]:
    """Emit the block in a loop over whole pieces, and again with a mask for what remains."""
    whole = b.value(count) & -size
    with b.loop(0, whole, size) as step:
        yield step, None
    if is_ragged and size > 1:
        with b.when(whole < count):
            yield whole, b.first_lanes(count - whole, size)


def cases(b: Builder, value: Any, choices: Sequence[int]) -> Iterator[int]:
    """Emit a branch for each number that `value` may be."""
    for choice in choices:
        with b.when(len(choices) == 1 or value == choice):
            yield choice


@contextmanager
def walk(b: Builder, axes: Sequence[Axis]) -> Iterator[Axis]:
    """Nest a loop for each axis, and give the offsets."""
    with ExitStack() as loops:
        yield offsets([loops.enter_context(b.loop(axis.size)) for axis in axes], axes)

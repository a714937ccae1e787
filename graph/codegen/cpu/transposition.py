"""Copies between layouts, such as to channels-last and back, a square of vectors at a time."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import torch

from eagertrace.graph.codegen.cpu.axes import Axis, ceil_div, locate, unravel, volume
from eagertrace.graph.codegen.cpu.packing import transposed
from eagertrace.graph.codegen.kernel import Kernel, KernelCall, Operand
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.loops.primitives import widened
from eagertrace.graph.codegen.loops.statements import Access, Step
from eagertrace.ops.variables.expressions import is_one, surely, typical

_FEWEST_ELEMENTS = 1 << 13  # Fewer do not repay a kernel of their own.
_SQUARES_IN_A_RUN = 8


def transposition(source: Access, target: Access, cuts: Sequence[int]) -> Step | None:
    """The step for a copy whose two sides are each contiguous along an axis of their own."""
    dtype = source.buffer.dtype
    lanes = jit.target().vector_bytes // widened(dtype).itemsize
    axes = [
        Axis(end // cut, *(a.stride_at(cut) for a in (source, target)))
        for cut, end in pairwise(cuts)
    ]
    read = next((axis for axis in axes if is_one(axis.left) and _holds_a_vector(axis, lanes)), None)
    written = next(
        (axis for axis in axes if is_one(axis.right) and _holds_a_vector(axis, lanes)), None
    )
    if read is None or written is None or read is written or source.buffer is target.buffer:
        return None
    if (
        not source.buffer.is_memory
        or not dtype.is_floating_point
        or typical(volume(axes)) < _FEWEST_ELEMENTS
    ):
        return None
    outer = [axis for axis in reversed(axes) if axis is not read and axis is not written]
    arguments = [
        *(Operand(a.buffer, dtype, (), (), a.offset) for a in (source, target)),
        *(number for axis in (read, written, *outer) for number in axis[:3]),
    ]
    kernel = Kernel(_emit, (dtype, len(outer)))
    return Step(kernel, arguments, 8 * volume(axes) // lanes, writes=[target.buffer])


def _holds_a_vector(axis: Axis, lanes: int) -> bool:
    return surely(lambda: axis.size >= lanes)


def _emit(b: Builder, call: KernelCall, dtype: torch.dtype, rank: int) -> None:
    source, target = call.pointer(dtype), call.pointer(dtype)
    read, written, *outer = (Axis(*(call.integer() for _ in range(3))) for _ in range(2 + rank))
    lanes = b.target.vector_bytes // widened(dtype).itemsize
    # A unit of work stays within few pages on both sides.
    run = _SQUARES_IN_A_RUN * lanes
    runs = [ceil_div(axis.size, run) for axis in (written, read)]
    with b.loop(*call.share(volume(outer) * runs[0] * runs[1])) as unit:
        item, down, across = unravel(unit, runs)
        at = locate(item, outer)
        with (
            b.loop(across * run, b.minimum((across + 1) * run, read.size), lanes) as column,
            b.loop(down * run, b.minimum((down + 1) * run, written.size), lanes) as row,
        ):
            # The last square overlaps its neighbour, and writes the same values again.
            x, y = b.minimum(column, read.size - lanes), b.minimum(row, written.size - lanes)
            start = source + at.left + y * written.left + x
            to = target + at.right + x * read.right + y
            square = [b.load(start + i * written.left, lanes) for i in range(lanes)]
            for i, vector in enumerate(transposed(b, square)):
                b.store(to + i * read.right, vector)

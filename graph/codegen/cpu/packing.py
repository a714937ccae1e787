"""Lay a right operand out in panels, [batch, panel, depth, width], which tiles read in order.

It is done on each call: a slab at a time by the gemm itself, or all at once by a step before it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from eagertrace.graph.codegen.cpu.axes import (
    Axes,
    Axis,
    Gemm,
    ceil_div,
    is_exactly,
    is_fixed,
    is_multiple,
    locate,
    loosened,
    merged,
    open_ended,
    unravel,
    volume,
)
from eagertrace.graph.codegen.cpu.shared import call_shared
from eagertrace.graph.codegen.cpu.weight_formats import WeightFormat, Weights, plain
from eagertrace.graph.codegen.kernel import Kernel, KernelCall, Operand, Planner
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import I64, Index, Register
from eagertrace.graph.ir.memory import dense_strides
from eagertrace.ops.variables.expressions import hint, same, typical

_BRIEF = 96_000  # Vector instructions, of all threads together.
_CHUNK = 128  # Steps of the depth that a thread packs in one go.
# Vector instructions for each vector that is packed.
_COPYING, _TRANSPOSING = 4, 10


class Panels(NamedTuple):
    """A right operand that has been packed."""

    operand: Operand
    stride: int  # From one panel to the next.


class Destination(NamedTuple):
    """Where the steps of a panel go."""

    start: Register
    width: Index
    stride: Index  # From one step to the next, or from one channel to the next.
    taps: Index = 1  # The source may run through so many for each channel.
    tap_stride: Index = 0


class Packer(NamedTuple):
    """What shapes the code that packs part of a panel. There are few kinds, and all share them."""

    format: WeightFormat
    contiguous: str  # Which way the source is: "columns", "depth" or "neither".
    is_ragged: bool  # Whether it may end early that way: within a vector, or within the panel.
    has_taps: bool = False

    @staticmethod
    def of(format: WeightFormat, width: int, depth: Axis, columns: Axis, taps: int = 1) -> Packer:
        lanes = jit.target().vector_bytes // format.dtype.itemsize
        if is_exactly(depth.right, 1) and not is_exactly(columns.right, 1):
            return Packer(format, "depth", not is_multiple(depth.size, lanes), taps > 1)
        contiguous = "columns" if is_exactly(columns.right, 1) else "neither"
        return Packer(format, contiguous, not is_multiple(columns.size, width), taps > 1)

    def pack(
        self, b: Builder, source: Weights, depth: Axis, columns: Axis, to: Destination
    ) -> None:
        """Pack up to `to.width` columns. Spare ones get harmless values."""
        sizes = [depth.size, depth.right, columns.size, columns.right]
        call_shared(b, _emit_packer, self, [*to, *sizes, *source.arguments()])


def _emit_packer(b: Builder, packer: Packer) -> None:
    to, width, stride, taps, tap_stride, depth, along, columns, across = b.arguments[:9]
    source = Weights.received(packer.format, b.arguments)
    lanes = b.target.lanes(source.element)
    if packer.has_taps:
        reciprocal, back = ceil_div(1 << 32, taps), stride - taps * tap_stride

    def line(step: Register) -> Register:
        if not packer.has_taps:
            return to + step * stride
        channel = step * reciprocal >> 32  # Exact for any slab, and far quicker than a division.
        return to + (step * tap_stride + channel * back)

    if packer.contiguous == "depth":
        with b.loop(0, width, lanes) as column:
            rows = [source + b.minimum(column + i, columns - 1) * across for i in range(lanes)]
            with b.loop(0, depth, lanes) as step:
                mask = b.first_lanes(depth - step, lanes) if packer.is_ragged else None
                vectors = transposed(b, [(row + step).load(lanes, mask) for row in rows])
                # Steps past the end land on the last one, which is written after them.
                for i in reversed(range(lanes)):
                    at = b.minimum(step + i, depth - 1) if packer.is_ragged else step + i
                    b.store(line(at) + column, vectors[i])
        return
    with b.loop(depth) as step, b.loop(0, width, lanes) as column:
        mask = b.first_lanes(columns - column, lanes) if packer.is_ragged else None
        is_gathered = packer.contiguous == "neither"
        offsets = (b.iota(lanes, I64) + column) * across if is_gathered else column
        b.store(line(step) + column, (source + step * along + offsets).load(lanes, mask))


def transposed(b: Builder, vectors: list[Register], unit: int = 1) -> list[Register]:
    """Transpose each square of `unit` lanes a cell, by swapping blocks off its diagonal."""
    lanes, vectors = vectors[0].lanes, list(vectors)
    for distance in (1 << power for power in range(len(vectors).bit_length() - 1)):
        size = distance * unit
        low = [lanes + i - size if i & size else i for i in range(lanes)]
        high = [i + size for i in low]
        for row in range(len(vectors)):
            if not row & distance:
                upper, lower = vectors[row], vectors[row + distance]
                vectors[row] = b.shuffle(upper, low, lower)
                vectors[row + distance] = b.shuffle(upper, high, lower)
    return vectors


def part(b: Builder, total: Index, start: Register, size: int) -> Index:
    """How much of `total` lies in the piece of `size` at `start`."""
    return size if is_multiple(total, size) else b.minimum(total - start, size)


def row_sharers(gemm: Gemm) -> int:
    """Up to so many threads, each had better keep to its own rows and pack all of the weight.

    Sharing the columns instead sends the rows of both activations from core to core.
    """
    depth, columns = typical(volume(gemm.depth)), typical(gemm.columns.size)
    channels = typical(gemm.depth[-1].size) if gemm.depth else 1
    return 1 + 2 * volume(gemm.rows) * (channels + columns) // max(depth * columns, 1)


def with_packed_strides(gemm: Gemm, width: int) -> Gemm:
    """The same gemm, on a right operand that is in panels."""
    counts = [1 if is_exactly(axis.right, 0) else axis.size for axis in gemm.batch]
    panels = ceil_div(gemm.columns.size, width)
    strides = dense_strides([*counts, panels, *(axis.size for axis in gemm.depth), width])
    return gemm._replace(
        batch=tuple(
            axis if is_exactly(axis.right, 0) else axis._replace(right=stride)
            for axis, stride in zip(gemm.batch, strides)
        ),
        depth=tuple(a._replace(right=s) for a, s in zip(gemm.depth, strides[len(counts) + 1 :])),
        columns=Axis(gemm.columns.size, right=1),
    )


def in_panels(plan: Planner, right: Operand, gemm: Gemm, width: int) -> tuple[Panels, Gemm]:
    """Add a step that packs all of the right operand. Gives the gemm on the panels, too."""
    packed, stride = with_packed_strides(gemm, width), volume(gemm.depth) * width
    batch = tuple(_moves(gemm.batch, packed.batch))
    by_source = sorted(_moves(gemm.depth, packed.depth), key=lambda axis: -hint(axis.right))
    *outer, run = merged(by_source)
    taps = Axis(1)
    goes_on = outer and same(outer[-1].right, run.size * run.right)  # Where the taps end.
    if goes_on and is_fixed(run.size):
        taps, run = run, outer.pop()
        run = Axis(run.size * taps.size, run.left, taps.right)
    packer = Packer.of(plain(right.dtype), width, run, gemm.columns, taps.size)
    count = volume(batch) * ceil_div(gemm.columns.size, width) * stride
    cost = _COPYING if packer.contiguous == "columns" else _TRANSPOSING
    work = count * packer.format.dtype.itemsize // jit.target().vector_bytes * cost
    is_replicated = right.memory.outlives_call and is_fixed(work) and _is_brief(work)
    panels = plan.scratch(packer.format.dtype, count, per_thread=is_replicated)
    spec = [loosened(open_ended(merged(axes)), kept=1) for axes in (batch, outer)]
    sizes = [volume(batch), volume(outer), *run[:3], taps.size, taps.left]
    sizes += [gemm.columns.size, gemm.columns.right, width]
    kernel = Kernel(_emit_step, (packer, *spec))
    plan.step(kernel, [right, panels, *sizes], work, is_replicated=is_replicated)
    return Panels(panels, stride), packed


def _is_brief(work: int) -> bool:
    """Whether each thread packs its own copy sooner than it would get the others' parts."""
    return work <= max(_BRIEF // torch.get_num_threads(), _BRIEF // 8)


def _moves(source: Axes, packed: Axes) -> Iterator[Axis]:
    """Axes of the copy: `right` is the stride in the source, and `left` that in the panels."""
    for old, new in zip(source, packed):
        if not is_exactly(new.right, 0):
            yield Axis(old.size, new.right, old.right)


def _emit_step(b: Builder, call: KernelCall, packer: Packer, batch: Axes, outer: Axes) -> None:
    source, packed = Weights.take(packer.format, call), call.pointer(packer.format.dtype)
    batches, runs, length, stride, along, taps, tap_stride = (call.integer() for _ in range(7))
    columns, across, width = (call.integer() for _ in range(3))
    chunk = _CHUNK * taps
    counts = [ceil_div(columns, width), runs, ceil_div(length, chunk)]
    with b.loop(*call.share(batches * counts[0] * counts[1] * counts[2])) as unit:
        item, panel, run, piece = unravel(unit, counts)
        origin, at, column = locate(item, batch), locate(run, outer), panel * width
        start = packed + (origin.left + at.left + piece * _CHUNK * stride + column * runs * length)
        packer.pack(
            b,
            source + (origin.right + at.right + piece * chunk * along + column * across),
            Axis(b.minimum(length - piece * chunk, chunk), right=along),
            Axis(b.minimum(columns - column, width), right=across),
            Destination(start, width, stride, taps, tap_stride),
        )

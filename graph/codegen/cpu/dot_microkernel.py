"""The microkernel for a weight whose rows run along the depth, as those of `nn.Linear` do.

It takes dot products of a *strip* of the weight's own rows with a few vectors of packed
activations. Each vector holds a *run* of consecutive steps of the depth from each of several rows,
and the matching run of a weight row is repeated across it. The lanes of a run are summed last.

                 activations a, b, ...            a row of the weight
    run = 8:     a0 a1 a2 a3 a4 a5 a6 a7    ×     w0 w1 w2 w3 w4 w5 w6 w7
    run = 2:     a0 a1 b0 b1 c0 c1 d0 d1    ×     w0 w1 w0 w1 w0 w1 w0 w1
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from eagertrace.graph.codegen.cpu.axes import steps_with_tail
from eagertrace.graph.codegen.cpu.packing import transposed
from eagertrace.graph.codegen.cpu.prefetching import Pattern, Prefetch
from eagertrace.graph.codegen.cpu.shared import call_shared
from eagertrace.graph.codegen.cpu.weight_formats import CACHE_LINE, WeightFormat, Weights
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import I64, Index, Register

MOST_VECTORS = 3
WIDENED_BYTES = 128  # A narrow weight is widened to so many at a time.


def strip_rows(target: jit.Target) -> int:
    """With `MOST_VECTORS` sums for each, they fill three quarters of the registers."""
    return target.registers // 4


def steps_in_a_turn(run: int, lanes: int) -> int:
    """Of the microkernel's loop. Short runs go in pairs, which share the cost of prefetching."""
    return min(2 * run, lanes)


class DotShape(NamedTuple):
    """What shapes the code."""

    format: WeightFormat
    run: int
    vectors: int
    is_ragged: bool  # Whether the depth may end within `WIDENED_BYTES`.
    sums_stride: int


class Strip(NamedTuple):
    start: Weights
    stride: Index
    rows: Index  # If fewer than `strip_rows`, the last is repeated.
    depth: Index

    def row(self, number: Index) -> Weights:
        b = self.start.parts[0].builder
        return self.start + b.minimum(number, self.rows - 1) * self.stride


class Activations(NamedTuple):
    start: Register
    stride: Index  # From one vector's rows to the next's.


def pack_activations(
    b: Builder, rows: Sequence[Register], depth: Index, is_ragged: bool, to: Register
) -> None:
    """Interleave the runs of these rows. Zeros fill them up to a whole number of vectors."""
    call_shared(b, _emit_packing, is_ragged, [to, depth, *rows])


def _emit_packing(b: Builder, is_ragged: bool) -> None:
    to, depth, *rows = b.arguments
    assert to.type.pointee is not None
    lanes = b.target.lanes(to.type.pointee)
    for step, mask in steps_with_tail(b, depth, lanes, is_ragged):
        vectors = [b.load(row + step, lanes, mask) for row in rows]
        for number, vector in enumerate(transposed(b, vectors, lanes // len(rows))):
            b.store(to + (step * len(rows) + number * lanes), vector)


def widen_strip(b: Builder, strip: Strip, most_bytes: int, is_ragged: bool) -> Strip:
    """A plain copy on the stack, for tiles that would otherwise each widen the same weights."""
    element, count = strip.start.element, strip_rows(b.target)
    stride, size = (most_bytes + CACHE_LINE) // element.size, WIDENED_BYTES // element.size
    copy = b.stack(element, count * stride)
    with b.loop(count) as number:
        row, to = strip.row(number), copy + number * stride
        for step, mask in steps_with_tail(b, strip.depth, size, is_ragged):
            b.store(to + step, (row + step).load(size, mask))
    return Strip(Weights.at(copy), stride, count, strip.depth)


def multiply_strip(
    b: Builder,
    shape: DotShape,
    activations: Activations,
    strip: Strip,
    sums: Register,
    adds: Register,
    ahead: Prefetch | None,
) -> None:
    """Store the dot products in `sums`, a row for each row of activations, or else add them."""
    arguments = [*activations, sums, adds.to(I64), strip.stride, strip.rows, strip.depth]
    arguments += ahead.arguments() if ahead else []
    spec = (shape, ahead.pattern if ahead else None)
    call_shared(b, _emit, spec, [*arguments, *strip.start.arguments()])


def _emit(b: Builder, spec: tuple[DotShape, Pattern | None]) -> None:
    shape, pattern = spec
    packed, stride, sums, adds, *sizes = b.arguments[:7]
    activations = Activations(packed, stride)
    strip = Strip(Weights.received(shape.format, b.arguments), *sizes)
    ahead = Prefetch.received(pattern, iter(b.arguments[7:])) if pattern else None
    totals = _products(b, shape, activations, strip, ahead)
    lanes = b.target.lanes(strip.start.element)
    width, results = min(strip_rows(b.target), lanes), []
    for number, line in enumerate(totals):
        for column in range(0, len(line), width):
            rows = summed(b, line[column : column + width], shape.run)
            for row, vector in enumerate(rows, number * len(rows)):
                results.append((row * shape.sums_stride + column, vector))
    for is_added in b.branches(adds != 0):
        for offset, vector in results:
            b.store(sums + offset, vector + b.load(sums + offset, width) if is_added else vector)


def _products(
    b: Builder, shape: DotShape, activations: Activations, strip: Strip, ahead: Prefetch | None
) -> list[list[Register]]:
    """For each vector of activations, its unsummed products with each row of the strip."""
    lanes, run = b.target.lanes(strip.start.element), shape.run
    rows = [strip.row(number) for number in range(strip_rows(b.target))]
    zero = b.constant(0, strip.start.element.vector(lanes))
    totals = [[b.variable(zero) for _ in rows] for _ in range(shape.vectors)]
    prefetch = ahead.stepper(b) if ahead else lambda: None

    def multiply(step: Register, mask: Register | None) -> None:
        place = activations.start + step * (lanes // run)
        vectors = [b.load(place + i * activations.stride, lanes) for i in range(shape.vectors)]
        for column, row in enumerate(rows):
            piece = (row + step).load(run, mask)
            repeats = [lane % run for lane in range(lanes)]
            factor = b.shuffle(piece, repeats) if run > 1 else b.splat(piece, lanes)
            for vector, line in zip(vectors, totals):
                line[column].value = shape.format.multiply_add(vector, factor, line[column].value)

    turn = steps_in_a_turn(run, lanes)
    whole = b.value(strip.depth) & -turn
    with b.loop(0, whole, turn) as step:
        prefetch()
        for offset in range(0, turn, run):
            multiply(step + offset, None)
    if shape.is_ragged:
        with b.loop(whole, strip.depth, run) as step:
            multiply(step, b.first_lanes(strip.depth - step, run) if run > 1 else None)
    return [[total.value for total in line] for line in totals]


def summed(b: Builder, columns: list[Register], run: int) -> list[Register]:
    """Sum the lanes of each run. Gives a vector across the columns for each row of activations."""
    lanes, count = columns[0].lanes, len(columns)
    for size in (1 << power for power in range(run.bit_length() - 1)):
        # Two vectors become one, in which the first has the lanes where this bit is clear.
        kept = [lanes + i if i & size else i for i in range(lanes)]
        swapped = [i ^ size for i in kept]
        pairs = zip(columns[::2], columns[1::2] or columns)
        columns = [b.shuffle(x, kept, y) + b.shuffle(x, swapped, y) for x, y in pairs]
    vectors = transposed(b, columns, run)
    return [
        b.shuffle(vector, range(first, first + count))
        for first in range(0, lanes, max(run, count))
        for vector in vectors
    ]

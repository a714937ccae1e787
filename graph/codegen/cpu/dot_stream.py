"""A few rows of activations times a panel of a large weight, as in decoding. Memory bounds it.

A core gets far more from memory if it reads several long *streams* at once, since the processor
prefetches each on its own. So the panel's rows are cut into a few spans, and each pass takes dot
products with the next row of every span.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from eagertrace.graph.codegen.cpu import fixed_point
from eagertrace.graph.codegen.cpu.axes import cases, ceil_div, quotient, steps_with_tail
from eagertrace.graph.codegen.cpu.dot_microkernel import Activations, summed
from eagertrace.graph.codegen.cpu.prefetching import STREAM_AHEAD, STREAMS
from eagertrace.graph.codegen.cpu.shared import call_shared
from eagertrace.graph.codegen.cpu.weight_formats import WeightFormat, Weights
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import Index, Register

_TALLEST = 4  # Rows of activations in a tile. With three streams, they fill AVX2's registers.
PANEL = 1024  # Columns. Each panel starts its streams anew.

Totals = list[list[Register]]  # For each row of activations and each stream, a vector to be summed.
Lookahead = Callable[[Register], Register] | None  # From a step, the byte of its row to prefetch.


def most_rows(format: WeightFormat) -> int:
    """With more, the arithmetic bounds it, or widening the same codes again and again."""
    return _TALLEST if format.block > 1 else 2 * _TALLEST


class Streaming(NamedTuple):
    """What shapes the code."""

    format: WeightFormat
    rows: tuple[int, ...]  # How many there may be.
    digits: int  # Of an activation in fixed point. With 0, they stay floats.
    has_ragged_depth: bool


class Panel(NamedTuple):
    """The arguments, other than the weight itself."""

    packed: Any  # The rows, and then room for `fixed_point.convert`.
    row_stride: Any
    rows: Any
    sums: Any  # [row, PANEL].
    columns: Any
    weight_stride: Any
    depth: Any


def multiply_streamed(b: Builder, spec: Streaming, panel: Panel, weights: Weights) -> None:
    call_shared(b, _emit, spec, [*panel, *weights.arguments()])


def _emit(b: Builder, spec: Streaming) -> None:
    panel = Panel(*b.arguments[: len(Panel._fields)])
    weights = Weights.received(spec.format, b.arguments)
    floats = Activations(panel.packed, panel.row_stride)
    if spec.digits:
        _emit_in_fixed_point(b, spec, panel, weights, floats)
        return
    # Rows are shared evenly among tiles, of which the last two may overlap.
    tiles = ceil_div(panel.rows, _TALLEST)
    heights = sorted({ceil_div(rows, ceil_div(rows, _TALLEST)) for rows in spec.rows})
    for height in cases(b, ceil_div(panel.rows, tiles), heights):
        streams = min(STREAMS, (b.target.registers - _TALLEST) // height)
        for columns, starts in _sweep(b, panel, weights, streams):
            with b.loop(tiles) as tile:
                top = b.minimum(tile * height, panel.rows - height)
                rows = [top + row for row in range(height)]
                # With little arithmetic, the processor runs far enough ahead by itself.
                ahead = _lookahead(b, panel, weights, tile, tiles) if height > 2 else None
                totals = _dots(b, floats, rows, starts, panel.depth, spec.has_ragged_depth, ahead)
                _store_sums(b, panel.sums + top * PANEL, columns, totals)


def _emit_in_fixed_point(
    b: Builder, spec: Streaming, panel: Panel, weights: Weights, floats: Activations
) -> None:
    room = panel.packed + panel.rows * panel.row_stride
    fixed = Activations(room, fixed_point.row_size(b.target, panel.depth))
    shape = fixed_point.Shape(spec.format, spec.digits, spec.has_ragged_depth)
    for fits in b.branches(fixed_point.convert(b, shape, floats, panel.rows, panel.depth, fixed)):
        if fits:
            for rows in cases(b, panel.rows, spec.rows):
                for columns, starts in _sweep(b, panel, weights, max(STREAMS // rows, 1)):
                    totals = fixed_point.dots(b, shape, fixed, rows, panel.depth, starts)
                    _store_sums(b, panel.sums, columns, totals)
        else:  # This is rare, so its code is kept short.
            for columns, starts in _sweep(b, panel, weights, 1):
                with b.loop(panel.rows) as row:
                    totals = _dots(b, floats, [row], starts, panel.depth, spec.has_ragged_depth)
                    _store_sums(b, panel.sums + row * PANEL, columns, totals)


def _sweep(
    b: Builder, panel: Panel, weights: Weights, streams: int
) -> Iterator[tuple[list[Register], list[Weights]]]:
    """Emit the block in a loop over the spans. They overlap if the columns do not divide evenly."""
    span = ceil_div(panel.columns, streams)
    firsts = [b.minimum(i * span, panel.columns - span) for i in range(streams)]
    with b.loop(span) as offset:
        columns = [first + offset for first in firsts]
        yield columns, [weights + column * panel.weight_stride for column in columns]


def _lookahead(
    b: Builder, panel: Panel, weights: Weights, tile: Register, tiles: Register
) -> Lookahead:
    """A second tile finds the weight's rows in cache, so the two fetch the next between them."""
    half = quotient(tile * panel.depth, 2)
    first = b.select(tiles == 1, STREAM_AHEAD, weights.bytes(panel.weight_stride + half))
    return lambda step: first + (b.value(weights.bytes(step)) >> (tiles - 1))


def _store_sums(b: Builder, sums: Register, columns: list[Register], totals: Totals) -> None:
    for row, vectors in enumerate(totals):
        for column, total in zip(columns, _sums_of_lanes(b, vectors)):
            sums[column + row * PANEL] = total


def _sums_of_lanes(b: Builder, vectors: list[Register]) -> list[Register]:
    """A column's sum is taken in one order, whichever stream it falls to."""
    lanes, sums = vectors[0].lanes, []
    for first in range(0, len(vectors), 2):
        pair = (vectors[first : first + 2] * 2)[:2]
        both = summed(b, pair, lanes)[0]
        sums += [both[0], both[1]]
    return sums


def _dots(
    b: Builder,
    activations: Activations,
    rows: Sequence[Index],
    streams: list[Weights],
    depth: Register,
    is_ragged: bool,
    ahead: Lookahead = None,
) -> Totals:
    element, format = streams[0].element, streams[0].format
    lanes = b.target.lanes(element)
    size = max(lanes, format.block)
    totals = [[b.variable(0, element.vector(lanes)) for _ in streams] for _ in rows]
    cells = [(row, column) for row in range(len(rows)) for column in range(len(streams))]
    if len(rows) <= len(streams):  # The fewer operands stay in registers, and the others pass by.
        cells.sort(key=lambda cell: cell[1])
    for step, mask in steps_with_tail(b, depth, size, is_ragged):
        if ahead:
            for stream in streams:
                b.prefetch(stream.address() + ahead(step))
        starts = [activations.start + (step + row * activations.stride) for row in rows]
        inputs = [b.pieces(b.load(start, size, mask), lanes) for start in starts]
        factors = [b.pieces((stream + step).load(size, mask), lanes) for stream in streams]
        for row, column in cells:
            total = totals[row][column]
            for x, factor in zip(inputs[row], factors[column]):
                total.value = format.multiply_add(x, factor, total.value)
    return [[total.value for total in line] for line in totals]

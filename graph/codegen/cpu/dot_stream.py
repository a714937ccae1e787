"""A few rows of activations times a panel of a large weight, as in decoding. Memory bounds it.

A core gets far more from memory if it reads several long *streams* at once, since the processor
prefetches each on its own. So the panel's rows are cut into a few spans, and each pass takes dot
products with the next row of every span.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from eagertrace.graph.codegen.cpu import fixed_point
from eagertrace.graph.codegen.cpu.axes import cases, ceil_div, steps_with_tail
from eagertrace.graph.codegen.cpu.dot_microkernel import Activations, summed
from eagertrace.graph.codegen.cpu.prefetching import STREAMS
from eagertrace.graph.codegen.cpu.shared import call_shared
from eagertrace.graph.codegen.cpu.weight_formats import WeightFormat, Weights
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import Register

MOST_ROWS = 4  # With more, arithmetic takes longer than reading the weight.
PANEL = 1024  # Columns. Each panel starts its streams anew.

Totals = list[list[Register]]  # For each row of activations and each stream, a vector to be summed.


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
    for rows in cases(b, panel.rows, spec.rows):
        streams = min(STREAMS, (b.target.registers - MOST_ROWS) // rows)
        dots = functools.partial(_dots, b, floats, rows, panel.depth, spec.has_ragged_depth)
        _sweep(b, panel, weights, streams, dots)


def _emit_in_fixed_point(
    b: Builder, spec: Streaming, panel: Panel, weights: Weights, floats: Activations
) -> None:
    room = panel.packed + panel.rows * panel.row_stride
    fixed = Activations(room, fixed_point.row_size(b.target, panel.depth))
    shape = fixed_point.Shape(spec.format, spec.digits, spec.has_ragged_depth)
    for fits in b.branches(fixed_point.convert(b, shape, floats, panel.rows, panel.depth, fixed)):
        if fits:
            for rows in cases(b, panel.rows, spec.rows):
                dots = functools.partial(fixed_point.dots, b, shape, fixed, rows, panel.depth)
                _sweep(b, panel, weights, max(STREAMS // rows, 1), dots)
        else:  # This is rare, so its code is kept short.
            with b.loop(panel.rows) as row:
                one = floats._replace(start=floats.start + row * floats.stride)
                dots = functools.partial(_dots, b, one, 1, panel.depth, spec.has_ragged_depth)
                _sweep(b, panel._replace(sums=panel.sums + row * PANEL), weights, 1, dots)


def _sweep(
    b: Builder,
    panel: Panel,
    weights: Weights,
    streams: int,
    dots: Callable[[list[Weights]], Totals],
) -> None:
    """The last spans overlap if the columns do not divide evenly."""
    span = ceil_div(panel.columns, streams)
    starts = [b.minimum(i * span, panel.columns - span) for i in range(streams)]
    with b.loop(span) as offset:
        columns = [start + offset for start in starts]
        totals = dots([weights + column * panel.weight_stride for column in columns])
        for row, vectors in enumerate(totals):
            for column, total in zip(columns, _sums_of_lanes(b, vectors)):
                panel.sums[column + row * PANEL] = total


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
    rows: int,
    depth: Register,
    is_ragged: bool,
    streams: list[Weights],
) -> Totals:
    element = streams[0].element
    lanes = b.target.lanes(element)
    size = max(lanes, streams[0].format.block)
    totals = [[b.variable(0, element.vector(lanes)) for _ in streams] for _ in range(rows)]
    for step, mask in steps_with_tail(b, depth, size, is_ragged):
        starts = [activations.start + (step + row * activations.stride) for row in range(rows)]
        inputs = [b.pieces(b.load(start, size, mask), lanes) for start in starts]
        for number, stream in enumerate(streams):
            factors = b.pieces((stream + step).load(size, mask), lanes)
            for pieces, line in zip(inputs, totals):
                for x, factor in zip(pieces, factors):
                    line[number].value = stream.format.multiply_add(x, factor, line[number].value)
    return [[total.value for total in line] for line in totals]

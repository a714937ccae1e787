"""The gemm for a few rows times a large weight that is [in, out], as in decoding with GPT-2.

It is bound by memory, which is quickest when it is read in a few long streams. So threads share the
depth, and add a multiple of each weight row to partial sums. A second step adds those up. The
chunks of the depth do not depend on the number of threads, and so neither does the rounding.
"""

from __future__ import annotations

from typing import NamedTuple

from eagertrace.graph.codegen.cpu.axes import (
    Axes,
    Gemm,
    cases,
    ceil_div,
    is_multiple,
    locate,
    loosened,
    merged,
    open_ended,
    quotient,
    steps_with_tail,
    unravel,
    volume,
)
from eagertrace.graph.codegen.cpu.prefetching import STREAMS
from eagertrace.graph.codegen.cpu.weight_formats import WeightFormat, Weights, plain
from eagertrace.graph.codegen.kernel import Epilogue, Kernel, KernelCall, Operand, Planner, Result
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import Register

MOST_ROWS = 3  # Each holds a factor for every stream in a register.
# The partial sums are as many times smaller than the weight as a chunk is long. The number of
# chunks is a multiple of a few, so that threads get equal shares.
_LONGEST_CHUNK, _CHUNKS = 128, 4
SHALLOWEST = 256  # With less depth, the chunks would be too short.
_RUN_BYTES = 16 << 10  # Of a weight row, at most, so that the sums stay in the first-level cache.


class _Place(NamedTuple):
    """Where one run of columns finds its operands and its sums."""

    left: Register
    row_axes: Axes
    along_left: Register
    right: Weights
    along_right: Register
    sums: Register
    stride: Register  # Of the rows of `sums`.
    width: Register


def add_row_gemm(plan: Planner, left: Operand, right: Operand, gemm: Gemm, result: Result) -> None:
    """It has no batch, and at most `MOST_ROWS` rows. With none, it does nothing."""
    format, (depth,), rows = plain(right.dtype), merged(gemm.depth), volume(gemm.rows)
    columns, lanes = gemm.columns.size, jit.target().vector_bytes // left.dtype.itemsize
    chunks = ceil_div(depth.size, _CHUNKS * _LONGEST_CHUNK) * _CHUNKS
    stride = ceil_div(columns, lanes) * lanes
    run = ceil_div(stride, ceil_div(stride * left.dtype.itemsize, _RUN_BYTES) * lanes) * lanes
    partial = plan.scratch(left.dtype, chunks * rows * stride)
    spec = (
        format,
        not is_multiple(columns, lanes),
        loosened(open_ended(merged(gemm.rows)), kept=1),
    )
    shared: list[Operand | int] = [partial, rows, columns, stride, chunks]
    work = rows * stride // lanes
    plan.step(
        Kernel(_emit_chunks, spec), [*shared, left, right, *depth[:3], run], work * depth.size
    )
    kernel = Kernel(_emit_totals, (*spec, result.epilogue))
    plan.step(kernel, [*shared, *result.arguments], work * (4 * chunks + 16))


def _emit_chunks(
    b: Builder, call: KernelCall, format: WeightFormat, is_ragged: bool, row_axes: Axes
) -> None:
    partial = call.pointer(format.dtype)
    rows, columns, stride, chunks = (call.integer() for _ in range(4))
    left, right = call.pointer(format.dtype), Weights.take(format, call)
    depth, along_left, along_right, run = (call.integer() for _ in range(4))
    lanes, runs = b.target.lanes(right.element), ceil_div(columns, run)
    length = ceil_div(depth, chunks)
    with b.loop(*call.share(b.minimum(rows, 1) * chunks * runs)) as unit:
        chunk, piece = unravel(unit, [runs])
        column, first = piece * run, chunk * length
        width, sums = b.minimum(columns - column, run), partial + (chunk * rows * stride + column)
        with b.loop(rows) as row, b.loop(0, width, lanes) as offset:
            b.store(sums + (row * stride + offset), b.constant(0, right.element.vector(lanes)))
        place = _Place(left, row_axes, along_left, right + column, along_right, sums, stride, width)
        count = b.maximum(b.minimum(length, depth - first), 0)
        span = quotient(count, STREAMS)
        for size in cases(b, rows, range(1, MOST_ROWS + 1)):
            with b.loop(first, first + span) as step:
                _add_rows(b, place, size, [step + i * span for i in range(STREAMS)], is_ragged)
            with b.loop(first + STREAMS * span, first + count) as step:
                _add_rows(b, place, size, [step], is_ragged)


def _add_rows(b: Builder, place: _Place, rows: int, steps: list[Register], is_ragged: bool) -> None:
    """Add the multiples of these rows of the weight to the partial sums."""
    lanes = b.target.lanes(place.right.element)
    starts = [place.left + locate(row, place.row_axes).left for row in range(rows)]
    factors = [[b.splat(x[step * place.along_left], lanes) for step in steps] for x in starts]
    lines = [place.right + step * place.along_right for step in steps]
    for offset, mask in steps_with_tail(b, place.width, lanes, is_ragged):
        weights = [(line + offset).load(lanes, mask) for line in lines]
        for row, own in enumerate(factors):
            to = place.sums + (row * place.stride + offset)
            total = b.load(to, lanes)
            for factor, weight in zip(own, weights):
                total = b.fma(factor, weight, total)
            b.store(to, total)


def _emit_totals(
    b: Builder,
    call: KernelCall,
    format: WeightFormat,
    is_ragged: bool,
    row_axes: Axes,
    epilogue: Epilogue,
) -> None:
    partial = call.pointer(format.dtype)
    rows, columns, stride, chunks = (call.integer() for _ in range(4))
    store, lanes = epilogue.bind(b, call), b.target.vector_bytes // format.dtype.itemsize
    across = ceil_div(columns, lanes)
    with b.loop(*call.share(rows * across)) as unit:
        row, vector = unravel(unit, [across])
        start, column = partial + unit * lanes, vector * lanes
        total = b.variable(b.load(start, lanes))
        with b.loop(1, chunks) as chunk:
            total.value += b.load(start + chunk * rows * stride, lanes)
        mask = b.first_lanes(columns - column, lanes) if is_ragged else None
        store(total.value, locate(row, row_axes).row, column, mask)

"""The gemm that packs activations and not weights. Both must run along the depth.

    for each block of rows:         pack them
      for each panel of columns:    `dot_panel.py`, and then the epilogue

Rows are interleaved, as many to a vector as fit. Those that remain get vectors of their own.
"""

from __future__ import annotations

from collections.abc import Sequence

from eagertrace.graph.codegen.cpu.axes import (
    Axes,
    Gemm,
    ceil_div,
    is_fixed,
    is_multiple,
    locate,
    loosened,
    merged,
    open_ended,
    pieces,
    quotient,
    unravel,
    volume,
)
from eagertrace.graph.codegen.cpu.dot_microkernel import (
    MOST_VECTORS,
    STREAM_BYTES,
    most_streamed,
    pack_activations,
    strip_rows,
)
from eagertrace.graph.codegen.cpu.dot_panel import (
    PANEL,
    RUN_BYTES,
    SLAB_BYTES,
    Block,
    Dots,
    multiply_panel,
)
from eagertrace.graph.codegen.cpu.prefetching import STREAMED
from eagertrace.graph.codegen.cpu.weight_formats import WeightFormat, Weights
from eagertrace.graph.codegen.kernel import Epilogue, Kernel, KernelCall, Operand, Planner, Result
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.ops.variables.expressions import maximum, minimum, typical

_FEWEST_IN_A_BLOCK, _MOST_IN_A_BLOCK = 48, 192  # Rows. Fewer could not hide reading the weight.
_MOST_SINGLE_ROWS = 4  # More are quicker in a vector that they do not fill.


def add_dot_gemm(
    plan: Planner,
    left: Operand,
    format: WeightFormat,
    parts: Sequence[Operand],
    gemm: Gemm,
    result: Result,
) -> None:
    target, dtype = jit.target(), left.dtype
    batches, rows, depth = volume(gemm.batch), volume(gemm.rows), volume(gemm.depth)
    columns, lanes = gemm.columns.size, target.vector_bytes // dtype.itemsize
    height = target.vector_bytes // RUN_BYTES  # Interleaved rows in a vector.
    vectors = (rows + max(height - 1 - _MOST_SINGLE_ROWS, 0)) // height
    if height <= most_streamed(format):
        vectors *= minimum(rows // (most_streamed(format) + 1), 1)
    single_rows = maximum(rows - vectors * height, 0)
    fitting = target.cache_bytes // 2 // SLAB_BYTES
    most = min(max(fitting, _FEWEST_IN_A_BLOCK), _MOST_IN_A_BLOCK) // height
    blocks = maximum(ceil_div(vectors, most), 1)
    # Without interleaved rows, the activations are small enough to need no slabs.
    is_cut = 1 if format.is_narrow else minimum(vectors, 1)
    slabs = 1 + is_cut * ((depth * dtype.itemsize - 1) // SLAB_BYTES)
    unit = STREAM_BYTES // dtype.itemsize if format.is_narrow else 2 * lanes
    slab = ceil_div(depth, slabs * unit) * unit
    # The odd vector spreads the rows over the sets of the cache.
    row_stride = (ceil_div(depth, lanes) + 1) * lanes

    is_large = format.is_narrow or typical(columns * depth) * format.bits > 8 * STREAMED
    spec = Dots(
        format,
        *_tile_sizes(vectors, single_rows, blocks, most_streamed(format) * is_large),
        prefetches=is_large,
        has_several_tiles=is_fixed(vectors) and vectors // blocks > MOST_VECTORS,
        has_ragged_depth=not is_multiple(depth, STREAM_BYTES // dtype.itemsize),
    )
    axes = [loosened(open_ended(merged(each)), kept=1) for each in (gemm.batch, gemm.rows)]
    block_rows = minimum(vectors, most) * height + single_rows
    packed = plan.scratch(dtype, block_rows * row_stride, per_thread=True)
    sums = plan.scratch(dtype, block_rows * PANEL, per_thread=True)
    sizes = (batches, rows, vectors, blocks, columns, gemm.columns.right, depth, slab, row_stride)
    plan.step(
        Kernel(_emit, (spec, *axes, not is_multiple(columns, lanes), result.epilogue)),
        [left, *parts, packed, sums, *sizes, *result.arguments],
        batches * rows * columns * (depth + 4) // lanes,
    )


def _tile_sizes(
    vectors: int, single_rows: int, blocks: int, streamed: int
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    """The microkernels to compile: all, or those that a fixed number of rows needs."""
    every = tuple(range(1, MOST_VECTORS + 1))
    if not is_fixed(vectors):
        return every, every, tuple(range(1, streamed + 1))
    if not vectors and single_rows <= streamed:
        return (), (), (single_rows,)
    return _even_parts(vectors // blocks, ceil_div(vectors, blocks)), _even_parts(single_rows), ()


def _even_parts(*counts: int) -> tuple[int, ...]:
    splits = [(count, ceil_div(count, MOST_VECTORS)) for count in counts if count]
    return tuple(sorted({n for count, by in splits for n in (count // by, ceil_div(count, by))}))


def _emit(
    b: Builder,
    call: KernelCall,
    spec: Dots,
    batch: Axes,
    row_axes: Axes,
    is_ragged: bool,
    epilogue: Epilogue,
) -> None:
    dtype = spec.format.dtype
    left, right = call.pointer(dtype), Weights.take(spec.format, call)
    packed, sums = call.pointer(dtype), call.pointer(dtype)
    batches, rows, vectors, blocks, columns = (call.integer() for _ in range(5))
    stride, depth, slab, row_stride = (call.integer() for _ in range(4))
    store, lanes = epilogue.bind(b, call), b.target.lanes(right.element)
    height, unit = b.target.vector_bytes // RUN_BYTES, max(lanes, strip_rows(b.target))
    across, latest = ceil_div(columns, unit), b.variable(-1)
    start, stop = call.share(batches * blocks * across)
    with pieces(b, start, stop, across, PANEL // unit) as (line, first, count):
        item, block = unravel(line, [blocks])
        origin, before = locate(item, batch), quotient(block * vectors, blocks)
        own, top = quotient((block + 1) * vectors, blocks) - before, before * height
        own_rows = b.select(block == blocks - 1, rows - top, own * height)
        with b.when(latest.value != line):
            latest.value = line
            ranges = [(0, own * height, height)] if spec.interleaved else []
            ranges += [(own * height, own_rows, 1)] if spec.single or spec.streamed else []
            for begin, end, together in ranges:
                with b.loop(begin, end, together) as row:
                    numbers = [b.minimum(top + row + i, rows - 1) for i in range(together)]
                    sources = [left + (origin.left + locate(n, row_axes).left) for n in numbers]
                    to = packed + row * row_stride
                    pack_activations(b, sources, depth, spec.has_ragged_depth, to)

        column, single_rows = first * unit, b.maximum(own_rows - own * height, 0)
        width = b.minimum(count * unit, columns - column)
        arguments = Block(packed, row_stride, own, single_rows, sums, width, stride, depth, slab)
        multiply_panel(b, spec, arguments, right + (origin.right + column * stride))
        with b.loop(own_rows) as i:
            place = origin.row + locate(top + i, row_axes).row
            with b.loop(0, width, lanes) as offset:
                mask = b.first_lanes(width - offset, lanes) if is_ragged else None
                vector = b.load(sums + (i * PANEL + offset), lanes)
                store(vector, place, origin.column + column + offset, mask)

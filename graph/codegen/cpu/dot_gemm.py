"""The gemm that packs activations and not weights. Both must run along the depth.

    for each block of rows:         pack them
      for each panel of columns:    `dot_panel.py` or `dot_stream.py`, and then the epilogue

Rows are interleaved, as many to a vector as fit. Those that remain get vectors of their own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from eagertrace.graph.codegen.cpu import dot_stream, fixed_point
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
    WIDENED_BYTES,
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
from eagertrace.graph.codegen.cpu.dot_stream import Panel, Streaming, multiply_streamed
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
    rounded_to: torch.dtype | None = None,
) -> None:
    """`rounded_to` is the dtype that the activations had before they were widened."""
    target, dtype = jit.target(), format.dtype
    batches, rows, depth = volume(gemm.batch), volume(gemm.rows), volume(gemm.depth)
    columns, lanes = gemm.columns.size, target.vector_bytes // dtype.itemsize
    is_large = format.is_narrow or typical(columns * depth) * format.bits > 8 * STREAMED
    streaming = _streaming(format, rows, depth, rounded_to or dtype) if is_large else None

    height = target.vector_bytes // RUN_BYTES  # Interleaved rows in a vector.
    vectors = (rows + max(height - 1 - _MOST_SINGLE_ROWS, 0)) // height
    if streaming and height <= dot_stream.most_rows(format):
        vectors *= minimum(rows // (dot_stream.most_rows(format) + 1), 1)
    single_rows = maximum(rows - vectors * height, 0)
    fitting = target.cache_bytes // 2 // SLAB_BYTES
    most = min(max(fitting, _FEWEST_IN_A_BLOCK), _MOST_IN_A_BLOCK) // height
    blocks = maximum(ceil_div(vectors, most), 1)
    # Without interleaved rows, the activations are small enough to need no slabs.
    is_cut = 1 if format.is_narrow else minimum(vectors, 1)
    slabs = 1 + is_cut * ((depth * dtype.itemsize - 1) // SLAB_BYTES)
    unit = WIDENED_BYTES // dtype.itemsize if format.is_narrow else 2 * lanes
    slab = ceil_div(depth, slabs * unit) * unit
    # The odd vector spreads the rows over the sets of the cache.
    row_stride = (ceil_div(depth, lanes) + 1) * lanes
    is_ragged = not is_multiple(depth, WIDENED_BYTES // dtype.itemsize)
    tiles = Dots(
        format,
        *_tile_sizes(vectors, single_rows, blocks),
        is_always_interleaved=is_fixed(vectors) and vectors > 0,
        prefetches=is_large,
        has_several_tiles=is_fixed(vectors) and vectors // blocks > MOST_VECTORS,
        has_ragged_depth=is_ragged,
    )

    block_rows = minimum(vectors, most) * height + single_rows
    packed_size, sums_size = block_rows * row_stride, block_rows * PANEL
    if streaming:
        sums_size += max(streaming.rows) * dot_stream.PANEL
    if streaming and streaming.digits:
        packed_size += max(streaming.rows) * fixed_point.row_size(target, depth)
    packed = plan.scratch(dtype, packed_size, per_thread=True)
    sums = plan.scratch(dtype, sums_size, per_thread=True)
    axes = [loosened(open_ended(merged(each)), kept=1) for each in (gemm.batch, gemm.rows)]
    ways = None if streaming and is_fixed(rows) else tiles, streaming
    spec = (format, *ways, *axes, is_ragged, not is_multiple(columns, lanes), result.epilogue)
    sizes = (batches, rows, vectors, blocks, columns, gemm.columns.right, depth, slab, row_stride)
    plan.step(
        Kernel(_emit, spec),
        [left, *parts, packed, sums, *sizes, *result.arguments],
        batches * rows * columns * (depth + 4) // lanes,
    )


def _streaming(format: WeightFormat, rows: int, depth: int, dtype: torch.dtype) -> Streaming | None:
    """None if the rows are sure to be too many."""
    if is_fixed(rows) and rows > dot_stream.most_rows(format):
        return None
    target = jit.target()
    counts = (rows,) if is_fixed(rows) else tuple(range(1, dot_stream.most_rows(format) + 1))
    digits = fixed_point.digits_for(target, format, dtype)
    step = max(target.vector_bytes // format.dtype.itemsize, format.block)
    is_whole = is_multiple(depth, fixed_point.block_size(target) if digits else step)
    return Streaming(format, counts, digits, has_ragged_depth=not is_whole)


def _tile_sizes(
    vectors: int, single_rows: int, blocks: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The microkernels to compile: all, or those that a fixed number of rows needs."""
    every = tuple(range(1, MOST_VECTORS + 1))
    if not is_fixed(vectors):
        return every, every
    return _even_parts(vectors // blocks, ceil_div(vectors, blocks)), _even_parts(single_rows)


def _even_parts(*counts: int) -> tuple[int, ...]:
    splits = [(count, ceil_div(count, MOST_VECTORS)) for count in counts if count]
    return tuple(sorted({n for count, by in splits for n in (count // by, ceil_div(count, by))}))


def _emit(
    b: Builder,
    call: KernelCall,
    format: WeightFormat,
    tiles: Dots | None,
    streaming: Streaming | None,
    batch: Axes,
    row_axes: Axes,
    has_ragged_depth: bool,
    has_ragged_width: bool,
    epilogue: Epilogue,
) -> None:
    left, right = call.pointer(format.dtype), Weights.take(format, call)
    packed, sums = call.pointer(format.dtype), call.pointer(format.dtype)
    batches, rows, vectors, blocks, columns = (call.integer() for _ in range(5))
    stride, depth, slab, row_stride = (call.integer() for _ in range(4))
    store, lanes = epilogue.bind(b, call), b.target.lanes(right.element)
    height, unit = b.target.vector_bytes // RUN_BYTES, max(lanes, strip_rows(b.target))
    is_streamed: Any = tiles is None
    panel: Any = dot_stream.PANEL if is_streamed else PANEL
    if tiles and streaming:
        is_streamed = rows <= dot_stream.most_rows(format)
        panel = b.select(is_streamed, dot_stream.PANEL, PANEL)
    across, latest = ceil_div(columns, unit), b.variable(-1)
    start, stop = call.share(batches * blocks * across)
    with pieces(b, start, stop, across, quotient(panel, unit)) as (line, first, count):
        item, block = unravel(line, [blocks])
        origin, before = locate(item, batch), quotient(block * vectors, blocks)
        own, top = quotient((block + 1) * vectors, blocks) - before, before * height
        own_rows = b.select(block == blocks - 1, rows - top, own * height)
        with b.when(latest.value != line):
            latest.value = line
            ranges = [(0, own * height, height)] if tiles and tiles.interleaved else []
            ranges += [(own * height, own_rows, 1)] if not tiles or tiles.single else []
            for begin, end, together in ranges:
                with b.loop(begin, end, together) as row:
                    numbers = [b.minimum(top + row + i, rows - 1) for i in range(together)]
                    sources = [left + (origin.left + locate(n, row_axes).left) for n in numbers]
                    to = packed + row * row_stride
                    pack_activations(b, sources, depth, has_ragged_depth, to)

        column, single_rows = first * unit, b.maximum(own_rows - own * height, 0)
        width = b.minimum(count * unit, columns - column)
        weights = right + (origin.right + column * stride)
        for streams in b.branches(is_streamed) if tiles and streaming else [is_streamed]:
            if streams and streaming:
                few = Panel(packed, row_stride, rows, sums, width, stride, depth)
                multiply_streamed(b, streaming, few, weights)
            elif tiles:
                many = Block(packed, row_stride, own, single_rows, sums, width, stride, depth, slab)
                multiply_panel(b, tiles, many, weights)
        with b.loop(own_rows) as i:
            place = origin.row + locate(top + i, row_axes).row
            with b.loop(0, width, lanes) as offset:
                mask = b.first_lanes(width - offset, lanes) if has_ragged_width else None
                vector = b.load(sums + (i * panel + offset), lanes)
                store(vector, place, origin.column + column + offset, mask)

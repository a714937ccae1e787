"""The one kernel behind matrix products, convolutions and their gradients.

    result[batch, row, column] = Σ left[batch, row, depth] * right[batch, depth, column]

Each of batch, rows and depth is any number of strided axes. The left operand is read in place,
an element at a time, and the right one in panels of adjacent columns.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import torch

from eagertrace.graph.codegen.cpu.axes import (
    Axes,
    Axis,
    ceil_div,
    dense_strides,
    filled_in,
    locate,
    loosened,
    merged,
    offsets,
    open_ended,
    pieces,
    quotient,
    unravel,
    volume,
)
from eagertrace.graph.codegen.cpu.microkernel import (
    CHEAP_EPILOGUE,
    Sums,
    multiply,
    multiply_in_registers,
    prefetch_pace,
    tile_height,
    tile_width,
)
from eagertrace.graph.codegen.cpu.packing import emit_packing, pack_block, packed_weight, part
from eagertrace.graph.codegen.kernel import (
    Banding,
    Epilogue,
    Kernel,
    KernelCall,
    Operand,
    Planner,
    Reach,
    Result,
    Store,
)
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import Index, Register
from eagertrace.graph.codegen.loops.primitives import TYPES
from eagertrace.graph.ir import nodes

# A slab is the part of a panel that a block of tiles uses before it moves on. A short one is soon
# there when it comes from memory, and a long one lets many rows be read in long runs.
_SLAB_BYTES, _LONG_SLAB_BYTES, _LONGEST_SLAB = 32 << 10, 128 << 10, 512
_LONGEST_PACKED = 64  # Rows that lie far apart share few cache sets, and more would not fit them.
_MOST_TILES = 32
# With this many tiles to use it, a slab arrives from memory in the time that the last one takes.
_FEWEST_TILES = 12
_STREAMS = 8
# Up to this depth, calling a tile and passing its sums through memory takes a noticeable share.
_SHALLOW = 160


@dataclasses.dataclass(frozen=True)
class Weight:
    """A right operand that is packed once. Its strides are those of a contiguous copy."""

    value: nodes.Value
    strides: tuple[int, ...]
    offset: int = 0
    pack: Callable[..., torch.Tensor] = packed_weight


_Strided = TypeVar("_Strided", bound=Weight | Operand)


def shifted(operand: _Strided, offset: int) -> _Strided:
    return dataclasses.replace(operand, offset=operand.offset + offset)


class Gemm(NamedTuple):
    batch: Axes
    rows: Axes
    depth: Axes
    columns: Axis


class Tiling(NamedTuple):
    """What shapes the code of a product. The numbers that its axes leave open are arguments."""

    dtype: torch.dtype
    width: int
    heights: tuple[int, ...]  # Tall tiles come first, and then tiles one row shorter.
    last_width: int  # Of a partial panel at the end, or 0.
    last_tile: int  # The width of the tiles in that panel.
    has_whole_panels: bool
    prefetches: bool
    is_shallow: bool  # Its many tiles are of one height, and each is done in one go.
    packs: Axis | None  # The source's steps along depth and columns, if tiles pack their own slabs.
    batch: Axes
    rows: Axes
    slabs: Axes
    depth: Axes  # Within a slab.


def add_gemm(
    plan: Planner,
    left: Operand,
    right: Weight | Operand,
    gemm: Gemm,
    result: Result,
    first_row: int = 0,
) -> None:
    """Add the steps that compute `product`."""
    target, dtype, columns = jit.target(), left.dtype, gemm.columns.size
    element = TYPES[dtype]
    width = tile_width(target, element, columns)
    rows, depth, batches = volume(gemm.rows), volume(gemm.depth), volume(gemm.batch)
    tiles, tall_tiles, heights = _tiles(rows, tile_height(target, element, width))
    panels, panel_bytes = ceil_div(columns, width), depth * width * dtype.itemsize

    packs, panel_stride = None, width * gemm.columns.right
    if not depth:
        right, gemm, panel_stride = left, gemm._replace(depth=(Axis(0),)), 0
    elif isinstance(right, Weight) or not _reads_well_in_place(gemm, width, dtype, tiles):
        if isinstance(right, Operand) and tiles <= _MOST_TILES and len(merged(gemm.depth)) == 1:
            # One block of tiles uses each slab, so it need be in no memory but their cache.
            packs = Axis(1, right=merged(gemm.depth)[0].right, column=gemm.columns.right)
        else:
            right, gemm = in_panels(plan, right, gemm, width)
            panel_stride = depth * width
    is_streamed = not packs and panel_stride > width and panels * panel_bytes > 2 * _SLAB_BYTES
    along_depth = merged(gemm.depth)
    is_large = panels * panel_bytes > target.cache_bytes
    if not packs and tiles == 1 and (is_large or (rows <= 2 and depth >= _STREAMS**2)):
        along_depth = _in_streams(along_depth)
    slab_bytes = _LONG_SLAB_BYTES if tiles > 2 * _MOST_TILES else _SLAB_BYTES
    longest = _LONGEST_PACKED if packs and is_large else _LONGEST_SLAB
    slabs, within = _slabs(along_depth, min(slab_bytes // (width * dtype.itemsize), longest))

    numbers: list[int] = []
    tiling = Tiling(
        dtype,
        width,
        heights,
        columns % width,
        _last_tile(columns, width, target.lanes(element)) if tiles > _FEWEST_TILES else width,
        columns >= width,
        packs.column == 1 and is_large if packs else is_streamed and tiles > 1,
        depth <= _SHALLOW and tiles > _MOST_TILES and volume(slabs) == 1,
        packs,
        *(
            loosened(axes, numbers, kept=width)
            for axes in (open_ended(merged(gemm.batch)), open_ended(merged(gemm.rows)))
        ),
        *(loosened(axes, numbers, kept=width) for axes in (slabs, within)),
    )
    # With few rows for each thread, threads split the columns, a group of panels at a time.
    most = min(target.cache_bytes // 3 // max(panel_bytes, 1), panels // 2)
    most = most if tiles > _MOST_TILES else 1
    group = max(size for size in range(1, max(most, 1) + 1) if panels % size == 0)
    sharers = 0 if packs else tiles if rows >= columns else tiles // _FEWEST_TILES
    sizes = (batches, rows, tiles, tall_tiles, columns, along_depth[len(slabs) - 1].size)
    # Every band reads all of the right operand again.
    is_light = panels * panel_bytes <= target.cache_bytes // 4
    has_bands = is_light and batches == 1 and sharers == tiles > _MOST_TILES
    plan.step(
        Kernel(_emit, (tiling, result.epilogue)),
        [left, right, *numbers, *sizes, first_row, panel_stride, group, sharers, *result.arguments],
        batches * rows * panels * width // target.lanes(element) * (depth + 4),
        _banding(gemm, tiles, heights[0]) if has_bands else None,
    )


def _banding(gemm: Gemm, tiles: int, height: int) -> Banding:
    """A part is the tiles that cover the same rows."""
    (rows, *other_rows), (depth, *other_depth) = merged(gemm.rows), merged(gemm.depth)
    in_result = merged(Axis(axis.size, row=axis.row) for axis in gemm.rows)
    part = height * gemm.columns.size if in_result[0].row == len(in_result) == 1 else None
    if other_rows or other_depth or not 0 <= (depth.size - 1) * depth.left < rows.left:
        return Banding(tiles, part, None)
    overlap = tiles * height - rows.size  # The last tile starts so much earlier.
    return Banding(
        tiles, part, Reach(rows.left, rows.size, tiles, height, overlap, overlap + height)
    )


def _tiles(rows: int, tallest: int) -> tuple[int, int, tuple[int, ...]]:
    """How many tiles cover the rows, how many of those are tall, and the heights to emit."""
    tiles = ceil_div(rows, tallest)
    height = ceil_div(rows, tiles)
    if tiles == 1 or tiles > _MOST_TILES:
        # Among so many, the last may as well overlap its neighbour, which halves the code.
        return tiles, tiles, (height,)
    height = min(rows // tiles + 1, tallest)
    return tiles, rows - tiles * (height - 1), (height, height - 1)


def _last_tile(columns: int, width: int, lanes: int) -> int:
    """A narrower tile for the last panel has to be compiled too, so it must save enough."""
    spare = -columns % width // lanes * lanes
    return width - spare if columns > width and 16 * spare >= columns else width


def _in_streams(depth: Axes) -> Axes:
    """Read a panel at several places at once, which keeps more lines and more sums on their way."""
    whole, *others = depth
    if others or whole.size % _STREAMS:
        return depth
    length = whole.size // _STREAMS
    return whole._replace(size=length), Axis(_STREAMS, whole.left * length, whole.right * length)


def _reads_well_in_place(gemm: Gemm, width: int, dtype: torch.dtype, tiles: int) -> bool:
    """Rows that lie far apart share few cache sets, which matters if many tiles read them."""
    is_close = gemm.depth[-1].right * dtype.itemsize <= 1024
    is_whole = gemm.columns.right == 1 and gemm.columns.size % width == 0
    return is_whole and (is_close or tiles <= 2)


def in_panels(
    plan: Planner, right: Weight | Operand, gemm: Gemm, width: int, reorders: bool = True
) -> tuple[Operand, Gemm]:
    """The right operand in panels, and the product with its strides there."""
    batch = tuple(Axis(axis.size if axis.right else 1, right=axis.right) for axis in gemm.batch)
    order = list(range(len(gemm.depth)))
    if reorders and isinstance(right, Operand):
        # Packing on each call is quickest if it keeps the order that the source has.
        order.sort(key=lambda i: -gemm.depth[i].right)
    depth = tuple(Axis(gemm.depth[i].size, right=gemm.depth[i].right) for i in order)
    columns, panels = gemm.columns, ceil_div(gemm.columns.size, width)
    if isinstance(right, Weight):
        outer = merged(batch)
        axes = tuple((axis.size, axis.right) for axis in (*outer, *merged(depth), columns))
        packed = plan.derive(
            right.pack,
            right.value,
            offset=right.offset,
            axes=axes,
            batch=len(outer),
            width=width,
        )
    else:
        count = volume(batch) * panels * volume(depth) * width
        packed = plan.scratch(right.dtype, count)
        spec = (right.dtype, open_ended(merged(batch)), merged(depth), columns, width)
        plan.step(Kernel(emit_packing, spec), [right, packed, volume(batch)], count // 2)
    strides = dense_strides([*(a.size for a in batch), panels, *(a.size for a in depth), width])
    along_depth = dict(zip(order, strides[len(batch) + 1 :]))
    return packed, gemm._replace(
        batch=tuple(a._replace(right=s if a.right else 0) for a, s in zip(gemm.batch, strides)),
        depth=tuple(a._replace(right=along_depth[i]) for i, a in enumerate(gemm.depth)),
        columns=Axis(columns.size, right=1),
    )


def _emit(b: Builder, call: KernelCall, tiling: Tiling, epilogue: Epilogue) -> None:
    left, right = call.pointer(tiling.dtype), call.pointer(tiling.dtype)
    has_slabs = tiling.slabs != (Axis(1),)
    batch, row_axes, slabs, (cut, *inner) = (filled_in(axes, call) for axes in tiling[-4:])
    batches, rows, tiles, tall_tiles, columns, cut_size = (call.integer() for _ in range(6))
    first_row, panel_stride, group, sharers = (call.integer() for _ in range(4))
    store = epilogue.bind(b, call)
    element, width, height = TYPES[tiling.dtype], tiling.width, tiling.heights[0]
    sums = b.stack(element, (_MOST_TILES if has_slabs else 1) * height * width)
    result_rows = merged(Axis(axis.size, row=axis.row) for axis in tiling.rows)
    result_rows = row_axes if len(row_axes) == 1 else result_rows
    has_one_width = not (tiling.has_whole_panels and tiling.last_width)
    is_inline = tiling.is_shallow and has_one_width and epilogue.cost <= CHEAP_EPILOGUE

    # Threads that keep to their own rows find them in their own cache in the next step.
    panels = ceil_div(columns, width)
    group = b.select(call.threads <= sharers, panels, group)
    groups = quotient(panels, group)
    is_small = group * panel_stride <= _SLAB_BYTES // element.size
    block = (
        b.select(is_small, 4, _MOST_TILES) if not has_slabs and not tiling.packs else _MOST_TILES
    )

    start, stop = call.share(batches * groups * tiles)
    with pieces(b, start, stop, tiles, block) as (unit, first_tile, count):
        item, group_index = unravel(unit, [groups])
        origin = locate(item, batch)
        origin = origin._replace(row=first_row + origin.row)
        pace = prefetch_pace(b, width, count, element)
        first_panel = group_index * group
        with b.loop(first_panel, first_panel + group) as panel, b.loop(volume(slabs)) as slab:
            indices = unravel(slab, [axis.size for axis in slabs[1:]])
            at, column = offsets(indices, slabs), panel * width
            length = b.minimum(cut_size - indices[-1] * cut.size, cut.size)
            depth, steps = [cut._replace(size=length), *inner], length * volume(inner)
            source = weights = right + origin.right + panel * panel_stride + at.right
            if tiling.packs:
                filled = b.minimum(columns - column, width) if tiling.last_width else width
                weights = _packed_slab(b, source, length, filled, tiling.packs, width)
                depth = [depth[0]._replace(right=width)]
            with b.loop(count) as index:
                tile = first_tile + index
                is_tall = tile < tall_tiles
                size = b.select(is_tall, height, height - 1)
                wanted = tile * (height - 1) + b.minimum(tile, tall_tiles)
                row = b.minimum(wanted, rows - size)
                tile_sums = sums + index * (height * width) if has_slabs else sums
                ahead = None
                if tiling.prefetches and tiling.packs:
                    # Each tile asks for one cache line of each of the next slab's rows.
                    line = index * (64 // element.size) % width
                    ahead = (source + length * tiling.packs.right + line, tiling.packs.right)
                elif tiling.prefetches:
                    ahead = (source + steps * (width + index * pace), pace)
                top, first = left + origin.left + at.left, origin.column + column
                if is_inline:
                    lines = _rows(top, row_axes, row, height)
                    found = multiply_in_registers(b, lines, weights, width, depth, ahead)
                    for number, vectors in enumerate(found):
                        with b.when(wanted - row <= number):
                            place = origin.row + locate(row + number, result_rows).row
                            _finish_vectors(
                                store, vectors, tiling.last_width or width, place, first
                            )
                else:
                    is_whole, to = column + width <= columns, Sums(tile_sums, width, slab > 0)
                    for tile_rows, tile_columns in _tile_shapes(b, tiling, is_tall, is_whole):
                        lines = _rows(top, row_axes, row, tile_rows)
                        multiply(b, lines, weights, tile_columns, depth, to, ahead)
                    with b.when(slab == volume(slabs) - 1):
                        for filled in _filled_widths(b, tiling, is_whole):
                            with b.loop(wanted - row, size) as i:
                                place = origin.row + locate(row + i, result_rows).row
                                line = tile_sums + i * width
                                _finish(b, store, epilogue, line, filled, place, first)


def _packed_slab(
    b: Builder, source: Register, depth: Register, columns: Index, steps: Axis, width: int
) -> Register:
    element = source.type.pointee
    assert element is not None
    slab, lanes = b.stack(element, _SLAB_BYTES // element.size), b.target.lanes(element)
    with b.loop(0, depth, lanes) as first:
        piece = Axis(part(b, depth, first, lanes), right=steps.right)
        across = Axis(columns, right=steps.column)
        pack_block(b, source + first * steps.right, piece, across, slab + first * width, width)
    return slab


def _slabs(depth: Axes, most: int) -> tuple[Axes, Axes]:
    """Cut the depth into slabs of at most `most` steps.

    Gives the axes that count slabs, and those within one. The last piece of the axis that is cut,
    which is in both, may be shorter.
    """
    cut = next(i for i in range(len(depth)) if volume(depth[i + 1 :]) <= most)
    axis = depth[cut]
    count = max(ceil_div(axis.size, most // volume(depth[cut + 1 :])), 1)
    length = ceil_div(axis.size, count)
    across = Axis(count, axis.left * length, axis.right * length) if count > 1 else Axis(1)
    return (*depth[:cut], across), (axis._replace(size=length), *depth[cut + 1 :])


def _rows(left: Register, axes: Axes, first: Register, count: int) -> list[Register]:
    *outer, inner = axes
    if outer and inner.size < count:
        return [left + locate(first + i, axes).left for i in range(count)]
    if not outer:
        # Constant distances from one address take no registers.
        return [left + first * inner.left + i * inner.left for i in range(count)]
    line, place = unravel(first, [inner.size])
    here = left + locate(line, outer).left + place * inner.left
    wrapped = left + locate(line + 1, outer).left + (place - inner.size) * inner.left
    select = left.builder.select
    return [select(place < inner.size - i, here, wrapped) + i * inner.left for i in range(count)]


def _tile_shapes(
    b: Builder, tiling: Tiling, is_tall: Register, is_whole: Register
) -> Iterator[tuple[int, int]]:
    """Emit a branch for each height and width that a tile may have."""
    for tall in b.branches(is_tall) if len(tiling.heights) > 1 else [True]:
        for whole in b.branches(is_whole) if tiling.last_tile < tiling.width else [True]:
            yield tiling.heights[0 if tall else 1], tiling.width if whole else tiling.last_tile


def _filled_widths(b: Builder, tiling: Tiling, is_whole: Register) -> Iterator[int]:
    """The whole panels and the partial one, if there are both, each get code that suits them."""
    has_both = tiling.has_whole_panels and tiling.last_width
    for whole in b.branches(is_whole) if has_both else [tiling.has_whole_panels]:
        yield tiling.width if whole else tiling.last_width


def _finish(
    b: Builder,
    store: Store,
    epilogue: Epilogue,
    sums: Register,
    count: int,
    row: Register,
    column: Register,
) -> None:
    """Pass one row of a tile through the epilogue."""
    assert sums.type.pointee is not None
    lanes = b.target.lanes(sums.type.pointee)
    for vector in b.turns(ceil_div(count, lanes), unrolled=epilogue.cost <= CHEAP_EPILOGUE):
        offset = vector * lanes
        mask = b.first_lanes(count - offset, lanes) if count % lanes else None
        store(b.load(sums + offset, lanes), row, column + offset, mask)


def _finish_vectors(
    store: Store, vectors: list[Register], count: int, row: Register, column: Register
) -> None:
    """The same for a row that is still in registers."""
    b, lanes = row.builder, vectors[0].lanes
    for offset, vector in zip(range(0, count, lanes), vectors):
        store(vector, row, column + offset, b.first_lanes(count - offset, lanes))

"""Plan the gemm on panels, which serves any strides: where its panels come from, and its tiles.

The left operand is read in place. All sizes are arguments of the kernel, which is in
`panel_kernel.py`. If they are fixed, only the microkernels that they need are compiled.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from eagertrace.graph.codegen.cpu.axes import (
    Axes,
    Axis,
    Gemm,
    ceil_div,
    is_exactly,
    is_fixed,
    loosened,
    merged,
    open_ended,
    volume,
)
from eagertrace.graph.codegen.cpu.microkernel import tile_height, tile_width
from eagertrace.graph.codegen.cpu.packing import Packer, Panels, in_panels, row_sharers
from eagertrace.graph.codegen.cpu.panel_kernel import Sizes, Source, Tiling, emit_gemm
from eagertrace.graph.codegen.cpu.prefetching import period_for
from eagertrace.graph.codegen.cpu.weight_formats import CACHE_LINE, WeightFormat, plain
from eagertrace.graph.codegen.kernel import Banding, Kernel, Operand, Planner, Reach, Result
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.loops.primitives import TYPES
from eagertrace.graph.ir.memory import dense_strides
from eagertrace.ops.variables.expressions import is_one, maximum, minimum, typical, varies

# A short slab is soon there when it comes from memory. A long one lets rows be read in long runs.
_SLAB_BYTES, _LONG_SLAB_BYTES, _LONGEST_SLAB = 32 << 10, 128 << 10, 512
# Each step of a slab that is copied is a stream of its own, which few tiles would wait for. So it
# has this many cache lines for each tile, between two counts of steps.
_COPIED_LINES_A_TILE, _FEWEST_COPIED, _LONG_COPY = 24, 32, 128
_MOST_TAPS = 64  # A slab has a cache line of channels for each.
# Tiles in a block, whose partial sums stay in cache. One that packs its own slabs needs more to
# repay that. With more than those, the gemm goes by rows.
_BLOCK, _PACKING_BLOCK, _TALL_BLOCK = 32, 64, 256
# With this many tiles to use it, a slab arrives from memory in the time that the last one takes.
_FEWEST_TILES = 12
_STREAMS = 8
# Up to this depth, calling a tile and passing its sums through memory takes a noticeable share.
_SHALLOW = 160
_CLOSE = 1024  # Bytes. Rows that lie farther apart share few cache sets.


def panel_width(dtype: torch.dtype, columns: int) -> int:
    return tile_width(jit.target(), TYPES[dtype], typical(columns))


def is_light(size: int) -> bool:
    """Whether so many bytes of panels stay in cache beside the rows that pass them."""
    return typical(size) <= jit.target().cache_bytes // 4


class _Slabs(NamedTuple):
    """The depth, cut into slabs along the first axis of `inside`."""

    outside: Axes
    inside: Axes  # With the strides that the microkernel sees.
    length: int  # Along the axis that is cut.
    stride: int  # Of that axis in the right operand.
    packer: Packer | None = None
    taps: int = 1


def add_panel_gemm(
    plan: Planner,
    left: Operand,
    right: Operand | Panels,
    gemm: Gemm,
    result: Result,
    first_row: int = 0,
) -> None:
    target, dtype, columns = jit.target(), left.dtype, gemm.columns.size
    lanes, width = target.lanes(TYPES[dtype]), panel_width(dtype, columns)
    rows, depth, batches = volume(gemm.rows), volume(gemm.depth), volume(gemm.batch)
    height = tile_height(target, TYPES[dtype], width)
    tiles, panels = ceil_div(rows, height), ceil_div(columns, width)
    panel_bytes = depth * width * dtype.itemsize
    tile_bytes = height * width * dtype.itemsize
    has_many_tiles = typical(tiles) > _BLOCK

    if is_exactly(depth, 0):
        right, gemm = Panels(left, 0), gemm._replace(depth=(Axis(0),))
    source = Source.PANELS
    if isinstance(right, Operand):
        source = _source(
            gemm, plain(right.dtype), width, has_many_tiles and is_light(panels * panel_bytes)
        )
        if source is Source.PANELS:
            right, gemm = in_panels(plan, right, gemm, width)
        else:
            right = Panels(right, width * gemm.columns.right)
    format = plain(right.operand.dtype)
    is_by_rows = source.packs and typical(tiles) > _PACKING_BLOCK
    slabs = _slabs(gemm, source, format, width, tiles, is_by_rows)
    is_shallow = is_fixed(depth) and depth <= _SHALLOW and is_one(volume(slabs.outside))
    is_shallow = is_shallow and has_many_tiles and not source.packs

    loops = (open_ended(merged(gemm.batch)), open_ended(merged(gemm.rows)), *slabs[:2])
    batch_axes, row_axes, outside, inside = (loosened(axes, kept=width) for axes in loops)
    in_result = merged(Axis(axis.size, row=axis.row) for axis in gemm.rows)
    is_large = typical(panels * panel_bytes) > 2 * _SLAB_BYTES
    has_few_tiles = typical(tiles) <= _FEWEST_TILES
    tiling = Tiling(
        format,
        source,
        slabs.packer,
        slabs.taps,
        width,
        (height,) if is_shallow else _heights(rows, height),
        columns % width if is_fixed(columns) else None,
        width if has_few_tiles or not is_fixed(columns) else _last_tile(columns, width, lanes),
        not is_fixed(columns) or columns >= width,
        _requests(source, gemm, dtype, width, typical(tiles)) if is_large else 0,
        period_for(width * dtype.itemsize, min(typical(tiles), _BLOCK)) if is_large else 1,
        is_by_rows,
        is_shallow,
        batch_axes,
        row_axes,
        outside,
        inside,
        open_ended(in_result) if len(loops[1]) > 1 else None,
    )
    slab_size = slabs.length * volume(slabs.inside[1:]) * width if source.packs else 0
    block, span, groups, sharers = (
        _sharing_by_rows(gemm, tiles, panels, slab_size * dtype.itemsize)
        if is_by_rows
        else _sharing(source, gemm, tiles, panels, panel_bytes, tile_bytes)
    )
    sums = plan.scratch(dtype, minimum(tiles, block) * span * height * width, per_thread=True)
    slab = plan.scratch(dtype, slab_size * (span if is_by_rows else 1), per_thread=True)
    sizes = Sizes(
        batches=batches,
        rows=rows,
        tiles=tiles,
        columns=columns,
        first_row=first_row,
        column_stride=gemm.columns.right,
        panel_stride=right.stride,
        depth_stride=slabs.stride,
        slab=slabs.length,
        block=block,
        span=span,
        groups=groups,
        slab_size=slab_size,
        sharers=sharers,
    )
    # Every band reads all of the right operand again.
    has_bands = not varies(gemm) and is_light(panels * panel_bytes) and not source.packs
    has_bands = has_bands and batches == 1 and sharers == tiles > _BLOCK
    plan.step(
        Kernel(emit_gemm, (tiling, result.epilogue)),
        [left, right.operand, sums, slab, *sizes, *result.arguments],
        batches * rows * panels * width // lanes * (depth + 4),
        _banding(gemm, tiles, height) if has_bands else None,
    )


def _source(gemm: Gemm, format: WeightFormat, width: int, is_worth_a_step: bool) -> Source:
    depth = merged(gemm.depth)
    if is_one(gemm.columns.right) and is_fixed(gemm.columns.size) and gemm.columns.size >= width:
        if typical(depth[-1].right) * format.dtype.itemsize <= _CLOSE and not format.is_narrow:
            return Source.IN_PLACE
        return Source.COPIED if len(depth) == 1 else Source.PANELS
    is_one_run = len(merged(Axis(axis.size, right=axis.right) for axis in depth)) == 1
    can_pack_slabs = is_one_run or _taps(depth) > 1
    return Source.PACKED if can_pack_slabs and not is_worth_a_step else Source.PANELS


def _taps(depth: Axes) -> int:
    """How many, if the depth is [block, *taps, channel] and the weight [block, channel, *taps]."""
    if len(depth) < 3 or varies([(axis.size, axis.right) for axis in depth]):
        return 1
    blocks, *taps, channels = (Axis(axis.size, right=axis.right) for axis in depth)
    run, *others = merged([blocks, channels, *taps])
    return volume(taps) if not others and run.right == 1 and volume(taps) <= _MOST_TAPS else 1


def _slabs(
    gemm: Gemm, source: Source, format: WeightFormat, width: int, tiles: int, is_by_rows: bool
) -> _Slabs:
    dtype = format.dtype
    depth, lanes = merged(gemm.depth), jit.target().lanes(TYPES[dtype])
    if source is Source.PANELS and is_one(tiles) and is_fixed(volume(depth)):
        depth = _in_streams(gemm, dtype)
    short, long = (
        min(size // (width * dtype.itemsize), _LONGEST_SLAB)
        for size in (_SLAB_BYTES, _LONG_SLAB_BYTES)
    )
    most = short + minimum(tiles // (_FEWEST_TILES + 1), 1) * (long - short)
    if source is Source.COPIED and not is_by_rows:
        longest = max(short // 2, _LONG_COPY)
        steps = _COPIED_LINES_A_TILE // ceil_div(width * dtype.itemsize, CACHE_LINE)
        most = minimum(maximum(tiles * steps, _FEWEST_COPIED), longest)
    taps = _taps(depth) if source is Source.PACKED else 1
    fitting = most if is_fixed(most) else short
    inner_sizes = [volume(depth[i + 1 :]) for i in range(len(depth))]
    first = next(i for i, n in enumerate(inner_sizes) if taps > 1 or (is_fixed(n) and n <= fitting))
    outside, (cut, *inner) = merged(depth[:first]), depth[first:]
    unit = lanes if source is Source.PACKED and not inner else 1  # So that it packs whole vectors.
    count = maximum(ceil_div(cut.size, maximum(most // volume(inner), 1)), 1)
    length = maximum(ceil_div(cut.size, count * unit) * unit, 1)
    if not source.packs:
        return _Slabs(outside, (cut, *inner), length, cut.right)

    strides = dense_strides([1, *(axis.size for axis in inner), width])
    outermost, *others = (axis._replace(right=step) for axis, step in zip((cut, *inner), strides))
    inside = (outermost, *merged(others)) if others else (outermost,)
    if source is Source.COPIED:
        return _Slabs(outside, inside, length, cut.right)
    # What a slab is a whole number of, as the source has it.
    run = Axis(volume(inner) if inner else cut.size, right=depth[-1].right if taps == 1 else 1)
    packer = Packer.of(format, width, run, gemm.columns, taps)
    return _Slabs(outside, inside, length, cut.right, packer, taps)


def _in_streams(gemm: Gemm, dtype: torch.dtype) -> Axes:
    """A lone tile reads a panel at several places at once, to keep more lines on their way."""
    whole, *others = depth = merged(gemm.depth)
    is_large = whole.size * typical(gemm.columns.size) * dtype.itemsize > jit.target().cache_bytes
    waits_for_sums = typical(volume(gemm.rows)) <= 2 and whole.size >= _STREAMS**2
    if others or whole.size % _STREAMS or not (is_large or waits_for_sums):
        return depth
    length = whole.size // _STREAMS
    return whole._replace(size=length), Axis(_STREAMS, whole.left * length, whole.right * length)


def _heights(rows: int, tallest: int) -> tuple[int, ...]:
    """Tiles share the rows evenly. Among many, the last may as well be part empty."""
    if not is_fixed(rows):
        is_many = typical(rows) > _FEWEST_TILES * tallest
        return (tallest,) if is_many else tuple(range(1, tallest + 1))
    tiles = ceil_div(rows, tallest)
    return (tallest,) if tiles > _BLOCK else tuple(sorted({rows // tiles, ceil_div(rows, tiles)}))


def _last_tile(columns: int, width: int, lanes: int) -> int:
    """A narrower tile for the last panel has to be compiled too, so it must save enough."""
    spare = -columns % width // lanes * lanes
    return width - spare if columns > width and 16 * spare >= columns else width


def _requests(source: Source, gemm: Gemm, dtype: torch.dtype, width: int, tiles: int) -> int:
    """How many lines of the next slab a tile has to prefetch in each step."""
    if source is Source.PANELS:
        return int(tiles > 1)
    if source is Source.IN_PLACE or not any(is_one(a.right) for a in (gemm.columns, *gemm.depth)):
        return 0
    return ceil_div(width * dtype.itemsize, CACHE_LINE * tiles)


def _sharing(
    source: Source, gemm: Gemm, tiles: int, panels: int, panel_bytes: int, tile_bytes: int
) -> tuple[int, int, int, int]:
    """The `block`, `span`, `groups` and `sharers` of the kernel's `Sizes`."""
    if source.packs:
        # A wide span reads long runs of each row. Its sums may fill a part of the cache.
        height = minimum(maximum(tiles, 1), _PACKING_BLOCK)
        fitting = jit.target().cache_bytes * 3 // 8 // (height * tile_bytes)
        span = minimum(maximum(fitting, 1), panels) if source is Source.COPIED else 1
        return _PACKING_BLOCK, span, panels, _packing_sharers(gemm, tiles)
    count, panels = panels, panels if is_fixed(panels) else 1  # A group has to divide them.
    panel_bytes = typical(panel_bytes)
    fitting = min(jit.target().cache_bytes // 3 // max(panel_bytes, 1), panels // 2)
    group = max(size for size in range(1, max(fitting, 1) + 1) if panels % size == 0)
    group = 1 + minimum(tiles // (_BLOCK + 1), 1) * (group - 1)
    is_tall = minimum(volume(gemm.rows) // gemm.columns.size, 1)
    # If all panels fit the first-level cache, a short block lets its rows stay there too.
    block = 4 if panels * panel_bytes <= _SLAB_BYTES else _BLOCK
    return block, 1, count // group, maximum(is_tall * tiles, tiles // _FEWEST_TILES)


def _sharing_by_rows(
    gemm: Gemm, tiles: int, panels: int, slab_bytes: int
) -> tuple[int, int, int, int]:
    """A group is one span, whose slabs leave room in the cache for those that are prefetched."""
    fitting = max(jit.target().cache_bytes * 3 // 8 // typical(slab_bytes), 1)
    span, groups = minimum(fitting, panels), ceil_div(panels, fitting)
    return _TALL_BLOCK, span, groups, _packing_sharers(gemm, tiles)


def _packing_sharers(gemm: Gemm, tiles: int) -> int:
    return maximum(tiles // (_PACKING_BLOCK // 2), minimum(row_sharers(gemm), tiles))


def _banding(gemm: Gemm, tiles: int, height: int) -> Banding:
    """A part is the tiles that cover the same rows."""
    (rows, *other_rows), (depth, *other_depth) = merged(gemm.rows), merged(gemm.depth)
    in_result = merged(Axis(axis.size, row=axis.row) for axis in gemm.rows)
    part = height * gemm.columns.size if in_result[0].row == len(in_result) == 1 else None
    if other_rows or other_depth or not 0 <= (depth.size - 1) * depth.left < rows.left:
        return Banding(tiles, part, None)
    return Banding(tiles, part, Reach(rows.left, rows.size, tiles, height, 0, height))

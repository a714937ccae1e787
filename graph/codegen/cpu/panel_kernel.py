"""The loops of the gemm on panels.

for each block of tiles, and each span of panels:
  for each slab of the depth:
    for each panel of the span:      pack its slab, unless it is in panels already
      for each tile of the block:    one call of the microkernel, which prefetches the next slab
                                     and, after the last slab, the epilogue

With many tiles, the two inner loops change places. The span's slabs then wait in the second-level
cache, and each row of the left operand is fetched once for all of them.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from eagertrace.graph.codegen.cpu.axes import (
    Axes,
    Axis,
    cases,
    ceil_div,
    is_exactly,
    is_fixed,
    is_multiple,
    locate,
    quotient,
    unravel,
    volume,
)
from eagertrace.graph.codegen.cpu.microkernel import (
    CHEAP_EPILOGUE,
    Sums,
    Unpacked,
    multiply,
    multiply_in_registers,
)
from eagertrace.graph.codegen.cpu.packing import Destination, Packer
from eagertrace.graph.codegen.cpu.prefetching import Pacing, Prefetch
from eagertrace.graph.codegen.cpu.weight_formats import WeightFormat, Weights
from eagertrace.graph.codegen.kernel import Epilogue, KernelCall
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import I64, Index, Register

_LATE_TILES = 32  # Enough to prefetch a slab between them.
_FEWEST_UNITS = 8  # Of work for each thread. With fewer, their shares would differ too much.


class Source(enum.Enum):
    """How the microkernel gets a slab of the right operand."""

    IN_PLACE = "its rows lie close enough together to serve as they are"
    PANELS = "an earlier step has packed all of it"
    COPIED = "the first tile reads it in place, and leaves a copy for the others"
    PACKED = "it is transposed or gathered just before the first tile"

    @property
    def packs(self) -> bool:
        return self in (Source.COPIED, Source.PACKED)


class Tiling(NamedTuple):
    """What shapes the code of a gemm. The numbers that its axes leave open are arguments."""

    format: WeightFormat
    source: Source
    packer: Packer | None
    taps: int  # For each channel in the source, if the packer has to reorder them.
    width: int
    heights: tuple[int, ...]  # Those that a tile may have. If only one, the last may be part empty.
    last_width: int | None  # Of a partial panel at the end, or 0. None if that varies.
    last_tile: int  # The width of the tiles in that panel.
    has_whole_panels: bool
    requests: int  # To prefetch, in each step of a tile,
    period: int  # or else once in so many steps.
    is_by_rows: bool  # Whether a tile's rows meet all panels of a span before the next tile's do.
    is_shallow: bool  # Each tile is done in one go.
    batch: Axes
    rows: Axes
    outside: Axes  # The axes of the depth that lie outside a slab,
    inside: Axes  # and the others. The first of those is cut.
    result_rows: Axes | None  # The rows once more, if the result needs fewer axes for them.


class Sizes(NamedTuple):
    """The kernel's arguments: numbers while it is planned, and registers while it is emitted."""

    batches: Any
    rows: Any
    tiles: Any
    columns: Any
    first_row: Any  # Of the result.
    column_stride: Any  # These three are the right operand's.
    panel_stride: Any
    depth_stride: Any  # Along the axis that is cut.
    slab: Any  # Its length along that axis.
    slab_size: Any  # In elements, once it is packed.
    block: Any  # The most tiles that use a slab before the next.
    span: Any  # The most panels whose sums are under way at once.
    groups: Any  # Of panels that stay with one thread, unless there are at most `sharers` threads:
    sharers: Any  # then each keeps to its own rows, and finds them in its cache in the next step.


class _Block(NamedTuple):
    origin: Axis
    first_panel: Register
    last_panel: Register  # The one after it.
    first_tile: Register
    tiles: Register


class _Slab(NamedTuple):
    """One panel's part of it."""

    left: Register
    right: Weights
    packed: Register
    depth: list[Axis]
    column: Register
    is_first: Register
    is_last: Register


def emit_gemm(b: Builder, call: KernelCall, tiling: Tiling, epilogue: Epilogue) -> None:
    loops = _Loops(b, call, tiling, epilogue)
    with loops.blocks(call) as block:
        span = loops.sizes.span if tiling.source is Source.COPIED or tiling.is_by_rows else 1
        with b.loop(block.first_panel, block.last_panel, span) as first:
            loops.emit_span(block, first, b.minimum(span, block.last_panel - first))


class _Loops:
    def __init__(self, b: Builder, call: KernelCall, tiling: Tiling, epilogue: Epilogue) -> None:
        self.b, self.tiling, dtype = b, tiling, tiling.format.dtype
        self.left, self.right = call.pointer(dtype), Weights.take(tiling.format, call)
        self.sums, self.packed = call.pointer(dtype), call.pointer(dtype)
        self.batch, self.rows = tiling.batch, tiling.rows
        self.outside, self.inside = tiling.outside, tiling.inside
        self.sizes = sizes = Sizes(*(call.integer() for _ in Sizes._fields))
        self.store, self.is_cheap = epilogue.bind(b, call), epilogue.cost <= CHEAP_EPILOGUE
        self.lanes = b.target.lanes(self.right.element)
        self.result_rows = tiling.result_rows or tiling.rows
        is_even = len(tiling.heights) > 1
        self.short = quotient(sizes.rows, sizes.tiles) if is_even else tiling.heights[0]
        # A partial panel that is read in place starts early enough to stay within the operand.
        is_unpacked = tiling.source in (Source.IN_PLACE, Source.COPIED)
        self.overlap = (
            tiling.last_tile - tiling.last_width if is_unpacked and tiling.last_width else 0
        )

    @contextmanager
    def blocks(self, call: KernelCall) -> Iterator[_Block]:
        """This thread's share of [batch, group of panels, tile]."""
        b, sizes, tiles = self.b, self.sizes, self.sizes.tiles
        panels = ceil_div(sizes.columns, self.tiling.width)
        groups = sizes.groups
        if self.tiling.is_by_rows:  # Each thread gets whole groups, if those can be about equal.
            groups = ceil_div(groups, call.threads) * call.threads
            groups = b.select((panels % groups == 0) | (panels > 4 * groups), groups, panels)
        else:
            groups = b.select(groups * tiles < _FEWEST_UNITS * call.threads, panels, groups)
        groups = b.select(call.threads <= sizes.sharers, 1, groups)
        start, stop = call.share(sizes.batches * groups * tiles)
        position = b.variable(start)
        with b.forever() as loop:
            b.leave(loop, position.value >= stop)
            item, first_group, first_tile = unravel(position.value, [groups, tiles])
            remaining = b.minimum(tiles - first_tile, stop - position.value)
            count, joined = quotient(remaining, ceil_div(remaining, sizes.block)), b.value(1)
            if self.tiling.source is Source.COPIED:  # Whole groups are joined, to make up spans.
                whole = b.minimum(quotient(stop - position.value, tiles), groups - first_group)
                joined = b.select(count == tiles, whole, 1)
            position.value += count * joined
            first, last = (
                quotient(n * panels, groups) for n in (first_group, first_group + joined)
            )
            yield _Block(locate(item, self.batch), first, last, first_tile, count)

    def emit_span(self, block: _Block, first_panel: Register, panels: Register) -> None:
        b, tiling, sizes, (cut, *inner) = self.b, self.tiling, self.sizes, self.inside
        most = cut.size if tiling.is_shallow else sizes.slab
        pieces = 1 if tiling.is_shallow else b.maximum(ceil_div(cut.size, most), 1)
        count = pieces * volume(self.outside)
        # The sums of a lone slab are finished at once, so all tiles use the same few lines.
        sums_stride = b.select(b.value(count) > 1, tiling.heights[-1] * tiling.width, 0)
        with b.loop(count) as number:
            has_outside = not is_exactly(volume(self.outside), 1)
            outer, piece = unravel(number, [pieces]) if has_outside else (0, number)
            at, step, is_last = locate(outer, self.outside), piece * most, number == count - 1
            depth = [cut._replace(size=b.minimum(cut.size - step, most)), *inner]
            left = self.left + (block.origin.left + at.left + step * cut.left)
            down = at.right + step * sizes.depth_stride
            corner = self.right + (block.origin.right + first_panel * sizes.panel_stride + down)
            turn = b.select(
                is_last, panels * sizes.panel_stride - down, depth[0].size * sizes.depth_stride
            )
            whole = _Slab(
                left, corner, self.packed, depth, first_panel * tiling.width, number == 0, is_last
            )
            if tiling.is_by_rows:
                self._emit_by_rows(block, whole, panels, turn, sums_stride)
                return
            pacing = self._pacing(most * volume(inner), volume(depth), block.tiles)
            with b.loop(panels) if tiling.source is Source.COPIED else nullcontext(0) as panel:
                slab = self._part(whole, panel)
                move = b.select(panel + 1 < panels, (panel + 1) * sizes.panel_stride, turn)
                self._pack(slab)
                with b.loop(block.tiles) as index:
                    sums = self.sums + (panel * block.tiles + index) * sums_stride
                    ahead = self._ahead(pacing, corner + move, index)
                    self._emit_tile(block, slab, index, sums, ahead)

    def _emit_by_rows(
        self, block: _Block, whole: _Slab, panels: Register, turn: Register, sums_stride: Register
    ) -> None:
        """The last few tiles prefetch the next slabs, and each earlier one the next tile's rows."""
        b, tiling, sizes, (cut, *inner) = self.b, self.tiling, self.sizes, whole.depth
        steps, size = volume(whole.depth), tiling.format.dtype.itemsize
        is_matrix = len(self.rows) == 1 and not inner and is_exactly(cut.left, 1)
        late = b.minimum(block.tiles, _LATE_TILES) if is_matrix else block.tiles
        pacing, early = self._pacing(sizes.slab * volume(inner), steps, late), block.tiles - late
        if is_matrix:
            rows = steps * size, self.rows[0].left * size
            row_pacing = Pacing(b, tiling.heights[-1] * rows[0], steps, panels, rows)
        with b.loop(block.tiles) as index, b.loop(panels) as panel:
            slab = self._part(whole, panel)
            with b.when(index == 0):
                self._pack(slab)
            following = whole.right + (panel * sizes.panel_stride + turn)
            ahead = self._ahead(pacing, following, index - early)
            if ahead and is_matrix:
                below = (
                    whole.left + self._first_row(block.first_tile + index + 1) * self.rows[0].left
                )
                ahead = ahead.unless(index < early, row_pacing.share(below, panel))
            sums = self.sums + (index * panels + panel) * sums_stride
            self._emit_tile(block, slab, index, sums, ahead)

    def _first_row(self, tile: Register) -> Register:
        """If tiles have two heights, the tall ones come first."""
        if len(self.tiling.heights) == 1:
            return tile * self.short
        return tile * self.short + self.b.minimum(
            tile, self.sizes.rows - self.sizes.tiles * self.short
        )

    def _part(self, whole: _Slab, panel: Index) -> _Slab:
        """For one panel of a span, from the slab of its first."""
        right = whole.right + panel * self.sizes.panel_stride
        column = whole.column + panel * self.tiling.width
        if self.overlap:
            right += self.b.select(self._is_whole(column), 0, -self.overlap)
        packed = whole.packed + (panel * self.sizes.slab_size if self.tiling.is_by_rows else 0)
        return whole._replace(right=right, packed=packed, column=column)

    def _ahead(self, pacing: Pacing | None, slab: Weights, tile: Register) -> Prefetch | None:
        if pacing is None:
            return None
        return pacing.share(slab.address(), tile, self.tiling.requests, period=self.tiling.period)

    def _is_whole(self, column: Register) -> Register:
        return column + self.tiling.width <= self.sizes.columns

    def _pacing(self, most_steps: Index, steps: Index, tiles: Register) -> Pacing | None:
        tiling, sizes, size = self.tiling, self.sizes, self.right.bytes
        if not tiling.requests:
            return None
        rows = None
        if tiling.packer and tiling.packer.contiguous == "depth":
            rows = size(most_steps), size(sizes.column_stride)
        elif tiling.source.packs:
            rows = size(tiling.width), size(quotient(sizes.depth_stride, volume(self.inside[1:])))
        return Pacing(self.b, size(most_steps * tiling.width), steps, tiles, rows)

    def _pack(self, slab: _Slab) -> None:
        if (packer := self.tiling.packer) is None:
            return
        b, sizes, (cut, *inner) = self.b, self.sizes, slab.depth
        width, taps = self.tiling.width, self.tiling.taps
        columns = Axis(b.minimum(sizes.columns - slab.column, width), right=sizes.column_stride)
        if taps == 1:
            run = Axis(volume(slab.depth), right=quotient(sizes.depth_stride, volume(inner)))
            packer.pack(b, slab.right, run, columns, Destination(slab.packed, width, width))
            return
        run, channels = Axis(volume(inner), right=1), volume(inner) // taps
        with b.loop(cut.size) as i:
            to = Destination(
                slab.packed + i * (run.size * width), width, width, taps, channels * width
            )
            packer.pack(b, slab.right + i * run.size, run, columns, to)

    def _emit_tile(
        self, block: _Block, slab: _Slab, index: Register, sums: Register, ahead: Prefetch | None
    ) -> None:
        b, tiling, tile = self.b, self.tiling, block.first_tile + index
        row = self._first_row(tile)
        if len(tiling.heights) == 1:
            height = b.minimum(self.sizes.rows - row, self.short)
        else:
            tall_tiles = self.sizes.rows - self.sizes.tiles * self.short
            height = self.short + (tile < tall_tiles).to(I64)
        real = height if len(tiling.heights) == 1 else None
        panel = slab.packed if tiling.source.packs else slab.right.parts[0] + slab.right.index
        has_two_widths = tiling.has_whole_panels and tiling.last_width != 0

        def finish(vector: Register, number: Index, offset: Index, filled: Index) -> None:
            place = block.origin.row + locate(row + number, self.result_rows).row
            is_ragged = not is_multiple(filled, self.lanes)
            mask = b.first_lanes(filled - offset, self.lanes) if is_ragged else None
            column = block.origin.column + slab.column + offset
            self.store(vector, self.sizes.first_row + place, column, mask)

        if tiling.is_shallow and self.is_cheap and not has_two_widths:
            rows = _rows(slab.left, self.rows, row, tiling.heights[0], real)
            lines = multiply_in_registers(b, rows, panel, tiling.width, slab.depth, ahead)
            for number, vectors in enumerate(lines):
                with b.when(number < height):
                    width = tiling.last_width or tiling.width
                    for offset, vector in zip(range(0, width, self.lanes), vectors):
                        finish(vector, number, offset, width)
            return

        to = Sums(sums, tiling.width, ~slab.is_first)
        for count in cases(b, height, tiling.heights):
            rows = _rows(slab.left, self.rows, row, count, real)
            for is_whole in self._panel_kinds(slab, tiling.last_tile < tiling.width):
                for copies in b.branches(index == 0) if tiling.source is Source.COPIED else [False]:
                    unpacked = Unpacked(slab.right, self.sizes.depth_stride) if copies else None
                    width = tiling.width if is_whole else tiling.last_tile
                    multiply(b, rows, panel, width, slab.depth, to, ahead, unpacked)
        with b.when(slab.is_last):
            for is_whole in self._panel_kinds(slab, has_two_widths):
                filled = tiling.width if is_whole else self._last_width(slab)
                first = sums if is_whole else sums + self.overlap
                lanes = self._epilogue_lanes(filled)
                is_unrolled = self.is_cheap and is_fixed(filled)
                with b.loop(height) as i:
                    for turn in b.turns(ceil_div(filled, lanes), is_unrolled):
                        at = turn * lanes
                        finish(b.load(first + (i * tiling.width + at), lanes), i, at, filled)

    def _epilogue_lanes(self, filled: Index) -> int:
        """A long chain, such as GELU's, waits less with a second one beside it."""
        is_long = not self.is_cheap and self.right.element.kind == "float"
        return self.lanes * (2 if is_long and is_multiple(filled, 2 * self.lanes) else 1)

    def _last_width(self, slab: _Slab) -> Index:
        return self.tiling.last_width or self.sizes.columns - slab.column

    def _panel_kinds(self, slab: _Slab, differ: bool) -> Iterable[bool]:
        """The whole panels and the partial one may each get code that suits them."""
        return (
            self.b.branches(self._is_whole(slab.column))
            if differ
            else [self.tiling.has_whole_panels]
        )


def _rows(
    left: Register, axes: Axes, first: Register, count: int, real: Register | None
) -> list[Register]:
    """Where each row of a tile starts. Those past the first `real` repeat the first."""
    b, inner = left.builder, axes[-1]
    if len(axes) == 1:
        rows = [left + first * inner.left + i * inner.left for i in range(count)]
    elif is_fixed(inner.size):
        rows = _rows_on_lines(left, axes, first, count, inner.size < count)
    else:
        found = [b.variable(left) for _ in range(count)]
        for is_short in b.branches(inner.size < count):
            for local, row in zip(found, _rows_on_lines(left, axes, first, count, is_short)):
                local.value = row
        rows = [local.value for local in found]
    if real is None:
        return rows
    return [rows[0], *(b.select(real > i, rows[i], rows[0]) for i in range(1, count))]


def _rows_on_lines(
    left: Register, axes: Axes, first: Register, count: int, is_short: bool
) -> list[Register]:
    """Unless lines are shorter than a tile, it lies on at most two of them."""
    if is_short:
        return [left + locate(first + i, axes).left for i in range(count)]
    select, (*outer, inner) = left.builder.select, axes
    line, place = unravel(first, [inner.size])
    here = left + locate(line, outer).left + place * inner.left
    wrapped = left + locate(line + 1, outer).left + (place - inner.size) * inner.left
    return [select(place < inner.size - i, here, wrapped) + i * inner.left for i in range(count)]

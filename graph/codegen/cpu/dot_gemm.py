"""The gemm that packs activations and not weights. Both must run along the depth.

    for each block of rows:                 pack them
      for each panel of columns:
        for each slab of the depth:         the block's part of it stays in the second-level cache
          for each strip of weight rows:    it comes from memory once, and stays in the first
            for each tile of the block:     one call of the microkernel
        pass the panel's sums through the epilogue

Rows are interleaved, as many to a vector as fit. Those that remain get vectors of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from eagertrace.graph.codegen.cpu.axes import (
    Axes,
    Axis,
    Gemm,
    cases,
    ceil_div,
    filled_in,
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
    Activations,
    DotShape,
    Strip,
    multiply_strip,
    pack_activations,
    strip_rows,
)
from eagertrace.graph.codegen.cpu.prefetching import Pacing
from eagertrace.graph.codegen.cpu.weight_formats import WeightFormat, Weights, plain
from eagertrace.graph.codegen.kernel import Epilogue, Kernel, KernelCall, Operand, Planner, Result
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import BOOL, I64, Index, Register

# The run of interleaved rows. A load repeats it across a vector at no cost, unlike a longer one.
_RUN_BYTES = 8
_PANEL = 128  # Columns. A block that has left the second-level cache is fetched once for each.
_SLAB_BYTES = 2048  # Of each row, so that a strip and a tile fit the first-level cache together.
_FEWEST_IN_A_BLOCK, _MOST_IN_A_BLOCK = 48, 192  # Rows. Fewer could not hide reading the weight.
_STREAMED = 256 << 10  # Bytes. A larger weight is taken to come from memory.


class _Dots(NamedTuple):
    """What shapes the code. The numbers that its axes leave open are arguments."""

    format: WeightFormat
    interleaved: tuple[int, ...]  # The numbers of vectors that a tile of interleaved rows may have,
    single: tuple[int, ...]  # a tile of the rows that remain,
    streamed: tuple[int, ...]  # and a tile that is the only one.
    prefetches: bool
    has_ragged_depth: bool
    has_ragged_columns: bool
    batch: Axes
    rows: Axes


def add_dot_gemm(plan: Planner, left: Operand, right: Operand, gemm: Gemm, result: Result) -> None:
    target, format, dtype = jit.target(), plain(right.dtype), left.dtype
    batches, rows, depth = volume(gemm.batch), volume(gemm.rows), volume(gemm.depth)
    columns, lanes = gemm.columns.size, target.vector_bytes // dtype.itemsize
    height = target.vector_bytes // _RUN_BYTES  # Interleaved rows in a vector.
    fitting = target.cache_bytes // 2 // _SLAB_BYTES
    most = min(max(fitting, _FEWEST_IN_A_BLOCK), _MOST_IN_A_BLOCK) // height * height
    blocks = max(ceil_div(rows // height * height, most), 1)
    # Without interleaved rows, the activations are small enough to need no slabs.
    slabs = 1 + min(rows // height, 1) * ((depth * dtype.itemsize - 1) // _SLAB_BYTES)
    slab = ceil_div(depth, slabs * 2 * lanes) * 2 * lanes
    row_stride = (
        ceil_div(depth, lanes) + 1
    ) * lanes  # The odd vector spreads rows over cache sets.

    prefetches, numbers = columns * depth * format.bits > 8 * _STREAMED, list[int]()
    spec = _Dots(
        format,
        *_tile_sizes(rows, height, blocks, prefetches),
        prefetches,
        not is_multiple(depth, STREAM_BYTES // dtype.itemsize),
        not is_multiple(columns, lanes),
        loosened(open_ended(merged(gemm.batch)), numbers, kept=1),
        loosened(open_ended(merged(gemm.rows)), numbers, kept=1),
    )
    block_rows = min(rows, most + height)
    packed = plan.scratch(dtype, block_rows * row_stride, per_thread=True)
    sums = plan.scratch(dtype, block_rows * _PANEL, per_thread=True)
    sizes = (batches, rows, depth, columns, gemm.columns.right, blocks, slab, row_stride)
    plan.step(
        Kernel(_emit, (spec, result.epilogue)),
        [left, right, packed, sums, *numbers, *sizes, *result.arguments],
        batches * rows * columns * (depth + 4) // lanes,
    )


def _tile_sizes(
    rows: int, height: int, blocks: int, is_large: bool
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    """The microkernels to compile: all, or those that a fixed number of rows needs."""
    every = tuple(range(1, MOST_VECTORS + 1))
    if not is_fixed(rows):
        return every, every, every if is_large else ()
    if is_large and rows <= MOST_VECTORS and rows < height:
        return (), (), (rows,)
    vectors, rest = divmod(rows, height)
    return _even_parts(vectors // blocks, ceil_div(vectors, blocks)), _even_parts(rest), ()


def _even_parts(*counts: int) -> tuple[int, ...]:
    splits = [(count, ceil_div(count, MOST_VECTORS)) for count in counts if count]
    return tuple(sorted({n for count, by in splits for n in (count // by, ceil_div(count, by))}))


class _Tiles(NamedTuple):
    """The tiles of a block that have one kind of run. They share its vectors evenly."""

    run: int
    sizes: tuple[int, ...]
    first_row: Index
    vectors: Register


def _emit(b: Builder, call: KernelCall, spec: _Dots, epilogue: Epilogue) -> None:
    _Loops(b, call, spec, epilogue).emit(call)


class _Loops:
    def __init__(self, b: Builder, call: KernelCall, spec: _Dots, epilogue: Epilogue) -> None:
        self.b, self.spec, dtype = b, spec, spec.format.dtype
        self.left, self.right = call.pointer(dtype), Weights.take(spec.format, call)
        self.packed, self.sums = call.pointer(dtype), call.pointer(dtype)
        self.batch, self.row_axes = filled_in(spec.batch, call), filled_in(spec.rows, call)
        self.batches, self.rows, self.depth, self.columns = (call.integer() for _ in range(4))
        self.stride, self.blocks, self.slab, self.row_stride = (call.integer() for _ in range(4))
        self.store = epilogue.bind(b, call)
        self.lanes, self.strip = b.target.lanes(self.right.element), strip_rows(b.target)

    def emit(self, call: KernelCall) -> None:
        b, spec, lanes = self.b, self.spec, self.lanes
        run, unit = _RUN_BYTES // spec.format.dtype.itemsize, max(lanes, self.strip)
        height, across = lanes // run, ceil_div(self.columns, unit)
        vectors, latest = quotient(self.rows, height), b.variable(-1)
        start, stop = call.share(self.batches * self.blocks * across)
        with pieces(b, start, stop, across, _PANEL // unit) as (line, first, count):
            item, block = unravel(line, [self.blocks])
            origin, before = locate(item, self.batch), quotient(block * vectors, self.blocks)
            own, top = quotient((block + 1) * vectors, self.blocks) - before, before * height
            rest = b.select(block == self.blocks - 1, self.rows - vectors * height, 0)
            interleaved = _Tiles(run, spec.interleaved, 0, own)
            single = _Tiles(lanes, spec.single, own * height, rest)
            with b.when(latest.value != line):
                latest.value = line
                if spec.interleaved:
                    self._pack(interleaved, origin, top)
                if spec.single or spec.streamed:
                    self._pack(single, origin, top)
            column = first * unit
            width = b.minimum(count * unit, self.columns - column)
            panel = self.right + (origin.right + column * self.stride)
            for is_streamed in self._ways(height):
                if is_streamed:
                    self._stream(panel, width)
                else:
                    self._multiply(panel, width, [t for t in (interleaved, single) if t.sizes])
            self._finish(origin, top, own * height + rest, column, width)

    def _ways(self, height: int) -> Iterable[bool]:
        if self.spec.streamed and self.spec.single:
            return self.b.branches(self.rows <= min(MOST_VECTORS, height - 1))
        return [bool(self.spec.streamed)]

    def _pack(self, tiles: _Tiles, origin: Axis, top: Register) -> None:
        b, height, left = self.b, self.lanes // tiles.run, self.left + origin.left
        with b.loop(tiles.first_row, tiles.first_row + tiles.vectors * height, height) as row:
            rows = [left + locate(top + row + i, self.row_axes).left for i in range(height)]
            to = self.packed + row * self.row_stride
            pack_activations(b, rows, self.depth, self.spec.has_ragged_depth, to)

    def _shape(self, run: int, vectors: int, is_streamed: bool) -> DotShape:
        spec = self.spec
        return DotShape(spec.format, run, vectors, spec.has_ragged_depth, is_streamed, _PANEL)

    def _stream(self, panel: Weights, width: Register) -> None:
        b, activations = self.b, Activations(self.packed, self.row_stride)
        with b.loop(0, width, self.strip) as offset:
            strip = Strip(panel + offset * self.stride, self.stride, width - offset, self.depth)
            for size in cases(b, self.rows, self.spec.streamed):
                shape, adds = self._shape(self.lanes, size, True), b.constant(False, BOOL)
                multiply_strip(b, shape, activations, strip, self.sums + offset, adds, None)

    def _multiply(self, panel: Weights, width: Register, kinds: list[_Tiles]) -> None:
        b, stride = self.b, self.stride
        with b.loop(0, self.depth, self.slab) as step:
            length = b.minimum(self.depth - step, self.slab)
            multipliers = [self._multiplier(tiles, step, length) for tiles in kinds]
            with b.loop(0, width, self.strip) as offset:
                strip = Strip(panel + (offset * stride + step), stride, width - offset, length)
                # After a panel's last strip comes its next slab, or else the next panel.
                is_last = step + length == self.depth
                turn = b.select(is_last, self.strip * stride - step, length - offset * stride)
                move = b.select(offset + self.strip < width, self.strip * stride, turn)
                for multiply in multipliers:
                    multiply(strip, self.sums + offset, (strip.start + move).address())

    def _multiplier(
        self, tiles: _Tiles, step: Register, length: Register
    ) -> Callable[[Strip, Register, Register], None]:
        """Does the divisions here, and gives what emits the tiles for one strip."""
        b, right, height = self.b, self.right, self.lanes // tiles.run
        count = ceil_div(tiles.vectors, MOST_VECTORS)
        short = quotient(tiles.vectors, b.maximum(count, 1))
        tall = tiles.vectors - short * count
        requests = ceil_div(self.strip * tiles.run, self.spec.format.per_line)
        if self.spec.prefetches:
            size, rows = (
                right.bytes(length * self.strip),
                (right.bytes(length), right.bytes(self.stride)),
            )
            pacing = Pacing(b, size, ceil_div(length, tiles.run), count, rows)

        def multiply(strip: Strip, sums: Register, following: Register) -> None:
            with b.loop(count) as tile:
                row = tiles.first_row + (tile * short + b.minimum(tile, tall)) * height
                start = self.packed + (row * self.row_stride + step * height)
                activations = Activations(start, self.row_stride * height)
                ahead = pacing.share(following, tile, requests, 1) if self.spec.prefetches else None
                for size in cases(b, short + (tile < tall).to(I64), tiles.sizes):
                    shape, to = self._shape(tiles.run, size, False), sums + row * _PANEL
                    multiply_strip(b, shape, activations, strip, to, step > 0, ahead)

        return multiply

    def _finish(
        self, origin: Axis, top: Register, rows: Register, column: Register, width: Register
    ) -> None:
        b, lanes = self.b, self.lanes
        with b.loop(rows) as i:
            row = origin.row + locate(top + i, self.row_axes).row
            with b.loop(0, width, lanes) as offset:
                mask = (
                    b.first_lanes(width - offset, lanes) if self.spec.has_ragged_columns else None
                )
                vector = b.load(self.sums + (i * _PANEL + offset), lanes)
                self.store(vector, row, origin.column + column + offset, mask)

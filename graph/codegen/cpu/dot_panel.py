"""The inner loops of the gemm on dot products: a block of packed rows times a panel of the weight.

    for each slab of the depth:         the block's part of it stays in the second-level cache
      for each strip of weight rows:    it comes from memory once, and stays in the first,
                                        widened if its format is narrow
        for each tile of the block:     one call of the microkernel

They know no epilogue and no layout of rows, so most layers of a model share their code.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from eagertrace.graph.codegen.cpu.axes import cases, ceil_div, quotient
from eagertrace.graph.codegen.cpu.dot_microkernel import (
    MOST_VECTORS,
    Activations,
    DotShape,
    Strip,
    multiply_strip,
    steps_in_a_turn,
    strip_rows,
    widen_strip,
)
from eagertrace.graph.codegen.cpu.prefetching import Pacing
from eagertrace.graph.codegen.cpu.shared import call_shared
from eagertrace.graph.codegen.cpu.weight_formats import WeightFormat, Weights, plain
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import I64, Index, Register

# The run of interleaved rows. A load repeats it across a vector at no cost, unlike a longer one.
RUN_BYTES = 8
SLAB_BYTES = 2048  # Of each row, so that a strip and a tile fit the first-level cache together.
PANEL = 128  # Columns. A block that has left the second-level cache is fetched once for each.


class Dots(NamedTuple):
    """What shapes the code."""

    format: WeightFormat
    interleaved: tuple[int, ...]  # The numbers of vectors that a tile of interleaved rows may have,
    single: tuple[int, ...]  # and a tile of the rows that remain.
    is_always_interleaved: bool
    prefetches: bool
    has_several_tiles: bool  # Of interleaved rows, which share the prefetching.
    has_ragged_depth: bool

    def shape(self, run: int, vectors: int) -> DotShape:
        format = plain(self.format.dtype) if self.format.is_narrow else self.format
        return DotShape(format, run, vectors, self.has_ragged_depth, PANEL)


class Block(NamedTuple):
    """The arguments, other than the weight itself."""

    packed: Any
    row_stride: Any  # In `packed`.
    vectors: Any  # Of interleaved rows,
    single_rows: Any  # after which come these.
    sums: Any  # [row, PANEL].
    columns: Any
    weight_stride: Any
    depth: Any
    slab: Any


def multiply_panel(b: Builder, spec: Dots, block: Block, panel: Weights) -> None:
    call_shared(b, _emit, spec, [*block, *panel.arguments()])


def _emit(b: Builder, spec: Dots) -> None:
    block = Block(*b.arguments[: len(Block._fields)])
    panel = Weights.received(spec.format, b.arguments)
    stride, rows = block.weight_stride, strip_rows(b.target)
    kinds = [kind for kind, sizes in ((True, spec.interleaved), (False, spec.single)) if sizes]
    with b.loop(0, block.depth, block.slab) as step:
        length = b.minimum(block.depth - step, block.slab)
        emitters = [_tiles(b, spec, block, panel, step, length, kind) for kind in kinds]
        with b.loop(0, block.columns, rows) as column:
            strip = Strip(panel + (column * stride + step), stride, block.columns - column, length)
            # After a panel's last strip comes its next slab, or else the next panel.
            is_last = step + length == block.depth
            turn = b.select(is_last, rows * stride - step, length - column * stride)
            move = b.select(column + rows < block.columns, rows * stride, turn)
            following = (strip.start + move).address()
            if spec.format.is_narrow:
                strip = widen_strip(b, strip, SLAB_BYTES, spec.has_ragged_depth)
            for emit in emitters:
                emit(strip, block.sums + column, following)


def _tiles(
    b: Builder,
    spec: Dots,
    block: Block,
    panel: Weights,
    step: Register,
    length: Register,
    is_interleaved: bool,
) -> Callable[[Strip, Register, Register], None]:
    """Share one kind of vectors evenly among tiles. Gives what emits those tiles for a strip."""
    lanes, short_run = b.target.lanes(panel.element), RUN_BYTES // panel.element.size
    first_row: Index = 0
    if is_interleaved:
        run, sizes, vectors = short_run, spec.interleaved, block.vectors
    else:
        run, sizes, vectors = lanes, spec.single, block.single_rows
        first_row = block.vectors * (lanes // short_run)
    height, count = lanes // run, ceil_div(vectors, MOST_VECTORS)
    short = quotient(vectors, b.maximum(count, 1))
    tall = vectors - short * count

    turn, sharers = steps_in_a_turn(run, lanes), 1 + (spec.has_several_tiles and is_interleaved)
    requests = ceil_div(strip_rows(b.target) * turn // sharers, spec.format.per_line)
    # If there are sure to be interleaved rows, their tiles do all the prefetching.
    is_spared = not is_interleaved and spec.is_always_interleaved
    pacing = None
    if spec.prefetches and not is_spared:
        size = panel.bytes(length * strip_rows(b.target))
        layout = panel.bytes(length), panel.bytes(block.weight_stride)
        pacing = Pacing(b, size, ceil_div(length, turn), count, layout)

    def emit(strip: Strip, sums: Register, following: Register) -> None:
        with b.loop(count) as tile:
            row = first_row + (tile * short + b.minimum(tile, tall)) * height
            start = block.packed + (row * block.row_stride + step * height)
            activations = Activations(start, block.row_stride * height)
            ahead = pacing.share(following, tile, requests, level=1) if pacing else None
            for size in cases(b, short + (tile < tall).to(I64), sizes):
                shape, to = spec.shape(run, size), sums + row * PANEL
                multiply_strip(b, shape, activations, strip, to, step > 0, ahead)

    return emit

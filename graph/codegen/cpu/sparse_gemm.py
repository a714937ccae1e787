"""The gemm for a left operand that a ReLU has made, and that is therefore about half zeros.

A tile is one row by many columns, so it can skip the steps of the depth where that row is zero. In
return each product needs a load of its own, and the slab has to stay in the first-level cache.
A first step notes which elements are not zero, with a bit for each.

    for each block of rows, and each panel:       threads share these
      for each slab of channels:                  pack it, with all the taps of a window
        for each tap, and each row of the block:  one tile; after the last slab, the epilogue

Zero times an infinity is NaN, so nothing is skipped in a slab that is not finite.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from eagertrace.graph.codegen.cpu.axes import (
    Axes,
    Axis,
    Gemm,
    ceil_div,
    is_multiple,
    locate,
    merged,
    pieces,
    unravel,
    volume,
)
from eagertrace.graph.codegen.cpu.microkernel import CHEAP_EPILOGUE
from eagertrace.graph.codegen.cpu.packing import Destination, Packer, row_sharers
from eagertrace.graph.codegen.cpu.weight_formats import CACHE_LINE, WeightFormat, Weights, plain
from eagertrace.graph.codegen.kernel import Epilogue, Kernel, KernelCall, Operand, Planner, Result
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import BOOL, I8, I64, Local, Register, pointer
from eagertrace.graph.codegen.loops.primitives import widened
from eagertrace.graph.codegen.specs import Loose
from eagertrace.graph.ir.nodes import Value
from eagertrace.ops.variables.expressions import hint, is_one, varies

_SLAB = 64  # Channels, whose bits make one word.
_VECTORS = range(8, 13)  # In a tile. With fewer, each sum would wait for its last product.
_SLAB_BYTES = 32 << 10
_FEWEST_ROWS = 32  # Fewer do not repay the packing.
# Without a window, more are quicker in AVX-512's large dense tiles, which pass on fewer sums.
_MOST_WIDE_ROWS = 96
_BLOCK = 256  # Rows, whose partial sums stay in the second-level cache.
_MOST_TAPS = 9  # The slabs of all taps have to fit there too.
_AHEAD = 4  # Rows of the left operand, to prefetch.


def skipping_pays(left: Value, rows: int, channels: int, taps: int, columns: int) -> bool:
    """Elsewhere than on x86, a core loads too few vectors for the products that it can make."""
    if varies(channels, taps, columns):
        return False
    isa = jit.target().isa
    return (
        (isa == "avx2" or (isa == "avx512" and (taps > 1 or hint(rows) <= _MOST_WIDE_ROWS)))
        and _is_rectified(left)
        and hint(rows) >= _FEWEST_ROWS
        and channels >= _SLAB
        and channels % 8 == 0
        and taps in range(1, _MOST_TAPS + 1, 2)  # An even stride would keep to a few cache sets.
        and 8 * (-columns % _width(widened(left.dtype), columns)) <= columns
    )


def _width(dtype: torch.dtype, columns: int) -> int:
    lanes = jit.target().vector_bytes // dtype.itemsize
    fitting = [n for n in _VECTORS if n * jit.target().vector_bytes * _SLAB <= _SLAB_BYTES]
    return lanes * min(fitting, key=lambda n: ceil_div(columns, n * lanes) * n)


def _is_rectified(value: Value) -> bool:
    """Whether all that was negative has been set to zero."""
    node = value.root.node
    if node is None or node.op.clips is None or value.is_written:
        return False
    low, _ = node.op.clips(node.args)
    return isinstance(low, int | float) and low == 0


def can_skip_zeros(gemm: Gemm) -> bool:
    """Whether the operands lie as the kernel needs them."""
    if varies([axis.right for axis in gemm.depth]) or not is_one(volume(gemm.batch)):
        return False
    outside, channels, taps = _split(gemm.depth)
    run, *others = merged(Axis(axis.size, right=axis.right) for axis in (channels, *taps))
    steps = [axis.left for axis in (*merged(gemm.rows), *outside, *taps)]
    return (
        is_one(channels.left)
        and all(is_multiple(step, 8) for step in steps)  # Each slab's bits start with a byte.
        and (run.right, others) == (1, [])
    )


def _split(depth: Axes) -> tuple[Axes, Axis, Axes]:
    """The axes outside the weight's channels, the channels, and the taps within each of them."""
    *others, channels = depth
    outside = merged(axis for axis in others if axis.right >= channels.right)
    return outside, channels, merged(axis for axis in others if axis.right < channels.right)


class _SparseLayer(NamedTuple):
    """What shapes the code. The numbers of the axes are arguments."""

    format: WeightFormat
    width: int
    taps: int
    is_ragged: bool  # Whether the columns end within a panel.
    rows: Axes
    outside: Axes
    window: Axes


def add_sparse_gemm(
    plan: Planner, left: Operand, right: Operand, gemm: Gemm, result: Result
) -> None:
    lanes = jit.target().vector_bytes // left.dtype.itemsize
    (outside, channels, window), width = _split(gemm.depth), _width(left.dtype, gemm.columns.size)
    extent = 1 + sum((axis.size - 1) * axis.left for axis in (*gemm.rows, *gemm.depth))
    bits = plan.scratch(torch.int8, extent // 8)
    plan.step(Kernel(_emit_bits, (left.dtype,)), [left, bits, extent], 3 * extent // lanes)

    loops = (merged(gemm.rows), outside, window)
    axes = [tuple(Axis(*map(Loose, axis[:4])) for axis in each) for each in loops]
    columns, taps = gemm.columns.size, volume(window)
    layer = _SparseLayer(plain(right.dtype), width, taps, columns % width != 0, *axes)
    packed = plan.scratch(left.dtype, taps * _SLAB * width, per_thread=True)
    sums = plan.scratch(left.dtype, _BLOCK * width, per_thread=True)
    sizes = (channels.size, columns, gemm.columns.right, row_sharers(gemm))
    plan.step(
        Kernel(_emit, (layer, result.epilogue)),
        [left, bits, right, packed, sums, *sizes, *result.arguments],
        volume(gemm.rows) * volume(gemm.depth) * columns // (2 * lanes),
    )


def _emit_bits(b: Builder, call: KernelCall, dtype: torch.dtype) -> None:
    source, bits, count = call.pointer(dtype), call.pointer(torch.int8), call.integer()
    with b.loop(*call.share(ceil_div(count, _SLAB))) as word:
        first = b.minimum(word * _SLAB, count - _SLAB)
        b.store(_word(bits, first), (b.load(source + first, _SLAB) != 0).bitcast(I64))


def _word(bits: Register, element: Register) -> Register:
    return (bits + (element >> 3)).to(pointer(I64))


class _Channels(NamedTuple):
    left: Register  # An offset.
    right: Weights
    fresh: Register  # The last slab overlaps the one before it. These bits are its own channels.


def _emit(b: Builder, call: KernelCall, layer: _SparseLayer, epilogue: Epilogue) -> None:
    loops = _SparseLoops(b, call, layer, epilogue)
    rows, panels = volume(layer.rows), ceil_div(loops.columns, loops.width)
    teams = b.select(call.threads <= loops.sharers, call.threads, 1)
    blocks = ceil_div(rows, _BLOCK * teams) * teams
    height, located = ceil_div(rows, blocks), b.variable(-1)
    with pieces(b, *call.share(blocks * panels * height), height, height) as (unit, first, count):
        block, panel = unravel(unit, [panels])
        with b.when(located.value != block):
            located.value = block
            with b.loop(height + _AHEAD) as i:
                at = locate(b.minimum(block * height + i, rows - 1), layer.rows)
                loops.starts[i], loops.places[i] = at.left, at.row
        stop = b.minimum(first + count, rows - block * height)
        loops.emit_panel(panel * loops.width, first, stop)


class _SparseLoops:
    def __init__(
        self, b: Builder, call: KernelCall, layer: _SparseLayer, epilogue: Epilogue
    ) -> None:
        self.b, self.layer, dtype = b, layer, layer.format.dtype
        self.left, self.bits = call.pointer(dtype), call.pointer(torch.int8)
        self.right = Weights.take(layer.format, call)
        self.packed, self.sums = call.pointer(dtype), call.pointer(dtype)
        self.channels, self.columns, self.column_stride = (call.integer() for _ in range(3))
        self.sharers = call.integer()
        self.store = epilogue.bind(b, call)
        self.is_unrolled = epilogue.cost <= CHEAP_EPILOGUE and not layer.is_ragged
        self.lanes = b.target.lanes(self.right.element)
        self.width = layer.width
        # For each row of the block: where it starts in the left operand, and its row of the result.
        self.starts, self.places = (b.stack(I64, _BLOCK + _AHEAD) for _ in range(2))

    def emit_panel(self, column: Register, first: Register, stop: Register) -> None:
        b, layer, width = self.b, self.layer, self.width
        slabs = volume(layer.outside) * ceil_div(self.channels, _SLAB)
        pace = ceil_div(width, b.maximum(stop - first, 1))  # Columns to prefetch with each row.
        with b.loop(slabs) as number:
            slab, is_last = self._slab(column, number), number == slabs - 1
            following = self._slab(
                b.select(is_last, column + width, column), b.select(is_last, 0, number + 1)
            )
            forced = b.select(self._pack(slab.right, column), 0, -1)
            with b.loop(layer.taps) as tap:
                at = locate(tap, layer.window)
                lines, origin = self.packed + at.right * width, slab.left + at.left
                is_first, is_done = (number | tap) == 0, is_last & (tap == layer.taps - 1)
                with b.loop(first, stop) as row:
                    self._prefetch(following.right + tap * _SLAB, (row - first) * pace, pace)
                    ahead = self.left + (origin + self.starts[row + _AHEAD])
                    _prefetch_run(b, ahead, _SLAB * self.right.element.size, level=1)
                    start = origin + self.starts[row]
                    wanted = (b.load(_word(self.bits, start)) | forced) & slab.fresh
                    totals = self._multiply(self.left + start, wanted, lines)
                    self._finish(totals, row, column, is_first, is_done)

    def _slab(self, column: Register, number: Register) -> _Channels:
        b = self.b
        outer, cut = unravel(number, [ceil_div(self.channels, _SLAB)])
        at, first = locate(outer, self.layer.outside), b.minimum(cut * _SLAB, self.channels - _SLAB)
        right = self.right + (at.right + first * self.layer.taps + column * self.column_stride)
        return _Channels(at.left + first, right, b.value(-1) << (cut * _SLAB - first))

    def _pack(self, source: Weights, column: Register) -> Register:
        """As [channel, tap, column]. Gives whether it is finite, or too large to tell."""
        b, width, lanes = self.b, self.width, self.lanes
        packer, run = Packer(self.layer.format, "depth", is_ragged=False), Axis(_SLAB, right=1)
        across = Axis(b.minimum(self.columns - column, width), right=self.column_stride)
        totals = [b.variable(0, source.element.vector(lanes)) for _ in range(width // lanes)]
        with b.loop(0, _SLAB * self.layer.taps, _SLAB) as step:
            lines = self.packed + step * width
            packer.pack(b, source + step, run, across, Destination(lines, width, width))
            with b.loop(_SLAB) as line:
                for n, total in enumerate(totals):
                    total.value += b.load(lines + (line * width + n * lanes), lanes)
        first, *others = (total.value for total in totals)
        return abs(b.reduce("add", sum(others, first))) < math.inf

    def _prefetch(self, source: Weights, first: Register, count: Register) -> None:
        b, size = self.b, _SLAB * self.layer.format.bits // 8
        with b.loop(first, b.minimum(first + count, self.width)) as column:
            start = (source + column * self.column_stride).address()
            _prefetch_run(b, start, size + 1, level=2)  # It may begin within a line.

    def _multiply(self, row: Register, wanted: Register, lines: Register) -> list[Local]:
        """The sums over the channels whose bits are set."""
        b, lanes, remaining = self.b, self.lanes, self.b.variable(wanted)
        totals = [
            b.variable(0, self.right.element.vector(lanes)) for _ in range(self.width // lanes)
        ]
        with b.when(wanted != 0), b.forever() as loop:
            channel = b.call("llvm.cttz.i64", [remaining.value, b.constant(True, BOOL)], I64)
            factor = b.splat(row[channel], lanes)
            line = lines + channel * (self.layer.taps * self.width)
            for n, total in enumerate(totals):
                total.value = b.fma(factor, b.load(line + n * lanes, lanes), total.value)
            remaining.value &= remaining.value - 1
            b.leave(loop, remaining.value == 0)
        return totals

    def _finish(
        self,
        totals: list[Local],
        row: Register,
        column: Register,
        is_first: Register,
        is_done: Register,
    ) -> None:
        b, lanes, sums = self.b, self.lanes, self.sums + row * self.width
        with b.when(~is_first):
            for n, total in enumerate(totals):
                total.value += b.load(sums + n * lanes, lanes)
        with b.when(~is_done if self.is_unrolled else True):
            for n, total in enumerate(totals):
                b.store(sums + n * lanes, total.value)
        with b.when(is_done):
            place, filled = self.places[row], b.minimum(self.columns - column, self.width)
            if self.is_unrolled:
                for n, total in enumerate(totals):
                    self.store(total.value, place, column + n * lanes)
                return
            with b.loop(0, filled, lanes) as offset:
                mask = b.first_lanes(filled - offset, lanes) if self.layer.is_ragged else None
                self.store(b.load(sums + offset, lanes), place, column + offset, mask)


def _prefetch_run(b: Builder, start: Register, size: int, level: int) -> None:
    for offset in range(0, size, CACHE_LINE):
        b.prefetch(start.to(pointer(I8)) + offset, level)

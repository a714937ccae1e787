"""The weight formats of `ops/weight_only.py`, and the template for its linear layer."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from eagertrace import ops
from eagertrace.graph.codegen.cpu.axes import Axis, Gemm, ceil_div, quotient
from eagertrace.graph.codegen.cpu.dot_gemm import add_dot_gemm
from eagertrace.graph.codegen.cpu.node_checks import unsupported_dtype
from eagertrace.graph.codegen.cpu.weight_formats import RUN, Levels, WeightFormat
from eagertrace.graph.codegen.kernel import Planner, template
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.values import BF16, F32, I8, I32, Index, Register, pointer
from eagertrace.graph.ir.memory import dense_strides
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.variables.expressions import varies
from eagertrace.ops.weight_only import BLOCK, LEVELS, padded_columns

_WIDEST_LOOK_UP = {"neon": 16, "avx2": 32, "avx512": 64}  # Bytes.
_LOOK_UPS = {
    16: "llvm.aarch64.neon.tbl1.v16i8",
    32: "llvm.x86.avx2.pshuf.b",
    64: "llvm.x86.avx512.pshuf.b.512",
}


def _group_size(node: Node) -> int:
    return padded_columns(node.args["codes"]) // node.args["scales"].shape[1]


def _declines(node: Node) -> str | None:
    input, codes, scales, columns, bias = node.args.values()
    if varies(codes.shape, scales.shape, columns):
        return "the size of its weight varies"
    if _group_size(node) % BLOCK and BLOCK % _group_size(node):
        return f"its group size is neither a multiple nor a divisor of {BLOCK}"
    if torch.float64 in (input.dtype, scales.dtype):
        return "it computes in float64"
    if codes.dtype is torch.uint8 and jit.target().isa not in _WIDEST_LOOK_UP:
        return "this processor has no instruction to look up 4-bit codes"
    return unsupported_dtype(input, bias, node.output)


@template(ops.weight_only_linear, declines=_declines)
def weight_only_linear(node: Node, plan: Planner) -> None:
    codes, scales = node.args["codes"], node.args["scales"]
    format = grouped(codes.dtype, scales.dtype, _group_size(node))
    add_linear(plan, node, format, [codes, scales], padded_columns(codes))


def add_linear(
    plan: Planner, node: Node, format: WeightFormat, parts: Sequence[Value], row_length: int
) -> None:
    """A node's `input` times a weight in any format, plus its `bias` if it has one."""
    left, (*outer, columns) = plan.read_dense(node.args["input"]), node.output.shape
    rows = (
        Axis(size, step, row=row)
        for size, step, row in zip(outer, left.strides, dense_strides(outer))
    )
    gemm = Gemm((), tuple(rows), (Axis(left.shape[-1], 1, 1),), Axis(columns, right=row_length))
    stored = [plan.read_stored(part, is_dense=True) for part in parts]
    result = plan.result(node.output, bias=node.args.get("bias"))
    add_dot_gemm(plan, left, format, stored, gemm, result, node.args["input"].dtype)


@functools.cache  # Kernels are shared only if their formats are equal.
def grouped(codes: torch.dtype, scales: torch.dtype, group_size: int) -> WeightFormat:
    """It loads whole blocks. They need no mask, since rows are padded with zeros."""

    def load(parts: Sequence[Register], index: Index, lanes: int, _: Register | None) -> Register:
        assert lanes == BLOCK
        b, found = parts[0].builder, _scales(parts[1], group_size, index, 0, BLOCK, None)
        if found.lanes > 1:
            found = b.shuffle(found, [lane // group_size for lane in range(BLOCK)])
        if codes is torch.int8:
            return b.load(parts[0] + index, BLOCK).to(F32) * found
        return _levels(parts[0] + quotient(index, 2)) * (found * 2.0**-24)

    def load_levels(
        parts: Sequence[Register], row: Index, step: Register, remaining: Register | None
    ) -> tuple[list[Register], Register]:
        b = step.builder
        lanes, spacing = b.target.lanes(I32), min(group_size, BLOCK)
        found = _scales(parts[1], group_size, row, step, RUN * lanes, remaining)
        factors = _spread(found, [first // spacing for first in order(lanes)[0][::4]], scales)
        if codes is torch.int8:
            return _bytes(parts[0] + row + step, remaining), factors
        return _nibbles(parts[0] + quotient(row, 2) + quotient(step, 2), remaining), factors

    bits, order = (8, _byte_order) if codes is torch.int8 else (4, _nibble_order)
    levels = Levels(load_levels, order) if group_size >= RUN else None
    return WeightFormat((codes, scales), bits, torch.float32, load, BLOCK, levels)


def _scales(
    scales: Register,
    group_size: int,
    row: Index,
    step: Index,
    size: int,
    remaining: Register | None,
) -> Register:
    """Of so many elements: one for each group, or for each block of a larger group."""
    b, count = scales.builder, size // min(group_size, BLOCK)
    if group_size <= BLOCK:
        mask = None if remaining is None else b.first_lanes(ceil_div(remaining, group_size), count)
        return b.load(scales + quotient(row, group_size) + quotient(step, group_size), count, mask)
    offsets: list[Index] = [*range(0, size, BLOCK)]
    if remaining is not None:
        offsets = [b.minimum(offset, remaining - 1) for offset in offsets]
    found = [scales[quotient(row + step + offset, group_size)] for offset in offsets]
    vector = b.splat(found[0], count)
    for number, scale in enumerate(found[1:], 1):
        vector = b.insert(vector, number, scale)
    return vector


def _spread(scales: Register, places: list[int], dtype: torch.dtype) -> Register:
    """A shuffle. On x86, one load repeats the scales, and one instruction widens them too."""
    b = scales.builder
    if scales.lanes == 1:
        return b.splat(scales, len(places))
    if dtype is not torch.bfloat16 or scales.lanes > 8:
        return b.shuffle(scales, places)
    bits = _repeated(b.narrowed(scales, BF16), 2 * len(places))
    words = [at for lane, place in enumerate(places) for at in (bits.lanes, lane // 4 * 8 + place)]
    return b.shuffle(bits, words, b.constant(0, bits.type)).bitcast(F32)


def _repeated(piece: Register, lanes: int) -> Register:
    """Over a whole vector. A load does that for free, but LLVM would rather shuffle later."""
    b = piece.builder
    whole = b.shuffle(piece, [lane % piece.lanes for lane in range(lanes)])
    if not b.target.is_x86:
        return whole
    return b.emit(whole.type, f'call {whole.type} asm "", "=v,0"({whole}) memory(none)')


def _words(address: Register, count: Index | None) -> Register:
    """A vector of codes as 32-bit words, of which at most so many are read."""
    b = address.builder
    lanes = b.target.lanes(I32)
    mask = None if count is None else b.first_lanes(count, lanes)
    return b.load(address.to(pointer(I32)), lanes, mask)


def _byte_runs(lanes: int) -> list[int]:
    """The run that each lane gets. x86 moves words cheaply only within 16 bytes."""
    return [lane // 4 * 2 + lane % 2 + lane % 4 // 2 * (lanes // 2) for lane in range(lanes)]


def _byte_order(lanes: int) -> list[list[int]]:
    return [
        [RUN * run + half + i for run in _byte_runs(lanes) for i in range(4)] for half in (0, 4)
    ]


def _bytes(codes: Register, remaining: Register | None) -> list[Register]:
    b = codes.builder
    lanes = b.target.lanes(I32)
    first, second = (
        _words(codes + 4 * at, None if remaining is None else ceil_div(remaining, 4) - at)
        for at in (0, lanes)
    )
    return [b.shuffle(first, [2 * x + half for x in _byte_runs(lanes)], second) for half in (0, 1)]


def _nibble_order(lanes: int) -> list[list[int]]:
    return [[*range(first, RUN * lanes, 2)] for first in (0, 1)]


def _nibbles(codes: Register, remaining: Register | None) -> list[Register]:
    count = None if remaining is None else ceil_div(remaining, RUN)
    words = _words(codes, count)
    return [_looked_up(x.bitcast(I8) & 15) for x in (words, words.shift_right_unsigned(4))]


def _levels(address: Register) -> Register:
    """Of a block of 4-bit codes, times 2**24: the top byte is the quickest to widen with its sign.

    AVX2 moves bytes cheaply only within each half of a vector. So the first half gets codes 0 to 3
    of every eight, and the second codes 4 to 7.
    """
    b = address.builder
    # In each half: eight bytes for their low codes, and then the same for their high ones.
    places = [
        8 * i + 4 * half + j + high
        for half in (0, 1)
        for high in (0, 1)
        for i in range(4)
        for j in (0, 2)
    ]
    twice = _repeated(b.load(address.to(pointer(I8)), BLOCK // 2), BLOCK)
    packed = b.shuffle(twice, [lane // 16 * 16 + place // 2 for lane, place in enumerate(places)])
    shifts = b.constant([4 * (place % 2) for place in places[::4]], I32)
    levels = _looked_up(packed.bitcast(I32).shift_right_unsigned(shifts).bitcast(I8) & 15)
    zero = b.constant(0, levels.type)
    vectors = [
        b.shuffle(
            levels,
            [
                at
                for place in range(first, first + 8)
                for at in (BLOCK, BLOCK, BLOCK, places.index(place))
            ],
            zero,
        )
        for first in range(0, BLOCK, 8)
    ]
    return b.joined([vector.bitcast(I32) for vector in vectors]).to(F32)


def _looked_up(codes: Register) -> Register:
    b = codes.builder
    size = min(codes.lanes, _WIDEST_LOOK_UP[b.target.isa])
    table = b.constant(LEVELS * (size // len(LEVELS)), I8)
    return b.joined([b.call(_LOOK_UPS[size], [table, x], x.type) for x in b.pieces(codes, size)])

"""The weight formats of `ops/weight_only.py`, and the template for its linear layer."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from eagertrace import ops
from eagertrace.graph.codegen.cpu.axes import Axis, Gemm, quotient
from eagertrace.graph.codegen.cpu.dot_gemm import add_dot_gemm
from eagertrace.graph.codegen.cpu.node_checks import unsupported_dtype
from eagertrace.graph.codegen.cpu.weight_formats import WeightFormat
from eagertrace.graph.codegen.kernel import Planner, template
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.values import F32, I8, I32, Index, Register, pointer
from eagertrace.graph.ir.memory import dense_strides
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.variables.expressions import varies
from eagertrace.ops.weight_only import BLOCK, LEVELS, padded_columns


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
    if codes.dtype is torch.uint8 and jit.target().isa == "generic":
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
    add_dot_gemm(plan, left, format, stored, gemm, result)


@functools.cache  # Kernels are shared only if their formats are equal.
def grouped(codes: torch.dtype, scales: torch.dtype, group_size: int) -> WeightFormat:
    """It loads whole blocks. They need no mask, since rows are padded with zeros."""

    def load_block(parts: Sequence[Register], index: Index) -> tuple[Register, Register]:
        b, count = parts[0].builder, max(BLOCK // group_size, 1)
        factors = b.load(parts[1] + quotient(index, group_size), count)
        if count > 1:
            factors = b.shuffle(factors, [lane // group_size for lane in range(BLOCK)])
        if codes is torch.int8:
            return b.load(parts[0] + index, BLOCK).to(F32), factors
        return _levels(parts[0] + quotient(index, 2)), factors * 2.0**-24

    def load(parts: Sequence[Register], index: Index, lanes: int, _: Register | None) -> Register:
        assert lanes == BLOCK
        levels, factors = load_block(parts, index)
        return levels * factors

    bits, shares_scale = 8 if codes is torch.int8 else 4, group_size >= BLOCK
    return WeightFormat(
        (codes, scales), bits, torch.float32, load, load_block if shares_scale else None
    )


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
    twice = b.joined([b.load(address.to(pointer(I8)), BLOCK // 2)] * 2)
    if b.target.is_x86:  # Loading into both halves is free, but LLVM would rather shuffle across.
        twice = b.emit(twice.type, f'call {twice.type} asm "", "=x,0"({twice}) memory(none)')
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
    if b.target.is_x86:
        return b.call("llvm.x86.avx2.pshuf.b", [b.constant(LEVELS * 2, I8), codes], codes.type)
    table, halves = b.constant(LEVELS, I8), (b.shuffle(codes, range(i, i + 16)) for i in (0, 16))
    return b.joined([b.call("llvm.aarch64.neon.tbl1.v16i8", [table, x], x.type) for x in halves])

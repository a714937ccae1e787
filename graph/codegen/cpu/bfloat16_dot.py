"""Linear layers in bfloat16, on a processor that multiplies pairs of them and adds in float32.

To the gemm a pair is one 32-bit element, so the depth is half as long and nothing is widened. The
instruction takes subnormal numbers for zero. Torch's kernels use it too.
"""

from __future__ import annotations

import torch

from eagertrace import ops
from eagertrace.graph.codegen.cpu.axes import Axis, Gemm, is_fixed, volume
from eagertrace.graph.codegen.cpu.dot_gemm import add_dot_gemm
from eagertrace.graph.codegen.cpu.weight_formats import plain
from eagertrace.graph.codegen.kernel import Planner
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.target import Target
from eagertrace.graph.codegen.llvm.values import Register
from eagertrace.graph.ir.memory import dense_strides
from eagertrace.graph.ir.nodes import Node
from eagertrace.ops.variables.expressions import same

_FEW_ROWS = 4  # Memory bounds those.
_SHALLOWEST = 192  # With less depth, summing the lanes would cost what the instruction saves.


def _multiply_pairs(left: Register, right: Register, sums: Register) -> Register:
    b, halves = sums.builder, f"<{2 * sums.lanes} x bfloat>"
    x, y = (b.emit(each.type, f"bitcast {each} to {halves}").name for each in (left, right))
    name = "llvm.x86.avx512bf16.dpbf16ps.512"
    b.declare(name, sums.type, [sums.type, halves, halves])
    return b.emit(sums.type, f"call {sums.type} @{name}({sums}, {halves} {x}, {halves} {y})")


PAIRS = plain(torch.float32)._replace(multiply_add=_multiply_pairs)


def has_quick_pairs(target: Target) -> bool:
    """Processors with AMX have the instruction as well, but there it is slower than float32."""
    features = target.features.split(",")
    return target.isa == "avx512" and "+avx512bf16" in features and "+amx-bf16" not in features


def suits_pairs(node: Node) -> bool:
    if node.op is not ops.linear or node.output.dtype is not torch.bfloat16:
        return False
    weight = node.args["weight"]
    rows, depth = volume(map(Axis, node.output.shape[:-1])), weight.shape[-1]
    is_deep = is_fixed(depth) and depth >= _SHALLOWEST and depth % 2 == 0
    is_few = is_fixed(rows) and rows <= _FEW_ROWS
    is_dense = same(weight.type.strides, dense_strides(weight.shape))
    return is_deep and is_dense and not is_few and has_quick_pairs(jit.target())


def add_paired_linear(plan: Planner, node: Node) -> None:
    input, weight, bias = node.args.values()
    left, right = (plan.read_stored(each, is_dense=True) for each in (input, weight))
    columns, pairs = weight.shape[0], weight.shape[1] // 2
    rows = Axis(volume(map(Axis, node.output.shape[:-1])), pairs, row=1)
    gemm = Gemm((), (rows,), (Axis(pairs, 1, 1),), Axis(columns, right=pairs))
    add_dot_gemm(plan, left, PAIRS, [right], gemm, plan.result(node.output, bias=bias))

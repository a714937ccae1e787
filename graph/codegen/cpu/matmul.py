"""The template for matrix products. It states a node as a `Gemm`, for `gemm.py` to compute."""

from __future__ import annotations

import math

import torch

from eagertrace import ops
from eagertrace.graph.codegen.cpu.axes import Axis, Gemm, is_exactly, is_multiple, volume
from eagertrace.graph.codegen.cpu.bfloat16_dot import add_paired_linear, suits_pairs
from eagertrace.graph.codegen.cpu.gemm import add_gemm
from eagertrace.graph.codegen.cpu.node_checks import quicker_in_half, unsupported_dtype
from eagertrace.graph.codegen.cpu.packing import in_panels
from eagertrace.graph.codegen.cpu.sparse_gemm import skipping_pays
from eagertrace.graph.codegen.kernel import Operand, Planner, template
from eagertrace.graph.ir.memory import dense_strides
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.variables.expressions import hint, is_one, same, typical, varies

_PRODUCTS = (ops.linear, ops.addmm, ops.mm, ops.bmm, ops.matmul)
# Elements in an operand that is small enough for a call of torch to cost more than any waste here.
_SMALL = 1 << 15
_STRIP = 16  # Rows.
_LARGE, _HUGE = 256, 768  # Rows, columns and depth.
_FRESH_PAGES = 32 << 20  # Bytes. The time for such a result goes on getting it from the system.


def _operands(node: Node) -> tuple[Value, Value, Value | None]:
    """The left and right matrices, and the bias."""
    if node.op is ops.addmm:
        return node.args["mat1"], node.args["mat2"], node.args["input"]
    left, right = node.inputs[:2]
    return left, right, node.args.get("bias")


def _declines(node: Node) -> str | None:
    left, right, bias = _operands(node)
    if not same([node.args.get("alpha", 1), node.args.get("beta", 1)], [1, 1]):
        return "it scales its terms"
    if len(right.shape) < 2 or (len(left.shape) < 2 and len(right.shape) > 2):
        return "torch is as quick at products with a vector"
    *outer, columns = map(typical, node.output.shape)
    rows = math.prod(outer) // typical(math.prod(right.shape[:-2]))
    if columns < 4 and math.prod(hint(left.shape)) > _SMALL:
        return "its few columns would leave most of each vector empty"
    is_huge = min(rows, columns, typical(left.shape[-1])) >= _HUGE
    if is_huge and right.root.data is None and _has_tuned_blas():
        return "torch is as quick at large products that change on both sides"
    reason = unsupported_dtype(left, right, bias, node.output)
    return reason or quicker_in_half(left.dtype, rows, math.prod(outer) * columns * left.shape[-1])


def is_large_lone_product(node: Node) -> bool:
    """Whether it goes from the graph's inputs to its output, and MKL is as quick at its size."""
    if node.op not in _PRODUCTS or node.output.uses or not torch.backends.mkl.is_available():
        return False
    if any(x.root.node is not None or x.root.data is not None for x in node.inputs):
        return False
    result, (left, *_) = node.output, _operands(node)
    if len(result.shape) < 2 or result.dtype.itemsize < 4 or varies(result.shape, left.shape):
        return False
    size = math.prod(result.shape) * result.dtype.itemsize
    return bool(min(*result.shape[-2:], left.shape[-1]) >= _LARGE or size >= _FRESH_PAGES)


def _has_tuned_blas() -> bool:
    """MKL is at its best only on its maker's processors."""
    maker = str(torch.cpu.get_capabilities().get("cpu_name"))
    return "Intel" in maker and torch.backends.mkl.is_available()


@template(*_PRODUCTS, declines=_declines)
def matrix_product(node: Node, plan: Planner) -> None:
    if suits_pairs(node):
        add_paired_linear(plan, node)
        return
    left_value, right_value, bias = _operands(node)
    left, right = plan.read(left_value), plan.read_stored(right_value)
    *outer, columns = node.output.shape
    along_depth, along_columns = right.strides[-2:]
    if node.op is ops.linear:
        along_depth, along_columns = along_columns, along_depth
    left_strides = _broadcast(left.shape[:-1], left.strides, len(outer))
    right_strides = _broadcast((*right_value.shape[:-2], 1), right.strides, len(outer))
    axes = list(map(Axis, outer, left_strides, right_strides, dense_strides(outer)))
    # An outer axis along which the right operand stays the same only makes for more rows.
    gemm = Gemm(
        batch=tuple(axis for axis in axes if not is_exactly(axis.right, 0)),
        rows=tuple(axis for axis in axes if is_exactly(axis.right, 0)),
        depth=(Axis(left.shape[-1], left.strides[-1], along_depth),),
        columns=Axis(columns, right=along_columns),
    )
    if len(outer) == 1 and _thrashes(left, columns):
        left, gemm = _in_strips(plan, left, gemm)
    is_sparse = skipping_pays(left_value, volume(gemm.rows), left.shape[-1], 1, columns)
    add_gemm(plan, left, right, gemm, plan.result(node.output, bias=bias), is_sparse)


def _thrashes(left: Operand, columns: int) -> bool:
    """A transposed left operand, as in a weight's gradient, may keep to a few sets of the cache."""
    is_transposed = is_one(left.strides[0]) and is_multiple(left.shape[0], _STRIP)
    is_far = is_multiple(left.strides[-1] * left.dtype.itemsize, 2048)
    return is_transposed and is_far and typical(left.shape[-1]) >= 32 and typical(columns) >= 128


def _in_strips(plan: Planner, left: Operand, gemm: Gemm) -> tuple[Operand, Gemm]:
    (rows, depth), (along,) = left.shape, gemm.depth
    layout = Gemm((), (), (Axis(depth, right=along.left),), Axis(rows, right=1))
    strips = Axis(rows // _STRIP, depth * _STRIP, row=_STRIP), Axis(_STRIP, 1, row=1)
    packed, _ = in_panels(plan, left, layout, _STRIP)
    return packed.operand, gemm._replace(rows=strips, depth=(along._replace(left=_STRIP),))


def _broadcast(shape: tuple[int, ...], strides: tuple[int, ...], rank: int) -> list[int]:
    own = [0 if is_one(size) else stride for size, stride in zip(shape, strides)]
    return ([0] * rank + own)[len(own) :]

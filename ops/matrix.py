"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eagertrace.ops import costs
from eagertrace.ops.formula import Array, Math
from eagertrace.ops.onnx import Onnx, Wire, aten_exports, is_number
from eagertrace.ops.registry import OTHER, Args, Channels, Number, aten, op
from eagertrace.ops.samples import call, floats
from eagertrace.ops.views import t

_CACHED = 1 << 18  # Elements. Torch is better at streaming a larger matrix from memory.


@op(
    OTHER,
    flops=costs.product("input"),
    samples=lambda: [call(floats(2, 3, 4), floats(4, 5)), call(floats(4), floats(4))],
)
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """The matrix product, with batch dimensions broadcast."""
    return torch.matmul(input, other)


matmul.exports("MatMul")


@op(
    OTHER,
    "mm",
    by_rows=lambda args: ["input"],
    flops=costs.product("input"),
    samples=lambda: [call(floats(7, 19), floats(19, 70)), call(floats(4, 3).T, floats(5, 4).T)],
)
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two matrices."""
    return torch.mm(input, mat2)


@op(
    OTHER,
    "bmm",
    flops=costs.product("input"),
    samples=lambda: [call(floats(2, 7, 19), floats(2, 19, 5))],
)
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """The products of two batches of matrices."""
    return torch.bmm(input, mat2)


bmm.exports("MatMul")


@op(
    OTHER,
    "addmm",
    by_rows=lambda args: ["input", "mat1"],
    flops=costs.product("mat1"),
    samples=lambda: [
        call(floats(5), floats(3, 4), floats(4, 5)),
        call(floats(3, 5), floats(3, 4), floats(4, 5), beta=0.5, alpha=2),
    ],
)
def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """Compute `beta * input + alpha * mat1 @ mat2`."""
    return torch.addmm(input, mat1, mat2, beta=beta, alpha=alpha)


@op(
    OTHER,
    channels=lambda args: Channels(result=-1),
    by_rows=lambda args: ["input", "bias"] if len(args["weight"].shape) == 2 else [],
    flops=costs.product("input"),
    samples=lambda: [
        call(floats(7, 19), floats(70, 19), floats(70)),
        call(floats(2, 3, 4), floats(5, 4)),
    ],
)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `input @ weight.T + bias`."""
    return F.linear(input, weight, bias)


@linear.stands_for("addmm")
def _(bias: Any, input: Any, transposed: Any, beta: Number, alpha: Number) -> Args | None:
    weight = transposed.operand_of(t)
    if weight is None or beta != 1 or alpha != 1 or bias.shape != weight.shape[:1]:
        return None
    return linear.bind(input, weight, bias)


@linear.stands_for("mm")
def _(input: Any, transposed: Any) -> Args | None:
    weight = transposed.operand_of(t)
    return None if weight is None else linear.bind(input, weight)


def _product(math: Math, a: Array, b: Array) -> Array:
    """For what the template declines: a single row, or each of a few columns, is a plain sum."""
    if a.ndim == b.ndim == 2 and a.shape[0] == 1 and b.size() <= _CACHED:
        return (a.reshape([-1, 1]) * b).sum(0)
    if a.ndim < 2 or b.ndim != 2 or b.shape[1] > 3:
        return math.matmul(a, b) if min(a.ndim, b.ndim) > 1 else NotImplemented
    columns = (b.narrow(1, n, 1).reshape([-1]) for n in range(b.shape[1]))
    return math.cat([(a * column).sum(-1) for column in columns], -1)


@addmm.scalar
@aten(OTHER, "baddbmm")
def _(math: Math, bias: Array, a: Array, b: Array, beta: Number, alpha: Number) -> Array:
    if alpha == 0 or not math.dtype.is_floating_point:
        return NotImplemented
    product = _product(math, a, b) if alpha == 1 else _product(math, a, b) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


def scaled_sum(onnx: Onnx, bias: Wire, product: Wire, beta: Any, alpha: Any) -> Wire:
    def scaled(x: Wire, factor: Any) -> Wire:
        return x if is_number(factor, 1) else x * onnx.cast(factor)

    product = scaled(product, alpha)
    return product if is_number(beta, 0) else product + scaled(bias, beta)


@addmm.exports
@aten_exports("baddbmm addmv")
def _(onnx: Onnx, bias: Wire, left: Wire, right: Wire, beta: Any, alpha: Any) -> Wire:
    if not is_number(alpha, 1):
        left = left.to(onnx.dtype)  # A product of halves might overflow before it is scaled.
    return scaled_sum(onnx, bias, onnx("MatMul", left, right), beta, alpha)


@linear.scalar
def _(math: Math, x: Array, weight: Array, bias: Array | None) -> Array:
    if min(x.ndim, weight.ndim) < 2:
        return NotImplemented
    product = _product(math, x, weight.permute([1, 0]))
    return product if bias is None else product + bias


@linear.exports
def _(onnx: Onnx, x: Wire, weight: Wire, bias: Wire | None) -> Wire:
    if x.ndim == weight.ndim == 2 and x.dtype.is_floating_point:
        return onnx("Gemm", x, weight, bias, transB=1)
    product = onnx("MatMul", x, onnx("Transpose", weight))
    return product if bias is None else product + bias


mm.scalar(_product)


mm.exports("MatMul")


@op(OTHER, views="operands", samples=lambda: [call("ij,kj->ik", [floats(2, 3), floats(4, 3)])])
def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    """Sum products over the indices that an equation names."""
    return torch.einsum(equation, *operands)


einsum.exports(lambda onnx, equation, operands: onnx("Einsum", *operands, equation=equation))

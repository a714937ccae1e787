"""Comparisons, logic and selection."""

from __future__ import annotations

from math import prod

import torch
from torch import Tensor

from eagertrace.ops.formula import Array, Math
from eagertrace.ops.onnx import Onnx, Wire, aten_exports
from eagertrace.ops.registry import OTHER, POINTWISE, Operand, aten, op
from eagertrace.ops.samples import binary, bools, call, floats, integers, logical, unary
from eagertrace.ops.variables.expressions import typical

_MEMBERS = 256  # Comparing with more takes longer than sorting.


@op(POINTWISE, "eq.Tensor eq.Scalar", samples=binary(), formula=lambda math, a, b: a == b)
def eq(input: Tensor, other: Operand) -> Tensor:
    """Whether each element equals `other`."""
    return torch.eq(input, other)


@op(POINTWISE, "ne.Tensor ne.Scalar", samples=binary(), formula=lambda math, a, b: a != b)
def ne(input: Tensor, other: Operand) -> Tensor:
    """Whether each element differs from `other`."""
    return torch.ne(input, other)


@op(POINTWISE, "lt.Tensor lt.Scalar", samples=binary(), formula=lambda math, a, b: a < b)
def lt(input: Tensor, other: Operand) -> Tensor:
    """Whether each element is less than `other`."""
    return torch.lt(input, other)


@op(POINTWISE, "le.Tensor le.Scalar", samples=binary(), formula=lambda math, a, b: a <= b)
def le(input: Tensor, other: Operand) -> Tensor:
    """Whether each element is at most `other`."""
    return torch.le(input, other)


@op(POINTWISE, "gt.Tensor gt.Scalar", samples=binary(), formula=lambda math, a, b: a > b)
def gt(input: Tensor, other: Operand) -> Tensor:
    """Whether each element is greater than `other`."""
    return torch.gt(input, other)


@op(POINTWISE, "ge.Tensor ge.Scalar", samples=binary(), formula=lambda math, a, b: a >= b)
def ge(input: Tensor, other: Operand) -> Tensor:
    """Whether each element is at least `other`."""
    return torch.ge(input, other)


@op(POINTWISE, "isnan", samples=unary(), formula=lambda math, x: x != x)
def isnan(input: Tensor) -> Tensor:
    """Whether each element is NaN."""
    return torch.isnan(input)


isnan.exports("IsNaN")


@op(
    POINTWISE,
    "logical_and",
    samples=logical,
    formula=lambda math, a, b: a.to(torch.bool) & b.to(torch.bool),
)
def logical_and(input: Tensor, other: Tensor) -> Tensor:
    """The logical and of each pair; non-zero counts as true."""
    return torch.logical_and(input, other)


@op(
    POINTWISE,
    "logical_or",
    samples=logical,
    formula=lambda math, a, b: a.to(torch.bool) | b.to(torch.bool),
)
def logical_or(input: Tensor, other: Tensor) -> Tensor:
    """The logical or of each pair; non-zero counts as true."""
    return torch.logical_or(input, other)


@op(
    POINTWISE,
    "logical_xor",
    samples=logical,
    formula=lambda math, a, b: a.to(torch.bool) ^ b.to(torch.bool),
)
def logical_xor(input: Tensor, other: Tensor) -> Tensor:
    """The logical xor of each pair; non-zero counts as true."""
    return torch.logical_xor(input, other)


@op(POINTWISE, "logical_not", samples=unary(), formula=lambda math, x: ~x.to(torch.bool))
def logical_not(input: Tensor) -> Tensor:
    """Whether each element is zero."""
    return torch.logical_not(input)


@op(
    POINTWISE,
    "bitwise_and.Tensor bitwise_and.Scalar",
    samples=logical,
    formula=lambda math, a, b: a & b,
)
def bitwise_and(input: Tensor, other: Operand) -> Tensor:
    """The bitwise and of integers or booleans."""
    return torch.bitwise_and(input, other)


@op(
    POINTWISE,
    "bitwise_or.Tensor bitwise_or.Scalar",
    samples=logical,
    formula=lambda math, a, b: a | b,
)
def bitwise_or(input: Tensor, other: Operand) -> Tensor:
    """The bitwise or of integers or booleans."""
    return torch.bitwise_or(input, other)


@op(
    POINTWISE,
    "bitwise_xor.Tensor bitwise_xor.Scalar",
    samples=logical,
    formula=lambda math, a, b: a ^ b,
)
def bitwise_xor(input: Tensor, other: Operand) -> Tensor:
    """The bitwise xor of integers or booleans."""
    return torch.bitwise_xor(input, other)


@op(
    POINTWISE,
    "bitwise_not",
    samples=lambda: [call(bools(37)), call(integers(9, 5))],
    formula=lambda math, x: ~x,
)
def bitwise_not(input: Tensor) -> Tensor:
    """Invert the bits of integers or booleans."""
    return torch.bitwise_not(input)


@op(
    POINTWISE,
    "where.self",
    samples=lambda: [call(bools(3, 37), floats(37), floats(3, 1)), call(bools(5), floats(5), 0.0)],
    formula=lambda math, condition, a, b: math.where(condition, a, b),
)
def where(condition: Tensor, input: Operand, other: Operand) -> Tensor:
    """Take `input` where the condition holds, and `other` elsewhere."""
    return torch.where(condition, input, other)


@op(
    POINTWISE,
    "masked_fill.Scalar",
    samples=lambda: [call(floats(3, 37), bools(37), -torch.inf)],
    formula=lambda math, x, mask, value: math.where(mask, value, x),
)
def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """Replace the elements where the mask is true."""
    return torch.masked_fill(input, mask, value)


aten_exports("masked_fill.Tensor")(
    lambda onnx, x, mask, value: onnx.where(mask, onnx.cast(value), x)
)
aten_exports("isinf")("IsInf")


@aten_exports("nan_to_num")
def _(onnx: Onnx, x: Wire, nan: float | None, high: float | None, low: float | None) -> Wire:
    if not x.dtype.is_floating_point:
        return x
    largest = torch.finfo(x.dtype).max
    y = onnx.where(x == torch.inf, largest if high is None else high, x)
    y = onnx.where(x == -torch.inf, -largest if low is None else low, y)
    return onnx.where(x != x, nan or 0.0, y)


@aten(OTHER, "isin.Tensor_Tensor")
def _(math: Math, x: Array, members: Array, assume_unique: bool, invert: bool) -> Array:
    """It compares every pair. Torch sorts where the members are many."""
    if assume_unique or x.stored is not members.stored or typical(prod(members.shape)) > _MEMBERS:
        return NotImplemented
    is_member = (x.unsqueeze(-1) == members.reshape([-1])).amax(-1)
    return ~is_member if invert else is_member


@aten(POINTWISE, "isinf")
def _(math: Math, x: Array) -> Array:
    return math.abs(x) == torch.inf if x.dtype.is_floating_point else False

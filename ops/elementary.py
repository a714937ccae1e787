"""Roots, exponentials, logarithms and trigonometry."""

from __future__ import annotations

import torch
from torch import Tensor

from eagertrace.ops.onnx import Onnx, Wire
from eagertrace.ops.registry import POINTWISE, op
from eagertrace.ops.samples import binary, unary


@op(POINTWISE, "sqrt", samples=unary(), formula=lambda math, x: math.sqrt(x))
def sqrt(input: Tensor) -> Tensor:
    """The square root of each element."""
    return torch.sqrt(input)


@op(POINTWISE, "rsqrt", samples=unary(), formula=lambda math, x: 1 / math.sqrt(x))
def rsqrt(input: Tensor) -> Tensor:
    """One divided by the square root of each element."""
    return torch.rsqrt(input)


@op(POINTWISE, "exp", samples=unary(), formula=lambda math, x: math.exp(x))
def exp(input: Tensor) -> Tensor:
    """The exponential of each element."""
    return torch.exp(input)


@op(POINTWISE, "expm1", samples=unary(), formula=lambda math, x: math.expm1(x))
def expm1(input: Tensor) -> Tensor:
    """`exp(x) - 1`, accurate near zero."""
    return torch.expm1(input)


@op(POINTWISE, "log", samples=unary(), formula=lambda math, x: math.log(x))
def log(input: Tensor) -> Tensor:
    """The natural logarithm of each element."""
    return torch.log(input)


@op(POINTWISE, "log1p", samples=unary(), formula=lambda math, x: math.log1p(x))
def log1p(input: Tensor) -> Tensor:
    """`log(1 + x)`, accurate near zero."""
    return torch.log1p(input)


@op(POINTWISE, "log2", samples=unary(), formula=lambda math, x: math.library("log2", x))
def log2(input: Tensor) -> Tensor:
    """The base-2 logarithm of each element."""
    return torch.log2(input)


log2.exports(lambda onnx, x: onnx.log(x) * 1.4426950408889634)


@op(POINTWISE, "sin", samples=unary(), formula=lambda math, x: math.sin(x))
def sin(input: Tensor) -> Tensor:
    """The sine of each element."""
    return torch.sin(input)


@op(POINTWISE, "cos", samples=unary(), formula=lambda math, x: math.cos(x))
def cos(input: Tensor) -> Tensor:
    """The cosine of each element."""
    return torch.cos(input)


@op(POINTWISE, "tan", samples=unary(), formula=lambda math, x: math.library("tan", x))
def tan(input: Tensor) -> Tensor:
    """The tangent of each element."""
    return torch.tan(input)


@tan.exports
def _(onnx: Onnx, x: Wire) -> Wire:
    return onnx.sin(x) / onnx.cos(x) if x.dtype is torch.float64 else onnx("Tan", x)


@op(POINTWISE, "atan", samples=unary(), formula=lambda math, x: math.library("atan", x))
def atan(input: Tensor) -> Tensor:
    """The arctangent of each element."""
    return torch.atan(input)


atan.exports("Atan")


@op(POINTWISE, "tanh", samples=unary(), formula=lambda math, x: math.tanh(x))
def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent of each element."""
    return torch.tanh(input)


@op(POINTWISE, "erf", samples=unary(), formula=lambda math, x: math.erf(x))
def erf(input: Tensor) -> Tensor:
    """The error function of each element."""
    return torch.erf(input)


@op(
    POINTWISE,
    "atan2",
    samples=binary(numbers=False),
    formula=lambda math, y, x: math.library("atan2", y, x),
)
def atan2(input: Tensor, other: Tensor) -> Tensor:
    """The angle of each point `(other, input)`."""
    return torch.atan2(input, other)


def is_negative(x: Wire) -> Wire:
    return (x < 0) | (1 / x < 0)  # The second tells -0.0.


@atan2.exports
def _(onnx: Onnx, y: Wire, x: Wire) -> Wire:
    size = onnx.where(onnx.abs(x) == onnx.abs(y), onnx.cast(y != 0), onnx.abs(y / x))
    angle = onnx("Atan", size)
    angle = onnx.where(is_negative(x), torch.pi - angle, angle)
    return angle * onnx.where(is_negative(y), -1, 1)

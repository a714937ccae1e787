"""Activation functions."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eagertrace.ops.formula import Array, Math, clip
from eagertrace.ops.onnx import Onnx, Wire, aten_exports
from eagertrace.ops.registry import OTHER, POINTWISE, Args, aten, op
from eagertrace.ops.samples import call, floats, unary


@op(
    POINTWISE,
    "relu",
    samples=unary(),
    clips=lambda args: (0, None),
    formula=lambda math, x: math.where(x < 0, 0, x),
)
def relu(input: Tensor) -> Tensor:
    """Replace negative elements by zero."""
    return torch.relu(input)


relu.exports("Relu")


@op(POINTWISE, "sigmoid", samples=unary(), formula=lambda math, x: math.sigmoid(x))
def sigmoid(input: Tensor) -> Tensor:
    """The logistic function of each element."""
    return torch.sigmoid(input)


@op(POINTWISE, "silu", samples=unary(), formula=lambda math, x: x / (1 + math.exp(-x)))
def silu(input: Tensor) -> Tensor:
    """Scale each element by its own sigmoid."""
    return F.silu(input)


silu.exports(lambda onnx, x: x * onnx("Sigmoid", x))  # Runtimes fuse these two.


@op(
    POINTWISE,
    "mish",
    samples=unary(),
    formula=lambda math, x: x * math.tanh(math.log1p(math.exp(x))),
)
def mish(input: Tensor) -> Tensor:
    """Scale each element by the tanh of its softplus."""
    return F.mish(input)


mish.exports("Mish")


@op(
    POINTWISE,
    "hardsigmoid",
    samples=unary(),
    formula=lambda math, x: clip(math, x + 3, 0, 6) / 6,
)
def hardsigmoid(input: Tensor) -> Tensor:
    """A piecewise linear sigmoid."""
    return F.hardsigmoid(input)


hardsigmoid.exports(lambda onnx, x: onnx("HardSigmoid", x, alpha=1 / 6, beta=0.5))


@op(
    POINTWISE,
    "hardswish",
    samples=unary(),
    formula=lambda math, x: x * clip(math, x + 3, 0, 6) / 6,
)
def hardswish(input: Tensor) -> Tensor:
    """Scale each element by its own hard sigmoid."""
    return F.hardswish(input)


hardswish.exports("HardSwish")


@op(POINTWISE, "gelu", samples=lambda: [call(floats(3, 37)), *unary(approximate="tanh")()])
def gelu(input: Tensor, *, approximate: str = "none") -> Tensor:
    """Scale each element by its normal probability, exact or by the "tanh" approximation."""
    return F.gelu(input, approximate=approximate)


def gelu_switch(math: Math, x: Array, approximate: str) -> Array:
    """Twice the normal probability, less one."""
    if approximate == "tanh":
        return math.tanh(0.7978845608028654 * math.fma(0.044715, x * x * x, x))
    return math.erf(x * 0.7071067811865476)


@gelu.scalar
def _(math: Math, x: Array, approximate: str) -> Array:
    return 0.5 * x * (1 + gelu_switch(math, x, approximate))


gelu.exports(lambda onnx, x, approximate: onnx("Gelu", x, approximate=approximate))


@op(
    POINTWISE,
    "leaky_relu",
    samples=unary(0.2),
    formula=lambda math, x, slope: math.where(x > 0, x, x * slope),
)
def leaky_relu(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    """Scale negative elements by a small slope."""
    return F.leaky_relu(input, negative_slope)


leaky_relu.exports(lambda onnx, x, slope: onnx("LeakyRelu", x, alpha=float(slope)))


@op(
    POINTWISE,
    "hardtanh",
    samples=unary(0.0, 6.0),
    clips=lambda args: (args["min_val"], args["max_val"]),
    formula=clip,
)
def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """Limit each element to a range; ReLU6 is this from 0 to 6."""
    return F.hardtanh(input, min_val, max_val)


hardtanh.exports("Clip")


@op(
    POINTWISE,
    samples=unary(0.5),
    formula=lambda math, x, alpha: math.where(x > 0, x, math.expm1(x) * alpha),
)
def elu(input: Tensor, alpha: float = 1.0) -> Tensor:
    """Replace negative elements by `alpha * (exp(x) - 1)`."""
    return F.elu(input, alpha)


@elu.stands_for("elu")
def _(input: Any, alpha: float, scale: float, input_scale: float) -> Args | None:
    return elu.bind(input, alpha) if scale == input_scale == 1 else None


elu.exports(lambda onnx, x, alpha: onnx("Elu", x, alpha=float(alpha)))


@op(POINTWISE, "softplus", samples=unary(2.0))
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """A smooth ReLU, `log(1 + exp(beta * x)) / beta`, linear above the threshold."""
    return F.softplus(input, beta, threshold)


@softplus.scalar
def _(math: Math, x: Array, beta: float, threshold: float) -> Array:
    return math.where(x * beta > threshold, x, math.log1p(math.exp(x * beta)) / beta)


@aten(POINTWISE, "threshold")
def _(math: Math, x: Array, threshold: float, value: float) -> Array:
    return math.where(x <= threshold, value, x)


@aten(POINTWISE, "_prelu_kernel")
def _(math: Math, x: Array, slope: Array) -> Array:
    return math.where(x > 0, x, slope * x)


@aten(OTHER, "glu")
def _(math: Math, x: Array, dim: int) -> Array:
    half = x.shape[dim] // 2
    return x.narrow(dim, 0, half) * math.sigmoid(x.narrow(dim, half, half))


@aten(OTHER, "log_sigmoid_forward")
def _(math: Math, x: Array) -> tuple[Array, Array]:
    """The second result is kept for the backward pass."""
    decay = math.exp(-math.abs(x))
    return math.minimum(x, 0) - math.log1p(decay), decay


@aten_exports("glu")
def _(onnx: Onnx, x: Wire, dim: int) -> Wire:
    values, gates = onnx("Split", x, axis=dim, num_outputs=2, outputs=2)
    return values * onnx.sigmoid(gates)


@aten_exports("elu")
def _(onnx: Onnx, x: Wire, alpha: float, scale: float, inner: float) -> Wire:
    return onnx.where(x > 0, x, onnx.expm1(x * inner) * alpha) * scale


@aten_exports("log_sigmoid_forward")
def _(onnx: Onnx, x: Wire) -> Wire:
    return onnx.minimum(x, 0) - onnx.log1p(onnx.exp(-onnx.abs(x)))

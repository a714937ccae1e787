"""Formulas for the ATen ops that autograd runs back through activations, losses and views."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eagertrace.ops.activations import gelu_switch
from eagertrace.ops.formula import Array, Math, torch_gives
from eagertrace.ops.losses import REDUCTIONS, class_weights
from eagertrace.ops.registry import OTHER, POINTWISE, aten
from eagertrace.ops.shapes.views import slice_bounds

_hardswish_kernel = torch.ops.aten.hardswish_backward


def _hardtanh_kernel(grad: Tensor, x: Tensor) -> Tensor:
    return torch.ops.aten.hardtanh_backward(grad, x, -1, 1)


def _elu_kernel(grad: Tensor, x: Tensor) -> Tensor:
    return torch.ops.aten.elu_backward(grad, 1, 1, 1, False, x)


@aten(POINTWISE, "threshold_backward")
def _(math: Math, grad: Array, x: Array, threshold: float) -> Array:
    return math.where(x <= threshold, 0, grad)


@aten(POINTWISE, "sigmoid_backward")
def _(math: Math, grad: Array, y: Array) -> Array:
    return grad * (1 - y) * y


@aten(POINTWISE, "tanh_backward")
def _(math: Math, grad: Array, y: Array) -> Array:
    return grad * math.fma(-y, y, 1)


@aten(POINTWISE, "silu_backward")
def _(math: Math, grad: Array, x: Array) -> Array:
    sigmoid = math.sigmoid(x)
    return grad * sigmoid * math.fma(x, 1 - sigmoid, 1)


@aten(POINTWISE, "mish_backward")
def _(math: Math, grad: Array, x: Array) -> Array:
    tanh = math.tanh(math.log1p(math.exp(x)))
    return grad * math.fma(x * math.sigmoid(x), math.fma(-tanh, tanh, 1), tanh)


@aten(POINTWISE, "gelu_backward")
def _(math: Math, grad: Array, x: Array, approximate: str) -> Array:
    switch = gelu_switch(math, x, approximate)
    if approximate == "tanh":
        slope = 0.3989422804014327 * math.fma(3 * 0.044715, x * x, 1)
        density = math.fma(-switch, switch, 1) * slope
    else:
        density = 0.3989422804014327 * math.exp(x * x * -0.5)
    return grad * math.fma(x, density, 0.5 * (1 + switch))


@aten(POINTWISE, "leaky_relu_backward")
def _(math: Math, grad: Array, x: Array, slope: float, is_result: bool) -> Array:
    return math.where(x > 0, grad, grad * slope)


def _passes_at_nan(math: Math, kernel: Any) -> bool:
    """Whether torch's kernel leaves the gradient as it is where the input is NaN."""
    return torch_gives(math, kernel, 1.0, torch.nan) == 1


@aten(POINTWISE, "hardtanh_backward")
def _(math: Math, grad: Array, x: Array, low: float, high: float) -> Array:
    if _passes_at_nan(math, _hardtanh_kernel):
        return math.where((x <= low) | (x >= high), 0, grad)
    return math.where((x > low) & (x < high), grad, 0)


@aten(POINTWISE, "elu_backward")
def _(
    math: Math, grad: Array, alpha: float, scale: float, inner: float, is_result: bool, x: Array
) -> Array:
    slope = x + alpha * scale if is_result else alpha * scale * math.exp(x * inner)
    is_curved = x <= 0 if _passes_at_nan(math, _elu_kernel) else ~(x > 0)
    return math.where(is_curved, grad * inner * slope, grad * scale)


@aten(POINTWISE, "softplus_backward")
def _(math: Math, grad: Array, x: Array, beta: float, threshold: float) -> Array:
    growth = math.exp(x * beta)
    return math.where(x * beta > threshold, grad, grad * growth / (growth + 1))


@aten(POINTWISE, "hardsigmoid_backward")
def _(math: Math, grad: Array, x: Array) -> Array:
    sixth = 0.1666666716337204  # Torch rounds it to float32, whatever the dtype.
    return math.where((x > -3) & (x < 3), grad * sixth, 0)


@aten(POINTWISE, "hardswish_backward")
def _(math: Math, grad: Array, x: Array) -> Array:
    is_curved = x < 3 if _passes_at_nan(math, _hardswish_kernel) else ~(x >= 3)
    return math.where(x <= -3, 0, math.where(is_curved, grad * (x / 3 + 0.5), grad))


@aten(OTHER, "log_sigmoid_backward")
def _(math: Math, grad: Array, x: Array, decay: Array) -> Array:
    share = decay / (1 + decay)
    return math.where(x < 0, 1 - share, share) * grad


@aten(OTHER, "_prelu_kernel_backward")
def _(math: Math, grad: Array, x: Array, slope: Array) -> tuple[Array, Array]:
    return math.where(x > 0, grad, slope * grad), math.where(x > 0, 0, x * grad)


@aten(OTHER, "glu_backward")
def _(math: Math, grad: Array, x: Array, dim: int) -> Array:
    half = x.shape[dim] // 2
    gate = math.sigmoid(x.narrow(dim, half, half))
    return math.cat([gate * grad, (1 - gate) * gate * x.narrow(dim, 0, half) * grad], dim)


@aten(OTHER, "_softmax_backward_data")
def _(math: Math, grad: Array, y: Array, dim: int, dtype: torch.dtype) -> Array:
    return y * (grad - (grad * y).sum(dim))


@aten(OTHER, "_log_softmax_backward_data")
def _(math: Math, grad: Array, y: Array, dim: int, dtype: torch.dtype) -> Array:
    return math.fma(math.exp(y), -grad.sum(dim), grad)


def _share(x: Array, reduction: int) -> float:
    return 1 / x.size() if REDUCTIONS[reduction] == "mean" else 1.0


@aten(OTHER, "mse_loss_backward")
def _(math: Math, grad: Array, x: Array, target: Array, reduction: int) -> Array:
    return 2 * _share(x, reduction) * (x - target) * grad


@aten(OTHER, "smooth_l1_loss_backward")
def _(math: Math, grad: Array, x: Array, target: Array, reduction: int, beta: float) -> Array:
    if beta <= 0:
        return NotImplemented
    error = x - target
    slope = math.where(error <= -beta, -1, math.where(error >= beta, 1, error / beta))
    return _share(x, reduction) * slope * grad


@aten(OTHER, "huber_loss_backward")
def _(math: Math, grad: Array, x: Array, target: Array, reduction: int, delta: float) -> Array:
    error = x - target
    slope = math.where(error < -delta, -delta, math.where(error > delta, delta, error))
    return _share(x, reduction) * slope * grad


@aten(OTHER, "binary_cross_entropy_backward")
def _(math: Math, grad: Array, x: Array, target: Array, weight: Any, reduction: int) -> Array:
    if x.shape != target.shape:
        return NotImplemented
    smallest = 9.999999960041972e-13  # Torch's 1e-12 is a float32 for every dtype.
    slope = grad * (x - target) / math.maximum((1 - x) * x, smallest) * _share(x, reduction)
    return slope if weight is None else slope * weight


@aten(OTHER, "nll_loss_backward nll_loss2d_backward", may_raise=True)
def _(
    math: Math,
    grad: Array,
    x: Array,
    target: Array,
    weight: Array | None,
    reduction: int,
    ignore_index: int,
    total_weight: Array,
) -> Array:
    if x.ndim < 2:
        return NotImplemented
    counts, classes, weights = class_weights(math, x, target, weight, ignore_index)
    if REDUCTIONS[reduction] == "none":
        grad = grad.unsqueeze(1)
    elif REDUCTIONS[reduction] == "mean":
        grad = grad / total_weight
    return math.where(counts & (math.positions(x.shape, 1) == classes), -grad * weights, 0)


@aten(OTHER, "select_backward")
def _(math: Math, grad: Array, shape: Sequence[int], dim: int, index: int) -> Array:
    return _among_zeros(math, grad.unsqueeze(dim), dim, index + shape[dim] if index < 0 else index)


@aten(OTHER, "slice_backward")
def _(
    math: Math, grad: Array, shape: Sequence[int], dim: int, first: int, last: int, step: int
) -> Array:
    start, _ = slice_bounds(shape[dim], first, last)
    if step == 1:
        return _among_zeros(math, grad, dim, start)
    if not start < step <= 4 or grad.shape[dim] * step != shape[dim]:
        return NotImplemented
    dim %= grad.ndim
    spaced = grad.unsqueeze(dim + 1)
    zeros = math.full(spaced.shape, 0)
    return math.cat([spaced if n == start else zeros for n in range(step)], dim + 1)


def _among_zeros(math: Math, x: Array, dim: int, start: int) -> Array:
    def zeros(length: int) -> list[Array]:
        shape = list(x.shape)
        shape[dim] = length
        return [math.full(shape, 0)] if length else []

    return math.cat([*zeros(start), x, *zeros(math.shape[dim] - start - x.shape[dim])], dim)

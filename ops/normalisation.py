"""Softmax and the normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from eagertrace.ops import costs
from eagertrace.ops.formula import Array, Math, along, centre
from eagertrace.ops.onnx import Onnx, Wire, aten_exports, has_any, reduced
from eagertrace.ops.registry import OTHER, Args, aten, op
from eagertrace.ops.samples import Call, call, floats, positives


@op(
    OTHER,
    flops=costs.per_element(5),
    samples=lambda: [call(floats(3, 37), -1), call(floats(5, 3, 2).double(), 1)],
)
def softmax(input: Tensor, dim: int) -> Tensor:
    """Turn the values along `dim` into probabilities."""
    return torch.softmax(input, dim)


@softmax.scalar
def _softmax(math: Math, x: Array, dim: int) -> Array:
    weights = math.exp(x - x.amax(dim))
    return weights * (1 / weights.sum(dim))


@aten(OTHER, "_safe_softmax")
def _(math: Math, x: Array, dim: int, dtype: Any) -> Array:
    """A row that is masked whole gives zeros."""
    return math.where(x.amax(dim) == -torch.inf, 0, _softmax(math, x.to(math.dtype), dim))


@softmax.stands_for("_softmax")
def _(input: Any, dim: int, half_to_float: bool) -> Args | None:
    return None if half_to_float else softmax.bind(input, dim)


softmax.exports(lambda onnx, x, dim: onnx("Softmax", x, axis=dim))


@aten_exports("_safe_softmax")
def _(onnx: Onnx, x: Wire, dim: int, dtype: Any) -> Wire:
    x = onnx.cast(x)
    return onnx.where(has_any(onnx, x != -torch.inf, dim, True), onnx("Softmax", x, axis=dim), 0)


@op(
    OTHER,
    flops=costs.per_element(5),
    samples=lambda: [call(floats(3, 37), -1), call(floats(5, 3, 2).double(), 1)],
)
def log_softmax(input: Tensor, dim: int) -> Tensor:
    """The logarithm of the softmax, without its rounding."""
    return torch.log_softmax(input, dim)


@log_softmax.scalar
def _(math: Math, x: Array, dim: int) -> Array:
    shifted = x - x.amax(dim)
    return shifted - math.log(math.exp(shifted).sum(dim))


@log_softmax.stands_for("_log_softmax")
def _(input: Any, dim: int, half_to_float: bool) -> Args | None:
    return None if half_to_float else log_softmax.bind(input, dim)


@log_softmax.exports
def _(onnx: Onnx, x: Wire, dim: int) -> Wire:
    if x.dtype is not torch.float64:
        return onnx("LogSoftmax", x, axis=dim)
    shifted = x - reduced(onnx, "Max", x, dim, True)  # ONNX Runtime's own would lose a NaN.
    return shifted - onnx.log(onnx.exp(shifted).sum(dim, True))


def _batch_norm_samples() -> list[Call]:
    def vectors() -> tuple[Tensor, ...]:
        return floats(3), positives(3), floats(3), floats(3)

    return [
        call(floats(2, 3, 4, 5), *vectors()),
        call(floats(2, 4, 5, 3), *vectors(), data_format="NHWC"),
        call(floats(6, 3), *vectors(), training=True),
        call(floats(2, 3, 9), None, None, training=True),
    ]


@op(
    OTHER,
    writes=lambda args: ("running_mean", "running_var") if args["training"] else (),
    flops=costs.per_element(2),
    samples=_batch_norm_samples,
)
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    data_format: str = "NCHW",
) -> Tensor:
    """Normalise each channel, then scale and shift it.

    In training it uses the batch's statistics and updates the running ones. The channels are
    dimension 1 for "NCHW" and the last for "NHWC", at any rank.
    """
    if data_format == "NHWC":
        moved = input.movedim(-1, 1)
        statistics = running_mean, running_var
        return batch_norm.kernel(moved, *statistics, weight, bias, training, momentum, eps).movedim(
            1, -1
        )
    if data_format != "NCHW":
        raise ValueError(f'data_format is "NCHW" or "NHWC", not {data_format!r}.')
    return torch.batch_norm(
        input,
        weight,
        bias,
        running_mean,
        running_var,
        training,
        momentum,
        eps,
        input.is_cuda and torch.backends.cudnn.enabled,
    )


def _scaled_and_shifted(math: Math, x: Array, gain: Array, bias: Array | None) -> Array:
    return x * gain if bias is None else math.fma(x, gain, bias)


@aten(OTHER, "native_batch_norm")
def _batch_norm(math: Math, x: Array, *args: Any, channel: int = 1) -> tuple[Array, ...]:
    *vectors, training, momentum, eps = args
    weight, bias, running_mean, running_var = (
        None if vector is None else along(vector, channel, x.ndim) for vector in vectors
    )
    dims = [dim for dim in range(x.ndim) if dim != channel % x.ndim]
    count, mean, variance = x.size(dims), running_mean, running_var
    if training:
        if count == 1 or eps <= 0:
            return NotImplemented
        mean = centre(math, x, dims).to(x.dtype)
        deviation = x - mean
        variance = (deviation * deviation).mean(dims)
        for running, fresh in (running_mean, mean), (running_var, variance * (count / (count - 1))):
            if running is not None:
                math.write(running, momentum * fresh + (1 - momentum) * running)
        if x.ndim > 2:
            math.fence()  # Subtracting the mean again is quicker than storing the deviations.
    scale = 1 / math.sqrt(variance + eps)
    gain = scale if weight is None else scale * weight
    return _scaled_and_shifted(math, x - mean, gain, bias), mean, scale


@batch_norm.scalar
def _(math: Math, x: Array, mean: Any, variance: Any, weight: Any, bias: Any, *args: Any) -> Any:
    *options, data_format = args
    channel = -1 if data_format == "NHWC" else 1
    return _batch_norm(math, x, weight, bias, mean, variance, *options, channel=channel)


@batch_norm.stands_for("native_batch_norm", "cudnn_batch_norm")
def _(input: Any, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Args:
    return batch_norm.bind(input, mean, variance, weight, bias, *options)


def _standardised(onnx: Onnx, x: Wire, dims: Sequence[int], eps: float) -> tuple[Wire, Wire, Wire]:
    """With the mean and the scale that it took."""
    mean = x.mean(dims, True)
    rough = x - mean
    deviation = rough - rough.mean(dims, True)  # Of equal elements, however large, it is 0.
    scale = 1 / onnx.sqrt((deviation * deviation).mean(dims, True) + eps)
    return deviation * scale, mean, scale


def _affine(onnx: Onnx, x: Wire, weight: Wire, bias: Wire, shape: list[int]) -> Wire:
    x = x if weight is None else x * onnx.reshape(weight, shape)
    return x if bias is None else x + onnx.reshape(bias, shape)


@aten_exports("native_batch_norm")
def _export_batch_norm(onnx: Onnx, x: Wire, *args: Any, channel: int = 1) -> Any:
    weight, bias, mean, variance, training, _, eps = args
    shape = [-1, *[1] * (x.ndim - 1 - channel)]
    if training:
        y, *found = _standardised(onnx, x, [dim for dim in range(x.ndim) if dim != channel], eps)
        return _affine(onnx, y, weight, bias, shape), *(each.flatten() for each in found)
    is_plain = channel == 1 and weight is not None and bias is not None
    if is_plain and x.dtype is not torch.float64:
        return onnx("BatchNormalization", x, weight, bias, mean, variance, epsilon=float(eps))
    y = (x - onnx.reshape(mean, shape)) / onnx.reshape(onnx.sqrt(variance + eps), shape)
    return _affine(onnx, y, weight, bias, shape)


@batch_norm.exports
def _(onnx: Onnx, x: Wire, mean: Any, variance: Any, weight: Any, bias: Any, *args: Any) -> Any:
    *options, data_format = args
    channel = x.ndim - 1 if data_format == "NHWC" else 1
    return _export_batch_norm(onnx, x, weight, bias, mean, variance, *options, channel=channel)


aten_exports("_native_batch_norm_legit.no_stats")(
    lambda onnx, x, weight, bias, *rest: _export_batch_norm(
        onnx, x, weight, bias, None, None, *rest
    )
)


@op(
    OTHER,
    "native_layer_norm",
    by_rows=lambda args: ["input"] if len(args["normalized_shape"]) == 1 else [],
    flops=costs.per_element(7),
    samples=lambda: [
        call(floats(3, 37), [37], floats(37), floats(37)),
        call(floats(2, 3, 4), [3, 4]),
    ],
)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise over the last dimensions, then scale and shift."""
    return torch.layer_norm(input, normalized_shape, weight, bias, eps)


@layer_norm.scalar
@aten(OTHER, "native_layer_norm")
def _(
    math: Math, x: Array, shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> tuple[Array, ...]:
    dims = range(-len(shape), 0)
    mean = centre(math, x, dims).to(x.dtype)
    deviation = x - mean
    scale = 1 / math.sqrt((deviation * deviation).mean(dims) + eps)
    factors = (deviation, scale) if weight is None else (deviation * scale, weight)
    return _scaled_and_shifted(math, *factors, bias), mean, scale


@layer_norm.exports
@aten_exports("native_layer_norm")
def _(onnx: Onnx, x: Wire, shape: Sequence[Any], weight: Wire, bias: Wire, eps: float) -> Any:
    if onnx.results == 1 and x.dtype is not torch.float64:  # Its statistics are float32.
        weight = onnx.filled(shape, 1) if weight is None else weight
        return onnx("LayerNormalization", x, weight, bias, axis=-len(shape), epsilon=float(eps))
    y, *found = _standardised(onnx, x, range(-len(shape), 0), eps)
    return _affine(onnx, y, weight, bias, list(shape)), *found


@op(
    OTHER,
    flops=costs.per_element(7),
    samples=lambda: [call(floats(2, 6, 5, 3), 2, floats(6), floats(6))],
)
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise over groups of channels, then scale and shift each channel."""
    return torch.group_norm(input, num_groups, weight, bias, eps)


@group_norm.scalar
def _group_norm(
    math: Math, x: Array, groups: int, weight: Any, bias: Any, eps: float
) -> tuple[Array, ...]:
    x = x.reshape([x.shape[0], groups, x.shape[1] // groups, -1])
    weight, bias = (None if v is None else v.reshape([groups, -1, 1]) for v in (weight, bias))
    # One number for each channel keeps the vectors full when the channels are innermost.
    mean = centre(math, centre(math, x, 3), 2).to(x.dtype)
    ones = math.full([x.shape[2], 1], 1)
    deviation = x - mean * ones
    scale = 1 / math.sqrt((deviation * deviation).mean(3).mean(2) + eps)
    gain = scale * (ones if weight is None else weight)
    return _scaled_and_shifted(math, x - mean * ones, gain, bias), mean, scale


@aten(OTHER, "native_group_norm")
def _(math: Math, x: Array, weight: Any, bias: Any, *args: Any) -> tuple[Array, ...]:
    batch, channels, area, groups, eps = args
    return _group_norm(math, x.reshape([batch, channels, area]), groups, weight, bias, eps)


@group_norm.stands_for("native_group_norm")
def _(
    input: Any,
    weight: Any,
    bias: Any,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> Args | None:
    fits = input.shape[:2] == (batch, channels)
    return group_norm.bind(input, groups, weight, bias, eps) if fits else None


@group_norm.exports
def _export_groups(onnx: Onnx, x: Wire, groups: int, weight: Wire, bias: Wire, eps: float) -> Any:
    batch, channels, *area = sizes = onnx.sizes(x)
    grouped = onnx.reshape(x, [batch, groups, prod(area, start=channels // groups)])
    y, *found = _standardised(onnx, grouped, [2], eps)
    y = _affine(onnx, onnx.reshape(y, sizes), weight, bias, [-1, *[1] * len(area)])
    return y, *(each.squeeze(2) for each in found)


@aten_exports("native_group_norm")
def _(onnx: Onnx, x: Wire, weight: Wire, bias: Wire, *sizes: Any) -> Wire:
    *_, groups, eps = sizes
    return _export_groups(onnx, x, groups, weight, bias, eps)


@op(OTHER, flops=costs.per_element(4), samples=lambda: [call(floats(3, 37), [37], floats(37))])
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """Divide by the root mean square over the last dimensions, then scale."""
    return torch.rms_norm(input, normalized_shape, weight, eps)


@rms_norm.scalar
def _(math: Math, x: Array, shape: Sequence[int], weight: Any, eps: float | None) -> Array:
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    y = x * (1 / math.sqrt((x * x).mean(range(-len(shape), 0)) + eps))
    return y if weight is None else y * weight


@rms_norm.exports
def _(onnx: Onnx, x: Wire, shape: Sequence[Any], weight: Wire, eps: float | None) -> Wire:
    eps = torch.finfo(onnx.dtype).eps if eps is None else eps
    y = x / onnx.sqrt((x * x).mean(range(-len(shape), 0), True) + eps)
    return y if weight is None else y * weight

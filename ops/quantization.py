"""Quantization: simulated on floats, and real on 8-bit codes.

A code `q` is a uint8 that stands for `(q - zero_point) * scale`. A grid is the list
`[scale, zero_point, low, high]`, which ends with the smallest and the largest code in use.

Sums of products are exact integers, and no product of floats is followed by a sum unless it is
exact too. So contraction changes nothing, and every back end gives the same codes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eagertrace.ops import costs
from eagertrace.ops.formula import Array, Math, clip
from eagertrace.ops.matrix import linear
from eagertrace.ops.onnx import Onnx, Wire
from eagertrace.ops.registry import OTHER, POINTWISE, op
from eagertrace.ops.samples import Call, call, floats, integers, positives, specials

SMALLEST_SCALE = 2.0**-40  # Stands in for that of an empty range.
_SLACK = 1e-3  # Of a step. Rounding must not push the ends of a range out of it.


class Grid(NamedTuple):
    scale: float
    zero_point: int
    low: int = 0
    high: int = 255

    @staticmethod
    def of(numbers: Sequence[Any]) -> Grid:
        """Check a grid, which may come from a file."""
        grid = Grid(*numbers)
        if type(grid.scale) not in (int, float) or not 2.0**-126 <= grid.scale <= 2.0**126:
            raise ValueError(f"A scale is a positive float32, not {grid.scale!r:.40}.")
        if not all(type(code) is int and 0 <= code <= 255 for code in grid[1:]):
            raise ValueError(f"Codes are integers from 0 to 255, not {list(grid[1:])!r:.60}.")
        if grid.low > grid.high:
            raise ValueError(f"The lowest code, {grid.low}, is above the highest, {grid.high}.")
        return grid

    @property
    def steps(self) -> tuple[int, int]:
        """How many steps from zero the two ends are."""
        return self.low - self.zero_point, self.high - self.zero_point


def _expect(dtype: torch.dtype, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype is not dtype:
            raise TypeError(f"{name} must be {dtype}, not {tensor.dtype}.")


def _codes(*shape: int) -> Tensor:
    return integers(256, *shape).to(torch.uint8)


# Simulation


def nudged(low: Tensor, high: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """The scale and the zero point that cover a range, and 0 exactly, in so many steps."""
    low, high = low.clamp(max=0), high.clamp(min=0)
    scale = ((high - low) / steps).clamp(min=SMALLEST_SCALE)
    return scale, (-low / scale).round()


def _fake_samples() -> list[Call]:
    return [
        call(floats(3, 37), -positives(), positives()),
        call(floats(4, 9), -positives(4, 1), positives(4, 1), 3, narrow=True),
        call(specials(), torch.zeros(()), positives(), 2),
    ]


@op(POINTWISE, samples=_fake_samples)
def fake_quantize(
    input: Tensor, low: Tensor, high: Tensor, bits: int = 8, *, narrow: bool = False
) -> Tensor:
    """Round to the nearest of `2**bits` levels from `low` to `high`; one fewer if `narrow`.

    The range is moved so that 0 is a level. The gradient passes inside it, and is 0 outside.
    """
    if bits not in range(2, 9):
        raise ValueError(f"bits is from 2 to 8, not {bits!r}.")
    steps = 2**bits - 1 - narrow
    scale, zero_point = nudged(low.detach(), high.detach(), steps)
    position = input.detach() / scale
    is_inside = (position >= -zero_point - _SLACK) & (position <= steps - zero_point + _SLACK)
    rounded = position.round().clamp(-zero_point, steps - zero_point) * scale
    return rounded + torch.where(is_inside, input - input.detach(), 0)


@fake_quantize.scalar
def _(math: Math, x: Array, low: Array, high: Array, bits: int, narrow: bool) -> Array:
    steps = 2**bits - 1 - narrow
    low, high = clip(math, low, None, 0), clip(math, high, 0, None)
    scale = clip(math, (high - low) / steps, SMALLEST_SCALE, None)
    zero_point = math.round(-low / scale)
    return clip(math, math.round(x / scale), -zero_point, steps - zero_point) * scale + 0


# Between floats and codes


def _rounded(steps: Tensor, grid: Grid) -> Tensor:
    """The codes that lie so many steps from zero."""
    steps = steps.nan_to_num(-math.inf).clamp(*grid.steps)
    return (steps.round() + grid.zero_point).to(torch.uint8)


def _rounded_formula(math: Math, steps: Array, grid: Grid) -> Array:
    low, high = grid.steps
    steps = math.where(steps > low, steps, low)
    return math.round(math.where(steps < high, steps, high)) + grid.zero_point


def _quantize_node(onnx: Onnx, x: Wire, numbers: Sequence[Any] | None) -> Wire:
    if numbers is None:
        return x
    grid = Grid.of(numbers)
    if (grid.low, grid.high) != (0, 255):
        x = onnx("Clip", x, *(steps * grid.scale for steps in grid.steps))
    return onnx("QuantizeLinear", x, *_parameters(onnx, grid))


def _dequantize_node(onnx: Onnx, x: Wire, numbers: Sequence[Any]) -> Wire:
    return onnx("DequantizeLinear", x, *_parameters(onnx, Grid.of(numbers)))


def _parameters(onnx: Onnx, grid: Grid) -> tuple[Wire, Wire]:
    return onnx.cast(grid.scale, torch.float32), onnx.cast(grid.zero_point, torch.uint8)


@op(
    OTHER,
    whole=True,
    on_codes=True,
    by_rows=lambda args: ["input"],
    flops=costs.per_element(2),
    samples=lambda: [call(floats(3, 37), 2**-6, 100), call(specials(), 0.5, 4, 1, 15)],
)
def quantize(input: Tensor, scale: float, zero_point: int, low: int = 0, high: int = 255) -> Tensor:
    """The uint8 codes nearest to float32 values. Ties go to even steps, and NaN to `low`."""
    _expect(torch.float32, input=input)
    grid = Grid.of((scale, zero_point, low, high))
    return _rounded(input.detach() * (1 / scale), grid)


quantize.scalar(lambda math, x, *grid: _rounded_formula(math, x * (1 / grid[0]), Grid(*grid)))
quantize.exports(lambda onnx, x, *grid: _quantize_node(onnx, x, grid))


@op(
    OTHER,
    whole=True,
    on_codes=True,
    by_rows=lambda args: ["input"],
    flops=costs.per_element(2),
    samples=lambda: [call(_codes(3, 37), 0.1, 100)],
)
def dequantize(input: Tensor, scale: float, zero_point: int) -> Tensor:
    """The float32 values that uint8 codes stand for."""
    _expect(torch.uint8, input=input)
    Grid.of((scale, zero_point))
    return (input.float() - zero_point) * scale


dequantize.scalar(lambda math, x, scale, zero_point: (x.to(torch.float32) - zero_point) * scale)
dequantize.exports(lambda onnx, x, *grid: _dequantize_node(onnx, x, grid))


# Layers


def rescaling(
    weight_scale: Tensor, bias: Tensor | None, input_scale: float, scale: float
) -> Tensor:
    """A shift and a factor for each channel: `(sum + shift) * factor` counts steps of `scale`."""
    unit = weight_scale.double() * input_scale
    shift = torch.zeros_like(unit) if bias is None else bias / unit
    return torch.stack([shift, unit / scale]).float()


def _integers(input: Tensor, weight: Tensor, grid: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Both operands in float64, which all devices can multiply, and which holds any sum exactly."""
    _expect(torch.uint8, input=input)
    _expect(torch.int8, weight=weight)
    return input.double() - Grid.of(grid).zero_point, weight.double()


def _finished(
    sums: Tensor, dim: int, weight_scale: Tensor, bias: Tensor | None, *grids: Any
) -> Tensor:
    _expect(torch.float32, weight_scale=weight_scale, bias=bias)
    for vector in (weight_scale, bias):
        if vector is not None and vector.shape != (sums.shape[dim],):
            raise ValueError(f"Scales and biases need the shape [{sums.shape[dim]}].")
    given, wanted = Grid.of(grids[0]), None if grids[1] is None else Grid.of(grids[1])
    vectors = rescaling(weight_scale, bias, given.scale, wanted.scale if wanted else 1.0)
    shift, factor = vectors.detach().view(2, -1, *[1] * (sums.ndim - 1 - dim))
    result = ((sums.round().float() + shift) * factor).contiguous()
    return _rounded(result, wanted) if wanted else result


def _layer_call(input: Tensor, *shape: int, **options: Any) -> Call:
    weight, scale = (integers(127, *shape) - 63).to(torch.int8), 2.0 ** -integers(3, shape[0])
    return call(input, weight, scale, integers(99, shape[0]).float(), [0.5, 100], **options)


def _weight_node(onnx: Onnx, weight: Wire, scale: Wire) -> Wire:
    """As unsigned codes. On an x86 without VNNI, ONNX Runtime adds pairs of products with signed
    ones in 16 bits, which saturate."""
    if (values := onnx.known(weight)) is None:
        codes = (weight.to(torch.int32) + 128).to(torch.uint8)
    else:
        codes = onnx.constant(values.view(torch.uint8) ^ 128, f"{weight.name}/unsigned")
    zero_points = onnx.cast([128] * weight.shape[0], torch.uint8)
    return onnx("DequantizeLinear", codes, scale, zero_points, axis=0)


@op(
    OTHER,
    whole=True,
    on_codes=True,
    by_rows=lambda args: ["input"],
    flops=costs.product("input"),
    samples=lambda: [
        _layer_call(_codes(7, 19), 70, 19, grid=[128.0, 120, 0, 255]),
        _layer_call(_codes(2, 3, 4), 5, 4),
    ],
)
def quantized_linear(
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    input_grid: Sequence[float],
    *,
    grid: Sequence[float] | None = None,
) -> Tensor:
    """`linear` on codes and an int8 weight with a scale for each row.

    It gives codes on `grid`, or float32 values if that is None.
    """
    if weight.ndim != 2:
        raise ValueError(f"The weight must be a matrix, but has {weight.ndim} dimensions.")
    sums = F.linear(*_integers(input, weight, input_grid))
    return _finished(sums, sums.ndim - 1, weight_scale, bias, input_grid, grid)


@quantized_linear.exports
def _(onnx: Onnx, x: Wire, weight: Wire, scale: Wire, bias: Wire, given: Any, grid: Any) -> Wire:
    form: Any = linear.onnx
    result = form(onnx, _dequantize_node(onnx, x, given), _weight_node(onnx, weight, scale), bias)
    return _quantize_node(onnx, result, grid)


def _convolution_samples() -> list[Call]:
    line = {"stride": [2], "padding": [0, 1], "dilation": [1]}
    square = {"stride": [1, 1], "padding": [1, 1, 1, 1], "dilation": [1, 2]}
    return [
        _layer_call(_codes(2, 4, 9), 6, 2, 3, **line, groups=2),
        _layer_call(_codes(2, 4, 9, 9), 6, 4, 3, 3, **square, grid=[128.0, 4, 4, 15]),
        _layer_call(_codes(1, 4, 9, 9), 4, 1, 3, 3, **square, groups=4, grid=[64.0, 120]),
    ]


def _check_sizes(rank: int, least: int, **options: Sequence[int]) -> None:
    for name, sizes in options.items():
        if len(sizes) != rank or not all(type(n) is int and least <= n < 2**31 for n in sizes):
            raise ValueError(f"{name} must be {rank} integers of at least {least}.")


@op(
    OTHER,
    whole=True,
    on_codes=True,
    flops=lambda args, result: costs.convolution(result, args["weight"]),
    samples=_convolution_samples,
)
def quantized_conv(
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    input_grid: Sequence[float],
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int = 1,
    grid: Sequence[float] | None = None,
) -> Tensor:
    """A convolution of a batch of codes with an int8 weight that has a scale for each filter.

    `padding` lists the margins before each dimension, and then those after. It gives codes on
    `grid`, or float32 values if that is None.
    """
    rank = weight.ndim - 2
    if rank not in (1, 2, 3) or input.ndim != weight.ndim:
        raise ValueError("The input and the weight must both have 3, 4 or 5 dimensions.")
    _check_sizes(rank, 1, stride=stride, dilation=dilation)
    _check_sizes(2 * rank, 0, padding=padding)
    images, filters = _integers(input, weight, input_grid)
    margins = [padding[side + dim] for dim in reversed(range(rank)) for side in (0, rank)]
    convolve = (F.conv1d, F.conv2d, F.conv3d)[rank - 1]
    sums = convolve(F.pad(images, margins), filters, None, stride, 0, dilation, groups)
    return _finished(sums, 1, weight_scale, bias, input_grid, grid)


@quantized_conv.exports
def _(onnx: Onnx, x: Wire, weight: Wire, scale: Wire, bias: Wire, given: Any, *rest: Any) -> Wire:
    *geometry, groups, grid = rest
    options = dict(zip(("strides", "pads", "dilations"), map(list, geometry)))
    operands = _dequantize_node(onnx, x, given), _weight_node(onnx, weight, scale), bias
    return _quantize_node(onnx, onnx("Conv", *operands, group=groups, **options), grid)


# Between layers


def _in_steps_of(wanted: Grid, x: Any, numbers: Sequence[Any]) -> Any:
    """Codes, as floats, in the steps of another grid. A ratio of 16 bits keeps that exact."""
    given = Grid.of(numbers)
    fraction, exponent = math.frexp(min(given.scale / wanted.scale, 2.0**100))
    ratio = math.ldexp(round(fraction * 2**16), exponent - 16)
    return (x.to(torch.float32) - given.zero_point) * ratio


@op(
    OTHER,
    whole=True,
    on_codes=True,
    flops=costs.per_element(4),
    samples=lambda: [call(_codes(3, 37), _codes(3, 37), [0.5, 100], [0.25, 0], [1.0, 20, 20, 99])],
)
def quantized_add(
    input: Tensor,
    other: Tensor,
    input_grid: Sequence[float],
    other_grid: Sequence[float],
    grid: Sequence[float],
) -> Tensor:
    """Add two tensors of codes, each on its own grid, and give codes on `grid`."""
    _expect(torch.uint8, input=input, other=other)
    wanted = Grid.of(grid)
    steps = _in_steps_of(wanted, input, input_grid) + _in_steps_of(wanted, other, other_grid)
    return _rounded(steps, wanted)


@quantized_add.scalar
def _(math: Math, x: Array, y: Array, x_grid: Any, y_grid: Any, grid: Any) -> Array:
    wanted = Grid.of(grid)
    steps = _in_steps_of(wanted, x, x_grid) + _in_steps_of(wanted, y, y_grid)
    return _rounded_formula(math, steps, wanted)


@quantized_add.exports
def _(onnx: Onnx, x: Wire, y: Wire, x_grid: Any, y_grid: Any, grid: Any) -> Wire:
    total = _dequantize_node(onnx, x, x_grid) + _dequantize_node(onnx, y, y_grid)
    return _quantize_node(onnx, total, grid)


@op(
    OTHER,
    whole=True,
    on_codes=True,
    samples=lambda: [
        call(_codes(2, 3, 9, 9), [3, 3], [2, 2], [1, 1], [1, 1]),
        call(_codes(1, 3, 9), [2], [2], [0], [1], True),
    ],
)
def quantized_max_pool(
    input: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool = False,
) -> Tensor:
    """The largest code in each window over a batch. The grid stays as it is."""
    _expect(torch.uint8, input=input)
    rank = input.ndim - 2
    if rank not in (1, 2, 3):
        raise ValueError("The input must have 3, 4 or 5 dimensions.")
    _check_sizes(rank, 1, kernel_size=kernel_size, stride=stride, dilation=dilation)
    _check_sizes(rank, 0, padding=padding)
    pool: Any = (torch.max_pool1d, torch.max_pool2d, torch.max_pool3d)[rank - 1]
    largest = pool(input.float(), kernel_size, stride, padding, dilation, ceil_mode)
    return largest.clamp(min=0).to(torch.uint8).contiguous()


@quantized_max_pool.exports
def _(onnx: Onnx, x: Wire, *options: Any) -> Wire:
    window, stride, padding, dilation = map(list, options[:4])
    geometry = {"strides": stride, "pads": padding * 2, "dilations": dilation}
    return onnx("MaxPool", x, kernel_shape=window, ceil_mode=int(options[4]), **geometry)

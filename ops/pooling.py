"""Pooling."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eagertrace.ops.convolution import Sizes
from eagertrace.ops.onnx import Onnx, Wire, aten_exports, batched, listed
from eagertrace.ops.onnx_forms import windows
from eagertrace.ops.registry import OTHER, Args, op
from eagertrace.ops.samples import Call, call, floats


@op(
    OTHER,
    samples=lambda: [call(floats(2, 3, 9), 2), call(floats(1, 3, 9), 3, 2, 1, ceil_mode=True)],
    selects=True,
)
def max_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest value in each window over sequences. The stride defaults to the window."""
    return torch.max_pool1d(input, kernel_size, stride, padding, dilation, ceil_mode)


@op(
    OTHER,
    "max_pool2d_with_indices",
    samples=lambda: [
        call(floats(2, 3, 9, 9), 2),
        call(floats(1, 3, 9, 9), 3, 2, 1, ceil_mode=True),
    ],
    selects=True,
)
def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest value in each window over images. The stride defaults to the window."""
    return torch.max_pool2d(input, kernel_size, stride, padding, dilation, ceil_mode)


@op(OTHER, "max_pool2d_with_indices", samples=lambda: [call(floats(2, 3, 9, 9), 3, 2, 1)])
def max_pool2d_with_indices(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    """Like `max_pool2d`, and also which pixel of its image each value came from."""
    return torch.ops.aten.max_pool2d_with_indices.default(
        input, kernel_size, stride, padding, dilation, ceil_mode
    )


def _backward_samples() -> list[Call]:
    images, geometry = floats(2, 3, 9, 9), ([3, 3], [2, 2], [1, 1], [1, 1], False)
    pooled, indices = max_pool2d_with_indices(images, *geometry)
    return [call(floats(*pooled.shape), images, *geometry, indices)]


@op(OTHER, "max_pool2d_with_indices_backward", samples=_backward_samples)
def max_pool2d_with_indices_backward(
    grad_output: Tensor,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    indices: Tensor,
) -> Tensor:
    """Send each gradient back to the pixel that was the largest of its window."""
    pixels = input.shape[-2] * input.shape[-1]
    if indices.is_cpu and ((indices < 0) | (indices >= pixels)).any():  # Torch would write there.
        raise IndexError("an index is out of range")
    return torch.ops.aten.max_pool2d_with_indices_backward.default(
        grad_output, input, kernel_size, stride, padding, dilation, ceil_mode, indices
    )


@op(
    OTHER,
    "max_pool3d_with_indices",
    samples=lambda: [
        call(floats(2, 3, 9, 9, 9), 2),
        call(floats(1, 3, 9, 9, 9), 3, 2, 1, ceil_mode=True),
    ],
    selects=True,
)
def max_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest value in each window over volumes. The stride defaults to the window."""
    return torch.max_pool3d(input, kernel_size, stride, padding, dilation, ceil_mode)


@op(OTHER, samples=lambda: [call(floats(2, 3, 9), 2), call(floats(1, 3, 9), 3, 2, 1, True, False)])
def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window over sequences. The stride defaults to the window."""
    return F.avg_pool1d(input, kernel_size, stride, padding, ceil_mode, count_include_pad)


@op(
    OTHER,
    "avg_pool2d",
    samples=lambda: [call(floats(2, 3, 9, 9), 2), call(floats(1, 3, 9, 9), 3, 2, 1, True, False)],
)
def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window over images. The stride defaults to the window."""
    return F.avg_pool2d(
        input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


@op(
    OTHER,
    "avg_pool3d",
    samples=lambda: [
        call(floats(2, 3, 9, 9, 9), 2),
        call(floats(1, 3, 9, 9, 9), 3, 2, 1, True, False),
    ],
)
def avg_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window over volumes. The stride defaults to the window."""
    return F.avg_pool3d(
        input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


@op(
    OTHER,
    "_adaptive_avg_pool2d",
    samples=lambda: [call(floats(2, 3, 9, 7), size) for size in (1, [3, 2])],
)
def adaptive_avg_pool2d(input: Tensor, output_size: int | tuple[int, int]) -> Tensor:
    """Average images down to a given size."""
    return F.adaptive_avg_pool2d(input, output_size)


def _geometry(rank: int, window: Sizes, stride: Sizes, padding: Sizes) -> Args:
    return {
        "kernel_shape": listed(window, rank),
        "strides": listed(stride or window, rank),
        "pads": listed(padding, rank) * 2,
    }


def _sliding(rank: int, onnx: Onnx, x: Wire, *options: Any) -> list[windows.Windows]:
    window, stride, padding, dilation, ceil_mode = options
    geometry = window, stride or window, padding, dilation
    return windows.sliding(onnx, onnx.sizes(x)[-rank:], *geometry, ceil_mode=ceil_mode)


def _is_fixed(*options: Any) -> bool:
    return all(isinstance(number, int) for option in options for number in listed(option))


def _export_maximum(rank: int, onnx: Onnx, x: Wire, *options: Any) -> Any:
    window, stride, padding, dilation, ceil_mode = options
    is_plain = x.dtype.is_floating_point and _is_fixed(*options) and set(listed(dilation)) == {1}
    if onnx.results > 1 or not is_plain:
        return windows.maxima(onnx, x, _sliding(rank, onnx, x, *options))
    geometry = _geometry(rank, window, stride, padding) | {"ceil_mode": int(ceil_mode)}
    largest, has_nan = (  # Runtimes skip a NaN, or not, by where it lies in the window.
        batched(onnx, "MaxPool", rank, each, **geometry)
        for each in (x, onnx("IsNaN", x).to(torch.float32))
    )
    return onnx.where(has_nan, torch.nan, largest)


def _export_mean(rank: int, onnx: Onnx, x: Wire, *options: Any) -> Wire:
    window, stride, padding, ceil_mode, counts_padding, *override = options
    divisor = override[0] if override else None
    # Runtimes differ on what counts in a window that reaches past the padding.
    if onnx.dtype is torch.float32 and _is_fixed(*options[:3]) and not (ceil_mode or divisor):
        geometry = _geometry(rank, window, stride, padding)
        geometry["count_include_pad"] = int(counts_padding)
        return batched(onnx, "AveragePool", rank, x, **geometry)
    found = _sliding(rank, onnx, x, window, stride, padding, 1, ceil_mode)
    if divisor is None and counts_padding:
        ends = [size + pad for size, pad in zip(onnx.sizes(x)[-rank:], listed(padding, rank))]
        divisor = windows.count_of([positions < end for (positions, _), end in zip(found, ends)])
    return windows.means(onnx, x, found, divisor)


for _rank, _maximum, _mean in (
    (1, max_pool1d, avg_pool1d),
    (2, max_pool2d, avg_pool2d),
    (3, max_pool3d, avg_pool3d),
):
    _maximum.exports(functools.partial(_export_maximum, _rank))
    _mean.exports(functools.partial(_export_mean, _rank))
max_pool2d_with_indices.exports(max_pool2d.onnx)
aten_exports("max_pool3d_with_indices")(max_pool3d.onnx)


@adaptive_avg_pool2d.exports
def _(onnx: Onnx, x: Wire, output_size: Sizes) -> Wire:
    pairs = list(zip(x.shape[-2:], listed(output_size, 2)))
    if _is_fixed(*pairs) and all(size % count == 0 for size, count in pairs):
        return _export_mean(
            2, onnx, x, [size // count for size, count in pairs], (), 0, False, True
        )
    return windows.means(onnx, x, windows.adaptive(onnx, x, listed(output_size, 2)))

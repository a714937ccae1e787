"""Convolutions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eagertrace.ops import costs
from eagertrace.ops.onnx import Onnx, Wire, batched, listed
from eagertrace.ops.registry import OTHER, Args, Channels, Op, op
from eagertrace.ops.samples import Call, call, floats

Sizes = int | list[int] | tuple[int, ...]


def _export_transposed(
    onnx: Onnx, x: Wire, weight: Wire, bias: Wire, extra: list[int], geometry: Args
) -> Wire:
    rank = len(extra)
    if all(size < stride for size, stride in zip(extra, geometry["strides"])):
        geometry["output_padding"] = extra
        return batched(onnx, "ConvTranspose", rank, x, weight, bias, **geometry)
    # Torch allows more with a dilation. Zeros after the input give room for it, and are cut off.
    x = onnx("Pad", x, [0] * rank + extra, None, range(-rank, 0))
    for dim, (size, stride) in enumerate(zip(extra, geometry["strides"]), rank):
        geometry["pads"][dim] += size * (stride - 1)
    return batched(onnx, "ConvTranspose", rank, x.to(weight.dtype), weight, bias, **geometry)


def _convolution(rank: int, *, transposed: bool = False) -> Callable[[Callable[..., Tensor]], Op]:
    """The facts that the six convolutions share."""

    def channels(args: Args) -> Channels:
        return Channels(result=-rank - 1, transposed_groups=args["groups"] if transposed else None)

    def flops(args: Args, result: Any) -> int:
        return costs.convolution(args["input"] if transposed else result, args["weight"])

    def samples() -> list[Call]:
        image, window = (9,) * rank, (3,) * rank
        dense, grouped = ((4, 6), (4, 3)) if transposed else ((6, 4), (6, 2))
        return [
            call(floats(2, 4, *image), floats(*dense, *window), floats(6), padding=1),
            call(floats(1, 4, *image), floats(*grouped, *window), stride=2, groups=2),
            call(floats(1, 4, *image), floats(4, 1, *window), dilation=2, groups=4),
        ]

    def declare(kernel: Callable[..., Tensor]) -> Op:
        declared = op(OTHER, channels=channels, flops=flops, samples=samples)(kernel)

        @declared.stands_for("convolution")
        def _(
            input: Any,
            weight: Any,
            bias: Any,
            stride: Sizes,
            padding: Sizes,
            dilation: Sizes,
            is_transposed: bool,
            output_padding: Sizes,
            groups: int,
        ) -> Args | None:
            if is_transposed != transposed or len(weight.shape) != rank + 2:
                return None
            if transposed:
                return declared.bind(
                    input, weight, bias, stride, padding, output_padding, groups, dilation
                )
            return declared.bind(input, weight, bias, stride, padding, dilation, groups)

        @declared.exports
        def _(onnx: Onnx, x: Wire, weight: Wire, bias: Wire, *options: Any) -> Any:
            given = dict(zip(list(declared.defaults)[3:], options))
            if isinstance(given["padding"], str):
                return NotImplemented
            geometry = {
                "strides": listed(given["stride"], rank),
                "pads": listed(given["padding"], rank) * 2,
                "dilations": listed(given["dilation"], rank),
                "group": given["groups"],
            }
            if transposed:
                extra = listed(given["output_padding"], rank)
                return _export_transposed(onnx, x, weight, bias, extra, geometry)
            return batched(onnx, "Conv", rank, x, weight, bias, **geometry)

        return declared

    return declare


@_convolution(1)
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slide filters over sequences."""
    return F.conv1d(input, weight, bias, stride, padding, dilation, groups)


@_convolution(2)
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slide filters over images."""
    return F.conv2d(input, weight, bias, stride, padding, dilation, groups)


@_convolution(3)
def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slide filters over volumes."""
    return F.conv3d(input, weight, bias, stride, padding, dilation, groups)


@_convolution(1, transposed=True)
def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of `conv1d`, which enlarges sequences."""
    return F.conv_transpose1d(
        input, weight, bias, stride, padding, output_padding, groups, dilation
    )


@_convolution(2, transposed=True)
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of `conv2d`, which enlarges images."""
    return F.conv_transpose2d(
        input, weight, bias, stride, padding, output_padding, groups, dilation
    )


@_convolution(3, transposed=True)
def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of `conv3d`, which enlarges volumes."""
    return F.conv_transpose3d(
        input, weight, bias, stride, padding, output_padding, groups, dilation
    )


def _backward_flops(args: Args, result: Any) -> int:
    narrow = args["input" if args["transposed"] else "grad_output"]
    return sum(args["output_mask"][:2]) * costs.convolution(narrow, args["weight"])


def _backward_samples() -> list[Call]:
    tensors = (floats(2, 6, 5, 5), floats(2, 4, 9, 9), floats(6, 2, 3, 3))
    return [call(*tensors, [6], [2, 2], [1, 1], [1, 1], False, [0, 0], 2, [True, True, True])]


@op(OTHER, "convolution_backward", flops=_backward_flops, samples=_backward_samples)
def convolution_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """Those gradients of a convolution's input, weight and bias that `output_mask` asks for."""
    geometry = (stride, padding, dilation, transposed, output_padding, groups)
    return torch.ops.aten.convolution_backward.default(
        grad_output, input, weight, bias_sizes, *geometry, output_mask
    )

"""The backward ops of pooling and of depthwise convolutions, with channels in the lanes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from eagertrace import ops
from eagertrace.graph.codegen.cpu.axes import Axes, ceil_div, unravel, walk
from eagertrace.graph.codegen.cpu.convolution import read_windows
from eagertrace.graph.codegen.cpu.microkernel import element_type
from eagertrace.graph.codegen.cpu.node_checks import (
    channels_last,
    per_dimension,
    unsupported_dtype,
    unsupported_variables,
)
from eagertrace.graph.codegen.cpu.packing import part
from eagertrace.graph.codegen.cpu.window import Span
from eagertrace.graph.codegen.kernel import Epilogue, Kernel, KernelCall, Operand, Planner, template
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import Register
from eagertrace.graph.codegen.loops.primitives import widened
from eagertrace.graph.ir import nodes

_MOST_OVERLAP = 49
_POOLS = (
    ops.max_pool2d_with_indices_backward,
    "avg_pool2d_backward",
    "_adaptive_avg_pool2d_backward",
)


class _Meeting(NamedTuple):
    """A pixel under a window, for one vector of channels."""

    gradient: Register
    offset: Register  # Of that gradient.
    pixel: tuple[Register, Register]
    window: tuple[Register, Register]
    channel: Register
    mask: Register | None


def _overlap(spans: Sequence[Span]) -> int:
    """The most windows that cover one pixel."""
    return math.prod(ceil_div(span.kernel, span.stride) for span in spans)


def overlaps_little(spans: Sequence[Span]) -> bool:
    return _overlap(spans) <= _MOST_OVERLAP


def _add_collecting(
    plan: Planner,
    gradient: nodes.Value,
    spans: tuple[Span, ...],
    output: nodes.Value,
    share: tuple[Any, ...],
    *operands: Operand,
) -> None:
    """Have each pixel of `output` add up its shares of the windows that cover it.

    `share` is a function and its options. It takes the operands, and gives what works out a share.
    """
    order = channels_last(output, 2)
    *batch, channels, height, width = output.shape
    gradients, result = plan.read_dense(gradient, order), plan.result(output, order)
    kernel = Kernel(_emit_collecting, (gradients.dtype, spans, channels, share, result.epilogue))
    lines = math.prod(batch) * height
    work = lines * width * ceil_div(channels, 16) * (8 + 6 * _overlap(spans))
    plan.step(kernel, [gradients, lines, *result.arguments, *operands], work)


def _emit_collecting(
    b: Builder,
    call: KernelCall,
    dtype: torch.dtype,
    spans: tuple[Span, Span],
    channels: int,
    share: tuple[Any, ...],
    epilogue: Epilogue,
) -> None:
    gradients, lines, store = call.pointer(dtype), call.integer(), epilogue.bind(b, call)
    share_of = share[0](b, call, spans, *share[1:])
    element, (down, across) = element_type(dtype.itemsize), spans
    lanes = b.target.lanes(element)
    with b.loop(*call.share(lines)) as line:
        image, y = unravel(line, [down.inputs])
        rows = _covering(b, down, y)
        with b.loop(across.inputs) as x, b.loop(0, channels, lanes) as channel:
            mask = b.first_lanes(part(b, channels, channel, lanes), lanes)
            total = b.variable(0, element.vector(lanes))
            with b.loop(*rows) as i, b.loop(*_covering(b, across, x)) as j:
                offset = ((image * down.outputs + i) * across.outputs + j) * channels + channel
                gradient = b.load(gradients + offset, lanes, mask)
                total.value += share_of(_Meeting(gradient, offset, (y, x), (i, j), channel, mask))
            store(total.value, line * across.inputs + x, channel, mask)


def _covering(b: Builder, span: Span, pixel: Register) -> tuple[Register, Register]:
    """The range of the windows that hold a pixel."""
    first = b.maximum(pixel + (span.padding - span.kernel + span.stride), 0) // span.stride
    return first, b.minimum((pixel + span.padding) // span.stride + 1, span.outputs)


def _pool_spans(node: nodes.Node) -> tuple[Span, ...]:
    args = node.args
    inputs, outputs = node.output.shape[-2:], args["grad_output"].shape[-2:]
    kernel = args.get("kernel_size") or [large // small for large, small in zip(inputs, outputs)]
    options = kernel, args.get("stride") or kernel, args.get("padding", 0), args.get("dilation", 1)
    spans = map(Span, inputs, outputs, *(per_dimension(sizes, 2) for sizes in options))
    # The gaps of a dilated window can count as part of it, since no index points there.
    return tuple(s._replace(kernel=(s.kernel - 1) * s.dilation + 1, dilation=1) for s in spans)


def _declines_pool(node: nodes.Node) -> str | None:
    spans, divisor = _pool_spans(node), node.args.get("divisor_override")
    if reason := unsupported_variables(node.output.shape[-3], divisor, *(s[2:] for s in spans)):
        return reason
    if "kernel_size" not in node.args and any(s.kernel * s.outputs != s.inputs for s in spans):
        return "its windows differ in size"
    if not overlaps_little(spans):
        return "its windows overlap too much"
    return unsupported_dtype(node.args["grad_output"], node.output)


@template(*_POOLS, declines=_declines_pool)
def pool_gradient(node: nodes.Node, plan: Planner) -> None:
    args, spans = node.args, _pool_spans(node)
    if "indices" in args:
        indices = plan.read_dense(args["indices"], channels_last(node.output, 2))
        _add_collecting(plan, args["grad_output"], spans, node.output, (_to_winner,), indices)
    else:
        share = _to_all, args.get("count_include_pad", True), args.get("divisor_override")
        _add_collecting(plan, args["grad_output"], spans, node.output, share)


def _to_winner(
    b: Builder, call: KernelCall, spans: Sequence[Span]
) -> Callable[[_Meeting], Register]:
    indices = call.pointer(torch.int64)

    def share(at: _Meeting) -> Register:
        winners = b.load(indices + at.offset, at.gradient.lanes, at.mask)
        return b.select(winners == at.pixel[0] * spans[1].inputs + at.pixel[1], at.gradient, 0)

    return share


def _to_all(
    b: Builder, call: KernelCall, spans: Sequence[Span], counts_padding: bool, divisor: int | None
) -> Callable[[_Meeting], Register]:
    def share(at: _Meeting) -> Register:
        size = b.value(1)
        for span, window in zip(spans, at.window):
            margin, first = span.padding if counts_padding else 0, span.position(window, 0)
            size *= b.minimum(first + span.kernel, span.inputs + margin) - b.maximum(first, -margin)
        return at.gradient / (divisor or size.to(at.gradient.type.scalar))

    return share


def add_depthwise_gradient(
    plan: Planner,
    gradient: nodes.Value,
    weight: nodes.Value,
    spans: tuple[Span, ...],
    output: nodes.Value,
) -> None:
    weights = plan.read_dense(weight, (2, 3, 1, 0))
    share = (_by_weight, widened(weight.dtype), weight.shape[0])
    _add_collecting(plan, gradient, spans, output, share, weights)


def _by_weight(
    b: Builder, call: KernelCall, spans: Sequence[Span], dtype: torch.dtype, channels: int
) -> Callable[[_Meeting], Register]:
    weights = call.pointer(dtype)

    def share(at: _Meeting) -> Register:
        i, j = (x - span.position(n, 0) for span, x, n in zip(spans, at.pixel, at.window))
        address = weights + (i * spans[1].kernel + j) * channels + at.channel
        return at.gradient * b.load(address, at.gradient.lanes, at.mask)

    return share


def add_depthwise_weight_gradient(
    plan: Planner,
    gradient: nodes.Value,
    input: nodes.Value,
    spans: tuple[Span, ...],
    output: nodes.Value,
) -> None:
    gradients = plan.read_dense(gradient, channels_last(gradient, 2))
    images, pixels, taps, _ = read_windows(plan, input, spans)
    assert images.strides[1] == 1
    result, channels = plan.result(output, (2, 3, 1, 0)), output.shape[0]
    kernel = Kernel(
        _emit_depthwise_sums, (gradients.dtype, pixels, taps, channels, result.epilogue)
    )
    work = math.prod(gradient.shape) * math.prod(output.shape[2:]) // 8
    plan.step(kernel, [gradients, images, *result.arguments], work)


def _emit_depthwise_sums(
    b: Builder,
    call: KernelCall,
    dtype: torch.dtype,
    pixels: Axes,
    taps: Axes,
    channels: int,
    epilogue: Epilogue,
) -> None:
    """A line of taps at a time. Each image has sums of its own, which keeps the rounding small."""
    gradients, images, store = call.pointer(dtype), call.pointer(dtype), epilogue.bind(b, call)
    element, (down, across) = element_type(dtype.itemsize), taps
    lanes = b.target.lanes(element)
    with b.loop(*call.share(ceil_div(channels, lanes) * down.size)) as unit:
        vector, line = unravel(unit, [down.size])
        channel = vector * lanes
        mask = b.first_lanes(part(b, channels, channel, lanes), lanes)
        totals = [b.variable(0, element.vector(lanes)) for _ in range(across.size)]
        with walk(b, pixels[:1]) as image:
            sums = [b.variable(0, element.vector(lanes)) for _ in totals]
            with walk(b, pixels[1:]) as at:
                gradient = b.load(
                    gradients + (image.row + at.row) * channels + channel, lanes, mask
                )
                window = images + image.left + at.left + line * down.left + channel
                for tap, total in enumerate(sums):
                    pixel = b.load(window + tap * across.left, lanes, mask)
                    total.value = b.fma(gradient, pixel, total.value)
            for total, partial in zip(totals, sums):
                total.value += partial.value
        for tap, total in enumerate(totals):
            store(total.value, line * across.size + tap, channel, mask)

"""Maximum and average pooling."""

from __future__ import annotations

import math

import torch

from eagertrace import ops
from eagertrace.graph.codegen.cpu.axes import is_fixed, unravel
from eagertrace.graph.codegen.cpu.microkernel import CHEAP_EPILOGUE, element_type
from eagertrace.graph.codegen.cpu.node_checks import (
    channels_last,
    per_dimension,
    unsupported_dtype,
    unsupported_variables,
)
from eagertrace.graph.codegen.cpu.window import (
    Fold,
    Span,
    Tap,
    slide,
    unsupported_window,
    window_flow,
    window_work,
)
from eagertrace.graph.codegen.kernel import Epilogue, Kernel, KernelCall, Planner, template
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import I32, I64, Register
from eagertrace.graph.ir.nodes import Node
from eagertrace.ops.variables.expressions import surely

_MAXIMA = {ops.max_pool1d: 1, ops.max_pool2d: 2, ops.max_pool3d: 3, ops.max_pool2d_with_indices: 2}
_AVERAGES = {ops.avg_pool1d: 1, ops.avg_pool2d: 2, ops.avg_pool3d: 3, ops.adaptive_avg_pool2d: 2}


def _spans(node: Node) -> tuple[Span, ...]:
    rank, args = (_MAXIMA | _AVERAGES)[node.op], node.args
    inputs, outputs = args["input"].shape[-rank:], node.outputs[0].shape[-rank:]
    kernel = args.get("kernel_size") or [large // small for large, small in zip(inputs, outputs)]
    options = (
        kernel,
        args.get("stride") or kernel,
        args.get("padding", 0),
        args.get("dilation", 1),
    )
    return tuple(map(Span, inputs, outputs, *(per_dimension(sizes, rank) for sizes in options)))


def _declines(node: Node) -> str | None:
    spans = _spans(node)
    channels = node.args["input"].shape[-len(spans) - 1]
    reason = unsupported_variables(channels, node.args.get("divisor_override"))
    if reason := reason or unsupported_window(spans):
        return reason
    if "kernel_size" not in node.args and any(s.kernel * s.outputs != s.inputs for s in spans):
        return "its windows differ in size"
    if any(span.dilation > span.inputs for span in spans):
        return "a window may miss the image"
    return unsupported_dtype(node.args["input"])


@template(*_MAXIMA, *_AVERAGES, declines=_declines)
def pool(node: Node, plan: Planner) -> None:
    spans, args = _spans(node), node.args
    order = channels_last(args["input"], len(spans))
    images = plan.read_dense(args["input"], order)
    count, channels, work = window_work(images, spans)
    result = plan.result(node.outputs[0], order)
    indices = [plan.write(value, order) for value in node.outputs[1:]]
    spec = (images.dtype, spans, channels, result.epilogue)
    if node.op in _MAXIMA:
        kernel = Kernel(_emit_maximum, (*spec, bool(indices)))
    else:
        counts_padding = args.get("count_include_pad", True)
        divisor = args.get("divisor_override") or _common_size(spans, counts_padding)
        kernel = Kernel(_emit_average, (*spec, counts_padding, divisor))
    banding = None if indices else window_flow(count, channels, spans)
    plan.step(kernel, [images, count, *result.arguments, *indices], 3 * work, banding)


def _common_size(spans: tuple[Span, ...], counts_padding: bool) -> int | None:
    """How many pixels each window counts, if that is the same for all."""

    def is_whole(span: Span) -> bool:
        end = span.position(span.outputs - 1, span.kernel)
        return (counts_padding or not span.padding) and end <= span.inputs + span.padding

    is_common = surely(lambda: all(map(is_whole, spans)))
    return math.prod(span.kernel for span in spans) if is_common else None


def _emit_maximum(
    b: Builder,
    call: KernelCall,
    dtype: torch.dtype,
    spans: tuple[Span, ...],
    channels: int,
    epilogue: Epilogue,
    with_indices: bool,
) -> None:
    source, images, store = call.pointer(dtype), call.integer(), epilogue.bind(b, call)
    element = element_type(dtype.itemsize)
    lanes = b.target.lanes(element)
    start = [b.constant(-math.inf, element.vector(lanes))]
    if with_indices:
        indices = call.pointer(torch.int64)
        pixels = math.prod(span.inputs for span in spans)
        index = I32 if is_fixed(pixels) and pixels < 2**31 else I64
        start.append(b.constant(-1, index.vector(lanes)))

    def step(state: list[Register], tap: Tap) -> list[Register]:
        # As in torch, the first of equal values wins, and the last NaN.
        wins = (tap.vector > state[0]) | (tap.vector != tap.vector)
        best = [b.select(wins, tap.vector, state[0])]
        if with_indices:
            best.append(b.select(wins | (state[1] < 0), b.value(tap.pixel).to(index), state[1]))
        return best

    def finish(
        state: list[Register], row: Register, channel: Register, mask: Register | None
    ) -> None:
        store(state[0], row, channel, mask)
        if with_indices:
            b.store(indices + row * channels + channel, state[1].to(I64), mask)

    slide(b, call, source, images, spans, channels, Fold(start, [step], finish, epilogue.cost))


def _emit_average(
    b: Builder,
    call: KernelCall,
    dtype: torch.dtype,
    spans: tuple[Span, ...],
    channels: int,
    epilogue: Epilogue,
    counts_padding: bool,
    divisor: int | None,
) -> None:
    source, images, store = call.pointer(dtype), call.integer(), epilogue.bind(b, call)
    element = element_type(dtype.itemsize)

    def size_of_window(row: Register) -> Register:
        size = b.value(1)
        for span, output in zip(spans, unravel(row, [span.outputs for span in spans])[1:]):
            margin, first = span.padding if counts_padding else 0, span.position(output, 0)
            size *= b.minimum(first + span.kernel, span.inputs + margin) - b.maximum(first, -margin)
        return size

    def finish(
        state: list[Register], row: Register, channel: Register, mask: Register | None
    ) -> None:
        store(state[0] / (divisor or size_of_window(row).to(element)), row, channel, mask)

    zero = b.constant(0, element.vector(b.target.lanes(element)))
    fold = Fold([zero], [lambda state, tap: [state[0] + tap.vector]], finish, CHEAP_EPILOGUE + 1)
    slide(b, call, source, images, spans, channels, fold)

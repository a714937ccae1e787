"""Layers on 8-bit codes. They run on the gemm and window kernels, with integer sums."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from eagertrace import ops
from eagertrace.graph.codegen.cpu.axes import Axis, Gemm
from eagertrace.graph.codegen.cpu.int8_dot import code_offset, packed_words, per_word
from eagertrace.graph.codegen.cpu.node_checks import channels_last
from eagertrace.graph.codegen.cpu.packing import Panels, with_packed_strides
from eagertrace.graph.codegen.cpu.panel_gemm import add_panel_gemm, panel_width
from eagertrace.graph.codegen.cpu.staging import Frame, read_words
from eagertrace.graph.codegen.cpu.window import (
    Fold,
    Span,
    Tap,
    slide,
    unsupported_window,
    window_work,
)
from eagertrace.graph.codegen.kernel import (
    Epilogue,
    Kernel,
    KernelCall,
    Planner,
    Result,
    Store,
    template,
)
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import F32, I32, U8, Index, Register
from eagertrace.graph.ir.memory import dense_strides
from eagertrace.graph.ir.nodes import Node
from eagertrace.graph.weights.derived import recipe
from eagertrace.graph.weights.snapshots import is_plain
from eagertrace.ops.quantization import Grid, rescaling

_LARGEST_PRODUCT = 255 * 128
_LONGEST_SUM = (2**31 - 1) // _LARGEST_PRODUCT
_LONGEST_FLOAT_SUM = 2**24 // _LARGEST_PRODUCT  # Float32 holds these exactly.
_SPARE = 16  # Elements after a vector with one for each channel, so that its loads need no mask.
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in a float's low bits.


class Rescaling(NamedTuple):
    """An epilogue that makes codes or floats of sums, and hands them to the fused work."""

    following: Epilogue
    gives_codes: bool

    @property
    def cost(self) -> int:
        return self.following.cost + 4

    def bind(self, b: Builder, call: KernelCall) -> Store:
        offsets = call.pointer(torch.int32)
        shifts, factors = call.pointer(torch.float32), call.pointer(torch.float32)
        low, high = call.integer().to(F32), call.integer().to(F32)
        zero_point, following = call.integer().to(I32), self.following.bind(b, call)

        def store(
            vector: Register, row: Index, column: Index, mask: Register | None = None
        ) -> None:
            lanes = vector.lanes
            if vector.type.kind == "int":
                vector = (vector + b.load(offsets + column, lanes)).to(F32)
            x = (vector + b.load(shifts + column, lanes)) * b.load(factors + column, lanes)
            if self.gives_codes:
                x = b.select(x > low, x, low)
                x = b.select(x < high, x, high)
                x = ((x + _ROUNDER).bitcast(I32) + zero_point).to(U8)
            following(x, row, column, mask)

        return store


def _result(node: Node, plan: Planner, order: tuple[int, ...] | None) -> Result:
    args = node.args
    given, wanted = Grid(*args["input_grid"]), Grid(*(args["grid"] or (1.0, 0)))
    taken = code_offset(jit.target()) - given.zero_point
    offsets = plan.derive(_offsets, args["weight"], per_code=taken)
    scales = (given.scale, wanted.scale)
    shifts, factors = (
        plan.derive(_rescaling, args["weight_scale"], args["bias"], scales=scales, part=part)
        for part in range(2)
    )
    inner = plan.result(node.output, order)
    return Result(
        Rescaling(inner.epilogue, gives_codes=args["grid"] is not None),
        (offsets, shifts, factors, *wanted.steps, wanted.zero_point, *inner.arguments),
        inner.operand,
    )


def _offsets(weight: torch.Tensor, per_code: int) -> torch.Tensor:
    """What each channel's sum lacks, if each code lacks `per_code`."""
    return F.pad(weight.flatten(1).sum(1, dtype=torch.int32) * per_code, [0, _SPARE])


def _rescaling(
    weight_scale: torch.Tensor, bias: torch.Tensor | None, scales: tuple[float, float], part: int
) -> torch.Tensor:
    return F.pad(rescaling(weight_scale, bias, *scales)[part], [0, _SPARE])


def _declines(node: Node) -> str | None:
    weights = [node.args[name] for name in ("weight", "weight_scale", "bias")]
    if any(value is not None and recipe(value, is_plain) is None for value in weights):
        return "a weight is not constant"
    if recipe(weights[0]) is None:
        return "its large weight is not the graph's own, and so cannot be kept packed"
    if math.prod(weights[0].shape[1:]) > _LONGEST_SUM:
        return "its sums might not fit in 32 bits"
    return None


def _spans(node: Node) -> tuple[Span, ...]:
    args = node.args
    kernel = args["kernel_size"] if "kernel_size" in args else args["weight"].shape[2:]
    sizes = args["input"].shape[2:], node.output.shape[2:], kernel
    return tuple(map(Span, *sizes, args["stride"], args["padding"], args["dilation"]))


@template(ops.quantized_linear, declines=_declines)
def quantized_linear(node: Node, plan: Planner) -> None:
    *rows, inputs = node.args["input"].shape
    _add_product(node, plan, math.prod(rows), Frame(1, inputs), (), None)


@template(ops.quantized_conv, declines=_declines)
def quantized_convolution(node: Node, plan: Planner) -> None:
    input, weight, spans = node.args["input"], node.args["weight"], _spans(node)
    order, groups = channels_last(input, len(spans)), node.args["groups"]
    is_depthwise = input.shape[1] == weight.shape[0] == groups > 1
    is_short = math.prod(weight.shape[1:]) <= _LONGEST_FLOAT_SUM and not unsupported_window(spans)
    if is_depthwise and is_short:
        _add_depthwise(node, plan, spans, order)
        return
    before = tuple(span.padding for span in spans)
    ends = [span.inputs + max(span.overhang, 0) for span in spans]
    padded_sizes = tuple(margin + end for margin, end in zip(before, ends))
    frame = Frame(groups, weight.shape[1], input.shape[2:], before, padded_sizes)
    _add_product(node, plan, input.shape[0], frame, spans, order)


def _add_product(
    node: Node,
    plan: Planner,
    count: int,
    frame: Frame,
    spans: tuple[Span, ...],
    order: tuple[int, ...] | None,
) -> None:
    codes, weight = plan.read_dense(node.args["input"], order), node.args["weight"]
    words = read_words(plan, codes, count, frame, Grid(*node.args["input_grid"]).zero_point)
    image, *steps, _ = dense_strides([count, *frame.padded_sizes, frame.groups * frame.words])
    strides = dense_strides([weight.shape[0], *weight.shape[2:], frame.words])
    counts = (count, *(span.outputs for span in spans))
    moves = (image, *(span.stride * step for span, step in zip(spans, steps)))
    taps = [
        Axis(s.kernel, s.dilation * step, tap) for s, step, tap in zip(spans, steps, strides[1:])
    ]
    outputs = weight.shape[0] // frame.groups
    gemm = Gemm(
        batch=(Axis(frame.groups, frame.words, outputs * strides[0], column=outputs),),
        rows=tuple(Axis(n, m, row=row) for n, m, row in zip(counts, moves, dense_strides(counts))),
        depth=(*taps, Axis(frame.words, 1, 1)),
        columns=Axis(outputs, right=strides[0]),
    )
    width, count = panel_width(torch.int32, outputs), per_word(jit.target())
    packed = plan.derive(packed_words, weight, count=count, groups=frame.groups, width=width)
    panels = Panels(packed, strides[0] * width)
    gemm = with_packed_strides(gemm, width)
    add_panel_gemm(plan, words, panels, gemm, _result(node, plan, order))


def _add_depthwise(
    node: Node, plan: Planner, spans: tuple[Span, ...], order: tuple[int, ...]
) -> None:
    """Its sums are short enough to be exact in float32, which multiplies lanes the quickest."""
    images, result = plan.read_dense(node.args["input"], order), _result(node, plan, order)
    weights = plan.derive(_by_tap, node.args["weight"])
    count, channels, work = window_work(images, spans)
    zero_point = Grid(*node.args["input_grid"]).zero_point
    kernel = Kernel(_emit_depthwise, (spans, channels, result.epilogue))
    plan.step(kernel, [images, weights, count, zero_point, *result.arguments], 8 * work)


def _by_tap(weight: torch.Tensor) -> torch.Tensor:
    return F.pad(weight.flatten(1).T.flatten().float(), [0, _SPARE])


def _emit_depthwise(
    b: Builder, call: KernelCall, spans: tuple[Span, ...], channels: int, epilogue: Epilogue
) -> None:
    source, weights = call.pointer(torch.uint8), call.pointer(torch.float32)
    images, zero_point = call.integer(), call.integer().to(F32)
    store, lanes = epilogue.bind(b, call), b.target.lanes(F32)

    def step(state: list[Register], tap: Tap) -> list[Register]:
        weight = b.load(weights + tap.number * channels + tap.channel, lanes)
        return [b.fma(tap.vector.to(F32) - zero_point, weight, state[0])]

    zero = b.constant(0, F32.vector(lanes))
    fold = Fold([zero], [step], lambda state, *place: store(state[0], *place), epilogue.cost)
    slide(b, call, source, images, spans, channels, fold)


@template(ops.quantized_max_pool, declines=lambda node: unsupported_window(_spans(node)))
def quantized_max_pool(node: Node, plan: Planner) -> None:
    input, spans = node.args["input"], _spans(node)
    order = channels_last(input, len(spans))
    images, result = plan.read_dense(input, order), plan.result(node.output, order)
    count, channels, work = window_work(images, spans)
    kernel = Kernel(_emit_maximum, (spans, channels, result.epilogue))
    plan.step(kernel, [images, count, *result.arguments], 2 * work)


def _emit_maximum(
    b: Builder, call: KernelCall, spans: tuple[Span, ...], channels: int, epilogue: Epilogue
) -> None:
    source, images, store = call.pointer(torch.uint8), call.integer(), epilogue.bind(b, call)
    lanes = min(b.target.lanes(U8), max(channels & -channels, b.target.lanes(F32)))
    fold = Fold(
        [b.constant(0, U8.vector(lanes))],
        [lambda state, tap: [b.maximum(state[0], tap.vector)]],
        lambda state, *place: store(state[0], *place),
        epilogue.cost,
    )
    slide(b, call, source, images, spans, channels, fold)

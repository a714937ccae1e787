"""Convolutions as gemms whose rows are pixels and whose depth runs over a window."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

from eagertrace import ops
from eagertrace.graph.codegen.cpu.axes import Axes, Axis, Gemm, ceil_div
from eagertrace.graph.codegen.cpu.gemm import add_gemm
from eagertrace.graph.codegen.cpu.node_checks import (
    channels_last,
    per_dimension,
    quicker_in_half,
    unsupported_dtype,
    unsupported_variables,
)
from eagertrace.graph.codegen.cpu.packing import in_panels
from eagertrace.graph.codegen.cpu.padding import read_padded
from eagertrace.graph.codegen.cpu.panel_gemm import add_panel_gemm, is_light, panel_width
from eagertrace.graph.codegen.cpu.sparse_gemm import skipping_pays
from eagertrace.graph.codegen.cpu.weight_formats import CACHE_LINE
from eagertrace.graph.codegen.cpu.window import Span, add_narrow_groups, unsupported_window
from eagertrace.graph.codegen.cpu.winograd import add_winograd, winograd_pays
from eagertrace.graph.codegen.kernel import Operand, Planner, Result, template
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.loops.primitives import widened
from eagertrace.graph.ir.memory import dense_strides
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.variables.expressions import hint, is_one, maximum, typical

_MOST_PHASES = 64
_LIGHT = 64  # Products for each result.
_MOST_UNROLLED = 40  # Products for each pixel and line of a window, with narrow groups.
# Products in a convolution that is small enough for a call of torch to cost more than any waste.
_SMALL = 1 << 17
# With so few, Winograd spends long enough on the weights for skipping zeros to be quicker.
_FEW_PIXELS = 256


def spans_of(node: Node, large: Value, small: Value) -> tuple[Span, ...]:
    """How windows over the `large` images make the pixels of the `small` ones."""
    kernel = node.args["weight"].shape[2:]
    options = [
        per_dimension(node.args[key], len(kernel)) for key in ("stride", "padding", "dilation")
    ]
    return tuple(map(Span, large.shape[2:], small.shape[2:], kernel, *options))


def unsupported_convolution(node: Node) -> str | None:
    if len(node.args["input"].shape) != len(node.args["weight"].shape):
        return "its input has no batch dimension"
    if isinstance(node.args["padding"], str):
        return "its padding is given by name"
    options = [node.args[key] for key in ("stride", "padding", "dilation", "groups")]
    varying = unsupported_variables(node.args["input"].shape[1], node.args["weight"].shape, options)
    if reason := varying or unsupported_dtype(*node.inputs):
        return reason
    images, weight = node.args["input"], node.args["weight"]
    pixels = typical(math.prod(images.shape)) // images.shape[1]
    return quicker_in_half(images.dtype, pixels, pixels * math.prod(weight.shape))


def wasteful_groups(node: Node, columns: int, small: Value) -> str | None:
    products = math.prod(hint(small.shape)) * math.prod(node.args["weight"].shape[1:])
    if node.args["groups"] > 1 and columns // node.args["groups"] < 4 and products > _SMALL:
        return "its narrow groups would leave most of each vector empty"
    return None


def too_many_phases(node: Node) -> str | None:
    stride = per_dimension(node.args["stride"], len(node.args["weight"].shape) - 2)
    return "its stride is very long" if math.prod(stride) > _MOST_PHASES else None


def _has_narrow_groups(node: Node) -> bool:
    """Whether a vector holds several whole groups, of inputs and of outputs alike."""
    input, weight = node.args["input"], node.args["weight"]
    half, members = jit.target().vector_bytes // widened(input.dtype).itemsize // 2, weight.shape[1]
    is_square = node.args["groups"] > 1 and input.shape[1] == weight.shape[0]
    is_short = members == 1 or members * weight.shape[-1] <= _MOST_UNROLLED
    return bool(is_square and half % members == 0 and is_short)


def _is_mostly_copying(node: Node) -> bool:
    input, output = node.args["input"], node.output
    is_alone = input.node is None and not output.uses and is_one((output.type.strides or ())[-1])
    is_large = math.prod(hint(output.shape)) * output.dtype.itemsize > 2 * jit.target().cache_bytes
    return bool(is_alone and is_large and math.prod(node.args["weight"].shape[1:]) <= _LIGHT)


def _declines(node: Node) -> str | None:
    if reason := unsupported_convolution(node):
        return reason
    if _is_mostly_copying(node):
        return "it stands alone, and would take less time than changing its layout and back"
    if _has_narrow_groups(node):
        return unsupported_window(spans_of(node, node.args["input"], node.output))
    return wasteful_groups(node, node.output.shape[1], node.output)


@template(ops.conv1d, ops.conv2d, ops.conv3d, declines=_declines)
def convolution(node: Node, plan: Planner) -> None:
    input, weight, groups = node.args["input"], node.args["weight"], node.args["groups"]
    spans = spans_of(node, input, node.output)
    order = channels_last(input, len(spans))
    if _has_narrow_groups(node):
        images, right = plan.read_dense(input, order), plan.read_dense(weight)
        result = plan.result(node.output, order, node.args["bias"])
        add_narrow_groups(plan, images, right, spans, weight.shape[1], result)
        return
    is_small = typical(_pixels(input, spans)) <= _FEW_PIXELS
    if winograd_pays(input, weight, spans) and not (is_small and _is_sparse(input, weight, spans)):
        add_winograd(plan, node, spans)
        return
    result = plan.result(node.output, order, node.args["bias"])
    add_convolution(plan, input, weight, spans, groups, result)


def _pixels(input: Value, spans: tuple[Span, ...]) -> int:
    return input.shape[0] * math.prod(span.outputs for span in spans)


def _is_sparse(input: Value, weight: Value, spans: tuple[Span, ...]) -> bool:
    outputs, inputs, *window = weight.shape
    sizes = _pixels(input, spans), inputs, math.prod(window), outputs
    return inputs == input.shape[1] and skipping_pays(input, *sizes)


def add_convolution(
    plan: Planner, input: Value, weight: Value, spans: tuple[Span, ...], groups: int, result: Result
) -> None:
    right = plan.read(weight)
    inputs, outputs = weight.shape[1], weight.shape[0] // groups
    is_sparse = _is_sparse(input, weight, spans)
    block = 0 if is_sparse else _channel_block(right, groups)
    images, pixels, taps, block_stride = read_windows(plan, input, spans, block)
    channels = Axis(block or inputs, images.strides[1], right.strides[1])
    taps = tuple(tap._replace(right=stride) for tap, stride in zip(taps, right.strides[2:]))
    depth, group_stride = _nearest_innermost(taps, channels), inputs * channels.left
    if block:
        depth = (Axis(inputs // block, block_stride, block * channels.right), *depth)
        group_stride = inputs // block * block_stride
    batch = Axis(groups, group_stride, outputs * right.strides[0], column=outputs)
    gemm = Gemm((batch,), pixels, depth, Axis(outputs, right=right.strides[0]))
    add_gemm(plan, images, right, gemm, result, is_sparse)


def _channel_block(weight: Operand, groups: int) -> int:
    """A large weight is packed as it lies: every tap of so many channels at a time. Else 0."""
    block = CACHE_LINE // widened(weight.dtype).itemsize
    has_taps_inside = weight.strides[1] > 1 and math.prod(weight.shape[2:]) > 1
    is_large = not is_light(math.prod(weight.shape) // groups * widened(weight.dtype).itemsize)
    return block if has_taps_inside and is_large and weight.shape[1] % block == 0 else 0


def read_windows(
    plan: Planner, input: Value, spans: tuple[Span, ...], block: int = 0
) -> tuple[Operand, Axes, Axes, int]:
    """The padded images from the first window on, the axes of windows and of taps, and the stride
    of blocks of channels."""
    after = [span.overhang for span in spans]
    images, block_stride = read_padded(plan, input, [s.padding for s in spans], after, block)
    steps = images.strides[2:]
    counts = (input.shape[0], *(span.outputs for span in spans))
    moves = (images.strides[0], *(span.stride * step for span, step in zip(spans, steps)))
    pixels = tuple(
        Axis(n, move, row=row) for n, move, row in zip(counts, moves, dense_strides(counts))
    )
    taps = tuple(Axis(span.kernel, span.dilation * step) for span, step in zip(spans, steps))
    corner = -sum(span.padding * step for span, step in zip(spans, steps))
    return images.shifted(corner), pixels, taps, block_stride


def _nearest_innermost(taps: Axes, channels: Axis) -> Axes:
    return (*taps, channels) if is_one(channels.left) else (channels, *taps)


def _declines_transposed(node: Node) -> str | None:
    return (
        unsupported_convolution(node)
        or too_many_phases(node)
        or wasteful_groups(node, node.output.shape[1], node.args["input"])
    )


@template(
    ops.conv_transpose1d, ops.conv_transpose2d, ops.conv_transpose3d, declines=_declines_transposed
)
def transposed_convolution(node: Node, plan: Planner) -> None:
    input = node.args["input"]
    spans = spans_of(node, node.output, input)
    result = plan.result(node.output, channels_last(input, len(spans)), node.args["bias"])
    add_transposed(plan, input, node.args["weight"], spans, node.args["groups"], result)


class _Phase(NamedTuple):
    """Along one dimension, the pixels of a transposed convolution that meet the same taps."""

    first: int
    pixels: int
    taps: range
    source: int  # What the first pixel reads under the first tap.
    retreat: int  # How far back each further tap reads.


def _phases(span: Span) -> list[_Phase]:
    phases, common = [], math.gcd(span.stride, span.dilation)
    for first in range(min(span.stride, span.inputs)):
        distances = [first - span.position(0, tap) for tap in range(span.kernel)]
        tap = next((i for i, d in enumerate(distances) if d % span.stride == 0), span.kernel)
        taps = range(tap, span.kernel, span.stride // common)
        source = distances[tap] // span.stride if taps else 0
        pixels = ceil_div(span.inputs - first, span.stride)
        phases.append(_Phase(first, pixels, taps, source, span.dilation // common))
    return phases


def add_transposed(
    plan: Planner, small: Value, weight: Value, spans: tuple[Span, ...], groups: int, result: Result
) -> None:
    """Each phase of the stride is a plain convolution, with some of the taps in reverse."""
    phases = [_phases(span) for span in spans]
    before = [max(p.retreat * (len(p.taps) - 1) - p.source for p in dim) for dim in phases]
    ends = [functools.reduce(maximum, (p.source + p.pixels for p in dim)) for dim in phases]
    after = [end - span.outputs for end, span in zip(ends, spans)]
    (images, _), right = read_padded(plan, small, before, after), plan.read(weight)
    inputs, outputs = weight.shape[0] // groups, weight.shape[1]
    channels = Axis(inputs, images.strides[1], right.strides[0])
    batch = Axis(groups, inputs * channels.left, inputs * channels.right, column=outputs)
    # Each phase takes a few taps of every channel, so they are packed once for all phases.
    every_tap = tuple(Axis(s.kernel, right=step) for s, step in zip(spans, right.strides[2:]))
    whole = Gemm((batch,), (), (*every_tap, channels), Axis(outputs, right=right.strides[1]))
    panels, whole = in_panels(plan, right, whole, panel_width(right.dtype, outputs))
    *tap_strides, _ = (axis.right for axis in whole.depth)
    image_rows, *rows = dense_strides([small.shape[0], *(span.inputs for span in spans)])
    for phase in itertools.product(*phases):
        pixels, taps = [Axis(small.shape[0], images.strides[0], row=image_rows)], []
        source = first_tap = first_row = 0
        for p, span, step, tap, row in zip(phase, spans, images.strides[2:], tap_strides, rows):
            pixels.append(Axis(p.pixels, step, row=span.stride * row))
            taps.append(Axis(len(p.taps), -p.retreat * step, p.taps.step * tap))
            source += p.source * step
            first_tap += p.taps.start * tap
            first_row += p.first * row
        gemm = whole._replace(
            rows=tuple(pixels), depth=_nearest_innermost(tuple(taps), whole.depth[-1])
        )
        own = panels._replace(operand=panels.operand.shifted(first_tap))
        add_panel_gemm(plan, images.shifted(source), own, gemm, result, first_row)

"""The backward ops of convolutions."""

from __future__ import annotations

import math

import torch

from eagertrace import ops
from eagertrace.graph.codegen.cpu.axes import Axis, Gemm
from eagertrace.graph.codegen.cpu.convolution import (
    add_convolution,
    add_transposed,
    read_windows,
    spans_of,
    too_many_phases,
    unsupported_convolution,
    wasteful_groups,
)
from eagertrace.graph.codegen.cpu.gemm import add_gemm
from eagertrace.graph.codegen.cpu.node_checks import channels_last
from eagertrace.graph.codegen.cpu.window import Span
from eagertrace.graph.codegen.cpu.window_gradients import (
    add_depthwise_gradient,
    add_depthwise_weight_gradient,
    overlaps_little,
)
from eagertrace.graph.codegen.kernel import Planner, template
from eagertrace.graph.ir import nodes
from eagertrace.graph.ir.memory import dense_strides


def _sides(node: nodes.Node) -> tuple[nodes.Value, nodes.Value]:
    """The images that windows slide over, and those that have a pixel for each window."""
    gradient, input = node.args["grad_output"], node.args["input"]
    return (gradient, input) if node.args["transposed"] else (input, gradient)


def _is_depthwise(node: nodes.Node) -> bool:
    large, small = _sides(node)
    spans = spans_of(node, large, small)
    is_plain = len(spans) == 2 and all(span.dilation == 1 for span in spans)
    fits = is_plain and overlaps_little(spans) and not node.args["transposed"]
    return fits and 8 <= node.args["groups"] == large.shape[1] == small.shape[1]


def _declines(node: nodes.Node) -> str | None:
    large, small = _sides(node)
    if (reason := unsupported_convolution(node)) or _is_depthwise(node):
        return reason
    columns = min(large.shape[1], small.shape[1])
    return too_many_phases(node) or wasteful_groups(node, columns, small)


@template(ops.convolution_backward, declines=_declines)
def convolution_backward(node: nodes.Node, plan: Planner) -> None:
    gradient, weight, groups = (node.args[key] for key in ("grad_output", "weight", "groups"))
    large, small = _sides(node)
    spans, is_depthwise = spans_of(node, large, small), _is_depthwise(node)
    order = channels_last(gradient, len(spans))
    wanted = {i: value for i, value in enumerate(node.outputs) if node.args["output_mask"][i]}
    if 0 in wanted and is_depthwise:
        add_depthwise_gradient(plan, gradient, weight, spans, wanted[0])
    elif 0 in wanted:
        add = add_convolution if node.args["transposed"] else add_transposed
        add(plan, gradient, weight, spans, groups, plan.result(wanted[0], order))
    if 1 in wanted and is_depthwise:
        add_depthwise_weight_gradient(plan, small, large, spans, wanted[1])
    elif 1 in wanted:
        _add_weight_gradient(plan, small, large, spans, groups, wanted[1])
    if 2 in wanted:
        channels = gradient.shape[1]
        pixels = Axis(math.prod(gradient.shape) // channels, right=channels)
        one = plan.derive(_one, double=gradient.dtype == torch.float64)
        gemm = Gemm((), (), (pixels,), Axis(channels, right=1))
        add_gemm(plan, one, plan.read_dense(gradient, order), gemm, plan.result(wanted[2]))


def _one(double: bool) -> torch.Tensor:
    return torch.ones(1, dtype=torch.float64 if double else torch.float32, device="cpu")


def _add_weight_gradient(
    plan: Planner,
    gradient: nodes.Value,
    input: nodes.Value,
    spans: tuple[Span, ...],
    groups: int,
    result: nodes.Value,
) -> None:
    """The gemm of the forward convolution, with its rows and its depth exchanged."""
    right = plan.read_dense(gradient, channels_last(gradient, len(spans)))
    images, pixels, taps, _ = read_windows(plan, input, spans)
    outputs, inputs = result.shape[0] // groups, result.shape[1]
    rows = (*taps, Axis(inputs, images.strides[1]))
    gemm = Gemm(
        batch=(Axis(groups, inputs * images.strides[1], outputs, column=outputs),),
        rows=tuple(
            a._replace(row=row) for a, row in zip(rows, dense_strides([a.size for a in rows]))
        ),
        depth=tuple(Axis(axis.size, axis.left, axis.row * groups * outputs) for axis in pixels),
        columns=Axis(outputs, right=1),
    )
    order = (*range(2, 2 + len(spans)), 1, 0)
    add_gemm(plan, images, right, gemm, plan.result(result, order))

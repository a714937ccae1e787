"""Bilinear resizing of channels-last images."""

from __future__ import annotations

from typing import NamedTuple

import torch

from eagertrace.graph.codegen.cpu.axes import ceil_div, unravel
from eagertrace.graph.codegen.cpu.microkernel import element_type
from eagertrace.graph.codegen.cpu.node_checks import unsupported_dtype, unsupported_variables
from eagertrace.graph.codegen.kernel import Epilogue, Kernel, KernelCall, Planner, template
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import I64, Register, Type
from eagertrace.graph.ir.nodes import Node

_FEWEST_CHANNELS = 8


class _Scale(NamedTuple):
    """Along one dimension."""

    inputs: int
    outputs: int
    given: float | None
    aligns_corners: bool

    def neighbours(self, output: Register, element: Type) -> list[tuple[Register, Register]]:
        """The two inputs that make an output, with their weights, rounded as torch rounds them."""
        b = output.builder
        inputs, outputs = b.value(self.inputs), b.value(self.outputs)
        if self.aligns_corners:
            step = (inputs - 1).to(element) / b.maximum(outputs - 1, 1).to(element)
            position = output.to(element) * step
        else:
            scale = 1 / self.given if self.given else inputs.to(element) / outputs.to(element)
            position = b.maximum(b.fma(output.to(element) + 0.5, scale, -0.5), 0)
        is_kept = inputs == outputs
        near = b.select(is_kept, output, b.minimum(position.to(I64), inputs - 1))
        far = b.select(is_kept, output, b.minimum(near + 1, inputs - 1))
        weight = b.select(is_kept, 0, b.minimum(position - near.to(element), 1))
        return [(near, 1 - weight), (far, weight)]


def _declines(node: Node) -> str | None:
    if node.written or "scales_h" not in node.args:
        return "it is not the usual overload"
    if reason := unsupported_variables(
        node.output.shape[1], node.args["scales_h"], node.args["scales_w"]
    ):
        return reason
    if node.output.shape[1] < _FEWEST_CHANNELS:
        return "its few channels would leave most of each vector empty"
    return unsupported_dtype(node.inputs[0], node.output)


@template("upsample_bilinear2d", declines=_declines)
def bilinear(node: Node, plan: Planner) -> None:
    images, result = plan.read_dense(node.inputs[0], (0, 2, 3, 1)), node.output
    given = (node.args["scales_h"], node.args["scales_w"])
    aligned = [node.args["align_corners"]] * 2
    scales = tuple(map(_Scale, images.shape[2:], result.shape[2:], given, aligned))
    (batch, channels, height, width), to = result.shape, plan.result(result, (0, 2, 3, 1))
    vectors = ceil_div(channels * images.dtype.itemsize, jit.target().vector_bytes)
    kernel = Kernel(_emit, (images.dtype, scales, channels, to.epilogue))
    plan.step(kernel, [images, batch, *to.arguments], 8 * batch * height * width * vectors)


def _emit(
    b: Builder,
    call: KernelCall,
    dtype: torch.dtype,
    scales: tuple[_Scale, _Scale],
    channels: int,
    epilogue: Epilogue,
) -> None:
    source, images, store = call.pointer(dtype), call.integer(), epilogue.bind(b, call)
    element, (down, across) = element_type(dtype.itemsize), scales
    lanes = b.target.lanes(element)
    is_copy = (b.value(down.inputs) == down.outputs) & (b.value(across.inputs) == across.outputs)
    with b.loop(*call.share(images * down.outputs)) as line:
        image, y = unravel(line, [down.outputs])
        rows = down.neighbours(y, element)
        with b.loop(across.outputs) as x:
            columns = across.neighbours(x, element)
            corners = [
                (((image * down.inputs + row) * across.inputs + column) * channels, high * wide)
                for row, high in rows
                for column, wide in columns
            ]
            with b.loop(0, channels, lanes) as channel:
                mask = b.first_lanes(channels - channel, lanes) if channels % lanes else None
                total = b.constant(-0.0, element)
                pixels = [b.load(source + corner + channel, lanes, mask) for corner, _ in corners]
                for pixel, (_, weight) in zip(pixels, corners):
                    total = b.fma(pixel, weight, total)
                store(b.select(is_copy, pixels[0], total), line * across.outputs + x, channel, mask)

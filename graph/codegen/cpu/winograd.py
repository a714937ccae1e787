"""3×3 convolution by Winograd's F(2×2, 3×3): 16 products for four pixels instead of 36.

Its transforms only add and halve, and a pixel still depends on nothing outside its window, so its
error is about that of the direct sum. Larger patches would save more, but keep neither property.
Transforms turn an infinity into NaN, so a patch that is not finite is summed again directly.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from eagertrace.graph.codegen.cpu.axes import Axis, ceil_div, is_fixed, is_multiple, unravel
from eagertrace.graph.codegen.cpu.microkernel import (
    CHEAP_EPILOGUE,
    Sums,
    element_type,
    multiply,
    tile_height,
    tile_width,
)
from eagertrace.graph.codegen.cpu.packing import part
from eagertrace.graph.codegen.cpu.prefetching import Pacing
from eagertrace.graph.codegen.cpu.weight_formats import Weights, plain
from eagertrace.graph.codegen.cpu.window import Span
from eagertrace.graph.codegen.cpu.winograd_weights import (
    PLANES,
    TAPS,
    Filters,
    emit_whole_transform,
    plane_stride,
)
from eagertrace.graph.codegen.kernel import Epilogue, Kernel, KernelCall, Planner, Store
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import Index, Register
from eagertrace.graph.codegen.loops.primitives import widened
from eagertrace.graph.ir import nodes
from eagertrace.ops.variables.expressions import typical

# With fewer, the transforms of the images, or of the weights, cost as much as is saved.
_FEWEST_CHANNELS, _FEWEST_PATCHES = 32, 16
# Patches in a block. A longer one is worth its room if it saves transforming the weights again.
_SHORTEST_BLOCK, _USUAL_BLOCK, _LONGEST_BLOCK = 16, 30, 100
_FEW_PATCHES = 24  # They use a slab so briefly that a narrow one, in a nearer cache, pays.
_SLAB = 64  # Inputs. With more, their transformed weights would push the sums out of cache.


class _WinogradLayer(NamedTuple):
    filters: Filters
    spans: tuple[Span, ...]
    inputs: int
    outputs: int
    height: int
    slab: int  # Inputs at a time, in whole vectors.
    transforms: bool  # Each slab of the weight. Otherwise an earlier step has done them all.


def _patches(input: nodes.Value, spans: tuple[Span, ...]) -> int:
    return input.shape[0] * math.prod(ceil_div(span.outputs, 2) for span in spans)


def winograd_pays(input: nodes.Value, weight: nodes.Value, spans: tuple[Span, ...]) -> bool:
    return (
        [(span.kernel, span.stride, span.dilation) for span in spans] == [(3, 1, 1)] * 2
        and input.shape[1] == weight.shape[1]
        and min(weight.shape[:2]) >= _FEWEST_CHANNELS
        and min(typical(span.outputs) for span in spans) >= 4
        and typical(_patches(input, spans)) >= _FEWEST_PATCHES
    )


def add_winograd(plan: Planner, node: nodes.Node, spans: tuple[Span, ...]) -> None:
    input, weight, dtype = node.args["input"], node.args["weight"], widened(node.output.dtype)
    target, element = jit.target(), element_type(dtype.itemsize)
    (outputs, inputs), patches = weight.shape[:2], _patches(input, spans)
    width, lanes = tile_width(target, element, outputs), target.lanes(element)
    is_channels_last = plan.read(weight).strides[1] == 1
    weights = plan.read_dense(weight, (0, 2, 3, 1) if is_channels_last else None)

    patch_bytes = PLANES * inputs * dtype.itemsize
    transforms = patch_bytes * outputs > target.cache_bytes // 2
    if transforms and is_fixed(patches) and patches <= _FEW_PATCHES:
        width = min(width, 2 * lanes)
    filters = Filters(plain(dtype), is_channels_last, inputs % lanes != 0, width)
    slab = ceil_div(inputs, (ceil_div(inputs, _SLAB) if transforms else 1) * lanes) * lanes
    stride = plane_stride(slab, width, lanes)
    if transforms:
        planes, longest = plan.scratch(dtype, PLANES * stride, per_thread=True), _LONGEST_BLOCK
    else:
        planes = plan.scratch(dtype, ceil_div(outputs, width) * PLANES * stride)
        kernel = Kernel(emit_whole_transform, (filters,))
        work = 8 * PLANES * inputs * outputs // lanes
        plan.step(kernel, [weights, planes, inputs, outputs, stride], work)
        fitting = target.cache_bytes * 2 // 3 // patch_bytes
        longest = max(min(fitting, _USUAL_BLOCK), _SHORTEST_BLOCK)
    length = ceil_div(patches, _blocks(ceil_div(patches, longest), ceil_div(outputs, width)))
    height = tile_height(target, element, width)
    if is_fixed(length):
        height = min(range(height, height - 3, -1), key=lambda rows: ceil_div(length, rows) * rows)
    length = ceil_div(length, height) * height
    layer = _WinogradLayer(filters, spans, inputs, outputs, height, slab, transforms)

    images = plan.read_dense(input, (0, 2, 3, 1))
    sizes = (ceil_div(inputs, slab) * plane_stride(slab, length, lanes), length * width)
    scratch = [plan.scratch(dtype, PLANES * size, per_thread=True) for size in sizes]
    result = plan.result(node.output, (0, 2, 3, 1), node.args["bias"])
    plan.step(
        Kernel(_emit, (layer, result.epilogue)),
        [images, weights, planes, *scratch, patches, length, *result.arguments],
        patches * PLANES * inputs * outputs // lanes,
    )


def _blocks(fewest: int, panels: int) -> int:
    """As many as fill the last round in which threads take a block and a panel each."""
    threads = torch.get_num_threads()
    return ceil_div(fewest * panels, threads) * threads // panels


class _Patch:
    """Four neighbouring pixels of the result, and the 4×4 pixels of the image under them."""

    def __init__(
        self, layer: _WinogradLayer, images: Register, zeros: Register, number: Register
    ) -> None:
        self.layer, self.images, self.zeros = layer, images, zeros
        self.image, y, x = unravel(number, [ceil_div(span.outputs, 2) for span in layer.spans])
        self.y, self.x = 2 * y, 2 * x

    def source(self, down: Index, across: Index) -> Register:
        """The channels of a pixel, which are zeros on the padding."""
        rows, columns = self.layer.spans
        y, x = rows.position(self.y, down), columns.position(self.x, across)
        is_inside = ((y >= 0) & (y < rows.inputs)) & ((x >= 0) & (x < columns.inputs))
        pixel = (self.image * rows.inputs + y) * columns.inputs + x
        address = self.images + pixel * self.layer.inputs
        return self.images.builder.select(is_inside, address, self.zeros)

    def store(
        self, store: Store, vector: Register, corner: Index, column: Register, mask: Register | None
    ) -> None:
        rows, columns = self.layer.spans
        y, x = self.y + corner // 2, self.x + corner % 2
        is_even = is_multiple(rows.outputs, 2) and is_multiple(columns.outputs, 2)
        with vector.builder.when(is_even or (y < rows.outputs) & (x < columns.outputs)):
            store(vector, (self.image * rows.outputs + y) * columns.outputs + x, column, mask)


def _emit(b: Builder, call: KernelCall, layer: _WinogradLayer, epilogue: Epilogue) -> None:
    filters, dtype = layer.filters, layer.filters.format.dtype
    images, weights = call.pointer(dtype), Weights.take(filters.format, call)
    planes, transformed, sums = (call.pointer(dtype) for _ in range(3))
    patches, length, store = call.integer(), call.integer(), epilogue.bind(b, call)
    inputs, width, height, element = layer.inputs, filters.width, layer.height, weights.element
    lanes, panels = b.target.lanes(element), ceil_div(layer.outputs, width)
    zeros, corners = b.stack(element, inputs + lanes), b.stack(element, 4 * lanes)
    with b.loop(0, inputs, lanes) as channel:
        b.store(zeros + channel, b.constant(0, element.vector(lanes)))
    image_stride = plane_stride(layer.slab, length, lanes)

    start, stop = call.share(ceil_div(patches, length) * panels)
    with b.loop(start, stop) as unit:
        block, panel = unravel(unit, [panels])
        first = block * length
        count = b.minimum(patches - first, length)
        tiles = ceil_div(count, height)
        with b.when((unit == start) | (panel == 0)), b.loop(tiles * height) as i:
            patch = _Patch(layer, images, zeros, first + b.minimum(i, count - 1))
            _transform_input(b, patch, transformed + i * layer.slab, image_stride)

        with b.loop(0, inputs, layer.slab) as input:
            size = b.minimum(inputs - input, layer.slab)
            own, following, pacing = _slab(b, layer, weights, planes, panel, input, tiles)
            block_planes = transformed + input // layer.slab * PLANES * image_stride
            with b.loop(PLANES) as plane, b.loop(tiles) as tile:
                top = block_planes + (plane * image_stride + tile * (height * layer.slab))
                rows = [top + i * layer.slab for i in range(height)]
                right = own + plane * plane_stride(layer.slab, width, lanes)
                place = sums + (tile * (height * PLANES) + plane) * width
                to = Sums(place, PLANES * width, input > 0)
                ahead = pacing.share(following, plane * tiles + tile)
                multiply(b, rows, right, width, [Axis(size, 1, width)], to, ahead)

        with b.loop(count) as i:
            patch = _Patch(layer, images, zeros, first + i)
            with b.loop(0, part(b, layer.outputs, panel * width, width), lanes) as offset:
                own = sums + i * (PLANES * width) + offset
                square = [b.load(own + plane * width, lanes) for plane in range(PLANES)]
                pixels = _both_ways(lambda p, q, r, s: [p + q + r, q - r - s], square)
                for number, pixel in enumerate(pixels):
                    b.store(corners + number * lanes, pixel)
                is_finite = abs(pixels[0] + pixels[1] + (pixels[2] + pixels[3])) < math.inf
                column = panel * width + offset
                with b.when(~b.reduce("and", is_finite)):
                    _sum_directly(b, patch, weights, column, corners)

                is_ragged = layer.outputs % lanes
                mask = b.first_lanes(layer.outputs - column, lanes) if is_ragged else None
                for corner in b.turns(4, unrolled=epilogue.cost <= CHEAP_EPILOGUE):
                    patch.store(
                        store, b.load(corners + corner * lanes, lanes), corner, column, mask
                    )


def _slab(
    b: Builder,
    layer: _WinogradLayer,
    weights: Weights,
    planes: Register,
    panel: Register,
    input: Register,
    tiles: Register,
) -> tuple[Register, Register, Pacing]:
    """The transformed weights from `input` on, and what to prefetch while they are used."""
    filters, inputs, element = layer.filters, layer.inputs, weights.element
    width, count = filters.width, b.minimum(inputs - input, layer.slab)
    stride = plane_stride(layer.slab, width, b.target.lanes(element))
    if not layer.transforms:
        own = planes + panel * (PLANES * stride)
        return own, own + stride, Pacing(b, PLANES * stride * element.size, count, PLANES * tiles)
    column, is_last = panel * width, input + count == inputs
    source = filters.at(weights, inputs, column, input)
    filters.transform(b, source, inputs, count, layer.outputs - column, planes, stride)
    next_column = b.select(column + width < layer.outputs, column + width, 0)
    following = filters.at(
        weights, inputs, b.select(is_last, next_column, column), b.select(is_last, 0, input + count)
    )
    taps = 1 if filters.is_channels_last else TAPS
    rows = weights.bytes(layer.slab * taps), weights.bytes(inputs * taps)
    size = weights.bytes(layer.slab * TAPS * width)
    return planes, following.address(), Pacing(b, size, count, PLANES * tiles, rows)


def _transform_input(b: Builder, patch: _Patch, to: Register, stride: Register) -> None:
    """Into [slab, plane, patch, input], where planes lie `stride` apart."""
    assert to.type.pointee is not None
    inputs, run, lanes = patch.layer.inputs, patch.layer.slab, b.target.lanes(to.type.pointee)
    sources = [patch.source(*place) for place in itertools.product(range(4), repeat=2)]
    with b.loop(0, inputs, lanes) as channel:
        mask = b.first_lanes(inputs - channel, lanes) if inputs % lanes else None
        square = [b.load(source + channel, lanes, mask) for source in sources]
        slab, within = unravel(channel, [run]) if run < inputs else (0, channel)
        address = to + (slab * PLANES * stride + within)
        for vector in _both_ways(lambda p, q, r, s: [p - r, q + r, r - q, q - s], square):
            b.store(address, vector)
            address += stride


def _both_ways(transform: Callable[..., list[Register]], square: list[Register]) -> list[Register]:
    """Apply a transform of four values down the columns of a 4×4 square, then along the rows."""
    columns = [transform(*square[column::4]) for column in range(4)]
    return [value for row in zip(*columns) for value in transform(*row)]


def _sum_directly(
    b: Builder, patch: _Patch, weights: Weights, column: Register, corners: Register
) -> None:
    layer, lanes = patch.layer, b.target.lanes(weights.element)
    taps, outputs = b.stack(weights.element, TAPS * lanes * lanes), layer.outputs - column
    with b.loop(0, layer.inputs, lanes) as first:
        source = layer.filters.at(weights, layer.inputs, column, first)
        count = b.minimum(layer.inputs - first, lanes)
        layer.filters.pack_taps(b, source, layer.inputs, count, b.minimum(outputs, lanes), taps)
        with b.loop(TAPS) as tap:
            rows = [patch.source(tap // 3 + i // 2, tap % 3 + i % 2) + first for i in range(4)]
            sums = Sums(corners, lanes, first + tap > 0)
            multiply(b, rows, taps + tap * (lanes * lanes), lanes, [Axis(count, 1, lanes)], sums)

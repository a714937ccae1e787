"""3×3 convolution by Winograd's F(2×2, 3×3): 16 products for four pixels instead of 36.

Its transforms only add and halve, and a pixel still depends on nothing outside its window, so its
error is about that of the direct sum. Larger patches would save more, but keep neither property.
Transforms turn an infinity into NaN, so a patch that is not finite is summed again directly.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch

from eagertrace.graph.codegen.cpu.axes import Axis, ceil_div, unravel
from eagertrace.graph.codegen.cpu.microkernel import (
    CHEAP_EPILOGUE,
    Sums,
    element_type,
    multiply,
    prefetch_pace,
    tile_height,
    tile_width,
)
from eagertrace.graph.codegen.cpu.packing import packed_weight, part
from eagertrace.graph.codegen.cpu.window import Span
from eagertrace.graph.codegen.kernel import Epilogue, Kernel, KernelCall, Planner, Store
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import Index, Register
from eagertrace.graph.ir import nodes
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.weights.derived import recipe
from eagertrace.graph.weights.snapshots import is_plain

_PLANES, _TAPS = 16, 9
# With fewer, the transforms, or reading the larger weights, cost as much as is saved.
_FEWEST_CHANNELS, _FEWEST_PATCHES = 32, 24
# Patches in a block. A longer one is worth its room only if it saves fetching the weights again.
_SHORTEST_BLOCK, _USUAL_BLOCK, _LONGEST_BLOCK = 16, 30, 60
# The transformed weights are memory on top of the one packed copy.
_MOST_BYTES_IN_A_GRAPH = 64 << 20
_spent: weakref.WeakKeyDictionary[Graph, int] = weakref.WeakKeyDictionary()


class _WinogradLayer(NamedTuple):
    dtype: torch.dtype
    spans: tuple[Span, ...]
    inputs: int
    outputs: int
    width: int
    height: int

    @property
    def patch_stride(self) -> int:
        """The odd cache line keeps the rows of a tile in different cache sets."""
        return _PLANES * self.inputs + 64 // self.dtype.itemsize


def _patches(input: nodes.Value, spans: tuple[Span, ...]) -> int:
    return int(input.shape[0]) * math.prod(ceil_div(span.outputs, 2) for span in spans)


def _extra_bytes(weight: nodes.Value) -> int:
    return int(_PLANES * weight.shape[0] * weight.shape[1] * weight.dtype.itemsize)


def winograd_pays(
    plan: Planner, input: nodes.Value, weight: nodes.Value, spans: tuple[Span, ...]
) -> bool:
    return (
        [(span.kernel, span.stride, span.dilation) for span in spans] == [(3, 1, 1)] * 2
        and input.shape[1] == weight.shape[1]
        and min(weight.shape[:2]) >= _FEWEST_CHANNELS
        and min(span.outputs for span in spans) >= 4
        and _patches(input, spans) >= _FEWEST_PATCHES
        and _spent.get(input.graph, 0) + _extra_bytes(weight) <= _MOST_BYTES_IN_A_GRAPH
        and recipe(weight, is_plain) is not None
    )


def add_winograd(plan: Planner, node: nodes.Node, spans: tuple[Span, ...]) -> None:
    input, weight, dtype = node.args["input"], node.args["weight"], node.output.dtype
    _spent[input.graph] = _spent.get(input.graph, 0) + _extra_bytes(weight)
    target, element = jit.target(), element_type(dtype.itemsize)
    (outputs, inputs), patches = weight.shape[:2], _patches(input, spans)
    width = tile_width(target, element, outputs)
    wanted = _LONGEST_BLOCK if _extra_bytes(weight) > target.cache_bytes else _USUAL_BLOCK
    fitting = target.cache_bytes * 2 // 3 // (_PLANES * inputs * dtype.itemsize)
    longest = max(min(fitting, wanted), _SHORTEST_BLOCK)
    length = ceil_div(patches, ceil_div(patches, longest))
    tallest = tile_height(target, element, width)
    height = min(range(tallest, tallest - 3, -1), key=lambda rows: ceil_div(length, rows) * rows)
    length = ceil_div(length, height) * height
    layer = _WinogradLayer(dtype, spans, inputs, outputs, width, height)

    images = plan.read_dense(input, (0, 2, 3, 1))
    weights = [plan.derive(_panels, weight, width=width, transform=t) for t in (True, False)]
    sizes = (layer.patch_stride, _PLANES * width)
    scratch = [plan.scratch(dtype, length * size, per_thread=True) for size in sizes]
    result = plan.result(node.output, (0, 2, 3, 1), node.args["bias"])
    plan.step(
        Kernel(_emit, (layer, result.epilogue)),
        [images, *weights, *scratch, patches, length, *result.arguments],
        patches * _PLANES * inputs * outputs // target.lanes(element),
    )


def _panels(weight: torch.Tensor, width: int, transform: bool) -> torch.Tensor:
    """[panel, plane or tap, input, width]."""
    outputs, inputs = weight.shape[:2]
    planes = weight.permute(2, 3, 0, 1).contiguous()
    for dim in (0, 1) if transform else ():
        first, middle, last = planes.unbind(dim)
        ends = first + last
        planes = torch.stack([first, (ends + middle) / 2, (ends - middle) / 2, last], dim)
    axes = ((len(planes) ** 2, outputs * inputs), (inputs, 1), (outputs, inputs))
    return packed_weight(planes, 0, axes, 0, width)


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
        is_even = rows.outputs % 2 == columns.outputs % 2 == 0
        with vector.builder.when(is_even or (y < rows.outputs) & (x < columns.outputs)):
            store(vector, (self.image * rows.outputs + y) * columns.outputs + x, column, mask)


def _emit(b: Builder, call: KernelCall, layer: _WinogradLayer, epilogue: Epilogue) -> None:
    images, weights, direct, transformed, sums = (call.pointer(layer.dtype) for _ in range(5))
    patches, length, store = call.integer(), call.integer(), epilogue.bind(b, call)
    inputs, width, height = layer.inputs, layer.width, layer.height
    element = element_type(layer.dtype.itemsize)
    lanes, panels = b.target.lanes(element), ceil_div(layer.outputs, width)
    zeros, corners = b.stack(element, inputs + lanes), b.stack(element, 4 * lanes)
    with b.loop(0, inputs, lanes) as channel:
        b.store(zeros + channel, b.constant(0, element.vector(lanes)))

    start, stop = call.share(ceil_div(patches, length) * panels)
    with b.loop(start, stop) as unit:
        block, panel = unravel(unit, [panels])
        first = block * length
        count = b.minimum(patches - first, length)
        tiles = ceil_div(count, height)
        with b.when((unit == start) | (panel == 0)), b.loop(tiles * height) as i:
            patch = _Patch(layer, images, zeros, first + b.minimum(i, count - 1))
            _transform_input(b, patch, transformed + i * layer.patch_stride)

        pace = prefetch_pace(b, width, tiles, element)
        with b.loop(_PLANES) as plane, b.loop(tiles) as tile:
            slab = weights + (panel * _PLANES + plane) * (inputs * width)
            top = transformed + tile * (height * layer.patch_stride) + plane * inputs
            rows = [top + i * layer.patch_stride for i in range(height)]
            ahead = (slab + inputs * (width + tile * pace), pace)
            to = Sums(sums + (tile * (height * _PLANES) + plane) * width, _PLANES * width)
            multiply(b, rows, slab, width, [Axis(inputs, 1, width)], to, ahead)

        with b.loop(count) as i:
            patch = _Patch(layer, images, zeros, first + i)
            with b.loop(0, part(b, layer.outputs, panel * width, width), lanes) as offset:
                planes = sums + i * (_PLANES * width) + offset
                square = [b.load(planes + plane * width, lanes) for plane in range(_PLANES)]
                pixels = _both_ways(lambda p, q, r, s: [p + q + r, q - r - s], square)
                for number, pixel in enumerate(pixels):
                    b.store(corners + number * lanes, pixel)
                is_finite = abs(pixels[0] + pixels[1] + (pixels[2] + pixels[3])) < math.inf
                with b.when(~b.reduce("and", is_finite)):
                    taps = direct + panel * (_TAPS * inputs * width) + offset
                    _sum_directly(b, patch, taps, corners, lanes)

                column = panel * width + offset
                is_ragged = layer.outputs % lanes
                mask = b.first_lanes(layer.outputs - column, lanes) if is_ragged else None
                for corner in b.turns(4, unrolled=epilogue.cost <= CHEAP_EPILOGUE):
                    patch.store(
                        store, b.load(corners + corner * lanes, lanes), corner, column, mask
                    )


def _transform_input(b: Builder, patch: _Patch, to: Register) -> None:
    inputs, lanes = patch.layer.inputs, b.target.vector_bytes // patch.layer.dtype.itemsize
    sources = [patch.source(*place) for place in itertools.product(range(4), repeat=2)]
    with b.loop(0, inputs, lanes) as channel:
        mask = b.first_lanes(inputs - channel, lanes) if inputs % lanes else None
        square = [b.load(source + channel, lanes, mask) for source in sources]
        planes = _both_ways(lambda p, q, r, s: [p - r, q + r, r - q, q - s], square)
        for plane, vector in enumerate(planes):
            b.store(to + channel + plane * inputs, vector, mask)


def _both_ways(transform: Callable[..., list[Register]], square: list[Register]) -> list[Register]:
    """Apply a transform of four values down the columns of a 4×4 square, then along the rows."""
    columns = [transform(*square[column::4]) for column in range(4)]
    return [value for row in zip(*columns) for value in transform(*row)]


def _sum_directly(b: Builder, patch: _Patch, taps: Register, corners: Register, lanes: int) -> None:
    inputs, width = patch.layer.inputs, patch.layer.width
    with b.loop(_TAPS) as tap:
        rows = [patch.source(tap // 3 + corner // 2, tap % 3 + corner % 2) for corner in range(4)]
        panel, depth = taps + tap * (inputs * width), [Axis(inputs, 1, width)]
        multiply(b, rows, panel, lanes, depth, Sums(corners, lanes, tap > 0))

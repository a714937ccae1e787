"""Winograd's transform of a 3×3 weight, from where it lies into panels: [plane, input, width]."""

from __future__ import annotations

from typing import Any, NamedTuple

from eagertrace.graph.codegen.cpu.axes import Axis, ceil_div, unravel
from eagertrace.graph.codegen.cpu.packing import Destination, Packer
from eagertrace.graph.codegen.cpu.shared import call_shared
from eagertrace.graph.codegen.cpu.weight_formats import WeightFormat, Weights
from eagertrace.graph.codegen.kernel import KernelCall
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import Index, Register

PLANES, TAPS = 16, 9


class Filters(NamedTuple):
    """How a dense weight lies."""

    format: WeightFormat
    is_channels_last: bool  # Then it is [output, tap, input], and otherwise [output, input, tap].
    is_ragged: bool  # Whether the inputs end within a vector.
    width: int

    def at(self, weights: Weights, inputs: Index, output: Index, input: Index) -> Weights:
        return weights + (output * inputs * TAPS + input * (1 if self.is_channels_last else TAPS))

    def pack_taps(
        self, b: Builder, source: Weights, inputs: Index, count: Index, outputs: Index, to: Register
    ) -> None:
        """Up to a vector's length of inputs and of outputs, as [tap, lanes, lanes]."""
        lanes, columns = b.target.lanes(source.element), Axis(outputs, right=inputs * TAPS)
        packer = Packer(self.format, "depth", self.is_ragged)
        if self.is_channels_last:
            with b.loop(TAPS) as tap:
                run, square = Axis(count, right=1), to + tap * (lanes * lanes)
                packer.pack(
                    b, source + tap * inputs, run, columns, Destination(square, lanes, lanes)
                )
        else:
            run = Axis(count * TAPS, right=1)
            squares = Destination(to, lanes, lanes, TAPS, lanes * lanes)
            packer._replace(has_taps=True).pack(b, source, run, columns, squares)

    def transform(
        self,
        b: Builder,
        source: Weights,
        inputs: Index,
        count: Index,
        outputs: Index,
        to: Register,
        plane_stride: Index,
    ) -> None:
        """`count` of all the `inputs`, for one panel that has so many `outputs` left."""
        call_shared(
            b,
            _emit_transform,
            self,
            [to, inputs, count, outputs, plane_stride, *source.arguments()],
        )


def _emit_transform(b: Builder, filters: Filters) -> None:
    to, inputs, count, outputs, plane_stride = b.arguments[:5]
    source, width = Weights.received(filters.format, b.arguments), filters.width
    lanes = b.target.lanes(source.element)
    taps = b.stack(source.element, TAPS * lanes * lanes)
    with b.loop(0, width, lanes) as column, b.loop(0, count, lanes) as first:
        output, size = b.minimum(column, outputs - 1), b.minimum(count - first, lanes)
        start = filters.at(source, inputs, output, first)
        filters.pack_taps(b, start, inputs, size, b.minimum(outputs - output, lanes), taps)
        with b.loop(size) as i:
            square = [
                b.load(taps + (i * lanes + tap * lanes * lanes), lanes) for tap in range(TAPS)
            ]
            columns = [_spread(*square[across::3]) for across in range(3)]
            planes = [value for row in zip(*columns) for value in _spread(*row)]
            address = to + ((first + i) * width + column)
            for vector in planes:
                b.store(address, vector)
                address += plane_stride


def _spread(first: Register, middle: Register, last: Register) -> list[Register]:
    b, half = first.builder, (first + last) * 0.5
    return [first, b.fma(middle, 0.5, half), b.fma(middle, -0.5, half), last]


def plane_stride(inputs: int, width: Any, lanes: int) -> Any:
    """The odd vector keeps the planes in different cache sets."""
    return inputs * width + lanes


def emit_whole_transform(b: Builder, call: KernelCall, filters: Filters) -> None:
    """A step that transforms every panel."""
    weights, to = Weights.take(filters.format, call), call.pointer(filters.format.dtype)
    inputs, outputs, stride = (call.integer() for _ in range(3))
    width, lanes = filters.width, b.target.lanes(weights.element)
    chunks = ceil_div(inputs, lanes)
    with b.loop(*call.share(ceil_div(outputs, width) * chunks)) as unit:
        panel, chunk = unravel(unit, [chunks])
        first, column = chunk * lanes, panel * width
        source, count = filters.at(weights, inputs, column, first), b.minimum(inputs - first, lanes)
        place = to + (panel * PLANES * stride + first * width)
        filters.transform(b, source, inputs, count, outputs - column, place, stride)

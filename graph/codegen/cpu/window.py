"""Slide a window over channels-last images, with channels in the lanes.

Pooling, and convolutions whose groups lie within one vector, differ only in how they fold the
taps of a window.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from eagertrace.graph.codegen.cpu.axes import (
    Axis,
    Gemm,
    ceil_div,
    is_fixed,
    pieces,
    quotient,
    unravel,
)
from eagertrace.graph.codegen.cpu.microkernel import CHEAP_EPILOGUE, element_type
from eagertrace.graph.codegen.cpu.node_checks import unsupported_variables
from eagertrace.graph.codegen.cpu.packing import in_panels
from eagertrace.graph.codegen.kernel import (
    Banding,
    Epilogue,
    Kernel,
    KernelCall,
    Operand,
    Planner,
    Reach,
    Result,
)
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import BOOL, Index, Local, Register
from eagertrace.ops.variables.expressions import varies

_MOST_PIXELS = 8
_WIDEST = 64
_Taps = list[list[tuple[int, int]]]  # For each output of a tile: (position in the tile, tap).


class Span(NamedTuple):
    """How a window moves along one dimension."""

    inputs: int
    outputs: int
    kernel: int
    stride: int
    padding: int
    dilation: int

    def position(self, output: Any, tap: Any) -> Any:
        return output * self.stride + (tap * self.dilation - self.padding)

    @property
    def overhang(self) -> int:
        """How far a convolution's last window may reach past the image."""
        if not is_fixed(self.inputs):
            return self.padding
        return self.position(self.outputs - 1, self.kernel - 1) + 1 - self.inputs


class Tap(NamedTuple):
    """One vector of channels under a window."""

    vector: Register
    channel: Register
    number: Index  # Among the taps of the window.
    pixel: Index  # Among the pixels of the image.


class Fold(NamedTuple):
    """What to make of each window. Its state is a few vectors."""

    start: Sequence[Register]
    steps: Sequence[Callable[[list[Register], Tap], list[Register]]]  # Each of them sees every tap.
    finish: Callable[
        [list[Register], Register, Register, Register | None], None
    ]  # state, row, channel, mask
    finish_cost: int


def unsupported_window(spans: Sequence[Span]) -> str | None:
    last = spans[-1]
    if reason := unsupported_variables(*(span[2:] for span in spans)):
        return reason
    if last.kernel > _WIDEST or last.padding > _WIDEST // 2 * last.stride:
        return "its window is too wide to unroll"
    return None


def window_work(images: Operand, spans: Sequence[Span]) -> tuple[int, int, int]:
    """The number of images, of channels, and of taps on whole vectors."""
    *batch, channels = images.shape[: -len(spans)]
    vectors = math.prod(batch) * ceil_div(
        channels * images.dtype.itemsize, jit.target().vector_bytes
    )
    return math.prod(batch), channels, vectors * math.prod(s.outputs * s.kernel for s in spans)


def window_flow(images: int, channels: int, spans: Sequence[Span]) -> Banding | None:
    """A part is one line of the result."""
    first, *others = spans
    extent = first.dilation * (first.kernel - 1) + 1
    if not others or first.padding >= extent or varies(images, spans):
        return None
    line = channels * math.prod(span.inputs for span in others)
    reach = Reach(line, first.inputs, first.outputs, first.stride, first.padding, extent)
    return Banding(images * first.outputs, channels * math.prod(s.outputs for s in others), reach)


def slide(
    b: Builder,
    call: KernelCall,
    source: Register,
    images: Register,
    spans: Sequence[Span],
    channels: int,
    fold: Fold,
) -> None:
    """Fold every window, in tiles of neighbours along the last dimension that share their loads."""
    *outer, last = spans
    lanes = fold.start[0].lanes
    room = max((b.target.registers - last.kernel - 2) // len(fold.start), 4)
    tiles = ceil_div(last.outputs, min(room, _MOST_PIXELS))
    length = ceil_div(last.outputs, tiles) if is_fixed(tiles) else min(room, _MOST_PIXELS)
    lines = [span.outputs for span in outer]
    with _shared_tiles(b, call, images * (math.prod(lines) * tiles), channels, lanes) as (
        unit,
        own,
    ):
        image, *line, tile = unravel(unit, [*lines, tiles])
        row = quotient(unit, tiles) * last.outputs + tile * length
        pixels = source + image * (math.prod(span.inputs for span in spans) * channels)
        start = tile * (length * last.stride)
        for taps, is_checked in _kinds_of_tile(b, last, tile, tiles, length):
            with b.loop(*own, lanes) as channel:
                mask = b.first_lanes(channels - channel, lanes) if channels % lanes else None
                states = [[b.variable(vector) for vector in fold.start] for _ in taps]
                with b.loop(math.prod(span.kernel for span in outer)) as run:
                    is_inside, pixel = _line_under(b, outer, line, run)
                    pixel = pixel * last.inputs + start
                    address = pixels + pixel * channels + channel
                    with b.when(is_inside):
                        for step, (x, visits) in itertools.product(fold.steps, _by_position(taps)):
                            with _on_image(b, last, start + x) if is_checked else nullcontext():
                                vector = b.load(address + x * channels, lanes, mask)
                                for output, tap in visits:
                                    seen = Tap(vector, channel, run * last.kernel + tap, pixel + x)
                                    _advance(states[output], step, seen)
                count = b.minimum(last.outputs - tile * length, length) if is_checked else None
                values = [[part.value for part in state] for state in states]
                _finish(b, fold, values, count, row, channel, mask)


@contextmanager
def _shared_tiles(
    b: Builder, call: KernelCall, tiles: Register, channels: int, lanes: int
) -> Iterator[tuple[Register, tuple[Register, Register]]]:
    """Loop over this thread's tiles, each with its channels: all, unless there are more threads."""
    cuts, vectors = (
        b.maximum(quotient(call.threads, b.maximum(tiles, 1)), 1),
        ceil_div(channels, lanes),
    )
    with pieces(b, *call.share(cuts * tiles), tiles, tiles) as (cut, first, count):
        start, stop = (quotient(n * vectors, cuts) * lanes for n in (cut, cut + 1))
        with b.loop(first, first + count) as tile:
            yield tile, (start, stop)


def _advance(state: list[Local], step: Callable[..., list[Register]], tap: Tap) -> None:
    for part, value in zip(state, step([part.value for part in state], tap)):
        part.value = value


def _on_image(b: Builder, span: Span, position: Register) -> AbstractContextManager[None]:
    return b.when((position >= 0) & (position < span.inputs))


def _kinds_of_tile(
    b: Builder, span: Span, tile: Register, tiles: Index, length: int
) -> Iterator[tuple[_Taps, bool]]:
    """Emit a branch for each kind. Gives its taps, and whether they have to be checked as it runs.

    Tiles at the edges get code of their own, which leaves out the taps on padding.
    """
    if isinstance(tiles, int) and is_fixed(span.inputs):
        stop = 0
        for taps, alike in itertools.groupby(_taps_inside(span, i, length) for i in range(tiles)):
            start, stop = stop, stop + len(list(alike))
            with b.when((tile >= start) & (tile < stop)):
                yield taps, False
        return
    first, last = tile * length, tile * length + (length - 1)
    fits = (span.position(first, 0) >= 0) & (span.position(last, span.kernel - 1) < span.inputs)
    every = [[(span.position(i, tap), tap) for tap in range(span.kernel)] for i in range(length)]
    for is_inside in b.branches(fits & (last < span.outputs)):
        yield every, not is_inside


def _by_position(taps: _Taps) -> list[tuple[int, list[tuple[int, int]]]]:
    """For each position in a tile, the outputs that take it, each with the number of its tap."""
    visits = collections.defaultdict(list)
    for output, own in enumerate(taps):
        for position, tap in own:
            visits[position].append((output, tap))
    return sorted(visits.items())


def _taps_inside(span: Span, tile: int, length: int) -> _Taps:
    first = tile * length
    return [
        [
            (span.position(output, tap), tap)
            for tap in range(span.kernel)
            if 0 <= span.position(first + output, tap) < span.inputs
        ]
        for output in range(min(length, span.outputs - first))
    ]


def _line_under(
    b: Builder, spans: Sequence[Span], outputs: Sequence[Register], run: Register
) -> tuple[Register, Register]:
    """Whether a run of taps lies on the image, and the number of its line there."""
    is_inside, line = b.constant(True, BOOL), b.value(0)
    for span, output, tap in zip(spans, outputs, unravel(run, [s.kernel for s in spans[1:]])):
        position = span.position(output, tap)
        is_inside &= (position >= 0) & (position < span.inputs)
        line = line * span.inputs + position
    return is_inside, line


def _finish(
    b: Builder,
    fold: Fold,
    states: list[list[Register]],
    count: Register | None,
    row: Register,
    channel: Register,
    mask: Register | None,
) -> None:
    """With a `count`, only so many of the states are those of real pixels."""
    if fold.finish_cost <= CHEAP_EPILOGUE and count is None:
        for i, state in enumerate(states):
            fold.finish(state, row + i, channel, mask)
        return
    parts = [b.stack(vector.type.scalar, len(states) * vector.lanes) for vector in fold.start]
    for i, state in enumerate(states):
        for part, vector in zip(parts, state):
            b.store(part + i * vector.lanes, vector)
    lanes = fold.start[0].lanes
    with b.loop(len(states) if count is None else count) as index:
        state = [b.load(part + index * lanes, lanes) for part in parts]
        fold.finish(state, row + index, channel, mask)


def add_narrow_groups(
    plan: Planner,
    images: Operand,
    weight: Operand,
    spans: tuple[Span, ...],
    members: int,
    result: Result,
) -> None:
    """A convolution with `members` inputs and as many outputs to a group: 1 if depthwise.

    The weight is contiguous.
    """
    count, channels, work = window_work(images, spans)
    lanes, taps = jit.target().vector_bytes // images.dtype.itemsize, math.prod(weight.shape[2:])
    depth, columns = Axis(members * taps, right=1), Axis(channels, right=members * taps)
    packed, _ = in_panels(
        plan, weight, Gemm((), (), (depth,), columns), _tap_stride(channels, lanes)
    )
    kernel = Kernel(_emit_groups, (images.dtype, spans, channels, members, result.epilogue))
    arguments = [images, packed.operand, count, *result.arguments]
    plan.step(kernel, arguments, (members + 1) * work, window_flow(count, channels, spans))


def _tap_stride(channels: int, lanes: int) -> int:
    """The odd vector keeps the taps of a channel in different cache sets."""
    return (ceil_div(channels, lanes) + 1) * lanes


def _emit_groups(
    b: Builder,
    call: KernelCall,
    dtype: torch.dtype,
    spans: tuple[Span, ...],
    channels: int,
    members: int,
    epilogue: Epilogue,
) -> None:
    source, weights, images = call.pointer(dtype), call.pointer(dtype), call.integer()
    store, element = epilogue.bind(b, call), element_type(dtype.itemsize)
    lanes, taps = b.target.lanes(element), math.prod(span.kernel for span in spans)
    stride = _tap_stride(channels, lanes)

    def step(member: int, state: list[Register], tap: Tap) -> list[Register]:
        """Spread one input of each group over the lanes of that group's outputs."""
        spread = b.shuffle(tap.vector, [lane - lane % members + member for lane in range(lanes)])
        address = weights + tap.channel + (member * taps + tap.number) * stride
        return [b.fma(spread, b.load(address, lanes), state[0])]

    steps = [functools.partial(step, member) for member in range(members)]
    zero = b.constant(0, element.vector(lanes))
    fold = Fold([zero], steps, lambda state, *place: store(state[0], *place), epilogue.cost)
    slide(b, call, source, images, spans, channels, fold)

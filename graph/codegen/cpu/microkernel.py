"""The microkernel on panels: a tile of a few rows by a few vectors of columns, all in registers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from eagertrace.graph.codegen.cpu.axes import Axis, ceil_div, walk
from eagertrace.graph.codegen.cpu.int8_dot import add_products
from eagertrace.graph.codegen.cpu.prefetching import Pattern, Prefetch
from eagertrace.graph.codegen.cpu.shared import call_shared
from eagertrace.graph.codegen.cpu.weight_formats import WeightFormat, Weights
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import BOOL, F32, F64, I64, Index, Register, Type

# Above this cost, an epilogue is emitted once in a loop, to keep compilation short.
CHEAP_EPILOGUE = 15
# Every row needs an address register.
_MOST_ROWS = 8
_LONGEST_UNROLLED = 8
# A tile with fewer sums waits for each one's last product, unless it keeps several copies of them.
_SUMS_IN_FLIGHT = 8
# Time for a column in a tile this many vectors wide. Narrow tiles load more for each product.
_COST = {4: 1.0, 3: 1.01, 2: 1.04, 1: 1.3}


def element_type(size: int) -> Type:
    return F32 if size == 4 else F64


def tile_width(target: jit.Target, element: Type, columns: int) -> int:
    """Columns in a panel."""
    lanes = target.lanes(element)
    vectors = min(
        range(1, target.registers // 8 + 1),
        key=lambda count: ceil_div(columns, count * lanes) * count * _COST[count],
    )
    return vectors * lanes


def tile_height(target: jit.Target, element: Type, width: int) -> int:
    """The most rows whose sums fit in registers beside one row of the panel and one factor."""
    vectors = width // target.lanes(element)
    return min((target.registers - vectors - 1) // vectors, _MOST_ROWS)


class Sums(NamedTuple):
    """Where a tile goes in memory."""

    start: Register
    stride: Index  # From one row to the next.
    are_partial: Register | bool = False  # Then the tile is added to what is there.


class Unpacked(NamedTuple):
    """Where a panel is still to be read from. The tile fills the panel as it goes."""

    start: Weights
    stride: Index  # From one step of the depth to the next.


class _Microkernel(NamedTuple):
    height: int
    width: int
    depth: tuple[Axis, ...]  # None stands for a number that is an argument.
    prefetch: Pattern | None
    unpacked: WeightFormat | None


def multiply(
    b: Builder,
    rows: Sequence[Register],
    panel: Register,
    width: int,
    depth: Sequence[Axis],
    sums: Sums,
    ahead: Prefetch | None = None,
    unpacked: Unpacked | None = None,
) -> None:
    """For each row and each column of the panel, store the sum of their products over `depth`."""
    depth = [depth[0]._replace(size=b.value(depth[0].size)), *depth[1:]]
    fixed = tuple(Axis(*(n if isinstance(n, int) else None for n in axis[:3])) for axis in depth)
    format = unpacked.start.format if unpacked else None
    shape = _Microkernel(len(rows), width, fixed, ahead.pattern if ahead else None, format)
    arguments = [*rows, panel, sums.start, sums.stride, b.value(sums.are_partial, BOOL).to(I64)]
    arguments += [n for axis in depth for n in axis[:3] if not isinstance(n, int)]
    arguments += ahead.arguments() if ahead else []
    arguments += [unpacked.stride, *unpacked.start.arguments()] if unpacked else []
    call_shared(b, _emit, shape, arguments)


def _emit(b: Builder, shape: _Microkernel) -> None:
    arguments = iter(b.arguments)
    *rows, panel, sums, stride, adds = itertools.islice(arguments, shape.height + 4)
    depth = [Axis(*(next(arguments) if n is None else n for n in axis)) for axis in shape.depth]
    ahead = Prefetch.received(shape.prefetch, arguments) if shape.prefetch else None
    unpacked = None
    if shape.unpacked:
        unpacked = Unpacked(Weights.received(shape.unpacked, b.arguments), next(arguments))
    lines = multiply_in_registers(b, rows, panel, shape.width, depth, ahead, unpacked)
    starts, lanes = [sums + row * stride for row in range(len(rows))], lines[0][0].lanes
    for is_added in b.branches(adds != 0):
        for start, line in zip(starts, lines):
            for number, result in enumerate(line):
                address = start + number * lanes
                b.store(address, result + b.load(address, lanes) if is_added else result)


@contextmanager
def _in_periods(
    b: Builder, depth: Sequence[Axis], period: int, prefetch: Callable[[], None]
) -> Iterator[Axis]:
    *outer, inner = depth
    with walk(b, outer) as at, b.loop(0, inner.size, period) as first:
        prefetch()
        steps = b.loop(first, b.minimum(first + period, inner.size)) if period > 1 else None
        with steps or nullcontext(first) as step:
            yield Axis(1, at.left + step * inner.left, at.right + step * inner.right)


def multiply_in_registers(
    b: Builder,
    rows: Sequence[Register],
    panel: Register,
    width: int,
    depth: Sequence[Axis],
    ahead: Prefetch | None,
    unpacked: Unpacked | None = None,
) -> list[list[Register]]:
    """Emit the loops of `multiply` here, and give the vectors of each row."""
    element = panel.type.pointee
    assert element is not None
    prefetch = ahead.stepper(b) if ahead else lambda: None
    lanes = b.target.lanes(element)
    columns, zero = range(0, width, lanes), b.constant(0, element.vector(lanes))
    # A short innermost axis, such as a line of a window, is not worth a loop.
    *outer, inner = depth
    is_short = outer and isinstance(inner.size, int) and inner.size <= _LONGEST_UNROLLED
    steps = inner.size if is_short else 1
    count = len(rows) * len(columns)
    accumulate = Builder.fma if element.kind == "float" else add_products
    copies = [
        [b.variable(zero) for _ in range(count)]
        for _ in range(max(min(_SUMS_IN_FLIGHT // count, steps), 1))
    ]
    source = b.variable(0)
    period = ahead.pattern.period if ahead else 1
    with walk(b, outer) if is_short else _in_periods(b, depth, period, prefetch) as at:
        for step in range(steps):
            if is_short and step % period == 0:
                prefetch()
            line, totals = panel + at.right + step * inner.right, iter(copies[step % len(copies)])
            if unpacked:
                vectors = [(unpacked.start + source.value + first).load(lanes) for first in columns]
                source.value += unpacked.stride
                for first, vector in zip(columns, vectors):
                    b.store(line + first, vector)
            else:
                vectors = [b.load(line + first, lanes) for first in columns]
            for row in rows:
                factor = b.splat((row + at.left)[step * inner.left], lanes)
                for vector, total in zip(vectors, totals):
                    total.value = accumulate(b, factor, vector, total.value)
    results = [sum((part.value for part in parts[1:]), parts[0].value) for parts in zip(*copies)]
    return [results[first : first + len(columns)] for first in range(0, count, len(columns))]

"""How the tiles that use one slab fetch the next between them, a little with each step.

They ask for its lines in the order of their addresses, which memory serves fastest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from eagertrace.graph.codegen.cpu.axes import ceil_div
from eagertrace.graph.codegen.cpu.weight_formats import CACHE_LINE
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import I8, Index, Register, pointer

# Long runs of memory for a core to read at once. Four give 1.7 times as much as one, and eight no
# more.
STREAMS = 4
STREAM_AHEAD = 1024  # Bytes. A loop with much arithmetic prefetches this far along each.
STREAMED = 256 << 10  # Bytes. A larger weight is taken to come from memory.
_LONGEST_PERIOD = 8
_FRACTION = 32  # Bits after the point, in the number of a row.


class Pattern(NamedTuple):
    """What shapes the code."""

    has_gaps: bool
    requests: int  # In each step, for consecutive lines.
    level: int  # Of the cache.
    period: int = 1  # Only every so many steps make requests.


class Prefetch(NamedTuple):
    """One tile's share of a slab, in bytes."""

    pattern: Pattern
    start: Register
    pace: Index  # For each step.
    row: Index = 0
    row_pace: Index = 0
    gap: Index = 0  # Between the end of a row and the start of the next.

    def arguments(self) -> list[Index]:
        gaps = [self.row, self.row_pace, self.gap] if self.pattern.has_gaps else []
        return [self.start, self.pace, *gaps]

    def unless(self, condition: Register, other: Prefetch) -> Prefetch:
        """Then it is the other's lines, in the same pattern."""
        pairs = zip(other.arguments(), self.arguments())
        return Prefetch(self.pattern, *(condition.builder.select(condition, *x) for x in pairs))

    @staticmethod
    def received(pattern: Pattern, arguments: Iterator[Register]) -> Prefetch:
        start, *numbers = (next(arguments) for _ in range(5 if pattern.has_gaps else 2))
        return Prefetch(pattern, start, *numbers)

    def stepper(self, b: Builder) -> Callable[[], None]:
        """Call what it gives once in each period of a loop."""
        has_gaps, requests, level, period = self.pattern
        pace, row_pace = self.pace * period, self.row_pace * period
        cursor, row = b.variable(self.start), b.variable(self.row)

        def step() -> None:
            address = cursor.value
            if has_gaps:
                address += (row.value >> _FRACTION) * self.gap
                row.value += row_pace
            for request in range(requests):
                b.prefetch(address + request * CACHE_LINE, level)
            cursor.value += pace

        return step


def period_for(step_bytes: int, tiles: int) -> int:
    """Asking for a line more than once costs a microkernel several percent."""
    return 1 << min(max(CACHE_LINE * tiles // step_bytes, 1), _LONGEST_PERIOD).bit_length() - 1


class Pacing:
    """The pace at which `tiles`, which each make `steps`, get through a slab of `size` bytes."""

    def __init__(
        self,
        b: Builder,
        size: Index,
        steps: Index,
        tiles: Index,
        rows: tuple[Index, Index] | None = None,
    ) -> None:
        """`rows` gives their length and their stride, unless the slab is all in one piece."""
        self._steps, self._rows = steps, rows
        self._pace = ceil_div(size, b.maximum(steps * tiles, 1))
        self._row_pace = self._pace * ceil_div(1 << _FRACTION, rows[0]) if rows else 0

    def share(
        self, slab: Register, tile: Index, requests: int = 1, level: int = 2, period: int = 1
    ) -> Prefetch:
        b, done = slab.builder, tile * self._steps
        pattern = Pattern(self._rows is not None, requests, level, period)
        start = slab.to(pointer(I8)) + done * self._pace
        if self._rows is None:
            return Prefetch(pattern, start, b.minimum(self._pace, requests * CACHE_LINE // period))
        length, stride = self._rows
        start += CACHE_LINE - 1  # A row may end within a line.
        row = done * self._row_pace
        return Prefetch(pattern, start, self._pace, row, self._row_pace, stride - length)

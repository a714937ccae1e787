"""The memory plan: where in the arena each buffer lies, for the steps from its first to its last.

Buffers take turns in blocks. Which block a buffer gets is the same for all sizes, and so is the
order of the blocks. So their offsets are sums of sizes, and it is known which buffers ever overlap.
"""

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from eagertrace.graph.codegen.loops.statements import Buffer
from eagertrace.ops.variables.expressions import Expr, hint, maximum, same, typical

ALIGNMENT = 64
_RECENT = 32  # Free blocks that are looked at. Those freed last are the likeliest to be in cache.
_MOST_WASTE = 4  # How many times as large as a buffer its block may be, or the other way round.


@dataclass(eq=False)
class ArenaBlock:
    size: Any  # In bytes.
    offset: Any = 0


def plan(touched: Sequence[Collection[Buffer]], start: int) -> tuple[dict[Buffer, ArenaBlock], Any]:
    """`touched` has the buffers of each step. Gives their blocks, and where the last block ends."""
    last = {buffer: number for number, buffers in enumerate(touched) for buffer in buffers}
    homes: dict[Buffer, ArenaBlock] = {}
    free: list[ArenaBlock] = []
    for number, buffers in enumerate(touched):
        for buffer in buffers:
            if buffer not in homes:
                homes[buffer] = _take(free, _bytes(buffer))
        free += [homes[buffer] for buffer in buffers if last[buffer] == number]
    end: Any = start
    for block in sorted(
        dict.fromkeys(homes.values()), key=lambda each: isinstance(each.size, Expr)
    ):
        block.offset, end = end, added(end, block.size)
    return homes, end


def added(a: Any, b: Any) -> Any:
    """A sum that is left as it is, so that a long run of them costs one addition each."""
    holder = a if isinstance(a, Expr) else b
    if not isinstance(holder, Expr) or same(a, 0) or same(b, 0):
        return a + b
    return holder.scope.applied(operator.add, (a, b), hint(a) + hint(b))


def _bytes(buffer: Buffer) -> Any:
    size = maximum(buffer.count, 1) * buffer.dtype.itemsize
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def _take(free: list[ArenaBlock], size: Any) -> ArenaBlock:
    """The free block that suits best, which grows if it has to, or else a new one."""
    wanted, recent = typical(size), free[: -_RECENT - 1 : -1]

    def misfit(block: ArenaBlock) -> float:
        has = typical(block.size)
        return max(has / wanted, wanted / has)

    exact = next((block for block in recent if same(block.size, size)), None)
    best = exact or min(recent, key=misfit, default=None)
    if best is None or misfit(best) > _MOST_WASTE:
        return ArenaBlock(size)
    del free[free.index(best, max(len(free) - _RECENT, 0))]
    best.size = maximum(best.size, size)
    return best

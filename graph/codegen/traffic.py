"""Count the wait for memory as work, in a program whose tensors cannot stay in cache.

A small step of such a program, like a narrow layer in decoding, takes far longer than its few
instructions suggest. So it repays more threads.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from eagertrace.graph.codegen.loops.statements import Buffer, Step
from eagertrace.graph.codegen.program import buffers_of
from eagertrace.ops.variables.expressions import typical

_CACHED = 16 << 20  # Bytes.
_BYTES_AN_INSTRUCTION = 4  # What a core gets from memory in the time of one.
_SLOWEST = 16  # As many instructions pass while a cache line comes.


def count_traffic(steps: Sequence[Step]) -> list[Step]:
    touched = [buffers_of(step) for step in steps]
    if _outside_bytes({buffer for buffers in touched for buffer in buffers}) <= _CACHED:
        return list(steps)
    return [_with_waits(step, _outside_bytes(buffers)) for step, buffers in zip(steps, touched)]


def _outside_bytes(buffers: Iterable[Buffer]) -> int:
    """The arena is left out, since it is used over and over."""
    return sum(typical(x.count) * x.dtype.itemsize for x in buffers if x.outlives_call)


def _with_waits(step: Step, size: int) -> Step:
    """The factor has a bound, since a step may touch only a small part of a tensor."""
    factor = min(size // _BYTES_AN_INSTRUCTION // max(typical(step.work), 1), _SLOWEST)
    return step._replace(work=step.work * factor) if factor > 1 else step

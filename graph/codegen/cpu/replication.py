"""Have every thread run a small step for itself, if all that it reads is there from the start.

A batch norm's gains are the usual case. On one thread, the step would take just as long. It would
also stand between two barriers, and its result would then have to travel to the other cores.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

from eagertrace.graph.codegen.loops.statements import Buffer, Step, Storage
from eagertrace.graph.codegen.loops.steps import FAILURE
from eagertrace.graph.codegen.program import WORK_PER_THREAD, buffers_of
from eagertrace.ops.variables.expressions import varies


def replicate_small_steps(steps: list[Step]) -> list[Step]:
    if any(step.writes is None for step in steps) or all(map(_is_small, steps)):
        return steps
    writers = collections.Counter(buffer for step in steps for buffer in _written(step))
    return [_replicated(step) if _can_replicate(step, writers) else step for step in steps]


def _is_small(step: Step) -> bool:
    return not varies(step.work) and step.work < 2 * WORK_PER_THREAD


def _written(step: Step) -> Sequence[Buffer]:
    targets = {buffer.alias or buffer for buffer in step.writes or ()}
    return [buffer for buffer in buffers_of(step) if buffer in targets or buffer is FAILURE]


def _can_replicate(step: Step, writers: collections.Counter[Buffer]) -> bool:
    if not _is_small(step) or step.is_replicated:
        return False
    written = _written(step)
    read = [buffer for buffer in buffers_of(step) if buffer not in written]
    return all(
        buffer.place is Storage.ARENA and buffer is not FAILURE and writers[buffer] == 1
        for buffer in written
    ) and all(buffer.place is Storage.INPUT and not writers[buffer] for buffer in read)


def _replicated(step: Step) -> Step:
    for buffer in _written(step):
        buffer.place = Storage.PRIVATE
    return step._replace(is_replicated=True)

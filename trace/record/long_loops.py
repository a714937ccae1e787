"""Gives up early on a long loop that reads a tensor's value on each turn, as generating text does.

Recording all its turns would take many times as long as the call, and later calls would seldom go
the same way. What its body calls is traced as parts instead.
"""

from __future__ import annotations

import dataclasses
import sys
import traceback

from eagertrace.tracing.record.tape import Tape, refuse
from eagertrace.tracing.sources import Line

LONG = 10_000  # Nodes, which take about three seconds to record.
FEWEST_TURNS = 3
LONG_TURN = 200  # Nodes. After a shorter turn, the Python between the parts would show.


@dataclasses.dataclass
class _Turns:
    """Since the last in which a line's loop met a new weight, as one over layers keeps doing."""

    first_node: int
    outside_tensors: int
    count: int = 0


class LongLoops:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._turns: dict[Line | None, _Turns] = {}
        self._shallowest = sys.maxsize  # Of the repeated reads. That one is nearest to the loop.

    def value_is_read(self) -> None:
        nodes, outside, line = len(self._tape.nodes), len(self._tape.outside), self._tape.source
        turns = self._turns.get(line)
        if turns is None or turns.outside_tensors != outside:
            self._turns[line] = _Turns(nodes, outside)
            return
        turns.count += 1
        depth = sum(1 for _ in traceback.walk_stack(sys._getframe()))
        self._shallowest = min(self._shallowest, depth)
        is_long = nodes - turns.first_node >= max(LONG, turns.count * LONG_TURN)
        if is_long and turns.count >= FEWEST_TURNS and depth == self._shallowest:
            refuse(
                "it is a long loop that reads a tensor's value on each turn",
                "What the loop calls is still traced. To skip this first attempt, trace just that.",
                line,
            )

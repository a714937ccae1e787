"""What a traced function tells its user: counters, warnings and the text of `explain()`."""

import collections
import warnings

from eagertrace.graph.ir.printer import amount, cell_name, location, printable, quoted
from eagertrace.ops.warning import TraceWarning
from eagertrace.tracing.sources import user_line
from eagertrace.tracing.watch.listener import Obstacle

MAX_EVENTS = 20
MAX_LISTED = 8  # Differences between two calls, or inputs, variables or conditions of a graph.


class TraceError(RuntimeError):
    """A function that has to be replayed cannot be."""


class Stats:
    """Live counters. Each call that returns adds one to exactly one of the first three.

    `part_replays` counts the replays of parts, within calls that count as `eager_calls`.
    """

    __slots__ = ("captures", "eager_calls", "part_replays", "replays")

    def __init__(self) -> None:
        self.captures = self.replays = self.eager_calls = self.part_replays = 0

    def __repr__(self) -> str:
        counts = f"captures={self.captures}, replays={self.replays}, eager_calls={self.eager_calls}"
        parts = f", part_replays={self.part_replays}" if self.part_replays else ""
        return f"Stats({counts}{parts})"

    def summary(self) -> str:
        return f"{self.captures} captured, {self.replays} replayed, {self.eager_calls} eager"


def message(name: str, obstacle: Obstacle, outcome: str = "runs eagerly") -> str:
    where = obstacle.where or user_line()
    lines = [f"{name} {outcome}, because {obstacle.reason}."]
    return "\n".join([*lines, *([f"  {quoted(where)}"] if where else []), obstacle.advice])


def some(items: list[str]) -> list[str]:
    more = len(items) - MAX_LISTED
    return items[:MAX_LISTED] + ([f"and {more} more"] if more > 0 else [])


class Reporter:
    """Warns for one traced function, and keeps the latest things that happened to it."""

    def __init__(self, name: str, strict: bool) -> None:
        self.name, self.strict = printable(name), strict
        self.events = collections.deque[str](maxlen=MAX_EVENTS)
        self.is_quiet = False  # Only `explain()` tells of it.
        self.reason = ""  # The latest warning,
        self.obstacle: Obstacle | None = None  # and what it was about.
        self._warned = collections.deque[object](maxlen=MAX_EVENTS)

    def tell(self, event: str) -> None:
        if event not in self.events:
            self.events.append(event)

    def traced_again(self, graphs: int, differences: list[str]) -> None:
        caller = user_line()
        call = f" for the call at {printable(location(caller))}" if caller else ""
        count = amount(graphs, "graph")
        listed = "".join(f"\n  {line}" for line in some(differences))
        self.tell(f"{self.name} was traced again{call}; it now has {count}.{listed}")

    def give_up(self, obstacle: Obstacle, outcome: str = "runs eagerly") -> None:
        """Warn, once for each cause, or raise if strict."""
        if self.strict:
            self.tell(message(self.name, obstacle, outcome))
            raise TraceError(message(self.name, obstacle, "cannot be replayed"))
        self.warn(obstacle, outcome)

    def warn(self, obstacle: Obstacle, outcome: str) -> None:
        cause = obstacle.where or obstacle.reason
        if cause not in self._warned:
            self._warned.append(cause)
            self.reason = text = message(self.name, obstacle, outcome)
            self.obstacle = obstacle
            self.tell(text)
            if self.is_quiet:
                return
            file, line = obstacle.where or user_line() or ("<unknown>", 0)
            warnings.warn_explicit(text, TraceWarning, cell_name(file) or file, line)

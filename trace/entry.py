"""One graph of a traced function, with the guards that say which calls it serves."""

from __future__ import annotations

import functools
from collections.abc import Hashable

from eagertrace.graph.autodiff.limits import Refusal
from eagertrace.graph.autodiff.with_gradients import Gradients
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node
from eagertrace.graph.ir.opening import opened, sizes_vary
from eagertrace.graph.ir.printer import location, printable
from eagertrace.graph.passes.pipeline import Passes, built_in, edit
from eagertrace.graph.runtime.plans import Options
from eagertrace.graph.runtime.replay import Replay
from eagertrace.ops.checks import CheckFailed, check, check_shape
from eagertrace.ops.private import system
from eagertrace.ops.sizes import check_size, size
from eagertrace.ops.variables.text import by_origins
from eagertrace.tracing.explain import Reporter
from eagertrace.tracing.record.joint import differentiate
from eagertrace.tracing.record.recording import Recording
from eagertrace.tracing.sources import Line
from eagertrace.tracing.watch.listener import BUG, Obstacle

LONG_SERVICE = 64  # Replays.
LONG_LOOP = 500  # Nodes.
REPEATS = 8  # Of the average op of a line, in a graph that is mostly a loop.


class PublicGraphs:
    """An entry's graph as users get it. One whose sizes vary is open, with names for them."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._open: dict[Graph, Graph] = {}

    @property
    def captured(self) -> Graph:
        return self._opened(self._replay.captured.lineage.unedited or self._replay.captured)

    @property
    def optimized(self) -> Graph:
        graph = self._opened(self._replay.graph)
        graph.lineage.origin = self._opened(self._replay.captured)
        if graph.is_open:
            graph.lineage.replayed = self._replay.graph
            graph.lineage.held_back = self._replay.graph.lineage.held_back
        return graph

    def _opened(self, graph: Graph) -> Graph:
        if graph not in self._open:
            self._open[graph] = opened(graph, checks_strides=True) if sizes_vary(graph) else graph
        return self._open[graph]


class Entry:
    """A call is `binding.replay(run, args, kwargs)`. `run` compiles the graph when it is due."""

    def __init__(
        self,
        recording: Recording,
        reporter: Reporter,
        passes: Passes,
        numbers: Hashable,
        lessons_used: int,
    ) -> None:
        self.binding, self.scope = recording.binding, recording.scope
        self.numbers = numbers  # The sizes and numbers of the recorded call.
        self.lessons_used = lessons_used  # How many things were known to vary in its recording.
        self.hits = self.failures = 0
        self.has_earned = False  # Whether its replays have paid for compiling it.
        self.failure: tuple[type, str] | None = None  # Of the latest replay that failed.
        self.failed_line: Line | None = None  # That of its check, if it is known.
        self._branches: set[Line] = set()  # Those that have turned a call away.
        self.reporter = reporter
        self.is_checkpointed = recording.saves is not None
        # A checkpoint's recomputation stops at the last tensor that it needs, before later effects.
        self.may_recompute = self.is_checkpointed and not recording.has_effects
        gradients = Gradients(
            recording.differentiable,
            functools.partial(differentiate, saves=recording.saves),
            self._slowed,
            recording.followed_by,
            self.is_checkpointed,
        )
        self.replay = Replay(
            edit(recording.graph, passes),
            Options(built_in(passes), self._failed, recording.unversioned),
            faulted=self._faulted,
            gradients=gradients if recording.differentiable or recording.saves else None,
            adapt=recording.casts.lifted if recording.casts else None,
        )
        self.public = PublicGraphs(self.replay)
        self.scope.close()
        self.run = recording.around(self.replay.run)

    @property
    def is_general(self) -> bool:
        """Whether it may serve other sizes and numbers than it was recorded with."""
        return bool(self.scope.variables)

    @property
    def checks(self) -> list[Node]:
        return [node for node in self.replay.captured if node.op.guards]

    @property
    def reads_floats(self) -> bool:
        """A float is seldom the same again."""
        return any(type(node.args.get("expected")) is float for node in self.checks)

    @property
    def may_have_met_other_values(self) -> bool:
        """Whether its latest replay may have failed over an integer or a size that could vary."""
        if self.failure is None or not issubclass(self.failure[0], CheckFailed):
            return False
        return any(
            node.op is check_shape or type(node.args.get("expected")) in (int, list)
            for node in self.checks
        )

    @system.cached_property
    def is_unrolled(self) -> bool:
        """Whether it is mostly one long loop."""
        nodes = self.replay.captured.nodes
        kinds = {(node.source, node.module, node.op) for node in nodes}
        return len(nodes) >= max(LONG_LOOP, len(kinds) * REPEATS)

    def mostly_misses(self, *, values_vary: bool) -> bool:
        """Whether calls tend to go another way, and no further recording would be more general."""
        condition = self.binding.failed_condition
        if self.failure is None:
            is_branch = condition is not None and (condition.pinned is not None or condition.line)
            return not self.hits and bool(is_branch)
        return self.failures > self.hits and (values_vary or not self.may_have_met_other_values)

    def new_branch(self) -> Obstacle | None:
        """A branch that the latest call took for the first time in long. It may never again."""
        condition = self.binding.failed_condition
        if self.hits < LONG_SERVICE or condition is None or condition.pinned is not None:
            return None
        if condition.line is None or condition.line in self._branches:
            return None
        self._branches.add(condition.line)
        reason = f"{by_origins(condition.test)} no longer held"
        return Obstacle(reason, "That case is recorded if it comes again.", condition.line)

    def why_it_failed(self) -> list[str]:
        """The error of the latest replay. Native code cannot tell which of its checks failed."""
        if self.failure is None:
            return []
        error, text = self.failure
        places = list(
            dict.fromkeys(printable(location(x.source)) for x in self._suspects() if x.source)
        )
        if not issubclass(error, CheckFailed) or not places:
            return [text]
        named = places if len(places) <= 3 else [*places[:3], "later"]
        return [f"{text} (read at {' or '.join(named)})"]

    def _suspects(self) -> list[Node]:
        """The checks that the latest failure may have come from."""
        text = self.failure[1] if self.failure else ""
        checks = [node for node in self.checks if node.source == self.failed_line] or self.checks
        return [node for node in checks if _is_named(node, text)] or checks

    def why_none_serves(self, differences: list[str]) -> Obstacle:
        """Graphs like this one have been recorded again and again, and never replayed."""
        latest = "; ".join(differences[:3])
        condition = self.binding.failed_condition
        first_line = next((node.source for node in self.replay.captured if node.source), None)
        if self.failure is None and condition is not None and condition.pinned is not None:
            reason = (
                f"it needs {by_origins(condition.pinned)} to be a constant, and that keeps changing"
            )
            advice = "Only arithmetic, comparisons, indices and tensor ops can take any value."
            return Obstacle(reason, advice, condition.line)
        if self.failure is None:
            line = condition.line if condition is not None else first_line
            return Obstacle("what it reads keeps changing", f"Most recently: {latest}.", line)
        if not issubclass(self.failure[0], CheckFailed) or not self.checks:
            reason = f"its replay raises {self.failure[0].__name__}"
            return Obstacle(reason, f"{latest}. {BUG}", first_line)
        suspect = self._suspects()[0]
        if suspect.op is check_shape or _checks_only_sizes(suspect, self.replay.captured):
            reason = "it needs a size that depends on values to be a constant"
            advice = "Keep the shape fixed, with torch.where or by multiplying with the mask."
        else:
            reason = "Python depends on a value from a tensor that differs on each call"
            advice = "Keep it a tensor, or use the number only in arithmetic."
        return Obstacle(reason, f"Most recently, {latest}. {advice}", suspect.source)

    def _failed(self, error: Exception) -> None:
        self.failures += 1
        self.failure = type(error), str(error)
        self.failed_line = error.source if isinstance(error, CheckFailed) else None

    def _slowed(self, refusal: Refusal) -> None:
        self.reporter.warn(Obstacle(*refusal), "replays at about eager's speed")

    def _faulted(self, error: Exception) -> None:
        obstacle = Obstacle(f"compiling it failed with {error!r}", BUG)
        self.reporter.give_up(obstacle, "is replayed as recorded")


def _checks_only_sizes(node: Node, graph: Graph) -> bool:
    """Whether it is a condition, and the numbers that the graph reads for it are all sizes."""
    late = {v for number in node.numbers for v in number.variables if v.stage}
    sizes = {each.output.defines for each in graph if each.op is size}
    return node.op is check_size and late <= sizes


def _is_named(node: Node, failure: str) -> bool:
    """Whether a failure's text fits this check."""
    _, expected = node.args.values()
    if node.op is check or node.op is check_shape:
        return f"was {expected!r:.60} when" in failure
    return isinstance(expected, str) and expected == failure

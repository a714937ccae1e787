"""Graph caches whose eager calls still replay what they call: that of the whole, and of a part."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.passes.pipeline import Passes
from eagertrace.ops.registry import VIEW
from eagertrace.tracing.cache import Bucket, GraphCache
from eagertrace.tracing.entry import Entry
from eagertrace.tracing.parts.registry import Parts
from eagertrace.tracing.parts.routing import PythonCall
from eagertrace.tracing.parts.survey import MIN_OPS
from eagertrace.tracing.record.recorder import Recorder
from eagertrace.tracing.sources import Line
from eagertrace.tracing.watch.listener import Obstacle
from eagertrace.tracing.watch.objects import is_model

FRUITLESS_CALLS = 16  # So many more eager calls than replays, and a part is left to Python.


class _WithParts(GraphCache):
    parts: Parts
    owner: int | None = None  # The id of the module or optimizer whose code it is.
    _python_calls = 0
    _next_survey = 1
    _surveyed = 0  # How often the parts had changed by the latest survey.

    def _eager(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.stats.eager_calls += 1
        is_due = self._is_survey_due()
        if not (is_due or self.parts.diverted):
            return self.function(*args, **kwargs)
        call = PythonCall(self.parts, self)
        try:
            call.start(surveys=is_due)
            return self.function(*args, **kwargs)
        finally:
            call.end()

    def _is_survey_due(self) -> bool:
        """They come ever more seldom, to find what only some calls run."""
        self._python_calls += 1
        if self._python_calls >= self._next_survey:
            self._next_survey = 4 * self._python_calls
        elif self._surveyed == self.parts.changes:
            return False
        self._surveyed = self.parts.changes
        return not self.story.strict

    def _record(self, recorder: Recorder) -> Any:
        """A function that is called just once, such as a training loop, gains in that very call."""
        if self.story.strict:
            return recorder.run()
        call = PythonCall(self.parts, self)
        recorder.on_step_aside = functools.partial(self._go_on_as_python, call, recorder)
        try:
            return recorder.run()
        finally:
            call.end()

    def _go_on_as_python(self, call: PythonCall, recorder: Recorder) -> None:
        obstacle = recorder.watch.obstacle
        if obstacle is not None and not obstacle.may_settle:
            self.parts.blame(obstacle.where or self._first_line(), self.owner)
        call.start(surveys=True)

    def _give_up(self, obstacle: Obstacle) -> None:
        super()._give_up(obstacle)
        self.parts.blame(obstacle.where or self._first_line(), self.owner)

    def _first_line(self) -> Line | None:
        """An obstacle with no line of its own is in the function that any decorators wrap."""
        target = self.function
        target = inspect.unwrap(target.forward if isinstance(target, nn.Module) else target)
        code = getattr(target, "__code__", None)
        return code and (code.co_filename, code.co_firstlineno)


class Whole(_WithParts):
    """The cache of what the user has traced."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        super().__init__(function, *args)
        self.parts = Parts(self.stats, functools.partial(Part, self.passes, self.graph_class))

    def _record(self, recorder: Recorder) -> Any:
        takers = getattr(self.function, "__self__", self.function), *recorder.arguments[0][:1]
        self.owner = next((id(each) for each in takers if is_model(type(each))), None)
        return super()._record(recorder)

    def sibling(self, function: Callable[..., Any]) -> Any:
        other: Any = super().sibling(function)
        other.parts = self.parts
        return other


class Part(_WithParts):
    """The cache of a function that the whole calls. A method has one for each of its models."""

    def __init__(
        self,
        passes: Passes,
        graph_class: type[Graph],
        parts: Parts,
        function: Callable[..., Any],
        owner: int | None,
    ) -> None:
        super().__init__(function, function.__qualname__, False, passes, None, graph_class)
        self.parts, self.owner = parts, owner
        self.story.is_quiet = True  # The whole has warned.
        self.sightings = 0
        self.is_left = False  # To Python.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        replays = self.stats.replays
        result = self.call(args, kwargs)
        self.parts.stats.part_replays += self.stats.replays != replays
        return result

    def leave(self) -> None:
        self.is_left, self.latest = True, None
        self._drop(self.entries)
        self.parts.left(self)

    def _eager(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.stats.eager_calls > self.stats.replays + FRUITLESS_CALLS:
            self.leave()
        return super()._eager(args, kwargs)

    def _keep(self, bucket: Bucket, entry: Entry, differences: list[str]) -> None:
        super()._keep(bucket, entry, differences)
        if not self.stats.replays and _work_in(entry.plan.captured) < MIN_OPS:
            self.leave()


def _work_in(graph: Graph) -> int:
    """How many tensors it computes."""
    nodes = [node for node in graph if node.op.kind is not VIEW and not node.op.on_sizes]
    return sum(max(len(node.written), bool(node.outputs)) for node in nodes)

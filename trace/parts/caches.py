"""Graph caches whose eager calls still replay what they call: that of the whole, and of a part."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, cast

from torch import nn

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.passes.pipeline import Passes
from eagertrace.ops.registry import VIEW
from eagertrace.ops.variables.expressions import hint
from eagertrace.tracing.cache import Bucket, GraphCache
from eagertrace.tracing.entry import Entry
from eagertrace.tracing.parts.callees import LONG_LIFE, LOSSES, Callee, Parts
from eagertrace.tracing.parts.routing import PythonCall, innermost
from eagertrace.tracing.parts.survey import MIN_OPS
from eagertrace.tracing.record.ignored import ignored
from eagertrace.tracing.record.long_loops import LongLoops
from eagertrace.tracing.record.recorder import Recorder
from eagertrace.tracing.sources import Line
from eagertrace.tracing.watch.listener import Obstacle
from eagertrace.tracing.watch.objects import is_model

# In small ops. With less work, a replay saves less than it costs to reach it.
MIN_WORK, MIN_WORK_UNDER_AUTOGRAD = 5, 18
SMALL_TENSOR = 8192  # Elements. An op on so many counts twice.
FRUITLESS_CALLS = 16  # So many more eager calls than replays, and a part is left to Python.


class _WithParts(GraphCache):
    parts: Parts
    owner: int | None = None  # The id of the module or optimizer whose code it is.
    _blamed: tuple[Line, ...] = ()
    _python_calls = 0
    _next_survey = 1
    _losses = 0  # The count of the parts' losses at the latest survey.

    def _eager(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.stats.eager_calls += 1
        is_due = self._is_survey_due()
        if not (is_due or self.parts.diverted):
            return self.function(*args, **kwargs)
        return PythonCall(self.parts, self).run(self.function, args, kwargs, is_due)

    def _recompute(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return PythonCall(self.parts, self).run(self.function, args, kwargs, surveys=False)

    def _pause(self, calls: int) -> None:
        self._skip, self.rest = (calls, 0) if self.parts.diverted else (0, calls)

    def _is_survey_due(self) -> bool:
        """They come ever more seldom, to find what only some calls run."""
        self._python_calls += 1
        if self._python_calls < self._next_survey and self._losses == self.parts.losses:
            return False
        self._next_survey, self._losses = 4 * self._python_calls, self.parts.losses
        return not self.reporter.strict

    def _record(self, recorder: Recorder) -> Any:
        """A function that is called just once, such as a training loop, gains in that very call."""
        if self.reporter.strict:
            return recorder.run()
        call = PythonCall(self.parts, self)
        recorder.long_loops = LongLoops(recorder.tape)
        recorder.on_step_aside = functools.partial(self._go_on_as_python, call, recorder)
        return call.run(recorder.run, (), {})

    def _go_on_as_python(self, call: PythonCall, recorder: Recorder) -> None:
        obstacle = recorder.watch.obstacle
        if obstacle is not None and not obstacle.may_settle:
            self._blame(obstacle)
        call.start(surveys=not self._python_calls)

    def _give_up(self, obstacle: Obstacle) -> None:
        super()._give_up(obstacle)
        self._blame(obstacle)

    def _blame(self, obstacle: Obstacle) -> None:
        line = obstacle.where or self._first_line()
        if line not in self._blamed:
            self._blamed, self._next_survey = (*self._blamed, line), 0
        self.parts.blamed[line] = self.owner

    def _first_line(self) -> Line:
        """An obstacle with no line of its own is in the function that any decorators wrap."""
        target = self.function
        target = inspect.unwrap(target.forward if isinstance(target, nn.Module) else target)
        code = getattr(target, "__code__", None)
        return (code.co_filename, code.co_firstlineno) if code else ("", 0)


class Whole(_WithParts):
    """The cache of what the user has traced."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        super().__init__(function, *args)
        make_part = functools.partial(Part, self.passes, self.graph_class)
        self.parts = Parts(self.stats, self.reporter, make_part)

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
        callee: Callee,
        owner: int | None,
    ) -> None:
        super().__init__(callee.plain, callee.name, False, passes, None, graph_class)
        self.parts, self.owner = parts, owner
        self.reporter.is_quiet = True  # The whole has warned.
        self.sightings = 0
        self.is_left = False  # To Python.
        self._dead_graphs = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        replays, caller = self.stats.replays, cast(PythonCall, innermost.call)
        try:
            caller.is_in_part = True
            result = self.call(args, kwargs)
        finally:
            caller.is_in_part = False
        self.parts.stats.part_replays += self.stats.replays != replays
        return result

    def leave(self) -> None:
        self.is_left, self.latest = True, None
        self._drop(self.entries)
        self.parts.left(self)

    def _eager(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        has_given_up = self._blamed and not self.stats.replays
        if has_given_up or self.stats.eager_calls > self.stats.replays + FRUITLESS_CALLS:
            self._next_survey = 0  # This call is the last that can find what it calls.
            self.leave()
        return super()._eager(args, kwargs)

    @ignored
    def _forget(self, entry: Entry, reference: object) -> None:
        """A model that was among its arguments has died. Some are made for each call."""
        super()._forget(entry, reference)
        self._dead_graphs += 1
        if self._dead_graphs >= LOSSES and self.stats.replays < LONG_LIFE * self._dead_graphs:
            self.parts.losses += not self.is_left
            self.leave()

    def _keep(self, bucket: Bucket, entry: Entry, differences: list[str]) -> None:
        super()._keep(bucket, entry, differences)
        if not self.stats.replays and _is_too_small(entry.replay.captured):
            self.leave()


def _is_too_small(graph: Graph) -> bool:
    """The Python around a module's `forward` takes as long as two small ops."""
    nodes = [node for node in graph if node.op.kind is not VIEW and not node.op.on_sizes]
    results = [value for node in nodes for value in (*node.outputs[:1], *node.written)]
    modules = sum(len(calls.results) for calls in graph.modules.values())
    work = len(results) + sum(len(node.written) for node in nodes) + 2 * modules
    work += sum(math.prod(map(hint, value.shape or ())) for value in results) // SMALL_TENSOR
    has_gradients = any(value.requires_grad for value in graph.outputs)
    return len(results) < MIN_OPS or work < (MIN_WORK_UNDER_AUTOGRAD if has_gradients else MIN_WORK)

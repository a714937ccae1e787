"""`trace` and `capture`, and what `trace` makes of a function."""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from eagertrace.graph.passes.pipeline import PASSES, Passes
from eagertrace.graph.passes.rules import Pass
from eagertrace.tracing import flags
from eagertrace.tracing.graph import Graph
from eagertrace.tracing.parts.caches import Whole
from eagertrace.tracing.record.recorder import Recorder
from eagertrace.tracing.record.recording import finish_or_raise
from eagertrace.tracing.reloading import follow_autoreload
from eagertrace.tracing.sizes.capturing import capture_with_named_sizes
from eagertrace.tracing.traced import Traced, tracing_of
from eagertrace.tracing.traced_module import traced_module
from eagertrace.tracing.watch.lessons import Lessons
from eagertrace.tracing.watch.named_sizes import Dynamic, check_form, check_parameters


def trace(
    target: Any = None,
    *,
    strict: bool = False,
    passes: Iterable[Pass] = PASSES,
    dynamic: Dynamic | None = None,
) -> Any:
    """Make a function, a method or a module faster, and otherwise the same.

    The first call runs eagerly and is recorded; later calls replay an optimised graph. What cannot
    be replayed runs eagerly with one `TraceWarning`, or raises `TraceError` if `strict`.
    `passes` takes `PASSES.adding(my_rule)`, `PASSES.without("fold_batch_norm")` or any list.
    Sizes that change are found out. `dynamic={"x": {1: "length"}}` has the first graph take any.
    """
    passes = Passes(passes)
    decorate = functools.partial(trace, strict=strict, passes=passes, dynamic=dynamic)
    if target is None:
        return decorate
    target = _plain(target)
    if isinstance(target, classmethod | staticmethod):
        return type(target)(decorate(target.__func__))
    if not callable(target):
        raise TypeError(f"trace takes a function or a module, not {type(target).__name__}.")
    if dynamic is not None:
        check_form(dynamic)
        check_parameters(dynamic, target)
    if isinstance(target, nn.Module):
        return traced_module(target, strict, passes, dynamic)
    return TracedFunction(target, strict, passes, dynamic)


def capture(
    target: Any,
    /,
    *args: Any,
    dynamic: Dynamic | None = None,
    **kwargs: Any,
) -> Graph:
    """Call a function or a module once, and return the graph of that call as it was recorded.

    `dynamic={"x": {0: "batch"}}` names the sizes that may vary. The function's Python then runs a
    few more times, on inputs of other sizes, and what those calls write is taken back.
    """
    target = _plain(target)
    if not callable(target):
        raise TypeError(f"capture takes a function or a module, not {type(target).__name__}.")
    if dynamic is not None and dynamic != {}:
        check_form(dynamic)
        return capture_with_named_sizes(Graph(_name_of(target)), (target, args, kwargs), dynamic)
    # Libraries then leave out short cuts that depend on values, such as for a mask of ones.
    with flags.EXPORTING.held(True):
        graph = Graph(_name_of(target))
        recorder = Recorder(graph, (target, args, kwargs), Lessons(), guards=False)
        recording = finish_or_raise(recorder, recorder.run(), "cannot be captured", standalone=True)
    recording.scope.close()
    return graph


class TracedFunction(Traced):
    def __init__(
        self, function: Callable[..., Any], strict: bool, passes: Passes, dynamic: Dynamic | None
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._cache = Whole(function, _name_of(function), strict, passes, dynamic, Graph)
        follow_autoreload(TracedFunction)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        binds = instance is not None and hasattr(type(self._cache.function), "__get__")
        is_bound = isinstance(self._cache.function, types.MethodType)
        return types.MethodType(self, instance) if binds and not is_bound else self

    def __reduce__(self) -> Any:
        """By name, as a function is pickled, if the name leads here; else the graphs are left."""
        name = getattr(self, "__qualname__", "")
        try:
            if operator.attrgetter(name)(sys.modules[self.__module__]) is self:
                return name
        except (AttributeError, KeyError):
            pass
        cache = self._cache
        return _retrace, (cache.function, cache.reporter.strict, cache.passes, cache.dynamic)


def _plain(target: Any) -> Any:
    tracing = tracing_of(target)
    return target if tracing is None else tracing._cache.function


def _retrace(target: Any, strict: bool, passes: Passes, dynamic: Dynamic | None = None) -> Any:
    return trace(target, strict=strict, passes=passes, dynamic=dynamic)


def _name_of(target: Any) -> str:
    name = None if isinstance(target, nn.Module) else getattr(target, "__name__", None)
    return name if isinstance(name, str) else type(target).__name__

"""`trace` and `capture`, and the objects that `trace` returns."""

from __future__ import annotations

import copy
import functools
import inspect
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.printer import location, printable
from eagertrace.graph.passes.pipeline import PASSES, Passes
from eagertrace.graph.passes.rules import Pass
from eagertrace.tracing import flags
from eagertrace.tracing.cache import Entry, GraphCache
from eagertrace.tracing.explain import Stats, TraceError, message
from eagertrace.tracing.guards.plan import Lessons
from eagertrace.tracing.record.recorder import Recorder
from eagertrace.tracing.record.recording import finish
from eagertrace.tracing.reloading import follow_autoreload


def trace(target: Any = None, *, strict: bool = False, passes: Iterable[Pass] = PASSES) -> Any:
    """Make a function, a method or a module faster, and otherwise the same.

    The first call runs eagerly and is recorded; later calls replay an optimised graph. What cannot
    be replayed runs eagerly with one `TraceWarning`, or raises `TraceError` if `strict`.
    `passes` takes `PASSES.adding(my_rule)`, `PASSES.without("fold_batch_norm")` or any list.
    """
    passes = Passes(passes)
    if target is None:
        return functools.partial(trace, strict=strict, passes=passes)
    if isinstance(target, Traced):
        target = target._cache.function
    if isinstance(target, nn.Module):
        return _traced_module(target, strict, passes)
    if isinstance(target, classmethod | staticmethod):
        return type(target)(trace(target.__func__, strict=strict, passes=passes))
    if not callable(target):
        raise TypeError(f"trace takes a function or a module, not {type(target).__name__}.")
    return TracedFunction(target, strict, passes)


def capture(
    target: Any,
    /,
    *args: Any,
    dynamic: Mapping[str, Mapping[int, str]] | None = None,
    **kwargs: Any,
) -> Graph:
    """Call a function or a module once, and return the graph of that call as it was recorded.

    `dynamic={"x": {0: "batch"}}` names the sizes that may vary. The function's Python then runs a
    few more times, on tensors without data.
    """
    if isinstance(target, Traced):
        target = target._cache.function
    if not callable(target):
        raise TypeError(f"capture takes a function or a module, not {type(target).__name__}.")
    if dynamic is not None and dynamic != {}:
        from eagertrace.tracing.sizes.capturing import capture_with_named_sizes

        return capture_with_named_sizes(_name_of(target), (target, args, kwargs), dynamic)
    # Libraries then leave out short cuts that depend on values, such as for a mask of ones.
    with flags.raised(flags.EXPORTING):
        recorder = Recorder(_name_of(target), (target, args, kwargs), Lessons(), guards=False)
        recording = finish(recorder, recorder.run(), standalone=True)
    if recording is None:
        assert recorder.watch.obstacle is not None
        raise TraceError(message(_name_of(target), recorder.watch.obstacle, "cannot be captured"))
    return recording.graph


class Traced:
    """What traced functions and traced modules have in common."""

    __slots__ = ()
    _cache: GraphCache

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._cache.call(args, kwargs)

    @property
    def stats(self) -> Stats:
        """Live counts of the calls that were captured, replayed and run eagerly."""
        return self._cache.stats

    @property
    def graph(self) -> Graph | None:
        """The optimised graph of the latest call that had one."""
        entry = self._cache.latest
        return None if entry is None else entry.plan.graph

    @property
    def captured(self) -> Graph | None:
        """That graph as it was recorded."""
        entry = self._cache.latest
        return None if entry is None else entry.plan.captured.unedited or entry.plan.captured

    def _repr_html_(self) -> str | None:
        """In a notebook, the picture of the latest graph."""
        return None if self.graph is None else self.graph._repr_html_()

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(repr(self if self.graph is None else self.graph))

    def explain(self) -> str:
        """Why it was traced again or ran eagerly, and what each pass did to the latest graph."""
        cache, stats = self._cache, self.stats
        code = getattr(inspect.unwrap(cache.function), "__code__", None)
        place = f" ({printable(location((code.co_filename, code.co_firstlineno)))})" if code else ""
        counts = f"{stats.captures} captured, {stats.replays} replayed, {stats.eager_calls} eager"
        parts = [f"{cache.story.name}{place}: {counts}.", *cache.story.events]
        if cache.latest is not None:
            parts.append(_about(cache.latest))
        return Text("\n".join(parts))


class Text(str):
    """A string that a REPL shows as it would print."""

    def __repr__(self) -> str:
        return str(self)


def _about(entry: Entry) -> str:
    before, after = len(entry.plan.captured.nodes), len(entry.plan.graph.nodes)
    lines = "".join(f"\n  {printable(line)}" for line in entry.plan.explain())
    return f"The latest graph has {before} nodes as recorded and {after} optimised.{lines}"


class TracedFunction(Traced):
    def __init__(self, function: Callable[..., Any], strict: bool, passes: Passes) -> None:
        functools.update_wrapper(self, function, updated=())
        self._cache = GraphCache(function, _name_of(function), strict, passes)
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
        return _retrace, (self._cache.function, *_options(self))

    def __repr__(self) -> str:
        return f"<traced {self._cache.story.name}>"


_module_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def _traced_module(module: nn.Module, strict: bool, passes: Passes) -> nn.Module:
    """An instance of a subclass with the very same `__dict__`, so that all state is shared."""
    cls = type(module)
    subclass = _module_classes.get(id(cls))
    if subclass is None:
        members = {
            "__slots__": ("_cache",),
            "__module__": cls.__module__,
            "__doc__": cls.__doc__,
            # `Sequential` makes its slices by calling its own class; those are plain modules.
            "__new__": lambda _, *args, **kwargs: cls(*args, **kwargs),
            "__reduce_ex__": lambda self, _: (
                _retrace,
                (self._cache.function, *_options(self)),
            ),
            "__deepcopy__": lambda self, memo: _retrace(
                copy.deepcopy(self._cache.function, memo), *_options(self)
            ),
        }
        subclass = _module_classes[id(cls)] = type(cls)(cls.__name__, (Traced, cls), members)  # type: ignore[misc]
    traced: Any = object.__new__(subclass)
    object.__setattr__(traced, "__dict__", module.__dict__)
    object.__setattr__(traced, "_cache", GraphCache(module, cls.__name__, strict, passes))
    return traced


def _options(traced: Traced) -> tuple[bool, Passes]:
    return traced._cache.story.strict, traced._cache.passes


def _retrace(target: Any, strict: bool, passes: Passes) -> Any:
    return trace(target, strict=strict, passes=passes)


def _name_of(target: Any) -> str:
    name = None if isinstance(target, nn.Module) else getattr(target, "__name__", None)
    return name if isinstance(name, str) else type(target).__name__

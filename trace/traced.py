"""What a traced function or module tells of itself: its counters, its graphs and its events."""

from __future__ import annotations

import inspect
import types
from typing import Any, cast

from eagertrace.graph.ir.printer import location, printable
from eagertrace.tracing.entry import Entry
from eagertrace.tracing.explain import Stats
from eagertrace.tracing.graph import Graph
from eagertrace.tracing.graph_report import about_graphs
from eagertrace.tracing.parts.caches import Whole
from eagertrace.tracing.parts.report import about_parts, parts_page

# A traced module's class keeps its `Traced` under this name, which no module has a use for.
TRACING = "__eagertrace__"


class Traced:
    """What traced functions and traced modules have in common."""

    _cache: Whole

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._cache.call(args, kwargs)

    @property
    def _latest(self) -> Entry | None:
        return self._cache.latest

    @property
    def _entries(self) -> list[Entry]:
        return self._cache.entries

    @property
    def stats(self) -> Stats:
        """Live counts of the calls that were captured, replayed and run eagerly."""
        return self._cache.stats

    @property
    def graph(self) -> Graph | None:
        """The optimised graph of the latest call that had one."""
        entry = self._latest
        return None if entry is None else cast(Graph, entry.public.optimized)

    @property
    def captured(self) -> Graph | None:
        """That graph as it was recorded."""
        entry = self._latest
        return None if entry is None else cast(Graph, entry.public.captured)

    @property
    def _shown(self) -> Any:
        """What a notebook shows: the parts that replay, or else the latest graph."""
        return parts_page(self._cache, self._cache.parts) or self.graph

    def __repr__(self) -> str:
        """IPython asks for `_repr_pretty_` only if no subclass has a `__repr__` of its own."""
        return f"<traced {self._cache.reporter.name}>"

    def _repr_html_(self) -> str | None:
        return None if (shown := self._shown) is None else shown._repr_html_()

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(repr(self._shown or self))

    def explain(self) -> str:
        """Why it was traced again or ran eagerly, and what each graph serves and is made of."""
        cache, stats = self._cache, self.stats
        code = getattr(inspect.unwrap(cache.function), "__code__", None)
        place = f" ({printable(location((code.co_filename, code.co_firstlineno)))})" if code else ""
        lines = [f"{cache.reporter.name}{place}: {stats.summary()}.", *cache.reporter.events]
        lines += about_graphs(self._entries, self._latest)
        return Text("\n".join([*lines, *about_parts(cache.parts)]))


class Text(str):
    """A string that a REPL shows as it would print."""

    def __repr__(self) -> str:
        return str(self)


def tracing_of(target: Any) -> Traced | None:
    """The `Traced` of what `trace` has returned, and None for anything else."""
    return target if isinstance(target, Traced) else getattr(type(target), TRACING, None)


def stats(traced: Any, /) -> Stats:
    """`traced.stats`, also for a module that has a `stats` of its own."""
    return _required(traced, "stats").stats


def explain(traced: Any, /) -> str:
    """`traced.explain()`, also for a module that has an `explain` of its own."""
    return _required(traced, "explain").explain()


def _required(target: Any, caller: str) -> Traced:
    found = tracing_of(target)
    if type(target) is types.MethodType:
        found = tracing_of(target.__func__) or tracing_of(target.__self__)
    if found is None:
        raise TypeError(
            f"{caller} takes what trace has returned, and this {type(target).__name__} is not "
            "traced. trace(model) leaves the model itself as it is."
        )
    return found

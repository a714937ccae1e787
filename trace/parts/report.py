"""What `explain()` and a notebook tell of the parts."""

import inspect
from collections.abc import Sequence
from typing import Any

from eagertrace.graph.ir.printer import amount, location, printable
from eagertrace.graph.view.parts import PartRow, PartsPage
from eagertrace.tracing.cache import GraphCache
from eagertrace.tracing.explain import Stats
from eagertrace.tracing.parts.callees import Callee, Parts

MAX_OBSTACLES = 8


def about_parts(parts: Parts) -> list[str]:
    """Those that replay, and what keeps others in Python. The small ones are not told of."""
    callees = [*parts.callees.values()]
    replayed = [line for callee in callees for line in _about(callee)]
    stories = [part.reporter for callee in callees for part in [*callee.parts.values()]]
    # Several functions, one inside the other, may have met the same obstacle.
    by_line = {
        reporter.reason.partition("\n")[2]: reporter.reason
        for reporter in stories
        if reporter.reason
    }
    reasons = [*by_line.values()]
    lines = [*replayed, *(line for text in reasons[:MAX_OBSTACLES] for line in text.splitlines())]
    if len(reasons) > MAX_OBSTACLES:
        lines.append(f"{amount(len(reasons) - MAX_OBSTACLES, 'further obstacle')} not shown.")
    heading = f"Its parts were replayed {amount(parts.stats.part_replays, 'time')}:"
    return [heading, *(f"  {line}" for line in lines)] if lines else []


def _about(callee: Callee) -> list[str]:
    traced = [x for x in [*callee.parts.values()] if x.stats.replays or x.latest is not None]
    total, code = Stats(), callee.named
    for name in Stats.__slots__:
        setattr(total, name, sum(getattr(part.stats, name) for part in traced))
    name = f"{callee.name} ({location((code.co_filename, code.co_firstlineno))})"
    models = f", of {len(traced)} objects" if len(traced) > 1 else ""
    return [f"{printable(name)}{models}: {total.summary()}."] if traced else []


def parts_page(whole: GraphCache, parts: Parts) -> PartsPage | None:
    """None unless some part has a graph. Those that are replayed most come first."""
    callees = [*parts.callees.values()]
    rows = [_row(each.name, each.named, [*each.parts.values()]) for each in callees]
    if all(row.graph is None for row in rows):
        return None
    rows = [row for row in rows if row.graph is not None or row.obstacle]
    function = inspect.unwrap(getattr(whole.function, "forward", whole.function))
    first = _row(whole.reporter.name, getattr(function, "__code__", None), [whole])
    return PartsPage([first, *sorted(rows, key=lambda row: -row.replays)])


def _row(name: str, code: Any, caches: Sequence[GraphCache]) -> PartRow:
    """A method has a cache for each of its objects."""
    place = location((code.co_filename, code.co_firstlineno)) if code else ""
    replays = sum(cache.stats.replays for cache in caches)
    eager_calls = sum(cache.stats.eager_calls for cache in caches)
    entry = next(filter(None, (cache.latest for cache in caches)), None)
    obstacle = next(filter(None, (cache.reporter.obstacle for cache in caches)), None)
    why = "" if obstacle is None else obstacle.reason
    if obstacle is not None and obstacle.where is not None:
        why += f" ({location(obstacle.where)})"
    graph = None if entry is None else entry.public.optimized
    return PartRow(name, place, replays, eager_calls, graph, why)

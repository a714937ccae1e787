"""What `explain()` tells of the parts."""

from eagertrace.graph.ir.printer import amount, location, printable
from eagertrace.tracing.explain import Stats
from eagertrace.tracing.parts.callees import Callee, Parts

MAX_OBSTACLES = 8


def about_parts(parts: Parts) -> list[str]:
    """Those that replay, and what keeps others in Python. The small ones are not told of."""
    callees = [*parts.callees.values()]
    replayed = [line for callee in callees for line in _about(callee)]
    stories = [part.story for callee in callees for part in [*callee.parts.values()]]
    # Several functions, one inside the other, may have met the same obstacle.
    by_line = {story.reason.partition("\n")[2]: story.reason for story in stories if story.reason}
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

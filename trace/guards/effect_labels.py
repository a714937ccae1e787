"""What a replay does besides running its graph, in words, for the graph's picture."""

import re
from collections.abc import Iterable, Iterator

from eagertrace.tracing.watch import output, places
from eagertrace.tracing.watch.deferred import Effect
from eagertrace.tracing.watch.notes import Notes
from eagertrace.tracing.watch.places import Place


def describe_effects(notes: Notes, stores: Iterable[Place]) -> list[str]:
    """In the order in which they happen."""
    draws = [f"draws {draw.variable.origin}" for draw in notes.variables.draws]
    put_off = map(_put_off, notes.deferred.effects)
    return list(dict.fromkeys([*draws, *_stores(stores), *put_off]))


def _stores(stores: Iterable[Place]) -> Iterator[str]:
    """One line for all that lie in one object."""
    families: dict[str, list[str]] = {}
    for place in stores:
        name = places.place_name(place.owner, place.reader, place.key)
        if place.reader is places.grad:
            families["gradients"] = ["the .grad of weights"]
        else:
            families.setdefault(re.split(r"[.\[]", name)[0], []).append(name)
    for first, *others in families.values():
        yield f"sets {first}" + (f" and {len(others)} more" if others else "")


def _put_off(effect: Effect) -> str:
    if effect.owner is not None:
        return f"calls {places.name_of(effect.owner)}.{effect.function.__name__}()"
    if effect.function is output.print_again:
        return "prints"
    if effect.function is output.log_again:
        return f"logs to {effect.args[0].name}"
    return "writes to a stream" if effect.args else "issues a warning"

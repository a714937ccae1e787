"""Rules for draws from `random` and NumPy. A replay draws again, and steps back if it fails."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

from eagertrace.tracing.watch import number_rules, places
from eagertrace.tracing.watch.listener import RAISED, Call
from eagertrace.tracing.watch.notes import Notes
from eagertrace.tracing.watch.objects import Refused, lookup, title
from eagertrace.tracing.watch.tracking import MAX_ITEMS, UNKNOWN
from eagertrace.tracing.watch.variables import Draw

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
# How many words these take from the generator depends on the words, so each counts as one draw.
_PYTHONS = """
    random getrandbits _randbelow randrange randint gauss normalvariate gammavariate betavariate
    vonmisesvariate sample choices shuffle
"""
_NO_DRAWS = {"seed", "set_state", "get_state", "spawn", "bit_generator"}


def methods() -> list[Any]:
    found = [lookup(random.Random, name) for name in _PYTHONS.split()]
    for cls in GENERATORS[1:]:
        found += [x for name, x in vars(cls).items() if name[0] != "_" and name not in _NO_DRAWS]
    return found


def state_of(generator: Any) -> Any:
    if type(generator) is np.random.Generator:
        return generator.bit_generator.state
    is_pythons = type(generator) is random.Random
    return generator.getstate() if is_pythons else generator.get_state(legacy=False)


def restore(generator: Any, state: Any) -> None:
    if type(generator) is np.random.Generator:
        generator.bit_generator.state = state
    else:
        (generator.setstate if type(generator) is random.Random else generator.set_state)(state)


def shuffled(generator: Any, array: Any) -> Any:
    generator.shuffle(twin := array.copy())
    return twin


def _by_keywords(generator: Any, method: Any, names: tuple[str, ...], *values: Any) -> Any:
    return number_rules.with_keywords(method, names, generator, *values)


def draw(notes: Notes, call: Call) -> None:
    generator, *args = call.args
    known, method = notes.outside.get(id(generator)), call.function
    is_shuffle = method.__name__ == "shuffle"
    is_of_list = is_shuffle and len(args) == 1 and _is_new_list(notes, args[0])
    if method is random.Random.shuffle and not is_of_list:
        return  # Its Python is watched, and each order is a graph of its own.
    operands = [number_rules.operand(notes, each) for each in (*args, *call.kwargs.values())]
    is_late = any(getattr(each, "stage", 0) for each in operands)
    if known is None or type(generator) not in GENERATORS or not notes.guards:
        raise _refusal(f"it draws from a {title(type(generator))} that a replay could not rewind")
    if is_late or "out" in call.kwargs or any(each is UNKNOWN for each in operands):
        raise _refusal(f"it gives {title(method)} more than numbers that are known in advance")
    if is_shuffle:
        if not is_of_list:
            _forget_views(notes, args[0] if len(args) == 1 and not call.kwargs else None)
        method = shuffled
    elif call.kwargs:
        method, operands = _by_keywords, [method, tuple(call.kwargs), *operands]
    attribute = f".{call.function.__name__}"  # `random.random` is how its generator was reached.
    origin = f"{places.name_of(known).removesuffix(attribute)}{attribute}()"
    notes.activity += 1
    call.unwatched = True

    def after(result: Any) -> None:
        if result is RAISED:
            raise _refusal(f"it carries on after {origin} has raised")
        value = args[0] if is_shuffle else result
        variable = notes.variables.scope.variable(number_rules.kept(value), origin)
        notes.variables.draws.append(Draw(variable, known, method, tuple(operands)))
        twin = notes.tracked.track(value, notes.tracked.typed(variable))
        if is_of_list:
            value[:] = twin
        notes.tracked.replacement = UNKNOWN if is_shuffle else twin

    call.then(after)


def _is_new_list(notes: Notes, items: Any) -> bool:
    """Whether the call has made it, and it holds numbers of one type."""
    is_new = type(items) is list and id(items) not in notes.outside and len(items) <= MAX_ITEMS
    return is_new and {*map(type, items)} in ({int}, {float})


def _forget_views(notes: Notes, array: Any) -> None:
    """An array is about to stand for another expression. Its views would go on with the old one."""
    is_fresh = type(array) is np.ndarray and array.base is None and id(array) not in notes.outside
    if not is_fresh or (id(array) in notes.handed_arrays and not notes.tracked.holds(array)):
        raise _refusal("it shuffles in place what it has not just made")
    for key, (other, number) in list(notes.tracked.objects.items()):
        if type(other) is np.ndarray and other is not array and other.base is array:
            stale = notes.variables.scope.variable(
                number.hint, "a view of an array before a shuffle"
            )
            notes.tracked.objects[key] = other, stale


def _refusal(reason: str) -> Refused:
    return Refused(reason, "Draw outside the traced function, or use torch.rand and its kin.")

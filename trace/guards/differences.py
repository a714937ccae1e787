"""Says what differs from the call that was captured. It runs only after a miss."""

from typing import Any

from eagertrace.graph.ir.printer import location, printable
from eagertrace.ops.private import torch_tensors
from eagertrace.ops.variables.expressions import Expr, Variable, evaluated
from eagertrace.ops.variables.scope import Condition
from eagertrace.ops.variables.text import by_origins
from eagertrace.tracing.guards.guard_plan import Alias, Bind, Expected, GuardPlan, Number, Same
from eagertrace.tracing.watch import places
from eagertrace.tracing.watch.lessons import Lessons
from eagertrace.tracing.watch.modes import current_modes
from eagertrace.tracing.watch.objects import DICT, contents, is_model, is_plain, same
from eagertrace.tracing.watch.places import Known, Place, describe
from eagertrace.tracing.watch.variables import TensorLayout


def differences(plan: GuardPlan, modes: dict[str, Any], args: Any, kwargs: Any) -> list[str]:
    lessons, sizes = plan.variables.lessons, dict[Expr, int]()
    loaded: dict[Known, Any] = dict(zip(plan.roots, (args, kwargs)))
    lines: list[str] = []
    for guard in plan.loose_guards:
        if guard.owner in plan.loose and guard.owner not in loaded:
            continue
        if lines and guard.reader is places.argument and len(loaded) == 2:
            break  # The arguments are passed in another way.
        now = guard.reader(loaded.get(guard.owner, guard.owner.value), guard.key)
        place = Place(guard.reader, guard.owner, guard.key, None)
        lines += _compare(place, 0, guard.expected, now, loaded, lessons)
    for loose, pinned in plan.distinct:
        first: dict[int, Known] = {}
        for known in filter(loaded.__contains__, loose):
            other = first.setdefault(id(loaded[known]), known)
            if other is not known or id(loaded[known]) in pinned:
                name = places.name_of(other) if other is not known else "an object that it reads"
                lines.append(f"{places.name_of(known)}  is now the same object as {name}")
    for known in plan.inspected:
        if known in loaded or known not in plan.loose:
            now = torch_tensors.tensor_metadata(loaded.get(known, known.value))
            expected = _expected_metadata(known, plan.layouts.get(known), now, sizes)
            if now != expected:
                lines += _compare_metadata(places.name_of(known), expected, now)
    for name, now in current_modes().items():
        if now != modes[name]:
            lines.append(f"{name}  {modes[name]} -> {now}")
    for place in plan.pinned_places:
        now = place.reader(place.owner.value, place.key)
        if now is not place.value:
            lines += _compare(place, 0, Same(place.value), now, loaded, lessons)
    return list(dict.fromkeys(lines))


def unmet(condition: Condition) -> str:
    where = f" ({printable(location(condition.line))})" if condition.line else ""
    if condition.pinned is not None:
        return (
            f"{by_origins(condition.pinned)}  is no longer {describe(condition.pinned.hint)}{where}"
        )
    return f"{by_origins(condition.test)}  no longer holds{where}"


def _expected_metadata(
    known: Known, layout: TensorLayout | None, now: tuple[Any, ...], sizes: dict[Expr, int]
) -> tuple[Any, ...]:
    """`sizes` gets the value of each variable where it is first found."""
    if layout is None or now[3] is None or len(now[3]) != len(layout.shape):
        return known.metadata
    for number, found in zip((*layout.shape, *layout.strides), (*now[3], *now[4])):
        if type(number) is Variable:
            sizes.setdefault(number, found)
    shape, strides = (tuple(evaluated(each, sizes) for each in part) for part in layout)
    return *known.metadata[:3], shape, strides, *known.metadata[5:]


def _compare(
    place: Place,
    index: int,
    expected: Expected,
    now: Any,
    loaded: dict[Known, Any],
    lessons: Lessons,
    name: str | None = None,
) -> list[str]:
    if type(expected) is Same and same(now, expected.value):
        return []
    if type(expected) is Bind and type(now) is expected.known.cls:
        loaded[expected.known] = now
        return []
    is_whole = name is None and place.reader is contents
    name = name or places.place_name(place.owner, place.reader, place.key)
    match expected:
        case Same(value) if is_whole:
            return _compare(place, 0, [Same(each) for each in value], now, loaded, lessons)
        case list():
            return _compare_items(place, name, expected, now, loaded, lessons)
        case Same() if place.reader in (places.protocol, places.definition):
            return [f"{name}  was redefined"]
        case Same() if is_model(place.owner.cls) and place.owner.value is None:
            return [f"{name}  is another {place.owner.cls.__name__}"]
        case Same(value):
            if place.owner.value is not None:
                lessons.learn(place, index, value, now)
            if describe(value) == describe(now) and not is_plain(now):
                return [f"{name}  is another {type(now).__name__}"]
            return [f"{name}  {describe(value)} -> {describe(now)}"]
        case Bind(known):
            return [f"{name}  <{known.cls.__name__}> -> {describe(now)}"]
        case Alias(known) if known in loaded and loaded[known] is not now:
            return [f"{name}  is no longer the same object as {places.name_of(known)}"]
        case Number(variable) if type(now) is not type(variable.hint):
            return [f"{name}  any {type(variable.hint).__name__} -> {describe(now)}"]
    return []


def _compare_items(
    place: Place,
    name: str,
    expected: list[Any],
    now: Any,
    loaded: dict[Known, Any],
    lessons: Lessons,
) -> list[str]:
    step = 2 if place.owner.kind is DICT else 1
    if len(now) != len(expected):
        return [f"len({name})  {len(expected) // step} -> {len(now) // step}"]
    lines = []
    for index, (each, value) in enumerate(zip(expected, now)):
        if type(each) is Same and each.value is value:
            continue
        if step == 1:
            part = places.place_name(place.owner, places.element, index)
        elif index % 2:
            part = places.place_name(place.owner, places.item, now[index - 1])
        else:
            part = f"a key of {name}"
        lines += _compare(place, index, each, value, loaded, lessons, part)
    return lines


def _compare_metadata(name: str, old: tuple[Any, ...], new: tuple[Any, ...]) -> list[str]:
    labels = ["type({})", "{}.dtype", "{}.device", "{}.shape", "{}.stride()", "{}.requires_grad"]
    lines = []
    for label, before, now in zip(labels, old, new):
        if before == now or (label == "{}.stride()" and old[3] != new[3]):
            continue
        if label == "{}.shape" and now is not None and len(before) == len(now):
            sizes = enumerate(zip(before, now))
            lines += [f"{name}.shape[{axis}]  {a} -> {b}" for axis, (a, b) in sizes if a != b]
        else:
            lines.append(f"{label.format(name)}  {describe(before)} -> {describe(now)}")
    return lines or [
        f"{name}  differs in being an inference tensor, or a lazy negation or conjugate"
    ]

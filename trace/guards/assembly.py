"""From the notes of a watched call that has returned, to its binding."""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from eagertrace.tracing.guards import guard_plan
from eagertrace.tracing.guards.binding import Binding, Ending, Examples
from eagertrace.tracing.guards.effect_labels import describe_effects
from eagertrace.tracing.guards.results import ResultWriter
from eagertrace.tracing.guards.source import ReplaySource
from eagertrace.tracing.watch import originals, places, readings
from eagertrace.tracing.watch.modes import current_modes
from eagertrace.tracing.watch.objects import Refused, is_model
from eagertrace.tracing.watch.places import Known
from eagertrace.tracing.watch.watch import Watch, unreached


def bind(watch: Watch, result: Any, used: Collection[Tensor]) -> Binding | None:
    """`used` are the outside tensors that ops have taken. None if there is an obstacle."""
    try:
        return watch.attempt(_bind, watch, result, used)
    finally:
        originals.put_back(watch.notes, result=result)
        watch.notes.forget_objects()


def _bind(watch: Watch, result: Any, used: Collection[Tensor]) -> Binding:
    notes, roots = watch.notes, watch.arguments.roots
    notes.variables.pin_unclaimed()
    if notes.guards:
        _check_modes(watch.modes)
    for tensor in used:
        if id(tensor) not in notes.outside and notes.guards:
            raise unreached()
        notes.reach(tensor, None, None, "constant")
    consumed = {notes.outside[id(tensor)] for tensor in used}
    given = [notes.outside[id(tensor)] for tensor in watch.arguments.tensors.values()]
    changes = guard_plan.find_changes(notes, roots)
    if not notes.guards:
        changes = {at: now for at, now in changes.items() if places.root_of(at.owner) in roots}
    guards = guard_plan.make_plan(notes, roots, changes, given, consumed)
    stores = guard_plan.choose_stores(notes, changes, guards)

    source = ReplaySource(guards)
    writer = ResultWriter(source, notes)
    returned = writer.build(functools.reduce(readings.put_in, notes.readings, result))
    writes = {place: writer.store(place, value) for place, value in stores.items()}
    effects = [writer.effect(effect) for effect in notes.deferred.effects]
    ending = Ending(
        values=[*writer.number_loads(), *writer.lines],
        stores_in_arguments=[
            line for at, line in writes.items() if places.root_of(at.owner) in roots
        ],
        effects=[*writes.values(), *effects],
        result=returned,
        described=describe_effects(notes, stores),
    )

    loaded = guards.inputs[len(given) :]
    names = _unique([*watch.arguments.tensors, *map(places.name_of, loaded)])
    constants = consumed.difference(guards.inputs)
    fixed = [each for each in guards.inspected if each in constants]
    fixed_names = _unique(names + _weight_names(fixed))[len(names) :]
    examples = Examples(
        inputs=dict(zip(names, (known.value for known in guards.inputs))),
        fixed=dict(zip(fixed_names, (known.value for known in fixed))),
        outputs=writer.outputs,
        numbers=writer.late_variables,
    )
    models = [known.value for known in guards.loose if is_model(known.cls)]
    for known in guards.loose:
        known.value = None
    parameters = watch.names, list(watch.arguments.kwargs)
    return Binding(source, watch.modes, ending, examples, models, parameters)


def _check_modes(before: dict[str, Any]) -> None:
    for name, now in current_modes().items():
        if now != before[name]:
            advice = "A replay would not. Change it in a `with` block, or outside."
            raise Refused(f"it leaves {name} changed", advice, may_settle=True)


def _unique(names: list[str]) -> list[str]:
    taken: dict[str, None] = {}
    for name in names:
        candidate, count = name, len(taken)
        if candidate in taken:
            candidate = f"{name}_{count}"
        taken[candidate] = None
    return list(taken)


def _is_part(known: Known) -> bool:
    return places.is_namespace(known) or places.is_registry(known)


def _outermost_module(known: Known | None, found: dict[Known | None, Known | None]) -> Known | None:
    """The last one on the way out from here through modules and their own dicts."""
    way = []
    while known is not None and known not in found:
        if not issubclass(known.cls, torch.nn.Module) and not (known.parent and _is_part(known)):
            found[known] = None
            break
        way.append(known)
        known = known.parent
    module = found[known]
    for step in reversed(way):
        module = found[step] = module or (step if issubclass(step.cls, torch.nn.Module) else None)
    return module


def _weight_names(fixed: list[Known]) -> list[str]:
    """Names as in a `state_dict`, with the model's own in front if there are several models."""
    outermost: dict[Known | None, Known | None] = {None: None}
    models = {x: model for x in fixed if (model := _outermost_module(x.parent, outermost))}
    prefixes = {model: places.name_of(model) + "." for model in set(models.values())}
    return [
        places.name_of(known).removeprefix(
            prefixes[models[known]] if known in models and len(prefixes) == 1 else "self."
        )
        for known in fixed
    ]

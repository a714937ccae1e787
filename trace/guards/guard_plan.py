"""Turns the notes of a finished call into what a replay has to check, load and store.

An outside object is *pinned* if a replay needs that very object, and *loose* if it is loaded anew
on each call, and only its class and what was read in it have to match. Arguments are loose, and so
is whatever the call overwrites, or the lessons say keeps changing. What a loose model holds is
pinned all the same: that ties the replay to that model, and yet does not keep it alive.
"""

import collections
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from eagertrace.ops.private import torch_tensors
from eagertrace.ops.variables.expressions import Expr, Variable
from eagertrace.tracing.watch import places
from eagertrace.tracing.watch.lessons import Lessons
from eagertrace.tracing.watch.notes import Notes
from eagertrace.tracing.watch.objects import (
    FROZEN,
    PLAIN_CLASSES,
    TENSOR,
    Refused,
    contents,
    is_model,
    is_plain,
    is_structured,
    same,
)
from eagertrace.tracing.watch.places import Known, Place, Reader
from eagertrace.tracing.watch.tracking import can_vary
from eagertrace.tracing.watch.variables import TensorLayout, Variables

_ALWAYS_CONSTANT = (places.protocol, places.type_of, places.raising_filters, places.keywords)


@dataclass(slots=True)
class Same:
    value: Any


@dataclass(slots=True)
class Bind:
    """The place holds a loose object, which is loaded from here."""

    known: Known


@dataclass(slots=True)
class Alias:
    """The place holds a loose object that was loaded before."""

    known: Known


@dataclass(slots=True)
class Number:
    """The place holds a number, of the same type as when recorded, which is loaded from here."""

    variable: Variable


Expected = Same | Bind | Alias | Number | list[Any]


@dataclass(slots=True)
class Guard:
    """`reader(owner, key)` has to give what is expected."""

    reader: Reader
    owner: Known
    key: Any
    expected: Expected


@dataclass
class GuardPlan:
    roots: tuple[Known, Known]  # The positional arguments, and those by keyword.
    variables: Variables
    loose: dict[Known, int] = field(default_factory=dict)  # Numbered in the order of loading.
    loose_guards: list[Guard] = field(default_factory=list)  # Places that involve something loose.
    pinned_places: list[Place] = field(default_factory=list)  # All others.
    distinct: list[tuple[list[Known], set[int]]] = field(default_factory=list)
    inspected: list[Known] = field(default_factory=list)  # Tensors whose metadata are guarded.
    inputs: list[Known] = field(default_factory=list)
    layouts: dict[Known, TensorLayout] = field(default_factory=dict)  # Where sizes vary.
    kept: list[Any] = field(default_factory=list)  # So that no id in `distinct` is used again.

    def values_without_arguments(self) -> dict[Expr, Any]:
        """The variables that lie in pinned objects, as they are now."""
        found = self.variables.places.items()
        return {
            v: at.reader(at.owner.value, at.key) for at, v in found if at.owner not in self.loose
        }


def find_changes(notes: Notes, roots: tuple[Known, Known]) -> dict[Place, Any]:
    """The places that a replay has to write, with their new values."""
    changes = {}
    for place in (*notes.written, *notes.places.values()):
        is_written = place in notes.written
        if (
            place in changes
            or place.owner in roots
            or not (place.guarded or is_written or place in notes.variables.places)
        ):
            continue
        if place.owner.kind is FROZEN and place.reader is contents:
            continue
        if place.reader is places.array_tensor or place.owner in notes.deferred.owners:
            continue
        now = place.reader(place.owner.value, place.key)
        is_new_number = now is not place.value and notes.tracked.holds(now)
        if is_new_number or (is_written and place in notes.variables.places):
            changes[place] = now  # It may be the same this time, and yet differ the next.
        elif now is not place.value and not same(now, place.value):
            changes[place] = now
        elif is_written and not place.guarded:
            if is_plain(now):
                # Cheaper than storing it, and leaves the call free of effects.
                place.guarded = True
            else:
                changes[place] = now
    return changes


def choose_stores(notes: Notes, changes: dict[Place, Any], plan: GuardPlan) -> dict[Place, Any]:
    refilled = {place.owner for place in changes if place.reader is contents}
    added_to = {place.owner for place in changes if place.reader is places.item}
    stores = {}
    for place, now in changes.items():
        if place.owner in refilled and place.reader in _COVERED_BY_CONTENTS:
            continue
        if place.reader is places.length and place.owner in added_to:
            continue  # The items that were added speak for it.
        if not notes.guards and (place.owner not in plan.loose or not places.writer_of(place)):
            continue
        is_counter = can_vary(place.value) and can_vary(now) and place.reader is not contents
        if is_counter and place.guarded:
            notes.variables.lessons.make_variable(places.path_to(place.owner, place.key))
        is_fixed = place.guarded and place.owner not in plan.loose
        is_resumable = not is_fixed or is_counter or _moves_tensors(place, now)
        if places.writer_of(place) is None or not is_resumable:
            name = places.place_name(place.owner, place.reader, place.key)
            raise Refused(
                f"it changes {name or 'a global variable'}",
                "The next call would start from other state. "
                "Keep that state in numbers or tensors, or change it outside the traced function.",
                may_settle=True,
                where=_line_of(notes, place),
            )
        stores[place] = now
    return stores


_COVERED_BY_CONTENTS = (places.item, places.element, places.length, places.member)


def _line_of(notes: Notes, place: Place) -> tuple[str, int] | None:
    key = place.key if place.reader is not places.answer else None
    return notes.lines.get((place.owner, key)) or notes.lines.get(place.owner)


def _moves_tensors(place: Place, now: Any) -> bool:
    """Whether a change only exchanges tensors, so that the guards may hold again."""
    if place.reader is not contents:
        return _holds_tensor(now) or _holds_tensor(place.value)
    return len(now) == len(place.value) and all(
        same(old, new) or _holds_tensor(new) or _holds_tensor(old)
        for old, new in zip(place.value, now)
    )


def _holds_tensor(value: Any, depth: int = 4) -> bool:
    cls = type(value)
    if issubclass(cls, torch.Tensor):
        return True
    if cls in PLAIN_CLASSES or not depth or not is_structured(cls):
        return False
    parts = contents(value) if issubclass(cls, (tuple, list, dict, collections.deque)) else ()
    parts += tuple(getattr(value, "__dict__", {}).values())
    return any(_holds_tensor(part, depth - 1) for part in parts)


def _pinned(
    notes: Notes, changes: dict[Place, Any], lessons: Lessons, arguments: set[Known]
) -> set[Known]:
    """Objects that have an identity, and all that is found in them and stays where it is."""
    may_be_loose = {cls: is_structured(cls) or cls is np.ndarray for cls in notes.kinds}
    model_classes = set(filter(is_model, notes.kinds))
    pinned, models = set(notes.pinned), []
    for known in notes.outside.values():
        if known.kind is TENSOR:
            is_weight = issubclass(known.cls, torch.nn.Parameter) or not notes.guards
            if is_weight and known not in arguments:
                pinned.add(known)
        elif known.cls in model_classes:
            models.append(known)
        elif not may_be_loose[known.cls]:
            pinned.add(known)
    holding = collections.defaultdict(list)
    for place in notes.places.values():
        if place.guarded and type(place.value) not in PLAIN_CLASSES:
            holding[place.owner].append(place)
    pending = [*pinned, *(known for known in models if known not in pinned)]
    while pending:
        for place in holding.get(pending.pop(), ()):
            for value in _settled_values(place, changes, lessons):
                held = notes.outside.get(id(value))
                if (
                    held is not None
                    and held not in pinned
                    and id(value) not in notes.variables.layouts
                ):
                    pinned.add(held)
                    pending.append(held)
    return pinned


def _settled_values(place: Place, changes: dict[Place, Any], lessons: Lessons) -> Any:
    if place.reader is places.protocol:
        return place.value
    if place.reader is not contents:
        moves = place.reader in (places.grad, places.array_tensor) or place in changes
        return () if moves or lessons.keeps_changing(place, 0) else (place.value,)
    if place not in changes and id(place.owner.value) not in lessons.changes:
        return place.value
    pairs = enumerate(zip(place.value, changes.get(place, place.value)))
    return [old for at, (old, new) in pairs if old is new and not lessons.keeps_changing(place, at)]


def make_plan(
    notes: Notes,
    roots: tuple[Known, Known],
    changes: dict[Place, Any],
    arguments: list[Known],
    used: set[Known],
) -> GuardPlan:
    given = set(arguments)
    pinned = _pinned(notes, changes, notes.variables.lessons, given)
    plan = GuardPlan(
        roots, notes.variables, loose={root: index for index, root in enumerate(roots)}
    )

    def expect(value: Any) -> Expected:
        known = notes.outside.get(id(value))
        if known is None or known in pinned or (known.kind is FROZEN and is_plain(value)):
            return Same(value)
        if known in plan.loose:
            return Alias(known)
        plan.loose[known] = len(plan.loose)
        return Bind(known)

    for place in notes.places.values():
        reader, owner, value = place.reader, place.owner, place.value
        is_pinned = owner in pinned
        variable = notes.variables.places.get(place)
        if variable is not None:
            plan.loose_guards.append(Guard(reader, owner, place.key, Number(variable)))
            continue
        if not place.guarded or not (is_pinned or owner in plan.loose):
            continue  # The latter is a tuple of plain values, which is compared as one.
        if reader is places.type_of and not is_pinned:
            continue
        if type(value) in PLAIN_CLASSES or reader in _ALWAYS_CONSTANT:
            expected: Expected = Same(value)
        elif reader is contents:
            parts = [expect(each) for each in value]
            expected = Same(value) if all(type(each) is Same for each in parts) else parts
        else:
            expected = expect(value)
        if not is_pinned or type(expected) is not Same:
            plan.loose_guards.append(Guard(reader, owner, place.key, expected))
        elif owner.kind is not FROZEN or reader is not contents:
            plan.pinned_places.append(place)

    plan.inputs += arguments
    plan.inputs += [each for each in plan.loose if each in used and each not in given]
    _add_tensors(plan, notes, used | given, given)
    _add_distinctness(plan, pinned)
    return plan


def _add_tensors(plan: GuardPlan, notes: Notes, used: set[Known], arguments: set[Known]) -> None:
    for known in notes.outside.values():
        varies = id(known.value) in notes.variables.layouts
        if known.kind is not TENSOR or not (known.inspected or known in used or varies):
            continue
        if known.metadata[3] is None:
            raise Refused(
                f"{places.name_of(known)} is a sparse or nested tensor",
                "Only dense tensors can be guarded.",
            )
        now = known.metadata if known in arguments else torch_tensors.tensor_metadata(known.value)
        if now[:5] != known.metadata[:5] and notes.guards:  # The recorder replays requires_grad.
            raise Refused(
                f"it changes the shape or dtype of {places.name_of(known)}",
                "The next call would start from another tensor. Do that outside.",
                may_settle=True,
            )
        plan.inspected.append(known)
        if (layout := notes.variables.layouts.get(id(known.value))) is not None:
            plan.layouts[known] = layout
            if known not in plan.loose:
                for size in (*layout.shape, *layout.strides):
                    notes.variables.scope.pin(size)  # It is a constant of the graph.


def _add_distinctness(plan: GuardPlan, pinned: set[Known]) -> None:
    """Objects that were not the same must not be. Only those of one class could be."""
    groups: dict[type, tuple[list[Known], set[int]]] = {}
    for known in plan.loose:
        if known.kind is not FROZEN and known not in plan.roots:
            groups.setdefault(known.cls, ([], set()))[0].append(known)
    for known in pinned:
        if known.cls in groups:
            groups[known.cls][1].add(id(known.value))
            plan.kept.append(known.value)
    plan.distinct = [(loose, ids) for loose, ids in groups.values() if ids or len(loose) > 1]

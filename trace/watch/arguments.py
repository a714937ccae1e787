"""Finding the tensors in a call's arguments, before the call is made."""

import dataclasses
import inspect
import types
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from eagertrace.ops.containers import CONTAINERS, Descent, Pair, TooLarge, Walk
from eagertrace.tracing.watch import places
from eagertrace.tracing.watch.notes import Notes, namespace_place
from eagertrace.tracing.watch.objects import (
    PLAIN_CLASSES,
    Refused,
    is_model,
    is_structured,
    slots_of,
)
from eagertrace.tracing.watch.places import Known

MAX_OBJECT_ITEMS = 2_000


def parameter_names(function: Any, count: int) -> list[str]:
    """The names that a callable gives to its first positional arguments."""
    target = function.forward if isinstance(function, torch.nn.Module) else function
    try:
        parameters = list(inspect.signature(target).parameters.values())
    except (TypeError, ValueError):  # Many C functions have no signature.
        parameters = []
    names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL][:count]
    rest = next((each.name for each in parameters if each.kind == each.VAR_POSITIONAL), "args")
    return names + [f"{rest}[{index}]" for index in range(count - len(names))]


class _Search(Walk):
    """Finds each tensor once, in containers, dataclasses and small plain objects."""

    def __init__(self) -> None:
        super().__init__()
        self.visited: set[int] = set()
        self.found: list[tuple[list[Descent], Tensor]] = []

    def visit(self, value: Any) -> None:
        cls = type(value)
        if cls in PLAIN_CLASSES or id(value) in self.visited:
            return
        self.visited.add(id(value))
        if issubclass(cls, Tensor):
            self.found.append((self.path.copy(), value))
        elif cls in CONTAINERS:
            self.enter(value)
        elif is_structured(cls) and cls is not types.MethodType:
            if issubclass(cls, CONTAINERS) or dataclasses.is_dataclass(cls):
                self.enter(value, _attributes(value))
            else:
                self._enter_object(value)

    def _enter_object(self, value: Any) -> None:
        """What is in a large object, or in one that owns a model, is found only if it is read."""
        count, budget = len(self.found), self.budget
        self.budget = allowance = min(budget, MAX_OBJECT_ITEMS)
        try:
            attributes = _attributes(value)
            if not any(is_model(type(part)) for _, part in attributes):
                self.enter(value, attributes)
        except (TooLarge, Refused):
            del self.found[count:]
        self.budget += budget - allowance


def _attributes(value: Any) -> list[Pair]:
    """The slots by their descriptors, and the others by name. None of the class's code runs."""
    slots = [(slot, places.field(value, slot)) for slot in slots_of(type(value))]
    reader, key = namespace_place(type(value))
    return [*slots, *reader(value, key).items()] if reader else slots


class Arguments(NamedTuple):
    roots: tuple[Known, Known]  # The positional arguments, and those by keyword.
    tensors: dict[str, Tensor]
    # What the function is given. Numbers that vary are tracked.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def note_arguments(
    notes: Notes, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    """Guard the arguments, and the way to each tensor in them."""
    positional = Known(args, "", None, None, "positional arguments")
    by_keyword = Known(kwargs, "", None, None, "keyword arguments")
    positional.path = by_keyword.path = 0
    notes.note(places.count, positional)
    notes.note(places.keywords, by_keyword)
    given: list[tuple[Known, Any]] = [(positional, key) for key in enumerate(names)]
    given += [(by_keyword, (name, name)) for name in kwargs]
    search, tensors = _Search(), {}
    passed: dict[Any, Any] = {}
    for owner, key in given:
        search.found = []
        try:
            search.visit(places.argument(owner.value, key))
        except TooLarge as how:
            advice = "Checking them on each call would be slow. Pass the data as tensors."
            raise Refused(f"the items of its arguments are {how}", advice) from None
        passed[key[0]] = notes.note(places.argument, owner, key)
        if notes.variables.unclaimed:
            variable = notes.variables.places[notes.variables.unclaimed.pop()]
            passed[key[0]] = notes.tracked.track(passed[key[0]], variable)
        for path, tensor in search.found:
            for descent in path:
                _note_descent(notes, descent)
            name = places.name_of(notes.outside[id(tensor)])
            while name in tensors:
                name += "_"
            tensors[name] = tensor
    by_position = tuple(passed.pop(position) for position in range(len(args)))
    return Arguments((positional, by_keyword), tensors, by_position, passed)


def _note_descent(notes: Notes, descent: Descent) -> None:
    owner, key, is_attribute = descent
    known = notes.outside[id(owner)]
    if not is_attribute and issubclass(type(owner), dict):
        notes.by_key(known, key)
    elif not is_attribute:
        notes.whole(known)
    elif type(key) is types.MemberDescriptorType:
        notes.note(places.field, known, key)
    else:
        reader, descriptor = namespace_place(type(owner))
        assert reader is not None
        notes.note(reader, known, descriptor)
        notes.by_key(notes.outside[id(reader(owner, descriptor))], key)


def signature(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Hashable, Hashable]:
    """Two cheap keys for a call, which hold no tensor: its kind, and its sizes and numbers.

    Calls that one graph can serve are of one kind. So plain values inside containers are left out:
    they are guarded only if they are read.
    """
    kind: list[Any] = [torch.is_grad_enabled(), *kwargs]
    numbers: list[Any] = []
    for value in (*args, *kwargs.values()):
        cls = type(value)
        kind.append(cls)
        if cls in PLAIN_CLASSES:
            key = value if cls in _HASHED else repr(value)
            (kind if cls is bool else numbers).append(key)
        elif is_model(cls):
            kind.append(id(value))
        else:
            arrays = [value] if cls is Tensor or cls is np.ndarray else _search(value)
            for array in arrays:
                shape = () if getattr(array, "is_nested", False) else array.shape
                kind += array.dtype, len(shape)
                numbers.append(shape)
    return tuple(kind), tuple(numbers)


_HASHED = frozenset({type(None), bool, int, str, bytes})


def _search(value: Any) -> list[Tensor]:
    search = _Search()
    try:
        search.visit(value)
    except (TooLarge, Refused):
        return []
    return [tensor for _, tensor in search.found]

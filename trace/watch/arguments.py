"""Finding the tensors in a call's arguments, before the call is made."""

import dataclasses
import inspect
import types
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from eagertrace.ops.containers import MAX_DEPTH
from eagertrace.tracing.watch import places
from eagertrace.tracing.watch.notes import Notes, namespace_place
from eagertrace.tracing.watch.objects import (
    PLAIN_CLASSES,
    Refused,
    contents,
    is_model,
    is_structured,
    slots_of,
)
from eagertrace.tracing.watch.places import Known, Reader

MAX_ITEMS = 20_000
MAX_OBJECT_ITEMS = 2_000

Path = tuple[tuple[Any, Reader, Any], ...]  # Each step is an owner, a reader and a key.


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


class _Search:
    """A walk through containers, dataclasses and small plain objects."""

    def __init__(self) -> None:
        self.budget = MAX_ITEMS
        self.visited: set[int] = set()
        self.found: list[tuple[Path, Tensor]] = []

    def walk(self, value: Any, path: Path) -> None:
        cls = type(value)
        if cls in PLAIN_CLASSES or id(value) in self.visited:
            return
        self.visited.add(id(value))
        if issubclass(cls, Tensor):
            self.found.append((path, value))
        elif cls in (tuple, list, dict) or is_structured(cls):
            if issubclass(cls, (tuple, list, dict)) or dataclasses.is_dataclass(cls):
                self._walk_parts(value, path)
            elif cls is not types.MethodType:
                self._walk_object(value, path)

    def _walk_parts(self, value: Any, path: Path) -> None:
        if len(path) > MAX_DEPTH:
            raise _too_large("nested too deeply")
        for step, part in self._parts(value):
            if type(part) not in PLAIN_CLASSES:
                self.walk(part, path + step)

    def _walk_object(self, value: Any, path: Path) -> None:
        """What is in a large object, or in one that owns a model, is found only if it is read."""
        count, budget = len(self.found), self.budget
        self.budget = allowance = min(budget, MAX_OBJECT_ITEMS)
        try:
            if not any(is_model(type(part)) for _, part in self._parts(value)):
                self._walk_parts(value, path)
        except Refused:
            del self.found[count:]
        self.budget += budget - allowance

    def _parts(self, value: Any) -> Iterator[tuple[Path, Any]]:
        cls = type(value)
        if issubclass(cls, (tuple, list, dict)):
            is_dict = issubclass(cls, dict)
            self._spend(dict.__len__(value) if is_dict else len(contents(value)))
            items = contents(value)
            for key, part in zip(items[::2], items[1::2]) if is_dict else enumerate(items):
                yield ((value, places.item if is_dict else places.element, key),), part
        if cls not in (tuple, list, dict):
            for slot in slots_of(cls):
                yield ((value, places.field, slot),), places.field(value, slot)
            reader, key = namespace_place(cls)
            namespace = reader(value, key) if reader else {}
            self._spend(len(namespace))
            for name, part in namespace.items():
                yield ((value, reader, key), (namespace, places.item, name)), part  # type: ignore[misc]

    def _spend(self, count: int) -> None:
        if count > self.budget:
            raise _too_large("too many")
        self.budget -= count


def _too_large(how: str) -> Refused:
    return Refused(
        f"the items of its arguments are {how}",
        "Checking them on each call would be slow. Pass the data as tensors.",
    )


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
        search.walk(places.argument(owner.value, key), ())
        passed[key[0]] = notes.note(places.argument, owner, key)
        if notes.variables.unclaimed:
            variable = notes.variables.places[notes.variables.unclaimed.pop()]
            passed[key[0]] = notes.tracked.track(passed[key[0]], variable)
        for path, tensor in search.found:
            for step in path:
                _note_step(notes, *step)
            name = places.name_of(notes.outside[id(tensor)])
            while name in tensors:
                name += "_"
            tensors[name] = tensor
    by_position = tuple(passed.pop(position) for position in range(len(args)))
    return Arguments((positional, by_keyword), tensors, by_position, passed)


def _note_step(notes: Notes, owner: Any, reader: Reader, key: Any) -> None:
    known = notes.outside[id(owner)]
    if reader is places.element:
        notes.whole(known)
    elif reader is places.item:
        notes.by_key(known, key)
    else:
        notes.note(reader, known, key)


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
            (kind if cls is bool else numbers).append(value if cls in _HASHED else repr(value))
        elif is_model(cls):
            kind.append(id(value))
        else:
            for array in (value,) if cls is Tensor or cls is np.ndarray else _tensors_in(value):
                shape = () if getattr(array, "is_nested", False) else array.shape
                kind += array.dtype, len(shape)
                numbers.append(shape)
    return tuple(kind), tuple(numbers)


_HASHED = frozenset({type(None), bool, int, str, bytes})


def _tensors_in(value: Any) -> list[Tensor]:
    search = _Search()
    try:
        search.walk(value, ())
    except Refused:
        return []
    return [tensor for _, tensor in search.found]

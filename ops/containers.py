"""The one way through nested tuples, lists, dicts and objects.

An op's arguments nest only one deep, and have the quicker `leaves` in `registry.py`.
"""

import math
from collections import OrderedDict
from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor

MAX_DEPTH = 40  # Real data is far shallower. The limit keeps a walk off the stack's end.
MAX_PARTS = 20_000  # More would make each check of a call's arguments slow.
SEQUENCES = (tuple, list)
CONTAINERS = (*SEQUENCES, dict)

Pair = tuple[Any, Any]  # A key, and what is under it.
Descent = tuple[Any, Any, bool]  # An owner, the key of a part, and whether that is an attribute.


def _base_of(value: Any) -> Any:
    """The built-in class through which a container is read, so that no subclass's code runs."""
    cls = type(value)
    if cls in CONTAINERS:
        return cls
    return next((base for base in (OrderedDict, *CONTAINERS) if issubclass(cls, base)), None)


def items_of(value: Any) -> Iterable[Pair]:
    """What a container holds, by position or by key. Anything else holds nothing."""
    base = _base_of(value)
    if base is None:
        return ()
    return enumerate(base.__iter__(value)) if base in SEQUENCES else list(base.items(value))


class TooLarge(Exception):
    """A walk cannot enter a value. The text says what its items are."""


class Walk:
    """Goes through a value, depth first. A subclass says what is entered, and what comes of it."""

    def __init__(self, budget: float = MAX_PARTS) -> None:
        self.budget = budget  # The parts that may still be visited.
        self.path: list[Descent] = []  # To the part that is being visited.
        self._entered: set[int] = set()  # The ids of the owners on that path.

    def visit(self, value: Any) -> Any:
        raise NotImplementedError

    def enter(self, value: Any, attributes: Collection[Pair] = ()) -> tuple[list[Pair], list[Pair]]:
        """Visit a value's items, and then these attributes. Each result comes with its key."""
        if len(self.path) >= MAX_DEPTH or id(value) in self._entered:
            raise TooLarge("nested too deeply")
        base = _base_of(value)
        count = len(attributes) + (base.__len__(value) if base else 0)
        if count > self.budget:
            raise TooLarge("too many")
        self.budget -= count
        self._entered.add(id(value))
        try:
            items = self._visit_all(value, items_of(value), False)
            return items, (self._visit_all(value, attributes, True) if attributes else [])
        finally:
            self._entered.remove(id(value))
            del self.path[len(self._entered) :]

    def _visit_all(self, owner: Any, parts: Iterable[Pair], are_attributes: bool) -> list[Pair]:
        results = []
        for key, part in parts:
            self.path.append((owner, key, are_attributes))
            results.append((key, self.visit(part)))
            self.path.pop()
        return results


class _Flattening(Walk):
    def __init__(self, containers: tuple[type, ...]) -> None:
        super().__init__(budget=math.inf)
        self._containers = containers
        self.found: list[Any] = []

    def visit(self, value: Any) -> None:
        if not issubclass(type(value), self._containers):
            self.found.append(value)
            return
        try:
            self.enter(value)
        except TooLarge:  # It holds itself, or is no real data.
            return


def flatten(value: Any, containers: tuple[type, ...] = CONTAINERS) -> list[Any]:
    """All in a value that is no container, in order. One that holds itself is entered once."""
    if type(value) in SEQUENCES and type(value) in containers:
        classes = set(map(type, value))
        if not any(issubclass(cls, containers) for cls in classes):  # As most arguments are.
            return list(value)
    walk = _Flattening(containers)
    walk.visit(value)
    return walk.found


def tensors_in(value: Any, containers: tuple[type, ...] = CONTAINERS) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [item for item in flatten(value, containers) if isinstance(item, Tensor)]

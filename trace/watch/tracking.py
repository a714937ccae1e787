"""Following numbers that vary through Python code, which only ever sees plain ones.

Such a number is an ordinary `int`, `float` or `str` at an address of its own, and a table gives the
expression for that address. Moving it between variables and containers needs no watching. An
instruction that looks at its value either extends the expression, or pins it to that value.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import torch

from eagertrace.ops.private import cpython_private
from eagertrace.ops.variables.expressions import Expr, Variable
from eagertrace.ops.variables.predicates import has_type
from eagertrace.ops.variables.scope import Scope
from eagertrace.tracing.watch.objects import PLAIN_CLASSES, Refused, contents

MAX_ITEMS = 1024  # Of a list of numbers that is followed. A replay checks each.
UNKNOWN: Any = object()  # Stands for a value that no expression can give.
_SHARED_INTEGERS = range(-5, 257)  # CPython has one object for each.
_SEQUENCES = (tuple, list, torch.Size)


def as_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def as_list(*items: Any) -> list[Any]:
    return list(items)


def as_size(*items: int) -> torch.Size:
    return torch.Size(items)


_MAKERS: dict[type, Any] = {tuple: as_tuple, list: as_list, torch.Size: as_size, slice: slice}
# The classes of the values that may become variables.
MAY_VARY = frozenset(
    {int, float, str, tuple, torch.Size, *(x for x in PLAIN_CLASSES if issubclass(x, np.number))}
)


def can_vary(value: Any) -> bool:
    """Whether a place that holds this may become a variable."""
    cls = type(value)
    if cls is tuple or cls is torch.Size:
        return 0 < len(value) <= 8 and all(type(item) in (int, float) for item in value)
    return cls in MAY_VARY


class Tracked:
    """The objects of the running call that stand for expressions."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.objects: dict[int, tuple[Any, Expr]] = {}  # By id. Being here keeps each alive.
        self._twins: dict[int, tuple[Any, Any]] = {}  # By id, with what each took the place of.
        # An iterator has been made whose C code works on what Python code hands to it.
        self.has_hidden_work = False
        # Pinned at their first use other than arithmetic, since they have not been seen to change.
        self.reluctant: set[Variable] = set()
        self.replacement: Any = UNKNOWN  # For the result of the instruction that has just run.

    def find(self, value: Any) -> Any:
        """The expression that an object stands for, or else the object."""
        found = self.objects.get(id(value))
        return value if found is None else self.scope.resolve(found[1])

    def decisive(self, value: Any) -> Any:
        """`find`, for a number that a branch or a tensor op is about to depend on."""
        number = self.find(value)
        if isinstance(number, Expr):
            for variable in sorted(self.reluctant & number.variables, key=lambda v: v.number):
                self.scope.pin(variable)
        return self.scope.resolve(number)

    def track(self, value: Any, number: Any) -> Any:
        """An object equal to `value` that stands for the expression, whose type is settled."""
        cls = type(value)
        if not isinstance(number, Expr):
            return value
        if cls in _SEQUENCES and len(value) <= MAX_ITEMS:
            self.scope.compare(operator.eq, self.scope.calculate(len, number), len(value))
            parts = (self.scope.calculate(operator.getitem, number, i) for i in range(len(value)))
            twin = cls([self.track(item, self.typed(part)) for item, part in zip(value, parts)])
        elif (twin := value if cls is np.ndarray else _twin(value)) is UNKNOWN:
            self._pin(number)
            return value
        else:
            self.objects[id(twin)] = twin, number
        if cls is not list:  # The call goes on with the new one alone.
            self._twins[id(twin)] = twin, self.original(value)
        return twin

    def original(self, value: Any) -> Any:
        """The object that an untraced call would have here."""
        _, value = self._twins.get(id(value), (None, value))
        return value + 0 if type(value) is int and value in _SHARED_INTEGERS else value

    @property
    def has_twins(self) -> bool:
        return bool(self._twins)

    def forget(self) -> None:
        self.objects.clear()
        self._twins.clear()

    def typed(self, number: Any) -> Any:
        """Have each replay compute an expression, in case it raises, and check its type."""
        if isinstance(number, Expr):
            self.scope.require(self.scope.applied(has_type, (number, type(number.hint)), True))
        return number

    def replace_result(self, value: Any, number: Any) -> None:
        if isinstance(number, Expr):
            self.replacement = self.track(value, number)
        elif id(value) in self.objects:  # As `min(n, 16)` gives `n` itself where both are equal.
            self.replacement = number

    def holds(self, value: Any) -> bool:
        """Whether it is tracked, or is a tuple, a list or a slice around something that is."""
        if id(value) in self.objects:
            return True
        return bool(self.objects) and type(value) in _MAKERS and any(map(self.holds, _parts(value)))

    def expression(self, value: Any) -> Any:
        """A constant or an expression that gives an equal value in a replay, or else UNKNOWN."""
        cls = type(value)
        if id(value) in self.objects:
            return self.find(value)
        if cls in _MAKERS and len(_parts(value)) <= MAX_ITEMS:
            parts = tuple(map(self.expression, _parts(value)))
            if any(part is UNKNOWN for part in parts):
                return UNKNOWN
            maker = _MAKERS[cls]
            return self.scope.applied(maker, parts, maker(*_parts(value)))
        return value if cls in PLAIN_CLASSES else UNKNOWN

    def pin(self, value: Any) -> None:
        """Something that is not understood looks at a value, or at those in a tuple or slice."""
        if id(value) in self.objects:
            self._pin(self.decisive(value))
        elif self.objects and issubclass(type(value), (tuple, slice, frozenset)):
            for part in contents(value):
                self.pin(part)

    def _pin(self, number: Any) -> None:
        if isinstance(number, Expr) and type(number.hint) not in PLAIN_CLASSES:
            raise Refused(
                f"it goes through a {type(number.hint).__name__} whose values differ on each call",
                "Keep the work in NumPy's functions, or make it a tensor.",
            )
        self.scope.pin(number)


def _parts(value: Any) -> Any:
    return (value.start, value.stop, value.step) if type(value) is slice else value


def _twin(value: Any) -> Any:
    """An equal object at a new address, if there can be one."""
    cls = type(value)
    if cls is int:
        return cpython_private.unshared_int(value)
    if cls is float:  # Containers tell one NaN from another by its address.
        return value * 1.0 if value == value else UNKNOWN
    if cls is str and value:
        return "".join([value, ""])
    return value.copy() if cls in PLAIN_CLASSES and issubclass(cls, np.number) else UNKNOWN

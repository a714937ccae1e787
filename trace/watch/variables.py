"""Which of the numbers that a call finds outside are variables, and how a replay gets each."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from eagertrace.ops.variables.expressions import Expr, Variable, hint
from eagertrace.ops.variables.scope import Scope
from eagertrace.tracing.watch import places
from eagertrace.tracing.watch.lessons import Groups, Lessons
from eagertrace.tracing.watch.places import Known, Place
from eagertrace.tracing.watch.tracking import Tracked, can_vary

_NUMBER_READERS = (places.item, places.field, places.cell, places.element, places.argument)
_NUMBER_READERS += (places.lookup, places.length)  # type: ignore[assignment]


class TensorLayout(NamedTuple):
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]


class Draw(NamedTuple):
    """`method(generator, *args)`, which each replay calls again."""

    variable: Variable
    generator: Known
    method: Any
    args: tuple[Any, ...]


class Variables:
    def __init__(self, scope: Scope, lessons: Lessons) -> None:
        self.scope, self.lessons = scope, lessons
        self.tracked = Tracked(scope)
        self.places: dict[Place, Variable] = {}
        self.containers: dict[Known, Variable] = {}  # Lists that a replay reads as they then are.
        self.layouts: dict[int, TensorLayout] = {}  # Of outside tensors, by id.
        self.named: dict[int, dict[int, str]] = {}  # The user's names for their dimensions.
        self.compared: list[torch.Tensor] = []  # By `is`, for a graph with named sizes.
        self.draws: list[Draw] = []
        self.unclaimed: list[Place] = []  # Variables that the present instruction has read.
        self.takes_all = False  # Every number that is read now is a variable.
        self._constants: set[Place] = set()
        self._sizes: dict[Hashable, Expr] = {}
        self._former: set[int] = set()  # What the sizes that vary were in the recording before.

    @property
    def is_active(self) -> bool:
        """Whether anything varies, or any op might give a size that does."""
        return bool(self.scope.variables or self.lessons.named) or self.lessons.values_vary

    def pin_unclaimed(self) -> None:
        while self.unclaimed:
            self.scope.pin(self.places[self.unclaimed.pop()])

    def claim(self, read: list[Place], result: Any) -> None:
        """An instruction that gives what it reads has read these places, and given `result`."""
        given = next((place for place in reversed(read) if place.value is result), None)
        if given is not None:
            self.tracked.replace_result(result, self.places[given])
        for place in read:
            if place is not given and self.tracked.find(result) is not self.places[place]:
                self.scope.pin(self.places[place])

    def is_variable(self, place: Place) -> bool:
        """A place is read. The instruction has to claim a variable there, or it is pinned."""
        if place not in self.places:
            if not can_vary(place.value) or place.reader not in _NUMBER_READERS:
                return False
            if not self.takes_all and (place in self._constants or not self._has_varied(place)):
                self._constants.add(place)
                return False
            origin = places.place_name(place.owner, place.reader, place.key)
            self.places[place] = self.scope.variable(place.value, origin)
        self.unclaimed.append(place)
        return True

    def _has_varied(self, place: Place) -> bool:
        return self.lessons.varies(places.path_to(place.owner, place.key), place.value)

    def container(self, known: Known, value: Any) -> Variable:
        if known not in self.containers:
            self.containers[known] = self.scope.variable(value, places.name_of(known))
        return self.containers[known]

    def find_sizes(self, known: Known) -> None:
        """Give a tensor from outside a variable for each size that varies."""
        shape, strides = known.metadata[3:5]
        if shape is not None and not issubclass(known.cls, torch.nn.Parameter):
            named = self.named.get(id(known.value), {})
            layout = self.layout_for(known.path, _Name(known), shape, strides, named)
            if layout is not None:
                self.layouts[id(known.value)] = layout

    def layout_for(
        self, path: int, name: object, shape: Any, strides: Any, named: dict[int, str]
    ) -> TensorLayout | None:
        """None if nothing varies. Sizes 0 and 1 never do: layout and broadcasting differ there."""
        groups = self._groups(path, shape, strides)
        if not (named or any(groups)):
            return None
        sizes = list(shape)
        for dim, size in enumerate(shape):
            if size > 1 and (group := named.get(dim) or groups[dim]):
                sizes[dim] = self._size((group, size), f"{name}.shape[{dim}]", named.get(dim, ""))
        steps, runs = list(strides), [1]
        for dim in sorted(range(len(shape)), key=lambda d: (strides[d], shape[d] == 1, -d)):
            # A stride mostly spans the dimensions inside it, and so follows from their sizes.
            spanned = [run for run in runs if hint(run) == strides[dim]]
            if spanned and (strides[dim] > 1 or shape[dim] > 1 or not groups[len(shape) + dim]):
                steps[dim] = spanned[-1]
            elif strides[dim] > 1 and (group := groups[len(shape) + dim]):
                steps[dim] = self._size((group, strides[dim]), f"{name}.stride({dim})", "")
            runs.append(steps[dim] * sizes[dim])
        _hold_order(sizes, steps)
        is_fixed = not any(isinstance(each, Expr) for each in (*sizes, *steps))
        return None if is_fixed else TensorLayout(tuple(sizes), tuple(steps))

    def _groups(self, path: int, shape: Any, strides: Any) -> Groups:
        """A tensor that is met for the first time may have been made by the call before.

        A cache is then as long as that call's prompt was. So it is taken to vary, in this recording
        alone, where it has a size that has just been seen to change.
        """
        is_new = not self.lessons.has_met(path)
        groups = self.lessons.groups(path, (*shape, *strides))
        if is_new:
            guessed = [(size, size, "guessed") if size in self._former else None for size in shape]
            return [*guessed, *groups[len(shape) :]]
        self._former.update(group[0] for group in groups[: len(shape)] if group)
        return groups

    def _size(self, key: tuple[Hashable, int], origin: str, name: str) -> Expr:
        """Sizes that have always been equal share a variable. The guards hold them to that."""
        if key not in self._sizes:
            self._sizes[key] = self.scope.size(key[1], origin, name)
        return self._sizes[key]


def _hold_order(sizes: list[Any], strides: list[Any]) -> None:
    """Results lay their dimensions out in this order, and a write needs them not to overlap."""
    dims = [dim for dim, size in enumerate(sizes) if hint(size) > 1 and hint(strides[dim])]
    for inner, outer in itertools.pairwise(sorted(dims, key=lambda dim: hint(strides[dim]))):
        if strides[outer] <= strides[inner] * (sizes[inner] - 1):  # Each answer is a condition.
            bool(strides[outer] == strides[inner] or strides[outer] > strides[inner])


class _Name:
    """A tensor's name, which is worked out only if it is needed."""

    def __init__(self, known: Known) -> None:
        self._known = known

    def __str__(self) -> str:
        return places.name_of(self._known)

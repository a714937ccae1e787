"""What the earlier recordings of a function have shown to change from call to call."""

from typing import Any

from eagertrace.tracing.watch import places
from eagertrace.tracing.watch.named_sizes import Dynamic
from eagertrace.tracing.watch.objects import PLAIN_CLASSES, same
from eagertrace.tracing.watch.places import Place

# For each size and then each stride of a tensor: None, or a key that those share which have always
# been equal. It starts with their value in the recording before.
Groups = list[tuple[Any, ...] | None]


class Lessons:
    """Everything starts as a guarded constant. What is then found with another value, varies.

    Places go by a hash of the way to them. Should two collide, a guard is merely looser.
    """

    def __init__(self, named: Dynamic | None = None) -> None:
        self.named = named or {}  # The sizes that the user has said vary.
        self.count = 0  # Of the things that have been found to vary.
        self.values_vary = False  # Integers read from tensors, and sizes that depend on values.
        self.changes: dict[int, dict[tuple[str, int], set[int]]] = {}  # By the id of the owner.
        self._numbers: dict[int, Any] = {}
        self._variables: set[int] = set()
        self._layouts: dict[int, tuple[tuple[int, ...], Groups]] = {}

    def varies(self, path: int, value: Any) -> bool:
        """Whether the number in a place is a variable. It is remembered for the next recording."""
        before = self._numbers.get(path, value)
        self._numbers[path] = value
        if type(before) is type(value) and not same(before, value):
            self.make_variable(path)
        return path in self._variables

    def make_variable(self, path: int) -> None:
        self.count += path not in self._variables
        self._variables.add(path)

    def expect_other_values(self) -> None:
        self.count += not self.values_vary
        self.values_vary = True

    def has_met(self, path: int) -> bool:
        """Whether a recording has found a tensor there."""
        return path in self._layouts

    def groups(self, path: int, numbers: tuple[int, ...]) -> Groups:
        """The same for the sizes and strides of a tensor."""
        before, groups = self._layouts.get(path, ((), []))
        if len(before) != len(numbers):
            before, groups = numbers, [None] * len(numbers)
        found: Groups = []
        for old, new, group in zip(before, numbers, groups):
            self.count += group is None and old != new
            found.append(None if group is None and old == new else (old, new))
        self._layouts[path] = numbers, found
        return found

    def learn(self, place: Place, index: int, old: Any, new: Any) -> None:
        """A place has come to hold another object."""
        if type(old) is type(new) and old is not new and type(old) not in PLAIN_CLASSES:
            name = places.place_name(place.owner, place.reader, place.key)
            seen = self.changes.setdefault(id(place.owner.value), {})
            if len(seen.setdefault((name, index), set())) < 2:
                seen[name, index].add(id(new))

    def keeps_changing(self, place: Place, index: int) -> bool:
        seen = self.changes.get(id(place.owner.value))
        if seen is None or place.reader is places.definition:
            return False
        name = places.place_name(place.owner, place.reader, place.key)
        # Moving or converting a model replaces its buffers, which should stay constants.
        return len(seen.get((name, index), ())) > places.is_registry(place.owner)

"""Where variants are kept: the graphs of a traced function or a prepared model, a `Graph`'s plans.

A cheap key finds the kind of call. Its variants are then tried in turn, by their guards.
Nothing here takes a lock. The worst that a race between threads can do is lose a variant.
"""

import itertools
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from eagertrace.ops.symbolic import active_recorder

Variant = TypeVar("Variant")
Kept = TypeVar("Kept")


class Variants(Generic[Variant]):
    """Those of one kind of call. Beyond the limit, the oldest go."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.entries: list[Variant] = []  # Oldest first. It is replaced, and never changed.

    def find(self, guard: Callable[[Variant], bool]) -> Variant | None:
        """The latest one whose guard holds."""
        for variant in self.entries[::-1]:
            if guard(variant):
                return variant
        return None

    def add(self, variant: Variant) -> None:
        self.entries = [*self.entries, variant][-self._limit :]

    def drop(self, variants: Collection[Variant | None]) -> None:
        self.entries = [each for each in self.entries if each not in variants]


@dataclass(slots=True)
class _Use(Generic[Kept]):
    kept: Kept
    time: int


_clock = itertools.count()


class ByKind(Generic[Kept]):
    """What is kept for each kind of call. Beyond the limit, the kind unused for longest goes."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._uses: dict[Hashable, _Use[Kept]] = {}

    def get(self, kind: Hashable, make: Callable[[], Kept]) -> Kept:
        use = self._uses.get(kind)
        if use is None:
            return self._add(kind, make())
        if active_recorder() is None:  # To a traced function around us, this would be an effect.
            use.time = next(_clock)
        return use.kept

    def _add(self, kind: Hashable, kept: Kept) -> Kept:
        self._uses[kind] = _Use(kept, next(_clock))
        if len(self._uses) > self._limit:
            for oldest, _ in self._by_last_use()[: -self._limit]:
                self._uses.pop(oldest, None)
        return kept

    def _by_last_use(self) -> list[tuple[Hashable, _Use[Kept]]]:
        return sorted(self._uses.copy().items(), key=lambda item: item[1].time)

    def values(self) -> list[Kept]:
        """From the kind that was used longest ago to the latest."""
        return [use.kept for _, use in self._by_last_use()]

    def __len__(self) -> int:
        return len(self._uses)

    def __reduce__(self) -> Any:
        return ByKind, (self._limit,)  # A copy or a pickle of its owner makes its own variants.

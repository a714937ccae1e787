"""Effects that a replay puts off until its last check has passed, and then has in order."""

from __future__ import annotations

from typing import Any, NamedTuple

from eagertrace.tracing.watch.places import Known


class Effect(NamedTuple):
    function: Any
    args: tuple[Any, ...]  # Objects of the call, and expressions.
    owner: Known | None = None  # The container that it changes.


class Deferred:
    def __init__(self) -> None:
        self.effects: list[Effect] = []
        self.owners: set[Known] = set()
        self.appended: dict[Known, list[Any]] = {}  # For the owners that have only been added to.

    def add(self, function: Any, *args: Any) -> None:
        self.effects.append(Effect(function, args))

    def change(self, owner: Known, method: Any, args: tuple[Any, ...], added: Any = None) -> None:
        """`added` are the items that it puts at the end, if that is all that it does."""
        if added is None:
            self.appended.pop(owner, None)
        elif owner in self.appended or owner not in self.owners:
            self.appended.setdefault(owner, []).extend(added)
        self.owners.add(owner)
        self.effects.append(Effect(method, (owner.value, *args), owner))

    def cancel(self, owner: Known) -> list[Any]:
        """The call looks into a container after all. Gives the keys and members that were added."""
        is_keyed = isinstance(owner.value, dict | set)
        dropped = [effect.args[1] for effect in self.effects if effect.owner is owner and is_keyed]
        self.effects = [effect for effect in self.effects if effect.owner is not owner]
        self.owners.discard(owner)
        self.appended.pop(owner, None)
        return dropped

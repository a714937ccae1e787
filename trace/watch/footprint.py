"""What a call read of the Python state around it, for a graph that no binding replays."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from eagertrace.tracing.guards import guard_plan
from eagertrace.tracing.watch import places
from eagertrace.tracing.watch.listener import Obstacle
from eagertrace.tracing.watch.notes import Notes
from eagertrace.tracing.watch.objects import same
from eagertrace.tracing.watch.places import Place
from eagertrace.tracing.watch.watch import Watch


class Read(NamedTuple):
    place: Place
    owner: Any
    token: Hashable  # Stands for the place's key.


class Footprint(NamedTuple):
    """It leaves out the call's arguments."""

    reads: list[Read]
    changes: list[Place]  # What the call left changed.
    overlooked: Obstacle | None  # What would have kept it from being replayed, besides those.

    def holds(self) -> bool:
        """Whether all that was read is still the same."""
        return all(same(at.reader(owner, at.key), at.value) for at, owner, _ in self.reads)

    def add_to(self, notes: Notes) -> None:
        """Guard it all for another call, which used the graph in place of making this one."""
        for place, owner, token in self.reads:
            known = notes.register(owner, places.name_of(place.owner))
            notes.note(place.reader, known, place.key, token)


def footprint_of(watch: Watch) -> Footprint:
    """Of a call that has returned, before it is bound."""
    notes, arguments = watch.notes, watch.arguments.roots

    def is_outside(place: Place) -> bool:
        return places.root_of(place.owner) not in arguments

    reads = [
        Read(place, place.owner.value, address[2])  # type: ignore[index]
        for address, place in notes.places.items()
        if place.guarded and is_outside(place)
    ]
    changes = filter(is_outside, guard_plan.find_changes(notes, arguments))
    return Footprint(reads, list(changes), notes.overlooked)

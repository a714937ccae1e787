"""Where each segment finds its tensors in a call. It is worked out once, for all calls."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from eagertrace.graph.autodiff.trial import Skeleton
from eagertrace.graph.runtime.python import Run


class Handover(NamedTuple):
    """What a forward that saves as eager does has for one segment."""

    held: list[int]  # Positions among the tensors that it hands over.
    restorer: Callable[[], Run]  # Gives the function of `Partition.saved`.


class Wiring:
    """Ports index a call's inputs, constants, results' memories, and then what is handed over."""

    def __init__(
        self,
        skeleton: Skeleton,
        number: int,
        constants: dict[int, Any],
        first_hidden: int,
        handover: Handover | None,
    ) -> None:
        segment = skeleton.segments[number]
        self.number, self.segment, self.handover = number, segment, handover
        self.results = [port for port in segment.entries if port < first_hidden]
        self.hidden_entries = segment.entries[len(self.results) :]
        self.hidden_exits = [port for port in segment.exits if port >= first_hidden]
        self.weights = [constants[port] for port in segment.exits if port in constants]
        self.packs = skeleton.packs
        self.needs = union(segment.needs)
        self.held = [first_hidden + position for position in handover.held] if handover else []
        self.private_slots = skeleton.private_slots(number)

        ports = {slot: skeleton.origins[slot] for slot in segment.slots if slot in skeleton.origins}
        viewed = {port for slot, port in ports.items() if slot not in skeleton.whole}
        whole = {port for slot, port in ports.items() if slot in skeleton.whole}
        origins = skeleton.origins_of(number)
        self.whole = origins[: len(whole)]
        # A compiled backward reads every origin through an alias.
        self.aliased = [port for port in origins if handover or port in viewed]
        places = [(port, True) for port in self.whole] + [(port, False) for port in self.aliased]
        positions = {place: position for position, place in enumerate(places)}
        # For each slot, a position among the whole tensors and then the aliases.
        self.watched = {
            slot: positions[port, slot in skeleton.whole] for slot, port in ports.items()
        }


def union(masks: Sequence[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)

"""Letting go of weights that a model no longer has, as after `load_state_dict(assign=True)`."""

import gc
import weakref
from typing import Any

import torch

from eagertrace.tracing.entry import Entry
from eagertrace.tracing.watch.objects import PLAIN_CLASSES, contents


class ReplacedWeights:
    """A graph that needs them is dropped, unless they have been replaced before and came back."""

    def __init__(self) -> None:
        self._earlier: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.has_garbage = False

    def orphans(self, entries: list[Entry]) -> list[Entry]:
        """The graphs to drop."""
        needs = {entry: _replaced_weights(entry) for entry in entries}
        found = [entry for entry, weights in needs.items() if any(map(self._is_new, weights))]
        self._earlier.update((id(x), _witness(x)) for weights in needs.values() for x in weights)
        self.has_garbage |= bool(found)
        return found

    def _is_new(self, weight: Any) -> bool:
        return self._earlier.get(id(weight)) is not _witness(weight)

    def collect(self) -> None:
        """A graph is full of cycles, and the collector does not know how much memory it holds.

        Call this on a later call than the one that dropped it, whose frames still refer to it.
        """
        if self.has_garbage:
            self.has_garbage = False
            gc.collect()


def _replaced_weights(entry: Entry) -> list[Any]:
    """The tensors and modules that a replay needs, and that are no longer in their places."""
    found = []
    for place in entry.binding.pinned_places:
        if type(place.value) in PLAIN_CLASSES:
            continue
        is_many = place.reader is contents
        held = place.value if is_many else [place.value]
        if weights := [x for x in held if issubclass(type(x), (torch.Tensor, torch.nn.Module))]:
            now = place.reader(place.owner.value, place.key)
            present = set(map(id, now if is_many else [now]))
            found += [weight for weight in weights if id(weight) not in present]
    return found


def _witness(weight: Any) -> Any:
    """What lives as long as it does. `swap_tensors` refuses a tensor with a weak reference."""
    is_dense = isinstance(weight, torch.Tensor) and weight.layout is torch.strided
    return weight.untyped_storage() if is_dense else weight

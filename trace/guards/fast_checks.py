"""Checks the guards on what normally stays as it is: pinned objects, tensor metadata and modes.

Each has a slow test that says what is meant, and a fast one that is learned whenever the slow one
passes. So the fast test only ever has to show that nothing has changed since.
"""

import collections
import itertools
import operator
from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch

from eagertrace.graph.runtime.bridge import stamp
from eagertrace.ops.private import cpython_private, system, torch_layout, torch_modes, torch_tensors
from eagertrace.ops.private.cpython_checks import objects_are_known
from eagertrace.ops.private.cpython_private import WORDS
from eagertrace.tracing.watch import places
from eagertrace.tracing.watch.modes import current_modes
from eagertrace.tracing.watch.objects import ABSENT, DICT, contents, same
from eagertrace.tracing.watch.places import Known, Place

_CLASS_READERS = (places.lookup, places.inherited, places.protocol)
_FEW = 8
_SHARED_INTEGERS = 256  # Up to here, equal integers are one object.


def _never(*_: Any) -> bool:
    return False


class Modes:
    def __init__(self, expected: dict[str, Any]) -> None:
        self.expected = expected
        self.is_inference = expected["torch.is_inference_mode_enabled()"]
        self.fast: Callable[[], bool] = _never

    def slow(self) -> bool:
        if current_modes() != self.expected:
            return False
        if not torch_modes.torch_function_mode_count():
            self.fast = torch_modes.modes_check()
        return True


class Metadata:
    """Of a tensor whose sizes vary, this leaves the sizes and strides to other guards."""

    def __init__(self, tensors: list[Known], varying: Container[Known]) -> None:
        self.varying = [known in varying for known in tensors]
        self.expected = list(map(_fixed_part, (known.metadata for known in tensors), self.varying))
        self.fast: Callable[..., bool] = _never

    def slow(self, *tensors: torch.Tensor) -> bool:
        found = map(_fixed_part, map(torch_tensors.tensor_metadata, tensors), self.varying)
        if not all(map(operator.eq, found, self.expected)):
            return False
        self.fast = torch_tensors.metadata_check(tensors, self.varying)
        return True


def _fixed_part(metadata: tuple[Any, ...], varies: bool) -> tuple[Any, ...]:
    return (*metadata[:3], len(metadata[3] or ()), *metadata[5:]) if varies else metadata


class PinnedMetadata:
    """For tensors that are the same on each call. A model has hundreds, all out of cache."""

    def __init__(self, tensors: list[Known]) -> None:
        self.tensors = [known.value for known in tensors]
        self.expected = [known.metadata for known in tensors]
        self.fast: Callable[[], bool] = _never

    def slow(self) -> bool:
        found = []
        for tensor, expected in zip(self.tensors, self.expected):
            found.append(torch_layout.metadata_words(tensor))  # First, in case a thread writes.
            if torch_tensors.tensor_metadata(tensor) != expected:
                return False
        self.fast = unchanged = stamp(itertools.chain(*found))
        if others := [tensor for tensor, words in zip(self.tensors, found) if not words]:
            check = torch_tensors.metadata_check(others)
            self.fast = lambda: unchanged() and check(*others)
        return True


def holds(place: Place) -> bool:
    now = place.reader(place.owner.value, place.key)
    return now is place.value or same(now, place.value)


def _words(place: Place) -> list[int | None]:
    """Words of memory, one of which changes if the place does. None stands for no such word."""
    reader, owner, value = place.reader, place.owner, place.owner.value
    if reader is places.item:
        return [cpython_private.dict_word(value)]
    is_sized = owner.kind is DICT or isinstance(value, list)
    if is_sized and (reader is places.length or (reader is contents and not place.value)):
        return [cpython_private.size_word(value)]
    if reader is contents and owner.kind is DICT:
        # An OrderedDict keeps its order apart from the dict.
        is_ordered = issubclass(owner.cls, collections.OrderedDict)
        return [None if is_ordered and len(place.value) > 2 else cpython_private.dict_word(value)]
    if reader is places.type_of:
        return [cpython_private.type_word(value)]
    if reader is places.field and place.key.__name__ == "__dict__":
        return [cpython_private.namespace_word(value)]
    if reader is places.field:
        return [cpython_private.field_word(value, place.key)]
    if reader is places.cell:
        return [cpython_private.cell_word(value)]
    return [*cpython_private.function_words(value)] if reader is places.definition else [None]


def _probes(place: Place) -> list[tuple[Callable[[], Any], Any]]:
    """Calls of C code and the very objects that they give while a place holds, if there are any."""
    reader, owner, key, value = place.reader, place.owner.value, place.key, place.value
    if reader is places.item:
        return [(partial(dict.get, owner, key, ABSENT), value)]
    if reader is places.member:
        return [(partial(set.__contains__, owner, key), value)]
    if reader is contents and type(owner) is list and len(value) <= _SHARED_INTEGERS:
        items = [(partial(operator.getitem, owner, at), each) for at, each in enumerate(value)]
        return [(partial(len, owner), len(value)), *items]
    if reader is places.grad and owner.is_leaf and owner.requires_grad:  # It stays a leaf.
        return [(partial(places.get_grad, owner), value)]
    is_direct = reader is places.field and value is not ABSENT
    # Some attributes are made anew each time that they are read.
    return (
        [(partial(key.__get__, owner), value)] if is_direct and reader(owner, key) is value else []
    )


def _all_hold(some: list[Place]) -> Callable[[], bool]:
    """A test of places that have no word to speak for them."""
    probes = {place: _probes(place) for place in some}
    others = [place for place in some if not probes[place]]
    calls = [call for found in probes.values() for call, _ in found]
    expected = [value for found in probes.values() for _, value in found]

    def all_hold() -> bool:
        try:
            is_identical = all(map(operator.is_, map(operator.call, calls), expected))
        except (AttributeError, IndexError, TypeError, ValueError):  # It is no longer there.
            is_identical = False
        return all(map(holds, others if is_identical else some))

    return all_hold


class PinnedPlaces:
    """The places of pinned objects.

    The fast test compares a few words of memory, such as the versions of dicts and classes, in
    native code. Only the places behind a word that has changed are read again.
    """

    def __init__(self, pinned_places: list[Place]) -> None:
        self.fast: Callable[[], bool] = _never
        self.calls = 0  # Since the slow test last ran.
        self.lock = system.new_lock()
        self.behind: dict[int, list[Place]] = collections.defaultdict(list)
        self.classes: dict[int, type] = {}
        self.verified: dict[int, int] = {}  # What each word held when its places last did.
        self.kept: dict[int, Any] = {}  # So that no address in `verified` is used again.
        self.changes: dict[int, int] = {}
        self.each_time: list[Place] = []
        class_words: dict[Known, int | None] = {}
        has_words = objects_are_known()
        for place in pinned_places:
            if not has_words:
                words: list[int | None] = [None]
            elif place.reader not in _CLASS_READERS:
                words = _words(place)
            elif cpython_private.is_immutable(place.owner.value):
                continue
            else:
                if place.owner not in class_words:
                    class_words[place.owner] = word = cpython_private.class_word(place.owner.value)
                    self.classes[word or 0] = place.owner.value
                words = [class_words[place.owner]]
            for word in words:
                (self.each_time if word is None else self.behind[word]).append(place)

    def slow(self) -> bool:
        with self.lock:
            if not all(map(holds, self.each_time)):
                return False
            changed = [word for word in self.behind if WORDS[word] != self.verified.get(word)]
            # A few words that keep changing are such as the globals of a script with a loop.
            # Many change at each step where a model is switched between training and evaluation.
            is_frequent, self.calls = min(len(changed), self.calls) <= _FEW, 0
            if not all(self._verify(word, is_frequent) for word in changed):
                return False
            if changed or self.fast is _never:
                self._learn()
            return True

    def _verify(self, word: int, is_frequent: bool) -> bool:
        has_version = word not in self.classes or cpython_private.class_word(self.classes[word])
        content = WORDS[word]  # Read first, in case another thread writes.
        behind = self.behind[word]
        values = [place.reader(place.owner.value, place.key) for place in behind]
        expected = [place.value for place in behind]
        is_identical = all(map(operator.is_, values, expected))  # The places keep those alive.
        if not is_identical and not all(map(same, values, expected)):
            return False
        self.fast = _never  # What the old stamp's words point to is about to be let go.
        self.kept[word], self.verified[word] = None if is_identical else values, content
        changes = self.changes[word] = self.changes.get(word, 0) + is_frequent
        if not has_version or changes > 2:
            self.each_time += behind
            del self.behind[word]
        return True

    def _learn(self) -> None:
        words = sorted(self.behind)
        unchanged = stamp((cpython_private.address_of(word), self.verified[word]) for word in words)
        all_hold = _all_hold(list(self.each_time))
        self.fast = (lambda: unchanged() and all_hold()) if self.each_time else unchanged

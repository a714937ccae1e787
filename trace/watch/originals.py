"""Putting the original numbers back where a watched call has left their tracked twins.

While the call is watched, `is` is shown the originals. Code that runs later has no such help.
"""

import collections
from collections.abc import Callable, Iterable
from functools import partial
from types import CellType, FrameType
from typing import Any

from eagertrace.ops.private import cpython_private
from eagertrace.tracing.watch import places
from eagertrace.tracing.watch.notes import Notes
from eagertrace.tracing.watch.objects import (
    FIELDS,
    PLAIN_CLASSES,
    contents,
    is_model,
    is_structured,
    native_base,
    slots_of,
)

MAX_ITEMS = 100_000  # After an obstacle, the call may have come by any amount of outside data.
Slot = tuple[Any, Callable[[Any], None]]  # What it holds, and how to store there.


def put_back(notes: Notes, frames: Iterable[FrameType] = (), result: Any = None) -> None:
    """In these frames' variables, in the result, and in the outside objects that were written."""
    original = notes.tracked.original
    if not notes.tracked.has_twins:
        return
    written = {id(x.value): x.value for x in notes.lines if type(x) is places.Known}
    pending = collections.deque([result, *frames, *written.values()])
    visited, budget = set[int](), MAX_ITEMS
    while pending and budget > 0:
        holder = pending.popleft()
        is_as_found = id(holder) in notes.outside and id(holder) not in written
        if id(holder) in visited or is_as_found:
            continue
        visited.add(id(holder))
        for value, store in _slots(holder):
            budget -= 1
            if original(value) is not value:
                store(original(value))
            elif type(value) not in PLAIN_CLASSES and type(value) is not FrameType:
                pending.append(value)


def _slots(holder: Any) -> Iterable[Slot]:
    cls = type(holder)
    if cls is FrameType or issubclass(cls, tuple):
        replace = partial(cpython_private.replace_operand, is_in_frame=cls is FrameType)
        for word in cpython_private.reference_words(holder):
            yield cpython_private.OBJECTS[word], partial(replace, word)
    elif cls is CellType:
        yield places.cell(holder, None), partial(setattr, holder, "cell_contents")
    elif (is_structured(cls) or is_model(cls)) and not _is_ours(cls):
        yield from _items(holder, native_base(cls))
        for slot in slots_of(cls):
            yield places.field(holder, slot), partial(slot.__set__, holder)
        descriptor = places.lookup(cls, "__dict__")
        if type(descriptor) in FIELDS and type(names := places.field(holder, descriptor)) is dict:
            yield from _items(names, dict)


def _items(container: Any, base: Any) -> Iterable[Slot]:
    if issubclass(base, dict):
        pairs = list(dict.items(container))[-MAX_ITEMS:]
        return [(value, partial(dict.__setitem__, container, key)) for key, value in pairs]
    if base is list or base is collections.deque:
        items = list(enumerate(contents(container)))[-MAX_ITEMS:]
        return [(value, partial(base.__setitem__, container, index)) for index, value in items]
    return ()


def _is_ours(cls: type) -> bool:
    """The recorder leads to the table of twins, which has to keep them alive."""
    return str(cls.__module__).startswith("eagertrace.")

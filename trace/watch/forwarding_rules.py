"""Rules for the C functions that may go on to call other functions."""

import collections
import itertools
import operator
from typing import Any

import numpy as np
import torch

from eagertrace.tracing.watch import (
    access,
    number_rules,
)
from eagertrace.tracing.watch.builtin_rules import inspect, shallow
from eagertrace.tracing.watch.listener import Call
from eagertrace.tracing.watch.notes import Notes
from eagertrace.tracing.watch.objects import (
    ABSENT,
    PLAIN_CLASSES,
    lookup,
)
from eagertrace.tracing.watch.python_rules import is_followed
from eagertrace.tracing.watch.tracking import can_vary


def deep(notes: Notes, call: Call) -> None:
    """The function's result depends on its arguments alone. It may call some of them."""
    inspect(notes, call)
    for value in (*call.args, *call.kwargs.values()):
        if type(value) not in PLAIN_CLASSES and callable(value):
            call.callbacks.append(value)
    notes.tracked.has_hidden_work |= _hides_work(call)


def map_items(notes: Notes, call: Call) -> None:
    """A Python function is watched as it takes each item, so no number need be pinned for it."""
    if call.args and is_followed(call.args[0]):
        notes.hand(*call.args, pins=False)
        shallow(notes, call)
    else:
        deep(notes, call)


def _hides_work(call: Call) -> bool:
    """Whether it makes an iterator that will look at what Python code returns to it."""
    function, args = call.function, call.args
    if function is not iter and not (isinstance(function, type) and hasattr(function, "__next__")):
        return False
    sources = args[function is map :]
    are_at_hand = all(
        type(each) in PLAIN_CLASSES or type(each) in (list, tuple) for each in sources
    )
    return not are_at_hand and function is not itertools.chain


def subscript(notes: Notes, call: Call) -> None:
    if len(call.args) < 2:
        return
    owner, key = call.args[:2]
    if issubclass(type(owner), torch.Tensor):
        call.function = lookup(type(owner), "__getitem__")
        call.is_forwarded = True
        return
    if _is_computed_item(notes, owner, key) and number_rules.compute(
        notes, call, operator.getitem, (owner, key), {}
    ):
        return
    if issubclass(type(owner), collections.defaultdict):
        access.read_field(notes, owner, lookup(collections.defaultdict, "default_factory"))
        if owner.default_factory is not None:
            call.callbacks.append(owner.default_factory)
    access.read_item(notes, owner, key)


def _is_computed_item(notes: Notes, owner: Any, key: Any) -> bool:
    """Whether a replay should look a number up anew, as in `rates[t]` or `losses[-10:]`."""
    tracked = notes.tracked
    if type(owner) in (np.ndarray, str):
        return tracked.holds(owner) or tracked.holds(key) or number_rules.is_live(notes, owner)
    if type(key) is slice:
        return type(owner) is list and number_rules.is_live(notes, owner)
    if id(key) not in tracked.objects or type(owner) not in (list, tuple, collections.deque, dict):
        return False
    try:
        return can_vary(owner[key])
    except (LookupError, TypeError):
        return False


def store_subscript(notes: Notes, call: Call) -> None:
    call.function = lookup(type(call.args[0]), "__setitem__")
    call.is_forwarded = call.function is not ABSENT


def iterate(notes: Notes, call: Call) -> None:
    (shallow if len(call.args) == 1 else deep)(notes, call)


def run_in_context(notes: Notes, call: Call) -> None:
    if len(call.args) > 1:
        notes.look(call.args[0])
        call.function, call.args = call.args[1], call.args[2:]
        call.is_forwarded = True

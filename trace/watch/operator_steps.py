"""The steps of instructions that apply an operator, compare, format or hash."""

from __future__ import annotations

import operator
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eagertrace.ops.private import cpython_private
from eagertrace.ops.private.cpython_private import OBJECTS
from eagertrace.ops.variables.open_scope import OpenScope
from eagertrace.tracing.watch import calls, number_rules
from eagertrace.tracing.watch.listener import Call
from eagertrace.tracing.watch.notes import Notes
from eagertrace.tracing.watch.objects import (
    ABSENT,
    COLLECTION,
    DICT,
    FROZEN,
    PLAIN,
    PLAIN_CLASSES,
    lookup,
)

Frame = types.FrameType
# In the order of a BINARY_OP's argument. Their in-place forms follow.
BINARY = [
    "add",
    "and",
    "floordiv",
    "lshift",
    "matmul",
    "mul",
    "mod",
    "or",
    "pow",
    "rshift",
    "sub",
    "truediv",
    "xor",
]
COMPARISONS = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge"}
_MIRRORED = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne", "gt": "lt", "ge": "le"}
_HOLDERS = (DICT, COLLECTION, FROZEN)

# The answer of a step whose instruction goes through what Python code returns to it.
CONSUMES = Call(None, (), {})
CONSUMES.consumes = True


def _function(name: str) -> Any:
    return getattr(operator, f"__{name}__")


def _computed(notes: Notes, function: Any, *args: Any) -> Call | None:
    call = Call(function, args, {})
    return call if number_rules.compute(notes, call, function, args, {}) else None


def _on_tensor(notes: Notes, frame: Frame, name: str, *args: Any) -> Call | None:
    """The recorder has to hear of a tensor's method, once anything varies."""
    method = lookup(type(args[0]), f"__{name}__")
    return calls.judge_call(notes, frame, method, args, {})


def _is_operand(value: Any) -> bool:
    return isinstance(value, Tensor | int | float | complex | np.number)


def _meets_tensor(notes: Notes, left: Any, right: Any) -> bool:
    has_tensor = issubclass(type(left), Tensor) or issubclass(type(right), Tensor)
    return has_tensor and notes.variables.is_active and _is_operand(left) and _is_operand(right)


def binary(notes: Notes, frame: Frame, top: int, number: int) -> Call | None:
    left, right, tracked = OBJECTS[top - 2], OBJECTS[top - 1], notes.tracked
    is_in_place, name = number >= len(BINARY), BINARY[number % len(BINARY)]
    if _meets_tensor(notes, left, right):
        if not isinstance(left, Tensor):
            return _on_tensor(notes, frame, f"r{name}", right, left)
        has_own = is_in_place and lookup(type(left), f"__i{name}__") is not ABSENT
        return _on_tensor(notes, frame, ("i" if has_own else "") + name, left, right)
    first, second = (_kind(notes, each) for each in (left, right))
    is_joining = first in _HOLDERS and (second in _HOLDERS or second is PLAIN)
    is_write = is_in_place and type(left) is np.ndarray
    varies = any(tracked.holds(x) or number_rules.is_outside_array(notes, x) for x in (left, right))
    is_tracked = varies and not is_joining and not is_write
    if is_tracked and (call := _computed(notes, _function(name), left, right)):
        return call
    if is_joining and is_in_place and name == "add" and type(left) is list:
        return calls.judge_call(notes, frame, list.__iadd__, (left, right), {})
    if is_joining:
        if is_in_place and id(left) in notes.outside and first is not FROZEN:
            notes.effect(notes.outside[id(left)])
        notes.look(left)  # Joining or repeating containers does not go into their items.
        if first is DICT and second is not DICT:
            notes.hand(right)
        notes.look(right)
    elif first is not PLAIN or second is not PLAIN or tracked.objects:
        notes.hand(left, right)
    return CONSUMES if first in _HOLDERS else None


def _kind(notes: Notes, value: Any) -> str:
    return FROZEN if type(value) is torch.Size else notes.kind(type(value))


def unary(notes: Notes, frame: Frame, top: int, name: str) -> Call | None:
    value = OBJECTS[top - 1]
    if _meets_tensor(notes, value, value):
        return _on_tensor(notes, frame, name, value)
    call = _computed(notes, _function(name), value) if notes.tracked.holds(value) else None
    if call is None:
        notes.hand(value)
    return call


def compare(notes: Notes, frame: Frame, top: int, name: str) -> Call | None:
    left, right, tracked = OBJECTS[top - 2], OBJECTS[top - 1], notes.tracked
    if _meets_tensor(notes, left, right):
        # Python lets a subclass, such as a parameter, answer first.
        is_special = type(left) is not type(right) and issubclass(type(right), type(left))
        if is_special or not isinstance(left, Tensor):
            return _on_tensor(notes, frame, _MIRRORED[name], right, left)
        return _on_tensor(notes, frame, name, left, right)
    if tracked.holds(left) or tracked.holds(right):
        if number_rules.compare(notes, _function(name), left, right):
            return None
        if call := _computed(notes, _function(name), left, right):
            return call
    elif type(left) in PLAIN_CLASSES and type(right) in PLAIN_CLASSES:
        return None
    notes.hand(left, right)
    return None


def identity(notes: Notes, frame: Frame, top: int, _: Any) -> None:
    """`is` must see the objects that tracked numbers have taken the place of."""
    tracked, left, right = notes.tracked, OBJECTS[top - 2], OBJECTS[top - 1]
    if isinstance(notes.variables.scope, OpenScope) and type(left) is type(right) is Tensor:
        notes.variables.compared += left, right
    if left is right or type(left) is not type(right):
        return
    for word, value in ((top - 2, left), (top - 1, right)):
        if tracked.original(value) is not value:
            tracked.pin(value)
            cpython_private.replace_operand(word, tracked.original(value))


def truth(notes: Notes, frame: Frame, top: int, _: Any) -> None:
    value = OBJECTS[top - 1]
    if id(value) in notes.tracked.objects and type(value) in (int, float):
        bool(notes.tracked.decisive(value))
    elif type(value) not in PLAIN_CLASSES or id(value) in notes.tracked.objects:
        notes.size(value)
        if notes.variables.unclaimed:  # A length that varies.
            bool(calls.length_of(notes, notes.variables.unclaimed.pop()))


def _format(notes: Notes, value: Any, convert: int, specification: str) -> Call | None:
    tracked = notes.tracked
    is_tracked = tracked.holds(value) or tracked.holds(specification)
    call = (
        _computed(notes, number_rules.formatted, value, convert, specification)
        if is_tracked
        else None
    )
    if call is None and (is_tracked or type(value) not in PLAIN_CLASSES):
        notes.hand(value, specification)
    return call


def format_by_flags(notes: Notes, frame: Frame, top: int, flags: int) -> Call | None:
    """Up to 3.12, one instruction converts and formats."""
    value, specification = (
        (OBJECTS[top - 2], OBJECTS[top - 1]) if flags & 4 else (OBJECTS[top - 1], "")
    )
    return _format(notes, value, flags & 3, specification)


def format_value(notes: Notes, frame: Frame, top: int, has_specification: bool) -> Call | None:
    return format_by_flags(notes, frame, top, 4 * has_specification)


def convert_value(notes: Notes, frame: Frame, top: int, conversion: int) -> Call | None:
    return format_by_flags(notes, frame, top, conversion)


def build_string(notes: Notes, frame: Frame, top: int, count: int) -> Call | None:
    texts = [OBJECTS[word] for word in range(top - count, top)] if notes.tracked.objects else []
    return _computed(notes, number_rules.joined, *texts) if notes.tracked.holds(texts) else None


def hash_keys(notes: Notes, frame: Frame, top: int, depths: range) -> None:
    """Operands at these depths become the keys of a dict or the members of a set."""
    if notes.tracked.objects:
        for depth in depths:
            notes.tracked.pin(OBJECTS[top - depth])

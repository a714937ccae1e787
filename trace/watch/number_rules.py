"""Operators, comparisons and pure functions on tracked numbers: each extends an expression."""

from __future__ import annotations

import bisect
import collections
import functools
import math
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from eagertrace.ops.variables.expressions import Applied, Expr, hint, maximum, minimum
from eagertrace.ops.variables.scope import Asker
from eagertrace.tracing.watch import places
from eagertrace.tracing.watch.listener import RAISED, Call
from eagertrace.tracing.watch.notes import Notes
from eagertrace.tracing.watch.objects import PLAIN_CLASSES, Refused, title
from eagertrace.tracing.watch.tracking import MAX_ITEMS, UNKNOWN, as_list, as_size, as_tuple

# On ints and floats these cannot raise, and the operands' types settle the result's.
_TOTAL = (operator.add, operator.sub, operator.mul, operator.neg, operator.pos, abs, str, repr)
_OF_INTEGERS: dict[Any, Any] = {math.prod: math.prod, torch.Size.numel: math.prod, sum: sum}
_OF_INTEGERS[min] = functools.partial(functools.reduce, minimum)
_OF_INTEGERS[max] = functools.partial(functools.reduce, maximum)
# NumPy's functions and methods that write to an argument.
_WRITERS = {"sort", "partition", "fill", "put", "resize", "setfield", "setflags", "byteswap", "at"}
_WRITERS |= {"copyto", "place", "putmask", "put_along_axis", "fill_diagonal", "__setitem__"}
# And those of the standard library's modules that count as pure.
_CHANGING = {operator.iadd, operator.iconcat, operator.imul, operator.ior, operator.delitem}
_CHANGING |= {bisect.insort_left, bisect.insort_right}


def with_keywords(function: Any, names: tuple[str, ...], *values: Any) -> Any:
    split = len(values) - len(names)
    return function(*values[:split], **dict(zip(names, values[split:])))


def joined(*texts: str) -> str:
    return "".join(texts)


def formatted(value: Any, conversion: int, specification: str) -> str:
    """A field of an f-string. The conversion is numbered as in CPython's instructions."""
    converted = (str, repr, ascii)[conversion - 1](value) if conversion else value
    return format(converted, specification)


_MAKING_TEXT = (formatted, str, repr, str.format, operator.mod)
_ASKS_FOR_CHARACTER = re.compile(r"c$|c}|%[^a-zA-Z]*c")


def numbers_in(container: Any, appended: tuple[Any, ...]) -> Any:
    """A list or a deque as it is once the call has added to it. No user's code may hide in it."""
    grown = container.copy()
    grown.extend(appended)
    if not PLAIN_CLASSES.issuperset(map(type, grown)):
        raise TypeError("it holds more than numbers")
    return grown


def is_outside_array(notes: Notes, value: Any) -> bool:
    """Whether this is an array that a replay can read as it then is."""
    known = notes.outside.get(id(value)) if type(value) is np.ndarray and notes.guards else None
    return known is not None and known not in notes.lines and value.dtype != object


def is_live(notes: Notes, value: Any) -> bool:
    """Whether this is data from outside, which a replay had better read than compare."""
    if type(value) is np.ndarray:
        return is_outside_array(notes, value)
    known = notes.outside.get(id(value)) if type(value) in (list, collections.deque) else None
    if known is None or known.whole or not notes.guards:
        return False
    path = places.path_to(known, "length")
    return known in notes.deferred.appended or notes.variables.lessons.varies(path, len(value))


def operand(notes: Notes, value: Any, *, is_indexed: bool = False) -> Any:
    """A constant or an expression for an argument of a pure function, or else UNKNOWN."""
    variables, known = notes.variables, notes.outside.get(id(value))
    if known is None:
        if type(value) is np.ndarray and value.dtype != object and not notes.tracked.holds(value):
            return value.copy()
        return notes.tracked.expression(value)
    if type(value) not in (list, collections.deque, dict, np.ndarray):
        notes.look(value)
        return notes.tracked.expression(value)
    if known in notes.deferred.appended:
        added = notes.tracked.expression(tuple(notes.deferred.appended[known]))
    elif known in notes.lines or not notes.guards:
        return UNKNOWN  # The call has changed it, and a replay reads it before any change.
    elif is_indexed or type(value) is np.ndarray:
        return variables.container(known, notes.as_it_was(known))
    else:
        added = ()
    if added is UNKNOWN or type(value) is dict or not PLAIN_CLASSES.issuperset(map(type, value)):
        return UNKNOWN
    args = variables.container(known, notes.as_it_was(known)), added
    return variables.scope.applied(numbers_in, args, value.copy())


def compute(
    notes: Notes, call: Call, function: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> bool:
    """Have the result of a pure function tracked. False if an argument does not allow that."""
    values = (*args, *kwargs.values())
    if _may_write(function, args, kwargs):
        return False
    is_indexed = function is operator.getitem
    operands = [operand(notes, each, is_indexed=is_indexed and each is args[0]) for each in values]
    if any(each is UNKNOWN for each in operands):
        return False
    if kwargs:
        function, operands = with_keywords, [function, tuple(kwargs), *operands]
    call.unwatched = True  # Some of NumPy is Python.
    call.then(functools.partial(_track_result, notes, function, operands, values))
    return True


def _may_write(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if type(function) is np.ufunc and len(args) > function.nin:
        return True
    if function in _CHANGING or getattr(function, "__module__", "") in ("_heapq", "_collections"):
        return True
    owner, name = getattr(function, "__objclass__", None), getattr(function, "__name__", "")
    if owner in (list, collections.deque, dict, set) and name not in ("index", "count"):
        return True
    is_numpys = owner is not None or type(function) is type(np.sum)
    return "out" in kwargs or (is_numpys and name in _WRITERS and function not in _COPYING)


_COPYING = (np.sort, np.partition, np.resize)


def _track_result(
    notes: Notes, function: Any, operands: list[Any], values: tuple[Any, ...], result: Any
) -> None:
    tracked, scope = notes.tracked, notes.variables.scope
    if result is RAISED or not _is_data(result):
        return notes.hand(*values)
    for value, each in zip(values, operands[-len(values) :]):
        if type(value) is np.ndarray and not np.array_equal(value, hint(each), equal_nan=True):
            raise Refused(f"{title(function)} writes to an array that varies", "Make a new one.")
    if _shares_what_may_change(notes, result, values):
        return notes.hand(*values)
    if type(result) in (bool, np.bool_):  # There is but one True, so it has to be a condition.
        notes.decide(*values)
    if function in _OF_INTEGERS and len(values) == 1 and _are_own_integers(notes, values[0]):
        return tracked.replace_result(result, _OF_INTEGERS[function](map(tracked.find, values[0])))
    if all(type(hint(each)) in (int, float, bool) for each in operands):
        number = scope.calculate(function, *operands)
    else:
        number = scope.applied(function, tuple(map(scope.resolve, operands)), kept(result))
    if not _is_safe(notes, function, operands, result):
        tracked.typed(number)
    tracked.replace_result(result, number)
    return None


def _shares_what_may_change(notes: Notes, result: Any, values: Sequence[Any]) -> bool:
    """A replay works on copies of the call's own lists and arrays, which later writes miss."""
    given = list(_mutable_parts(values))
    for part in _mutable_parts([result]):
        for other in given:
            if type(part) is type(other) is np.ndarray and not notes.tracked.holds(other):
                is_own = id(other) not in notes.outside
                if part is other or (is_own and np.may_share_memory(part, other)):
                    return True
            elif part is other and type(part) is list:
                return True
    return False


def _mutable_parts(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if type(value) in (list, np.ndarray):
            yield value
        if type(value) in (list, tuple) and not PLAIN_CLASSES.issuperset(map(type, value)):
            yield from _mutable_parts(value)


def _is_data(value: Any) -> bool:
    if type(value) in (tuple, list):
        return len(value) <= MAX_ITEMS and all(map(_is_data, value))
    if type(value) is np.ndarray:
        return value.dtype != object
    return type(value) in PLAIN_CLASSES and type(value) is not range


def kept(result: Any) -> Any:
    """The result as it is now, which the call may go on to change."""
    if type(result) in (tuple, list):
        return type(result)(map(kept, result))
    return result.copy() if type(result) is np.ndarray else result


def _are_own_integers(notes: Notes, items: Any) -> bool:
    """A list from outside holds other numbers in a replay, and another count of them."""
    is_own_list = type(items) is list and id(items) not in notes.outside
    is_fixed = is_own_list or type(items) in (tuple, torch.Size)
    return is_fixed and all(type(item) is int for item in items)


def _is_safe(notes: Notes, function: Any, operands: list[Any], result: Any) -> bool:
    """Whether a replay may put off computing it, since nothing can go wrong."""
    types = {type(hint(each)) for each in operands}
    if function in (joined, as_tuple, as_list) or (function is len and types == {str}):
        return True
    if type(result) is str and function in _MAKING_TEXT and all(map(_is_text_of_sizes, operands)):
        return True
    if function is formatted:
        value, _, specification = operands
        is_number = type(hint(value)) in (int, float, str)
        return is_number and type(specification) is str and "c" not in specification
    if not types <= {int, float, bool}:
        return False
    if function is operator.truediv or (
        function in (operator.floordiv, operator.mod) and types == {int}
    ):
        return notes.variables.scope.compare(operator.ne, operands[1], 0)
    return function in _TOTAL or function is float or (function in (min, max) and len(types) == 1)


def _is_text_of_sizes(operand: Any) -> bool:
    """Whether an operand of formatting is a constant, an integer or a shape. `%c` could raise."""
    if type(operand) is Applied and operand.function in (as_tuple, as_list, as_size):
        return all(map(_is_text_of_sizes, operand.args))
    if isinstance(operand, Expr):
        return type(operand.hint) is int
    return type(operand) is not str or not _ASKS_FOR_CHARACTER.search(operand)


def compare(notes: Notes, function: Any, left: Any, right: Any) -> bool:
    """Make a comparison of numbers, or of tuples of them, a condition. False for anything else."""
    if not (_are_numbers(notes, left) and _are_numbers(notes, right)):
        return False
    try:
        with notes.variables.scope.asked_by(Asker.PYTHON):
            function(_decisive(notes, left), _decisive(notes, right))
    except TypeError:
        return False
    return True


def _are_numbers(notes: Notes, value: Any) -> bool:
    if type(value) in (tuple, torch.Size) or (
        type(value) is list and id(value) not in notes.outside
    ):
        notes.look(value)
        return all(_are_numbers(notes, item) for item in value)
    if type(value) is float and value != value:
        return False  # In a container it equals itself, if it is the very same object.
    return type(value) in (int, float, bool, type(None)) or (
        type(value) is str and not notes.tracked.holds(value)
    )


def _decisive(notes: Notes, value: Any) -> Any:
    if type(value) in (tuple, torch.Size, list):
        items = [_decisive(notes, item) for item in value]
        return items if type(value) is list else tuple(items)
    return notes.tracked.decisive(value)

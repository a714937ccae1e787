"""Values that a call reads from tensors only to return them, as in `return loss.item()`.

Nothing can depend on such a value, so a replay need not check it: it reads the value anew from an
output of the graph. The bytecode shows this, if it takes the value straight to the call's end.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor

from eagertrace.ops.private import cpython_private
from eagertrace.tracing.watch.objects import ABSENT, Refused, contents

# Where a value is in nested displays, from the inside: its index, and the length of the display.
Route = list[tuple[int, int]]

_READERS = (Tensor.item, Tensor.tolist, Tensor.numpy, float, int)
# Instructions by which of the operands they take: none, the top one, or some for one result.
_TAKE_NONE = {"NOP", "PUSH_NULL", "KW_NAMES", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_GLOBAL"}
_TAKE_NONE |= {"LOAD_DEREF", "LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_LOAD_FAST"}
_TAKE_NONE |= {"LOAD_FAST_BORROW", "LOAD_FAST_BORROW_LOAD_FAST_BORROW"}
_TAKE_TOP = {"POP_TOP", "STORE_FAST", "LOAD_ATTR", "LOAD_METHOD", "UNARY_NEGATIVE"}
_LEAVE_ONE = {"PRECALL", "CALL", "CALL_KW", "BINARY_OP", "BINARY_SUBSCR", "BINARY_SLICE"}
_LEAVE_ONE |= {"COMPARE_OP", "BUILD_SLICE"}
_DISPLAYS = {"BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP"}


@dataclass
class Reading:
    reader: Any
    tensor: Tensor
    route: Route
    value: Any = ABSENT  # What the recorded call read.


def is_reading(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call takes values out of a tensor."""
    if len(args) != 1 or kwargs or id(function) not in map(id, _READERS):
        return False
    return issubclass(type(args[0]), Tensor) and not args[0].is_complex()


def cannot_fail(reader: Any, tensor: Tensor) -> bool:
    return reader is not int or not tensor.is_floating_point()


def shares_memory(reader: Any) -> bool:
    return reader is Tensor.numpy


def route_through(frames: Sequence[FrameType]) -> Route | None:
    """Where the result of the innermost frame's instruction ends up, if each only returns it."""
    route: Route = []
    return route if all(_only_returns(frame, route) for frame in frames) else None


def _only_returns(frame: FrameType, route: Route) -> bool:
    above = 0  # Operands on top of the value.
    for offset, name, argument in cpython_private.instructions(frame.f_code):
        if offset <= frame.f_lasti:
            continue
        if name == "RETURN_VALUE":
            return above == 0
        if name == "SWAP":
            above = {0: argument - 1, argument - 1: 0}.get(above, above)
            continue
        after = above + cpython_private.stack_effect(name, argument)
        if name in _DISPLAYS and after <= 0:
            index, is_value = divmod(-after, 2) if name == "BUILD_MAP" else (-after, 1)
            if not is_value:
                return False
            route.append((index, argument))
            after = 0
        elif name in _TAKE_TOP or name in _LEAVE_ONE:
            if (above if name in _TAKE_TOP else after) <= 0:
                return False
        elif name not in _TAKE_NONE and name not in _DISPLAYS:
            return False
        above = after
    return False


def put_in(result: Any, reading: Reading, depth: int = 0) -> Any:
    """The result, with the reading in the place of its value."""
    if depth == len(reading.route):
        if result is reading.value:
            return reading
    elif type(result) in (tuple, list, dict) and len(result) == reading.route[-1 - depth][1]:
        items, index = list(contents(result)), reading.route[-1 - depth][0]
        position = 2 * index + 1 if type(result) is dict else index
        items[position] = put_in(items[position], reading, depth + 1)
        return type(result)(zip(items[::2], items[1::2]) if type(result) is dict else items)
    raise dropped()


def dropped() -> Refused:
    return Refused(
        "it reads a value from a tensor to return it, and then returns something else",
        "A replay could not tell when that happens. Return the tensor.",
    )

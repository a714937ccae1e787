"""What each bytecode instruction reads or writes.

A step runs just before its instruction. It takes the notes, the running frame, the word after the
last operand, and what was decoded for it. It may return a call for the watcher to follow.
"""

import functools
import inspect
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from eagertrace.ops.private import cpython_private
from eagertrace.ops.private.cpython_private import NULL, OBJECTS, VERSION, WORDS
from eagertrace.tracing.watch import (
    access,
    calls,
    forwarding_rules,
    number_rules,
    operator_steps,
    places,
)
from eagertrace.tracing.watch.listener import Call
from eagertrace.tracing.watch.notes import Notes, defines_class
from eagertrace.tracing.watch.objects import ABSENT, C_METHODS, Refused, lookup
from eagertrace.tracing.watch.operator_steps import CONSUMES
from eagertrace.tracing.watch.python_rules import is_followed

Frame = types.FrameType
Step = Callable[[Notes, Frame, int, Any], Call | None]

_PASSES_ON = Call(None, (), {})
_PASSES_ON.consumes = _PASSES_ON.keeps = True


def _load_global(notes: Notes, frame: Frame, top: int, name: str) -> None:
    if (name, id(frame.f_globals)) not in notes.seen:
        access.read_global(notes, frame, name)


def _store_global(notes: Notes, frame: Frame, top: int, name: str) -> None:
    notes.write(places.item, notes.register(frame.f_globals, ""), name)


def _delete_global(notes: Notes, frame: Frame, top: int, name: str) -> None:
    access.delete_item(notes, notes.register(frame.f_globals, "").value)


def _cell_step(note: Callable[..., Any]) -> Step:
    def step(notes: Notes, frame: Frame, top: int, index: int) -> None:
        word = cpython_private.frame_word(frame) + cpython_private.LOCALS_OFFSET + index
        known = notes.outside.get(id(OBJECTS[word]))
        if known is not None:
            note(notes, places.cell, known)

    return step


def _load_attribute(notes: Notes, frame: Frame, top: int, name: str) -> Call | None:
    owner = OBJECTS[top - 1]
    if id(owner) in notes.tracked.objects and type(lookup(type(owner), name)) not in C_METHODS:
        return calls.judge_call(notes, frame, getattr, (owner, name), {})
    if (id(owner), name) not in notes.seen:
        access.read_attribute(notes, owner, name)
    return None


def _load_inherited(notes: Notes, frame: Frame, top: int, name: str) -> None:
    access.read_inherited(notes, OBJECTS[top - 2], OBJECTS[top - 1], name)


def _store_attribute(notes: Notes, frame: Frame, top: int, name: str) -> None:
    access.write_attribute(notes, OBJECTS[top - 1], name, OBJECTS[top - 2])


def _delete_attribute(notes: Notes, frame: Frame, top: int, name: str) -> None:
    access.write_attribute(notes, OBJECTS[top - 1], name)


def _import(notes: Notes, frame: Frame, top: int, name: str) -> None:
    access.read_import(notes, frame, name, OBJECTS[top - 2])


def _subscript(notes: Notes, frame: Frame, top: int, is_slice: bool) -> Call | None:
    owner = OBJECTS[top - 2 - is_slice]
    is_simple = type(owner) in _SIMPLE_CONTAINERS and id(owner) not in notes.outside
    if is_simple and not notes.tracked.objects:
        return None
    key = slice(OBJECTS[top - 2], OBJECTS[top - 1]) if is_slice else OBJECTS[top - 1]
    call = Call(None, (owner, key), {})
    calls.apply(forwarding_rules.subscript, notes, call)
    return call


def store_subscript(notes: Notes, frame: Frame, top: int, is_slice: bool) -> Call | None:
    owner = OBJECTS[top - 2 - is_slice]
    if type(owner) is dict and id(owner) not in notes.outside:
        notes.tracked.pin(OBJECTS[top - 1])
        return None
    key = slice(OBJECTS[top - 2], OBJECTS[top - 1]) if is_slice else OBJECTS[top - 1]
    call = Call(None, (owner, key, OBJECTS[top - 3 - is_slice]), {})
    calls.apply(forwarding_rules.store_subscript, notes, call)
    return call


def _delete_subscript(notes: Notes, frame: Frame, top: int, _: Any) -> None:
    notes.tracked.pin((OBJECTS[top - 2], OBJECTS[top - 1]))
    access.delete_item(notes, OBJECTS[top - 2])


def _contains(notes: Notes, frame: Frame, top: int, _: Any) -> Call:
    owner, key = OBJECTS[top - 1], OBJECTS[top - 2]
    is_tracked = notes.tracked.holds(owner) or notes.tracked.holds(key)
    if not (is_tracked and number_rules.compare(notes, operator.contains, owner, key)):
        access.read_membership(notes, owner, key)
    return CONSUMES


def _hash_items(notes: Notes, frame: Frame, top: int, _: Any) -> Call:
    (notes.hand if notes.tracked.objects else notes.look)(OBJECTS[top - 1])
    return CONSUMES


def _iterate(notes: Notes, frame: Frame, top: int, depth: int) -> Call:
    notes.look(OBJECTS[top - depth])
    return _PASSES_ON


def _next(notes: Notes, frame: Frame, top: int, depth: int) -> Call | None:
    return None if type(OBJECTS[top - depth]) is types.GeneratorType else CONSUMES


def _enter(notes: Notes, frame: Frame, top: int, _: Any) -> Call | None:
    manager = OBJECTS[top - 1]
    method = access.class_attribute(notes, type(manager), "__enter__")
    access.class_attribute(notes, type(manager), "__exit__")
    return None if method is ABSENT else calls.judge_call(notes, frame, method, (manager,), {})


def _match_class(notes: Notes, frame: Frame, top: int, count: int) -> None:
    subject, cls, names = OBJECTS[top - 3], OBJECTS[top - 2], OBJECTS[top - 1]
    positional = access.class_attribute(notes, cls, "__match_args__") if count else ()
    for name in (*(() if positional is ABSENT else positional[:count]), *names):
        access.read_attribute(notes, subject, name)


def _make_function(notes: Notes, frame: Frame, top: int, _: Any) -> Call:
    call = Call(None, (), {})
    call.after = lambda function: notes.fresh_functions.add(id(function))
    return call


def _call(notes: Notes, frame: Frame, top: int, shape: tuple[int, Any]) -> Call | None:
    count, names = shape
    if names is None:  # They are on the stack.
        top -= 1
        names = OBJECTS[top]
    first = top - count - 2
    if WORDS[first] == NULL:
        first += 1
    function = OBJECTS[first]
    if function is isinstance or is_followed(function):
        return None
    if function is operator.is_ or function is operator.is_not:
        operator_steps.identity(notes, frame, top, None)
    start = first + 2 if WORDS[first + 1] == NULL and first + 1 < top else first + 1
    values = [OBJECTS[word] for word in range(start, top)]
    if not names:
        return calls.judge_call(notes, frame, function, tuple(values), {})
    split = len(values) - len(names)
    return calls.judge_call(
        notes, frame, function, tuple(values[:split]), dict(zip(names, values[split:]))
    )


def _call_unpacked(notes: Notes, frame: Frame, top: int, has_keywords: int) -> Call | None:
    kwargs: dict[str, Any] = {}
    if has_keywords or VERSION >= (3, 14):
        top -= 1
        kwargs = {} if WORDS[top] == NULL else OBJECTS[top]
    args = OBJECTS[top - 1]
    function = OBJECTS[top - 3] if WORDS[top - 2] == NULL else OBJECTS[top - 2]
    notes.look(args)
    if type(args) in (tuple, list, range, torch.Size):
        return calls.judge_call(notes, frame, function, tuple(args), kwargs)
    return calls.judge_unseen(notes, Call(function, (), kwargs), args)


def is_call(step: Step) -> bool:
    return step is _call or step is _call_unpacked


def _unsupported(notes: Notes, frame: Frame, top: int, name: str) -> None:
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        raise defines_class(frame.f_code.co_name)
    raise Refused(
        f"it uses the instruction {name}",
        "That cannot be watched. Do it outside the traced function.",
    )


_SIMPLE_CONTAINERS = frozenset({tuple, list, dict, str, torch.Size})
_load_cell = _cell_step(Notes.note)
LOADS = frozenset(
    {_load_global, _load_cell, _load_attribute, _subscript}
)  # They give what they read.
_NAMED: dict[str, Step] = {
    **dict.fromkeys(("LOAD_GLOBAL", "LOAD_NAME"), _load_global),
    "STORE_GLOBAL": _store_global,
    "DELETE_GLOBAL": _delete_global,
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"), _load_attribute),
    "LOAD_SUPER_ATTR": _load_inherited,
    "STORE_ATTR": _store_attribute,
    "DELETE_ATTR": _delete_attribute,
    "IMPORT_NAME": _import,
}
_WITH_ARGUMENT: dict[str, Step] = {
    **dict.fromkeys(("LOAD_DEREF", "DELETE_DEREF"), _load_cell),
    "STORE_DEREF": _cell_step(Notes.write),
    "CALL_FUNCTION_EX": _call_unpacked,
    "FORMAT_VALUE": operator_steps.format_by_flags,
    "CONVERT_VALUE": operator_steps.convert_value,
    "BUILD_STRING": operator_steps.build_string,
    "BINARY_OP": operator_steps.binary,
    "MATCH_CLASS": _match_class,
}


def _each(names: str, step: Step | None, detail: Any = None) -> dict[str, Any]:
    return dict.fromkeys(names.split(), step and (step, detail))


_FIXED: dict[str, tuple[Step, Any] | None] = {
    **_each("BINARY_SUBSCR", _subscript, False),
    **_each("BINARY_SLICE", _subscript, True),
    **_each("STORE_SUBSCR", store_subscript, False),
    **_each("STORE_SLICE", store_subscript, True),
    **_each("DELETE_SUBSCR", _delete_subscript),
    **_each("CONTAINS_OP", _contains),
    **_each("IS_OP", operator_steps.identity),
    **_each("SET_ADD", operator_steps.hash_keys, range(1, 2)),
    **_each("MAP_ADD", operator_steps.hash_keys, range(2, 3)),
    **_each("SET_UPDATE", _hash_items),
    **_each("FOR_ITER", _next, 1),
    **_each("SEND", _next, 2),
    **_each("BEFORE_WITH", _enter),
    **_each("MAKE_FUNCTION", _make_function),
    **_each(
        "TO_BOOL UNARY_NOT GET_LEN JUMP_IF_FALSE_OR_POP JUMP_IF_TRUE_OR_POP", operator_steps.truth
    ),
    **_each("POP_JUMP_FORWARD_IF_FALSE POP_JUMP_FORWARD_IF_TRUE", operator_steps.truth),
    **_each("POP_JUMP_BACKWARD_IF_FALSE POP_JUMP_BACKWARD_IF_TRUE", operator_steps.truth),
    **_each(
        "POP_JUMP_IF_FALSE POP_JUMP_IF_TRUE", operator_steps.truth if VERSION < (3, 13) else None
    ),
    **_each("GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX", _iterate, 1),
    **_each("LIST_EXTEND DICT_UPDATE DICT_MERGE", _iterate, 1),
    **_each("MATCH_KEYS", _iterate, 2),
    **_each("UNARY_NEGATIVE", operator_steps.unary, "neg"),
    **_each("UNARY_POSITIVE", operator_steps.unary, "pos"),
    **_each("UNARY_INVERT", operator_steps.unary, "invert"),
    **_each("FORMAT_SIMPLE", operator_steps.format_value, False),
    **_each("FORMAT_WITH_SPEC", operator_steps.format_value, True),
    # These touch nothing but the frame and objects that are being made.
    **_each(
        """
        NOP NOT_TAKEN RESUME POP_TOP POP_ITER PUSH_NULL COPY SWAP PRECALL KW_NAMES MAKE_CELL
        COPY_FREE_VARS LOAD_CLOSURE LOAD_CONST LOAD_SMALL_INT LOAD_COMMON_CONSTANT LOAD_SPECIAL
        LOAD_ASSERTION_ERROR LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_AND_CLEAR LOAD_FAST_LOAD_FAST
        LOAD_FAST_BORROW LOAD_FAST_BORROW_LOAD_FAST_BORROW STORE_FAST STORE_FAST_LOAD_FAST
        STORE_FAST_STORE_FAST DELETE_FAST BUILD_TUPLE BUILD_LIST BUILD_SLICE
        BUILD_CONST_KEY_MAP LIST_APPEND LIST_TO_TUPLE
        SET_FUNCTION_ATTRIBUTE JUMP_FORWARD JUMP_BACKWARD_NO_INTERRUPT POP_JUMP_IF_NONE
        POP_JUMP_IF_NOT_NONE POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE
        POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE JUMP_BACKWARD END_FOR END_SEND
        RETURN_VALUE RETURN_CONST RETURN_GENERATOR YIELD_VALUE CLEANUP_THROW RAISE_VARARGS RERAISE
        PUSH_EXC_INFO POP_EXCEPT CHECK_EXC_MATCH CHECK_EG_MATCH PREP_RERAISE_STAR WITH_EXCEPT_START
        MATCH_MAPPING MATCH_SEQUENCE LOAD_BUILD_CLASS LOAD_LOCALS STORE_NAME
        """,
        None,
    ),
}
_SUBSCRIPT_OPERATOR = 26  # From 3.14 on, `a[b]` is a BINARY_OP.


class Decoded:
    """The steps of a code object, by offset."""

    __slots__ = ("reference", "steps", "tops")

    def __init__(self, code: types.CodeType) -> None:
        # Code objects compare by value, so the cache goes by id and forgets them as they die.
        self.reference = weakref.ref(code, functools.partial(DECODED.pop, id(code)))
        self.steps: list[tuple[Step, Any] | None] = [None] * len(code.co_code)
        self.tops: dict[int, int] = {}  # The size of the frame where something has to be done.
        depths = {} if cpython_private.KNOWS_STACK_TOP else cpython_private.stack_depths(code)
        count, follows_step = cpython_private.local_count(code), False
        names: Any = ()
        for offset, name, argument in cpython_private.instructions(code):
            if name == "KW_NAMES":
                names = code.co_consts[argument]
            elif name in ("CALL", "CALL_KW"):
                self.steps[offset] = (_call, (argument, names if name == "CALL" else None))
                names = ()
            else:
                self.steps[offset] = _decode(code, name, argument)
            if (self.steps[offset] or follows_step) and offset in depths:
                self.tops[offset] = count + depths[offset]
            follows_step = self.steps[offset] is not None
        DECODED[id(code)] = self


DECODED: dict[int, Decoded] = {}


def _decode(code: types.CodeType, name: str, argument: int) -> tuple[Step, Any] | None:
    if name == "BINARY_OP" and argument == _SUBSCRIPT_OPERATOR:
        name = "BINARY_SUBSCR"
    elif name == "COMPARE_OP":
        return operator_steps.compare, operator_steps.COMPARISONS[
            cpython_private.comparison_of(argument)
        ]
    elif name == "BUILD_SET":
        return operator_steps.hash_keys, range(1, argument + 1)
    elif name == "BUILD_MAP":
        return (operator_steps.hash_keys, range(2, 2 * argument + 1, 2)) if argument else None
    elif name == "CALL_INTRINSIC_1" and argument in (3, 5, 6):
        name = "UNARY_POSITIVE" if argument == 5 else "NOP"  # The others only convert a value.
    if name in _FIXED:
        return _FIXED[name]
    if name in _NAMED:
        return _NAMED[name], cpython_private.name_of(code, name, argument)
    return (_WITH_ARGUMENT[name], argument) if name in _WITH_ARGUMENT else (_unsupported, name)

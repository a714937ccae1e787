"""Tries what `cpython_private` assumes of frames and objects, on live ones."""

import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from eagertrace.ops.private import cpython_private
from eagertrace.ops.private.assumptions import assumption, expect
from eagertrace.ops.private.cpython_private import WORDS, address_of


def _pair(first: object, second: object) -> Iterator[object]:
    yield first, second, (yield None)


@assumption(None)
def frames_are_known() -> bool:
    """A generator holds its frame's data, so the pointer to those can be tried first."""
    first, second, what = object(), object(), "this Python's frames"
    generator: Any = _pair(first, second)
    next(generator)
    word, code = cpython_private.frame_word(generator.gi_frame), _pair.__code__
    expect(0 < address_of(word) - id(generator) < sys.getsizeof(generator), what)

    def holds(offset: int, value: object) -> bool:
        return WORDS[word + offset] & ~3 == id(value)

    expect(holds(cpython_private.FUNCTION_OFFSET, _pair), what)
    # The two locals, and then the same two as operands.
    count = cpython_private.local_count(code)
    for position, value in ((0, first), (1, second), (count, first), (count + 1, second)):
        expect(holds(cpython_private.LOCALS_OFFSET + position, value), what)
    if cpython_private.KNOWS_STACK_TOP:
        expect(WORDS[word + cpython_private.STACK_TOP_OFFSET] & 0xFFFF_FFFF == count + 2, what)
    expect(int.__basicsize__ == 24 and int.__itemsize__ == 4, "this Python's integers")
    for number in (-3, 0, 7):
        twin = cpython_private.unshared_int(number)
        expect(twin is not number and twin + 1 == number + 1, "this Python's integers")
    return True


@assumption("Guards read each attribute and item.")
def objects_are_known() -> bool:
    """Each word has to change with what it speaks for."""

    class Probe:
        __slots__ = ("__dict__", "field")

    function = types.FunctionType(_pair.__code__, {})
    instance, items, cell = Probe(), list[int](), types.CellType()
    mapping = {"key": 0}
    size_word, field_word = cpython_private.size_word, cpython_private.field_word
    _expect_change(size_word(items), lambda: items.append(0), "lists")
    _expect_change(size_word(mapping), lambda: mapping.update(other=0), "dicts")
    _expect_change(cpython_private.dict_word(mapping), lambda: mapping.update(key=1), "dicts")
    _expect_change(cpython_private.class_word(Probe), lambda: setattr(Probe, "new", 0), "classes")
    expect(WORDS[cpython_private.type_word(instance)] == id(Probe), "this Python's objects")
    _expect_store(cpython_private.cell_word(cell), cell, "cell_contents", object())
    _expect_store(cpython_private.namespace_word(instance), instance, "__dict__", {})

    slot = vars(Probe)["field"]
    expect(cpython_private.is_member_known(slot, Probe), "this Python's slots")
    _expect_store(field_word(instance, slot), instance, "field", object())
    fields = {"__code__": function.__code__.replace(), "__defaults__": (0,), "__kwdefaults__": {}}
    for word, (name, value) in zip(cpython_private.function_words(function), fields.items()):
        _expect_store(word, function, name, value)
    for name in ("__name__", "__qualname__"):
        _expect_store(field_word(function, vars(types.FunctionType)[name]), function, name, name)
    return True


def _expect_change(word: int | None, change: Callable[[], object], what: str) -> None:
    if word is not None:
        before = WORDS[word]
        change()
        expect(WORDS[word] != before, f"this Python's {what}")


def _expect_store(word: int | None, owner: object, name: str, value: object) -> None:
    setattr(owner, name, value)
    expect(word is None or WORDS[word] == id(value), f"where this Python keeps {name}")

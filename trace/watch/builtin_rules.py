"""Rules for the C functions of Python itself. Each notes what a call is about to read or write."""

import collections
import string
import sys
from collections.abc import Callable
from typing import Any

import torch

from eagertrace.ops.private import cpython_private
from eagertrace.tracing.sources import is_library
from eagertrace.tracing.watch import access, places
from eagertrace.tracing.watch.listener import RAISED, Call
from eagertrace.tracing.watch.notes import Notes, defines_class
from eagertrace.tracing.watch.objects import C_METHODS, Refused, title

Rule = Callable[[Notes, Call], None]


def impure(notes: Notes, call: Call) -> None:
    name = title(call.function)
    owner = type(call.args[0]) if type(call.function) in C_METHODS and call.args else None
    if (owner is not None and "random" in owner.__module__) or "numpy.random" in name:
        raise Refused(
            f"it calls {name}, which is no draw that a replay can repeat",
            "Seed and copy generators outside the traced function.",
        )
    if call.function is torch.Generator.get_state:
        raise Refused(
            "it saves the state of a random generator, as activation checkpointing does",
            "A replay could not go back to that state. Do it outside the traced function.",
        )
    raise Refused(
        f"it calls {name}, which may have effects or depend on hidden state",
        "A replay would skip that call. Make it outside the traced function.",
        may_settle=owner is not None and owner.__module__ == "_thread",
    )


def lock(notes: Notes, call: Call) -> None:
    """A lock may keep other threads from what a replay reads. That of `getLogger` does not."""
    if not call.args or call.args[0] is not cpython_private.LOGGING_LOCK:
        impure(notes, call)


def blind(notes: Notes, call: Call) -> None:
    """The function keeps its arguments, or looks only at their classes."""


def by_value(notes: Notes, call: Call) -> None:
    """As `blind`, but it may look at numbers and strings, or keep them where C code will."""


def shallow(notes: Notes, call: Call) -> None:
    """The function goes through its arguments' items, but not into them."""
    call.consumes = call.keeps = True
    for value in (*call.args, *call.kwargs.values()):
        notes.look(value)


def hashes(notes: Notes, call: Call) -> None:
    """As `shallow`, for a function that makes a set."""
    shallow(notes, call)
    call.keeps = False
    if notes.tracked.objects:
        for value in call.args:
            notes.hand(value)


def inspect(notes: Notes, call: Call) -> None:
    """As `deep`, for a function that calls none of its arguments."""
    call.consumes = True
    notes.hand(*call.args, *call.kwargs.values())


def on_first(count: int, note: Callable[..., None]) -> Rule:
    """A rule that passes the first few arguments on. With fewer, the call is going to raise."""

    def rule(notes: Notes, call: Call) -> None:
        if len(call.args) >= count:
            note(notes, *call.args[:count])

    return rule


items = on_first(1, Notes.look)
size = on_first(1, Notes.size)
change = on_first(1, access.delete_item)
contains = on_first(2, access.read_membership)
all_attributes = on_first(1, access.read_all_attributes)
get = on_first(2, access.read_item)
get_attribute = on_first(2, access.read_attribute)
set_attribute = on_first(3, access.write_attribute)
set_attribute_directly = on_first(3, access.write_attribute_directly)


def extend(notes: Notes, call: Call) -> None:
    change(notes, call)
    shallow(notes, call)


def grow(notes: Notes, call: Call) -> None:
    """`append` and its kin. While the call does not look into the container, they are put off."""
    if len(call.args) < 2:
        return
    owner, *args = call.args
    known, name = notes.outside.get(id(owner)), call.function.__name__
    is_many = name in ("extend", "__iadd__")
    if is_many:
        shallow(notes, Call(None, tuple(args), {}))
        call.consumes = call.keeps = True
    is_listed = not is_many or type(args[0]) in (list, tuple)
    if (
        known is None
        or known.whole
        or not notes.guards
        or not is_listed
        or known.cls not in _GROWING
    ):
        notes.tracked.pin(args[0] if isinstance(owner, set | dict) else None)
        return access.delete_item(notes, owner)
    notes.effect(known)
    notes.before_change(known)
    notes.before_growing(known)
    added = tuple(args[0]) if is_many else tuple(args) if name == "append" else None
    notes.deferred.change(known, call.function, (added,) if is_many else tuple(args), added)


_GROWING = (list, collections.deque, set, dict)


def set_item(notes: Notes, call: Call) -> None:
    """A store in a dict. Under a key that varies, as in a history by step, it is put off."""
    if len(call.args) == 3:
        known = notes.outside.get(id(call.args[0]))
        is_untouched = known is not None and (
            known in notes.deferred.owners or not notes.has_read(known)
        )
        if notes.tracked.holds(call.args[1]) and is_untouched and type(call.args[0]) is dict:
            return grow(notes, call)
        access.write_item(notes, *call.args[:2])


def set_element(notes: Notes, call: Call) -> None:
    if len(call.args) == 3:
        notes.tracked.pin(call.args[1])
        extend(notes, Call(None, call.args[: 2 + (type(call.args[1]) is slice)], {}))
        call.consumes = call.keeps = True


def pairs(notes: Notes, call: Call) -> None:
    """`dict(...)` and `update`, which go into their arguments' items only to split pairs."""
    for value in call.args:
        if issubclass(type(value), dict):
            notes.look(value)
        else:
            call.consumes = True
            notes.hand(value)


def pop(notes: Notes, call: Call) -> None:
    is_there = len(call.args) < 2 or dict.__contains__(*call.args[:2])
    (change if is_there else get)(notes, call)


def set_default(notes: Notes, call: Call) -> None:
    get(notes, call)
    if len(call.args) > 1 and not dict.__contains__(*call.args[:2]):
        access.write_item(notes, *call.args[:2])


def type_of(notes: Notes, call: Call) -> None:
    if len(call.args) != 1:
        impure(notes, call)


def define_class(notes: Notes, call: Call) -> None:
    _, name, *bases = call.args
    if call.kwargs or any(
        type(base) not in (type, type(torch.autograd.Function)) for base in bases
    ):
        raise defines_class(name)
    for base in bases:
        access.class_attribute(notes, base, "__init_subclass__")

    def after(cls: Any) -> None:
        if cls is not RAISED:
            notes.fresh_classes[id(cls)] = cls
            if (
                id(cls) in notes.outside
            ):  # A `__set_name__` or an `__init_subclass__` has used it already.
                notes.check_class(cls)

    call.after = after


def variables(notes: Notes, call: Call) -> None:
    if call.args:
        return access.read_attribute(notes, call.args[0], "__dict__")
    for cell in cpython_private.function_of(call.frame).__closure__ or ():
        if id(cell) in notes.outside:
            notes.note(places.cell, notes.outside[id(cell)])


def identity(notes: Notes, call: Call) -> None:
    """Torch and the standard library only tell objects apart by it. Others may keep it."""
    known = notes.outside.get(id(call.args[0])) if call.args else None
    if known is not None and not is_library(call.frame):
        notes.pinned.add(known)


def weak_reference(notes: Notes, call: Call) -> None:
    """It may be looked up among others, to which only the very same object would be equal."""
    notes.pinned.update(notes.outside[id(each)] for each in call.args if id(each) in notes.outside)


def handled_exception(notes: Notes, call: Call) -> None:
    if sys.exception() is notes.exception:  # It is the caller's.
        access.ask_again(notes, sys.exception, (), {}, "sys.exception")


def format_string(notes: Notes, call: Call) -> None:
    inspect(notes, call)
    pending = [call.args[0]] if call.args else []
    while pending:
        for _, field, specification, _ in string.Formatter().parse(pending.pop()):
            pending += [specification] if specification else []
            if field and ("." in field or "[" in field):
                raise Refused(
                    f"it formats the field {{{field}}}",
                    "What str.format reads for it cannot be guarded. Use an f-string.",
                )


def descriptor(notes: Notes, call: Call) -> None:
    if len(call.args) > 1 and call.args[1] is not None:
        is_read = call.function.__name__ == "__get__"
        note: Any = access.read_field if is_read else access.write_field
        note(notes, call.args[1], call.args[0], *(() if is_read else call.args[2:]))


def ask_again(notes: Notes, call: Call) -> None:
    access.ask_again(notes, call.function, call.args, call.kwargs, title(call.function))


def dereference(notes: Notes, call: Call) -> None:
    if id(call.function) in notes.outside:
        notes.note(places.answer, notes.register(call.function, ""), ((), {}), ())


def abstract_check(notes: Notes, call: Call) -> None:
    """A class can be registered with an abstract one at any time."""
    abstract, subject = call.args
    is_class = call.function is cpython_private.abc_subclass_check
    check = cpython_private.abc_subclass_check
    call.unwatched = True
    if not is_class or issubclass(type(subject), type):
        arguments = (abstract, subject if is_class else type(subject))
        access.ask_again(notes, check, arguments, {}, "issubclass")


def item_getter(notes: Notes, call: Call) -> None:
    inspect(notes, call)
    if call.args and issubclass(type(call.args[0]), (torch.Tensor, collections.defaultdict)):
        impure(notes, call)


def attribute_getter(notes: Notes, call: Call) -> None:
    for owner in call.args:
        access.read_attributes_of_getter(notes, call.function, owner)

"""The places that reading or writing an attribute, an item or a variable touches."""

import collections
import contextvars
import operator
import sys
import types
import weakref
from importlib.util import resolve_name
from typing import Any

from eagertrace.ops.private import torch_catalog
from eagertrace.tracing.watch import places
from eagertrace.tracing.watch.notes import Notes, hidden_state
from eagertrace.tracing.watch.objects import (
    ABSENT,
    CLASS,
    COLLECTION,
    DICT,
    FIELDS,
    FROZEN,
    OPAQUE,
    PLAIN,
    TENSOR,
    Refused,
    contents,
    lookup,
    slots_of,
    title,
)
from eagertrace.tracing.watch.places import Known


def class_attribute(notes: Notes, cls: type, name: str) -> Any:
    """Guard what a class holds under a name, or that it holds nothing."""
    known = notes.outside.get(id(cls)) or notes.register(cls, cls.__name__)
    return notes.note(lookup, known, name)


def read_attribute(notes: Notes, owner: Any, name: str) -> None:
    cls = type(owner)
    kind = notes.kinds.get(cls) or notes.kind(cls)
    if kind is PLAIN:
        return
    if cls is super:
        return read_inherited(notes, owner.__thisclass__, owner.__self__, name)
    known, changed_reads = notes.outside.get(id(owner)), notes.changed_reads
    if known is None and (kind is CLASS or issubclass(cls, types.ModuleType)):
        known = notes.register(owner, owner.__name__)
    found = class_attribute(notes, cls, name)
    if type(found) in FIELDS:
        return read_field(notes, owner, found)
    if issubclass(type(found), property):
        if known is None or not _read_bound_field(notes, known, name):
            _check_property(notes, owner, found)
    elif kind is CLASS:
        class_attribute(notes, owner, name)
    elif found is ABSENT and cls is types.MethodType:
        read_attribute(notes, owner.__func__, name)
    elif cls in weakref.ProxyTypes or (kind is OPAQUE and torch_catalog.is_autograd_node(cls)):
        raise _unguardable(cls, name)
    elif known is not None:
        _read_own(notes, known, name, is_inherited=found is not ABSENT)
    if found is ABSENT and known is not None:
        _check_fallback(notes, known, name)
    if known is not None and notes.changed_reads == changed_reads and not notes.is_unsettled:
        notes.seen.add((id(owner), name))


def _check_fallback(notes: Notes, known: Known, name: str) -> None:
    """A `__getattr__` written in Python is watched as it runs. This is for the others."""
    fallback = class_attribute(notes, known.cls, "__getattr__")
    if fallback is dict.get or fallback is dict.__getitem__:
        read_item(notes, known.value, name)
    elif fallback is not ABSENT and type(fallback) is not types.FunctionType:
        raise _unguardable(known.cls, name)


def _read_own(notes: Notes, known: Known, name: str, *, is_inherited: bool) -> None:
    known.inspected = True
    namespace = notes.namespace(known.value)
    if namespace is not ABSENT:
        holder = notes.outside[id(namespace)]
        notes.by_key(holder, name)
        if name in namespace:
            return
        if issubclass(known.cls, types.ModuleType):
            notes.by_key(holder, "__getattr__")
    if known.kind is OPAQUE and not is_inherited and name[:2] != "__":
        raise hidden_state(known)


def _read_bound_field(notes: Notes, known: Known, name: str) -> bool:
    """A number or a string in one of torch's C++ objects is guarded by reading it again."""
    if known.kind is not OPAQUE or not torch_catalog.is_bound_class(known.cls):
        return False
    question: Any = (known.value, name), {}
    if type(places.answer(getattr, question)) not in (bool, int, float, str):
        return False
    notes.pinned.add(known)
    notes.note(places.answer, notes.register(getattr, "getattr"), question, (id(known.value), name))
    return True


def _check_property(notes: Notes, owner: Any, found: Any) -> None:
    """A getter written in Python is watched as it runs. This is for the others."""
    if type(found.fget) is operator.attrgetter:
        read_attributes_of_getter(notes, found.fget, owner)
    elif type(found.fget) not in (types.FunctionType, type(None)):
        if notes.kind(type(owner)) is OPAQUE or type(found.fget) is operator.itemgetter:
            notes.hand(owner)
        elif not torch_catalog.is_harmless(type(owner)):
            raise _unguardable(type(owner), "a property")


def read_attributes_of_getter(notes: Notes, getter: Any, owner: Any) -> None:
    for name in getter.__reduce__()[1]:
        if "." in name:
            raise _unguardable(type(owner), f"{name} through attrgetter")
        read_attribute(notes, owner, name)


def _unguardable(cls: type, name: str) -> Refused:
    return Refused(
        f"it reads {name} of a {title(cls)}",
        "That cannot be guarded. Read it outside the traced function, and pass it in.",
    )


def read_inherited(notes: Notes, start: type, owner: Any, name: str) -> None:
    is_class = issubclass(type(owner), type) and issubclass(owner, start)
    cls = owner if is_class else type(owner)
    found = notes.note(places.inherited, notes.register(cls, cls.__name__), (start, name))
    if type(found) in FIELDS and not is_class:
        read_field(notes, owner, found)
    elif type(found) is property and not is_class:
        _check_property(notes, owner, found)


def read_field(notes: Notes, owner: Any, descriptor: Any) -> None:
    name, known = descriptor.__name__, notes.outside.get(id(owner))
    kind = notes.kind(type(owner))
    if name == "__class__":
        return
    if kind is TENSOR and descriptor.__objclass__ is torch_catalog.TensorBase:
        notes.after = notes.listener.tensor_attribute(owner, name, store=False)
        if known is not None:
            read_tensor_field(notes, known, descriptor)
    elif kind is CLASS and name == "__dict__":
        notes.register(contents(descriptor.__get__(owner))[0], f"{owner.__name__}.__dict__")
    elif known is not None:
        if kind is not FROZEN or name == "__dict__" or descriptor in slots_of(known.cls):
            notes.note(places.field, known, descriptor)
    elif type(owner) is types.FrameType or torch_catalog.is_autograd_node(type(owner)):
        raise _unguardable(type(owner), name)


def read_tensor_field(notes: Notes, known: Known, descriptor: Any) -> None:
    known.inspected = True
    if descriptor.__name__ in torch_catalog.GRAD_NAMES:
        if notes.note(places.grad, known) is ABSENT:
            raise _unguardable(known.cls, "the grad, which autograd does not keep,")
    elif descriptor.__name__ in torch_catalog.GRAD_FN_NAMES:
        notes.note(places.grad_fn_name, known)
    elif descriptor.__name__ in torch_catalog.TENSOR_STATE_NAMES:
        notes.note(places.field, known, descriptor)


def read_all_attributes(notes: Notes, owner: Any) -> None:
    notes.look(owner)
    notes.look(notes.namespace(owner))
    for descriptor in slots_of(type(owner)):
        read_field(notes, owner, descriptor)


def write_attribute(notes: Notes, owner: Any, name: str, value: Any = ABSENT) -> None:
    """`owner.name = value`, or `del`. A class's own `__setattr__` is watched as it runs."""
    notes.kind(type(owner))
    method = class_attribute(
        notes, type(owner), "__delattr__" if value is ABSENT else "__setattr__"
    )
    if method is dict.__setitem__:
        write_item(notes, owner, name)
    elif method is dict.__delitem__:
        delete_item(notes, owner)
    elif type(method) is types.WrapperDescriptorType and method.__name__.endswith("attr__"):
        write_attribute_directly(notes, owner, name, value)
    elif type(method) is not types.FunctionType:
        raise _unguardable(type(owner), name)


def write_attribute_directly(notes: Notes, owner: Any, name: str, value: Any = ABSENT) -> None:
    delete = value is ABSENT
    cls, known = type(owner), notes.outside.get(id(owner))
    kind, found = notes.kind(cls), class_attribute(notes, cls, name)
    if name == "__dict__" or (name == "__class__" and known) or cls in weakref.ProxyTypes:
        raise Refused(f"it sets {name} of a {title(cls)}", "A replay would not.", may_settle=True)
    if type(found) in FIELDS:
        write_field(notes, owner, found, value)
    elif type(lookup(type(found), "__delete__" if delete else "__set__")) is types.FunctionType:
        return
    elif issubclass(type(found), property):
        setter = found.fdel if delete else found.fset
        if known is not None and type(setter) not in (types.FunctionType, type(None)):
            raise hidden_state(known)
    elif kind is CLASS:
        notes.effect(notes.register(owner, owner.__name__), name)
        if type(class_attribute(notes, owner, name)) in (property, *FIELDS):
            raise Refused(f"it replaces {title(owner)}.{name}", "Do that outside.", may_settle=True)
    elif known is not None:
        if kind is OPAQUE:
            raise hidden_state(known)
        namespace = notes.namespace(owner)
        if namespace is not ABSENT and delete:
            delete_item(notes, namespace)
        elif namespace is not ABSENT:
            notes.write(places.item, notes.outside[id(namespace)], name)


def write_field(notes: Notes, owner: Any, descriptor: Any, value: Any) -> None:
    known = notes.outside.get(id(owner))
    if type(descriptor) is types.GetSetDescriptorType:  # Its setter may compute.
        notes.tracked.pin((owner, value))
    if descriptor.__objclass__ is torch_catalog.TensorBase:
        notes.listener.tensor_attribute(
            owner, descriptor.__name__, store=True, value=None if value is ABSENT else value
        )
        if known is not None and descriptor.__name__ in torch_catalog.GRAD_NAMES:
            known.inspected = True
            notes.write(places.grad, known)
        elif known is not None:
            read_tensor_field(notes, known, descriptor)
    elif known is not None and descriptor in slots_of(known.cls) and value is not ABSENT:
        notes.write(places.field, known, descriptor)
    elif known is not None:
        notes.effect(known, descriptor)
        notes.note(places.field, known, descriptor)


def read_item(notes: Notes, owner: Any, key: Any) -> None:
    """`owner[key]`, for anything but a tensor."""
    notes.tracked.pin(key)
    if type(owner) is types.MappingProxyType:
        owner = contents(owner)[0]
    known = notes.outside.get(id(owner))
    if known is None:
        notes.look(owner)
        if type(owner) is contextvars.Context:
            read_context_variable(notes, key)
        elif notes.kind(type(owner)) is OPAQUE:
            notes.hand(key)
    elif known.kind is DICT:
        may_add = issubclass(known.cls, collections.defaultdict)
        if notes.by_key(known, key) and may_add and not dict.__contains__(owner, key):
            notes.write(places.item, known, key)
    elif type(key) is int and -len(notes.deferred.appended.get(known, ())) <= key < 0:
        return  # The call has put it there itself.
    elif (
        known.cls is list
        and type(key) is int
        and not (known.whole or known in notes.deferred.owners)
    ):
        notes.note(places.element, known, key)
    else:
        notes.look(owner)


def read_membership(notes: Notes, owner: Any, key: Any) -> None:
    """`key in owner`."""
    if type(owner) in (types.MappingProxyType, type({}.keys())):
        owner = contents(owner)[0]
    kind, known = notes.kind(type(owner)), notes.outside.get(id(owner))
    if kind is DICT or type(owner) is contextvars.Context:
        read_item(notes, owner, key)
    elif not issubclass(type(owner), (set, frozenset)):
        notes.hand(owner, key)
    elif (
        known is not None
        and known.cls is set
        and not known.whole
        and known not in notes.deferred.owners
        and notes.token(key)
    ):
        notes.note(places.member, known, key)
    else:
        notes.look(owner)
        notes.look(key)
    notes.tracked.pin(key)
    notes.variables.unclaimed.clear()  # That a number is there does not depend on its value.


def write_item(notes: Notes, owner: Any, key: Any) -> None:
    """`owner[key] = ...` as a C class does it, for anything but a tensor."""
    notes.tracked.pin(key)
    known = notes.outside.get(id(owner))
    if known is not None and known.kind is DICT and notes.token(key) is not None:
        notes.write(places.item, known, key)
    else:
        delete_item(notes, owner)


def delete_item(notes: Notes, owner: Any) -> None:
    known = notes.outside.get(id(owner))
    if known is not None and known.kind in (DICT, COLLECTION, OPAQUE):
        notes.effect(known)
        notes.look(owner)


def read_global(notes: Notes, frame: types.FrameType, name: str) -> None:
    changed_reads = notes.changed_reads
    notes.by_key(notes.register(frame.f_globals, ""), name)
    if name not in frame.f_globals:
        notes.by_key(notes.register(frame.f_builtins, ""), name)
    if notes.changed_reads == changed_reads and not notes.is_unsettled:
        notes.seen.add((name, id(frame.f_globals)))


def read_context_variable(notes: Notes, variable: Any) -> None:
    if id(variable) in notes.outside:
        ask_again(notes, variable.get, (), {}, f"{variable.name}.get")
        ask_again(notes, variable.get, (ABSENT,), {}, f"{variable.name}.get")


def write_context_variable(notes: Notes, variable: Any) -> None:
    read_context_variable(notes, variable)
    if id(variable) in notes.outside:
        notes.effect(notes.outside[id(variable)])


def ask_again(
    notes: Notes, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str
) -> None:
    """Guard what a function returns by calling it again before each replay."""
    token = notes.token((args, tuple(kwargs.items())))
    if token is None:
        raise Refused(
            f"it calls {name} with an object that it has just made",
            "The answer cannot be checked before a replay. Call it outside the traced function.",
        )
    function = notes.getters.setdefault(function, function)  # Binding makes a new method each time.
    notes.note(places.answer, notes.register(function, name), (args, kwargs), token)


def read_import(notes: Notes, frame: types.FrameType, name: str, level: int) -> None:
    """An import of a module that is already loaded. Loading one is an obstacle of its own."""
    if level:
        name = resolve_name("." * level + name, frame.f_globals.get("__package__"))
    modules = notes.register(sys.modules, "sys.modules")
    notes.by_key(modules, name)
    notes.by_key(modules, name.partition(".")[0])


def enter_function(notes: Notes, function: types.FunctionType) -> None:
    """A function that the call did not make starts to run."""
    known = notes.register(function, function.__qualname__)
    notes.entered.add(id(function))
    _, _, keyword_defaults = notes.note(places.definition, known)
    notes.look(keyword_defaults)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        notes.register(cell, name)

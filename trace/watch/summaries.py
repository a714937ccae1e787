"""What `nn.Module`'s own methods read, noted without following their instructions.

They are half of all the Python that a model runs. A summary notes the places that the instructions
would, and says True. In any but the usual case it says False, and the frame is followed after all.
"""

import types
from collections.abc import Callable
from typing import Any

import torch

from eagertrace.ops.private import cpython_private, torch_catalog, torch_modules
from eagertrace.tracing.watch import access
from eagertrace.tracing.watch.notes import Notes
from eagertrace.tracing.watch.objects import ABSENT, lookup
from eagertrace.tracing.watch.places import Known
from eagertrace.tracing.watch.python_rules import is_followed

Frame = types.FrameType
_GET_ATTRIBUTE = lookup(object, "__getattribute__")


def _get_attribute(notes: Notes, frame: Frame) -> bool:
    """`Module.__getattr__` looks in the parameters, the buffers and the submodules."""
    module, name = cpython_private.arguments_of(frame, 2)
    namespace = _namespace(notes, module)
    if namespace is None or type(name) is not str:
        return False
    for key in torch_modules.REGISTRIES:
        registry = _item(notes, namespace, key)
        if type(registry) not in torch_modules.DICTS:
            return False
        access.read_item(notes, registry, name)
        if name in registry:
            return True
    return False


def _enter(notes: Notes, frame: Frame) -> bool:
    """`Module.__call__` goes on to `_call_impl`, unless the module has been compiled."""
    (module,) = cpython_private.arguments_of(frame, 1)
    namespace = _namespace(notes, module)
    return (
        namespace is not None
        and _inherited(notes, module, namespace, torch_modules.COMPILED_CALL) is None
        and is_followed(_inherited(notes, module, namespace, torch_modules.PLAIN_CALL))
    )


def _call(notes: Notes, frame: Frame) -> bool:
    """`Module._call_impl` goes on to `forward`, unless there are hooks."""
    (module,) = cpython_private.arguments_of(frame, 1)
    namespace = _namespace(notes, module)
    return (
        namespace is not None
        and is_followed(_inherited(notes, module, namespace, "forward"))
        and all(_is_empty(notes, _item(notes, namespace, name)) for name in torch_modules.HOOKS)
        and _once(notes, _has_no_global_hooks, frame.f_code, frame)
    )


def _has_no_global_hooks(notes: Notes, frame: Frame) -> bool:
    names = frame.f_globals
    for name in ("torch", *torch_modules.GLOBAL_HOOKS):
        access.read_global(notes, frame, name)
    found: Any = names.get("torch")
    for name in torch_modules.TRACING_STATE:
        if type(found) is not types.ModuleType:
            return False
        access.read_attribute(notes, found, name)
        found = vars(found).get(name)
    return (
        found is torch_modules.tracing_state
        and not found()
        and all(_is_empty(notes, names.get(name)) for name in torch_modules.GLOBAL_HOOKS)
    )


def _namespace(notes: Notes, module: Any) -> Known | None:
    """The `__dict__` of a module from outside, if its class lets Python simply look there."""
    cls = type(module)
    if id(module) not in notes.outside or not _once(notes, _is_ordinary, cls, cls):
        return None
    return notes.outside.get(id(notes.namespace(module)))


def _is_ordinary(notes: Notes, cls: type) -> bool:
    return (
        issubclass(cls, torch.nn.Module)
        and access.class_attribute(notes, cls, "__getattribute__") is _GET_ATTRIBUTE
        and type(access.class_attribute(notes, cls, "__dict__")) is types.GetSetDescriptorType
        and all(access.class_attribute(notes, cls, name) is ABSENT for name in torch_modules.HOOKS)
    )


def _once(notes: Notes, test: Callable[[Notes, Any], bool], key: Any, argument: Any) -> bool:
    """A test that has passed holds until the call changes something."""
    if (test, id(key)) in notes.seen:
        return True
    changed_reads = notes.changed_reads
    holds = test(notes, argument)
    if holds and notes.changed_reads == changed_reads:
        notes.seen.add((test, id(key)))
    return holds and notes.changed_reads == changed_reads


def _inherited(notes: Notes, module: Any, namespace: Known, name: str) -> Any:
    """What the class holds under a name, or ABSENT if the module has its own."""
    access.class_attribute(notes, type(module), name)
    return lookup(type(module), name) if _item(notes, namespace, name) is ABSENT else ABSENT


def _item(notes: Notes, namespace: Known, name: str) -> Any:
    notes.by_key(namespace, name)
    return dict.get(namespace.value, name, ABSENT)


def _is_empty(notes: Notes, hooks: Any) -> bool:
    if type(hooks) not in torch_modules.DICTS or hooks:
        return False
    notes.size(hooks)
    return True


_METHODS = {
    torch_modules.GET_ATTRIBUTE: _get_attribute,
    torch_catalog.MODULE_ENTRY.__code__: _enter,
    torch_catalog.MODULE_CALL: _call,
}
# By the id of the code. A torch whose methods read anything else has them followed.
SUMMARIES = {id(code): each for code, each in _METHODS.items() if torch_modules.is_known(code)}

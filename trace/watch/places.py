"""Places that hold Python state: how each sort is read and written, and what the user calls it.

A place is a reader, an owner and a key; `reader(owner, key)` gives what it holds now.
"""

import collections
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch

from eagertrace.ops.private import cpython_private, torch_catalog
from eagertrace.tracing.sources import own_code
from eagertrace.tracing.watch.objects import (
    ABSENT,
    class_dict,
    contents,
    is_plain,
    mro_of,
    native_base,
)
from eagertrace.tracing.watch.objects import lookup as lookup

Reader = Callable[[Any, Any], Any]

_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and xor or"
_METHODS = """
    new init del call repr str format bytes hash bool int float complex index round trunc floor ceil
    neg pos abs invert lt le eq ne gt ge len length_hint iter next reversed contains getitem setitem
    delitem missing getattr getattribute setattr delattr get set delete enter exit class
    instancecheck subclasscheck class_getitem reduce reduce_ex getstate getnewargs getnewargs_ex
    torch_function torch_dispatch array array_ufunc array_function fspath
"""
_SPECIAL = {f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")}
_SPECIAL |= {f"__{name}__" for name in _METHODS.split()} | {"keys"}


class Known:
    """An object from outside the call, and the place where it was first found."""

    __slots__ = (
        "cls",
        "inspected",
        "key",
        "kind",
        "metadata",
        "name",
        "parent",
        "path",
        "reader",
        "value",
        "whole",
    )

    def __init__(
        self, value: Any, kind: str, parent: "Known | None", reader: Reader | None, key: Any
    ) -> None:
        self.value, self.cls, self.kind = value, type(value), kind
        self.parent, self.reader, self.key = parent, reader, key  # A root's key is its name.
        self.path = id(value) if parent is None else path_to(parent, key)
        self.name: str | None = None  # Once `name_of` has worked it out.
        self.whole = False  # All that it contains is guarded.
        self.inspected = False  # It is a tensor whose metadata matter.
        self.metadata: tuple[Any, ...] = ()


class Place:
    """A place, and what it held when the call began."""

    __slots__ = ("guarded", "key", "owner", "reader", "value")

    def __init__(self, reader: Reader, owner: Known, key: Any, value: Any) -> None:
        self.reader, self.owner, self.key, self.value = reader, owner, key, value
        self.guarded = False


def path_to(owner: Known, key: Any) -> int:
    """A hash of the way to a place, by which later calls know it again."""
    if type(key) is tuple and type(key[-1]) is str:
        key = key[-1]  # A parameter's name.
    return hash((owner.path, key if type(key) in (str, int) else id(key)))


def argument(given: Any, key: tuple[int | str, str]) -> Any:
    """An argument by position or keyword. The key also holds the parameter's name."""
    return given[key[0]]


def keywords(kwargs: dict[str, Any], _: Any) -> tuple[str, ...]:
    return tuple(kwargs)


def count(args: tuple[Any, ...], _: Any) -> int:
    return len(args)


def item(mapping: dict[Any, Any], key: Any) -> Any:
    return dict.get(mapping, key, ABSENT)


def element(sequence: Any, index: int) -> Any:
    return sequence[index] if -len(sequence) <= index < len(sequence) else ABSENT


def member(collection: set[Any], key: Any) -> bool:
    return key in collection


def length(container: Any, base: Any) -> int:
    return base.__len__(container)


def type_of(instance: Any, _: Any) -> type:
    return type(instance)


def field(instance: Any, descriptor: Any) -> Any:
    """A slot, or an attribute that a C class defines."""
    try:
        return descriptor.__get__(instance, type(instance))
    except (AttributeError, ValueError, TypeError):  # The last if its class was replaced.
        return ABSENT


def thread_namespace(local: threading.local, _: Any) -> Any:
    return threading.local.__getattribute__(local, "__dict__")


def cell(holder: types.CellType, _: Any) -> Any:
    try:
        return holder.cell_contents
    except ValueError:
        return ABSENT


def definition(function: types.FunctionType, _: Any) -> tuple[Any, ...]:
    return own_code(function.__code__), function.__defaults__, function.__kwdefaults__


def inherited(cls: type, key: tuple[type, str]) -> Any:
    """What `super()` finds."""
    start, name = key
    bases = mro_of(cls)
    later = bases[bases.index(start) + 1 :] if start in bases else ()
    return next((class_dict(base)[name] for base in later if name in class_dict(base)), ABSENT)


def protocol(cls: type, _: Any) -> tuple[Any, ...]:
    """A class's bases, and the special methods that C code may call on its instances."""
    found: list[Any] = []
    for base in mro_of(cls):
        found.append(base)
        if not cpython_private.is_immutable(base):
            namespace = class_dict(base)
            for name in filter(_SPECIAL.__contains__, namespace):
                found += name, namespace[name]
    return tuple(found)


def answer(function: Any, key: tuple[tuple[Any, ...], dict[str, Any]]) -> Any:
    """What a getter or a cache gives when it is called again."""
    try:
        return function(*key[0], **key[1])
    except Exception as error:  # Raising is an answer too.
        return ABSENT, type(error)


def raising_filters(_: Any, category: type) -> tuple[Any, ...]:
    """The warning filters, if any of them could turn this category into an exception."""
    filters = tuple(warnings.filters)
    could_raise = any(each[0] == "error" and issubclass(category, each[2]) for each in filters)
    return filters if could_raise else ()


get_grad, set_grad = lookup(torch.Tensor, "grad").__get__, lookup(torch.Tensor, "grad").__set__


def grad(tensor: torch.Tensor, _: Any) -> Any:
    # Torch warns when it is asked for a gradient that it does not keep.
    return get_grad(tensor) if tensor.is_leaf or tensor.retains_grad else ABSENT


def array_tensor(array: Any, _: Any) -> Any:
    """A new tensor on the memory of a NumPy array."""
    try:
        return torch.from_numpy(array) if array.flags.writeable else ABSENT
    except (TypeError, ValueError):  # Torch has no such dtype or strides.
        return ABSENT


def grad_fn_name(tensor: torch.Tensor, _: Any) -> str | None:
    return None if tensor.grad_fn is None else type(tensor.grad_fn).__name__


# Writers take the owner, the key and the new value.


def write_item(mapping: dict[Any, Any], key: Any, value: Any) -> None:
    base: Any = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict
    if value is ABSENT:
        base.pop(mapping, key, None)
    else:
        base.__setitem__(mapping, key, value)


def write_field(instance: Any, descriptor: Any, value: Any) -> None:
    if value is ABSENT:
        descriptor.__delete__(instance)
    else:
        descriptor.__set__(instance, value)


def write_cell(holder: types.CellType, _: Any, value: Any) -> None:
    if value is ABSENT:
        del holder.cell_contents
    else:
        holder.cell_contents = value


def write_grad(tensor: torch.Tensor, _: Any, value: Any) -> None:
    set_grad(tensor, value)


def write_contents(container: Any, _: Any, items: tuple[Any, ...]) -> None:
    base: Any = native_base(type(container))
    if not issubclass(base, dict):
        base.clear(container)
        (base.update if base is set else base.extend)(container, items)
        return
    if container and not all(a is b for a, b in zip(contents(container)[::2], items[::2])):
        base.clear(container)
    if container:
        for key in contents(container)[len(items) :: 2]:
            base.__delitem__(container, key)
    for key, value in zip(items[::2], items[1::2]):
        base.__setitem__(container, key, value)


def writer_of(place: Place) -> Callable[[Any, Any, Any], None] | None:
    if place.reader is field and type(place.key) is types.MemberDescriptorType:
        return write_field
    writers: dict[Reader, Any] = {item: write_item, cell: write_cell, grad: write_grad}
    return write_contents if place.reader is contents else writers.get(place.reader)


# Names


def name_of(known: Known) -> str:
    """An expression for an object, as the user would write it."""
    steps = []
    while known.name is None and known.parent is not None:
        steps.append(known)
        known = known.parent
    name: Any = known.name if known.parent is not None else known.key
    for step in reversed(steps):
        assert step.parent is not None
        name = step.name = _extend(name, step.parent, step.reader, step.key)
    return str(name)


def place_name(owner: Known, reader: Reader | None, key: Any) -> str:
    return _extend(name_of(owner), owner, reader, key).removesuffix(".__dict__")


def is_namespace(known: Known) -> bool:
    """Whether the keys of this dict are attributes or global variables."""
    if known.parent is None:
        return known.cls is dict and not known.key
    is_dict = known.reader is field and known.key.__name__ == "__dict__"
    return is_dict or known.reader is thread_namespace


def is_registry(known: Known) -> bool:
    """Whether this is the dict in which a module keeps its layers or its weights."""
    is_attribute = known.parent is not None and is_namespace(known.parent)
    return is_attribute and type(known.key) is str and known.key in torch_catalog.MODULE_REGISTRIES


def _extend(name: str, owner: Known, reader: Reader | None, key: Any) -> str:
    if reader is item and isinstance(key, str) and (is_namespace(owner) or is_registry(owner)):
        prefix = name.rpartition(".")[0]
        return f"{prefix}.{key}" if prefix else key
    if reader is argument:
        return key[1]
    if reader in (item, element):
        return f"{name}[{describe(key)}]"
    if reader is field:
        return f"{name}.{key.__name__}"
    if reader in (lookup, inherited):
        return f"{name}.{key if reader is lookup else key[1]}"
    if reader is answer:
        return f"{name}({', '.join(map(describe, key[0]))})"
    if reader is member:
        return f"{describe(key)} in {name}"
    forms: dict[Any, str] = {
        length: "len({})",
        count: "len({})",
        keywords: "keyword arguments",
        type_of: "type({})",
        grad: "{}.grad",
        grad_fn_name: "{}.grad_fn",
        thread_namespace: "{}.__dict__",
        raising_filters: "{}.filters",
    }
    return forms.get(reader, "{}").format(name)


def describe(value: Any) -> str:
    """A short text for a value, for which none of the user's code runs."""
    if is_plain(value) and type(value) is not types.CodeType:
        text = repr(value)
        return text if len(text) <= 60 else f"{text[:57]}..."
    if issubclass(type(value), (type, types.FunctionType, types.BuiltinFunctionType)):
        return value.__name__
    return f"<{type(value).__name__}>"


def root_of(known: Known) -> Known:
    while known.parent is not None:
        known = known.parent
    return known

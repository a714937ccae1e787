"""What kinds of Python value there are, and when two of them count as the same."""

import collections
import contextvars
import enum
import functools
import gc
import math
import operator
import re
import threading
import types
import weakref
from itertools import chain
from typing import Any, Generic, ParamSpec, TypeVar, TypeVarTuple

import numpy as np
import torch

from eagertrace.ops.private import cpython_private, torch_catalog
from eagertrace.tracing.watch.listener import Obstacle


class _Absent:
    def __repr__(self) -> str:
        return "(not set)"


ABSENT: Any = _Absent()


class Refused(Exception):
    """Raised inside the watcher on meeting an obstacle. It never reaches the user's code."""

    def __init__(self, reason: str, advice: str, **details: Any) -> None:
        self.obstacle = Obstacle(reason, advice, **details)


# The kinds, by what C code can find out about an instance.
PLAIN = "plain"  # An immutable value, such as a number or a dtype.
TENSOR = "tensor"
DICT = "dict"
COLLECTION = "collection"  # A list, a set or a deque.
FROZEN = "frozen"  # An immutable holder of other objects, such as a tuple or a bound method.
CLASS = "class"
OBJECT = "object"  # Nothing but its attributes.
OPAQUE = "opaque"  # State that cannot be guarded, as in an iterator or an array.

PLAIN_CLASSES = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, torch.qscheme}
    | {torch.finfo, torch.iinfo, types.CodeType, re.Pattern, _Absent}
    | {cls for cls in np.sctypeDict.values() if cls not in (np.void, np.object_)}
    | {type(np.dtype(code)) for code in "?bhilqBHILQefdgFDG"}
)
VIEWS: tuple[type, ...] = (
    types.MappingProxyType,
    *(
        type(getattr(cls(), name)())
        for cls in (dict, collections.OrderedDict)
        for name in ("keys", "values", "items")
    ),
)
CACHED_FUNCTION = type(functools.cache(len))
C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
C_FUNCTIONS = (types.BuiltinFunctionType, types.MethodWrapperType, type(re.compile("").match))
FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType)
TYPE_FORMS = (types.GenericAlias, types.UnionType, TypeVar, TypeVarTuple, ParamSpec)

_PARTS: dict[type, Any] = {
    slice: operator.attrgetter("start", "stop", "step"),
    types.MethodType: operator.attrgetter("__func__", "__self__"),
    functools.partial: operator.attrgetter("func", "args", "keywords"),
    property: operator.attrgetter("fget", "fset", "fdel"),
    **dict.fromkeys((classmethod, staticmethod), lambda wrapper: (wrapper.__func__,)),
    **dict.fromkeys(C_FUNCTIONS, lambda function: (function.__self__, function.__qualname__)),
    **dict.fromkeys(VIEWS, lambda view: tuple(gc.get_referents(view))),
}
_KINDS: dict[type, str] = {
    **dict.fromkeys((dict, collections.OrderedDict, collections.defaultdict), DICT),
    **dict.fromkeys((list, set, collections.deque), COLLECTION),
    **dict.fromkeys((tuple, frozenset, *_PARTS), FROZEN),
    **dict.fromkeys((object, types.SimpleNamespace, types.ModuleType, threading.local), OBJECT),
    **dict.fromkeys((types.FunctionType, types.CellType, CACHED_FUNCTION, np.ufunc), OBJECT),
    **dict.fromkeys((weakref.ref, super), OBJECT),
    **dict.fromkeys(TYPE_FORMS, OBJECT),
    **dict.fromkeys((contextvars.ContextVar, torch.Generator, torch_catalog.FunctionBase), OBJECT),
    **dict.fromkeys((operator.itemgetter, operator.attrgetter, type(np.sum)), OBJECT),
    **dict.fromkeys((*C_METHODS, *FIELDS, types.ClassMethodDescriptorType, *PLAIN_CLASSES), OBJECT),
}
# Classes whose instances can be compared, and built anew, part by part.
_STRUCTURED = {object, types.SimpleNamespace, tuple, frozenset, slice, types.MethodType}
_STRUCTURED |= {cls for cls, kind in _KINDS.items() if kind in (DICT, COLLECTION)}

mro_of = type.__dict__["__mro__"].__get__
class_dict = type.__dict__["__dict__"].__get__


def native_base(cls: type) -> type:
    """The class, written in C, that decides what an instance holds."""
    if issubclass(cls, tuple) and cls is not torch.Size:
        return tuple
    while cls is Generic or cpython_private.is_written_in_python(cls):  # The first holds nothing.
        cls = cls.__base__ or object
    return cls


def kind_of(cls: type) -> str:
    if cls in PLAIN_CLASSES:
        return PLAIN
    if issubclass(cls, torch_catalog.TensorBase):
        return TENSOR
    if issubclass(cls, type):
        return CLASS
    if issubclass(cls, BaseException) or torch_catalog.is_harmless(cls):
        return OBJECT
    return _KINDS.get(native_base(cls), OPAQUE)


def is_model(cls: type) -> bool:
    """Whether its instances own weights, which a graph takes as constants."""
    return issubclass(cls, (torch.nn.Module, torch.optim.Optimizer))


def is_structured(cls: type) -> bool:
    """Whether another instance with the same parts would do as well."""
    has_identity = is_model(cls) or issubclass(cls, enum.Enum)
    return not has_identity and cls is not object and native_base(cls) in _STRUCTURED


def is_plain(value: Any) -> bool:
    cls = type(value)
    if cls is tuple:
        return PLAIN_CLASSES.issuperset(map(type, value)) or all(map(is_plain, value))
    return cls in PLAIN_CLASSES


def contents(holder: Any, _: Any = None) -> tuple[Any, ...]:
    """What a container holds, read without running a subclass's code. Keys and values alternate."""
    cls = type(holder)
    if cls is tuple:
        return holder
    base = cls if cls in _KINDS else native_base(cls)
    if base in _PARTS:
        return _PARTS[base](holder)
    if base is collections.OrderedDict:
        return tuple(chain.from_iterable(collections.OrderedDict.items(holder)))
    if issubclass(base, dict):
        return tuple(chain.from_iterable(dict.items(holder)))
    return tuple(base.__iter__(holder))  # type: ignore[attr-defined]


def same(first: Any, second: Any) -> bool:
    """Identity, or for immutable values equality that tells 1 from 1.0 and 0.0 from -0.0."""
    if first is second:
        return True
    cls = type(first)
    if cls is not type(second):
        return False
    if cls is tuple:
        return len(first) == len(second) and (
            all(map(operator.is_, first, second)) or all(map(same, first, second))
        )
    if cls is float:
        is_equal = first == second or (first != first and second != second)
        return is_equal and math.copysign(1, first) == math.copysign(1, second)
    if cls is complex or cls is range:
        return repr(first) == repr(second)
    if cls not in PLAIN_CLASSES:
        return False
    if isinstance(first, np.generic):
        return first.dtype == second.dtype and first.tobytes() == second.tobytes()
    return bool(first == second)


def lookup(cls: type, name: str) -> Any:
    """A class's attribute as it is stored, with no descriptor applied."""
    for base in mro_of(cls):
        namespace = class_dict(base)
        if name in namespace:
            return namespace[name]
    return ABSENT


def slots_of(cls: type) -> list[Any]:
    """The descriptors of the `__slots__` that an instance has."""
    return [
        each
        for base in mro_of(cls)
        if "__slots__" in class_dict(base)
        for each in class_dict(base).values()
        if type(each) is types.MemberDescriptorType
    ]


def title(value: Any) -> str:
    """How a message calls a function or a class."""
    named = value if hasattr(value, "__qualname__") else type(value)
    module = getattr(getattr(named, "__objclass__", named), "__module__", None)
    is_public = isinstance(module, str) and module != "builtins" and not module.startswith("_")
    name = named.__name__ if "pybind11" in named.__qualname__ else named.__qualname__
    return f"{module}.{name}" if is_public else name

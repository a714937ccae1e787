"""Which rule each C function, method and constructor has. One that is not here is an obstacle."""

import abc
import builtins
import collections
import contextvars
import functools
import operator
import os
import re
import sys
import threading
import types
import warnings
import weakref
from typing import Any

import numpy as np
import torch

from eagertrace.ops.private import cpython_private, torch_catalog
from eagertrace.tracing.watch import (
    access,
    builtin_rules,
    draws,
    effects,
    output,
)
from eagertrace.tracing.watch.builtin_rules import Rule, blind, by_value, impure, inspect, shallow
from eagertrace.tracing.watch.forwarding_rules import (
    deep,
    iterate,
    map_items,
    run_in_context,
    store_subscript,
    subscript,
)
from eagertrace.tracing.watch.listener import Call
from eagertrace.tracing.watch.notes import Notes
from eagertrace.tracing.watch.objects import (
    C_METHODS,
    CACHED_FUNCTION,
    FIELDS,
    PLAIN_CLASSES,
    TYPE_FORMS,
    VIEWS,
    mro_of,
    native_base,
)


def is_numpy(named: Any) -> bool:
    """Whether a function or a class is NumPy's, and so pure, apart from its random generators."""
    return named.__module__.partition(".")[0] == "numpy" and "random" not in named.__module__


def method_rule(owner: type, name: str) -> Rule:
    if owner is torch_catalog.TensorBase or torch_catalog.is_engine(owner):
        return effects.tensor_function
    if name in _ATTRIBUTE_METHODS and owner not in weakref.ProxyTypes:
        return _ATTRIBUTE_METHODS[name]
    for base in mro_of(owner)[:-1] or (object,):
        if base in _METHODS:
            special, default = _METHODS[base]
            return special.get(name, default)
    is_iterator = hasattr(owner, "__next__") and owner.__module__ in ("builtins", "itertools")
    if is_iterator or owner in PLAIN_CLASSES or owner in VIEWS:
        return deep
    if is_numpy(owner):
        return deep
    return by_value if torch_catalog.is_harmless(owner) else impure


def constructor_rule(notes: Notes, cls: type) -> Rule | None:
    if id(cls) in function_rules():
        return function_rules()[id(cls)]
    methods = [access.class_attribute(notes, cls, name) for name in ("__new__", "__init__")]
    base = native_base(cls)
    if base is object or type(methods[0]) is staticmethod:
        return (
            native_constructor_rule(base)
            if type(methods[1]) in C_METHODS and methods[1] is not object.__init__
            else None
        )
    is_container = issubclass(base, (dict, list, set, collections.deque, types.SimpleNamespace))
    if is_container and type(methods[1]) is types.FunctionType:
        return None
    return native_constructor_rule(base)


def native_constructor_rule(base: type) -> Rule:
    is_legacy = base is torch_catalog.VariableBase or base.__name__.endswith("Tensor")
    if is_legacy or issubclass(base, torch_catalog.TensorBase):
        return effects.tensor_function
    if issubclass(base, (BaseException, torch_catalog.FunctionBase)):
        return blind
    if base in _CONSTRUCTORS:
        return _CONSTRUCTORS[base]
    if base in PLAIN_CLASSES or base.__module__ == "itertools" or is_numpy(base):
        return deep if base is not np.datetime64 else impure
    return by_value if torch_catalog.is_harmless(base) else impure


def _construct(notes: Notes, call: Call) -> None:
    """A metaclass passes a call on to `type.__call__`."""
    call.function, call.args = call.args[0], call.args[1:]
    rule = constructor_rule(notes, call.function)
    if rule is not None:
        rule(notes, call)


def _rules(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_ATTRIBUTE_METHODS = {
    "__getattribute__": builtin_rules.get_attribute,
    "__setattr__": builtin_rules.set_attribute_directly,
    "__delattr__": builtin_rules.on_first(2, access.write_attribute_directly),
    **_rules(builtin_rules.all_attributes, "__reduce_ex__ __reduce__ __getstate__"),
}
_CONTAINER_METHODS = {
    "__len__": builtin_rules.size,
    "__contains__": builtin_rules.contains,
    "__getitem__": subscript,
    **_rules(builtin_rules.items, "copy keys values items __iter__ __reversed__"),
    **_rules(builtin_rules.grow, "append appendleft add extend __iadd__"),
    **_rules(builtin_rules.change, "insert pop popleft popitem clear reverse rotate"),
    **_rules(builtin_rules.change, "discard move_to_end __delitem__"),
    **_rules(builtin_rules.extend, "extendleft __init__"),
}
_DICT_METHODS = _CONTAINER_METHODS | {
    "get": builtin_rules.get,
    "pop": builtin_rules.pop,
    "setdefault": builtin_rules.set_default,
    "__setitem__": builtin_rules.set_item,
    **_rules(builtin_rules.pairs, "update __init__ __or__ __ior__"),
}
_LIST_METHODS = _CONTAINER_METHODS | {"__setitem__": builtin_rules.set_element}
_TYPE_METHODS = _rules(blind, "__instancecheck__ __subclasscheck__ __or__ __ror__ mro __repr__")
_TYPE_METHODS["__call__"] = _construct
_BINDERS = (types.FunctionType, classmethod, staticmethod, *C_METHODS)
# For each class, the rules of some methods and the rule of all its others.
_METHODS: dict[type, tuple[dict[str, Rule], Rule]] = {
    object: (_rules(impure, "__dir__ __sizeof__"), blind),
    type: (_TYPE_METHODS, impure),
    **dict.fromkeys((dict, types.MappingProxyType), (_DICT_METHODS, inspect)),
    **dict.fromkeys((list, collections.deque), (_LIST_METHODS, deep)),
    **dict.fromkeys((set, frozenset, tuple), (_CONTAINER_METHODS, inspect)),
    **dict.fromkeys((slice, re.Match, types.SimpleNamespace), ({}, inspect)),
    **dict.fromkeys((BaseException, torch_catalog.FunctionBase), ({}, inspect)),
    **dict.fromkeys(_BINDERS, (_rules(blind, "__get__"), impure)),
    **dict.fromkeys(FIELDS, (_rules(builtin_rules.descriptor, "__get__ __set__"), impure)),
    **dict.fromkeys((property, *TYPE_FORMS), ({}, blind)),
    str: (_rules(builtin_rules.format_string, "format format_map"), inspect),
    **dict.fromkeys(output.STREAMS, (_rules(output.stream_method, "write flush"), impure)),
    types.GeneratorType: ({}, builtin_rules.items),
    np.ndarray: (_rules(impure, "tofile dump"), deep),
    np.generic: (_rules(impure, "tofile dump"), deep),
    type(cpython_private.LOGGING_LOCK): ({}, builtin_rules.lock),
    contextvars.ContextVar: (
        {"get": builtin_rules.on_first(1, access.read_context_variable)},
        builtin_rules.on_first(1, access.write_context_variable),
    ),
    contextvars.Context: ({"run": run_in_context, "copy": builtin_rules.items}, impure),
}
CALLABLE_OBJECTS: dict[type, Rule] = {
    CACHED_FUNCTION: effects.cached_function,
    weakref.ref: builtin_rules.dereference,
    operator.itemgetter: builtin_rules.item_getter,
    operator.attrgetter: builtin_rules.attribute_getter,
    np.ufunc: deep,
    type(np.sum): deep,
}
_CONSTRUCTORS: dict[type, Rule] = {
    **dict.fromkeys((object, super, slice, functools.partial, property, types.MethodType), blind),
    **dict.fromkeys((staticmethod, classmethod, types.GenericAlias), blind),
    **dict.fromkeys((operator.itemgetter, operator.attrgetter), by_value),
    **dict.fromkeys((threading.local, contextvars.Context, types.MappingProxyType), blind),
    **dict.fromkeys((list, tuple, collections.deque, torch.Size), shallow),
    **dict.fromkeys((set, frozenset), builtin_rules.hashes),
    **dict.fromkeys((zip, enumerate, reversed), shallow),
    **dict.fromkeys((dict, collections.OrderedDict, collections.defaultdict), builtin_rules.pairs),
    map: map_items,
    filter: deep,
    types.SimpleNamespace: builtin_rules.pairs,
    weakref.ref: builtin_rules.weak_reference,
    str: inspect,
    bool: builtin_rules.size,
}
# C code may call functions with these rules, once all that it could pass to them is guarded.
CALLBACK_RULES: set[Rule] = {
    *(blind, by_value, shallow, deep, inspect, iterate, map_items, effects.covered),
    *(builtin_rules.pairs, builtin_rules.items, builtin_rules.size, builtin_rules.hashes),
    *(builtin_rules.get, builtin_rules.contains, builtin_rules.change, builtin_rules.extend),
    *(builtin_rules.identity, builtin_rules.item_getter),
}
# The rules whose result is what they read.
LOADING = (builtin_rules.get, builtin_rules.get_attribute, builtin_rules.set_default, subscript)
# These rules only pass numbers on, or else see to those that vary themselves.
_KEEP_ALL = (
    *(blind, shallow, iterate, map_items, subscript, store_subscript, run_in_context, _construct),
    *(builtin_rules.grow, builtin_rules.extend, builtin_rules.set_item, builtin_rules.set_element),
    *(builtin_rules.pairs, builtin_rules.items, builtin_rules.size),
    *(builtin_rules.abstract_check, builtin_rules.type_of, effects.asks_classes),
    *(effects.advance, effects.tensor_function, effects.autograd_function, draws.draw),
    *(output.printed, output.stream_method, output.logged),
)
# These do so after an owner and a key.
_KEEP_VALUES = (
    *(builtin_rules.get, builtin_rules.pop, builtin_rules.set_default, builtin_rules.descriptor),
    *(builtin_rules.get_attribute, builtin_rules.set_attribute),
    builtin_rules.set_attribute_directly,
)
# From which argument on no number is pinned for a rule.
FIRST_KEPT: dict[Any, int] = dict.fromkeys(_KEEP_ALL, 0) | dict.fromkeys(_KEEP_VALUES, 2)


@functools.cache
def function_rules() -> dict[int, Rule]:
    """The rules of single functions, by id."""
    named = {
        **_rules(blind, "isinstance issubclass callable globals"),
        **_rules(inspect, "abs all any ascii bin chr divmod format hex oct ord pow repr round sum"),
        **_rules(deep, "max min sorted"),
        **_rules(builtin_rules.get_attribute, "getattr hasattr"),
        "setattr": builtin_rules.set_attribute,
        "print": output.printed,
        "delattr": builtin_rules.on_first(2, access.write_attribute),
        "len": builtin_rules.size,
        "iter": iterate,
        "next": effects.advance,
        "type": builtin_rules.type_of,
        "__build_class__": builtin_rules.define_class,
        "vars": builtin_rules.variables,
        "locals": builtin_rules.variables,
        **_rules(builtin_rules.identity, "id hash"),
    }
    known: dict[Any, Rule] = {
        **{getattr(builtins, name): rule for name, rule in named.items()},
        **dict.fromkeys(cpython_private.HARMLESS_FUNCTIONS, by_value),
        **dict.fromkeys((contextvars.copy_context, sys.intern, sys.audit), by_value),
        **dict.fromkeys((sys.exc_info, sys.exception), builtin_rules.handled_exception),
        **dict.fromkeys(
            (abc.get_cache_token, sys.is_finalizing, os.getpid), builtin_rules.ask_again
        ),
        **dict.fromkeys((sys.getrecursionlimit, threading.get_ident), builtin_rules.ask_again),
        **dict.fromkeys((sys.getfilesystemencoding, sys.getdefaultencoding), blind),
        cpython_private.abc_instance_check: builtin_rules.abstract_check,
        cpython_private.abc_subclass_check: builtin_rules.abstract_check,
        operator.getitem: subscript,
        operator.setitem: store_subscript,
        warnings.warn: effects.warn,
    }
    # Aliases such as `mm` and `spmm` are different objects, but would be one key of a dict.
    by_id = dict.fromkeys(map(id, torch_catalog.tensor_functions()), effects.tensor_function)
    return by_id | {id(function): rule for function, rule in known.items()}

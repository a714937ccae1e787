"""Which rule a call of C code has. Python code needs none, since it is watched as it runs.

A C function is an obstacle unless a table here lists it. The rules that lead on to further calls
are here too; the others are in `builtin_rules.py` and `effects.py`.
"""

import abc
import builtins
import collections
import contextvars
import functools
import itertools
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
from eagertrace.ops.variables.expressions import minimum
from eagertrace.tracing.watch import (
    access,
    builtin_rules,
    draws,
    effects,
    number_rules,
    output,
    readings,
)
from eagertrace.tracing.watch.builtin_rules import Rule, blind, by_value, impure, inspect, shallow
from eagertrace.tracing.watch.listener import RAISED, Call
from eagertrace.tracing.watch.notes import Notes
from eagertrace.tracing.watch.objects import (
    ABSENT,
    C_FUNCTIONS,
    C_METHODS,
    CACHED_FUNCTION,
    CLASS,
    FIELDS,
    PLAIN_CLASSES,
    TYPE_FORMS,
    VIEWS,
    Refused,
    class_dict,
    lookup,
    mro_of,
    native_base,
    title,
)
from eagertrace.tracing.watch.places import Place
from eagertrace.tracing.watch.tracking import can_vary


def is_followed(function: Any) -> bool:
    """Whether it is Python that is watched as it runs, and so needs no rule."""
    return type(function) is types.FunctionType and function not in _PYTHON_RULES


def judge_call(
    notes: Notes, frame: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Call | None:
    """The call, if it has a rule."""
    call = Call(function, args, kwargs)
    call.frame = frame
    return call if judge(notes, call) else None


def judge(notes: Notes, call: Call) -> bool:
    """Note what a call is about to read, or refuse it. False if there is no rule for it."""
    rule = resolve(notes, call)
    if rule is None:
        return False
    if notes.guards and readings.is_reading(call.function, call.args, call.kwargs):
        rule = effects.reading_rule(notes, call) or rule
    if not _follows_numbers(notes, call, rule):
        apply(rule, notes, call)
    call.loads = rule in _LOADING
    if rule is builtin_rules.size and call.function is len:
        _track_length(notes, call)
    elif call.function is hasattr or rule is builtin_rules.contains:
        notes.variables.unclaimed.clear()
    return True


def apply(rule: Rule, notes: Notes, call: Call) -> None:
    """Run a rule, and judge the further calls that it has found."""
    rule(notes, call)
    while call.callbacks:
        _check_callback(notes, call.callbacks.pop(0))
    if call.is_forwarded:
        call.is_forwarded = False
        judge(notes, call)


def _follows_numbers(notes: Notes, call: Call, rule: Rule) -> bool:
    """Track the result of a pure function. Any other use of a number that varies pins it."""
    tracked, values = notes.tracked, (*call.args, *call.kwargs.values())
    is_pure = rule is deep or rule is inspect or rule is builtin_rules.format_string
    if values and id(values[0]) in tracked.objects:
        is_pure |= call.function in (len, bool, getattr)
    if is_pure and any(tracked.holds(x) or number_rules.is_live(notes, x) for x in values):
        return number_rules.compute(notes, call, call.function, call.args, call.kwargs)
    if rule is effects.warn and not notes.guards:  # A graph that stands alone issues no warnings.
        return False
    if tracked.objects:
        first_kept = _FIRST_KEPT.get(rule)
        tracked.pin(values if first_kept is None else call.args[:first_kept])
    return False


def length_of(notes: Notes, place: Place) -> Any:
    """The length of a container, if that is a variable. The call may have added to it."""
    length = notes.variables.places[place] + len(notes.deferred.appended.get(place.owner, ()))
    limit = getattr(place.owner.value, "maxlen", None)
    return length if limit is None else minimum(length, limit)


def _track_length(notes: Notes, call: Call) -> None:
    """`len` makes a new int of what `__len__` returns."""
    variables = notes.variables
    length = length_of(notes, variables.unclaimed.pop()) if variables.unclaimed else None
    if length is not None or variables.is_active:
        call.keeps = True
        call.then(functools.partial(_give_length, notes, call, length))


def _give_length(notes: Notes, call: Call, length: Any, result: Any) -> None:
    if length is None and (result is RAISED or type(call.returned) is not int):
        return notes.tracked.pin(call.returned)
    length = notes.tracked.find(call.returned) if length is None else length
    if length >= 0:  # That becomes a condition, since `len` raises otherwise.
        notes.tracked.replace_result(result, length)
    return None


def judge_unseen(notes: Notes, call: Call, iterable: Any) -> Call:
    """Judge `function(*iterable)`, whose arguments do not exist yet."""
    function = call.function
    rule = resolve(notes, call)
    if rule is None:
        call.consumes = call.keeps = True
    elif rule is effects.tensor_function:
        effects.tensor_function_of_numbers(notes, call, iterable)
    else:
        _check_callback(notes, function)
        call.args += (iterable,)
        inspect(notes, call)
    return call


def resolve(notes: Notes, call: Call) -> Rule | None:
    """Unwrap methods and partials down to the code that will run, and find its rule."""
    while True:
        function = call.function
        cls = type(function)
        if cls is types.FunctionType:
            return _PYTHON_RULES.get(function)
        if id(function) in _DRAWS:
            return draws.draw
        if cls is types.MethodType:
            call.function, call.args = function.__func__, (function.__self__, *call.args)
        elif cls in C_FUNCTIONS:
            return _function_rule(notes, call)
        elif cls in C_METHODS:
            return _method_rule(function.__objclass__, function.__name__)
        elif torch_catalog.is_op_class(cls):
            return effects.tensor_function
        else:
            kind = notes.kind(cls)
            method = access.class_attribute(notes, cls, "__call__")
            if type(method) is types.FunctionType or method is ABSENT:
                return None
            if type(method) is not types.WrapperDescriptorType or method.__name__ != "__call__":
                call.function = method
                call.args = (function, *call.args) if type(method) in C_METHODS else call.args
            elif kind is CLASS:
                return _constructor_rule(notes, function)
            elif issubclass(cls, functools.partial):
                notes.look(function.keywords)
                call.function, call.args = function.func, (*function.args, *call.args)
                call.kwargs = {**function.keywords, **call.kwargs}
            elif cls is staticmethod or cls.__name__ == "instancemethod":
                call.function = function.__func__
            else:
                return _CALLABLE_OBJECTS.get(method.__objclass__, impure)


def _function_rule(notes: Notes, call: Call) -> Rule:
    function = call.function
    owner, name = function.__self__, function.__name__
    rule = _function_rules().get(id(function))
    if rule is not None:
        return rule
    module = getattr(function, "__module__", None)
    if module is not None and not issubclass(type(owner), type):
        if module in cpython_private.PURE_MODULES:
            return impure if name in ("call", "cmp_to_key") else deep
        if module.partition(".")[0] == "torch":
            return effects.torch_rule(function) or impure
        is_pure = _is_numpy(function) and name not in ("fromfile", "datetime_as_string")
        return deep if is_pure else impure
    if owner is None:
        return deep if name == "maketrans" else impure
    for base in mro_of(type(owner)):
        if type(class_dict(base).get(name)) in C_METHODS:
            call.function, call.args = class_dict(base)[name], (owner, *call.args)
            return draws.draw if id(call.function) in _DRAWS else _method_rule(base, name)
    if not issubclass(type(owner), type):
        return impure
    if torch_catalog.applied_function(function):
        return effects.autograd_function
    if name in ("__class_getitem__", "__subclasshook__", "__init_subclass__"):
        return blind
    return _native_constructor_rule(native_base(owner))


def _is_numpy(named: Any) -> bool:
    """Whether a function or a class is NumPy's, and so pure, apart from its random generators."""
    return named.__module__.partition(".")[0] == "numpy" and "random" not in named.__module__


def _method_rule(owner: type, name: str) -> Rule:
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
    if _is_numpy(owner):
        return deep
    return by_value if torch_catalog.is_harmless(owner) else impure


def _constructor_rule(notes: Notes, cls: type) -> Rule | None:
    if id(cls) in _function_rules():
        return _function_rules()[id(cls)]
    methods = [access.class_attribute(notes, cls, name) for name in ("__new__", "__init__")]
    base = native_base(cls)
    if base is object or type(methods[0]) is staticmethod:
        return (
            _native_constructor_rule(base)
            if type(methods[1]) in C_METHODS and methods[1] is not object.__init__
            else None
        )
    is_container = issubclass(base, (dict, list, set, collections.deque, types.SimpleNamespace))
    if is_container and type(methods[1]) is types.FunctionType:
        return None
    return _native_constructor_rule(base)


def _native_constructor_rule(base: type) -> Rule:
    is_legacy = base is torch_catalog.VariableBase or base.__name__.endswith("Tensor")
    if is_legacy or issubclass(base, torch_catalog.TensorBase):
        return effects.tensor_function
    if issubclass(base, (BaseException, torch_catalog.FunctionBase)):
        return blind
    if base in _CONSTRUCTORS:
        return _CONSTRUCTORS[base]
    if base in PLAIN_CLASSES or base.__module__ == "itertools" or _is_numpy(base):
        return deep if base is not np.datetime64 else impure
    return by_value if torch_catalog.is_harmless(base) else impure


def deep(notes: Notes, call: Call) -> None:
    """The function's result depends on its arguments alone. It may call some of them."""
    inspect(notes, call)
    for value in (*call.args, *call.kwargs.values()):
        if type(value) not in PLAIN_CLASSES and callable(value):
            call.callbacks.append(value)
    notes.tracked.has_hidden_work |= _hides_work(call)


def _map(notes: Notes, call: Call) -> None:
    """A Python function is watched as it takes each item, so no number need be pinned for it."""
    if call.args and is_followed(call.args[0]):
        notes.hand(*call.args, pins=False)
        shallow(notes, call)
    else:
        deep(notes, call)


def _hides_work(call: Call) -> bool:
    """Whether it makes an iterator that will look at what Python code returns to it."""
    function, args = call.function, call.args
    if function is not iter and not (isinstance(function, type) and hasattr(function, "__next__")):
        return False
    sources = args[function is map :]
    are_at_hand = all(
        type(each) in PLAIN_CLASSES or type(each) in (list, tuple) for each in sources
    )
    return not are_at_hand and function is not itertools.chain


def _check_callback(notes: Notes, function: Any) -> None:
    """C code may call this function with arguments that the watcher does not see."""
    call = Call(function, (), {})
    rule = resolve(notes, call)
    if rule is effects.tensor_function and effects.only_dispatches(call.function):
        notes.listener.lose_track()
        notes.activity += 1
    elif rule is builtin_rules.grow:
        notes.hand(*call.args)
    elif rule in _CALLBACK_RULES or function is type or _is_lookup(rule, call):
        notes.hand(*call.args, *call.kwargs.values())
    elif rule is impure:
        impure(notes, call)
    elif rule is not None:
        raise Refused(
            f"it has C code call {title(call.function)}",
            "Such calls cannot be watched. Use a comprehension or a lambda.",
        )


def _is_lookup(rule: Rule | None, call: Call) -> bool:
    """Whether this is a method such as `options.pop`, which can reach only its own container."""
    owner = type(call.args[0]) if call.args else None
    return rule in (subscript, builtin_rules.pop) and owner in (dict, list, tuple)


def subscript(notes: Notes, call: Call) -> None:
    if len(call.args) < 2:
        return
    owner, key = call.args[:2]
    if issubclass(type(owner), torch.Tensor):
        call.function = lookup(type(owner), "__getitem__")
        call.is_forwarded = True
        return
    if _is_computed_item(notes, owner, key) and number_rules.compute(
        notes, call, operator.getitem, (owner, key), {}
    ):
        return
    if issubclass(type(owner), collections.defaultdict):
        access.read_field(notes, owner, lookup(collections.defaultdict, "default_factory"))
        if owner.default_factory is not None:
            call.callbacks.append(owner.default_factory)
    access.read_item(notes, owner, key)


def _is_computed_item(notes: Notes, owner: Any, key: Any) -> bool:
    """Whether a replay should look a number up anew, as in `rates[t]` or `losses[-10:]`."""
    tracked = notes.tracked
    if type(owner) in (np.ndarray, str):
        return tracked.holds(owner) or tracked.holds(key) or number_rules.is_live(notes, owner)
    if type(key) is slice:
        return type(owner) is list and number_rules.is_live(notes, owner)
    if id(key) not in tracked.objects or type(owner) not in (list, tuple, collections.deque, dict):
        return False
    try:
        return can_vary(owner[key])
    except (LookupError, TypeError):
        return False


def store_subscript(notes: Notes, call: Call) -> None:
    call.function = lookup(type(call.args[0]), "__setitem__")
    call.is_forwarded = call.function is not ABSENT


def _iter(notes: Notes, call: Call) -> None:
    (shallow if len(call.args) == 1 else deep)(notes, call)


def _run_in_context(notes: Notes, call: Call) -> None:
    if len(call.args) > 1:
        notes.look(call.args[0])
        call.function, call.args = call.args[1], call.args[2:]
        call.is_forwarded = True


def _construct(notes: Notes, call: Call) -> None:
    """A metaclass passes a call on to `type.__call__`."""
    call.function, call.args = call.args[0], call.args[1:]
    rule = _constructor_rule(notes, call.function)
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
    contextvars.Context: ({"run": _run_in_context, "copy": builtin_rules.items}, impure),
}
_CALLABLE_OBJECTS: dict[type, Rule] = {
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
    map: _map,
    filter: deep,
    types.SimpleNamespace: builtin_rules.pairs,
    weakref.ref: builtin_rules.weak_reference,
    str: inspect,
    bool: builtin_rules.size,
}
# C code may call functions with these rules, once all that it could pass to them is guarded.
_CALLBACK_RULES: set[Rule] = {
    blind,
    by_value,
    shallow,
    deep,
    inspect,
    _iter,
    _map,
    effects.covered,
    builtin_rules.identity,
}
_CALLBACK_RULES |= {
    builtin_rules.pairs,
    builtin_rules.items,
    builtin_rules.size,
    builtin_rules.get,
    builtin_rules.contains,
}
_CALLBACK_RULES |= {
    builtin_rules.change,
    builtin_rules.extend,
    builtin_rules.item_getter,
    builtin_rules.hashes,
}
_DRAWS = {id(method): method for method in draws.methods()}
_PYTHON_RULES: dict[Any, Rule] = {
    **{method: draws.draw for method in _DRAWS.values() if type(method) is types.FunctionType},
    cpython_private.LOG_METHOD: output.logged,
    torch_catalog.CAPTURE_CHECK: effects.capture_check,
}
# The rules whose result is what they read.
_LOADING = (builtin_rules.get, builtin_rules.get_attribute, builtin_rules.set_default, subscript)
# From which argument on a rule only passes numbers on, or else sees to those that vary itself.
_FIRST_KEPT: dict[Any, int] = {
    **dict.fromkeys((effects.asks_classes, builtin_rules.abstract_check), 0),
    **dict.fromkeys(
        (blind, shallow, _iter, _map, subscript, store_subscript, builtin_rules.type_of), 0
    ),
    **dict.fromkeys(
        (
            builtin_rules.grow,
            builtin_rules.set_item,
            builtin_rules.set_element,
            builtin_rules.extend,
        ),
        0,
    ),
    **dict.fromkeys(
        (builtin_rules.pairs, builtin_rules.items, builtin_rules.size, effects.advance, _construct),
        0,
    ),
    **dict.fromkeys((effects.tensor_function, effects.autograd_function, draws.draw), 0),
    **dict.fromkeys((output.printed, output.stream_method, output.logged, _run_in_context), 0),
    **dict.fromkeys(
        (
            builtin_rules.get,
            builtin_rules.pop,
            builtin_rules.set_default,
            builtin_rules.get_attribute,
        ),
        2,
    ),
    **dict.fromkeys(
        (
            builtin_rules.set_attribute,
            builtin_rules.set_attribute_directly,
            builtin_rules.descriptor,
        ),
        2,
    ),
}


@functools.cache
def _function_rules() -> dict[int, Rule]:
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
        "iter": _iter,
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

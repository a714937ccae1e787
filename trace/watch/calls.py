"""Judging a call of C code: finding its rule and applying it. Python code is watched instead.

The rules are in `builtin_rules.py`, `forwarding_rules.py` and `effects.py`. Which function has
which is in `rule_tables.py`.
"""

import functools
import types
from typing import Any

from eagertrace.ops.private import cpython_private, torch_catalog
from eagertrace.ops.variables.expressions import minimum
from eagertrace.tracing.watch import (
    access,
    builtin_rules,
    draws,
    effects,
    number_rules,
    readings,
    rule_tables,
)
from eagertrace.tracing.watch.builtin_rules import Rule, blind, impure, inspect
from eagertrace.tracing.watch.forwarding_rules import deep, subscript
from eagertrace.tracing.watch.listener import RAISED, Call
from eagertrace.tracing.watch.notes import Notes
from eagertrace.tracing.watch.objects import (
    ABSENT,
    C_FUNCTIONS,
    C_METHODS,
    CLASS,
    Refused,
    class_dict,
    mro_of,
    native_base,
    title,
)
from eagertrace.tracing.watch.places import Place
from eagertrace.tracing.watch.python_rules import DRAWS, PYTHON_RULES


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
    call.loads = rule in rule_tables.LOADING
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
        first_kept = rule_tables.FIRST_KEPT.get(rule)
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
            return PYTHON_RULES.get(function)
        if id(function) in DRAWS:
            return draws.draw
        if cls is types.MethodType:
            call.function, call.args = function.__func__, (function.__self__, *call.args)
        elif cls in C_FUNCTIONS:
            return _function_rule(notes, call)
        elif cls in C_METHODS:
            return rule_tables.method_rule(function.__objclass__, function.__name__)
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
                return rule_tables.constructor_rule(notes, function)
            elif issubclass(cls, functools.partial):
                notes.look(function.keywords)
                call.function, call.args = function.func, (*function.args, *call.args)
                call.kwargs = {**function.keywords, **call.kwargs}
            elif cls is staticmethod or cls.__name__ == "instancemethod":
                call.function = function.__func__
            else:
                return rule_tables.CALLABLE_OBJECTS.get(method.__objclass__, impure)


def _function_rule(notes: Notes, call: Call) -> Rule:
    function = call.function
    owner, name = function.__self__, function.__name__
    rule = rule_tables.function_rules().get(id(function))
    if rule is not None:
        return rule
    module = getattr(function, "__module__", None)
    if module is not None and not issubclass(type(owner), type):
        if module in cpython_private.PURE_MODULES:
            return impure if name in ("call", "cmp_to_key") else deep
        if module.partition(".")[0] == "torch":
            return effects.torch_rule(function) or impure
        is_pure = rule_tables.is_numpy(function) and name not in ("fromfile", "datetime_as_string")
        return deep if is_pure else impure
    if owner is None:
        return deep if name == "maketrans" else impure
    for base in mro_of(type(owner)):
        if type(class_dict(base).get(name)) in C_METHODS:
            call.function, call.args = class_dict(base)[name], (owner, *call.args)
            return draws.draw if id(call.function) in DRAWS else rule_tables.method_rule(base, name)
    if not issubclass(type(owner), type):
        return impure
    if torch_catalog.applied_function(function):
        return effects.autograd_function
    if name in ("__class_getitem__", "__subclasshook__", "__init_subclass__"):
        return blind
    return rule_tables.native_constructor_rule(native_base(owner))


def _check_callback(notes: Notes, function: Any) -> None:
    """C code may call this function with arguments that the watcher does not see."""
    call = Call(function, (), {})
    rule = resolve(notes, call)
    if rule is effects.tensor_function and effects.only_dispatches(call.function):
        notes.listener.lose_track()
        notes.activity += 1
    elif rule is builtin_rules.grow:
        notes.hand(*call.args)
    elif rule in rule_tables.CALLBACK_RULES or function is type or _is_lookup(rule, call):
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

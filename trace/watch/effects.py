"""Rules for the C functions that do more than compute: those of torch, caches and warnings."""

import functools
import re
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from eagertrace.ops.private import torch_catalog, torch_modes
from eagertrace.tracing.watch import access, number_rules, places, readings
from eagertrace.tracing.watch.listener import RAISED, Call
from eagertrace.tracing.watch.notes import Notes
from eagertrace.tracing.watch.objects import ABSENT, Refused, title
from eagertrace.tracing.watch.tracking import MAX_ITEMS

_GETTER = re.compile(r"_*(?:[a-z]+_)?(?:get|is|has|are)(?:_|[A-Z])|.*_(?:enabled|available)$")
_SETTER = re.compile(r"(_*(?:[a-z]+_)?)set(_\w+)")
_CONVERTERS = (torch.from_numpy, torch.as_tensor, torch.tensor)
_DISPATCHING = {"cat", "stack", "matmul", "mm", "detach", "flatten", "zeros_like", "ones_like"}
_DISPATCHING |= {"contiguous", "t", "squeeze", "unsqueeze"}


def tensor_function(notes: Notes, call: Call) -> None:
    notes.activity += 1
    call.consumes = True
    call.keeps = call.function in torch_catalog.SIZE_METHODS  # They hand on what a mode gives.
    # The recorder sees to the numbers that vary.
    args = _without_index_arrays(notes, call)[_follows_array(notes, call) :]
    notes.hand(*args, *call.kwargs.values(), pins=False)
    if call.function is torch.nn.functional.scaled_dot_product_attention:
        for getter in torch_catalog.ATTENTION_SWITCHES:  # They decide which ops it comes down to.
            access.ask_again(notes, getter, (), {}, title(getter))
    call.after = notes.listener.torch_call(call.function, call.args, call.kwargs)


def _without_index_arrays(notes: Notes, call: Call) -> tuple[Any, ...]:
    """Arrays from outside that index a tensor are tracked, and so become inputs of the graph."""
    if getattr(call.function, "__name__", "") not in ("__getitem__", "__setitem__"):
        return call.args
    tensor, key, *value = call.args
    others = []
    for item in key if type(key) is tuple and id(key) not in notes.outside else (key,):
        if number_rules.is_outside_array(notes, item):
            notes.tracked.track(item, notes.tracked.typed(number_rules.operand(notes, item)))
        else:
            others.append(item)
    return tensor, *others, *value


def _follows_array(notes: Notes, call: Call) -> bool:
    """If the call makes a tensor from an outside array, have each replay take that as an input."""
    known = notes.outside.get(id(call.args[0])) if call.args and notes.guards else None
    if known is None or known.cls is not np.ndarray:
        return False
    if not isinstance(call.function, type) and call.function not in _CONVERTERS:
        return False
    notes.listener.paused += 1
    try:
        with torch.inference_mode(notes.is_inference):  # As when the guards are checked.
            tensor = notes.note(places.array_tensor, known)
    finally:
        notes.listener.paused -= 1
    if tensor is not ABSENT:
        notes.listener.converts_array(tensor)
    return tensor is not ABSENT


def tensor_function_of_numbers(notes: Notes, call: Call, iterable: Any) -> None:
    """`function(*iterable)`, where the recorder cannot be shown what the iterable gives."""
    notes.listener.lose_track()
    tensor_function(notes, call)
    told, activity = call.after, notes.activity
    notes.hand(iterable)

    def after(result: Any) -> None:
        if told is not None:
            told(result)
        if notes.activity != activity and not only_dispatches(call.function):
            raise Refused(
                f"it unpacks an iterator of tensors into {title(call.function)}",
                "The arguments cannot be watched. Put them in a list first.",
            )

    call.after = after


def reading_rule(notes: Notes, call: Call) -> Callable[[Notes, Call], None] | None:
    """For `x.item()` and the like. Without one, each replay checks that the value is the same."""
    (tensor,), route = call.args, notes.route() if notes.route else None
    if route is not None and readings.cannot_fail(call.function, tensor):
        return functools.partial(read_for_result, route)
    is_numbers = tensor.dtype is not torch.bool and not readings.shares_memory(call.function)
    return read_number if is_numbers and 0 < tensor.numel() <= MAX_ITEMS else None


def read_number(notes: Notes, call: Call) -> None:
    """The value becomes a variable, which the graph reads."""
    (tensor,) = call.args
    notes.hand(tensor)
    snapshot = notes.listener.snapshot(tensor)
    notes.listener.paused += 1

    def after(value: Any) -> None:
        if value is RAISED:
            raise Refused("it carries on after reading a tensor has raised", "Let it raise.")
        number = notes.listener.read_number(snapshot, is_list=type(value) is list)
        if number is None:
            return
        if call.function in (float, int) and type(number.hint) is not call.function:
            number = notes.tracked.typed(notes.variables.scope.calculate(call.function, number))
        notes.tracked.replace_result(value, number)

    call.then(lambda _: setattr(notes.listener, "paused", notes.listener.paused - 1))
    call.then(after)


def read_for_result(route: readings.Route, notes: Notes, call: Call) -> None:
    """`x.item()` and the like, where the value is only returned."""
    (tensor,) = call.args
    notes.hand(tensor)
    if not readings.shares_memory(call.function):
        tensor = notes.listener.snapshot(tensor)
    notes.readings.append(reading := readings.Reading(call.function, tensor, route))
    notes.listener.paused += 1

    def after(value: Any) -> None:
        notes.listener.paused -= 1
        reading.value = value

    call.after = after


def autograd_function(notes: Notes, call: Call) -> None:
    for name in ("forward", "setup_context", "backward", "vjp"):
        access.class_attribute(notes, call.function.__self__, name)
    tensor_function(notes, call)


def only_dispatches(function: Any) -> bool:
    """Whether the recorder sees all that a tensor function does, without being told of it."""
    name = getattr(function, "__name__", "").strip("_")
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return any({torch.Tag.pointwise, torch.Tag.reduction} & {*each.tags} for each in overloads) or (
        name in _DISPATCHING
    )


def covered(notes: Notes, call: Call) -> None:
    """The guards on modes and on the metadata of tensors decide what this function does."""
    notes.hand(*call.args)


def asks_classes(notes: Notes, call: Call) -> None:
    """`has_torch_function`, with which most of torch's Python starts. No value matters to it."""
    notes.hand(*call.args, pins=False)


def torch_rule(function: Any) -> Callable[[Notes, Call], None] | None:
    """The rule of a function of torch's C side that is not about tensors."""
    name = function.__name__
    is_method = name[:2] == "__" or type(function.__self__).__module__ == "pybind11_builtins"
    if name.startswith("_has_torch_function"):
        return asks_classes
    if name in torch_catalog.COVERED_FUNCTIONS or torch_catalog.is_op_kernel(function):
        return covered
    if _SETTER.fullmatch(name):
        return _setter
    if _GETTER.match(name) and not re.search("rng|set", name.lower()):
        return _getter
    return _harmless_method if is_method else None


def _harmless_method(notes: Notes, call: Call) -> None:
    cls, name = type(call.args[0]) if call.args else object, call.function.__name__
    if not (torch_catalog.is_harmless(cls) or torch_catalog.never_changes(cls, name)):
        raise _changes_torch(call)


def capture_check(notes: Notes, call: Call) -> None:
    """An optimizer asks a stream object whether it is in a CUDA graph that it does not suit."""
    call.unwatched = True
    access.ask_again(notes, torch_modes.is_accelerator_capturing, (), {}, "is_capturing")


def _getter(notes: Notes, call: Call) -> None:
    access.ask_again(notes, call.function, call.args, call.kwargs, title(call.function))


def _setter(notes: Notes, call: Call) -> None:
    """A setting may change if it is put back, which asking for it after the call shows."""
    match = _SETTER.fullmatch(call.function.__name__)
    module = sys.modules.get(call.function.__module__)
    assert match is not None
    for verb in ("get", "is"):
        name = f"{match[1]}{verb}{match[2]}"
        for candidate in (name, f"{name}_enabled", torch_catalog.GETTERS.get(match[0], name)):
            getter = getattr(module, candidate, None)
            if getter is not None and not call.kwargs and _takes(getter, call.args[:-1]):
                access.ask_again(notes, getter, call.args[:-1], {}, title(getter))
                notes.settings.setdefault((getter, call.args[:-1]), getter(*call.args[:-1]))
                return notes.effect(notes.register(getter, title(getter)))
    raise _changes_torch(call)


def _takes(getter: Any, args: tuple[Any, ...]) -> bool:
    try:
        getter(*args)
    except (TypeError, RuntimeError):
        return False
    return True


def _changes_torch(call: Call) -> Refused:
    if "functorch" in title(call.function) or "hooks_get_disabled" in title(call.function):
        return Refused(
            "it uses a transform of torch.func, such as vmap or grad",
            "Those are not replayed. Batch with tensor ops, or use torch.autograd.grad.",
        )
    return Refused(
        f"it calls {title(call.function)}, which may change torch's own state",
        "A replay would skip that call. Make it outside the traced function.",
    )


def advance(notes: Notes, call: Call) -> None:
    """`next(iterator)`."""
    if call.args:
        notes.look(call.args[0])
        call.consumes = type(call.args[0]) is not types.GeneratorType


def cached_function(notes: Notes, call: Call) -> None:
    """A function under `lru_cache` is asked again, and what it hands out is from outside."""
    function, activity = call.function, notes.activity
    values = (*call.args, *call.kwargs.values())
    is_new = any(type(each) is torch.Tensor and notes.listener.made(each) for each in values)
    if is_new or type(function).cache_info(function).maxsize == 0:
        return  # No later call will find it in the cache either.

    def after(result: Any) -> None:
        notes.filling -= 1
        if result is RAISED:
            return
        notes.tracked.pin(result)
        if notes.activity != activity:
            raise Refused(
                f"it fills the cache of {title(function)}",
                "Later calls would skip what that function did.",
                may_settle=True,
            )
        access.ask_again(notes, function, call.args, call.kwargs, title(function))

    notes.filling += 1
    call.after = after


def warn(notes: Notes, call: Call) -> None:
    """A warning is issued again by each replay, from the same line."""

    def parse(message: Any, category: Any = None, stacklevel: int = 1, **_: Any) -> Any:
        return message, category or UserWarning, stacklevel

    message, category, level = parse(*call.args[:3], **call.kwargs)
    category = type(message) if isinstance(message, Warning) else category
    call.unwatched = True
    notes.activity += 1
    if warnings.filters != notes.filters:
        added = [each for each in warnings.filters if issubclass(category, each[2])][:1]
        is_ignored = [(*each[:2], *each[3:]) for each in added] == [("ignore", None, None, 0)]
        if is_ignored and added[0] not in notes.filters:
            return
        raise Refused(
            "it warns under warning filters of its own",
            "A replay could not apply them. Set them outside the traced function.",
        )
    frame = call.frame
    while level > 1 and frame.f_back is not None:
        frame, level = frame.f_back, level - 1
    notes.note(places.raising_filters, notes.register(warnings, "warnings"), category)
    issued = (message, category, frame.f_code.co_filename, frame.f_lineno, frame.f_globals)

    def after(result: Any) -> None:
        if result is not RAISED:
            notes.deferred.add(functools.partial(warn_again, *issued))

    call.after = after


def warn_again(message: Any, category: type[Warning], file: str, line: int, scope: Any) -> None:
    registry = scope.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, file, line, scope.get("__name__", file), registry)

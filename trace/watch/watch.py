"""One watched call, from its arguments to its binding."""

import functools
import sys
from collections.abc import Callable, Collection
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from eagertrace.ops.private import cpython_private
from eagertrace.ops.private.cpython_checks import frames_are_known
from eagertrace.tracing.guards import fast_checks, plan
from eagertrace.tracing.guards.binding import Binding, Layout
from eagertrace.tracing.guards.source import ResultWriter, Source
from eagertrace.tracing.watch import access, arguments, frames, places, readings
from eagertrace.tracing.watch.footprint import Footprint, footprint_of
from eagertrace.tracing.watch.listener import After, Listener, Obstacle
from eagertrace.tracing.watch.notes import Notes
from eagertrace.tracing.watch.places import Known, Place
from eagertrace.tracing.watch.values import FIELDS, Refused, is_model, lookup


class Watch:
    """Makes a call once, and finds out which Python state a replay of it depends on."""

    def __init__(
        self,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        listener: Listener,
        lessons: plan.Lessons,
        *,
        guards: bool = True,
    ) -> None:
        self.arguments: dict[str, Tensor] = {}
        self._call = function, args, kwargs
        self._lessons = lessons
        self._notes = Notes(listener, guards=guards)
        self._watcher = frames.FrameWatcher(self._notes)
        self._numbers: dict[Place, str] = {}
        self._modes = fast_checks.modes()
        self._attempt(self._start)

    @property
    def obstacle(self) -> Obstacle | None:
        """The first reason why the call cannot be replayed."""
        return self._watcher.obstacle

    @property
    def settings(self) -> dict[tuple[Any, Any], Any]:
        """Those of torch that the call has set: a getter and its arguments, and the first value."""
        return self._notes.settings

    @property
    def changed_reads(self) -> int:
        """How many reads so far were of something that the call itself had changed."""
        return self._notes.changed_reads

    def _attempt(self, work: Callable[..., Any], *args: Any) -> Any:
        """Do the watcher's own work, unless it is pointless. Failing at it is an obstacle."""
        if self.obstacle is None:
            try:
                return work(*args)
            except Exception as error:
                self._watcher.fail(error)
        return None

    def _start(self) -> None:
        function, args, kwargs = self._call
        _check_interpreter()
        self._names = arguments.parameter_names(function, len(args))
        *self._roots, self.arguments = arguments.note_arguments(
            self._notes, self._names, args, kwargs
        )
        is_self = isinstance(function, (torch.nn.Module, MethodType))
        self._notes.adopt(function, "self" if is_self else places.describe(function))
        self._notes.kind(Tensor)

    def run(self) -> Any:
        """Make the call."""
        function, args, kwargs = self._call
        if self.obstacle is not None:
            return function(*args, **kwargs)
        return self._watcher.run(function, args, kwargs)

    def refuse(self, obstacle: Obstacle) -> None:
        self._watcher.refuse(obstacle)

    def pause(self) -> None:
        """Watch nothing until `resume`."""
        self._watcher.paused += 1

    def resume(self) -> None:
        self._watcher.paused -= 1

    def may_fill_cache(self) -> After:
        """Until the frame that is starting ends, an obstacle may be one that comes only once."""
        self._notes.filling += 1
        return lambda _: setattr(self._notes, "filling", self._notes.filling - 1)

    def watched(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a helper from an intercept, as if the traced function had called it."""
        return self._watcher.run_nested(function, args)

    def unwatched(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a helper at full speed, from a frame that is ignored."""
        source = self._watcher.events
        return function(*args) if source is None else source.without(function, args)

    def touch(self, owner: Any, name: str) -> None:
        """C code is about to read an attribute and all that it holds, and may write it."""
        self._attempt(self._touch, owner, name)

    def _touch(self, owner: Any, name: str) -> None:
        notes = self._notes
        if id(owner) not in notes.outside:
            if isinstance(owner, Tensor) and not notes.listener.made(owner):
                raise _unreached()
            return
        descriptor = lookup(type(owner), name)
        if isinstance(owner, Tensor) and type(descriptor) in FIELDS:
            access.read_tensor_field(notes, notes.outside[id(owner)], descriptor)
        else:
            access.read_attribute(notes, owner, name)
        notes.hand(getattr(owner, name, None))

    def live_number(self, container: dict[Any, Any], key: Any, index: int | None = None) -> str:
        """Make `container[key]`, or an item of that, an input of the replay. Returns its name."""
        return self._attempt(self._live_number, container, key, index) or str(key)

    def _live_number(self, container: dict[Any, Any], key: Any, index: int | None) -> str:
        notes = self._notes
        known = notes.outside.get(id(container))
        if known is None:
            raise Refused(f"it takes {key} from an object that it has made", "Make that outside.")
        reader: Any = places.item if index is None else places.item_of_item
        at = key if index is None else (key, index)
        value = reader(container, at)
        place = notes.places.setdefault((reader, known, at), Place(reader, known, at, value))
        name = places.place_name(known, reader, at)
        if (known, key) in notes.lines or (known, None) in notes.lines or place.value is not value:
            raise Refused(f"it sets {name} before using it", "Set it outside the traced function.")
        if not isinstance(value, float) and type(value) is not int:  # NumPy's float64 is a float.
            raise Refused(f"{name} is not a Python number", "Make it an int or a float.")
        while place not in self._numbers and name in self._numbers.values():
            name += "_"
        return self._numbers.setdefault(place, name)

    def footprint(self) -> Footprint:
        """Of the call that has returned, before `finish`."""
        return footprint_of(self._notes, (self._roots[0], self._roots[1]))

    def inherit(self, footprint: Footprint) -> None:
        self._attempt(footprint.add_to, self._notes)

    def finish(self, result: Any, used: Collection[Tensor]) -> Binding | None:
        """The binding of the call, or None if there is an obstacle."""
        try:
            return self._attempt(self._bind, result, used)
        finally:
            self._notes.outside.clear()
            self._notes.places.clear()
            self._notes.written.clear()
            self._notes.readings.clear()

    def _check_modes(self) -> None:
        for name, now in fast_checks.modes().items():
            if now != self._modes[name]:
                advice = "A replay would not. Change it in a `with` block, or outside."
                raise Refused(f"it leaves {name} changed", advice, may_settle=True)

    def _bind(self, result: Any, used: Collection[Tensor]) -> Binding:
        notes, roots = self._notes, (self._roots[0], self._roots[1])
        if notes.guards:
            self._check_modes()
        for tensor in used:
            if id(tensor) not in notes.outside and notes.guards:
                raise _unreached()
            notes.reach(tensor, None, None, "constant")
        consumed = {notes.outside[id(tensor)] for tensor in used}
        given = [notes.outside[id(tensor)] for tensor in self.arguments.values()]
        changes = plan.find_changes(notes, roots)
        if not notes.guards:
            changes = {at: now for at, now in changes.items() if places.root_of(at.owner) in roots}
        made = plan.make_plan(notes, roots, changes, self._lessons, given, consumed, self._numbers)
        stores = plan.choose_stores(notes, changes, made)

        source = Source(made)
        builder = ResultWriter(source, notes)
        result = functools.reduce(readings.put_in, notes.readings, result)
        returned = f"return {builder.build(result)}"
        writes = {place: builder.store(place, value) for place, value in stores.items()}
        in_arguments = [
            line for place, line in writes.items() if places.root_of(place.owner) in roots
        ]
        warns = [f"warn_again(*{source.constant(each)})" for each in notes.warnings]

        loaded = [each for each in made.inputs[len(given) :] if isinstance(each, Known)]
        names = _unique([*self.arguments, *map(places.name_of, loaded), *self._numbers.values()])
        inputs = [known.value for known in given + loaded] + [each.value for each in self._numbers]
        as_inputs = {*given, *loaded}
        fixed = [each for each in made.inspected if each in consumed and each not in as_inputs]
        fixed_names = _unique(names + _weight_names(fixed))[len(names) :]
        examples = inputs, dict(zip(fixed_names, (each.value for each in fixed))), builder.outputs
        models = [known.value for known in made.loose if is_model(known.cls)]
        for known in made.loose:
            known.value = None
        ending = [*builder.lines, *in_arguments, returned]
        return Binding(
            made,
            source,
            self._modes,
            self._lessons,
            names=names,
            examples=examples,
            ending=[*builder.lines, *writes.values(), *warns, returned],
            has_effects=bool(stores),
            models=models,
            layout=Layout(source, self._names, list(self._call[2]), ending),
        )


def _check_interpreter() -> None:
    if not cpython_private.IS_TESTED:
        raise Refused(
            f"eagertrace cannot watch calls on this Python ({sys.version.split()[0]})",
            "It needs CPython 3.11 to 3.14, for 64 bits and with the GIL.",
        )
    if not frames_are_known():
        advice = f"Here {frames_are_known.mismatch}. Use a standard build of CPython."
        raise Refused("eagertrace cannot watch calls on this Python", advice)
    other = sys.gettrace()
    owner = type(getattr(other, "__self__", other))
    if any(base.__module__.startswith(("bdb", "_pydevd", "pydevd")) for base in owner.__mro__):
        raise Refused("a debugger is active", "It would not stop inside a replay.", may_settle=True)


def _unreached() -> Refused:
    return Refused(
        "it uses a tensor that no variable or attribute led to",
        "It cannot be guarded. Pass it as an argument.",
    )


def _unique(names: list[str]) -> list[str]:
    taken: dict[str, None] = {}
    for name in names:
        candidate, count = name, len(taken)
        if candidate in taken:
            candidate = f"{name}_{count}"
        taken[candidate] = None
    return list(taken)


def _is_part(known: Known) -> bool:
    return places.is_namespace(known) or places.is_registry(known)


def _weight_names(fixed: list[Known]) -> list[str]:
    """Names as in a `state_dict`, with the model's own in front if there are several models."""
    models: dict[Known, Known] = {}
    for known in fixed:
        step = known.parent
        while step is not None:
            is_module = issubclass(step.cls, torch.nn.Module)
            if is_module:
                models[known] = step
            elif (not _is_part(step)) or not step.parent:
                break
            step = step.parent
    prefixes = {model: places.name_of(model) + "." for model in set(models.values())}
    return [
        places.name_of(known).removeprefix(
            prefixes[models[known]] if known in models and len(prefixes) == 1 else "self."
        )
        for known in fixed
    ]

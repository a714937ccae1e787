"""One watched call, from its arguments to its result."""

import sys
from collections.abc import Callable
from types import FrameType, MethodType
from typing import Any

import torch
from torch import Tensor

from eagertrace.ops.private import cpython_private
from eagertrace.ops.private.cpython_checks import frames_are_known
from eagertrace.tracing.watch import access, arguments, frames, places
from eagertrace.tracing.watch.lessons import Lessons
from eagertrace.tracing.watch.listener import After, Listener, Obstacle
from eagertrace.tracing.watch.modes import current_modes
from eagertrace.tracing.watch.named_sizes import named_inputs
from eagertrace.tracing.watch.notes import Notes
from eagertrace.tracing.watch.objects import FIELDS, Refused, lookup


class Watch:
    """Makes a call once, and finds out which Python state a replay of it depends on."""

    def __init__(
        self,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        listener: Listener,
        lessons: Lessons,
        *,
        guards: bool = True,
    ) -> None:
        self._call = function, args, kwargs
        self.notes = Notes(listener, lessons, guards=guards)
        self._watcher = frames.FrameWatcher(self.notes)
        self.modes = current_modes()
        self.names = arguments.parameter_names(function, len(args))
        named = named_inputs(lessons.named, dict(zip(self.names, args)) | kwargs)
        self.notes.variables.named = {key: each.dims for key, each in named.items()}
        self.attempt(self._start)

    @property
    def obstacle(self) -> Obstacle | None:
        """The first reason why the call cannot be replayed."""
        return self._watcher.obstacle

    @property
    def frame(self) -> FrameType | None:
        """The innermost one that is watched."""
        top = self._watcher.top
        return None if top is None else top.frame

    @property
    def changed_reads(self) -> int:
        """How many reads so far were of something that the call itself had changed."""
        return self.notes.changed_reads

    def attempt(self, work: Callable[..., Any], *args: Any) -> Any:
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
        self.arguments = arguments.note_arguments(self.notes, self.names, args, kwargs)
        self._call = function, self.arguments.args, self.arguments.kwargs
        is_self = isinstance(function, (torch.nn.Module, MethodType))
        self.notes.register(function, "self" if is_self else places.describe(function))
        self.notes.kind(Tensor)

    def run(self) -> Any:
        """Make the call."""
        function, args, kwargs = self._call
        if self.obstacle is not None:
            return function(*args, **kwargs)
        return self._watcher.run(function, args, kwargs)

    def refuse(self, obstacle: Obstacle) -> None:
        self._watcher.refuse(obstacle)

    @property
    def paused(self) -> int:
        return self._watcher.paused

    def pause(self) -> None:
        """Watch nothing until `resume`."""
        self._watcher.paused += 1

    def resume(self) -> None:
        self._watcher.paused -= 1

    def may_fill_cache(self) -> After:
        """Until the frame that is starting ends, an obstacle may be one that comes only once."""
        self.notes.filling += 1
        return lambda _: setattr(self.notes, "filling", self.notes.filling - 1)

    def watched(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a helper from an intercept, as if the traced function had called it."""
        return self._watcher.run_nested(function, args)

    def watched_number(self, function: Callable[..., Any], *args: Any) -> Any:
        """The same for a helper that reads a number, which is a variable from the start."""
        self.notes.variables.takes_all = True
        try:
            return self.notes.tracked.find(self.watched(function, *args))
        finally:
            self.notes.variables.takes_all = False

    def unwatched(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a helper at full speed, from a frame that is ignored."""
        source = self._watcher.events
        return function(*args) if source is None else source.without(function, args)

    def touch(self, owner: Any, name: str) -> None:
        """C code is about to read an attribute and all that it holds, and may write it."""
        self.attempt(self._touch, owner, name)

    def _touch(self, owner: Any, name: str) -> None:
        notes = self.notes
        if id(owner) not in notes.outside:
            if isinstance(owner, Tensor) and not notes.listener.made(owner):
                raise unreached()
            return
        descriptor = lookup(type(owner), name)
        if isinstance(owner, Tensor) and type(descriptor) in FIELDS:
            access.read_tensor_field(notes, notes.outside[id(owner)], descriptor)
        else:
            access.read_attribute(notes, owner, name)
        notes.hand(getattr(owner, name, None))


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


def unreached() -> Refused:
    return Refused(
        "it uses a tensor that no variable or attribute led to",
        "It cannot be guarded. Pass it as an argument.",
    )

"""Follows a call frame by frame, and gives each instruction to its step.

A frame is watched if the frame that called it is.
"""

import functools
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from eagertrace.ops.private import cpython_private, torch_catalog, torch_ops
from eagertrace.ops.private.cpython_private import (
    FUNCTION_OFFSET,
    LOCALS_OFFSET,
    OBJECTS,
    STACK_TOP_OFFSET,
    WORDS,
)
from eagertrace.ops.settings import COLLECTOR, recover
from eagertrace.tracing.watch import access, instructions, interpreter, originals, readings
from eagertrace.tracing.watch.listener import BUG, RAISED, After, Call, Obstacle
from eagertrace.tracing.watch.notes import Notes, watched_line
from eagertrace.tracing.watch.objects import PLAIN_CLASSES, Refused
from eagertrace.tracing.watch.summaries import SUMMARIES
from eagertrace.tracing.watch.tracking import UNKNOWN

MAX_IDLE_STEPS = 1_000_000  # Steps in a row without a tensor operation.
_OBSTACLES = {
    id(cpython_private.IMPORT_CODE): Obstacle(
        "it loads a module", "A replay would not. Import it beforehand.", may_settle=True
    ),
    id(cpython_private.SHOW_WARNING_CODE): Obstacle(
        "C code issues a warning in it", "A replay would not. Remove the cause.", may_settle=True
    ),
    id(torch_ops.WITHOUT_MODES): Obstacle(
        "it makes text of a tensor, or otherwise hides ops from torch's modes",
        "A replay could not repeat that. Format its `item()` or `tolist()`.",
    ),
    id(torch.random.manual_seed.__code__): Obstacle(
        "it seeds torch's random generator", "A replay would not. Seed it outside the function."
    ),
}
# C code takes the values of what these return.
_CONVERSIONS = {
    f"__{name}__"
    for name in ["len", "bool", "index", "int", "float", "hash", "contains", "str", "repr"]
}
_INTERRUPTED = Obstacle("it was interrupted", "Other calls may not be.", may_settle=True)
_DISPLACED = Obstacle(
    "a debugger or another tool took over tracing during the call",
    "What it did from then on is unknown.",
    may_settle=True,
)


class Activation:
    """A running frame that is watched."""

    def __init__(self, watcher: "FrameWatcher", frame: FrameType) -> None:
        self.watcher, self.frame, self.parent = watcher, frame, watcher.top
        decoded = instructions.DECODED.get(id(frame.f_code)) or instructions.Decoded(frame.f_code)
        self.steps, self.tops = decoded.steps, decoded.tops
        self.word = cpython_private.frame_word(frame)
        self.is_followed = True  # Instruction by instruction. Otherwise a summary stands for them.
        self.on_return: After | None = None
        self.holds_reading = False  # A value that was read from a tensor is on its way out.
        # Of the present instruction:
        self.call: Call | None = None  # What it does, if it has a rule.
        self.after: After | None = None  # Waits for its end.
        self.has_result = True
        self.unwatched = False  # What it calls is not watched.
        self.calls_python = False  # It gets just what the frame that it starts returns.

    def step(self, offset: int) -> None:
        """The instruction at this offset is about to run."""
        watcher = self.watcher
        if watcher.obstacle is not None:  # It came in the middle of an op.
            return watcher.refuse(watcher.obstacle)
        try:
            count = (
                self.tops[offset]
                if self.tops
                else WORDS[self.word + STACK_TOP_OFFSET] & 0xFFFF_FFFF
            )
            top = self.word + LOCALS_OFFSET + count
            if self.after is not None:
                replacement = self._finish(OBJECTS[top - 1] if self.has_result else None)
                if replacement is not UNKNOWN:
                    cpython_private.replace_operand(top - 1, replacement)
            step, self.call, self.calls_python = self.steps[offset], None, False
            if step is None or watcher.paused or watcher.obstacle is not None:
                return
            watcher.steps_left -= 1
            if not watcher.steps_left:
                watcher.check_progress()
            notes = watcher.notes
            if notes.variables.unclaimed:
                notes.variables.pin_unclaimed()
            call = self.call = step[0](notes, self.frame, top, step[1])
            if call is None:
                self.calls_python = instructions.is_call(step[0])
            elif call.after is not None or call.unwatched:
                self.after, self.unwatched = call.after or _ignore, call.unwatched
                self.has_result = step[0] is not instructions.store_subscript
            if notes.after is not None or notes.variables.unclaimed:
                self._await_result(step[0] in instructions.LOADS or bool(call and call.loads))
        except Exception as error:
            watcher.fail(error)

    def _await_result(self, is_load: bool) -> None:
        """The instruction has read a variable, or an attribute of a tensor whose sizes vary."""
        notes, waiting = self.watcher.notes, Call(None, (), {})
        waiting.after, read = self.after, notes.variables.unclaimed.copy()
        if notes.after is not None:
            waiting.then(notes.after)
        if is_load and read:
            notes.variables.unclaimed.clear()
            waiting.then(functools.partial(notes.variables.claim, read))
        notes.variables.pin_unclaimed()
        self.has_result = self.has_result or self.after is None
        self.after, notes.after = waiting.after, None

    def _finish(self, result: Any) -> Any:
        """Gives what the instruction's result is to be replaced by, or UNKNOWN."""
        after, self.after, self.unwatched = self.after, None, False
        tracked = self.watcher.notes.tracked
        assert after is not None
        tracked.replacement = UNKNOWN
        after(result)
        return tracked.replacement

    def _hand_over(self, result: Any, call: Call | None) -> None:
        """C code may be waiting for the frame's result."""
        notes = self.watcher.notes
        if call is not None and call.function is len and call.keeps:
            call.returned = result
        elif self.frame.f_code.co_name in _CONVERSIONS and not self._answers_a_mode():
            notes.tracked.pin(result)
        if call is not None and call.consumes:
            notes.hand(result, pins=not call.keeps or notes.tracked.has_hidden_work)

    def _answers_a_mode(self) -> bool:
        """A mode calls a tensor's `__len__` as any other function, with no C code in between."""
        parent = self.parent
        if parent is None or not parent.calls_python:
            return False
        return parent.frame.f_code is torch_catalog.DEFAULT_DEVICE

    def raised(self, error: BaseException) -> None:
        self.watcher.notice(error)
        try:
            if self.after is not None:
                self._finish(RAISED)
            if self.holds_reading:
                raise readings.dropped()
        except Exception as failure:
            self.watcher.fail(failure)

    def leave(self, result: Any) -> None:
        """The frame returns, yields, or is left by an exception."""
        watcher, parent = self.watcher, self.parent
        if watcher.top is not self:
            return
        watcher.top = parent
        try:
            if self.on_return is not None:
                self.on_return(result)
            if type(result) not in PLAIN_CLASSES or watcher.notes.tracked.objects:
                self._hand_over(result, parent.call)
        except Exception as error:
            watcher.fail(error)


def _ignore(result: Any) -> None:
    pass


class FrameWatcher:
    """The stack of watched frames in one thread, and the first obstacle that they have met."""

    def __init__(self, notes: Notes) -> None:
        self.notes = notes
        self.obstacle: Obstacle | None = None
        self.top: Any = None  # The innermost activation.
        self.paused = 0
        self.events: Any = None  # Their source, while it is installed.
        self.thread = threading.get_ident()
        self.has_begun = False
        self.steps_left, self.activity = MAX_IDLE_STEPS, -1
        self.ignored = {
            id(code) for code in (*notes.listener.ignored, *torch_catalog.housekeeping_code())
        }
        self.intercepts = {id(code): told for code, told in notes.listener.intercepts.items()}

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            try:
                self._start()
                return self._call(function, args, kwargs)
            finally:
                if self.events is not None and not (self.has_begun and self.events.is_installed()):
                    self.refuse(_DISPLACED)
                self.stop()
        except BaseException:  # Ctrl-C may have cut the stop short.
            recover(COLLECTOR.lock)
            recover(interpreter.Monitor.lock)
            self.stop()
            originals.put_back(self.notes)
            raise

    def _start(self) -> None:
        try:
            if self.thread in interpreter.WATCHERS:
                raise Refused("another call is being watched", "", may_settle=True)
            self.events = interpreter.Events(self)
            self.notes.route = self._route
            interpreter.WATCHERS[self.thread] = self
            COLLECTOR.hold(self, False)  # Finalizers would be watched too.
            self.events.install()
        except Exception as error:
            self.fail(error)

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer = self.top
        if self.events is not None:
            self.top = Activation(self, cpython_private.current_frame())
            self.top.steps = [None] * len(self.top.steps)
        try:
            return _invoke(function, args, kwargs)
        finally:
            self.top = outer if self.events is not None else None

    def run_nested(self, function: Any, args: tuple[Any, ...]) -> Any:
        """Watch a call made from inside the handler of an event, where there are no events."""
        if self.events is None:
            return function(*args)

        def start() -> Any:
            self.events.install()  # Makes 3.11 notice that tracing is on again.
            return self._call(function, args, {})

        paused, self.paused = self.paused, 0
        try:
            return sys.call_tracing(start, ())
        finally:
            self.paused = paused

    def stop(self) -> None:
        """Take every hook away. The call may go on."""
        if self.events is not None and threading.get_ident() == self.thread:
            self.top = self.notes.route = None
            self.events.remove()
            interpreter.WATCHERS.pop(self.thread, None)
            COLLECTOR.release(self)
            self.events = None

    def notice(self, error: BaseException) -> None:
        """An exception is on its way. These may have come in the middle of the watcher's work."""
        if isinstance(error, (KeyboardInterrupt, MemoryError, RecursionError)):
            self.refuse(_INTERRUPTED)

    def refuse(self, obstacle: Obstacle) -> None:
        if self.obstacle is None:
            where = obstacle.where or (
                watched_line(self.top.frame) if self.top is not None else None
            )
            self.obstacle = replace(obstacle, where=where)
        if self.notes.listener.step_aside():
            frames = [activation.frame for activation in self._stack()]
            self.stop()
            originals.put_back(self.notes, frames)

    def _stack(self) -> Iterator[Activation]:
        activation = self.top if threading.get_ident() == self.thread else None
        while activation is not None:
            yield activation
            activation = activation.parent

    def fail(self, error: Exception) -> None:
        if isinstance(error, Refused) and not self.notes.guards and self.top is not None:
            return self._overlook(error.obstacle)
        obstacle = error.obstacle if isinstance(error, Refused) else fault(error)
        if self.notes.filling:  # That happens only once.
            obstacle = replace(obstacle, may_settle=True)
        self.refuse(obstacle)

    def _overlook(self, obstacle: Obstacle) -> None:
        if self.notes.overlooked is None:
            where = obstacle.where or watched_line(self.top.frame)
            self.notes.overlooked = replace(obstacle, where=where)

    def _route(self) -> readings.Route | None:
        """Where the present instruction's result is in that of the call, if it is only returned."""
        chain = [self.top]
        while chain[-1].parent.calls_python:
            chain.append(chain[-1].parent)
        if chain[-1].parent.parent is not None:
            return None
        route = readings.route_through([activation.frame for activation in chain])
        if route is not None:
            for activation in chain:
                activation.holds_reading = True
        return route

    def check_progress(self) -> None:
        activity = self.activity
        self.activity = self.notes.activity
        self.steps_left = MAX_IDLE_STEPS
        if activity == self.activity and self.notes.guards:
            raise Refused(
                "it runs a lot of Python between tensor operations",
                "Watching that would be slow. Do that work outside the traced function.",
            )

    def enter(self, frame: FrameType) -> Activation | None:
        """A frame starts or resumes. Returns its activation if it is watched."""
        top = self.top
        if top is None or frame.f_back is not top.frame or top.unwatched or self.paused:
            return None
        code, notes = id(frame.f_code), self.notes
        if code in self.ignored:
            return None
        if code in _OBSTACLES and not notes.guards:
            self._overlook(_OBSTACLES[code])
            return None
        try:
            activation = Activation(self, frame)
            function = OBJECTS[activation.word + FUNCTION_OFFSET]
            if code in _OBSTACLES:
                self.refuse(_OBSTACLES[code])
            elif id(function) not in notes.entered and id(function) not in notes.fresh_functions:
                self.has_begun = True
                access.enter_function(notes, function)
            if code in self.intercepts:
                activation.on_return = self.intercepts[code](frame)
            if code in SUMMARIES and self.obstacle is None:
                activation.calls_python = SUMMARIES[code](notes, frame)
                activation.is_followed = not activation.calls_python
                notes.variables.pin_unclaimed()
        except Exception as error:
            self.fail(error)
        if self.events is None:
            return None
        self.top = activation
        return activation


def _invoke(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The first frame that is watched, so that a C callable is judged like any other."""
    return function(*args, **kwargs)


def fault(error: Exception) -> Obstacle:
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    where = f" in {trace.tb_frame.f_code.co_name}, line {trace.tb_lineno}" if trace else ""
    return Obstacle(
        f"watching it failed with {error!r}{where}",
        f"The call itself was not affected. {BUG}",
    )

"""The interpreter's events, from `sys.settrace` on 3.11 and from `sys.monitoring` later."""

import operator
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Protocol

from eagertrace.ops.private import cpython_private, system
from eagertrace.tracing.watch import instructions
from eagertrace.tracing.watch.listener import RAISED, After
from eagertrace.tracing.watch.objects import Refused


class FrameEvents(Protocol):
    """What is told of one watched frame. `frames.py` acts on it."""

    frame: FrameType
    is_followed: bool  # Whether it wants to hear of its instructions.
    steps: list[Any]  # By offset: None where an instruction needs no event,
    after: After | None  # unless this is waiting for the end of the one before.

    def step(self, offset: int) -> None: ...
    def raised(self, error: BaseException) -> None: ...
    def leave(self, result: Any) -> None: ...


class ThreadEvents(Protocol):
    """What is told of one watched thread."""

    top: Any  # The events of its innermost watched frame.
    events: Any  # Their source, which is one of the two classes below.

    def enter(self, frame: FrameType) -> FrameEvents | None: ...
    def notice(self, error: BaseException) -> None: ...


WATCHERS: dict[int, ThreadEvents] = {}  # By thread.


class TraceFunction:
    """A thread has one trace function. One that was there first goes on getting its events."""

    def __init__(self, watcher: ThreadEvents) -> None:
        self.watcher: Any = watcher
        self.previous = sys.gettrace()
        self.theirs: dict[FrameType, Any] = {}  # Their local function, for each frame that we have.

    def install(self) -> None:
        sys.settrace(self._on_call)

    def is_installed(self) -> bool:
        return sys.gettrace() == self._on_call

    def without(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """All code is several times slower under a trace function, even if that ignores it."""
        if self.previous is not None or not self.is_installed():
            return function(*args)
        try:
            sys.settrace(None)
            return function(*args)
        finally:
            if self.watcher is not None and sys.gettrace() is None:
                self.install()

    def remove(self) -> None:
        if sys.gettrace() in (self._on_call, None):
            sys.settrace(self.previous)
        self.watcher = None
        for frame in list(self.theirs):
            self._release(frame)

    def _release(self, frame: FrameType) -> Any:
        theirs = self.theirs.pop(frame, None)
        if getattr(frame.f_trace, "__module__", None) == __name__:
            frame.f_trace = theirs
        frame.f_trace_lines, frame.f_trace_opcodes = True, False
        return theirs

    def _forward(self, theirs: Any, frame: FrameType, event: str, argument: Any) -> Any:
        mine = frame.f_trace
        result = theirs(frame, event, argument)
        if self.watcher is not None and sys.gettrace() is self.previous:
            self.install()  # Coverage puts itself back whenever it is called.
        frame.f_trace = mine
        return result

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        theirs = self.previous and self._forward(self.previous, frame, event, argument)
        activation = self.watcher and self.watcher.enter(frame)
        if activation is None:
            return theirs
        self.theirs[frame] = theirs
        frame.f_trace_lines = theirs is not None
        frame.f_trace_opcodes = activation.is_followed and not self.watcher.paused
        return self._local_function(activation)

    def _local_function(self, activation: FrameEvents) -> Any:
        decoded = activation.steps

        def on_event(frame: FrameType, event: str, argument: Any) -> None:
            if event == "opcode":
                if decoded[frame.f_lasti] is not None or activation.after is not None:
                    activation.step(frame.f_lasti)
                return
            theirs = self._release(frame) if event == "return" else self.theirs.get(frame)
            if theirs is not None:
                self._forward(theirs, frame, event, argument)
            if event == "return":
                has_raised = argument is None and cpython_private.has_raised(frame)
                activation.leave(RAISED if has_raised else argument)
            elif event == "exception":
                activation.raised(argument[1])

        return on_event


monitoring: Any = getattr(sys, "monitoring", None)


class Monitor:
    """One tool serves all threads, for as long as any of them is watched."""

    lock = system.new_lock()
    users: set["Monitor"] = set()  # noqa: RUF012
    codes: dict[int, CodeType] = {}  # noqa: RUF012  # Those that report their instructions.
    tool: int | None = None

    def __init__(self, watcher: ThreadEvents) -> None:
        pass

    def install(self) -> None:
        with self.lock:
            self.users.add(self)
            if Monitor.tool is not None:
                return
            free = [tool for tool in (4, 3) if monitoring.get_tool(tool) is None]
            if not free:
                raise Refused("other tools use up sys.monitoring", "", may_settle=True)
            Monitor.tool = free[0]
            monitoring.use_tool_id(Monitor.tool, "eagertrace")
            events = 0
            for name, callback in _CALLBACKS.items():
                event = getattr(monitoring.events, name)
                monitoring.register_callback(Monitor.tool, event, callback)
                events |= event
            monitoring.set_events(Monitor.tool, events & ~_LOCAL_EVENTS)

    def is_installed(self) -> bool:
        return Monitor.tool is not None and monitoring.get_tool(Monitor.tool) == "eagertrace"

    def without(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        return function(*args)

    def remove(self) -> None:
        with self.lock:
            self.users.discard(self)
            if self.users or Monitor.tool is None:
                return
            if self.is_installed():
                monitoring.set_events(Monitor.tool, 0)
                for code in self.codes.values():
                    monitoring.set_local_events(Monitor.tool, code, 0)
                monitoring.free_tool_id(Monitor.tool)
            self.codes.clear()
            Monitor.tool = None


def _on_start(code: CodeType, *_: Any) -> None:
    watcher = WATCHERS.get(threading.get_ident())
    if (
        watcher
        and watcher.enter(cpython_private.current_frame(1))
        and id(code) not in Monitor.codes
    ):
        monitoring.set_local_events(Monitor.tool, code, _LOCAL_EVENTS)
        Monitor.codes[id(code)] = code


def _running() -> Any:
    """The activation of the frame that an event is about, if that is watched."""
    watcher = WATCHERS.get(threading.get_ident())
    top = watcher and watcher.top
    return top if top and top.frame is cpython_private.current_frame(2) else None


def _on_instruction(code: CodeType, offset: int) -> Any:
    if offset not in instructions.DECODED[id(code)].tops:
        return monitoring.DISABLE
    if (activation := _running()) and activation.is_followed:
        activation.step(offset)


def _on_return(code: CodeType, offset: int, value: Any) -> None:
    if activation := _running():
        activation.leave(value)


def _on_unwind(code: CodeType, offset: int, error: BaseException) -> None:
    if activation := _running():
        activation.leave(RAISED)


def _on_raise(code: CodeType, offset: int, error: BaseException) -> None:
    if activation := _running():
        activation.raised(error)
    elif watcher := WATCHERS.get(threading.get_ident()):
        watcher.notice(error)


_CALLBACKS = {
    **dict.fromkeys(("PY_START", "PY_RESUME", "PY_THROW"), _on_start),
    **dict.fromkeys(("PY_RETURN", "PY_YIELD"), _on_return),
    "PY_UNWIND": _on_unwind,
    "RAISE": _on_raise,
    "INSTRUCTION": _on_instruction,
    # If the only tool that follows a line turns it off, as coverage does, CPython skips the event
    # of its first instruction. So lines are followed too, by a function that does nothing.
    "LINE": operator.is_,
}
_LOCAL_EVENTS = monitoring and monitoring.events.INSTRUCTION | monitoring.events.LINE
Events = Monitor if monitoring else TraceFunction


def _forget_other_threads() -> None:
    """In a forked child, a new thread may get the number of one that was being watched."""
    for thread in WATCHERS.keys() - {threading.get_ident()}:
        if isinstance(source := WATCHERS.pop(thread).events, Monitor):
            source.remove()


system.at_fork(after_in_child=_forget_other_threads)

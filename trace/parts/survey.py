"""Finding the functions that do the tensor work of a call that runs as Python.

A profile function follows the call. Of the functions that could be parts, it reports the outermost.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Hashable
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any, NamedTuple, Protocol

import torch

from eagertrace.ops.private import cpython_private, torch_catalog
from eagertrace.tracing.parts.diversions import can_divert
from eagertrace.tracing.record.optimizers import step_codes
from eagertrace.tracing.sources import Line, is_library, own_code
from eagertrace.tracing.watch.objects import is_model

MIN_OPS = 3  # A function with fewer is not worth a capture.
LOOP_CALLS = 16  # A function that is called so often is reported before its caller has returned.
QUIET_CALLS = 20_000  # The survey ends after so many calls of code that it has seen before.
_SIZES = {"size", "dim", "numel", "stride"}
_PLUMBING = {id(code) for code in torch_catalog.PLUMBING}


class Client(Protocol):
    blamed: dict[Line, Any]  # The lines of obstacles, each with the id of the model that met it.
    around: int | None  # The id of a traced module that no part is to call.

    def may_trace(self, function: FunctionType, owner: Any) -> bool: ...

    def found(self, function: FunctionType, owner: Any) -> None: ...

    def found_loop(self, function: FunctionType, owner: Any) -> None:
        """This function runs as Python, and has a loop."""

    def failed(self, error: Exception) -> None: ...


class _Facts(NamedTuple):
    """About one code object."""

    reference: weakref.ref[CodeType]
    is_ours: bool
    may_be_part: bool
    has_loop: bool
    is_step: bool  # Of a stock optimizer.
    operators: int  # No event tells of the ops that they may come to, but a capture will.
    lines: set[Line]


_FACTS: dict[int, _Facts] = {}  # By the id of the code, since code objects compare by value.


class _Running:
    """A frame that started during the survey."""

    __slots__ = ("callees", "facts", "frame", "has_obstacle", "ops")

    def __init__(self, frame: FrameType, facts: _Facts) -> None:
        self.frame, self.facts, self.ops, self.has_obstacle = frame, facts, 0, False
        self.callees: dict[Hashable, list[Any]] = {}  # A function, its owner and a count of calls.


class Survey:
    def __init__(self, client: Client, on_quiet: Callable[[], None]) -> None:
        self._client, self._on_quiet = client, on_quiet
        self._stack: list[_Running] = []
        self._ours: FrameType | None = None  # Such as a traced function. It is not looked into.
        self._seen: set[int] = set()
        self._calls_left = QUIET_CALLS
        self._outer: Any = None
        self.is_running = False

    def start(self) -> None:
        """A thread has one profile function, and a profiler's is left in its place."""
        self._outer = sys.getprofile()
        if self._outer is None or type(self._outer) is Survey:
            self.is_running = True
            sys.setprofile(self)

    def stop(self) -> None:
        if sys.getprofile() is self:
            sys.setprofile(self._outer)
        self.is_running = False
        while self._stack:
            self._pass_on(self._stack.pop().callees, None)

    def past(self, part: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a part at full speed. It may be recorded or compiled."""
        if sys.getprofile() is not self:
            return part(*args, **kwargs)
        try:
            sys.setprofile(None)
            return part(*args, **kwargs)
        finally:
            if self.is_running and sys.getprofile() is None:
                self._count(MIN_OPS)
                sys.setprofile(self)

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        try:
            if event == "call":
                self._enter(frame)
            elif self._ours is not None:
                if event == "return" and frame is self._ours:
                    self._ours = None
                    self._count(MIN_OPS * _is_traced_call(frame))
            elif event == "c_call":
                self._count(_is_op(argument))
            elif event == "return" and self._stack and self._stack[-1].frame is frame:
                self._leave(self._stack.pop(), argument)
        except Exception as error:  # It would come out of the user's code.
            self._stack.clear()
            self.stop()
            if not isinstance(error, RecursionError):
                self._client.failed(error)

    def _count(self, ops: int) -> None:
        if self._stack:
            self._stack[-1].ops += ops

    def _enter(self, frame: FrameType) -> None:
        code = frame.f_code
        self._calls_left -= 1
        if id(code) not in self._seen and self._ours is None:
            self._seen.add(id(code))
            self._calls_left = 0 if torch_catalog.starts_compiler(code) else QUIET_CALLS
        if not self._calls_left:
            self.stop()
            self._on_quiet()
        elif self._ours is None:
            facts = _FACTS.get(id(code)) or _learn(frame)
            if facts.is_ours:
                self._ours = frame
                if self._stack and id(owner_of(frame)) == self._client.around:
                    self._stack[-1].has_obstacle = True
            else:
                self._stack.append(_Running(frame, facts))

    def _leave(self, done: _Running, result: Any) -> None:
        frame, facts, callees = done.frame, done.facts, done.callees
        caller = self._stack[-1] if self._stack else None
        blamed = [self._client.blamed[line] for line in self._client.blamed.keys() & facts.lines]
        if facts.operators and done.ops < MIN_OPS and _has_tensor([result, *_locals(frame)]):
            done.ops += facts.operators
        if done.ops >= MIN_OPS and facts.may_be_part:
            function, owner = cpython_private.function_of(frame), owner_of(frame)
            # Another module of the same class may never come to that line.
            is_clear = not blamed or (owner is not None and id(owner) not in blamed)
            if is_clear and not done.has_obstacle and self._client.may_trace(function, owner):
                callees = {(id(function), id(owner)): [function, owner, 1]}
            elif facts.is_step:  # Its closure is run apart from it.
                self._client.found(function, owner)
            elif facts.has_loop:
                self._client.found_loop(function, owner)
        if caller is not None:
            caller.ops += done.ops
            caller.has_obstacle |= done.has_obstacle or bool(blamed)
        if callees:
            self._pass_on(callees, caller)

    def _pass_on(self, callees: dict[Hashable, list[Any]], caller: _Running | None) -> None:
        for key, (function, owner, calls) in callees.items():
            if caller is not None:
                known = caller.callees.setdefault(key, [function, owner, 0])
                known[2] += calls
                if known[2] < LOOP_CALLS:
                    continue
                del caller.callees[key]
            self._client.found(function, owner)


def _learn(frame: FrameType) -> _Facts:
    code, key = own_code(frame.f_code), id(frame.f_code)
    names = [name for _, name, _ in cpython_private.instructions(code)]
    has_loop = any("BACKWARD" in name for name in names)
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    is_plumbing = id(code) in _PLUMBING or (package != "torch" and is_library(frame))
    facts = _FACTS[key] = _Facts(
        reference=weakref.ref(frame.f_code, functools.partial(_FACTS.pop, key)),
        is_ours=package == "eagertrace",
        may_be_part=not is_plumbing and not _calls_itself(frame, code) and can_divert(code),
        has_loop=has_loop,
        is_step=code in step_codes(),
        operators=names.count("BINARY_OP") * (MIN_OPS if has_loop else 1),
        lines={(code.co_filename, line or 0) for *_, line in code.co_lines()},
    )
    return facts


def _is_traced_call(frame: FrameType) -> bool:
    return frame.f_globals["__name__"].startswith("eagertrace.tracing.traced")


def _is_op(function: Any) -> bool:
    is_method = issubclass(type(getattr(function, "__self__", None)), torch.Tensor)
    is_torch = is_method or str(getattr(function, "__module__", "")).startswith("torch")
    return is_torch and _names_op(function.__name__)


@functools.cache
def _names_op(name: str) -> bool:
    is_query = name in _SIZES or name.startswith(("is_", "__"))
    return not is_query and hasattr(torch.ops.aten, name)


def _calls_itself(frame: FrameType, code: CodeType) -> bool:
    """A stub's frame at each level would use up the stack twice as fast."""
    is_global = frame.f_globals.get(code.co_name) is cpython_private.function_of(frame)
    return code.co_name in (code.co_names if is_global else code.co_freevars)


def _has_tensor(values: list[Any]) -> bool:
    return any(issubclass(type(value), torch.Tensor) for value in values)


def _locals(frame: FrameType) -> list[Any]:
    return list(map(_content, cpython_private.locals_of(frame)))


def _content(value: Any) -> Any:
    try:
        return value.cell_contents if type(value) is CellType else value
    except ValueError:  # It is empty.
        return None


def owner_of(frame: FrameType) -> Any:
    """The module or optimizer that it takes first, if any. Each of those is a part of its own."""
    code, values = frame.f_code, _locals(frame)
    first = values[0] if code.co_argcount else None
    if not code.co_argcount and len(values) > code.co_kwonlyargcount:
        rest = values[code.co_kwonlyargcount]
        first = rest[0] if type(rest) is tuple and rest else None
    return first if is_model(type(first)) else None

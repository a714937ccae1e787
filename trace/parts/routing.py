"""The way of a diverted call to its part, by what its thread is running."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable
from types import CodeType, FunctionType
from typing import Any

import torch

from eagertrace.ops.private import cpython_private, torch_catalog
from eagertrace.ops.private.cpython_checks import frames_are_known
from eagertrace.ops.private.torch_checkpoints import is_checkpointing, wrap_recomputation
from eagertrace.ops.private.torch_modes import is_below_autograd
from eagertrace.ops.symbolic import is_observed
from eagertrace.tracing.parts.diversions import Diversion, diversion_of, undiverted
from eagertrace.tracing.parts.survey import LOOP_CALLS, Survey
from eagertrace.tracing.record.ignored import ignored

PATIENCE = 64  # Calls of a part before its capture, while the whole may still come to replay.
_MODULE_ENTRY = torch_catalog.MODULE_ENTRY.__code__


def key_of(code: CodeType, function: FunctionType) -> Hashable:
    """The same for a function and for its copies."""
    return id(code), id(function.__globals__), *map(id, function.__closure__ or ())


class PythonCall:
    """A call of the whole or of a part, for as long as it runs as Python in this thread."""

    __slots__ = ("_held", "_outer", "cache", "counts", "is_in_part", "outermost", "parts", "survey")

    def __init__(self, parts: Any, cache: Any) -> None:
        self.parts, self.cache = parts, cache
        self.counts = True  # As a call of the whole, if it is the outermost.
        self.is_in_part = False  # What is called then, is called by our own code.
        self.survey: Survey | None = None
        outer = innermost.call
        self._outer: PythonCall | None = outer
        self.outermost: Any = outer.outermost if outer and outer.parts is parts else None
        self._held: set[Diversion] = set()

    def run(self, function: Any, args: Any, kwargs: Any, surveys: bool | None = None) -> Any:
        """Without `surveys`, it is for the function to call `start`, if it comes to that."""
        try:
            try:
                if surveys is not None:
                    self.start(surveys=surveys)
                return function(*args, **kwargs)
            finally:
                self._end()
        except BaseException:  # Ctrl-C may have cut the end short.
            self._end()
            raise

    def start(self, *, surveys: bool) -> None:
        innermost.call = self
        if self.outermost is None:
            self.outermost = self
            if self.counts:
                self.parts.count_call()
            for callee in self.parts.diverted:
                self.hold(callee.diversion)
        if surveys and cpython_private.IS_TESTED and frames_are_known():
            self._start_survey()

    def _end(self) -> None:
        if self.survey is not None:
            self.survey.stop()
        for diversion in [*self._held]:
            diversion.release(self)
        innermost.call, self.outermost, self.survey = self._outer, None, None

    def hold(self, diversion: Diversion) -> None:
        holder = self.outermost
        holder._held.add(diversion)
        diversion.hold(holder)

    def release(self, diversion: Diversion) -> None:
        diversion.release(self.outermost)

    def is_within(self, part: Any) -> bool:
        return self.cache is part or (self._outer is not None and self._outer.is_within(part))

    def _start_survey(self) -> None:
        self.survey = Survey(self.parts, self._await_modules)
        self.survey.start()

    def _await_modules(self) -> None:
        """The call is long, and may go on to other work: from set-up to training, and to tests."""
        self.survey = None
        self.hold(diversion_of(torch_catalog.MODULE_ENTRY, route))

    def count_module(self) -> None:
        """Surveys are taken up again after 1, 4, 16, 64... calls of modules."""
        count = self.parts.modules = self.parts.modules + 1
        if count.bit_count() == 1 and count.bit_length() % 2:
            self._start_survey()


class _Recomputation:
    """A checkpoint's second run has the parts of its first, though the traced call may be over."""

    def __init__(self, function: Callable[..., Any], parts: Any, cache: Any) -> None:
        self._function, self._parts, self._cache = function, parts, cache

    def __call__(self, *args: Any) -> Any:
        call = PythonCall(self._parts, self._cache)
        call.counts = False
        return call.run(self._function, args, {}, surveys=False)


class _Innermost(threading.local):
    call: PythonCall | None = None


innermost = _Innermost()


@ignored
def route(code: CodeType, like: FunctionType, first: Any) -> Callable[..., Any]:
    """What the stub of a diverted function is to call."""
    call = innermost.call
    if call is None or call.is_in_part or is_below_autograd():
        return undiverted(code, like)
    if is_observed():
        if not is_checkpointing():
            return undiverted(code, like)
        wrap_recomputation(_Recomputation, call.parts, call.cache)
    parts = call.parts
    callee = parts.callees.get(key_of(code, like))
    if callee is None:
        if call.survey is None and code is _MODULE_ENTRY:
            call.count_module()
        return undiverted(code, like)
    part = parts.part_of(callee, first)
    if part is None or part.is_left:
        return callee.as_python
    callee.is_used = True
    if not part.stats.replays:
        part.sightings += 1
        if part.sightings <= _patience(parts, part):
            return callee.plain
    if call is not call.outermost and call.is_within(part):
        part.leave()  # It is recursive, and our frames would use up the stack.
        return callee.plain
    traced = part if call.survey is None else functools.partial(call.survey.past, part)
    return functools.partial(_closure_first, traced) if callee.is_step else traced


def _patience(parts: Any, part: Any) -> int:
    """Around a traced module, only other modules and what a loop calls repay a capture."""
    if parts.around is not None:
        return LOOP_CALLS if part.owner in (None, parts.around) else 1
    return 1 if parts.blamed else PATIENCE


def _closure_first(step: Callable[..., Any], optimizer: Any, closure: Any) -> Any:
    """A stock optimizer starts in this way. The rest is a part, whatever the closure does."""
    loss = None
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    step(optimizer, None)
    return loss

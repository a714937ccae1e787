"""The parts of one traced function, and the way of a diverted call to its part."""

from __future__ import annotations

import collections
import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from types import CodeType, FunctionType
from typing import Any

from eagertrace.graph.ir.printer import amount, location, printable
from eagertrace.ops.private import cpython_private, torch_catalog
from eagertrace.ops.private.cpython_checks import frames_are_known
from eagertrace.ops.symbolic import is_observed
from eagertrace.tracing.explain import Stats
from eagertrace.tracing.parts.diversions import Diversion, diversion_of, undiverted
from eagertrace.tracing.parts.survey import Survey
from eagertrace.tracing.record.recorder import ignored
from eagertrace.tracing.sources import Line, own_code
from eagertrace.tracing.watch.objects import is_model

MAX_PARTS = 1024  # Of one function.
PATIENCE = 64  # Calls of a part before its capture, while the whole may still come to replay.
LONG_LIFE = 256  # Replays. A part whose model or function dies before it has had them was a loss.
LOSSES = 2  # After so many, that code is taken to belong to objects that are made for each call.


class Callee:
    """A function that is, or was, diverted."""

    def __init__(self, function: FunctionType, on_death: Callable[[Any], None]) -> None:
        self.diversion = diversion_of(function, route)
        self.plain = undiverted(self.diversion.code, function)
        self.parts: dict[int | None, Any] = {}  # By the id of the owner.
        self.is_used = True  # Since the last check.
        self.references: dict[int | None, Any] = {None: weakref.ref(function, on_death)}


def _key(code: CodeType, function: FunctionType) -> Hashable:
    """The same for a function and for its copies."""
    return id(code), id(function.__globals__), *map(id, function.__closure__ or ())


class Parts:
    def __init__(self, stats: Stats, make_part: Callable[..., Any]) -> None:
        self.stats, self._make_part = stats, make_part
        self.callees: dict[Hashable, Callee] = {}
        self.diverted: tuple[Callee, ...] = ()
        self.blamed: dict[Line, int | None] = {}
        self.changes = 0  # That may have uncovered functions which no survey has reported.
        self.calls = 0  # Of the whole, with functions diverted.
        self._losses = collections.Counter[CodeType]()

    def blame(self, line: Line | None, owner: int | None) -> None:
        line = line or ("", 0)
        self.changes += line not in self.blamed
        self.blamed[line] = owner

    def may_trace(self, function: FunctionType, owner: Any) -> bool:
        code = own_code(function.__code__)
        callee = self.callees.get(_key(code, function))
        part = callee and callee.parts.get(None if owner is None else id(owner))
        return self._losses[code] < LOSSES if part is None else not part.is_left

    def found(self, function: FunctionType, owner: Any) -> None:
        key = _key(own_code(function.__code__), function)
        callee = self.callees.get(key)
        if callee is None:
            callee = self.callees[key] = Callee(function, _weakly(self._function_died, key))
        part = self.part_of(callee, owner)
        if part is not None and not part.is_left:
            part.sightings += 1
            self._set_diverted(callee, True)

    def part_of(self, callee: Callee, first: Any) -> Any:
        owner = id(first) if is_model(type(first)) else None
        part = callee.parts.get(owner)
        if part is None:
            if len(callee.parts) >= MAX_PARTS or self._losses[callee.diversion.code] >= LOSSES:
                return None
            part = callee.parts[owner] = self._make_part(self, callee.plain, owner)
            if owner is not None:
                on_death = _weakly(self._owner_died, weakref.ref(callee), owner)
                callee.references[owner] = weakref.ref(first, on_death)
        return part

    def left(self, part: Any) -> None:
        self.changes += 1
        callee = self.callees.get(_key(part.function.__code__, part.function))
        if callee is not None:
            self._undivert_if_idle(callee)

    def count_call(self) -> None:
        """Diverting a function takes time on each call, so those that are not called are let go."""
        self.calls += 1
        if self.calls % PATIENCE == 0:
            for callee in self.diverted:
                self._set_diverted(callee, callee.is_used)
                callee.is_used = False

    def _undivert_if_idle(self, callee: Callee) -> None:
        if all(part.is_left for part in [*callee.parts.values()]):
            self._set_diverted(callee, False)

    def _set_diverted(self, callee: Callee, is_diverted: bool) -> None:
        others = [each for each in self.diverted if each is not callee]
        self.diverted = (*others, callee) if is_diverted else (*others,)
        call = _thread.call
        if call is not None and call.parts is self:
            (call.hold if is_diverted else call.release)(callee.diversion)

    def _function_died(self, key: Hashable) -> None:
        callee = self.callees.pop(key, None)
        if callee is not None:
            self._set_diverted(callee, False)
            self._count_loss(callee, [*callee.parts.values()])

    def _owner_died(self, reference: weakref.ref[Callee], owner: int) -> None:
        callee = reference()
        if callee is not None and callee.references.pop(owner, None):
            self._count_loss(callee, [callee.parts.pop(owner)])
            if self._losses[callee.diversion.code] >= LOSSES:
                self._undivert_if_idle(callee)

    def _count_loss(self, callee: Callee, dead: list[Any]) -> None:
        if sum(part.stats.replays for part in dead) < LONG_LIFE:
            self._losses[callee.diversion.code] += 1
            self.changes += self._losses[callee.diversion.code] <= LOSSES

    def explain(self) -> list[str]:
        lines = [line for callee in [*self.callees.values()] for line in _about(callee)]
        heading = f"Its parts were replayed {amount(self.stats.part_replays, 'time')}:"
        return [heading, *(f"  {line}" for line in lines)] if lines else []


def _about(callee: Callee) -> list[str]:
    """Parts that were too small to gain are not told of."""
    parts = [x for x in [*callee.parts.values()] if x.stats.eager_calls or x.latest is not None]
    total, code = Stats(), callee.diversion.code
    for name in Stats.__slots__:
        setattr(total, name, sum(getattr(part.stats, name) for part in parts))
    name = f"{code.co_qualname} ({location((code.co_filename, code.co_firstlineno))})"
    models = f", of {len(parts)} models" if len(parts) > 1 else ""
    reasons = dict.fromkeys(part.story.reason for part in parts if part.story.reason)
    lines = [f"  {line}" for reason in reasons for line in reason.splitlines()]
    return [f"{printable(name)}{models}: {total.summary()}.", *lines] if parts else []


def _weakly(method: Any, *args: Any) -> Callable[[Any], None]:
    """A callback for a weak reference, which keeps the parts no longer alive than their whole."""
    return functools.partial(_call_if_alive, weakref.WeakMethod(method), args)


@ignored
def _call_if_alive(reference: Any, args: tuple[Any, ...], _: Any) -> None:
    if (method := reference()) is not None:
        method(*args)


class PythonCall:
    """A call of the whole or of a part, for as long as it runs as Python in this thread."""

    __slots__ = ("_held", "_modules", "_outer", "cache", "outermost", "parts", "survey")

    def __init__(self, parts: Parts, cache: Any) -> None:
        self.parts, self.cache = parts, cache
        self.survey: Survey | None = None
        self._outer = outer = _thread.call
        self.outermost = outer.outermost if outer is not None and outer.parts is parts else None
        self._held: set[Diversion] = set()
        self._modules = 0  # That have been called while no survey was running.

    def start(self, *, surveys: bool) -> None:
        _thread.call = self
        if self.outermost is None:
            self.outermost = self
            self.parts.count_call()
            for callee in self.parts.diverted:
                self.hold(callee.diversion)
        if surveys and cpython_private.IS_TESTED and frames_are_known():
            self._start_survey()

    def end(self) -> None:
        if self.survey is not None:
            self.survey.stop()
        for diversion in [*self._held]:
            diversion.release(self)
        _thread.call, self.outermost, self.survey = self._outer, None, None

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
        """Surveys are taken up again after 1, 2, 4, 8... calls of modules."""
        self._modules += 1
        if self._modules.bit_count() == 1:
            self._start_survey()


class _Innermost(threading.local):
    call: PythonCall | None = None


_thread = _Innermost()


@ignored
def route(code: CodeType, like: FunctionType, first: Any) -> Callable[..., Any]:
    """What the stub of a diverted function is to call."""
    call = _thread.call
    if call is None or is_observed():
        return undiverted(code, like)
    parts = call.parts
    callee = parts.callees.get(_key(code, like))
    if callee is None:
        if call.survey is None and code is _MODULE_ENTRY:
            call.count_module()
        return undiverted(code, like)
    part = parts.part_of(callee, first)
    if part is None or part.is_left:
        return callee.plain
    callee.is_used = True
    if not part.stats.replays:
        part.sightings += 1
        if part.sightings <= (1 if parts.blamed else PATIENCE):
            return callee.plain
    if call is not call.outermost and call.is_within(part):
        part.leave()  # It is recursive, and our frames would use up the stack.
        return callee.plain
    return part if call.survey is None else functools.partial(call.survey.past, part)


_MODULE_ENTRY = torch_catalog.MODULE_ENTRY.__code__

"""The parts of one traced function: which there are, and which functions are diverted to them."""

from __future__ import annotations

import collections
import inspect
import sys
import weakref
from collections.abc import Callable, Hashable
from types import CellType, CodeType, FunctionType
from typing import Any

from eagertrace.tracing.explain import Reporter, Stats
from eagertrace.tracing.parts.diversions import diversion_of, undiverted
from eagertrace.tracing.parts.loops import outline
from eagertrace.tracing.parts.routing import innermost, key_of, route
from eagertrace.tracing.record.ignored import ignored
from eagertrace.tracing.record.optimizers import step_codes
from eagertrace.tracing.sources import Line, own_code
from eagertrace.tracing.watch.frames import fault
from eagertrace.tracing.watch.objects import is_model

MAX_CALLEES = 512
MAX_PARTS = 1024  # Of one function.
IDLE_CALLS = 64  # Of the whole. A function that none of them has called is no longer diverted.
LONG_LIFE = 256  # Replays. A part whose model or function dies before it has had them was a loss.
LOSSES = 2  # After so many, that code is taken to belong to objects that are made for each call.


class Callee:
    """A function that is, or was, diverted."""

    def __init__(self, function: FunctionType, on_death: Callable[[Any], None]) -> None:
        self.diversion = diversion_of(function, route)
        self.plain = undiverted(self.diversion.code, function)
        self.name = function.__qualname__  # A decorator's wrapper has that of what it wraps.
        self.named = getattr(inspect.unwrap(function), "__code__", self.diversion.code)
        self.is_step = self.diversion.code in step_codes()
        self.parts: dict[int | None, Any] = {}  # By the id of the owner.
        self.is_used = True  # Since the last check.
        self.as_python = self.plain  # For the parts that are left. It may have its loops outlined.
        self.bodies: list[Callee] | None = None  # Of those loops, once they have been looked for.
        self.switch: tuple[CellType, FunctionType] | None = None  # If it is such a body.
        self.references: dict[int | None, Any] = {None: weakref.ref(function, on_death)}


class Parts:
    def __init__(self, stats: Stats, reporter: Reporter, make_part: Callable[..., Any]) -> None:
        self.stats, self._reporter, self._make_part = stats, reporter, make_part
        self.callees: dict[Hashable, Callee] = {}
        self.diverted: tuple[Callee, ...] = ()
        self.blamed: dict[Line, int | None] = {}
        self.around: int | None = None  # The id of a traced module whose method these are parts of.
        self.losses = 0  # Each may have uncovered functions which no survey has reported.
        self.modules = 0  # That Python has called in long calls, while no survey was running.
        self.calls = 0  # Of the whole, with functions diverted.
        self._losses = collections.Counter[CodeType]()

    def may_trace(self, function: FunctionType, owner: Any) -> bool:
        code = own_code(function.__code__)
        callee = self.callees.get(key_of(code, function))
        part = callee.parts.get(None if owner is None else id(owner)) if callee else None
        return self._losses[code] < LOSSES if part is None else not part.is_left

    def found(self, function: FunctionType, owner: Any) -> None:
        if len(self.callees) >= MAX_CALLEES:
            return
        callee = self._callee_for(function)
        part = self.part_of(callee, owner)
        if part is not None and not part.is_left:
            part.sightings += 1
            self._set_diverted(callee, True)

    def found_loop(self, function: FunctionType, owner: Any) -> None:
        if not self.blamed or self._losses[own_code(function.__code__)] >= LOSSES:
            return
        callee = self._callee_for(function)
        if callee.bodies is None:
            callee.bodies = []
            outlined = outline(callee.diversion.code, function)
            callee.as_python, bodies = outlined or (callee.plain, [])
            for body, switch in bodies:
                callee.bodies.append(inner := self._callee_for(body))
                inner.switch = switch, body
        hopeful = [body for body in callee.bodies if self._may_gain(body)]
        if hopeful and (part := self.part_of(callee, owner)) is not None:
            part.is_left = True
            for each in (*hopeful, callee):
                self._set_diverted(each, True)

    def _may_gain(self, body: Callee) -> bool:
        code, parts = body.diversion.code, [*body.parts.values()]
        is_blamed = any((code.co_filename, line) in self.blamed for *_, line in code.co_lines())
        return not all(part.is_left for part in parts) if parts else not is_blamed

    def _callee_for(self, function: FunctionType) -> Callee:
        key = key_of(own_code(function.__code__), function)
        known = self.callees.get(key)
        return known or self.callees.setdefault(
            key, Callee(function, _weakly(self._function_died, key))
        )

    def part_of(self, callee: Callee, first: Any) -> Any:
        owner = id(first) if is_model(type(first)) else None
        part = callee.parts.get(owner)
        if part is None:
            if len(callee.parts) >= MAX_PARTS or self._losses[callee.diversion.code] >= LOSSES:
                return None
            part = callee.parts[owner] = self._make_part(self, callee, owner)
            if owner is not None:
                on_death = _weakly(self._owner_died, weakref.ref(callee), owner)
                callee.references[owner] = weakref.ref(first, on_death)
        return part

    def left(self, part: Any) -> None:
        callee = self.callees.get(key_of(part.function.__code__, part.function))
        if callee is not None:
            self._undivert_if_idle(callee)

    def count_call(self) -> None:
        """Diverting a function takes time on each call, so those that are not called are let go."""
        self.calls += 1
        if self.calls % IDLE_CALLS == 0:
            used = {callee for callee in self.diverted if callee.is_used}
            for callee in self.diverted:
                self._set_diverted(callee, not used.isdisjoint((callee, *(callee.bodies or ()))))
                callee.is_used = False

    def _undivert_if_idle(self, callee: Callee) -> None:
        has_bodies = any(body in self.diverted for body in callee.bodies or ())
        if not has_bodies and all(part.is_left for part in [*callee.parts.values()]):
            self._set_diverted(callee, False)
            for outer in [each for each in self.diverted if callee in (each.bodies or ())]:
                self._undivert_if_idle(outer)

    def _set_diverted(self, callee: Callee, is_diverted: bool) -> None:
        others = [each for each in self.diverted if each is not callee]
        self.diverted = (*others, callee) if is_diverted else (*others,)
        if callee.switch is not None:
            switch, body = callee.switch
            switch.cell_contents = body if is_diverted else None
        call = innermost.call
        if call is not None and call.parts is self:
            (call.hold if is_diverted else call.release)(callee.diversion)

    def _function_died(self, key: Hashable) -> None:
        callee = self.callees.pop(key, None)
        if callee is not None:
            for body in callee.bodies or ():
                self.callees.pop(key_of(body.diversion.code, body.plain), None)
                self._set_diverted(body, False)
            self._set_diverted(callee, False)
            self._count_loss(callee, [*callee.parts.values()])

    def _owner_died(self, reference: weakref.ref[Callee], owner: int) -> None:
        callee = reference()
        if callee is not None and callee.references.pop(owner, None):
            self._count_loss(callee, [callee.parts.pop(owner)])
            if self._losses[callee.diversion.code] >= LOSSES:
                self._undivert_if_idle(callee)

    def _count_loss(self, callee: Callee, dead: list[Any]) -> None:
        dead += [part for body in callee.bodies or () for part in [*body.parts.values()]]
        if sum(part.stats.replays for part in dead) < LONG_LIFE:
            self._losses[callee.diversion.code] += 1
            self.losses += self._losses[callee.diversion.code] <= LOSSES

    def failed(self, error: Exception) -> None:
        self._reporter.warn(fault(error), "may have parts that are not replayed")


def _weakly(method: Any, *args: Any) -> Callable[[Any], None]:
    """A callback for a weak reference, which keeps the parts no longer alive than their whole."""
    reference, is_finalizing = weakref.WeakMethod(method), sys.is_finalizing

    @ignored
    def callback(_: object) -> None:
        if not is_finalizing() and (alive := reference()) is not None:  # Globals go at the end.
            alive(*args)

    return callback

"""Writes the Python of a replay. All that comes from the user is bound to a name, never quoted."""

from collections.abc import Callable
from typing import Any

from eagertrace.ops.variables.expressions import Expr
from eagertrace.tracing.guards.guard_plan import (
    Alias,
    Bind,
    Expected,
    Guard,
    GuardPlan,
    Number,
    Same,
)
from eagertrace.tracing.watch import places
from eagertrace.tracing.watch.objects import ABSENT, contents, is_plain, same
from eagertrace.tracing.watch.places import Known


class ReplaySource:
    """The names that generated code can use."""

    def __init__(self, plan: GuardPlan) -> None:
        self.plan = plan
        self.scope: dict[str, Any] = {"same": same, "ABSENT": ABSENT}

    def constant(self, value: Any) -> str:
        if value is None or value is True or value is False:
            return str(value)
        name = f"c{len(self.scope)}"
        self.scope[name] = value
        return name

    def name(self, each: Known) -> str:
        index = self.plan.loose.get(each)
        if index is None:
            return self.constant(each.value)
        return ("args", "kwargs")[index] if index < 2 else f"v{index}"

    def names(self, some: Any) -> str:
        return "".join(f"{self.name(each)}, " for each in some)

    def function(self, parameters: str, lines: list[str], **names: Any) -> Callable[..., Any]:
        text = "\n    ".join([f"def replay({parameters}):", *lines])
        made: dict[str, Any] = {}
        exec(compile(text, "<eagertrace replay>", "exec"), self.scope | names, made)
        return made["replay"]

    def loads(self, *, guarded: bool) -> list[str]:
        """Lines that load the loose objects, and return MISS if something is not as it was."""
        lines: list[str] = []
        for guard in self.plan.loose_guards:
            self._expect(self._read(guard), guard.expected, lines, guarded)
        if not guarded:
            return lines
        for loose, pinned in self.plan.distinct:
            ids = [f"id({self.name(each)})" for each in loose]
            if len(loose) == 2:
                lines.append(unless(f"{self.name(loose[0])} is not {self.name(loose[1])}"))
            elif len(loose) > 2:
                lines.append(unless(f"len({{{', '.join(ids)}}}) == {len(loose)}"))
            if pinned and len(loose) == 1:
                lines.append(unless(f"{ids[0]} not in {self.constant(pinned)}"))
            elif pinned:
                lines.append(unless(f"{self.constant(pinned)}.isdisjoint(({', '.join(ids)}))"))
        return lines

    def _read(self, guard: Guard) -> str:
        owner, reader, cls = self.name(guard.owner), guard.reader, guard.owner.cls
        if reader is places.argument:
            return f"{owner}[{self.constant(guard.key[0])}]"
        if reader is places.item and cls is dict:
            return f"{owner}.get({self.constant(guard.key)}, ABSENT)"
        if reader is places.count or (reader is places.length and cls is guard.key):
            return f"len({owner})"
        if reader is places.keywords:
            return "(tuple(kwargs) if kwargs else ())"
        if reader is places.grad:
            general = f"{self.constant(reader)}({owner}, None)"
            return f"({self.constant(places.get_grad)}({owner}) if {owner}.is_leaf else {general})"
        if reader is contents and cls in (tuple, list):
            return owner if type(guard.expected) is list else f"tuple({owner})"
        if reader is places.field and guard.key.__name__ == "__dict__":
            return f"{self.constant(guard.key.__get__)}({owner})"
        return f"{self.constant(reader)}({owner}, {self.constant(guard.key)})"

    def _expect(self, read: str, expected: Expected, lines: list[str], guarded: bool) -> None:
        test = None
        match expected:
            case list():
                lines.append(f"items = {read}")
                lines += [unless(f"len(items) == {len(expected)}")] if guarded else []
                for index, each in enumerate(expected):
                    self._expect(f"items[{index}]", each, lines, guarded)
            case Bind(known):
                lines.append(f"{self.name(known)} = {read}")
                test = f"type({self.name(known)}) is {self.constant(known.cls)}"
            case Number(variable):
                lines.append(f"{variable_name(variable)} = {read}")
                test = f"type({variable_name(variable)}) is {self.constant(type(variable.hint))}"
            case Alias(known):
                test = f"{read} is {self.name(known)}"
            case Same(value) if type(value) is tuple or (is_plain(value) and value is not ABSENT):
                name = self.constant(value)
                test = f"(now := {read}) is {name} or same(now, {name})"
            case Same(value):
                test = f"{read} is {self.constant(value)}"
        if guarded and test is not None:
            lines.append(unless(test))


def variable_name(variable: Expr) -> str:
    return f"n{variable.number}"


def unless(test: str) -> str:
    return f"if not ({test}): return MISS"

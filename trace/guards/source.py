"""Writes the Python of a replay. All that comes from the user is bound to a name, never quoted."""

import collections
import enum
import types
from collections.abc import Callable
from typing import Any

import torch

from eagertrace.ops.private import torch_tensors
from eagertrace.tracing.guards.plan import Alias, Bind, Check, Expected, GuardPlan, Number, Same
from eagertrace.tracing.watch import places
from eagertrace.tracing.watch.notes import Notes, namespace_place
from eagertrace.tracing.watch.places import Known, Place
from eagertrace.tracing.watch.readings import Reading
from eagertrace.tracing.watch.values import (
    ABSENT,
    C_FUNCTIONS,
    C_METHODS,
    Refused,
    contents,
    is_plain,
    is_structured,
    native_base,
    same,
    slots_of,
    title,
)

MAX_DEPTH = 60


class Source:
    """The names that generated code can use."""

    def __init__(self, plan: GuardPlan) -> None:
        self.plan = plan
        self.scope: dict[str, Any] = {"same": same, "ABSENT": ABSENT}
        self.numbers = {
            each.name: f"n{at}" for at, each in enumerate(plan.inputs) if type(each) is Number
        }

    def constant(self, value: Any) -> str:
        if value is None or value is True or value is False:
            return str(value)
        name = f"c{len(self.scope)}"
        self.scope[name] = value
        return name

    def name(self, each: Known | Number) -> str:
        if isinstance(each, Number):
            return self.numbers[each.name]
        index = self.plan.loose.get(each)
        if index is None:
            return self.constant(each.value)
        return ("args", "kwargs")[index] if index < 2 else f"v{index}"

    def names(self, some: Any) -> str:
        return "".join(f"{self.name(each)}, " for each in some)

    def function(self, parameters: str, lines: list[str]) -> Callable[..., Any]:
        text = "\n    ".join([f"def replay({parameters}):", *lines])
        made: dict[str, Any] = {}
        exec(compile(text, "<eagertrace replay>", "exec"), self.scope, made)
        return made["replay"]

    def loads(self, *, guarded: bool) -> list[str]:
        """Lines that load the loose objects, and return MISS if something is not as it was."""
        lines: list[str] = []
        for check in self.plan.checks:
            self._expect(self._read(check), check.expected, lines, guarded)
        for loose, pinned in self.plan.distinct if guarded else ():
            ids = [f"id({self.name(each)})" for each in loose]
            if len(loose) == 2:
                lines.append(_unless(f"{self.name(loose[0])} is not {self.name(loose[1])}"))
            elif len(loose) > 2:
                lines.append(_unless(f"len({{{', '.join(ids)}}}) == {len(loose)}"))
            if pinned and len(loose) == 1:
                lines.append(_unless(f"{ids[0]} not in {self.constant(pinned)}"))
            elif pinned:
                lines.append(_unless(f"{self.constant(pinned)}.isdisjoint(({', '.join(ids)}))"))
        return lines

    def _read(self, check: Check) -> str:
        owner, reader, cls = self.name(check.owner), check.reader, check.owner.cls
        if reader is places.argument:
            return f"{owner}[{self.constant(check.key[0])}]"
        if reader is places.item and cls is dict:
            return f"{owner}.get({self.constant(check.key)}, ABSENT)"
        if reader is places.length and cls is check.key:
            return f"len({owner})"
        if reader is places.keywords:
            return "(tuple(kwargs) if kwargs else ())"
        if reader is places.grad:
            general = f"{self.constant(reader)}({owner}, None)"
            return f"({self.constant(places.get_grad)}({owner}) if {owner}.is_leaf else {general})"
        if reader is contents and cls in (tuple, list):
            return owner if type(check.expected) is list else f"tuple({owner})"
        if reader is places.field and check.key.__name__ == "__dict__":
            return f"{self.constant(check.key.__get__)}({owner})"
        return f"{self.constant(reader)}({owner}, {self.constant(check.key)})"

    def _expect(self, read: str, expected: Expected, lines: list[str], guarded: bool) -> None:
        test = None
        match expected:
            case list():
                lines.append(f"items = {read}")
                lines += [_unless(f"len(items) == {len(expected)}")] if guarded else []
                for index, each in enumerate(expected):
                    self._expect(f"items[{index}]", each, lines, guarded)
            case Bind(known):
                lines.append(f"{self.name(known)} = {read}")
                test = f"type({self.name(known)}) is {self.constant(known.cls)}"
            case Number():
                name = self.name(expected)
                lines.append(f"{name} = {read}")
                test = f"isinstance({name}, float) or type({name}) is int"
            case Alias(known):
                test = f"{read} is {self.name(known)}"
            case Same(value) if type(value) is tuple or (is_plain(value) and value is not ABSENT):
                name = self.constant(value)
                test = f"(now := {read}) is {name} or same(now, {name})"
            case Same(value):
                test = f"{read} is {self.constant(value)}"
        if guarded and test is not None:
            lines.append(_unless(test))


def _unless(test: str) -> str:
    return f"if not ({test}): return MISS"


class ResultWriter:
    """Writes lines that build anew what the call returned or stored."""

    def __init__(self, source: Source, notes: Notes) -> None:
        self.source, self.notes = source, notes
        self.lines: list[str] = []
        self.outputs: list[torch.Tensor] = []
        self.built: dict[int, tuple[str, Any]] = {}

    def store(self, place: Place, value: Any) -> str:
        writer, constant = places.writer_of(place), self.source.constant
        text = self._tuple(value, 0) if place.reader is contents else self.build(value)
        owner = self.source.name(place.owner)
        if place.reader is places.grad:
            return f"{constant(places.set_grad)}({owner}, {text})"
        return f"{constant(writer)}({owner}, {constant(place.key)}, {text})"

    def build(self, value: Any, depth: int = 0) -> str:
        cls, constant = type(value), self.source.constant
        if is_plain(value):
            return constant(value)
        if cls is Reading:
            return f"{constant(value.reader)}({self.build(value.tensor)})"
        if id(value) in self.built:
            return self.built[id(value)][0]
        is_made = issubclass(cls, torch.Tensor) and self.notes.listener.made(value)
        if id(value) in self.notes.outside and (self.notes.guards or not is_made):
            return self.source.name(self.notes.outside[id(value)])
        self.notes.check_class(value if issubclass(cls, type) else cls)
        if issubclass(cls, (type, enum.Enum, types.ModuleType, *C_METHODS)):
            return constant(value)
        if issubclass(cls, torch.Tensor):
            return self._tensor(value, depth)
        if depth > MAX_DEPTH or not is_structured(cls):
            what = "something nested too deeply" if is_structured(cls) else f"a new {title(cls)}"
            raise _unbuildable("a function" if cls in C_FUNCTIONS else what)
        base: Any = native_base(cls)
        if base in (slice, types.MethodType):
            return self._name(value, f"{constant(cls)}{self._tuple(contents(value), depth)}")
        if base in (tuple, frozenset):
            items = self._tuple(contents(value), depth)
            # Struct sequences, such as the results of torch.max, have a constructor of their own.
            new = cls if hasattr(cls, "n_sequence_fields") else None
            maker = f"{constant(new)}(" if new else f"{constant(base.__new__)}({constant(cls)}, "
            if id(value) in self.built:  # One of its items leads back to it.
                return self.built[id(value)][0]
            name = self._name(value, items if cls is tuple else f"{maker}{items})")
        else:
            name = self._name(value, self._empty(value, base))
            self._fill(name, value, base, depth)
        self._attributes(name, value, depth)
        return name

    def _name(self, value: Any, text: str) -> str:
        name = f"b{len(self.built)}"
        self.built[id(value)] = name, value
        self.lines.append(f"{name} = {text}")
        return name

    def _tuple(self, items: tuple[Any, ...], depth: int) -> str:
        if is_plain(items):
            return f"(*{self.source.constant(items)},)"
        return f"({''.join(f'{self.build(each, depth + 1)}, ' for each in items)})"

    def _empty(self, value: Any, base: Any) -> str:
        cls, constant = type(value), self.source.constant
        if cls is list or cls is dict:
            return repr(cls())
        if cls is collections.deque:
            return f"{constant(cls)}(maxlen={constant(value.maxlen)})"
        if base is collections.deque:
            raise _unbuildable(f"a new {title(cls)}")
        return f"{constant(base.__new__)}({constant(cls)})"

    def _fill(self, name: str, value: Any, base: Any, depth: int) -> None:
        constant = self.source.constant
        if base is collections.defaultdict:
            self.lines.append(f"{name}.default_factory = {self.build(value.default_factory)}")
        if issubclass(base, dict):
            items = contents(value)
            for key, each in zip(items[::2], items[1::2]):
                at, text = self.build(key, depth + 1), self.build(each, depth + 1)
                general = f"{constant(base.__setitem__)}({name}, {at}, {text})"
                self.lines.append(f"{name}[{at}] = {text}" if type(value) is dict else general)
        elif base in (list, set, collections.deque):
            add = constant(base.update if base is set else base.extend)
            self.lines.append(f"{add}({name}, {self._tuple(contents(value), depth)})")

    def _attributes(self, name: str, value: Any, depth: int) -> None:
        constant = self.source.constant
        for slot in slots_of(type(value)):
            if places.field(value, slot) is not ABSENT:
                text = self.build(places.field(value, slot), depth + 1)
                self.lines.append(f"{constant(slot.__set__)}({name}, {text})")
        reader, key = namespace_place(type(value))
        namespace = reader(value, key) if reader else None
        if namespace:
            pairs = [(constant(at), self.build(each, depth + 1)) for at, each in namespace.items()]
            entries = ", ".join(f"{at}: {text}" for at, text in pairs)
            self.lines.append(f"{constant(key.__get__)}({name}).update({{{entries}}})")

    def _tensor(self, tensor: torch.Tensor, depth: int) -> str:
        if not self.notes.listener.made(tensor):
            if not self.notes.guards:
                return self.source.constant(tensor)
            raise _unbuildable("a tensor whose origin is unknown")
        if type(tensor) is not torch.Tensor:
            raise _unbuildable(f"a new {title(type(tensor))}")
        output = f"outputs[{len(self.outputs)}]"
        if self.notes.guards and not torch_tensors.is_view(tensor):
            # Below autograd, the same ops may give a view.
            output = f"{self.source.constant(torch_tensors.unviewed)}({output})"
        name = self._name(tensor, output)
        self.outputs.append(tensor)
        self._attributes(name, tensor, depth)
        gradient = places.grad(tensor, None)
        if gradient is not None and gradient is not ABSENT:
            self.lines.append(f"{name}.grad = {self.build(gradient, depth + 1)}")
        return name


def _unbuildable(what: str) -> Refused:
    return Refused(
        f"what it returns or stores is, or holds, {what}",
        "A replay could not make that again. Use tensors, numbers, containers and plain objects.",
    )

"""Writes the Python that builds a replay's result, its stores and its effects."""

import collections
import enum
import types
from typing import Any

import torch

from eagertrace.ops.private import torch_tensors
from eagertrace.ops.variables.expressions import Expr
from eagertrace.ops.variables.text import ExpressionWriter
from eagertrace.tracing.guards.source import ReplaySource, variable_name
from eagertrace.tracing.watch import places
from eagertrace.tracing.watch.deferred import Effect
from eagertrace.tracing.watch.notes import Notes, namespace_place
from eagertrace.tracing.watch.objects import (
    ABSENT,
    C_FUNCTIONS,
    C_METHODS,
    Refused,
    contents,
    is_plain,
    is_structured,
    native_base,
    slots_of,
    title,
)
from eagertrace.tracing.watch.places import Place
from eagertrace.tracing.watch.readings import Reading

MAX_DEPTH = 60


class ResultWriter:
    """Writes lines that build anew what the call returned or stored."""

    def __init__(self, source: ReplaySource, notes: Notes) -> None:
        self.source, self.notes = source, notes
        self.lines: list[str] = []
        self.outputs: list[torch.Tensor] = []
        self.built: dict[int, tuple[str, Any]] = {}
        self.late_variables: list[Expr] = []  # The graph gives these, after its tensors.
        self._numbers = ExpressionWriter(self.lines.append, source.constant)

    def number_loads(self) -> list[str]:
        positions = enumerate(self.late_variables, len(self.outputs))
        return [f"{variable_name(variable)} = outputs[{at}]" for at, variable in positions]

    def effect(self, effect: Effect) -> str:
        arguments = ", ".join(map(self.build, effect.args))
        return f"{self.source.constant(effect.function)}({arguments})"

    def _number(self, number: Any) -> str:
        if not isinstance(number, Expr):
            return self.build(number)
        for variable in sorted(number.variables, key=lambda each: each.number):
            if variable not in self._numbers.names:
                self._numbers.names[variable] = variable_name(variable)
                if variable.stage > 0:
                    self.late_variables.append(variable)
        return self._numbers.name(number)

    def store(self, place: Place, value: Any) -> str:
        writer, constant = places.writer_of(place), self.source.constant
        text = self._tuple(value, 0) if place.reader is contents else self.build(value)
        owner = self.source.name(place.owner)
        if place.reader is places.grad:
            return f"{constant(places.set_grad)}({owner}, {text})"
        return f"{constant(writer)}({owner}, {constant(place.key)}, {text})"

    def build(self, value: Any, depth: int = 0) -> str:
        cls, constant = type(value), self.source.constant
        tracked = self.notes.tracked
        if isinstance(value, Expr):
            return self._number(value)
        if id(value) in tracked.objects and isinstance(number := tracked.find(value), Expr):
            return self._number(number)
        if cls is torch.Size and tracked.holds(value):
            return f"{constant(cls)}({self._tuple(tuple(value), depth)})"
        if is_plain(value) and (cls is not tuple or not tracked.holds(value)):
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
        if is_plain(items) and not self.notes.tracked.holds(items):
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
        name = self._name(tensor, output)
        if self.notes.guards and not torch_tensors.is_view(tensor):
            # Below autograd, the same ops may give a view, to which autograd restricts writes.
            is_view = f"{self.source.constant(torch_tensors.is_view)}({name})"
            self.lines.append(
                f"if {is_view} and not {name}.requires_grad: {name} = {name}.detach()"
            )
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

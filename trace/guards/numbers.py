"""Writes the Python that gets a replay's variables, checks its conditions and feeds its graph."""

from collections.abc import Sequence, Set
from typing import Any, NamedTuple

from eagertrace.ops.variables.expressions import Expr, Variable
from eagertrace.ops.variables.scope import Condition
from eagertrace.ops.variables.text import ExpressionWriter
from eagertrace.tracing.guards.source import ReplaySource, unless, variable_name
from eagertrace.tracing.watch import draws
from eagertrace.tracing.watch.variables import TensorLayout


class ComputedInput(NamedTuple):
    """An input of the graph that a replay works out: a number, or a tensor made from numbers."""

    number: Expr
    layout: TensorLayout | None = None


class NumberWriter:
    """Each method gives lines that may follow those before. They return MISS if a guard fails."""

    def __init__(self, source: ReplaySource) -> None:
        self._source, self._variables = source, source.plan.variables
        self._lines: list[str] = []
        self._writer = ExpressionWriter(self._lines.append, source.constant)
        loaded = self._variables.places.values()
        self._writer.names |= {variable: variable_name(variable) for variable in loaded}
        self.conditions: list[Condition] = []  # By the number that a failed one is reported with.

    def sizes(self) -> list[str]:
        for known, layout in self._source.plan.layouts.items():
            self._read_layout(self._source.name(known), layout)
        for known, variable in self._variables.containers.items():
            self._define(variable, self._source.name(known))
        return self._taken()

    def generators(self) -> tuple[list[str], list[str]]:
        """Lines that keep the state of what the replay draws from, and lines that put it back."""
        source = self._source
        names = [source.name(x) for x in dict.fromkeys(d.generator for d in self._variables.draws)]
        keep, restore = source.constant(draws.state_of), source.constant(draws.restore)
        return (
            [f"state{n} = {keep}({name})" for n, name in enumerate(names)],
            [f"{restore}({name}, state{n})" for n, name in enumerate(names)],
        )

    def inputs(
        self, computed: Sequence[ComputedInput], idle: Set[Expr] = frozenset()
    ) -> tuple[list[str], list[str]]:
        """Lines that draw, check every condition and compute the inputs; and their names.

        A condition on `idle` variables alone is left out.
        """
        source, writer = self._source, self._writer
        for variable, generator, method, args in self._variables.draws:
            arguments = ", ".join([source.name(generator), *map(writer.name, args)])
            self._define(variable, f"{source.constant(method)}({arguments})")
        for number, layout in computed:
            if layout is not None:
                name = writer.name(number)
                self._lines.append(unless(f"{name}.dtype is {source.constant(number.hint.dtype)}"))
                self._read_layout(name, layout)
        early = [c for c in self._variables.scope.conditions.values() if not c.test.stage]
        self.conditions = [c for c in early if not (idle and c.test.variables <= idle)]
        for position, condition in enumerate(self.conditions):
            self._lines.append(f"if not {writer.name(condition.test)}: return failed({position})")
        names = [writer.name(each.number) for each in computed]
        return self._taken(), names

    def _read_layout(self, tensor: str, layout: TensorLayout) -> None:
        for numbers, read in (
            (layout.shape, f"{tensor}.shape"),
            (layout.strides, f"{tensor}.stride()"),
        ):
            unread = [n for n in numbers if type(n) is Variable and n not in self._writer.names]
            if unread:
                self._lines += [f"found = {read}", unless(f"len(found) == {len(numbers)}")]
                read = "found"
            for dim, number in enumerate(numbers):
                if type(number) is Variable and number not in self._writer.names:
                    self._define(number, f"found[{dim}]")
            self._lines.append(unless(f"{read} == {self._writer.sequence(numbers)}"))

    def _define(self, variable: Any, value: str) -> None:
        self._writer.names[variable] = variable_name(variable)
        self._lines.append(f"{variable_name(variable)} = {value}")

    def _taken(self) -> list[str]:
        lines = self._lines.copy()
        self._lines.clear()
        return lines

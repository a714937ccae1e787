"""Put what varies into the graph of a call that has returned: types, readings and conditions."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from eagertrace import ops
from eagertrace.graph.ir.graph import input_sizes, values_of
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.types import NUMBER, SIZE
from eagertrace.ops.registry import Op, leaves, map_leaves
from eagertrace.ops.variables.expressions import Expr, Polynomial, Variable, expressions_in
from eagertrace.ops.variables.scope import Condition
from eagertrace.ops.variables.text import by_origins
from eagertrace.tracing.variables.typing import VaryingTypes


def item(input: Tensor) -> Any:
    return input.item()


def tolist(input: Tensor) -> Any:
    return input.tolist()


_READERS = {False: Op(item), True: Op(tolist)}


class Settling:
    """Types the graph with expressions, and turns the conditions on late variables into checks."""

    def __init__(self, types: VaryingTypes, readings: dict[Variable, Value]) -> None:
        self.types, self.scope, self.graph = types, types.scope, types.tape.graph
        self.readings = readings  # Each of these is read from a copy that the tape has made.
        self._defined: dict[Expr, Value] = {}
        self._conditions = collections.defaultdict[int, list[Condition]](list)

    def hide(self, nodes: Sequence[Node]) -> None:
        """These have to become one node. Where a size would be read between them, it is pinned."""
        for node in filter(self.types.opaque.__contains__, nodes):
            self.types.pin(*node.inputs, *leaves(self.types.args.get(node, {})))
            self.types.forget([node])

    def pin(self, *items: Any) -> None:
        for number in expressions_in([x.type.numbers if type(x) is Value else x for x in items]):
            self.scope.pin(number)

    def apply_types(self) -> None:
        """From here on the graph's own types and arguments hold expressions."""
        graph, types = self.graph, self.types
        if not self.scope.variables:
            return
        graph.scope = self.scope
        found = {value: types.of(value) for value in values_of(graph)}
        raw = {
            v: types.types[v].shape
            for results in types.opaque.values()
            for v in results
            if v in types.types
        }
        for value, type in found.items():
            value.type = type
        for node in graph.nodes:
            node.become(node.op, map_leaves(self.scope.resolve, types.args.get(node, node.args)))
            is_known = node in types.followed or node.op in (ops.detach, ops.clone, ops.check)
            node.is_opaque = node in types.opaque or (
                not is_known and any(value.type.varies for value in node.inputs)
            )
            following = node.next
            for value in types.opaque.get(node, ()):
                self._read_sizes(value, raw.get(value, ()), node, following)

    def _resolve(self) -> None:
        """Write each size in the one way that all conditions together allow."""
        graph, resolve = self.graph, self.scope.resolve
        for value in values_of(graph):
            value.type = value.type.mapped(resolve)
        for node in graph:
            if node.op not in (ops.check_size, ops.check_shape, ops.check_strides):
                node.become(node.op, map_leaves(resolve, node.args))

    def _read_sizes(self, value: Value, variables: Any, maker: Node, before: Node) -> None:
        for dim, variable in enumerate(variables):
            if isinstance(variable, Expr):
                self.define(variable, self._add(ops.size, (value, dim), maker, before, SIZE).output)
        self._add(ops.check_shape, (value, list(value.shape)), maker, before)
        self._add(ops.check_strides, (value, list(value.type.strides or ())), maker, before)

    def _add(
        self, op: Op, args: tuple[Any, ...], like: Any, before: Node | None, *types: Any
    ) -> Node:
        node = self.graph.add(op, op.bind(*args), types, before=before)
        node.module, node.source = (like.module, like.source) if like else ("", None)
        node.grad_enabled = node.previous.grad_enabled  # It has no use for a mode of its own.
        return node

    def define(self, number: Expr, value: Value) -> None:
        value.defines, self._defined[number] = number, value
        if type(number) is Variable:
            self.graph.rename(value.node or value, number.name if value.node else number.origin)

    def place_conditions(self, returned: Sequence[Expr]) -> list[Value]:
        """Check each condition once its variables are read. Gives the values of `returned`."""
        for variable, copy in list(self.readings.items()):
            if not isinstance(self.scope.resolve(variable), Expr) and variable not in returned:
                self._check_instead(variable, copy)
        for condition in self.scope.conditions.values():
            if condition.test.variables - self.scope.settled:
                self._conditions[condition.test.stage].append(condition)
        waiting = collections.deque[Variable]()
        copied = {copy.node: variable for variable, copy in self.readings.items()}
        for node in self.graph.nodes:
            while waiting and self._must_precede(waiting, node):
                self._read(waiting.popleft(), node)
            if node in copied:
                waiting.append(copied[node])
            for number in (value.defines for value in node.outputs if value.defines is not None):
                self._check_stage(number.stage, node, node.next)
        while waiting:
            self._read(waiting.popleft(), None)
        for settled in set(returned) - self._defined.keys():
            constant = self._add(ops.calculate, ("+", [settled.hint, 0]), None, None, SIZE)
            self.define(settled, constant.output)
        return [self._defined[variable] for variable in returned]

    def _check_instead(self, variable: Variable, copy: Value) -> None:
        """Native code can hold a value to a constant, with no return to Python."""
        assert copy.node is not None
        self._add(ops.check, (copy.node.inputs[0], variable.hint), copy.node, copy.node)
        self.graph.remove(copy.node)
        self.scope.settle(variable)
        del self.readings[variable]

    def _must_precede(self, waiting: Sequence[Variable], node: Node) -> bool:
        """Reading a value ends a native program, so it is put off for as long as it can be."""
        defined = [value.defines for value in node.outputs if value.defines is not None]
        needed = max((number.stage for number in (*node.numbers, *defined)), default=0)
        if needed >= waiting[0].stage:
            return True
        is_final = node.op.foreign or any(value.is_outside for value in node.written)
        return is_final and any(self._conditions.get(each.stage) for each in waiting)

    def _read(self, variable: Variable, before: Node | None) -> None:
        copy = self.readings[variable]
        node = self._add(_READERS[type(variable.hint) is list], (copy,), copy.node, before, SIZE)
        self.define(variable, node.output)
        self._check_stage(variable.stage, node, before)

    def _check_stage(self, stage: int, like: Node | None, before: Node | None) -> None:
        for test, line, _ in self._conditions.pop(stage, ()):
            message = f"{by_origins(test)} no longer holds"
            check = self._add(ops.check_size, (test, message), like, before)
            check.source = line or check.source

    def start_with(self, sizes: dict[Expr, tuple[Value, int]]) -> None:
        """For a graph with no guards: it reads these sizes and checks its conditions by itself."""
        self.place_conditions([])
        first = next(iter(self.graph), None)
        for variable, place in sizes.items():
            self.define(variable, self._add(ops.size, place, None, first, SIZE).output)
        self._check_stage(0, None, first)
        self._resolve()
        self.scope.close()

    def take_inputs(self) -> list[Expr]:
        """Read the inputs' sizes at the start. Gives the other numbers, which become inputs."""
        if not self.scope.variables:
            return []
        self._resolve()
        self.scope.close(stage=1)
        graph, first = self.graph, next(iter(self.graph), None)
        in_inputs = input_sizes(graph)
        mentioned = [
            number for value in graph.inputs for number in expressions_in(value.type.numbers)
        ]
        pending = [*(number for node in graph for number in node.numbers), *mentioned][::-1]
        seen, given = set(self._defined), []
        while pending:
            number = pending.pop()
            if number in seen or number in self.scope.settled:
                continue
            seen.add(number)
            if number in in_inputs:
                read = self._add(ops.size, in_inputs[number], None, first, SIZE)
                self.define(number, read.output)
            elif number.stage or type(number) is Polynomial or number.variables <= in_inputs.keys():
                pending += expressions_in(number.operands)
            else:
                given.append(number)
                self.define(number, graph.add_input(NUMBER, by_origins(number)[:80]))
        return given

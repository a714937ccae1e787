"""From a recorded graph with expressions to an open one, which users run, save and export.

An open graph knows no strides. Its sizes are values, and its conditions are nodes that check them.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
import operator
from collections.abc import Callable, Hashable
from typing import Any

from eagertrace import ops
from eagertrace.graph.ir.graph import AnyGraph, Graph, input_sizes, values_of
from eagertrace.graph.ir.nodes import Node, Value, exact_key
from eagertrace.graph.ir.printer import quoted
from eagertrace.graph.ir.signature import Slot, map_parts, parts
from eagertrace.graph.ir.types import SIZE, TensorType
from eagertrace.ops.registry import Op, map_leaves
from eagertrace.ops.sizes import OPERATORS
from eagertrace.ops.variables.expressions import Applied, Expr, Polynomial, Variable, hint, same
from eagertrace.ops.variables.predicates import fits, has_type, identical
from eagertrace.ops.variables.scope import Line, Scope
from eagertrace.ops.variables.text import text

_SYMBOLS: dict[Any, str] = {function: symbol for symbol, (function, _) in OPERATORS.items()}
_SYMBOLS |= {int: "trunc", identical: "==", math.fabs: "abs"}
_MIRRORED = {operator.gt: operator.lt, operator.ge: operator.le}


def opened(source: AnyGraph, *, checks_strides: bool) -> AnyGraph:
    """With `checks_strides`, it refuses inputs that are laid out unlike the recorded ones."""
    graph = source.copy()
    assert graph.scope is not None
    _restore_input_sizes(graph, graph.scope)
    writer = _SizeWriter(graph)
    nodes = graph.nodes
    for value in graph.inputs:
        writer.check_input(value, checks_strides)
    for test, line, _ in graph.scope.conditions.values():
        if not test.stage and not test.variables.isdisjoint(writer.input_sizes):
            writer.check(test, line)
    for node in nodes:
        writer.before = node
        writer.rewrite(node)
    writer.before = None
    _return_numbers(graph, writer)
    for node in reversed(graph.nodes):
        if node.op in (ops.size, ops.calculate) and not node.output.is_used:
            graph.remove(node)
    for value in values_of(graph):
        value.type, value.defines = _named(value.type), None
    graph.scope = None
    if sizes_vary(source):
        graph.is_recorded, graph.is_open = False, True
    return graph


def _restore_input_sizes(graph: Graph, scope: Scope) -> None:
    """Where a condition has turned `h` into `4 * (h // 4)`, the input still has to supply `h`."""
    restored = {scope.resolve(each): each for each in scope.variables if scope.is_free(each)}
    for value in graph.inputs:
        if value.type.varies:
            shape: Any = tuple(restored.get(size, size) for size in value.shape)
            value.type = dataclasses.replace(value.type, shape=shape)
    # `h // 4` need then no longer be an input. Those follow the tensors, so no `Slot` moves.
    sizes = set(input_sizes(graph))
    graph.inputs = [v for v in graph.inputs if v.defines is None or v.defines.variables - sizes]
    if (signature := graph.interface.signature) is not None:
        names = [value.name for value in graph.inputs]
        graph.interface.signature = dataclasses.replace(signature, inputs=names)


def sizes_vary(graph: Graph) -> bool:
    return graph.scope is not None and any(value.type.varies for value in values_of(graph))


def _named(type: TensorType) -> TensorType:
    if not type.varies:
        return type
    sizes = [text(size) if isinstance(size, Expr) else size for size in type.shape or ()]
    return TensorType.named(type.dtype, sizes, type.device)


def _return_numbers(graph: Graph, writer: _SizeWriter) -> None:
    """A size in the function's result becomes an output."""
    signature, count = graph.interface.signature, len(graph.outputs)
    if signature is None:
        return
    tree = map_parts(writer.value, signature.result)
    added = list(dict.fromkeys(part for _, part in parts(tree) if type(part) is Value))

    def numbered(part: Any) -> Any:
        if type(part) is Slot and part.position >= count:  # An input. They follow the outputs.
            return Slot(part.position + len(added))
        return Slot(count + added.index(part)) if type(part) is Value else part

    result = map_parts(numbered, tree)
    graph.interface.signature = dataclasses.replace(signature, result=result)
    graph.outputs = [*graph.outputs, *added]


class _SizeWriter:
    """Adds the nodes that compute expressions, each once, before the node that first needs them."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.before = next(iter(graph), None)
        self.input_sizes = input_sizes(graph)
        self._values: dict[Expr, Any] = {
            value.defines: value for value in graph.inputs if value.defines is not None
        }
        self._calculated: dict[Hashable, Value] = {}

    def value(self, number: Any) -> Any:
        if not isinstance(number, Expr):
            return number
        if number not in self._values:
            self._values[number] = self._computed(number)
        return self._values[number]

    def _computed(self, number: Expr) -> Any:
        if type(number) is Polynomial:
            products = [self._product(*term) for term in number.terms.items()]
            return functools.reduce(functools.partial(self._calculate, "+"), products)
        if type(number) is Applied:
            return self._applied(number)
        if number not in self.input_sizes:
            equal = number.scope.resolve(number)
            return number.hint if equal is number else self.value(equal)
        node = self._add(ops.size, *self.input_sizes[number])
        self.graph.rename(node, text(number))
        return node.output

    def _product(self, factors: tuple[Expr, ...], coefficient: int) -> Any:
        operands = [*map(self.value, factors)]
        if coefficient != 1 or not factors:
            operands.append(coefficient)
        return functools.reduce(functools.partial(self._calculate, "*"), operands)

    def _applied(self, number: Applied) -> Any:
        function, operands = number.function, [self.value(each) for each in number.args]
        if function in _MIRRORED:
            function, operands = _MIRRORED[function], operands[::-1]
        if function is operator.pow and type(number.hint) is float:
            function = math.pow
        if function is operator.pow and type(operands[1]) is int and 0 < operands[1] < 9:
            return self._product(number.args[:1] * number.args[1], 1)
        is_plain = all(map(_is_number, number.args))
        if is_plain and function in _SYMBOLS and (function is not round or len(operands) == 1):
            return self._calculate(_SYMBOLS[function], *operands)
        return self._add(_python_op(function, len(operands)), *operands).output

    def _calculate(self, symbol: str, *operands: Any) -> Any:
        if Value not in map(type, operands):
            return OPERATORS[symbol][0](*operands)
        if (key := exact_key([symbol, *operands])) not in self._calculated:
            self._calculated[key] = self._add(ops.calculate, symbol, list(operands)).output
        return self._calculated[key]

    def _add(self, op: Op, *args: Any) -> Node:
        node = self.graph.add(op, op.bind(*args), [SIZE] * (op.results or 0))
        self.graph.move(node, before=self.before)
        if self.before is not None:
            node.module, node.grad_enabled = self.before.module, self.before.grad_enabled
        return node

    def check(self, test: Any, line: Line | None) -> None:
        if _is_implied(test):
            return
        self._insist(self.value(test), text(test), line)

    def _insist(self, holds: Any, what: str, line: Line | None) -> None:
        where = f", because of\n  {quoted(line)}" if line else "."
        message = f"{self.graph.name} was captured for sizes with {what}{where}"
        if holds is not True:
            self._add(ops.check_size, holds, message).source = line

    def check_input(self, value: Value, checks_strides: bool) -> None:
        """Its type tells whoever runs the graph which sizes are fixed, and which are equal."""
        for dim, size in enumerate(value.shape or ()):
            if isinstance(size, Expr) and type(size) is not Variable:
                self._check_dimension(value, dim, size, None)
        if checks_strides and value.type.varies:
            strides = [self.value(stride) for stride in value.type.strides or ()]
            self._add(ops.check_strides, value, strides)

    def _check_dimension(self, value: Value, dim: int, size: Any, line: Line | None) -> None:
        found = self._add(ops.size, value, dim).output
        holds = self._calculate("==", found, self.value(size))
        self._insist(holds, f"{value.name}.shape[{dim}] == {text(size)}", line)

    def rewrite(self, node: Node) -> None:
        node.is_opaque = False
        if node.defines_variable:
            defined = node.output.defines
            assert defined is not None
            if defined not in self.input_sizes:
                self._values[defined] = node.output
                return
            self.graph.replace(node.output, self.value(defined))
        elif node.op is ops.check_size:
            self.check(node.args["condition"], node.source)
        elif node.op is ops.check_shape and node.varies:
            for dim, size in enumerate(node.args["shape"]):
                if type(size) is not Variable:  # Else it has just been read there.
                    self._check_dimension(node.args["input"], dim, size, node.source)
        elif node.op is not ops.check_strides:
            node.become(node.op, map_leaves(self.value, node.args))
            return
        self.graph.remove(node)


def _is_implied(test: Any) -> bool:
    """Whether an open graph sees to this condition in any case."""
    if type(test) is not Applied:
        return False
    function, args = test.function, test.args
    if function is fits:  # Torch's kernels check that.
        return True
    if function is has_type:
        number = args[0]
        return number.function not in (min, max) and all(map(_is_number, (number, *number.args)))
    if function is operator.le and same(args[1], 2**63 - 1):  # No size is larger.
        return True
    is_input_size = type(args[0]) is Variable and not args[0].stage
    return is_input_size and function is operator.ge and same(args[1], 1)


def _is_number(item: Any) -> bool:
    return type(hint(item)) in (bool, int, float)


@functools.cache
def _python_op(function: Callable[..., Any], count: int) -> Op:
    """For a function of numbers that `calculate` does not know. A file cannot name it."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(f"operand{n}", kind) for n in range(count)]
    name = getattr(function, "__name__", "function")
    return Op(
        lambda *operands: function(*operands),
        name=name,
        signature=inspect.Signature(parameters),
        on_sizes=True,
    )

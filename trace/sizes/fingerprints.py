"""Whether Python made the same calls of torch in two trials, at the sizes that both are for."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from eagertrace.graph.ir.nodes import Value, exact_key
from eagertrace.graph.ir.signature import parts
from eagertrace.ops.registry import VIEW
from eagertrace.ops.variables.expressions import Applied, Expr, Polynomial
from eagertrace.ops.variables.open_scope import Branch
from eagertrace.ops.variables.scope import Scope
from eagertrace.tracing.sizes.trials import SizeTrial

# These give their operand's values if they keep its shape.
_RESHAPING = ("contiguous", "expand", "expand_as", "view", "reshape", "reshape_as")
_FROM_DATA = ("clone", "full", "stack")  # The ops with which a graph makes a tensor of numbers.


def moved(number: Any, scope: Scope, variable: Callable[[Any], Any]) -> Any:
    """An expression in another scope, given what stands for each variable there."""
    again = functools.partial(moved, scope=scope, variable=variable)
    if type(number) is Polynomial:
        return sum(c * math.prod(map(again, factors)) for factors, c in number.terms.items())
    if type(number) is Applied:
        operands = list(map(again, number.args))
        if number.function is operator.eq and not isinstance(operands[0], Expr):
            operands.reverse()  # As it is written where that side was a constant all along.
        return scope.calculate(number.function, *operands)
    return variable(number) if isinstance(number, Expr) else number


class CommonSizes:
    """A scope in which the sizes of two trials can be compared. They go by their names."""

    def __init__(self, branches: Sequence[Branch]) -> None:
        self._scope = Scope()
        self._variables: dict[str, Any] = {}
        for branch in branches:
            self._scope.suppose(branch.function, self._of(branch.a - branch.b))
        bounds = {name: self._scope.bounds(size) for name, size in self._variables.items()}
        self.fixed = {name: int(low) for name, (low, high) in bounds.items() if low == high}
        self.fix(self.fixed)

    def fix(self, sizes: Mapping[str, int]) -> None:
        self._variables |= sizes

    def _of(self, number: Any) -> Any:
        return moved(number, self._scope, self._variable)

    def _variable(self, variable: Any) -> Any:
        if variable.name not in self._variables:
            made = self._variables[variable.name] = self._scope.variable(variable.hint, "")
            if type(variable.hint) is int and not variable.stage:
                self._scope.suppose(operator.ge, made - 1)
        return self._variables[variable.name]

    def key(self, leaf: Any) -> Hashable:
        try:
            return exact_key(self._of(leaf))
        except ArithmeticError:
            return object()


def fingerprint(trial: SizeTrial, sizes: CommonSizes) -> Hashable:
    """Calls and not ops are compared, since torch takes other ways to one result by layout."""
    graph = trial.graph
    keys: dict[Value, Hashable] = {value: ("input", value.name) for value in graph.inputs}

    def key(leaf: Any) -> Hashable:
        if isinstance(leaf, list | tuple):
            return tuple(map(key, leaf))
        if type(leaf) is slice:
            return slice, key((leaf.start, leaf.stop, leaf.step))
        return value_key(leaf) if type(leaf) is Value else sizes.key(leaf)

    def value_key(value: Value) -> Hashable:
        if value in keys:
            return keys[value]
        if value in trial.outside:
            return id(trial.outside[value])
        if value.data is not None:
            return value.dtype, repr(value.data.tolist())
        if value.node is not None and value.node.op.name in _FROM_DATA:
            return value.node.op, key([*value.node.args.values()])
        return object()

    calls: list[Hashable] = []
    for function, args, kwargs, results, nodes in trial.calls:
        is_reshaping = getattr(function, "__name__", "") in _RESHAPING and len(results) == 1
        if is_reshaping and key(_form(args[0])) == key(_form(results[0])):
            keys[results[0]] = value_key(args[0])
            continue
        modes = frozenset(node.grad_enabled for node in nodes if node.op.kind is not VIEW)
        dtypes = tuple(value.dtype for value in results)  # Autocast shows in no argument.
        calls.append((function, key(args), key([*kwargs.items()]), False in modes, dtypes))
        keys |= {value: ("result", len(calls), index) for index, value in enumerate(results)}
    assert graph.interface.signature is not None
    result = [
        (path, sizes.key(part) if isinstance(part, Expr | int) else repr(part))
        for path, part in parts(graph.interface.signature.result)
    ]
    updates = [node.op for node in graph if node.written and node.op.overload is None]
    return tuple(calls), tuple(updates), key(graph.outputs), tuple(result)


def _form(value: Value) -> tuple[Any, ...]:
    return value.shape, value.dtype

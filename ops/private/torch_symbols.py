"""Showing expressions to torch's C++, which computes with sizes and branches on them.

A `torch.SymInt` calls the methods of any object that it is given as its node. These nodes pass each
question on to an expression, so every branch that torch takes becomes a condition.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from eagertrace.ops.variables.expressions import Expr, hint, maximum, minimum
from eagertrace.ops.variables.scope import Asker


def symbol(number: Any) -> Any:
    """What torch takes in the place of an expression. A plain number stays as it is."""
    if not isinstance(number, Expr):
        return number
    return (torch.SymInt if type(number.hint) is int else torch.SymFloat)(_NumberNode(number))


def number_of(item: Any) -> Any:
    """The reverse of `symbol`. A question that torch has left open is answered."""
    if type(item) is torch.SymBool:
        return item.node.bool_()
    return item.node.number if type(item) in (torch.SymInt, torch.SymFloat) else item


def _apply(function: Callable[..., Any], *numbers: Any) -> Any:
    scope = _scope_of(*numbers)
    return function(*numbers) if scope is None else scope.calculate(function, *numbers)


def _method(function: Any) -> Callable[..., _NumberNode]:
    return lambda *nodes: _NumberNode(_apply(function, *(node.number for node in nodes)))


def _extreme(function: Callable[..., Any]) -> Callable[..., _NumberNode]:
    return lambda a, b: _NumberNode(function(a.number, b.number))


def _question(function: Callable[..., Any]) -> Callable[..., _QuestionNode]:
    return lambda a, b: _QuestionNode(lambda compare: compare(function, a.number, b.number))


def _compare(function: Callable[..., Any], a: Any, b: Any) -> bool:
    return function(a, b)


def _scope_of(*numbers: Any) -> Any:
    return next((each.scope for each in numbers if isinstance(each, Expr)), None)


def _compare_hints(function: Callable[..., Any], a: Any, b: Any) -> bool:
    return function(hint(a), hint(b))


def _compare_for_short_cut(function: Callable[..., Any], a: Any, b: Any) -> bool:
    scope = _scope_of(a, b)
    with contextlib.nullcontext() if scope is None else scope.asked_by(Asker.SHORT_CUT):
        return function(a, b)


def _as_in_c(function: Callable[..., Any]) -> Callable[..., _NumberNode]:
    """With plain sizes torch divides as C does, which agrees with Python unless one is negative."""

    def divide(a: _NumberNode, b: _NumberNode) -> _NumberNode:
        if a.number < 0 or b.number <= 0:
            raise ArithmeticError("torch divides a negative size")
        return _NumberNode(function(a.number, b.number))

    return divide


class _SymbolNode:
    def wrap_int(self, number: Any) -> _NumberNode:
        return _NumberNode(number)

    wrap_float = wrap_int

    def wrap_bool(self, answer: bool) -> _QuestionNode:
        return _QuestionNode(lambda compare: answer)

    def clone(self) -> _SymbolNode:
        return self

    def has_hint(self) -> bool:
        return True

    def is_nested_int(self) -> bool:
        return False

    is_int = is_float = is_bool = is_constant = is_nested_int

    def str(self) -> Any:
        return "a size that varies"

    _graph_repr = str


class _NumberNode(_SymbolNode):
    def __init__(self, number: Any) -> None:
        self.number = number

    def is_int(self) -> bool:
        return type(hint(self.number)) is int

    def is_float(self) -> bool:
        return not self.is_int()

    def maybe_as_int(self) -> int | None:
        return self.number if type(self.number) is int else None

    def int_(self, *place: Any) -> int:
        return int(self.number)

    guard_int = int_

    def guard_float(self, *place: Any) -> float:
        return float(self.number)

    add, sub, mul, neg = map(_method, (operator.add, operator.sub, operator.mul, operator.neg))
    truediv = float_truediv = int_truediv = _method(operator.truediv)
    pow = float_pow = pow_by_natural = _method(operator.pow)
    floordiv = int_floordiv = _as_in_c(operator.floordiv)
    mod = _as_in_c(operator.mod)
    ceil, floor, sym_float = map(_method, (math.ceil, math.floor, float))
    sym_min, sym_max = _extreme(minimum), _extreme(maximum)
    eq, ne, lt = map(_question, (operator.eq, operator.ne, operator.lt))
    le, gt, ge = map(_question, (operator.le, operator.gt, operator.ge))


class _QuestionNode(_SymbolNode):
    """A comparison. It becomes a condition only if torch goes on to want the answer."""

    def __init__(self, answer: Callable[[Any], bool]) -> None:
        self._answer = answer  # It takes the way to compare two numbers.

    def is_bool(self) -> bool:
        return True

    def bool_(self, *place: Any) -> bool:
        return self._answer(_compare)

    guard_bool = expect_true = guard_size_oblivious = bool_

    def guard_or_false(self, *place: Any) -> bool:
        return self._with_default(False)

    def guard_or_true(self, *place: Any) -> bool:
        return self._with_default(True)

    statically_known_true = guard_or_false

    def _with_default(self, default: bool) -> bool:
        """Torch asks in this way where what follows the default is right for any sizes."""
        is_default = self._answer(_compare_hints) is default
        return self._answer(_compare_for_short_cut if is_default else _compare)

    def sym_not(self) -> _QuestionNode:
        return _QuestionNode(lambda compare: not self._answer(compare))

    def sym_and(self, other: _QuestionNode) -> _QuestionNode:
        return _QuestionNode(lambda compare: self._answer(compare) and other._answer(compare))

    def sym_or(self, other: _QuestionNode) -> _QuestionNode:
        return _QuestionNode(lambda compare: self._answer(compare) or other._answer(compare))

    def sym_ite(self, then: _SymbolNode, otherwise: _SymbolNode) -> _SymbolNode:
        return then if self.bool_() else otherwise


class StandIn(Tensor):
    """A tensor with no data, whose sizes may be expressions. Only a mode can run ops on it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    layout_type: Any  # Its type in the graph,
    value: Any  # and the value there, if it has one.

    @classmethod
    def __torch_dispatch__(cls, overload: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        if overload is torch.ops.aten._has_compatible_shallow_copy_type.default:
            return True  # Setting `.data` asks that.
        raise NotImplementedError("a stand-in has no data")

    @classmethod
    def of(cls, type: Any, value: Any = None, *, requires_grad: bool = False) -> StandIn:
        made: Any = Tensor._make_wrapper_subclass(
            cls,
            list(map(symbol, type.shape)),
            list(map(symbol, type.strides)),
            symbol(type.offset),
            dtype=type.dtype,
            device=type.device,
            requires_grad=requires_grad,
            storage_size=1,
        )
        made.layout_type, made.value = type, value
        return made


def gradients_of(roots: Any, seeds: Any, leaves: Any, keep_graph: bool, create_graph: bool) -> Any:
    """What `torch.autograd.grad` comes down to, without its Python's questions about sizes."""
    engine = torch.autograd.Variable._execution_engine
    return engine.run_backward(roots, seeds, keep_graph, create_graph, leaves, True, False)

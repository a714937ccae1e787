"""Sizes as values. With these a graph reads the sizes of its inputs and works out all others."""

from __future__ import annotations

import math
import operator as python
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from eagertrace.ops.checks import CheckFailed
from eagertrace.ops.onnx import Onnx, Wire
from eagertrace.ops.registry import CREATION, OTHER, op
from eagertrace.ops.samples import call, floats

Size = bool | int | float  # What is worked out from sizes, such as a scale or a condition.


# What each operator is in Python, and in ONNX.
OPERATORS: dict[str, tuple[Callable[..., Any], Callable[..., Wire]]] = {
    "+": (python.add, lambda onnx, a, b: a + b),
    "-": (python.sub, lambda onnx, a, b: a - b),
    "*": (python.mul, lambda onnx, a, b: a * b),
    "/": (python.truediv, lambda onnx, a, b: onnx.cast(a, torch.float64) / b),
    "//": (python.floordiv, lambda onnx, a, b: a // b),
    "%": (python.mod, lambda onnx, a, b: a % b),
    "**": (math.pow, lambda onnx, a, b: onnx("Pow", onnx.cast(a, torch.float64), b)),
    "min": (min, lambda onnx, a, b: onnx.minimum(a, b)),
    "max": (max, lambda onnx, a, b: onnx.maximum(a, b)),
    "==": (python.eq, lambda onnx, a, b: a == b),
    "!=": (python.ne, lambda onnx, a, b: a != b),
    "<": (python.lt, lambda onnx, a, b: a < b),
    "<=": (python.le, lambda onnx, a, b: a <= b),
    "and": (python.and_, lambda onnx, a, b: a & b),
    "or": (python.or_, lambda onnx, a, b: a | b),
    "not": (python.not_, lambda onnx, a: ~a),
    "neg": (python.neg, lambda onnx, a: -a),
    "abs": (abs, lambda onnx, a: onnx("Abs", a)),
    "sqrt": (math.sqrt, lambda onnx, a: onnx("Sqrt", onnx.cast(a, torch.float64))),
    "float": (float, lambda onnx, a: onnx.cast(a, torch.float64)),
    "floor": (math.floor, lambda onnx, a: onnx.cast(onnx.floor(a), torch.int64)),
    "ceil": (math.ceil, lambda onnx, a: onnx.cast(onnx.ceil(a), torch.int64)),
    "trunc": (math.trunc, lambda onnx, a: onnx.cast(a, torch.int64)),
    "round": (round, lambda onnx, a: onnx.cast(onnx.round(a), torch.int64)),
}


@op(CREATION, on_sizes=True, samples=lambda: [call(floats(2, 3), 1)])
def size(input: Tensor, dim: int) -> Size:
    """The size of one dimension."""
    if not -input.ndim <= dim < input.ndim:  # A few kernels choose their result's rank by sizes.
        raise CheckFailed(f"a tensor that had a dimension {dim} is now {list(input.shape)}")
    return input.shape[dim]


# It asks the tensor itself, since it may serve to check what the types say.
size.exports(lambda onnx, x, dim: onnx("Gather", onnx("Shape", x), dim))


@op(OTHER, on_sizes=True, samples=lambda: [call("//", [7, 2]), call("floor", [2.5])])
def calculate(operator: str, operands: Sequence[Size]) -> Size:
    """Apply one of Python's operators, such as "//" or "<=", to sizes and numbers."""
    if operator not in OPERATORS:
        raise ValueError(f"calculate knows {', '.join(OPERATORS)}, but not {operator!r:.40}.")
    if not all(type(operand) in (bool, int, float) for operand in operands):
        raise TypeError("calculate takes sizes and numbers.")
    result = OPERATORS[operator][0](*operands)
    if type(result) is int and abs(result) >= 2**63:
        raise OverflowError("a size does not fit in 64 bits")
    return result


@calculate.exports
def _(onnx: Onnx, operator: str, operands: Sequence[Any]) -> Wire:
    dtypes = {getattr(operand, "dtype", type(operand)) for operand in operands}
    is_float = not dtypes.isdisjoint({float, torch.float64})
    dtype = torch.float64 if is_float else torch.int64
    dtype = torch.bool if operator in ("and", "or", "not") else dtype
    return OPERATORS[operator][1](onnx, *(onnx.cast(operand, dtype) for operand in operands))


@op(OTHER, on_sizes=True, may_raise=True, guards=True, samples=lambda: [call(True, "n < 9")])
def check_size(condition: Size, message: str) -> None:
    """Raise `CheckFailed` with the message unless a condition on sizes holds."""
    if not condition:
        raise CheckFailed(message)


check_size.exports(lambda onnx, condition, message: onnx.insist(condition, message))

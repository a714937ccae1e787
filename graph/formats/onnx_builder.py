"""The builder that ops' ONNX forms are given: see ops/onnx.py."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from eagertrace.graph.formats.onnx_nodes import Nodes
from eagertrace.graph.formats.onnx_types import widened
from eagertrace.graph.formats.onnx_wire import Wire


def _unary(operator: str) -> Callable[..., Wire]:
    return lambda self, x: self(operator, self._as_float(x))


def _rounding(operator: str) -> Callable[..., Wire]:
    return lambda self, x: self(operator, x) if x.dtype.is_floating_point else x


class OnnxBuilder(Nodes):
    def __init__(self) -> None:
        super().__init__()
        self.tokens: list[Wire] = []  # Zeros that exist only if the checks hold.
        self.shape: Any = None
        self.results = 1

    def binary(self, operator: str, a: Any, b: Any) -> Wire:
        a, b = self._alike(a, b)
        if operator == "Div" and a.dtype.is_floating_point and self._is_one(a):
            # ONNX Runtime would merge it with a product, which rounds otherwise and may not load.
            return self("Reciprocal", b)
        return self(operator, a, b)

    def _is_one(self, x: Wire) -> bool:
        values = self.known(x)
        return values is not None and not values.ndim and values.item() == 1

    def _alike(self, *operands: Any) -> list[Wire]:
        """In one dtype. Halves are widened, so no number is rounded to a half."""
        dtypes = [x.dtype for x in operands if isinstance(x, Wire)]
        common = functools.reduce(torch.promote_types, dtypes or [torch.bool])
        if not common.is_floating_point and any(isinstance(x, float) for x in operands):
            common = self.dtype if self.dtype.is_floating_point else torch.float64
        elif common is torch.bool and dtypes and self.dtype is not torch.bool:
            common = self.dtype
        elif common is torch.bool and any(type(x) is int for x in operands):
            common = torch.int64
        return [self.cast(x, widened(common)) for x in operands]

    def _as_float(self, x: Any) -> Wire:
        if isinstance(x, Wire) and x.dtype.is_floating_point:
            return x
        return self.cast(x, self.dtype if self.dtype.is_floating_point else torch.float64)

    # Sizes

    def size(self, x: Wire, dim: int) -> Any:
        if x.shape is not None and x.shape[dim] is not None:
            return x.shape[dim]
        return self("Gather", self("Shape", x), self.cast(dim, torch.int64))

    def sizes(self, x: Wire) -> list[Any]:
        return [self.size(x, dim) for dim in range(x.ndim)]

    def reshape(self, x: Wire, shape: Sequence[Any]) -> Wire:
        """To ONNX a size of 0 means "as before", unless it is told otherwise."""
        fixed = [None if isinstance(size, Wire) else size for size in shape]
        may_be_zero = 0 in fixed or (None in fixed and -1 not in fixed)
        result = self("Reshape", x, list(shape), allowzero=int(may_be_zero))
        return self._with_sizes(result, fixed) if None in fixed else result

    def expand(self, x: Any, shape: Sequence[Any]) -> Wire:
        result = self("Expand", x, list(shape))
        return self._with_sizes(result, [None if isinstance(n, Wire) else n for n in shape])

    def _with_sizes(self, x: Wire, sizes: list[Any]) -> Wire:
        return Wire(self, x.name, x.dtype, tuple(None if size == -1 else size for size in sizes))

    def filled(self, shape: Any, value: Any) -> Wire:
        value = self.cast(value, self.result_dtype)
        return (
            self("Expand", value, shape) if isinstance(shape, Wire) else self.expand(value, shape)
        )

    def count(self, length: Any) -> Wire:
        return self("Range", *(self.cast(bound, torch.int64) for bound in (0, length, 1)))

    def scan(self, step: Callable[..., Wire], first: Wire, x: Wire, dim: int) -> tuple[Wire, Wire]:
        """ONNX Runtime cannot scan nothing, so there is always a spare item at the end."""
        spare = first.unsqueeze(0)
        states = self._scan(step, first, self("Concat", x.movedim(dim, 0), spare, axis=0))
        last = self("Gather", self("Concat", spare, states, axis=0), -2)
        return last, self("Slice", states, [0], [-1]).movedim(0, dim)

    def insist(self, condition: Any, message: str) -> None:
        """ONNX cannot raise, but a lookup out of range fails, and the error names its node."""
        if condition is not True:
            failures = (~self.cast(condition, torch.bool)).to(torch.int64)
            self.tokens.append(self("Gather", [0], self("ReduceSum", failures, keepdims=0)))
            self.nodes[-1].name = self.fresh(message)

    # Functions of scalars

    sqrt, exp, log, tanh, erf, sin, cos = map(
        _unary, ("Sqrt", "Exp", "Log", "Tanh", "Erf", "Sin", "Cos")
    )
    floor, ceil, round = map(_rounding, ("Floor", "Ceil", "Round"))

    def abs(self, x: Wire) -> Wire:
        return self("Abs", x)

    def sigmoid(self, x: Wire) -> Wire:
        """ONNX Runtime's own is 0 below -18, and far off well before that."""
        return 1 / (1 + self.exp(-self._as_float(x)))

    def full(self, shape: Sequence[int], number: Any, dtype: torch.dtype | None = None) -> Wire:
        """A wire keeps its own shape, since sizes in `shape` may be unknown."""
        value = self.cast(number, widened(dtype) if dtype else None)
        return self.expand(value, shape) if shape and not isinstance(number, Wire) else value

    def fma(self, a: Any, b: Any, c: Any) -> Wire:
        return self.binary("Mul", a, b) + c

    def trunc(self, x: Wire) -> Wire:
        return self.where(x >= 0, self.floor(x), self.ceil(x))

    def expm1(self, x: Wire) -> Wire:
        """Dividing by the logarithm cancels the rounding of the exponential, as Kahan found."""
        x = self._as_float(x)
        power = self.exp(x)
        near_zero = self.where(power == 1, x, (power - 1) * x / self.log(power))
        return self.where(self.abs(x) < 0.5, near_zero, power - 1)

    def log1p(self, x: Wire) -> Wire:
        """The factor cancels the rounding of the sum."""
        x = self._as_float(x)
        total = x + 1
        near_zero = self.where(total == 1, x, self.log(total) * x / (total - 1))
        return self.where(self.abs(x) < 0.5, near_zero, self.log(total))

    def maximum(self, a: Any, b: Any) -> Any:
        return self.binary("Max", a, b) if _has_wire(a, b) else max(a, b)

    def minimum(self, a: Any, b: Any) -> Any:
        return self.binary("Min", a, b) if _has_wire(a, b) else min(a, b)

    def where(self, condition: Any, then: Any, otherwise: Any) -> Wire:
        if not _has_wire(then, otherwise):
            then = self.cast(then)
        return self("Where", self.cast(condition, torch.bool), *self._alike(then, otherwise))

    def fmod(self, a: Any, b: Any) -> Wire:
        a, b = self._alike(a, b)
        # ONNX Runtime would take integers through float64.
        return self("Mod", a, b, fmod=1) if a.dtype.is_floating_point else a - a / b * b

    def remainder(self, a: Any, b: Any) -> Wire:
        a, b = self._alike(a, b)
        if not a.dtype.is_floating_point:
            return self("Mod", a, b)
        rest = self.fmod(a, b)
        return self.where(self._has_other_sign(rest, b), rest + b, rest)

    def floor_divide(self, a: Any, b: Any) -> Wire:
        """As in Python, it fits the remainder: `1 // 0.1` is 9, though `1 / 0.1` is 10."""
        a, b = self._alike(a, b)
        if not a.dtype.is_floating_point:
            return a / b - self._has_other_sign(self.fmod(a, b), b).to(a.dtype)
        rest = self.fmod(a, b)
        whole = self.round((a - rest) / b) - self._has_other_sign(rest, b).to(a.dtype)
        return self.where(b == 0, a / b, whole)

    def _has_other_sign(self, rest: Wire, divisor: Wire) -> Wire:
        return (rest != 0) & ((rest < 0) ^ (divisor < 0))

    def library(self, name: str, *operands: Any) -> Wire:
        raise NotImplementedError(f"ONNX has no {name}")


def _has_wire(*operands: Any) -> bool:
    return any(isinstance(x, Wire) for x in operands)

"""A value of an ONNX graph, on which Python's operators add nodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from eagertrace.ops.onnx import reduced


def _arithmetic(operator: str, *, reflected: bool = False) -> Callable[..., Wire]:
    def method(self: Wire, other: Any) -> Wire:
        return self.builder.binary(operator, *((other, self) if reflected else (self, other)))

    return method


def _comparison(operator: str) -> Any:
    def method(self: Wire, other: Any) -> Wire:
        if self.dtype.is_floating_point and not isinstance(other, Wire):
            other = self.builder.cast(other, self.dtype)  # As in torch, 0.1 equals a half's 0.1.
        return self.builder.binary(operator, self, other)

    return method


def _logic(on_bools: str) -> Callable[..., Wire]:
    def method(self: Wire, *others: Any) -> Wire:
        if all(getattr(x, "dtype", type(x)) in (torch.bool, bool) for x in (self, *others)):
            return self.builder(on_bools, self, *others)
        return self.builder(f"Bitwise{on_bools}", self, *others)

    return method


class Wire:
    """Its shape has None for a size that is not known, and is None if the rank is not."""

    is_contiguous = False  # Whether it is known to stand for a tensor in row-major order.

    def __init__(self, builder: Any, name: str, dtype: Any, shape: Any) -> None:
        self.builder, self.name, self.dtype, self.shape = builder, name, dtype, shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def to(self, dtype: torch.dtype) -> Wire:
        return self.builder.cast(self, dtype)

    def unsqueeze(self, *dims: int) -> Wire:
        return self.builder("Unsqueeze", self, dims) if dims else self

    def squeeze(self, *dims: int) -> Wire:
        return self.builder("Squeeze", self, dims) if dims else self

    def permute(self, dims: Any) -> Wire:
        order = [dim % self.ndim for dim in dims]
        return self if order == sorted(order) else self.builder("Transpose", self, perm=order)

    def movedim(self, source: int, target: int) -> Wire:
        order = list(range(self.ndim))
        order.insert(target % self.ndim, order.pop(source))
        return self.permute(order)

    def flatten(self) -> Wire:
        return self.builder.reshape(self, [-1])

    def sum(self, dims: Any = None, keepdim: bool = False) -> Wire:
        return reduced(self.builder, "Sum", self, dims, keepdim)

    def mean(self, dims: Any = None, keepdim: bool = False) -> Wire:
        return reduced(self.builder, "Mean", self, dims, keepdim)

    __add__, __radd__ = _arithmetic("Add"), _arithmetic("Add", reflected=True)
    __sub__, __rsub__ = _arithmetic("Sub"), _arithmetic("Sub", reflected=True)
    __mul__, __rmul__ = _arithmetic("Mul"), _arithmetic("Mul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("Div"), _arithmetic("Div", reflected=True)
    __lt__, __le__ = _comparison("Less"), _comparison("LessOrEqual")
    __gt__, __ge__ = _comparison("Greater"), _comparison("GreaterOrEqual")
    __eq__ = _comparison("Equal")
    __and__ = __rand__ = _logic("And")
    __or__ = __ror__ = _logic("Or")
    __xor__ = __rxor__ = _logic("Xor")
    __invert__ = _logic("Not")

    def __floordiv__(self, other: Any) -> Wire:
        return self.builder.floor_divide(self, other)

    def __rfloordiv__(self, other: Any) -> Wire:
        return self.builder.floor_divide(other, self)

    def __mod__(self, other: Any) -> Wire:
        return self.builder.remainder(self, other)

    def __rmod__(self, other: Any) -> Wire:
        return self.builder.remainder(other, self)

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def __neg__(self) -> Wire:
        return self.builder("Neg", self)

    def __bool__(self) -> bool:
        raise NotImplementedError("it needs a fixed number where this call has one that varies")

    def __index__(self) -> int:
        return bool(self)

"""The builder that ops' ONNX forms are given: see ops/onnx.py."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnx import NodeProto, TensorProto, helper
from torch import Tensor

DTYPES: dict[Any, int] = {
    torch.bool: TensorProto.BOOL,
    torch.uint8: TensorProto.UINT8,
    torch.int8: TensorProto.INT8,
    torch.int16: TensorProto.INT16,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.float32: TensorProto.FLOAT,
    torch.float64: TensorProto.DOUBLE,
}


def _arithmetic(operator: str, *, reflected: bool = False) -> Callable[..., Wire]:
    def method(self: Wire, other: Any) -> Wire:
        return self.builder.binary(operator, *((other, self) if reflected else (self, other)))

    return method


def _comparison(operator: str) -> Any:
    return lambda self, other: self.builder.binary(operator, self, other, dtype=torch.bool)


def _logic(on_bools: str) -> Callable[..., Wire]:
    def method(self: Wire, *others: Any) -> Wire:
        if all(getattr(x, "dtype", type(x)) in (torch.bool, bool) for x in (self, *others)):
            return self.builder(on_bools, self, *others)
        operator = f"Bitwise{on_bools}"
        return (
            self.builder.binary(operator, self, *others) if others else self.builder(operator, self)
        )

    return method


class Wire:
    """A value of the ONNX graph."""

    def __init__(self, builder: OnnxBuilder, name: str, dtype: Any, shape: Any = None) -> None:
        self.builder, self.name, self.dtype, self.shape = builder, name, dtype, shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def to(self, dtype: torch.dtype) -> Wire:
        return self.builder.cast(self, dtype)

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

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def __neg__(self) -> Wire:
        return self.builder("Neg", self)

    def __bool__(self) -> bool:
        raise NotImplementedError  # The form needs a number where this call has a named size.


def _unary(operator: str) -> Callable[..., Wire]:
    return lambda self, x: self(operator, x)


def _rounding(operator: str) -> Callable[..., Wire]:
    return lambda self, x: self(operator, x) if x.dtype.is_floating_point else x


class OnnxBuilder:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.tensors: dict[str, Tensor] = {}
        self.tokens: list[Wire] = []  # Zeros that exist only if the checks hold.
        self.scope = ""  # What the next names start with.
        self.dtype: Any = None
        self.shape: Any = None
        self.results = 1
        self._counts: dict[str, int] = {}
        self._literals: dict[tuple[str, torch.dtype], str] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted = wanted.encode(errors="replace").decode()
        while name in self._counts:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._counts[name] = 0
        return name

    def __call__(
        self, operator: str, *inputs: Any, dtype: Any = None, outputs: int = 0, **attributes: Any
    ) -> Any:
        like = next((x.dtype for x in inputs if isinstance(x, Wire)), self.dtype)
        names = [self._name_of(x, like) for x in inputs]
        while names and not names[-1]:
            names.pop()  # ONNX Runtime crashes on some inputs that are left out by an empty name.
        results = [self.fresh(f"{self.scope}/{operator}") for _ in range(outputs or 1)]
        if any(isinstance(x, Wire) for a in attributes.values() for x in _spread(a)):
            raise NotImplementedError
        self.nodes.append(helper.make_node(operator, names, results, results[0], **attributes))
        wires = [Wire(self, name, dtype or like) for name in results]
        return wires if outputs else wires[0]

    def _name_of(self, x: Any, like: torch.dtype) -> str:
        if x is None:
            return ""
        if isinstance(x, list | tuple | range):
            return self.cast(list(x), torch.int64).name
        return x.name if isinstance(x, Wire) else self.cast(x, like).name

    def constant(self, tensor: Tensor, name: str) -> Wire:
        self.tensors[name := self.fresh(name)] = tensor
        return Wire(self, name, tensor.dtype, tuple(tensor.shape))

    def cast(self, x: Any, dtype: torch.dtype | None = None) -> Wire:
        dtype = dtype or self.dtype
        if isinstance(x, Wire):
            if x.dtype is dtype:
                return x
            result = self("Cast", x, to=DTYPES[dtype], dtype=dtype)
            result.shape = x.shape
            return result
        if isinstance(x, list) and any(isinstance(item, Wire) for item in x):
            return self("Concat", *(self._as_vector(item, dtype) for item in x), axis=0)
        if (key := (repr(x), dtype)) not in self._literals:
            is_float = any(isinstance(item, float) for item in _spread(x))
            tensor = torch.tensor(x, dtype=torch.float64 if is_float else None, device="cpu")
            self._literals[key] = self.constant(tensor.to(dtype), "literal").name
        name = self._literals[key]
        return Wire(self, name, dtype, tuple(self.tensors[name].shape))

    def _as_vector(self, item: Any, dtype: torch.dtype) -> Wire:
        if isinstance(item, Wire):
            return self("Unsqueeze", self.cast(item, dtype), [0])
        return self.cast([item], dtype)

    def binary(self, operator: str, a: Any, b: Any, dtype: Any = None) -> Wire:
        common = self._common(a, b)
        if common is torch.bool and operator != "Equal":
            common = torch.int32  # ONNX has no arithmetic on bools.
        return self(operator, self.cast(a, common), self.cast(b, common), dtype=dtype)

    def _common(self, *operands: Any) -> torch.dtype:
        dtypes = [x.dtype for x in operands if isinstance(x, Wire)] or [self.dtype]
        common = functools.reduce(torch.promote_types, dtypes)
        if not common.is_floating_point and any(isinstance(x, float) for x in operands):
            return self.dtype if self.dtype.is_floating_point else torch.float64
        has_integer = any(type(x) is int for x in operands)
        return torch.int64 if common is torch.bool and has_integer else common

    # Sizes

    def size(self, x: Wire, dim: int) -> Any:
        if x.shape is not None and x.shape[dim] is not None:
            return x.shape[dim]
        result = self("Gather", self("Shape", x, dtype=torch.int64), dim)
        result.shape = ()
        return result

    def sizes(self, x: Wire) -> list[Any]:
        return [self.size(x, dim) for dim in range(x.ndim)]

    def reshape(self, x: Wire, shape: Sequence[Any]) -> Wire:
        has_zero = any(type(size) is int and size == 0 for size in shape)
        return self("Reshape", x, list(shape), allowzero=int(has_zero))

    def filled(self, shape: Any, value: Any) -> Wire:
        return self("Expand", self.cast(value), shape)

    def count(self, length: Any) -> Wire:
        return self("Range", *(self.cast(bound, torch.int64) for bound in (0, length, 1)))

    def insist(self, condition: Wire, message: str) -> None:
        """ONNX cannot raise, but a lookup out of range fails, and the error names its node."""
        failures = self("ReduceSum", (~condition.to(torch.bool)).to(torch.int64), keepdims=0)
        self.tokens.append(self("Gather", [0], failures))
        self.nodes[-1].name = self.fresh(message)

    # Functions of scalars

    abs, sqrt, exp, log = map(_unary, ("Abs", "Sqrt", "Exp", "Log"))
    tanh, sigmoid, erf, sin, cos = map(_unary, ("Tanh", "Sigmoid", "Erf", "Sin", "Cos"))
    floor, ceil, round = map(_rounding, ("Floor", "Ceil", "Round"))

    def full(self, shape: Sequence[int], number: Any, dtype: torch.dtype | None = None) -> Wire:
        scalar = self.cast(number, dtype)
        return self.filled(list(shape), scalar) if shape else scalar

    def trunc(self, x: Wire) -> Wire:
        return self.where(x < 0, self.ceil(x), self.floor(x))

    def expm1(self, x: Wire) -> Wire:
        return self.where(self.abs(x) < self._small(x), x + x * x * (x / 6 + 0.5), self.exp(x) - 1)

    def log1p(self, x: Wire) -> Wire:
        return self.where(self.abs(x) < self._small(x), x + x * x * (x / 3 - 0.5), self.log(x + 1))

    def _small(self, x: Wire) -> float:
        """Below this, three terms of a series are closer than a sum with 1 is."""
        return torch.finfo(x.dtype).eps ** 0.25

    def maximum(self, a: Any, b: Any) -> Wire:
        return self.binary("Max", a, b)

    def minimum(self, a: Any, b: Any) -> Wire:
        return self.binary("Min", a, b)

    def where(self, condition: Any, then: Any, otherwise: Any) -> Wire:
        dtype = self._common(then, otherwise)
        # ONNX Runtime selects among no narrower integers.
        wide = dtype if dtype.is_floating_point or dtype.itemsize >= 4 else torch.int32
        branches = self.cast(then, wide), self.cast(otherwise, wide)
        return self("Where", self.cast(condition, torch.bool), *branches, dtype=wide).to(dtype)

    def library(self, name: str, *operands: Any) -> Wire:
        raise NotImplementedError


def _spread(item: Any) -> Sequence[Any]:
    return item if isinstance(item, list | tuple) else [item]

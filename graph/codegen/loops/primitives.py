"""The pointwise primitives that formulas come down to, with what each costs."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from eagertrace.graph.codegen.llvm import elementary
from eagertrace.graph.codegen.llvm.values import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    I8,
    I32,
    I64,
    U8,
    Register,
    Type,
)

TYPES: dict[torch.dtype, Type] = {
    torch.float32: F32,
    torch.float64: F64,
    torch.bfloat16: BF16,
    torch.float16: F16,
    torch.int64: I64,
    torch.int32: I32,
    torch.bool: BOOL,
    torch.uint8: U8,  # These two are only for ops on codes.
    torch.int8: I8,
}
HALVES = (torch.bfloat16, torch.float16)  # They are for storage: all arithmetic is in float32.
BY_LANE = 400  # The cost of calling the C library once for each lane of a vector.


class Primitive(NamedTuple):
    emit: Callable[..., Register]
    kinds: str  # The kinds of element that it takes.
    cost: int = 1  # Roughly, in vector instructions.


def _intrinsic(name: str, cost: int = 1) -> Primitive:
    return Primitive(lambda x, *rest: x.builder.intrinsic(name, x, *rest), "float", cost)


def _method(name: str) -> Callable[..., Register]:
    return lambda x, *rest: getattr(x.builder, name)(x, *rest)


_ANY, _NUMBERS, _BITS = "float int bool", "float int", "int bool"
_APPROXIMATED = ("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos")
_FROM_C = ("pow", "fmod", "log2", "tan", "atan", "atan2")

PRIMITIVES = {
    "add": Primitive(operator.add, _NUMBERS),
    "sub": Primitive(operator.sub, _NUMBERS),
    "mul": Primitive(operator.mul, _NUMBERS),
    "fma": Primitive(_method("fma"), "float"),
    "div": Primitive(operator.truediv, "float", 8),
    "neg": Primitive(operator.neg, _NUMBERS),
    "abs": Primitive(operator.abs, _NUMBERS),
    "and": Primitive(operator.and_, _BITS),
    "or": Primitive(operator.or_, _BITS),
    "xor": Primitive(operator.xor, _BITS),
    "invert": Primitive(operator.invert, _BITS),
    **{name: Primitive(getattr(operator, name), _ANY) for name in ("lt", "le", "eq", "ne")},
    "where": Primitive(_method("select"), _ANY),
    "minimum": Primitive(_method("minimum"), _ANY, 3),
    "maximum": Primitive(_method("maximum"), _ANY, 3),
    "sqrt": _intrinsic("sqrt", 12),
    "round": _intrinsic("rint"),  # Where that takes a call, not every C library has `roundeven`.
    **{name: _intrinsic(name) for name in ("floor", "ceil", "trunc", "copysign")},
    **{name: Primitive(getattr(elementary, name), "float", 30) for name in _APPROXIMATED},
    **{name: Primitive(partial(elementary.per_lane, name), "float", BY_LANE) for name in _FROM_C},
}


def widened(dtype: torch.dtype) -> torch.dtype:
    """What an element is once it has been loaded."""
    return torch.float32 if dtype in HALVES else dtype


def cost(primitive: str, dtype: torch.dtype) -> int:
    if primitive == "erf" and dtype is torch.float64:
        return BY_LANE
    if primitive == "cast" and dtype is torch.bfloat16:
        return 6
    return PRIMITIVES[primitive].cost if primitive in PRIMITIVES else 1

"""Pointwise arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from eagertrace.ops.formula import Array, Math, clip, larger, smaller
from eagertrace.ops.onnx import Onnx, Wire, is_number
from eagertrace.ops.registry import POINTWISE, Args, Number, Operand, aten, op
from eagertrace.ops.samples import binary, call, floats, positives, unary


def _is_exactly(value: Any, number: float) -> bool:
    """Tells 0.0 from -0.0, which `==` does not."""
    return type(value) in (int, float) and str(float(value)) == str(number)


def _unless_other_matters(number: float) -> Callable[[Args], Any]:
    def neutral(args: Args) -> Any:
        plain = args.get("alpha", 1) == 1 and args.get("rounding_mode") is None
        return args["input"] if plain and _is_exactly(args["other"], number) else None

    return neutral


def _divides_integers(args: Args) -> bool:
    operands = args["input"], args["other"]
    floating = any(
        isinstance(x, float) or getattr(getattr(x, "dtype", None), "is_floating_point", False)
        for x in operands
    )
    return not floating and args.get("rounding_mode", "floor") is not None


# Adding 0.0 is not neutral: it turns -0.0 into 0.0.
@op(POINTWISE, "add.Tensor", samples=binary(), neutral=_unless_other_matters(-0.0))
def add(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """Add `alpha * other` to `input`."""
    return torch.add(input, other) if alpha == 1 else torch.add(input, other, alpha=alpha)


@add.scalar
def _(math: Math, a: Array, b: Array, alpha: Number) -> Array:
    return a + b if _is_exactly(alpha, 1.0) else math.fma(b, alpha, a)


@add.stands_for("add.Scalar")
def _(input: Any, other: Number, alpha: Number) -> Args:
    return add.bind(input, other, alpha=alpha)


@op(POINTWISE, "sub.Tensor", samples=binary(), neutral=_unless_other_matters(0.0))
def sub(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """Subtract `alpha * other` from `input`."""
    return torch.sub(input, other) if alpha == 1 else torch.sub(input, other, alpha=alpha)


@sub.scalar
def _(math: Math, a: Array, b: Array, alpha: Number) -> Array:
    return a - b if _is_exactly(alpha, 1.0) else math.fma(b, -alpha, a)


@sub.stands_for("sub.Scalar")
def _(input: Any, other: Number, alpha: Number) -> Args:
    return sub.bind(input, other, alpha=alpha)


@sub.stands_for("rsub.Scalar", "rsub.Tensor")
def _(input: Any, other: Any, alpha: Number) -> Args:
    return sub.bind(other, input, alpha=alpha)


@op(
    POINTWISE,
    "mul.Tensor mul.Scalar",
    samples=binary(),
    neutral=_unless_other_matters(1.0),
    unrounded=("other",),
    formula=lambda math, a, b: a * b,
)
def mul(input: Operand, other: Operand) -> Tensor:
    """Multiply element by element."""
    return torch.mul(input, other)


@op(
    POINTWISE,
    "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode",
    samples=binary(),
    may_raise=_divides_integers,
    neutral=_unless_other_matters(1.0),
    unrounded=("other",),
)
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """Divide element by element, rounding by "floor" or "trunc" if asked."""
    return torch.div(input, other, rounding_mode=rounding_mode)  # type: ignore[arg-type]


@div.scalar
def _(math: Math, a: Array, b: Array, rounding_mode: str | None) -> Array:
    return a / b if rounding_mode is None else NotImplemented


@div.exports
def _(onnx: Onnx, a: Wire, b: Wire, rounding_mode: str | None) -> Wire:
    a, b = onnx.cast(a), onnx.cast(b, onnx.dtype)
    if rounding_mode == "floor":
        return a // b
    return onnx.trunc((a / b).to(a.dtype)) if rounding_mode == "trunc" else a / b


@op(
    POINTWISE,
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor",
    samples=binary(),
    may_raise=_divides_integers,
)
def remainder(input: Operand, other: Operand) -> Tensor:
    """The remainder of floor division, with the sign of `other`."""
    return torch.remainder(input, other)  # type: ignore[arg-type]


@remainder.scalar
def _(math: Math, a: Array, b: Array) -> Array:
    rest = math.library("fmod", a, b)
    return math.where((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


remainder.exports(lambda onnx, a, b: a % b)


@op(
    POINTWISE,
    "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar",
    samples=lambda: [*binary()(), *unary(2)(), *unary(3.0)(), *unary(0.5)(), *unary(-1)()],
)
def pow(input: Operand, exponent: Operand) -> Tensor:
    """Raise each element to a power."""
    return torch.pow(input, exponent)  # type: ignore[arg-type]


@pow.scalar
def _(math: Math, x: Array, exponent: Array) -> Array:
    if not isinstance(exponent, int | float):
        return math.library("pow", x, exponent)
    match exponent:
        case 0:
            return 1
        case 1:
            return x
        case 2:
            return x * x
        case 3:
            return x * x * x
        case 4:
            square = x * x
            return square * square
        case 0.5:
            return math.sqrt(x)
        case -0.5:
            return 1 / math.sqrt(x)
        case -1:
            return 1 / x
        case -2:
            return 1 / (x * x)
    return math.library("pow", x, exponent)


@pow.exports
def _(onnx: Onnx, x: Wire, exponent: Wire) -> Any:
    if onnx.dtype.is_floating_point:
        is_root = is_number(exponent, 0.5) or is_number(exponent, -0.5)  # They differ at -inf.
        return NotImplemented if is_root else onnx("Pow", onnx.cast(x), onnx.cast(exponent))
    if isinstance(exponent, int) and 0 <= exponent <= 4:
        return NotImplemented
    # Runtimes take integers through float64. So square and multiply, from the highest bit down.
    x, exponent = (onnx.cast(each, torch.int64) for each in (x, exponent))
    bits = exponent.unsqueeze(-1) & onnx.cast([1 << bit for bit in range(62, -1, -1)], torch.int64)
    factors = onnx.where(bits != 0, x.unsqueeze(-1), 1)
    ones = onnx.expand(onnx.cast(1, torch.int64), onnx.sizes(factors)[:-1])
    power, _ = onnx.scan(lambda state, factor: state * state * factor, ones, factors, -1)
    return onnx.where((exponent < 0) & (onnx.abs(x) != 1), 0, power)


@op(POINTWISE, "maximum", samples=binary(numbers=False), formula=larger)
def maximum(input: Tensor, other: Tensor) -> Tensor:
    """The larger of each pair of elements; NaN if either is."""
    return torch.maximum(input, other)


@op(POINTWISE, "minimum", samples=binary(numbers=False), formula=smaller)
def minimum(input: Tensor, other: Tensor) -> Tensor:
    """The smaller of each pair of elements; NaN if either is."""
    return torch.minimum(input, other)


maximum.exports("Max")
minimum.exports("Min")


@op(
    POINTWISE,
    "clamp clamp.Tensor clamp_min clamp_min.Tensor",
    clips=lambda args: (args["min"], args["max"]),
    samples=lambda: [*unary(-0.5, 1.0)(), *unary(0.1)(), call(floats(9), floats(9), floats(9))],
)
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Limit each element to a range."""
    return torch.clamp(input, min, max)  # type: ignore[arg-type, misc]


@clamp.scalar
def _(math: Math, x: Array, low: Array, high: Array) -> Array:
    return clip(math, x, low, high)


@clamp.exports
def _(onnx: Onnx, x: Wire, low: Any, high: Any) -> Wire:
    # Where Clip lacks a bound, it takes the largest finite number for that.
    if all(type(bound) in (int, float) and bound == bound for bound in (low, high)):
        return onnx("Clip", x, low, high)
    x = x if low is None else onnx.maximum(x, low)
    return x if high is None else onnx.minimum(x, high)


@clamp.stands_for("clamp_max", "clamp_max.Tensor")
def _(input: Any, high: Any) -> Args:
    return clamp.bind(input, None, high)


@op(
    POINTWISE,
    "lerp.Scalar lerp.Tensor",
    samples=lambda: [call(floats(3, 19), floats(19), w) for w in (0.1, 0.9, floats(19))],
    unrounded=("weight",),
)
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """Move from `input` towards `end` by the fraction `weight`."""
    return torch.lerp(input, end, weight)


@lerp.scalar
def _(math: Math, start: Array, end: Array, weight: Array) -> Array:
    """Measuring from the nearer end makes both ends exact."""
    weight = math.full(getattr(weight, "shape", ()), weight, start.dtype)
    is_near = math.abs(weight) < 0.5
    share, base = math.where(is_near, weight, weight - 1), math.where(is_near, start, end)
    return math.fma(share, end - start, base)


@op(
    POINTWISE,
    "addcmul",
    samples=lambda: [call(floats(3, 19), floats(19), positives(3, 1), value=0.3)],
    formula=lambda math, x, a, b, value: math.fma(a * value, b, x),
)
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """Compute `input + value * tensor1 * tensor2`."""
    return torch.addcmul(input, tensor1, tensor2, value=value)


@op(
    POINTWISE,
    "addcdiv",
    samples=lambda: [call(floats(3, 19), floats(19), positives(3, 1), value=0.3)],
    formula=lambda math, x, a, b, value: x + a * value / b,
)
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """Compute `input + value * tensor1 / tensor2`."""
    return torch.addcdiv(input, tensor1, tensor2, value=value)


@op(POINTWISE, "neg", samples=unary(), formula=lambda math, x: -x)
def neg(input: Tensor) -> Tensor:
    """Negate each element."""
    return torch.neg(input)


@op(POINTWISE, "abs", samples=unary(), formula=lambda math, x: math.abs(x))
def abs(input: Tensor) -> Tensor:
    """The absolute value of each element."""
    return torch.abs(input)


@aten(POINTWISE, "sgn")
def _sign(math: Math, x: Array) -> Array:
    return math.where(x > 0, 1, math.where(x < 0, -1, 0))


@op(POINTWISE, "sign", samples=unary(), formula=_sign)
def sign(input: Tensor) -> Tensor:
    """-1, 0 or 1 by the sign of each element; 0 for NaN."""
    return torch.sign(input)


@op(POINTWISE, "reciprocal", samples=unary(), formula=lambda math, x: 1 / x)
def reciprocal(input: Tensor) -> Tensor:
    """One divided by each element."""
    return torch.reciprocal(input)


@op(POINTWISE, "floor", samples=unary(), formula=lambda math, x: math.floor(x))
def floor(input: Tensor) -> Tensor:
    """Round each element down."""
    return torch.floor(input)


@op(POINTWISE, "ceil", samples=unary(), formula=lambda math, x: math.ceil(x))
def ceil(input: Tensor) -> Tensor:
    """Round each element up."""
    return torch.ceil(input)


@op(POINTWISE, "trunc", samples=unary(), formula=lambda math, x: math.trunc(x))
def trunc(input: Tensor) -> Tensor:
    """Round each element towards zero."""
    return torch.trunc(input)


@op(POINTWISE, "round", samples=unary(), formula=lambda math, x: math.round(x))
def round(input: Tensor) -> Tensor:
    """Round each element to the nearest integer, ties to even."""
    return torch.round(input)

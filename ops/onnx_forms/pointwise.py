"""Less common functions of single elements."""

from __future__ import annotations

import math
from typing import Any

import torch

from eagertrace.ops.elementary import is_negative
from eagertrace.ops.onnx import Form, Onnx, Wire, aten_exports, has_any


def _promoting(overloads: str, operands: int = 1) -> Any:
    """The form's leading operands arrive as wires, in the dtype that the op computes in."""

    def declare(form: Form) -> Form:
        @aten_exports(overloads)
        def _(onnx: Onnx, *args: Any) -> Wire:
            promoted = (onnx.cast(x).to(onnx.dtype) for x in args[:operands])
            return form(onnx, *promoted, *args[operands:])

        return form

    return declare


for _name in ("asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh"):
    _promoting(_name)(lambda onnx, x, name=_name: onnx(name.title(), x))
_promoting("log10")(lambda onnx, x: onnx.log(x) / math.log(10))
_promoting("exp2")(lambda onnx, x: onnx("Pow", 2, x))
_promoting("ldexp.Tensor", 2)(lambda onnx, x, power: x * onnx("Pow", 2, power))
_promoting("deg2rad")(lambda onnx, x: x * (math.pi / 180))
_promoting("rad2deg")(lambda onnx, x: x * (180 / math.pi))
_promoting("frac")(lambda onnx, x: x - onnx.trunc(x))
_promoting("angle")(lambda onnx, x: onnx.where(x != x, x, onnx.where(x < 0, math.pi, 0)))
_promoting("sinc")(lambda onnx, x: onnx.where(x == 0, 1, onnx.sin(x * math.pi) / (x * math.pi)))
_promoting("floor_divide", 2)(lambda onnx, a, b: a // b)
_promoting("fmod.Tensor fmod.Scalar", 2)(lambda onnx, a, b: onnx.fmod(a, b))
_promoting("fmax", 2)(lambda onnx, a, b: onnx.where((a >= b) | (b != b), a, b))
_promoting("fmin", 2)(lambda onnx, a, b: onnx.where((a <= b) | (b != b), a, b))
_promoting("heaviside", 2)(lambda onnx, x, middle: onnx.where(x == 0, middle, x > 0))
_promoting("copysign.Tensor copysign.Scalar", 2)(
    lambda onnx, x, sign: onnx.abs(x) * onnx.where(is_negative(sign), -1, 1)
)
_promoting("hardshrink")(lambda onnx, x, bound: onnx.where(onnx.abs(x) <= bound, 0, x))
_promoting("softshrink")(lambda onnx, x, bound: x - onnx.minimum(onnx.maximum(x, -bound), bound))
_promoting("celu")(lambda onnx, x, alpha: onnx.where(x > 0, x, onnx.expm1(x / alpha) * alpha))
_promoting("special_xlog1py", 2)(
    lambda onnx, x, y: onnx.where((x == 0) & (y == y), 0, x * onnx.log1p(y))
)
_promoting("special_entr")(
    lambda onnx, x: onnx.where(x < 0, -math.inf, onnx.where(x == 0, 0, -x * onnx.log(x)))
)
aten_exports("signbit")(lambda onnx, x: is_negative(x.to(torch.float64)))
aten_exports("isposinf")(lambda onnx, x: x.to(torch.float64) == math.inf)
aten_exports("isneginf")(lambda onnx, x: x.to(torch.float64) == -math.inf)
aten_exports("fill.Scalar fill.Tensor")(lambda onnx, x, value: onnx.filled(onnx.sizes(x), value))


@_promoting("round.decimals")
def _(onnx: Onnx, x: Wire, decimals: int) -> Wire:
    power = 10.0 ** abs(decimals)
    return onnx.round(x * power) / power if decimals >= 0 else onnx.round(x / power) * power


@_promoting("logit")
def _(onnx: Onnx, x: Wire, eps: float | None) -> Wire:
    if eps is not None and eps >= 0:
        x = onnx.where(x < eps, eps, onnx.where(x > 1 - eps, 1 - eps, x))
    return onnx.log(x / (1 - x))


@_promoting("hypot", 2)
def _(onnx: Onnx, a: Wire, b: Wire) -> Wire:
    """The squares might overflow, and the ratio cannot."""
    a, b = onnx.abs(a), onnx.abs(b)
    larger = onnx.maximum(a, b)
    ratio = onnx.where(larger == 0, 0, onnx.minimum(a, b) / larger)
    is_infinite = (a == math.inf) | (b == math.inf)
    return onnx.where(is_infinite, math.inf, larger * onnx.sqrt(1 + ratio * ratio))


@_promoting("logaddexp", 2)
def log_of_sum(onnx: Onnx, a: Wire, b: Wire, log_base: float = 1.0) -> Wire:
    gap = onnx.where(a == b, 0, onnx.abs(a - b))  # Equal infinities have no difference.
    return onnx.maximum(a, b) + onnx.log1p(onnx.exp(-gap * log_base)) / log_base


_promoting("logaddexp2", 2)(lambda onnx, a, b: log_of_sum(onnx, a, b, math.log(2)))


# The complement of erf, whose tail a difference from 1 would lose

_TAIL = 1.5


def _scaled_tail(x: Wire) -> Wire:
    """`exp(x * x) * erfc(x)` by Laplace's continued fraction, to float32's precision from _TAIL."""
    rest = x
    for term in range(24, 0, -1):
        rest = x + term / 2 / rest
    return 1 / math.sqrt(math.pi) / rest


@_promoting("erfc")
def _erfc(onnx: Onnx, x: Wire) -> Wire:
    return onnx.where(x > _TAIL, _scaled_tail(x) * onnx.exp(-x * x), 1 - onnx.erf(x))


@_promoting("special_erfcx")
def _(onnx: Onnx, x: Wire) -> Wire:
    return onnx.where(x > _TAIL, _scaled_tail(x), (1 - onnx.erf(x)) * onnx.exp(x * x))


@_promoting("special_log_ndtr")
def _(onnx: Onnx, x: Wire) -> Wire:
    t = x * math.sqrt(0.5)
    return onnx.where(
        t < -_TAIL, onnx.log(_scaled_tail(-t) / 2) - t * t, onnx.log1p(_erfc(onnx, t) / -2)
    )


# Integers


def _shifted(onnx: Onnx, x: Wire, places: Wire, is_left: bool) -> Wire:
    """ONNX shifts only unsigned numbers, so this multiplies or divides."""
    bits = torch.iinfo(x.dtype).bits
    is_beyond, powers = (places < 0) | (places >= bits), [1 << each for each in range(33)]
    places = onnx.where(is_beyond, bits, places).to(torch.int64)
    result = x.to(torch.int64)
    for part in places / 2, places - places / 2:  # 2**63 is no int64.
        factor = onnx("Gather", powers, part)
        result = result * factor if is_left else result // factor
    return result


for _side in "left", "right":
    _promoting(
        f"__{_side[0]}shift__.Tensor __{_side[0]}shift__.Scalar bitwise_{_side}_shift.Tensor "
        f"bitwise_{_side}_shift.Tensor_Scalar bitwise_{_side}_shift.Scalar_Tensor",
        2,
    )(lambda onnx, x, places, is_left=_side == "left": _shifted(onnx, x, places, is_left))


@aten_exports("isin.Tensor_Tensor")
def _(onnx: Onnx, x: Wire, members: Wire, assume_unique: bool, invert: bool) -> Wire:
    return has_any(onnx, x.unsqueeze(-1) == members.flatten(), -1) ^ invert


aten_exports("isin.Tensor_Scalar")(lambda onnx, x, member, _, invert: (x == member) ^ invert)

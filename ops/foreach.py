"""Formulas for torch's foreach ops, which clipping, averaging and other optimizers are made of."""

from __future__ import annotations

import functools
from typing import Any

from eagertrace.ops import arithmetic, elementary
from eagertrace.ops.formula import Array, Math
from eagertrace.ops.registry import OTHER, Op, aten

# By the name of a foreach op: what it does to each tensor, and its overloads.
_FAMILIES = {
    "add": (arithmetic.add, ".Scalar .List .Tensor .ScalarList"),
    "sub": (arithmetic.sub, ".Scalar .List .ScalarList"),
    "mul": (arithmetic.mul, ".Scalar .List .Tensor .ScalarList"),
    "div": (arithmetic.div, ".Scalar .List .Tensor .ScalarList"),
    "lerp": (arithmetic.lerp, ".Scalar .List .ScalarList"),
    "addcmul": (arithmetic.addcmul, ".Scalar .ScalarList"),
    "addcdiv": (arithmetic.addcdiv, ".Scalar .ScalarList"),
    "maximum": (arithmetic.maximum, ".Scalar .List"),
    "minimum": (arithmetic.minimum, ".Scalar .List"),
    "clamp_min": (arithmetic.maximum, ".Scalar .List"),
    "clamp_max": (arithmetic.minimum, ".Scalar .List"),
    "neg": (arithmetic.neg, ""),
    "abs": (arithmetic.abs, ""),
    "sign": (arithmetic.sign, ""),
    "reciprocal": (arithmetic.reciprocal, ""),
    "sqrt": (elementary.sqrt, ""),
    "rsqrt": (elementary.rsqrt, ""),
}


def _each(op: Op, in_place: bool, math: Math, tensors: list[Array], *args: Any) -> Any:
    assert op.formula is not None
    defaults = list(op.defaults.values())[1 + len(args) :]
    results = []
    for n, x in enumerate(tensors):
        others = [arg[n] if isinstance(arg, list | tuple) else arg for arg in args]
        dtypes = {getattr(other, "stored", x.stored) for other in others}
        if not x.dtype.is_floating_point or dtypes - {x.stored}:
            return NotImplemented
        if x.stored is not x.dtype and others and not hasattr(others[0], "stored"):
            return NotImplemented  # Some of these round a number to half precision, and some don't.
        math.dtype, math.shape = x.dtype, x.shape
        results.append(op.formula(math, x, *others, *defaults))
        if in_place:
            math.write(x, results[-1])
    return None if in_place else tuple(results)


for _name, (_op, _overloads) in _FAMILIES.items():
    for _suffix in ("", "_"):
        _names = " ".join(f"_foreach_{_name}{_suffix}{each}" for each in _overloads.split(" "))
        aten(OTHER, _names)(functools.partial(_each, _op, bool(_suffix)))


@aten(OTHER, "_foreach_copy_ _foreach_zero_")
def _(math: Math, targets: list[Array], sources: Any = None, non_blocking: bool = False) -> None:
    for n, target in enumerate(targets):
        math.write(target, 0 if sources is None else sources[n])

"""Reductions, scans and orderings."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from eagertrace.ops.formula import Array, Math, centre
from eagertrace.ops.onnx import Form, Onnx, Wire, aten_exports, listed
from eagertrace.ops.registry import (
    OTHER,
    REDUCTION,
    aten,
    op,
)
from eagertrace.ops.samples import (
    bools,
    call,
    floats,
    reducing,
)

Dims = int | list[int] | tuple[int, ...] | None


@op(REDUCTION, "sum sum.dim_IntList", samples=reducing)
def sum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    """Add up the elements along `dim`, or all of them."""
    return torch.sum(input, dim, keepdim, dtype=dtype)


@sum.scalar
def _(math: Math, x: Array, dim: Dims, keepdim: bool, dtype: Any) -> Array:
    return x.to(math.dtype).sum(dim) if math.dtype is not torch.bool else NotImplemented


def _reduce(onnx: Onnx, operator: str, x: Wire, dim: Dims = None, keepdim: bool = False) -> Wire:
    dims = listed(dim) if dim is not None and x.shape != () else []
    x = onnx.cast(x, torch.int32) if x.dtype is torch.bool else x
    return onnx(f"Reduce{operator}", x, dims or None, keepdims=int(keepdim))


def _reducing(operator: str) -> Form:
    return lambda onnx, x, *options: _reduce(onnx, operator, onnx.cast(x), *options[:2])


sum.exports(_reducing("Sum"))


@op(
    REDUCTION,
    "mean mean.dim",
    by_rows=lambda args: ["input"] * (args["keepdim"] and args["dim"] in (-1, [-1], (-1,))),
    samples=reducing,
)
def mean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    """Average the elements along `dim`, or all of them."""
    return torch.mean(input, dim, keepdim, dtype=dtype)


@mean.scalar
def _(math: Math, x: Array, dim: Dims, keepdim: bool, dtype: Any) -> Array:
    return x.to(math.dtype).mean(dim)


mean.exports(_reducing("Mean"))


@op(REDUCTION, "amax", samples=reducing, formula=lambda math, x, dim, keepdim: x.amax(dim))
def amax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The largest element along `dim`, or of all; NaN if there is one."""
    return torch.amax(input, () if dim is None else dim, keepdim)


amax.exports(_reducing("Max"))


@op(REDUCTION, "amin", samples=reducing, formula=lambda math, x, dim, keepdim: x.amin(dim))
def amin(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The smallest element along `dim`, or of all; NaN if there is one."""
    return torch.amin(input, () if dim is None else dim, keepdim)


amin.exports(_reducing("Min"))


aten(REDUCTION, "max")(lambda math, x: x.amax())
aten(REDUCTION, "min")(lambda math, x: x.amin())


def _with_position(math: Math, x: Array, dim: int | None, largest: bool) -> tuple[Array, Array]:
    """The extreme along `dim`, and where it first occurs. A NaN is extreme both ways."""
    if dim is None or not x.ndim:
        x, dim = x.reshape([-1]), 0
    extreme = x.amax(dim) if largest else x.amin(dim)
    is_extreme = (x == extreme) | (x != x)
    positions = math.positions(x.shape, dim)
    first = math.where(is_extreme, positions, x.shape[dim]).amin(dim)
    if x.dtype.is_floating_point:  # Of 0.0 and -0.0, it has to be the one in that place.
        extreme = math.where(positions == first, x, -torch.inf).amax(dim)
    return extreme, first


aten(OTHER, "max.dim")(lambda math, x, dim, keepdim: _with_position(math, x, dim, True))
aten(OTHER, "min.dim")(lambda math, x, dim, keepdim: _with_position(math, x, dim, False))


@op(REDUCTION, "argmax", samples=lambda: [call(floats(3, 37), 1), call(floats(4, 5))])
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The position of the first largest element along `dim`, or in the flattened tensor."""
    return torch.argmax(input, dim, keepdim)


@op(REDUCTION, "argmin", samples=lambda: [call(floats(3, 37), 1), call(floats(4, 5))])
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The position of the first smallest element along `dim`, or in the flattened tensor."""
    return torch.argmin(input, dim, keepdim)


argmax.scalar(lambda math, x, dim, keepdim: _with_position(math, x, dim, True)[1])
argmin.scalar(lambda math, x, dim, keepdim: _with_position(math, x, dim, False)[1])


def _position(onnx: Onnx, operator: str, x: Wire, dim: int | None, keepdim: bool) -> Wire:
    x = onnx.cast(x, torch.int32) if x.dtype is torch.bool else x
    if dim is not None and x.ndim:
        return onnx(f"Arg{operator}", x, axis=dim, keepdims=int(keepdim), dtype=torch.int64)
    found = onnx(f"Arg{operator}", onnx.reshape(x, [-1]), dtype=torch.int64)
    return onnx.reshape(found, [1] * len(onnx.shape))


def _extreme(operator: str) -> Form:
    return lambda onnx, *args: (_reduce(onnx, operator, *args), _position(onnx, operator, *args))


argmax.exports(lambda onnx, *args: _position(onnx, "Max", *args))
argmin.exports(lambda onnx, *args: _position(onnx, "Min", *args))
aten_exports("max _is_any_true")(_reducing("Max"))
aten_exports("min _is_all_true")(_reducing("Min"))
aten_exports("max.dim")(_extreme("Max"))
aten_exports("min.dim")(_extreme("Min"))


@op(REDUCTION, "all all.dim all.dims", samples=lambda: [call(bools(9, 2), 1), call(bools(3))])
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether every element along `dim`, or of all, is true."""
    return torch.all(input, dim, keepdim)


@op(REDUCTION, "any any.dim any.dims", samples=lambda: [call(bools(9, 2), 1), call(bools(3))])
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether some element along `dim`, or of all, is true."""
    return torch.any(input, dim, keepdim)


# For these two alone, an empty list of dimensions means none of them.
@all.scalar
def _(math: Math, x: Array, dim: Dims, keepdim: bool) -> Array:
    return x if dim in ([], ()) else x.to(torch.bool).amin(dim)


@any.scalar
def _(math: Math, x: Array, dim: Dims, keepdim: bool) -> Array:
    return x if dim in ([], ()) else x.to(torch.bool).amax(dim)


def _testing(operator: str) -> Form:
    def form(onnx: Onnx, x: Wire, dim: Dims, keepdim: bool) -> Wire:
        x = onnx.cast(x, torch.bool)
        return x if dim in ([], ()) else _reduce(onnx, operator, x, dim, keepdim)

    return form


all.exports(_testing("Min"))
any.exports(_testing("Max"))


aten(REDUCTION, "_is_all_true")(lambda math, x: x.amin())
aten(REDUCTION, "_is_any_true")(lambda math, x: x.amax())


@op(
    REDUCTION,
    "var.correction",
    samples=lambda: [call(floats(3, 37), 1), call(floats(4, 5), correction=0)],
)
def var(input: Tensor, dim: Dims = None, *, correction: float = 1, keepdim: bool = False) -> Tensor:
    """The variance along `dim`, or of all elements."""
    return torch.var(input, dim, correction=correction, keepdim=keepdim)


@op(
    REDUCTION,
    "std.correction",
    samples=lambda: [call(floats(3, 37), 1), call(floats(4, 5), correction=0)],
)
def std(input: Tensor, dim: Dims = None, *, correction: float = 1, keepdim: bool = False) -> Tensor:
    """The standard deviation along `dim`, or of all elements."""
    return torch.std(input, dim, correction=correction, keepdim=keepdim)


@var.scalar
def _variance(math: Math, x: Array, dim: Dims, correction: float, keepdim: bool) -> Array:
    if x.size(dim) <= correction:
        return NotImplemented  # Torch warns.
    deviation = x - centre(math, x, dim)
    return (deviation * deviation).sum(dim) / (x.size(dim) - correction)


@std.scalar
def _(math: Math, x: Array, *options: Any) -> Array:
    variance = _variance(math, x, *options)
    return variance if variance is NotImplemented else math.sqrt(variance)


@var.exports
def _export_variance(onnx: Onnx, x: Wire, dim: Dims, correction: Any, keepdim: bool) -> Wire:
    deviation = x - _reduce(onnx, "Mean", x, dim, True)
    total = _reduce(onnx, "Sum", deviation * deviation, dim, keepdim)
    count = onnx("Size", x, dtype=torch.int64) / onnx("Size", total, dtype=torch.int64)
    return total / (onnx.cast(count) - (1 if correction is None else correction))


std.exports(lambda onnx, *args: onnx.sqrt(_export_variance(onnx, *args)))


@aten_exports("var_mean.correction")
def _(onnx: Onnx, x: Wire, dim: Dims, correction: Any, keepdim: bool) -> tuple[Wire, Wire]:
    return _export_variance(onnx, x, dim, correction, keepdim), _reduce(
        onnx, "Mean", x, dim, keepdim
    )


@op(REDUCTION, "logsumexp", samples=lambda: [call(floats(3, 37), 1)])
def logsumexp(input: Tensor, dim: int | list[int], keepdim: bool = False) -> Tensor:
    """`log(sum(exp(x)))` along `dim`, without overflow."""
    return torch.logsumexp(input, dim, keepdim)


@logsumexp.scalar
def _(math: Math, x: Array, dim: Dims, keepdim: bool) -> Array:
    x = x.to(math.dtype)
    largest = x.amax(dim)
    shift = math.where(math.abs(largest) == torch.inf, 0, largest)
    return math.log(math.exp(x - shift).sum(dim)) + shift


logsumexp.exports(_reducing("LogSumExp"))


@op(
    REDUCTION, "linalg_vector_norm", samples=lambda: [call(floats(3, 37)), call(floats(4, 5), 1, 0)]
)
def vector_norm(input: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The `ord`-norm along `dim`, or of all elements."""
    return torch.linalg.vector_norm(input, ord, dim, keepdim)


@vector_norm.scalar
def _norm(math: Math, x: Array, ord: float, dim: Dims = None, keepdim: bool = False) -> Array:
    if ord == 1 or (ord == 2 and x.size(dim) == 1):
        return math.abs(x).sum(dim)
    if ord == 2:
        return math.sqrt((x * x).sum(dim))
    return math.abs(x).amax(dim) if ord == torch.inf else NotImplemented


@vector_norm.exports
def _(onnx: Onnx, x: Wire, ord: float, dim: Dims, keepdim: bool) -> Wire:
    if ord == 0:
        return _reduce(onnx, "Sum", onnx.cast(x != 0), dim, keepdim)
    if operator := {1: "L1", 2: "L2", torch.inf: "Max", -torch.inf: "Min"}.get(ord):
        return _reduce(onnx, operator, onnx.abs(x), dim, keepdim)
    return onnx("Pow", _reduce(onnx, "Sum", onnx("Pow", onnx.abs(x), ord), dim, keepdim), 1 / ord)


@aten(OTHER, "_foreach_norm.Scalar")
def _(math: Math, tensors: list[Array], ord: float, dtype: Any) -> Any:
    """Gradient clipping measures by this."""
    if dtype is not None or ord not in (1, 2, torch.inf):
        return NotImplemented
    return tuple(_norm(math, x, ord) for x in tensors)


aten(OTHER, "dot")(lambda math, a, b: (a * b).sum())
aten(OTHER, "mv")(lambda math, matrix, vector: (matrix * vector).sum(1))


@op(REDUCTION, "prod prod.dim_int", samples=lambda: [call(floats(3, 7), 1), call(floats(4))])
def prod(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Multiply the elements along `dim`, or all of them."""
    return torch.prod(input) if dim is None else torch.prod(input, dim, keepdim)


prod.exports(_reducing("Prod"))


@op(OTHER, "cumsum", samples=lambda: [call(floats(3, 7), 1), call(bools(9), 0)])
def cumsum(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """Running totals along `dim`."""
    return torch.cumsum(input, dim, dtype=dtype)


@cumsum.scalar
def _(math: Math, x: Array, dim: int, dtype: Any) -> Array:
    is_plain = x.ndim and math.dtype is not torch.bool
    return math.cumsum(x.to(math.dtype), dim) if is_plain else NotImplemented


@cumsum.exports
def _(onnx: Onnx, x: Wire, dim: int, dtype: Any) -> Wire:
    return onnx("CumSum", onnx.cast(x), onnx.cast(dim, torch.int64)) if x.ndim else x


@op(OTHER, "sort", samples=lambda: [call(floats(3, 7))])
def sort(input: Tensor, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    """The sorted values along `dim`, and where each came from."""
    return torch.sort(input, dim, descending)


@op(OTHER, "topk", samples=lambda: [call(floats(3, 7), 2)])
def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    """The `k` largest values along `dim`, and where each came from."""
    return torch.topk(input, k, dim, largest, sorted)


@topk.exports
def _export_top(onnx: Onnx, x: Wire, k: Any, dim: int, largest: bool, *_: Any) -> list[Wire]:
    values, positions = onnx("TopK", x, [k], axis=dim, largest=int(largest), outputs=2)
    positions.dtype = torch.int64
    return [values, positions]


@sort.exports
def _export_sort(onnx: Onnx, x: Wire, dim: int, descending: bool) -> list[Wire]:
    return _export_top(onnx, x, onnx.size(x, dim), dim, descending)


aten_exports("sort.stable")(lambda onnx, x, stable, *rest: _export_sort(onnx, x, *rest))

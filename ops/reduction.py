"""Reductions, scans and orderings."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from eagertrace.ops.formula import Array, Math, centre
from eagertrace.ops.onnx import (
    Form,
    Onnx,
    Wire,
    aten_exports,
    count_along,
    dims_of,
    has_any,
    reduced,
)
from eagertrace.ops.registry import OTHER, REDUCTION, aten, op
from eagertrace.ops.samples import bools, call, floats, reducing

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


def _reducing(operator: str) -> Form:
    return lambda onnx, x, *options: reduced(onnx, operator, onnx.cast(x), *options[:2])


@sum.exports
def _(onnx: Onnx, x: Wire, dim: Dims, keepdim: bool, dtype: Any) -> Wire:
    if onnx.dtype.is_floating_point:
        return onnx.cast(x).sum(dim, keepdim)
    whole = onnx.cast(x).to(torch.int64)
    if x.dtype.itemsize < 8:
        return whole.sum(dim, keepdim)
    # ONNX Runtime adds integers in float64, which is exact for halves of their bits.
    return (whole // 2**32).sum(dim, keepdim) * 2**32 + (whole % 2**32).sum(dim, keepdim)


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
    if dim is None:
        return onnx.reshape(_position(onnx, operator, x.flatten(), 0, False), onnx.shape)
    found = onnx(f"Arg{operator}", x, axis=dim, keepdims=int(keepdim))
    if not x.dtype.is_floating_point:
        return found
    is_nan = onnx("IsNaN", x)
    first_nan = _position(onnx, "Max", is_nan, dim, keepdim)
    return onnx.where(has_any(onnx, is_nan, dim, keepdim), first_nan, found)


def _extreme(operator: str) -> Form:
    return lambda onnx, *args: (reduced(onnx, operator, *args), _position(onnx, operator, *args))


argmax.exports(lambda onnx, *args: _position(onnx, "Max", *args))
argmin.exports(lambda onnx, *args: _position(onnx, "Min", *args))
aten_exports("max")(_reducing("Max"))
aten_exports("min")(_reducing("Min"))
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


@any.exports
def _export_any(onnx: Onnx, x: Wire, dim: Dims, keepdim: bool) -> Wire:
    x = x.to(torch.bool)
    return x if dim in ([], ()) else has_any(onnx, x, dim, keepdim)


all.exports(lambda onnx, x, *options: ~_export_any(onnx, ~x.to(torch.bool), *options))
aten_exports("_is_any_true")(has_any)
aten_exports("_is_all_true")(lambda onnx, x: ~has_any(onnx, ~x))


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
def exported_variance(onnx: Onnx, x: Wire, dim: Dims, correction: Any, keepdim: bool) -> Wire:
    rough = x - x.mean(dim, True)
    deviation = rough - rough.mean(dim, True)  # Of equal elements, however large, it is 0.
    freedom = count_along(onnx, x, dim) - (1 if correction is None else correction)
    return (deviation * deviation).sum(dim, keepdim) / onnx.maximum(freedom, 0)


std.exports(lambda onnx, *args: onnx.sqrt(exported_variance(onnx, *args)))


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


@logsumexp.exports
def _(onnx: Onnx, x: Wire, dim: Dims, keepdim: bool) -> Wire:
    x = onnx.cast(x)
    largest = reduced(onnx, "Max", x, dim, True)
    shift = onnx.where(onnx.abs(largest) == torch.inf, 0, largest)
    result = onnx.log(onnx.exp(x - shift).sum(dim, True)) + shift
    return result if keepdim else result.squeeze(*dims_of(x, dim))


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
def exported_norm(onnx: Onnx, x: Wire, ord: float, dim: Dims, keepdim: bool) -> Wire:
    if ord == 0:
        return onnx.cast(x != 0, onnx.dtype).sum(dim, keepdim)
    if operator := {1: "Sum", 2: "L2", torch.inf: "Max", -torch.inf: "Min"}.get(ord):
        return reduced(onnx, operator, onnx.abs(x), dim, keepdim)
    return onnx("Pow", onnx("Pow", onnx.abs(x), ord).sum(dim, keepdim), 1 / ord)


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


@prod.exports
@aten_exports("prod.dim_int")
def _product(onnx: Onnx, x: Wire, dim: int | None, keepdim: bool, *_: Any) -> Wire:
    x = onnx.cast(x)
    if x.dtype.is_floating_point:
        return reduced(onnx, "Prod", x, dim, keepdim)
    # ONNX Runtime would multiply integers in float64.
    x, dim = (x.flatten(), 0) if dim is None else (x, dim)
    ones = onnx.filled(onnx.sizes(x.movedim(dim, 0))[1:], 1)
    total, _ = onnx.scan(lambda state, item: state * item, ones, x, dim)
    return total.unsqueeze(dim) if keepdim else total


aten_exports("prod")(lambda onnx, x, dtype: _product(onnx, x, None, False))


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
    return onnx("CumSum", onnx.cast(x), onnx.cast(dim, torch.int64))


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
def exported_top(onnx: Onnx, x: Wire, k: Any, dim: int, largest: bool, *_: Any) -> list[Wire]:
    """ONNX does not say where NaN goes. So it is made infinite, and infinity the next below."""
    keys = x
    if x.dtype.is_floating_point:
        keys = onnx.minimum(x.to(torch.float64), torch.finfo(torch.float64).max)
        keys = onnx.where(x != x, torch.inf, keys)
    _, positions = onnx("TopK", keys, [k], axis=dim, largest=int(largest), outputs=2)
    return [onnx("GatherElements", x, positions, axis=dim), positions]


@sort.exports
def _export_sort(onnx: Onnx, x: Wire, dim: int, descending: bool) -> list[Wire]:
    return exported_top(onnx, x, onnx.size(x, dim), dim, descending)


aten_exports("sort.stable")(lambda onnx, x, stable, *rest: _export_sort(onnx, x, *rest))

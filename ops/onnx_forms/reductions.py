"""Less common reductions, scans, orderings and distances."""

from __future__ import annotations

import math
from typing import Any

import torch

from eagertrace.ops.onnx import Form, Onnx, Wire, along, aten_exports, reduced
from eagertrace.ops.onnx_forms.pointwise import log_of_sum
from eagertrace.ops.reduction import exported_norm, exported_top, exported_variance


@aten_exports("aminmax")
def _(onnx: Onnx, x: Wire, dim: int | None, keepdim: bool) -> list[Wire]:
    return [reduced(onnx, operator, x, dim, keepdim) for operator in ("Min", "Max")]


@aten_exports("var_mean.correction")
def _moments(onnx: Onnx, x: Wire, dim: Any, correction: Any, keepdim: bool) -> tuple[Wire, Wire]:
    return exported_variance(onnx, x, dim, correction, keepdim), x.mean(dim, keepdim)


@aten_exports("std_mean.correction")
def _(onnx: Onnx, *args: Any) -> tuple[Wire, Wire]:
    variance, mean = _moments(onnx, *args)
    return onnx.sqrt(variance), mean


@aten_exports("nansum")
def _(onnx: Onnx, x: Wire, dim: Any, keepdim: bool, dtype: Any) -> Wire:
    return onnx.cast(onnx.where(x != x, False, x)).sum(dim, keepdim)


aten_exports("count_nonzero count_nonzero.dim_IntList")(
    lambda onnx, x, dim: (x != 0).to(torch.int64).sum(dim)
)


# Norms and distances


@aten_exports(
    "linalg_vector_norm norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype",
)
def _(onnx: Onnx, x: Wire, ord: Any, dim: Any = None, keepdim: bool = False, *_: Any) -> Wire:
    return exported_norm(onnx, onnx.cast(x), 2 if ord is None else ord, dim, keepdim)


aten_exports("dist")(lambda onnx, a, b, ord: exported_norm(onnx, a - b, ord, None, False))


@aten_exports("_cdist_forward")
def _(onnx: Onnx, a: Wire, b: Wire, ord: float, *_: Any) -> Wire:
    gaps = a.unsqueeze(-2) - b.unsqueeze(-3)
    if ord == math.inf:
        gaps = onnx.where(gaps != gaps, 0, gaps)  # This maximum of torch's skips NaN.
    return _distance(onnx, gaps, ord)


def _distance(onnx: Onnx, gaps: Wire, ord: float) -> Wire:
    if ord == 0:  # Unlike a norm, it keeps NaN.
        return onnx.minimum(onnx.ceil(onnx.abs(gaps)), 1).sum(-1)
    return exported_norm(onnx, gaps, ord, -1, False)


@aten_exports("_euclidean_dist")
def _(onnx: Onnx, a: Wire, b: Wire) -> Wire:
    """By a matrix product, as torch does for many points."""
    a, b = a.to(onnx.dtype), b.to(onnx.dtype).movedim(-1, -2)
    squares = (a * a).sum(-1, True) + (b * b).sum(-2, True) - 2 * onnx("MatMul", a, b)
    return onnx.sqrt(onnx.maximum(squares, 0))


@aten_exports("_pdist_forward")
def _(onnx: Onnx, x: Wire, ord: float) -> Wire:
    rows = onnx.count(onnx.size(x, 0))
    is_pair = along(rows, 0, 2) < rows
    return onnx("Compress", _distance(onnx, x.unsqueeze(1) - x, ord).flatten(), is_pair.flatten())


def _norm_of_slices(onnx: Onnx, x: Wire, ord: float, dim: int) -> Wire:
    others = [each for each in range(x.ndim) if each != dim % x.ndim]
    return exported_norm(onnx, x, ord, others, True) if others else onnx.abs(x)


@aten_exports("renorm")
def _(onnx: Onnx, x: Wire, ord: float, dim: int, most: float) -> Wire:
    norm = _norm_of_slices(onnx, x, ord, dim)
    return x * onnx.where(norm > most, most / (norm + 1e-7), 1)


@aten_exports("_weight_norm_interface")
def _(onnx: Onnx, direction: Wire, length: Wire, dim: int) -> tuple[Wire, Wire]:
    norm = _norm_of_slices(onnx, direction, 2, dim)
    return direction * (length / norm), norm


# Scans


def _running(step: Form, first: float) -> Form:
    """Torch keeps the running result in 64 bits."""

    def form(onnx: Onnx, x: Wire, dim: int, *_: Any) -> Wire:
        x = onnx.cast(x)
        x = x.to(torch.float64 if x.dtype.is_floating_point else torch.int64)
        start = onnx.expand(onnx.cast(first, x.dtype), onnx.sizes(x.movedim(dim, 0))[1:])
        return onnx.scan(lambda state, item: step(onnx, state, item), start, x, dim)[1]

    return form


aten_exports("cumprod")(_running(lambda onnx, a, b: a * b, 1))
aten_exports("logcumsumexp _logcumsumexp")(_running(log_of_sum, -math.inf))


def _running_extreme(pick: str) -> Form:
    """Of equal elements the last one counts."""

    def form(onnx: Onnx, x: Wire, dim: int) -> tuple[Wire, Wire]:
        def running(operator: str, y: Wire) -> Wire:
            first = onnx("Gather", y, onnx.cast(0, torch.int64), axis=dim)
            return onnx.scan(lambda a, b: onnx(operator, a, b), first, y, dim)[1]

        extremes = running(pick, x.to(onnx.dtype))
        positions = along(onnx.count(onnx.size(x, dim)), dim, x.ndim)
        return extremes, running("Max", onnx.where((x == extremes) | (x != x), positions, 0))

    return form


aten_exports("cummax")(_running_extreme("Max"))
aten_exports("cummin")(_running_extreme("Min"))


# Orderings


def _at_rank(onnx: Onnx, x: Wire, rank: Any, dim: int, keepdim: bool) -> list[Wire]:
    """The element that would be at this position in sorted order, and where it is."""
    shape = [1 if each == dim % x.ndim else size for each, size in enumerate(onnx.sizes(x))]
    index = onnx.expand(onnx.cast(rank, torch.int64), shape)
    in_order = exported_top(onnx, x, onnx.size(x, dim), dim, False)
    found = [onnx("GatherElements", each, index, axis=dim) for each in in_order]
    return found if keepdim else [each.squeeze(dim) for each in found]


aten_exports("kthvalue")(lambda onnx, x, k, *where: _at_rank(onnx, x, k - 1, *where))


def _median(skips_nan: bool) -> Form:
    """NaN is sorted last."""

    def form(onnx: Onnx, x: Wire, dim: int | None = None, keepdim: bool = False) -> list[Wire]:
        x, dim = (x.flatten(), 0) if dim is None else (x, dim)
        size, numbers = onnx.size(x, dim), (x == x).to(torch.int64).sum(dim, True)
        middle = onnx.maximum(numbers - 1, 0) / 2
        rank = middle if skips_nan else onnx.where(numbers < size, numbers, middle)
        return _at_rank(onnx, x, rank, dim, keepdim)

    return form


aten_exports("median median.dim")(_median(False))
aten_exports("nanmedian nanmedian.dim")(_median(True))

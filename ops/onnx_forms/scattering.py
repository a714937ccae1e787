"""Less common ways to look up and to place elements by index."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from eagertrace.ops.indexing import exported_index, exported_scatter
from eagertrace.ops.onnx import Onnx, Wire, along, aten_exports, sliced
from eagertrace.ops.onnx_forms.rearranging import replaced

aten_exports("_unsafe_index.Tensor")(exported_index)
aten_exports("take")(lambda onnx, x, index: onnx("Gather", x.flatten(), index))


@aten_exports("index_put _unsafe_index_put _index_put_impl_")
def _(onnx: Onnx, x: Wire, indices: Sequence[Any], values: Wire, adds: bool, *_: Any) -> Wire:
    first = indices[0]
    is_masked = len(indices) == 1 and first.dtype in (torch.bool, torch.uint8)
    if is_masked and not values.ndim and not adds:
        return onnx.where(first.unsqueeze(*range(first.ndim, x.ndim)), onnx.cast(values), x)
    reduction = "add" if adds else "none"
    return replaced(onnx, x, values, lambda y: exported_index(onnx, y, indices), reduction)


@aten_exports("put")
def _(onnx: Onnx, x: Wire, index: Wire, values: Wire, adds: bool) -> Wire:
    flat = (each.flatten() for each in (x, index, values))
    result = onnx("ScatterElements", *flat, reduction="add" if adds else "none")
    return onnx.reshape(result, onnx.sizes(x))


@aten_exports("masked_scatter")
def _(onnx: Onnx, x: Wire, mask: Wire, source: Wire) -> Wire:
    shape = onnx("Shape", onnx("Expand", x, onnx("Shape", mask)))
    flags = onnx("Expand", mask, shape).flatten().to(torch.int64)
    taken = onnx("CumSum", flags, onnx.cast(0, torch.int64), exclusive=1) * flags
    spare = onnx("Concat", source.flatten(), onnx.filled([1], 0), axis=0)  # It may have no element.
    return onnx.where(mask, onnx("Reshape", onnx("Gather", spare, taken), shape, allowzero=1), x)


_REDUCTIONS = {"sum": "add", "add": "add", "mean": "add", "prod": "mul", "multiply": "mul"}
_REDUCTIONS |= {"amax": "max", "amin": "min"}


@aten_exports("scatter_reduce.two scatter.reduce scatter.value_reduce")
def _reduced_into(
    onnx: Onnx, x: Wire, dim: int, index: Wire, source: Any, how: str, includes_x: bool = True
) -> Wire:
    reduction, is_float = _REDUCTIONS[how], x.dtype.is_floating_point
    if not includes_x:
        # Any one of the elements that arrive is neutral to their extreme.
        neutral = {"add": 0, "mul": 1}.get(reduction, source)
        x = exported_scatter(onnx, x, dim, index, neutral)
    result = exported_scatter(onnx, x, dim, index, source, reduction)
    if how == "mean":
        counts = onnx.expand(onnx.cast(int(includes_x), torch.int64), onnx.sizes(x))
        counts = onnx.maximum(exported_scatter(onnx, counts, dim, index, 1, "add"), 1)
        return result / counts if is_float else result // counts
    if reduction in ("max", "min") and is_float:  # Runtimes may skip a NaN.
        poison = (onnx.where(each != each, each, 0) for each in (x, source))
        return result + exported_scatter(onnx, next(poison), dim, index, next(poison), "add")
    return result


def _lined_up(onnx: Onnx, index: Wire, dim: int, source: Wire) -> Wire:
    """The positions of whole slices, as a position for each of their elements."""
    return onnx.expand(along(index.flatten(), dim, source.ndim), onnx.sizes(source))


@aten_exports("index_reduce")
def _(onnx: Onnx, x: Wire, dim: int, index: Wire, source: Wire, *how: Any) -> Wire:
    return _reduced_into(onnx, x, dim, _lined_up(onnx, index, dim, source), source, *how)


@aten_exports("index_copy")
def _(onnx: Onnx, x: Wire, dim: int, index: Wire, source: Wire) -> Wire:
    return exported_scatter(onnx, x, dim, _lined_up(onnx, index, dim, source), source)


@aten_exports("index_fill.int_Scalar index_fill.int_Tensor")
def _(onnx: Onnx, x: Wire, dim: int, index: Wire, value: Any) -> Wire:
    nowhere = onnx.expand(onnx.cast(0, torch.int32), [onnx.size(x, dim)])
    is_filled = exported_scatter(onnx, nowhere, 0, index.flatten(), 1)
    return onnx.where(along(is_filled, dim, x.ndim), onnx.cast(value), x)


@aten_exports("max_unpool2d max_unpool3d")
def _(onnx: Onnx, x: Wire, index: Wire, size: Sequence[Any], *_: Any) -> Wire:
    images = onnx.sizes(x)[: -len(size)]
    x, index = (onnx.reshape(each, [math.prod(images), -1]) for each in (x, index))
    blank = onnx.filled([math.prod(images), math.prod(size)], 0)
    return onnx.reshape(onnx("ScatterElements", blank, index, x, axis=1), [*images, *size])


def _rank_among(onnx: Onnx, x: Wire, bounds: Wire, right: bool) -> Wire:
    """How many bounds are below each element. It compares with all, so their order is no matter."""
    x = x.unsqueeze(-1)
    return (~(x < bounds if right else x <= bounds)).to(torch.int64).sum(-1)


aten_exports("bucketize.Tensor")(
    lambda onnx, x, bounds, narrow, right: _rank_among(onnx, x, bounds, right)
)


@aten_exports("searchsorted.Tensor")
def _(onnx: Onnx, bounds: Wire, x: Wire, narrow: bool, right: bool, side: Any, sorter: Any) -> Wire:
    bounds = bounds if bounds.ndim == 1 else bounds.unsqueeze(-2)
    return _rank_among(onnx, x, bounds, right or side == "right")


@aten_exports("_embedding_bag _embedding_bag_forward_only")
def _(onnx: Onnx, weight: Wire, ids: Wire, starts: Wire, *options: Any) -> Wire:
    """Rows that do not count go to a spare bag."""
    _, mode, _, factors, has_end, padding = options
    count = onnx.size(starts, 0) - has_end
    bags = _rank_among(onnx, onnx.count(onnx.size(ids, 0)), starts, True) - 1
    bags = onnx.where(ids == padding, count, bags)
    rows = onnx("Gather", weight, ids)
    rows = rows if factors is None else rows * factors.unsqueeze(1)
    blank, how = onnx.filled([count + 1, onnx.size(weight, 1)], 0), ("sum", "mean", "amax")[mode]
    result = _reduced_into(onnx, blank, 0, _lined_up(onnx, bags, 0, rows), rows, how, False)
    return sliced(onnx, result, 0, 0, -1)


@aten_exports("histc")
def _(onnx: Onnx, x: Wire, bins: int, low: float, high: float) -> Any:
    if low == high:
        return NotImplemented  # The range would come from the data.
    x = x.flatten().to(onnx.dtype)
    counts = (x >= low) & (x <= high)
    found = onnx.where(counts, (x - low) * bins / (high - low), 0).to(torch.int64)
    totals = onnx.expand(onnx.cast(0, torch.int64), [bins])
    return exported_scatter(onnx, totals, 0, onnx.minimum(found, bins - 1), counts, "add")

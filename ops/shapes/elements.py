"""Shape rules of ops that make, combine, reduce, rearrange and look up elements."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from eagertrace.ops.shapes.common import (
    Layout,
    Shape,
    alike,
    broadcast,
    fits,
    replaced,
    require,
    shape_rule,
    wrapped,
)
from eagertrace.ops.shapes.views import slice_bounds
from eagertrace.ops.variables.expressions import hint, varies


def pointwise(*args: Any) -> Shape:
    """The rule of every op that is tagged as pointwise."""
    return broadcast(*(x.shape for x in args if hasattr(x, "strides")))


shape_rule("where.self masked_fill.Scalar masked_fill.Tensor floor_divide hardswish")(pointwise)


@shape_rule("""
    _to_copy clone empty_like zeros_like ones_like full_like rand_like randn_like bernoulli
    bernoulli_.float uniform_ normal_ exponential_ zero_ fill_.Scalar fill_.Tensor fill.Scalar flip
    tril triu tril_ triu_ isin.Tensor_Tensor
""")
def _(x: Layout, *options: Any) -> Shape:
    return x.shape


@shape_rule("cumsum cumprod _softmax _log_softmax _safe_softmax")
def _(x: Layout, dim: int, *options: Any) -> Shape:
    wrapped(dim, x)
    return x.shape


@shape_rule("roll")
def _(x: Layout, shifts: Sequence[Any], dims: Sequence[int]) -> Shape:
    return x.shape


@shape_rule("copy_")
def _(x: Layout, source: Layout, non_blocking: bool) -> Shape:
    fits(source if hasattr(source, "strides") else None, x.shape)
    return x.shape


@shape_rule("zeros ones full empty.memory_format rand randn")
def _(size: Sequence[Any], *options: Any) -> Shape:
    return tuple(size)


@shape_rule("new_zeros new_ones new_full new_empty randint")
def _(first: Any, size: Sequence[Any], *options: Any) -> Shape:
    return tuple(size)


@shape_rule("empty_strided")
def _strided(size: Sequence[Any], stride: Sequence[Any], *options: Any) -> Shape:
    """A fresh tensor is taken to have no gaps."""
    span = 1
    for dim in sorted(range(len(size)), key=lambda dim: hint(stride[dim])):
        require(size[dim] == 1 or stride[dim] == span)
        span *= size[dim]
    return tuple(size)


shape_rule("new_empty_strided")(lambda x, *options: _strided(*options))


@shape_rule("scalar_tensor _local_scalar_dense")
def _(*args: Any) -> Shape:
    require(not hasattr(args[0], "strides") or math.prod(args[0].shape) == 1)
    return ()


@shape_rule("randperm")
def _(count: Any, *options: Any) -> Shape:
    return (count,)


@shape_rule("eye")
def _(count: Any, *options: Any) -> Shape:
    return count, count


@shape_rule("eye.m")
def _(rows: Any, columns: Any, *options: Any) -> Shape:
    return rows, columns


@shape_rule("arange.start_step")
def _arange(start: Any, end: Any, step: Any, *options: Any) -> Shape:
    require(type(step) is int, type(hint(start)) is int, type(hint(end)) is int)
    span = end - start if step > 0 else start - end
    require(span >= 0)
    return ((span + abs(step) - 1) // abs(step),)


shape_rule("linspace")(lambda start, end, steps, *options: (steps,))
shape_rule("arange")(lambda end, *options: _arange(0, end, 1))
shape_rule("arange.start")(lambda start, end, *options: _arange(start, end, 1))


def _reduced(x: Layout, dims: Any = None, keeps: bool = False) -> Shape:
    listed = dims if isinstance(dims, list | tuple) else [] if dims is None else [dims]
    gone = {wrapped(dim, x) for dim in listed} or set(range(len(x.shape)))
    if keeps:
        return tuple(1 if dim in gone else size for dim, size in enumerate(x.shape))
    return tuple(size for dim, size in enumerate(x.shape) if dim not in gone)


shape_rule("sum mean prod max min all any _is_all_true _is_any_true")(lambda x, *options: ())


@shape_rule("""
    sum.dim_IntList mean.dim prod.dim_int amax amin argmax argmin all.dim all.dims any.dim any.dims
    logsumexp
""")
def _(x: Layout, dims: Any, keeps: bool, *options: Any) -> Shape:
    return _reduced(x, dims, keeps)


@shape_rule("max.dim min.dim aminmax")
def _(x: Layout, dim: int | None, keeps: bool) -> list[Shape]:
    return [_reduced(x, dim, keeps)] * 2


@shape_rule("var.correction std.correction")
def _(x: Layout, dims: Any, correction: Any, keeps: bool) -> Shape:
    shape = _reduced(x, dims, keeps)
    require(not varies(correction))
    require(math.prod(x.shape) > (1 if correction is None else correction) * math.prod(shape))
    return shape


@shape_rule("linalg_vector_norm")
def _(x: Layout, order: Any, dims: Any, keeps: bool, dtype: Any) -> Shape:
    require(not varies(order))
    return _reduced(x, dims, keeps)


@shape_rule("sort")
def _(x: Layout, *options: Any) -> list[Shape]:
    return [x.shape] * 2


@shape_rule("topk")
def _(x: Layout, count: Any, dim: int, *options: Any) -> list[Shape]:
    require(len(x.shape) > 0 and 0 <= count <= x.shape[dim])
    return [replaced(x.shape, wrapped(dim, x), count)] * 2


@shape_rule("multinomial")
def _(x: Layout, count: Any, replacement: bool, generator: Any) -> Shape:
    return (*x.shape[:-1], count)


@shape_rule("cat")
def _(tensors: Sequence[Layout], dim: int) -> Shape:
    pieces = [x for x in tensors if tuple(x.shape) != (0,)] or tensors
    dim = wrapped(dim, pieces[0])
    alike(*(replaced(x.shape, dim) for x in pieces))
    return replaced(pieces[0].shape, dim, sum(x.shape[dim] for x in pieces))


@shape_rule("stack")
def _(tensors: Sequence[Layout], dim: int) -> Shape:
    shape, dim = alike(*(x.shape for x in tensors)), wrapped(dim, tensors[0], 1)
    return (*shape[:dim], len(tensors), *shape[dim:])


@shape_rule("repeat")
def _(x: Layout, repeats: Sequence[Any]) -> Shape:
    shape = (1,) * (len(repeats) - len(x.shape)) + tuple(x.shape)
    return tuple(size * count for size, count in zip(shape, repeats))


@shape_rule("constant_pad_nd")
def _padded(x: Layout, pad: Sequence[Any], value: Any = 0) -> Shape:
    shape = list(x.shape)
    for back, (before, after) in enumerate(zip(pad[::2], pad[1::2]), 1):
        # Each side either adds or cuts, and cuts no more than there is.
        cut = (before if before < 0 else 0) + (after if after < 0 else 0)
        require(shape[-back] + cut >= 0)
        shape[-back] += before + after
    return tuple(shape)


@shape_rule("reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d")
def _(x: Layout, pad: Sequence[Any]) -> Shape:
    require(*(0 <= each < x.shape[-1 - at // 2] for at, each in enumerate(pad)))
    return _padded(x, pad)


@shape_rule("select_backward")
def _(grad: Layout, size: Sequence[Any], dim: int, index: Any) -> Shape:
    require(0 <= (index + size[dim] if index < 0 else index) < size[dim])
    alike(grad.shape, replaced(size, dim % len(size)))
    return tuple(size)


@shape_rule("slice_backward")
def _(grad: Layout, size: Sequence[Any], *where: Any) -> Shape:
    dim, start, end, step = where
    first, last = slice_bounds(size[dim], start, end)
    alike(grad.shape, replaced(size, dim % len(size), (last - first - 1) // int(step) + 1))
    return tuple(size)


@shape_rule("embedding")
def _(weight: Layout, indices: Layout, *options: Any) -> Shape:
    return (*indices.shape, weight.shape[1])


@shape_rule("embedding_dense_backward")
def _(grad: Layout, indices: Layout, rows: Any, *options: Any) -> Shape:
    alike(grad.shape[:-1], indices.shape)
    return rows, grad.shape[-1]


@shape_rule("index_select")
def _index_selected(x: Layout, dim: int, index: Layout) -> Shape:
    require(len(x.shape) > 0)
    return replaced(x.shape, wrapped(dim, x), math.prod(index.shape))


@shape_rule("index_add index_copy")
def _(x: Layout, dim: int, index: Layout, source: Layout, *options: Any) -> Shape:
    alike(source.shape, _index_selected(x, dim, index))
    return x.shape


@shape_rule("gather")
def _gathered(x: Layout, dim: int, index: Layout, *options: Any) -> Shape:
    dim = wrapped(dim, x)
    pairs = zip(replaced(index.shape, dim), replaced(x.shape, dim))
    require(*(used <= size for used, size in pairs))
    return index.shape


@shape_rule("scatter.src scatter.value scatter_add")
def _(x: Layout, dim: int, index: Layout, source: Any) -> Shape:
    _gathered(x, dim, index)
    require(*(used <= size for used, size in zip(index.shape, getattr(source, "shape", ()))))
    return x.shape


@shape_rule("index.Tensor")
def _indexed(x: Layout, indices: Sequence[Layout | None]) -> Shape:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    require(all(index.dtype in (torch.int64, torch.int32) for index in given.values()))
    picked, first = broadcast(*(index.shape for index in given.values())), min(given)
    rest = [size for dim, size in enumerate(x.shape) if dim not in given]
    at = first if max(given) - first + 1 == len(given) else 0
    return (*rest[:at], *picked, *rest[at:])


@shape_rule("index_put _index_put_impl_")
def _(x: Layout, indices: Sequence[Layout | None], values: Layout, *options: Any) -> Shape:
    fits(values, _indexed(x, indices))
    return x.shape

"""Ops that look up or place elements by position. Most raise on an index out of range."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from eagertrace.ops.formula import Array, Math, along
from eagertrace.ops.onnx import END, Onnx, Wire, aten_exports, is_number
from eagertrace.ops.registry import OTHER, Args, Number, Operand, aten, op
from eagertrace.ops.samples import call, floats, integers, positives


@op(
    OTHER,
    "index_select",
    samples=lambda: [call(floats(5, 19), 0, integers(5, 7)), call(floats(3, 5), 1, integers(5, 2))],
    may_raise=True,
)
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """Take the listed positions along `dim`."""
    return torch.index_select(input, dim, index)


@index_select.scalar
def _(math: Math, x: Array, dim: int, index: Array) -> Array:
    return math.take(x, {dim: along(index, dim, x.ndim)}) if x.ndim else NotImplemented


index_select.exports(lambda onnx, x, dim, index: onnx("Gather", x, index.flatten(), axis=dim))


@op(OTHER, samples=lambda: [call(floats(3, 5), 1, integers(5, 3, 2))], may_raise=True)
def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """Take, for each element of `index`, the position that it names along `dim`."""
    return torch.gather(input, dim, index)


@gather.scalar
def _(math: Math, x: Array, dim: int, index: Array) -> Array:
    if not x.ndim or x.ndim != index.ndim:
        return NotImplemented
    for other, size in enumerate(index.shape):
        x = x if other == dim % x.ndim else x.narrow(other, 0, size)
    return math.take(x, {dim: index})


@gather.stands_for("gather")
def _(input: Any, dim: int, index: Any, sparse_grad: bool) -> Args | None:
    return None if sparse_grad else gather.bind(input, dim, index)


@gather.exports
@aten_exports("gather")
def _(onnx: Onnx, x: Wire, dim: int, index: Wire, *_: Any) -> Wire:
    if 0 in index.shape:  # Torch lets such an index have any rank.
        return onnx.filled(onnx.sizes(index), 0)
    index = index if index.ndim else index.unsqueeze(0)
    x = _cut_to(onnx, x, index, [each for each in range(x.ndim) if each != dim % x.ndim])
    found = onnx("GatherElements", x, index, axis=dim)
    return found if onnx.shape else found.squeeze(0)


def _cut_to(onnx: Onnx, x: Wire, index: Wire, dims: Iterable[int]) -> Wire:
    """Torch lets an index be smaller than the tensors that it goes with."""
    dims = [dim for dim in dims if x.shape[dim] is None or x.shape[dim] != index.shape[dim]]
    ends = [onnx.size(index, dim) for dim in dims]
    return onnx("Slice", x, [0] * len(dims), ends, dims) if dims else x


@op(OTHER, samples=lambda: [call(integers(9, 2, 3), floats(9, 19))], may_raise=True)
def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """Look up rows of `weight`. The row `padding_idx` gets no gradient."""
    return torch.embedding(weight, input, -1 if padding_idx is None else padding_idx % len(weight))


@embedding.scalar
def _(math: Math, ids: Array, weight: Array, padding_idx: int | None) -> Array:
    rows, width = weight.shape
    table = weight.reshape([rows, *[1] * ids.ndim, width])
    return math.take(table, {0: ids.reshape([1, *ids.shape, 1])})


@embedding.stands_for("embedding")
def _(weight: Any, indices: Any, padding_idx: int, by_frequency: bool, sparse: bool) -> Args | None:
    if by_frequency or sparse:
        return None
    return embedding.bind(indices, weight, None if padding_idx < 0 else padding_idx)


embedding.exports(lambda onnx, ids, weight, padding_idx: onnx("Gather", weight, ids))
aten_exports("embedding")(lambda onnx, weight, ids, *_: onnx("Gather", weight, ids))


def _has_mask(args: Args) -> bool:
    integer = (torch.int64, torch.int32)
    return any(index is not None and index.dtype not in integer for index in args["indices"])


@op(
    OTHER,
    "index.Tensor",
    samples=lambda: [
        call(floats(4, 5), [None, integers(5, 3)]),
        call(floats(4, 5), [integers(4, 2, 1), integers(5, 3)]),
    ],
    may_raise=True,
    data_shaped=_has_mask,
)
def index(input: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """Index with tensors, one to a dimension; None leaves a dimension whole."""
    return torch.ops.aten.index.Tensor(input, indices)


def _indexed(math: Math, x: Array, indices: Sequence[Array | None]) -> tuple[Array, Any] | None:
    """Advanced indexing by integers, as the arguments of `take` and `put`."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given or any(index.dtype is torch.bool for index in given.values()):
        return None
    # The indices' own dimensions replace those that they index if these are adjacent, else lead.
    before = min(given) if max(given) - min(given) < len(given) else 0
    rank = max(index.ndim for index in given.values())
    table = x.permute([*given, *(dim for dim in range(x.ndim) if dim not in given)])
    after = x.ndim - len(given) - before
    for _ in range(rank):
        table = table.unsqueeze(len(given) + before)
    wrapped = {}
    for position, (dim, index) in enumerate(given.items()):
        index = index.reshape(
            [*[1] * (table.ndim - index.ndim - after), *index.shape, *[1] * after]
        )
        wrapped[position] = math.where(index < 0, index.to(torch.int64) + x.shape[dim], index)
    return table, wrapped


@index.scalar
def _(math: Math, x: Array, indices: Sequence[Array | None]) -> Array:
    found = _indexed(math, x, indices)
    return NotImplemented if found is None else math.take(*found)


def _without_masks(onnx: Onnx, indices: Sequence[Wire | None]) -> list[Wire | None]:
    """A mask stands for the coordinates of its true elements."""
    found: list[Wire | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            found.append(index)
            continue
        coordinates = onnx("NonZero", index.to(torch.bool))
        found += [onnx("Gather", coordinates, dim) for dim in range(index.ndim)]
    return found


@index.exports
def exported_index(onnx: Onnx, x: Wire, indices: Sequence[Wire | None]) -> Wire:
    """Several dimensions are merged into one, which a single index then serves."""
    given = {dim: at for dim, at in enumerate(_without_masks(onnx, indices)) if at is not None}
    first = min(given)
    if len(given) == 1:
        return onnx("Gather", x, given[first], axis=first)
    position: Any = 0
    for dim, index in given.items():
        size = onnx.size(x, dim)
        # An index out of range has to stay so, and not reach into the next row.
        is_valid = (index >= -size) & (index < size) & (position >= 0)
        position = onnx.where(is_valid, position * size + index.to(torch.int64) % size, -END)
    others = [dim for dim in range(x.ndim) if dim not in given]
    place = first if max(given) - first < len(given) else 0
    x = x.permute([*others[:place], *given, *others[place:]])
    sizes, end = onnx.sizes(x), place + len(given)
    table = onnx.reshape(x, [*sizes[:place], prod(sizes[place:end]), *sizes[end:]])
    return onnx("Gather", table, position, axis=place)


def _on_a_copy(update: Callable[..., Any]) -> Callable[..., Array]:
    """The formula of an op, from that of its twin that works in place."""

    def formula(math: Math, x: Array, *args: Any) -> Array:
        result = math.empty(x.shape, like=x)
        math.write(result, x)
        return NotImplemented if update(math, result, *args) is NotImplemented else result

    return formula


@aten(OTHER, "index_put_ _index_put_impl_", may_raise=True)
def _index_put(math: Math, x: Array, indices: Any, values: Array, add: bool, *_: Any) -> Any:
    mask = indices[0] if len(indices) == 1 else None
    if mask is not None and mask.dtype is torch.bool and not add and values.size() == 1:
        mask = mask.reshape([*mask.shape, *[1] * (x.ndim - mask.ndim)])
        return math.write(x, math.where(mask, values.reshape([]), x))
    found = _indexed(math, x, indices)
    if found is None or values.ndim > found[0].ndim:
        return NotImplemented
    return math.put(*found, values, add=add)


aten(OTHER, "index_put", may_raise=True)(_on_a_copy(_index_put))


@op(
    OTHER,
    "scatter.src scatter.value",
    samples=lambda: [call(floats(3, 5), 1, integers(5, 3, 1), floats(3, 1))],
    may_raise=True,
)
def scatter(input: Tensor, dim: int, index: Tensor, src: Operand) -> Tensor:
    """A copy with `src` put at the positions that `index` names along `dim`."""
    return torch.scatter(input, dim, index, src)


@op(
    OTHER,
    "scatter_add",
    samples=lambda: [call(floats(3, 5), 1, integers(5, 3, 4), floats(3, 4))],
    may_raise=True,
)
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """A copy with `src` added at the positions that `index` names along `dim`."""
    return torch.scatter_add(input, dim, index, src)


def _scatter(math: Math, x: Array, dim: int, index: Array, source: Array, add: bool = False) -> Any:
    is_tensor = not isinstance(source, int | float)
    if not x.ndim or index.ndim != x.ndim or (is_tensor and source.ndim != x.ndim):
        return NotImplemented
    for other, size in enumerate(index.shape):
        x = x if other == dim % x.ndim else x.narrow(other, 0, size)
        source = source.narrow(other, 0, size) if is_tensor else source
    return math.put(x, {dim: index}, source, add=add)


_scatter_add = functools.partial(_scatter, add=True)
aten(OTHER, "scatter_.src scatter_.value", may_raise=True)(_scatter)
aten(OTHER, "scatter_add_", may_raise=True)(_scatter_add)
scatter.scalar(_on_a_copy(_scatter))


@scatter.exports
def exported_scatter(
    onnx: Onnx, x: Wire, dim: int, index: Wire, src: Any, reduction: str = "none"
) -> Wire:
    if 0 in index.shape:
        return x
    index, src = index if index.ndim else index.unsqueeze(0), onnx.cast(src, x.dtype)
    if src.ndim:
        src = _cut_to(onnx, src, index, range(index.ndim))
    else:
        src = onnx.expand(src, onnx.sizes(index))
    return onnx("ScatterElements", x, index, src, axis=dim, reduction=reduction)


scatter_add.scalar(_on_a_copy(_scatter_add))


scatter_add.exports(
    lambda onnx, x, dim, index, src: exported_scatter(onnx, x, dim, index, src, "add")
)


@op(
    OTHER,
    "index_add",
    samples=lambda: [call(floats(3, 5), 0, integers(3, 4), floats(4, 5))],
    may_raise=True,
)
def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1
) -> Tensor:
    """A copy with slices of `source` added at the listed positions along `dim`."""
    return torch.index_add(input, dim, index, source, alpha=alpha)


@aten(OTHER, "index_add_", may_raise=True)
def _index_add(math: Math, x: Array, dim: int, index: Array, source: Array, alpha: Number) -> Any:
    if not x.ndim or source.ndim != x.ndim:
        return NotImplemented
    source = source if alpha == 1 else source * alpha
    return math.put(x, {dim: along(index, dim, x.ndim)}, source, add=True)


index_add.scalar(_on_a_copy(_index_add))


@aten(OTHER, "index_copy_", may_raise=True)
def _index_copy(math: Math, x: Array, dim: int, index: Array, source: Array) -> Any:
    if not x.ndim or source.ndim != x.ndim:
        return NotImplemented
    return math.put(x, {dim: along(index, dim, x.ndim)}, source, add=False)


aten(OTHER, "index_copy", may_raise=True)(_on_a_copy(_index_copy))


@index_add.exports
def _(onnx: Onnx, x: Wire, dim: int, index: Wire, source: Wire, alpha: Number) -> Wire:
    line = onnx.reshape(index, [-1 if each == dim % x.ndim else 1 for each in range(x.ndim)])
    source = source if is_number(alpha, 1) else source * onnx.cast(alpha)
    return exported_scatter(onnx, x, dim, onnx.expand(line, onnx.sizes(source)), source, "add")


@op(
    OTHER,
    "masked_select",
    samples=lambda: [call(floats(2, 3), torch.tensor([True, False, True]))],
    data_shaped=True,
)
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """The elements where the mask is true, in a row."""
    return torch.masked_select(input, mask)


@masked_select.exports
def _(onnx: Onnx, x: Wire, mask: Wire) -> Wire:
    x, mask = onnx("Expand", x, onnx("Shape", mask)), onnx("Expand", mask, onnx("Shape", x))
    return onnx("Compress", x.flatten(), mask.flatten())


@op(OTHER, "nonzero", samples=lambda: [call(positives(2, 3))], data_shaped=True)
def nonzero(input: Tensor) -> Tensor:
    """The positions of the elements that are not zero, one to a row."""
    return torch.nonzero(input)


@nonzero.exports
def _(onnx: Onnx, x: Wire) -> Any:
    return onnx("NonZero", x != 0).permute([1, 0]) if x.ndim else NotImplemented

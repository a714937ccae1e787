"""Shape rules of views. They give strides and offsets too."""

import math
from collections.abc import Sequence
from typing import Any

from eagertrace.ops.shapes.common import Layout, View, replaced, require, shape_rule, wrapped
from eagertrace.ops.variables.expressions import expressions_in, maximum, minimum

_NO_END = 2**62  # From here on, the end of a slice stands for "all".


@shape_rule("alias detach lift_fresh")
def _(x: Layout) -> View:
    return View(x.shape, x.strides)


@shape_rule("view _unsafe_view")
def _(x: Layout, size: Sequence[Any]) -> View:
    require(*(each >= 1 for each in x.shape))
    count = math.prod(x.shape)
    known = math.prod(each for each in size if each != -1)
    shape = [count // known if each == -1 else each for each in size]
    require(*(each >= 1 for each in shape), math.prod(shape) == count)
    for each in expressions_in(shape):  # Before its strides ask whether it is 1.
        each.scope.require_size(each)
    return View(shape, _view_strides(x, shape) if x.shape else [1] * len(shape))


def _view_strides(x: Layout, shape: Sequence[Any]) -> list[Any]:
    """Each run of dimensions that are adjacent in memory is cut anew, from the inside."""
    strides: list[Any] = []
    step, have, used = x.strides[-1], 1, 1
    for dim in reversed(range(len(x.shape))):
        have *= x.shape[dim]
        if dim and (x.shape[dim - 1] == 1 or x.strides[dim - 1] == have * step):
            continue
        while len(strides) < len(shape):
            size = shape[-1 - len(strides)]
            if size != 1 and used == have:
                break
            strides.append(used * step)
            used *= size
        require(used == have)
        step, have, used = x.strides[dim - 1], 1, 1
    require(len(strides) == len(shape))
    return strides[::-1]


@shape_rule("_reshape_alias")
def _(x: Layout, size: Sequence[Any], stride: Sequence[Any]) -> View:
    return View(size, stride)


@shape_rule("as_strided")
def _(x: Layout, size: Sequence[Any], stride: Sequence[Any], storage_offset: Any) -> View:
    require(storage_offset is None, *(step >= 0 for step in stride))
    require(_last_offset(size, stride) <= _last_offset(x.shape, x.strides))
    return View(size, stride)


def _last_offset(shape: Sequence[Any], strides: Sequence[Any]) -> Any:
    return sum((size - 1) * stride for size, stride in zip(shape, strides))


@shape_rule("permute")
def _permuted(x: Layout, dims: Sequence[int]) -> View:
    return View([x.shape[dim] for dim in dims], [x.strides[dim] for dim in dims])


@shape_rule("transpose.int")
def _(x: Layout, first: int, second: int) -> View:
    swap = {wrapped(first, x): wrapped(second, x), wrapped(second, x): wrapped(first, x)}
    return _permuted(x, [swap.get(dim, dim) for dim in range(len(x.shape))])


@shape_rule("t")
def _(x: Layout) -> View:
    return View(x.shape[::-1], x.strides[::-1])


@shape_rule("squeeze squeeze.dim squeeze.dims")
def _(x: Layout, dims: Any = None) -> View:
    every = range(len(x.shape))
    listed = every if dims is None else dims if isinstance(dims, list | tuple) else [dims]
    chosen = {wrapped(dim, x) for dim in listed}
    # Not `== 1`, which an `OpenScope` takes for a question about layout.
    dropped = {dim for dim in every if dim in chosen and 0 < x.shape[dim] < 2}
    return _permuted(x, [dim for dim in every if dim not in dropped])


@shape_rule("unsqueeze")
def _(x: Layout, dim: int) -> View:
    dim = wrapped(dim, x, 1)
    stride = x.shape[dim] * x.strides[dim] if dim < len(x.shape) else 1
    return View((*x.shape[:dim], 1, *x.shape[dim:]), (*x.strides[:dim], stride, *x.strides[dim:]))


@shape_rule("expand")
def _(x: Layout, size: Sequence[Any], implicit: bool) -> View:
    shape, strides = list(size), [0] * len(size)
    for dim in reversed(range(len(size)) if x.shape else ()):
        old = dim - len(size) + len(x.shape)
        length = x.shape[old] if old >= 0 else 1
        stride = x.strides[old] if old >= 0 else shape[dim + 1] * strides[dim + 1]
        if size[dim] == -1 or size[dim] == length:
            shape[dim], strides[dim] = length, stride
        else:
            require(length == 1)
    return View(shape, strides)


@shape_rule("select.int")
def _selected(x: Layout, dim: int, index: Any) -> View:
    dim = wrapped(dim, x)
    index = index + x.shape[dim] if index < 0 else index
    require(0 <= index < x.shape[dim])
    return View(replaced(x.shape, dim), replaced(x.strides, dim), index * x.strides[dim])


def slice_bounds(size: Any, start: Any, end: Any) -> tuple[Any, Any]:
    """As Python's `slice.indices`, with no condition on whether the ends lie inside."""

    def inside(place: Any) -> Any:
        if type(place) is int and abs(place) >= _NO_END:
            return size if place > 0 else 0
        return maximum(place + size, 0) if place < 0 else minimum(place, size)

    first = 0 if start is None else inside(start)
    last = size if end is None else inside(end)
    return first, last if last >= first else first


@shape_rule("slice.Tensor")
def _(x: Layout, dim: int, start: Any, end: Any, step: Any) -> View:
    dim, step = wrapped(dim, x), int(step)
    first, last = slice_bounds(x.shape[dim], start, end)
    shape = replaced(x.shape, dim, (last - first + step - 1) // step)
    return View(shape, replaced(x.strides, dim, x.strides[dim] * step), first * x.strides[dim])


@shape_rule("split_with_sizes unsafe_split_with_sizes")
def _pieces(x: Layout, sizes: Sequence[Any], dim: int) -> list[View]:
    dim, start, pieces = wrapped(dim, x), 0, []
    for size in sizes:
        pieces.append(View(replaced(x.shape, dim, size), x.strides, start * x.strides[dim]))
        start += size
    require(start == x.shape[dim])
    return pieces


@shape_rule("split.Tensor unsafe_split.Tensor")
def _(x: Layout, size: Any, dim: int) -> list[View]:
    left, sizes = x.shape[dim], []
    require(size > 0)
    while left > size:
        sizes.append(size)
        left -= size
    return _pieces(x, [*sizes, left], dim)


@shape_rule("unbind.int")
def _(x: Layout, dim: int) -> list[View]:
    return [_selected(x, dim, index) for index in range(x.shape[dim])]


@shape_rule("unfold")
def _(x: Layout, dim: int, size: Any, step: Any) -> View:
    dim, step = wrapped(dim, x), int(step)
    require(len(x.shape) > 0 and size <= x.shape[dim])
    shape = replaced(x.shape, dim, (x.shape[dim] - size) // step + 1)
    strides = replaced(x.strides, dim, x.strides[dim] * step)
    return View((*shape, size), (*strides, x.strides[dim]))


@shape_rule("diagonal")
def _(x: Layout, offset: Any, first: int, second: int) -> View:
    first, second, offset = wrapped(first, x), wrapped(second, x), int(offset)
    down, across = max(-offset, 0), max(offset, 0)
    length = minimum(x.shape[first] - down, x.shape[second] - across)
    require(length > 0)
    rest = _permuted(x, [dim for dim in range(len(x.shape)) if dim not in (first, second)])
    strides = (*rest.strides, x.strides[first] + x.strides[second])
    return View(
        (*rest.shape, length), strides, down * x.strides[first] + across * x.strides[second]
    )


@shape_rule("view_as_real")
def _(x: Layout) -> View:
    return View((*x.shape, 2), (*(2 * stride for stride in x.strides), 1))


@shape_rule("view_as_complex")
def _(x: Layout) -> View:
    *strides, last = x.strides
    require(x.shape[-1] == 2, last == 1, *(stride % 2 == 0 for stride in strides))
    return View(x.shape[:-1], [stride // 2 for stride in strides])


@shape_rule("view.dtype")
def _(x: Layout, dtype: Any) -> View:
    require(dtype.itemsize == x.dtype.itemsize)
    return View(x.shape, x.strides)

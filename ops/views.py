"""Views."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from eagertrace.ops.convolution import Sizes
from eagertrace.ops.onnx import Onnx, Wire, aten_exports, is_number, listed, sliced
from eagertrace.ops.registry import OTHER, VIEW, Args, aten, op
from eagertrace.ops.samples import call, floats


@op(VIEW, "view _unsafe_view", samples=lambda: [call(floats(4, 6), [2, -1, 3])])
def view(input: Tensor, size: Sequence[int]) -> Tensor:
    """The same memory in another shape."""
    return input.view(size)


view.exports(lambda onnx, x, size: onnx.reshape(x, size))


@op(OTHER, samples=lambda: [call(floats(4, 6), [3, 8]), call(floats(4, 6).T, [-1])], views="input")
def reshape(input: Tensor, shape: Sequence[int]) -> Tensor:
    """The same elements in another shape: a view if that is possible, else a copy."""
    return torch.reshape(input, shape)


reshape.exports(lambda onnx, x, shape: onnx.reshape(x, shape))


@op(OTHER, samples=lambda: [call(floats(2, 3, 4), 1)], views="input")
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge a range of dimensions, as `reshape` would."""
    return torch.flatten(input, start_dim, end_dim)


@flatten.exports
def _(onnx: Onnx, x: Wire, first: int, last: int) -> Wire:
    sizes = onnx.sizes(x) or [1]
    first, end = first % len(sizes), last % len(sizes) + 1
    return onnx.reshape(x, [*sizes[:first], prod(sizes[first:end]), *sizes[end:]])


@op(VIEW, "permute", samples=lambda: [call(floats(2, 3, 4), [2, 0, 1])])
def permute(input: Tensor, dims: Sequence[int]) -> Tensor:
    """Reorder the dimensions."""
    return torch.permute(input, tuple(dims))


permute.exports(lambda onnx, x, dims: x.permute(dims))


@op(VIEW, "transpose.int", samples=lambda: [call(floats(2, 3, 4), 0, -1)])
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swap two dimensions."""
    return torch.transpose(input, dim0, dim1)


@transpose.exports
def _(onnx: Onnx, x: Wire, first: int, second: int) -> Wire:
    dims = list(range(x.ndim))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return x.permute(dims)


@op(VIEW, "t", samples=lambda: [call(floats(2, 3))])
def t(input: Tensor) -> Tensor:
    """Swap the rows and columns of a matrix."""
    return torch.t(input)


t.exports(lambda onnx, x: x.permute(range(x.ndim)[::-1]))


@op(
    VIEW,
    "squeeze squeeze.dim squeeze.dims",
    samples=lambda: [call(floats(1, 3, 1)), call(floats(1, 3, 1), 0)],
)
def squeeze(input: Tensor, dim: Sizes | None = None) -> Tensor:
    """Drop dimensions of size 1: those given, or all."""
    return torch.squeeze(input) if dim is None else torch.squeeze(input, dim)


@squeeze.exports
def _(onnx: Onnx, x: Wire, dim: int | Sequence[int] | None = None) -> Wire:
    asked = range(x.ndim) if dim is None or not x.ndim else listed(dim)
    for each in asked:
        if x.shape[each] is None:
            onnx.insist(onnx.size(x, each) != 1, "squeeze would drop a named size that is 1")
    return x.squeeze(*(each for each in asked if x.shape[each] == 1))


@op(VIEW, "unsqueeze", samples=lambda: [call(floats(2, 3), 1)])
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Insert a dimension of size 1."""
    return torch.unsqueeze(input, dim)


unsqueeze.exports(lambda onnx, x, dim: x.unsqueeze(dim))


@op(VIEW, samples=lambda: [call(floats(3, 1), [2, 3, 4])])
def expand(input: Tensor, size: Sequence[int]) -> Tensor:
    """Repeat dimensions of size 1 without copying."""
    return input.expand(size)


@expand.stands_for("expand")
def _(input: Any, size: Sequence[int], implicit: bool) -> Args:
    return expand.bind(input, size)


@expand.exports
def _(onnx: Onnx, x: Wire, size: Sequence[Any], implicit: bool = False) -> Wire:
    return onnx("Expand", x, [1 if is_number(each, -1) else each for each in size])


@op(VIEW, "select.int", samples=lambda: [call(floats(4, 3), 1, -1)])
def select(input: Tensor, dim: int, index: int) -> Tensor:
    """Take one position along `dim`, which disappears."""
    return torch.select(input, dim, index)


select.exports(
    lambda onnx, x, dim, index: onnx("Gather", x, onnx.cast(index, torch.int64), axis=dim)
)


@op(VIEW, "slice.Tensor", samples=lambda: [call(floats(4, 9), 1, 2, None, 3)])
def slice(
    input: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    """Take `start:end:step` along `dim`."""
    # Indexing would make an alias of a whole slice, whose gradient is laid out otherwise.
    return torch.ops.aten.slice.Tensor(input, dim, start, end, step)


slice.exports(sliced)


@op(
    VIEW,
    "split.Tensor split_with_sizes",
    samples=lambda: [call(floats(7, 2), 3), call(floats(2, 5), [1, 4], 1)],
)
def split(
    input: Tensor, split_size_or_sections: int | list[int], dim: int = 0
) -> tuple[Tensor, ...]:
    """Cut along `dim` into pieces of one size, or of the sizes listed."""
    return torch.split(input, split_size_or_sections, dim)


@split.exports
@aten_exports("unsafe_split.Tensor unsafe_split_with_sizes")
def _pieces(onnx: Onnx, x: Wire, sizes: Any, dim: int) -> list[Wire]:
    if not isinstance(sizes, list | tuple):
        sizes = [*[sizes] * (onnx.results - 1), onnx.size(x, dim) - sizes * (onnx.results - 1)]
    return onnx("Split", x, sizes, axis=dim, outputs=onnx.results)


@op(VIEW, samples=lambda: [call(floats(2, 6), 3, 1)])
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Cut along `dim` into a number of pieces."""
    return torch.chunk(input, chunks, dim)


@chunk.exports
def _(onnx: Onnx, x: Wire, chunks: int, dim: int) -> list[Wire]:
    return _pieces(onnx, x, (onnx.size(x, dim) + chunks - 1) // chunks, dim)


@op(VIEW, "unbind.int", samples=lambda: [call(floats(4, 3), 1)])
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Take every position along `dim`."""
    return torch.unbind(input, dim)


@unbind.exports
def _(onnx: Onnx, x: Wire, dim: int) -> list[Wire]:
    return [piece.squeeze(dim) for piece in _pieces(onnx, x, 1, dim)]


# Recurrent cells cut their gates with these, which only autograd tells from `split`.
aten(VIEW, "unsafe_split.Tensor unsafe_split_with_sizes")(None)

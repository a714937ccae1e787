"""Views, and ops that rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eagertrace.ops.convolution import Sizes
from eagertrace.ops.formula import Array, Math
from eagertrace.ops.onnx import END, Onnx, Wire, aten_exports, is_number, listed, sliced
from eagertrace.ops.registry import OTHER, VIEW, Args, aten, op
from eagertrace.ops.samples import call, floats

_MOST_GATHERED = 1 << 13  # Elements. On more, torch's copies beat looking up each one.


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


@op(
    OTHER,
    "cat",
    samples=lambda: [call([floats(2, 3), floats(2, 20)], 1), call([floats(2), floats(3).double()])],
)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along a dimension that they have."""
    return torch.cat(tuple(tensors), dim)


cat.scalar(lambda math, pieces, dim: math.cat(pieces, dim))


@cat.exports
def _(onnx: Onnx, pieces: Sequence[Wire], dim: int) -> Wire:
    # Torch lets an empty vector stand among tensors of any rank.
    kept = [x for x in pieces if x.ndim == len(onnx.shape)]
    return onnx("Concat", *map(onnx.cast, kept), axis=dim)


@op(OTHER, "stack", samples=lambda: [call([floats(2, 19), floats(2, 19)], dim) for dim in (0, -1)])
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along a new dimension."""
    return torch.stack(tuple(tensors), dim)


stack.scalar(lambda math, pieces, dim: math.cat([x.unsqueeze(dim) for x in pieces], dim))


@stack.exports
def _(onnx: Onnx, pieces: Sequence[Wire], dim: int) -> Wire:
    return onnx("Concat", *(onnx.cast(x).unsqueeze(dim) for x in pieces), axis=dim)


@op(OTHER, "repeat", samples=lambda: [call(floats(2, 3), [2, 1, 2])])
def repeat(input: Tensor, repeats: Sequence[int]) -> Tensor:
    """Tile a tensor along each dimension."""
    return input.repeat(repeats)


@repeat.scalar
def _(math: Math, x: Array, repeats: Sequence[int]) -> Array:
    sizes = [1] * (len(repeats) - x.ndim) + list(x.shape)
    spaced = x.reshape([n for size in sizes for n in (1, size)])
    return spaced.expand([n for pair in zip(repeats, sizes) for n in pair])


@repeat.exports
def _(onnx: Onnx, x: Wire, repeats: Sequence[Any]) -> Wire:
    return onnx("Tile", x.unsqueeze(*range(len(repeats) - x.ndim)), repeats) if repeats else x


@op(OTHER, "flip", samples=lambda: [call(floats(2, 3), [1])])
def flip(input: Tensor, dims: Sequence[int]) -> Tensor:
    """Reverse the order along some dimensions."""
    return torch.flip(input, tuple(dims))


@flip.scalar
def _(math: Math, x: Array, dims: Sequence[int]) -> Array:
    if not x.ndim or not dims or x.size() > _MOST_GATHERED:
        return NotImplemented
    return math.take(x, {dim: x.shape[dim] - 1 - math.positions(x.shape, dim) for dim in dims})


@flip.exports
def _(onnx: Onnx, x: Wire, dims: Sequence[int]) -> Wire:
    backwards = [-1] * len(dims)
    return onnx("Slice", x, backwards, [-END] * len(dims), dims, backwards) if dims else x


@op(OTHER, "roll", samples=lambda: [call(floats(2, 5), 2, 1)])
def roll(input: Tensor, shifts: Sizes, dims: Sizes = ()) -> Tensor:
    """Shift elements along some dimensions, wrapping around."""
    return torch.roll(input, shifts, dims)


@roll.scalar
def _(math: Math, x: Array, shifts: Any, dims: Any) -> Array:
    if isinstance(dims, int) or isinstance(shifts, int) or not dims:
        return NotImplemented
    for shift, dim in zip(shifts, dims):
        if moved := shift % x.shape[dim]:
            kept = x.shape[dim] - moved
            x = math.cat([x.narrow(dim, kept, moved), x.narrow(dim, 0, kept)], dim)
    return x


@roll.exports
def _(onnx: Onnx, x: Wire, shifts: Any, dims: Any) -> Wire:
    y = x if listed(dims) else x.flatten()
    for shift, dim in zip(listed(shifts), listed(dims) or [0]):
        size = onnx.size(y, dim)
        y = onnx("Gather", y, (onnx.count(size) - shift) % onnx.maximum(size, 1), axis=dim)
    return y if listed(dims) else onnx.reshape(y, onnx.sizes(x))


@op(
    OTHER,
    selects=lambda args: not args["value"],
    samples=lambda: [call(floats(2, 5), [1, 2]), call(floats(2, 5), [1, 2], "reflect")],
)
def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Extend the borders; `pad` holds (before, after) pairs from the last dimension on."""
    return F.pad(input, pad, mode, value)


@pad.scalar
def _(math: Math, x: Array, widths: Sequence[int], mode: str, value: float | None) -> Array:
    if mode != "constant" or min(widths, default=0) < 0:
        return NotImplemented
    result = inside = math.empty(math.shape, like=x)
    for back, (before, after) in enumerate(zip(widths[::2], widths[1::2])):
        dim = -1 - back
        for start, length in ((0, before), (before + x.shape[dim], after)):
            if length:
                math.write(inside.narrow(dim, start, length), 0 if value is None else value)
        inside = inside.narrow(dim, before, x.shape[dim])
    math.write(inside, x)
    return result


@aten(OTHER, "reflection_pad1d reflection_pad2d")
def _mirrored(math: Math, x: Array, widths: Sequence[int], reflects: bool = True) -> Array:
    """Each border is made of lines from within, those of earlier borders included."""
    if min(widths) < 0 or max(widths) > 4:
        return NotImplemented
    sides = [(-1 - back, *pair) for back, pair in enumerate(zip(widths[::2], widths[1::2]))]
    windows = [math.empty(math.shape, like=x)]
    for dim, before, _ in sides:
        windows.append(windows[-1].narrow(dim, before, x.shape[dim]))
    math.write(windows[-1], x)
    for window, (dim, before, after) in zip(windows[-2::-1], sides[::-1]):
        for edge, count, outward in (before, before, -1), (before + x.shape[dim] - 1, after, 1):
            for distance in range(outward, outward * (count + 1), outward):
                line = window.narrow(dim, edge - distance * reflects, 1)
                math.write(window.narrow(dim, edge + distance, 1), line)
    return windows[0]


aten(OTHER, "replication_pad1d replication_pad2d")(
    lambda math, x, widths: _mirrored(math, x, widths, False)
)


@pad.stands_for("constant_pad_nd")
def _(input: Any, widths: Sequence[int], value: float) -> Args | None:
    # F.pad takes the value as a double, which would round a large integer.
    fits = isinstance(value, float) or value == 0
    return pad.bind(input, widths, "constant", value) if fits else None


@pad.exports
def _padded(onnx: Onnx, x: Wire, widths: Sequence[Any], mode: str, value: Any = None) -> Wire:
    dims = [x.ndim - 1 - back for back in range(len(widths) // 2)]
    sides = list(zip(dims, widths[::2], widths[1::2]))
    if all(type(width) is int and width >= 0 for width in widths) and mode != "circular":
        filling = None if value is None else onnx.cast(value, x.dtype)
        how = {"mode": "edge" if mode == "replicate" else mode}
        return onnx("Pad", x, [*widths[::2], *widths[1::2]], filling, dims, **how) if dims else x
    for dim, before, after in sides:  # Runtimes disagree on a width below zero.
        size = onnx.size(x, dim)
        if mode == "constant":
            margins = [onnx.maximum(before, 0), onnx.maximum(after, 0)]
            x = onnx("Pad", x, margins, onnx.cast(0 if value is None else value, x.dtype), [dim])
            start = margins[0] - before
            x = sliced(onnx, x, dim, start, start + size + before + after)
            continue
        line, last = onnx.count(size + before + after) - before, size - 1
        if mode == "circular":  # What is cut off does not wrap around.
            start = onnx.maximum(-before, 0)
            line = (line - start) % (size - start + onnx.minimum(after, 0)) + start
        elif mode == "reflect":
            line = last - onnx.abs(last - onnx.abs(line))
        x = onnx("Gather", x, onnx.maximum(onnx.minimum(line, last), 0), axis=dim)
    return x


aten_exports("constant_pad_nd")(
    lambda onnx, x, widths, value: _padded(onnx, x, widths, "constant", value)
)
aten_exports("reflection_pad1d reflection_pad2d reflection_pad3d")(
    lambda onnx, x, widths: _padded(onnx, x, widths, "reflect")
)
aten_exports("replication_pad1d replication_pad2d replication_pad3d")(
    lambda onnx, x, widths: _padded(onnx, x, widths, "replicate")
)


@op(OTHER, "tril", samples=lambda: [call(floats(4, 5), 1)])
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Zero the elements above a diagonal."""
    return torch.tril(input, diagonal)


@op(OTHER, "triu", samples=lambda: [call(floats(4, 5), 1)])
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Zero the elements below a diagonal."""
    return torch.triu(input, diagonal)


def _diagonal_numbers(math: Math) -> Array:
    return math.positions(math.shape, -1) - math.positions(math.shape, -2)


tril.scalar(lambda math, x, diagonal: math.where(_diagonal_numbers(math) <= diagonal, x, False))
triu.scalar(lambda math, x, diagonal: math.where(_diagonal_numbers(math) >= diagonal, x, False))


tril.exports(lambda onnx, x, diagonal: onnx("Trilu", x, onnx.cast(diagonal, torch.int64), upper=0))
triu.exports(lambda onnx, x, diagonal: onnx("Trilu", x, onnx.cast(diagonal, torch.int64), upper=1))


@aten(OTHER, "upsample_nearest2d")
def _(math: Math, x: Array, size: Sequence[int], *scales: float | None) -> Array:
    batch, channels, height, width = x.shape
    down, across = size[0] // height, size[1] // width
    is_whole = (height * down, width * across) == tuple(size)
    if not is_whole or any(s not in (None, n) for s, n in zip(scales, (down, across))):
        return NotImplemented
    result = math.empty(math.shape, like=x)
    blocks = result.reshape([batch, channels, height, down, width, across])
    math.write(blocks, x.unsqueeze(3).unsqueeze(5))
    return result

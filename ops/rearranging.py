"""Ops that join, repeat, pad and rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eagertrace.ops.convolution import Sizes
from eagertrace.ops.formula import Array, Math
from eagertrace.ops.onnx import END, Onnx, Wire, aten_exports, listed, sliced
from eagertrace.ops.registry import OTHER, Args, aten, op
from eagertrace.ops.samples import call, floats

_MOST_GATHERED = 1 << 13  # Elements. On more, torch's copies beat looking up each one.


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

"""Less common views, and ops that move elements without looking at them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from eagertrace.ops import copies, rearranging, views
from eagertrace.ops.onnx import Form, Onnx, Wire, along, aten_exports, batched, listed, sliced
from eagertrace.ops.onnx_forms.windows import in_windows, sliding

for _view, _overloads in {
    copies.identity: "alias_copy detach_copy",
    views.view: "view_copy",
    views.permute: "permute_copy",
    views.transpose: "transpose_copy.int",
    views.t: "t_copy",
    views.unsqueeze: "unsqueeze_copy",
    views.squeeze: "squeeze_copy squeeze_copy.dim squeeze_copy.dims",
    views.expand: "expand_copy",
    views.select: "select_copy.int",
    views.slice: "slice_copy.Tensor",
    views.split: "split_copy.Tensor split_with_sizes_copy",
    views.unbind: "unbind_copy.int",
}.items():
    aten_exports(_overloads)(_view.onnx)


@aten_exports("narrow_copy")
def _(onnx: Onnx, x: Wire, dim: int, start: Any, length: Any) -> Wire:
    return sliced(onnx, sliced(onnx, x, dim, start, None), dim, 0, length)


@aten_exports("diagonal diagonal_copy")
def _diagonal(onnx: Onnx, x: Wire, offset: int = 0, first: int = 0, second: int = 1) -> Wire:
    """In a flattened matrix, it is a slice with steps of a row and one more."""
    first, second = first % x.ndim, second % x.ndim
    x = x.permute([*(dim for dim in range(x.ndim) if dim not in (first, second)), first, second])
    *batch, rows, columns = onnx.sizes(x)
    length = onnx.maximum(onnx.minimum(rows + min(offset, 0), columns - max(offset, 0)), 0)
    start = offset if offset >= 0 else -offset * columns
    flat = onnx.reshape(x, [*batch, rows * columns])
    return onnx("Gather", flat, onnx.count(length) * (columns + 1) + start, axis=-1)


aten_exports("trace")(lambda onnx, x: _diagonal(onnx, onnx.cast(x)).sum())


@aten_exports("diag_embed")
def _(onnx: Onnx, x: Wire, offset: int, first: int, second: int) -> Wire:
    rank, line = x.ndim + 1, onnx.count(onnx.size(x, -1) + abs(offset))
    padded = onnx("Pad", x, [max(offset, 0), max(-offset, 0)], None, [-1])
    matrices = onnx.where(line - line.unsqueeze(1) == offset, padded.unsqueeze(-2), False)
    placed, others = {first % rank: rank - 2, second % rank: rank - 1}, iter(range(rank))
    return matrices.permute([placed[dim] if dim in placed else next(others) for dim in range(rank)])


@aten_exports("unfold unfold_copy")
def _(onnx: Onnx, x: Wire, dim: int, size: Any, step: Any) -> Wire:
    if not x.ndim:
        return x.unsqueeze(0)
    starts = onnx.count((onnx.size(x, dim) - size) // step + 1) * step
    windows = onnx("Gather", x, starts.unsqueeze(1) + onnx.count(size), axis=dim)
    return windows.movedim(dim % x.ndim + 1, -1)


def replaced(onnx: Onnx, x: Wire, values: Any, picked: Form, reduction: str = "none") -> Wire:
    """A copy with values in place of the elements that a function picks from such a tensor."""
    sizes = onnx.sizes(x)
    positions = picked(onnx.reshape(onnx.count(math.prod(sizes)), sizes))
    values = onnx.filled(onnx("Shape", positions), values).flatten()
    flat = onnx("ScatterElements", x.flatten(), positions.flatten(), values, reduction=reduction)
    return onnx.reshape(flat, sizes)


def _scattered(view: Any) -> Form:
    return lambda onnx, x, values, *how: replaced(onnx, x, values, lambda y: view(onnx, y, *how))


aten_exports("diagonal_scatter")(_scattered(_diagonal))
aten_exports("select_scatter")(_scattered(views.select.onnx))
aten_exports("slice_scatter")(_scattered(sliced))


@aten_exports("rot90")
def _(onnx: Onnx, x: Wire, turns: int, dims: Sequence[int]) -> Wire:
    flip: Any = rearranging.flip.onnx
    transpose: Any = views.transpose.onnx
    for _ in range(turns % 4):
        x = transpose(onnx, flip(onnx, x, dims[1:]), *dims)
    return x


@aten_exports("block_diag")
def _(onnx: Onnx, blocks: Sequence[Wire]) -> Wire:
    blocks = [onnx.cast(x).unsqueeze(*range(2 - x.ndim)) for x in blocks]
    widths = [onnx.size(x, 1) for x in blocks]
    rows = [
        onnx("Pad", x, [0, sum(widths[:at]), 0, sum(widths[at + 1 :])])
        for at, x in enumerate(blocks)
    ]
    return onnx("Concat", *rows, axis=0)


def _regrouped(onnx: Onnx, x: Wire, split: Any, order: Sequence[int], merged: Any) -> Wire:
    """Split the last three dimensions, reorder the parts, and merge them again."""
    batch = onnx.sizes(x)[:-3]
    dims = [*range(len(batch)), *(len(batch) + dim for dim in order)]
    return onnx.reshape(onnx.reshape(x, [*batch, *split]).permute(dims), [*batch, *merged])


@aten_exports("pixel_shuffle")
def _(onnx: Onnx, x: Wire, factor: int) -> Wire:
    if x.ndim == 4 and x.dtype is torch.float32:
        return onnx("DepthToSpace", x, blocksize=factor, mode="CRD")
    channels, height, width = onnx.sizes(x)[-3:]
    channels = channels // factor**2
    split = [channels, factor, factor, height, width]
    return _regrouped(onnx, x, split, [0, 3, 1, 4, 2], [channels, height * factor, width * factor])


@aten_exports("pixel_unshuffle")
def _(onnx: Onnx, x: Wire, factor: int) -> Wire:
    channels, height, width = onnx.sizes(x)[-3:]
    height, width = height // factor, width // factor
    split, merged = [channels, height, factor, width, factor], [channels * factor**2, height, width]
    return _regrouped(onnx, x, split, [0, 2, 4, 1, 3], merged)


@aten_exports("channel_shuffle native_channel_shuffle")
def _(onnx: Onnx, x: Wire, groups: int) -> Wire:
    order = onnx.reshape(onnx.count(onnx.size(x, 1)), [groups, -1]).permute([1, 0])
    return onnx("Gather", x, order.flatten(), axis=1)


@aten_exports("im2col")
def _(onnx: Onnx, x: Wire, window: Any, dilation: Any, padding: Any, stride: Any) -> Wire:
    *batch, channels, height, width = onnx.sizes(x)
    down, across = sliding(
        onnx, [height, width], window, stride, padding, dilation, ceil_mode=False
    )
    patches = in_windows(onnx, in_windows(onnx, x, -2, down, False), -1, across, False)
    patches = patches.permute([*range(len(batch)), -5, -3, -1, -4, -2])
    count = math.prod(onnx.sizes(patches)[-2:])
    return onnx.reshape(patches, [*batch, channels * math.prod(listed(window, 2)), count])


@aten_exports("col2im")
def _(onnx: Onnx, x: Wire, size: Any, window: Any, dilation: Any, padding: Any, stride: Any) -> Any:
    geometry = {"dilations": listed(dilation, 2), "strides": listed(stride, 2)}
    sizes = listed(size, 2), listed(window, 2)
    return batched(onnx, "Col2Im", 1, x, *sizes, pads=listed(padding, 2) * 2, **geometry)


@aten_exports("repeat_interleave.Tensor")
def _(onnx: Onnx, repeats: Wire, output_size: Any) -> Wire:
    """For each position of the result, how many runs end before it."""
    ends = onnx("CumSum", repeats, onnx.cast(0, torch.int64))
    positions = onnx.count(repeats.sum() if output_size is None else output_size)
    return (along(positions, 0, 2) >= ends).to(torch.int64).sum(1)

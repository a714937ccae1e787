"""Resizing and sampling images. Positions are worked out with the roundings of torch's kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from eagertrace.ops.onnx import Onnx, Wire, aten_exports
from eagertrace.ops.onnx_forms.windows import in_windows, looked_up, spread

_SMALL_IMAGE = 128  # Up to this height plus width, torch has another kernel for nearest pixels.


def _step(onnx: Onnx, size: Any, new: Any, scale: Any, dtype: Any, corners: bool = False) -> Wire:
    """From one sample to the next. Given a scale, torch goes by that and not by the sizes."""
    if corners:
        gaps = onnx.cast(onnx.maximum(new - 1, 1), dtype)
        return onnx.cast(size - 1, dtype) / gaps * onnx.cast(new > 1, dtype)
    if scale is None:
        return onnx.cast(size, dtype) / onnx.cast(new, dtype)
    return onnx.cast(1 / scale, dtype)


def _factors(x: Wire, wanted: Sequence[Any], scales: Sequence[Any]) -> list[float | None]:
    """The whole factor by which each dimension grows, if it has one."""
    found: list[float | None] = []
    for size, new, scale in zip(x.shape[2:], wanted, scales):
        if scale is None and type(size) is type(new) is int:
            scale = new / size
        found.append(scale if type(scale) is float and scale.is_integer() else None)
    return found


def _nearest(is_exact: bool, onnx: Onnx, x: Wire, wanted: Sequence[Any], *scales: Any) -> Wire:
    factors = _factors(x, wanted, scales)
    if x.dtype is torch.float32 and set(factors) <= {1, 2, 4, 8, 16}:  # No position is rounded.
        how = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return onnx("Resize", x, None, onnx.cast([1.0, 1.0, *factors]), **how)
    is_small = len(wanted) == 2 and sum(wanted) <= _SMALL_IMAGE
    for dim, (new, scale) in enumerate(zip(wanted, scales), -len(wanted)):
        size, samples = onnx.size(x, dim), onnx.count(new)
        dtype = torch.float64 if x.dtype is torch.float64 else torch.float32
        general, small = (
            (samples.to(each) + 0.5 * is_exact) * _step(onnx, size, new, scale, each)
            for each in (dtype, torch.float32)
        )
        if not is_exact:
            is_plain = (new == size) | (new == 2 * size)
            small = onnx.where(is_plain, (samples * size / new).to(torch.float32), small)
        positions = onnx.where(is_small, small, general.to(torch.float32))
        x = looked_up(onnx, x, dim, positions.to(torch.int64))
    return x


aten_exports("upsample_nearest1d upsample_nearest2d upsample_nearest3d")(
    functools.partial(_nearest, False)
)
aten_exports("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d")(
    functools.partial(_nearest, True)
)


def _triangle(onnx: Onnx, distance: Wire) -> Wire:
    return onnx.maximum(1 - distance, 0)


def _cubic(onnx: Onnx, distance: Wire, a: float = -0.75) -> Wire:
    """Keys' kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return onnx.where(distance < 1, near, onnx.where(distance < 2, far, 0))


def _interpolated(
    mode: str, onnx: Onnx, x: Wire, wanted: Sequence[Any], corners: bool, *scales: Any
) -> Any:
    if not x.dtype.is_floating_point:
        return NotImplemented  # Torch has weights in fixed point for those.
    factors = _factors(x, wanted, scales)
    by_sizes = all(scale is None or factor for scale, factor in zip(scales, factors))
    if by_sizes and not corners and x.dtype is not torch.float64 and mode == "linear":
        return onnx("Resize", x, None, None, [*onnx.sizes(x)[:2], *wanted], mode=mode)
    reach, kernel = (1, _triangle) if mode == "linear" else (2, _cubic)
    for dim, (new, scale) in enumerate(zip(wanted, scales), -len(wanted)):
        size, samples = onnx.size(x, dim), onnx.count(new).to(onnx.dtype).unsqueeze(1)
        step = _step(onnx, size, new, scale, onnx.dtype, corners)
        centres = samples * step if corners else (samples + 0.5) * step - 0.5
        if mode == "linear":
            centres = onnx.where(new == size, samples, onnx.maximum(centres, 0))
        taps = onnx.floor(centres) + onnx.cast(list(range(1 - reach, 1 + reach)))
        weights = kernel(onnx, onnx.abs(taps - centres))
        x = (looked_up(onnx, x, dim, taps.to(torch.int64)) * spread(weights, dim)).sum(dim)
    return x


aten_exports("upsample_linear1d upsample_bilinear2d upsample_trilinear3d")(
    functools.partial(_interpolated, "linear")
)
aten_exports("upsample_bicubic2d")(functools.partial(_interpolated, "cubic"))


def _antialiased(
    reach: int, kernel: Callable[..., Wire], onnx: Onnx, x: Wire, wanted: Any, *options: Any
) -> Any:
    """The kernel is stretched over all the pixels that a sample stands for."""
    corners, *scales = options
    height, width = (size if type(size) is int else None for size in wanted)
    if width == 1 and height != 1:
        return NotImplemented  # For one column, torch gives other values than for one row.
    if not x.dtype.is_floating_point:
        return NotImplemented
    for dim, (new, scale) in enumerate(zip(wanted, scales), -len(wanted)):
        size, samples = onnx.size(x, dim), onnx.count(new).to(onnx.dtype).unsqueeze(1)
        step = onnx.where(new == size, 1, _step(onnx, size, new, scale, onnx.dtype, corners))
        centres, stretch = (samples + 0.5) * step, onnx.maximum(step, 1)
        start, end = ((centres + side * stretch + 0.5).to(torch.int64) for side in (-reach, reach))
        positions = start + onnx.count(onnx.ceil(reach * stretch).to(torch.int64) * 2 + 1)
        counts = (positions >= 0) & (positions < onnx.minimum(end, size))
        distances = onnx.abs(positions - centres + 0.5) / stretch
        weights = onnx.where(counts, kernel(onnx, distances), 0)
        weights = spread(weights / weights.sum(1, True), dim)
        x = (in_windows(onnx, x, dim, (positions, counts), 0) * weights).sum(dim)
    return x


aten_exports("_upsample_bilinear2d_aa")(functools.partial(_antialiased, 1, _triangle))
aten_exports("_upsample_bicubic2d_aa")(
    functools.partial(_antialiased, 2, functools.partial(_cubic, a=-0.5))
)


@aten_exports("grid_sampler_2d grid_sampler_3d")
def _(onnx: Onnx, x: Wire, grid: Wire, mode: int, padding: int, corners: bool) -> Any:
    if (mode, padding) == (1, 2):
        return NotImplemented  # Once reflected, a tie goes to another pixel than in torch.
    return onnx(
        "GridSample",
        x,
        grid,
        mode=("linear", "nearest", "cubic")[mode],
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=int(corners),
    )


@aten_exports("affine_grid_generator")
def _(onnx: Onnx, theta: Wire, size: Sequence[Any], corners: bool) -> Wire:
    """The columns of `theta` are for the width, the height, any depth, and the shift."""
    rank = len(size) - 2
    theta = theta.unsqueeze(*range(1, rank + 1))
    result = onnx("Gather", theta, onnx.cast(rank, torch.int64), axis=-1)
    for column, length in enumerate(size[:1:-1]):
        span = onnx.maximum(length - 1, 1) if corners else length
        line = (2 * onnx.count(length) - (length - 1)).to(onnx.dtype) / span
        slope = onnx("Gather", theta, onnx.cast(column, torch.int64), axis=-1)
        result = result + slope * spread(line, -2 - column)
    return result

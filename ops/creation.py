"""Tensors made from numbers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eagertrace.ops.formula import Array, Math
from eagertrace.ops.onnx import Onnx, Wire, aten_exports
from eagertrace.ops.registry import CREATION, Args, Number, aten, op
from eagertrace.ops.samples import call, floats

Device = torch.device | str | None


def _fill_value(math: Math, size_or_like: Any, value: Number, *placement: Any) -> Array:
    return value


@aten(CREATION, "empty.memory_format empty_like empty_strided new_empty new_empty_strided")
def _(math: Math, *_: Any) -> Array:
    return math.empty(math.shape)


@op(CREATION, "zeros", samples=lambda: [call([2, 3])], formula=lambda *_: 0)
def zeros(
    size: Sequence[int], *, dtype: torch.dtype | None = None, device: Device = None
) -> Tensor:
    """A tensor of zeros."""
    return torch.zeros(size, dtype=dtype, device=device)


zeros.exports(lambda onnx, size, *_: onnx.filled(size, 0))


@op(CREATION, "ones", samples=lambda: [call([2, 3])], formula=lambda *_: 1)
def ones(size: Sequence[int], *, dtype: torch.dtype | None = None, device: Device = None) -> Tensor:
    """A tensor of ones."""
    return torch.ones(size, dtype=dtype, device=device)


ones.exports(lambda onnx, size, *_: onnx.filled(size, 1))


@op(CREATION, "full", samples=lambda: [call([2, 3], 1.5), call([], True)], formula=_fill_value)
def full(
    size: Sequence[int],
    fill_value: Number,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
) -> Tensor:
    """A tensor filled with one value."""
    return torch.full(size, fill_value, dtype=dtype, device=device)


@full.stands_for("scalar_tensor")
def _(value: Number, **placement: Any) -> Args | None:
    return _filled([], value, **placement)


@full.stands_for("new_full")
def _(like: Any, size: Sequence[int], value: Number, **placement: Any) -> Args | None:
    return _filled(size, value, **{"dtype": like.dtype, "device": like.device, **placement})


full.exports(lambda onnx, size, value, *_: onnx.filled(size, value))


for _overload, _value in (("new_zeros", 0), ("new_ones", 1)):
    full.stands_for(_overload)(functools.partial(_, value=_value))


def _filled(size: Sequence[int], value: Number, **placement: Any) -> Args | None:
    fits = placement.keys() <= {"dtype", "device"} and "dtype" in placement
    return full.bind(size, value, **placement) if fits else None


@op(CREATION, "zeros_like", samples=lambda: [call(floats(2, 3).T)], formula=lambda *_: 0)
def zeros_like(input: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
    """Zeros in the shape and layout of `input`."""
    return torch.zeros_like(input, dtype=dtype)


zeros_like.exports(lambda onnx, x, *_: onnx.filled(onnx("Shape", x), 0))


@op(CREATION, "ones_like", samples=lambda: [call(floats(2, 3).T)], formula=lambda *_: 1)
def ones_like(input: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
    """Ones in the shape and layout of `input`."""
    return torch.ones_like(input, dtype=dtype)


ones_like.exports(lambda onnx, x, *_: onnx.filled(onnx("Shape", x), 1))


@op(CREATION, "full_like", samples=lambda: [call(floats(2, 3), 2)], formula=_fill_value)
def full_like(input: Tensor, fill_value: Number, *, dtype: torch.dtype | None = None) -> Tensor:
    """One value in the shape and layout of `input`."""
    return torch.full_like(input, fill_value, dtype=dtype)


full_like.exports(lambda onnx, x, value, *_: onnx.filled(onnx("Shape", x), value))


@op(CREATION, "arange arange.start arange.start_step", samples=lambda: [call(5), call(1, 2, 0.25)])
def arange(
    start: float,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
) -> Tensor:
    """Evenly spaced values below `end`; given one number, those from 0 to below it."""
    start, end = (0, start) if end is None else (start, end)
    return torch.arange(start, end, step, dtype=dtype, device=device)


@arange.scalar
def _(math: Math, start: float, end: float | None, step: float, *placement: Any) -> Array:
    start = 0 if end is None else start
    if not isinstance(start, int) or not isinstance(step, int):
        return NotImplemented
    positions = math.positions(math.shape, 0)
    return positions if (start, step) == (0, 1) else positions * step + start


@arange.exports
def _(onnx: Onnx, start: Any, end: Any, step: Any, *placement: Any) -> Wire:
    bounds = (0, start, step) if end is None else (start, end, step)
    is_whole = all(getattr(x, "dtype", type(x)) in (int, torch.int64) for x in bounds)
    return onnx(
        "Range", *(onnx.cast(x, torch.int64 if is_whole else torch.float64) for x in bounds)
    )


@op(CREATION, "linspace", samples=lambda: [call(0, 1, 5)])
def linspace(
    start: float, end: float, steps: int, *, dtype: torch.dtype | None = None, device: Device = None
) -> Tensor:
    """Evenly spaced values, both ends included."""
    return torch.linspace(start, end, steps, dtype=dtype, device=device)


@linspace.exports
def _(onnx: Onnx, start: Any, end: Any, steps: Any, *placement: Any) -> Wire:
    start, end, gaps = (onnx.cast(x, torch.float64) for x in (start, end, steps - 1))
    return start + onnx.count(steps) * ((end - start) / onnx.maximum(gaps, 1))


@op(CREATION, "eye eye.m", samples=lambda: [call(3), call(2, 4)])
def eye(
    n: int, m: int | None = None, *, dtype: torch.dtype | None = None, device: Device = None
) -> Tensor:
    """A matrix with ones on its diagonal."""
    return torch.eye(n, n if m is None else m, dtype=dtype, device=device)


eye.scalar(lambda math, *_: math.positions(math.shape, 0) == math.positions(math.shape, 1))


@eye.exports
def _(onnx: Onnx, n: Any, m: Any, *placement: Any) -> Wire:
    return onnx.count(n).unsqueeze(1) == onnx.count(n if m is None else m)


aten_exports("empty.memory_format empty_strided")(lambda onnx, size, *_: onnx.filled(size, 0))
aten_exports("new_empty new_empty_strided")(lambda onnx, like, size, *_: onnx.filled(size, 0))
aten_exports("empty_like zeros_like")(lambda onnx, x, *_: onnx.filled(onnx("Shape", x), 0))
aten_exports("ones_like")(lambda onnx, x, *_: onnx.filled(onnx("Shape", x), 1))
aten_exports("full_like")(lambda onnx, x, value, *_: onnx.filled(onnx("Shape", x), value))
aten_exports("scalar_tensor")(lambda onnx, value, *_: onnx.cast(value))

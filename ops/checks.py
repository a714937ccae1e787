"""Checks: what Python read from a tensor while recording must be the same in every replay."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eagertrace.ops.formula import Array, Math
from eagertrace.ops.onnx import Onnx, Wire, aten_exports
from eagertrace.ops.registry import OTHER, op
from eagertrace.ops.samples import call, floats


class CheckFailed(RuntimeError):
    """A graph was run on values for which the recorded Python code might have gone another way."""

    source: tuple[str, int] | None = None  # Of the check. Native code cannot tell which it was.


@op(OTHER, may_raise=True, guards=True, samples=lambda: [call(floats(2) * 0 + 1, [1.0, 1.0])])
def check(input: Tensor, expected: Any) -> None:
    """Raise `CheckFailed` unless `input` holds exactly `expected`: a number, or nested lists."""
    if isinstance(input, Tensor):
        found = input.tolist() if isinstance(expected, list) else input.item()
    else:
        found = input  # A few ATen ops, such as `equal`, give plain numbers.
    if repr(found) != repr(expected):  # Unlike ==, this matches NaN and tells -0.0 from 0.0.
        raise CheckFailed(f"a value that was {expected!r:.60} when recorded is now {found!r:.60}")


@check.scalar
def _(math: Math, x: Array, expected: Any) -> Any:
    if isinstance(expected, list):
        return NotImplemented
    if expected != expected:
        holds = x != x
    elif isinstance(expected, float) and expected == 0:
        holds = (x == 0) & (1 / x == (-torch.inf if repr(expected) == "-0.0" else torch.inf))
    else:
        holds = x == expected
    return math.require(holds, CheckFailed)


@check.exports
def _(onnx: Onnx, x: Wire, expected: Any) -> None:
    wanted = onnx.cast(expected, x.dtype)
    holds = (x == wanted) | ((x != x) & (wanted != wanted))
    onnx.insist(holds, f"a value was {expected!r:.60} when recorded, and now is not")


aten_exports("_assert_async.msg")(lambda onnx, x, message: onnx.insist(x, message))


@op(OTHER, may_raise=True, guards=True, samples=lambda: [call(floats(2, 3), [2, 3])])
def check_shape(input: Tensor, shape: Sequence[int]) -> None:
    """Raise `CheckFailed` unless `input` has this shape."""
    if list(input.shape) != list(shape):
        raise CheckFailed(
            f"a shape that was {list(shape)} when recorded is now {list(input.shape)}"
        )


@check_shape.exports
def _(onnx: Onnx, x: Wire, shape: Sequence[int]) -> None:
    holds = onnx("Shape", x) == onnx.cast(list(shape), torch.int64)
    onnx.insist(holds, f"a shape was {list(shape)} when recorded, and now is not")


@op(OTHER, on_sizes=True, may_raise=True, guards=True, samples=lambda: [call(floats(2, 3), [3, 1])])
def check_strides(input: Tensor, strides: Sequence[int]) -> None:
    """Raise `CheckFailed` unless `input` has these strides, wherever its size is more than 1."""
    pairs = zip(input.stride(), strides, input.shape)
    if input.numel() and any(found != wanted and size > 1 for found, wanted, size in pairs):
        raise CheckFailed(f"strides that should be {list(strides)} are {list(input.stride())}")


check_strides.exports(lambda onnx, x, strides: None)  # ONNX's tensors are all laid out in one way.

"""Identities, copies and casts."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from eagertrace.ops.formula import Array, Math
from eagertrace.ops.onnx import Onnx, Wire, along, aten_exports, is_number
from eagertrace.ops.registry import OTHER, POINTWISE, VIEW, Args, aten, op
from eagertrace.ops.samples import bools, call, floats, integers


def _its_input(args: Args) -> Any:
    return args["input"]


@op(VIEW, "alias", neutral=_its_input, samples=lambda: [call(floats(2, 3))])
def identity(input: Tensor) -> Tensor:
    """Pass on the same memory."""
    return input[...]


identity.exports(lambda onnx, x: x)


@op(
    OTHER,
    whole=True,
    views="inputs",
    neutral=lambda args: args["inputs"],
    samples=lambda: [call([floats(2), floats(3, 1)])],
)
def identity_n(inputs: Sequence[Tensor]) -> list[Tensor]:
    """Pass on the memory of each tensor in a list."""
    return [input[...] for input in inputs]


identity_n.exports(lambda onnx, inputs: inputs)


@op(
    POINTWISE,
    samples=lambda: [call(floats(2, 3))],
    whole=True,
    neutral=_its_input,
    formula=lambda math, x: x,
)
def snapshot(input: Tensor) -> Tensor:
    """Copy the values as they are now, so that later writes do not reach them."""
    return torch.clone(input)


@op(VIEW, "detach", samples=lambda: [call(floats(2, 3))], stops_gradient=True, neutral=_its_input)
def detach(input: Tensor) -> Tensor:
    """Pass on the same memory, but no gradient."""
    return torch.detach(input)


detach.exports(lambda onnx, x: x)


@op(VIEW, samples=lambda: [call(floats(2, 3))], stops_gradient=True, neutral=_its_input)
def data(input: Tensor) -> Tensor:
    """Like `detach`, but autograd does not learn of writes to the result: `input.data`."""
    return input.data


data.exports(lambda onnx, x: x)


@op(
    POINTWISE,
    "clone lift_fresh_copy",
    selects=True,
    samples=lambda: [
        call(floats(3, 19).T),
        call(floats(3, 19).T, memory_format=torch.contiguous_format),
    ],
    neutral=_its_input,
    formula=lambda math, x, memory_format: x,
)
def clone(input: Tensor, *, memory_format: torch.memory_format = torch.preserve_format) -> Tensor:
    """Copy a tensor."""
    return torch.clone(input, memory_format=memory_format)


@op(OTHER, samples=lambda: [call(floats(3, 4).T)], views="input")
def contiguous(input: Tensor) -> Tensor:
    """The tensor itself if its elements lie in row-major order, else such a copy."""
    return input.contiguous()


contiguous.exports(lambda onnx, x: x)


@op(
    POINTWISE,
    samples=lambda: [
        call(floats(19), torch.float64),
        call(bools(19), torch.float32),
        call(integers(3, 19), torch.bool),
    ],
    neutral=_its_input,
    formula=lambda math, x, dtype: x,
)
def to(input: Tensor, dtype: torch.dtype) -> Tensor:
    """Copy a tensor to another dtype."""
    return input.to(dtype, copy=True)


@to.stands_for("_to_copy")
def _(
    input: Any,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    non_blocking: bool = False,
    **others: Any,
) -> Args | None:
    stays = device in (None, input.device) and not others
    return to.bind(input, dtype or input.dtype) if stays else None


aten(OTHER, "_to_copy")(None)  # It cannot fail, so no write before it needs a copy to undo it.


@aten(OTHER, "copy_ fill_.Scalar fill_.Tensor zero_")
def _(math: Math, target: Array, source: Array = 0, non_blocking: bool = False) -> None:
    math.write(target, source)


@aten_exports("copy_ fill_.Scalar fill_.Tensor zero_")
def _(onnx: Onnx, target: Wire, source: Any = 0, non_blocking: bool = False) -> Wire:
    return onnx.filled(onnx("Shape", target), source)


aten_exports("_to_copy")(lambda onnx, x, *placement: x)


@aten_exports("as_strided as_strided_copy")
def _(onnx: Onnx, x: Wire, size: Sequence[Any], stride: Sequence[Any], offset: Any) -> Any:
    """Only within the tensor's own elements, since ONNX knows no memory around them."""
    if offset is not None:
        return NotImplemented
    is_pooled = x.shape[2:] == onnx.shape[2:] == (1, 1) and x.shape[:2] == onnx.shape[:2]
    if is_pooled and is_number(stride[1], 1) and is_number(stride[0], size[1]):
        return x  # Torch restrides a mean over images like this, and it changes no element.
    if not x.is_contiguous or sum((n - 1) * step for n, step in zip(size, stride)) >= prod(x.shape):
        return NotImplemented
    steps = (
        along(onnx.count(n) * s, dim, len(size)) for dim, (n, s) in enumerate(zip(size, stride))
    )
    return onnx("Gather", x.flatten(), sum(steps, onnx.cast(0, torch.int64)))

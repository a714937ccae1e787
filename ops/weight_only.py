"""Weight-only quantization: floats times a matrix that is stored in 8 or 4 bits.

Each row of the matrix is cut into groups, and an element is its group's scale times a level. The
rows are padded with zeros to whole groups, and to a multiple of `BLOCK`.

    int8 codes    [rows, padded]       A code is its own level.
    uint8 codes   [rows, padded / 2]   Two to a byte, the first in the low bits. See `LEVELS`.
    scales        [rows, groups]

Scales are made in bfloat16, so a scale times a level is exact in float32.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eagertrace.ops import costs
from eagertrace.ops.formula import Array, Math
from eagertrace.ops.indexing import embedding
from eagertrace.ops.matrix import linear
from eagertrace.ops.onnx import Onnx, Wire, sliced
from eagertrace.ops.registry import OTHER, op
from eagertrace.ops.samples import call, floats, integers

BLOCK = 32
_CHUNK = 1 << 20  # Elements that are rounded at a time, which bounds the memory that it takes.


def _level(code: Any, nearest: Callable[[Any], Any]) -> Any:
    """Weights cluster around zero, and so do these. The cubic is exact in float32.

    It follows the least-squares levels for bell-shaped groups whose extreme is the lowest level.
    """
    k = code - 8
    return nearest(k * (11.25 + k * (3 / 32 + k * (21 / 256))))


LEVELS = [_level(code, round) for code in range(16)]  # From -126 to 111.
_PAIRS = [level for byte in range(256) for level in (LEVELS[byte & 15], LEVELS[byte >> 4])]


def padded_columns(codes: Any) -> int:
    return int(codes.shape[1]) * (2 if codes.dtype is torch.uint8 else 1)


def quantize_weight(weight: Tensor, bits: int, group_size: int) -> tuple[Tensor, Tensor]:
    """The codes and the scales of a finite matrix."""
    columns = weight.shape[1]
    group_size = min(group_size, columns + -columns % BLOCK)
    padded = columns + -columns % math.lcm(group_size, BLOCK)
    chunks = []
    for rows in weight.detach().split(max(_CHUNK // padded, 1)):
        groups = F.pad(rows.float().contiguous(), [0, padded - columns]).view(
            len(rows), -1, group_size
        )
        chunks.append((_to_bytes if bits == 8 else _to_nibbles)(groups))
    # Neither is a view, since guards check those more slowly.
    codes, scales = (torch.cat([part.flatten(1) for part in parts]) for parts in zip(*chunks))
    return codes, scales


def _to_bytes(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = (groups.abs().amax(2, keepdim=True) / 127).bfloat16()
    return (groups / scales).nan_to_num().round().clamp(-127, 127).to(torch.int8), scales


def _to_nibbles(groups: Tensor) -> tuple[Tensor, Tensor]:
    """A scale may be negative, so that each group's extreme gets the level farthest from zero."""
    scales = (groups.gather(2, groups.abs().argmax(2, keepdim=True)) / LEVELS[0]).bfloat16()
    levels = groups.new_tensor(LEVELS)
    codes = torch.bucketize((groups / scales).nan_to_num(), (levels[1:] + levels[:-1]) / 2)
    codes = codes.to(torch.uint8).flatten(1)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales


def _check(codes: Tensor, scales: Tensor, columns: int, dtype: torch.dtype) -> None:
    """They may come from a file, and native code relies on their shapes."""
    if codes.dtype not in (torch.int8, torch.uint8) or not scales.is_floating_point():
        raise TypeError(
            f"Codes are int8 or uint8 and scales floats, not {codes.dtype} and {scales.dtype}."
        )
    if not dtype.is_floating_point:
        raise TypeError(f"A quantized weight is for floats, not {dtype}.")
    are_matrices = codes.ndim == scales.ndim == 2 and len(codes) == len(scales) and scales.shape[1]
    if not are_matrices or padded_columns(codes) % math.lcm(scales.shape[1], BLOCK):
        raise ValueError(f"Codes {list(codes.shape)} do not go with scales {list(scales.shape)}.")
    if not 0 < columns <= padded_columns(codes):
        raise ValueError(f"These codes hold up to {padded_columns(codes)} columns, not {columns}.")


def _pairs(codes: Tensor) -> Tensor:
    return torch.tensor(_PAIRS, dtype=torch.float32, device=codes.device)


def _matrix(codes: Tensor, scales: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    _check(codes, scales, columns, dtype)
    if codes.dtype is torch.int8:
        return _scaled(codes.float(), scales, columns, dtype)
    # Two floats are moved as one integer, which is three times as fast.
    pairs = _pairs(codes).view(torch.int64).index_select(0, codes.flatten().int())
    return _scaled(pairs.view(codes.shape).view(torch.float32), scales, columns, dtype)


def _scaled(levels: Tensor, scales: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    groups = levels.unflatten(-1, (scales.shape[-1], levels.shape[-1] // scales.shape[-1]))
    groups *= scales.unsqueeze(-1).float()
    return groups.flatten(-2)[..., :columns].to(dtype).contiguous()


def _formula(math: Math, codes: Array, scales: Array, columns: int) -> Array:
    *rows, groups = scales.shape
    levels = codes.to(torch.float32)
    if codes.dtype is torch.uint8:
        high = math.floor(levels * (1 / 16))
        pair = [_level(code, math.round).unsqueeze(-1) for code in (levels - high * 16, high)]
        levels = math.where(math.positions([2], 0) == 0, *pair)
    weight = levels.reshape([*rows, groups, -1]) * scales.to(torch.float32).unsqueeze(-1)
    return weight.reshape([*rows, -1]).narrow(len(rows), 0, columns)


def _form(onnx: Onnx, codes: Wire, scales: Wire, columns: int) -> Wire:
    """The file holds the codes. A runtime works out a weight's floats when it loads the model."""
    *rows, groups = onnx.sizes(scales)
    width = onnx.size(codes, -1) * (1 if codes.dtype is torch.int8 else 2)
    if codes.dtype is torch.int8:
        levels = codes.to(torch.float32)
    else:
        levels = onnx("Gather", onnx.reshape(onnx.cast(_PAIRS, torch.float32), [256, 2]), codes)
    weight = onnx.reshape(levels, [*rows, groups, width // groups]) * scales.unsqueeze(-1)
    return onnx.cast(sliced(onnx, onnx.reshape(weight, [*rows, width]), -1, 0, columns))


def _weights(rows: int, columns: int) -> list[tuple[Tensor, Tensor]]:
    weights = [quantize_weight(floats(rows, columns), bits, 32) for bits in (8, 4)]
    return [(codes, scales.float()) for codes, scales in weights]


@op(
    OTHER,
    whole=True,
    on_codes=True,
    flops=lambda args, result: math.prod(result.shape),
    samples=lambda: [call(*weight, 70) for weight in _weights(5, 70)],
)
def dequantize_weight(
    codes: Tensor, scales: Tensor, columns: int, *, dtype: torch.dtype = torch.float32
) -> Tensor:
    """The matrix that 8-bit or 4-bit codes and the scales of their groups stand for."""
    return _matrix(codes, scales, columns, dtype)


dequantize_weight.scalar(
    lambda math, codes, scales, columns, _: _formula(math, codes, scales, columns)
)
dequantize_weight.exports(
    lambda onnx, codes, scales, columns, _: _form(onnx, codes, scales, columns)
)


@op(
    OTHER,
    whole=True,
    on_codes=True,
    by_rows=lambda args: ["input"],
    flops=costs.product("input"),
    samples=lambda: [call(floats(2, 3, 70), *weight, 70, floats(9)) for weight in _weights(9, 70)],
)
def weight_only_linear(
    input: Tensor, codes: Tensor, scales: Tensor, columns: int, bias: Tensor | None = None
) -> Tensor:
    """`linear` with the weight that `dequantize_weight` would give."""
    return F.linear(input, _matrix(codes, scales, columns, input.dtype), bias)


@weight_only_linear.exports
def _(onnx: Onnx, x: Wire, codes: Wire, scales: Wire, columns: int, bias: Wire) -> Wire:
    form: Any = linear.onnx
    return form(onnx, x, _form(onnx, codes, scales, columns), bias)


@op(
    OTHER,
    whole=True,
    on_codes=True,
    may_raise=True,
    flops=lambda args, result: math.prod(result.shape),
    samples=lambda: [call(integers(9, 2, 3), *weight, 70) for weight in _weights(9, 70)],
)
def weight_only_embedding(
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    columns: int,
    *,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`embedding` with the weight that `dequantize_weight` would give."""
    _check(codes, scales, columns, dtype)
    rows = F.embedding(input, codes)
    if codes.dtype is torch.uint8:
        rows = F.embedding(rows.int(), _pairs(codes).view(256, 2)).flatten(-2)
    return _scaled(rows.float(), F.embedding(input, scales), columns, dtype)


@weight_only_embedding.scalar
def _(math: Math, ids: Array, codes: Array, scales: Array, columns: int, dtype: Any) -> Array:
    look_up: Any = embedding.formula
    rows = (look_up(math, ids, x, None).reshape([-1, x.shape[1]]) for x in (codes, scales))
    return _formula(math, next(rows), next(rows), columns)


@weight_only_embedding.exports
def _(onnx: Onnx, ids: Wire, codes: Wire, scales: Wire, columns: int, dtype: Any) -> Wire:
    return _form(onnx, onnx("Gather", codes, ids), onnx("Gather", scales, ids), columns)

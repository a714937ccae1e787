"""Attention."""

from __future__ import annotations

import bisect
import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eagertrace.ops import costs
from eagertrace.ops.onnx import Onnx, Wire, aten_exports
from eagertrace.ops.registry import (
    OTHER,
    Args,
    op,
)
from eagertrace.ops.samples import (
    Call,
    call,
    floats,
)
from eagertrace.ops.variables.expressions import surely


def _attention_samples() -> list[Call]:
    query, key, value = floats(2, 4, 5, 8), floats(2, 4, 7, 8), floats(2, 4, 7, 8)
    return [
        call(query, key, value),
        call(query, key, value, floats(5, 7), scale=0.3),
        call(query, key, value, is_causal=True),
        call(query, floats(2, 2, 7, 8), floats(2, 2, 7, 8), enable_gqa=True),
    ]


@op(
    OTHER,
    random=lambda args: args["dropout_p"] > 0,
    flops=costs.attention,
    samples=_attention_samples,
)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Average the values, weighted by the softmax of each query's scaled products with the keys."""
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def hides_nan_below(dtype: torch.dtype, keys: Any) -> int:
    """With fewer keys than lanes and no mask, torch may take a row of NaN for a masked one.

    Gives the least number of keys for which it does not, or 0 if there are never so few.
    """
    limit = _fewest_keys_that_show_nan(dtype)
    return 0 if surely(lambda: keys >= limit) else limit


@functools.cache
def _fewest_keys_that_show_nan(dtype: torch.dtype) -> int:
    def shows_nan(keys: int) -> Any:
        query, key = (torch.ones(1, 1, n, 1, dtype=dtype, device="cpu") for n in (1, keys))
        return scaled_dot_product_attention.kernel(query * math.nan, key, key).isnan().item()

    return bisect.bisect(range(65), False, 1, key=shows_nan)


@scaled_dot_product_attention.stands_for("_scaled_dot_product_flash_attention_for_cpu")
def _(
    query: Any,
    key: Any,
    value: Any,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Any = None,
    scale: float | None = None,
) -> Args | None:
    if is_causal and attn_mask is not None:
        return None
    grouped = query.shape[-3] != key.shape[-3]
    return scaled_dot_product_attention.bind(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=grouped
    )


@scaled_dot_product_attention.exports
def _attend(
    onnx: Onnx,
    query: Wire,
    key: Wire,
    value: Wire,
    mask: Wire = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Wire:
    rank = key.ndim
    if scale is None:
        scale = 1 / onnx.sqrt(onnx.cast(onnx.size(query, -1)))
    if is_causal:
        rows, columns = (onnx.count(onnx.size(x, -2)) for x in (query, key))
        mask = onnx("Unsqueeze", rows, [1]) >= columns
    if enable_gqa:
        heads = query.shape[-3]
        key, value = (
            onnx("Gather", x, [head * x.shape[-3] // heads for head in range(heads)], axis=-3)
            for x in (key, value)
        )
    keys = onnx("Transpose", key, perm=[*range(rank - 2), rank - 1, rank - 2])
    scores = onnx("MatMul", query * onnx.cast(scale), keys)
    if mask is None:
        return onnx("MatMul", onnx("Softmax", scores, axis=-1), value)
    mask = onnx.where(mask, 0.0, -math.inf) if mask.dtype is torch.bool else onnx.cast(mask)
    result = onnx("MatMul", onnx("Softmax", scores + mask, axis=-1), value)
    # A row that is masked whole gives zeros.
    return onnx.where(onnx("ReduceMax", mask, [-1]) == -math.inf, 0, result)


@aten_exports("_scaled_dot_product_flash_attention_for_cpu")
def _(onnx: Onnx, query: Wire, key: Wire, value: Wire, *options: Any) -> Any:
    dropout_p, is_causal, mask, scale = options
    if is_causal and mask is not None:
        return NotImplemented
    grouped = query.shape[-3] != key.shape[-3]
    return _attend(onnx, query, key, value, mask, dropout_p, is_causal, scale, grouped)


@aten_exports("_transformer_encoder_layer_fwd")
def _(onnx: Onnx, x: Wire, width: int, heads: int, *rest: Any) -> Wire:
    """What `nn.TransformerEncoderLayer` runs in eval mode without gradients."""
    mixing, (use_gelu, norm_first, eps), norms, dense = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = rest[15:]
    batch, length, _ = onnx.sizes(x)
    if mask is not None:
        hidden = onnx.cast(mask, torch.bool)
        mask = ~(onnx("Unsqueeze", hidden, [1, 2]) if mask_type == 1 else hidden)

    def linear(x: Wire, weight: Wire, bias: Wire) -> Wire:
        return onnx("MatMul", x, onnx("Transpose", weight)) + bias

    def attend(x: Wire) -> Wire:
        mixed = onnx.reshape(linear(x, *mixing[:2]), [batch, length, 3 * heads, width // heads])
        mixed = onnx("Transpose", mixed, perm=[0, 2, 1, 3])
        parts = onnx("Split", mixed, axis=1, num_outputs=3, outputs=3)
        for part in parts:
            part.shape = (None, heads, None, width // heads)
        merged = onnx("Transpose", _attend(onnx, *parts, mask), perm=[0, 2, 1, 3])
        return linear(onnx.reshape(merged, [batch, length, width]), *mixing[2:])

    def feed_forward(x: Wire) -> Wire:
        return linear(onnx("Gelu" if use_gelu else "Relu", linear(x, *dense[:2])), *dense[2:])

    for block, norm in (attend, norms[:2]), (feed_forward, norms[2:]):
        if norm_first:
            x = x + block(onnx("LayerNormalization", x, *norm, epsilon=eps))
        else:
            x = onnx("LayerNormalization", x + block(x), *norm, epsilon=eps)
    return x

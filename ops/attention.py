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
from eagertrace.ops.onnx import Onnx, Wire, aten_exports, has_any
from eagertrace.ops.registry import OTHER, Args, op
from eagertrace.ops.samples import Call, call, floats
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
    if is_causal:
        rows, columns = (onnx.count(onnx.size(x, -2)) for x in (query, key))
        is_seen = rows.unsqueeze(1) >= columns
        mask = is_seen if mask is None else onnx.where(is_seen, _as_bias(onnx, mask), -math.inf)
    if enable_gqa:
        heads = onnx.size(query, -3)
        key, value = (
            onnx("Gather", x, onnx.count(heads) * onnx.size(x, -3) / heads, axis=-3)
            for x in (key, value)
        )
    result = onnx("MatMul", attention_weights(onnx, query, key, mask, scale), value)
    if mask is None:
        return result
    is_open = has_any(onnx, mask if mask.dtype is torch.bool else mask != -math.inf, -1, True)
    return onnx.where(is_open, result, 0)  # A row that is masked whole gives zeros.


def attention_weights(onnx: Onnx, query: Wire, key: Wire, mask: Wire, scale: Any) -> Wire:
    if scale is None:
        scale = 1 / onnx.sqrt(onnx.cast(onnx.size(query, -1), onnx.dtype))
    scores = onnx("MatMul", query * onnx.cast(scale, onnx.dtype), key.movedim(-1, -2))
    return onnx("Softmax", scores if mask is None else scores + _as_bias(onnx, mask), axis=-1)


def _as_bias(onnx: Onnx, mask: Wire) -> Wire:
    return onnx.where(mask, 0.0, -math.inf) if mask.dtype is torch.bool else mask


@aten_exports("_scaled_dot_product_flash_attention_for_cpu")
def _(onnx: Onnx, query: Wire, key: Wire, value: Wire, *options: Any) -> Any:
    dropout_p, is_causal, mask, scale = options
    grouped = query.shape[-3] != key.shape[-3]
    return _attend(onnx, query, key, value, mask, dropout_p, is_causal, scale, grouped)

"""Formulas for the ATen ops that autograd runs back through norms, lookups and attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from eagertrace.ops.attention import hides_nan_below
from eagertrace.ops.formula import Array, Math, along, centre
from eagertrace.ops.registry import OTHER, aten

# Scores in all. Torch's attention never stores them, and so wins once they outgrow the cache.
_MOST_SCORES = 1 << 20


@aten(OTHER, "native_layer_norm_backward")
def _(
    math: Math,
    grad: Array,
    x: Array,
    shape: Sequence[int],
    mean: Array,
    scale: Array,
    weight: Array | None,
    bias: Array | None,
    wanted: Sequence[bool],
) -> tuple[Array, ...]:
    leading, dims = range(x.ndim - len(shape)), range(-len(shape), 0)
    kept = [*x.shape[: len(leading)], *[1] * len(shape)]
    mean, scale = mean.reshape(kept), scale.reshape(kept)
    normal = (x - mean) * scale
    inner = grad if weight is None else grad * weight
    level = centre(math, inner, dims).to(inner.dtype)
    grad_x = math.fma(normal, -(inner * normal).mean(dims), inner - level) * scale
    if not leading:
        return grad_x, grad * normal, grad
    return grad_x, (grad * normal).sum(leading), grad.sum(leading)


@aten(OTHER, "native_batch_norm_backward")
def _(
    math: Math,
    grad: Array,
    x: Array,
    weight: Array | None,
    running_mean: Array,
    running_var: Array,
    mean: Array,
    scale: Array,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> tuple[Array, ...]:
    dims = [0, *range(2, x.ndim)]
    if not training:
        mean, scale = running_mean, 1 / math.sqrt(running_var + eps)
    mean, scale = along(mean, 1, x.ndim), along(scale, 1, x.ndim)
    gain = scale if weight is None else scale * along(weight, 1, x.ndim)
    total, moment = grad.sum(dims), ((x - mean) * grad).sum(dims) * scale
    if training:
        count = x.size(dims)
        grad = math.fma(mean - x, moment * scale / count, grad - total / count)
    return grad * gain, moment, total


@aten(OTHER, "native_group_norm_backward")
def _(
    math: Math, grad: Array, x: Array, mean: Array, scale: Array, weight: Array | None, *sizes: Any
) -> tuple[Array, ...]:
    batch, channels, area, groups, _ = sizes
    grad, x = (each.reshape([batch, groups, channels // groups, area]) for each in (grad, x))
    mean, scale = (each.reshape([batch, groups, 1, 1]) for each in (mean, scale))
    weight = 1 if weight is None else weight.reshape([groups, -1, 1])
    level, moment = centre(math, grad, 3).to(x.dtype), ((x - mean) * grad).sum(3) * scale
    shift = centre(math, level * weight, 2).to(x.dtype)
    slope = (moment * weight).mean(2) / area * scale
    grad_x = math.fma(mean - x, slope, grad * weight - shift) * scale
    return grad_x, moment.sum(0), level.sum(0) * area


@aten(OTHER, "embedding_dense_backward", may_raise=True)
def _(math: Math, grad: Array, ids: Array, rows: int, padding: int, by_frequency: bool) -> Array:
    if by_frequency:
        return NotImplemented
    ids, grad = ids.reshape([-1, 1]), grad.reshape([-1, grad.shape[-1]])
    table = math.empty(math.shape)
    math.write(table, 0)
    math.put(
        table, {0: ids}, grad if padding < 0 else math.where(ids == padding, 0, grad), add=True
    )
    return table


@aten(OTHER, "upsample_nearest2d_backward")
def _(math: Math, grad: Array, size: Sequence[int], shape: Sequence[int], *scales: Any) -> Array:
    batch, channels, height, width = shape
    down, across = size[0] // height, size[1] // width
    is_whole = (height * down, width * across) == tuple(size)
    if not is_whole or any(s not in (None, n) for s, n in zip(scales, (down, across))):
        return NotImplemented
    return grad.reshape([batch, channels, height, down, width, across]).sum([3, 5])


def _swapped(x: Array) -> Array:
    return x.permute([0, 1, 3, 2])


def has_few_scores(query: Any, key: Any) -> bool:
    batch, heads, length, _ = query.shape
    return batch * heads * length * key.shape[2] <= _MOST_SCORES


def _scores(math: Math, query: Array, key: Array, is_causal: bool, mask: Any, scale: float) -> Any:
    """None where torch's kernel is the better one."""
    if query.shape[:2] != key.shape[:2] or not has_few_scores(query, key):
        return None
    scores = math.matmul(query, _swapped(key)) * scale
    if is_causal:
        is_earlier = math.positions(scores.shape, 3) <= math.positions(scores.shape, 2)
        scores = math.where(is_earlier, scores, -torch.inf)
    return scores if mask is None else scores + mask


# On the CPU it refuses dropout. Where nothing needs the second result, a template serves.
@aten(OTHER, "_scaled_dot_product_flash_attention_for_cpu", random=False)
def _(math: Math, query: Array, key: Array, value: Array, *args: Any) -> Any:
    _, is_causal, mask, scale = args
    scale = query.shape[3] ** -0.5 if scale is None else scale
    if (scores := _scores(math, query, key, is_causal, mask, scale)) is None:
        return NotImplemented
    # A row that is masked whole gives zeros.
    limit = hides_nan_below(query.dtype, key.shape[2]) if mask is None else 0
    skips_nan = limit > 0 and math.full([], key.shape[2], dtype=torch.int64) < limit
    largest = math.where(limit > 0 and skips_nan & (scores != scores), -torch.inf, scores).amax(3)
    is_masked = largest == -torch.inf
    largest = math.where(is_masked, 0, largest)
    weights = math.where(limit > 0 and skips_nan & is_masked, 0, math.exp(scores - largest))
    total = weights.sum(3)
    total = math.where(total == 0, 1, total)
    normaliser = largest + math.log(total)
    return math.matmul(weights * (1 / total), value), normaliser


@aten(OTHER, "_scaled_dot_product_flash_attention_for_cpu_backward")
def _(math: Math, grad: Array, query: Array, key: Array, value: Array, *args: Any) -> Any:
    result, normaliser, _, is_causal, mask, scale = args
    scale = query.shape[3] ** -0.5 if scale is None else scale
    expected = (grad.to(torch.float64) * result).sum(3).to(grad.dtype)  # Nearly all of it cancels.
    if (scores := _scores(math, query, key, is_causal, mask, scale)) is None:
        return NotImplemented
    weights = math.exp(scores - normaliser.unsqueeze(3))
    slopes = weights * (math.matmul(grad, _swapped(value)) - expected) * scale
    pairs = (slopes, key), (_swapped(slopes), query), (_swapped(weights), grad)
    return tuple(math.matmul(*pair) for pair in pairs)

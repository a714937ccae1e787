"""Shape rules of the ops that layers come down to only on a GPU."""

from collections.abc import Sequence
from typing import Any

from eagertrace.ops.shapes.common import Layout, Shape, alike, fits, have_shape, require, shape_rule
from eagertrace.ops.shapes.layers import Shapes, row_statistics

shape_rule("native_dropout")(lambda x, p, train: [x.shape] * 2)


@shape_rule("cudnn_batch_norm")
def _(x: Layout, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Shapes:
    have_shape(x.shape[1:2], weight, bias, mean, variance)
    return [x.shape, *[x.shape[1:2] if options[0] else (0,)] * 2, (0,)]


@shape_rule("cudnn_batch_norm_backward")
def _(x: Layout, grad: Layout, *rest: Any) -> Shapes:
    have_shape(x.shape[1:2], *rest[:5])
    return [alike(x.shape, grad.shape), x.shape[1:2], x.shape[1:2]]


@shape_rule("_fused_rms_norm")
def _(x: Layout, row: Sequence[Any], weight: Any, eps: Any) -> Shapes:
    return [x.shape, row_statistics(x, row, weight)]


@shape_rule("_fused_rms_norm_backward")
def _(grad: Layout, x: Layout, row: Sequence[Any], scale: Any, weight: Any, _: Any) -> Shapes:
    have_shape(row_statistics(x, row, weight), scale)
    return [alike(x.shape, grad.shape), tuple(row)]


# Attention. Besides its result it gives what its backward needs: sums, lengths and random state.


def _attended(query: Layout, key: Layout, value: Layout, mask: Layout | None = None) -> Shape:
    batch, heads, queries, width = query.shape
    require(int(heads) % int(key.shape[1]) == 0)
    have_shape((batch, *key.shape[1:3], int(width)), key)
    alike(key.shape[:3], value.shape[:3])
    fits(mask, (batch, heads, queries, key.shape[2]))
    return batch, heads, queries, int(value.shape[3])


def _lengths(query: Layout, key: Layout) -> list[Any]:
    return [query.shape[2], key.shape[2]]


@shape_rule("_scaled_dot_product_efficient_attention")
def _(query: Layout, key: Layout, value: Layout, mask: Any, has_sums: bool, *_: Any) -> Shapes:
    result = _attended(query, key, value, mask)
    return [result, (*result[:2], (result[2] + 31) // 32 * 32 if has_sums else 0), (), ()]


@shape_rule("_scaled_dot_product_efficient_attention_backward")
def _(grad: Layout, query: Layout, key: Layout, value: Layout, mask: Any, *rest: Any) -> Shapes:
    result, *_, wanted, _, _ = rest
    require(not wanted[3])  # The mask's gradient has gaps at some lengths.
    have_shape(_attended(query, key, value, mask), grad, result)
    return [query.shape, key.shape, value.shape, None]


@shape_rule("_scaled_dot_product_flash_attention")
def _(query: Layout, key: Layout, value: Layout, *options: Any) -> Shapes:
    result = alike(query.shape, _attended(query, key, value))
    return [result, result[:3], None, None, *_lengths(query, key), (2,), (), (0,)]


@shape_rule("_scaled_dot_product_flash_attention_backward")
def _(grad: Layout, query: Layout, key: Layout, value: Layout, *rest: Any) -> Shapes:
    have_shape(_attended(query, key, value), grad, rest[0])
    alike(_lengths(query, key), rest[4:6])
    return [query.shape, key.shape, value.shape]


@shape_rule("_scaled_dot_product_cudnn_attention")
def _(query: Layout, key: Layout, value: Layout, mask: Any, *options: Any) -> Shapes:
    result = _attended(query, key, value, mask)
    return [result, (*result[:3], 1), None, None, *_lengths(query, key), (), (), None]


@shape_rule("_scaled_dot_product_cudnn_attention_backward")
def _(grad: Layout, query: Layout, key: Layout, value: Layout, *rest: Any) -> Shapes:
    have_shape(_attended(query, key, value, rest[4]), grad, rest[0])
    alike(_lengths(query, key), rest[7:9])
    return [query.shape, key.shape, value.shape]

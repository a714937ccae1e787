"""Shape rules of layers and losses, and of their backward ops."""

import math
from collections.abc import Sequence
from typing import Any

from eagertrace.ops.layer_gradients import has_few_scores
from eagertrace.ops.shapes.common import (
    UNKNOWN_SHAPE,
    Layout,
    Shape,
    alike,
    broadcast,
    fits,
    have_shape,
    per_dimension,
    replaced,
    require,
    shape_rule,
    wrapped,
)

Shapes = list[Shape | None]


@shape_rule("mm bmm")
def _product(a: Layout, b: Layout) -> Shape:
    require(a.shape[-1] == b.shape[-2])
    return (*alike(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])


@shape_rule("addmm baddbmm")
def _(bias: Layout, a: Layout, b: Layout, *factors: Any) -> Shape:
    fits(bias, shape := _product(a, b))
    return shape


@shape_rule("mv dot")
def _(a: Layout, vector: Layout) -> Shape:
    require(a.shape[-1] == vector.shape[0])
    return a.shape[:-1]


@shape_rule("_trilinear")
def _(first: Layout, weight: Layout, second: Layout, *dims: Any) -> Shape:
    """Only as `bilinear` calls it."""
    require([*map(list, dims[:4])] == [[1, 3], [0], [1, 2], [2, 3]])
    rows, (outputs, *widths) = first.shape[0], weight.shape
    have_shape((rows, widths[0]), first)
    have_shape((rows, widths[1]), second)
    return rows, outputs


def _windows(
    size: Any, kernel: int, stride: int, padding: int, dilation: int, *, ceil: bool
) -> Any:
    room = size + 2 * padding - dilation * (kernel - 1) - 1
    require(room >= 0)
    count = (room + (stride - 1) * ceil) // stride + 1
    # A last window has to start within the image or the padding before it.
    return count - 1 if ceil and (count - 1) * stride >= size + padding else count


@shape_rule("convolution")
def _convolved(x: Layout, weight: Layout, bias: Layout | None, *options: Any) -> Shape:
    stride, padding, dilation, is_transposed, extra, groups = options
    require(len(x.shape) == len(weight.shape))
    outputs, inputs, *kernel = map(int, weight.shape)
    listed = [per_dimension(each, len(kernel)) for each in (stride, padding, dilation, extra)]
    if is_transposed:
        inputs, outputs = outputs, inputs * int(groups)
        sizes = [
            (size - 1) * s - 2 * p + d * (k - 1) + e + 1
            for size, k, s, p, d, e in zip(x.shape[2:], kernel, *listed)
        ]
    else:
        inputs *= int(groups)
        sizes = [_windows(*each, ceil=False) for each in zip(x.shape[2:], kernel, *listed[:3])]
    require(x.shape[1] == inputs)
    have_shape([outputs], bias)
    return (x.shape[0], outputs, *sizes)


@shape_rule("convolution_backward")
def _(grad: Layout, x: Layout, weight: Layout, bias_sizes: Any, *options: Any) -> Shapes:
    alike(grad.shape, _convolved(x, weight, None, *options[:-1]))
    return [x.shape, weight.shape, (grad.shape[1],)]


def _pooled(x: Layout, rank: int, kernel: Any, stride: Any, *options: Any) -> Shape:
    padding, dilation, ceil = options
    listed = [per_dimension(each, rank) for each in (kernel, stride or kernel, padding, dilation)]
    return (
        *x.shape[:-rank],
        *(_windows(*each, ceil=ceil) for each in zip(x.shape[-rank:], *listed)),
    )


def _averaged(x: Layout, rank: int, kernel: Any, stride: Any, padding: Any, *options: Any) -> Shape:
    return _pooled(x, rank, kernel, stride, padding, [1], options[0])


shape_rule("max_pool2d_with_indices")(lambda x, *options: [_pooled(x, 2, *options)] * 2)
shape_rule("max_pool3d_with_indices")(lambda x, *options: [_pooled(x, 3, *options)] * 2)
shape_rule("avg_pool2d")(lambda x, *options: _averaged(x, 2, *options))
shape_rule("avg_pool3d")(lambda x, *options: _averaged(x, 3, *options))


@shape_rule("max_pool2d_with_indices_backward")
def _(grad: Layout, x: Layout, *options: Any) -> Shape:
    have_shape(_pooled(x, 2, *options[:-1]), grad, options[-1])
    return x.shape


@shape_rule("avg_pool2d_backward")
def _(grad: Layout, x: Layout, *options: Any) -> Shape:
    have_shape(_averaged(x, 2, *options), grad)
    return x.shape


@shape_rule("""
    _adaptive_avg_pool2d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d
    upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d _upsample_bilinear2d_aa
    _upsample_bicubic2d_aa
""")
def _(x: Layout, size: Sequence[Any], *options: Any) -> Shape:
    return (*x.shape[: -len(size)], *size)


@shape_rule("_adaptive_avg_pool2d_backward")
def _(grad: Layout, x: Layout) -> Shape:
    alike(grad.shape[:-2], x.shape[:-2])
    return x.shape


@shape_rule("upsample_nearest2d_backward upsample_bilinear2d_backward")
def _(grad: Layout, size: Sequence[Any], input_size: Sequence[Any], *options: Any) -> Shape:
    alike(grad.shape, (*input_size[:2], *size))
    return tuple(input_size)


def row_statistics(x: Layout, row: Sequence[Any], *parameters: Layout | None) -> Shape:
    have_shape(alike(x.shape[-len(row) :], row), *parameters)
    return (*x.shape[: -len(row)], *[1] * len(row))


@shape_rule("native_layer_norm")
def _(x: Layout, row: Sequence[Any], weight: Any, bias: Any, eps: float) -> Shapes:
    return [x.shape, *[row_statistics(x, row, weight, bias)] * 2]


@shape_rule("native_layer_norm_backward")
def _(grad: Layout, x: Layout, row: Sequence[Any], mean: Any, scale: Any, *rest: Any) -> Shapes:
    have_shape(row_statistics(x, row, *rest[:2]), mean, scale)
    return [alike(x.shape, grad.shape), tuple(row), tuple(row)]


@shape_rule("native_batch_norm")
def _(x: Layout, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Shapes:
    have_shape(x.shape[1:2], weight, bias, mean, variance)
    has_statistics = options[0] or x.device.type != "cpu"
    return [x.shape, *[x.shape[1:2] if has_statistics else (0,)] * 2]


@shape_rule("native_batch_norm_backward")
def _(grad: Layout, x: Layout, *rest: Any) -> Shapes:
    have_shape(x.shape[1:2], *rest[: 5 if rest[5] else 3])
    return [alike(x.shape, grad.shape), x.shape[1:2], x.shape[1:2]]


def _group_statistics(x: Layout, batch: Any, channels: Any, area: Any, groups: Any) -> Shape:
    alike((*x.shape[:2], math.prod(x.shape[2:])), (batch, channels, area))
    require(channels % groups == 0)
    return batch, int(groups)


@shape_rule("native_group_norm")
def _(x: Layout, weight: Any, bias: Any, *sizes: Any) -> Shapes:
    have_shape(x.shape[1:2], weight, bias)
    return [x.shape, *[_group_statistics(x, *sizes[:4])] * 2]


@shape_rule("native_group_norm_backward")
def _(grad: Layout, x: Layout, mean: Any, scale: Any, weight: Any, *sizes: Any) -> Shapes:
    have_shape(_group_statistics(x, *sizes[:4]), mean, scale)
    have_shape(x.shape[1:2], weight)
    return [alike(x.shape, grad.shape), x.shape[1:2], x.shape[1:2]]


@shape_rule("_softmax_backward_data _log_softmax_backward_data")
def _(grad: Layout, y: Layout, *options: Any) -> Shape:
    return alike(grad.shape, y.shape)


@shape_rule("glu")
def _halved(x: Layout, dim: int) -> Shape:
    require(x.shape[dim] % 2 == 0)
    return replaced(x.shape, wrapped(dim, x), x.shape[dim] // 2)


@shape_rule("glu_backward")
def _(grad: Layout, x: Layout, dim: int) -> Shape:
    have_shape(_halved(x, dim), grad)
    return x.shape


shape_rule("log_sigmoid_forward")(lambda x: [x.shape] * 2)
shape_rule("log_sigmoid_backward")(lambda grad, x, buffer: alike(grad.shape, x.shape))
shape_rule("_prelu_kernel_backward")(lambda *all: [broadcast(*(x.shape for x in all))] * 2)


def _attended(query: Layout, key: Layout, value: Layout, mask: Layout | None) -> Shape:
    batch, heads, queries, width = query.shape
    require(int(heads) % int(key.shape[1]) == 0)
    have_shape((batch, *key.shape[1:3], int(width)), key, value)
    fits(mask, (batch, heads, queries, key.shape[2]))
    return query.shape


@shape_rule("_scaled_dot_product_flash_attention_for_cpu")
def _(query: Layout, key: Layout, value: Layout, *options: Any) -> Shapes:
    return [_attended(query, key, value, options[2]), query.shape[:3]]


@shape_rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def _(grad: Layout, query: Layout, key: Layout, value: Layout, *rest: Any) -> Shapes:
    have_shape(_attended(query, key, value, rest[4]), grad, rest[0])
    have_shape(query.shape[:3], rest[1])
    has_few_scores(query, key)  # Its formula needs the answer, which makes this a condition.
    return [query.shape, key.shape, value.shape]


def _self_attended(x: Layout, width: int, heads: int, mask: Layout | None, kind: Any) -> Shape:
    batch, length, _ = x.shape
    require(x.shape[2] == width)
    masks = {0: (length, length), 1: (batch, length), 2: (batch, heads, length, length)}
    require(mask is None or kind in masks)
    have_shape(masks.get(kind, ()), mask)
    return x.shape


@shape_rule("mkldnn_rnn_layer")
def _(x: Layout, inner: Layout, outer: Layout, *rest: Any) -> Shapes:
    """With gradients it also gives a workspace, whose size only oneDNN knows."""
    (length, batch, features), width = x.shape, outer.shape[1]
    require(features == inner.shape[1])
    have_shape((batch, width), *rest[2:4])
    return [(length, batch, width), (batch, width), (batch, width), UNKNOWN_SHAPE]


@shape_rule("_transformer_encoder_layer_fwd")
def _(x: Layout, width: int, heads: int, *rest: Any) -> Shape:
    return _self_attended(x, width, heads, *rest[-2:])


@shape_rule("_native_multi_head_attention")
def _(query: Layout, key: Layout, value: Layout, width: int, heads: int, *rest: Any) -> Shapes:
    mask, _, is_averaged, kind = rest[-4:]
    have_shape(query.shape, key, value)
    batch, length, _ = _self_attended(query, width, heads, mask, kind)
    outer = (batch,) if is_averaged else (batch, heads)
    return [query.shape, (*outer, length, length)]


def _loss(shape: Shape, reduction: int) -> Shape:
    return () if reduction else shape


@shape_rule("mse_loss smooth_l1_loss huber_loss")
def _(x: Layout, target: Layout, reduction: int, *options: Any) -> Shape:
    return _loss(broadcast(x.shape, target.shape), reduction)


@shape_rule("mse_loss_backward smooth_l1_loss_backward huber_loss_backward")
def _(grad: Layout, x: Layout, target: Layout, *options: Any) -> Shape:
    return alike(x.shape, broadcast(grad.shape, x.shape, target.shape))


@shape_rule("binary_cross_entropy binary_cross_entropy_with_logits")
def _(x: Layout, target: Layout, *rest: Any) -> Shape:
    for weight in rest[:-1]:
        fits(weight, x.shape)
    return _loss(alike(x.shape, target.shape), rest[-1])


@shape_rule("binary_cross_entropy_backward")
def _(grad: Layout, x: Layout, target: Layout, weight: Layout | None, reduction: int) -> Shape:
    fits(grad, x.shape)
    fits(weight, x.shape)
    return alike(x.shape, target.shape)


def _picked(x: Layout, target: Layout, weight: Layout | None, reduction: int) -> Shape:
    dim = min(len(x.shape) - 1, 1)
    have_shape([x.shape[dim]], weight)
    return _loss(alike(target.shape, replaced(x.shape, dim)), reduction)


@shape_rule("nll_loss_forward nll_loss2d_forward")
def _(x: Layout, target: Layout, weight: Layout | None, reduction: int, ignored: Any) -> Shapes:
    return [_picked(x, target, weight, reduction), ()]


@shape_rule("nll_loss_backward nll_loss2d_backward")
def _(grad: Layout, x: Layout, target: Layout, weight: Any, reduction: int, *rest: Any) -> Shape:
    have_shape(_picked(x, target, weight, reduction), grad)
    return x.shape

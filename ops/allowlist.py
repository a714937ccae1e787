"""Which ATen ops a file may name, and what some kernels take on trust.

Every declared op may be named. Of the others, only those listed here or tagged as pointwise may:
they touch nothing but their tensors, and they check their arguments or have a condition below.
"""

from __future__ import annotations

import copy
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eagertrace.ops.custom import is_built_in
from eagertrace.ops.fallback import fallback_op
from eagertrace.ops.private import torch_ops
from eagertrace.ops.registry import REGISTRY, Op

USER = "user."
# With their in-place twins. These raise on arguments that do not fit.
_CHECKING = """
    _adaptive_avg_pool2d _adaptive_avg_pool3d _assert_async _cdist_forward _index_put_impl
    _is_all_true _is_any_true _linalg_check_errors _linalg_det _linalg_slogdet _linalg_solve_ex
    _local_scalar_dense _log_softmax _prelu_kernel _prelu_kernel_backward _safe_softmax _softmax
    _to_copy _unique2 _unsafe_view adaptive_max_pool2d adaptive_max_pool3d addbmm addmm addmv addr
    alias all amax amin aminmax any arange argmax argmin avg_pool2d avg_pool2d_backward avg_pool3d
    baddbmm bernoulli binary_cross_entropy binary_cross_entropy_backward
    binary_cross_entropy_with_logits bincount bmm bucketize cat channel_shuffle col2im complex
    constant_pad_nd copy count_nonzero cummax cummin cumprod cumsum detach diag_embed diagonal
    diagonal_backward dot elu_backward embedding expand exponential eye fill flip floor_divide full
    full_like gather glu glu_backward grid_sampler_2d hardsigmoid_backward hardswish
    hardswish_backward hardtanh_backward huber_loss huber_loss_backward im2col index index_add
    index_copy index_fill index_put index_select isin kthvalue leaky_relu_backward
    linalg_cholesky_ex linalg_cross linalg_inv_ex linalg_solve_triangular linalg_vector_norm
    linspace log_sigmoid_backward log_sigmoid_forward logcumsumexp logsumexp masked_fill
    masked_scatter masked_select max max_pool3d_with_indices mean median min mish_backward mm
    mse_loss mse_loss_backward multinomial mv nansum native_dropout native_group_norm
    native_layer_norm new_full new_ones new_zeros nll_loss2d_forward nll_loss_forward nonzero norm
    normal ones ones_like permute pixel_shuffle pixel_unshuffle polar prod rand rand_like randint
    randint_like randn randn_like random randperm reflection_pad1d reflection_pad2d reflection_pad3d
    repeat replication_pad1d replication_pad2d replication_pad3d roll scalar_tensor scatter
    scatter_add scatter_reduce searchsorted select select_backward select_scatter slice
    slice_backward slice_scatter smooth_l1_loss softplus_backward sort split split_with_sizes
    squeeze stack std std_mean sum t take topk trace transpose tril triu unbind unfold uniform
    unsafe_split unsafe_split_with_sizes unsqueeze var var_mean vdot view view_as_complex
    view_as_real zero zeros zeros_like
"""
# These hand out memory as they found it, so in a loaded graph it is cleared.
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_NAMES = {*_CHECKING.split(), *_UNINITIALISED}
# By op name: whether a call's tensors fit together, where the kernel does not ask.
CONDITIONS: dict[str, Callable[..., bool]] = {}


def name_in_file(op: Op) -> str:
    """A user's op is marked, so that no built-in op of a later release is ever taken for it."""
    if op.overload is not None:
        return str(op.overload)
    return op.name if is_built_in(op) else USER + op.name


def find(name: str) -> Op | None:
    """The op that a file means by "relu", "user.snake" or "aten.add_.Tensor", if it may name it."""
    match = re.fullmatch(r"aten\.(\w+)\.(\w+)", name, re.ASCII)
    if match is None:
        op = REGISTRY.get(name.removeprefix(USER))
        return op if op is not None and name_in_file(op) == name else None
    overload = getattr(getattr(torch.ops.aten, match[1], None), match[2], None)
    return fallback_op(overload) if torch_ops.is_operator(overload) and _is_safe(overload) else None


def _is_safe(overload: Any) -> bool:
    schema = torch_ops.schema_of(overload)
    outs = [argument.name for argument in schema.arguments if argument.is_out]
    allowed_outs = ["out"] if torch.Tag.pointwise in overload.tags else []
    resizes = torch.Tag.inplace_view in overload.tags or outs not in ([], allowed_outs)
    if resizes or not torch_ops.is_dispatched(overload):
        return False
    if torch_ops.is_composite(overload):
        return False  # No recording holds one, and it would call other ops unguarded.
    name = schema.name.removeprefix("aten::")
    if name in CONDITIONS or torch.Tag.pointwise in overload.tags:
        return True
    name = name.removeprefix("_foreach_").removesuffix("_")
    return name in _NAMES or _is_pointwise(name)


def _is_pointwise(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)


def condition_of(op: Op) -> Callable[..., bool] | None:
    has_out = op.overload is not None and "out" in op.keyword_only
    return _keeps_its_size if has_out else CONDITIONS.get(op.name)


def _keeps_its_size(*args: Any, out: Tensor, **kwargs: Any) -> bool:
    """A pointwise op would resize an `out` of another shape, behind the back of its views."""
    shapes = [x.shape for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    return out.shape == np.broadcast_shapes(*shapes)


@functools.cache
def _guarded(op: Op) -> Op:
    condition, run = condition_of(op), op if op.whole else op.overload or op.kernel
    is_uninitialised = op.name in _UNINITIALISED

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if condition is not None and not condition(*args, **kwargs):
            raise RuntimeError(f"the arguments of {op.name} do not fit together")
        result = run(*args, **kwargs)
        return result.zero_() if is_uninitialised else result

    twin = copy.copy(op)
    twin.kernel = kernel
    return twin


def guarded(op: Op) -> Op:
    """The op, or a twin whose kernel is safe on any arguments and is recorded as the op is."""
    is_one_node = op.whole and REGISTRY.get(op.name) is op
    return _guarded(op) if is_one_node or op.overload or condition_of(op) else op


def _requires(names: str) -> Callable[[Any], Any]:
    def declare(condition: Callable[..., bool]) -> Any:
        CONDITIONS.update(dict.fromkeys(names.split(), condition))
        return condition

    return declare


def _alike(*tensors: Tensor) -> bool:
    return len({(tensor.shape, tensor.dtype) for tensor in tensors}) == 1


def _hold(count: int, *tensors: Tensor | None) -> bool:
    return all(t is None or (t.numel() == count and t.is_contiguous()) for t in tensors)


@_requires("as_strided")
def _(x: Tensor, size: Any, stride: Any, storage_offset: int | None = None) -> bool:
    """Torch lets it reach all of the storage, of which the tensor may be a part."""
    last = sum((length - 1) * step for length, step in zip(size, stride))
    return storage_offset is None and x.is_contiguous() and last < x.numel()


def _scales_fit(before: Any, after: Any, options: tuple[Any, ...]) -> bool:
    """Samples are placed by the scales, if there are any, whatever the sizes are."""
    scales = options[-len(after) :]
    return all(
        scale is None or math.floor(old * scale) == new
        for old, new, scale in zip(before[2:], after, scales, strict=True)
    )


_UPSAMPLING = """
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_bilinear2d_aa
    _upsample_bicubic2d_aa upsample_bicubic2d upsample_bilinear2d upsample_linear1d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
"""


@_requires(_UPSAMPLING)
def _(x: Tensor, size: Any, *options: Any) -> bool:
    return _scales_fit(x.shape, size, options)


@_requires("upsample_bilinear2d_backward upsample_nearest1d_backward upsample_nearest2d_backward")
def _(grad: Tensor, size: Any, input_size: Any, *options: Any) -> bool:
    return _scales_fit(input_size, size, options)


@_requires("reflection_pad1d_backward replication_pad1d_backward")
@_requires("reflection_pad2d_backward replication_pad2d_backward")
def _(grad: Tensor, x: Tensor, padding: Any) -> bool:
    padded = list(x.shape)
    for back, pair in enumerate(zip(padding[::2], padding[1::2], strict=True)):
        padded[-1 - back] += sum(pair)
        if min(pair) < 0:
            return False
    return len(padding) > 0 and x.ndim > len(padding) // 2 and list(grad.shape) == padded


@_requires("smooth_l1_loss_backward")
def _(grad: Tensor, x: Tensor, *options: Any) -> bool:
    return x.is_floating_point()  # On integers it divides by zero.


@_requires("convolution")
def _(x: Tensor, weight: Tensor, *options: Any) -> bool:
    return x.ndim == weight.ndim


@_requires("convolution_backward")
def _(grad: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *options: Any) -> bool:
    *steps, is_transposed, extra, groups = options[:6]
    rank, (outer, inner) = x.ndim - 2, weight.shape[:2]
    taken, given = (outer, inner * groups) if is_transposed else (inner * groups, outer)
    settings = [list(each) * (rank if len(each) == 1 else 1) for each in (*steps, extra)]
    shape = [x.shape[0], given]
    for size, taps, step, pad, gap, more in zip(
        x.shape[2:], weight.shape[2:], *settings, strict=True
    ):
        reach = gap * (taps - 1) + 1 - 2 * pad
        shape.append(
            (size - 1) * step + reach + more if is_transposed else (size - reach) // step + 1
        )
    return x.shape[1] == taken and min(shape[1:]) > 0 and list(grad.shape) == shape


@_requires("native_batch_norm")
def _(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *_: Any) -> bool:
    has_statistics = training or (mean is not None and variance is not None)
    return has_statistics and x.numel() > 0 and _hold(x.shape[1], weight, bias, mean, variance)


@_requires("native_batch_norm_backward")
def _(grad: Tensor, x: Tensor, weight: Any, *rest: Any) -> bool:
    running, saved, training = rest[:2], rest[2:4], rest[4]
    used = saved if training else running
    is_whole = all(each is not None for each in used) and x.numel() > 0
    return is_whole and _alike(grad, x) and _hold(x.shape[1], weight, *used, *running)


@_requires("native_layer_norm_backward")
def _(grad: Tensor, x: Tensor, shape: Any, mean: Tensor, scale: Tensor, *_: Any) -> bool:
    return _alike(grad, x) and _hold(math.prod(x.shape[: -len(shape)]), mean, scale)


@_requires("native_group_norm_backward")
def _(grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Any, *sizes: Any) -> bool:
    batch, channels, area, groups, _ = sizes
    fits = x.shape[:2] == (batch, channels) and x.numel() == batch * channels * area
    fits = fits and groups > 0 and channels % groups == 0 and _hold(channels, weight)
    return fits and _alike(grad, x) and _hold(batch * groups, mean, scale)


@_requires("_softmax_backward_data _log_softmax_backward_data")
def _(grad: Tensor, y: Tensor, *options: Any) -> bool:
    return _alike(grad, y)


@_requires("_adaptive_avg_pool2d_backward")
def _(grad: Tensor, x: Tensor) -> bool:
    return grad.shape[:-2] == x.shape[:-2]


def _are_below(indices: Tensor, end: int, ignored: int | None = None) -> bool:
    if indices.is_meta:
        return True
    is_inside = (indices >= 0) & (indices < end)
    return bool((is_inside if ignored is None else is_inside | (indices == ignored)).all())


@_requires("nll_loss_backward nll_loss2d_backward")
def _(grad: Tensor, x: Tensor, target: Tensor, *options: Any) -> bool:
    batch, classes = (x.shape[:1] + x.shape[2:], x.shape[1]) if x.ndim > 1 else ((), len(x))
    return target.shape == batch and _are_below(target, classes, ignored=options[2])


@_requires("embedding_dense_backward")
def _(grad: Tensor, indices: Tensor, rows: int, *options: Any) -> bool:
    return grad.shape[:-1] == indices.shape and _are_below(indices, rows)


@_requires("_embedding_bag _embedding_bag_forward_only")
def _(weight: Tensor, indices: Tensor, offsets: Tensor, _: bool, mode: int, *rest: Any) -> bool:
    _, factors, has_end, _ = rest
    fits = (weight.ndim, indices.ndim, offsets.ndim) == (2, 1, 1) and mode in (0, 1, 2)
    fits = fits and weight.numel() > 0 and len(offsets) > has_end
    if not fits or (factors is not None and (mode, factors.shape) != (0, indices.shape)):
        return False
    if offsets.is_meta:
        return True
    bounds = offsets.tolist() + ([] if has_end else [len(indices)])
    is_partition = (bounds[0], bounds[-1]) == (0, len(indices)) and bounds == sorted(bounds)
    return is_partition and _are_below(indices, len(weight))


@_requires("_weight_norm_interface")
def _(direction: Tensor, lengths: Tensor, dim: int) -> bool:
    fits = direction.numel() > 0 and direction.ndim > 0 and dim in (0, direction.ndim - 1)
    return fits and direction.is_contiguous() and _hold(direction.shape[dim], lengths)


@_requires("_trilinear")
def _(first: Tensor, weight: Tensor, second: Tensor, *dims: Any) -> bool:
    """Only as `bilinear` calls it."""
    is_bilinear = [*map(list, dims[:4]), dims[4]] == [[1, 3], [0], [1, 2], [2, 3], 1]
    fits = is_bilinear and (first.ndim, second.ndim) == (2, 2) and len(first) == len(second)
    return fits and weight.shape[1:] == (first.shape[1], second.shape[1])


@_requires("_fft_r2c _fft_c2c")
def _transform_fits(x: Tensor, dims: Any, *options: Any) -> bool:
    return x.numel() > 0 and 0 < len(dims) == len(set(dims) & set(range(x.ndim)))


@_requires("_fft_c2r")
def _(x: Tensor, dims: Any, scaling: int, length: int) -> bool:
    return _transform_fits(x, dims) and length > 0 and x.shape[dims[-1]] == length // 2 + 1


@_requires("scaled_dot_product_attention")
def _(query: Tensor, key: Tensor, value: Tensor, *options: Any, **named: Any) -> bool:
    return key.shape[-3:-1] == value.shape[-3:-1]


@_requires("_scaled_dot_product_flash_attention_for_cpu")
def _attention_fits(query: Tensor, key: Tensor, value: Tensor, *options: Any, **named: Any) -> bool:
    batch, heads, length, width = query.shape
    if not _alike(key, value) or 0 in key.shape or 0 in query.shape or heads % key.shape[1]:
        return False
    scores, mask = (batch, heads, length, key.shape[2]), named.get("attn_mask")
    is_masked_well = mask is None or np.broadcast_shapes(mask.shape, scores) == scores
    is_dense = all(x.stride(-1) == 1 or width == 1 for x in (query, key, value))
    return is_masked_well and is_dense and key.shape == (batch, *key.shape[1:3], width)


@_requires("_scaled_dot_product_flash_attention_for_cpu_backward")
def _(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **named: Any) -> bool:
    result, sums = rest[:2]
    fits = _alike(grad, query, result) and sums.shape == query.shape[:3]
    is_dense = result.stride(-1) == 1 or result.shape[-1] == 1
    return fits and is_dense and _attention_fits(query, key, value, **named)


@_requires("mkldnn_rnn_layer")
def _(x: Tensor, *rest: Any) -> bool:
    inner, outer, first_bias, second_bias, hidden, cell = tensors = rest[:6]
    _, batch_sizes, mode, width, _, has_biases, *_ = rest[6:]
    _, batch, features = x.shape
    return (
        (mode, list(batch_sizes)) == (2, [])  # An LSTM on sequences of one length.
        and x.numel() * width > 0
        and all(each.dtype is x.dtype and each.is_contiguous() for each in (x, *tensors))
        and (inner.shape, outer.shape) == ((4 * width, features), (4 * width, width))
        and (not has_biases or first_bias.shape == second_bias.shape == (4 * width,))
        and hidden.shape == cell.shape == (batch, width)
    )


@_requires("_transformer_encoder_layer_fwd")
def _(x: Tensor, width: int, heads: int, *rest: Any) -> bool:
    batch, length, _ = x.shape
    weight, bias, mask = rest[0], rest[1], rest[-2]
    masks = (length, length), (batch, length), (batch, heads, length, length)
    fits = heads > 0 and width % heads == 0 and x.numel() > 0 and x.shape[2] == width
    fits = fits and (weight.shape, bias.shape) == ((3 * width, width), (3 * width,))
    return fits and (mask is None or mask.shape in masks)


@_requires("sgd_update adam_update")
def _(params: Any, *rest: Any, fused: bool | None = None, **options: Any) -> bool:
    """The fused kernels walk all of a parameter's state as far as the parameter goes."""
    lists = [each for each in rest[:4] if isinstance(each, list) and each]
    return not fused or all(
        _alike(param, *others)
        and all(other.stride() == param.stride() for other in others)
        and param.permute(param.dim_order()).is_contiguous()
        for param, *others in zip(params, *lists, strict=True)
    )

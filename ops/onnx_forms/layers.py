"""Less common products, and the ATen ops behind layers of torch.nn."""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import Any

import torch

from eagertrace.ops.attention import attention_weights
from eagertrace.ops.matrix import scaled_sum
from eagertrace.ops.onnx import Onnx, Wire, aten_exports, listed
from eagertrace.ops.onnx_forms import windows

aten_exports("dot vdot mv")("MatMul")
aten_exports("_linalg_det")("Det")


@aten_exports("addbmm")
def _(onnx: Onnx, bias: Wire, left: Wire, right: Wire, beta: Any, alpha: Any) -> Wire:
    return scaled_sum(onnx, bias, onnx("MatMul", left, right).sum(0), beta, alpha)


@aten_exports("addr")
def _(onnx: Onnx, bias: Wire, left: Wire, right: Wire, beta: Any, alpha: Any) -> Wire:
    return scaled_sum(onnx, bias, left.unsqueeze(1) * right, beta, alpha)


@aten_exports("linalg_cross")
def _(onnx: Onnx, a: Wire, b: Wire, dim: int) -> Wire:
    def turned(x: Wire, steps: int) -> Wire:
        return onnx("Gather", x, [(at + steps) % 3 for at in range(3)], axis=dim)

    return turned(a, 1) * turned(b, 2) - turned(a, 2) * turned(b, 1)


@aten_exports("_trilinear")
def _(onnx: Onnx, *args: Any) -> Wire:
    """Each operand lacks the dimensions that are listed for it."""
    operands, lacking, summed = args[:3], args[3:6], args[6]
    letters = string.ascii_lowercase[: operands[0].ndim + len(lacking[0])]
    *inputs, output = (
        "".join(letter for dim, letter in enumerate(letters) if dim not in dims)
        for dims in (*lacking, summed)
    )
    return onnx("Einsum", *operands, equation=f"{','.join(inputs)}->{output}")


aten_exports("_adaptive_avg_pool3d")(
    lambda onnx, x, size: windows.means(onnx, x, windows.adaptive(onnx, x, listed(size, 3)))
)
for _rank in 2, 3:
    aten_exports(f"adaptive_max_pool{_rank}d")(
        lambda onnx, x, size, rank=_rank: windows.maxima(
            onnx, x, windows.adaptive(onnx, x, listed(size, rank))
        )
    )


# Fused layers


def _linear(onnx: Onnx, x: Wire, weight: Wire, bias: Wire) -> Wire:
    return onnx("MatMul", x.to(weight.dtype), weight.permute([1, 0])) + bias


def _attention_layer(
    onnx: Onnx, inputs: Sequence[Wire], width: int, heads: int, weights: Any, *masking: Any
) -> tuple[Wire, Wire]:
    """The result, and each head's weights."""
    mask, mask_type = masking
    if mask is not None:
        mask = ~mask.to(torch.bool)
        mask = mask.unsqueeze(1, 2) if mask_type == 1 and mask.ndim == 2 else mask
    projections = (onnx("Split", x, num_outputs=3, outputs=3) for x in weights[:2])
    query, key, value = (
        onnx.reshape(
            _linear(onnx, x, *projection), [*onnx.sizes(x)[:2], heads, width // heads]
        ).permute([0, 2, 1, 3])
        for x, *projection in zip(inputs, *projections)
    )
    shares = attention_weights(onnx, query, key, mask, None)
    merged = onnx("MatMul", shares, value).permute([0, 2, 1, 3])
    return _linear(onnx, onnx.reshape(merged, onnx.sizes(inputs[0])), *weights[2:]), shares


@aten_exports("_native_multi_head_attention")
def _(onnx: Onnx, query: Wire, key: Wire, value: Wire, width: int, heads: int, *rest: Any) -> Any:
    """What `nn.MultiheadAttention` runs in eval mode without gradients."""
    *weights, mask, needs_shares, averages, mask_type = rest
    inputs = query, key, value
    result, shares = _attention_layer(onnx, inputs, width, heads, weights, mask, mask_type)
    return (result, shares.mean(1) if averages else shares) if needs_shares else result


@aten_exports("_transformer_encoder_layer_fwd")
def _(onnx: Onnx, x: Wire, width: int, heads: int, *rest: Any) -> Wire:
    """What `nn.TransformerEncoderLayer` runs in eval mode without gradients."""
    mixing, (use_gelu, norm_first, eps), norms, dense = rest[:4], rest[4:7], rest[7:11], rest[11:15]

    def attend(x: Wire) -> Wire:
        return _attention_layer(onnx, [x] * 3, width, heads, mixing, *rest[15:])[0]

    def feed_forward(x: Wire) -> Wire:
        hidden = onnx("Gelu" if use_gelu else "Relu", _linear(onnx, x, *dense[:2]))
        return _linear(onnx, hidden, *dense[2:])

    for block, norm in (attend, norms[:2]), (feed_forward, norms[2:]):
        if norm_first:
            x = x + block(onnx("LayerNormalization", x, *norm, epsilon=eps))
        else:
            x = onnx("LayerNormalization", x + block(x), *norm, epsilon=eps)
    return x


@aten_exports("mkldnn_rnn_layer")
def _(onnx: Onnx, x: Wire, *rest: Any) -> Any:
    """One layer and direction of `nn.LSTM`."""
    weights, states = rest[:4], rest[4:6]
    reverse, batch_sizes, mode, width, _, has_biases = rest[6:12]
    if mode != 2 or batch_sizes:
        return NotImplemented
    # Torch's gates are input, forget, cell, output; ONNX's are input, output, forget, cell.
    order = [gate * width + row for gate in (0, 3, 1, 2) for row in range(width)]
    inner, outer, *biases = (
        onnx("Gather", weight, order).unsqueeze(0) for weight in weights[: 4 if has_biases else 2]
    )
    bias = onnx("Concat", *biases, axis=1) if has_biases else None
    first = [state.unsqueeze(0) for state in states]
    options = {"direction": "reverse" if reverse else "forward", "hidden_size": width}
    sequence, *last = onnx("LSTM", x, inner, outer, bias, None, *first, outputs=3, **options)
    return sequence.squeeze(1), *(state.squeeze(0) for state in last)

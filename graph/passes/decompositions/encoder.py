"""In inference, a stock encoder layer or self-attention is one opaque op. This decomposes them."""

from __future__ import annotations

import math

import torch

from eagertrace import ops
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.types import TensorType
from eagertrace.graph.passes.decompositions.decomposer import Decomposer
from eagertrace.ops.private import torch_ops
from eagertrace.ops.variables.expressions import hint, same

_PADDING = 1  # The `mask_type` of a mask that is [batch, keys].


def decompose_encoders(graph: Graph) -> None:
    for node in graph:
        if node.op.overload is torch_ops.ENCODER_LAYER:
            if _is_plain(node, node.args["src"], node.args["num_heads"]):
                _layer(Decomposer(graph, node))
        elif node.op.overload is torch_ops.SELF_ATTENTION:
            x, heads = node.args["query"], node.args["num_head"]
            is_self = x is node.args["key"] and x is node.args["value"]
            if (
                is_self
                and _is_plain(node, x, heads)
                and not any(value.is_used for value in node.outputs[1:])
            ):
                decomposer = Decomposer(graph, node)
                decomposer.finish(_attend(decomposer, x, heads))


def _is_plain(node: Node, x: Value, heads: int) -> bool:
    if node.is_opaque or not all(v.type.has_layout and 0 not in hint(v.shape) for v in node.inputs):
        return False
    (batch, length, _), mask = x.shape, node.args["mask"]
    shapes = {0: (length, length), _PADDING: (batch, length), 2: (batch, heads, length, length)}
    return (
        x.dtype in (torch.float32, torch.float64)
        and x.device.type == "cpu"
        and node.outputs[0].type.looks_like(TensorType.contiguous(x.dtype, x.shape, x.device))
        and (mask is None or same(mask.shape, shapes.get(node.args["mask_type"])))
    )


def _layer(s: Decomposer) -> None:
    args = s.node.args

    def normalise(x: Value, which: int) -> Value:
        weight, bias = args[f"norm_weight_{which}"], args[f"norm_bias_{which}"]
        return s.call(ops.layer_norm, x, x.shape[-1:], weight, bias, args["eps"])

    def feed_forward(x: Value) -> Value:
        wide = _linear(s, x, args["ffn_weight_1"], args["ffn_bias_1"])
        wide = s.call(ops.gelu if args["use_gelu"] else ops.relu, wide)
        return _linear(s, wide, args["ffn_weight_2"], args["ffn_bias_2"])

    x = args["src"]
    for which, block in enumerate((lambda x: _attend(s, x, args["num_heads"]), feed_forward), 1):
        x = s.call(ops.add, block(normalise(x, which) if args["norm_first"] else x), x)
        x = x if args["norm_first"] else normalise(x, which)
    s.finish(x)


def _attend(s: Decomposer, x: Value, heads: int) -> Value:
    """With a softmax of its own, since here a query with no visible key gives NaN, not zeros."""
    args, (batch, length, width) = s.node.args, x.shape
    packed = _linear(s, x, args["qkv_weight"], args["qkv_bias"])
    packed = s.view(packed, (batch, length, 3, heads, width // heads))
    query, key, value = s.unbind(s.permute(packed, 2, 0, 3, 1, 4))
    square = (batch, heads, length, length)
    scores = s.call(ops.matmul, query, s.permute(key, 0, 1, 3, 2), shape=square)
    scores = s.call(ops.mul, scores, (width // heads) ** -0.5)
    if (mask := args["mask"]) is not None:
        mask = s.call(ops.clone, mask, memory_format=torch.contiguous_format)
        mask = s.view(mask, (batch, 1, 1, length)) if args["mask_type"] == _PADDING else mask
        hidden = s.call(ops.ne, mask, 0, dtype=torch.bool)
        scores = s.call(ops.masked_fill, scores, hidden, -math.inf)
    mixed = s.call(ops.matmul, s.call(ops.softmax, scores, -1), value, shape=value.shape)
    mixed = s.call(ops.clone, s.permute(mixed, 0, 2, 1, 3), memory_format=torch.contiguous_format)
    return _linear(s, s.view(mixed, x.shape), args["proj_weight"], args["proj_bias"])


def _linear(s: Decomposer, x: Value, weight: Value, bias: Value) -> Value:
    return s.call(ops.linear, x, weight, bias, shape=(*x.shape[:-1], weight.shape[0]))

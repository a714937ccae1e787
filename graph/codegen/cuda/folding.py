"""Batch norm folded into the layer before it, on each launch and from the live weights.

Nothing that is derived from a tensor on a GPU could be checked cheaply, so nothing is kept.
"""

import math
from collections.abc import Sequence
from typing import Any

from eagertrace import ops
from eagertrace.graph.codegen.cuda.scalars import WIDE
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.printer import amount
from eagertrace.graph.ir.types import TensorType
from eagertrace.ops.registry import Op
from eagertrace.ops.variables.expressions import typical

SMALLEST_EPS = 1e-12  # With less, a scaled weight could overflow where the plain sum does not.
_VECTORS = ("running_mean", "running_var", "weight", "bias")


def fold_batch_norms(graph: Graph, nodes: Sequence[Node]) -> None:
    """The vectors of all norms are joined, so each layer costs one launch, over its weight."""
    groups: dict[Any, list[Node]] = {}
    for norm in filter(_can_fold, nodes):
        has = [vector is not None for vector in _vectors(norm)]
        key = norm.args["eps"], norm.output.dtype, norm.output.device, *has
        groups.setdefault(key, []).append(norm)
    positions = {node: position for position, node in enumerate(graph)}
    for norms in groups.values():
        first = min(map(_layer, norms), key=positions.__getitem__)
        scales, shifts = _scales_and_shifts(graph, norms, first)
        start = 0
        for norm in norms:
            _fold(graph, norm, scales, shifts, start)
            start += norm.args["running_mean"].shape[0]
    if count := sum(map(len, groups.values())):
        graph.log.append(f"CUDA graph: {amount(count, 'batch norm')} folded from the live weights")


def _layer(norm: Node) -> Node:
    return norm.args["input"].node


def _vectors(norm: Node) -> list[Any]:
    return [*(norm.args[name] for name in _VECTORS), _layer(norm).args["bias"]]


def _can_fold(norm: Node) -> bool:
    if norm.op is not ops.batch_norm or norm.args["training"]:
        return False
    x, layer = norm.args["input"], _layer(norm)
    if layer is None or layer.op.channels is None or len(x.uses) > 1 or x.is_output:
        return False
    channels, weight = layer.op.channels(layer.args), layer.args["weight"]
    dim = 1 if norm.args["data_format"] == "NCHW" else len(x.shape) - 1
    vectors = [vector for vector in _vectors(norm) if vector is not None]
    return (
        channels.transposed_groups is None
        and len(x.shape) + channels.result == dim
        and all(v.data is not None and not v.is_written and len(v.shape) == 1 for v in vectors)
        and {v.dtype for v in (x, weight, *vectors)} in [{dtype} for dtype in WIDE]
        and isinstance(eps := norm.args["eps"], float)
        and eps >= SMALLEST_EPS
        and x.type.looks_like(norm.output.type)
        and weight.type.is_dense
        and math.prod(weight.shape) <= typical(math.prod(x.shape))  # Else the norm is less work.
    )


def _scales_and_shifts(graph: Graph, norms: list[Node], first: Node) -> tuple[Value, Value]:
    like = norms[0].output
    length = sum(norm.args["running_mean"].shape[0] for norm in norms)
    type = TensorType.contiguous(like.dtype, [length], like.device)

    def call(op: Op, *args: Any) -> Value:
        return graph.add(op, op.bind(*args), [type], before=first).output

    mean, variance, gamma, beta, bias = (
        parts[0] if parts[0] is None or len(parts) == 1 else call(ops.cat, list(parts))
        for parts in zip(*map(_vectors, norms))
    )
    scales = call(ops.rsqrt, call(ops.add, variance, norms[0].args["eps"]))
    scales = scales if gamma is None else call(ops.mul, scales, gamma)
    centred = call(ops.neg, mean) if bias is None else call(ops.sub, bias, mean)
    shifts = call(ops.mul, centred, scales)
    return scales, shifts if beta is None else call(ops.add, shifts, beta)


def _fold(graph: Graph, norm: Node, scales: Value, shifts: Value, start: int) -> None:
    layer = _layer(norm)
    weight = layer.args["weight"]
    count = weight.shape[0]

    def view(op: Op, source: Value, shape: list[int], *args: Any) -> Value:
        strides = (1,) * len(shape)
        type = TensorType(source.dtype, tuple(shape), strides, source.device, start)
        result = graph.add(op, op.bind(source, *args), [type], before=layer).output
        result.base = source.root
        return result

    scale, shift = (view(ops.slice, x, [count], 0, start, start + count) for x in (scales, shifts))
    column = [count] + [1] * (len(weight.shape) - 1)
    type = TensorType(weight.dtype, weight.shape, weight.type.strides, weight.device)
    product = ops.mul.bind(weight, view(ops.view, scale, column, column))
    scaled = graph.add(ops.mul, product, [type], before=layer).output
    layer.become(layer.op, layer.args | {"weight": scaled, "bias": shift})
    graph.replace(norm.output, layer.output)
    graph.remove(norm)

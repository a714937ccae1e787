"""A forward for calls that will probably get no backward: it keeps only what could be lost.

Activations can be computed again only from the weights as they were, and nothing tells for sure
that a weight has changed. So each layer keeps its weights or its result, whichever is smaller.
"""

import collections
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from eagertrace import ops
from eagertrace.graph.autodiff.layouts import in_channels_last, is_planar
from eagertrace.graph.autodiff.limits import computing
from eagertrace.graph.autodiff.shared_results import is_computed_with
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.types import TensorType
from eagertrace.ops.registry import CREATION, POINTWISE, VIEW, Op
from eagertrace.ops.variables.expressions import hint

# A tensor of its own costs as much as copying so many elements. Smaller weights share one.
_ALLOCATION = 4096
# Autograd saves nothing for these but operands, so that their results can stand for their weights.
_PRODUCTS = (ops.mm, ops.bmm, ops.addmm, ops.embedding, ops.index_select)


def restore(input: Tensor, kept: Tensor | None, start: int | None) -> None:
    """Give a tensor the values that it had, without autograd knowing."""
    if kept is None:
        return
    if start is not None:
        kept = kept[start : start + input.numel()].view(input.shape)
    input.data.copy_(kept)


_RESTORE = Op(restore, writes=("input",))


class Recomputation(NamedTuple):
    forward: Graph  # What it keeps follows its other outputs.
    again: Graph  # That follows its other inputs. It gives the same whatever the constants hold.


def passing_sources(graph: Graph) -> dict[Value, bool]:
    """What a call has to hold on to if its ops are to run again, and whether it copies that.

    Those are the inputs, tensors with a history, and counters. A large input is taken for a weight.
    """
    made = _size(value for node in computing(graph) for value in node.outputs)
    found = {}
    for value in (*graph.inputs, *graph.constants):
        if value.is_number:
            continue
        is_float = value.dtype.is_floating_point
        if value.data is None or not value.data.is_leaf or (value.is_written and not is_float):
            found[value] = not is_float or _size([value]) <= _ALLOCATION + made // 16
    return found


def results_to_compare(graph: Graph) -> list[int]:
    """The results that a backward may search for an equal, as that of `max` does.

    For that they have to be rounded as the rest is. So unless the caller has changed them, which
    takes a copy to tell, they are computed again too.
    """
    return [
        position
        for position, value in enumerate(graph.outputs)
        if value.root.node is not None
        and (value.root.node.op.kind is not POINTWISE or is_computed_with(value.root))
    ]


def plan_recomputation(graph: Graph) -> Recomputation:
    forward, again = graph.copy(), graph.copy()
    twins = dict(zip(_values(forward), _values(again)))
    has_convolutions = bool(graph.count(ops.conv2d))
    outputs = list(forward.outputs)
    shared = collections.defaultdict(list)  # By dtype.
    for value in _worth_keeping(forward):
        if value.node is None and not value.type.varies and _is_row_major(value):
            shared[value.dtype].append(value)
            continue
        outputs.append(_copy(value, has_convolutions and not value.is_outside and is_planar(value)))
        _restore(twins[value], again.add_input(outputs[-1].type, "kept"), None)
    for weights in shared.values():
        outputs.append(_joined(weights))
        kept, start = again.add_input(outputs[-1].type, "kept"), 0
        for weight in weights:
            _restore(twins[weight], kept, start)
            start += _size([weight])
    forward.outputs = outputs
    return Recomputation(forward, again)


def _worth_keeping(graph: Graph) -> list[Value]:
    kept: dict[Value, None] = {}
    copied = {value for value, is_copied in passing_sources(graph).items() if is_copied}
    for node in graph:
        if node.op.kind in (VIEW, CREATION) or node.op.guards:
            continue
        outside = [value for value in node.inputs if value.is_outside and not value.is_number]
        weights = [_smallest_copy(value) for value in outside if value.root not in copied]
        if node.op.channels is not None or node.op in _PRODUCTS:
            if not is_computed_with(node.output):
                continue
            if _size(node.outputs) + _ALLOCATION < _size(w for w in weights if w not in kept):
                weights = node.outputs
        kept |= dict.fromkeys(value for value in weights if _size([value]))
    return list(kept)


def _smallest_copy(view: Value) -> Value:
    """A few rows of a long table are kept by themselves."""
    is_expanded = any(size > 1 and not step for size, step in zip(hint(view.shape), _strides(view)))
    if is_expanded and view.node is not None:
        return _smallest_copy(view.node.inputs[0])
    return view if _size([view]) + _ALLOCATION < _size([view.root]) else view.root


def _copy(value: Value, is_image: bool) -> Value:
    """Made at once, since the value may be changed in place."""
    if is_image:
        layout, type = torch.channels_last, in_channels_last(value)
    else:
        layout = torch.contiguous_format
        type = TensorType.contiguous(value.dtype, value.shape, value.device)
    call = ops.clone.bind(value, memory_format=layout)
    return _add_after(value, ops.clone, call, [type]).output


def _joined(weights: list[Value]) -> Value:
    graph, dtype, device = weights[0].graph, weights[0].dtype, weights[0].device
    rows = []
    for weight in weights:
        type = TensorType.contiguous(dtype, [_size([weight])], device)
        rows.append(graph.add(ops.view, ops.view.bind(weight, [-1]), [type]).output)
        rows[-1].base = weight
    type = TensorType.contiguous(dtype, [_size(weights)], device)
    return graph.add(ops.cat, ops.cat.bind(rows), [type]).output


def _restore(value: Value, kept: Value, start: int | None) -> None:
    _add_after(value, _RESTORE, _RESTORE.bind(value, kept, start), [])


def _add_after(value: Value, op: Op, args: dict, types: list[TensorType]) -> Node:
    following = next(iter(value.graph), None) if value.node is None else value.node.next
    return value.graph.add(op, args, types, before=following)


def _values(graph: Graph) -> list[Value]:
    return [*graph.inputs, *graph.constants, *(value for node in graph for value in node.outputs)]


def _size(values: Iterable[Value]) -> int:
    return sum(math.prod(hint(value.shape or ())) for value in values)


def _strides(value: Value) -> tuple[int, ...]:
    return hint(value.type.strides or ())


def _is_row_major(value: Value) -> bool:
    return value.type.looks_like(TensorType.contiguous(value.dtype, value.shape, value.device))

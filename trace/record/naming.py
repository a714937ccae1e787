"""Tidying a recorded graph: declared ops for ATen's, and checks on shapes."""

from collections.abc import Set
from typing import Any

from eagertrace import ops
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.fallback import declared_form
from eagertrace.ops.registry import holds, leaves


def use_declared_ops(graph: Graph, sparse: Set[Value] = frozenset()) -> None:
    _drop_bookkeeping(graph)
    for node in graph:
        if node.op.overload is not None and (not sparse or sparse.isdisjoint(node.inputs)):
            _declare(graph, node)
    _drop_bookkeeping(graph)
    for node in graph.nodes:
        if holds(node.op.data_shaped, node.args) and not node.is_opaque:  # That is checked already.
            _check_shapes(graph, node)


def _declare(graph: Graph, node: Node) -> None:
    used = [n for n, value in enumerate(node.outputs) if value.is_used]
    form = declared_form(node.op, node.args, used[-1] + 1 if used else 0)
    if form is None:
        return
    old_name = node.op.name
    op, args = form
    if not node.inputs and args.get("dtype", True) is None:
        args["dtype"] = node.outputs[0].dtype  # A graph does not follow the default dtype.
    node.become(op, args)
    node.outputs, node.unpacks = node.outputs[: op.results], op.unpacks
    stem = node.name.rstrip("0123456789").removesuffix("_")
    is_named_after_op = stem == old_name.removesuffix("_")
    if op.name != old_name and is_named_after_op:
        graph.rename(node, op.name)


def _drop_bookkeeping(graph: Graph) -> None:
    """Torch makes views and empty tensors for its own use, such as saving a result for backward."""
    for node in reversed(graph.nodes):
        if node.has_effects or node.may_raise or any(v.is_used for v in node.outputs):
            continue
        is_empty = node.op.overload is not None and not node.inputs
        if is_empty or all(value.base is not None for value in node.outputs):
            graph.remove(node)


def _check_shapes(graph: Graph, node: Node) -> None:
    following: Any = node.next
    outs = leaves({name: node.args[name] for name in node.op.keyword_only})
    filled = [value for value in node.written if any(value is out for out in outs)]
    for value in (*node.outputs, *filled):
        if value.shape:
            args = ops.check_shape.bind(value, list(value.shape))
            check = graph.add(ops.check_shape, args, [], before=following)
            check.module = node.module
            check.source = node.source
            check.grad_enabled = node.grad_enabled

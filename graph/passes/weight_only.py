"""Keep a quantized weight narrow where a model reads `layer.weight` and multiplies by it itself."""

from typing import Any

from eagertrace import ops
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.types import TensorType
from eagertrace.ops.registry import Op


def absorb_dequantization(graph: Graph) -> bool:
    """A linear layer can widen its weight as it goes, and so need not wait for all of it."""
    return any([_absorb(graph, node) for node in graph if node.op is ops.linear])


def _absorb(graph: Graph, node: Node) -> bool:
    """x (W * factors + offsets)ᵀ is (x * factors) Wᵀ + x offsetsᵀ."""
    x, weight, bias = node.args.values()
    weight, offsets = _split(weight, ops.add)
    weight, factors = _split(weight, ops.mul)
    source = _maker(weight, ops.dequantize_weight)
    if source is None or not (x.type.has_layout or factors is offsets is None):
        return False

    def add(op: Op, shape: Any, *args: Any) -> Value:
        type = TensorType.contiguous(x.dtype, shape, x.device)
        return graph.add(op, op.bind(*args), [type], before=node).output

    codes, scales, columns, _ = source.args.values()
    scaled = x if factors is None else add(ops.mul, x.shape, x, factors)
    args = scaled, codes, scales, columns, bias
    if offsets is None:
        node.become(ops.weight_only_linear, ops.weight_only_linear.bind(*args))
        return True
    product = add(ops.weight_only_linear, node.output.shape, *args)
    node.become(ops.add, ops.add.bind(product, add(ops.linear, [*x.shape[:-1], 1], x, offsets)))
    return True


def _maker(value: Value, op: Op) -> Node | None:
    """The node of this op that made it, if that would still give the same later on."""
    node = value.node
    is_current = node and node.op is op and not value.is_written and not node.reads_written_memory
    return node if is_current else None


def _split(weight: Value, op: Op) -> tuple[Value, Value | None]:
    """If it is `op(matrix, row)`, those two."""
    if (node := _maker(weight, op)) and len(node.inputs) == 2 and node.args.get("alpha", 1) == 1:
        matrix, row = node.inputs
        is_row = weight.shape is not None and row.shape == (1, *weight.shape[1:])
        if is_row and matrix.type == weight.type and row.dtype is weight.dtype:
            return matrix, row
    return weight, None

"""Keep a quantized weight narrow where a model reads `layer.weight` and multiplies by it itself."""

from eagertrace import ops
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.types import TensorType


def absorb_dequantization(graph: Graph) -> bool:
    """A linear layer can widen its weight as it goes, and so need not wait for all of it."""
    changed = False
    for node in graph:
        if node.op is not ops.linear:
            continue
        x, weight, bias = node.args.values()
        matrix, offsets = _without_offsets(weight)
        source = _maker(matrix)
        if source is None or source.op is not ops.dequantize_weight:
            continue
        codes, scales, columns, _ = source.args.values()
        args = ops.weight_only_linear.bind(x, codes, scales, columns, bias)
        if offsets is None:
            node.become(ops.weight_only_linear, args)
        elif (type := node.output.type).has_layout:
            column = TensorType.contiguous(x.dtype, [*x.shape[:-1], 1], x.device)
            product = graph.add(ops.weight_only_linear, args, [type], before=node)
            shift = graph.add(ops.linear, ops.linear.bind(x, offsets), [column], before=node)
            node.become(ops.add, ops.add.bind(product.output, shift.output))
        changed |= node.op is not ops.linear
    return changed


def _maker(value: Value) -> Node | None:
    """The node that made it, if that would still give the same later on."""
    is_current = value.node and not value.is_written and not value.node.reads_written_memory
    return value.node if is_current else None


def _without_offsets(weight: Value) -> tuple[Value, Value | None]:
    """Split a matrix plus one row."""
    if (node := _maker(weight)) and node.op is ops.add and len(node.inputs) == 2:
        matrix, row, alpha = node.args.values()
        is_row = weight.shape is not None and row.shape == (1, *weight.shape[1:])
        if is_row and alpha == 1 and matrix.type == weight.type and row.dtype is weight.dtype:
            return matrix, row
    return weight, None

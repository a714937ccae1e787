"""Where gradients can flow in a graph, judged without running it."""

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Value
from eagertrace.ops.registry import CREATION


def gradient_sources(graph: Graph, output: Value) -> set[Value]:
    """The inputs and constants that a gradient of `output` could flow to."""
    reached, roots = {output}, {output.root}
    for node in reversed(graph.nodes):
        if node.grad_enabled is False or node.op.stops_gradient or node.op.kind is CREATION:
            continue
        results = [value for value in node.outputs if value in reached]
        results += [value for value in node.written if value.root in roots]
        if any(v.dtype is None or v.dtype.is_floating_point or v.dtype.is_complex for v in results):
            reached.update(node.inputs)
            roots.update(value.root for value in node.inputs)
    return {value for value in reached if value.node is None}

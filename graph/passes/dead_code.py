"""Dead code."""

from eagertrace.graph.ir.graph import Graph


def remove_dead_code(graph: Graph) -> bool:
    """Drop the nodes and constants that nothing depends on."""
    changed = False
    for node in reversed(graph.nodes):
        if node.has_effects or node.may_raise or node.defines_variable:
            continue
        if not any(value.is_used for value in node.outputs):
            graph.remove(node)
            changed = True
    graph.drop_unused_constants()
    return changed

"""Common subexpressions."""

from collections.abc import Hashable

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.lookup import common_caller
from eagertrace.graph.ir.nodes import Node


def merge_duplicates(graph: Graph) -> bool:
    """Compute each repeated expression once."""
    earliest: dict[Hashable, Node] = {}
    escaping = graph.escaping()
    changed = False
    for node in graph:
        if node.has_effects or node.reads_written_memory or node.defines_variable:
            continue
        if any(value.is_written for value in node.outputs):
            continue
        original = earliest.setdefault(node.key(), node)
        # Merging a result that is returned could make separate tensors share memory.
        if original is not node and not any(value.root in escaping for value in node.outputs):
            for old, new in zip(node.outputs, original.outputs):
                graph.replace(old, new)
            original.module = common_caller(graph, {original.module, node.module})
            graph.remove(node)
            changed = True
    return changed

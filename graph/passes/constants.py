"""Constant folding."""

import math

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.weights.derived import (
    MAX_DEPTH,
    Derived,
    counts_in_storage,
    derive_output,
    recipe,
)

SMALL = 1 << 18  # Elements. A larger result is kept only if it is no larger than its operands.


def fold_constants(graph: Graph) -> bool:
    """Compute ahead of the call what depends on small constants alone, again if they change."""
    if graph.is_open:
        return False  # Its sizes may be untrue. They are folded once it has been recorded.
    escaping = graph.escaping()
    changed = False
    for node in graph:
        if any(value.root.data is None for value in node.inputs) or not _may_fold(node, escaping):
            continue
        recipes = {value: recipe(value) for value in node.inputs}
        derived = [found for found in recipes.values() if isinstance(found, Derived)]
        if any(found is None for found in recipes.values()):
            continue
        if any(found.depth >= MAX_DEPTH for found in derived):
            continue
        if not node.outputs:
            # A recorded check held. It holds for good if no weight has a say in it.
            can_change = len(derived) < len(recipes) or any(found.sources for found in derived)
            if can_change or not all(value.type.has_layout for value in node.inputs):
                continue
        for value in node.outputs:
            constant = graph.add_constant(derive_output(value, recipes), value.type, "folded")
            graph.replace(value, constant)
        graph.remove(node)
        changed = True
    return changed


def _may_fold(node: Node, escaping: set[Value]) -> bool:
    if node.has_effects or node.op.whole:
        return False  # A user's op may read Python state, which no recipe follows.
    if counts_in_storage(node):
        return False
    if node.varies or node.defines_variable:
        return False
    if node.may_raise and not all(value.uses for value in node.outputs):
        return False  # Nothing would ask for the result, and so nothing would raise.
    for value in node.outputs:
        # A view costs nothing; what is returned or written has to be fresh on each call.
        if value.base is not None or value in escaping or value.is_written:
            return False
        if value.shape is None or None in value.shape:
            return False
        if value.device is not None and (value.device.type != "cpu" or not value.type.has_layout):
            return False
    return _size(node.outputs) <= max(SMALL, _size(node.inputs))


def _size(values: list[Value]) -> int:
    return sum(math.prod(size or 0 for size in value.shape or ()) for value in values)

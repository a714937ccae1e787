"""Label the groups of nodes that can share one pass over memory.

The labels are for whoever reads the graph, which still runs op by op. The native back end fuses by
the same rule, but on the primitives inside formulas and knowing every stride, so it may go further.
"""

import math
from dataclasses import dataclass, field

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.registry import POINTWISE, VIEW


@dataclass
class _Group:
    number: int
    sizes: set[int]  # The numbers of elements that its loops visit.
    is_product: bool  # Only pointwise work can follow a matrix product or a convolution.
    nodes: list[Node] = field(default_factory=list)


def fuse(graph: Graph) -> bool:
    """A node joins the latest group that it depends on, if it has as many elements."""
    groups: list[_Group] = []
    latest: dict[Value, _Group] = {}  # By root: the group that last filled its memory.
    for node in graph:
        if node.op.kind is VIEW:
            continue
        op = (node.functional() or (node.op,))[0]
        tensors = [value for value in (*node.inputs, *node.outputs) if not value.is_number]
        is_known = all(value.type.is_static and value.device.type == "cpu" for value in tensors)
        results = {math.prod(v.shape) for v in (*node.outputs, *node.written) if is_known}
        sources = [latest[value.root] for value in node.inputs if value.root in latest]
        group = max(sources, key=lambda group: group.number, default=None)
        fuses = is_known and op.formula is not None
        size = max((math.prod(value.shape) for value in tensors), default=0) if fuses else 0
        if (
            group is None
            or size not in group.sizes
            or (group.is_product and op.kind is not POINTWISE)
        ):
            is_product = is_known and op.channels is not None
            groups.append(group := _Group(len(groups), {size} - {0}, is_product))
        group.nodes.append(node)
        group.sizes |= results - {0} if fuses or group.is_product else set()
        latest.update((value.root, group) for value in (*node.outputs, *node.written))

    labels = dict.fromkeys(graph, None) | {
        node: f"fused_{number}"
        for number, group in enumerate(group for group in groups if len(group.nodes) > 1)
        for node in group.nodes
    }
    changed = any(node.kernel != label for node, label in labels.items())
    for node, label in labels.items():
        node.kernel = label
    return changed

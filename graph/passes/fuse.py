"""Label the nodes that native code computes in one kernel, for whoever reads the graph."""

import collections

from eagertrace.graph.codegen.loops import fusion
from eagertrace.graph.codegen.regions import native_regions
from eagertrace.graph.ir.graph import Graph


def fuse(graph: Graph) -> bool:
    """The labels come from the compiler's own fusion, which is run on a copy."""
    regions = native_regions(graph.copy()) if graph.is_recorded else []
    groups = [group for region in regions for group in fusion.fuse(region.statements)]
    # A node that is spread over several kernels counts for the one that finishes it.
    homes = {node.name: group for group in groups for node in group.nodes if node is not None}
    sizes = collections.Counter(homes.values())
    shared = [group for group in groups if sizes[group] > 1]
    labels = {group: f"fused_{number}" for number, group in enumerate(shared)}
    before = [node.kernel for node in graph]
    for node in graph:
        node.kernel = labels.get(homes[node.name]) if node.name in homes else None
    return before != [node.kernel for node in graph]

"""The regions of a graph that become native code, each lowered to statements."""

import copy
import dataclasses
from collections.abc import Collection
from typing import Any

import torch

from eagertrace.graph.codegen.cpu import templates  # noqa: F401 - registers them.
from eagertrace.graph.codegen.loops.statements import Buffer, KernelSteps, Statement
from eagertrace.graph.codegen.lowerable import serves_a_draw
from eagertrace.graph.codegen.partition import count_reasons, partition, view_owners
from eagertrace.graph.codegen.region_builder import RegionBuilder
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.fallback import fallback_op
from eagertrace.ops.registry import CREATION, VIEW


@dataclasses.dataclass
class Region:
    """Consecutive nodes, and the statements that compute them."""

    nodes: list[Node]
    statements: list[Statement | KernelSteps]
    inputs: dict[Buffer, Any]  # Each is a value, or the recipe of a derived weight.
    written: Collection[Value]  # The inputs that it writes to.
    results: dict[Value, Buffer]  # What is used after it.

    def __str__(self) -> str:
        inputs = ", ".join(x.name for x in self.inputs.values() if isinstance(x, Value))
        results = ", ".join(value.name for value in self.results)
        return f"({inputs}) -> ({results}): {', '.join(node.name for node in self.nodes)}"


def native_regions(graph: Graph) -> list[Region]:
    """Lower all nodes that can be lowered. The log gets why each other one stays with torch."""
    _detach_draws(graph)
    owners = view_owners(graph, _is_plain_view)
    builders, refused = partition(graph, owners, lambda: RegionBuilder(owners))
    graph.left_to_torch = {node: why for node, why in refused.items() if not _is_incidental(node)}
    for (name, why), count in count_reasons(graph.left_to_torch).items():
        graph.log.append(f"native: {count} × {name} left to torch, because {why}")
    return [_finished(builder, results) for builder, results in builders.items()]


def _finished(builder: RegionBuilder, used_after: list[Value]) -> Region:
    results = {value: builder.export(value) for value in used_after}
    statements = builder.writer.statements
    return Region(builder.nodes, statements, builder.inputs, builder.written, results)


def _is_plain_view(node: Node) -> bool:
    values = (*node.inputs, *node.outputs)
    return node.op.kind is VIEW and all(value.type.has_layout for value in values)


def _is_incidental(node: Node) -> bool:
    """It reads a size, or allocates for a random op. Neither is worth a line in the log."""
    return node.op.on_sizes or (serves_a_draw(node) and not node.is_random)


def _detach_draws(graph: Graph) -> None:
    """`randn_like(x)` and its kind need not wait for `x`: any tensor of that type will do."""
    empty = copy.copy(fallback_op(torch.ops.aten.empty_strided.default))
    empty.kernel = torch.empty_strided  # Several times as quick as the overload.
    for node in graph:
        if node.op.kind is not CREATION or not node.inputs or not serves_a_draw(node):
            continue
        like = node.inputs[0]
        if like.node is not None and like.type.has_layout:
            type = dataclasses.replace(like.type, offset=0)
            layout = empty.bind(type.shape, type.strides, dtype=type.dtype, device=type.device)
            node.substitute(like, graph.add(empty, layout, [type], before=node).output)

"""Partition a graph into regions: runs of nodes that native code covers."""

import collections
import dataclasses
import math
from collections.abc import Collection
from typing import Any

import torch

from eagertrace.graph.codegen.cpu import templates  # noqa: F401 - registers them.
from eagertrace.graph.codegen.loops.statements import Buffer, KernelSteps, Statement, Unsupported
from eagertrace.graph.codegen.region_builder import RegionBuilder, serves_a_draw
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.progress import counted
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


def partition(graph: Graph) -> list[Region]:
    """Take each node into the open region, if it can be lowered. The log gets why not.

    A node that stays with torch closes the region, unless it can move ahead of it.
    """
    _detach_draws(graph)
    owners, last_uses = _owners(graph)
    positions = {node: position for position, node in enumerate(graph)}
    regions: list[Region] = []
    reasons = collections.Counter[tuple[str, str]]()
    builder = RegionBuilder(owners)
    for position, node in enumerate(counted(graph.nodes, "node")):
        if node.outputs and node.outputs[0] in owners:
            continue  # A view needs no code.
        try:
            builder.add(node)
        except Unsupported as reason:
            if (node.is_random or not serves_a_draw(node)) and not node.op.on_sizes:
                reasons[node.op.name, str(reason)] += 1
            if builder.nodes and builder.is_independent_of(node):
                _hoist(graph, node, builder.nodes[0], positions)
            elif builder.nodes:
                regions.append(_closed(builder, last_uses, position))
                builder = RegionBuilder(owners)
    if builder.nodes:
        regions.append(_closed(builder, last_uses, math.inf))
    for (name, why), count in reasons.items():
        graph.log.append(f"native: {count} × {name} left to torch, because {why}")
    return regions


def _closed(builder: RegionBuilder, last_uses: dict[Value, float], end: float) -> Region:
    leaving = [value for value in builder.made if last_uses.get(value, -1) >= end]
    results = {value: builder.export(value) for value in leaving}
    statements = builder.writer.statements
    return Region(builder.nodes, statements, builder.inputs, builder.written, results)


def _detach_draws(graph: Graph) -> None:
    """`randn_like(x)` and its kind need not wait for `x`: any tensor of that type will do."""
    empty = fallback_op(torch.ops.aten.empty_strided.default)
    for node in graph:
        if node.op.kind is not CREATION or not node.inputs or not serves_a_draw(node):
            continue
        like = node.inputs[0]
        if like.node is not None and like.type.has_layout:
            type = dataclasses.replace(like.type, offset=0)
            layout = empty.bind(type.shape, type.strides, dtype=type.dtype, device=type.device)
            node.substitute(like, graph.add(empty, layout, [type], before=node).output)


def _hoist(graph: Graph, node: Node, first: Node, positions: dict[Node, int]) -> None:
    """Put a node before the first of a run, together with the views that it takes."""
    for value in node.inputs:
        if value.node is not None and positions[value.node] > positions[first]:
            _hoist(graph, value.node, first, positions)
    graph.move(node, before=first)
    positions[node] = positions[first]


def _owners(graph: Graph) -> tuple[dict[Value, Value], dict[Value, float]]:
    """The value that each plain view leads back to, and where each such owner is last used."""
    owners: dict[Value, Value] = {}
    last_uses: dict[Value, float] = {}
    for position, node in enumerate(graph):
        if node.op.kind is VIEW and all(v.type.has_layout for v in (*node.inputs, *node.outputs)):
            source = node.inputs[0]
            owners.update(dict.fromkeys(node.outputs, owners.get(source, source)))
        else:
            last_uses.update((owners.get(value, value), position) for value in node.inputs)
    last_uses.update((owners.get(value, value), math.inf) for value in graph.outputs)
    return owners, last_uses

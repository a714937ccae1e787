"""Partitioning a graph into regions: runs of consecutive nodes that a back end takes over as one.

Native code and CUDA graphs both do it here. They differ only in which nodes they accept.
"""

import collections
import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from eagertrace.graph.codegen.loops.statements import Unsupported
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.progress import counted
from eagertrace.ops.registry import Args, Op
from eagertrace.ops.variables.expressions import Expr, expressions_in

Owners = dict[Value, Value]  # For each view, the value that it leads back to. Views need no code.


class OpenRegion(Protocol):
    """A back end's region while it grows."""

    nodes: list[Node]

    def add(self, node: Node) -> None:
        """Take the node, or raise `Unsupported` with the reason and stay as before."""

    def is_independent_of(self, node: Node) -> bool:
        """Whether a node that was refused could just as well come before the region."""


AnyRegion = TypeVar("AnyRegion", bound=OpenRegion)


class Partitioning(NamedTuple, Generic[AnyRegion]):
    regions: dict[AnyRegion, list[Value]]  # Each with those of its values that are used after it.
    refused: dict[Node, str]  # Each with the reason.


def view_owners(graph: Graph, is_view: Callable[[Node], bool]) -> Owners:
    owners: Owners = {}
    for node in filter(is_view, graph):
        source = node.inputs[0]
        owners.update(dict.fromkeys(node.outputs, owners.get(source, source)))
    return owners


def makes_views(node: Node, owners: Owners) -> bool:
    return bool(node.outputs) and node.outputs[0] in owners


def partition(
    graph: Graph, owners: Owners, start: Callable[[], AnyRegion]
) -> Partitioning[AnyRegion]:
    """Offer each node to the open region. One that is refused moves ahead of it, or closes it."""
    positions = {node: position for position, node in enumerate(graph)}
    last_uses = _last_uses(graph, owners)
    ends: dict[AnyRegion, float] = {}
    refused: dict[Node, str] = {}
    region = start()
    for node in counted(graph.nodes, "node"):
        if makes_views(node, owners):
            continue
        try:
            region.add(node)
        except Unsupported as reason:
            refused[node] = str(reason)
            if region.nodes and region.is_independent_of(node):
                _hoist(graph, node, region.nodes[0], positions)
            elif region.nodes:
                ends[region] = positions[node]
                region = start()
    if region.nodes:
        ends[region] = math.inf
    results = {each: _used_after(each.nodes, end, last_uses) for each, end in ends.items()}
    return Partitioning(results, refused)


def count_reasons(refused: Mapping[Node, str]) -> collections.Counter[tuple[str, str]]:
    """How many nodes were refused, by the name of their op and the reason."""
    return collections.Counter((node.op.name, reason) for node, reason in refused.items())


def collapse(
    graph: Graph, nodes: Sequence[Node], op: Op, args: Args, results: Sequence[Value]
) -> Node:
    """Put one call of `op`, which makes `results`, in the place of a region's nodes."""
    call = graph.add(op, args, [], before=nodes[0])
    for node in nodes:
        graph.remove(node)
    call.outputs, call.unpacks = list(results), True
    for value in results:
        value.node = call
    return call


def numbers_at_hand(numbers: list[Any], defined: Container[Any]) -> list[Expr]:
    """The numbers that the graph has at hand, from which these can be worked out."""
    pending, seen = list(expressions_in(numbers)), set[Expr]()
    while pending:
        if (number := pending.pop()) not in seen:
            seen.add(number)
            pending += () if number in defined else expressions_in(number.operands)
    return sorted((number for number in seen if number in defined), key=lambda each: each.number)


def remove_unused_views(graph: Graph, is_view: Callable[[Node], bool]) -> None:
    """Drop the views that only collapsed nodes used. What they looked at may be gone."""
    for node in reversed(graph.nodes):
        if is_view(node) and not any(value.is_used for value in node.outputs):
            graph.remove(node)


def _last_uses(graph: Graph, owners: Owners) -> dict[Value, float]:
    """The position at which each value is last used, itself or through a view."""
    last_uses: dict[Value, float] = {}
    for position, node in enumerate(graph):
        if not makes_views(node, owners):
            last_uses.update((owners.get(value, value), position) for value in node.inputs)
    last_uses.update((owners.get(value, value), math.inf) for value in graph.outputs)
    return last_uses


def _used_after(nodes: Sequence[Node], end: float, last_uses: Mapping[Value, float]) -> list[Value]:
    made = (value for node in nodes for value in node.outputs)
    return [value for value in made if last_uses.get(value, -1) >= end]


def _hoist(graph: Graph, node: Node, first: Node, positions: dict[Node, int]) -> None:
    """Put a node before the first of a region, together with the views that it takes."""
    for value in node.inputs:
        if value.node is not None and positions[value.node] > positions[first]:
            _hoist(graph, value.node, first, positions)
    graph.move(node, before=first)
    positions[node] = positions[first]

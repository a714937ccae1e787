"""Taking the part of a graph that computes some of its values from others."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.registry import map_leaves


class Subgraphs:
    """Each takes a time in proportion to its own size."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.positions = {node: position for position, node in enumerate(graph)}
        self.writers = collections.defaultdict[Value, list[Node]](list)  # By root.
        for node in graph:
            for value in node.written:
                self.writers[value.root].append(node)

    def between(
        self, given: Sequence[Value], wanted: Sequence[Value], also: Iterable[Node] = ()
    ) -> Graph:
        """A graph from these inputs to these outputs, with the nodes `also` in any case."""
        part = Graph(self._graph.name)
        part.is_recorded = self._graph.is_recorded
        twins = {value: part.add_input(value.type, value.name) for value in given}

        def twin(leaf: Any) -> Any:
            if type(leaf) is not Value:
                return leaf
            if leaf not in twins:
                assert leaf.data is not None, f"{leaf.name} is needed, but was not given"
                twins[leaf] = part.add_constant(leaf.data, leaf.type, leaf.name)
            return twins[leaf]

        for node in self._needed(set(given), wanted, set(also)):
            types = [value.type for value in node.outputs]
            new = part.add(node.op, map_leaves(twin, node.args), types, name=node.name)
            new.unpacks, new.grad_enabled = node.unpacks, node.grad_enabled
            new.module, new.source = node.module, node.source
            for old, value in zip(node.outputs, new.outputs):
                value.base = None if old.base is None else twins.get(old.root)
                twins.setdefault(old, value)
        part.outputs = list(map(twin, wanted))
        return part

    def _needed(self, known: set[Value], wanted: Sequence[Value], nodes: set[Node]) -> list[Node]:
        pending = [*wanted, *(value for node in nodes for value in node.inputs)]
        while pending:
            value = pending.pop()
            if value not in known:
                known.add(value)
                for node in (value.node, *self.writers.get(value, ())):
                    if node is not None and node not in nodes:
                        nodes.add(node)
                        pending += node.inputs
        return sorted(nodes, key=self.positions.__getitem__)

"""Taking the part of a graph that computes some of its values from others."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from eagertrace.graph.ir.graph import Graph, values_of
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.types import NUMBER, SIZE, TensorType
from eagertrace.ops.registry import map_leaves
from eagertrace.ops.variables.expressions import expressions_in


class Subgraphs:
    """Each takes a time in proportion to its own size."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.positions = {node: position for position, node in enumerate(graph)}
        self.writers = collections.defaultdict[Value, list[Node]](list)  # By root.
        values = values_of(graph)
        self._defining = {value.defines: value for value in values if value.defines is not None}
        for node in graph:
            for value in node.written:
                self.writers[value.root].append(node)

    def between(
        self, given: Sequence[Value], wanted: Sequence[Value], also: Iterable[Node] = ()
    ) -> Graph:
        """A graph from these inputs to these outputs, with the nodes `also` in any case."""
        part = Graph(self._graph.name)
        part.is_recorded, part.scope = self._graph.is_recorded, self._graph.scope
        twins = {}
        # A view that is given is the root of those that are made from it.
        given_roots = {value: value for value in given if value.base is not None}
        for value in given:
            seen = _seen_from(value, value) if value in given_roots else value.type
            twins[value] = part.add_input(NUMBER if seen is SIZE else seen, value.name)
            twins[value].defines = value.defines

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
            new.module, new.source, new.is_opaque = node.module, node.source, node.is_opaque
            for old, value in zip(node.outputs, new.outputs):
                value.base = None if old.base is None else twins.get(old.root)
                if viewed := [x for x in node.inputs if x in given_roots and x.root is old.root]:
                    root = given_roots[old] = given_roots[viewed[0]]
                    value.base, value.type = twins[root], _seen_from(root, old)
                value.defines = old.defines
                twins.setdefault(old, value)
        part.outputs = list(map(twin, wanted))
        return part

    def _needed(self, known: set[Value], wanted: Sequence[Value], nodes: set[Node]) -> list[Node]:
        pending = [*wanted, *(value for node in nodes for value in self._operands(node))]
        while pending:
            value = pending.pop()
            if value not in known:
                known.add(value)
                for node in (value.node, *self.writers.get(value, ())):
                    if node is not None and node not in nodes:
                        nodes.add(node)
                        pending += self._operands(node)
        return sorted(nodes, key=self.positions.__getitem__)

    def _operands(self, node: Node) -> list[Value]:
        """Its inputs, and the values that its expressions are worked out from."""
        found = list(node.inputs)
        pending = node.numbers if self._defining else []
        while pending:
            number = pending.pop()
            if number in self._defining:
                found.append(self._defining[number])
            else:
                pending += expressions_in(number.operands)
        return found


def _seen_from(root: Value, view: Value) -> TensorType:
    return dataclasses.replace(view.type, offset=view.type.offset - root.type.offset)

"""What flows between the nodes of a graph, with weights left out and writes followed."""

from __future__ import annotations

from typing import NamedTuple

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.registry import VIEW

Maker = Node | Value


class Flow(NamedTuple):
    """An input, or the result at a position of a node. What a node writes counts as a result."""

    maker: Maker
    position: int = 0

    @property
    def value(self) -> Value:
        maker = self.maker
        return maker if isinstance(maker, Value) else results(maker)[self.position]


def results(node: Node) -> list[Value]:
    return node.outputs + node.written


def is_view(node: Node) -> bool:
    return bool(node.outputs) and all(value.base is not None for value in node.outputs)


class Flows:
    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = []  # All but views of weights, and sums on named sizes.
        self.reads: dict[Node, list[Flow]] = {}
        self.weights: dict[Node, list[Value]] = {}
        self._made = {value: (-1, Flow(value)) for value in graph.inputs if not value.is_number}
        self._written: dict[Value, tuple[int, Flow]] = {}  # By root.
        for time, node in enumerate(graph):
            if node.op.on_sizes:
                continue
            flows = [self._latest(value) for value in node.inputs]
            if node.op.kind is VIEW and not any(flows):
                continue
            self.nodes.append(node)
            self.reads[node] = [flow for flow in flows if flow]
            fixed = (value for value, flow in zip(node.inputs, flows) if not flow)
            self.weights[node] = [value for value in fixed if value.root.data is not None]
            for position, value in enumerate(results(node)):
                if position < len(node.outputs):
                    self._made[value] = time, Flow(node, position)
                else:
                    self._written[value.root] = time, Flow(node, position)
        self.outputs = [flow for flow in map(self._latest, graph.results) if flow]

    def _latest(self, value: Value) -> Flow | None:
        made, written = self._made.get(value), self._written.get(value.root)
        latest = written if made is None or (written and written[0] > made[0]) else made
        return None if latest is None else latest[1]

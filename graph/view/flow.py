"""What flows between the nodes of a graph, with weights left out and writes followed."""

from __future__ import annotations

import math
from typing import NamedTuple

from eagertrace import ops
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.lookup import common_caller, common_parent, is_within
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.registry import VIEW
from eagertrace.ops.variables.expressions import Expr, expressions_in

Maker = Node | Value
_MOST_SHARED = 32  # Shared nodes in a row that are looked past for the module around them.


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
        self._read_numbers: dict[Expr, Flow] = {}  # Those that the graph takes from tensors.
        for time, node in enumerate(graph):
            if node.op.on_sizes or node.op is ops.check_strides:
                continue
            flows = [self._latest(value) for value in node.inputs]
            if node.op.kind is VIEW and not any(flows):
                continue
            self.nodes.append(node)
            self.reads[node] = [flow for flow in (*flows, *self._numbers_read(node)) if flow]
            fixed = (value for value, flow in zip(node.inputs, flows) if not flow)
            self.weights[node] = [value for value in fixed if value.root.data is not None]
            for position, value in enumerate(results(node)):
                if position < len(node.outputs):
                    self._made[value] = time, Flow(node, position)
                    if value.defines is not None:
                        self._read_numbers[value.defines] = Flow(node, position)
                else:
                    self._written[value.root] = time, Flow(node, position)
        found = enumerate(map(self._latest, graph.results))
        self.outputs = {position: flow for position, flow in found if flow}
        self.hidden = len(graph.nodes) - len(self.nodes)
        self._keep_modules_whole(graph)

    def _numbers_read(self, node: Node) -> list[Flow | None]:
        numbers = expressions_in(list(node.args.values()))
        variables = {variable for number in numbers for variable in number.variables}
        return [self._read_numbers.get(v) for v in sorted(variables, key=lambda v: v.number)]

    def _keep_modules_whole(self, graph: Graph) -> None:
        """A node that modules share runs in the midst of the first. It is drawn before that."""
        readers: dict[Maker, set[str]] = {}
        for node in self.nodes:
            for flow in self.reads[node]:
                readers.setdefault(flow.maker, set()).add(node.module)
        shared = {
            node
            for node in self.nodes
            if node in readers and is_within(node.module, common_caller(graph, readers[node]))
        }
        for position, node in enumerate(self.nodes):
            if node in shared:
                self._move_up(position)

    def _move_up(self, position: int) -> None:
        """Move a node to the nearest gap, after all that it reads, that splits fewest modules."""
        nodes, node = self.nodes, self.nodes[position]
        makers = {flow.maker for flow in self.reads[node]}
        if not position or nodes[position - 1] in makers:
            return
        later = (each.module for each in nodes[position + 1 : position + 1 + _MOST_SHARED])
        following = next((path for path in later if not is_within(node.module, path)), "")
        best, fewest = position, math.inf
        for gap in range(position, -1, -1):
            before = nodes[gap - 1].module if gap else ""
            depth = _depth(common_parent(before, following))
            if depth < fewest:
                best, fewest = gap, depth
            if depth <= _depth(node.module) or nodes[gap - 1] in makers:
                break
            following = before
        nodes[best : position + 1] = [node, *nodes[best:position]]

    def _latest(self, value: Value) -> Flow | None:
        made, written = self._made.get(value), self._written.get(value.root)
        latest = written if made is None or (written and written[0] > made[0]) else made
        return None if latest is None else latest[1]


def _depth(path: str) -> int:
    return path.count(".") + bool(path)

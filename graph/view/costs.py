"""The FLOPs and the bytes of a node, at given values of the graph's variables."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.view.flow import results
from eagertrace.ops.registry import CREATION, POINTWISE, REDUCTION, VIEW
from eagertrace.ops.variables.expressions import Expr, evaluated


class Costs:
    def __init__(self, graph: Graph, values: Mapping[Expr, Any]) -> None:
        self._values, self._escaping = values, graph.escaping()
        self._readers: dict[Value, set[Node]] = {}
        for node in graph:
            if node.op.kind is not VIEW:
                for value in node.inputs:
                    self._readers.setdefault(value.root, set()).add(node)

    def flops(self, node: Node) -> int:
        """What the op declares, or one for each element of pointwise work or of a reduction."""
        op, args = node.functional() or (node.op, node.args)
        made = results(node)
        if not made or not all(v.is_number or _is_sized(v) for v in (*node.inputs, made[0])):
            return 0
        if op.flops is not None:
            return evaluated(op.flops(args, made[0]), self._values)
        is_copy = op.neutral is not None and op.neutral(args) is not None
        if op.kind is POINTWISE and not is_copy:
            return sum(map(self.elements, made))
        return self.elements(node.inputs[0]) if op.kind is REDUCTION else 0

    def traffic(self, node: Node, kernel: Collection[Node], seen: set[Value]) -> int:
        """The bytes that a node moves, less those that stay within its kernel or were counted."""
        if node.op.kind is VIEW:
            return 0
        stored = [
            value
            for value in node.outputs
            if value in self._escaping or any(n not in kernel for n in self._readers.get(value, ()))
        ]
        fresh = [
            value for value in node.inputs if value.root.node not in kernel and value not in seen
        ]
        seen.update(fresh)
        read = [] if node.op.kind is CREATION else list(map(self._bytes, dict.fromkeys(fresh)))
        if node.may_raise and node.op.formula and not self.flops(node) and node.outputs:
            # A lookup reads no more of its table than it gives.
            read = [min(size, sum(map(self._bytes, node.outputs))) for size in read]
        return sum(read) + sum(map(self._bytes, (*stored, *node.written)))

    def elements(self, value: Value) -> int:
        return math.prod(self._evaluated(value.shape)) if _is_sized(value) else 0

    def _bytes(self, value: Value) -> int:
        """A broadcast dimension takes no memory."""
        if not self.elements(value) or value.dtype is None:
            return 0
        shape = self._evaluated(value.shape)
        strides = self._evaluated(value.type.strides or [1] * len(shape))
        return value.dtype.itemsize * math.prod(n for n, step in zip(shape, strides) if step)

    def _evaluated(self, numbers: Collection[Any]) -> list[int]:
        return [evaluated(number, self._values) for number in numbers]


def _is_sized(value: Value) -> bool:
    return value.shape is not None and all(size is not None for size in value.shape)

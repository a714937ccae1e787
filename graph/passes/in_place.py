"""In-place ops on a graph's own memory become pure ones, which the other passes can work with."""

import dataclasses
import math
from collections.abc import Callable

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.inference import pointwise_type
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.registry import POINTWISE, Args, Op
from eagertrace.ops.variables.expressions import same


def remove_in_place(graph: Graph) -> bool:
    """Turn `x.add_(y)` into `x = add(x, y)` where nothing sees the write but through `x`."""
    return make_pure(graph, pure_call)


def make_pure(graph: Graph, pure_call: Callable[[Node], tuple[Op, Args] | None]) -> bool:
    """The same, for the writes that `pure_call` gives a call for."""
    last_use = {value: position for position, node in enumerate(graph) for value in node.inputs}
    last_use |= dict.fromkeys(graph.outputs, math.inf)  # type: ignore[arg-type]
    sharing: dict[Value, list[Value]] = {}  # By root: the values on its memory so far.
    renewed: dict[Value, Value] = {}  # The latest pure result for each value that was written.
    newest: dict[Value, Value] = {}  # The same by root, for the views that are made later.
    for position, node in enumerate(graph.nodes):
        target = node.written[0] if len(node.written) == 1 else None
        root = None if target is None else target.root
        for value in [value for value in node.inputs if value in renewed]:
            node.substitute(value, renewed[value])
        for value in node.outputs:
            if value.base is not None:
                value.base = _newest(value.root, newest)
            sharing.setdefault(value.root, []).append(value)
        if target is None or root is None or target.is_outside:
            continue
        root = _newest(root, newest)
        others = sharing.setdefault(root, [])
        while others and (others[-1] is target or last_use.get(others[-1], 0) <= position):
            others.pop()
        if not others and (call := pure_call(node)):
            result = graph.add(*call, [dataclasses.replace(target.type)], before=node).output
            graph.remove(node)
            renewed[target] = newest[root] = result
            root = result
        sharing.setdefault(root, []).append(target)
    if renewed:
        graph.outputs = [renewed.get(value, value) for value in graph.outputs]
        graph.count_writers()
    return bool(renewed)


def _newest(root: Value, newest: dict[Value, Value]) -> Value:
    latest = root
    while latest in newest:
        latest = newest[latest]
    if latest is not root:
        newest[root] = latest  # Keeps a long chain of writes linear.
    return latest


def pure_call(node: Node) -> tuple[Op, Args] | None:
    """The out-of-place call, if its result is laid out as the whole of the memory written."""
    (target,) = node.written
    if not all(value.type.has_layout for value in (target.root, *node.inputs)):
        return None
    if not same((target.type.offset, math.prod(target.shape)), (0, math.prod(target.root.shape))):
        return None
    call = node.functional()
    if call is None or call[0].kind is not POINTWISE:
        return None
    return call if pointwise_type(*call) == target.type else None

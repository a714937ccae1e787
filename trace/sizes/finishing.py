"""From a followed call to a graph: names, and nodes that work out and check its sizes."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Sequence
from typing import Any

import sympy
import torch
from torch import nn

from eagertrace import ops
from eagertrace.eager.names import name_of
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value, exact_key
from eagertrace.graph.ir.types import SIZE
from eagertrace.graph.ir.verifier import verify
from eagertrace.ops.registry import Op, leaves, map_leaves
from eagertrace.tracing.record import naming
from eagertrace.tracing.record.tape import Unrecordable
from eagertrace.tracing.sizes import terms
from eagertrace.tracing.sizes.following import SizeCondition, SizeFollower
from eagertrace.tracing.sizes.terms import Sizes, Term
from eagertrace.tracing.sources import Line, quoted

_aten = torch.ops.aten
# These change nothing if they keep the shape.
_RESHAPING = (_aten.expand.default, _aten.view.default, _aten.slice.Tensor, _aten.alias.default)


def fingerprint(follower: SizeFollower, results: Sequence[Any], pinned: Sizes) -> Hashable:
    """Equal for two calls only if they did the same, given that some sizes have these values."""
    tape, graph = follower.tape, follower.tape.graph
    keys: dict[Value, Hashable] = {value: id(tensor) for value, tensor in tape.outside.items()}
    keys |= {value: value.name for value in graph.inputs}
    keys |= {v: (v.dtype, repr(v.data.tolist())) for v in graph.constants}

    def key(leaf: Any) -> Hashable:
        if isinstance(leaf, list | tuple):
            return tuple(map(key, leaf))
        if isinstance(leaf, sympy.Basic):
            leaf = terms.given(leaf, pinned)
        if isinstance(leaf, sympy.Basic):
            return leaf
        return ("value", keys[leaf]) if type(leaf) is Value else exact_key(leaf)

    def shape(value: Value) -> Hashable:
        return key(tape.shapes.get(value, value.shape))

    calls: list[Hashable] = []
    for node in graph:
        if node.op.overload in _RESHAPING and shape(node.inputs[0]) == shape(node.output):
            keys[node.output] = keys[node.inputs[0]]
            continue
        keys |= {value: (len(calls), index) for index, value in enumerate(node.outputs)}
        calls.append((node.op, node.grad_enabled, key([*node.args.values()])))
    required = {key(condition.term) for condition in follower.decisions.required} - {key(True)}
    return tuple(calls), key(list(results)), frozenset(required)


def finish(
    follower: SizeFollower, target: Any, results: Sequence[Any], conditions: Sequence[SizeCondition]
) -> Graph:
    tape, graph = follower.tape, follower.tape.graph
    graph.is_recorded, graph.is_open = False, True
    names = _weight_names(target, list(follower.roots.values()))
    for value, tensor in tape.outside.items():
        value.data = tensor
        graph.constants.append(value)
        graph.claim(value, name_of(tensor) or names.get(id(tensor), "constant"))
    graph.outputs = [result for result in results if type(result) is Value]
    follower.modules.name_nodes()
    follower.compounds.collapse(print, functions=False)
    for value, function in tape.custom.items():
        if value.node is not None and not value.node.op.whole:
            advice = "Capture under torch.no_grad(), or call it in an op made with ops.define."
            raise Unrecordable(f"it needs the backward of {function}", advice, value.node.source)
    naming.use_declared_ops(graph)
    follower.modules.name_results()
    nodes = graph.nodes
    sizes = _Sizes(graph, tape.shapes)
    for term, line in dict.fromkeys(conditions):
        sizes.check(sizes.value(term), terms.text(term), line, sizes.start)
    for node in nodes:
        if node.op is ops.check_shape:
            graph.remove(node)  # No shape depends on values, or it could not have been followed.
            continue
        if node.op is ops.squeeze or (node in tape.doubts and node.op.channels is None):
            sizes.check_shapes(node)
        node.become(node.op, map_leaves(sizes.value, node.args))
    graph.outputs = [sizes.value(result) for result in results]
    graph.drop_unused_constants()
    verify(graph)
    return graph


def _weight_names(target: Any, roots: list[nn.Module]) -> dict[int, str]:
    """Names as in a `state_dict`, with the model's own in front if there are several models."""
    variables: dict[str, Any] = {}
    if isinstance(target, nn.Module):
        roots = [target]
    elif inspect.isfunction(target):
        closure = inspect.getclosurevars(target)
        variables = {**closure.globals, **closure.nonlocals}
    names = {id(item): name for name, item in variables.items()}
    for root in roots:
        prefix = names.get(id(root), type(root).__name__) if len(roots) > 1 else ""
        for name, tensor in (*root.named_parameters(prefix), *root.named_buffers(prefix)):
            names[id(tensor)] = name
    return names


class _Sizes:
    """Adds the nodes for terms at the start of a graph, each once."""

    def __init__(self, graph: Graph, shapes: dict[Value, list[Term]]) -> None:
        self.graph, self.shapes = graph, shapes
        self.start = next(iter(graph), None)
        self._made: dict[Hashable, Value] = {}

    def value(self, leaf: Any) -> Any:
        is_term = isinstance(leaf, sympy.Basic)
        return terms.fold(leaf, self._symbol, self._calculate) if is_term else leaf

    def _symbol(self, symbol: Term) -> Value:
        if symbol not in self._made:
            source = next(value for value in self.graph.inputs if symbol in self.shapes[value])
            node = self._add(ops.size, (source, self.shapes[source].index(symbol)), self.start)
            self.graph.rename(node, str(symbol))
            self._made[symbol] = node.output
        return self._made[symbol]

    def _calculate(self, operator: str, operands: list[Any]) -> Value:
        if (key := exact_key([operator, *operands])) not in self._made:
            self._made[key] = self._add(ops.calculate, (operator, operands), self.start).output
        return self._made[key]

    def _add(self, op: Op, args: tuple[Any, ...], before: Node | None) -> Node:
        node = self.graph.add(op, op.bind(*args), [SIZE] * (op.results or 0))
        self.graph.move(node, before=before)
        return node

    def check(self, holds: Any, what: str, line: Line | None, before: Node | None) -> None:
        where = f", because of\n  {quoted(line)}" if line else "."
        message = f"{self.graph.name} was captured for sizes with {what}{where}"
        self._add(ops.check_size, (holds, message), before).source = line

    def check_shapes(self, node: Node) -> None:
        """The kernel chose a shape by the example, and the code that follows relies on it."""
        following = node.next
        if node.op is ops.squeeze:
            return self._check_squeeze(node)
        inputs = [self.shapes.get(value, value.shape) or () for value in node.inputs]
        listed = [x for argument in node.args.values() if type(argument) is list for x in argument]
        for value in node.outputs:
            shape = self.shapes.get(value, ())
            for dim in range(-len(shape), 0) if value.uses else ():
                aligned = {sizes[dim] for sizes in inputs if len(sizes) >= -dim} - {1}
                if aligned <= {shape[dim]} or shape[dim] in listed:
                    continue
                found = self._add(ops.size, (value, dim), following).output
                same = self._add(ops.calculate, ("==", [found, self.value(shape[dim])]), following)
                what = f"{node.op.name} giving a size of {terms.text(sympy.sympify(shape[dim]))}"
                self.check(same.output, what, node.source, following)

    def _check_squeeze(self, node: Node) -> None:
        shape, dims = self.shapes.get(node.args["input"], ()), node.args["dim"]
        asked = shape if dims is None or not shape else [shape[d] for d in leaves({"": dims})]
        for size in asked if node.output.uses else ():
            if isinstance(size, sympy.Basic):
                kept = self._calculate("!=", [self.value(size), 1])
                self.check(kept, f"{terms.text(size)} != 1", node.source, self.start)

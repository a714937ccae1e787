"""Rewrite rules: a small function for each node of one op, made into a pass."""

import collections
import dataclasses
import difflib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from eagertrace import ops
from eagertrace.graph.ir.graph import Declined, Graph
from eagertrace.graph.ir.inference import clone_type
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.fallback import fallback_op
from eagertrace.ops.registry import REGISTRY, Op

Pass = Callable[[Graph], bool]  # Reports whether it changed the graph.


@dataclasses.dataclass(frozen=True)
class Skip:
    """A rule's answer when it matches but must not rewrite."""

    reason: str


Answer = Value | Sequence[Value] | Skip | None
Rewrite = Callable[[Graph, Node], Answer]


def rule(op: Op | str) -> Callable[[Rewrite], Pass]:
    """Make a pass of a function that is shown each node of `op`, in-place ones included.

    It returns the value to use instead (a list, for an op with several results), a `Skip`, or None
    where it has nothing to say. Ops that it calls add their nodes in front of the one shown.
    """
    if not isinstance(op, Op | str):
        raise TypeError(f"rule takes an op or its name, as in @rule(ops.gelu), not {op!r}.")
    if isinstance(op, str) and not (op in REGISTRY or "." in op or hasattr(torch.ops.aten, op)):
        nearest = difflib.get_close_matches(op, REGISTRY, 1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise ValueError(f"There is no op {op!r}.{hint}")

    def matches(other: Op) -> bool:
        return other is op or other.name == op

    def make_pass(rewrite: Rewrite) -> Pass:
        @functools.wraps(rewrite)
        def apply(graph: Graph) -> bool:
            skipped = collections.defaultdict[str, list[Node]](list)
            changed = False
            for node in graph:
                if matches(node.op):
                    answer = _rewrite(graph, node, rewrite)
                elif (pure := node.functional()) and matches(pure[0]) and len(node.written) == 1:
                    answer = _rewrite_in_place(graph, node, rewrite)
                else:
                    continue
                if isinstance(answer, Skip):
                    skipped[answer.reason].append(node)
                changed |= answer is True
            for reason, nodes in skipped.items():
                decline(graph, rewrite.__name__, nodes, reason)
            return changed

        return apply

    return make_pass


def decline(graph: Graph, name: str, nodes: Sequence[Node], reason: str) -> None:
    """Note that a pass has left these nodes as they were, for `explain()` and `changes()`."""
    labels = [node.module or node.name for node in nodes]
    listed = ", ".join(labels[:3]) + (f" and {len(labels) - 3} more" if len(labels) > 3 else "")
    graph.log.append(line := f"{name} left {listed}: {reason}")
    graph.declined[line] = Declined(reason, [node.name for node in nodes])


def _rewrite(graph: Graph, node: Node, rewrite: Rewrite) -> bool | Skip:
    """Show a node to a rule, and do as it says. Tell whether the node was replaced."""
    last_old = node.previous
    graph.cursor = node
    try:
        answer = rewrite(graph, node)
    finally:
        graph.cursor = None
    if answer is None or isinstance(answer, Skip):
        return answer or False
    values: list[Any] = list(answer) if isinstance(answer, list | tuple) else [answer]
    _check(graph, node, values, rewrite.__name__)
    if values and values == node.outputs:
        return True  # The rule has changed the node itself.
    fresh = set[Node]()
    while last_old.next is not node:
        fresh.add(last_old := last_old.next)
    if not fresh.isdisjoint(user for value in node.outputs for user in value.uses):
        raise ValueError(
            f"{rewrite.__name__} uses the result of {node.name}, which it replaces. "
            "To keep the computation, call the op again: node.op(**node.args)."
        )
    for old, new in zip(node.outputs, values):
        graph.replace(old, _in_the_place_of(graph, old, new, fresh))
    graph.remove(node)
    if len(values) == 1:
        _pass_on_name(graph, node, values[0])
    return True


def _pass_on_name(graph: Graph, old: Node, new: Value) -> None:
    """Both the old name and the new one go on fetching the value."""
    if new.node is not None and len(new.node.outputs) == 1:
        graph.aliases[new.name] = old.name
        graph.rename(new.node, old.name)
    else:
        graph.aliases[old.name] = new.name


def _check(graph: Graph, node: Node, values: Sequence[object], name: str) -> None:
    if len(values) != len(node.outputs):
        raise ValueError(
            f"{name} gave {len(values)} values for {node.name}, which has {len(node.outputs)}."
        )
    for old, new in zip(node.outputs, values):
        if not isinstance(new, Value) or new.graph is not graph:
            raise TypeError(
                f"{name} must return a value of its graph, a Skip or None, but gave {new!r}."
            )
        if not (_agree(old.dtype, new.dtype) and _shapes_agree(old.shape, new.shape)):
            raise ValueError(f"{name} gave {new.type} for {node.name}, which is {old.type}.")


def _agree(a: object, b: object) -> bool:
    return a is None or b is None or a == b


def _shapes_agree(a: Sequence[object] | None, b: Sequence[object] | None) -> bool:
    return a is None or b is None or (len(a) == len(b) and all(map(_agree, a, b)))


def _in_the_place_of(graph: Graph, old: Value, new: Value, fresh: set[Node]) -> Value:
    """`new`, or a copy where later nodes rely on the old strides or on memory of their own."""
    is_shared = new.root.node not in fresh and new.root is not old.root
    others_look = new.is_outside or new.is_output or len(new.uses) > 1
    escapes = old.root in graph.escaping()
    must_own = is_shared and others_look and (escapes or old.is_written or new.is_written)
    if not must_own and _strides_agree(new.type, old.type, exactly=escapes):
        return new
    if not old.type.has_layout:
        return graph.add(ops.clone, ops.clone.bind(new), [new.type], before=old.node).output
    type = dataclasses.replace(old.type, offset=0)
    empty = fallback_op(torch.ops.aten.empty_strided.default)
    layout = empty.bind(type.shape, type.strides, dtype=type.dtype, device=type.device)
    room = graph.add(empty, layout, [type], before=old.node).output
    _store(graph, room, new, old.node)
    return room


def _strides_agree(new: Any, old: Any, *, exactly: bool) -> bool:
    """Only a caller could tell the stride of a dimension of size 1."""
    if not (old.has_layout and new.has_layout):
        return not old.has_layout
    strides = zip(old.shape, old.strides, new.strides)
    return all(a == b or (size == 1 and not exactly) for size, a, b in strides)


def _rewrite_in_place(graph: Graph, node: Node, rewrite: Rewrite) -> bool | Skip:
    """Show `x.relu_()` as the `relu` in `x.copy_(relu(x.clone()))`."""
    (target,) = node.written
    op, args = node.functional() or (node.op, node.args)
    type = clone_type(target.type)
    # The copy keeps what a backward pass may need of the value that is written over.
    copy = graph.add(ops.clone, ops.clone.bind(target), [type], before=node)
    pure = graph.add(op, args, [type], before=node)
    pure.substitute(target, copy.output)
    store = _store(graph, target, pure.output, node)
    answer = _rewrite(graph, pure, rewrite)
    if answer is True:
        graph.remove(node)
        graph.rename(store, node.name)
        return True
    while copy.next is not node:
        graph.remove(node.previous)
    graph.remove(copy)
    return answer


def _store(graph: Graph, target: Value, value: Value, before: Node | None) -> Node:
    copy = fallback_op(torch.ops.aten.copy_.default)
    return graph.add(copy, copy.bind(target, value), [], before=before)

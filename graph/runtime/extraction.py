"""The part of a graph that some fetches need, given some feeds."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import torch

from eagertrace import ops
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.lookup import Location, resolve
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.fallback import fallback_op


def extract(graph: Graph, fetched: Sequence[str], fed: Mapping[str, str]) -> Graph:
    """A graph whose outputs are `fetched`. Each value in `fed` is an input, named by its key."""
    part = graph.copy()
    part.interface.call = None
    targets = [resolve(part, name) for name in fetched]
    feeds = {label: resolve(part, name) for label, name in fed.items()}
    if len(set(feeds.values())) < len(feeds):
        raise ValueError(f"Two of the feeds {list(feeds)} are one and the same value.")
    wanted = [
        value if after is None else _copy_after(part, value, after) for value, after in targets
    ]
    order: dict[Node | None, int] = {node: position for position, node in enumerate(part)}
    # Later feeds go first, as each takes over the uses of its value from there on.
    for label in sorted(feeds, key=lambda label: -order.get(feeds[label].after, -1)):
        new = _as_input(part, feeds[label])
        part.claim(new, label)
        _read_sizes_from(part, new)
        if feeds[label].after is None:
            wanted = [new if value is feeds[label].value else value for value in wanted]
    for value in [value for value in part.inputs if value.is_written]:
        _work_on_a_copy(part, value)
    part.outputs = [_as_it_was_made(part, value) for value in wanted]
    if any(after is not None or value.node is not None for value, after in feeds.values()):
        _drop_checks_behind_feeds(part, feeds.keys())
    needed = _needed(part)
    for node in reversed(part.nodes):
        if node not in needed:
            part.remove(node)
    part.inputs = [value for value in part.inputs if _is_needed(part, value)]
    part.drop_unused_constants()
    return part


def _is_needed(graph: Graph, input: Value) -> bool:
    """Expressions use a number without being among its `uses`."""
    if input.defines is not None:
        numbers = (number for node in graph for number in node.numbers)
        return any(input.defines.variables & number.variables for number in numbers)
    return input.is_used


def _as_input(graph: Graph, target: Location) -> Value:
    old, after = target
    if after is None and old in graph.inputs:
        return old
    new = graph.add_input(dataclasses.replace(old.type, offset=0), "fed")
    if after is None:
        graph.rename(old.node or old, "unused")
        users, views = list(old.uses), old.views()
    else:
        nodes = graph.nodes
        later = nodes[nodes.index(after) + 1 :]
        views = [value for node in later for value in node.outputs if value.root is old.root]
        read = {value for node in later for value in node.inputs if value.root is old.root}
        if not read <= {old, *views} or old.is_outside:
            # Something sees this memory through another view, so the feed has to be written there.
            copy = fallback_op(torch.ops.aten.copy_.default)
            graph.add(copy, copy.bind(old, new), [], before=after.next)
            return new
        users = [node for node in later if node in old.uses]
    for view in views:
        view.base = new
        view.type = dataclasses.replace(view.type, offset=view.type.offset - old.type.offset)
    for node in users:
        node.substitute(old, new)
    graph.count_writers()
    return new


def _read_sizes_from(graph: Graph, fed: Value) -> None:
    """A feed tells its named sizes, so that no input behind it is needed for those."""
    if fed.type.names:
        for node in graph:
            if node.op is ops.size and node.inputs[0].node is None:
                name = node.inputs[0].type.sizes[node.args["dim"]]
                if name is not None and name in fed.type.names:
                    node.become(ops.size, ops.size.bind(fed, fed.type.names.index(name)))


def _drop_checks_behind_feeds(graph: Graph, fed: Collection[str]) -> None:
    """An input that the feeds have made needless is not asked for just to check its sizes."""
    checks = {node for node in graph if node.op.guards and node.op.on_sizes}
    needed = _needed(graph, without=checks)
    unknown = {v for v in graph.inputs if v.name not in fed and needed.isdisjoint(v.uses)}
    for node in graph.nodes:
        if not unknown.isdisjoint(node.inputs):
            unknown.update(node.outputs)
            if node in checks:
                graph.remove(node)


def _work_on_a_copy(graph: Graph, fed: Value) -> None:
    """A feed is the caller's, so in-place ops get a copy."""
    users, views = list(fed.uses), fed.views()
    copy = graph.add(ops.snapshot, {"input": fed}, [fed.type], before=graph.nodes[0]).output
    for view in views:
        view.base = copy
    for node in users:
        node.substitute(fed, copy)
    graph.count_writers()


def _as_it_was_made(graph: Graph, value: Value) -> Value:
    """The value, or a copy of it if it is the graph's or the caller's, or is written later."""
    return _copy_after(graph, value, value.node) if value.is_outside or value.is_written else value


def _copy_after(graph: Graph, value: Value, node: Node | None) -> Value:
    graph.cursor = node.next if node else next(iter(graph), None)
    copy = ops.snapshot(value)
    copy.node.grad_enabled = graph.cursor = None
    copy.node.module, copy.node.source = (node.module, node.source) if node else ("", None)
    return copy


def _needed(graph: Graph, without: Collection[Node] = ()) -> set[Node]:
    needed: set[Node] = set()
    values, memory = set(graph.outputs), graph.escaping()
    for node in reversed(graph.nodes):
        if (
            not values.isdisjoint(node.outputs)
            or any(value.root in memory for value in node.written)
            or ((node.op.guards or node.defines_variable) and needed and node not in without)
        ):
            needed.add(node)
            values.update(node.inputs)
            memory.update(value.root for value in node.inputs)
    return needed

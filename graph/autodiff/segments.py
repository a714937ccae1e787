"""Eager's autograd graph, cut into segments that can each stand as one autograd node.

A segment is the nodes that lie behind the same results. So a backward pass reaches, frees and
delivers to just what it would in eager, and the gradient of a loss passes through the logits.

Segments meet at ports. These are numbered: the graph's inputs and constants, then its results, and
then the places inside that the caller has no tensor for.
"""

from __future__ import annotations

import collections
import functools
import heapq
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eagertrace.ops.private import torch_autograd
from eagertrace.ops.private.torch_autograd import sequence_number

Edge = tuple[Any, int]  # An autograd node, and which of its op's results.


@dataclass(eq=False)
class SavedSlot:
    """A tensor that autograd has saved. Every run of one graph fills the slots in one order."""

    index: int
    tensor: Any


class Segment(NamedTuple):
    entries: list[int]  # The ports where gradients come in, in ascending order.
    exits: list[int]  # Those where they leave, in the order in which eager finishes them.
    needs: list[int]  # For each exit, a bit for each node on the way that can run only once.
    slots: list[int]
    apart: list[int]  # Results that get a node of torch's in front, so as to be reached alone.

    def wanted(self, unwanted: Collection[int]) -> set[int]:
        return set(self.exits).difference(unwanted)


class AutogradGraph:
    """The nodes that one run of a graph has left, and their segments, from the results back."""

    def __init__(
        self,
        sources: Sequence[Edge | None],
        results: Sequence[Tensor],
        slots: Collection[SavedSlot],
        per_weight: bool,
    ) -> None:
        self._results = results  # They keep the nodes alive.
        ends = [*map(edge_of, results)]
        self.edges: list[Any] = [*sources, *ends]  # By port.
        self._first_hidden = len(self.edges)
        self.nodes = _in_order_of_execution(ends, sources)
        groups = _grouped(self.nodes, ends, sources, per_weight)
        groups, self._guests = _with_guests(self.nodes, groups, ends)
        self._groups = _from_the_results_back(groups)
        self._ports = {edge: port for port, edge in enumerate(self.edges) if edge is not None}
        self._borders = [self._border(group) for group in self._groups]
        owned = {slot for node in self.nodes for slot in _slots_of(node)}
        hidden = [slot for slot in slots if slot not in owned]
        self.segments = [self._segment(n, hidden) for n in range(len(self._groups))]

    def _border(self, group: list[Any]) -> dict[Any, dict[int, int]]:
        """For the nodes with edges that leave a group: the port of each such edge."""
        inside = set(group)
        border = collections.defaultdict[Any, dict[int, int]](dict)
        for node in group:
            for index, edge in enumerate(node.next_functions):
                if edge[0] is not None and edge[0] not in inside:
                    if edge not in self._ports:
                        self._ports[edge] = len(self.edges)
                        self.edges.append(edge)
                    border[node][index] = self._ports[edge]
        return border

    def _segment(self, number: int, hidden: list[SavedSlot]) -> Segment:
        group, border = self._groups[number], self._borders[number]
        behind = collections.defaultdict[Any, int](int)
        needs: dict[int, int] = {}
        for position, node in enumerate(group):
            passed = behind[node] | torch_autograd.runs_only_once(node) << position
            for following, _ in node.next_functions:
                behind[following] |= passed
            for port in border.get(node, {}).values():
                needs[port] = needs.pop(port, 0) | passed
        slots = [slot for node in group for slot in _slots_of(node)]
        if any(map(torch_autograd.hides_its_slots, group)):
            slots += hidden
        inside = set(group)
        entries = sorted(port for (node, _), port in self._ports.items() if node in inside)
        results = [port for port in entries if port < self._first_hidden]
        apart = [port for port in results if self.edges[port][0] in self._guests]
        return Segment(entries, [*needs], [*needs.values()], [slot.index for slot in slots], apart)

    def backward(
        self,
        number: int,
        seeds: Mapping[int, Tensor],
        wanted: Collection[int],
        finished: dict[int, Tensor | None],
    ) -> None:
        """Run one segment. `finished` gains each wanted exit's gradient, as soon as it is whole."""
        border = self._borders[number]
        waiting = collections.Counter(port for ports in border.values() for port in ports.values())
        partial: dict[int, Tensor | None] = {}

        def collect(ports: dict[int, int], gradients: Sequence[Any], _: Any) -> tuple[Any, ...]:
            for index, port in ports.items():
                partial[port] = accumulated(partial.get(port), gradients[index])
                waiting[port] -= 1
                if port in wanted and not waiting[port]:
                    finished[port] = partial.pop(port)
            # The engine also runs what lies between two exits. With no gradient, that is no work.
            return tuple(None if index in ports else each for index, each in enumerate(gradients))

        hooks = [node.register_hook(functools.partial(collect, border[node])) for node in border]
        try:
            starts, ends = ([self.edges[port] for port in ports] for ports in (seeds, wanted))
            torch_autograd.run_backward(starts, list(seeds.values()), ends)
        finally:
            for hook in hooks:
                hook.remove()
        # Nodes that only an entry without a gradient leads to have not run.
        finished.update({port: partial.get(port) for port in wanted if port not in finished})


def accumulated(total: Tensor | None, gradient: Tensor | None) -> Tensor | None:
    if total is None or gradient is None:
        return gradient if total is None else total
    return gradient + total if total.is_sparse else total + gradient


def edge_of(tensor: Any) -> Edge | None:
    if not (isinstance(tensor, Tensor) and tensor.requires_grad):
        return None
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    with torch.inference_mode(False), torch.enable_grad():
        (edge,) = tensor.view_as(tensor).grad_fn.next_functions  # type: ignore[union-attr]
    return None if edge[0] is None else edge  # A view that was made under `no_grad` has none.


def _slots_of(node: Any) -> list[SavedSlot]:
    return [each for each in torch_autograd.packed_by(node) if isinstance(each, SavedSlot)]


def _following(node: Any) -> list[Any]:
    return [following for following, _ in node.next_functions if following is not None]


def _in_order_of_execution(
    results: Sequence[Edge | None], sources: Sequence[Edge | None]
) -> list[Any]:
    """As the engine goes: of the nodes whose gradients are whole, the youngest first."""
    ends = {edge[0] for edge in sources if edge}
    found = list(dict.fromkeys(edge[0] for edge in results if edge))
    waiting = dict.fromkeys(found, 0)
    for node in found:
        for following in _following(node):
            if following not in waiting and following not in ends:
                found.append(following)
            waiting[following] = waiting.get(following, 0) + 1
    ready = sorted((-sequence_number(node), id(node), node) for node in found if not waiting[node])
    order = []
    while ready:
        order.append(node := heapq.heappop(ready)[-1])
        for following in _following(node):
            waiting[following] -= 1
            if not waiting[following] and following not in ends:
                heapq.heappush(ready, (-sequence_number(following), id(following), following))
    return order


def _grouped(
    nodes: list[Any],
    results: Sequence[Edge | None],
    sources: Sequence[Edge | None],
    per_weight: bool,
) -> list[list[Any]]:
    """With `per_weight`, groups also end where a weight's gradient is whole and its hooks run."""
    reached_from = collections.defaultdict[Any, int](int)
    for position, edge in enumerate(results):
        if edge is not None:
            reached_from[edge[0]] |= 1 << position
    last_use = {following: node for node in nodes for following in _following(node)}
    stops = {last_use.get(edge[0]) for edge in sources if edge and per_weight}
    groups = collections.defaultdict(list)
    stops_passed = 0
    for node in nodes:
        groups[reached_from[node], stops_passed].append(node)
        stops_passed += node in stops
        for following in _following(node):
            reached_from[following] |= reached_from[node]
    return list(groups.values())


def _with_guests(
    nodes: list[Any], groups: list[list[Any]], results: Sequence[Edge | None]
) -> tuple[list[list[Any]], set[Any]]:
    """A group that saves nothing and leads into just one other joins that, as a cached key does.

    Each segment costs as much as a dozen ops. Gives the groups, and the nodes that have moved.
    """
    home = {node: number for number, group in enumerate(groups) for node in group}
    saves = [any(map(torch_autograd.runs_only_once, group)) for group in groups]
    hosts = {}
    for number, group in enumerate(groups):
        edges = [edge for node in group for edge in node.next_functions if edge[0] is not None]
        exits = [edge for edge in edges if home.get(edge[0]) != number]
        host, *others = {home.get(node) for node, _ in exits} or {None}
        if saves[number] or others or host is None or not saves[host]:
            continue
        if not any(edge in results for edge in exits):  # Their hooks have to see the gradient.
            hosts[number] = host
    joined = collections.defaultdict(list)
    for node in nodes:
        joined[hosts.get(home[node], home[node])].append(node)
    return [joined[n] for n in sorted(joined)], {node for n in hosts for node in groups[n]}


def _from_the_results_back(groups: list[list[Any]]) -> list[list[Any]]:
    """Keep their order, except that each comes after all that give it a gradient."""
    number_of = {node: number for number, group in enumerate(groups) for node in group}
    givers = collections.defaultdict[int | None, set[int]](set)
    for node, number in number_of.items():
        for following in _following(node):
            givers[number_of.get(following)].add(number)
    left, ordered = dict(enumerate(groups)), []
    while left:
        number = next(number for number in left if left.keys() & givers[number] <= {number})
        ordered.append(left.pop(number))
    return ordered

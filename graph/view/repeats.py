"""Finds the boxes that can be drawn once, with a count, and still be wired as they really are."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator, Sequence

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.view.box import Box, BoxKind
from eagertrace.graph.view.flow import Flow, Flows, Maker, is_view, results

LONGEST_PERIOD = 96  # Of the body of an unrolled loop, in boxes.
SHORTEST_LOOP = 12  # Boxes. Fewer are easier to read as they are.

Turn = list[Box]


class Repeats:
    def __init__(self, graph: Graph, flows: Flows, mark: Callable[[Node], Hashable]) -> None:
        self._graph, self._flows, self._mark = graph, flows, mark
        self._positions = {node: position for position, node in enumerate(flows.nodes)}
        self._numbers: dict[Hashable, int] = {}
        self._looks: dict[Box, int] = {}

    def turns_in(self, boxes: list[Box]) -> Iterator[list[Turn]]:
        """All the boxes in order, as the turns of each repeat. Any other box is a single turn."""
        looks = list(map(self._look, boxes))
        start = 0
        while start < len(boxes):
            turns = self._repeat_at(boxes, looks, start)
            yield turns
            start += len(turns) * len(turns[0])

    def _repeat_at(self, boxes: list[Box], looks: list[int], start: int) -> list[Turn]:
        for period in range(1, min(LONGEST_PERIOD, (len(boxes) - start) // 2) + 1):
            if looks[start] != looks[start + period]:
                continue
            turns, end = [boxes[start : start + period]], start + period
            while looks[end : end + period] == looks[start : start + period] and self._continues(
                turns, turn := boxes[end : end + period]
            ):
                turns.append(turn)
                end += period
            is_stack = period == 1 and boxes[start].kind is BoxKind.MODULE and len(turns) > 1
            if is_stack or (len(turns) >= 3 and end - start >= SHORTEST_LOOP):
                return turns
        return [[boxes[start]]]

    def _continues(self, turns: list[Turn], turn: Turn) -> bool:
        """Whether a turn that looks like the others is also wired like them."""
        first, previous, nodes = map(_nodes, (turns[0], turns[-1], turn))
        if self._inner_wiring(nodes) != self._inner_wiring(first):
            return False
        carried = self._carried(previous, nodes)
        if len(turns) > 1 and carried != self._carried(_nodes(turns[-2]), previous):
            return False
        # Modules that do not feed each other stand side by side. The turns of a loop never do.
        is_same_code = [box.name for box in turn] == [box.name for box in turns[0]]
        fed = self._fed_by(previous, nodes)
        return is_same_code or any(nodes[at] in fed for _, at, _ in carried)

    def _fed_by(self, previous: Sequence[Node], nodes: Sequence[Node]) -> set[Maker]:
        fed = set[Maker](previous)
        for node in nodes:
            if any(flow.maker in fed for flow in self._flows.reads[node]):
                fed.add(node)
        return fed

    def _reads(self, nodes: Sequence[Node], start: Node) -> Iterator[tuple[int, Flow]]:
        """What some nodes read, each with how far after `start` it is made."""
        for node in nodes:
            for flow in self._flows.reads[node]:
                made = self._positions[flow.maker] if isinstance(flow.maker, Node) else -1
                yield made - self._positions[start], flow

    def _inner_wiring(self, nodes: Sequence[Node]) -> tuple[Hashable, ...]:
        reads = self._reads(nodes, nodes[0])
        return tuple((at, flow.position) if at >= 0 else None for at, flow in reads)

    def _carried(
        self, previous: Sequence[Node], nodes: Sequence[Node]
    ) -> list[tuple[int, int, int]]:
        """Which operands come from the turn before, and from where in it."""
        reads = enumerate(self._reads(nodes, previous[0]))
        return [(n, at, flow.position) for n, (at, flow) in reads if 0 <= at < len(previous)]

    def _look(self, box: Box) -> int:
        """Equal for boxes that would be drawn alike, but for the numbers in their own names."""
        if box not in self._looks:
            calls = self._graph.modules.get(box.path) if box.name else None
            if box.kind is BoxKind.OP:
                (node,) = box.nodes
                inside: Hashable = self._node_look(node), None if box.name else node.source
            else:
                inside = tuple((child.name, self._look(child)) for child in box.children)
            key = box.kind, box.count, without_numbers(box.name), calls and calls.kind, inside
            self._looks[box] = self._numbers.setdefault(key, len(self._numbers))
        return self._looks[box]

    def _node_look(self, node: Node) -> Hashable:
        types = [(value.dtype, value.type.sizes) for value in (*node.inputs, *results(node))]
        # A loop's turns take different slices of one tensor, and still count as the same.
        settings = [] if is_view(node) else list(map(_setting, node.args.values()))
        return node.op.name, str(types), repr(settings), node.note, self._mark(node)


def repeat_name(turns: Sequence[Turn]) -> str:
    """Such as "h.0–11". A loop that calls the same modules in each turn has no name."""
    firsts, lasts = ([box.name for box in turn if box.name] for turn in (turns[0], turns[-1]))
    changing = [pair for pair in zip(firsts, lasts) if pair[0] != pair[1]]
    if not changing:
        return ""
    first, last = changing[0][0], changing[-1][1]
    stem = first.rstrip("0123456789")
    is_range = stem != first and last.rstrip("0123456789") == stem
    return f"{first}–{last.removeprefix(stem)}" if is_range else f"{first} … {last}"


def without_numbers(name: str) -> str:
    return re.sub(r"\d+", "#", name)


def _nodes(turn: Turn) -> list[Node]:
    return [node for box in turn for node in box.nodes]


def _setting(argument: object) -> object:
    if isinstance(argument, list | tuple):
        return list(map(_setting, argument))
    return None if isinstance(argument, Value) else argument

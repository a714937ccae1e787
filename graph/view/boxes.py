"""The nodes of a graph, nested in boxes: modules, repeats, and runs of ops that would crowd."""

from __future__ import annotations

import enum
import itertools
import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.lookup import did_you_mean, is_within, matching, module_paths
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.view.flow import Flows, is_view, results

MOST_CHILDREN = 40  # More are split into runs, which keeps every layout quick and readable.
LONGEST_PERIOD = 96  # Of the body of an unrolled loop, in boxes.
SHORTEST_LOOP = 12  # Boxes. Fewer are easier to read as they are.
LOOSE_OPS = 4  # So many ops in a row between modules get a box of their own.


class BoxKind(enum.Enum):
    OP = "op"
    MODULE = "module"
    REPEAT = "repeat"
    RUN = "run"


@dataclass(eq=False)
class Box:
    kind: BoxKind
    nodes: list[Node]  # In a repeat, those of every turn; `children` has only the first turn's.
    name: str = ""  # Of its module, within the box around it.
    path: str = ""
    children: list[Box] = field(default_factory=list)
    count: int = 1
    is_open: bool = False

    @property
    def first_turn(self) -> list[Node]:
        return self.nodes[: len(self.nodes) // self.count]


class Boxes:
    """Nodes for which `mark` differs are never shown as repeats of one another."""

    def __init__(
        self, graph: Graph, module: str | None, mark: Callable[[Node], Hashable] = lambda node: None
    ) -> None:
        self.graph, self.flows, self._mark = graph, Flows(graph), mark
        self._numbers: dict[Hashable, int] = {}
        self._looks: dict[Node, int] = {}
        self._positions = {node: position for position, node in enumerate(self.flows.nodes)}
        paths = [] if module is None else _chosen(graph, module)
        inside = {
            path: module is None or any(is_within(path, chosen) for chosen in paths)
            for path in {node.module for node in self.flows.nodes}
        }
        nodes = [node for node in self.flows.nodes if inside[node.module]]
        path = paths[0] if len(paths) == 1 else ""
        children = self._contents(nodes, path)
        self.root = Box(BoxKind.MODULE, nodes, module or graph.name, path, children, is_open=True)

    def _contents(self, nodes: list[Node], path: str) -> list[Box]:
        boxes = self._modules(nodes, path, "")
        if len(boxes) == 1 and boxes[0].kind is BoxKind.MODULE:
            return [_renamed(child, boxes[0].name) for child in boxes[0].children]
        return self._runs(self._repeats(boxes))

    def _modules(self, nodes: list[Node], path: str, prefix: str) -> list[Box]:
        """A box for each stretch of nodes in one child of `path`, and for each node of its own."""
        start = len(path) + bool(path)
        boxes = []
        for part, group in itertools.groupby(nodes, lambda n: n.module[start:].partition(".")[0]):
            inner, members = f"{path}.{part}" if path else part, list(group)
            if not part:
                boxes += [Box(BoxKind.OP, [node], path=path) for node in members]
            elif len(members) == 1:
                own = members[0].module
                boxes.append(Box(BoxKind.OP, members, prefix + own[start:], own))
            elif self.graph.modules and inner not in self.graph.modules:
                # A container, such as a `ModuleList`, is never called: it only lends its name.
                boxes += self._modules(members, inner, f"{prefix}{part}.")
            else:
                children = self._contents(members, inner)
                boxes.append(Box(BoxKind.MODULE, members, prefix + part, inner, children))
        return boxes

    def _repeats(self, boxes: list[Box]) -> list[Box]:
        looks = [self._look(box.nodes) for box in boxes]
        folded, start = [], 0
        while start < len(boxes):
            box, taken = self._numbered(boxes, looks, start) or self._loop(boxes, looks, start)
            folded.append(box)
            start += taken
        return folded

    def _numbered(self, boxes: list[Box], looks: list[int], start: int) -> tuple[Box, int] | None:
        """Modules such as h.0, h.1 and h.2 that do the same."""
        first, end = boxes[start], start + 1
        stem = _stem(first.name)
        if first.kind is not BoxKind.MODULE or stem == first.name:
            return None
        while end < len(boxes) and looks[end] == looks[start] and _stem(boxes[end].name) == stem:
            end += 1
        if end == start + 1:
            return None
        last = boxes[end - 1].name
        name = first.name if last == first.name else f"{first.name}–{last[len(stem) :]}"
        nodes = _nodes(boxes[start:end])
        return Box(
            BoxKind.REPEAT, nodes, name, first.path, first.children, end - start
        ), end - start

    def _loop(self, boxes: list[Box], looks: list[int], start: int) -> tuple[Box, int]:
        """The unrolled loop that starts here, or else just the box."""
        for period in range(1, min(LONGEST_PERIOD, (len(boxes) - start) // 3) + 1):
            if looks[start] != looks[start + period]:
                continue
            body, end = boxes[start : start + period], start + period
            while looks[end : end + period] == looks[start : start + period] and (
                self._look(_nodes(boxes[end : end + period])) == self._look(_nodes(body))
            ):
                end += period
            count = (end - start) // period
            if count >= 3 and end - start >= SHORTEST_LOOP:
                nodes = _nodes(boxes[start:end])
                return Box(BoxKind.REPEAT, nodes, "", "", self._runs(body), count), end - start
        return boxes[start], 1

    def _runs(self, boxes: list[Box]) -> list[Box]:
        if any(box.path in self.graph.modules and box.children for box in boxes):
            groups = itertools.groupby(boxes, lambda box: box.kind is BoxKind.OP and not box.name)
            stretches = [(is_loose, list(group)) for is_loose, group in groups]
            boxes = [
                box
                for is_loose, group in stretches
                for box in ([_run(group)] if is_loose and len(group) >= LOOSE_OPS else group)
            ]
        return _few(boxes)

    def _look(self, nodes: Sequence[Node]) -> int:
        """Equal for stretches of nodes that are alike and wired alike."""
        first = self._positions[nodes[0]]

        def wiring(node: Node) -> Iterator[Hashable]:
            for maker, position in self.flows.reads[node]:
                distance = self._positions[maker] - first if isinstance(maker, Node) else -1
                yield (distance, position) if distance >= 0 else None

        return self._number(tuple((self._node_look(node), *wiring(node)) for node in nodes))

    def _node_look(self, node: Node) -> int:
        if node not in self._looks:
            types = tuple(
                (value.dtype, value.type.sizes) for value in (*node.inputs, *results(node))
            )
            # A loop's turns take different slices of one tensor, and still count as the same.
            settings = "" if is_view(node) else repr(list(map(_setting, node.args.values())))
            self._looks[node] = self._number((node.op.name, str(types), settings, self._mark(node)))
        return self._looks[node]

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def open_levels(box: Box, depth: int) -> None:
    for child in box.children if depth else ():
        child.is_open = bool(child.children)
        open_levels(child, depth - 1)


def open_what_fits(boxes: Boxes, fits: Callable[[], bool]) -> None:
    """Open boxes, the largest first, while all fits. Those of one class open together, or none."""
    waiting: dict[Hashable, list[Box]] = {}

    def offer(box: Box, depth: int) -> None:
        has_modules = any(child.name and child.children for child in box.children)
        for child in box.children:
            is_aside = child.kind is BoxKind.RUN and has_modules
            if child.children and not is_aside and sum(not is_view(n) for n in child.nodes) > 1:
                calls = boxes.graph.modules.get(child.path)
                family = calls.kind if calls else _stem(child.name.partition("–")[0])
                waiting.setdefault((depth, family), []).append(child)

    offer(boxes.root, 0)
    for _ in range(MOST_CHILDREN):
        if not waiting:
            break
        key: Any = max(waiting, key=lambda key: sum(len(box.nodes) for box in waiting[key]))
        family = waiting.pop(key)
        for box in family:
            box.is_open = True
        is_kept = fits()
        for box in family:
            box.is_open = is_kept
            if is_kept:
                offer(box, key[0] + 1)


def _chosen(graph: Graph, module: str) -> list[str]:
    if not isinstance(module, str):
        raise TypeError(f"module is a path such as 'layer1.0', not a {type(module).__name__}.")
    paths = module_paths(graph)
    found = [module] if module in paths else matching(module, paths)
    if not found:
        raise KeyError(f"{graph.name} has no module {module!r}.{did_you_mean(module, paths)}")
    return found


def _few(boxes: list[Box]) -> list[Box]:
    if len(boxes) <= MOST_CHILDREN:
        return boxes
    size = math.ceil(len(boxes) / min(math.ceil(len(boxes) / (MOST_CHILDREN / 2)), 12))
    parts = [boxes[start : start + size] for start in range(0, len(boxes), size)]
    return [_run(part) if len(part) > 1 else part[0] for part in parts]


def _run(boxes: list[Box]) -> Box:
    return Box(BoxKind.RUN, _nodes(boxes), children=_few(boxes))


def _nodes(boxes: Sequence[Box]) -> list[Node]:
    return [node for box in boxes for node in box.nodes]


def _renamed(box: Box, outer: str) -> Box:
    if box.kind is BoxKind.RUN or not box.name:
        for child in box.children:
            _renamed(child, outer)
    else:
        box.name = f"{outer}.{box.name}"
    return box


def _stem(name: str) -> str:
    return re.sub(r"\d+$", "", name)


def _setting(argument: object) -> object:
    if isinstance(argument, list | tuple):
        return list(map(_setting, argument))
    return None if isinstance(argument, Value) else argument

"""Nests the nodes of a graph in boxes: modules, repeats, and runs of ops that would crowd."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.lookup import did_you_mean, is_within, matching, module_paths
from eagertrace.graph.ir.nodes import Node
from eagertrace.graph.view.box import Box, BoxKind
from eagertrace.graph.view.flow import Flows, is_view
from eagertrace.graph.view.repeats import Repeats, repeat_name, without_numbers

MOST_CHILDREN = 40  # More are split into runs, which keeps every layout quick and readable.
LOOSE_OPS = 4  # So many ops in a row between modules get a box of their own.


class Boxes:
    """Nodes for which `mark` differs are never shown as repeats of one another."""

    def __init__(
        self, graph: Graph, module: str | None, mark: Callable[[Node], Hashable] = lambda node: None
    ) -> None:
        self.graph, self.flows = graph, Flows(graph)
        self._repeats = Repeats(graph, self.flows, mark)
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
        return self._runs(self._fold_repeats(boxes))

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

    def _fold_repeats(self, boxes: list[Box]) -> list[Box]:
        folded = []
        for turns in self._repeats.turns_in(boxes):
            first = turns[0]
            nodes = [node for turn in turns for node in _nodes(turn)]
            name, count = repeat_name(turns), len(turns)
            if count == 1:
                folded += first
            elif len(first) == 1 and first[0].kind is BoxKind.MODULE:
                (box,) = first
                folded.append(Box(BoxKind.REPEAT, nodes, name, box.path, box.children, count))
            else:
                folded.append(Box(BoxKind.REPEAT, nodes, name, "", self._runs(first), count))
        return folded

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


def open_levels(box: Box, depth: int) -> None:
    if depth:
        for child in box.children:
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
                family = calls.kind if calls else without_numbers(child.name)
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

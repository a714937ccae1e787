"""A graph as a few lines of text: the boxes of its picture, for a terminal."""

from __future__ import annotations

from collections.abc import Iterator

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.printer import printable, type_text
from eagertrace.graph.view.box import Box
from eagertrace.graph.view.boxes import Boxes, open_what_fits
from eagertrace.graph.view.captions import caption, size_text
from eagertrace.graph.view.flow import results
from eagertrace.graph.view.legend import legend

LINES = 32
_MOST_VALUES = 3


def outline(graph: Graph) -> str:
    boxes = Boxes(graph, None)
    open_what_fits(boxes, lambda: len(list(_shown(boxes.root, ""))) <= LINES)
    return outline_of(boxes)


def outline_of(boxes: Boxes) -> str:
    graph, root = boxes.graph, boxes.root
    header = root.name
    if len(root.nodes) == len(boxes.flows.nodes):
        inputs = [f"{value.name}: {type_text(value)}" for value in graph.inputs]
        header += f"({_listed(inputs)}) -> {_listed(list(map(type_text, graph.results))) or None}"
    rows = []
    for indent, box in _shown(root, "  "):
        title, name, note, badge = caption(graph, boxes.flows, box)
        note = " · ".join(filter(None, [note, badge]))
        words = " ".join(filter(None, [title, (f"×{box.count}" if box.count > 1 else ""), name]))
        made = next((results(node)[0] for node in reversed(box.nodes) if results(node)), None)
        rows.append((indent + printable(words), type_text(made) if made is not None else "", note))
    widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
    lines = [f"{header}  ({size_text(boxes.flows, root.nodes)})"]
    lines += [f"{a:{widths[0]}}  {b:{widths[1]}}  {note}".rstrip() for a, b, note in rows]
    return "\n".join(map(printable, [*lines, *legend(graph)]))


def _shown(box: Box, indent: str) -> Iterator[tuple[str, Box]]:
    for child in box.children:
        yield indent, child
        if child.is_open:
            yield from _shown(child, indent + "  ")


def _listed(texts: list[str]) -> str:
    more = len(texts) - _MOST_VALUES
    return ", ".join(texts[:_MOST_VALUES]) + (f" and {more} more" if more > 0 else "")

"""A graph as a picture: SVG for a file, and HTML whose boxes fold for a notebook or a browser."""

from __future__ import annotations

import base64
import functools
import html
import json
import re
from collections.abc import Callable, Hashable, Sequence
from importlib import resources
from typing import NamedTuple

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.view import captions, faces
from eagertrace.graph.view.box import Box
from eagertrace.graph.view.boxes import Boxes, open_levels, open_what_fits
from eagertrace.graph.view.drawing import PADDING, draw
from eagertrace.graph.view.faces import Face, Mark
from eagertrace.graph.view.flow import Flow, Flows
from eagertrace.graph.view.layout import Item, Level, lay_out
from eagertrace.graph.view.legend import bundle_name, input_path, legend, result_names
from eagertrace.graph.view.outline import outline_of
from eagertrace.graph.view.page import Page, folded, side_by_side
from eagertrace.graph.view.wiring import Bundle, Edge, boundary, wires

WIDTH, HEIGHT = 900, 1300  # What a picture may fill unasked.
MOST_ITEMS = 12_000  # Laid out ahead for boxes that are folded. The rest cannot be clicked open.
MOST_ENDS = 5  # Inputs or outputs that are drawn one by one.


class Marks(NamedTuple):
    """What a report adds to a picture."""

    title: Callable[[Flows, Sequence[Node]], str] = captions.size_text  # From all nodes in it.
    # From a box's nodes. A repeat has those of every turn, and the boxes in it the first turn's.
    of_box: Callable[[Sequence[Node]], Mark] = lambda nodes: Mark()
    of_node: Callable[[Node], Hashable] = lambda node: None  # Keeps unlike turns apart.


class _Folded(NamedTuple):
    """A box whose contents are not laid out yet, with the wires that meet it."""

    item: Item
    inlets: list[Bundle]
    outlets: list[Bundle]


class Picture(Page):
    def __init__(
        self,
        graph: Graph,
        depth: int | None = None,
        module: str | None = None,
        marks: Marks = Marks(),  # noqa: B008 - a tuple.
    ) -> None:
        if depth is not None and (type(depth) is not int or depth < 0):
            raise ValueError(f"depth is a number of levels to open, from 0 up, not {depth!r}.")
        self._graph, self._marks = graph, marks
        self._boxes = Boxes(graph, module, marks.of_node)
        root, self._flows = self._boxes.root, self._boxes.flows
        self.name = root.name
        self._waiting: dict[Box, _Folded] = {}
        self._items: dict[Box, Item] = {}
        self._size = 0
        names, outputs = result_names(graph), reversed(self._flows.outputs.items())
        self._result_names = {flow: names.get(position) for position, flow in outputs}
        inlets, outlets = boundary(self._flows, root, MOST_ENDS, self._family)
        self._level = self._lay_out(root, inlets, outlets)
        if depth is None:
            open_what_fits(self._boxes, self._fits)
        else:
            open_levels(root, depth)
        self._follow(root)

    def __repr__(self) -> str:
        return outline_of(self._boxes)

    def svg(self) -> str:
        """The picture as it first appears."""
        drawing, title = draw(self._level), self._title()
        width = max(drawing.width, title.width) + 2 * PADDING
        height = drawing.height + title.height + 2 * PADDING
        place = f"translate({(width - drawing.width) // 2} {title.height + PADDING})"
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" class="eagertrace" width="{width}" '
            f'height="{height}" viewBox="0 0 {width} {height}"><style>{_resource("picture.css")}'
            f'</style>{title.svg}<g transform="{place}">{drawing.svg}</g></svg>'
        )

    def _repr_html_(self) -> str:
        return side_by_side(self.fragment())

    def fragment(self) -> str:
        """An image, which survives where scripts and SVG are stripped, and what makes it fold."""
        while self._waiting and self._size < MOST_ITEMS:
            self._unfold(next(iter(self._waiting)))
        model = {"level": self._level, "title": self._title(), "css": _resource("picture.css")}
        data = json.dumps(model, default=vars, separators=(",", ":"))
        # Quoted with ', since the JSON is full of the other kind.
        quoted = html.escape(data, quote=False).replace("'", "&#39;")
        image = base64.b64encode(self.svg().encode()).decode()
        name = faces.escaped(self.name)
        return (
            f"<div style=\"overflow-x: auto\" data-eagertrace='{quoted}'>"
            f'<img alt="The graph of {name}" src="data:image/svg+xml;base64,{image}">'
            f"{folded('As text', f'<pre>{html.escape(repr(self))}</pre>')}</div>"
            f"<script>{_resource('fold.js')}</script>"
        )

    def _title(self) -> Face:
        note = self._marks.title(self._flows, self._boxes.root.nodes)
        x = PADDING + faces.text_width(self.name, "title") + 8
        svg = faces.text(self.name, "title", PADDING, 22) + faces.text(note, "name", x, 22)
        width, y = x - PADDING + faces.text_width(note, "name"), 22
        for line in legend(self._graph):
            y += 15
            svg += f"<g>{faces.tip([line])}{faces.text(line, 'name', PADDING, y)}</g>"
            width = max(width, faces.text_width(line, "name"))
        return Face(svg, width, y + 2)

    def _fits(self) -> bool:
        self._follow(self._boxes.root)
        drawing = draw(self._level)
        return drawing.width <= WIDTH and drawing.height <= HEIGHT

    def _follow(self, box: Box) -> None:
        """Open and fold the items as their boxes are."""
        for child in box.children:
            self._items[child].is_open = child.is_open
            if child.is_open:
                if child in self._waiting:
                    self._unfold(child)
                self._follow(child)

    def _unfold(self, box: Box) -> None:
        item, inlets, outlets = self._waiting.pop(box)
        item.level = self._lay_out(box, inlets, outlets)

    def _lay_out(self, box: Box, inlets: list[Bundle], outlets: list[Bundle]) -> Level:
        is_root = box is self._boxes.root
        starts = [self._start(bundle) if is_root else Item() for bundle in inlets]
        ends = [self._end(bundle) if is_root else Item() for bundle in outlets]
        items = starts + [self._item(child) for child in box.children] + ends
        first, last = len(starts), len(starts) + len(box.children)
        level = Level(items, list(range(first)), list(range(last, len(items))))
        found = wires(self._flows, box, inlets, outlets)
        # What enters or only leaves has its label outside.
        labels = [
            faces.label_face(wire.flows)
            if first <= wire.source and wire.targets[0] < last
            else Face("", 0, 0)
            for wire in found
        ]
        lay_out(level, found, labels, is_root)
        self._size += len(items)
        leaving = [wire for wire in found if wire.targets[-1] >= last]
        if leaving:
            level.spine = max(leaving, key=lambda wire: wire.source).targets[-1]
        self._plug(level, box, found)
        return level

    def _plug(self, level: Level, box: Box, found: list[Edge]) -> None:
        """Give each child a port for each link that meets it, in order from left to right."""
        items, first = level.items, len(level.inlets)
        links = [list(link) for link in level.links]
        for end, child in enumerate(box.children, first):
            arriving = sorted((k for k in links if k[1] == end), key=lambda k: items[k[0]].x)
            leaving = sorted((k for k in links if k[0] == end), key=lambda k: items[k[1]].x)
            if child.children:
                inlets = [found[link[3]].flows for link in arriving]
                outlets = [found[link[2]].flows for link in leaving]
                self._waiting[child] = _Folded(items[end], inlets, outlets)
            for port, link in enumerate(arriving):
                link[3] = port
            for port, link in enumerate(leaving, len(arriving) + len(child.children)):
                link[2] = port
        level.links = [(a, b, outlet, inlet) for a, b, outlet, inlet in links]

    def _item(self, box: Box) -> Item:
        mark = self._marks.of_box(box.nodes)
        words = captions.caption(self._graph, self._flows, box)
        lines = captions.details(self._graph, box)
        item = Item(
            faces.closed_face(box, words, mark, lines),
            f"{captions.style(box)} {mark.style}".strip(),
        )
        if box.children:
            item.head = faces.open_face(box, words, mark, lines)
        self._items[box] = item
        return item

    def _family(self, flow: Flow) -> object:
        """The argument or the result that it is a part of."""
        if isinstance(flow.maker, Value):
            return input_path(flow.maker.name)[0]
        path = self._result_names.get(flow)
        return path[0] if path else flow

    def _start(self, bundle: Bundle) -> Item:
        unnamed = ["inputs" if len(bundle) > 1 else "input"]
        paths = [input_path(m.name) if isinstance(m, Value) else unnamed for m, _ in bundle]
        return Item(faces.end_face(bundle_name(paths), bundle), "end")

    def _end(self, bundle: Bundle) -> Item:
        unnamed = ["outputs" if len(bundle) > 1 else "output"]
        name = bundle_name([self._result_names.get(flow) or unnamed for flow in bundle])
        return Item(faces.end_face(name, bundle), "end")


@functools.cache
def _resource(name: str) -> str:
    text = resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
    return re.sub(r"/\*.*?\*/\n", "", text)

"""Rows and columns for the contents of one box, with every child folded.

A wire has an item in each row that it passes: first its label, then mere waypoints. So it never
crosses a box, however large the boxes of a row become when they are opened.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from eagertrace.graph.view.faces import Face
from eagertrace.graph.view.wiring import Edge
from eagertrace.ops.private import system

GAP = 16  # Between neighbours in a row.
MOST_FOR_GRAPHVIZ = 700  # Items. Its time grows faster than their number.
_graphviz_lock = system.new_lock()  # It keeps its state in globals.


@dataclass(eq=False)
class Item:
    """A box, a label, a waypoint or a port. `fold.js` gets these fields as JSON."""

    face: Face = Face("", 0, 0)  # noqa: RUF009 - a tuple.
    style: str = ""  # CSS classes. Only boxes have any.
    row: int = 0
    x: int = 0
    head: Face | None = None  # What it shows when open, above its `level`.
    level: Level | None = None
    is_open: bool = False


@dataclass(eq=False)
class Level:
    items: list[Item]  # Inlets, children, outlets, and then what lies on the wires.
    inlets: list[int]
    outlets: list[int]
    spine: int = -1  # The item to line up with the box's column when the box is open.
    # From an item to one in the next row, with the outlet and the inlet to use if they are open.
    links: list[tuple[int, int, int, int]] = field(default_factory=list)


def lay_out(level: Level, wires: Sequence[Edge], labels: Sequence[Face], is_root: bool) -> None:
    """Add the items on the wires, and give each item its place.

    A link's outlet and inlet are, for now, the position of its wire in `wires`.
    """
    items = level.items
    _rank(level, wires)
    weights = []
    for number, (wire, label) in enumerate(zip(wires, labels)):
        previous, first = wire.source, items[wire.source].row + 1
        for row in range(first, max(items[target].row for target in wire.targets)):
            items.append(Item(label, row=row) if row == first else Item(row=row))
            ends = [(previous, len(items) - 1)]
            ends += [(len(items) - 1, end) for end in wire.targets if items[end].row == row + 1]
            level.links += [(a, b, number, number) for a, b in ends]
            # The main path is straight, and what skips past it bends where it leaves and joins.
            is_direct = any(items[end].row == first + 1 for end in wire.targets)
            if row == first:
                weights.append(8 if is_direct else 1)
            else:
                weights.append(1 if is_direct and row == first + 1 else 12)
            weights += [8 if row == first or end in level.outlets else 1 for _, end in ends[1:]]
            previous = len(items) - 1
    if len(items) > MOST_FOR_GRAPHVIZ:
        _use_lanes(level)
        return
    orders = () if is_root else (level.inlets, level.outlets)
    for item, x in zip(items, _columns(dot_source(level, weights, orders))):
        item.x = x
    for a, b, _, _ in level.links:
        # To Graphviz many small steps cost as much as one, but they look like a wobble.
        if not items[b].face.svg and abs(items[b].x - items[a].x) < GAP // 2:
            items[b].x = items[a].x


def _use_lanes(level: Level) -> None:
    """Each wire gets a lane of its own, left of the boxes. Drawing spreads them apart."""
    taken = collections.Counter[int]()
    lanes = {b: wire for _, b, wire, _ in level.links if not level.items[b].face.svg}
    ends = {*level.inlets, *level.outlets}
    for position, item in enumerate(level.items):
        if position in lanes and position not in ends:
            item.x = -1 - lanes[position]
        else:
            item.x = taken[item.row]
            taken[item.row] += 1


def _rank(level: Level, wires: Sequence[Edge]) -> None:
    """Boxes go in the even rows, as late as they can, so that each is near what it feeds."""
    items = level.items
    followers: list[list[int]] = [[] for _ in items]
    for wire in wires:
        followers[wire.source] += wire.targets
    for position, item in enumerate(items):
        item.row = max(item.row, 0 if position in level.inlets or not level.inlets else 2)
        for follower in followers[position]:
            items[follower].row = max(items[follower].row, item.row + 2)
    inner = [item.row for n, item in enumerate(items) if n not in level.outlets]
    for position in level.outlets:
        items[position].row = max(inner, default=0) + 2
    for position in reversed(range(len(level.inlets), len(items))):
        if followers[position]:
            items[position].row = min(items[follower].row for follower in followers[position]) - 2


def dot_source(level: Level, weights: Sequence[int], orders: Sequence[Sequence[int]]) -> str:
    """Graphviz gets numbers alone: it decides the order within rows, and draws nothing."""
    lines = [f"splines=none nodesep={GAP / 72:.3f} nslimit=20 mclimit=0.5"]
    lines.append('node [shape=box fixedsize=true label="" height=0.3]')
    lines += [
        f"{n} [width={max(item.face.width, 2) / 72:.3f}]" for n, item in enumerate(level.items)
    ]
    lines += [f"{a} -> {b} [weight={w}]" for (a, b, _, _), w in zip(level.links, weights)]
    for order in orders:
        if len(order) > 1:
            lines.append(f"{{rank=same {' -> '.join(map(str, order))}}}")
    return "digraph {\n" + "\n".join(lines) + "\n}"


@functools.lru_cache(maxsize=512)
def _columns(source: str) -> list[int]:
    import pygraphviz

    with _graphviz_lock:
        plain = pygraphviz.AGraph(string=source).draw(format="plain", prog="dot")
    rows = [line.split() for line in plain.decode().splitlines() if line.startswith("node ")]
    found = {int(row[1]): round(float(row[2]) * 72) for row in rows}
    return [found[number] for number in sorted(found)]

"""A level as SVG, with room made for the boxes that are open. `fold.js` is the same in JavaScript.

Every number is an integer, so that both give the very same text.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from eagertrace.graph.view.layout import GAP, Item, Level

PADDING = 14  # Between a frame and its contents.
INSET = 16  # Wires keep this far from the corners of a box.


class Drawing(NamedTuple):
    svg: str
    width: int
    height: int
    xs: list[int]  # Of each item's column.


class _Figure(NamedTuple):
    """An item as it is shown."""

    svg: str
    left: int  # How far it reaches to the left of its column.
    width: int
    height: int
    ports: list[int] | None = None  # If it is open: the x of each item inside, from its left.


def draw(level: Level) -> Drawing:
    items = level.items
    shapes = [_shape(item) for item in items]
    xs = _spread(items, shapes)
    start = min((x - shape.left for x, shape in zip(xs, shapes)), default=0)
    xs = [x - start for x in xs]
    lefts = [x - shape.left for x, shape in zip(xs, shapes)]

    def attach(n: int, towards: int, port: int) -> int:
        ports = shapes[n].ports
        if ports is not None:
            return lefts[n] + ports[port]
        if not items[n].style:
            return xs[n]
        reach = max(shapes[n].width // 2 - INSET, 0)
        return min(max(towards, xs[n] - reach), xs[n] + reach)

    ends = [(attach(a, xs[b], out), attach(b, xs[a], into)) for a, b, out, into in level.links]
    rows = max((item.row for item in items), default=0) + 1
    heights, gaps = [0] * rows, [0] * rows
    for item, shape in zip(items, shapes):
        heights[item.row] = max(heights[item.row], shape.height)
        gaps[item.row] = 5
    for (a, b, _, _), (x0, x1) in zip(level.links, ends):
        room = 5 + 5 * bool(items[b].style) + min(math.isqrt(4 * abs(x1 - x0)), 28)
        gaps[items[a].row] = max(gaps[items[a].row], room)
    tops = [0]
    for height, gap in zip(heights, gaps):
        tops.append(tops[-1] + height + gap)
    ys = [tops[i.row] + (heights[i.row] - s.height) // 2 for i, s in zip(items, shapes)]

    wires, arrows = [], []
    for (a, b, _, _), (x0, x1) in zip(level.links, ends):
        has_arrow = bool(items[b].style) and shapes[b].ports is None
        y0, y1 = tops[items[a].row] + heights[items[a].row], tops[items[b].row] - 5 * has_arrow
        middle = (y0 + y1) // 2
        bend = "" if x0 == x1 else f"V{y0}C{x0} {middle} {x1} {middle} {x1} {y1}"
        wires.append(f"M{x0} {ys[a] + shapes[a].height}{bend}V{ys[b] - 5 * has_arrow}")
        arrows.append(f"M{x1} {ys[b]}l-3.5 -6h7z" if has_arrow else "")
    parts = [
        f'<path class="wire" d="{"".join(wires)}"/><path class="arrow" d="{"".join(arrows)}"/>'
    ]
    for n, (item, shape) in enumerate(zip(items, shapes)):
        if shape.svg:
            place = f'transform="translate({lefts[n]} {ys[n]})"'
            parts.append(f'<g class="{item.style or "label"}" {place}>{shape.svg}</g>')
    width = max((left + shape.width for left, shape in zip(lefts, shapes)), default=0)
    return Drawing("".join(parts), width, tops[-1] - gaps[-1], xs)


def _shape(item: Item) -> _Figure:
    svg, width, height = item.face
    if item.level is None or item.head is None:
        return _Figure(svg, width // 2, width, height)
    if not item.is_open:
        return _Figure(f'<g class="toggle">{svg}</g>', width // 2, width, height)
    inner, (head, head_width, head_height) = draw(item.level), item.head
    width = max(inner.width + 2 * PADDING, head_width)
    x = (width - inner.width) // 2
    y = head_height + (0 if item.level.inlets else PADDING)
    height = y + inner.height + (0 if item.level.outlets else PADDING)
    band = f"M0 {head_height}V8q0 -8 8 -8H{width - 8}q8 0 8 8V{head_height}z"
    svg = (
        f'<rect class="frame" width="{width}" height="{height}" rx="8"/>'
        f'<g class="toggle"><path class="band" d="{band}"/>{head}</g>'
        f'<g transform="translate({x} {y})">{inner.svg}</g>'
    )
    ports = [x + column for column in inner.xs]
    left = width // 2 if item.level.spine < 0 else ports[item.level.spine]
    return _Figure(svg, left, width, height, ports)


def _spread(items: list[Item], shapes: list[_Figure]) -> list[int]:
    """Push whole columns to the right until nothing overlaps, so that what lined up still does."""
    columns: dict[int, list[int]] = {}
    for n, item in enumerate(items):
        columns.setdefault(item.x, []).append(n)
    xs, shift = [0] * len(items), 0
    edges: dict[int, int] = {}  # By row: where the next item may start.
    for x in sorted(columns):
        for n in columns[x]:
            if items[n].row in edges:
                shift = max(shift, edges[items[n].row] + shapes[n].left - x)
        for n in columns[x]:
            xs[n] = x + shift
            edges[items[n].row] = xs[n] - shapes[n].left + shapes[n].width + GAP - 2
    return xs

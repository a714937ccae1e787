"""What is written on a box, and its SVG. All of a user's text passes through `text` or `tip`."""

from __future__ import annotations

import collections
import html
import linecache
import math
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.printer import Names, amount, call_text, location, printable, type_text
from eagertrace.graph.view.boxes import Box, BoxKind
from eagertrace.graph.view.flow import Flow, Flows, is_view, results
from eagertrace.ops.costs import per_element
from eagertrace.ops.registry import POINTWISE, REDUCTION

HEIGHT, SLIM_HEIGHT, HEAD_HEIGHT, LABEL_HEIGHT = 38, 22, 26, 13
_STYLES = ("product", "reduction", "pointwise", "other", "view")  # The most telling first.
_MARGIN = 10
_LONGEST = 56  # Characters of one piece of text. A tooltip has the rest.
_SIZES = {"title": 13.2, "name": 12, "note": 10.5, "tag": 11.2}  # Bold counts as larger.


class Mark(NamedTuple):
    """What a report adds to a box."""

    tag: str = ""
    style: str = ""  # CSS classes of the box,
    tone: str = ""  # and of the tag.
    heat: float | None = None  # From 0 to 1.
    tip: str = ""


class Caption(NamedTuple):
    title: str
    name: str  # Beside the title.
    note: str  # Below it.


def caption(graph: Graph, flows: Flows, box: Box) -> Caption:
    if box.kind is BoxKind.OP:
        (node,) = box.nodes
        notes = [_operands(node, flows.weights[node]), location(node.source) if node.source else ""]
        return Caption(node.op.name, box.name, _joined([*notes, node.kernel or ""]))
    nodes = box.first_turn
    kind = graph.modules[box.path].kind if box.path in graph.modules else ""
    if box.name:
        return Caption(box.name, kind, size_text(flows, nodes) + " each" * (box.count > 1))
    main = sorted(nodes, key=lambda node: _STYLES.index(_op_style(node)))
    ops = list(dict.fromkeys(node.op.name for node in main))
    shown = 1 + (len("".join(ops[:2])) < 20)
    listed = ", ".join(ops[:shown]) + ", …" * (len(ops) > shown)
    where = [location(main[0].source)] if main[0].source else []
    if box.kind is BoxKind.REPEAT:
        return Caption("loop", listed, _joined([f"{amount(len(nodes), 'op')} each", *where]))
    return Caption(amount(len(nodes), "op"), listed, _joined(where))


def size_text(flows: Flows, nodes: Sequence[Node]) -> str:
    weights = {value.root for node in nodes for value in flows.weights[node]}
    count = sum(elements(value) or 0 for value in weights)
    return _joined([amount(len(nodes), "op"), f"{rounded(count)} weights" * (count > 1)])


def _operands(node: Node, weights: Sequence[Value]) -> str:
    """The shape of its main weight, or the number that it works with."""
    shapes = [value.shape for value in weights if value.shape]
    if shapes:
        return "×".join(map(str, max(shapes, key=len)))
    numbers = [
        f"{value:.4g}"
        for key, value in node.args.items()
        if type(value) in (int, float) and value is not node.op.defaults[key]
    ]
    return ", ".join(numbers[:2]) if node.op.kind is POINTWISE else ""


def style(box: Box) -> str:
    """A box that has one op at work, as a linear layer has, takes that op's colour."""
    if box.kind is BoxKind.REPEAT:
        return "repeat"
    working = [node for node in box.nodes if not is_view(node)]
    if box.kind is BoxKind.OP or (box.kind is BoxKind.MODULE and len(working) == 1):
        return _op_style((working or box.nodes)[0])
    return box.kind.value


def _op_style(node: Node) -> str:
    op = (node.functional() or (node.op,))[0]
    if is_view(node) or op.guards:
        return "view"
    if op.kind is POINTWISE:
        return "pointwise"
    if op.flops and not isinstance(op.flops, per_element):
        return "product"
    return "reduction" if op.kind is REDUCTION or op.flops else "other"


def details(graph: Graph, box: Box) -> list[str]:
    """The lines of a tooltip."""
    if box.kind is not BoxKind.OP:
        ops = collections.Counter(node.op.name for node in box.first_turn).most_common(8)
        return [box.path, ", ".join(f"{count} {name}" for name, count in ops)]
    (node,) = box.nodes
    lines = [f"{node.name} = {call_text(node, Names(graph))}"]
    lines += [", ".join(map(type_text, results(node)[:4])), node.module, node.note]
    if node.source:
        lines.append(f"{location(node.source)}  {linecache.getline(*node.source).strip()}")
    return lines


def bundle_text(flows: Sequence[Flow]) -> str:
    types = collections.Counter(type_text(flow.value) for flow in flows)
    first, count = next(iter(types.items()))
    more = len(flows) - count
    if more > 1:
        return f"{len(flows)} tensors"
    return f"{count} × " * (count > 1) + first + " and 1 more" * more


# SVG


class Face(NamedTuple):
    svg: str
    width: int
    height: int


def closed_face(box: Box, words: Caption, mark: Mark, lines: Sequence[str]) -> Face:
    is_slim = style(box) == "view" or not words.note
    top, width = _headline(box, words, mark, "M0 0l5 4l-5 4z", 15 if is_slim else 16)
    note = "" if is_slim else text(words.note, "note", _MARGIN + 12 * bool(box.children), 30)
    if note:
        width = max(width, text_width(words.note, "note") + 2 * _MARGIN + 12 * bool(box.children))
    height = SLIM_HEIGHT if is_slim else HEIGHT
    shape = f'width="{width}" height="{height}" rx="6"'
    parts = [
        tip([*lines, mark.tip]),
        f'<rect class="card" {shape}/>',
        _heat(mark, shape),
        top,
        note,
    ]
    if box.count > 1:  # The edges of the cards below.
        parts.append(
            f'<path class="stack" d="M5 {height + 3}H{width - 5}M10 {height + 6}H{width - 10}"/>'
        )
    return Face("".join(parts), width, height + 6 * (box.count > 1))


def open_face(box: Box, words: Caption, mark: Mark, lines: Sequence[str]) -> Face:
    top, width = _headline(box, words, mark, "M-1 2h8l-4 5z", 17)
    return Face(tip([*lines, mark.tip]) + top, width, HEAD_HEIGHT)


def end_face(name: str, flows: Sequence[Flow]) -> Face:
    """An input or an output of the whole picture."""
    types = bundle_text(flows)
    middle = 12 + text_width(name, "title") + 8
    width = middle + text_width(types, "type") + 12
    card = f'<rect class="card" width="{width}" height="24" rx="12"/>'
    names = tip([", ".join(flow.value.name for flow in flows[:12])])
    return Face(
        names + card + text(name, "title", 12, 16) + text(types, "type", middle, 16), width, 24
    )


def label_face(flows: Sequence[Flow]) -> Face:
    types = bundle_text(flows)
    return Face(text(types, "type", 0, 10), text_width(types, "type"), LABEL_HEIGHT)


def _headline(box: Box, words: Caption, mark: Mark, arrow: str, y: int) -> tuple[str, int]:
    parts, x = [], _MARGIN
    if box.children:
        parts.append(f'<path class="handle" transform="translate({x} {y - 8})" d="{arrow}"/>')
        x += 12
    count = f"×{box.count}" * (box.count > 1)
    pieces = (
        (words.title, "title"),
        (count, "tag count"),
        (words.name, "name"),
        (mark.tag, f"tag {mark.tone}"),
    )
    for piece, classes in pieces:
        if piece:
            parts.append(text(piece, classes, x, y))
            x += text_width(piece, classes.split()[0]) + 7
    return "".join(parts), x - 7 + _MARGIN


def _heat(mark: Mark, shape: str) -> str:
    return f'<rect class="heat" {shape} fill-opacity="{0.7 * mark.heat:.2f}"/>' if mark.heat else ""


def text(content: str, classes: str, x: int, y: int) -> str:
    return f'<text class="{classes}" x="{x}" y="{y}">{escaped(_shortened(content))}</text>'


def tip(lines: Iterable[str]) -> str:
    return "<title>" + "\n".join(escaped(line[:300]) for line in lines if line) + "</title>"


def escaped(content: str) -> str:
    return html.escape(printable(content))


def text_width(content: str, kind: str) -> int:
    """Near enough for Helvetica and Arial, with no font at hand."""
    content = _shortened(content)
    if kind == "type":
        return math.ceil(6.05 * len(content))
    return math.ceil(_SIZES[kind] * sum(map(_em, content)))


def _em(character: str) -> float:
    if character in "ijl.,:;|!' ·tfI[]()/\\":
        return 0.3
    if character in "mwMW%…@" or unicodedata.east_asian_width(character) in "WF":
        return 0.9 if character.isascii() else 1
    return 0.7 if character.isupper() else 0.38 if character in "r-" else 0.56


def _shortened(content: str) -> str:
    content = printable(content)
    half = _LONGEST // 2
    return content if len(content) <= _LONGEST else f"{content[: half - 1]}…{content[-half:]}"


# Numbers


def elements(value: Any) -> int | None:
    """None where a size is unknown or named."""
    shape = value.shape
    return None if shape is None or any(type(n) is not int for n in shape) else math.prod(shape)


def rounded(number: float, unit: str = "") -> str:
    """Three digits and a prefix, such as 25.6 M."""
    for prefix in ("", "k", "M", "G", "T"):
        if number < 999.5 or prefix == "T":
            break
        number /= 1000
    return f"{number:.3g} {prefix}{unit}".strip()


def _joined(parts: Iterable[str]) -> str:
    return " · ".join(part for part in parts if part)

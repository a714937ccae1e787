"""The SVG of a box. All of a user's text passes through `text` or `tip`."""

from __future__ import annotations

import html
import math
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from eagertrace.graph.ir.printer import printable
from eagertrace.graph.view.box import Box
from eagertrace.graph.view.captions import Caption, bundle_text, style
from eagertrace.graph.view.flow import Flow

HEIGHT, SLIM_HEIGHT, HEAD_HEIGHT, LABEL_HEIGHT = 38, 22, 26, 13
_MARGIN = 10
_FIRST = "inside: the first"
_LONGEST = 56  # Characters of one piece of text. A tooltip has the rest.
_SIZES = {"title": 13.2, "name": 12, "note": 10.5, "tag": 11.2}  # Bold counts as larger.


class Mark(NamedTuple):
    """What a report adds to a box."""

    tag: str = ""
    style: str = ""  # CSS classes of the box,
    tone: str = ""  # and of the tag.
    heat: float | None = None  # From 0 to 1.
    tip: str = ""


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
    if box.count > 1:  # All that is inside, times and marks included, is that of the first turn.
        top += text(_FIRST, "note", width, 17)
        width += text_width(_FIRST, "note") + _MARGIN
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
    count = f"×{box.count}" if box.count > 1 else ""
    pieces = (
        (words.title, "title"),
        (count, "tag count"),
        (words.name, "name"),
        (words.badge, "tag rewritten"),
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
    if character in "r-":
        return 0.38
    return 0.7 if character.isupper() else 0.56


def _shortened(content: str) -> str:
    content = printable(content)
    half = _LONGEST // 2
    return content if len(content) <= _LONGEST else f"{content[: half - 1]}…{content[-half:]}"

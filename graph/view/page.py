"""What pictures and reports share: tables, and a file that a browser can open."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from eagertrace.graph.ir.printer import printable
from eagertrace.graph.view.faces import escaped

_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>{title}</title>
<style>:root {{ color-scheme: light dark; font: 14px system-ui, sans-serif; }}</style>
<body>{body}</body></html>
"""


class Page:
    """Something that shows itself in a notebook, prints as text, and can be saved."""

    name: str

    def _repr_html_(self) -> str:
        raise NotImplementedError

    def html(self) -> str:
        """A whole page, which needs no network."""
        return _PAGE.format(title=escaped(self.name), body=self._repr_html_())

    def svg(self) -> str:
        raise ValueError(f"{type(self).__name__} is more than one picture. Save it as .html.")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .html or an .svg file."""
        suffix = Path(path).suffix.lower()
        if suffix not in (".html", ".htm", ".svg"):
            raise ValueError(f"{os.fspath(path)!r} must end in .html or .svg.")
        Path(path).write_text(self.svg() if suffix == ".svg" else self.html(), encoding="utf-8")


def text_table(rows: Sequence[Sequence[str]], sides: str) -> str:
    """`sides` has "<" or ">" for each column."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    cells = ([f"{c:{side}{width}}" for c, side, width in zip(row, sides, widths)] for row in rows)
    return "\n".join("  ".join(row).rstrip() for row in cells)


def html_table(rows: Sequence[Sequence[str]], sides: str) -> str:
    """The first row is the header. Cells are HTML already."""

    def line(row: Sequence[str], tag: str) -> str:
        style = "padding: 3px 10px; vertical-align: top; border-bottom: 1px solid #8884"
        aligned = ({"<": "left", ">": "right; white-space: nowrap"}[side] for side in sides)
        cells = (
            f'<{tag} style="{style}; text-align: {a}">{c}</{tag}>' for c, a in zip(row, aligned)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line(row, "td") for row in rows[1:])
    style = "border-collapse: collapse; font-size: 12px; margin: 6px 0 14px; table-layout: auto"
    return (
        f'<table style="{style}"><thead>{line(rows[0], "th")}</thead><tbody>{body}</tbody></table>'
    )


def folded(summary: str, body: str, is_open: bool = False) -> str:
    """Opens on a click, with no script."""
    start = "<details open>" if is_open else "<details>"
    return f'{start}<summary style="cursor: pointer">{summary}</summary>{body}</details>'


def side_by_side(*parts: str, narrowest: int = 520) -> str:
    """Or one below the other, if the page is narrow. A part that grows scrolls in its place."""
    cells = "".join(f'<div style="overflow-x: auto">{part}</div>' for part in parts)
    columns = f"repeat(auto-fit, minmax(min(100%, {narrowest}px), 1fr))"
    style = f"display: grid; grid-template-columns: {columns}; gap: 0 24px; width: 100%"
    # MathJax would typeset a name that has two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{cells}</div>'

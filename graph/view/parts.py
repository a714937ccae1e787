"""A call that runs as Python: which of its parts replay, and what keeps the rest from doing so."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.printer import printable
from eagertrace.graph.view.faces import escaped
from eagertrace.graph.view.page import Page, folded, html_table, side_by_side, text_table
from eagertrace.graph.view.picture import Picture

MOST_PICTURES = 6
_HEADER = ["function", "line", "replays", "eager calls", "how it runs"]
_SIDES = "<<>><"


class PartRow(NamedTuple):
    name: str
    place: str
    replays: int
    eager_calls: int
    graph: Graph | None = None  # Its latest, if it has any.
    obstacle: str = ""  # Why it runs as Python, if it does.

    def cells(self) -> list[str]:
        python = f"as Python: {self.obstacle}" if self.obstacle else ""
        graph = "" if self.graph is None else f"as a graph of {len(self.graph.nodes):,} ops"
        how = "; or ".join(filter(None, [graph, python])) or "as Python"
        return [self.name, self.place, f"{self.replays:,}", f"{self.eager_calls:,}", how]


class PartsPage(Page):
    """The first row is the traced function itself."""

    def __init__(self, rows: Sequence[PartRow]) -> None:
        self.name, self.rows = rows[0].name, rows

    def __repr__(self) -> str:
        table = text_table([_HEADER, *(row.cells() for row in self.rows)], _SIDES)
        return f"{printable(self._headline())}\n{table}"

    def _repr_html_(self) -> str:
        cells = [list(map(escaped, row.cells())) for row in self.rows]
        parts = [
            f"<p><b>{escaped(self._headline())}</b></p>",
            html_table([_HEADER, *cells], _SIDES),
        ]
        drawn = [(row.name, row.graph) for row in self.rows if row.graph is not None]
        for position, (name, graph) in enumerate(drawn[:MOST_PICTURES]):
            parts.append(folded(escaped(name), Picture(graph).fragment(), is_open=not position))
        return side_by_side("".join(parts))

    def _headline(self) -> str:
        return f"{self.name} runs as Python around the parts that replay"

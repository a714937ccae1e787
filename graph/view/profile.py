"""A profile: time, FLOPs and bytes for each kernel and module, as tables and as heat."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.printer import amount, printable
from eagertrace.graph.runtime.timing import Timing, measure
from eagertrace.graph.view.captions import rounded
from eagertrace.graph.view.costs import Costs
from eagertrace.graph.view.faces import Mark, escaped
from eagertrace.graph.view.flow import Flows, results
from eagertrace.graph.view.legend import variables_of
from eagertrace.graph.view.page import Page, folded, html_table, side_by_side, text_table
from eagertrace.graph.view.picture import Marks, Picture
from eagertrace.ops.registry import VIEW

ROWS = 12  # Of a table, before the rest is summed up or folded away.
_HEADER = ["time", "±", "share", "FLOPs", "FLOP/s", "bytes"]


@dataclass
class Row:
    name: str  # The ops of a kernel, or the path of a module.
    seconds: float = 0.0  # A kernel's median. Those of modules are sums of these, and so add up.
    flops: int = 0
    bytes: int = 0  # Of the tensors that it reads from memory and writes to it, each counted once.
    module: str = ""  # For a kernel: where its main node is.
    nodes: list[str] = field(default_factory=list)
    self_seconds: float = 0.0  # For a module: without the modules inside it.
    samples: Any = field(default=0.0, repr=False, compare=False)  # Its seconds in each run.

    @property
    def spread(self) -> float:
        """Half the width of the range in which the middle half of its runs lie, in seconds."""
        low, high = np.percentile(self.samples, [25, 75])
        return float(high - low) / 2

    def add(self, other: Row) -> None:
        self.seconds += other.seconds
        self.flops += other.flops
        self.bytes += other.bytes
        self.samples = self.samples + other.samples


class Profile(Page):
    """`kernels` are in the order in which they run. Each of `modules` includes those inside it."""

    def __init__(self, graph: Graph, inputs: Sequence[Any]) -> None:
        self.graph, self.name = graph, graph.name
        timings, self._values = measure(graph, inputs)
        self.runs = max((len(timing.seconds) for timing in timings), default=0)
        self.kernels: list[Row] = []
        self.modules: dict[str, Row] = {}
        self._costs = Costs(graph, self._values)
        self._shares = collections.defaultdict[Node, list[Row]](list)
        homes = _homes(timings)
        for timing in timings:
            self._add(timing, [node for node in timing.nodes if homes[node] is timing])
        self._total = total = _sum(self.name, self.kernels)
        self.seconds, self.spread = total.seconds, total.spread
        self.flops, self.bytes = total.flops, total.bytes
        total.self_seconds = total.seconds - sum(m.self_seconds for m in self.modules.values())

    def _add(self, timing: Timing, own: list[Node]) -> None:
        """A kernel's time is shared among its nodes by the work that each stands for."""
        nodes, costs = own or timing.nodes, self._costs
        work = {n: max(costs.flops(n), 1, *map(costs.elements, results(n))) for n in nodes}
        main = max(work, key=work.__getitem__, default=None)
        row = Row(_kernel_name(timing, own), float(np.median(timing.seconds)))
        row.module, row.samples = "" if main is None else main.module, timing.seconds
        self.kernels.append(row)
        total, inside, seen = sum(work.values()), set(own), set[Value]()
        for node in nodes:
            fraction = work[node] / total
            share = Row("", row.seconds * fraction, samples=row.samples * fraction)
            if own:
                share.flops, share.bytes = costs.flops(node), costs.traffic(node, inside, seen)
            row.flops, row.bytes = row.flops + share.flops, row.bytes + share.bytes
            row.nodes.append(node.name)
            self._shares[node].append(share)
            parts = node.module.split(".") if node.module else []
            for path in (".".join(parts[: n + 1]) for n in range(len(parts))):
                self.modules.setdefault(path, Row(path)).add(share)
            if node.module:
                self.modules[node.module].self_seconds += share.seconds

    def show(self, depth: int | None = None, module: str | None = None) -> Picture:
        """The graph's picture, with each box as hot as its share of the time."""
        shares = self._shares_of_drawn_nodes()

        def cost(nodes: Sequence[Node]) -> Row:
            return _sum("", (share for node in nodes for share in shares[node]))

        def title(flows: Flows, nodes: Sequence[Node]) -> str:
            if module is not None:
                return _summary(cost(nodes))
            rest = self.seconds - cost(nodes).seconds
            outside = f" ({rest / self.seconds:.0%} between the boxes)" if self.seconds else ""
            return _summary(self._total) + outside * (rest >= 0.005 * self.seconds)

        def heat(nodes: Sequence[Node]) -> Mark:
            row = cost(nodes)
            share = row.seconds / (self.seconds or 1)
            tag = f"{share:.0%} · {_duration(row.seconds)}" if share >= 0.005 else ""
            return Mark(tag, "plain", heat=math.sqrt(share), tip=_summary(row))

        return Picture(self.graph, depth, module, Marks(title, heat))

    def _shares_of_drawn_nodes(self) -> dict[Node, list[Row]]:
        """The nodes that an op is decomposed into have that op's place in the user's code."""
        nodes, shares = self.graph.nodes, collections.defaultdict[Node, list[Row]](list)
        known = set(nodes)
        places = {(n.module, n.source): n for n in reversed(nodes) if n.op.kind is not VIEW}
        for node, rows in self._shares.items():
            shares[node if node in known else places.get((node.module, node.source), node)] += rows
        return shares

    def svg(self) -> str:
        return self.show().svg()

    def __repr__(self) -> str:
        tables = [
            text_table(rows[: ROWS + 1], sides) + _more(rows) for rows, sides in self._tables()
        ]
        return "\n\n".join([self._headline(), *tables])

    def _repr_html_(self) -> str:
        parts = [f"<p><b>{escaped(self._headline())}</b></p>"]
        for rows, sides in self._tables():
            header, *body = [list(map(escaped, row)) for row in rows]
            parts.append(html_table([header, *body[:ROWS]], sides))
            if len(body) > ROWS:
                rest = html_table([header, *body[ROWS:2000]], sides)
                parts.append(folded(f"{len(body) - ROWS} more", rest))
        return side_by_side("".join(parts), self.show().fragment(), narrowest=720)

    def _headline(self) -> str:
        time = f"{_duration(self.seconds)} ± {_duration(self.spread)}"
        totals = [time, rounded(self.flops, "FLOP"), rounded(self.bytes, "B")]
        kernels = amount(sum(bool(row.nodes) for row in self.kernels), "kernel")
        known = [v for v in variables_of(self.graph) if type(self._values.get(v)) is int]
        at = ", ".join(f"{each.name} = {self._values[each]}" for each in known[:4])
        name = f"{self.name} at {at}" if at else self.name
        return printable(f"{name}: {', '.join(totals)} in {kernels} (median of {self.runs} runs)")

    def _tables(self) -> list[tuple[list[list[str]], str]]:
        def by_time(rows: Collection[Row]) -> list[Row]:
            return sorted(rows, key=lambda row: -row.seconds)

        kernels = [[row.name, row.module, *self._cells(row)] for row in by_time(self.kernels)]
        tables = [([["kernel", "module", *_HEADER], *kernels], "<<>>>>>>")]
        if self.modules:
            rows = [self._total, *by_time(self.modules.values())]
            modules = [[row.name, _duration(row.self_seconds), *self._cells(row)] for row in rows]
            tables.append(([["module", "self", *_HEADER], *modules], "<>>>>>>>"))
        return tables

    def _cells(self, row: Row) -> list[str]:
        rate = rounded(row.flops / row.seconds) if row.flops and row.seconds else ""
        spread = f"{row.spread / (row.seconds or 1):.0%}"
        share = f"{row.seconds / (self.seconds or 1):.1%}"
        return [_duration(row.seconds), spread, share, rounded(row.flops), rate, rounded(row.bytes)]


def _sum(name: str, rows: Iterable[Row]) -> Row:
    total = Row(name)
    for row in rows:
        total.add(row)
    return total


def _kernel_name(timing: Timing, own: list[Node]) -> str:
    ops = [node.op.name for node in own or timing.nodes]
    if not ops:
        return "entering and leaving native code"
    name = " + ".join(ops[:5]) + (f" + {len(ops) - 5} more" if len(ops) > 5 else "")
    if not timing.is_native:
        return f"{name} (torch)"
    return name if own else f"{name} (a part)"


def _summary(row: Row) -> str:
    return f"{_duration(row.seconds)}, {rounded(row.flops, 'FLOP')}"


def _homes(timings: Sequence[Timing]) -> dict[Node, Timing]:
    """A node can have parts in several kernels. It counts in the longest that starts with it."""
    homes: dict[Node, Timing] = {}
    timings = sorted(timings, key=lambda timing: float(np.median(timing.seconds)))
    for timing in timings:
        homes.update(dict.fromkeys(timing.nodes, timing))
    for timing in timings:
        homes.update(dict.fromkeys(timing.nodes[:1], timing))
    return homes


def _duration(seconds: float) -> str:
    if seconds < 1e-12:
        return "0"
    for unit, scale in (("ns", 1e9), ("µs", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def _more(rows: Sequence[object]) -> str:
    return f"\nand {len(rows) - ROWS - 1} more" if len(rows) > ROWS + 1 else ""

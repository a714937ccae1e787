"""A profile: time, FLOPs and bytes for each kernel and module, as tables and as heat."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.printer import amount, printable
from eagertrace.graph.runtime.timing import Timing, measure
from eagertrace.graph.view.faces import Mark, elements, escaped, rounded
from eagertrace.graph.view.flow import results
from eagertrace.graph.view.page import Page, folded, html_table, side_by_side, text_table
from eagertrace.graph.view.picture import Marks, Picture
from eagertrace.ops.registry import CREATION, POINTWISE, REDUCTION, VIEW

ROWS = 12  # Of a table, before the rest is summed up or folded away.
_HEADER = ["time", "share", "FLOPs", "FLOP/s", "bytes"]


@dataclass
class Row:
    name: str  # The ops of a kernel, or the path of a module.
    seconds: float = 0.0
    flops: int = 0
    bytes: int = 0  # Of the tensors that it reads from memory and writes to it, each counted once.
    module: str = ""  # For a kernel: where its main node is.
    nodes: list[str] = field(default_factory=list)


class Profile(Page):
    """`kernels` are in the order in which they run. Each of `modules` includes those inside it."""

    def __init__(self, graph: Graph, inputs: Sequence[Any]) -> None:
        self.graph, self.name = graph, graph.name
        timings, self.runs = measure(graph, inputs)
        self.kernels: list[Row] = []
        self.modules: dict[str, Row] = {}
        self._seconds = collections.defaultdict[Node, float](float)
        self._readers = _readers(graph)
        self._escaping = graph.escaping()
        homes = _homes(timings)
        for timing in timings:
            self._add(timing, [node for node in timing.nodes if homes[node] is timing])
        self.seconds = sum(row.seconds for row in self.kernels)
        self.flops = sum(row.flops for row in self.kernels)
        self.bytes = sum(row.bytes for row in self.kernels)

    def _add(self, timing: Timing, own: list[Node]) -> None:
        """A kernel's time is shared among its nodes by the work that each stands for."""
        nodes = own or timing.nodes
        work = {node: max(flops(node), 1, *map(_count, results(node))) for node in nodes}
        ops = [node.op.name for node in nodes]
        name = " + ".join(ops[:5]) + f" + {len(ops) - 5} more" * (len(ops) > 5)
        if not nodes:
            name = "entering and leaving native code"
        elif not own or not timing.is_native:
            name += " (a part)" if timing.is_native else " (torch)"
        main = max(work, key=work.__getitem__, default=None)
        row = Row(name, timing.seconds, module="" if main is None else main.module)
        self.kernels.append(row)
        total, inside = sum(work.values()), set(own)
        seen = set[Value]()
        for node in nodes:
            share = Row("", timing.seconds * work[node] / total)
            if own:
                share.flops, share.bytes = flops(node), self._traffic(node, inside, seen)
            row.flops, row.bytes = row.flops + share.flops, row.bytes + share.bytes
            row.nodes.append(node.name)
            self._seconds[node] += share.seconds
            parts = node.module.split(".") if node.module else []
            for path in (".".join(parts[: n + 1]) for n in range(len(parts))):
                module = self.modules.setdefault(path, Row(path))
                module.seconds += share.seconds
                module.flops += share.flops
                module.bytes += share.bytes

    def _traffic(self, node: Node, kernel: Collection[Node], seen: set[Value]) -> int:
        """The bytes that a node moves, less those that stay within its kernel or were counted."""
        if node.op.kind is VIEW:
            return 0
        stored = [
            value
            for value in node.outputs
            if value in self._escaping or any(n not in kernel for n in self._readers.get(value, ()))
        ]
        fresh = [
            value for value in node.inputs if value.root.node not in kernel and value not in seen
        ]
        seen.update(fresh)
        read = [] if node.op.kind is CREATION else list(map(_bytes, dict.fromkeys(fresh)))
        if node.may_raise and node.op.formula and not flops(node) and node.outputs:
            # A lookup reads no more of its table than it gives.
            read = [min(size, sum(map(_bytes, node.outputs))) for size in read]
        return sum(read) + sum(map(_bytes, (*stored, *node.written)))

    def show(self, depth: int | None = None, module: str | None = None) -> Picture:
        """The graph's picture, with each box as hot as its share of the time."""
        seconds = collections.defaultdict[Node, float](float)
        shown = set(self.graph)
        # The nodes that an op is decomposed into have that op's place in the user's code.
        places = {
            (n.module, n.source): n for n in reversed(self.graph.nodes) if n.op.kind is not VIEW
        }
        for node, spent in self._seconds.items():
            seconds[node if node in shown else places.get((node.module, node.source), node)] += (
                spent
            )

        def summary(nodes: Sequence[Node]) -> str:
            spent = sum(seconds[node] for node in nodes)
            return f"{_duration(spent)}, {rounded(sum(map(flops, nodes)), 'FLOP')}"

        def heat(nodes: Sequence[Node]) -> Mark:
            spent = sum(seconds[node] for node in nodes)
            share = spent / (self.seconds or 1)
            tag = f"{share:.0%} · {_duration(spent)}" if share >= 0.005 else ""
            return Mark(tag, "plain", heat=math.sqrt(share), tip=summary(nodes))

        return Picture(self.graph, depth, module, Marks(summary, heat))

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
        return side_by_side("".join(parts), self.show().fragment())

    def _headline(self) -> str:
        totals = [_duration(self.seconds), rounded(self.flops, "FLOP"), rounded(self.bytes, "B")]
        kernels = amount(sum(bool(row.nodes) for row in self.kernels), "kernel")
        return printable(
            f"{self.name}: {', '.join(totals)} in {kernels} (median of {self.runs} runs)"
        )

    def _tables(self) -> list[tuple[list[list[str]], str]]:
        def by_time(rows: Collection[Row]) -> list[Row]:
            return sorted(rows, key=lambda row: -row.seconds)

        kernels = [[row.name, row.module, *self._cells(row)] for row in by_time(self.kernels)]
        tables = [([["kernel", "module", *_HEADER], *kernels], "<<>>>>>")]
        # A module that only holds one other would say the same twice.
        distinct = {(row.seconds, row.flops): row for row in reversed(self.modules.values())}
        if modules := [[row.name, *self._cells(row)] for row in by_time(distinct.values())]:
            tables.append(([["module", *_HEADER], *modules], "<>>>>>"))
        return tables

    def _cells(self, row: Row) -> list[str]:
        rate = rounded(row.flops / row.seconds) if row.flops and row.seconds else ""
        share = f"{row.seconds / (self.seconds or 1):.1%}"
        return [_duration(row.seconds), share, rounded(row.flops), rate, rounded(row.bytes)]


def flops(node: Node) -> int:
    """What the op declares, or one for each element of pointwise work or of a reduction."""
    op, args = node.functional() or (node.op, node.args)
    made = results(node)
    if not made or any(
        elements(value) is None for value in (*node.inputs, made[0]) if not value.is_number
    ):
        return 0
    if op.flops is not None:
        return op.flops(args, made[0])
    is_copy = op.neutral is not None and op.neutral(args) is not None
    if op.kind is POINTWISE and not is_copy:
        return sum(map(_count, made))
    return _count(node.inputs[0]) if op.kind is REDUCTION else 0


def _homes(timings: Sequence[Timing]) -> dict[Node, Timing]:
    """A node can have parts in several kernels. It counts in the longest that starts with it."""
    homes: dict[Node, Timing] = {}
    for timing in sorted(timings, key=lambda timing: timing.seconds):
        homes.update(dict.fromkeys(timing.nodes, timing))
    for timing in sorted(timings, key=lambda timing: timing.seconds):
        homes.update(dict.fromkeys(timing.nodes[:1], timing))
    return homes


def _readers(graph: Graph) -> dict[Value, set[Node]]:
    readers: dict[Value, set[Node]] = {}
    for node in graph:
        for value in node.inputs if node.op.kind is not VIEW else ():
            readers.setdefault(value.root, set()).add(node)
    return readers


def _count(value: Value) -> int:
    return elements(value) or 0


def _bytes(value: Value) -> int:
    """A broadcast dimension takes no memory."""
    if not _count(value) or value.dtype is None:
        return 0
    strides = value.type.strides or [1] * len(value.shape)
    return value.dtype.itemsize * math.prod(n for n, step in zip(value.shape, strides) if step)


def _duration(seconds: float) -> str:
    for unit, scale in (("ns", 1e9), ("µs", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def _more(rows: Sequence[object]) -> str:
    return f"\nand {len(rows) - ROWS - 1} more" * (len(rows) > ROWS + 1)

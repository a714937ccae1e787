"""Before and after: what each pass did to each node, and what it declined to do."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node
from eagertrace.graph.ir.printer import amount, location, printable
from eagertrace.graph.passes.pipeline import history, listed, pass_name, run_pass
from eagertrace.graph.passes.rules import Pass
from eagertrace.graph.view.captions import count_text
from eagertrace.graph.view.faces import Mark, escaped
from eagertrace.graph.view.page import Page, folded, html_table, side_by_side, text_table
from eagertrace.graph.view.picture import Marks, Picture

_MOST_LISTED = 200  # Nodes of one change, in a notebook.
_HELD_BACK = (
    "The passes for inference were not run, as autograd has to follow this call: {}. "
    "To see them, call it in eval mode under torch.no_grad()."
)
_OPEN = (
    "With named sizes its layouts are not known yet, so the passes run again when it is called, "
    "and may do more then."
)


class Change(NamedTuple):
    """What one pass did to some nodes."""

    by: str
    verb: str  # "removed", "added", "rewrote", "fused", "declined", or "noted" with no nodes.
    nodes: list[Node]
    why: str = ""

    def __str__(self) -> str:
        ops = listed(collections.Counter(node.op.name for node in self.nodes))
        return ": ".join(filter(None, [ops, self.why]))


class Changes(Page):
    """The passes are run again on a copy, so that a graph need not carry its past around."""

    def __init__(self, graph: Graph) -> None:
        self.name, self._held_back = graph.name, graph.lineage.held_back
        self.before, passes = history(graph)
        self.after = self.before.copy()
        self._successors = dict(zip(self.before, self.after))
        self.changes = [change for each in passes for change in self._run(each)]
        active = {change.by for change in self.changes}
        self._idle = [name for name in dict.fromkeys(map(pass_name, passes)) if name not in active]

    def _run(self, each: Pass) -> list[Change]:
        graph, name, logged = self.after, pass_name(each), len(self.after.log)
        was = {node: (node.op, node.note, node.kernel) for node in graph}
        named = {node.name: node for node in graph}
        summary = run_pass(graph, each)
        now = dict.fromkeys(graph)
        found = [
            Change(name, "removed", [node for node in was if node not in now]),
            Change(name, "added", [node for node in now if node not in was]),
        ]
        rewritten: dict[str, list[Node]] = {}
        for node in now:
            if node in was and (node.op, node.note) != was[node][:2]:
                rewritten.setdefault(node.note, []).append(node)
        found += [Change(name, "rewrote", nodes, note) for note, nodes in rewritten.items()]
        fused = [node for node in now if node.kernel and (node not in was or not was[node][2])]
        kernels = amount(len({node.kernel for node in fused}), "kernel")
        found.append(Change(name, "fused", fused, f"into {kernels}"))
        found = [change for change in found if change.nodes]
        for line in graph.log[logged:]:
            if line in graph.declined:
                reason, names = graph.declined[line]
                nodes = [named.get(each) or graph.named.get(each) for each in names]
                found.append(
                    Change(name, "declined", [n for n in nodes if isinstance(n, Node)], reason)
                )
            elif line != summary:
                found.append(Change(name, "noted", [], line))
        return found

    def show(self, depth: int | None = None, module: str | None = None) -> BeforeAndAfter:
        """The two pictures, opened as `Graph.show` would."""
        fates: dict[Node, list[Change]] = {}
        for change in self.changes:
            for node in change.nodes:
                fates.setdefault(node, []).append(change)
        earlier = {old: fates.get(new, []) for old, new in self._successors.items()}
        before = _marks("before", earlier, ["removed", "declined"])
        after = _marks("after", fates, ["declined", "added", "rewrote"])
        pictures = (
            Picture(self.before, depth, module, before),
            Picture(self.after, depth, module, after),
        )
        return BeforeAndAfter(self, pictures)

    def __repr__(self) -> str:
        rows = [[change.by, change.verb, str(change)] for change in self.changes]
        return "\n".join(filter(None, [self.headline(), text_table(rows, "<<<"), self._footer()]))

    def _repr_html_(self) -> str:
        return self.show()._repr_html_()

    def headline(self) -> str:
        before, after = len(self.before.nodes), len(self.after.nodes)
        return f"{printable(self.name)}: {amount(before, 'op')} before, {after:,} after"

    def table(self) -> str:
        rows = [["pass", "", "ops"]]
        for change in self.changes:
            places = "<br>".join(escaped(_place(node)) for node in change.nodes[:_MOST_LISTED])
            what = folded(escaped(str(change)), places) if places else escaped(str(change))
            rows.append([escaped(change.by), change.verb, what])
        headline, footer = escaped(self.headline()), escaped(self._footer())
        return f"<p><b>{headline}</b></p>{html_table(rows, '<<<')}<p><small>{footer}</small></p>"

    def _footer(self) -> str:
        idle = f"Nothing to do for {', '.join(self._idle)}." if self._idle else ""
        held_back = _HELD_BACK.format(self._held_back) if self._held_back else ""
        later = _OPEN if self.before.is_open else ""
        return printable(" ".join(filter(None, [held_back, idle, later])))


class BeforeAndAfter(Page):
    def __init__(self, changes: Changes, pictures: Sequence[Picture]) -> None:
        self.name, self._changes = changes.name, changes
        self.before, self.after = pictures

    def __repr__(self) -> str:
        return f"{self._changes!r}\n\nBefore: {self.before!r}\n\nAfter: {self.after!r}"

    def _repr_html_(self) -> str:
        pictures = side_by_side(self.before.fragment(), self.after.fragment())
        return side_by_side(self._changes.table()) + pictures


def _marks(title: str, fates: dict[Node, list[Change]], verbs: list[str]) -> Marks:
    """A node is marked with the first of `verbs` that it met, and a box with their counts."""

    def verb(node: Node) -> str:
        done = {change.verb for change in fates.get(node, ())}
        return next((each.replace("rewrote", "rewritten") for each in verbs if each in done), "")

    def mark(nodes: Sequence[Node]) -> Mark:
        counts = collections.Counter(map(verb, nodes))
        is_one = len({(node.op, node.source) for node in nodes}) == 1 and len(counts) == 1
        tag = ", ".join(each if is_one else f"{n} {each}" for each, n in counts.items() if each)
        changes = {id(c): c for node in nodes for c in fates.get(node, ())}.values()
        tip = "; ".join(f"{c.by} {c.verb}" + (f": {c.why}" if c.why else "") for c in changes)
        tone = next((each for each, _ in counts.most_common() if each), "")
        return Mark(tag, tone if is_one and tone else "plain", tone, tip=tip)

    return Marks(lambda flows, nodes: f"{title}: {count_text(flows, nodes)}", mark, verb)


def _place(node: Node) -> str:
    where = location(node.source) if node.source else ""
    return " · ".join(filter(None, [node.op.name, node.module or node.name, where]))

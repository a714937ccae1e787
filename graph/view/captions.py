"""What is written on a box or a wire, as plain text."""

from __future__ import annotations

import collections
import linecache
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.printer import Names, amount, call_text, location, type_text
from eagertrace.graph.view.box import Box, BoxKind
from eagertrace.graph.view.flow import Flow, Flows, is_view, results
from eagertrace.ops.costs import per_element
from eagertrace.ops.registry import POINTWISE, REDUCTION
from eagertrace.ops.variables.expressions import Expr

_STYLES = ("product", "reduction", "pointwise", "other", "view")  # The most telling first.


class Caption(NamedTuple):
    title: str
    name: str  # Beside the title.
    note: str  # Below it.
    badge: str = ""  # What a pass did here.


def caption(graph: Graph, flows: Flows, box: Box) -> Caption:
    if box.kind is BoxKind.OP:
        (node,) = box.nodes
        notes = [_operands(node, flows.weights[node]), location(node.source) if node.source else ""]
        return Caption(node.op.name, box.name, _joined([*notes, node.kernel or ""]), node.note)
    nodes = box.first_turn
    kind = graph.modules[box.path].kind if box.path in graph.modules else ""
    if box.name:
        done = {node.note for node in nodes if node.note}
        badge = done.pop() if len(done) == 1 else ""
        return Caption(
            box.name, kind, size_text(flows, nodes) + (" each" if box.count > 1 else ""), badge
        )
    main = sorted(nodes, key=lambda node: _STYLES.index(_op_style(node)))
    ops = list(dict.fromkeys(node.op.name for node in main))
    shown = 1 + (len("".join(ops[:2])) < 20)
    listed = ", ".join(ops[:shown]) + (", …" if len(ops) > shown else "")
    where = [location(main[0].source)] if main[0].source else []
    if box.kind is BoxKind.REPEAT:
        return Caption("loop", listed, _joined([f"{amount(len(nodes), 'op')} each", *where]))
    return Caption(amount(len(nodes), "op"), listed, _joined(where))


def size_text(flows: Flows, nodes: Sequence[Node]) -> str:
    weights = {value.root for node in nodes for value in flows.weights[node]}
    count = sum(elements(value) or 0 for value in weights if not _is_index(value))
    return _joined([count_text(flows, nodes), (f"{rounded(count)} weights" if count > 1 else "")])


def count_text(flows: Flows, nodes: Sequence[Node]) -> str:
    """Views of weights get no box, but the whole graph counts them, as `explain()` does."""
    if len(nodes) == len(flows.nodes) and flows.hidden:
        return f"{amount(len(nodes) + flows.hidden, 'op')} ({len(nodes):,} drawn)"
    return amount(len(nodes), "op")


def _operands(node: Node, weights: Sequence[Value]) -> str:
    """The shape of its main weight, or the number that it works with."""
    shapes = [value.shape for value in weights if value.shape and not _is_index(value)]
    if shapes:
        return "×".join(map(str, max(shapes, key=len)))
    given = [value for key, value in node.args.items() if value is not node.op.defaults[key]]
    numbers = list(filter(None, map(_number_text, given)))
    return ", ".join(numbers[:2]) if node.op.kind is POINTWISE else ""


def _number_text(argument: Any) -> str:
    if isinstance(argument, Value):
        return argument.name if argument.is_number else ""
    if isinstance(argument, Expr):
        return str(argument)
    return f"{argument:.4g}" if type(argument) in (int, float) else ""


def _is_index(value: Value) -> bool:
    """Such as positions or a mask. Quantized weights have narrower types."""
    return value.dtype in (torch.int64, torch.bool)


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
    return (f"{count} × " if count > 1 else "") + first + " and 1 more" * more


def elements(value: Any) -> int | None:
    """None where a size is unknown or named."""
    shape = value.shape
    is_known = shape is not None and all(type(size) is int for size in shape)
    return math.prod(shape) if is_known else None


def rounded(number: float, unit: str = "") -> str:
    """Three digits and a prefix, such as 25.6 M."""
    for prefix in ("", "k", "M", "G", "T"):
        if number < 999.5 or prefix == "T":
            break
        number /= 1000
    return f"{number:.3g} {prefix}{unit}".strip()


def _joined(parts: Iterable[str]) -> str:
    return " · ".join(part for part in parts if part)

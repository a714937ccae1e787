"""Replace each run of nodes that native code covers by one node that calls a program."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable

import torch

from eagertrace.graph.codegen.cpu import templates  # noqa: F401 - registers them.
from eagertrace.graph.codegen.cpu.bands import in_bands
from eagertrace.graph.codegen.loops.fusion import checks_come_first, fuse
from eagertrace.graph.codegen.loops.statements import Buffer, Step, Unsupported
from eagertrace.graph.codegen.loops.steps import steps_of
from eagertrace.graph.codegen.program import Program
from eagertrace.graph.codegen.region import Region, is_dense, is_needed, serves_a_draw
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, TensorType, Value
from eagertrace.graph.ir.printer import amount
from eagertrace.graph.passes.decompositions.encoder import decompose_encoders
from eagertrace.graph.passes.decompositions.lstm import decompose_lstms
from eagertrace.graph.progress import counted
from eagertrace.graph.runtime.dropout import take_over_draw
from eagertrace.graph.runtime.executable import Parameter, entry
from eagertrace.ops.fallback import fallback_op
from eagertrace.ops.registry import CREATION, VIEW, compiled_op

Instrument = Callable[[list[Step]], list[Step]]


def lower(graph: Graph, instrument: Instrument = list) -> None:
    """Rewrite the graph in place, and add to its log why any node stayed with torch.

    `instrument` may add to the steps of each program, as a profile does to read the clock.
    """
    decompose_lstms(graph)
    decompose_encoders(graph)
    _detach_draws(graph)
    owners, last_uses = _owners(graph)
    positions = {node: position for position, node in enumerate(graph)}
    regions: list[tuple[Region, int]] = []
    reasons = collections.Counter[tuple[str, str]]()
    region = Region(owners)
    for position, node in enumerate(counted([*graph, None], "node")):
        if node is not None and node.outputs and node.outputs[0] in owners:
            continue
        try:
            if node is not None:
                region.add(node)
                continue
        except Unsupported as reason:
            assert node is not None
            if not take_over_draw(node) and (node.is_random or not serves_a_draw(node)):
                reasons[node.op.name, str(reason)] += 1
            if region.nodes and region.is_independent_of(node):
                _hoist(graph, node, region.nodes[0], positions)
                continue
        if region.nodes:
            regions.append((region, position))
            region = Region(owners)

    programs = []
    for region, end in regions:
        leaving = [value for value in region.made if last_uses.get(value, -1) >= end]
        programs.append(_replace(graph, region, leaving, instrument))
    for node in reversed(graph.nodes):
        if node.op.kind is VIEW and not any(map(is_needed, node.outputs)):
            graph.remove(node)
    natives = {node for node, _ in programs}
    for node, program in programs:
        _absorb_views(graph, node)
        parameters = [
            Parameter(value.type, value in node.written, value.node not in (None, *natives))
            for value in node.inputs
        ]
        node.op.kernel = entry(program, parameters, [value.type for value in node.outputs])
    for note, count in collections.Counter(node.note for node, _ in programs).items():
        graph.log.append(f"native: {note}" + f" ({count} times)" * (count > 1))
    for (name, why), count in reasons.items():
        graph.log.append(f"native: {count} × {name} left to torch, because {why}")


def _detach_draws(graph: Graph) -> None:
    """`randn_like(x)` and its kind need not wait for `x`: any tensor of that type will do."""
    empty = fallback_op(torch.ops.aten.empty_strided.default)
    for node in graph:
        if node.op.kind is not CREATION or not node.inputs or not serves_a_draw(node):
            continue
        like = node.inputs[0]
        if like.node is not None and like.type.is_static:
            type = dataclasses.replace(like.type, offset=0)
            layout = empty.bind(type.shape, type.strides, dtype=type.dtype, device=type.device)
            node.substitute(like, graph.add(empty, layout, [type], before=node).output)


def _hoist(graph: Graph, node: Node, first: Node, positions: dict[Node, int]) -> None:
    """Put a node before the first of a run, together with the views that it takes."""
    for value in node.inputs:
        if value.node is not None and positions[value.node] > positions[first]:
            _hoist(graph, value.node, first, positions)
    graph.move(node, before=first)
    positions[node] = positions[first]


def _owners(graph: Graph) -> tuple[dict[Value, Value], dict[Value, float]]:
    """The value that each plain view leads back to, and where each such owner is last used."""
    owners: dict[Value, Value] = {}
    last_uses: dict[Value, float] = {}
    for position, node in enumerate(graph):
        if node.op.kind is VIEW and all(v.type.is_static for v in (*node.inputs, *node.outputs)):
            source = node.inputs[0]
            owners.update(dict.fromkeys(node.outputs, owners.get(source, source)))
        else:
            last_uses.update((owners.get(value, value), position) for value in node.inputs)
    last_uses.update((owners.get(value, value), math.inf) for value in graph.outputs)
    return owners, last_uses


def _replace(
    graph: Graph, region: Region, leaving: list[Value], instrument: Instrument
) -> tuple[Node, Program]:
    outputs = [region.export(value) for value in leaving]
    groups = fuse(region.writer.statements)
    program = Program(instrument(in_bands(steps_of(groups))), region.inputs, outputs)

    def argument(buffer: Buffer) -> Value:
        source = region.inputs[buffer]
        if isinstance(source, Value):
            return source
        return graph.add_constant(source, TensorType.of(source.current()), "packed")

    args = {f"x{i}": argument(buffer) for i, buffer in enumerate(program.inputs)}
    op = compiled_op(
        "native",
        args,
        writes=tuple(name for name, value in args.items() if value in region.written),
        may_raise=program.may_fail,
        raises_first=checks_come_first(groups),
    )
    op.obeys_modes = False
    node = graph.add(op, args, [], before=region.nodes[0])
    node.note = f"{amount(len(region.nodes), 'node')} in {program}"
    checked = next((old for old in region.nodes if old.may_raise), node)
    node.module, node.source = checked.module, checked.source  # Where an error will point.
    for old in region.nodes:
        graph.remove(old)
    node.outputs, node.unpacks = leaving, True
    for value in leaving:
        value.node = node
    return node, program


def _absorb_views(graph: Graph, node: Node) -> None:
    """Where a result is wanted only in another shape, allocate it in that shape."""
    for i, value in enumerate(node.outputs):
        while not value.is_output and len(value.uses) == 1:
            (user,) = value.uses
            if user.op.kind is not VIEW or len(user.outputs) != 1:
                break
            view = user.output
            if math.prod(view.shape) != math.prod(value.shape) or not is_dense(view.type):
                break
            graph.remove(user)
            view.node, view.base, view.writers = node, None, value.writers
            value.base = node.outputs[i] = view
            value = view

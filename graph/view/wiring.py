"""The wires among the children of one box. Values that go the same way share a wire."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from eagertrace.graph.view.box import Box
from eagertrace.graph.view.flow import Flow, Flows, Maker

Bundle = list[Flow]
MOST_WIRES = 48  # Beyond it, all that leaves one child shares a wire, wherever it goes.


@dataclass(eq=False)
class Edge:
    """Its ends count the box's inlets first, then its children, then its outlets."""

    source: int
    targets: tuple[int, ...]
    flows: Bundle


def wires(
    flows: Flows, box: Box, inlets: Sequence[Bundle], outlets: Sequence[Bundle]
) -> list[Edge]:
    """A repeat shows its first turn, so what any turn takes or gives is wired to that one."""
    shown = box.first_turn
    twins: dict[Maker, Maker] = {
        node: shown[position % len(shown)] for position, node in enumerate(box.nodes)
    }
    child_of: dict[Maker, int] = {
        node: end for end, child in enumerate(box.children, len(inlets)) for node in child.nodes
    }
    inlet_of = {flow: end for end, bundle in enumerate(inlets) for flow in bundle}
    sources: dict[Flow, int] = {}
    targets: dict[Flow, set[int]] = {}

    def connect(flow: Flow, target: int) -> None:
        source = child_of.get(flow.maker, inlet_of.get(flow))
        if source is not None and source != target:
            sources[flow] = source
            targets.setdefault(flow, set()).add(target)

    for node in shown:
        for flow in flows.reads[node]:
            connect(flow, child_of[node])
    # What only later turns take goes to the same place in the first.
    idle = set(range(len(inlets))) - set(sources.values())
    if idle:
        for node in box.nodes[len(shown) :]:
            for flow in flows.reads[node]:
                if inlet_of.get(flow) in idle:
                    connect(flow, child_of[twins[node]])
    for end, bundle in enumerate(outlets, len(inlets) + len(box.children)):
        for maker, position in bundle:
            connect(Flow(twins.get(maker, maker), position), end)

    found: dict[tuple[int, tuple[int, ...]], Bundle] = {}
    for flow, source in sources.items():
        found.setdefault((source, tuple(sorted(targets[flow]))), []).append(flow)
    if len(found) > MOST_WIRES:
        merged: dict[int, Edge] = {}
        for (source, ends), bundle in found.items():
            wire = merged.setdefault(source, Edge(source, (), []))
            wire.targets = tuple(sorted({*wire.targets, *ends}))
            wire.flows += bundle
        return list(merged.values())
    return [Edge(source, ends, bundle) for (source, ends), bundle in found.items()]


def boundary(
    flows: Flows, root: Box, most: int, family: Callable[[Flow], object]
) -> tuple[list[Bundle], list[Bundle]]:
    """What enters and leaves a picture. More than `most` are bundled by family, or by child."""
    child_of: dict[Maker, Box] = {node: child for child in root.children for node in child.nodes}
    entering: dict[Flow, Box] = {}
    leaving: dict[Flow, Box] = {}
    for node in flows.nodes:
        for flow in flows.reads[node]:
            maker = child_of.get(flow.maker)
            if node in child_of and maker is None:
                entering.setdefault(flow, child_of[node])
            elif node not in child_of and maker is not None:
                leaving[flow] = maker
    for flow in flows.outputs.values():
        if flow.maker in child_of:
            leaving[flow] = child_of[flow.maker]
        elif len(root.nodes) == len(flows.nodes):  # An input that is returned as it is.
            entering.setdefault(flow, root)
            leaving[flow] = root

    def bundled(ends: dict[Flow, Box]) -> list[Bundle]:
        keys: list[Callable[[Flow], object]] = [lambda flow: flow, family]
        key = next((key for key in keys if len(set(map(key, ends))) <= most), ends.__getitem__)
        bundles: dict[object, Bundle] = {}
        for flow in ends:
            bundles.setdefault(key(flow), []).append(flow)
        return list(bundles.values())

    return bundled(entering), bundled(leaving)

"""Replace each run of nodes that a CUDA graph can hold by one node. This needs no GPU."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field

import torch

from eagertrace import ops
from eagertrace.graph.codegen.cuda.updates import decompose_updates
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.runtime.cuda.segment import Passing, Segment
from eagertrace.ops.registry import POINTWISE, compiled_op, holds, leaves, map_leaves

ACCELERATOR = "cuda"


@dataclass
class _CudaRegion:
    device: torch.device | None = None
    nodes: list[Node] = field(default_factory=list)
    made: dict[Value, None] = field(default_factory=dict)
    used: set[Value] = field(default_factory=set)  # The roots of its operands.


def plan_cuda_graphs(graph: Graph) -> None:
    """Rewrite the graph in place, and add to its log why any node stayed outside."""
    if not (on_device := list(filter(_device, graph))):
        return
    decompose_updates(graph, on_device)
    owners = _owners(graph)
    runs, reasons = [_CudaRegion()], collections.Counter[tuple[str, str]]()
    for node in graph:
        run, device = runs[-1], _device(node)
        if _is_view(node, owners) or (device is None and _may_go_first(node, run)):
            continue
        reason = None if device is None else _why_not(node, run, owners)
        if reason is not None:
            reasons[node.op.name, reason] += 1
        if run.nodes and (reason is not None or device != run.device):
            runs.append(run := _CudaRegion())
        if device is not None and reason is None:
            run.device = device
            run.nodes.append(node)
            run.made |= dict.fromkeys(node.outputs)
            run.used |= {value.root for value in node.inputs}

    positions = {node: position for position, node in enumerate(graph)}
    for run in runs:
        _replace(graph, run, owners, positions)
    for node in reversed(graph.nodes):
        if _is_view(node, owners) and not any(v.uses or v.is_output for v in node.outputs):
            graph.remove(node)
    for (name, why), count in reasons.items():
        graph.log.append(f"CUDA graph: {count} × {name} left out, because {why}")


def _is_on_device(value: Value) -> bool:
    return value.device is not None and value.device.type == ACCELERATOR


def _device(node: Node) -> torch.device | None:
    return next((v.device for v in (*node.outputs, *node.inputs) if _is_on_device(v)), None)


def _owners(graph: Graph) -> dict[Value, Value]:
    """For each view of device memory, the value that it leads back to. Views launch nothing."""
    owners: dict[Value, Value] = {}
    for node in graph:
        if len(node.inputs) == 1 and not node.has_effects and not node.op.data_shaped:
            (source,) = node.inputs
            if _is_on_device(source) and all(v.root is source.root for v in node.outputs):
                owners |= dict.fromkeys(node.outputs, owners.get(source, source))
    return owners


def _is_view(node: Node, owners: dict[Value, Value]) -> bool:
    return bool(node.outputs) and node.outputs[0] in owners


def _may_go_first(node: Node, run: _CudaRegion) -> bool:
    """Work on the host, such as counting an optimizer's steps, need not end a run."""
    return not node.op.foreign and not any(value.root in run.used for value in node.written)


def _why_not(node: Node, run: _CudaRegion, owners: dict[Value, Value]) -> str | None:
    if node.op.foreign:
        return "its effects are unknown"
    if node.op is ops.check_shape and node.inputs[0] in run.made:
        return None  # What a CUDA graph makes has one shape.
    if not node.outputs and not node.written:
        return "it reads a value on the host"
    if _is_sized_by_values(node):
        return "its size depends on values"
    if node.args.get("generator") is not None:
        return "it draws from a generator of its own"
    device = _device(node)
    for value in (*node.inputs, *node.outputs):
        if value.is_number:
            return "it takes a number that changes"
        if value.dtype is None and value.node is node and not (value.uses or value.is_output):
            continue  # A result that was not asked for.
        if not value.type.has_layout:
            return "a tensor is not plain memory"
        if value.device != device and not _can_upload(value, node):
            return "it uses memory of the host or of another device"
        owner = owners.get(value, value)
        if owner.base is not None and (value.node is node or owner.is_written):
            return "a tensor shares memory other than through a plain view"
    return None


def _is_sized_by_values(node: Node) -> bool:
    indices = leaves({"indices": node.args.get("indices")})
    if any(type(index) is Value and index.dtype is torch.bool for index in indices):
        return True  # Also where it only writes: the host counts the mask's elements.
    if node.op.overload is None:
        return holds(node.op.data_shaped, node.args)
    return torch.Tag.dynamic_output_shape in node.op.overload.tags


def _can_upload(value: Value, node: Node) -> bool:
    """A launch would freeze a scalar from the host. A copy on the device gives the same result."""
    op = (node.functional() or (node.op,))[0]
    on_device = [each for each in node.inputs if _is_on_device(each)]
    is_wide = all(each.dtype in (torch.float32, torch.float64) for each in on_device)
    is_scalar = value.shape == () and value.device.type == "cpu"
    is_read = value.node is not node and value not in node.written
    return op.kind is POINTWISE and bool(on_device) and is_wide and is_scalar and is_read


def _replace(
    graph: Graph, run: _CudaRegion, owners: dict[Value, Value], positions: dict[Node, int]
) -> None:
    inside = set(run.nodes)
    views = _views_of(list(run.made), owners)
    seen_outside = {
        owners.get(value, value)
        for value in (*run.made, *(value for view in views for value in view.outputs))
        if value.is_output
        or any(use not in inside and not _is_view(use, owners) for use in value.uses)
    }
    results = [value for value in run.made if value in seen_outside]
    inner, operands = _extract(run, results, owners, positions)
    passing = [_passing(value) for value in operands]
    if len(run.nodes) <= len(results) + passing.count(Passing.COPIED):
        return  # The copies would take as many launches as the nodes.

    assert run.device is not None
    args = {f"x{n}": value for n, value in enumerate(operands)}
    op = compiled_op(
        "cuda_graph",
        args,
        writes=tuple(name for name, value in zip(args, inner.inputs) if value.is_written),
        random=any(node.is_random for node in run.nodes),
    )
    op.kernel = segment = Segment(inner, passing, run.device)
    last = run.nodes[-1]
    node = graph.add(op, args, [], before=last)
    for view in sorted(views, key=positions.__getitem__):
        if positions[view] < positions[last]:
            graph.move(view, before=last)
    for old in run.nodes:
        graph.remove(old)
    node.outputs, node.unpacks, node.note = results, True, f"{len(run.nodes)} nodes; {segment}"
    for value in results:
        value.node = node
    graph.log.append(f"CUDA graph: {node.note}")


def _views_of(values: list[Value], owners: dict[Value, Value]) -> list[Node]:
    found: dict[Node, None] = {}
    for value in values:
        for use in value.uses:
            if _is_view(use, owners):
                found[use] = None
                values += use.outputs
    return list(found)


def _extract(
    run: _CudaRegion, results: list[Value], owners: dict[Value, Value], positions: dict[Node, int]
) -> tuple[Graph, list[Value]]:
    """The run with the views that it uses, as a graph, and the values that are its inputs."""
    nodes, taken = list(run.nodes), set(run.nodes)
    for node in nodes:
        views = {value.node for value in node.inputs if value in owners and value.node} - taken
        nodes += views
        taken |= views
    inner, operands = Graph("cuda_graph"), []
    inner.is_recorded = True
    twins: dict[Value, Value] = {}

    def twin(leaf: object) -> object:
        if isinstance(leaf, Value) and leaf not in twins:
            operands.append(leaf)
            twins[leaf] = inner.add_input(leaf.type, leaf.name)
        return twins[leaf] if isinstance(leaf, Value) else leaf

    for node in sorted(nodes, key=positions.__getitem__):
        copy = inner.add(node.op, map_leaves(twin, node.args), [v.type for v in node.outputs])
        copy.unpacks, copy.grad_enabled, copy.source = node.unpacks, node.grad_enabled, node.source
        for old, new in zip(node.outputs, copy.outputs):
            twins[old], new.base = new, twins[owners[old]] if old in owners else None
    inner.outputs = [twins[value] for value in results]
    return inner, operands


def _passing(value: Value) -> Passing:
    if not _is_on_device(value):
        return Passing.UPLOADED
    return Passing.COPIED if value.data is None else Passing.LIVE

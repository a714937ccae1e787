"""Replace each run of nodes that a CUDA graph can hold by one node. This needs no GPU."""

from __future__ import annotations

import torch

from eagertrace import ops
from eagertrace.graph.codegen.cuda.updates import decompose_updates
from eagertrace.graph.codegen.loops.statements import Unsupported
from eagertrace.graph.codegen.partition import (
    Owners,
    collapse,
    count_reasons,
    makes_views,
    partition,
    remove_unused_views,
    view_owners,
)
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.runtime.cuda.segment import CudaSegment, Passing
from eagertrace.ops.registry import POINTWISE, compiled_op, holds, leaves, map_leaves

ACCELERATOR = "cuda"


class _CudaRegion:
    """An `OpenRegion` of the nodes on one device that a CUDA graph can hold."""

    def __init__(self, device: torch.device, owners: Owners) -> None:
        self.device, self.owners = device, owners
        self.nodes: list[Node] = []
        self.made: set[Value] = set()
        self.used: set[Value] = set()  # The roots of its operands.

    def add(self, node: Node) -> None:
        is_here = _device(node) == self.device
        if reason := _why_not(node, self) if is_here else "it runs elsewhere":
            raise Unsupported(reason)
        self.nodes.append(node)
        self.made.update(node.outputs)
        self.used.update(value.root for value in node.inputs)

    def is_independent_of(self, node: Node) -> bool:
        """Work on the host, such as counting an optimizer's steps, need not end a region."""
        if node.op.foreign or _device(node) is not None:
            return False
        return not any(value.root in self.used for value in node.written)


def plan_cuda_graphs(graph: Graph) -> None:
    """Rewrite the graph in place, and add to its log why any node stayed outside."""
    if not (on_device := list(filter(_device, graph))):
        return
    decompose_updates(graph, on_device)
    for device in dict.fromkeys(filter(None, map(_device, graph))):
        _plan_device(graph, device)


def _plan_device(graph: Graph, device: torch.device) -> None:
    owners = view_owners(graph, _is_view)
    regions, refused = partition(graph, owners, lambda: _CudaRegion(device, owners))
    positions = {node: position for position, node in enumerate(graph)}
    for region, results in regions.items():
        _replace(graph, region, results, positions)
    remove_unused_views(graph, lambda node: makes_views(node, owners))
    refused = {node: reason for node, reason in refused.items() if _device(node) == device}
    for (name, why), count in count_reasons(refused).items():
        graph.log.append(f"CUDA graph: {count} × {name} left out, because {why}")


def _is_on_device(value: Value) -> bool:
    return value.device is not None and value.device.type == ACCELERATOR


def _device(node: Node) -> torch.device | None:
    return next((v.device for v in (*node.outputs, *node.inputs) if _is_on_device(v)), None)


def _is_view(node: Node) -> bool:
    """Whether it only gives views of device memory, and so launches nothing."""
    if len(node.inputs) != 1 or node.has_effects or node.op.data_shaped:
        return False
    (source,) = node.inputs
    return _is_on_device(source) and all(value.root is source.root for value in node.outputs)


def _why_not(node: Node, region: _CudaRegion) -> str | None:
    if node.op.foreign:
        return "its effects are unknown"
    if node.op is ops.check_shape and node.inputs[0] in region.made:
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
        if value.dtype is None and value.node is node and not value.is_used:
            continue  # A result that was not asked for.
        if not value.type.has_layout:
            return "a tensor is not plain memory"
        if value.device != device and not _can_upload(value, node):
            return "it uses memory of the host or of another device"
        owner = region.owners.get(value, value)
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
    graph: Graph, region: _CudaRegion, results: list[Value], positions: dict[Node, int]
) -> None:
    inner, operands = _extract(region, results, positions)
    passing = [_passing(value) for value in operands]
    if len(region.nodes) <= len(results) + passing.count(Passing.COPIED):
        return  # The copies would take as many launches as the nodes.

    args = {f"x{n}": value for n, value in enumerate(operands)}
    op = compiled_op(
        "cuda_graph",
        args,
        writes=tuple(name for name, value in zip(args, inner.inputs) if value.is_written),
        random=any(node.is_random for node in region.nodes),
    )
    op.kernel = segment = CudaSegment(inner, passing, region.device)
    node = collapse(graph, region.nodes, op, args, results)
    node.note = f"{len(region.nodes)} nodes; {segment}"
    graph.log.append(f"CUDA graph: {node.note}")


def _extract(
    region: _CudaRegion, results: list[Value], positions: dict[Node, int]
) -> tuple[Graph, list[Value]]:
    """The region with the views that it uses, as a graph, and the values that are its inputs."""
    nodes, taken, owners = list(region.nodes), set(region.nodes), region.owners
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

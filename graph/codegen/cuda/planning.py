"""Replace each run of nodes that a CUDA graph can hold by one node. This needs no GPU."""

from __future__ import annotations

from collections.abc import Collection, Set
from typing import Any

import torch

from eagertrace.graph.codegen.cuda.folding import fold_batch_norms
from eagertrace.graph.codegen.cuda.region import CudaRegion, is_about_sizes, is_seed
from eagertrace.graph.codegen.cuda.scalars import numbers_to_scalars, size_variables
from eagertrace.graph.codegen.cuda.updates import decompose_updates
from eagertrace.graph.codegen.partition import (
    Owners,
    Partitioning,
    collapse,
    count_reasons,
    makes_views,
    numbers_at_hand,
    partition,
    remove_unused_views,
    view_owners,
)
from eagertrace.graph.ir.graph import Graph, values_of
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.types import NUMBER
from eagertrace.graph.passes.batch_norm import fold_batch_norm
from eagertrace.graph.runtime.cuda.captured import Passing
from eagertrace.graph.runtime.cuda.segment import CudaSegment
from eagertrace.ops.registry import compiled_op, map_leaves
from eagertrace.ops.variables.expressions import Expr

ACCELERATOR = "cuda"


def plan_cuda_graphs(graph: Graph) -> None:
    """Rewrite the graph in place, and add to its log why any node stayed outside."""
    if not any(map(_device, graph)):
        return
    sizes = size_variables(graph)
    if fold_batch_norm in graph.lineage.passes:
        fold_batch_norms(graph, list(filter(_device, graph)))
    decompose_updates(graph, list(filter(_device, graph)))
    numbers_to_scalars(graph, list(filter(_device, graph)), sizes)
    for device in dict.fromkeys(filter(None, map(_device, graph))):
        _plan_device(graph, device, sizes)


def _plan_device(graph: Graph, device: torch.device, sizes: Set[Expr]) -> None:
    owners = view_owners(graph, _is_view)
    regions, refused = _partition(graph, device, owners, sizes)
    positions = {node: position for position, node in enumerate(graph)}
    defined = {value.defines for value in values_of(graph)}
    for region, results in regions.items():
        _replace(graph, region, results, positions, defined)
    remove_unused_views(graph, lambda node: makes_views(node, owners))
    told = {n: why for n, why in refused.items() if _device(n) == device and not is_about_sizes(n)}
    for (name, why), count in count_reasons(told).items():
        graph.log.append(f"CUDA graph: {count} × {name} left out, because {why}")


def _partition(
    graph: Graph, device: torch.device, owners: Owners, sizes: Set[Expr]
) -> Partitioning[CudaRegion]:
    """Again and again, without the nodes whose seed would enter or leave a region."""
    seeds = [value for node in graph for value in node.outputs if is_seed(value)]
    barred = set[Any]()
    while True:
        found = partition(graph, owners, lambda: CudaRegion(device, owners, sizes, barred))
        homes: dict[Any, Any] = {node: region for region in found.regions for node in region.nodes}
        count = len(barred)
        for seed in seeds:
            sharing = {seed.node, *seed.uses}
            if seed.is_output or len(set(map(homes.get, sharing))) > 1:
                barred.update(sharing)
        if len(barred) == count:
            return found


def _is_on_device(value: Value) -> bool:
    return value.device is not None and value.device.type == ACCELERATOR


def _device(node: Node) -> torch.device | None:
    return next((v.device for v in (*node.outputs, *node.inputs) if _is_on_device(v)), None)


def _is_view(node: Node) -> bool:
    """Whether it only gives views of device memory, and so launches nothing."""
    if len(node.inputs) != 1 or not node.outputs or node.has_effects or node.op.data_shaped:
        return False
    (source,) = node.inputs
    return _is_on_device(source) and all(value.root is source.root for value in node.outputs)


def _replace(
    graph: Graph,
    region: CudaRegion,
    results: list[Value],
    positions: dict[Node, int],
    defined: Collection[Expr | None],
) -> None:
    tensors = [value for value in results if value.defines is None]
    read = [v for node in region.nodes for v in node.outputs if v.defines is not None]
    inner, operands = _extract(region, tensors + read, positions, defined)
    passing = [_passing(operand) for operand in operands]
    launches = sum(not is_about_sizes(node) for node in region.nodes)
    if launches <= len(tensors) + passing.count(Passing.COPIED):
        return  # The copies would take as many launches as the nodes.

    segment = CudaSegment(inner, passing, region.device)
    args = {f"x{n}": operand for n, operand in enumerate(operands)}
    op = compiled_op(
        "cuda_graph",
        args,
        writes=tuple(name for name, value in zip(args, inner.inputs) if value.is_written),
        random=any(node.is_random for node in region.nodes),
        may_raise=segment.may_raise,
        raises_first=segment.may_raise,
    )
    op.kernel = segment
    node = collapse(graph, region.nodes, op, args, tensors + read)
    node.note = f"{launches} nodes; {segment}"
    graph.log.append(f"CUDA graph: {node.note}")


def _extract(
    region: CudaRegion,
    results: list[Value],
    positions: dict[Node, int],
    defined: Collection[Expr | None],
) -> tuple[Graph, list[Value | Expr]]:
    """The region with the views that it uses, as a graph, and the operands that it takes."""
    nodes, taken, owners = list(region.nodes), set(region.nodes), region.owners
    for node in nodes:
        views = {value.node for value in node.inputs if value in owners and value.node} - taken
        nodes += views
        taken |= views
    inner, operands = Graph("cuda_graph"), list[Value | Expr]()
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
        copy.is_opaque = node.is_opaque
        for old, new in zip(node.outputs, copy.outputs):
            new.defines = old.defines
            twins[old], new.base = new, twins[owners[old]] if old in owners else None
    inner.outputs = [twins[value] for value in results]
    own = {value.defines for value in results}
    for number in numbers_at_hand([node.numbers for node in nodes], defined):
        if number not in own:
            operands.append(number)
            inner.add_input(NUMBER, "size").defines = number
    return inner, operands


def _passing(operand: Value | Expr) -> Passing:
    if isinstance(operand, Expr):
        return Passing.FROZEN
    if not _is_on_device(operand):
        return Passing.UPLOADED
    return Passing.COPIED if operand.data is None else Passing.LIVE

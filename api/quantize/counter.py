"""The quantization step of a graph."""

from __future__ import annotations

import torch

from eagertrace import ops
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.types import TensorType

NAME = "quantization_step"


def step(graph: Graph) -> Value:
    """The graph's int64 counter, which is made on the first request and saved with the graph.

    It reads 1 on the first run that needs it, and advances once in each such run.
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"step takes a Graph, not {type(graph).__name__}.")
    # That is where an optimised graph looks for what is fetched.
    graph = graph.lineage.origin or graph
    found = graph.named.get(NAME)
    if isinstance(found, Node) and found.op is ops.assign:
        return found.output
    if found is not None:
        raise ValueError(f"The name {NAME!r} is taken by something that is not the step.")
    zero = torch.zeros((), dtype=torch.int64, device="cpu")
    count = graph.add_constant(zero, TensorType.of(zero), f"{NAME}/count")
    advanced = ops.assign(count, count + 1)
    graph.rename(advanced.node, NAME)
    return advanced

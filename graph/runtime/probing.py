"""Running a graph to look at it: with an eye on each node, and with its effects taken back."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.runtime.python import Run, generate, reraise
from eagertrace.graph.runtime.undo import Journal
from eagertrace.ops.private.torch_tensors import set_versions, version_of

# Takes a node, its kernel and the kernel's arguments. It must call the kernel and give its result.
Probe = Callable[..., Any]


def probed(graph: Graph, probe: Probe | None = None) -> Run:
    """A function that runs the graph without gradients. The graph is changed, so pass a copy."""
    for node in graph:
        node.grad_enabled = False
        if probe is not None:
            node.op = copy.copy(node.op)
            node.op.kernel = functools.partial(probe, node, node.op.kernel)
    return generate(graph, autograd=False, failed=reraise)


def written_tensors(graph: Graph, inputs: Sequence[Any]) -> dict[str, Tensor]:
    """The inputs and constants that the graph writes to, by name."""
    pairs = [*zip(graph.inputs, inputs), *((value, value.data) for value in graph.constants)]
    return {v.name: tensor for v, tensor in pairs if v.is_written and isinstance(tensor, Tensor)}


@contextlib.contextmanager
def rehearsal(graph: Graph, inputs: Sequence[Any]) -> Iterator[Callable[[], object]]:
    """Take back, at the end, what runs of the graph wrote and drew. Gives a way to do so sooner."""
    with writes_taken_back(graph, inputs) as journal, torch.no_grad():
        for node in graph:
            if node.is_random:
                journal.keep_stream(*node.stream)
        yield journal.undo


@contextlib.contextmanager
def writes_taken_back(graph: Graph, inputs: Sequence[Any]) -> Iterator[Journal]:
    journal, tensors = Journal(), list(written_tensors(graph, inputs).values())
    for tensor in tensors:
        journal.keep(tensor)
    versioned = [tensor for tensor in tensors if not tensor.is_inference()]
    versions = list(map(version_of, versioned))
    try:
        yield journal
    finally:
        journal.undo()
        set_versions(versioned, versions)

"""Why a graph with gradients stays on torch's ops under autograd, and the way out."""

import math
from typing import NamedTuple

from torch import Tensor

from eagertrace.graph.codegen.loops.primitives import TYPES
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node
from eagertrace.ops.registry import VIEW
from eagertrace.ops.variables.expressions import hint

FEWEST_NODES = 4  # Fewer do not repay an autograd node that is written in Python.
_MINOR_NODES, _MINOR_ELEMENTS = 8, 1 << 16  # A graph with no more than both takes microseconds.

WHOLE_STEP = "Trace the whole training step, backward included, or use torch.no_grad() to infer."


class Refusal(NamedTuple):
    reason: str
    advice: str = WHOLE_STEP


class StaysUnderAutograd(Exception):
    """Its argument is a `Refusal`."""


OVERWRITES = Refusal(
    "it overwrites a tensor that its backward needs",
    "Use an out-of-place op there, or torch.no_grad() if no backward follows.",
)
OVERLAPPING = Refusal(
    "one of its results is a view of another tensor, and is also computed with",
    "Return a .clone() of that view.",
)


def why_not_hidden(graph: Graph) -> Refusal | None:
    """Why autograd has to see each op, or may as well."""
    if not all(isinstance(value.data, Tensor) for value in graph.constants):
        return Refusal("a pass has derived one of its weights")
    if not all(v.is_number or v.type.has_layout for v in (*graph.inputs, *graph.constants)):
        return Refusal("one of its tensors is not plain memory")
    if graph.scope is not None:
        return Refusal("its sizes or numbers vary")
    for node in graph:
        if node.op.foreign:
            return Refusal(f"the effects of {node.op.name} are unknown")
        if node.op.needs_autograd:
            return Refusal(f"{node.op.name} needs autograd")
        if "storage_offset" in node.args and node.inputs[0].is_outside:
            return Refusal(f"{node.op.name} reads the storage of an argument or a weight")
        if any(value.device and value.device.type != "cpu" for value in node.outputs):
            return Refusal("it does not run on the CPU")
    dtypes = [value.dtype for node in _computing(graph) for value in node.outputs if value.dtype]
    uncovered = [dtype for dtype in dtypes if dtype not in TYPES]
    if 2 * len(uncovered) > len(dtypes):
        return Refusal(f"native code does not cover {uncovered[0]}", "Compute in float32.")
    return None


def why_not_inference(graph: Graph) -> Refusal | None:
    """Why it cannot run as if no backward were to come."""
    if any(node.has_outside_effects for node in graph):
        return Refusal("it draws numbers or changes tensors, as in training")
    return why_not_hidden(graph)


def why_not_native(graph: Graph) -> Refusal | None:
    """Why a compiled forward and backward would gain nothing."""
    if len(_computing(graph)) < FEWEST_NODES:
        return Refusal("it has too few ops to gain", "Trace more of the model, or the whole step.")
    return None


def is_minor(graph: Graph) -> bool:
    """Whether it is too small for its speed to matter."""
    nodes = _computing(graph)
    values = {value for node in nodes for value in (*node.inputs, *node.outputs)}
    elements = sum(math.prod(hint(value.shape or ())) for value in values)
    return len(nodes) <= _MINOR_NODES and elements <= _MINOR_ELEMENTS


def _computing(graph: Graph) -> list[Node]:
    return [node for node in graph if node.op.kind is not VIEW]

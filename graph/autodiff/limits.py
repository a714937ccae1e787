"""Why a graph with gradients stays on torch's ops under autograd, and the way out."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from eagertrace import ops
from eagertrace.graph.codegen.loops.primitives import TYPES
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node
from eagertrace.ops.registry import VIEW, holds
from eagertrace.ops.variables.expressions import hint

FEWEST_NODES = 4  # Fewer do not repay an autograd node that is written in Python.
_MINOR_NODES, _MINOR_ELEMENTS = 8, 1 << 16  # A graph with no more than both takes microseconds.
_MOST_LEFT = 2 / 3  # Of the work, to torch's kernels.
_COPIED_DTYPES = (torch.bool, torch.uint8, torch.int32, torch.int64)  # A call keeps such inputs.

WHOLE_STEP = "Trace the whole training step, backward included, or use torch.no_grad() to infer."
OUTSIDE = "Calls outside a checkpoint are still replayed."


class Refusal(NamedTuple):
    reason: str
    advice: str = WHOLE_STEP


class StaysUnderAutograd(Exception):
    """Its argument is a `Refusal`."""


OVERWRITES = Refusal(
    "it overwrites a tensor that its backward needs",
    "Use an out-of-place op there, or torch.no_grad() if no backward follows.",
)
SAVES_OTHERWISE = Refusal("its graph saves other tensors than its Python did", OUTSIDE)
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
    if any(node.defines_variable and node.op is not ops.size for node in graph):
        return Refusal("Python computes with a number from one of its tensors")
    if any(value.defines is not None for value in graph.outputs):
        return Refusal("it returns a size that depends on values")
    if node := _with_unsteady_size(graph):
        return Refusal(f"the size of {node.op.name}'s result depends on floats or weights")
    for node in graph:
        if node.op.foreign:
            return Refusal(f"the effects of {node.op.name} are unknown")
        if node.op.needs_autograd:
            return Refusal(f"{node.op.name} needs autograd")
        if "storage_offset" in node.args and node.inputs[0].is_outside:
            return Refusal(f"{node.op.name} reads the storage of an argument or a weight")
        if any(value.device and value.device.type != "cpu" for value in node.outputs):
            return Refusal("it does not run on the CPU")
    dtypes = [value.dtype for node in computing(graph) for value in node.outputs if value.dtype]
    uncovered = [dtype for dtype in dtypes if dtype not in TYPES]
    if 2 * len(uncovered) > len(dtypes):
        return Refusal(f"native code does not cover {uncovered[0]}", "Compute in float32.")
    return None


def why_not_inference(graph: Graph) -> Refusal | None:
    """Why it cannot run as if no backward were to come."""
    if any(node.has_outside_effects for node in graph):
        return Refusal("it draws numbers or changes tensors, as in training")
    if node := next((node for node in graph if node.op.whole and node.is_opaque), None):
        return Refusal(f"{node.op.name} may save other tensors at other sizes")
    return why_not_hidden(graph)


def _with_unsteady_size(graph: Graph) -> Node | None:
    """A node whose result could have other sizes if the graph ran again for its backward."""
    unsteady = {*graph.constants, *(v for v in graph.inputs if v.dtype not in _COPIED_DTYPES)}
    for node in graph:
        if node.is_opaque and holds(node.op.data_shaped, node.args):
            indices = [value for value in node.inputs if value.dtype in _COPIED_DTYPES]
            if any(value.root in unsteady for value in indices or node.inputs):
                return node
        if node.is_random or any(value.root in unsteady for value in node.inputs):
            unsteady.update(value.root for value in (*node.outputs, *node.written))
    return None


def why_not_native(graph: Graph) -> Refusal | None:
    """Why a compiled forward and backward would gain nothing."""
    if len(computing(graph)) < FEWEST_NODES:
        return Refusal("it has too few ops to gain", "Trace more of the model, or the whole step.")
    return None


def why_little_gain(graph: Graph, compiled: Graph) -> Refusal | None:
    """Why a compiled forward is hardly faster. The bytes that an op touches stand for its time."""
    left = [node for node in compiled.left_to_torch if not node.is_random]
    if sum(map(_bytes, left)) <= _MOST_LEFT * sum(map(_bytes, computing(graph))):
        return None
    name = max(left, key=_bytes).op.name
    return Refusal(f"most of its work is in {name}, which stays torch's", "See explain() for why.")


def _bytes(node: Node) -> int:
    tensors = [value for value in (*node.inputs, *node.outputs) if value.type.has_layout]
    return sum(math.prod(hint(value.shape)) * value.dtype.itemsize for value in tensors)


def is_minor(graph: Graph) -> bool:
    """Whether it is too small for its speed to matter."""
    nodes = computing(graph)
    values = {value for node in nodes for value in (*node.inputs, *node.outputs)}
    elements = sum(math.prod(hint(value.shape or ())) for value in values)
    return len(nodes) <= _MINOR_NODES and elements <= _MINOR_ELEMENTS


def computing(graph: Graph) -> list[Node]:
    return [node for node in graph if node.op.kind is not VIEW and not node.op.on_sizes]

"""Native code gets a convolution's input gradient by padding the output's with zeros.

Zero times an infinite weight is NaN, where torch has no product at all. So weights are checked.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from eagertrace import ops
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value


def non_finite_check(graph: Graph) -> Callable[[Sequence[Any]], bool] | None:
    """A test of whether such a weight, or a tensor that it is made from, is not finite."""
    sources = _sources([node.args["weight"] for node in graph if _pads_gradient(node)])
    positions = [n for n, value in enumerate(graph.inputs) if value in sources]
    constants = [v.data for v in graph.constants if v in sources and isinstance(v.data, Tensor)]
    if not positions and not constants:
        return None

    def has_non_finite(inputs: Sequence[Any]) -> bool:
        tensors = constants + [inputs[position] for position in positions]
        return not all(math.isfinite(_total(tensor)) for tensor in tensors)

    return has_non_finite


def _total(tensor: torch.Tensor) -> torch.Tensor:
    """A sum of finite float16 numbers easily overflows."""
    return tensor.detach().sum(dtype=torch.promote_types(tensor.dtype, torch.float32))


def _pads_gradient(node: Node) -> bool:
    if node.op is not ops.convolution_backward or node.args["transposed"]:
        return False
    weight = node.args["weight"]
    is_native = weight.device == torch.device("cpu")
    return is_native and node.args["output_mask"][0] and any(n != 1 for n in weight.shape[2:])


def _sources(values: list[Value]) -> set[Value]:
    """The tensors of floats that these are computed from, themselves included."""
    found: set[Value] = set()
    while values:
        value = values.pop()
        if value not in found and value.dtype is not None and value.dtype.is_floating_point:
            found.add(value)
            values += value.node.inputs if value.node else ()
    return found

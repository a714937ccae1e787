"""Numbers that change from call to call. A launch would freeze them, so they are uploaded."""

from collections.abc import Sequence, Set
from typing import Any

import torch

from eagertrace import ops
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.types import TensorType
from eagertrace.ops.registry import POINTWISE, leaves
from eagertrace.ops.variables.expressions import Expr, expressions_in

HOST = torch.device("cpu")
WIDE = (torch.float32, torch.float64)  # Narrow types are widened before they meet a number.
# These give the same bits for a scalar on the device. Division by a number multiplies instead.
_TAKE_SCALARS = (ops.add, ops.sub, ops.mul)


def size_variables(graph: Graph) -> set[Expr]:
    """Those that sizes depend on. They take few values, and each needs its own launches anyway."""
    values = (*graph.inputs, *(value for node in graph for value in node.outputs))
    numbers = expressions_in([value.type.numbers for value in values])
    return {variable for number in numbers for variable in number.variables}


def changes_freely(node: Node, sizes: Set[Expr]) -> bool:
    """Whether it takes a number such as a rate, which may never be the same again."""
    return any(_is_free(leaf, sizes) for leaf in leaves(node.args))


def _is_free(leaf: Any, sizes: Set[Expr]) -> bool:
    if isinstance(leaf, Expr):
        return not leaf.variables <= sizes
    return isinstance(leaf, Value) and leaf.is_number


def numbers_to_scalars(graph: Graph, nodes: Sequence[Node], sizes: Set[Expr]) -> None:
    """Give these nodes a scalar tensor on the host for such a number, where that does the same."""
    for node in nodes:
        op, args = node.functional() or (node.op, node.args)
        if op not in _TAKE_SCALARS or str(node.op.overload).endswith("Scalar"):
            continue
        for number, tensor in (("other", "input"), ("input", "other")):
            dtype = getattr(args[tensor], "dtype", None)
            if dtype in WIDE and _is_free(args[number], sizes):
                full = ops.full.bind((), args[number], dtype=dtype, device=HOST)
                scalar = graph.add(ops.full, full, [TensorType(dtype, (), (), HOST)], before=node)
                node.become(node.op, node.args | {number: scalar.output})


def can_upload(value: Value, node: Node) -> bool:
    """Whether a copy of a scalar from the host, on the device, gives the same result."""
    op = (node.functional() or (node.op,))[0]
    on_device = [each for each in node.inputs if each.device != HOST]
    is_wide = all(each.dtype in WIDE for each in on_device)
    is_scalar = value.shape == () and value.device == HOST
    is_read = value.node is not node and value not in node.written
    is_same = node.op.name in ("fill_", "copy_") or (op.kind is POINTWISE and is_wide)
    return is_same and bool(on_device) and is_scalar and is_read

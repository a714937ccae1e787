"""Which nodes a CUDA graph can hold."""

from __future__ import annotations

import re
from collections.abc import Collection, Set

import torch

from eagertrace import ops
from eagertrace.graph.codegen.cuda.scalars import can_upload, changes_freely
from eagertrace.graph.codegen.loops.statements import Unsupported
from eagertrace.graph.codegen.partition import Owners
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.private import torch_ops
from eagertrace.ops.registry import holds, leaves
from eagertrace.ops.variables.expressions import Expr

# These wait for the GPU, which no capture allows, and have no tag that says so.
_WAITING = re.compile(
    r"_?linalg_(?!vector_norm|cross).*|cholesky.*|_ctc_loss.*|histc|mode|segment_reduce"
    r"|masked_scatter_backward"
)
_WAITING_FOR_TENSORS = {
    "masked_fill": ["value"],
    "index_fill": ["value"],
    "normal": ["std"],
    "linspace": ["start", "end"],
    "logspace": ["start", "end"],
}


class CudaRegion:
    """An `OpenRegion` of the nodes on one device that a CUDA graph can hold.

    A CUDA graph serves one set of sizes. So it can also hold the nodes that read and check the
    sizes of what it makes: they run while it is captured, and their answers stay the same.
    """

    def __init__(
        self, device: torch.device, owners: Owners, sizes: Set[Expr], barred: Collection[Node]
    ) -> None:
        self.device, self.owners, self._sizes, self._barred = device, owners, sizes, barred
        self.nodes: list[Node] = []
        self._made: set[Value] = set()
        self._used: set[Value] = set()  # The roots of its operands.
        self._defined: set[Expr] = set()

    def add(self, node: Node) -> None:
        if reason := self._why_not(node):
            raise Unsupported(reason)
        self.nodes.append(node)
        self._made.update(node.outputs)
        self._used.update(value.root for value in node.inputs)
        self._defined.update(value.defines for value in node.outputs if value.defines is not None)

    def is_independent_of(self, node: Node) -> bool:
        """Work on the host, such as counting an optimizer's steps, need not end a region."""
        is_on_host = all(each.type == "cpu" and each != self.device for each in _devices(node))
        is_from_numbers = not (node.inputs or node.is_random)
        if node.op.foreign or self._feeds(node):
            return False
        if not (is_on_host or is_about_sizes(node) or is_from_numbers):
            return False
        return not any(value.root in self._used for value in node.written)

    def _feeds(self, node: Node) -> bool:
        if any(self.owners.get(value, value) in self._made for value in node.inputs):
            return True
        return any(not self._defined.isdisjoint(number.variables) for number in node.numbers)

    def _why_not(self, node: Node) -> str | None:
        if changes_freely(node, self._sizes | self._defined):
            return "it takes a number that changes"
        if is_about_sizes(node):
            return None if self._feeds(node) else "it launches nothing"
        if self.device not in _devices(node):
            return "it runs elsewhere"
        if node in self._barred:
            return "its forward and its backward would not be in one graph"
        if node.op.foreign:
            return "its effects are unknown"
        if node.defines_variable or not (node.outputs or node.written) or _waits(node):
            return "it reads a value on the host"
        if _is_sized_by_values(node):
            return "its size depends on values"
        if node.args.get("generator") is not None:
            return "it draws from a generator of its own"
        reasons = (self._why_not_value(value, node) for value in (*node.inputs, *node.outputs))
        return next(filter(None, reasons), None)

    def _why_not_value(self, value: Value, node: Node) -> str | None:
        if is_seed(value):
            return None
        if value.dtype is None and value.node is node and not value.is_used:
            return None  # A result that was not asked for.
        if not value.type.has_layout:
            return "a tensor is not plain memory"
        if value.device != self.device and not can_upload(value, node):
            return "it uses memory of the host or of another device"
        owner = self.owners.get(value, value)
        if owner.base is not None and (value.node is node or owner.is_written):
            return "a tensor shares memory other than through a plain view"
        return None


def is_about_sizes(node: Node) -> bool:
    return node.op.on_sizes or node.op in (ops.check_shape, ops.check_strides)


def is_seed(value: Value) -> bool:
    """The random state that attention hands to its backward.

    It is on the host, except during a capture. So it must neither enter nor leave a CUDA graph.
    """
    node = value.node
    if node is None or node.op.overload is None or value.shape != ():
        return False
    results = torch_ops.schema_of(node.op.overload).returns
    is_named = any(
        v is value and r.name.startswith("philox_") for v, r in zip(node.outputs, results)
    )
    return is_named and value.device == torch.device("cpu")


def _devices(node: Node) -> set[torch.device]:
    return {value.device for value in (*node.inputs, *node.outputs) if value.device is not None}


def _waits(node: Node) -> bool:
    read = _WAITING_FOR_TENSORS.get(node.op.name.removesuffix("_"), [])
    reads_tensor = any(type(node.args.get(name)) is Value for name in read)
    return reads_tensor or bool(_WAITING.fullmatch(node.op.name))


def _is_sized_by_values(node: Node) -> bool:
    indices = leaves({"indices": node.args.get("indices")})
    if any(type(index) is Value and index.dtype is torch.bool for index in indices):
        return True  # Also where it only writes: the host counts the mask's elements.
    if node.op.overload is None:
        return holds(node.op.data_shaped, node.args)
    return torch.Tag.dynamic_output_shape in node.op.overload.tags

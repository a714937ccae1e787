"""An optimizer's update, decomposed by its formula so that a CUDA graph can hold it.

Torch's own code bakes the rate and the step count into its launches. Here they are scalars that
the host works out on each call, and the device gets only pointwise ops.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from eagertrace import ops
from eagertrace.graph.codegen.cuda.scalars import HOST, WIDE
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.inference import pointwise_dtype
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.operators import Operators
from eagertrace.graph.ir.types import TensorType
from eagertrace.graph.passes.dead_code import remove_dead_code
from eagertrace.graph.passes.duplicates import merge_duplicates
from eagertrace.ops.fallback import fallback_op
from eagertrace.ops.registry import Args, Op, map_leaves
from eagertrace.ops.variables.expressions import Expr

# Past either, launches are not what limits a step, and torch's multi-tensor kernels are faster.
MAX_TENSORS = 256
MAX_ELEMENTS = 1 << 23


def decompose_updates(graph: Graph, nodes: Sequence[Node]) -> None:
    """Replace those of the nodes that are small updates."""
    updates = [node for node in nodes if _is_small_update(node)]
    for node in updates:
        writer = _TorchMath(graph, node)
        args = map_leaves(writer.operand, node.args)
        if args.get("foreach", False) is None and not args.get("fused"):
            args["foreach"] = True  # Torch's choice on a GPU.
        assert node.op.formula is not None
        node.op.formula(writer, *args.values())
        graph.remove(node)
    if updates:
        merge_duplicates(graph)
        remove_dead_code(graph)


def _is_small_update(node: Node) -> bool:
    tensors = [value for value in node.inputs if not value.is_number]
    return (
        node.op in (ops.sgd_update, ops.adam_update, ops.rmsprop_update)
        and len({value.root for value in node.written}) == len(node.written)  # Else order matters.
        and all(v.type.has_layout and not v.type.varies and v.dtype in WIDE for v in tensors)
        and len(tensors) <= MAX_TENSORS
        and sum(math.prod(value.shape) for value in tensors) <= MAX_ELEMENTS
    )


class _TorchArray(Operators):
    def __init__(self, writer: _TorchMath, value: Value) -> None:
        self.writer, self.value, self.dtype = writer, value, value.dtype
        self.shape = value.shape

    def apply(self, op: Op, args: Args, name: str | None) -> _TorchArray:
        return self.writer.pointwise(op, args)

    def __eq__(self, other: object) -> Any:
        return ops.eq(self, other)

    def to(self, dtype: torch.dtype) -> Any:
        return self if dtype is self.dtype else ops.to(self, dtype)

    def reshape(self, shape: Sequence[int]) -> _TorchArray:
        assert self.value.shape == tuple(shape)
        return self


class _TorchMath:
    """As much of a formula's `Math` as updates use."""

    abs, sqrt, exp, log, maximum = ops.abs, ops.sqrt, ops.exp, ops.log, ops.maximum

    def __init__(self, graph: Graph, node: Node) -> None:
        self._add = functools.partial(graph.add, before=node)

    def operand(self, leaf: Any) -> Any:
        if isinstance(leaf, Expr) or (isinstance(leaf, Value) and leaf.is_number):
            return self.full((), leaf, torch.float64)
        return _TorchArray(self, leaf) if isinstance(leaf, Value) else leaf

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        """Not `addcmul`, which would not take scalars from the host when it runs by itself."""
        return a * b + c

    def full(self, shape: Sequence[int], number: Any, dtype: torch.dtype) -> Any:
        if isinstance(number, _TorchArray):
            return number.to(dtype)
        args = ops.full.bind(shape, number, dtype=dtype, device=HOST)
        return _TorchArray(
            self, self._add(ops.full, args, [TensorType(dtype, (), (), HOST)]).output
        )

    def where(self, condition: Any, then: Any, otherwise: Any) -> Any:
        """Torch would copy a plain condition to the device, which no capture allows."""
        if isinstance(condition, _TorchArray):
            return ops.where(condition, then, otherwise)
        return then if condition else otherwise

    def pointwise(self, op: Op, args: Args) -> _TorchArray:
        """Every operand is a scalar, or has the parameter's shape."""
        types = [leaf.value.type for leaf in args.values() if isinstance(leaf, _TorchArray)]
        like = max(types, key=lambda type: (type.device != HOST, len(type.shape or ())))
        args = map_leaves(lambda leaf: leaf.value if isinstance(leaf, _TorchArray) else leaf, args)
        dtype = pointwise_dtype(op, args)
        node = self._add(op, args, [TensorType(dtype, like.shape, like.strides, like.device)])
        return _TorchArray(self, node.output)

    def write(self, target: _TorchArray, x: _TorchArray) -> None:
        copy = fallback_op(torch.ops.aten.copy_.default)
        self._add(copy, copy.bind(target.value, x.value), [])

    def fence(self) -> None:
        pass

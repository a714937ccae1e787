"""Write an opaque op out in ops that native code covers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from eagertrace import ops
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.types import TensorType
from eagertrace.ops.registry import Op


class Decomposer:
    """Adds nodes in front of the one that they are to replace."""

    def __init__(self, graph: Graph, node: Node) -> None:
        self.graph, self.node = graph, node

    def call(
        self, op: Op, *args: Any, shape: Sequence[int] = (), dtype: Any = None, **options: Any
    ) -> Value:
        """A contiguous result, which is like the first argument unless told otherwise."""
        like = args[0][0] if isinstance(args[0], list) else args[0]
        type = TensorType.contiguous(dtype or like.dtype, shape or like.shape, like.device)
        return self.graph.add(op, op.bind(*args, **options), [type], before=self.node).output

    def view(self, x: Value, shape: Sequence[int]) -> Value:
        """Of a contiguous value."""
        strides = TensorType.contiguous(x.dtype, shape, x.device).strides
        return self._views(ops.view, x, list(shape), shape=shape, strides=strides)[0]

    def permute(self, x: Value, *dims: int) -> Value:
        shape, strides = ([sizes[dim] for dim in dims] for sizes in (x.shape, _strides(x)))
        return self._views(ops.permute, x, list(dims), shape=shape, strides=strides)[0]

    def unbind(self, x: Value) -> list[Value]:
        step, *strides = _strides(x)
        starts = [i * step for i in range(x.shape[0])]
        return self._views(ops.unbind, x, shape=x.shape[1:], strides=strides, starts=starts)

    def chunk_columns(self, x: Value, count: int) -> list[Value]:
        """Of a value whose columns are adjacent."""
        shape = (*x.shape[:-1], x.shape[-1] // count)
        starts = [i * shape[-1] for i in range(count)]
        return self._views(ops.chunk, x, count, -1, shape=shape, strides=_strides(x), starts=starts)

    def finish(self, *results: Value) -> None:
        for old, new in zip(self.node.outputs, results):
            self.graph.replace(old, new)
        self.graph.remove(self.node)

    def _views(
        self, op: Op, x: Value, *args: Any, shape: Any, strides: Any, starts: Sequence[int] = (0,)
    ) -> list[Value]:
        layout = x.dtype, tuple(shape), tuple(strides), x.device
        types = [TensorType(*layout, x.type.offset + start) for start in starts]
        node = self.graph.add(op, op.bind(x, *args), types, before=self.node)
        node.unpacks = op.unpacks
        for view in node.outputs:
            view.base = x.root
        return node.outputs


def _strides(x: Value) -> tuple[int, ...]:
    assert x.type.strides is not None
    return x.type.strides

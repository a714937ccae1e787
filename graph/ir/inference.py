"""The types of nodes that passes and users add. Recorded nodes need none of this: they were seen.

Torch's own kernel is the authority. It is run on miniatures, or on tensors without data.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eagertrace.graph.ir.memory import dense_strides
from eagertrace.graph.ir.nodes import Value
from eagertrace.graph.ir.types import SIZE, TensorType
from eagertrace.ops.custom import is_built_in
from eagertrace.ops.private import torch_modes
from eagertrace.ops.registry import POINTWISE, VIEW, Args, Op, holds, leaves, map_leaves
from eagertrace.ops.shapes.common import broadcast
from eagertrace.ops.variables.expressions import hint, varies


def infer(op: Op, args: Args) -> tuple[list[TensorType], list[Value | None], bool]:
    """The results' types, the values whose memory they may share, and whether they are a list."""
    operands = [leaf for leaf in leaves(args) if isinstance(leaf, Value)]
    if op.results == 0:
        return [], [], False
    if op.on_sizes:
        return [SIZE], [None], False
    if op.kind is POINTWISE and all(v.type.has_layout or v.is_number for v in operands):
        return [pointwise_type(op, args)], [None], False
    known = all(v.dtype and v.shape is not None and None not in hint(v.shape) for v in operands)
    result = _run_on_meta(op, args) if known and not holds(op.data_shaped, args) else None
    if result is None:
        count, unpacks = _declared_count(op, args)
        types = [_rough_type(op, operands)] * count
    else:
        unpacks = not isinstance(result, Tensor)
        types = [TensorType(t.dtype, tuple(t.shape)) for t in (result if unpacks else [result])]
    shared = operands[0] if op.kind is VIEW else args[op.views] if op.views else None
    bases = list(shared) if isinstance(shared, list) else [shared] * len(types)
    return types, bases, unpacks


def pointwise_type(op: Op, args: Args) -> TensorType:
    """The exact type of a pointwise result, from a real run on operands of at most 2 a side."""
    operands = [leaf for leaf in leaves(args) if isinstance(leaf, Value) and not leaf.is_number]
    shape = _broadcast([value.shape for value in operands])
    with torch_modes.without_autocast():
        result = op.run(map_leaves(_miniature, args))
    strides = _strides_like(shape, result.shape, result.stride())
    return TensorType(result.dtype, shape, strides, result.device)


def pointwise_dtype(op: Op, args: Args) -> torch.dtype:
    """Its dtype alone. The run is on the host, wherever the operands are."""
    with torch_modes.without_autocast():
        return op.run(map_leaves(lambda leaf: _miniature(leaf, "cpu"), args)).dtype


def promoted_dtype(operands: Sequence[Any]) -> torch.dtype:
    """Torch's promotion: scalars, and then numbers, count only if they are of a higher kind."""
    ranked: list[list[torch.dtype]] = [[], [], []]
    for operand in operands:
        if type(operand) is Value and not operand.is_number:
            ranked[not operand.shape].append(operand.dtype)
        elif isinstance(hint(operand), Value | float):
            ranked[2].append(torch.get_default_dtype())
        elif type(hint(operand)) is int:
            ranked[2].append(torch.int64)
    common, *weaker = (functools.reduce(torch.promote_types, dtypes) for dtypes in ranked if dtypes)
    for dtype in weaker:
        common = common if torch.can_cast(dtype, common) else dtype
    return common


def clone_type(type: TensorType) -> TensorType:
    if not type.has_layout:
        return type
    return dataclasses.replace(type, strides=torch.empty_like(on_meta(type)).stride(), offset=0)


def on_meta(type: Any) -> Tensor:
    """A tensor of this shape and dtype that has no data. It has the strides if they are known."""
    if type.has_layout:
        return torch.empty_strided(type.shape, type.strides, dtype=type.dtype, device="meta")
    return torch.empty(type.shape, dtype=type.dtype, device="meta")


def _broadcast(shapes: list[tuple[Any, ...]]) -> tuple[Any, ...]:
    return broadcast(*shapes) if varies(shapes) else np.broadcast_shapes(*shapes)


def _miniature(leaf: Any, device: str | None = None) -> Any:
    if not isinstance(leaf, Value):
        return hint(leaf)
    if leaf.type.strides is None:
        return 1.0
    shape, seen = [min(size, 2) for size in hint(leaf.shape)], hint(leaf.type.strides)
    strides = [new if old else 0 for new, old in zip(_strides_like(shape, shape, seen), seen)]
    memory = torch.ones(max(math.prod(shape), 1), dtype=leaf.dtype, device=device or leaf.device)
    return memory.as_strided(shape, strides)


def _strides_like(
    shape: Sequence[int], like: Sequence[int], strides: Sequence[int]
) -> tuple[int, ...]:
    """Strides without gaps for `shape`, in the order that a tensor of shape `like` has."""
    order = sorted(range(len(shape)), key=lambda d: (strides[d], like[d] > 1, -d), reverse=True)
    return dense_strides([max(size, 1) for size in shape], order)


def _run_on_meta(op: Op, args: Args) -> Any:
    """Run the kernel on tensors without data, which also reports shapes that do not fit."""
    if op.whole and not is_built_in(op):
        return None  # A user's kernel may read values.

    def stand_in(leaf: Any) -> Any:
        return on_meta(leaf.type) if isinstance(leaf, Value) else leaf

    try:
        return op.run(map_leaves(stand_in, args))
    except NotImplementedError:
        return None  # The op has no kernel for shapes alone, so they are known at run time.


def _declared_count(op: Op, args: Args) -> tuple[int, bool]:
    if op.results is not None:
        return op.results, op.unpacks
    if op.views and isinstance(args[op.views], list):
        return len(args[op.views]), True
    raise ValueError(
        f"How many results {op.name} has depends on sizes that are not known. "
        "Give the placeholders a shape and a dtype."
    )


def _rough_type(op: Op, operands: list[Value]) -> TensorType:
    """A pointwise result has the broadcast shape, as far as that is known."""
    if op.kind is not POINTWISE or any(value.shape is None for value in operands):
        return TensorType()
    shape: list[int | None] = []
    for dim in range(-max(len(value.shape) for value in operands), 0):
        sizes = {value.shape[dim] for value in operands if len(value.shape) >= -dim} - {1}
        shape.append(max(sizes - {None}, default=None if sizes else 1))
    return TensorType(shape=tuple(shape))

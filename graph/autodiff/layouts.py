"""The layouts in which tensors pass from a forward graph, and from autograd, to a backward one."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from eagertrace import ops
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Value
from eagertrace.graph.ir.types import TensorType

# Of a dense tensor: its dimensions from the outermost in, less those along which it is expanded.
Layout = tuple[int, ...]
_CHANNELS_LAST = (0, 2, 3, 1)


def strides_in(layout: Layout, shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(layout):
        strides[dim] = step
        step = step * max(shape[dim], 1)
    return tuple(strides)


def made_dense(gradient: Tensor) -> tuple[Layout, Tensor]:
    """Its layout, which decides that of the gradients to come, and itself without any gaps."""
    layout, strides = _nearest_layout(gradient.shape, gradient.stride())
    return layout, gradient if strides is None else with_strides(gradient, strides)


@functools.lru_cache(maxsize=1024)
def _nearest_layout(
    shape: torch.Size, strides: tuple[int, ...]
) -> tuple[Layout, tuple[int, ...] | None]:
    """With the strides to copy it to, if it has others."""
    moving = [dim for dim, size in enumerate(shape) if size > 1 and strides[dim]]
    by_stride = iter(sorted(moving, key=lambda dim: -strides[dim]))
    kept = (dim for dim, size in enumerate(shape) if size < 2 or strides[dim])
    layout = tuple(next(by_stride) if dim in moving else dim for dim in kept)
    dense = strides_in(layout, shape)
    return layout, None if all(dense[dim] == strides[dim] for dim in moving) else dense


def with_strides(values: Tensor, strides: Sequence[int]) -> Tensor:
    """A copy with these strides. Where one is 0, the values must not differ."""
    target = copy = values.new_empty_strided(values.shape, strides)
    for dim, step in enumerate(strides):
        if step == 0 and values.shape[dim] > 1:
            target, values = target.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
    target.copy_(values)
    return copy


# Around convolutions, native code keeps images with their channels last. If they are handed over in
# that layout, neither of the two copies is any work to it.


def is_planar(value: Value) -> bool:
    if not value.type.has_layout or len(value.shape) != 4:
        return False
    return value.type == TensorType.contiguous(value.dtype, value.shape, value.device)


def in_channels_last(value: Value) -> TensorType:
    strides = strides_in(_CHANNELS_LAST, value.shape)
    return TensorType(value.dtype, value.shape, strides, value.device)


def give_channels_last(graph: Graph, position: int) -> None:
    outputs = list(graph.outputs)
    call = ops.clone.bind(outputs[position], memory_format=torch.channels_last)
    outputs[position] = graph.add(ops.clone, call, [in_channels_last(outputs[position])]).output
    graph.outputs = outputs


def take_channels_last(graph: Graph, position: int) -> None:
    planar = graph.inputs[position]
    given = graph.add_input(in_channels_last(planar), f"{planar.name}_saved")
    graph.inputs[position] = graph.inputs.pop()
    call = ops.clone.bind(given, memory_format=torch.contiguous_format)
    copy = graph.add(ops.clone, call, [planar.type], before=next(iter(graph), None))
    graph.replace(planar, copy.output)

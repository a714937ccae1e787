"""How a tensor lies in memory."""

from collections.abc import Sequence

import torch
from torch import Tensor


def extent(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    return span(tensor.shape, tensor.stride()) * tensor.itemsize


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The same in elements, for a layout that is not empty."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides))


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Without gaps. `order` lists the dimensions from the outermost, and is row-major if None."""
    strides, stride = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim] = stride
        stride *= shape[dim]
    return tuple(strides)


def stretch(tensor: Tensor) -> Tensor:
    """That memory as a tensor that can be copied to, even if the elements overlap."""
    if tensor.is_contiguous():
        return tensor
    return tensor.as_strided([extent(tensor) // tensor.itemsize], [1])


def strided_copy(tensor: Tensor) -> Tensor:
    """A copy with the same strides, so that recorded views still apply."""
    if tensor.is_contiguous():
        return tensor.clone()
    copy = torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )
    stretch(copy).copy_(stretch(tensor))
    return copy

"""What a replay saves under activation checkpointing.

It hands the checkpoint's hooks the tensors that eager would, in the same order. So the forward
pass and the recomputation need not both be replays.
"""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from eagertrace.graph.autodiff.layouts import with_strides
from eagertrace.ops.private.torch_autograd import backward_number, saving_hooks

Saves = list[tuple[torch.dtype, int]]  # The dtype and the rank of each tensor that autograd saves.


def saves_of(tensors: Iterable[Tensor]) -> Saves:
    return [(tensor.dtype, tensor.ndim) for tensor in tensors]


class Packed:
    """A saved tensor that the hooks have taken. They give it back just once in a backward pass."""

    def __init__(self, tensor: Tensor) -> None:
        pack, self._unpack = saving_hooks()
        self._type, self._strides = (tensor.dtype, tensor.shape, tensor.device), tensor.stride()
        self._handle = pack(tensor)
        self._unpacked: tuple[int, Tensor] | None = None  # With the number of its pass.

    def unpack(self) -> Tensor:
        if self._unpacked is None or self._unpacked[0] != backward_number():
            self._unpacked = backward_number(), self._conformed(self._unpack(self._handle))
        return self._unpacked[1]

    def _conformed(self, tensor: Tensor) -> Tensor:
        if (found := (tensor.dtype, tensor.shape, tensor.device)) != self._type:
            raise RuntimeError(
                f"A checkpoint saved a tensor of {self._type}, and recomputed {found}."
            )
        return tensor if tensor.stride() == self._strides else with_strides(tensor, self._strides)

    def release(self) -> None:
        self._unpacked = None


def packed(handed: Sequence[Any]) -> list[Any]:
    """Sizes are handed over too."""
    return [Packed(each) if isinstance(each, Tensor) else each for each in handed]


def unpacked(held: Sequence[Any]) -> list[Any]:
    return [each.unpack() if type(each) is Packed else each for each in held]


def release(held: Sequence[Any]) -> None:
    for each in held:
        if type(each) is Packed:
            each.release()


def unheard() -> contextlib.AbstractContextManager[Any]:
    """What is saved in here is our own, and does not reach the checkpoint's hooks."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)

"""Tensors that a call makes from Python data, which may share their memory with an array.

An array from outside is an input of the graph. One that the call has made is a literal: a replay
gets a copy of its values and no array, which is the same for as long as neither changes.
"""

from __future__ import annotations

import ctypes

from torch import Tensor

from eagertrace.graph.ir.memory import extent
from eagertrace.graph.ir.nodes import Value
from eagertrace.graph.ir.types import TensorType
from eagertrace.tracing.record.tape import Tape, Unrecordable


class Arrays:
    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.followed: Tensor | None = None  # Stands for the outside array that torch reads next.
        self._shared: dict[Value, tuple[Tensor, bytes]] = {}

    def record(self, tensor: Tensor, *, is_copied: bool) -> None:
        """Torch has made a tensor from Python data, perhaps only to copy it."""
        followed, self.followed = self.followed, None
        if followed is not None:
            is_same = TensorType.of(tensor) == TensorType.of(followed)
            if not is_same or tensor.data_ptr() != followed.data_ptr():
                raise _shares_memory()
            self.tape.bind(tensor, self.tape.detached(self.tape.value(followed)))
            return
        value = self.tape.literal(tensor).output
        is_own = is_copied or tensor.untyped_storage().resizable()  # Borrowed memory is not.
        if not is_own and tensor.numel() and tensor.is_cpu:
            if tensor.clone().stride() != tensor.stride():
                raise _shares_memory()
            self._shared[value] = tensor.detach(), _bytes(tensor)

    def before_use(self, value: Value) -> None:
        if value.root in self._shared:
            tensor, first = self._shared[value.root]
            if _bytes(tensor) != first:
                raise _shares_memory()

    def check_all(self) -> None:
        escaping = self.tape.graph.escaping()
        for value in self._shared:
            self.before_use(value)
            if value.is_written or value in escaping:
                raise _shares_memory()


def _bytes(tensor: Tensor) -> bytes:
    return ctypes.string_at(tensor.data_ptr(), extent(tensor))


def _shares_memory() -> Unrecordable:
    return Unrecordable(
        "it changes, slices or returns an array that shares memory with a tensor",
        "A replay would have only the tensor. Copy the array, with torch.tensor().",
    )

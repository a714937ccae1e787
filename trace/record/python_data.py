"""Tensors that a call makes from Python data, which may share their memory with an array.

An array from outside, or data that varies, is an input of the graph. One that the call has made
is a literal: a replay gets a copy of its values and no array, which is the same for as long as
neither changes.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eagertrace import ops
from eagertrace.graph.ir.memory import extent
from eagertrace.graph.ir.nodes import Value
from eagertrace.graph.ir.types import TensorType
from eagertrace.ops.variables.expressions import Applied, Expr, hint
from eagertrace.ops.variables.predicates import fits
from eagertrace.ops.variables.text import by_origins
from eagertrace.tracing.record.tape import Tape, Unrecordable
from eagertrace.tracing.sources import user_line
from eagertrace.tracing.watch.tracking import as_list, as_size, as_tuple
from eagertrace.tracing.watch.variables import Variables

_MOST_FILLED = 8


def from_data(data: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(data, dtype=dtype, device=device)


class Arrays:
    def __init__(self, tape: Tape, variables: Variables) -> None:
        self.tape, self.variables = tape, variables
        self.computed: dict[Expr, Value] = {}  # Inputs that each replay makes from numbers.
        self.data: Any = None  # The expression for the numbers that torch converts next.
        self._index: Value | None = None  # For the list that torch indexes with next.
        self._expected: dict[tuple[int, TensorType], Value] = {}
        self.followed: Tensor | None = None  # Stands for the outside array that torch reads next.
        self._shared: dict[Value, tuple[Tensor, bytes]] = {}

    def record(self, tensor: Tensor, *, is_copied: bool) -> None:
        """Torch has made a tensor from Python data, perhaps only to copy it."""
        followed, self.followed = self.followed, None
        if (value := self._expected.get((tensor.data_ptr(), TensorType.of(tensor)))) is not None:
            return self.tape.bind(tensor, self.tape.detached(value))
        if self._index is not None and tensor.ndim:  # A scalar is what is stored there.
            index, self._index = self._index, None
            return self.tape.bind(tensor, self.tape.detached(index))
        if (data := self.data) is not None:
            self.data = None
            if (filled := self._filled(data, tensor)) is not None:
                return self.tape.bind(tensor, filled)
            if not data.stage:
                return self.tape.bind(tensor, self._converted(data, tensor))
            data.scope.pin(data)  # It is known only once the graph runs.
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

    def _converted(self, data: Expr, tensor: Tensor) -> Value:
        made = data.scope.applied(from_data, (data, tensor.dtype, tensor.device), tensor.clone())
        args = ops.clone.bind(self._input(made))
        return self.tape.add(ops.clone, args, [TensorType.of(tensor)]).output

    def _filled(self, data: Expr, tensor: Tensor) -> Value | None:
        """A few numbers are put into a tensor by the graph itself, which is then whole."""
        is_sequence = type(data) is Applied and data.function in (as_list, as_tuple, as_size)
        numbers = data.operands if is_sequence else (data,)
        kinds = (int, float) if tensor.is_floating_point() else (int,)
        if len(numbers) > _MOST_FILLED or tensor.dtype is torch.bool or tensor.is_complex():
            return None
        if not all(
            type(hint(each)) in kinds and fits(hint(each), tensor.dtype) for each in numbers
        ):
            return None
        scalar, scalars = TensorType(tensor.dtype, (), (), tensor.device), []
        for number in numbers:
            data.scope.require(data.scope.applied(fits, (number, tensor.dtype), True))
            args = ops.full.bind([], number, dtype=tensor.dtype, device=tensor.device)
            scalars.append(self.tape.add(ops.full, args, [scalar]).output)
        if not is_sequence:
            return scalars[0]
        return self.tape.add(ops.stack, ops.stack.bind(scalars), [TensorType.of(tensor)]).output

    def expect(self, array: Any, number: Expr) -> Value:
        """Torch is about to make a tensor on the memory of an array whose values vary."""
        if number.stage or not array.flags.writeable:
            raise Unrecordable(
                "it makes a tensor from an array that depends on another tensor",
                "Keep it in torch.",
            )
        tensor = torch.from_numpy(array)
        value = self._input(number.scope.applied(torch.from_numpy, (number,), tensor))
        self._expected[tensor.data_ptr(), value.type] = value
        return value

    def expect_index(self, data: Expr) -> Value:
        """Torch is about to make a tensor of these integers, to index with."""
        args = data, torch.int64, torch.device("cpu")
        made = data.scope.applied(from_data, args, from_data(*hint(args)))
        self._index = self._input(made)
        return self._index

    def check_index(self) -> None:
        """The call of torch has ended."""
        if self._index is not None:
            raise Unrecordable("it carries on after indexing has failed", "Let it raise.")

    def _input(self, made: Expr) -> Value:
        if made not in self.computed:
            type = TensorType.of(made.hint)
            value = self.computed[made] = Value(self.tape.graph, type)
            path, name = hash((user_line(), len(self.computed))), by_origins(made)[:80]
            layout = self.variables.layout_for(path, name, type.shape, type.strides, {})
            if layout is not None:
                self.variables.layouts[id(value)] = layout
        return self.computed[made]

    def before_use(self, value: Value) -> None:
        if value.root in self._shared:
            tensor, first = self._shared[value.root]
            if _bytes(tensor) != first:
                raise _shares_memory()

    def check_all(self) -> None:
        escaping = self.tape.graph.escaping()
        if any(value.is_written for value in self.computed.values()):
            raise _shares_memory()
        written = [x for value, x in self.tape.outside.items() if value.is_written and x.is_cpu]
        for known in self.variables.containers:  # A replay reads these before the graph runs.
            if known.cls is np.ndarray and any(
                not x.untyped_storage().resizable() for x in written
            ):
                raise _shares_memory()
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

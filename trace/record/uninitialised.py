"""Torch's C++ may fill an empty tensor through its pointer, as `at::tensor(lengths)` does.

No op tells of that. So each empty tensor that torch makes for itself is marked, and one whose mark
is gone before an op has touched it becomes a literal.
"""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

from eagertrace import ops
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.registry import Op
from eagertrace.tracing.record.tape import Tape

_MARK = bytes.fromhex("a5c3e1978bd2b4f6")


class UninitialisedTensors:
    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.is_asked_for = False  # The next op comes from a call such as `torch.empty`.
        self._marked: dict[Value, torch.UntypedStorage] = {}

    def after_op(self, node: Node, result: object) -> None:
        is_asked_for, self.is_asked_for = self.is_asked_for, False
        if is_asked_for or not node.op.name.removeprefix("new_").startswith("empty"):
            return
        if isinstance(result, Tensor) and result.is_cpu and result.numel() and node.outputs:
            storage = self._marked[node.output] = result.untyped_storage()
            ctypes.memmove(storage.data_ptr(), _MARK, min(storage.nbytes(), len(_MARK)))

    def before_use(self, op: Op, value: Value) -> None:
        if value.root in self._marked and (op.writes or not (op.overload and op.overload.is_view)):
            self._settle(value.root)

    def settle_all(self) -> None:
        for value in list(self._marked):
            self._settle(value)

    def _settle(self, value: Value) -> None:
        storage = self._marked.pop(value)
        head = ctypes.string_at(storage.data_ptr(), min(storage.nbytes(), len(_MARK)))
        if value.node is None or _MARK.startswith(head):
            return
        with torch.inference_mode(False):
            filled = torch.empty(0, dtype=value.dtype, device="cpu")
            filled.set_(storage.clone(), 0, value.shape, value.type.strides or ())
        constant = self.tape.graph.add_constant(filled, value.type, "literal")
        value.node.become(ops.clone, ops.clone.bind(constant))

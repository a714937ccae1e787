"""Eager's own autograd graph for a call that ran without one.

It serves every backward pass that no compiled one fits. The call's ops run again on the side, and
autograd is given what the call left in the place of what it saves now.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eagertrace.graph.autodiff.layouts import with_strides
from eagertrace.graph.autodiff.segments import AutogradGraph, SavedSlot, edge_of
from eagertrace.graph.autodiff.trial import Skeleton, on_any_constants, on_the_side, saving
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.memory import strided_copy
from eagertrace.graph.ir.nodes import Value
from eagertrace.graph.ir.types import TensorType
from eagertrace.ops.private.torch_tensors import version_of

FREED = (
    "Trying to backward through the graph a second time (or directly access saved tensors after "
    "they have already been freed). Specify retain_graph=True in the earlier backward."
)


class Origin(NamedTuple):
    """A tensor of the caller's that autograd has saved, or saved a view of."""

    tensor: Tensor  # Itself if it was saved whole, or else an alias of the memory that it had.
    version: int


class Remains(NamedTuple):
    """What a call has left."""

    sources: Mapping[int, Any]  # By port: the numbers, and the `passing_sources`.
    layouts: Mapping[int, tuple[Sequence[int], Sequence[int]]]  # Their shapes and strides.
    kept: Sequence[Tensor]  # For `Recomputation.again`.
    results: Mapping[int, Tensor]  # By port: copies of the `results_to_compare`.
    origins: Mapping[int, Origin]  # By slot.
    saved: Mapping[int, Tensor]  # The other slots, unless they are computed again.


class Rerun:
    """A graph's ops, ready to run on stand-ins."""

    def __init__(self, graph: Graph, inputs: int, recomputes: bool) -> None:
        graph = graph.copy()
        for node in graph:
            if node.op.guards:  # They held when it mattered.
                graph.remove(node)
        self.recomputes = recomputes  # Otherwise its values do not count, but only its nodes.
        self._inputs, self._kept = inputs, len(graph.inputs) - inputs
        self._sources = [*graph.inputs[:inputs], *graph.constants]
        self._run = on_any_constants(graph)

    def stand_ins(self, remains: Remains, requires_grad: Sequence[bool]) -> list[Any]:
        found = []
        for port, value in enumerate(self._sources):
            original = values = remains.sources.get(port, value.data)
            if port in remains.layouts:
                values = _laid_out(remains.sources.get(port), value, *remains.layouts[port])
            elif not value.is_number:
                values = _usable(value)
            if requires_grad[port]:
                # A tensor that has been frozen since gets no gradient in eager either.
                is_live = original is not None and original.requires_grad
                history = original if is_live else torch.empty(0, requires_grad=True)
                values = _StandIn.apply(history, [values])
            found.append(values)
        return found

    def __call__(self, stand_ins: Sequence[Any], kept: Sequence[Tensor]) -> Sequence[Tensor]:
        inputs, constants = stand_ins[: self._inputs], stand_ins[self._inputs :]
        missing = [None] * (self._kept - len(kept))
        return self._run(*inputs, *kept, *missing, *constants)


def _laid_out(
    copy: Tensor | None, value: Value, shape: Sequence[int], strides: Sequence[int]
) -> Tensor:
    """Once the copies are gone, only nodes that have saved nothing can still run."""
    if copy is None:
        copy = torch.zeros(shape, dtype=value.dtype, device=value.device)
    return with_strides(copy.detach(), strides)


def _usable(constant: Value) -> Tensor:
    """Nothing that counts is computed from a constant's present values, so any will do."""
    tensor = constant.data.detach()
    if not TensorType.of(tensor).looks_like(constant.type):
        return _laid_out(None, constant, constant.shape, constant.type.strides or ())
    return strided_copy(tensor) if constant.is_written else tensor


class _StandIn(torch.autograd.Function):
    """Other values in the place of a tensor. Reaching it fires none of that tensor's hooks."""

    @staticmethod
    def forward(ctx: Any, history: Tensor, values: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None


def alias_with_history(tensor: Tensor) -> Tensor:
    """It keeps its history and its shape, whatever is done to the original."""
    return _StandIn.apply(tensor, [tensor]) if tensor.requires_grad else tensor.detach()


class RebuiltGraph:
    def __init__(self, rerun: Rerun, skeleton: Skeleton, remains: Remains) -> None:
        self._segments = skeleton.segments
        self._saved = saved = _SavedTensors(skeleton, remains, rerun.recomputes)
        with on_the_side(), saving(saved.pack, saved.unpack):
            stand_ins = rerun.stand_ins(remains, skeleton.requires_grad)
            saved.starts = {
                port: _start(x) for port, x in enumerate(stand_ins) if torch.is_tensor(x)
            }
            sources = list(map(edge_of, stand_ins))
            results = rerun(stand_ins, remains.kept)
        self._autograd = AutogradGraph(sources, results, (), skeleton.per_weight)

    def backward(
        self,
        segment: int,
        seeds: Mapping[int, Tensor],
        wanted: Collection[int],
        finished: dict[int, Tensor | None],
    ) -> None:
        self._saved.in_use = set(self._segments[segment].slots)
        try:
            self._autograd.backward(segment, seeds, wanted, finished)
        finally:
            self._saved.in_use = None


class _SavedTensors:
    """Eager's backward reads a tensor of the caller's as it is by then, or raises. So does this."""

    def __init__(self, skeleton: Skeleton, remains: Remains, recomputes: bool) -> None:
        self._recomputes, self._results = recomputes, remains.results
        self._skeleton, self._origins, self._saved = skeleton, remains.origins, remains.saved
        self._indices = itertools.count()
        self.starts: dict[int, int] = {}  # By port: where a stand-in lies in its storage.
        self.in_use: set[int] | None = None  # The engine also unpacks for idle nodes of others.

    def pack(self, tensor: Tensor) -> SavedSlot:
        index = next(self._indices)
        if self._recomputes or index in self._skeleton.origins:
            return SavedSlot(index, tensor.detach())
        return SavedSlot(index, self._saved.get(index))

    def unpack(self, slot: SavedSlot) -> Tensor:
        port = self._skeleton.origins.get(slot.index)
        if slot.tensor is None or (port is not None and slot.index not in self._origins):
            raise RuntimeError(FREED)
        if port is None or (self.in_use is not None and slot.index not in self.in_use):
            return slot.tensor
        live, version = self._origins[slot.index]
        if version_of(live) != version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {list(slot.tensor.shape)} is at version "
                f"{version_of(live)}; expected version {version} instead."
            )
        if slot.index in self._skeleton.whole:
            return live.detach()
        if port in self._results and torch.allclose(live, self._results[port], 0, 0, True):
            return with_version_of(live, slot.tensor)
        return _same_view(slot.tensor, live, _start(live) - self.starts.get(port, 0))


def _same_view(view: Tensor, other: Tensor, shift: int) -> Tensor:
    """The like of a view, in the memory of another tensor."""
    offset = (_start(view) + shift) // view.itemsize
    moved = view.data.set_(other.untyped_storage(), offset, view.shape, view.stride())
    return with_version_of(other, moved)


def with_version_of(other: Tensor, tensor: Tensor) -> Tensor:
    result = other.detach()
    result.data = tensor
    return result


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize

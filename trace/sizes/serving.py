"""Running an open graph: one that was loaded or has named sizes, so that no stride is known.

Op by op it is a Python function on torch's kernels, which check their arguments. That function is
traced like any other. So native code gets only the types that a recording has seen.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from eagertrace import ops
from eagertrace.graph.ir.graph import AnyGraph, Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.passes.pipeline import PASSES, Passes, built_in
from eagertrace.graph.runtime.feeding import checked_inputs
from eagertrace.graph.runtime.probing import rehearsal, writes_taken_back
from eagertrace.graph.runtime.python import Run, generate, reraise
from eagertrace.ops import allowlist
from eagertrace.ops.checks import CheckFailed
from eagertrace.ops.private import torch_modes
from eagertrace.ops.private.torch_tensors import storage_id
from eagertrace.ops.registry import Op
from eagertrace.ops.streams import PrivateStreams
from eagertrace.ops.symbolic import active_recorder, is_observed
from eagertrace.tracing.cache import GraphCache
from eagertrace.tracing.record.ignored import ignored
from eagertrace.tracing.record.recorder import Recorder
from eagertrace.tracing.record.recording import finish_or_raise
from eagertrace.tracing.watch.lessons import Lessons
from eagertrace.tracing.watch.named_sizes import Dynamic


class EmptySize(CheckFailed, ValueError):
    """A named size is 0."""


class OpenRunner:
    def __init__(self, graph: Graph, optimized: Graph | None) -> None:
        self.graph, self._inputs = graph, _Inputs(graph)
        passes = Passes(built_in(optimized.lineage.passes) if optimized else PASSES)
        self.cache = GraphCache(_function(graph), graph.name, False, passes, _names(graph), Graph)
        # Native code rounds otherwise, which state would carry on. So only `optimize` asks for it.
        has_state = any(value.is_written for value in graph.constants)
        is_foreign = any(node.op.foreign for node in graph)
        self._stays_plain = is_foreign or (has_state and optimized is None)
        self._is_due = optimized is not None  # To be native from its first call.

    def __call__(self, feed: Mapping[str, Any]) -> Sequence[Any]:
        inputs = self._inputs.prepared(checked_inputs(self.graph, feed))
        with torch_modes.without_autocast():  # The graph holds the casts that autocast made.
            if self._stays_plain or is_observed():
                return self.cache.function(*inputs)
            if self._is_due:
                with writes_taken_back(self.graph, inputs), PrivateStreams():
                    self.cache.record(inputs, {})
                self._is_due = False
            return self.cache.call(inputs, {})


def recorded_at(graph: AnyGraph, inputs: Sequence[Any]) -> tuple[AnyGraph, list[Any]]:
    """An open graph as it would have been recorded on these inputs, and what that graph takes."""
    typed, inputs = type(graph)(graph.name), _Inputs(graph).prepared(list(inputs))
    function = _function(_marking_nodes(graph))
    recorder = Recorder(typed, (function, inputs, {}), Lessons(), guards=False)
    with contextlib.closing(recorder), rehearsal(graph, inputs), torch_modes.without_autocast():
        finish_or_raise(recorder, recorder.run(), "cannot be compiled", standalone=False)
        tensors = [recorder.tape.outside.get(value, value.default) for value in typed.inputs]
        for known, given in zip(graph.inputs, inputs):
            if isinstance(given, Tensor):
                typed.claim(recorder.tape.first_value(given), known.name)
    names = {id(value.data): value.name for value in graph.constants}
    for value in typed.constants:
        typed.claim(value, names.get(id(value.data), value.name))
    typed.modules = {path: calls._replace(results=[]) for path, calls in graph.modules.items()}
    return typed, tensors


def _marking_nodes(graph: Graph) -> Graph:
    """A copy in which each node passes its module and its line on to what is recorded of it."""
    graph, recorded = graph.copy(), 0

    @ignored
    def mark(module: str, source: Any) -> None:
        nonlocal recorded
        nodes = cast(Recorder, active_recorder()).tape.nodes
        for node in nodes[recorded:]:
            node.module, node.source = module, source
        recorded = len(nodes)

    op = Op(mark)
    for node in graph.nodes:
        graph.add(op, op.bind(node.module, node.source), [], before=node.next)
    return graph


def _function(graph: Graph) -> Run:
    """It relies neither on any layout nor on its arguments being good."""
    graph = graph.copy()
    written_later: set[Value] = set()
    for node in reversed(graph.nodes):
        written_later.update(value.root for value in node.written)
        if node.op is ops.view and node.output.root in written_later:
            node.op = _CHECKED_VIEW
        elif node.op is ops.view:  # Nothing could tell a copy from it.
            node.become(ops.reshape, ops.reshape.bind(*node.args.values()))
        if not _is_mask_of_dropout(node):
            node.op = allowlist.guarded(node.op)
    return generate(graph, autograd=True, failed=reraise)


def _view_or_fail(input: Tensor, size: Sequence[int]) -> Tensor:
    try:
        return input.view(size)
    except RuntimeError as error:
        raise CheckFailed(f"a tensor that is written later has no such view: {error}") from None


_CHECKED_VIEW = copy.copy(ops.view)
_CHECKED_VIEW.kernel = _view_or_fail


def _is_mask_of_dropout(node: Node) -> bool:
    """It is filled at once, so nothing of what was in its memory can be seen."""
    is_drawn = node.next.op.overload is torch.ops.aten.bernoulli_.float
    is_empty = node.op.overload is torch.ops.aten.empty_like.default
    return is_empty and is_drawn and [*map(id, node.next.written)] == [*map(id, node.outputs)]


def _names(graph: Graph) -> Dynamic:
    """By the parameters of its function. A size with no name varies on its own."""
    return {
        f"x{position}": {
            dim: size or f"s{position}_{dim}"
            for dim, size in enumerate(value.type.sizes)
            if not isinstance(size, int)
        }
        for position, value in enumerate(graph.inputs)
    }


class _Inputs:
    """Checks the named sizes of a call's inputs, and lays them out as they were recorded."""

    def __init__(self, graph: Graph) -> None:
        self._inputs = graph.inputs
        self._written = [n for n, value in enumerate(graph.inputs) if value.is_written]
        self._state = [value.data for value in graph.constants if value.is_written]
        self._places: dict[str, list[tuple[int, int]]] = {}  # By name: inputs and dimensions.
        self._loose: list[int] = []
        for position, value in enumerate(graph.inputs):
            for dim, name in enumerate(value.type.names):
                if name is not None:
                    self._places.setdefault(name, []).append((position, dim))
            is_checked = any(node.op is ops.check_strides for node in value.uses)
            if not (value.is_number or value.type.has_layout or value.is_written or is_checked):
                self._loose.append(position)

    def prepared(self, inputs: list[Any]) -> tuple[Any, ...]:
        for name, ((first, dim), *others) in self._places.items():
            expected, owner = inputs[first].shape[dim], self._inputs[first].name
            if not expected:
                raise EmptySize(f"{name} is 0 in {owner!r}, but must be at least 1.")
            for position, dim in others:
                if (size := inputs[position].shape[dim]) != expected:
                    other = self._inputs[position].name
                    raise ValueError(f"{name} is {expected} in {owner!r}, but {size} in {other!r}.")
        for position in self._loose:
            if not inputs[position].is_contiguous():
                inputs[position] = self._copied(inputs, position)
        return tuple(inputs)

    def _copied(self, inputs: list[Any], position: int) -> Tensor:
        written = [*(inputs[n] for n in self._written), *self._state]
        if storage_id(inputs[position]) in map(storage_id, written):  # A copy would miss the write.
            name = self._inputs[position].name
            raise CheckFailed(f"{name!r} shares memory that is written, so it must be contiguous.")
        return inputs[position].contiguous()

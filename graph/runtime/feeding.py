"""Checking what a caller feeds to a `Graph`, and running the plan that suits it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eagertrace.eager.data import as_tensor
from eagertrace.graph.autodiff.gradient_flow import gradient_sources
from eagertrace.graph.autodiff.with_gradients import Gradients
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Value
from eagertrace.graph.ir.types import TensorType
from eagertrace.graph.passes.pipeline import built_in
from eagertrace.graph.runtime.plans import Options
from eagertrace.graph.runtime.python import Run, generate, reraise
from eagertrace.graph.runtime.replay import Replay
from eagertrace.graph.variants import Variants
from eagertrace.ops.private import torch_tensors
from eagertrace.ops.symbolic import is_observed

MAX_VARIANTS = 4  # With and without gradients, and with some weights frozen or converted.


class _GuardedReplay(NamedTuple):
    wants_gradients: bool
    fits: Callable[..., bool]  # Tests the metadata of the inputs and constants.
    replay: Replay | None  # None if such tensors have to go op by op.


class Runner:
    """Runs `optimized` where it is valid, and otherwise `graph`, which computes the same."""

    def __init__(self, graph: Graph, optimized: Graph | None = None) -> None:
        self.graph, self.optimized = graph, optimized
        self._constants = [
            value.data for value in graph.constants if isinstance(value.data, Tensor)
        ]
        self._default_dtype = torch.get_default_dtype()
        self._plain: Run | None = None
        self._variants = Variants[_GuardedReplay](MAX_VARIANTS)

    def __call__(self, feed: Mapping[str, Any]) -> tuple[Tensor, ...]:
        inputs = checked_inputs(self.graph, feed)
        replay = self._replay_for(inputs) if self.optimized else None
        if replay is not None:
            outputs = replay.run(*inputs)
            if outputs is not None:
                return outputs
            # It failed and was undone. Op by op, the error has torch's words and the user's line.
        if self._plain is None:
            self._plain = generate(self.graph, autograd=True, failed=reraise)
        return self._plain(*inputs)

    def _replay_for(self, inputs: Sequence[Any]) -> Replay | None:
        tensors = [item for item in inputs if isinstance(item, Tensor)] + self._constants
        if torch.get_default_dtype() is not self._default_dtype or is_observed():
            return None
        wants_gradients = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        variant = self._variants.find(
            lambda each: each.wants_gradients is wants_gradients and each.fits(*tensors)
        )
        if variant is None:
            replay = self._new_replay(inputs, wants_gradients)
            variant = _GuardedReplay(wants_gradients, torch_tensors.metadata_check(tensors), replay)
            self._variants.add(variant)
        return variant.replay

    def _new_replay(self, inputs: Sequence[Any], wants_gradients: bool) -> Replay | None:
        graph = self.graph
        assert self.optimized is not None
        pairs: list[tuple[Value, Any]] = [
            *zip(graph.inputs, inputs),
            *((value, value.data) for value in graph.constants),
        ]
        for value, tensor in pairs:
            if value.type.has_layout and not value.type.looks_like(TensorType.of(tensor)):
                return None  # A weight has another dtype or layout than when the passes ran.
        differentiable = []
        if wants_gradients:
            leaves = {value for value, tensor in pairs if getattr(tensor, "requires_grad", False)}
            if not graph.is_recorded or not leaves.isdisjoint(graph.inputs):
                return None
            differentiable = [
                position
                for position, value in enumerate(graph.outputs)
                if not leaves.isdisjoint(gradient_sources(graph, value))
            ]
        options = Options(built_in(self.optimized.lineage.passes), lambda error: None)
        gradients = Gradients(differentiable) if differentiable else None
        return Replay(graph, options, gradients=gradients)


def checked_inputs(graph: Graph, feed: Mapping[str, Any]) -> list[Any]:
    return [_checked(value, feed) for value in graph.inputs]


def _checked(value: Value, feed: Mapping[str, Any]) -> Any:
    given = feed.get(value.name, value.default)
    if given is None:
        raise ValueError(f"The placeholder {value.name!r} is needed, but has no feed or default.")
    if value.is_number:
        return given if type(given) is int else float(given)
    tensor = given if isinstance(given, Tensor) else as_tensor(given, value.dtype, value.device)
    if not _fits(tensor.shape, value.shape) or value.dtype not in (None, tensor.dtype):
        raise ValueError(
            f"{value.name!r} must be {value.type}, but {TensorType.of(tensor)} was given."
        )
    if value.device not in (None, tensor.device):
        raise ValueError(f"{value.name!r} must be on {value.device}, not on {tensor.device}.")
    if value.type.strides is None or value.type.strides == TensorType.of(tensor).strides:
        return tensor
    return _laid_out(value, tensor)


def _fits(shape: torch.Size, declared: Sequence[int | None] | None) -> bool:
    if declared is None or declared == shape:
        return True
    return len(declared) == len(shape) and all(a in (None, b) for a, b in zip(declared, shape))


def _laid_out(value: Value, tensor: Tensor) -> Tensor:
    """The tensor with the recorded strides, which the recorded views depend on."""
    strides = value.type.strides
    assert strides is not None
    if value.is_written or any(step == 0 and size > 1 for step, size in zip(strides, value.shape)):
        raise ValueError(f"{value.name!r} must have the strides {strides}, not {tensor.stride()}.")
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)

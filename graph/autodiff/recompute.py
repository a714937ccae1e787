"""Gradients for a call that ran without autograd: it is run again if a backward does come."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eagertrace.graph.autodiff.sources import gradient_sources
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.memory import strided_copy
from eagertrace.graph.ir.types import TensorType
from eagertrace.graph.runtime.python import Run, generate, reraise
from eagertrace.ops.private import torch_autograd, torch_layout
from eagertrace.ops.private.torch_tensors import storage_id, version_of


def run_with_autograd(graph: Graph, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The outputs from other inputs and constants, as torch ops that autograd follows."""
    graph = graph.copy()
    graph.inputs, graph.constants = graph.inputs + graph.constants, []
    return generate(graph, autograd=True, failed=reraise)(*tensors)


def wanted_gradients(
    result: Tensor, weights: Sequence[Tensor], gradient: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """A backward pass inside another, which runs only the nodes that eager's would."""
    chosen, create_graph = list(itertools.compress(weights, wanted)), torch.is_grad_enabled()
    found = iter(
        torch.autograd.grad(result, chosen, gradient, create_graph=create_graph, allow_unused=True)
    )
    return [next(found) if is_wanted else None for is_wanted in wanted]


def differentiable_view(weight: Tensor) -> Tensor:
    """Differentiating to it fires none of the weight's hooks, and works if that is now frozen."""
    return weight.view_as(weight) if weight.requires_grad else weight.detach().requires_grad_()


def why_not_one_function(graph: Graph, differentiable: Sequence[int]) -> str | None:
    """Why autograd could not take the call for one function of the weights."""
    if len(differentiable) > 1:
        return "several results have gradients"
    result = graph.outputs[differentiable[0]]
    if result.is_outside or sum(value.root is result.root for value in graph.outputs) > 1:
        return "its result shares memory with another tensor"
    if any(value.device and value.device.type != "cpu" for value in graph.constants):
        return "writes to weights on a GPU cannot be followed"
    if any(value.requires_grad for value in graph.inputs):
        return "an input requires a gradient"
    if any(isinstance(value.data, Tensor) and not value.data.is_leaf for value in graph.constants):
        return "it uses a tensor with a history of its own"
    for node in graph:
        if node.op.foreign:
            return f"the effects of {node.op.name} are unknown"
        if node.op.needs_autograd:
            return f"{node.op.name} needs autograd"
    return None


def why_not_recompute(graph: Graph, differentiable: Sequence[int]) -> str | None:
    if reason := why_not_one_function(graph, differentiable):
        return reason
    if any(node.has_outside_effects for node in graph):
        return "running it twice would repeat its effects"
    return None


class Versions:
    """The versions of many tensors, by their ids. They are read again only if one has moved."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = [tensor for tensor in tensors if not tensor.is_inference()]
        self._seen: tuple[Callable[[], bool], dict[int, int]] = (lambda: False, {})

    def current(self) -> dict[int, int]:
        unchanged, versions = self._seen
        if not unchanged():
            from eagertrace.graph.runtime.bridge import stamp

            if torch_layout.version_fields():
                unchanged = stamp(x for t in self._tensors for x in torch_layout.version_words(t))
            versions = {id(tensor): version_of(tensor) for tensor in self._tensors}
            self._seen = unchanged, versions
        return versions


class _Kept(NamedTuple):
    values: Tensor
    storage: int  # That of the tensor whose values they were.


class Recompute:
    """Runs a fast plan, and gives its one differentiable output a backward that starts afresh."""

    def __init__(
        self, graph: Graph, position: int, fast: Run, give_up: Callable[[str], None]
    ) -> None:
        self.graph, self.position, self.fast, self.give_up = graph, position, fast, give_up
        self.constants = [value.data for value in graph.constants if isinstance(value.data, Tensor)]
        sources = gradient_sources(graph, graph.outputs[position])
        self.leaves = [
            index
            for index, value in enumerate(graph.constants)
            if value in sources and self.constants[index].requires_grad
        ]
        self.weights = [self.constants[index] for index in self.leaves]
        self.versions = Versions(self.constants)

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...] | None:
        kept = {id(t): _Kept(strided_copy(t.detach()), storage_id(t)) for t in self.constants}
        outputs = self.fast(*inputs)
        if outputs is None:
            return None
        call = _DeferredCall(self, inputs, kept, outputs[self.position].detach())
        result = _Deferred.apply(call, _Hub.apply(*self.weights))
        return (*outputs[: self.position], result, *outputs[self.position + 1 :])


class _DeferredCall:
    """What a backward needs to know of one call."""

    def __init__(
        self, plan: Recompute, inputs: Sequence[Tensor], kept: dict[int, _Kept], result: Tensor
    ) -> None:
        self.plan, self.kept, self.result = plan, kept, result
        self.inputs, self.returned = inputs, result.clone()
        self.copies = {id(t): strided_copy(t.detach()) for t in inputs if id(t) not in kept}
        self.versions = {id(t): version_of(t) for t in (*inputs, result) if not t.is_inference()}
        self.constant_versions = plan.versions.current()

    def gradients(self, gradient: Tensor, wanted: list[bool]) -> list[Tensor | None]:
        plan = self.plan
        live = [*self.inputs, *plan.constants]
        then = [self.kept[id(t)].values if id(t) in self.kept else self.copies[id(t)] for t in live]
        saved = _Saved(self, then, live)
        hooks = torch.autograd.graph.saved_tensors_hooks(saved.pack, saved.unpack)
        with torch.inference_mode(False), torch.enable_grad(), hooks:
            positions = [len(self.inputs) + index for index in plan.leaves]
            for position in positions:
                weight = differentiable_view(live[position])
                then[position] = _StandIn.apply(weight, [then[position]])
            result = run_with_autograd(plan.graph, then)[plan.position]
        if self._result_has_changed():
            saved.originals[storage_id(result)] = result.detach(), self.result
        stand_ins = [then[position] for position in positions]
        return wanted_gradients(result, stand_ins, gradient, wanted)

    def _result_has_changed(self) -> bool:
        """If not, the backward needs the result as torch rounds it: `max` looks for its equal."""
        if self.versions.get(id(self.result), 0) != version_of(self.result):
            return True
        return not torch.allclose(self.result, self.returned, 0, 0, equal_nan=True)


class _Saved:
    """Eager's backward reads the tensors that it saved as they are now, and so does a late one."""

    def __init__(self, call: _DeferredCall, copies: list[Tensor], originals: list[Tensor]) -> None:
        self.kept, self.copies = call.kept, copies
        self.versions = call.versions | call.constant_versions
        self.originals = {storage_id(old): (old, new) for old, new in zip(copies, originals)}

    def pack(self, saved: Tensor) -> tuple[Tensor, int, bool]:
        return saved.detach(), version_of(saved), id(saved) in map(id, self.copies)

    def unpack(self, packed: tuple[Tensor, int, bool]) -> Tensor:
        saved, version, is_whole = packed
        _check_version(saved, version)
        if storage_id(saved) not in self.originals:
            return saved
        old, new = self.originals[storage_id(saved)]
        if id(new) in self.versions:
            _check_version(new, self.versions[id(new)])
        if TensorType.of(old) != TensorType.of(new) or saved.dtype != new.dtype:
            return saved
        # After `weight.data = other`, a view that was saved still has the earlier memory.
        if not is_whole and id(new) in self.kept and self.kept[id(new)].storage != storage_id(new):
            return saved
        offset = saved.storage_offset() - old.storage_offset() + new.storage_offset()
        return new.detach().as_strided(saved.shape, saved.stride(), offset)


def _check_version(tensor: Tensor, expected: int) -> None:
    if version_of(tensor) != expected:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an "
            f"inplace operation: a tensor of shape {list(tensor.shape)} is at version "
            f"{version_of(tensor)}; expected version {expected} instead."
        )


class _Hub(torch.autograd.Function):
    """Stands for all the weights, so that a call need not be linked to each of hundreds.

    Calls leave their gradients here, under the number of the backward pass that they belong to.
    """

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.waiting = {}
        ctx.set_materialize_grads(False)
        return torch.empty(0, dtype=torch.float32, device="cpu")

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        nothing = (None,) * len(ctx.needs_input_grad)
        return ctx.waiting.pop(torch_autograd.backward_number(), nothing)


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _DeferredCall, hub: Tensor) -> Tensor:
        ctx.call, ctx.hub = call, hub.grad_fn
        ctx.set_materialize_grads(False)
        # A second backward finds it freed, and raises as eager's does.
        ctx.save_for_backward(_TOKEN)
        return call.result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, None]:
        _ = ctx.saved_tensors
        if gradient is None:
            return None, None
        ctx.call.plan.give_up("a backward has followed one of its calls")
        number = torch_autograd.backward_number()
        found = ctx.call.gradients(gradient, torch_autograd.wanted_inputs(ctx.hub))
        if earlier := ctx.hub.waiting.get(number):
            found = [b if a is None else a if b is None else a + b for a, b in zip(earlier, found)]
        ctx.hub.waiting[number] = tuple(found)
        return None, None


class _StandIn(torch.autograd.Function):
    """Earlier values of a weight, whose gradient goes to the weight."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, values: list[Tensor]) -> Tensor:
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


with torch.inference_mode(False):
    _TOKEN = torch.empty(0, device="cpu")

"""A model in an ordinary training loop: a fast plan for its forward pass, and one for its backward.

To autograd the call is one function of the weights, which saves what eager's ops would have saved.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eagertrace import ops
from eagertrace.graph.autodiff.recompute import (
    differentiable_view,
    run_with_autograd,
    wanted_gradients,
    why_not_one_function,
)
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.memory import strided_copy
from eagertrace.graph.ir.nodes import Value
from eagertrace.graph.ir.types import TensorType
from eagertrace.graph.passes.dead_code import remove_dead_code
from eagertrace.ops.private import torch_autograd, torch_modes, torch_tensors
from eagertrace.ops.private.torch_tensors import storage_id, version_of
from eagertrace.ops.registry import VIEW

_FEWEST_NODES = 4  # Fewer do not repay the call of an autograd function.
_MOST_BYTES = 256 << 20  # A larger model needs the memory that eager frees as it goes.
_MOST_BYTES_A_NODE = 1 << 20  # Wider layers spend their time in products that torch does as well.


class Joint(NamedTuple):
    """A graph and its backward. The last input is a gradient, and the last outputs the weights'."""

    graph: Graph
    backward: set[str]  # The names of its nodes.
    weights: list[Any]


Differentiate = Callable[[Graph, int, Sequence[Tensor]], Joint | str]


def why_not_partition(graph: Graph, differentiable: Sequence[int]) -> str | None:
    if reason := why_not_one_function(graph, differentiable):
        return reason
    made = [value for node in graph if node.op.kind is not VIEW for value in node.outputs]
    values = [*graph.inputs, *graph.constants, *made]
    for value in values:
        is_narrow = value.dtype and value.dtype.is_floating_point and value.dtype.itemsize < 4
        if not value.type.has_layout or value.device.type != "cpu" or is_narrow:
            return "native code does not cover its tensors"
        if value.base is not None:
            return "its tensors share memory other than through plain views"
        if value.node is None and value.is_written and getattr(value.data, "requires_grad", True):
            return "it writes to an argument or a weight"
    for node in graph:
        if node.args.get("generator") or isinstance(node.args.get("expected"), list):
            return f"{node.op.name} depends on more than tensors"
    if len(made) < _FEWEST_NODES:
        return "it is too small to gain from a native backward"
    size = sum(math.prod(value.shape) * value.dtype.itemsize for value in values)
    is_wide = size > _MOST_BYTES_A_NODE * len(made) and not graph.count(ops.conv2d)
    if is_wide or size > _MOST_BYTES:
        return "it is too large to gain from a native backward"
    return None


def split(joint: Joint) -> tuple[Graph, Graph]:
    """The first graph takes the weights last. Its last outputs follow the second's gradient."""
    forward, backward = joint.graph.copy(), joint.graph.copy()
    count = len(forward.outputs) - len(joint.weights)
    backward.outputs = backward.outputs[count:]
    # Views cost nothing, so the second graph makes them again from what they lead back to.
    saved: dict[Value, None] = {}
    for node in reversed(backward.nodes):
        needed = [value for value in node.outputs if value.uses or value.is_output]
        if node.name not in joint.backward and not (needed and node.op.kind is VIEW):
            saved |= dict.fromkeys(needed)
            backward.remove(node)
    *arguments, gradient = backward.inputs
    saved |= dict.fromkeys(v for v in (*arguments, *backward.constants) if v.uses or v.is_output)
    backward.inputs, backward.constants = [gradient, *saved], []
    for value in saved:
        value.node = value.data = value.base = None
    backward.count_writers()

    known = (*forward.inputs, *forward.constants, *(v for node in forward for v in node.outputs))
    twins = {value.name: value for value in known}
    for node in reversed(forward.nodes):
        if node.name in joint.backward:
            forward.remove(node)
    forward.inputs.pop()
    # Weights in training change all the time, so as inputs they have nothing folded from them.
    constants = {id(value.data): value for value in forward.constants}
    for weight in joint.weights:
        forward.inputs.append(constants.pop(id(weight)))
        forward.inputs[-1].data = None
    forward.constants = list(constants.values())
    handed = [twins[value.name] for value in saved]
    forward.outputs = forward.outputs[:count]
    for n, value in enumerate(handed if forward.count(ops.conv2d) else ()):
        is_image = len(value.shape) == 4 and value.type == _laid_out(value, torch.contiguous_format)
        if is_image and not (value.is_outside or value.is_output):
            handed[n] = _in_channels_last(value, backward, 1 + n)
    forward.outputs = [*forward.outputs, *handed]
    remove_dead_code(forward)
    return forward, backward


def _laid_out(value: Value, layout: torch.memory_format) -> TensorType:
    strides = torch.empty(value.shape, device="meta", memory_format=layout).stride()
    return TensorType(value.dtype, value.shape, strides, value.device)


def _in_channels_last(source: Value, backward: Graph, position: int) -> Value:
    """Hand images over as native code keeps them. To it, the two copies are then no work."""
    taken, type = backward.inputs[position], _laid_out(source, torch.channels_last)
    given = backward.add_input(type, f"{taken.name}_saved")
    backward.inputs[position] = backward.inputs.pop()
    call = ops.clone.bind(given, memory_format=torch.contiguous_format)
    backward.replace(
        taken, backward.add(ops.clone, call, [taken.type], before=next(iter(backward))).output
    )
    call = ops.clone.bind(source, memory_format=torch.channels_last)
    return source.graph.add(ops.clone, call, [type]).output


class NativeBackward:
    """Runs the first of two plans, and has autograd run the second."""

    def __init__(
        self,
        graph: Graph,
        position: int,
        weights: Sequence[Tensor],
        plans: Sequence[Any],
        give_up: Callable[[str], None],
    ) -> None:
        self.graph, self.position, self.weights, self.give_up = graph, position, weights, give_up
        self.forward, self.backward = plans
        self.gradient_type = self.backward.graph.inputs[0].type
        self.constants: list[Any] = [value.data for value in graph.constants]
        self.written = [n for n, value in enumerate(graph.constants) if value.is_written]
        self.unwritten = [
            x
            for n, x in enumerate(self.constants)
            if n not in self.written and not x.is_inference()
        ]
        self.draws = any(node.is_random for node in graph)

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...] | None:
        call = _ForwardCall(self, inputs)
        outputs = self.forward.run(*inputs, *self.weights)
        if outputs is None:
            return None
        count, position = len(self.graph.outputs), self.position
        # Detached, a tensor keeps its shape and its memory whatever becomes of the original.
        saved = list(map(Tensor.detach, (outputs[position], *outputs[count:])))
        result = _Joined.apply(call, saved, *self.weights)
        call.result = result.detach(), version_of(result)
        return (*outputs[:position], result, *outputs[position + 1 : count])

    def saved_for(self, wanted: list[bool], slots: Sequence[Any]) -> list[Tensor]:
        """The saved tensors. It raises if one has changed that the wanted weights need, or are."""
        graph = self.backward.graph
        needed = {value.root for value in itertools.compress(graph.outputs, wanted)}
        for node in reversed(graph.nodes):
            if any(value.root in needed for value in (*node.outputs, *node.written)):
                needed.update(value.root for value in node.inputs)
        own = set(map(storage_id, itertools.compress(self.weights, wanted)))
        return [
            slot.unpack() if value in needed or storage_id(slot.data) in own else slot.data
            for value, slot in zip(graph.inputs[1:], slots)
        ]


class _ForwardCall:
    """What it takes to run one call again, for a gradient that has to be differentiable."""

    def __init__(self, plan: NativeBackward, inputs: Sequence[Tensor]) -> None:
        self.plan, self.inputs = plan, inputs
        self.stream = torch.get_rng_state() if plan.draws else None
        self.before = {n: strided_copy(plan.constants[n]) for n in plan.written}
        self.versioned = [*(x for x in inputs if not x.is_inference()), *plan.unwritten]
        self.versions = list(map(version_of, self.versioned))
        self.result: tuple[Tensor, int] | None = None  # With its version.

    def release(self) -> None:
        """A loss that is kept after its backward holds on to no tensors in eager either."""
        self.inputs, self.versioned, self.before = (), [], {}
        self.result = self.stream = None

    def gradients(self, gradient: Tensor, wanted: list[bool]) -> list[Tensor | None]:
        plan = self.plan
        if self.result is None:
            raise RuntimeError("Trying to backward through the graph a second time.")
        if self.versions != list(map(version_of, self.versioned)):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: an argument or a weight of a traced call has changed since."
            )
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
            if self.stream is not None:
                torch.set_rng_state(self.stream)
            views = {id(weight): differentiable_view(weight) for weight in plan.weights}
            constants = [
                strided_copy(self.before[n]) if n in self.before else views.get(id(x), x)
                for n, x in enumerate(plan.constants)
            ]
            result = run_with_autograd(plan.graph, [*self.inputs, *constants])[plan.position]
        earlier, version = self.result
        error = (result.detach() - earlier).nan_to_num(0, 0, 0).norm()
        if version_of(earlier) == version and error > 1e-3 * earlier.nan_to_num(0, 0, 0).norm():
            raise RuntimeError(
                "This gradient needs a traced call's weights and arguments as they were, "
                "but one has since been changed through .data. Change it after the backward."
            )
        return wanted_gradients(result, list(views.values()), gradient, wanted)


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    cls, *_, dispatch_keys = torch_tensors.tensor_metadata(tensor)
    return cls, dispatch_keys


with torch.inference_mode(False):
    _PLAIN = _kind(torch.empty(0, device="cpu"))


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _ForwardCall, saved: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(*saved[1:])
        ctx.set_materialize_grads(False)
        return saved[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        plan = ctx.call.plan
        try:
            saved = ctx.saved_tensors
        except RuntimeError:  # What has changed may matter only to gradients that nobody asked for.
            saved = plan.saved_for(
                torch_autograd.wanted_inputs(ctx), torch_autograd.saved_slots(ctx)
            )
        if gradient is None:
            return (None,) * (2 + len(plan.weights))
        if torch.is_grad_enabled() or _kind(gradient) != _PLAIN or torch_modes.is_transformed():
            plan.give_up("its gradient has been differentiated or transformed")
            return None, None, *ctx.call.gradients(gradient, torch_autograd.wanted_inputs(ctx))
        if not torch_autograd.backward_keeps_graph():
            ctx.call.release()
        type = plan.gradient_type
        if gradient.stride() != type.strides:
            dense = torch_tensors.empty_on_cpu(type.shape, type.strides, type.dtype)
            gradient = dense.copy_(gradient)
        return None, None, *plan.backward.run(gradient, *saved)

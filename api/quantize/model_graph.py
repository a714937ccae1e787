"""A model's graph, made ready to be rewritten."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from eagertrace import ops
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.types import TensorType
from eagertrace.graph.passes.dead_code import remove_dead_code
from eagertrace.graph.passes.in_place import make_pure
from eagertrace.ops.containers import tensors_in
from eagertrace.ops.private import torch_modes
from eagertrace.ops.registry import POINTWISE, VIEW, Args, Op
from eagertrace.ops.settings import SharedSetting
from eagertrace.ops.streams import PrivateStreams
from eagertrace.ops.symbolic import active_recorder
from eagertrace.quantize.model_calls import ModelCall
from eagertrace.quantize.python_state import (
    effect_of,
    has_backward_hooks,
    put_back_derived_weights,
    state_of,
)
from eagertrace.tracing import flags
from eagertrace.tracing.decorator import capture
from eagertrace.tracing.graph import Graph
from eagertrace.tracing.record.recorder import Recorder
from eagertrace.tracing.record.recording import finish_or_raise
from eagertrace.tracing.record.rollback import Rollback
from eagertrace.tracing.watch.footprint import Footprint, footprint_of
from eagertrace.tracing.watch.lessons import Lessons
from eagertrace.tracing.watch.listener import Obstacle

_T = TypeVar("_T")
# The fast path of torch's attention layers hides their matrix products in one op.
_FAST_PATH = SharedSetting(
    torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled
)


class ModelRecording(NamedTuple):
    graph: Graph
    state: dict[Value, str]  # The constants that are the model's tensors, with their names.


class ModelRun(NamedTuple):
    """A call of the model itself, whose writes to tensors and whose draws were taken back."""

    recording: ModelRecording
    footprint: Footprint
    effect: Obstacle | None
    hooked: list[Tensor | None]  # The graph's outputs in float, if hooks wait for their gradients.


def copy_of(model: nn.Module, shared: Iterable[Tensor] = ()) -> nn.Module:
    memo: dict[int, Any] = {id(tensor): tensor for tensor in shared}
    for module in model.modules():
        # Results that a module keeps, as `weight_norm` does, cannot be copied with their history.
        kept = (x for x in vars(module).values() if isinstance(x, Tensor) and not x.is_leaf)
        memo |= {id(x): x.detach().clone() for x in kept}
    return copy.deepcopy(model, memo)


def unrecorded(work: Callable[[], _T]) -> _T:
    """Do work that a traced function around us is not to record. It watches only its thread."""
    if active_recorder() is None:
        return work()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def record(model: nn.Module, call: ModelCall, dynamic: Any = None) -> ModelRecording:
    """Record a copy of the model without gradients, which leaves no mark on it."""
    with _recording(gradients=False):
        twin, call = copy_of(model, model.parameters()), call.copied()
        state = state_of(twin)
        with PrivateStreams():
            graph = capture(twin, *call.args, dynamic=dynamic, **call.kwargs)
    for name, tensor in (*twin.named_parameters(), *twin.named_buffers()):
        if tensor is not state.get(name):
            raise ValueError(
                f"The model assigns a new tensor to {name} in each call, which its graph would "
                "not do. Update it in place, with copy_()."
            )
    return _made_ready(graph, call, state)


def run(model: nn.Module, call: ModelCall, *, gradients: bool) -> ModelRun:
    """Record a true call. Its Python has its effects, except those that the graph has."""
    graph, state = Graph(type(model).__name__), state_of(model)
    with _recording(gradients), flags.EXPORTING.held(True):
        call = call.copied()
        recorder = Recorder(graph, (model, *call), Lessons(), guards=False)
        rollback = Rollback(recorder.tape)
        try:
            with rollback:
                result = recorder.run()
            footprint = put_back_derived_weights(model, footprint_of(recorder.watch))
            hooked = tensors_in(result) if has_backward_hooks(footprint) else []
            by_value = {recorder.tape.find(x): x for x in hooked if x.requires_grad}
            finish_or_raise(recorder, result, "cannot be captured", standalone=True)
        finally:
            rollback.go_back()
    outputs = [by_value.get(value) for value in graph.outputs if by_value]
    return ModelRun(_made_ready(graph, call, state), footprint, effect_of(footprint), outputs)


@contextlib.contextmanager
def _recording(gradients: bool) -> Iterator[None]:
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(gradients),
        torch_modes.without_autocast(),
        _FAST_PATH.held(False),
    ):
        yield


def _made_ready(graph: Graph, call: ModelCall, state: dict[str, Tensor]) -> ModelRecording:
    # Its first call compiles, which a traced function could not replay.
    graph.interface.feed(*call)
    make_pure(graph, _pure_call)
    for node in graph:
        if node.op in (ops.mm, ops.addmm):
            _rewrite_as_linear(graph, node)
    remove_dead_code(graph)
    names = {id(tensor): name for name, tensor in state.items()}
    own = {value: names[id(value.data)] for value in graph.constants if id(value.data) in names}
    return ModelRecording(graph, own)


def _pure_call(node: Node) -> tuple[Op, Args] | None:
    """For a write to the whole of a tensor, as in `out += shortcut`. Strides need not be kept."""
    (target,) = node.written
    whole = target
    while whole.node is not None and _is_all_of_its_input(whole.node):
        whole = whole.node.inputs[0]
    call = node.functional()
    if call is None or call[0].kind is not POINTWISE or whole.base is not None:
        return None
    # A write without gradients leaves those of its target alone, and a new value would not.
    same_mode = whole.node is not None and whole.node.grad_enabled is node.grad_enabled
    return call if same_mode and all(v.dtype is target.dtype for v in node.inputs) else None


def _is_all_of_its_input(node: Node) -> bool:
    """Whether it is a view that reshapes, or that only reorders, adds or drops dimensions."""
    if node.op.kind is not VIEW or node.op.overload is not None or len(node.outputs) > 1:
        return False
    old, new = (
        collections.Counter(size for size in value.type.sizes if size != 1)
        for value in (node.inputs[0], node.output)
    )
    return node.op is ops.view or (old == new and None not in old)


def _rewrite_as_linear(graph: Graph, node: Node) -> None:
    """Call `x @ weight + bias` the linear layer that it is."""
    args, matrix = node.args, node.args["mat2"]
    x, bias = (args["mat1"], args["input"]) if node.op is ops.addmm else (args["input"], None)
    is_plain = args.get("alpha", 1) == args.get("beta", 1) == 1
    if (
        is_plain
        and matrix.root.data is not None
        and (bias is None or bias.shape == matrix.shape[1:])
    ):
        type = TensorType(matrix.dtype, matrix.shape[::-1], device=matrix.device)
        weight = graph.add(ops.t, ops.t.bind(matrix), [type], before=node).output
        weight.base = matrix.root
        node.become(ops.linear, ops.linear.bind(x, weight, bias))

"""A model's graph, made ready to be rewritten. Recording it leaves no mark on anything."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import copy
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from eagertrace import ops
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.types import TensorType
from eagertrace.graph.passes.dead_code import remove_dead_code
from eagertrace.graph.passes.in_place import make_pure
from eagertrace.ops.private import torch_modes
from eagertrace.ops.registry import POINTWISE, VIEW, Args, Op
from eagertrace.ops.settings import SharedSetting
from eagertrace.ops.symbolic import active_recorder
from eagertrace.quantize.calls import ModelCall
from eagertrace.quantize.python_state import state_of, unrepeatable
from eagertrace.tracing.decorator import capture
from eagertrace.tracing.graph import Graph
from eagertrace.tracing.watch.listener import Obstacle

_T = TypeVar("_T")
# The fast path of torch's attention layers hides their matrix products in one op.
_FAST_PATH = SharedSetting(
    torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled
)


class ModelRecording(NamedTuple):
    graph: Graph
    state: dict[Value, str]  # The constants that are the model's tensors, with their names.
    lost: Obstacle | None  # What the model's Python does besides, if that was looked for.


def copy_of(model: nn.Module, shares_parameters: bool = False) -> nn.Module:
    memo: dict[int, Any] = {id(p): p for p in model.parameters() if shares_parameters}
    for module in model.modules():
        # Results that a module keeps, as `weight_norm` does, cannot be copied with their history.
        kept = (x for x in vars(module).values() if isinstance(x, Tensor) and not x.is_leaf)
        memo |= {id(x): x.detach().clone() for x in kept}
    return copy.deepcopy(model, memo)


def aside(work: Callable[[], _T]) -> _T:
    """Do work that a traced function around us is not to record. It watches only its thread."""
    if active_recorder() is None:
        return work()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def record(
    model: nn.Module, call: ModelCall, *, gradients: bool, dynamic: Any = None, checks: bool = False
) -> ModelRecording:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(gradients))
        stack.enter_context(torch_modes.without_autocast())
        twin, given, call = copy_of(model, shares_parameters=True), call, call.copied()
        state = state_of(twin)
        devices = {x.device for x in state.values() if not x.is_cpu}
        stack.enter_context(torch.random.fork_rng(list(devices)))
        stack.callback(_FAST_PATH.release, twin)
        _FAST_PATH.hold(twin, False)
        graph = capture(twin, *call.args, dynamic=dynamic, **call.kwargs)
        # Only a second call tells effects from the filling of caches.
        lost = unrepeatable(twin, *given.copied()) if checks else None
    for name, tensor in (*twin.named_parameters(), *twin.named_buffers()):
        if tensor is not state.get(name):
            raise ValueError(
                f"The model assigns a new tensor to {name} in each call, which its graph would "
                "not do. Update it in place, with copy_()."
            )
    graph.interface.feed(
        *call
    )  # Its first call compiles, which a traced function could not replay.
    make_pure(graph, _pure_call)
    for node in graph:
        if node.op in (ops.mm, ops.addmm):
            _spell_as_linear(graph, node)
    remove_dead_code(graph)
    names = {id(tensor): name for name, tensor in state.items()}
    own = {value: names[id(value.data)] for value in graph.constants if id(value.data) in names}
    return ModelRecording(graph, own, lost)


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


def _spell_as_linear(graph: Graph, node: Node) -> None:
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

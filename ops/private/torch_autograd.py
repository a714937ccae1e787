"""Autograd's nodes and the running backward pass, by torch's private names."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from eagertrace.ops.private.torch_catalog import FunctionBase

_C: Any = torch._C
_ACCUMULATOR, _WRITE_TO_A_VIEW = _C._functions.AccumulateGrad, _C._functions.CopySlices
_UNSAFE_VIEW = torch.ops.aten._unsafe_view.default._op
_FIRST = 2**64 - 1  # The sequence number of an accumulator.

backward_keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
backward_number: Callable[[], int] = _C._current_graph_task_id  # Of the running pass, or -1.
# False within `autograd.grad`, and within a `backward` that was given `inputs`.
wants_all_gradients: Callable[[], bool] = torch.autograd._is_checkpoint_valid
sequence_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")
# The pack and the unpack hook that autograd now saves through, or None.
saving_hooks: Any = functools.partial(_C._autograd._top_saved_tensors_default_hooks, False)
LEAF_STATE = ("grad", "is_leaf", "_backward_hooks", "_post_accumulate_grad_hooks")


def have_hooks(tensors: Any) -> bool:
    """Whether Python is to be called when a gradient reaches any of them."""
    for tensor in tensors:  # noqa: SIM110 - a generator would double the cost.
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            return True
    return False


def wanted_inputs(node: Any) -> list[bool]:
    """For each input of an autograd node, whether the running backward pass needs its gradient."""

    def is_wanted(following: Any) -> bool:
        try:
            return following is not None and _C._will_engine_execute_node(following)
        except RuntimeError:  # That is its answer for a leaf that `autograd.grad` asks for.
            return True

    return [is_wanted(following) for following, _ in node.next_functions]


def will_accumulate(node: Any) -> bool:
    """Whether the running backward pass has this node add to the `.grad` of a leaf."""
    try:
        return isinstance(node, _ACCUMULATOR) and _C._will_engine_execute_node(node)
    except RuntimeError:
        return False


def accumulate_in_order(node: Any) -> None:
    """Have the leaves among a node's inputs get their gradients from the first to the last."""
    for position, (following, _) in enumerate(node.next_functions):
        if isinstance(following, _ACCUMULATOR):
            following._set_sequence_nr(_FIRST - position)


def run_backward(starts: Sequence[Any], seeds: Sequence[Tensor], ends: Sequence[Any]) -> None:
    """Run and keep the nodes between these edges. `autograd.grad` would import SymPy for that."""
    roots, inputs = (tuple(GradientEdge(*edge) for edge in edges) for edges in (starts, ends))
    torch.autograd.Variable._execution_engine.run_backward(
        roots, tuple(seeds), True, torch.is_grad_enabled(), inputs, True, accumulate_grad=False
    )


def plain_apply(function: type) -> Callable[..., Any]:
    """The `apply` of an autograd function, less its loop in Python that serves `torch.func`."""
    return vars(FunctionBase)["apply"].__get__(None, function)


def with_node_of_its_own(tensor: Tensor) -> Tensor:
    """The same memory behind a node that passes gradients on. It is no view, and counts anew."""
    result = _UNSAFE_VIEW(tensor, tensor.shape)
    if result.stride() != tensor.stride():  # Those of a dimension of size 1.
        result.data = tensor
    return result


def with_named_node(values: Tensor, name: str) -> Tensor:
    """A tensor that prints with `grad_fn=<name>`, and is of no other use."""
    with torch.enable_grad():
        return _function_with_node(name).apply(
            torch.empty(0, device="cpu", requires_grad=True), [values]
        )


@functools.cache
def _function_with_node(name: str) -> Any:
    class Named(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, anchor: Tensor, values: list[Tensor]) -> Tensor:
            return values[0].detach()

    Named._backward_cls.__name__ = name
    return Named


def gradient_type(node: Any, position: int) -> tuple[Sequence[int], torch.dtype]:
    """The shape and the dtype of a gradient that a node takes."""
    metadata = node._input_metadata[position]
    return metadata.shape, metadata.dtype


def packed_by(node: Any) -> list[Any]:
    """What a node has saved: tensors, or what a hook has made of them."""
    return [data for slot in _raw_slots(node) if (data := slot.data) is not None]


def _raw_slots(node: Any) -> list[Any]:
    saved = [getattr(node, name) for name in _raw_names(node.__class__)]
    return [slot for each in saved for slot in (each if type(each) is tuple else [each])]


def hides_its_slots(node: Any) -> bool:
    return isinstance(node, _WRITE_TO_A_VIEW)


def runs_only_once(node: Any) -> bool:
    """Whether a backward that does not keep the graph leaves the node unable to run again."""
    return hides_its_slots(node) or bool(packed_by(node))


def saved(node: Any, name: str) -> Any:
    """An argument or a result that one of torch's own nodes has kept."""
    value = getattr(node, f"_saved_{name}")
    return value - 2**64 if type(value) is int and value >= 2**63 else value  # It comes unsigned.


def is_complex(node: Any) -> bool:
    """Whether a result of the node's forward op was."""
    return any(each.dtype.is_complex for each in node._input_metadata)


def is_freed(node: Any) -> bool:
    """Whether a backward has released the tensors that an autograd node had saved."""
    return "second time" in _unpacking_error(node)


def is_overwritten(node: Any) -> bool:
    """Whether a tensor that an autograd node has saved was changed in place since."""
    return "modified by an inplace" in _unpacking_error(node)


def _unpacking_error(node: Any) -> str:
    try:
        if any(slot.unpack_hook is not None for slot in _raw_slots(node)):
            return ""  # Torch checks nothing then, and a checkpoint's hook would run its function.
        for name in _saved_names(node.__class__):
            getattr(node, name)
    except RuntimeError as error:
        return str(error)
    return ""


@functools.cache
def _raw_names(cls: type) -> list[str]:
    return [name for name in dir(cls) if name.startswith("_raw_saved_")]


@functools.cache
def _saved_names(cls: type) -> list[str]:
    names = [name.removeprefix("_raw") for name in _raw_names(cls)]
    return [
        "saved_tensors" if name == "_saved_tensors" and issubclass(cls, FunctionBase) else name
        for name in names
    ]

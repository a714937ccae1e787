"""Autograd's nodes and the running backward pass, by torch's private names."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from eagertrace.ops.private.torch_catalog import FunctionBase

_C: Any = torch._C

backward_keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
LEAF_STATE = ("grad", "is_leaf", "_backward_hooks", "_post_accumulate_grad_hooks")


def backward_number() -> int:
    """Tells the backward pass that is running from all others."""
    return torch._C._current_graph_task_id()


def have_hooks(tensors: Any) -> bool:
    """Whether Python is to be called when a gradient reaches any of them."""
    return any(x._backward_hooks or x._post_accumulate_grad_hooks for x in tensors)


def wanted_inputs(node: Any) -> list[bool]:
    """For each input of an autograd node, whether the running backward pass needs its gradient."""

    def is_wanted(following: Any) -> bool:
        try:
            return following is not None and _C._will_engine_execute_node(following)
        except RuntimeError:  # That is its answer for a leaf that `autograd.grad` asks for.
            return True

    return [is_wanted(following) for following, _ in node.next_functions]


def saved_slots(context: Any) -> Any:
    """What an autograd function saved. `unpack()` checks a slot's version, and `data` does not."""
    return context._raw_saved_tensors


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
        for name in _saved_names(node.__class__):
            getattr(node, name)
    except RuntimeError as error:
        return str(error)
    return ""


@functools.cache
def _saved_names(cls: type) -> list[str]:
    names = [name.removeprefix("_raw") for name in dir(cls) if name.startswith("_raw_saved_")]
    return [
        "saved_tensors" if name == "_saved_tensors" and issubclass(cls, FunctionBase) else name
        for name in names
    ]

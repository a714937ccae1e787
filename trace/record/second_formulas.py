"""The gradients for which torch has a second formula, which it uses under any dispatch mode.

That formula spreads a NaN over all elements, or gives other strides. So such a node of autograd is
recorded as one op, which runs the forward and the backward again with no mode.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from eagertrace.ops import autocast
from eagertrace.ops.private import torch_autograd, torch_modes
from eagertrace.ops.registry import Op
from eagertrace.tracing.record.tape import Tape, Unrecordable
from eagertrace.tracing.watch.listener import After

# By the name of the node: the forward function, and the names under which it saves its arguments.
_FORWARDS: dict[str, tuple[Callable[..., Tensor], str]] = {
    "MaxBackward1": (torch.max, "self"),
    "MinBackward1": (torch.min, "self"),
    "MedianBackward0": (torch.median, "self"),
    "NanmedianBackward0": (torch.nanmedian, "self"),
    "ProdBackward0": (torch.prod, "self"),
    "ProdBackward1": (torch.prod, "self dim keepdim"),
    "MaskedSelectBackward0": (torch.masked_select, "self mask"),
    "OrmqrBackward0": (torch.ormqr, "self input2 input3 left transpose"),
    "LinalgHouseholderProductBackward0": (torch.linalg.householder_product, "input tau"),
}
_CHECK_PHASES = ("LinalgEighBackward0", "LinalgSvdBackward0")  # Of complex vectors, with no mode.
_OUTSIDE = "Torch has another formula for that while ops are recorded. Call backward outside."


class Pausable(Protocol):
    """The recorder."""

    tape: Tape
    paused: int

    def attempt(self, work: Callable[..., Any], *args: Any) -> Any: ...


def plain_gradient(
    node: str, grad: Tensor, arguments: Sequence[Any], wanted: Sequence[bool]
) -> tuple[Tensor, ...]:
    """The gradients of the wanted ones among a function's first arguments."""
    with torch.inference_mode(False):  # That turns autograd on.
        arguments = [x.detach() if isinstance(x, Tensor) else x for x in arguments]
        leaves = [x.requires_grad_() for x, is_wanted in zip(arguments, wanted) if is_wanted]
        with torch_modes.without_autocast():
            result = _FORWARDS[node][0](*arguments)
        return torch.autograd.grad(result, leaves, grad)


PLAIN_GRADIENT = Op(plain_gradient, may_raise=True)


class SecondFormulas:
    """Hooks on such nodes."""

    def __init__(self, recorder: Pausable) -> None:
        self._recorder, self._is_inside = recorder, False
        self._handles: list[Any] = []
        self._saved: list[Any] = []

    def follow(self, nodes: Iterable[Any], create_graph: bool) -> After:
        """For a backward pass that is about to start."""
        for node in [node for node in nodes if _has_second_formula(node, create_graph)]:
            self._handles.append(node.register_prehook(functools.partial(self._starts, node)))
            self._handles.append(node.register_hook(functools.partial(self._ends, node)))
        return self._backward_ends

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _backward_ends(self, _: Any) -> None:
        self.remove()
        if self._is_inside:
            self._recorder.paused -= 1
            self._recorder.attempt(_refuse)

    def _starts(self, node: Any, _: Any) -> None:
        self._saved = _saved(node)  # Unpacking may take an op, which has to be recorded.
        self._is_inside = True
        self._recorder.paused += 1

    def _ends(self, node: Any, found: Sequence[Any], given: Sequence[Any]) -> Any:
        if given[0] is not None and any(x is not None for x in found):
            args = PLAIN_GRADIENT.bind(node.name(), given[0], self._saved, _are_given(found))
            with torch_modes.without_modes():
                results = PLAIN_GRADIENT.run(args)
        else:
            args, results = {}, ()
        self._is_inside, self._saved = False, []
        self._recorder.paused -= 1
        if not results:
            return None
        self._recorder.attempt(self._record, args, results)
        rest = iter(results)
        return tuple(None if x is None else next(rest) for x in found)

    def _record(self, args: dict[str, Any], results: Sequence[Tensor]) -> None:
        tape, state = self._recorder.tape, autocast.current()
        op = autocast.under_autocast(PLAIN_GRADIENT, state) if state else PLAIN_GRADIENT
        tape.call(op, args, tape.values(args), results)


HOOKS = SecondFormulas._starts.__code__, SecondFormulas._ends.__code__  # Not the call's own Python.


def _refuse() -> None:
    raise Unrecordable("it carries on after a backward has raised", "Let it raise.")


def _are_given(tensors: Sequence[Tensor | None]) -> list[bool]:
    return [tensor is not None for tensor in tensors]


def _saved(node: Any) -> list[Any]:
    return [torch_autograd.saved(node, name) for name in _FORWARDS[node.name()][1].split()]


def _has_second_formula(node: Any, create_graph: bool) -> bool:
    """Raises `Unrecordable` for those that one op cannot stand for."""
    name = node.name()
    if name == "LinalgEigBackward0" or (name in _CHECK_PHASES and torch_autograd.is_complex(node)):
        raise Unrecordable("it runs a backward through complex eigenvectors", _OUTSIDE)
    if (
        name not in _FORWARDS
        or torch_autograd.is_freed(node)
        or torch_autograd.is_overwritten(node)
    ):
        return False
    if create_graph:
        raise Unrecordable(f"it runs {name} with create_graph=True", _OUTSIDE)
    if name.startswith("Prod"):
        x = torch_autograd.saved(node, "self")
        # Otherwise the strides of the gradient depend on whether an element is zero.
        if not x.is_contiguous() or x.dtype is not torch_autograd.saved(node, "result").dtype:
            raise Unrecordable("it runs a backward through a strided or casting prod", _OUTSIDE)
    return True

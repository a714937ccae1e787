"""Tensors derived from weights (folded, packed): shared between graphs, and never stale."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from eagertrace.graph.ir.nodes import Value, exact_key
from eagertrace.graph.ir.types import TensorType
from eagertrace.graph.weights.barrier import LOCK, Watched, WatchList, can_watch, watch
from eagertrace.ops.private import torch_private
from eagertrace.ops.registry import Op, map_leaves

MAX_DEPTH = 40  # Of derivations from derivations; keeps their evaluation's recursion shallow.

_shared: weakref.WeakValueDictionary[Hashable, Derived] = weakref.WeakValueDictionary()


class Derived:
    """The recipe for a tensor, and its result if a plan asked for it. Make one with `derive`.

    The steps on the way are not kept, so a weight that is folded and then packed costs one copy.
    """

    def __init__(self, function: Callable[..., Tensor], args: tuple[Any, ...]) -> None:
        self.function, self.args = function, args
        self.sources: dict[Watched, None] = {}
        self.depth = 1
        for arg in _flatten(args):
            if isinstance(arg, Derived):
                self.sources |= arg.sources
                self.depth = max(self.depth, arg.depth + 1)
            elif isinstance(arg, Tensor):
                self.sources[watch(arg)] = None
        self._result: Tensor | None = None
        self._generations: list[int] | None = None

    def current(self) -> Tensor:
        """The result for the sources as they were at their last refresh."""
        generations = [source.generation for source in self.sources]
        if self._result is None or generations != self._generations:
            self._result = None  # Frees the old one first.
            self._result = self.evaluate()
            self._generations = generations
        return self._result

    def evaluate(self) -> Tensor:
        """Compute it from the sources as they are now, and keep nothing."""
        with torch.inference_mode(False), torch.no_grad(), torch_private.without_autocast():
            return self._compute({})

    def _compute(self, steps: dict[Derived, Tensor]) -> Tensor:
        def resolve(arg: Any) -> Any:
            if type(arg) in (list, tuple):
                return type(arg)(map(resolve, arg))
            if isinstance(arg, Derived):
                return steps[arg] if arg in steps else steps.setdefault(arg, arg._compute(steps))
            return arg.detach() if isinstance(arg, Tensor) else arg

        return self.function(*resolve(self.args))


def derive(function: Callable[..., Tensor], *args: Any) -> Derived:
    """The recipe `function(*args)`. Tensors and recipes among the arguments are followed.

    Equal recipes are one object. `function` counts by identity, so pass no fresh closure.
    """
    with LOCK:
        # `weight.data = weight.data.T` changes no byte, so the layout is part of the recipe.
        layouts = tuple(TensorType.of(arg) for arg in _flatten(args) if isinstance(arg, Tensor))
        key = (function, exact_key(args), layouts, torch.get_default_dtype())
        if (derived := _shared.get(key)) is None:
            derived = _shared[key] = Derived(function, args)
        return derived


def recipe(value: Value) -> Tensor | Derived | None:
    """How to have a value ahead of the call, if it is a constant or a view of one; else None."""
    if value.is_written or not value.is_outside or value.root.data is None or value.root.volatile:
        return None
    views: list[Value] = []
    while value.node is not None:
        if len(value.node.inputs) > 1 or len(views) > MAX_DEPTH:
            return None
        views.append(value)
        value = value.node.inputs[0]
    found = value.data
    if found is None or (isinstance(found, Tensor) and not can_watch(found)):
        return None
    for view in reversed(views):
        found = derive_output(view, {view.node.inputs[0]: found})  # type: ignore[union-attr]
    return found


def derive_output(value: Value, recipes: dict[Value, Any]) -> Derived:
    """The recipe for a node's output, from those for its inputs."""
    node = value.node
    assert node is not None
    args = map_leaves(lambda leaf: recipes[leaf] if type(leaf) is Value else leaf, node.args)
    index = node.outputs.index(value) if node.unpacks else None
    return derive(_call_op, node.op, index, *args.values())


def _call_op(op: Op, index: int | None, *args: Any) -> Tensor:
    result = op.run(dict(zip(op.defaults, args)))
    return result if index is None else result[index]


def _flatten(items: Sequence[Any]) -> list[Any]:
    return [
        x for item in items for x in (_flatten(item) if type(item) in (list, tuple) else [item])
    ]


class Constants:
    """The tensors behind a plan's constants."""

    def __init__(self, data: Sequence[Tensor | Derived], on_restless: Callable[[], None]) -> None:
        self._data, self._on_restless = data, on_restless
        sources = {s: None for item in data if isinstance(item, Derived) for s in item.sources}
        self.watched = WatchList(list(sources))
        self._tensors: list[Tensor] | None = None

    def current(self) -> list[Tensor]:
        """The same list for as long as no source has changed."""
        tensors = self._tensors
        if tensors is not None and self.watched.unchanged():
            return tensors
        with LOCK:
            if self.watched.refresh() or self._tensors is None:
                self._tensors = tensors = None
                self._tensors = [x.current() if isinstance(x, Derived) else x for x in self._data]
            if self.watched.is_restless:
                self._on_restless()
            return self._tensors

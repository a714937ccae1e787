"""Recipes for tensors that depend on constants alone: shared between graphs, and never stale."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eagertrace.graph.ir.nodes import Node, Value, exact_key
from eagertrace.graph.ir.types import TensorType
from eagertrace.graph.weights.snapshots import Snapshot, SnapshotCheck, can_follow, snapshot
from eagertrace.ops.containers import flatten
from eagertrace.ops.private import torch_modes
from eagertrace.ops.registry import Op, map_leaves

MAX_DEPTH = 40  # Of derivations from derivations; keeps their evaluation's recursion shallow.

_shared: weakref.WeakValueDictionary[Hashable, Derived] = weakref.WeakValueDictionary()


class _Current(NamedTuple):
    """A result together with what it was made from, so that threads need no lock to swap it."""

    result: Tensor
    snapshots: list[Snapshot]
    check: SnapshotCheck


class Derived:
    """The recipe for a tensor. Make one with `derive`.

    Its result is kept only if all its sources are cheap to check. The steps on the way never are.
    """

    def __init__(self, function: Callable[..., Tensor], args: tuple[Any, ...]) -> None:
        self.function, self.args = function, args
        self.sources: dict[int, Tensor] = {}  # By their ids.
        self.depth = 1
        for arg in flatten(args):
            if isinstance(arg, Derived):
                self.sources |= arg.sources
                self.depth = max(self.depth, arg.depth + 1)
            elif isinstance(arg, Tensor):
                self.sources[id(arg)] = arg
        self.is_kept = all(map(can_follow, self.sources.values()))
        self._kept: _Current | None = None

    def current(self) -> Tensor:
        """The result for the sources as they are now."""
        return self.refreshed().result if self.is_kept else self.evaluate()

    def refreshed(self) -> _Current:
        kept = self._kept
        if kept is None or not kept.check.holds():
            with torch.inference_mode(False):
                snapshots = [snapshot(source) for source in self.sources.values()]
            result = self._from({id(each.source): each.values for each in snapshots})
            kept = self._kept = _Current(result, snapshots, SnapshotCheck(snapshots))
        return kept

    def evaluate(self) -> Tensor:
        """Compute it from the sources as they are now, and keep nothing."""
        return self._from({key: source.detach() for key, source in self.sources.items()})

    def _from(self, sources: dict[int, Tensor]) -> Tensor:
        with torch.inference_mode(False), torch.no_grad(), torch_modes.without_autocast():
            return _resolve(self, sources)


def _resolve(arg: Any, known: dict[int, Tensor]) -> Any:
    if type(arg) in (list, tuple):
        return type(arg)(_resolve(each, known) for each in arg)
    if isinstance(arg, Derived) and id(arg) not in known:
        known[id(arg)] = arg.function(*_resolve(arg.args, known))
    return known.get(id(arg), arg)


def derive(function: Callable[..., Tensor], *args: Any) -> Derived:
    """The recipe `function(*args)`. Tensors and recipes among the arguments are followed.

    Equal recipes are one object. `function` counts by identity, so pass no fresh closure.
    """
    # `weight.data = weight.data.T` changes no byte, so the layout is part of the recipe.
    layouts = tuple(TensorType.of(arg) for arg in flatten(args) if isinstance(arg, Tensor))
    key = (function, exact_key(args), layouts, torch.get_default_dtype())
    return _shared.get(key) or _shared.setdefault(key, Derived(function, args))


def recipe(value: Value, allows: Callable[[Tensor], bool] = can_follow) -> Tensor | Derived | None:
    """How to have a value ahead of the call, if it is a constant or a view of one; else None.

    Unless `allows` says otherwise, only sources that are cheap to check will do.
    """
    if value.is_written or not value.is_outside or value.root.data is None:
        return None
    views: list[Value] = []
    while value.node is not None:
        if len(value.node.inputs) > 1 or len(views) > MAX_DEPTH or counts_in_storage(value.node):
            return None
        views.append(value)
        value = value.node.inputs[0]
    found = value.data
    if found is None:
        return None
    if not all(map(allows, found.sources.values() if isinstance(found, Derived) else [found])):
        return None
    for view in reversed(views):
        found = derive_output(view, {view.node.inputs[0]: found})  # type: ignore[union-attr]
    return found


def counts_in_storage(node: Node) -> bool:
    """As `as_strided` does. It may reach past its operand, and so cannot work on a copy."""
    return "storage_offset" in node.args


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


class Constants:
    """The tensors behind a plan's constants, with one test for all that are derived."""

    def __init__(self, data: Sequence[Tensor | Derived]) -> None:
        self._data = data
        self._kept = [item for item in data if isinstance(item, Derived) and item.is_kept]
        self._is_all_kept = all(item.is_kept for item in data if isinstance(item, Derived))
        self._latest: tuple[list[Any], SnapshotCheck] | None = None

    def current(self) -> list[Tensor]:
        latest = self._latest
        if latest is None or not latest[1].holds():
            kept = {id(item): item.refreshed() for item in self._kept}
            tensors: list[Any] = [kept[id(x)].result if id(x) in kept else x for x in self._data]
            comparison = SnapshotCheck(each for found in kept.values() for each in found.snapshots)
            latest = self._latest = tensors, comparison
        if self._is_all_kept:
            return latest[0]
        return [item.evaluate() if isinstance(item, Derived) else item for item in latest[0]]

"""Autocast's cache of cast weights, when the block is the caller's.

Eager casts a weight once in a block, and goes on using that cast even after the weight has changed.
So a replay takes those casts from the cache, as further inputs of its graph.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Value
from eagertrace.graph.runtime.python import Run
from eagertrace.ops import autocast
from eagertrace.ops.fallback import fallback_op
from eagertrace.ops.private import torch_autocast
from eagertrace.tracing.record.history import History
from eagertrace.tracing.record.tape import Tape, Unrecordable

_NARROW = (torch.bfloat16, torch.float16)
_OWN_BLOCK = "Enter torch.autocast inside the traced function, around the forward pass alone."


class CastFinder:
    """Tells which of the tensors that ops take have come from the cache."""

    def __init__(self, tape: Tape, history: History) -> None:
        self.tape, self.history = tape, history
        self.casts: dict[Value, Value] = {}  # The weight of each.
        self._witness = autocast.cache_witness() if autocast.is_in_block() else None
        if self._witness is None:
            torch.clear_autocast_cache()  # What is left there would never reach the tape.

    @property
    def is_cleared(self) -> bool:
        return self._witness is not None and self._witness() is None

    def before_use(self, tensor: Tensor) -> Tensor | None:
        """Gives the leaf that the tensor is a cast of. With a cached cast, no op takes that."""
        weight = torch_autocast.source_of_cast(tensor) if tensor.dtype in _NARROW else None
        if weight is not None and self._witness and self.tape.find(tensor) not in self.casts:
            self._note(weight, tensor)
        return weight

    def _note(self, weight: Tensor, tensor: Tensor) -> None:
        if autocast.cached_cast(weight, tensor.dtype) is not tensor:
            return
        source = self.tape.value(weight)
        if source.node is not None:
            return
        if self.is_cleared or source.is_written:
            action = "clears autocast's cache" if self.is_cleared else "writes to a weight"
            raise Unrecordable(f"it {action}, and then autocast casts a weight", _OWN_BLOCK)
        if self.tape.find(tensor) is None:  # It was cast before the call.
            self._record(weight, tensor)
        self.casts[self.tape.value(tensor)] = source

    def _record(self, weight: Tensor, cast: Tensor) -> None:
        op = fallback_op(torch_autocast.CAST)
        given = op.bind(weight, dtype=cast.dtype)
        self.history.before_use(weight)
        self.history.after_op(self.tape.call(op, given, self.tape.values(given), cast))

    def found(self) -> CachedCasts | None:
        """Once the graph is complete."""
        casts = {}
        for cast, weight in self.casts.items():
            place = self.tape.graph.inputs.index(weight) if weight.data is None else weight.data
            casts[cast.name] = _Cast(place, cast.dtype)
        return CachedCasts(casts, self.is_cleared) if casts or self.is_cleared else None


class _Cast(NamedTuple):
    weight: Any  # A tensor, or its position among the inputs.
    dtype: torch.dtype


class CachedCasts:
    def __init__(self, casts: dict[str, _Cast], clears: bool) -> None:
        self._casts, self._clears = casts, clears
        self._block = threading.local()

    def lifted(self, graph: Graph) -> Graph:
        """A copy of the graph that takes the casts as its last inputs."""
        graph = graph.copy()
        nodes = {node.output.name: node for node in graph if len(node.outputs) == 1}
        self._casts = {name: cast for name, cast in self._casts.items() if name in nodes}
        for name in self._casts:
            new = graph.add_input(nodes[name].output.type, f"{name}.cached")
            new.requires_grad = True
            graph.replace(nodes[name].output, new)
            graph.remove(nodes[name])
        graph.drop_unused_constants()
        return graph

    def around(self, run: Run) -> Run:
        def with_casts(*inputs: Any) -> Any:
            outputs = run(*inputs, *self._fetch(inputs))
            if self._clears and outputs is not None:
                torch.clear_autocast_cache()
            return outputs

        return with_casts

    def _fetch(self, inputs: Sequence[Any]) -> list[Tensor]:
        """Asking torch is slow, so the answers are remembered until it clears the cache."""
        block = self._block
        if not hasattr(block, "witness") or block.witness() is None:
            block.witness, block.casts = autocast.cache_witness(), weakref.WeakValueDictionary()
        found = []
        for name, (weight, dtype) in self._casts.items():
            cast = block.casts.get(name)
            if type(weight) is int:
                cast = autocast.cached_cast(inputs[weight], dtype)
            elif cast is None:
                cast = block.casts[name] = autocast.cached_cast(weight, dtype)
            found.append(cast)
        return found

"""Taking back what a recorded call wrote to tensors and drew from random streams."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from eagertrace.graph.runtime.undo import Journal
from eagertrace.ops.fallback import fallback_op
from eagertrace.ops.private import torch_ops
from eagertrace.ops.registry import leaves
from eagertrace.tracing.record.tape import Tape


class Rollback(torch_ops.DispatchMode):
    """Keeps what the call writes over. It lies below the recorder, and so sees every op."""

    supports_higher_order_operators = True

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape, self._before = tape, Journal()
        self._tensors: dict[int, Tensor] = {}
        self._streams: list[tuple[Any, Any]] = []

    def __torch_dispatch__(
        self, overload: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch_ops.is_operator(overload) and overload.namespace != "profiler":
            op = fallback_op(overload)
            self._keep(op.writes, op.random, op.bind(*args, **kwargs))
        return overload(*args, **kwargs)

    def _keep(self, writes: Any, is_random: object, args: dict[str, Any]) -> None:
        names = writes if isinstance(writes, tuple) else writes(args)
        for tensor in leaves({name: args[name] for name in names}):
            value = None if tensor is None else self._tape.find(tensor)
            is_outside = tensor is not None and (value is None or value.is_outside)
            if is_outside and id(tensor) not in self._tensors:
                self._tensors[id(tensor)] = tensor
                self._before.keep(tensor)
        if is_random:
            devices = (leaf.device for leaf in leaves(args) if isinstance(leaf, Tensor))
            self._streams.append((args.get("generator"), args.get("device") or next(devices, None)))
            self._before.keep_stream(*self._streams[-1])

    def go_back(self) -> Journal:
        """Return to the state before the call. The journal given leads forward again."""
        afterwards = Journal()
        for tensor in self._tensors.values():
            afterwards.keep(tensor)
        for stream in self._streams:
            afterwards.keep_stream(*stream)
        self._before.undo()
        return afterwards

"""Autocast inside an op's kernel.

Torch turns autocast off below a dispatch mode. But some kernels call further ops, which in eager
it does reach: that of a fused encoder layer calls `linear`. So the recorder turns it on again, and
a replay does so for the ops on which that has an effect.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from eagertrace.ops import autocast
from eagertrace.ops.autocast import State
from eagertrace.ops.containers import flatten
from eagertrace.ops.private import torch_autocast, torch_modes, torch_ops
from eagertrace.ops.registry import Op
from eagertrace.tracing.watch.listener import After


class AutocastReach:
    """Follows whether autocast would reach into the op that is running."""

    def __init__(self) -> None:
        self._function = ""  # The name of the function of torch that Python is calling.
        self._enclosing: list[State] = []  # For each running op whose parts are dispatched anew.

    def calls(self, name: str, after: After | None) -> After | None:
        """A composite function reaches a dispatch mode only in parts, so its name is needed."""
        if not torch_modes.autocast_is_on():
            return after
        self._function = name.partition(".")[0]

        def ends(result: Any) -> None:
            self._function = ""
            if after is not None:
                after(result)

        return ends

    def into(self, overload: Any) -> State:
        """Autocast is off inside an op whose operands it has cast, and in all of its parts."""
        if self._enclosing:
            state, outer = self._enclosing[-1], []
        else:
            with torch_autocast.as_when_called():
                state = autocast.current()
            if not state:
                return state
            outer = _overloads(self._function) if self._function else []
        return tuple(
            (device, dtype)
            for device, dtype in state
            if not any(torch_autocast.has_policy(each, device) for each in (overload, *outer))
        )

    @contextlib.contextmanager
    def inside(self, state: State) -> Iterator[None]:
        self._enclosing.append(state)
        try:
            with autocast.switched_on(state):
                yield
        finally:
            self._enclosing.pop()


def _overloads(name: str) -> list[Any]:
    packet = None if name.endswith("__") else getattr(torch.ops.aten, name, None)
    return [getattr(packet, each) for each in packet.overloads()] if packet else []


def has_effect(op: Op, args: Any, kwargs: Any, state: State) -> bool:
    """Whether the op's kernel calls any op whose operands autocast would cast. It runs for that."""
    if op.foreign:
        return True
    if op.random is True or not _may_call_ops(op.overload, args, kwargs):
        return False
    if op.writes:
        args, kwargs = _copied(args), {key: _copied(value) for key, value in kwargs.items()}
    try:
        _CastSearch(state).enter(op.overload, args, kwargs)
    except (_Stop, RuntimeError):  # If the kernel cannot be searched, autocast does no harm.
        return True
    return False


def _copied(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [*map(_copied, value)]
    return value.clone() if isinstance(value, Tensor) else value


def _may_call_ops(overload: Any, args: Any, kwargs: Any) -> bool:
    tensors = (leaf for leaf in flatten((args, kwargs)) if isinstance(leaf, Tensor))
    is_plain = overload.is_view or torch.Tag.pointwise in overload.tags
    return not is_plain and any(tensor.is_floating_point() for tensor in tensors)


def _outline(overload: Any, args: Any, kwargs: Any) -> list[Any]:
    return [overload, *(x.dtype if isinstance(x, Tensor) else x for x in flatten((args, kwargs)))]


class _Stop(Exception):
    """Ends a trial run."""


class _Trial(torch_ops.DispatchMode):
    @contextlib.contextmanager
    def pushed(self) -> Iterator[None]:
        torch_ops.push_mode(self)
        try:
            yield
        finally:
            torch_ops.remove_mode(self)


class _FirstOp(_Trial):
    def __torch_dispatch__(self, overload: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Stop(_outline(overload, args, kwargs or {}))


class _CastSearch(_Trial):
    """Goes through a kernel with autocast off, and stops at an op that it would have changed."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self.state = state

    def enter(self, overload: Any, args: Any, kwargs: Any) -> Any:
        devices = [x.device.type for x in flatten((args, kwargs)) if isinstance(x, Tensor)]
        device = next((each for each in devices if each != "cpu"), "cpu")
        with self.pushed():
            return torch_autocast.run_kernel(overload, device, args, kwargs)

    def __torch_dispatch__(self, overload: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(torch_autocast.has_policy(overload, device) for device, _ in self.state):
            if self._is_changed(overload, args, kwargs):
                raise _Stop
        elif _may_call_ops(overload, args, kwargs):
            return self.enter(overload, args, kwargs)
        return overload(*args, **kwargs)

    def _is_changed(self, overload: Any, args: Any, kwargs: Any) -> bool:
        try:
            with autocast.switched_on(self.state), _FirstOp().pushed():
                overload(*args, **kwargs)
        except _Stop as stop:
            return stop.args[0] != _outline(overload, args, kwargs)
        return True

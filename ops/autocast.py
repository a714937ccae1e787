"""Autocast beyond the casts that a recording sees: inside kernels, and in its cache of weights."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from eagertrace.ops.private import torch_autocast
from eagertrace.ops.registry import Op

State = tuple[tuple[str, torch.dtype], ...]  # The devices for which it is on, with their dtypes.
_DEVICES = ("cpu", "cuda", "mps", "xpu")


def current() -> State:
    devices = filter(torch.is_autocast_enabled, _DEVICES)
    return tuple((device, torch.get_autocast_dtype(device)) for device in devices)


@contextlib.contextmanager
def switched_on(state: State) -> Iterator[None]:
    """Undo what torch does below a dispatch mode, where it turns autocast off."""
    off = [device for device, _ in state if not torch.is_autocast_enabled(device)]
    try:
        for device in off:
            torch.set_autocast_enabled(device, True)
        yield
    finally:
        for device in off:
            torch.set_autocast_enabled(device, False)


@functools.cache
def under_autocast(op: Op, state: State) -> Op:
    """The op with autocast on, which is off in the rest of a replay."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as blocks:
            for device, dtype in state:
                blocks.enter_context(torch.autocast(device, dtype))
            return op.kernel(*args, **kwargs)

    return Op(
        kernel,
        name=f"autocast_{op.name}",
        signature=op.signature,
        writes=op.writes,
        random=op.random,
        may_raise=op.may_raise,
        data_shaped=op.data_shaped,
        foreign=op.foreign,
    )


def is_in_block() -> bool:
    """Whether a `torch.autocast` block is open. The cache lasts until the outermost one ends."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def cached_cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor that an op under autocast would get now. It may be older than the weight."""
    with torch.inference_mode(False), torch.autocast(weight.device.type, dtype, cache_enabled=True):
        return torch_autocast.operand_after_autocast(weight, dtype)


def cache_witness() -> weakref.ref[Tensor]:
    """A reference that dies when autocast's cache is next cleared."""
    with torch.inference_mode(False):
        probe = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
    return weakref.ref(cached_cast(probe, torch.bfloat16))

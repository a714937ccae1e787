"""The two places where upper layers plug into ops: graph values, and the active recorder."""

from __future__ import annotations

import threading
from typing import Any, Protocol

from eagertrace.ops.private.torch_modes import is_transformed


class Symbol:
    """Stands for a tensor that will be computed later."""

    __slots__ = ()

    name: str

    def state(self, initial: Any, name: str) -> Any:
        """Add state to this symbol's graph. It starts as a tensor, or as a symbol's first value."""
        raise NotImplementedError

    def apply(self, op: Any, args: dict[str, Any], name: str | None) -> Any:
        """Note a call of `op` that has this symbol among its arguments; return its symbols."""
        raise NotImplementedError


class OpObserver(Protocol):
    def enter(self) -> None:
        """The kernel of an op is about to run."""

    def leave(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str | None, result: Any
    ) -> None:
        """The kernel has ended. `result` is None if it raised."""


class _ThisThread(threading.local):
    recorder: OpObserver | None = None


slot = _ThisThread()


def active_recorder() -> OpObserver | None:
    """The recorder of the call that this thread is capturing."""
    return slot.recorder


def is_observed() -> bool:
    """Whether something wants to see each op. A recorder that has given up may try again."""
    return is_transformed() or active_recorder() is not None

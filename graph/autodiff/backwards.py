"""The compiled backward passes of one forward, and what its calls have met that they do not fit."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from eagertrace.graph.autodiff.joint_graph import GradientRequest
from eagertrace.graph.autodiff.limits import Refusal
from eagertrace.graph.runtime.python import Run
from eagertrace.ops.private.torch_autograd import backward_number


class CompiledBackward(NamedTuple):
    run: Run  # Gives the error if one of its checks or ops fails.
    ports: list[int]  # Of the gradients that it gives.


class Detour(NamedTuple):
    """A reason to go through a rebuilt graph that compiling would not remove."""

    refusal: Refusal
    cost: float = 8  # It loses about as much time as so many compiled passes gain.


UNUSUAL = Detour(Refusal("its backward keeps running batched, transformed or under autocast"))
CHANGED = Detour(
    Refusal(
        "tensors that it saves keep changing before its backward",
        "Change them after the backward, or trace the whole training step.",
    )
)
# The second backward would go through the rebuilt graph, and so past any hooks on the results.
DIFFERENTIATED = Detour(Refusal("its gradient has been differentiated"), math.inf)
_MOST_CREDIT = 16


class Backwards:
    def __init__(self) -> None:
        # A request has several if its sizes have failed the conditions of the first.
        self.compiled: dict[GradientRequest, list[CompiledBackward]] = {}
        self.missing: dict[GradientRequest, None] = {}  # Those that are yet to be compiled.
        self.refusal: Refusal | None = None  # Set once detours cost more than is gained.
        self.fail: Callable[[], None] | None = None  # Raises if the running pass has failed.
        self._credit: float = _MOST_CREDIT
        self._counted = -1

    def count(self, detour: Detour | None) -> None:
        """A backward pass counts once, however many calls and segments it goes through."""
        if self._counted != backward_number():
            self._counted = backward_number()
            self._credit = min(self._credit + (-detour.cost if detour else 1), _MOST_CREDIT)
            if detour and self._credit < 0:
                self.refusal = detour.refusal

    def fail_later(self, error: Exception, last: Any, waiting: list[Any]) -> None:
        """Have this pass raise after one node, before any of the others, or at another call."""
        number, errors = backward_number(), [error]

        def fail(*_: Any) -> None:
            if backward_number() == number and errors:
                self.fail = None
                for hook in hooks:
                    hook.remove()
                raise errors.pop()

        hooks = [last.register_hook(fail), *(node.register_prehook(fail) for node in waiting)]
        self.fail = fail

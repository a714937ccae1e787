"""How a graph runs inside activation checkpointing."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

from eagertrace.graph.autodiff import limits
from eagertrace.graph.autodiff.functions import Differentiable
from eagertrace.graph.autodiff.limits import Refusal, StaysUnderAutograd
from eagertrace.graph.autodiff.packing import unheard
from eagertrace.graph.autodiff.trial import TrialFailed
from eagertrace.graph.autodiff.with_gradients import Gradients, WithGradients
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.runtime.plans import Options
from eagertrace.ops.private.torch_checkpoints import is_recomputing


class Checkpointed(WithGradients):
    """It has a native forward and backward, or else it turns calls down.

    Torch's ops will not do: a run that fails midway could not take back what the hooks have had.
    """

    def __init__(
        self,
        graph: Graph,
        options: Options,
        gradients: Gradients,
        faulted: Callable[[Exception], None],
    ) -> None:
        super().__init__(graph, options, gradients, faulted)
        self.why_not_inference = Refusal("a checkpoint is to get what it saves")
        self.refusal: Refusal | None = None

    def run(self, *inputs: Any) -> Any:
        if self.refusal is None and self._is_outdated() and not is_recomputing():
            try:
                with unheard():
                    self._function = self._updated(self._function, inputs)
            except TrialFailed:
                return None
        outputs = None if self._function is None else self._function(*inputs)
        return self._with_views(inputs, outputs)

    def _successor(self, earlier: Differentiable | None, inputs: Sequence[Any]) -> Differentiable:
        if not self._gradients.differentiable:
            raise StaysUnderAutograd(Refusal("none of its results has a gradient", limits.OUTSIDE))
        function = super()._successor(earlier, inputs)
        slots = collections.Counter(n for each in function.skeleton.segments for n in each.slots)
        if max(slots.values(), default=1) > 1:
            raise StaysUnderAutograd(
                Refusal("it writes to views of several results", limits.OUTSIDE)
            )
        return function

    def _use_torch_ops(self, refusal: Refusal) -> None:
        self.refusal, self._function, self.compiled = refusal, None, []
        self._lines = [f"it is not replayed inside a checkpoint, because {refusal.reason}"]

    def _tell(self, refusal: Refusal) -> None:
        if self.refusal is None:  # Otherwise the call runs eagerly, and that is told.
            super()._tell(refusal)

"""How a graph runs when a backward pass may follow it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from eagertrace.graph.autodiff.partition import (
    Differentiate,
    NativeBackward,
    split,
    why_not_partition,
)
from eagertrace.graph.autodiff.recompute import Recompute, why_not_recompute
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.passes.dead_code import remove_dead_code
from eagertrace.graph.passes.pipeline import optimize
from eagertrace.graph.runtime.plans import AsRecorded, Compiled, Options
from eagertrace.graph.runtime.python import Run, reraise
from eagertrace.ops.private.torch_autograd import have_hooks


class WithGradients:
    """The first of these that applies: the inference plan, with a backward that recomputes; a
    native forward and backward; torch's ops under autograd.
    """

    def __init__(
        self,
        graph: Graph,
        options: Options,
        differentiable: Sequence[int],
        differentiate: Differentiate | None,
        inputs: Sequence[Any],
    ) -> None:
        self._graph, self._options, self._differentiable = graph, options, differentiable
        self._differentiate = differentiate  # Records a backward pass, if a native one is welcome.
        self.why_not_inference = why_not_recompute(graph, differentiable)
        self._under_autograd: AsRecorded | None = None
        self._weights: Sequence[Tensor] = ()
        self._lines: list[str] = []
        self._has_met_hooks = False
        self._function: Run | None = self._choose(inputs)

    def run(self, *inputs: Any) -> Any:
        function = self._function = self._function or self._choose(inputs)
        if have_hooks(
            self._weights
        ):  # They would see all gradients come at once, in another order.
            self._has_met_hooks = True
            return self._torch_ops()(*inputs)
        return function(*inputs)

    def explain(self) -> list[str]:
        return (
            self._lines + ["calls whose weights have hooks run as recorded"] * self._has_met_hooks
        )

    def _choose(self, inputs: Sequence[Any]) -> Run:
        graph, position, reason = self._graph, self._differentiable[0], self.why_not_inference
        if reason is None:
            inference = Compiled(graph, self._options)
            recompute = Recompute(graph, position, inference.run, self._leave_inference)
            self._weights, self._lines = recompute.weights, inference.explain()
            return recompute
        self._weights = ()
        self._lines = [f"it runs as torch ops under autograd, because {reason}", *graph.log]
        if self._differentiate is None:
            return self._torch_ops()
        refusal = why_not_partition(graph, self._differentiable)
        joint = refusal or self._differentiate(graph, position, inputs)
        if isinstance(joint, str):
            self._lines += [f"its backward is not native, because {joint}"] * (joint != reason)
            return self._torch_ops()
        forward_graph, backward_graph = split(joint)
        forward = Compiled(forward_graph, self._options)
        backward = Compiled(backward_graph, Options(self._options.passes, reraise))
        self._weights = joint.weights
        self._lines = [f"autograd takes it as one function, because {reason}", *forward.explain()]
        self._lines += [f"in its backward, {line}" for line in backward.explain()]
        plans = forward, backward
        return NativeBackward(graph, position, joint.weights, plans, self._leave_native)

    def _torch_ops(self) -> Run:
        if self._under_autograd is None:
            graph = optimize(self._graph, [remove_dead_code])
            self._under_autograd = AsRecorded(graph, self._options, autograd=True)
        return self._under_autograd.run

    def _leave_inference(self, reason: str) -> None:
        if self.why_not_inference is None:
            self.why_not_inference, self._function = reason, None
            self._lines = [f"it leaves its inference plan, because {reason}"]

    def _leave_native(self, reason: str) -> None:
        self.why_not_inference, self._differentiate, self._function = reason, None, None
        self._lines = [f"it runs as torch ops under autograd, because {reason}"]

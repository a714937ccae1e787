"""How a graph runs when a backward pass may follow it."""

import collections
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from eagertrace.graph.autodiff import limits
from eagertrace.graph.autodiff.backwards import DIFFERENTIATED, CompiledBackward
from eagertrace.graph.autodiff.functions import Differentiable
from eagertrace.graph.autodiff.handover import Handover
from eagertrace.graph.autodiff.joint_graph import (
    Differentiate,
    GradientRequest,
    Partition,
    result_memories,
)
from eagertrace.graph.autodiff.limits import Refusal, StaysUnderAutograd
from eagertrace.graph.autodiff.rebuild import Rerun
from eagertrace.graph.autodiff.recompute import plan_recomputation
from eagertrace.graph.autodiff.shared_results import without_shared_results
from eagertrace.graph.autodiff.trial import Trial, TrialFailed, on_the_side
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.printer import amount
from eagertrace.graph.passes.dead_code import remove_dead_code
from eagertrace.graph.passes.pipeline import optimize
from eagertrace.graph.progress import compiling
from eagertrace.graph.runtime.plans import AsRecorded, Compiled, Options
from eagertrace.graph.runtime.python import Run, generate
from eagertrace.ops.private.torch_autograd import have_hooks

_MOST_REQUESTS = 8  # For one segment. Each costs a recording and a compile.
_TOO_VARIED = Refusal("its backward passes keep asking for other gradients, layouts or sizes")
_FOLLOWED = Refusal("a backward has followed one of its calls")


@dataclass(frozen=True)
class Gradients:
    """What the maker of a graph knows of its gradients, and wants to hear."""

    differentiable: Sequence[int]  # The outputs that have one.
    differentiate: Differentiate | None = None  # Without it, no backward is compiled.
    slowed: Callable[[Refusal], None] = lambda refusal: None  # Told if it gains nothing.
    # Gains the `create_graph` of each backward pass through the call that was recorded.
    followed_by: Collection[bool] = ()
    is_checkpointed: bool = False  # Its calls are made inside activation checkpointing.


class WithGradients:
    """It moves down this list as it learns what follows its calls.

    1. The plan for inference, which keeps what it takes to compute the rest again.
    2. A forward that saves what eager does, and a backward for each request that has come.
    3. Torch's ops under autograd.
    """

    def __init__(
        self,
        graph: Graph,
        options: Options,
        gradients: Gradients,
        faulted: Callable[[Exception], None],
    ) -> None:
        self._graph, self._options = graph, options
        self._gradients, self._faulted = gradients, faulted
        self.why_not_inference = limits.why_not_inference(graph)
        self._function: Differentiable | None = None
        self._views: Run | None = None
        self._torch_ops: Run | None = None
        self._lines: list[str] = []
        self.compiled: list[Graph] = []

    def run(self, *inputs: Any) -> Any:
        if self._torch_ops is not None:
            return self._torch_ops(*inputs)
        if not torch.is_grad_enabled():  # The call itself turns them on.
            return torch.enable_grad()(self.run)(*inputs)
        if self._is_outdated():
            try:
                self._function = self._updated(self._function, inputs)
            except TrialFailed:
                return self._as_recorded()(*inputs)
        function = self._function
        return (
            self.run(*inputs) if function is None else self._with_views(inputs, function(*inputs))
        )

    def _is_outdated(self) -> bool:
        function = self._function
        if function is None or function.backwards.missing or function.backwards.refusal:
            return True
        # A hook may change what the rest of the backward reads, so a segment has to end for each.
        return not function.skeleton.per_weight and have_hooks(function.weights)

    def _with_views(self, inputs: Sequence[Any], outputs: Any) -> Any:
        if self._views is None or outputs is None:
            return outputs
        return self._views(*inputs, *outputs)

    def explain(self) -> list[str]:
        function = self._function
        if function is None or not function.backwards.missing:
            return self._lines
        return [*self._lines, f"{_FOLLOWED.reason}, and is compiled at the next"]

    def _updated(
        self, earlier: Differentiable | None, inputs: Sequence[Any]
    ) -> Differentiable | None:
        try:
            with compiling(self._graph.name):
                return self._successor(earlier, inputs)
        except StaysUnderAutograd as refused:
            self._use_torch_ops(*refused.args)
            self._tell(*refused.args)
        except TrialFailed:
            raise
        except Exception as error:
            self._use_torch_ops(Refusal("compiling it failed"))
            self._faulted(error)
        return None

    def _tell(self, refusal: Refusal) -> None:
        if not limits.is_minor(self._graph):
            self._gradients.slowed(refusal)

    def _as_recorded(self) -> Run:
        return AsRecorded(self._graph, self._options, autograd=True).run

    def _use_torch_ops(self, refusal: Refusal) -> None:
        graph = optimize(self._graph, [remove_dead_code])
        self._torch_ops = AsRecorded(graph, self._options, autograd=True).run
        self.why_not_inference, self._function, self.compiled = refusal, None, []
        self._lines = [f"it runs as torch ops under autograd, because {refusal.reason}", *graph.log]

    def _successor(self, earlier: Differentiable | None, inputs: Sequence[Any]) -> Differentiable:
        gradients = self._gradients
        if refusal := earlier.backwards.refusal if earlier else limits.why_not_hidden(self._graph):
            raise StaysUnderAutograd(refusal)
        if any(gradients.followed_by):
            raise StaysUnderAutograd(DIFFERENTIATED.refusal)
        graph, views = without_shared_results(self._graph, gradients.differentiable)
        self._views = None if views is None else generate(views, autograd=True)
        is_hooked = have_hooks(value.data for value in graph.constants)
        if earlier or is_hooked or gradients.followed_by:
            self.why_not_inference = self.why_not_inference or _FOLLOWED
        if self.why_not_inference is None:
            return self._inferring(graph, inputs)
        if gradients.differentiate is None:
            raise StaysUnderAutograd(self.why_not_inference)
        if refusal := limits.why_not_native(graph):
            raise StaysUnderAutograd(refusal)
        if earlier and is_hooked and not earlier.skeleton.per_weight:
            earlier = None  # Its requests were for other segments.
        per_weight = earlier.skeleton.per_weight if earlier else is_hooked
        requests = _requests(earlier) if earlier else []
        partition = Partition(gradients.differentiate(graph, inputs, per_weight, requests))
        assert earlier is None or earlier.skeleton == partition.joint.skeleton
        function = earlier if earlier and earlier.saves else self._saving(graph, partition)
        for request in requests:
            backward = self._backward(partition, request)
            function.backwards.compiled.setdefault(request, []).append(backward)
            function.backwards.missing.pop(request, None)
        return function

    def _inferring(self, graph: Graph, inputs: Sequence[Any]) -> Differentiable:
        with on_the_side():
            skeleton = Trial(graph, inputs, per_weight=False).run()
        keeping, again = plan_recomputation(graph)
        results, kept = keeping.outputs[: len(graph.outputs)], keeping.outputs[len(graph.outputs) :]
        keeping.outputs = [*results, *result_memories(results, skeleton), *kept]
        forward = Compiled(keeping, self._options)
        self._lines, self.compiled = forward.explain(), forward.compiled
        rerun = functools.partial(Rerun, again, len(graph.inputs), recomputes=True)
        return Differentiable(graph, skeleton, forward.run, rerun)

    def _saving(self, graph: Graph, partition: Partition) -> Differentiable:
        skeleton, count = partition.joint.skeleton, len(graph.inputs)
        ports = [port for port, flag in enumerate(skeleton.requires_grad) if flag and port >= count]
        weights = [graph.constants[port - count].data for port in ports]
        forward = Compiled(partition.forward(ports), self._options)
        if refusal := limits.why_little_gain(forward.graph, forward.compiled[0]):
            self._tell(refusal)
        nodes = amount(len(skeleton.segments), "node")
        self._lines = [f"autograd takes it as {nodes}", *forward.explain()]
        self.compiled = forward.compiled
        handovers = []
        for segment, held in enumerate(partition.held_by_segment()):
            restorer = functools.partial(generate, partition.saved(segment), autograd=False)
            handovers.append(Handover(held, functools.cache(restorer)))
        rerun = functools.partial(Rerun, graph, count, recomputes=False)
        return Differentiable(
            graph, skeleton, lambda *inputs: forward.run(*inputs, *weights), rerun, handovers
        )

    def _backward(self, partition: Partition, request: GradientRequest) -> CompiledBackward:
        # One that fails leaves the work to torch's ops, which raise in their own words.
        options = Options(self._options.passes, failed=lambda error: error.with_traceback(None))
        backward = Compiled(partition.backward(request), options)
        lines = [f"in its backward, {line}" for line in backward.explain()]
        self._lines = list(dict.fromkeys([*self._lines, *lines]))
        self.compiled = [*self.compiled, *backward.compiled]
        return CompiledBackward(backward.run, list(partition.joint.passes[request].gradients))


def _requests(function: Differentiable) -> list[GradientRequest]:
    requests = list(function.backwards.missing)
    compiled = [request for request, each in function.backwards.compiled.items() for _ in each]
    segments = [request.segment for request in (*requests, *compiled)]
    if max(collections.Counter(segments).values(), default=0) > _MOST_REQUESTS:
        raise StaysUnderAutograd(_TOO_VARIED)
    return requests

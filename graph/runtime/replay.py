"""A recorded graph made ready to run: which plan serves a call, and when another is built."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from eagertrace.graph.autodiff.partition import (
    Differentiate,
    NativeBackward,
    split,
    why_not_partition,
)
from eagertrace.graph.autodiff.recompute import Recompute, reraise, why_not_recompute
from eagertrace.graph.codegen.cuda import planning as cuda
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.passes.dead_code import remove_dead_code
from eagertrace.graph.passes.pipeline import PASSES, optimize
from eagertrace.graph.passes.rules import Pass
from eagertrace.graph.progress import compiling
from eagertrace.graph.runtime.overlap import overlap_check
from eagertrace.graph.runtime.python import Run, generate
from eagertrace.ops.private.torch_private import have_hooks, set_versions, version_of

CALM_CALLS = 256  # That read restless weights in place, before deriving is tried again.


class Replay:
    """`run(*inputs)` gives the outputs, or what `failed(error)` gives, with nothing changed.

    The caller vouches that inputs and constants have the types that were recorded.
    """

    def __init__(
        self,
        captured: Graph,
        failed: Callable[[Exception], Any],
        *,
        faulted: Callable[[Exception], None] = reraise,
        around: Callable[[Run], Run] = lambda run: run,
        differentiable: Sequence[int] = (),
        unversioned: Collection[str] = (),
        optimized: Graph | None = None,
        passes: Sequence[Pass] = PASSES,
        differentiate: Differentiate | None = None,
    ) -> None:
        self.captured, self.failed, self.passes = captured, failed, passes
        self.faulted = faulted  # Told if compiling fails. The graph then runs as recorded.
        self.around = around  # Wraps each plan.
        self.differentiable = differentiable  # The outputs that need a gradient.
        self.unversioned = unversioned  # Inputs and constants written without autograd knowing.
        self._differentiate = differentiate  # Records a backward pass, if a fast one is welcome.
        self._halves: list[Replay] = []
        self.is_compiled = True
        self.run: Run = self._prepare_and_run
        self._with_autograd = (
            why_not_recompute(captured, differentiable) if differentiable else None
        )
        self._graph = None if self._with_autograd else optimized
        self._calm_calls = CALM_CALLS
        self._is_restless = False
        self._lowering_log: list[str] = []

    @property
    def graph(self) -> Graph:
        """The graph as it is run."""
        graph = self._graph
        if graph is None:
            source = self.captured
            if self._is_restless:
                source = source.copy()
                for value in source.constants:
                    value.volatile = True
            graph = optimize(source, [remove_dead_code] if self._with_autograd else self.passes)
            graph.origin = self.captured
            self._graph = graph
        return graph

    def explain(self) -> list[str]:
        lines = [*self.graph.log, *self._lowering_log]
        if self._halves:
            forward, backward = (half.explain() for half in self._halves)
            head = f"autograd takes it as one function, because {self._with_autograd}"
            backward = [f"in its backward, {line}" for line in backward]
            return [head, *self._lowering_log, *forward, *backward]
        if self._with_autograd:
            return [f"it runs as torch ops under autograd, because {self._with_autograd}", *lines]
        if self._is_restless:
            lines.append("its weights keep changing, so they are read in place")
        if not self.is_compiled:
            lines.append("it is not compiled yet, and runs as recorded")
        return lines

    def set_compiled(self, is_compiled: bool) -> None:
        if is_compiled != self.is_compiled:
            self.is_compiled, self.run = is_compiled, self._prepare_and_run

    def run_by_name(self, *inputs: Any) -> Any:
        """`run`, as one named range in torch's profiler."""
        with torch.profiler.record_function(f"eagertrace::{self.captured.name}"):
            return self.run(*inputs)

    def _prepare_and_run(self, *inputs: Any) -> Any:
        try:
            with compiling(self.captured.name):
                run = self._plan(inputs) if self.is_compiled else None
        except Exception as error:
            self.is_compiled, run = False, None
            self.faulted(error)
        run = run or generate(self.captured, autograd=bool(self.differentiable), failed=self.failed)
        self.run = run = self.around(run)
        return run(*inputs)

    def _plan(self, inputs: Sequence[Any]) -> Run:
        self._lowering_log = []
        if self._with_autograd:
            return self._in_halves(inputs) or generate(
                self.graph, autograd=True, failed=self.failed
            )
        run = self._fast_plan(self.graph)
        if self.differentiable:
            run = Recompute(self.captured, self.differentiable[0], run, self._use_autograd)
            return self._unless_hooked(run, run.weights)
        return run

    def _in_halves(self, inputs: Sequence[Any]) -> Run | None:
        if self._differentiate is None:
            return None
        graph, position = self.captured, self.differentiable[0]
        joint = why_not_partition(graph, self.differentiable) or self._differentiate(
            graph, position, inputs
        )
        if isinstance(joint, str):
            if joint != self._with_autograd:
                self._lowering_log.append(f"its backward is not native, because {joint}")
            return None
        half = functools.partial(Replay, faulted=self.faulted, passes=self.passes)
        forward, backward = split(joint)
        self._halves = [
            half(forward, self.failed, unversioned=self.unversioned),
            half(backward, reraise),
        ]
        run = NativeBackward(graph, position, joint.weights, self._halves, self._use_torch_ops)
        return self._unless_hooked(run, joint.weights)

    def _fast_plan(self, graph: Graph) -> Run:
        if graph.is_recorded:
            from eagertrace.graph.codegen.partition import lower

            graph = graph.copy()
            graph.log = self._lowering_log
            cuda.lower(graph)
            lower(graph)
            graph.drop_unused_constants()
        run = generate(graph, autograd=False, failed=self.failed, on_restless=self._read_in_place)
        if self.unversioned:
            run = self._keeping_versions(run)
        if overlaps := overlap_check(self.captured):
            run = self._unless(run, overlaps, "that write to overlapping tensors", autograd=False)
        return self._until_calm(run) if self._is_restless else run

    def _keeping_versions(self, run: Run) -> Run:
        """Passes drop `.data`, and native code counts every write, so counts are put back."""
        graph = self.captured
        positions = [n for n, value in enumerate(graph.inputs) if value.name in self.unversioned]
        constants: list[Any] = [v.data for v in graph.constants if v.name in self.unversioned]

        def keeping_versions(*inputs: Any) -> Any:
            tensors = constants + [inputs[position] for position in positions]
            versions = list(map(version_of, tensors))
            try:
                return run(*inputs)
            finally:
                set_versions(tensors, versions)

        return keeping_versions

    def _unless_hooked(self, run: Run, weights: Sequence[Tensor]) -> Run:
        """Hooks would see that one function gives all its gradients at once, in another order."""
        return self._unless(
            run, lambda _: have_hooks(weights), "whose weights have hooks", autograd=True
        )

    def _unless(
        self, run: Run, is_unfit: Callable[[Sequence[Tensor]], bool], which: str, *, autograd: bool
    ) -> Run:
        as_recorded: Run | None = None

        def unless_unfit(*inputs: Any) -> Any:
            nonlocal as_recorded
            if not is_unfit(inputs):
                return run(*inputs)
            if as_recorded is None:
                as_recorded = generate(self.captured, autograd=autograd, failed=self.failed)
                self._lowering_log.append(f"calls {which} run as recorded")
            return as_recorded(*inputs)

        return unless_unfit

    def _until_calm(self, run: Run) -> Run:
        calls_left = self._calm_calls

        def until_calm(*inputs: Any) -> Any:
            nonlocal calls_left
            calls_left -= 1
            if calls_left == 0:
                self._calm_calls *= 4
                self._is_restless, self._graph, self.run = False, None, self._prepare_and_run
            return run(*inputs)

        return until_calm

    def _read_in_place(self) -> None:
        if not self._is_restless:
            self._is_restless, self._graph, self.run = True, None, self._prepare_and_run

    def _use_autograd(self, reason: str) -> None:
        if not self._with_autograd:
            self._with_autograd, self._graph, self.run = reason, None, self._prepare_and_run

    def _use_torch_ops(self, reason: str) -> None:
        self._differentiate, self._halves = None, []
        self._with_autograd, self.run = reason, self._prepare_and_run

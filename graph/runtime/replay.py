"""A recorded graph made ready to run: its plan is built when it is first needed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from eagertrace.graph.autodiff.checkpointed import Checkpointed
from eagertrace.graph.autodiff.limits import Refusal, why_not_inference
from eagertrace.graph.autodiff.with_gradients import Gradients, WithGradients
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.passes.dead_code import remove_dead_code
from eagertrace.graph.passes.pipeline import optimize
from eagertrace.graph.progress import compiling
from eagertrace.graph.runtime.plans import AsRecorded, Compiled, Options, RunPlan
from eagertrace.graph.runtime.python import Run, reraise
from eagertrace.ops.private.torch_modes import IS_PROFILING, PROFILER


class Replay:
    """Runs a graph as recorded until it is told to compile it."""

    def __init__(
        self,
        captured: Graph,
        options: Options,
        *,
        faulted: Callable[[Exception], None] = reraise,
        gradients: Gradients | None = None,
        adapt: Callable[[Graph], Graph] | None = None,
    ) -> None:
        self.captured, self.options = captured, options
        self._runs = adapt(captured) if adapt else captured  # The captured one is for reading.
        self._gradients = gradients  # If any output needs one.
        self._is_checkpointed = gradients is not None and gradients.is_checkpointed
        self.is_compiled = True
        self._faulted = faulted  # Told if compiling fails. The graph then runs as recorded.
        self._plan: RunPlan | None = None
        self._run: Run | None = None  # The plan's.
        self._shown: dict[bool, Graph] = {}

    def run(self, *inputs: Any) -> Any:
        run = self._run or self._prepare()
        if PROFILER[IS_PROFILING]:
            with torch.profiler.record_function(f"eagertrace::{self.captured.name}"):
                return run(*inputs)
        return run(*inputs)

    def set_compiled(self, is_compiled: bool) -> None:
        if is_compiled != self.is_compiled and not self._is_checkpointed:
            self.is_compiled, self._plan, self._run = is_compiled, None, None

    @property
    def graph(self) -> Graph:
        """The graph after the passes that it runs with."""
        refusal = self._why_under_autograd()
        is_under_autograd = refusal is not None
        if is_under_autograd not in self._shown:
            passes = [remove_dead_code] if is_under_autograd else self.options.passes
            graph = self._shown[is_under_autograd] = optimize(self.captured, passes)
            graph.lineage.origin = self.captured
            graph.lineage.held_back = "" if refusal is None else refusal.reason
        return self._shown[is_under_autograd]

    @property
    def compiled(self) -> Sequence[Graph]:
        return () if self._plan is None else self._plan.compiled

    @property
    def refusal(self) -> Refusal | None:
        """Why it turns every call down."""
        return self._plan.refusal if isinstance(self._plan, Checkpointed) else None

    def explain(self) -> list[str]:
        if self._plan is not None and self.is_compiled:
            return self._plan.explain()
        reason = self._why_under_autograd()
        if reason is not None:
            return [f"it runs under autograd, because {reason.reason}", *self.graph.log]
        waits = [] if self.is_compiled else ["it is not compiled yet, and runs as recorded"]
        return self.graph.log + waits

    def _why_under_autograd(self) -> Refusal | None:
        if isinstance(self._plan, WithGradients):
            return self._plan.why_not_inference
        return why_not_inference(self._runs) if self._gradients else None

    def _prepare(self) -> Run:
        plan: RunPlan | None = None
        try:
            with compiling(self.captured.name):
                plan = self._compile() if self.is_compiled else None
        except Exception as error:
            self.is_compiled = False
            self._faulted(error)
        self._plan = plan = plan or AsRecorded(
            self._runs, self.options, autograd=self._gradients is not None
        )
        self._run = run = plan.run
        return run

    def _compile(self) -> RunPlan:
        if self._gradients is None:
            return Compiled(self._runs, self.options)
        plan = Checkpointed if self._is_checkpointed else WithGradients
        return plan(self._runs, self.options, self._gradients, self._faulted)

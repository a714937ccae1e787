"""A run of nodes on a GPU, and the choice on each call: launch, capture, or run op by op."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import OutOfMemoryError

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import exact_key
from eagertrace.graph.runtime.cuda import device as devices
from eagertrace.graph.runtime.cuda.captured import (
    CapturedGraph,
    CaptureFailed,
    Passing,
    capture_and_check,
)
from eagertrace.graph.runtime.python import generate, reraise
from eagertrace.ops.private import torch_modes
from eagertrace.ops.warning import TraceWarning

MAX_GRAPHS = 16  # One for each set of sizes. Further sizes run op by op.
CALLS_TO_EARN = 3  # Sizes that vary get a graph once they have come this often.
MAX_COUNTED = 1024  # Sets of sizes that have not earned one yet.
MAX_CAPTURES = 4  # Weights that have been at this many addresses are copied in from then on.
FIRST_WAIT = 64  # Calls until the next attempt, after memory has run out. It doubles each time.


class CudaSegment:
    def __init__(self, graph: Graph, passing: list[Passing], device: torch.device) -> None:
        self.graph, self.passing, self.device = graph, passing, device
        # These nodes check sizes. So if they fail, they do before there is a graph for those.
        self.may_raise = any(node.op.guards or node.is_opaque for node in graph)
        self._bare = generate(graph, autograd=False)
        self._plain = (
            generate(graph, autograd=False, failed=reraise) if self.may_raise else self._bare
        )
        self._frozen = [n for n, how in enumerate(passing) if how is Passing.FROZEN]
        self._graphs: dict[Hashable, CapturedGraph] = {}
        self._calls = collections.Counter[Hashable]()
        self._settings: tuple[Any, ...] = ()  # Those under which the graphs were captured.
        self._addresses = 1
        self._is_refused = False
        self._wait, self._next_wait = 0, FIRST_WAIT

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        gpu = devices.get(self.device)
        results = None
        if not (self._is_refused or gpu.is_capturing()):
            with gpu.turn():
                results = self._as_graph(gpu, inputs)
        return self._plain(*inputs) if results is None else results

    def _as_graph(self, gpu: devices.Gpu, inputs: Sequence[Any]) -> Sequence[Any] | None:
        if (settings := torch_modes.cuda_settings()) != self._settings:
            self._graphs, self._settings = {}, settings
        key = exact_key([inputs[n] for n in self._frozen])
        if key in self._graphs:
            if self._graphs[key].fits(inputs):
                return self._launch(key, inputs)
            self._follow_weights()
        if not self._may_capture(key):
            return None
        try:
            captured, results = capture_and_check(gpu, self.graph, self._bare, self.passing, inputs)
        except CaptureFailed as failure:
            self._give_up(str(failure), is_for_now=isinstance(failure.__cause__, OutOfMemoryError))
            return None
        self._graphs[key] = captured
        return results

    def _launch(self, key: Hashable, inputs: Sequence[Any]) -> Sequence[Any] | None:
        try:
            return self._graphs[key].replay(inputs)
        except OutOfMemoryError:
            self._give_up("there is no memory for its results", is_for_now=True)
            return None

    def _follow_weights(self) -> None:
        self._graphs, self._addresses = {}, self._addresses + 1
        if self._addresses == MAX_CAPTURES:
            self.passing = [Passing.COPIED if how is Passing.LIVE else how for how in self.passing]

    def _may_capture(self, key: Hashable) -> bool:
        if self._wait:
            self._wait -= 1
            return False
        if len(self._graphs) >= MAX_GRAPHS:
            return False
        if len(self._calls) >= MAX_COUNTED:
            self._calls.clear()
        self._calls[key] += 1
        return not self._frozen or self._calls[key] >= CALLS_TO_EARN

    def _give_up(self, reason: str, *, is_for_now: bool) -> None:
        message = f"The ops from here on run one by one and not as a CUDA graph, because {reason}."
        self._graphs, self._is_refused = {}, not is_for_now
        if is_for_now:
            self._wait, self._next_wait = self._next_wait, 2 * self._next_wait
            message += f" It is tried again after {self._wait} calls."
        file, line = next((node.source for node in self.graph if node.source), ("<graph>", 0))
        warnings.warn_explicit(message, TraceWarning, file, line)

    def __str__(self) -> str:
        counts = collections.Counter(self.passing)
        del counts[Passing.FROZEN]
        listed = [f"{counts[how]} {how.value}" for how in Passing if counts[how]]
        results = sum(value.defines is None for value in self.graph.outputs)
        sizes = f"; captured for each of up to {MAX_GRAPHS} sets of sizes" if self._frozen else ""
        return f"of its tensors, {', '.join([*listed, f'{results} copied out'])}{sizes}"

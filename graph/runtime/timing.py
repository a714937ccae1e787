"""Where a replay's time goes: the clock is read between the steps of the real native programs."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from eagertrace.graph.codegen.kernel import Kernel, KernelCall, Operand
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import I32, I64
from eagertrace.graph.codegen.loops.statements import Buffer, Step, Storage
from eagertrace.graph.codegen.regions import Region
from eagertrace.graph.compile import lower
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node
from eagertrace.graph.ir.types import TensorType
from eagertrace.graph.passes.batch_norm import unfold_batch_norms
from eagertrace.graph.progress import compiling
from eagertrace.graph.runtime.probing import probed, rehearsal
from eagertrace.ops.private import cpython_private
from eagertrace.ops.variables.expressions import Expr

WARM_RUNS, FEWEST_RUNS, MOST_RUNS = 2, 5, 200
SECONDS = 0.3  # Runs go on for this long, within those limits.


class Timing(NamedTuple):
    nodes: list[Node]  # Of the graph that was measured. None at all for the calls into native code.
    is_native: bool
    seconds: np.ndarray  # In each run.


class _Clocks:
    """Puts a reading of the clock before, between and after the kernels of one program."""

    def __init__(self, graph: Graph, region: Region, steps: list[Step]) -> None:
        # The steps of one template share their list of nodes, and count as one kernel.
        groups = [list(group) for _, group in itertools.groupby(steps, lambda step: id(step.nodes))]
        self.nodes = [
            [n for n in dict.fromkeys(group[0].nodes) if n is not None] for group in groups
        ]
        self.readings = torch.zeros(len(groups) + 1, dtype=torch.int64, device="cpu")  # In ns.
        buffer = Buffer(Storage.INPUT, torch.int64, len(self.readings))
        constant = graph.add_constant(self.readings, TensorType.of(self.readings), "readings")
        region.inputs[buffer] = constant
        self.steps = []
        for position, group in enumerate([*groups, []]):
            reading = Operand(buffer, torch.int64, (), (), position)
            self.steps += [Step(Kernel(_emit_clock, ()), [reading], 0), *group]

    def seconds(self) -> list[float]:
        return [(end - start) / 1e9 for start, end in itertools.pairwise(self.readings.tolist())]


def _emit_clock(builder: Builder, call: KernelCall) -> None:
    clock = builder.imported("clock", cpython_private.c_function(cpython_private.CLOCK))
    reading = call.pointer(torch.int64)
    if cpython_private.CLOCK_STORES:
        builder.call(clock, [reading], I32)
    else:
        reading[0] = builder.call(clock, [], I64)


def measure(graph: Graph, inputs: Sequence[Any]) -> tuple[list[Timing], dict[Expr, Any]]:
    """The times of each kernel, in the order in which they run, and the variables' values."""
    lowered = graph.copy()
    originals = dict(zip(lowered, graph))
    programs: list[_Clocks] = []

    def instrument(region: Region, steps: list[Step]) -> list[Step]:
        programs.append(_Clocks(lowered, region, steps))
        return programs[-1].steps

    unfold_batch_norms(lowered)
    unfolded = set(lowered) - set(originals)  # They count as parts of their layers.
    if graph.is_recorded:
        with compiling(graph.name):
            lower(lowered, instrument)
    clocks = dict(zip((node for node in lowered if not node.op.obeys_modes), programs))
    samples: dict[Node, list[list[float]]] = {node: [] for node in lowered}
    has_gpu = any(v.device is not None and v.device.type != "cpu" for n in graph for v in n.outputs)

    values = _variables_in(graph, inputs)

    def timed(node: Node, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = kernel(*args, **kwargs)
        if has_gpu:
            torch.accelerator.synchronize()
        seconds = time.perf_counter() - start
        parts = clocks[node].seconds() if node in clocks else []
        samples[node].append([max(seconds - sum(parts), 0), *parts])
        if node.defines_variable:
            values[cast(Expr, node.output.defines)] = result
        return result

    run = probed(lowered, timed)
    # Every process has to make a collective equally often, so the clock must have no say.
    most_runs = FEWEST_RUNS if any(node.op.foreign for node in graph) else MOST_RUNS
    with rehearsal(graph, inputs) as take_back:
        runs, end = -WARM_RUNS, 0.0
        while runs < FEWEST_RUNS or (runs < most_runs and time.perf_counter() < end):
            end = end if runs else time.perf_counter() + SECONDS
            run(*inputs)
            take_back()
            runs += 1

    timings, calls, carried = [], np.zeros(runs), np.zeros(runs)
    for node, rows in samples.items():
        own, *parts = np.array(rows[WARM_RUNS:]).T
        if node in clocks:
            calls += own
            found = list(zip(clocks[node].nodes, parts))
        else:
            found = [([node], own)]
        for nodes, seconds in found:
            shown = [originals.get(n, n) for n in nodes if n not in unfolded]
            if nodes and not shown:
                carried += seconds
            else:
                timings.append(Timing(shown, node in clocks, seconds + carried))
                carried = np.zeros(runs)
    return timings + ([Timing([], True, calls + carried)] if clocks else []), values


def _variables_in(graph: Graph, inputs: Sequence[Any]) -> dict[Expr, Any]:
    pairs: list[tuple[Any, Any]] = []
    for value, given in zip(graph.inputs, inputs):
        if value.is_number:
            pairs.append((value.defines, given))
        else:
            pairs += zip(value.shape or (), given.shape)
    return {number: given for number, given in pairs if isinstance(number, Expr)}

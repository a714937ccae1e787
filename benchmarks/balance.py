"""How evenly each model's work divides among more threads than this machine may have.

    python balance.py [WORKLOAD ...] [--threads 8 16 32 64] [--worst N]

Each kernel is asked how many units it would share out, and a step takes as long as the thread with
the most units. `busy` is the share of all threads' time that is then spent on work. The model knows
nothing of memory or of what a barrier costs, so it is an upper bound. Nothing is timed.
"""

import argparse
import ctypes
import math
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from workloads import MODELS, WORKLOADS

import eagertrace as et
from eagertrace.graph import compile as pipeline
from eagertrace.graph.codegen.kernel import KernelCall, Operand
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.values import I64, pointer
from eagertrace.graph.codegen.specs import filled_in


class Share(NamedTuple):
    name: str
    work: int
    units: int
    team: int

    @property
    def longest(self):
        """The work of the busiest thread."""
        return self.work * math.ceil(self.units / self.team) / self.units


class Asking(KernelCall):
    def share(self, count):
        self.thread.builder.ret(count)
        return super().share(count)


def units(step, team):
    """Run the kernel as far as the point where it takes its share."""

    def define(module):
        b = module.function("units", [pointer(I64), I64, I64, I64], I64)
        step.kernel.emit(b, Asking(b), *filled_in(step.kernel, b.arguments[0]))
        b.ret(1)

    memory = {}  # A kernel may fill its scratch memory first.

    def word(argument):
        if isinstance(argument, Operand):
            buffer = argument.memory
            zeros = memory.setdefault(buffer, np.zeros(buffer.count + 1, np.int64))
            return zeros.ctypes.data + argument.offset * argument.dtype.itemsize
        return argument if isinstance(argument, int) else 0

    code = jit.compile(("units", step.kernel), define)
    function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, *[ctypes.c_int64] * 3)
    words = (ctypes.c_int64 * len(step.arguments))(*map(word, step.arguments))
    return max(function(code.address("units"))(words, 0, team, 1), 1)


def plan(graph, threads):
    """How each step is shared, and the count of barriers, in a plan for so many threads."""
    with (
        mock.patch.object(torch, "get_num_threads", lambda: threads),
        mock.patch.object(pipeline, "assemble", wraps=pipeline.assemble) as assemble,
        mock.patch.object(pipeline, "load") as load,
    ):
        pipeline.compile_graph(graph, et.PASSES)
    shares, barriers = [], 0
    for call, program in zip(assemble.call_args_list, load.call_args.args[0].values()):
        for step, planned in zip(call.args[0], program.steps):
            team = max(min(planned.threads, program.threads, threads), 1)
            count = units(step, team) if team > 1 else 1
            shares.append(Share(step.kernel.name, step.work, count, team))
            barriers += planned.waits
    return shares, barriers


def busy(shares, threads):
    return sum(share.work for share in shares) / threads / sum(share.longest for share in shares)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=[build.__name__ for build in MODELS])
    parser.add_argument("--threads", type=int, nargs="+", default=[8, 16, 32, 64])
    parser.add_argument("--worst", type=int, default=0, help="list the steps that lose the most")
    options = parser.parse_args()
    print(f"{'':12}{'threads':>8}{'steps':>8}{'barriers':>10}{'busy':>7}")
    for name in options.workloads:
        work = WORKLOADS[name]()
        with torch.no_grad():
            graph = et.capture(work.fn, *work.args)
        for threads in options.threads:
            shares, barriers = plan(graph, threads)
            figures = f"{threads:8}{len(shares):8}{barriers:10}{busy(shares, threads):7.0%}"
            print(f"{name:12}{figures}", flush=True)
            losses = {x: shares.count(x) * (x.longest - x.work / threads) for x in shares}
            for share in sorted(losses, key=losses.get, reverse=True)[: options.worst]:
                print(f"    {shares.count(share)} × {share}")


if __name__ == "__main__":
    main()

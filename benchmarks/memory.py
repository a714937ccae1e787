"""Peak resident memory of each model, eager and traced, each in a process of its own.

    python memory.py [WORKLOAD ...] [--grad] [--dtypes bfloat16 ...]

`private` leaves out pages of files, which other processes share and the system can take back:
libraries, and weights that are mapped from a checkpoint. The cache of compiled code is off, so
the figures include LLVM at work. It needs Linux.
"""

import argparse
import functools
import itertools
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from race import RUNNERS
from workloads import MODELS, WORKLOADS

DTYPES = ["float32", "bfloat16", "float16"]


def measure(workload, dtype, runner, grad):
    """The size of the weights, the peak, and what is private at the end, in MB."""
    work = WORKLOADS[workload]()
    work.fn.to(dtype)
    Path("/proc/self/clear_refs").write_text("5")  # The peak of loading would hide that of running.
    args = [x.to(dtype) if x.is_floating_point() else x for x in work.args]
    run = RUNNERS[runner](work)
    with torch.set_grad_enabled(grad):
        for _ in range(5):
            run(*args)
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    peak, private = (int(status[key].split()[0]) * 1024 for key in ("VmHWM", "RssAnon"))
    weights = sum(tensor.nbytes for tensor in (*work.fn.parameters(), *work.fn.buffers()))
    return weights / 1e6, peak / 1e6, private / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=[build.__name__ for build in MODELS])
    parser.add_argument("--grad", action="store_true", help="infer without torch.no_grad()")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES, choices=DTYPES)
    options = parser.parse_args()
    os.environ["EAGERTRACE_CACHE"] = ""
    columns = "weights", "eager", "traced", "ratio", "private", "traced", "ratio"
    print(f"{'MB':20}{''.join(f'{name:>8}' for name in columns)}")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for workload, dtype in itertools.product(options.workloads, options.dtypes):
            job = functools.partial(pool.submit, measure, workload, getattr(torch, dtype))
            weights, *eager = job("eager", options.grad).result()
            _, *traced = job("eagertrace", options.grad).result()
            figures = "".join(f"{a:8.0f}{b:8.0f}{b / a:8.2f}" for a, b in zip(eager, traced))
            print(f"{workload:10}{dtype:10}{weights:8.0f}{figures}", flush=True)


if __name__ == "__main__":
    main()

"""Set-up in seconds, in a first process with an empty cache and then in a second one.

    python set_up.py [WORKLOAD ...] [--threads N] [--loaded]

As in race.py, it is the time to trace and make the first calls, less as many steady calls. One
process takes all workloads in turn. `--loaded` times `et.load` of a saved graph instead of `trace`.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from workloads import WORKLOADS

from eagertrace import capture, load, trace

CALLS = 8


def timed(function, *args):
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


def set_up(work, file):
    with torch.set_grad_enabled(work.trains):
        if file is None:
            run, wrapping = timed(trace, work.fn)
        else:
            capture(work.fn, *work.args).save(file)
            run, wrapping = timed(load, file)
        calls = [timed(run, *work.args)[1] for _ in range(CALLS)]
    return wrapping + sum(calls) - CALLS * min(calls)


def measure(names, threads, file):
    torch.set_num_threads(threads)
    works = ((name, WORKLOADS[name]()) for name in names)
    return {name: set_up(work, file) for name, work in works if not (file and work.trains)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--loaded", action="store_true")
    options = parser.parse_args()
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, fresh:
        os.environ["EAGERTRACE_CACHE"] = folder
        file = Path(folder, "saved.graph") if options.loaded else None
        job = measure, options.workloads, options.threads, file
        first, second = (fresh.submit(*job).result() for _ in range(2))
    print(f"{'':12}{'first':>8}{'second':>8}")
    for name in first:
        print(f"{name:12}{first[name]:8.2f}{second[name]:8.2f}")
    print(f"{'all':12}{sum(first.values()):8.2f}{sum(second.values()):8.2f}")


if __name__ == "__main__":
    main()

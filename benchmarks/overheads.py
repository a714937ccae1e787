"""What eagertrace costs where it cannot gain: importing, eager ops, first calls, eager calls.

python overheads.py [MEASUREMENT ...]
"""

import statistics
import subprocess
import sys
import time
import warnings

import torch
from workloads import WORKLOADS

from eagertrace import ops, trace


def seconds(function, *args, calls=1):
    start = time.perf_counter()
    for _ in range(calls):
        function(*args)
    return (time.perf_counter() - start) / calls


def in_turns(functions, *args, calls, rounds=15):
    """The median seconds per call of each function."""
    samples = [[seconds(each, *args, calls=calls) for each in functions] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples)]


def importing():
    for statement in ("import eagertrace", "from eagertrace import trace"):
        program = (
            "from time import perf_counter as now; a = now(); import torch; b = now(); "
            f"{statement}; print((now() - b) / (b - a))"
        )
        shares = [float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(3)]
        print(f"  {statement}: {statistics.median(shares):.1%} of the time of importing torch")


def eager_ops():
    x = torch.randn(4, 4)
    calls = {"relu": (x,), "add": (x, x), "matmul": (x, x), "sum": (x, 0), "cat": ([x, x],)}
    for name, args in calls.items():
        ours, torchs = in_turns([getattr(ops, name), getattr(torch, name)], *args, calls=2000)
        print(f"  {name:8}{(ours - torchs) * 1e6:+.2f} us")


def first_calls():
    for name, build in WORKLOADS.items():
        work = build()
        with torch.set_grad_enabled(work.trains):
            (eager,) = in_turns([work.fn], *work.args, calls=1, rounds=5)
            traced = trace(work.fn)
            first, second = (seconds(traced, *work.args) for _ in range(2))
        print(f"  {name:11} eager {eager:.4f} s, first call {first:.3f} s, second {second:.2f} s")


def never_replays():
    def timed(x):
        return x * 2, time.perf_counter()

    def by_address(x):
        return x * 2, x.data_ptr()

    class Timed(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).relu(), time.perf_counter()

    for name, function in {"timed": timed, "by_address": by_address, "module": Timed(4, 4)}.items():
        x, traced = torch.zeros(4), trace(function)
        seconds(traced, x, calls=3000)
        ours, eager = in_turns([traced, function], x, calls=2000)
        print(f"  {name:10} eager {eager * 1e6:.1f} us, traced {ours * 1e6:.1f} us")


MEASUREMENTS = [importing, eager_ops, first_calls, never_replays]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for measure in MEASUREMENTS:
        if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(measure.__name__)
            measure()

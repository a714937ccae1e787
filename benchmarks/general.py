"""Time `eagertrace.trace` against eager on many families of models and shapes.

    python general.py [WORD ...] [--avx2] [--why]

Words pick the cases whose names hold them. Each case is checked against eager on new inputs.
`torch` is the share of the optimised graph's computing nodes that native code left to torch.
"""

import argparse
import os
import re
import statistics
import sys
import time

import torch
from families import CASES
from race import WARM_CALLS, seconds_per_call

from eagertrace import trace

AVX2 = {
    "EAGERTRACE_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def prepare(work):
    """The traced function once it replays, the seconds that took, and its relative error."""
    start, traced = time.perf_counter(), trace(work.fn)
    for _ in range(WARM_CALLS):
        if traced.stats.replays < 2:
            traced(*work.args)
    setup = time.perf_counter() - start
    args = [arg.roll(1, -1) for arg in work.args]
    actual, expected = traced(*args), work.fn(*args)
    error = ((actual - expected).norm() / expected.norm()).item()
    if not error < 100 * torch.finfo(expected.dtype).eps:
        raise AssertionError(f"the relative error is {error:.1e}")
    return traced, setup, error


def share_left_to_torch(explanation):
    explanation = explanation.replace(",", "")
    native = sum(map(int, re.findall(r"native: (\d+) node", explanation)))
    left = sum(map(int, re.findall(r"native: (\d+) × ", explanation)))
    return left / (left + native) if native else 1


def compare(work, traced, rounds=3):
    """Median seconds per call of eager and of traced, taking turns."""
    runs = (work.fn, traced)
    samples = [[seconds_per_call(run, work.args, 0.05) for run in runs] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples)]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--avx2", action="store_true", help="hold both sides to AVX2")
    parser.add_argument("--why", action="store_true", help="say what was left to torch")
    options = parser.parse_args()
    if options.avx2 and not AVX2.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | AVX2)  # Torch reads them on loading.
    print(f"{'':28}{'eager ms':>9}{'traced ms':>10}{'gain':>7}{'set-up s':>9}{'torch':>6}   error")
    gains = []
    for name, build in CASES.items():
        if not any(word in name for word in options.words):
            continue
        torch.manual_seed(0)
        work = build()
        traced, setup, error = prepare(work)
        eager, replay = compare(work, traced)
        gains.append(eager / replay)
        explanation = traced.explain()
        print(
            f"{name:28}{eager * 1e3:9.2f}{replay * 1e3:10.2f}{gains[-1]:7.2f}{setup:9.2f}"
            f"{share_left_to_torch(explanation):6.0%}{error:8.0e}",
            flush=True,
        )
        if options.why:
            print(*re.findall(r".*left to torch.*\n", explanation + "\n"), sep="", end="")
    print(f"gain: geometric mean {statistics.geometric_mean(gains):.2f}, least {min(gains):.2f}")


if __name__ == "__main__":
    main()

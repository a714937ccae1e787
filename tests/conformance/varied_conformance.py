"""Hold general graphs to eager on PyTorch's operator samples: `make varied-conformance`.

A sample is recorded at two sizes and replayed at others, on memory next to unreadable pages.
"""

import argparse
import collections
import dataclasses
import functools
import multiprocessing
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import op_cases
import torch
import varied_cases
from fences import fenced_allocations, fenced_copies
from observing import assert_agree, is_dense, map_tensors, observe, tensors_in
from sweeping import stop_capturing

import eagertrace as et
from eagertrace.graph.autodiff import limits
from eagertrace.tracing.watch.listener import BUG

WANTED_SHARE = 0.9  # Of the entries that replay at all, these must serve a size that is new.
# Their kernels trust what their arguments hold, which other sizes make untrue.
UNCHECKED = ("_segment_reduce",)
# Other numbers name no mode of these, or ask for singular vectors that only rounding decides.
KEEP_NUMBERS = ("grid_sampler", "svd_lowrank", "pca_lowrank")
# What varies, and where the backward pass is.
WAYS = {
    "sizes": (varied_cases.with_other_sizes, None),
    "sizes, backward inside": (varied_cases.with_other_sizes, "inside"),
    "sizes, backward after": (varied_cases.with_other_sizes, "after"),
    "named sizes": (varied_cases.with_named_sizes, None),
    "numbers": (varied_cases.with_other_numbers, None),
    "numbers, backward inside": (varied_cases.with_other_numbers, "inside"),
}


@dataclasses.dataclass
class Report:
    outcomes: dict[str, str] = dataclasses.field(default_factory=dict)  # By way.
    faults: list[str] = dataclasses.field(default_factory=list)
    calls: int = 0  # That a general graph has served.


def _with_gradients(result, values):
    results = result if isinstance(result, tuple | list) else [result]
    outputs = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
    leaves = [x for x in values if isinstance(x, torch.Tensor) and x.requires_grad]
    seeds = [output.detach() * 0.5 + 1 for output in outputs]
    gradients = outputs and torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
    return [output.detach() for output in outputs], gradients


def _followed_by_backward(function):
    return lambda *values: _with_gradients(function(*values), values)


def _samples(entry, dtype, has_gradients, chance):
    seed = chance.randrange(1 << 30)
    generate = functools.partial(entry.sample_inputs_func, entry, "cpu", dtype, has_gradients)
    samples = [varied_cases.Sample.of(*x) for x in op_cases.samples_of(generate, seed)]
    chance.shuffle(samples)
    return sorted(samples, key=_is_unsuitable)


def _is_unsuitable(sample):
    counts = [x.numel() for x in tensors_in(sample.values)]
    return not sample.sizes, not all(0 < count < varied_cases.LARGEST / 4 for count in counts)


def check_entry(name, seed, ways, only_eager=False):
    entry, report, chance = op_cases.entries()[name], Report(), random.Random(f"{name} {seed}")
    limits.FEWEST_NODES = 0  # A single op would otherwise keep torch's backward.
    dtypes = [dtype for dtype in op_cases.DTYPES if entry.supports_dtype(dtype, "cpu")]
    dtype = chance.choice(dtypes) if seed and dtypes else [*dtypes, None][0]
    for way in ways if dtype else ():
        (vary, backward), chance = WAYS[way], random.Random(f"{name} {seed} {way}")
        if way.startswith("numbers") and name.startswith(KEEP_NUMBERS):
            continue
        if backward and not op_cases.has_gradients(entry, dtype, "cpu"):
            continue
        for sample in _samples(entry, dtype, bool(backward), chance)[:8]:
            body = "return gradients({}, [{}])" if backward == "inside" else "return {}"
            function = sample.define(entry.op, body, gradients=_with_gradients)
            around = _followed_by_backward if backward == "after" else lambda each: each
            if observe(around(function), sample.values).error:
                continue
            report.outcomes[way] = "nothing varies"
            if (series := vary(sample, around(function), chance)) is None:
                continue
            layout = op_cases.LAYOUTS[chance.choice(["contiguous", *op_cases.LAYOUTS])]
            check = Check(entry, dtype, function, around, layout, series.dynamic)
            if only_eager:
                check.run_eagerly(series)
                break
            try:
                report.outcomes[way] = check.run(series)
            except AssertionError as fault:
                report.outcomes[way] = "wrong"
                report.faults.append(f"{name}, {way}, op({sample.text}) {fault}".partition("\n")[0])
            report.calls += check.served
            break
    return report


class Check:
    def __init__(self, entry, dtype, function, around, layout, dynamic):
        self.entry, self.dtype, self.layout, self.served = entry, dtype, layout, 0
        self.traced = et.trace(function, dynamic=dynamic)
        self.plain = around(function)
        self.call = around(self.traced)

    def run_eagerly(self, series):
        for values in (*series.recorded, *series.replayed):
            observe(self.plain, fenced_copies(map_tensors(self.layout, values)), copy=False)

    def run(self, series):
        with fenced_allocations():
            for values in series.recorded:
                self.compare(values)
            for _ in range(3):  # A first call has had to settle, or a value that is read differs.
                if self.compare(series.recorded[-1]):
                    break
            if not self.traced.stats.replays:
                return "eager"
            stop_capturing(self.traced)
            self.served = sum(map(self.compare, series.replayed))
        return "general" if self.served else "pinned"

    def compare(self, values):
        """Whether the call was replayed, and gave a result."""
        values, replays = map_tensors(self.layout, values), self.traced.stats.replays
        expected, actual = (
            observe(each, fenced_copies(values), copy=False) for each in (self.plain, self.call)
        )
        assert not any(BUG in text for text in actual.refusals), actual.refusals
        fault = self._difference(actual, expected)
        if fault and not expected.error and self.dtype is not torch.float64:
            fault = not self._is_as_near_to_float64(actual, expected, values) and fault
        if fault and not expected.error and self._leaves_memory_unwritten(expected, values):
            fault = self._difference(actual, expected, values=False)
        assert not fault, f"on {', '.join(map(_described, values))}: {fault}"
        return self.traced.stats.replays > replays and not expected.error

    def _difference(self, actual, expected, values=True):
        values = values and not self.entry.has_nondeterministic_output
        precision = self.dtype if self.dtype.is_floating_point else torch.float32
        for found, wanted in zip(tensors_in(actual.result), tensors_in(expected.result)):
            if _strides_that_step(found) == _strides_that_step(wanted):
                found.data = found.data.as_strided(wanted.shape, wanted.stride())
        try:
            assert_agree(actual, expected, values=values, precision=precision)
        except AssertionError as fault:
            return str(fault)
        return None

    def _leaves_memory_unwritten(self, expected, values):
        """Whether eager returns some of it. In this mode torch fills fresh tensors with NaN."""
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            filled = observe(self.plain, values)
        finally:
            torch.use_deterministic_algorithms(False)
        pairs = zip(tensors_in(filled.result), tensors_in(expected.result))
        return any((new.isnan() & ~old.isnan()).any() for new, old in pairs if is_dense(new))

    def _is_as_near_to_float64(self, actual, expected, values):
        """Long sums and ill-conditioned ops round differently, in eager too."""
        exact = observe(self.plain, map_tensors(_widened, values))
        if exact.error or self._difference(actual, expected, values=False):
            return False
        results = (tensors_in([each.result, each.arguments]) for each in (actual, expected, exact))
        sizes = [_error(x, torch.zeros_like(x)) for x in tensors_in([exact.result, values])]
        least = 1e-5 * max(size for size in (0, *sizes) if size < 1e30)  # Large terms may cancel.
        return all(_error(a, c) <= max(4 * _error(b, c), least) for a, b, c in zip(*results))


def _strides_that_step(tensor):
    if not is_dense(tensor):
        return object()
    return [(size, stride * (size > 1)) for size, stride in zip(tensor.shape, tensor.stride())]


def _widened(tensor):
    wide = tensor.detach().double() if tensor.is_floating_point() else tensor.detach()
    return wide.requires_grad_(tensor.requires_grad)


def _error(found, exact):
    found, exact = (each.detach().to_dense().to(torch.complex128) for each in (found, exact))
    apart = (found - exact).abs().nan_to_num(torch.inf, torch.inf)
    apart = apart.masked_fill((found == exact) | (found.isnan() & exact.isnan()), 0)
    return min(apart.max().item(), 1e300) if apart.numel() else 0


def _described(item):
    is_tensor = isinstance(item, torch.Tensor) and is_dense(item)
    return f"{item.dtype}{list(item.shape)}{item.stride()}" if is_tensor else f"{item!r:.30}"


class Worker:
    """Checks run in another process, so that a crash is one entry's fault."""

    def __init__(self):
        self.context, self.pool = multiprocessing.get_context("forkserver"), None
        samples = "torch.testing._internal.common_methods_invocations"
        self.context.set_forkserver_preload(["eagertrace", samples])

    def check(self, *arguments):
        """None if the process crashed."""
        self.pool = self.pool or ProcessPoolExecutor(1, self.context)
        try:
            return self.pool.submit(check_entry, *arguments).result()
        except BrokenProcessPool:
            self.pool = None
            return None

    def report(self, name, seed, ways):
        if report := self.check(name, seed, ways):
            return report
        if len(ways) > 1:
            parts = [self.report(name, seed, [way]) for way in ways]
            outcomes = {way: outcome for part in parts for way, outcome in part.outcomes.items()}
            return Report(outcomes, [x for part in parts for x in part.faults])
        if self.check(name, seed, ways, True) is None:
            return Report({ways[0]: "torch crashes"})
        return Report({ways[0]: "wrong"}, [f"{name}, {ways[0]}: the process crashed"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="entries of op_db; all by default")
    parser.add_argument("--seed", type=int, default=0, help="any but 0 also draws the dtype")
    parser.add_argument("--ways", nargs="+", default=list(WAYS), choices=WAYS)
    parser.add_argument("--every", type=int, default=1, help="take only one entry in so many")
    parser.add_argument("--here", action="store_true", help="check in this very process")
    options = parser.parse_args()
    names = options.names or list(op_cases.entries())[options.seed % options.every :: options.every]
    names = [name for name in names if not name.startswith(UNCHECKED)]
    check = check_entry if options.here else Worker().report
    counts, calls = collections.Counter(), 0
    for name in names:
        report = check(name, options.seed, options.ways)
        counts.update(report.outcomes.items())
        calls += report.calls
        for fault in report.faults:
            print(f"WRONG {fault}", flush=True)
        if report.outcomes.get("sizes", "general") != "general":
            print(f"{name}: {report.outcomes['sizes']}", flush=True)

    outcomes = ["general", "pinned", "nothing varies", "eager", "torch crashes", "wrong"]
    print(f"\n{'':26}" + "".join(f"{outcome:>16}" for outcome in outcomes))
    for way in options.ways:
        print(f"{way:26}" + "".join(f"{counts[way, outcome]:16,}" for outcome in outcomes))
    general = counts["sizes", "general"]
    replaying = general + counts["sizes", "pinned"] + counts["sizes", "nothing varies"]
    print(f"{general} of {replaying} entries serve a new size. {calls:,} calls were compared.")
    is_wrong = any(counts[way, "wrong"] for way in WAYS)
    return is_wrong or general < WANTED_SHARE * replaying


if __name__ == "__main__":
    sys.exit(main())

"""Hold `trace` to eager on PyTorch's own operator samples: `make conformance`."""

import argparse
import collections
import dataclasses
import faulthandler
import multiprocessing
import random
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import op_cases
import torch
from compiled import has_native_backward, left_to_torch, native_programs
from observing import assert_agree, is_dense, map_tensors, observe, tensors_in

import eagertrace as et
from eagertrace.graph.autodiff import limits
from eagertrace.tracing.traced import tracing_of
from eagertrace.tracing.watch.listener import BUG

WANTED_SHARE = 0.95  # Of the entries that eager can run on the device, these must replay.
# The entries that may have an excuse. It is not to grow.
EXCUSED = {"cov"}
EXCUSED |= {f"nn.functional.{name}" for name in ("local_response_norm", "normalize", "rms_norm")}
# Of 0.0 and -0.0, torch's vector loops pick another than its scalar ones.
EITHER_ZERO = {"max", "min", "maximum", "minimum", "clamp_min", "clamp_max"}


@dataclasses.dataclass
class Report:
    """What became of one entry. Cases are counted by way and outcome."""

    counts: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    faults: list[str] = dataclasses.field(default_factory=list)
    notes: set[str] = dataclasses.field(default_factory=set)

    @property
    def runs(self):
        return any(self.counts["plain", outcome] for outcome in ("replayed", "eager", "wrong"))

    @property
    def has_excuses(self):
        return any(outcome == "excused" for _, outcome in +self.counts)

    @property
    def replays(self):
        """Whether every plain call that eager accepts was replayed."""
        return bool(self.counts["plain", "replayed"]) and not self.counts["plain", "eager"]


def check_entry(name, device, seed, **selection):
    entry, report = op_cases.entries()[name], Report()
    chance = random.Random(f"{name} {seed}")
    limits.FEWEST_NODES = 0  # A single op would otherwise keep torch's backward.
    functions = []  # Kept alive, so that cases share compiled kernels.
    for case in op_cases.cases(entry, device, chance, **selection):
        try:
            outcomes = _check_case(entry, case, device, chance, functions, report)
        except AssertionError as fault:
            outcomes = ["wrong"]
            report.faults.append(f"{name}, {case.label}: {fault}".partition("\n")[0])
        report.counts.update((case.way, outcome) for outcome in outcomes)
    return report


def _check_case(entry, case, device, chance, functions, report):
    def decorate(function):
        functions.append(et.trace(function))
        return functions[-1]

    traced, plain = case.build(decorate), case.build(lambda function: function)
    function = functions[-1]
    refusals, outcomes = [], set()

    def compare(arguments, when):
        expected, actual = observe(plain, arguments, device), observe(traced, arguments, device)
        refusals.extend(actual.refusals)
        if _difference(entry, case, actual, expected) and _precision(case).itemsize == 2:
            # Weights that are closed over keep their first dtype, so float64 needs its own.
            widest = case.build(lambda function: function) if case.way == "weights" else plain
            _allow_for_eagers_error(actual, expected, widest, arguments, device)
        if fault := _difference(entry, case, actual, expected):
            excuse = _excuse(entry, case, actual, expected, plain, arguments, device)
            assert excuse, f"{when}, {fault}"
            report.notes.add(f"{case.way}: agrees with eager {excuse}")
            outcomes.add("excused")
        return expected.error

    if compare(case.captured, "captured"):
        return {"raised", *outcomes}
    compare(case.replayed, "on other values")
    for _ in range(3):  # A value that Python reads has differed, or a first call had to settle.
        if not function.stats.replays and not refusals:
            compare(case.captured, "on the captured values")
    assert not any(BUG in text for text in refusals), refusals[0]
    if not function.stats.replays:
        reasons = (text.partition("because ")[2].partition("\n")[0] for text in refusals)
        report.notes.update(f"{case.way}: runs eagerly, because {reason}" for reason in reasons)
        return {"eager", *outcomes}
    if case.way == "backward after":  # The first backward of a replay is compiled afterwards.
        compare(case.replayed, "with its backward compiled")
    # Only a function's first graph is compiled at once.
    assert tracing_of(function)._latest.replay.is_compiled or function.stats.captures > 1
    if (has_native_backward if case.way == "backward after" else native_programs)(function):
        outcomes.add("native")
        if left_to_torch(function).keys() <= {"plain_gradient"}:
            compare(_with_specials(entry, case, chance), "on special values")
    return {"replayed", *outcomes}


def _difference(entry, case, actual, expected):
    resizes_out = case.way == "error" and "out" in case.captured[2]
    is_elementwise = type(entry).__name__.endswith("UfuncInfo") and "backward" not in case.way
    try:
        assert_agree(
            actual,
            expected,
            values=not (entry.has_nondeterministic_output or resizes_out),
            zeros=is_elementwise and entry.name not in EITHER_ZERO,
            precision=_precision(case),
        )
    except AssertionError as fault:
        return str(fault)
    return None


def _precision(case):
    """The narrowest dtype on the way."""
    if "autocast" in case.way:
        return torch.bfloat16
    return case.dtype if case.dtype and case.dtype.is_floating_point else torch.float32


def _allow_for_eagers_error(actual, expected, plain, arguments, device):
    """In half precision, cancellation can leave eager with no right digit.

    So elements are taken as expected if, against float64, they err by at most twice eager's worst.
    """
    exact = observe(plain, map_tensors(_widened, arguments), device)
    for ours, eager, true in zip(*(tensors_in(x.result) for x in (actual, expected, exact))):
        if ours.shape == eager.shape == true.shape and ours.is_floating_point() and ours.numel():
            worst = (eager.data - true.data).abs().nan_to_num(0, 0).max()
            is_near = (ours.data == true.data) | ((ours.data - true.data).abs() <= 2 * worst)
            eager.data.copy_(ours.data.where(is_near, eager.data))


def _excuse(entry, case, actual, expected, plain, arguments, device):
    """Why a difference is none that the promise rules out, if it is not."""
    if case.way.startswith("backward") and not expected.error:
        # Eager adds up gradients in place where it can. Out of place, such strides are renumbered.
        for found, wanted in zip(tensors_in(actual.result), tensors_in(expected.result)):
            if _strides_that_step(found) == _strides_that_step(wanted):
                found.data = found.data.as_strided(wanted.shape, wanted.stride())
        if not _difference(entry, case, actual, expected):
            return "but for the stride of a dimension of size 1"
    if case.dtype is torch.float32 and case.way != "weights" and not expected.error:
        exact = observe(plain, map_tensors(_widened, arguments), device)
        for rounded, tensor in zip(tensors_in(expected.result), tensors_in(exact.result)):
            rounded.data.copy_(tensor.detach())
        if not _difference(entry, case, actual, expected):
            return "in float64"
    return None


def _strides_that_step(tensor):
    if not is_dense(tensor):
        return object()
    return [(size, stride * (size > 1)) for size, stride in zip(tensor.shape, tensor.stride())]


def _widened(tensor):
    dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to(dtype).requires_grad_(tensor.requires_grad)


def _with_specials(entry, case, chance):
    """NaN, infinities and zeros, but for those on which torch's own kernels disagree."""
    input, *rest = case.replayed
    zeros, infinities = [0.0, -0.0], [torch.inf, -torch.inf]
    specials = [torch.nan, *zeros, *infinities]
    if ".conv" in entry.name:  # Some multiply the padding by an infinite weight or gradient.
        specials = zeros if case.way.startswith("backward inside") else specials
        return op_cases.with_specials(input, chance, specials), *rest
    if re.search("gelu|(batch|layer|group|instance)_norm", entry.name):
        specials = [torch.nan, *zeros]  # An infinity stays one in some, and becomes NaN in others.
    if re.search("hardtanh|relu6", entry.name) and case.way.startswith("backward"):
        specials = [*zeros, *infinities]  # At NaN, only the scalar loop passes the gradient on.
    return op_cases.with_specials(case.replayed, chance, specials)


def _reports(selections, **options):
    """Check each entry in another process, so that a crash is one entry's fault."""
    pool = None
    for name, selection in selections:
        pool = pool or ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), faulthandler.enable
        )
        try:
            yield name, pool.submit(check_entry, name, **options, **selection).result()
        except BrokenProcessPool:
            pool = None
            yield name, Report(faults=[f"{name}: the process crashed"])
        except Exception as error:
            yield name, Report(faults=[f"{name}: the check itself raised {error!r}"])
    if pool is not None:
        pool.shutdown()


def _slice(names):
    """One entry in four, each in one dtype and one layout."""
    chance = random.Random(0)
    for name in names[::4]:
        entry = op_cases.entries()[name]
        dtypes = [dtype for dtype in op_cases.DTYPES if entry.supports_dtype(dtype, "cpu")]
        dtype, layout = (
            chance.choice(dtypes[:1] + dtypes or [torch.float32]),
            chance.choice([*op_cases.LAYOUTS]),
        )
        yield name, {"dtypes": [dtype], "layouts": [layout]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="entries of op_db; all by default")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--samples", type=int, default=1, help="for each dtype, way and layout")
    parser.add_argument("--ways", default="", help="only those with this in their names")
    parser.add_argument("--slice", action="store_true", help=_slice.__doc__)
    options = vars(parser.parse_args())
    names = options.pop("names") or list(op_cases.entries())
    selections = _slice(names) if options.pop("slice") else [(name, {}) for name in names]

    counts, reports = collections.Counter(), {}
    for name, report in _reports(selections, **options):
        counts += report.counts
        reports[name] = report
        for fault in report.faults:
            print(f"WRONG {fault}", flush=True)
        for note in sorted(report.notes):
            print(f"{name}, {note}", flush=True)

    outcomes = ["replayed", "native", "eager", "raised", "excused", "wrong"]
    print(f"\n{'':26}" + "".join(f"{outcome:>10}" for outcome in outcomes))
    for way in dict.fromkeys(way for way, _ in counts):
        print(f"{way:26}" + "".join(f"{counts[way, outcome]:10,}" for outcome in outcomes))
    tried = sum(report.runs for report in reports.values())
    replaying = sum(report.replays for report in reports.values())
    wrong = sum(bool(report.faults) for report in reports.values())
    print(f"{len(reports)} entries, {tried} run here: {replaying} replay, {wrong} wrong")
    excused = {name for name, report in reports.items() if report.has_excuses}
    if excused - EXCUSED:
        print(f"These entries need an excuse now: {', '.join(sorted(excused - EXCUSED))}")
        return True
    return bool(wrong) or replaying < WANTED_SHARE * tried


if __name__ == "__main__":
    sys.exit(main())

"""Hold `to_onnx` to eager on PyTorch's own operator samples: `make onnx-conformance`."""

import argparse
import collections
import contextlib
import dataclasses
import faulthandler
import functools
import io
import logging
import multiprocessing
import random
import re
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import onnx
import onnx_cases
import op_cases
import torch

import eagertrace as et

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in onnx_cases.ELEMENT_TYPES}
RUNTIMES = {
    "ONNX Runtime": onnx_cases.onnx_runtime,
    "the reference evaluator": onnx_cases.reference_evaluator,
}
# Of an element, and a tenth of that of the largest element.
TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# Their second result is a position, and among equal elements torch promises none.
EITHER_POSITION = {"topk", "kthvalue", "median", "nanmedian", "mode"}
# They need their elements in order, which repeating some would undo.
ORDERED = {"searchsorted", "bucketize"}
# Torch leaves open what NaN or infinity does to these, or it follows from the order of its steps:
# casts to integers, running means, searches in sorted data, and products with weights of zero.
UNSURE_AT_SPECIALS = (
    "^(byte|char|short|int|long|bucketize|searchsorted)$|_mean$|(batch|layer|group|instance)_norm"
    "|conv|bilinear|attention|linalg.det|interpolate|upsample|grid_sampl"
    "|log_softmax|cross_entropy"  # Only the reference evaluator differs on these.
)
OUTCOMES = ["right", "runtime only", "refused", "not captured", "wrong"]
RIGHT = {"right", "runtime only"}


@dataclasses.dataclass
class Report:
    """What became of one entry. Cases are counted by dtype, kind of sizes and outcome."""

    counts: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    faults: list[str] = dataclasses.field(default_factory=list)
    refusals: set[str] = dataclasses.field(default_factory=set)
    is_right_in_torch: bool = False

    @property
    def outcomes(self):
        """Those of the cases that both exporters are given."""
        return {outcome for outcome in OUTCOMES if self.counts["float32", "fixed", outcome]}

    @property
    def exports(self):
        return bool(self.outcomes) and self.outcomes <= RIGHT


def check_entry(name, dtypes, seed, samples, sizes, beside_torch):
    warnings.simplefilter("ignore")
    entry, report = op_cases.entries()[name], Report()
    chance = random.Random(f"{name} {seed}")
    for dtype in (each for each in dtypes if entry.supports_dtype(DTYPES[each], "cpu")):
        count = samples * (3 if dtype == "float32" else 1)
        cases = list(onnx_cases.cases(entry, DTYPES[dtype], seed, count))
        for kind in sizes:
            for case in cases if kind == "fixed" else cases[:samples]:
                try:
                    outcome = _check_case(entry, case, kind, chance, report)
                except AssertionError as fault:
                    outcome = "wrong"
                    report.faults.append(f"{name}, {case.label}, {kind}: {_brief(fault)}")
                report.counts[dtype, kind, outcome] += outcome is not None
        if beside_torch and dtype == "float32" and cases:
            report.is_right_in_torch = all(_is_right_in_torch(entry, case) for case in cases)
    return report


def _check_case(entry, case, kind, chance, report):
    trials, dynamic = [case.tensors], None
    if kind == "named":
        if not (sizes := sorted({n for x in case.tensors for n in x.shape if n > 1})):
            return None
        size = chance.choice(sizes)
        named = [{d: "n" for d, n in enumerate(x.shape) if n == size} for x in case.tensors]
        dynamic = {f"tensors[{at}]": dims for at, dims in enumerate(named) if dims}
        for other in [1] if entry.name in ORDERED else [1, size + 3]:
            trials.append([onnx_cases.resized(x, size, other) for x in case.tensors])
    elif not re.search(UNSURE_AT_SPECIALS, entry.name):
        trials.append([onnx_cases.with_specials(x, chance) for x in case.tensors])
    try:
        graph = et.capture(case.function, [x.clone() for x in case.tensors], dynamic=dynamic)
    except et.TraceError:
        return "not captured"
    with tempfile.TemporaryDirectory() as folder:
        try:
            graph.to_onnx(path := Path(folder, "model.onnx"))
        except et.FormatError as error:
            reason = str(error).partition("ONNX: ")[2]
            assert re.search(r"\.py:\d+|returns no tensor", reason), f"no line in: {reason}"
            report.refusals.add(re.sub(r" \(?\S+\.py:\d+\)?", "", reason))
            return "refused"
        model = onnx.load(path)
    with _blaming("the checker"):
        onnx.checker.check_model(model, full_check=True)
    try:
        for name, load in RUNTIMES.items():
            with _blaming(name):
                run = load(model)
            for tensors in trials:
                with _blaming(f"{name} on {[list(x.shape) for x in tensors]}"):
                    _check_run(entry, case, graph, run, tensors)
    except AssertionError:
        if name == "ONNX Runtime" or not any(map(_misleads_the_evaluator, model.graph.node)):
            raise
        return "runtime only"
    return "right"


def _misleads_the_evaluator(node):
    """Where the reference evaluator is at odds with both torch and ONNX Runtime."""
    given = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    is_grouped = node.op_type == "ConvTranspose" and given["group"] > 1
    return is_grouped or (node.op_type == "GridSample" and given["mode"] == b"cubic")


def _check_run(entry, case, graph, run, tensors):
    if (expected := case.eager(tensors)) is None:
        return
    try:
        found = run(tensors)
    except Exception:
        try:
            graph([x.clone() for x in tensors])
        except Exception:
            return  # The graph refuses these sizes too.
        raise
    _assert_agree(entry, case, tensors, found, expected)


@contextlib.contextmanager
def _blaming(name):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{name}: {error} {error.__cause__ or ''}") from error


def _brief(error):
    return " ".join(str(error).split())[:330]


def _assert_agree(entry, case, tensors, found, expected):
    expected = [x for x in expected if torch.is_tensor(x)]
    types = [[(x.dtype, list(x.shape)) for x in results] for results in (found, expected)]
    assert types[0] == types[1], f"gives {types[0]} for {types[1]}"
    if entry.has_nondeterministic_output:
        return
    if entry.name in EITHER_POSITION and len(found) == 2:
        found, expected = (_with_elements(tensors[0], *each) for each in (found, expected))
    floats = [x.dtype for x in (*tensors, *expected) if x.is_floating_point()]
    tolerance = max((TOLERANCES[dtype] for dtype in floats), default=0)
    try:
        _assert_close(found, expected, tolerance)
    except AssertionError:  # It is no fault to round less than eager does.
        exact = case.eager([x.double() if x.is_floating_point() else x for x in tensors])
        if exact is None or not all(x.is_floating_point() for x in found):
            raise
        _assert_close(found, [x.to(y.dtype) for x, y in zip(exact, found)], tolerance)


def _with_elements(x, values, positions):
    """The values, and what the positions point at along each dimension where that gives them."""
    fitting = []
    for dim in range(x.ndim):
        with contextlib.suppress(RuntimeError):
            kept = positions if positions.ndim == x.ndim else positions.unsqueeze(dim)
            elements = x.gather(dim, kept).view(values.shape)
            fitting.append(torch.allclose(elements, values, 0, 0, equal_nan=True))
    return [values, torch.tensor(any(fitting) or not x.ndim)]


def _assert_close(found, expected, tolerance):
    for x, y in zip(found, expected):
        relative = tolerance if y.is_floating_point() else 0
        largest = y.double().nan_to_num(0, 0, 0).abs().max().item() if y.numel() else 0
        absolute = relative * max(largest, 1) / 10
        torch.testing.assert_close(x, y, rtol=relative, atol=absolute, equal_nan=True)


class _Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(list(tensors))


@functools.cache
def _prepare_torch():
    """It would parse its whole library of functions for each export, which doubles the time."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))
    logging.disable()


def _is_right_in_torch(entry, case):
    """Only ONNX Runtime judges it, only on the sample, and a complex number may be two floats."""
    expected = [torch.as_tensor(x) for x in case.eager(case.tensors) if x is not None]
    expected = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in expected]
    _prepare_torch()
    try:
        with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
            tensors = tuple(x.clone() for x in case.tensors)
            program = torch.onnx.export(_Module(case.function).eval(), tensors, verbose=False)
        found = onnx_cases.onnx_runtime(program.model_proto)(case.tensors)
        _assert_agree(entry, case, case.tensors, found, expected)
    except Exception:
        return False
    return True


def _names():
    return list(op_cases.entries())


def _start():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), faulthandler.enable)


def _reports(names, is_slice, dtypes, jobs, **options):
    """Check each entry in another process, so that a crash is one entry's fault."""
    idle = [_start() for _ in range(jobs)]

    def check(name):
        chosen = [random.Random(name).choice(dtypes[:1] * 5 + dtypes)] if is_slice else dtypes
        worker = idle.pop()
        try:
            return worker.submit(check_entry, name, chosen, **options).result()
        except BrokenProcessPool:
            worker = _start()
            return Report(faults=[f"{name}: the process crashed"])
        except Exception as error:
            return Report(faults=[f"{name}: the check itself raised {_brief(repr(error))}"])
        finally:
            idle.append(worker)

    names = (names or idle[0].submit(_names).result())[:: 12 if is_slice else 1]
    with ThreadPoolExecutor(jobs) as threads:
        yield from zip(names, threads.map(check, names))
    for worker in idle:
        worker.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="entries of op_db; all by default")
    add("--seed", type=int, default=0)
    add("--samples", type=int, default=1, help="for each dtype; thrice that for fixed float32")
    add("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    add("--sizes", nargs="+", choices=["fixed", "named"], default=["fixed", "named"])
    add("--beside-torch", action="store_true", help="count torch.onnx.export too; needs onnxscript")
    add("--jobs", type=int, default=1, help="processes")
    add("--slice", dest="is_slice", action="store_true", help="one entry in twelve, in one dtype")
    options = vars(parser.parse_args())

    counts, reports = collections.Counter(), []
    for name, report in _reports(**options):
        counts += report.counts
        reports.append(report)
        for fault in report.faults:
            print(f"WRONG {fault}", flush=True)
        for reason in sorted(report.refusals):
            print(f"{name} is refused: {reason}", flush=True)
        if report.is_right_in_torch and not report.exports:
            print(f"{name} is right only in torch.onnx.export", flush=True)

    print(f"\n{'':18}" + "".join(f"{outcome:>14}" for outcome in OUTCOMES))
    for kind in options["sizes"]:
        for dtype in options["dtypes"]:
            row = "".join(f"{counts[dtype, kind, outcome]:14,}" for outcome in OUTCOMES)
            print(f"{dtype + ', ' + kind:18}{row}")
    tried = sum(bool(report.outcomes) for report in reports)
    ours = sum(report.exports for report in reports)
    theirs = sum(report.is_right_in_torch for report in reports)
    wrong = sum(bool(report.faults) for report in reports)
    print(f"{len(reports)} entries, {wrong} wrong. Of {tried} run in float32, {ours} export.")
    if options["beside_torch"]:
        print(f"torch.onnx.export gets {theirs} of those right.")
    return bool(wrong) or (options["beside_torch"] and not 0 < theirs <= ours)


if __name__ == "__main__":
    sys.exit(main())

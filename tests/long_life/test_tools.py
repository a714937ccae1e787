"""Notebooks, Ctrl-C, debuggers, profilers and threads leave it right, and leave no hook behind."""

import contextlib
import cProfile
import gc
import io
import itertools
import os
import pdb
import pstats
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import coverage
import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from torch import nn
from traitlets.config import Config

from eagertrace import trace
from eagertrace.ops import symbolic
from eagertrace.ops.private import torch_modes

X = torch.ones(2)


def hooks():
    tools = [sys.monitoring.get_tool(n) for n in range(6)] if hasattr(sys, "monitoring") else []
    modes = torch_modes.is_transformed(), torch.autograd.is_multithreading_enabled()
    return sys.gettrace(), sys.getprofile(), gc.isenabled(), tools, modes, symbolic.slot.recorder


@pytest.fixture(autouse=True)
def no_hook_is_left_behind():
    before = hooks()
    yield
    assert hooks() == before


def scaled():
    settings = SimpleNamespace(gain=2)

    def scale(x):
        gain = settings.gain
        return x * gain

    return trace(scale), settings


def assert_replays_and_follows(traced, settings):
    for settings.gain in (2, 5):
        replays = traced.stats.replays
        assert [traced(X)[0] for _ in range(3)] == [settings.gain] * 3
        assert traced.stats.replays > replays


@pytest.fixture
def cell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.syspath_prepend(tmp_path)
    shell = InteractiveShell(config=Config({"HistoryManager": {"enabled": False}}))

    def run(text):
        result = shell.run_cell(text)
        result.raise_error()
        return result.result

    run("import torch\nfrom eagertrace import trace\nx = torch.ones(1)")
    return run


def test_cells_that_are_run_again(cell):
    definition = "@trace(strict=True)\ndef f(x):\n    return helper(x) * gain"
    calls = "[f(x).item() for _ in range(3)]"
    cell("gain = 2\ndef helper(x): return x + 1\n" + definition)
    assert [cell(calls) for _ in range(5)] == [[4] * 3] * 5
    assert cell("f.stats.captures") == 1
    for change, expected in [("gain = 3", 6), ("def helper(x): return x + 2", 9), (definition, 9)]:
        cell(change)
        assert cell(calls) == [expected] * 3
    assert cell("f.stats.replays") == 2


RELOADED = """
import torch
from eagertrace import trace
def helper(x): return x + {0}
@trace
def outer(x): return helper(x) * {0}
class Net(torch.nn.Module):
    def forward(self, x): return x * {0}
    @trace
    def score(self, x): return x - {0}
"""


@pytest.mark.parametrize("mode", ["2", "2 --full"])
def test_autoreload(cell, tmp_path, monkeypatch, mode):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    path = tmp_path / "reloaded.py"
    path.write_text(RELOADED.format(2))
    cell(f"%load_ext autoreload\n%autoreload {mode}\nfrom reloaded import helper, outer, Net")
    cell("net = Net(); functions = [trace(helper), outer, trace(net)]")
    calls = "[[f(x).item() for f in (*functions, net.score)] for _ in range(3)]"
    try:
        assert cell(calls) == [[3, 6, 2, -1]] * 3
        path.write_text(RELOADED.format(10))
        os.utime(path, (0, path.stat().st_mtime + 10))
        assert cell(calls) == [[11, 110, 10, -9]] * 3
    finally:
        del sys.modules["reloaded"]


def interrupt(*_):
    raise KeyboardInterrupt


def test_an_interrupt_at_each_call_around_a_capture():
    """Signals arrive as a function starts, or as one written in C returns."""
    before, names = hooks(), {"run", "stop", "_start", "_install", "_remove", "hold", "release"}
    names |= {"install", "remove", "without", "_call", "remove_mode"}

    for moment in itertools.count():
        traced, settings = scaled()
        moments = itertools.count()

        def profile(frame, event, _, moment=moment, moments=moments):
            is_point = event in ("call", "c_return") and frame.f_code.co_name in names
            if is_point and next(moments) == moment:
                interrupt()

        sys.setprofile(profile)
        with contextlib.suppress(KeyboardInterrupt):
            traced(X)
        sys.setprofile(before[1])
        assert hooks() == before, moment
        assert_replays_and_follows(traced, settings)
        if next(moments) <= moment:
            break
    assert moment > 20


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer that sends signals")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("calls_before", [0, 1], ids=["capture", "compile"])
def test_interrupts_at_any_time(calls_before):
    before, handler = hooks(), signal.signal(signal.SIGALRM, interrupt)
    interrupted = 0
    try:
        for step in range(24):
            model = nn.Sequential(nn.Linear(2, 3 + step), nn.Tanh()).requires_grad_(False)
            traced = trace(model)
            for _ in range(calls_before):
                traced(X)
            try:
                signal.setitimer(signal.ITIMER_REAL, (0.0002 + 0.001 * calls_before) * (step + 1))
                traced(X)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupted += 1
            assert hooks() == before
            torch.set_grad_enabled(True)  # Torch's own `no_grad` can be cut short too.
            for x in torch.randn(3, 2):
                torch.testing.assert_close(traced(x), model(x))
            assert traced.stats.replays >= 2
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
    assert interrupted


@pytest.mark.filterwarnings("ignore::eagertrace.TraceWarning")
def test_pdb_steps_into_a_first_call():
    (traced, settings), output, previous = scaled(), io.StringIO(), sys.gettrace()
    line = traced.__wrapped__.__code__.co_firstlineno + 2
    commands = io.StringIO(
        f"break {__file__}:{line}\ncontinue\np 'gain', gain\nclear 1\ncontinue\n"
    )
    pdb.Pdb(stdin=commands, stdout=output, nosigint=True, readrc=False).runcall(lambda: traced(X))
    sys.settrace(previous)
    assert "('gain', 2)" in output.getvalue()
    assert_replays_and_follows(traced, settings)


def test_cprofile_sees_a_capture():
    traced, settings = scaled()
    with cProfile.Profile() as profile:
        assert_replays_and_follows(traced, settings)
    assert "scale" in [name for _, _, name in pstats.Stats(profile).stats]


@pytest.mark.parametrize("core", ["ctrace", "pytrace", *["sysmon"] * hasattr(sys, "monitoring")])
def test_coverage_sees_a_capture(core, monkeypatch):
    monkeypatch.setenv("COVERAGE_CORE", core)
    traced, settings = scaled()
    measure = coverage.Coverage(data_file=None, include=[__file__])
    with measure.collect():
        assert_replays_and_follows(traced, settings)
    first = traced.__wrapped__.__code__.co_firstlineno
    assert {first + 1, first + 2} <= set(measure.get_data().lines(__file__))


def test_threads_capture_and_replay_at_once():
    import torch._dynamo

    stance, interval = torch_modes.compiler_stance(), sys.getswitchinterval()
    shared, barrier = trace(lambda x: x.exp() + 1), threading.Barrier(4, timeout=60)

    def work(_):
        barrier.wait()
        for _ in range(3):
            assert_replays_and_follows(*scaled())
            torch.testing.assert_close(shared(X), X.exp() + 1)

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert torch_modes.compiler_stance() is stance


def test_a_first_call_keeps_no_argument_alive():
    gc.disable()
    try:
        reference, traced = weakref.ref(x := torch.ones(2)), scaled()[0]
        traced(x)
        del x
        assert reference() is None
    finally:
        gc.enable()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)

    @trace(strict=True)
    def score(self, x):
        return self.linear(x).relu()


class Agent:
    def __init__(self):
        self.linear = nn.Linear(2, 2)

    @trace(strict=True)
    def score(self, x):
        return self.linear(x).relu()


@pytest.mark.parametrize("cls", [Block, Agent])
def test_a_traced_method_keeps_no_instance_alive(cls):
    survivor, references = cls(), []
    for _ in range(3):
        instance = cls()
        for each in (survivor, instance) * 3:
            torch.testing.assert_close(each.score(X), each.linear(X).relu())
        references += [weakref.ref(instance), weakref.ref(instance.linear.weight)]
    del instance, each
    gc.collect()
    assert [reference() for reference in references] == [None] * 6
    assert (cls.score.stats.captures, cls.score.stats.replays) == (4, 14)

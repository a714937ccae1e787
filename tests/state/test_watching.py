"""The watcher tells the listener what happens, and disturbs neither the call nor other tools."""

import contextlib
import cProfile
import gc
import io
import pdb
import pstats
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import coverage
import pytest
import torch
from state.reference import Tape, Traced
from torch import nn

from eagertrace.ops.private import cpython_private
from eagertrace.ops.variables.text import by_origins
from eagertrace.tracing.guards.assembly import bind
from eagertrace.tracing.guards.numbers import ComputedInput
from eagertrace.tracing.watch import access, frames
from eagertrace.tracing.watch.lessons import Lessons
from eagertrace.tracing.watch.listener import RAISED, Obstacle
from eagertrace.tracing.watch.watch import Watch

X = torch.ones(2)
settings = SimpleNamespace(gain=2)


def scale(x):
    gain = settings.gain
    return x * gain


def hooks():
    tools = [sys.monitoring.get_tool(n) for n in range(6)] if hasattr(sys, "monitoring") else []
    return sys.gettrace(), sys.getprofile(), gc.isenabled(), tools


@pytest.fixture(autouse=True)
def no_hook_is_left_behind():
    before = hooks()
    yield
    assert hooks() == before


def watch_of(function, *args, tape=None):
    return Watch(function, args, {}, tape or Tape(), Lessons())


def follows_the_gain(traced, monkeypatch):
    monkeypatch.setattr(settings, "gain", 5)
    return traced.stats.captures == 1 and traced(X)[0] == 5


def test_tensor_functions_and_attributes_are_told():
    def function(x):
        y = torch.add(x, 1).mul(other=2)
        y[0] = y[1:].data
        y.requires_grad = True
        return torch.ops.aten.neg.default(y).view(*(n for n in [2]))

    traced = Traced(function)
    traced(X)
    told = "add mul __getitem__ data __setitem__ requires_grad= neg.default view"
    assert traced.tape.told == told.split()


def test_the_listener_gets_results_and_failures():
    def function(x):
        try:
            x.view(3)
        except RuntimeError:
            return x.size(0)

    tape, results = Tape(), []
    tape.torch_call = lambda *_: results.append
    watch_of(function, X, tape=tape).run()
    assert results == [RAISED, 2]


def test_an_intercept_can_pause_and_read_through_a_helper():
    group, steps, results = {"rate": 0.5, "betas": (0.1, 0.2), "nesterov": False}, [], []

    numbers = []

    def update():
        steps.append(len(steps))
        return "updated"

    def intercept(frame):
        watch.pause()
        found = watch.watched(lambda: (group["nesterov"], group)[1])
        numbers.append(watch.watched_number(lambda: found["rate"]))
        numbers.append(watch.watched_number(lambda: found["betas"][1]))
        return lambda result: (results.append(result), watch.resume())

    tape = Tape()
    tape.intercepts = {update.__code__: intercept}
    watch = watch_of(lambda: (update(), settings.gain), tape=tape)
    binding = bind(watch, watch.run(), [])
    assert results == ["updated"]
    assert list(map(by_origins, numbers)) == ["group['rate']", "group['betas'][1]"]
    binding.computed += map(ComputedInput, numbers)
    group.update(rate=3.0, betas=(0.3, 0.4))
    assert binding.replay(lambda *numbers: results.append(numbers) or [], (), {}) == ("updated", 2)
    assert results[1] == (3, 0.4)
    group.update(nesterov=True, rate=None)
    assert binding.differences((), {}) == [
        "group['rate']  any float -> None",
        "group['nesterov']  False -> True",
    ]


def test_gradients_that_backward_leaves_are_stored():
    weight = nn.Parameter(torch.ones(2))

    def step(x):
        weight.grad = None
        (weight * x).sum().backward()

    tape = Tape()
    tape.intercepts = {torch.autograd.backward.__code__: lambda _: watch.touch(weight, "grad")}
    watch = watch_of(step, X, tape=tape)
    with tape:
        watch.run()
    binding = bind(watch, None, list(tape.used.values()))
    assert watch.obstacle is None
    assert binding.take_examples()[2] == [weight.grad]
    for gradient in (torch.randn(2), torch.randn(2)):
        binding.replay(lambda x, gradient=gradient: [gradient], (X,), {})
        assert weight.grad is gradient


def test_reads_of_what_the_call_changed_are_counted():
    flags, counts = SimpleNamespace(on=False, other=1), []

    def mark():
        counts.append(watch.changed_reads)

    def function():
        _ = flags.on, mark()
        flags.on = True
        _ = flags.other, mark(), flags.on, mark(), flags.on, mark()
        flags.on = False

    tape = Tape()
    tape.ignored.add(mark.__code__)
    watch = watch_of(function, tape=tape)
    watch.run()
    assert counts == [0, 0, 1, 2]


@contextlib.contextmanager
def without_mkldnn():
    before, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
    yield
    torch.backends.mkldnn.enabled = before


@pytest.mark.parametrize(
    "block",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.profiler.record_function("block"),
        lambda: torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        without_mkldnn,
        lambda: torch.device("cpu"),
    ],
)
def test_settings_that_are_put_back_are_no_obstacle(block, monkeypatch):
    # Importing torch's own test helpers, as other tests do, forbids setting its flags.
    monkeypatch.setattr(torch.backends.m, "__allow_nonbracketed_mutation_flag", True)

    def function(x):
        with block():
            return x + 1

    traced = Traced(function)
    for _ in range(2):
        traced(X)
    assert traced.obstacle is None


def test_having_used_torch_compile_is_no_obstacle():
    torch.compile(scale, backend="eager")(X)
    layers = nn.Sequential(nn.ReLU(), nn.Tanh())
    traced = Traced(lambda x: layers[:1](x))
    traced(X)
    assert traced.obstacle is None


def test_the_choice_of_attention_kernels_is_guarded():
    traced = Traced(lambda x: nn.functional.scaled_dot_product_attention(x, x, x))
    for _ in range(2):
        traced(torch.ones(1, 1, 2, 2))
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        traced(torch.ones(1, 1, 2, 2))
    assert (traced.stats.replays, traced.stats.captures) == (1, 2)


def test_a_mode_left_changed_is_an_obstacle():
    traced = Traced(lambda: torch.set_grad_enabled(False) and None)
    with torch.enable_grad():
        traced()
    assert traced.obstacle.reason == "it leaves torch.is_grad_enabled() changed"


@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
)
def test_the_callers_modes_are_guarded(mode):
    traced = Traced(lambda: None)
    for _ in range(3):
        traced()
    with mode():
        traced()
    assert (traced.stats.replays, bool(traced.differences)) == (2, True)


def test_the_recorders_obstacle_gets_the_users_line():
    def function(x):
        return nn.functional.relu(x)

    tape = Tape()
    tape.torch_call = lambda *_: watch.refuse(Obstacle("it is refused", ""))
    watch = watch_of(function, X, tape=tape)
    assert bind(watch, watch.run(), []) is None
    assert watch.obstacle.where == (__file__, function.__code__.co_firstlineno + 1)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_exceptions_pass_through(error):
    def function():
        raise error

    with pytest.raises(error):
        watch_of(lambda: function()).run()


def test_an_interrupt_inside_the_watcher_passes_through():
    def interrupt(*_):
        raise KeyboardInterrupt

    def patient():
        try:
            X.neg()
        except KeyboardInterrupt:
            return settings.gain

    tape = Tape()
    tape.torch_call = interrupt
    with pytest.raises(KeyboardInterrupt):
        watch_of(lambda: X.neg(), tape=tape).run()
    watch = watch_of(patient, tape=tape)
    assert watch.run() == 2
    assert watch.obstacle is not None


def test_a_fault_in_the_watcher_does_not_reach_the_call(monkeypatch):
    monkeypatch.setattr(access, "read_attribute", lambda *_: 1 / 0)
    watch = watch_of(scale, X)
    assert watch.run()[0] == 2
    assert "ZeroDivisionError" in watch.obstacle.reason


def test_an_untested_interpreter_is_an_obstacle(monkeypatch):
    monkeypatch.setattr(cpython_private, "IS_TESTED", False)
    watch = watch_of(scale, X)
    assert watch.run()[0] == 2
    assert "on this Python" in watch.obstacle.reason


def test_long_stretches_of_plain_python_end_the_watching(monkeypatch):
    monkeypatch.setattr(frames, "MAX_IDLE_STEPS", 100)
    watch = watch_of(lambda: sum(n * n for n in range(1000)))
    watch.run()
    assert "a lot of Python" in watch.obstacle.reason


def test_another_trace_function_gets_its_lines(monkeypatch):
    lines, traced, previous = [], Traced(scale), sys.gettrace()

    def follow(frame, event, argument):
        if frame.f_code is scale.__code__:
            lines.append((event, frame.f_lineno - scale.__code__.co_firstlineno))
            return follow

    sys.settrace(follow)
    try:
        traced(X)
        assert sys.gettrace() is follow
    finally:
        sys.settrace(previous)
    assert lines == [("call", 0), ("line", 1), ("line", 2), ("return", 2)]
    assert follows_the_gain(traced, monkeypatch)


def test_coverage_sees_the_call(monkeypatch):
    measure, traced = coverage.Coverage(data_file=None, include=[__file__]), Traced(scale)
    measure.start()
    try:
        traced(X)
    finally:
        measure.stop()
    first = scale.__code__.co_firstlineno
    assert {first + 1, first + 2} <= set(measure.get_data().lines(__file__))
    assert follows_the_gain(traced, monkeypatch)


def test_a_profiler_sees_the_call(monkeypatch):
    traced = Traced(scale)
    with cProfile.Profile() as profile:
        traced(X)
    assert "scale" in [name for _, _, name in pstats.Stats(profile).stats]
    assert follows_the_gain(traced, monkeypatch)


def test_a_debugger_can_stop_in_the_call():
    output, previous = io.StringIO(), sys.gettrace()
    commands = io.StringIO("next\np 'gain', gain\ncontinue\n")
    debugger = pdb.Pdb(stdin=commands, stdout=output, nosigint=True, readrc=False)

    def function(x):
        debugger.set_trace()
        gain = 3
        gain += 0
        return x * gain

    traced = Traced(function)
    assert traced(X)[0] == 3
    sys.settrace(previous)
    assert "(Pdb)" in output.getvalue()
    assert traced.stats.captures == 0


def test_threads_capture_at_once():
    barrier = threading.Barrier(3, timeout=20)

    def meet():
        barrier.wait()

    def capture(own):
        tape = Tape()
        tape.ignored.add(meet.__code__)
        watch = watch_of(lambda: (meet(), own.value, meet())[1], tape=tape)
        return bind(watch, watch.run(), [])

    owners = [SimpleNamespace(value=n) for n in range(3)]
    with ThreadPoolExecutor(3) as pool:
        bindings = list(pool.map(capture, owners))
    owners[1].value = 7
    assert [each.differences((), {}) for each in bindings] == [[], ["own.value  1 -> 7"], []]


def test_a_namespace_that_keeps_changing_is_still_guarded():
    owner = SimpleNamespace(value=1)
    traced = Traced(lambda: owner.value)
    for owner.counter in range(10):
        assert traced() == 1
    owner.value = 2
    assert (traced(), traced.stats.replays) == (2, 9)

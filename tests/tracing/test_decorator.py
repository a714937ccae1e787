import copy
import inspect
import io
import pickle
import subprocess
import sys
import time
import warnings

import pytest
import torch
from compiled import compiled_graphs
from support import floats, replays_like_eager
from torch import nn
from torch.testing import assert_close

import eagertrace as et
from eagertrace import trace
from eagertrace.tracing import budget, cache
from eagertrace.tracing.record import tape


def counts(traced):
    return traced.stats.captures, traced.stats.replays, traced.stats.eager_calls


@trace
def doubled(x, factor=2):
    """Twice as much."""
    return x * factor


def test_function_keeps_its_face():
    assert (doubled.__name__, doubled.__doc__) == ("doubled", "Twice as much.")
    assert str(inspect.signature(doubled)) == "(x, factor=2)"
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    with pytest.raises(TypeError, match="not int"):
        trace(3)


def test_methods():
    class Scaler:
        gain = 4.0

        def __init__(self, gain):
            self.gain = gain

        @trace(strict=True)
        def scale(self, x):
            return x * self.gain

        @trace
        @classmethod
        def by_default(cls, x):
            return x * cls.gain

    for scaler in [Scaler(2.0), Scaler(3.0)] * 3:
        assert scaler.scale(torch.ones(())) == scaler.gain
        assert scaler.by_default(torch.ones(())) == 4.0
    assert scaler.scale.stats.replays >= 4


def test_module_shares_all_state_with_the_original():
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
    traced = trace(model)
    assert isinstance(traced, nn.Sequential)
    assert traced[0] is model[0]
    assert not hasattr(traced[:1], "stats") and not hasattr(model, "stats")
    traced.eval().double()
    assert not model.training
    x = torch.randn(2, 3).double()
    for _ in range(3):
        assert_close(traced(x), model(x))
    assert counts(traced) == (1, 2, 0)


def reloaded(module):
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_copy_of_a_module_is_traced_and_its_own(duplicate):
    traced = replays_like_eager(nn.Linear(3, 2), floats(3))
    twin, x = duplicate(traced), torch.randn(3)
    expected = traced(x).detach()
    nn.init.zeros_(traced.weight)
    for _ in range(3):
        assert_close(twin(x), expected)
    assert counts(twin) == (1, 2, 0)


def test_one_warning_names_the_line_and_the_way_out():
    def jitter(x):
        return x + time.time()

    traced = trace(jitter)
    with pytest.warns(et.TraceWarning) as caught:
        for _ in range(50):
            traced(torch.ones(2))
    (warning,) = caught
    first, line, advice = str(warning.message).splitlines()
    assert first.startswith("jitter runs eagerly, because")
    assert line.endswith("return x + time.time()") and advice
    assert (warning.filename, warning.lineno) == (__file__, jitter.__code__.co_firstlineno + 1)
    assert counts(traced) == (0, 0, 50)
    assert first in traced.explain()
    with pytest.raises(et.TraceError, match="jitter cannot be replayed"):
        trace(jitter, strict=True)(torch.ones(2))


def test_value_that_differs_each_time_ends_in_eager():
    traced = trace(lambda x: x * len({x.sum().item()}))
    with pytest.warns(et.TraceWarning, match="differs on each call") as caught:
        for x in torch.randn(200, 3):
            assert_close(traced(x), x)
    assert len(caught) == 1
    assert traced.stats.captures < 10


def test_replay_resumes_when_the_obstacle_is_gone():
    model = nn.Sequential(nn.Linear(2, 2))
    hook = model[0].register_forward_hook(lambda *_: time.time() and None)
    traced = trace(model)
    with pytest.warns(et.TraceWarning):
        traced(torch.ones(2))
    hook.remove()
    for _ in range(6):
        traced(torch.ones(2))
    assert traced.stats.replays


def test_changing_arguments_stop_being_captured_and_a_steady_one_is_again():
    traced = trace(lambda x, gain: x * gain.real)  # A complex number is always a constant.
    with pytest.warns(et.TraceWarning, match="differ too often") as caught:
        for step in range(1000):
            assert traced(torch.ones(()), complex(step)) == step
    assert (len(caught), traced.stats.captures) == (1, budget.CREDIT)
    for _ in range(400):
        traced(torch.ones(()), -1j)
    assert traced.stats.replays > 100


def test_large_graphs_that_are_not_replayed_soon_end_the_captures():
    traced = trace(lambda x: sum(x + n for n in range(budget.LARGE_GRAPH)))
    with pytest.warns(et.TraceWarning, match="differ too often"):
        for rank in [*range(1, 11)] * 2:
            traced(torch.ones([1] * rank))
    assert counts(traced) == (4, 4, 12)
    assert not compiled_graphs(traced)


def test_graphs_are_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MAX_GRAPHS", 3)
    traced = trace(lambda x: x + 1, strict=True)
    for rank in range(1, 7):
        traced(torch.ones([1] * rank))
    assert [len(entry.public.captured.inputs[0].shape) for entry in traced._entries] == [4, 5, 6]


def test_explanation_shows_only_what_differs():
    traced = trace(lambda x, y: x.sum() + y)
    traced(torch.ones(8, 2), 1.0), traced(torch.ones(5, 2), 1.0)
    _, event, difference, *_ = traced.explain().splitlines()
    assert "traced again for the call at test_decorator.py" in event
    assert difference == "  x.shape[0]  8 -> 5"


def test_disabled(monkeypatch):
    traced = replays_like_eager(lambda x: x + 1, floats(2))
    with et.disabled():
        traced(torch.ones(2))
    traced(torch.ones(2))
    assert counts(traced) == (1, 5, 1)
    monkeypatch.setenv("EAGERTRACE_DISABLE", "1")
    traced = trace(lambda x: x + 1)
    traced(torch.ones(2))
    assert (counts(traced), traced.graph) == ((0, 0, 1), None)


def test_too_many_nodes_run_eagerly(monkeypatch):
    monkeypatch.setattr(tape, "MAX_NODES", 10)
    with pytest.warns(et.TraceWarning, match="more than 10 ops"):
        assert trace(lambda x: sum(x + n for n in range(20)))(torch.zeros(())) == 190


def test_fault_in_a_pass_is_told_and_does_no_harm(monkeypatch):
    monkeypatch.setattr("eagertrace.graph.compile.optimize", lambda *_: 1 / 0)
    with pytest.warns(et.TraceWarning, match="ZeroDivisionError"):
        replays_like_eager(lambda x: x + 1, floats(2), strict=False)


def test_under_a_transform_it_runs_eagerly_and_says_so():
    with pytest.warns(et.TraceWarning, match="function transform"):
        assert_close(torch.vmap(trace(lambda x: x.sum()))(torch.ones(2, 3)), torch.full([2], 3.0))


def test_inside_and_around_torch_compile():
    inner = torch.compile(lambda x: x.sin(), backend="eager")
    around, inside = trace(lambda x: inner(x) + 1), torch.compile(doubled, backend="eager")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", et.TraceWarning)
        for x in torch.randn(3, 2):
            assert_close((around(x), inside(x)), (x.sin() + 1, x * 2))


def test_typed_into_a_repl():
    typed = "import torch, eagertrace\n@eagertrace.trace\ndef f(x):\n    return x * gain\n\n"
    typed += "for gain in (2, 2, 3): print(f(torch.ones(())).item())\n\nprint(f.stats, f.graph)\n"
    command = [sys.executable, "-W", "error", "-i"]
    done = subprocess.run(command, input=typed, text=True, capture_output=True)
    assert (
        "2.0\n2.0\n3.0\nStats(captures=2, replays=1, eager_calls=0) def f(x, gain)" in done.stdout
    )


def test_default_device_is_followed():
    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU())
    with torch.device("cpu"):
        replays_like_eager(model, floats(3))
    traced = trace(lambda: torch.ones(2).relu())
    assert all(traced().is_cpu for _ in range(3))
    with torch.device("meta"), pytest.warns(et.TraceWarning):
        assert traced().is_meta

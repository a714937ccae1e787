"""Around an obstacle, what the call runs is traced instead."""

import copy
import cProfile
import gc
import inspect
import pickle
import re
import sys
import threading
import time
import types
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint

import eagertrace as et
from eagertrace import trace
from eagertrace.tracing.parts.diversions import Diversion

pytestmark = pytest.mark.filterwarnings("ignore::eagertrace.TraceWarning")


def mlp(depth=3):
    return nn.Sequential(*[layer for _ in range(depth) for layer in (nn.Linear(4, 4), nn.Tanh())])


def smooth(x, gain=2.0):
    return (x * gain).sin().tanh() / 2 + x


class Block(nn.Module):
    def __init__(self, is_timed=False):
        super().__init__()
        self.net, self.is_timed = mlp(), is_timed

    def forward(self, x):
        if self.is_timed:
            time.perf_counter()
        return x + self.net(x).relu()


def both_ways(scenario):
    """Run `scenario(decorator)` plainly and traced, compare, and give what was traced."""
    traced = []
    torch.manual_seed(0)
    expected = scenario(lambda target: target)
    torch.manual_seed(0)
    assert_same(scenario(lambda target: traced.append(trace(target)) or traced[0]), expected)
    return traced[0]


def timed(function):
    def call(*args):
        time.perf_counter()
        return function(*args)

    return call


@torch.no_grad()
def test_modules_and_functions_replay_around_an_obstacle():
    net = mlp()

    def predict(x):
        hidden = net(x)
        time.perf_counter()
        return smooth(hidden, gain=3.0)

    traced = trace(predict)
    with pytest.warns(et.TraceWarning, match="time.perf_counter") as warned:
        for x in torch.randn(10, 2, 4):
            assert_same(traced(x), predict(x))
    assert len(warned) == 1
    stats = traced.stats
    assert (stats.captures, stats.replays, stats.eager_calls, stats.part_replays) == (0, 0, 10, 14)
    story = traced.explain()
    assert f"test_parts.py:{predict.__code__.co_firstlineno + 2}  time.perf_counter()" in story
    assert "Its parts were replayed 14 times:" in story
    assert f"smooth (test_parts.py:{smooth.__code__.co_firstlineno}): 1 captured, 8 rep" in story
    assert "Sequential.forward" in story


def test_an_obstacle_inside_inference_mode_leaves_torch_as_it_was():
    def call(x):
        with torch.inference_mode():
            hidden = x + 1
            time.perf_counter()
            hidden = smooth(smooth(hidden))
        return x * hidden.clone()

    traced = trace(call)
    for x in torch.randn(6, 3):
        assert_same(traced(x), call(x))
    assert traced.stats.part_replays


def test_an_argument_may_hold_a_weak_proxy():
    net = mlp()
    holder = types.SimpleNamespace(alive=weakref.proxy(net), dead=weakref.proxy(mlp()))
    traced = trace(lambda holder, x: x * 2, strict=True)
    for x in torch.randn(3, 4):
        assert_same(traced(holder, x), x * 2)


def test_strict_still_demands_the_whole():
    traced = trace(timed(mlp()), strict=True)
    for _ in range(4):
        with pytest.raises(et.TraceError, match=r"time\.perf_counter"):
            traced(torch.ones(4))
    assert not traced.stats.part_replays


def test_it_goes_down_until_the_obstacle_is_left_outside():
    def scenario(decorate):
        model = decorate(nn.Sequential(Block(), nn.Sequential(Block(is_timed=True), Block())))
        with torch.no_grad():
            results = [model(x) for x in torch.randn(30, 2, 4)]
        if hasattr(model, "stats"):
            before = model.stats.part_replays
            with torch.no_grad():
                model(torch.ones(2, 4))
            assert model.stats.part_replays - before == 3  # Two blocks, and the net of the third.
        return results

    both_ways(scenario)


def test_a_training_step_replays_its_model_and_its_optimizer():
    def scenario(decorate):
        net = mlp()
        optimizer = torch.optim.Adam(net.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)

        @decorate
        def step(x):
            optimizer.zero_grad()
            time.perf_counter()
            (loss := F.mse_loss(net(x), x)).backward()
            optimizer.step()
            schedule.step()
            return loss.detach()

        return [step(x) for x in torch.randn(12, 5, 4)], [*net.parameters()]

    assert both_ways(scenario).stats.part_replays >= 16


def test_an_optimizer_replays_after_a_closure_that_has_an_obstacle():
    def scenario(decorate):
        net = mlp()
        optimizer = torch.optim.Adam(net.parameters(), 0.01)

        @timed
        def closure():
            optimizer.zero_grad()
            (loss := net(torch.randn(5, 4)).sum()).backward()
            return loss.detach()

        step = decorate(lambda: optimizer.step(closure))
        return [step() for _ in range(12)], [*net.parameters()]

    assert re.search(r"Adam.step \(.*\): 1 captured, [5-9] replayed", both_ways(scenario).explain())


def test_a_function_that_is_called_once_gains_in_that_call():
    def scenario(decorate):
        net = mlp()
        optimizer = torch.optim.SGD(net.parameters(), 0.1)

        def epoch(batches):
            for x in batches:
                optimizer.zero_grad()
                F.mse_loss(net(x), x).backward()
                optimizer.step()

        @decorate
        def train():
            time.perf_counter()
            epoch(torch.randn(40, 5, 4))

        train()
        return [*net.parameters()]

    assert both_ways(scenario).stats.part_replays >= 40


def test_a_long_call_finds_the_work_that_comes_after_its_set_up(monkeypatch):
    monkeypatch.setattr("eagertrace.tracing.parts.survey.QUIET_CALLS", 500)
    net = mlp()

    @trace
    @torch.no_grad()
    def job():
        time.perf_counter()
        sum(map(lambda n: n, range(1000)))
        return [net(x) for x in torch.randn(40, 4)]

    job()
    assert job.stats.part_replays >= 20


def test_the_body_of_a_loop_whose_length_depends_on_values_replays():
    def scenario(decorate):
        cell = Block()

        @decorate
        @torch.no_grad()
        def settle(x, limit):
            while x.abs().sum() < limit:
                x = cell(x) + x.sign()
            return x

        return [settle(torch.randn(4), 10.0 + 7 * call) for call in range(30)]

    assert both_ways(scenario).stats.part_replays > 200


def test_modules_and_closures_that_are_made_for_each_call_are_looked_through():
    net = mlp()

    class Negated(nn.Module):
        def forward(self, x):
            return -net(x)

    @trace
    @torch.no_grad()
    def solve(x):
        time.perf_counter()
        negated = Negated()

        def field(y):
            return negated(y) * x

        return field(field(x))

    for x in torch.randn(20, 4):
        before = solve.stats.part_replays
        assert_same(solve(x), solve.__wrapped__(x))
    assert solve.stats.part_replays - before == 2


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_checkpointing_gives_the_same_gradients(use_reentrant):
    def scenario(decorate):
        first, second = mlp(), nn.Sequential(mlp(), nn.Dropout())

        @decorate
        def step(x):
            checkpoint(second, first(x), use_reentrant=use_reentrant).sum().backward()

        for x in torch.randn(25, 3, 4):
            step(x)
        return [weight.grad for weight in (*first.parameters(), *second.parameters())]

    assert both_ways(scenario).stats.part_replays >= 20


def test_a_part_that_is_too_small_is_left_alone():
    def scale(x):
        return x * (2 * len(x) + 1)

    layers = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))  # It has a loop, too.
    traced = trace(timed(lambda x: (time.monotonic(), layers(scale(x)))))
    for _ in range(12):
        traced(torch.ones(3))
    assert not traced.stats.part_replays and not traced._cache.parts.diverted
    assert "Sequential" not in traced.explain()


def test_a_part_has_to_be_larger_under_autograd():
    net = mlp(depth=2)
    inferring, training = trace(torch.no_grad()(timed(net))), trace(timed(net))
    for x in torch.randn(12, 4):
        inferring(x), training(x)
    assert inferring.stats.part_replays and not training.stats.part_replays


def test_a_part_with_an_obstacle_of_its_own_is_explained_and_does_not_warn():
    def inner(x):
        time.monotonic()
        return smooth(x) * 2

    traced = trace(timed(inner))
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for x in torch.randn(8, 3):
            assert_same(traced(x), inner(x))
    assert len(warned) == 1 and traced.stats.part_replays
    assert "inner runs eagerly, because it calls time.monotonic" in traced.explain()


def test_every_kind_of_parameter_reaches_a_part():
    class Base:
        def shift(self, x):
            return x + 1

    class Shaper(Base):
        def shift(self, x, /, gain=2.0, *rest, code, router=1.0, **options):
            assert inspect.signature(self.shift) == signature
            return super().shift(x) * gain + code - router + sum(rest) + len(options)

    shaper = Shaper()
    signature = inspect.signature(shaper.shift)

    def call(x):
        time.perf_counter()
        return shaper.shift(x, code=3.0), shaper.shift(x, 1.0, x, x, code=x, router=2.0, x=0)

    traced = trace(call)
    for x in torch.randn(6, 3):
        assert_same(traced(x), call(x))


def test_a_part_follows_new_code_and_new_defaults():
    def part(x, gain=2.0):
        return (x * gain).sin().tanh() / 2 + x

    traced, x = trace(timed(part)), torch.randn(3)
    for _ in range(4):
        traced(x)
    part.__defaults__ = (5.0,)
    assert_same(traced(x), smooth(x, 5.0))
    part.__code__ = (lambda x, gain: (x - gain).cos().exp() * x / 2).__code__
    replays = traced.stats.part_replays
    for _ in range(20):
        assert_same(traced(x), (x - 5).cos().exp() * x / 2)
    assert traced.stats.part_replays > replays


def test_a_recursive_function_keeps_its_depth():
    def descend(x, depth):
        return descend(smooth(x) / 2, depth - 1) if depth else x

    traced, depth = trace(timed(descend)), sys.getrecursionlimit() - len(inspect.stack()) - 100
    for each in (0, 0, 3, 3, 3, depth, depth):
        assert_same(traced(torch.zeros(2), each), torch.zeros(2))


def test_nothing_is_left_behind_even_by_an_error():
    net, copies = mlp(), []
    codes, attributes = (nn.Sequential.forward.__code__, smooth.__code__), [*vars(net)]

    @trace
    def call(x):
        time.perf_counter()
        copies.append(pickle.loads(pickle.dumps(copy.deepcopy(net))))
        return smooth(net(x))

    for _ in range(5):
        call(torch.ones(4))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        call(torch.ones(3))
    assert (replays := call.stats.part_replays)
    assert (nn.Sequential.forward.__code__, smooth.__code__) == codes
    assert [*vars(net)] == attributes == [*vars(copies[-1])] and sys.getprofile() is None
    smooth(net(torch.ones(4)))
    with et.disabled():
        call(torch.ones(4))
    assert call.stats.part_replays == replays


def test_an_interrupt_while_the_code_is_put_back_leaves_nothing_behind(monkeypatch):
    traced, code, release = trace(timed(smooth)), smooth.__code__, Diversion.release
    for _ in range(3):
        traced(torch.ones(3))

    def interrupted(self, holder):
        monkeypatch.setattr(Diversion, "release", release)
        raise KeyboardInterrupt

    monkeypatch.setattr(Diversion, "release", interrupted)
    with pytest.raises(KeyboardInterrupt):
        traced(torch.ones(3))
    assert smooth.__code__ is code


def test_a_model_is_not_kept_alive_by_its_parts():
    traced, net = trace(timed(lambda net, x: net(x))), mlp()
    for _ in range(5):
        traced(net, torch.ones(4))
    assert traced.stats.part_replays
    references = weakref.ref(net), weakref.ref(net[0].weight)
    del net
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_profiler_is_left_in_its_place():
    traced = trace(timed(smooth))
    with cProfile.Profile() as profile:
        for _ in range(3):
            traced(torch.ones(3))
    calls = [each.callcount for each in profile.getstats() if "sin" in str(each.code).split("'")]
    assert calls and calls[0] >= 2


def test_other_threads_run_a_diverted_function_plainly_and_keep_their_graphs():
    entered, done = threading.Event(), threading.Event()
    whole, x = trace(lambda x: smooth(x) + 1, strict=True), torch.randn(3)

    @trace
    def waiting(x, waits):
        time.perf_counter()
        if waits:
            entered.set()
            done.wait(60)
        return smooth(x)

    for _ in range(4):
        waiting(x, 0), whole(x)
    replays, thread = waiting.stats.part_replays, threading.Thread(target=waiting, args=(x, 1))
    thread.start()
    entered.wait(60)
    recorded_meanwhile = trace(whole, strict=True)
    assert_same([whole(x), recorded_meanwhile(x)], [smooth(x) + 1] * 2)
    assert waiting.stats.part_replays == replays
    done.set()
    thread.join()
    assert_same([whole(x), recorded_meanwhile(x)], [smooth(x) + 1] * 2)
    assert whole.stats.captures == recorded_meanwhile.stats.captures == 1


def test_threads_share_the_parts():
    net, code, wrong = mlp(), smooth.__code__, []
    plain = torch.no_grad()(timed(lambda x: smooth(net(x))))
    traced = trace(plain)

    def work():
        for x in torch.randn(100, 4):
            if not torch.allclose(traced(x), plain(x), atol=1e-5):
                wrong.append(x)

    threads = [threading.Thread(target=work) for _ in range(4)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
    finally:
        sys.setswitchinterval(interval)
    assert not wrong and smooth.__code__ is code and traced.stats.part_replays > 200

"""Effects and numbers that come from torch's own Python, from NumPy and from in-place views."""

import numpy as np
import pytest
import torch
from harness import assert_same, observe
from torch import nn

import eagertrace as et

CALLS = 20
OPTIMIZERS = "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD"


def replays_in_the_end(scenario):
    """It observes what eager does, and its last five calls are replays."""
    traced, replays = [], []

    def watched(decorate):
        for seen in scenario(decorate):
            replays.extend(each.stats.replays for each in traced)
            yield seen

    expected = observe(watched, lambda target: target)
    assert_same(observe(watched, lambda f: traced.append(et.trace(f)) or traced[0]), expected)
    assert replays[-1] - replays[-6] == 5, traced[0].explain()


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in OPTIMIZERS.split()]
    + [("Muon", {"ns_steps": 1, "lr": 1e-3})]  # It iterates in bfloat16, where rounding grows.
    + [("ASGD", {"foreach": True}), ("Adagrad", {"fused": True})],
)
def test_an_optimizer_replays_under_a_schedule(name, options):
    def scenario(trace):
        net = nn.Linear(4, 3, bias=False)
        optimizer = getattr(torch.optim, name)(net.parameters(), **{"lr": 0.01} | options)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        @trace
        def step(x):
            optimizer.zero_grad()
            net(x).square().mean().backward()
            optimizer.step()
            schedule.step()

        for _ in range(CALLS):
            step(torch.randn(8, 4))
            yield net.weight.clone()

    replays_in_the_end(scenario)


@pytest.mark.parametrize("has_backward", [False, True])
def test_batch_norm_keeps_a_cumulative_average(has_backward):
    def scenario(trace):
        norm = nn.BatchNorm1d(3, momentum=None)
        call = trace(lambda x: norm(x).pow(3).sum().backward() if has_backward else norm(x))
        for n in range(CALLS):
            yield call(torch.randn(5 + n % 3, 3)), [each.clone() for each in norm.buffers()]

    replays_in_the_end(scenario)


@pytest.mark.parametrize(
    "formula",
    [lambda x, a: a / x, lambda x, a: a - x, lambda x, a: x * torch.tensor(x.sum().item() * a)],
)
def test_a_number_varies_through_torchs_python(formula):
    def scenario(trace):
        traced = trace(formula)
        for n in range(CALLS):
            yield traced(torch.rand(3) + 1, n / 7)

    replays_in_the_end(scenario)


def store(table, rows):
    table[rows] = table[rows] + 1
    return table.clone()


@pytest.mark.parametrize(
    "use",
    [
        lambda table, rows: table[rows] * 2,
        lambda table, rows: table[rows, 1] + table[0, rows % 2],
        lambda table, rows: table[rows[1:].reshape(-1, 1)] * float(rows[0]),
        lambda table, rows: torch.tensor(np.array(rows)) + 1,
        lambda table, rows: table * float((rows * 2)[0]),
        store,
    ],
)
def test_an_array_that_is_passed_in_is_read_anew(use):
    def scenario(trace):
        table, traced = torch.randn(9, 2), trace(use)
        for n in range(CALLS):
            yield traced(table, np.random.permutation(9)[: 3 + n % 4])

    replays_in_the_end(scenario)


@pytest.mark.parametrize(
    "write",
    [
        lambda rows: rows.__iadd__(1),
        lambda rows: rows[1:].fill(0),
        lambda rows: rows.reshape(-1).__setitem__(0, 3),
        lambda rows: np.negative(rows, out=rows),
        lambda rows: torch.from_numpy(rows[1:]).zero_(),
    ],
)
def test_a_write_to_an_array_that_is_passed_in_is_not_lost(write):
    def scenario(trace):
        table = torch.randn(9)
        traced = trace(lambda rows: (table[rows], write(rows), table[rows])[::2])
        for _ in range(6):
            yield traced(rows := np.random.randint(0, 8, 4)), rows.tolist()

    assert_same(observe(scenario, et.trace), observe(scenario, lambda target: target))


def test_an_argument_is_reshaped_in_place_also_under_autograd():
    def scenario(trace):
        net = nn.Linear(2, 2)
        traced = trace(lambda x: (net(x.t_().unsqueeze_(0)), x))
        for n in range(CALLS):
            result, same = traced(x := torch.randn(2, 3 + n % 3))
            yield result, x, same is x, torch.autograd.grad(result.sum(), net.weight)

    replays_in_the_end(scenario)


def test_a_replay_that_fails_gives_a_reshaped_argument_its_shape_back():
    def scenario(trace):
        traced = trace(lambda x: x.unsqueeze_(0) * (2 if x.sum() > 0 else 3))
        for sign in (1, 1, 1, -1, 1, -1, -1, 1):
            yield traced(x := sign * torch.rand(3)), x, x._version

    assert_same(observe(scenario, et.trace), observe(scenario, lambda target: target))

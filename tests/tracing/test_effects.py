"""Effects and numbers that come from torch's own Python, from NumPy and from in-place views."""

import io
import logging
import random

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


def after_use(x, buffer):
    total = buffer.sum()
    return buffer.resize_(2, 2) * total


@pytest.mark.parametrize(
    "function",
    [
        lambda x, buffer: buffer.resize_(3, 2) * 2,
        lambda x, buffer: buffer.resize_(x.shape).copy_(x).exp(),
        lambda x, buffer: buffer.resize_as_(x).fill_(1).t_() + x.T,
        after_use,
    ],
)
def test_an_argument_is_resized(function):
    def scenario(trace):
        traced = trace(function)
        for n in range(CALLS):
            buffer = torch.randn(6 + n % 2)
            yield traced(torch.randn(3 + n % 2, 4), buffer), buffer

    replays_in_the_end(scenario)


def test_a_resized_argument_shows_what_its_memory_held_and_is_put_back_on_a_failure():
    def scenario(trace):
        traced = trace(lambda x, flag: x.resize_(2, 3) * 2 if flag else x + 1)
        fills = trace(lambda x, out: torch.add(x, 1, out=out) * 2)
        for flag in (1, 1, 1, 0, 1, 0, 0, 1):
            x, out = torch.randn(8).resize_(2), torch.empty(0)
            yield traced(x, torch.tensor(flag)), x, fills(torch.randn(3), out), out
        with pytest.raises(RuntimeError, match="not resizable"):
            traced(torch.from_numpy(np.ones(2, "f")), torch.tensor(1))

    assert_same(observe(scenario, et.trace), observe(scenario, lambda target: target))


@pytest.mark.parametrize("count", [3, 40])
def test_lists_that_are_shuffled_and_sampled_index_a_tensor(count):
    def scenario(trace):
        generator = random.Random(0)

        @trace
        def mix(x):
            order = list(range(count))
            generator.shuffle(order)
            y = x[:, order] * order[0]
            y[generator.sample(range(4), 2)] = 0.5
            return y, order

        for n in range(CALLS):
            yield mix(torch.randn(4 + n % 3, count))
        yield generator.random()

    expected = observe(scenario, lambda target: target)
    traced = []
    assert_same(observe(scenario, lambda f: traced.append(et.trace(f)) or traced[0]), expected)
    assert traced[0].stats.replays == CALLS - 2


@pytest.mark.parametrize("optimizer", [torch.optim.SparseAdam, torch.optim.SGD])
@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
def test_sparse_gradients_reach_their_optimizer(layer, optimizer):
    def scenario(trace):
        table = layer(20, 4, sparse=True)
        update = optimizer(table.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(update, 0.9)

        @trace
        def step(ids):
            update.zero_grad()
            (table(ids).tanh() * table(ids.flip(0))).sum().backward()
            update.step()
            schedule.step()

        for n in range(CALLS):
            step(torch.randint(20, (3 + n % 2, 5)))
            yield table.weight.clone(), table.weight.grad.to_dense(), table.weight.grad.is_sparse

    replays_in_the_end(scenario)


def test_a_look_inside_a_sparse_gradient_is_refused():
    table = nn.Embedding(20, 4, sparse=True)

    def step(ids):
        table(ids).sum().backward()
        return table.weight.grad._values() * 2

    with pytest.raises(et.TraceError, match="sparse"):
        et.trace(step, strict=True)(torch.tensor([1, 1, 2]))


@pytest.mark.parametrize("package", [None, "models"])  # A script has none.
def test_a_loss_is_printed_and_logged_with_its_history(package, monkeypatch):
    monkeypatch.setitem(globals(), "__package__", package)

    def scenario(trace):
        weight, stream = torch.ones(3, requires_grad=True), io.StringIO()
        log = logging.Logger("training")
        log.addHandler(logging.StreamHandler(stream))

        @trace
        def step(x):
            loss = (scaled := x * weight).sum()
            print(scaled, {"loss": loss}, file=stream)
            loss.backward()
            log.warning("%s", loss)

        for n in range(CALLS):
            step(torch.arange(3.0) * n)
            yield stream.getvalue()

    replays_in_the_end(scenario)


def test_a_rare_branch_is_recorded_only_when_it_comes_again():
    traced = et.trace(lambda x, step: x * 2 if step % 80 else x + 1)
    for step in range(1, 242):
        assert traced(torch.tensor(3.0), step) == (6 if step % 80 else 4)
        if step == 80:
            assert (traced.stats.captures, traced.stats.eager_calls) == (2, 1)
    assert (traced.stats.captures, traced.stats.eager_calls) == (3, 1)
    assert "ran eagerly once, because step % 80 != 0 no longer held" in traced.explain()

"""Sizes and numbers that vary, effects and traced parts, on a simulated GPU."""

import copy
import random

import pytest
import torch
from simulator import simulate
from torch import nn
from torch.testing import assert_close

import eagertrace as et
from eagertrace.graph.runtime.cuda import segment

ROWS = {"x": {0: "rows"}}


@pytest.fixture
def gpu(monkeypatch):
    return simulate(monkeypatch)


def busy(x):
    return (x.sin() * 2 + 1).cos().exp()


def test_sizes_that_keep_coming_get_a_bounded_number_of_graphs(gpu):
    def function(x):
        return busy(x.flatten()[1:] / len(x) ** 0.5 + torch.arange(x.numel() - 1))

    traced = et.trace(function, strict=True, dynamic=ROWS)
    for turn in range(5):
        for rows in range(2, 30):
            x = torch.randn(rows, 3)
            assert_close(traced(x), function(x))
        assert gpu.captures == (segment.MAX_GRAPHS if turn >= 2 else 0)
    assert traced.stats.captures == 1 and gpu.launches == 3 * segment.MAX_GRAPHS


def test_sizes_that_an_op_without_a_rule_gives_do_not_split_the_graph(gpu):
    def function(x):
        y = busy(torch.kron(busy(x), x))
        return busy(y.view(-1)), y.shape[0] if y.sum() > 0 else 0, y.new_ones(len(y))

    traced = et.trace(function, strict=True, dynamic=ROWS)
    for rows in [3, 4] * 5:
        x = torch.randn(rows, 2)
        assert_close(traced(x), function(x))
    assert gpu.launches


def test_a_size_that_fails_a_check_leaves_no_write_behind(gpu):
    def function(x, total):
        total.add_(busy(x).sum())
        y = busy(torch.diag_embed(x))
        return busy(y) if y.shape[-1] < 5 else y

    traced, total, twin = et.trace(function, dynamic=ROWS), torch.zeros(()), torch.zeros(())
    for rows in [3] * 5 + [6] * 5:
        x = torch.randn(rows)
        assert_close((traced(x, total), total), (function(x, twin), twin))
    assert gpu.launches


def test_a_number_that_never_repeats_is_uploaded_or_left_out(gpu):
    def function(x, scale):
        return busy(busy(busy(x) * scale - scale) / scale)

    traced = et.trace(function, strict=True)
    for n in range(10):
        x, scale = torch.randn(4), 1 + random.Random(n).random()
        assert_close(traced(x, scale), function(x, scale), rtol=0, atol=0)
    assert gpu.captures == 2 and gpu.launches == 2 * traced.stats.replays == 16
    assert "1 × div left out, because it takes a number that changes" in traced.explain()


def test_writes_with_a_number_that_changes(gpu):
    def function(x, scale):
        y = busy(x).mul_(scale)
        y[0].fill_(scale)
        return busy(y.add_(x, alpha=scale))

    traced = et.trace(function, strict=True)
    for n in range(6):
        x = torch.randn(2, 3)
        assert_close(traced(x, n / 7), function(x, n / 7))
    assert gpu.captures == 2


def test_a_step_with_a_scheduler_and_a_history_is_captured_once_for_each_size(gpu):
    def train(model, wrap):
        optimizer, losses = torch.optim.AdamW(model.parameters()), []
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        @wrap
        def step(x):
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            scheduler.step()
            losses.append(loss.item())

        torch.manual_seed(0)
        for rows in [4, 6, 7] * 8:
            step(torch.randn(rows, 3))
        return losses, model.state_dict()

    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    assert_close(train(copy.deepcopy(model), et.trace), train(model, lambda step: step))
    assert gpu.captures == 3 and gpu.launches >= 12


@torch.no_grad()
def test_the_parts_of_a_call_are_captured(gpu, tmp_path):
    model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(3, 3), nn.Tanh())))

    def function(x):
        (tmp_path / "log").write_text("called")
        return model(x)

    traced = et.trace(function)
    with pytest.warns(et.TraceWarning):
        for x in torch.randn(12, 2, 3):
            assert_close(traced(x), model(x))
    assert gpu.captures == 1 and gpu.launches == traced.stats.part_replays > 0

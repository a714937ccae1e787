"""A long loop that reads a value on each turn is not recorded whole."""

import pytest
import torch
from torch import nn

import eagertrace as et
from eagertrace.tracing.record import long_loops


@pytest.fixture(autouse=True)
def _short_loops_count_as_long(monkeypatch):
    monkeypatch.setattr(long_loops, "LONG", 40)
    monkeypatch.setattr(long_loops, "LONG_TURN", 8)


class Checked(nn.Sequential):
    def forward(self, x):
        assert x.isfinite().all()
        return super().forward(x)


def iterate(nets, x):
    for net in nets:
        x = net(x)
        if x.abs().max() > 100:
            break
    return x


def block():
    return Checked(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh()).requires_grad_(False)


def check(traced, nets):
    for x in torch.randn(4, 2, 4):
        torch.testing.assert_close(traced(nets, x), iterate(nets, x))


def test_the_loops_own_line_is_named_and_its_body_replays():
    traced = et.trace(iterate)
    with pytest.warns(et.TraceWarning, match=r"a long loop that reads(?s:.*)x.abs\(\).max\(\)"):
        check(traced, [block()] * 20)
    assert traced.stats.captures == 0 and traced.stats.part_replays >= 40


def test_a_loop_over_layers_is_recorded_whole():
    check(traced := et.trace(iterate), [block() for _ in range(8)])
    assert traced.stats.replays == 3


def test_strict_records_it_whole():
    check(traced := et.trace(iterate, strict=True), [block()] * 8)
    assert traced.stats.replays == 3

"""A traced module's method that calls it in a loop has parts."""

import copy
import inspect
import threading

import pytest
import torch
from torch import nn

import eagertrace as et

STEPS = 40


def damp(x, rate):
    return ((x * rate).tanh() + x.sin() * x.cos() - 1).clamp(-2, 2)


class Stepper(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.rate, self.log = nn.Linear(8, 8), 0.5, []

    def forward(self, x):
        return self.layer(x).relu()

    @torch.no_grad()
    def roll(self, x, fail_at=None):
        """Step again and again."""
        for step in range(STEPS):
            if step == fail_at:
                raise ValueError("stopped")
            x = damp(self.once(x), self.rate)
            self.log.append(step)
        return x

    def once(self, x):
        return self(x * 2 + 1) - x.exp().neg().exp()


def settled(**options):
    model = Stepper()
    plain, traced = copy.deepcopy(model), et.trace(model, **options)
    for x in torch.randn(3, 2, 8):
        torch.testing.assert_close(traced.roll(x), plain.roll(x))
    return plain, traced


def test_what_it_calls_beside_the_module_replays():
    plain, traced = settled()
    assert traced.stats.part_replays > STEPS and "damp" in traced.explain()
    assert (traced.stats.captures, traced.stats.replays) == (1, 3 * STEPS - 1)
    assert traced.log == plain.log
    assert inspect.signature(traced.roll) == inspect.signature(plain.roll)
    assert traced.roll.__doc__ == plain.roll.__doc__


def test_it_follows_changes_and_errors(monkeypatch):
    (plain, traced), x = settled(), torch.randn(2, 8)
    plain.rate = traced.rate = -0.25
    torch.testing.assert_close(traced.roll(x), plain.roll(x))
    for model in (plain, traced):
        with pytest.raises(ValueError, match="stopped"):
            model.roll(x, fail_at=7)
    assert traced.log == plain.log
    monkeypatch.setattr(Stepper, "roll", lambda self, x: "replaced")
    assert traced.roll(x) == "replaced"


def test_it_can_be_traced_whole():
    (plain, traced), x = settled(), torch.randn(2, 8)
    outer = et.trace(lambda x: traced.roll(x), strict=True)
    for _ in range(3):
        torch.testing.assert_close(outer(x), plain.roll(x))
    assert outer.stats.replays == 2


def test_threads_share_it():
    (plain, traced), batches, results = settled(), torch.randn(4, 2, 8), {}

    def work(number):
        results[number] = [traced.roll(batches[number]) for _ in range(3)][-1]

    threads = [threading.Thread(target=work, args=[number]) for number in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    for number, x in enumerate(batches):
        torch.testing.assert_close(results[number], plain.roll(x))


@pytest.mark.parametrize("options", [{"strict": True}, {"passes": []}])
def test_options_for_the_module_leave_the_code_around_it_alone(options):
    assert not settled(**options)[1].stats.part_replays

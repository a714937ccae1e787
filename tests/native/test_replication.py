"""Small steps that every thread runs for itself."""

import torch
from looped import threads
from torch import nn

import eagertrace as et
from eagertrace.graph import compile as pipeline
from eagertrace.graph.codegen.program import EACH_ALONE


def steps_and_traced(monkeypatch, fn, x):
    programs, assemble = [], pipeline.assemble

    def noted(*args, **options):
        programs.append(assemble(*args, **options))
        return programs[-1]

    monkeypatch.setattr(pipeline, "assemble", noted)
    traced = et.trace(fn)
    while not programs:
        traced(x)
    return programs[0].steps, traced


@torch.no_grad()
def test_gains_and_small_weights_need_no_barrier_and_stay_live(monkeypatch):
    torch.manual_seed(0)
    layers = nn.Conv2d(16, 32, 1), nn.BatchNorm2d(32), nn.Conv2d(32, 32, 3, groups=32)
    model, x = nn.Sequential(*layers, nn.BatchNorm2d(32)).eval(), torch.randn(1, 16, 40, 40)
    steps, traced = steps_and_traced(monkeypatch, model, x)
    replicated = [step for step in steps if step.threads == EACH_ALONE]
    assert len(replicated) == 4 and not any(step.waits for step in replicated)
    for count in (1, 2, 5):
        model[1].running_var.add_(1), model[2].weight.mul_(-1)
        with threads(count):
            torch.testing.assert_close(traced(x), model(x))


@torch.no_grad()
def test_what_is_written_or_returned_is_not_replicated(monkeypatch):
    scale, shift = torch.ones(64), torch.ones(64)

    def step(x):
        gain, returned = scale.exp(), shift.sqrt()
        scale.mul_(0.5)
        return x * gain + returned, returned

    steps, _ = steps_and_traced(monkeypatch, step, torch.randn(4096, 64))
    assert len(steps) > 1 and all(step.threads != EACH_ALONE for step in steps)

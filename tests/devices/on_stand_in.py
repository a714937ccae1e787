"""Inference and training on the stand-in device. `test_other_devices.py` runs this."""

import copy

import torch
from stand_in import DEVICE
from torch import nn
from torch.testing import assert_close

import eagertrace as et


def inference(model, wrap):
    return wrap(torch.no_grad()(model.eval()))


def backward_outside(model, wrap):
    forward = wrap(model)

    def step(x):
        model.zero_grad()
        forward(x).square().mean().backward()
        return model[0].weight.grad

    step.traced = forward
    return step


def whole_step(model, wrap):
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)

    def step(x):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return loss.detach()

    return wrap(step)


for job in (inference, backward_outside, whole_step):
    layers = (
        nn.Conv2d(2, 4, 3, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16, 3),
    )
    model = nn.Sequential(*layers)
    eager = job(copy.deepcopy(model).to(DEVICE), lambda function: function)
    traced = job(model.to(DEVICE), lambda function: et.trace(function, strict=True))
    for x in torch.randn(7, 5, 2, 4, 4):
        result = traced(x.to(DEVICE))
        assert result.device == DEVICE
        assert_close(result.cpu(), eager(x.to(DEVICE)).cpu())
    traced = getattr(traced, "traced", traced)
    assert traced.stats.replays >= 4, traced.explain()
    assert " kernel" not in traced.explain() and "CUDA" not in traced.explain(), traced.explain()

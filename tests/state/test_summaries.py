"""The summaries of `nn.Module`'s methods guard all that following their instructions would."""

import collections
from types import MethodType

import pytest
import torch
from torch import nn

import eagertrace as et
from eagertrace.ops.private import torch_modules
from eagertrace.tracing.traced import tracing_of
from eagertrace.tracing.watch import frames, places, summaries


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU())
        self.register_buffer("shift", torch.ones(3))
        self.register_parameter("unused", None)

    def forward(self, x):
        extra = self.unused, getattr(self, "missing", None)
        return self.layers(x) + self.shift, extra


class Curious(Block):
    def __getattribute__(self, name):
        return super().__getattribute__(name)


class ComputedHooks(Block):
    @property
    def _forward_hooks(self):
        return self.hooks

    @_forward_hooks.setter
    def _forward_hooks(self, hooks):
        self.__dict__["hooks"] = hooks


def with_hook():
    model = Block()
    model.layers[1].register_forward_hook(lambda module, args, result: result * 2)
    return model


def with_own_forward():
    model = Block()
    model.layers.forward = MethodType(nn.Sequential.forward, model.layers)
    return model


def with_another_registry():
    model = Block()
    model.__dict__["_buffers"] = collections.UserDict(model._buffers)
    return model


def guarded(model):
    traced = et.trace(lambda x: model(x), strict=True)
    traced(torch.ones(2, 3))
    plan = tracing_of(traced)._latest.binding._source.plan
    found = (*plan.pinned_places, *plan.loose_guards)
    return {(each.reader, places.place_name(each.owner, each.reader, each.key)) for each in found}


def test_torch_is_as_the_summaries_assume():
    assert len(summaries.SUMMARIES) == 3
    assert not torch_modules.is_known(nn.Module.__setattr__.__code__)


@pytest.mark.parametrize(
    "build", [Block, Curious, ComputedHooks, with_hook, with_own_forward, with_another_registry]
)
def test_no_guard_is_lost(build, monkeypatch):
    model = build().eval()
    summarised = guarded(model)
    monkeypatch.setattr(frames, "SUMMARIES", {})
    followed = guarded(model)
    assert followed <= summarised
    assert {reader for reader, _ in summarised - followed} <= {places.lookup}  # Of the classes.


def test_a_plain_model_has_none_of_these_frames_followed(monkeypatch):
    followed, step = set(), frames.Activation.step

    def noting(activation, offset):
        followed.add(activation.frame.f_code.co_qualname)
        step(activation, offset)

    monkeypatch.setattr(frames.Activation, "step", noting)
    guarded(Block().layers.eval())
    assert "Linear.forward" in followed
    assert not [name for name in followed if name.startswith("Module.")]


def test_a_global_hook_that_comes_later_is_run():
    layer, x = nn.ReLU(), torch.ones(2)
    traced = et.trace(lambda x: layer(layer(x)), strict=True)
    assert traced(x)[0] == traced(x)[0] == 1
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: y * 2):
        assert traced(x)[0] == traced(x)[0] == 4
    assert traced.stats.replays == 2

"""The inside of non-reentrant activation checkpointing replays, and still saves its memory."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from compiled import has_native_backward
from harness import assert_same
from torch import nn
from torch.utils import checkpoint as checkpointing

import eagertrace as et

WIDTH = 8


def checkpoint(function, *args):
    return checkpointing.checkpoint(function, *args, use_reentrant=False)


class Block(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH)
        self.middle, self.down = middle or nn.Dropout(0.2), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(self.middle(gate.tanh() * value))


def both_ways(scenario):
    """It takes the decorator, and gives what it has seen and what it has decorated."""
    outcomes = []
    for decorate in (lambda target: target, et.trace):
        torch.manual_seed(0)
        seen, decorated = scenario(decorate)
        outcomes.append((seen, torch.rand(())))
    assert_same(outcomes[1], outcomes[0])
    assert "in eagertrace" not in et.explain(decorated)
    return decorated


def trained(forward, model, sizes=(5,) * 6):
    seen = []
    for rows in sizes:
        x = torch.randn(rows, WIDTH, requires_grad=True)
        model.zero_grad()
        forward(x).square().mean().backward()
        seen.append([x.grad, *(weight.grad for weight in model.parameters())])
    return seen, [*model.buffers()]


def test_a_traced_module_in_a_checkpoint_runs_natively_at_any_size():
    def scenario(decorate):
        block = decorate(Block())
        sizes = [3, 4, 5, 6, 7, 8]
        return trained(lambda x: checkpoint(lambda y: block(y.sin()).exp(), x), block, sizes), block

    block = both_ways(scenario)
    assert block.stats.captures == 2 and block.stats.replays >= 8 and has_native_backward(block)


def test_the_blocks_of_a_traced_model_replay_also_when_they_are_recomputed():
    class Model(nn.ModuleList):
        def forward(self, x):
            for block in self:
                x = checkpoint(lambda y, block=block: block(y).tanh(), x)
            return x

    def scenario(decorate):
        model = decorate(Model([Block(), Block()]))
        return trained(model, model, [5] * 10), model

    with pytest.warns(et.TraceWarning, match="activation checkpointing"):
        model = both_ways(scenario)
    result, before = model(torch.randn(5, WIDTH, requires_grad=True)), model.stats.part_replays
    result.sum().backward()
    assert before >= 10 and model.stats.part_replays == before + 2


def test_no_activation_is_kept():
    def bytes_kept(work):
        with torch.profiler.profile(profile_memory=True) as profile:
            result = work()
        return result, sum(event.self_cpu_memory_usage for event in profile.events())

    block, x = et.trace(Block(nn.Tanh())), torch.randn(4096, WIDTH, requires_grad=True)
    for _ in range(3):
        checkpoint(block, x).sum().backward()
    loss, kept = bytes_kept(lambda: checkpoint(block, x).sum())
    assert kept < x.nbytes / 4 and has_native_backward(block)
    assert bytes_kept(lambda: loss.backward(retain_graph=True))[1] < x.nbytes / 4
    assert bytes_kept(lambda: block(x).sum())[1] > 8 * x.nbytes


def test_effects_are_repeated_just_as_far_as_eager_recomputes():
    def scenario(decorate):
        block, log = Block(nn.BatchNorm1d(2 * WIDTH)), []

        @decorate
        def noisy(x):
            log.append("before")
            y = block(x)
            log.append("after")
            return y

        return (trained(lambda x: checkpoint(noisy, x), block), log), noisy

    assert both_ways(scenario).stats.replays == 5


@pytest.mark.parametrize("early_stop", [True, False])
def test_unusual_backward_passes(early_stop):
    def scenario(decorate):
        block, seen = decorate(Block()), []
        for step in range(7):
            x = torch.randn(5, WIDTH, requires_grad=True)
            with checkpointing.set_checkpoint_early_stop(early_stop):
                loss = checkpoint(lambda y: checkpoint(block, y).tanh(), x).sum()
            if step == 4:  # The recomputation reads the weights as they are by then.
                with torch.no_grad():
                    block.up.weight.mul_(2)
            (first,) = torch.autograd.grad(loss, x, retain_graph=True, create_graph=step == 5)
            (loss + first.square().sum()).backward()
            seen += first.detach(), x.grad, block.up.weight.grad.clone()
        return seen, block

    with warnings.catch_warnings(action="ignore"):
        assert both_ways(scenario).stats.replays >= 4


def overwrites(block, x):
    return block(x).sigmoid().mul_(2)


def aligns(block, x):
    return F.ctc_loss(block(x).log_softmax(-1)[:, None], torch.tensor([[1, 2]]), [5], [2])


def differentiates(block, x):
    return torch.autograd.grad(block(x).sum(), x, create_graph=True)[0] * x


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (overwrites, "overwrites a tensor that its backward needs"),
        (aligns, "calls ctc_loss inside a checkpoint"),
        (differentiates, "runs a backward through a checkpoint"),
    ],
)
def test_what_could_save_other_tensors_runs_eagerly(body, reason):
    def scenario(decorate):
        block, function = Block(), decorate(body)
        return trained(lambda x: checkpoint(function, block, x), block, [5] * 3), function

    with pytest.warns(et.TraceWarning, match=reason):
        assert both_ways(scenario).stats.replays == 0


@pytest.mark.parametrize("is_inside", [True, False])
def test_a_recording_sets_off_no_recomputation(is_inside):
    runs, reshaping = [], et.trace(lambda x: (x * x).unsqueeze_(0))

    def function(x):
        runs.append(x)
        return reshaping(x) if is_inside else x.sin()

    result = checkpoint(function, torch.ones(3, requires_grad=True))
    (result if is_inside else reshaping(result)).sum()
    assert len(runs) == 1 and reshaping.stats.captures == 1

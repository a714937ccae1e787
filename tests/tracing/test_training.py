"""A whole training step as one graph."""

import copy
import io
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compiled import native_programs
from torch import nn, optim
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import eagertrace as et


def network():
    layers = nn.Linear(5, 19, bias=False), nn.BatchNorm1d(19), nn.Tanh(), nn.Dropout(0.2)
    return nn.Sequential(*layers, nn.Linear(19, 3))


def plain_step(model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def train(wrap, make_optimizer, make_step=plain_step, between=lambda *_: None, steps=8):
    torch.manual_seed(0)
    model = network()
    optimizer = make_optimizer(model)
    step, losses = wrap(make_step(model, optimizer)), []
    for number in range(steps):
        losses.append(step(torch.randn(8, 5), torch.randint(3, [8])))
        between(number, model, optimizer)
    gradients = [weight.grad for weight in model.parameters()]
    return step, (losses, model.state_dict(), gradients, optimizer.state_dict()["state"])


def follows_eager(*args, captures=2, strict=True, **options):
    traced, observed = train(et.trace(strict=strict), *args, **options)
    _, expected = train(lambda step: step, *args, **options)
    assert_close(observed, expected, rtol=1e-3, atol=1e-5)
    assert [loss.requires_grad for loss in observed[0]] == [x.requires_grad for x in expected[0]]
    if strict:
        assert traced.stats.captures <= captures and traced.stats.replays >= 3, traced.explain()
    return traced


def stock(cls, **options):
    return lambda model: cls(model.parameters(), **{"lr": 0.01} | options)


def in_groups(model):
    groups = [{"params": model[:2].parameters(), "lr": 0.1}, {"params": model[4].parameters()}]
    return optim.AdamW(groups, lr=0.01, weight_decay=0.1)


OPTIMIZERS = {
    "sgd": stock(optim.SGD),
    "momentum": stock(optim.SGD, momentum=0.9, dampening=0.1, weight_decay=0.1, foreach=True),
    "nesterov": stock(optim.SGD, momentum=0.9, nesterov=True, maximize=True),
    "nesterov by foreach": stock(optim.SGD, momentum=0.9, nesterov=True, foreach=True),
    "fused sgd": stock(optim.SGD, momentum=0.5, fused=True),
    "adam": stock(optim.Adam),
    "amsgrad": stock(optim.Adam, amsgrad=True, weight_decay=0.1, betas=(0.3, 0.5), maximize=True),
    "fused adam": stock(optim.Adam, fused=True),
    "no averages": stock(optim.Adam, betas=(0.0, 0.0), eps=1e-3, foreach=True),
    "fused adamw": stock(optim.AdamW, fused=True, amsgrad=True, maximize=True),
    "rate in a tensor": lambda model: optim.Adam(model.parameters(), torch.tensor(0.01)),
    "adamw in groups": in_groups,
    "rmsprop": stock(optim.RMSprop),
    "centered": stock(optim.RMSprop, centered=True, momentum=0.5, weight_decay=0.1),
    "rmsprop by foreach": stock(optim.RMSprop, alpha=0.8, eps=1e-3, maximize=True, foreach=True),
}


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_stock_optimizers(make):
    assert native_programs(follows_eager(make)) == 1


@pytest.mark.filterwarnings("ignore::eagertrace.TraceWarning")
@pytest.mark.parametrize("cls", [optim.Adagrad, optim.Adadelta, optim.NAdam, optim.Rprop])
def test_other_optimizers_are_right(cls):
    follows_eager(stock(cls), strict=False)


def test_state_has_slot_names():
    graph = follows_eager(stock(optim.Adam)).graph
    assert {"4.weight/exp_avg", "4.bias/exp_avg_sq", "0.weight/step"} <= graph.named.keys()


@pytest.mark.parametrize("make", [OPTIMIZERS["adam"], OPTIMIZERS["momentum"]])
def test_schedule_of_rate_and_momentum_needs_no_capture(make):
    def scheduled(model):
        optimizer = make(model)
        optimizer.schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=20)
        return optimizer

    follows_eager(scheduled, between=lambda _, model, o: o.schedule.step(), captures=1)


@pytest.mark.parametrize(
    "make",
    [
        stock(optim.SGD, momentum=0.9, dampening=0.5, weight_decay=0.1),
        stock(optim.SGD, momentum=0.9, nesterov=True, foreach=True, weight_decay=0.1),
        stock(optim.RMSprop, momentum=0.9, weight_decay=0.1),
    ],
)
def test_numbers_may_fall_to_zero_or_come_from_numpy(make):
    def schedule(number, model, optimizer):
        (group,) = optimizer.param_groups
        group["lr"] = 0.01 * np.cos(number / 9)
        group["weight_decay"], group["momentum"] = 0.1 * (number < 3), 0.9 * (number != 5)

    follows_eager(make, between=schedule, captures=1)


def test_checkpoint_moves_between_traced_and_eager_training():
    def in_turns(step):
        traced, turns = et.trace(step, strict=True), itertools.cycle([True] * 3 + [False] * 2)
        return lambda *batch: (traced if next(turns) else step)(*batch)

    def reload(number, model, optimizer):
        if number % 5 == 4:
            file = io.BytesIO()
            torch.save(optimizer.state_dict(), file)
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))

    results = (
        train(wrap, stock(optim.AdamW), between=reload, steps=13)[1]
        for wrap in (in_turns, lambda step: step)
    )
    assert_close(*results, rtol=1e-3, atol=1e-5)


def test_loading_state_costs_at_most_one_capture():
    def reload(number, model, optimizer):
        if number == 4:
            model.load_state_dict(network().state_dict())
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))

    follows_eager(stock(optim.Adam), between=reload, captures=2, steps=10)


def test_a_derived_optimizer_replays_after_torch_compile_was_used():
    torch.compile(torch.neg, backend="eager")(torch.ones(1))
    follows_eager(stock(optim.AdamW))


def clipped_and_accumulated(model, optimizer):
    def step(x, y):
        optimizer.zero_grad(set_to_none=False)
        for part, labels in zip(x.chunk(2), y.chunk(2)):
            F.cross_entropy(model(part), labels).backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.2)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return norm

    return step


def accumulated_over_calls(model, optimizer):
    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        return loss.detach()

    return step


def with_two_optimizers_and_a_target(model, optimizer):
    target, head = copy.deepcopy(model).requires_grad_(False), nn.Linear(3, 3)
    second = optim.RMSprop(head.parameters())

    def step(x, y):
        loss = F.mse_loss(head(model(x)), target(x))
        loss.backward()
        for each in (optimizer, second):
            each.step()
            each.zero_grad()
        (first, *old), (source, *new) = target.parameters(), model.parameters()
        first.data = 0.9 * first.data + 0.1 * source.data
        for slow, fast in zip(old, new):
            slow.data *= 0.9
            slow.data.add_(0.1 * fast.data)
        return loss.detach()

    return step


def with_a_gradient_penalty(model, optimizer):
    def step(x, y):
        x.requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        optimizer.zero_grad()
        slope.square().mean().backward()
        optimizer.step()
        return x.grad

    return step


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.sigmoid())
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


def with_a_custom_function(model, optimizer):
    return plain_step(lambda x: Doubled.apply(model(x)), optimizer)


def with_averaged_weights(model, optimizer):
    step, ours = plain_step(model, optimizer), et.MovingAverage(model, 0.9)
    theirs = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))

    def step_and_average(x, y):
        step(x, y)
        ours.update()
        theirs.update_parameters(model)
        return torch.cat([ours.average(model[4].bias), theirs.module[4].bias.detach()])

    return step_and_average


def with_a_frozen_part(model, optimizer):
    def step(x, y):
        model[4].requires_grad_(False)
        loss = plain_step(model, optimizer)(x, y)
        model[4].requires_grad_(True)
        return loss.detach()

    return step


@pytest.mark.parametrize(
    "make_step",
    [
        clipped_and_accumulated,
        with_two_optimizers_and_a_target,
        with_a_gradient_penalty,
        with_a_custom_function,
        with_averaged_weights,
        with_a_frozen_part,
    ],
)
def test_kinds_of_step(make_step):
    follows_eager(stock(optim.Adam), make_step)


def test_gradients_accumulate_over_calls():
    def sometimes(number, model, optimizer):
        if number % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()

    follows_eager(stock(optim.SGD), accumulated_over_calls, sometimes, steps=11)


def test_hook_added_later_takes_part():
    def add_hooks(number, model, optimizer):
        if number in (3, 6):
            model[4].weight.register_hook(lambda gradient: -2 * gradient)

    follows_eager(stock(optim.SGD), between=add_hooks, captures=4, steps=12)


def test_bad_label_raises_as_in_eager():
    def guarded(wrap):
        def make(step):
            step, calls = wrap(step), iter(range(99))

            def call(x, y):
                if next(calls) == 5:
                    with pytest.raises(IndexError, match="out of bounds"):
                        step(x, y + 3)
                return step(x, y)

            return call

        return train(make, stock(optim.Adam))[1]

    assert_close(guarded(et.trace), guarded(lambda step: step), rtol=1e-3, atol=1e-5)


def test_returned_loss_has_been_differentiated():
    loss = follows_eager(stock(optim.SGD))(torch.randn(8, 5), torch.randint(3, [8]))
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_backward_through_earlier_ops_runs_eagerly():
    weight = torch.ones(2, requires_grad=True)
    with pytest.raises(et.TraceError, match="ran before the call"):
        et.trace(lambda y: y.sum().backward(), strict=True)(weight * 2)

"""A traced model that an untraced loop trains: a native forward and a native backward."""

import copy
import functools
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from compiled import has_native_backward, left_to_torch
from torch import nn
from torch.testing import assert_close

import eagertrace as et
from eagertrace.graph.autodiff.joint_graph import Partition


def dense():
    layers = nn.Linear(4, 9), nn.BatchNorm1d(9), nn.ReLU(inplace=True), nn.Dropout(0.3)
    return nn.Sequential(*layers, nn.Linear(9, 3), nn.Sigmoid()), torch.randn(6, 4)


def convolutional():
    block = nn.Conv2d(2, 6, 3, padding=1), nn.BatchNorm2d(6), nn.SiLU(), nn.MaxPool2d(2)
    net = nn.Sequential(*block, nn.Conv2d(6, 5, 1), nn.ReLU())
    net[0].requires_grad_(False)
    net.append(nn.BatchNorm2d(5).eval())
    return net, torch.randn(3, 2, 6, 4)


def attending():
    layer = nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True)
    layer.unused = nn.Parameter(torch.ones(1))
    return nn.Sequential(nn.Embedding(5, 8), layer), torch.randint(5, (2, 3))


def agrees(scenario, build=dense):
    """Run a scenario on a model after a few steps of training, traced and not."""
    original, x = build()
    outcomes, nets = [], [copy.deepcopy(original).double() for _ in range(2)]
    x = x.double() if x.is_floating_point() else x
    traced = et.trace(nets[0], strict=True)
    for net, model in zip(nets, (traced, nets[1])):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for _ in range(4):
            optimizer.zero_grad()
            model(x).sin().sum().backward()
            optimizer.step()
        assert model is net or has_native_backward(traced)
        result = scenario(model, net, x.clone())
        outcomes.append(
            (result, net.state_dict(), [p.grad for p in net.parameters()], torch.rand(1))
        )
    assert_close(*outcomes)
    return traced


@pytest.mark.parametrize("build", [dense, convolutional, attending])
def test_calls_share_one_backward(build):
    def scenario(model, net, x):
        first, second = model(x), model(x.flip(0))
        (first * second).sum().backward(retain_graph=True)
        second.sum().backward()
        with pytest.raises(RuntimeError, match="second time"):
            second.sum().backward()
        return first, first.stride()

    assert not left_to_torch(agrees(scenario, build)) or build is dense


@pytest.mark.filterwarnings("ignore::eagertrace.TraceWarning")
def test_gradient_is_differentiated_with_the_same_masks_and_hooks_fire_once():
    def scenario(model, net, x):
        seen = []
        loss = F.mse_loss(model(x), x[:, :3])
        net[0].weight.register_hook(seen.append)
        torch.rand(3)
        (slope,) = torch.autograd.grad(loss, net[0].weight, create_graph=True)
        slope.square().sum().backward()
        return seen, model(x)

    assert "gradient has been differentiated" in agrees(scenario).explain()


def test_batched_gradients():
    def scenario(model, net, x):
        seeds = torch.randn(2, 3, 5, 3, 2, dtype=x.dtype)
        return torch.autograd.grad(model(x), net[4].weight, seeds, is_grads_batched=True)

    agrees(scenario, convolutional)


def test_only_what_eager_saves_may_not_change():
    def scenario(model, net, x):
        for changed in (lambda y: x, lambda y: y, lambda y: net[4].weight):
            y = model(x)
            with torch.no_grad():
                changed(y).add_(1)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                torch.autograd.grad(y.sum(), list(net.parameters()))
        y = model(x)
        with torch.no_grad():
            net[4].bias.add_(1)
        y.sum().backward()

    agrees(scenario)


def test_result_may_change_in_place_and_a_bad_index_raises():
    def scenario(model, net, x):
        with pytest.raises(IndexError, match="index out of range in self"):
            model(x + 5)
        model(x).mul_(2).sum().backward()

    agrees(scenario, attending)


def test_changes_matter_only_to_the_gradients_that_need_them():
    def scenario(model, net, x):
        loss = model(x).sum()
        x.add_(1)
        found = torch.autograd.grad(loss, net[4].weight, retain_graph=True)
        net[4].weight.detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(loss, net[4].weight)
        return found

    agrees(scenario)


def test_layer_frozen_before_a_differentiable_backward():
    def scenario(model, net, x):
        loss = model(x).sum()
        net[0].requires_grad_(False)
        return torch.autograd.grad(loss, net[4].weight, create_graph=True)

    agrees(scenario)


def in_training():
    model = et.trace(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh()))
    for _ in range(4):
        model(torch.randn(3, 4)).sum().backward()
    assert has_native_backward(model)
    return model


def test_a_kept_loss_lets_go_of_its_batch_after_the_last_backward():
    x = torch.randn(3, 4)
    loss, batch = in_training()(x).sum(), weakref.ref(x)
    del x
    loss.backward(retain_graph=True)
    assert batch() is not None
    loss.backward()
    assert batch() is None


def refilled(net, x):
    x.normal_()


def written_through_data(net, x):
    for weight in net.parameters():
        weight.data.mul_(2)


def given_other_data(net, x):
    for weight in net.parameters():
        weight.data = weight.data * 2


class Scaled(nn.Sequential):
    def forward(self, x):
        return super().forward(x / 255)


def mixed():
    layers = nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 1), nn.Flatten(), nn.Linear(16, 3)
    return Scaled(*layers, nn.Sigmoid()), torch.randn(3, 2, 4, 4)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("change", [refilled, written_through_data, given_other_data])
def test_changes_that_eager_allows_give_its_gradients(change, create_graph):
    def scenario(model, net, x):
        loss = model(x).sin().sum()
        change(net, x)
        found = torch.autograd.grad(loss, list(net.parameters()), create_graph=create_graph)
        if create_graph:
            sum(each.square().sum() for each in found).backward()
        return found

    agrees(scenario, mixed)


@pytest.mark.parametrize("calls", [1, 2])
@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_backward_that_raises_has_served_the_same_weights(calls, is_hooked):
    def scenario(model, net, x):
        net.zero_grad()
        loss = sum(model(x).sin().sum() for _ in range(calls))
        for weight in net.parameters() if is_hooked else ():
            weight.register_hook(torch.neg)
        net[2].weight.detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        assert (net[4].weight.grad is None) == (calls > 1)

    agrees(scenario, mixed)


def test_hooks_run_between_the_same_ops_as_in_eager():
    def scenario(model, net, x):
        def step(weight):
            order.append(weight.numel())
            weight.data.sub_(weight.grad)
            net[2].weight.data.mul_(0.9)  # The rest of the backward reads this one.

        order = []
        for weight in net.parameters():
            weight.register_post_accumulate_grad_hook(step)
        for _ in range(3):
            model(x).sin().sum().backward()
        return order

    assert has_native_backward(agrees(scenario, mixed))


def test_hooks_that_come_after_the_call_fire_in_eagers_order():
    def scenario(model, net, x):
        loss, order = model(x).sin().sum(), []
        for position, weight in enumerate(net.parameters()):
            weight.register_hook(lambda _, position=position: order.append(position))
        loss.backward()
        return order

    agrees(scenario, mixed)


def test_a_backward_under_autocast_is_eagers():
    model, x = in_training(), torch.randn(3, 4)
    losses = model(x).sin().sum(), nn.Sequential(*model)(x).sin().sum()
    with torch.autocast("cpu"):
        assert_close(*(torch.autograd.grad(loss, model[0].weight) for loss in losses))


def test_threads_share_one_plan():
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh())
    model, batches = et.trace(net), torch.randn(48, 3, 4)

    def gradients(call, x):
        return torch.autograd.grad(call(x).square().sum(), list(net.parameters()))

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(functools.partial(gradients, model), batches))
    assert_close(found, [gradients(net, x) for x in batches])


def test_a_failure_to_compile_the_backward_is_reported(monkeypatch):
    model = et.trace(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh()))
    monkeypatch.setattr(Partition, "backward", None)
    with pytest.warns(et.TraceWarning, match="compiling it failed"):
        for _ in range(4):
            model(torch.randn(3, 4)).sum().backward()
    assert model.stats.replays == 3


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


@pytest.mark.parametrize(("rows", "warnings"), [(2, 0), (20_000, 1)])
def test_a_replay_that_gains_nothing_says_so_unless_it_is_tiny(rows, warnings, recwarn):
    layer = nn.Linear(4, 4)
    function = et.trace(lambda x: Doubled.apply(layer(x)), strict=True)
    for _ in range(5):
        function(torch.randn(rows, 4)).sum().backward()
    assert len(recwarn) == warnings
    for warning in recwarn:
        assert "eager's speed, because Doubled needs autograd" in str(warning.message)
        assert "Trace the whole training step" in str(warning.message)


def test_changes_before_every_backward_are_reported():
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.LayerNorm(8), nn.Tanh())
    model = et.trace(net)
    with pytest.warns(et.TraceWarning, match="keep changing before its backward"):
        for _ in range(7):
            loss = model(torch.randn(3000, 4)).sum()
            given_other_data(net, None)
            loss.backward()


def test_a_call_that_raises_while_the_backward_is_due_changes_no_plan(recwarn):
    net = nn.Sequential(nn.Embedding(9, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh())
    model = et.trace(net)
    for _ in range(4):
        model(torch.randint(9, [3])).sum().backward()
        with pytest.raises(IndexError):
            model(torch.full([3], 9))
    assert has_native_backward(model)
    assert not any("bug" in str(warning.message) for warning in recwarn)


def test_a_native_forward_that_leaves_most_to_torch_says_so():
    layer = nn.Linear(4, 4)
    function = et.trace(lambda x: torch.cdist(y := layer(x).tanh(), y + 1, p=3)[0].exp())
    with pytest.warns(et.TraceWarning, match="most of its work is in _cdist_forward"):
        for _ in range(2):
            function(torch.randn(300, 4)).sum().backward()


def test_the_gradient_of_a_whole_slice_is_laid_out_as_eagers():
    def strides(function):
        x = torch.randn(3, 4).T.requires_grad_()
        (whole,) = function(x)
        return torch.autograd.grad(whole, x, torch.ones_like(whole))[0].stride()

    def split(x):
        return x.tensor_split(1)

    traced = et.trace(split)
    assert [strides(traced) for _ in range(3)] == [strides(split)] * 3

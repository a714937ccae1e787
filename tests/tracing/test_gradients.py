"""Gradients through a traced call, by a backward outside it."""

import copy

import pytest
import torch
from compiled import has_native_backward, native_programs
from support import floats, replays_like_eager
from torch import nn
from torch.testing import assert_close

import eagertrace as et
from eagertrace import trace


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2), nn.Sigmoid())


def gradients(result, model, **options):
    return torch.autograd.grad(result.sum(), list(model.parameters()), **options)


def test_fast_until_a_backward_comes(model):
    traced, x = replays_like_eager(model, floats(4, 3)), torch.randn(4, 3)
    assert native_programs(traced)
    assert_close(gradients(traced(x), model), gradients(model(x), model))
    assert not has_native_backward(traced)
    for _ in range(4):
        assert_close(gradients(traced(x), model), gradients(model(x), model))
    assert has_native_backward(traced)


def test_late_gradients_of_several_calls_add_up(model):
    traced, xs = replays_like_eager(model, floats(4, 3)), torch.randn(3, 4, 3)
    found, expected = ([fn(x) for x in xs] for fn in (traced, model))
    assert_close(gradients(found[0] * found[2], model), gradients(expected[0] * expected[2], model))
    assert_close(gradients(found[1], model), gradients(expected[1], model))


def test_late_gradient_can_be_differentiated(model):
    traced, x = replays_like_eager(model, floats(4, 3)), torch.randn(4, 3)
    first = [gradients(call(x), model, create_graph=True)[0].square() for call in (traced, model)]
    assert_close(*(gradients(each, model) for each in first))


@pytest.mark.parametrize("changed", ["input", "weight", "result"])
def test_late_backward_refuses_what_eager_refuses(model, changed):
    for call in (model, replays_like_eager(model, floats(4, 3))):
        x = torch.randn(4, 3)
        result = call(x)
        {"input": x, "weight": model[2].weight, "result": result}[changed].detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


def test_late_backward_reads_saved_weights_as_eager_does(model):
    traced, x = replays_like_eager(model, floats(4, 3)), torch.randn(4, 3)
    results = traced(x), model(x)
    model[2].weight.data.mul_(3)
    assert_close(*(gradients(result, model) for result in results))


@pytest.mark.parametrize("rows", [1, 200])
def test_late_backward_has_the_activations_of_weights_that_changed(rows):
    """With one row a layer keeps its result, and with many its weights."""
    layers = nn.Embedding(900, 90), nn.Linear(90, 90), nn.LayerNorm(90), nn.Linear(90, 90)
    model = nn.Sequential(*layers, nn.Tanh()).double()
    traced, ids = replays_like_eager(model, lambda: torch.randint(9, [rows])), torch.arange(rows)
    results = traced(ids), model(ids)
    for weight in model.parameters():
        weight.data.normal_(0, 0.1)
    model[0].weight.detach().add_(1)  # Eager does not save this one.
    assert_close(*(gradients(result, model) for result in results))


def test_late_backward_frees_the_graph(model):
    result = replays_like_eager(model, floats(4, 3))(torch.randn(4, 3))
    gradients(result, model, retain_graph=True)
    gradients(result, model)
    with pytest.raises(RuntimeError, match="second time"):
        gradients(result, model)


def test_weight_that_does_not_reach_the_result_gets_nothing(model):
    def function(x):
        return model[2](model[0](x).detach()), model[0].weight.detach()[0]

    result, row = replays_like_eager(function, floats(3))(torch.randn(3))
    result.sum().backward()
    assert model[0].weight.grad is None and not row.requires_grad


def test_inner_gradient_stays_differentiable(model):
    def residual(x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square()

    traced, x = replays_like_eager(residual, floats(4, 3)), torch.randn(4, 3)
    assert_close(gradients(traced(x), model), gradients(residual(x), model))


def test_saved_tensor_hooks_around_a_traced_module(model):
    traced, x = replays_like_eager(model, floats(4, 3)), torch.randn(4, 3)
    traced = trace(model)
    with pytest.warns(et.TraceWarning, match="saved-tensor hooks"):
        for _ in range(3):
            with torch.autograd.graph.save_on_cpu():
                result = traced(x)
            assert_close(gradients(result, model), gradients(model(x), model))


class Reverse(torch.autograd.Function):
    factor = -1.0

    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain * Reverse.factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.gain, None


def test_autograd_function_is_one_node(model):
    def function(x):
        return Reverse.apply(model(x), 0.5).exp()

    traced, x = replays_like_eager(function, floats(4, 3)), torch.randn(4, 3)
    assert traced.graph.count("Reverse") == 1
    assert_close(gradients(traced(x), model), gradients(function(x), model))


def test_autograd_function_under_a_setting_of_the_call_runs_eagerly(model):
    def function(x):
        Reverse.factor = 2.0
        result = Reverse.apply(model(x), 0.5)
        Reverse.factor = -1.0
        return result

    with pytest.raises(et.TraceError, match="Reverse depends on a setting"):
        trace(function, strict=True)(torch.ones(3))


def test_write_through_data_is_hidden_from_autograd(model):
    clip = trace(lambda: model[2].weight.data.clamp_(-0.1, 0.1).sum(), strict=True)
    for _ in range(4):
        result = model(torch.ones(3))
        clip()
        result.sum().backward()
    assert clip.stats.replays == 3


class Stop(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: None)


def after_rebinding_data(result, model, x):
    model[2].weight.data = model[2].weight.data * 2
    return gradients(result, model)


def of_the_head_alone(result, model, x):
    x.add_(1)
    return gradients(result, model[2])


def in_inference_mode(result, model, x):
    loss = result.sum()
    with torch.inference_mode():
        return torch.autograd.grad(loss, model[0].weight)


def of_nothing(result, model, x):
    return gradients(Stop.apply(result), model, allow_unused=True)


@pytest.mark.parametrize(
    "backward",
    [after_rebinding_data, of_the_head_alone, in_inference_mode, of_nothing],
)
def test_late_backward_is_eagers(model, backward):
    twin, x = copy.deepcopy(model), torch.randn(4, 3)
    expected = backward(twin(copied := x.clone()), twin, copied)
    assert_close(backward(replays_like_eager(model, floats(4, 3))(x), model, x), expected)


def test_hooks_on_weights_fire_in_eagers_order(model):
    traced, order = replays_like_eager(model, floats(4, 3)), []
    for position, weight in enumerate(model.parameters()):
        weight.register_hook(lambda _, position=position: order.append(position))
    for call in (model, traced, traced, traced):
        call(torch.randn(4, 3)).sum().backward()
    assert order == order[:4] * 4


@pytest.mark.filterwarnings("ignore::eagertrace.TraceWarning")
@pytest.mark.parametrize("overwrite", [torch.Tensor.neg_, torch.Tensor.t_])
def test_late_backward_refuses_what_the_call_has_overwritten(model, overwrite):
    traced = trace(lambda x: overwrite(model(x)) + 1)
    for result in [traced(x) for x in torch.randn(4, 2, 3)][::-1]:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


@pytest.mark.parametrize("function", [lambda x: x.roll(1), lambda x: x[None] @ x])
def test_result_without_a_gradient_can_be_given_one_in_place(function):
    with torch.no_grad():
        result = replays_like_eager(function, floats(3, 3))(torch.randn(3, 3))
    assert result.add_(torch.ones(3, requires_grad=True)).requires_grad

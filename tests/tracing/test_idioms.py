"""Things that people write in a traced function, each of which has a mechanism of its own."""

import numpy as np
import pytest
import torch
from support import floats, replays_like_eager
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import eagertrace as et
from eagertrace import trace


@torch.no_grad()
def best_action(x):
    with torch.autocast("cpu", enabled=False):
        return x.argmax().item()


@pytest.mark.parametrize(
    "function",
    [
        best_action,
        lambda x: x.sum().item(),
        lambda x: (best_action(x), [x * 2, x.repeat(999).tolist()], best_action(-x)),
        lambda x: {"mean": float(x.mean()), "best": int(x.argmax())},
        lambda x: {str(1): x.gt(0).all().item(), "sum": x.sum().item()},
        lambda x: (x.tolist(), x.mul_(2).sum().item(), x.zero_()),
    ],
)
def test_value_that_is_only_returned_is_read_anew(function):
    assert replays_like_eager(function, floats(5), calls=8).stats.captures == 1


def test_returned_loss_and_array():
    model = nn.Linear(3, 1)
    traced = trace(lambda x: (model(x).sum().item(), model(x), x[1:].numpy()), strict=True)
    for x in torch.randn(4, 3):
        loss, result, array = traced(x)
        assert loss == pytest.approx(model(x).item(), abs=1e-5) and result.requires_grad
        assert np.shares_memory(array, x.numpy())
    assert traced.stats.replays == 3


@pytest.mark.parametrize(
    ("function", "captures"),
    [
        (lambda x: x.argmax().item() + 1, 1),
        (lambda x: 1 - x.argmax().item(), 1),
        (lambda x: {x.argmax().item(): 1}, 2),
        (lambda x: (x.argmax().item(), 1)[0], 1),
        (lambda x: x[best_action(x)], 2),
        (lambda x: (1, str(best_action(x))), 1),
        (lambda x: best_action(x).real, 1),
        (lambda x: best_action(x) or 7, 2),
        (lambda x: sum(map(best_action, [x, x])), 2),
    ],
)
def test_value_that_is_used_is_read_again_or_checked(function, captures):
    traced = trace(function, strict=True)
    for x in torch.eye(2)[[0, 0, 0, 1, 1, 0]]:
        assert traced(x) == function(x)
    assert traced.stats.captures == captures


def masked_by_an_array(x):
    return x.masked_fill(torch.from_numpy(np.triu(np.ones((3, 3), "uint8"))) == 0, 0)


def with_an_unused_class(x):
    class Unused:
        def method(self):
            return x

    return torch.masked.sum(x, 1, mask=x > 0)


@pytest.mark.parametrize("function", [masked_by_an_array, with_an_unused_class])
def test_what_the_call_makes_and_drops_is_no_obstacle(function):
    replays_like_eager(function, floats(3, 3))


def returns_something_else(x):
    try:
        return x.argmax().item(), 1 / 0
    except ZeroDivisionError:
        return 0, 0


def edits_its_array(x):
    tensor = torch.from_numpy(array := np.ones(3))
    array[0] = 2
    result = x * tensor
    array[0] = 1
    return result


def new_class(x):
    class Local:
        gain = 2

    return Local


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_scheduler_is_no_obstacle():
    scheduler = torch.optim.lr_scheduler.ExponentialLR(torch.optim.SGD([torch.ones(1)], 1), 0.5)
    traced = trace(lambda: scheduler.step(), strict=True)
    for step in range(1, 9):
        traced()
        assert scheduler.get_last_lr() == [0.5**step]
    assert traced.stats.replays >= 4


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (returns_something_else, "returns something else"),
        (edits_its_array, "shares memory"),
        (lambda x: torch.from_numpy(np.ones(3)), "shares memory"),
        (lambda x: torch.from_numpy(np.ones(3)).add_(x).sum(), "shares memory"),
        (new_class, "defines the class Local"),
        (lambda x: x * new_class(x).gain, "defines the class Local"),
        (lambda x: str(x) + str(x), "makes text of a tensor"),
        (lambda x: torch.vmap(torch.sin)(x), "torch.func"),
        (lambda x: torch.func.grad(torch.sum)(x), "torch.func"),
        (lambda x: checkpoint(torch.sin, x, use_reentrant=False), "activation checkpointing"),
    ],
)
def test_refusals_say_what_to_do(function, cause):
    with pytest.raises(et.TraceError, match=cause):
        trace(function, strict=True)(torch.ones(3))


def test_warning_names_the_check_that_fails():
    def function(x):
        x = x[x > 0].unfold(0, 2, 1).unbind()[-1]
        return x * x.isfinite().all().item()

    traced = trace(function)
    with pytest.warns(et.TraceWarning, match=r"depends on values.*\n.*x\[x > 0\]"):
        for count in range(9):
            traced(torch.arange(19.0) - count)


def test_lazy_module_settles():
    model = nn.LazyLinear(2)
    traced = trace(model, strict=True)
    for x in torch.randn(4, 3):
        assert_close(traced(x), model(x))
    assert traced.stats.replays == 2


@pytest.mark.parametrize("is_optimized", [False, True])
def test_graph_that_has_never_run_settles(is_optimized):
    model = nn.Sequential(nn.Linear(3, 2), nn.Tanh())
    graph = et.capture(model, torch.ones(3))
    graph = graph.optimize() if is_optimized else graph
    traced = trace(lambda x: graph(x) + graph.run("0", {"input": x}), strict=True)
    for x in torch.randn(5, 3):
        assert_close(traced(x), model(x) + model[0](x))
    assert traced.stats.captures == 1 and traced.stats.replays >= 2


def test_adam_with_a_closure_follows_the_rate():
    def train(decorate):
        torch.manual_seed(0)
        model = nn.Linear(3, 1)
        optimizer = torch.optim.Adam([{"params": model.weight}, {"params": model.bias}])

        @decorate
        def step(x):
            def closure():
                optimizer.zero_grad()
                (loss := model(x).square().sum()).backward()
                return loss

            return optimizer.step(closure).item()

        losses = []
        for count in range(6):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + count)
            losses.append(step(torch.randn(3)))
        return step, (losses, model.state_dict())

    traced, found = train(trace(strict=True))
    assert_close(found, train(lambda step: step)[1], rtol=1e-4, atol=1e-5)
    assert traced.stats.replays == 4


@pytest.mark.parametrize(
    "function",
    [
        torch.inference_mode()(lambda array: torch.from_numpy(array).float() * 2),
        lambda array: torch.as_tensor(array, dtype=torch.float32)[None] * array.shape[0],
        lambda array: torch.tensor(array).add_(1) + torch.FloatTensor(array),
        lambda array: torch.from_numpy(array).mul_(2),
    ],
)
def test_array_that_becomes_a_tensor_is_an_input(function):
    traced, arrays = trace(function, strict=True), np.random.default_rng(0).random((4, 6))
    for array in [*arrays, *arrays.T, *arrays.astype("float32")]:
        expected = function(twin := array.copy()), twin
        assert_close((traced(array), array), expected)
    assert traced.stats.captures == 3


def test_outside_array_is_followed():
    table = np.ones(3)
    traced = replays_like_eager(lambda x: x * torch.from_numpy(table), floats(3))
    table[1] = 5
    assert traced(torch.ones(3)).tolist() == [1, 5, 1] and traced.stats.captures == 1
    table = table[::-1]
    with pytest.raises(ValueError, match="negative"):
        traced(torch.ones(3))

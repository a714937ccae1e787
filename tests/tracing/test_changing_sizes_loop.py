"""A traced model in an ordinary loop, whose batch size or length is new on each call."""

import copy

import pytest
import torch
import torch.nn.functional as F
from compiled import has_native_backward, native_programs
from torch import nn
from torch.testing import assert_close

import eagertrace as et
from eagertrace.graph.autodiff import functions

SIZES = [(3, 7), (4, 9), (5, 6), (2, 11), (6, 8), (8, 8), (7, 16), (3, 10)]


def agrees(original, arguments, loss=lambda y: y.sin().sum(), sizes=SIZES, native_from=5):
    """From some call on, every backward has to be a compiled one."""
    outcomes = []
    for wrap in (lambda net: net, et.trace):
        net, seen = copy.deepcopy(original), []
        model = wrap(net)
        torch.manual_seed(1)
        for turn, size in enumerate(sizes):
            net.zero_grad()
            args = arguments(*size)
            with pytest.MonkeyPatch.context() as patch:
                if turn >= native_from:
                    patch.setattr(functions, "RebuiltGraph", None)
                loss(result := model(*args)).backward()
            leaves = [x for x in (*args, *net.parameters()) if isinstance(x, torch.Tensor)]
            seen.append((result, [leaf.grad for leaf in leaves], copy.deepcopy([*net.buffers()])))
        outcomes.append(seen)
    assert_close(*outcomes)
    if native_from < len(sizes):
        assert has_native_backward(model)
    return model


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.table = nn.Linear(8, 8), nn.Linear(8, 8), nn.Embedding(20, 8)
        self.function = function
        self.double()

    def forward(self, *args):
        return self.function(self, *args)


def sequences(batch, length):
    return (torch.randn(batch, length, 8, dtype=torch.float64, requires_grad=True),)


def dense():
    layers = nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Dropout(0.2), nn.Linear(8, 3)
    return nn.Sequential(*layers).double(), sequences


def convolutional():
    layers = nn.Conv2d(2, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    net = nn.Sequential(*layers, nn.Conv2d(4, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return net.double(), lambda batch, length: (torch.randn(batch, 2, 2 * length, 8).double(),)


def attending():
    return nn.TransformerEncoderLayer(8, 2, 16, 0.1, batch_first=True).double(), sequences


def positions():
    def function(net, x):
        x = x + net.table.weight[: x.shape[1]]
        return net.second(net.first(x)[:, 1:].tanh().mean(1) / x.shape[1] ** 0.5)

    return Net(function), sequences


def scaled():
    net = Net(lambda net, x, gain: net.second((net.first(x) * gain).tanh()))
    return net, lambda batch, length: (*sequences(3, 4), length / batch)


def selecting():
    def function(net, x, ids):
        return net.second(net.first(x + net.table(ids)).tanh()[ids > 3])

    return Net(function), lambda *size: (*sequences(*size), torch.randint(16, size))


def picking():
    def function(net, x):
        hidden = net.first(x).tanh()
        chosen = hidden[torch.arange(len(x)), x[..., 0].argmax(1)]
        return net.second(chosen + hidden[:, -1] + hidden.unfold(1, 2, 1).mean((1, 3)))

    return Net(function), sequences


@pytest.mark.parametrize(
    "build", [dense, convolutional, attending, positions, scaled, selecting, picking]
)
def test_one_forward_and_one_backward_serve_all_sizes(build):
    assert agrees(*build()).stats.captures == 2


def test_a_loss_and_its_logits():
    def classifier(net, ids):
        logits = net.second(net.first(net.table(ids)).tanh())
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten() % 8), logits, logits[:, -1]

    def loss(results):
        return results[0] + results[1].square().mean() + results[2].sum()

    agrees(Net(classifier), lambda *size: (torch.randint(16, size),), loss)


def test_the_inference_plan_has_a_backward_at_any_size():
    net, _ = positions()
    model = et.trace(net)
    results = [(model(x), net(x), x) for (x,) in (sequences(*size) for size in SIZES)]
    assert native_programs(model)
    net.first.weight.data.mul_(2)
    for traced, plain, x in results:
        sources = [x, *net.parameters()]
        assert_close(*(torch.autograd.grad(y.sin().sum(), sources) for y in (traced, plain)))


def test_a_size_that_depends_on_weights_stays_with_autograd():
    def function(net, x):
        hidden = net.first(x).tanh()
        return net.second(hidden[hidden[..., 0] > 0])

    model = agrees(Net(function), sequences, native_from=len(SIZES))
    assert "the size of index's result depends on floats or weights" in model.explain()

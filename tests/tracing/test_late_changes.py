"""Whatever happens between a call and its backward passes, each plan gives what eager gives.

Random programs with several results, half of them with changing sizes, meet random events.
`EAGERTRACE_FULL=1` runs many more.
"""

import contextlib
import copy
import itertools
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import eagertrace as et
from eagertrace.graph.autodiff import recompute
from eagertrace.graph.autodiff.backwards import Backwards
from eagertrace.tracing.watch.listener import BUG

SEEDS = range(600 if os.environ.get("EAGERTRACE_FULL") else 8)
WIDTH = 8


def _overwritten(net, a, b):
    a = a + 1
    a[:, :2] *= b[:, :2].detach() + net.scale[:2]
    return a


STEPS = [
    lambda net, a, b: net.first(a),
    lambda net, a, b: net.second(a).relu_(),
    lambda net, a, b: net.norm(a),
    lambda net, a, b: net.convolution(a.reshape(len(a), 2, 2, 2)).reshape(-1, WIDTH),
    lambda net, a, b: a @ net.first.weight,
    lambda net, a, b: a * net.scale,
    lambda net, a, b: a * net.scale.detach() + net.table.weight[2 : 2 + len(a)],
    lambda net, a, b: a + net.table(net.ids[: len(a)]),
    lambda net, a, b: a * b,
    lambda net, a, b: a + b,
    lambda net, a, b: (a / 3).tanh(),
    lambda net, a, b: F.silu(a) * b.sigmoid(),
    lambda net, a, b: a.softmax(1) + b.detach(),
    lambda net, a, b: torch.cat(a.chunk(2, 1)[::-1], 1),
    lambda net, a, b: (a.T + 1).T,
    lambda net, a, b: net.dropout(net.statistics(a)),
    _overwritten,
]


class Net(nn.Module):
    def __init__(self, chance):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm, self.statistics = nn.LayerNorm(WIDTH), nn.BatchNorm1d(WIDTH)
        self.convolution, self.table = nn.Conv2d(2, 2, 3, padding=1), nn.Embedding(40, WIDTH)
        self.scale, self.dropout = nn.Parameter(torch.randn(WIDTH)), nn.Dropout(0.3)
        self.register_buffer("ids", torch.tensor([4, 1, 4, 0, 9, 1, 2, 3]))
        count = chance.randint(5, 9)
        self.steps = [
            (chance.choice(STEPS), n + 1 - chance.choice([0, 0, 0, 1]), chance.randrange(n + 2))
            for n in range(count)
        ]
        self.results = [count + 1, *chance.sample(range(2, count + 1), chance.randrange(4))]

    def forward(self, x, y):
        values = [x, y]
        for step, a, b in self.steps:
            values.append(step(self, values[a], values[b]))
        return [values[position] for position in self.results]


def _change(chance, tensors):
    tensor, how = chance.choice(tensors), chance.randrange(4)
    if how == 0:
        tensor.detach().mul_(1.5)
    elif how == 1:
        tensor.data.mul_(1.5)
    elif how == 2 and tensor.is_leaf:
        tensor.data = tensor.data * 2


def _backward(chance, results, sources, leaves, log):
    chosen = [each for each in results if each.requires_grad and chance.random() < 0.6]
    wanted = [each for each in (*results, *sources) if each.requires_grad and chance.random() < 0.5]
    keeps, how = chance.random() < 0.5, chance.randrange(6)
    if not chosen:
        return
    loss = sum(chance.choice([torch.sum, _weighted, _transposed])(each) for each in chosen)
    if how < 3 or not wanted:
        loss.backward(retain_graph=keeps)
    elif how == 3:
        loss.backward(retain_graph=keeps, inputs=[x for x in leaves if x.requires_grad][::2])
    else:
        found = torch.autograd.grad(
            loss, wanted, None, keeps or how == 5, how == 5, allow_unused=True
        )
        log.append([None if each is None else (each.detach(), each.stride()) for each in found])
        slopes = [each for each in found if each is not None and each.requires_grad]
        if slopes and not any(each.retains_grad for each in results):
            total, alive = sum(each.square().sum() for each in slopes), _alive(leaves)
            log.append(torch.autograd.grad(total, alive, retain_graph=True, allow_unused=True))


def _alive(tensors):
    return [each for each in tensors if each.requires_grad]


def _weighted(x):
    return (x * torch.arange(WIDTH)).sum()


def _transposed(x):
    return (x.T * torch.arange(x.numel()).view(WIDTH, -1)).sum()


def _episode(model, net, flags, rows, seed, changes):
    """One call or two, and then some events. It gives all that could be seen."""
    chance, log, order = random.Random(seed), [], []
    torch.manual_seed(seed)
    net.zero_grad()
    leaves = [torch.randn(rows, WIDTH, dtype=torch.float64, requires_grad=flag) for flag in flags]
    inputs = [leaves[0] * 2, leaves[1]]
    results = model(*inputs)
    if chance.random() < 0.3 and results[0].requires_grad == flags[0]:
        results += model(results[0].contiguous().clone(), inputs[1])
    weights = list(net.parameters())
    for result in _alive(results):
        if chance.random() < 0.3:
            result.retain_grad()
    log.append([(each.detach().clone(), each.requires_grad) for each in results])
    with contextlib.ExitStack() as stack:
        for position, weight in enumerate(_alive(weights) if chance.random() < 0.2 else ()):
            stack.enter_context(weight.register_hook(lambda _, n=position: order.append(n)))
        for event in range(3):
            if changes:
                _change(random.Random(f"{seed} {event}"), [*weights, *inputs, *results])
            try:
                _backward(chance, results, [*inputs, *weights], [*leaves, *weights], log)
            except RuntimeError as error:
                log.append(torch.tensor(["second time" in str(error), "inplace" in str(error)]))
                return log
            gradients = [
                x.grad for x in (*leaves, *weights, *results) if x.is_leaf or x.retains_grad
            ]
            log.append(copy.deepcopy([None if x is None else x.detach() for x in gradients]))
    return log, sorted(order), torch.rand(1), list(net.buffers())


@pytest.mark.filterwarnings("ignore::eagertrace.TraceWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_random_events(seed, monkeypatch):
    monkeypatch.setattr(Backwards, "count", lambda *_: None)  # It never gives up.
    monkeypatch.setattr(recompute, "_ALLOCATION", 0 if seed % 2 else 4096)
    chance = random.Random(seed)
    plain = Net(chance).double().train(chance.random() < 0.5)
    for weight in plain.parameters():
        weight.requires_grad_(chance.random() < 0.8)
    net, flags = copy.deepcopy(plain), [chance.random() < 0.5 for _ in range(2)]
    traced = et.trace(net, strict=True)
    sizes = itertools.cycle([3, 5, 4, 7, 2] if seed % 4 > 1 else [3])
    for rows, each in itertools.product([next(sizes), next(sizes)], (traced, plain)):
        torch.manual_seed(0)  # No backward follows the call that is recorded.
        each(*(torch.randn(rows, WIDTH).double().requires_grad_(flag) for flag in flags))
    # The backward of an episode that comes again is compiled.
    for episode, changes in [(1, 1), (1, 0), (1, 1), (2, 0), (2, 1), (3, 1)]:
        pair, events = [(traced, net), (plain, plain)], (next(sizes), 10 * seed + episode, changes)
        assert_close(*(_episode(*each, flags, *events) for each in pair))
    assert BUG not in traced.explain()

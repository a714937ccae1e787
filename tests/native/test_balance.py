"""Work divides evenly among more threads than this machine has, by the model in the benchmarks."""

import pytest
import torch
from balance import busy, plan
from torch import nn

import eagertrace as et

MODELS = {
    "perceptron": lambda: (
        nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.LayerNorm(2048), nn.Linear(2048, 2048)),
        torch.randn(256, 512),
    ),
    "convolutions": lambda: (
        nn.Sequential(nn.Conv2d(3, 64, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(64, 128, 1)),
        torch.randn(2, 3, 132, 132),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_most_threads_are_busy(name):
    model, x = MODELS[name]()
    with torch.no_grad():
        graph = et.capture(model, x)
    for threads in (8, 64):
        shares, barriers = plan(graph, threads)
        assert 0.75 < busy(shares, threads) <= 1
        assert 0 < barriers < len(shares)


@pytest.mark.parametrize(("layers", "team"), [(2, 1), (200, 2)])
def test_a_narrow_layer_is_shared_only_if_it_comes_from_memory(layers, team):
    model = nn.Sequential(*(nn.Linear(160, 160) for _ in range(layers)))
    with torch.no_grad():
        shares, _ = plan(et.capture(model, torch.randn(1, 160)), threads=2)
    assert {share.team for share in shares} == {team}

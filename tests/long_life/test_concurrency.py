"""Threads, forked workers, and copies of a traced module."""

import copy
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import as_if_trained
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from eagertrace import trace
from eagertrace.tracing.watch.listener import BUG

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def model():
    layers = nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 4, 1)
    return as_if_trained(nn.Sequential(*layers))


def warmed(model, x):
    traced = trace(model, strict=True)
    for _ in range(3):
        traced(x)
    return traced


def close(actual, expected):
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.fixture
def _restless_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("_restless_threads")
@pytest.mark.filterwarnings("ignore::eagertrace.TraceWarning")
def test_threads_share_a_cold_function(model):
    traced = trace(model)
    images = [torch.randn(1, 8, 20 + n % 3, 24) for n in range(300)]

    def call(n):
        with torch.set_grad_enabled(n % 2 == 0):
            result = traced(images[n])
            close(result, model(images[n]))
            assert result.requires_grad == (n % 2 == 0)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(300)))
    assert traced.stats.replays > 100
    assert BUG not in traced.explain()


@pytest.mark.usefixtures("_restless_threads")
@pytest.mark.parametrize("grad", [False, True])
def test_threads_share_a_general_graph_at_different_sizes(model, grad):
    def scores(x, gain):
        features = model(x).flatten(2)
        large = None if grad else x[x > 1].sum()
        return (features @ features.mT).tanh() * (1 / len(x)), features.shape, large, gain * 2

    def call(n):
        shape = 2 + n % 3, 8, 5 + n % 17, 4 + n % 29
        x = torch.randn(shape, generator=torch.Generator().manual_seed(n), requires_grad=grad)
        with torch.set_grad_enabled(grad):
            results = traced(x, n / 64), scores(x, n / 64)
        close(*results)
        if grad:
            close(*(torch.autograd.grad(each[0].sum(), x) for each in results))

    traced = trace(scores, strict=True)
    for n in range(300, 306):
        call(n)
    replays = traced.stats.replays
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(80)))
    assert traced.stats.replays > replays + 70, traced.explain()


@pytest.mark.parametrize("is_warm", [True, False])
@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system has no fork.")
def test_forked_workers(model, is_warm):
    images = torch.randn(12, 1, 8, 40, 40)
    with torch.no_grad():
        traced = warmed(model, images[0]) if is_warm else trace(model, strict=True)

    @torch.no_grad()
    def features(image):
        return traced(image), traced.stats.replays

    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    results = list(DataLoader(images, batch_size=None, collate_fn=features, **options))
    close([result for result, _ in results], [model(image) for image in images])
    assert results[-1][1] >= 5


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system has no fork.")
def test_weights_shared_with_another_process_are_followed(model):
    x = torch.randn(1, 8, 9, 9)
    traced = warmed(model, x)
    model.share_memory()
    close(traced(x), model(x))
    worker = torch.multiprocessing.get_context("fork").Process(target=model[0].weight.data.neg_)
    worker.start(), worker.join()
    close(traced(x), model(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copy_of_a_model_with_a_traced_part(model, duplicate):
    x = torch.randn(1, 8, 9, 9)
    outer = nn.Sequential(warmed(model, x), nn.Tanh())
    twin, expected = duplicate(outer), outer(x).detach()
    model[0].weight.data.neg_()
    for _ in range(3):
        close(twin(x), expected)
    close(outer(x), model(x).tanh())
    assert twin[0].stats.replays == 2
    assert list(twin.state_dict()) == list(nn.Sequential(model).state_dict())


@pytest.mark.parametrize("to", [torch.float64, torch.bfloat16, torch.channels_last, "meta"])
@pytest.mark.filterwarnings("ignore::eagertrace.TraceWarning")
def test_moving_a_traced_module(model, to):
    x = torch.randn(1, 8, 9, 9)
    traced = trace(model)
    for _ in range(3):
        traced(x)
    args, kwargs = ((), {"memory_format": to}) if to is torch.channels_last else ((to,), {})
    assert traced.to(*args, **kwargs) is traced
    x = x.to(*args, **kwargs)
    for _ in range(5):
        result, expected = traced(x), model(x)
        assert_close(result, expected, rtol=1e-4, atol=1e-4 if to != torch.bfloat16 else 3e-2)
        assert result.stride() == expected.stride()

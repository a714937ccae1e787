"""The attention kernels that only a GPU has, each imitated on the CPU."""

import pytest
import torch
from simulator import as_if_on_a_gpu, simulate
from torch.testing import assert_close

import eagertrace as et
from eagertrace.graph.codegen.cuda.planning import plan_cuda_graphs
from eagertrace.graph.runtime.python import generate

aten = torch.ops.aten
FORWARD = aten._scaled_dot_product_flash_attention_for_cpu
BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward


def efficient(q, k, v, *options, **scale):
    return *FORWARD(q, k, v), torch.tensor(0), torch.tensor(0)


def efficient_backward(grad, q, k, v, bias, out, sums, *options, **scale):
    return *BACKWARD(grad, q, k, v, out, sums, 0.0, False), None


def flash(q, k, v, *options, **scale):
    state = torch.zeros(2), torch.zeros(()), torch.zeros(0)
    return *FORWARD(q, k, v), None, None, q.shape[2], k.shape[2], *state


def flash_backward(grad, q, k, v, out, sums, starts, ends, max_q, *options, **scale):
    grads = BACKWARD(grad, q, k, v, out, sums, 0.0, False)
    return [each * (max_q == q.shape[2]) for each in grads]  # The real one would not notice.


@pytest.fixture(autouse=True)
def _kernels():
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernels in (
            ("efficient", (efficient, efficient_backward)),
            ("flash", (flash, flash_backward)),
        ):
            for suffix, kernel in zip(("", "_backward"), kernels):
                library.impl(f"_scaled_dot_product_{name}_attention{suffix}", kernel, "CPU")
        yield


def layers(x):
    for _ in range(3):
        x = aten._scaled_dot_product_efficient_attention(x, x, x, None, True)[0].sin() * 2
    return x


def gradient(x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(layers(x).sum(), x)[0]


def gradient_after_a_check(x):
    x = x.detach().requires_grad_()
    loss = layers(x).square().sum()
    return torch.autograd.grad(loss if loss > 0 else -loss, x)[0]


def planned(monkeypatch, function):
    x = torch.randn(1, 2, 5, 4)
    graph = et.capture(function, x).optimize()
    simulate(monkeypatch, "cuda")
    as_if_on_a_gpu(graph)
    plan_cuda_graphs(graph)
    run = generate(graph, autograd=False)
    for _ in range(2):
        assert_close(run(x)[0], function(x))
    return graph


@pytest.mark.parametrize("function", [layers, gradient])
def test_seeds_on_the_host_do_not_split_the_graph(monkeypatch, function):
    graph = planned(monkeypatch, function)
    assert graph.count("cuda_graph") == 1
    assert not any("attention" in node.op.name for node in graph)


def test_a_seed_never_passes_from_one_graph_to_another(monkeypatch):
    graph = planned(monkeypatch, gradient_after_a_check)
    assert sum("attention" in node.op.name for node in graph) == 6


def test_layers_of_varying_length_are_one_graph_for_each(monkeypatch):
    gpu = simulate(monkeypatch)
    traced = et.trace(layers, strict=True, dynamic={"x": {2: "length"}})
    for length in [5, 7] * 6:
        x = torch.randn(1, 2, length, 4)
        assert_close(traced(x), layers(x))
    assert (traced.stats.captures, gpu.captures, gpu.launches) == (1, 2, 7)


@pytest.mark.parametrize("lengths", [[4] * 5, [3, 4, 5] * 5], ids=["fixed", "varying"])
def test_the_lengths_that_flash_attention_hands_to_its_backward_are_current(monkeypatch, lengths):
    def function(x):
        y = x = x.detach().requires_grad_()
        for _ in range(2):
            y = aten._scaled_dot_product_flash_attention(y, y, y)[0].sin()
        return torch.autograd.grad(y.sum(), x)

    gpu, traced = simulate(monkeypatch), et.trace(function, strict=True)
    for length in lengths:
        x = torch.randn(1, 2, length, 4)
        assert_close(traced(x), function(x))
    assert traced.stats.captures <= 2 and gpu.captures == len(set(lengths))
    assert "left out" not in traced.explain()

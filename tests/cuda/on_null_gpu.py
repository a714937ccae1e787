"""Torch's own build for CUDA, on a runtime whose kernels do nothing: `make null-gpu`.

The ops, their layouts, the allocator and the captures are real. The values mean nothing.
"""

import ctypes
import functools
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import eagertrace as et
from eagertrace.graph.codegen.cuda import region
from eagertrace.graph.runtime.cuda import captured

pytestmark = pytest.mark.filterwarnings("error::eagertrace.TraceWarning")
RUNTIME = ctypes.CDLL("libnull_gpu.so")
SIZES = {"fixed": [16] * 5, "varying": [16, 17, 33] * 5}
BACKENDS = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION
each_size = pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
randn = functools.partial(torch.randn, device="cuda")


def counter(name):
    return ctypes.c_long.in_dll(RUNTIME, name)


@pytest.fixture(autouse=True)
def _without_values(monkeypatch):
    monkeypatch.setattr(captured, "_agree", lambda actual, expected: True)
    capacity = counter("capacity").value
    yield
    counter("capacity").value = capacity


def counted(function, *args):
    """The graphs that a call launches, its other launches, and its waits for the GPU."""
    counters = [counter(name) for name in ("graph_launches", "launches", "waits")]
    before = [each.value for each in counters]
    function(*args)
    return tuple(each.value - old for each, old in zip(counters, before))


def settled(function, make, sizes):
    traced = et.trace(function)
    for size in sizes:
        traced(make(size))
    assert traced.stats.captures <= 2, traced.explain()
    return traced, counted(traced, make(sizes[0]))


def busy(x):
    return (x.sin() * 2 + 1).cos().exp()


def convolutional():
    first = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3)
    last = nn.BatchNorm2d(8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(8, 2)
    return nn.Sequential(*first, *last).cuda()


def step_of(model, autocast=False, optimizer=torch.optim.AdamW):
    optimizer = optimizer(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def step(x):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        scheduler.step()
        return loss.detach().cpu()

    return step


@each_size
@torch.no_grad()
def test_cudnns_batch_norm_is_folded(sizes):
    traced, counts = settled(convolutional().eval(), lambda n: randn(2, 3, n, 16), sizes)
    assert counts == (1, 2, 0) and "2 batch norms folded" in traced.explain()


@each_size
@pytest.mark.parametrize("autocast", [False, True])
def test_a_convolutional_step_is_one_graph_and_copies_no_weight(sizes, autocast):
    step = step_of(convolutional(), autocast)
    _, (graphs, launches, waits) = settled(step, lambda n: randn(n, 3, 8, 8), sizes)
    assert (graphs, waits) == (1, 1) and launches < 8


@each_size
@pytest.mark.parametrize("backend", BACKENDS, ids=lambda each: each.name)
def test_a_transformers_step_is_one_graph(sizes, backend):
    dropout = 0.0 if backend is BACKENDS[2] else 0.1  # cuDNN has it only at some lengths.
    layers = [nn.TransformerEncoderLayer(64, 2, 64, dropout, batch_first=True) for _ in range(2)]
    step = step_of(nn.Sequential(*layers, nn.RMSNorm(64)).cuda(), backend is not BACKENDS[0])
    with sdpa_kernel(backend):
        traced, (graphs, launches, waits) = settled(step, lambda n: randn(2, n, 64), sizes)
    assert (graphs, waits) == (1, 1) and launches < 8
    assert traced.graph.count(f"_scaled_dot_product_{backend.name.lower()}") == 2


@each_size
@pytest.mark.parametrize("backend", BACKENDS, ids=lambda each: each.name)
def test_attention_alone_is_one_graph(sizes, backend):
    def layers(x):
        for _ in range(3):
            x = F.scaled_dot_product_attention(x, x, x, is_causal=True).sin()
        return x

    with sdpa_kernel(backend):
        assert settled(layers, lambda n: randn(2, 2, n, 32).half(), sizes)[1] == (1, 2, 0)


def test_a_model_on_the_cpu_replays_on_a_host_with_a_gpu():
    step = step_of(nn.Linear(3, 3), autocast=True, optimizer=torch.optim.NAdam)
    assert settled(step, lambda n: torch.ones(n, 3), SIZES["fixed"])[1] == (0, 0, 0)


def test_storing_a_number_does_not_split_the_graph():
    def function(x):
        y = busy(x)
        y[0, 0], y[:, 1] = 1, 2
        return busy(y)

    assert settled(function, lambda n: randn(n, n), SIZES["fixed"])[1] == (1, 3, 0)


def waiting(x):
    return busy(busy(F.dropout(x)).masked_fill(x > 0, x[0]))


def test_an_op_that_waits_runs_between_two_graphs():
    assert settled(waiting, randn, SIZES["fixed"])[1][::2] == (2, 1)


def test_draws_and_captures_go_on_after_a_capture_has_failed(monkeypatch):
    def offsets(function):
        torch.manual_seed(0)
        for _ in range(4):
            function(torch.ones(1000, device="cuda"))
            yield torch.cuda.default_generators[0].get_offset()

    with monkeypatch.context() as patched, pytest.warns(et.TraceWarning, match="not allowed"):
        patched.setattr(region, "_waits", lambda node: False)
        assert list(offsets(et.trace(waiting))) == list(offsets(waiting))
    traced = et.trace(waiting)
    assert list(offsets(traced)) == list(offsets(waiting))
    assert counted(traced, randn(1000))[0] == 2


def test_a_change_of_precision_leads_to_a_new_capture(monkeypatch):
    traced, _ = settled(busy, randn, SIZES["fixed"])
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    assert counted(traced, randn(16))[2] > 0
    assert counted(traced, randn(16)) == (1, 2, 0)


def peak_of(wrap, width, rows):
    """The most bytes that a run of steps takes from the runtime."""
    gc.collect()
    torch.cuda.empty_cache()
    counter("peak").value = before = counter("allocated").value
    layers = (x for _ in range(6) for x in (nn.Linear(width, width, device="cuda"), nn.ReLU()))
    step = wrap(step_of(nn.Sequential(*layers)))
    for count in rows:
        step(torch.empty(count, width, device="cuda"))
    return counter("peak").value - before


def test_further_sizes_take_no_further_memory_for_gradients():
    two, six = (peak_of(et.trace, 1024, [*range(2, 2 + count)] * 5) for count in (2, 6))
    assert six < 1.15 * two


def test_a_large_step_is_captured_only_if_the_rest_still_fits():
    rows = [32768, 32760] * 5
    needed = peak_of(lambda step: step, 512, rows)
    assert peak_of(et.trace, 512, rows[:1] * 5) < 1.35 * needed  # It also keeps an input.
    gc.collect()
    torch.cuda.empty_cache()
    counter("capacity").value = counter("allocated").value + int(1.1 * needed)
    with pytest.warns(et.TraceWarning, match="too little memory.*tried again"):
        peak_of(et.trace, 512, rows)


def test_graphs_go_with_their_function():
    gc.collect()
    before = counter("live_graphs").value
    traced, _ = settled(busy, randn, SIZES["varying"])
    assert counter("live_graphs").value == before + 3
    del traced
    gc.collect()
    assert counter("live_graphs").value == before

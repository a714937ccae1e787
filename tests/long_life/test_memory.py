"""Memory stays flat, machine code included."""

import gc
import os
import sys
import weakref
from pathlib import Path

import pytest
import torch
from compiled import native_programs
from torch import nn

from eagertrace import trace

FULL = "EAGERTRACE_FULL" in os.environ
STATUS = Path("/proc/self/statm")
needs_proc = pytest.mark.skipif(not STATUS.exists(), reason="needs /proc")


def footprint():
    """Resident bytes, Python's allocations, and mappings of machine code."""
    gc.collect()
    resident = int(STATUS.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resident, sys.getallocatedblocks(), Path("/proc/self/maps").read_text().count(" r-xp ")


def assert_flat(work, times):
    for n in range(times // 5):
        work(-n)
    before = footprint()
    for n in range(times):
        work(n + 1)
        if n == times // 2:
            halfway = footprint()[0]
    after = footprint()
    # The system may gather a heap into huge pages at any time. A leak shows in both halves.
    resident = min(halfway - before[0], after[0] - halfway)
    objects, mappings = after[1] - before[1], after[2] - before[2]
    assert resident < 4_000_000 and objects < 2000 and mappings < 5, (resident, objects, mappings)


@needs_proc
@pytest.mark.parametrize("grad", [False, True])
def test_many_calls(grad):
    traced = trace(nn.Sequential(nn.Linear(8, 8), nn.Tanh()), strict=True)
    with torch.set_grad_enabled(grad):
        assert_flat(lambda _: traced(torch.ones(2, 8)), 100_000 if FULL or not grad else 20_000)
    assert traced.stats.captures == 1


@needs_proc
def test_many_functions_traced_and_dropped():
    activations = torch.sin, torch.exp, torch.tanh, torch.relu, torch.abs

    def use_and_drop(n):
        layer = nn.Linear(4, 4)

        def function(x):
            x = layer(x)
            for digit in range(5):  # Each function needs a kernel of its own.
                x = activations[n // 5**digit % 5](x)
            return x

        traced = trace(function, strict=True)
        for _ in range(2):
            traced(torch.ones(2, 4))
        assert native_programs(traced)

    assert_flat(use_and_drop, 1000 if FULL else 60)


@needs_proc
@pytest.mark.filterwarnings("ignore::eagertrace.TraceWarning")
def test_many_shapes_and_numbers():
    traced = trace(lambda x, gain: x * gain)
    assert_flat(lambda n: traced(torch.ones(n % 1000), float(n)), 20_000)


def test_dropping_a_traced_model_frees_it():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)).eval()
    traced, weight = trace(model), weakref.ref(model[0].weight)
    for _ in range(3):
        traced(torch.ones(1, 3, 8, 8))
    stats = traced.stats
    del model, traced
    gc.collect()
    assert weight() is None and stats.replays == 2


@needs_proc
@pytest.mark.parametrize("grad", [False, True][: 1 + FULL])
def test_ten_thousand_shapes(grad):
    layers = nn.Linear(4, 4), nn.Tanh(), nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 1)
    traced = trace(nn.Sequential(*layers), strict=True)

    def call(n):
        """No two calls have the same shape."""
        result = traced(torch.ones(2 + n % 107, 3 + n % 113, 4))
        if grad:
            result.sum().backward()

    with torch.set_grad_enabled(grad):
        assert_flat(call, 10_000)
    assert traced.stats.captures == 2 and native_programs(traced), traced.explain()

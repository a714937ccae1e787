"""What torch's own Python does only on a machine with a GPU, imitated on one without."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn

import eagertrace as et
from eagertrace.graph.runtime.cuda.device import Gpu


def test_a_step_with_a_closure_replays_unless_the_stream_is_captured(monkeypatch):
    stream = torch.Stream(device="cpu")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda: stream)
    model = nn.Linear(3, 1)
    optimizer = torch.optim.Adam(model.parameters())

    @et.trace
    def step(x):
        def closure():
            optimizer.zero_grad()
            model(x).sum().backward()

        optimizer.step(closure)

    for _ in range(6):
        step(torch.ones(2, 3))
    assert step.stats.replays
    stream = mock.Mock(is_capturing=lambda: True)
    with pytest.raises(RuntimeError, match="capturable is False"):
        step(torch.ones(2, 3))


def test_bfloat16_autocast_on_cuda_replays(monkeypatch):
    """`is_bf16_supported` reads `.major` of a pybind object. A schema stands in for that."""
    properties = torch.ops.aten.add.Tensor._schema
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: not properties.is_mutable)

    @et.trace
    def mixed(x):
        with torch.autocast("cuda", torch.bfloat16):
            return x + 1

    for _ in range(6):
        mixed(torch.ones(3))
    assert mixed.stats.replays, mixed.explain()


def test_a_field_of_a_pybind_object_is_guarded():
    options = torch._C.BenchmarkConfig()
    traced = et.trace(lambda x: x * options.num_iters, strict=True)
    for options.num_iters in (2, 2, 2, 3, 3):
        assert traced(torch.ones(1)) == options.num_iters
    assert traced.stats.replays == 3


def test_a_capture_begins_with_an_idle_device_and_an_empty_cache(monkeypatch):
    cuda = mock.MagicMock(stream=contextlib.nullcontext)
    for name in ("Stream", "current_stream", "CUDAGraph", "stream", "synchronize", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    Gpu(torch.device("cuda", 0)).capture(cuda.work, [])
    order = ["synchronize", "empty_cache", "CUDAGraph().capture_begin", "work"]
    assert [name for name, *_ in cuda.mock_calls if name in order] == order

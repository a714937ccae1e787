"""Tensors on a device such as Apple's `mps` replay on torch's kernels."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import replays_like_eager
from torch import nn

from eagertrace.graph.runtime.undo import Journal


def test_inference_and_training_on_a_stand_in():
    subprocess.run([sys.executable, Path(__file__).with_name("on_stand_in.py")], check=True)


def test_the_stream_of_mps_is_put_back(monkeypatch):
    generator, journal = torch.Generator(), Journal()
    monkeypatch.setattr(torch.mps, "_default_mps_generator", generator)
    journal.keep_stream(None, torch.device("mps:0"))
    first = torch.rand(3, generator=generator)
    assert journal.undo() and torch.equal(torch.rand(3, generator=generator), first)


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="It needs a Mac.")
def test_on_mps():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).eval().to("mps")
    replays_like_eager(model, lambda: torch.randn(1, 2, 5, 5, device="mps"))

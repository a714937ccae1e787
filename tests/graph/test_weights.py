"""Whatever way a weight is changed, what was derived from it follows."""

import numpy as np
import pytest
import torch
from support import as_if_trained
from torch import nn
from torch.testing import assert_close

from eagertrace import trace
from eagertrace.graph.weights.derived import Derived

X = torch.randn(2, 64, 5, 5)


@pytest.fixture
def model():
    layers = nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64)
    return as_if_trained(nn.Sequential(*layers)).requires_grad_(False)


def warmed(model):
    traced = trace(model, strict=True)
    for _ in range(3):
        traced(X)
    return traced


def agree(traced, model):
    assert_close(traced(X), model(X), rtol=1e-4, atol=1e-4)


def fused_adam(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.Adam([weight], 0.1, fused=True).step()


WRITES = {
    "in place": lambda weight: weight.mul_(2),
    "through data": lambda weight: weight.data[3].neg_(),
    "through numpy": lambda weight: weight.numpy().fill(0.1),
    "through dlpack": lambda weight: np.from_dlpack(weight).fill(0.1),
    "new data": lambda weight: setattr(weight, "data", weight * 2),
    "turned data": lambda weight: setattr(weight, "data", weight.transpose(0, 1)),
    "fused optimizer": fused_adam,
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_write_is_seen(model, write):
    traced = warmed(model)
    for _ in range(2):
        write(model[0].weight)
        for _ in range(4):
            agree(traced, model)


@pytest.mark.parametrize("view", [torch.Tensor.numpy, np.from_dlpack, lambda w: w.detach().numpy()])
def test_write_through_an_earlier_view_is_seen(model, view):
    arrays = view(model[0].weight), view(model[1].running_var)
    traced = warmed(model)
    for array in arrays:
        array[0] += 1
        agree(traced, model)


def test_memory_that_moves_between_weights_is_followed(model):
    other = nn.Sequential(nn.Conv2d(64, 64, 3).requires_grad_(False), model[1])
    first, second = warmed(model), warmed(other)
    a, b = model[0].weight, other[0].weight
    a.data, b.data = b.data, a.data
    a.data.mul_(2)
    agree(first, model)
    a.data, b.data = b.data, a.data
    agree(second, other)


def test_mapped_checkpoint_is_followed_and_left_unchanged(model, tmp_path):
    torch.save(model.state_dict(), path := tmp_path / "weights.pt")
    saved = path.read_bytes()
    model.load_state_dict(torch.load(path, mmap=True), assign=True)
    traced = warmed(model)
    model[0].weight.data.mul_(2)
    agree(traced, model)
    assert path.read_bytes() == saved


def test_loaded_weight_can_be_written_while_a_backward_is_pending(model, tmp_path):
    torch.save(model.requires_grad_(), path := tmp_path / "model.pt")
    loaded = torch.load(path, weights_only=False)
    pending = warmed(loaded)(X)
    loaded[0].weight.data.mul_(2)
    assert_close(pending, model(X), rtol=1e-4, atol=1e-4)


def test_graphs_of_one_model_share_what_they_derive(model):
    traced, derived = trace(model), []
    for batch in (1, 2):
        traced(X[:batch])
        derived.append({v.data for v in traced.graph.constants if isinstance(v.data, Derived)})
    assert derived[0] == derived[1] != set()

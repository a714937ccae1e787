"""What eagertrace relies on each name of `torch_layout` to do. A new release may change any."""

import ctypes

import pytest
import torch
from torch import nn

from eagertrace.ops.private import torch_layout, torch_tensors


def _holds(words):
    """In order, since each word may lead to the next."""
    return all(ctypes.c_uint64.from_address(address).value == word for address, word in words)


@pytest.mark.parametrize("has_had_gradient", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.requires_grad_(),
        lambda x: x.add_(torch.ones((), requires_grad=True)),
        lambda x: x.transpose_(3, 4),
        lambda x: x.squeeze_(0),
        lambda x: x.resize_(1, 2, 2, 2, 1),
        lambda x: x.as_strided_(x.shape, (0, 8, 4, 2, 1)),
        lambda x: setattr(x, "data", x.data.int()),
        lambda x: setattr(x, "__class__", nn.Parameter),
        lambda x: torch._C._set_neg(x, True),
        lambda x: torch.utils.swap_tensors(x, x.to("meta")),
    ],
)
def test_metadata_words_change_with_the_metadata(change, has_had_gradient):
    x = torch.ones(1, 2, 2, 2, 2).requires_grad_(has_had_gradient).requires_grad_(False)
    words, before = torch_layout.metadata_words(x), torch_tensors.tensor_metadata(x)
    x.mul_(2).data = x.data.clone()
    if has_had_gradient:
        x.grad = torch.ones_like(x)
    assert _holds(words)
    change(x)
    assert torch_tensors.tensor_metadata(x) != before
    assert not _holds(words)


def test_unusual_tensors_have_no_metadata_words():
    for x in (torch.ones(2)[1:], torch.ones([1] * 6), torch.eye(2).to_sparse()):
        assert torch_layout.metadata_words(x) == []

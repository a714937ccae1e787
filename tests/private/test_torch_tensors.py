"""What eagertrace relies on each name of `torch_tensors` to do. A new release may change any."""

import numpy as np
import pytest
import torch
from logged import Log
from torch import nn

from eagertrace.ops.private import torch_tensors


def test_the_read_pointer_is_that_of_the_first_element():
    x = torch.ones(3)
    assert torch_tensors.read_pointer(x[1:]) == x.data_ptr() + 4


def test_versions_are_shared_with_views_and_can_be_set():
    x = torch.ones(3)
    torch_tensors.bump_versions([x[1:]])
    assert torch_tensors.version_of(x) == 1
    torch_tensors.set_versions([x], [7])
    assert torch_tensors.version_of(x.detach()) == 7


def test_empty_tensor_has_the_layout_and_skips_dispatch():
    with Log() as log:
        x = torch_tensors.empty_on_cpu((2, 3), (1, 2), torch.float64)
    assert (x.shape, x.stride(), x.dtype, log.seen) == ((2, 3), (1, 2), torch.float64, [])


def test_storage_id_is_shared_by_views_alone():
    x = torch.ones(3)
    assert torch_tensors.storage_id(x) == torch_tensors.storage_id(x[1:].view(torch.int32))
    assert torch_tensors.storage_id(x) != torch_tensors.storage_id(x.clone())


def test_borrowed_memory_is_not_resizable():
    assert torch.tensor(np.ones(4)).untyped_storage().resizable()
    assert not torch.from_numpy(np.ones(4)).untyped_storage().resizable()


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.double(),
        lambda x: x[:1],
        lambda x: x.T,
        lambda x: x.to("meta"),
        lambda x: x.requires_grad_(),
        lambda x: nn.Parameter(x, requires_grad=False),
        torch._neg_view,
    ],
)
def test_metadata_shows_each_change(change):
    example, alike, changed = torch.ones(2, 2), torch.zeros(2, 2), change(torch.ones(2, 2))
    check = torch_tensors.metadata_check([example])
    assert check(alike) and not check(changed)
    assert torch_tensors.tensor_metadata(example) == torch_tensors.tensor_metadata(alike)
    assert torch_tensors.tensor_metadata(example) != torch_tensors.tensor_metadata(changed)


def test_zero_tensors_are_told():
    assert torch_tensors.is_zero_tensor(torch._efficientzerotensor(2))
    assert not torch_tensors.is_zero_tensor(torch.zeros(2))


def test_view_made_without_gradients_follows_its_base():
    x = torch.ones(2, requires_grad=True)
    with torch.no_grad():
        view = x[1:]
    assert view.requires_grad and torch_tensors.follows_its_base(view)
    assert not torch_tensors.follows_its_base(x)


def test_a_view_can_stop_counting_as_one():
    view = torch.ones(2)[1:]
    assert torch_tensors.is_view(view) and not torch_tensors.is_view(view.detach())

"""A tensor's memory, version and metadata, by torch's private names."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from eagertrace.ops.private.torch_modes import without_torch_function

_C: Any = torch._C
copy_all = torch._foreach_copy_  # On a GPU it is one launch.

read_pointer: Callable[[Tensor], int] = _C.TensorBase.const_data_ptr
bump_versions: Callable[[Sequence[Tensor]], None] = _C._increment_version
# Takes tuples of sizes and strides, and a dtype. It skips the dispatcher.
empty_on_cpu: Callable[..., Tensor] = _C._dynamo.guards._empty_strided_cpu
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
set_versions: Callable[[Sequence[Tensor], Sequence[int]], None] = (
    _C._autograd._unsafe_set_version_counter
)
is_view = torch.Tensor._is_view


def storage_id(tensor: Tensor) -> int:
    return _C._storage_id(tensor)


def is_zero_tensor(tensor: Tensor) -> bool:
    return tensor._is_zerotensor()


def follows_its_base(view: Tensor) -> bool:
    """A view made under `no_grad` says that it requires a gradient if its base does."""
    return view._base is not None and view._base.requires_grad


def tensor_metadata(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Class, dtype, device, shape, strides, requires_grad and dispatch keys."""
    with without_torch_function():
        is_dense = tensor.layout is torch.strided and not tensor.is_nested
        shape, strides = (tuple(tensor.shape), tensor.stride()) if is_dense else (None, None)
        keys = _C._dispatch_keys(tensor).raw_repr()
        return type(tensor), tensor.dtype, tensor.device, shape, strides, tensor.requires_grad, keys


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is a dense tensor on the CPU, whose memory holds its values as they read."""
    return type(tensor) is Tensor and _C._dispatch_keys(tensor).raw_repr() in _ORDINARY


def _keys_of_a_new_tensor(is_inference: bool) -> int:
    with torch.inference_mode(is_inference):
        return _C._dispatch_keys(torch.empty(0, device="cpu")).raw_repr()


_ORDINARY = {_keys_of_a_new_tensor(False), _keys_of_a_new_tensor(True)}


def metadata_check(tensors: Sequence[Tensor], varying: Sequence[bool] = ()) -> Callable[..., bool]:
    """A fast test that tensors have the type, dtype, device, sizes, strides and flags of these.

    Those that are `varying` may have any sizes and strides.
    """
    sizes, strides = list[Any](), list[Any]()
    for tensor, varies in itertools.zip_longest(tensors, varying):
        sizes.append([None] * tensor.ndim if varies else list(tensor.shape))
        strides.append([None] * tensor.ndim if varies else list(tensor.stride()))
    return _C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    ).check


def borrowed(tensor: Tensor) -> Tensor:
    """A tensor on the same memory, which does not keep that from being freed."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        owner.data_ptr(), tensor.device, owner.nbytes()
    )
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

"""All that a caller can see of one call, and whether two such sightings agree."""

import dataclasses
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

import eagertrace as et

# Allowed error, relative to the element and to the tensor's largest element (or to 1).
TOLERANCES = {torch.float64: (1e-9, 1e-11), torch.float32: (1e-4, 1e-5)}
TOLERANCES |= {torch.complex128: (1e-9, 1e-11), torch.complex64: (1e-4, 1e-5)}
NARROW = (2e-2, 1e-2)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(function, tree):
    """The tree with each distinct tensor replaced once. Parts without a tensor are kept."""
    done = {}

    def replace(leaf):
        if isinstance(leaf, Tensor) and id(leaf) not in done:
            done[id(leaf)] = function(leaf)
        return done.get(id(leaf), leaf)

    return tree_map(replace, tree, is_leaf=lambda part: isinstance(part, torch.Size))


def is_dense(tensor):
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def copied(tree):
    """A copy with the same strides, offsets, flags and sharing of memory."""
    storages = {}

    def copy(tensor):
        if not is_dense(tensor) or tensor.is_conj() or tensor.is_neg():
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)
        storage = tensor.untyped_storage()
        if id(storage) not in storages:
            storages[id(storage)] = storage, storage.clone()
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        twin = tensor.new_empty(0).set_(storages[id(storage)][1], *layout)
        return twin.requires_grad_(tensor.requires_grad)

    return map_tensors(copy, tree)


@dataclasses.dataclass
class Sighting:
    result: Any  # None if it raised.
    error: tuple[type, str] | None
    arguments: list[Tensor]
    written: list[bool]  # Whether autograd was told of a write to each argument.
    stream: Tensor
    refusals: list[str]  # The text of each `TraceWarning`.


def observe(function, arguments, device="cpu", *, copy=True):
    """Call `function(*arguments)` on a copy of them, from a fixed seed."""
    arguments = copied(arguments) if copy else arguments
    tensors = tensors_in(arguments)
    versions = [tensor._version for tensor in tensors]
    generator = _generator(torch.device(device)).manual_seed(1)
    result = error = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", et.TraceWarning)
        try:
            result = function(*arguments)
        except Exception as raised:
            error = type(raised), str(raised).partition("\n")[0]
    written = [tensor._version != before for tensor, before in zip(tensors, versions)]
    refusals = [str(each.message) for each in caught]
    return Sighting(result, error, tensors, written, generator.get_state(), refusals)


def _generator(device):
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    return module.default_generators[device.index or module.current_device()]


def assert_agree(actual, expected, *, values=True, zeros=False, precision=None):
    """`zeros` compares their signs too. `precision` is the narrowest dtype on the way."""
    assert actual.error == expected.error, f"raised {actual.error}, not {expected.error}"
    assert type(actual.result) is type(expected.result), f"returned a {type(actual.result)}"
    assert torch.equal(actual.stream, expected.stream), "left the random stream elsewhere"
    assert actual.written == expected.written, f"moved the versions {actual.written}"
    found, wanted = ([*tree_leaves(s.result), *s.arguments] for s in (actual, expected))
    assert len(found) == len(wanted), "returned another number of results"
    assert _sharing(found) == _sharing(wanted), f"shares {_sharing(found)}, not {_sharing(wanted)}"
    for position, (one, other) in enumerate(zip(found, wanted)):
        where = f"item {position} of {len(found)} (results, then arguments)"
        if not isinstance(other, Tensor):
            assert repr(one) == repr(other) or not values, f"{where} is {one!r}, not {other!r}"
            continue
        assert _traits(one) == _traits(other), f"{where} is {_traits(one)}, not {_traits(other)}"
        if values and not other.is_meta:
            _assert_close(one.detach(), other.detach(), where, zeros, precision)


def _traits(tensor):
    if not isinstance(tensor, Tensor):
        return tensor
    flags = tensor.requires_grad, tensor.is_leaf, tensor.is_conj(), tensor.is_neg()
    layout = tensor.stride() if is_dense(tensor) and tensor.numel() else tensor.layout
    return type(tensor), tensor.dtype, tensor.device, tuple(tensor.shape), layout, flags


def _sharing(items):
    """For each tensor: the first that is the same object, and where it lies in whose memory."""
    objects, owners, found = {}, {}, []
    for position, item in enumerate(items):
        if isinstance(item, Tensor) and is_dense(item) and item.numel():
            storage, start = item.untyped_storage(), item.storage_offset() * item.itemsize
            owner, first, _ = owners.setdefault(id(storage), (position, start, storage))
            found.append((objects.setdefault(id(item), position), owner, start - first))
    return found


def _assert_close(found, wanted, where, zeros, precision):
    if not is_dense(wanted):
        with torch.inference_mode():  # In which they may have been made.
            found, wanted = found.to_dense(), wanted.to_dense()
    if wanted.dtype is torch.complex32:
        found, wanted = found.cfloat(), wanted.cfloat()
    if not torch.equal(found, wanted):
        relative = absolute = 0
        if wanted.is_floating_point() or wanted.is_complex():
            dtypes = wanted.dtype, precision or wanted.dtype
            relative, absolute = max(TOLERANCES.get(dtype, NARROW) for dtype in dtypes)
            absolute *= max(wanted.abs().nan_to_num(0, 0).max().item(), 1)
        apart = ~torch.isclose(found, wanted, relative, absolute, equal_nan=True)
        assert not apart.any(), f"{where} has {_few(found, apart)} for {_few(wanted, apart)}"
    if zeros and wanted.is_floating_point():
        apart = (wanted == 0) & (found == 0) & (found.signbit() != wanted.signbit())
        assert not apart.any(), f"{where} has {_few(found, apart)} for {_few(wanted, apart)}"


def _few(tensor, chosen):
    return tensor[chosen][:4].tolist()

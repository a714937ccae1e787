"""Where torch's C++ objects keep their fields. Each place is found in live objects, and then tried.

Releases move fields, and so do libstdc++, libc++ and Microsoft's library. No pointer is followed
before it has been matched with one that torch itself gives.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eagertrace.ops.private import cpython_private, system
from eagertrace.ops.private.assumptions import Mismatch, assumption, expect

Words = list[tuple[int, int]]  # Addresses, and what each holds.
HANDLE_OFFSET = object.__basicsize__  # Where a tensor holds what torch's C interface takes.
# Only for prefetching, where a wrong guess costs time alone. A TensorImpl has its StorageImpl after
# a table of methods and the reference counts.
TENSOR_BYTES, STORAGE_OFFSET, STORAGE_BYTES = 192, 16, 128
_INLINE_RANK = 5  # Longer shapes lie outside the TensorImpl.
_SEARCHED = 256  # Bytes of an object, at most.


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _with_contents(addresses: list[int]) -> Words:
    return [(address, _word(address)) for address in addresses]


def _find(start: int, content: int, what: str) -> int:
    """The offset of the first word with this content."""
    for offset in range(0, _SEARCHED, 8):
        if _word(start + offset) == content:
            return offset
    raise Mismatch(what)


def _find_change(start: int, size: int, change: Callable[[], object], what: str) -> int:
    """The offset of the only word that changes, apart from the reference counts."""
    before = _with_contents([*range(start + 16, start + size, 8)])
    change()
    changed = [address - start for address, content in before if _word(address) != content]
    expect(len(changed) == 1, what)
    return changed[0]


@contextlib.contextmanager
def _plain_torch() -> Iterator[None]:
    """Without the caller's modes."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield


def _empty(*shape: int, dtype: torch.dtype = torch.float32, requires_grad: bool = False) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", requires_grad=requires_grad)


def _expect_handle() -> None:
    tensor = _empty(1)
    expect(_word(id(tensor) + HANDLE_OFFSET) == tensor._cdata, "where a tensor has its TensorImpl")
    expect(_word(id(tensor) + cpython_private.TYPE_OFFSET) == id(Tensor), "an object's header")


# The address of a tensor's data


@assumption("Native code is called through ctypes.")
@_plain_torch()
def data_getters() -> dict[str, int]:
    """The C functions that take a tensor's handle, and store its address to read or to write."""
    _expect_handle()
    getters = {use: system.c_function(f"torch_get_{use}_data_ptr") for use in ("const", "mutable")}
    tensor = _empty(9)[3:]
    for getter in getters.values():
        expect(getter, "torch's C interface")
        found = ctypes.c_size_t()
        get = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_size_t, ctypes.c_void_p)(getter)
        status = get(id(tensor) + HANDLE_OFFSET, ctypes.byref(found))
        expect(status == 0 and found.value == tensor.data_ptr(), "torch's C interface")
    return getters


# Metadata


class _MetadataFields(NamedTuple):
    fixed: list[int]  # In a TensorImpl: the rank, the dtype, the device and the dispatch keys.
    sizes: int
    strides: int
    autograd: int  # Points to the AutogradMeta, if there is one.
    gradient: list[int]  # In that: the `grad_fn` and the flag, either of which means a gradient.

    def words(self, tensor: Tensor, rank: int) -> Words:
        impl = tensor._cdata
        addresses = [id(tensor) + cpython_private.TYPE_OFFSET, id(tensor) + HANDLE_OFFSET]
        addresses += [impl + field for field in (self.autograd, *self.fixed)]
        addresses += [impl + at + 8 * n for at in (self.sizes, self.strides) for n in range(rank)]
        if autograd := _word(impl + self.autograd):
            addresses += [autograd + field for field in self.gradient]
        return _with_contents(addresses)


def metadata_words(tensor: Tensor) -> Words:
    """Words, one of which changes if `tensor_metadata` does. There are none for an unusual tensor.

    Each lies in an object that the words before it lead to.
    """
    if type(tensor) not in (Tensor, torch.nn.Parameter) or not (fields := _metadata_fields()):
        return []
    with torch._C.DisableTorchFunction():
        rank, is_dense = tensor.dim(), tensor.layout is torch.strided and not tensor.is_nested
        # A view requires a gradient whenever its base does.
        if not is_dense or rank > _INLINE_RANK or tensor._is_view():
            return []
    return fields.words(tensor, rank)


@assumption("The shapes of weights are checked by torch's guards.")
@_plain_torch()
def _metadata_fields() -> _MetadataFields:
    _expect_handle()
    tensor = _empty(17, 7, 11, 13, 19)
    impl = tensor._cdata
    sizes = _find(impl, tensor.shape[0], "where a tensor has its sizes")
    strides = _find(impl, tensor.stride(0), "where a tensor has its strides")
    rank = _find(impl, _INLINE_RANK, "where a tensor has its rank")
    count = _find(impl, tensor.numel(), "where a tensor has its count of elements")
    keys = _find(impl, torch._C._dispatch_keys(tensor).raw_repr(), "where a tensor has its keys")
    expect(count + 8 < keys, "where a tensor has its dtype and its device")
    autograd = _find_change(impl, count, tensor.requires_grad_, "where autograd's fields are")
    # The flags between the device and the keys change only with the rest.
    fixed = [rank, *range(count + 8, keys + 8, 8)]
    fields = _MetadataFields(fixed, sizes, strides, autograd, _gradient_fields(autograd))
    _try_changes(fields)
    return fields


def _gradient_fields(autograd: int) -> list[int]:
    leaf, grad = _empty(1, requires_grad=True), _empty(1)
    meta, what = _word(leaf._cdata + autograd), "where autograd keeps a gradient and its flag"
    # A search for the address could meet a stale copy of it, in the unused bytes of a string.
    grad_field = _find_change(meta, 128, lambda: setattr(leaf, "grad", grad), what)
    expect(_word(meta + grad_field) == grad._cdata, what)
    flag = _find_change(meta, grad_field + 128, lambda: leaf.requires_grad_(False), what)
    return [grad_field + 8, flag]


def _try_changes(fields: _MetadataFields) -> None:
    changes: dict[str, Callable[[Tensor], object]] = {
        "rank": lambda x: x.unsqueeze_(-1),
        "sizes": lambda x: x.as_strided_((1,) * 4 + (2,), x.stride()),
        "strides": lambda x: x.as_strided_(x.shape, (*x.stride()[:4], 0)),
        "dtype": lambda x: setattr(x, "data", _empty(*x.shape, dtype=torch.float64)),
        "keys": lambda x: torch._C._set_neg(x, True),
        "flag": lambda x: x.requires_grad_(),
        "grad_fn": lambda x: x.add_(_empty(1, requires_grad=True)),
    }
    for name, change in changes.items():
        tensor = _empty(1, 1, 1, 1, 3, requires_grad=True).requires_grad_(False)
        before = fields.words(tensor, _INLINE_RANK)
        change(tensor)
        expect(fields.words(tensor, _INLINE_RANK) != before, f"where a tensor has its {name}")


# Random generators

TWISTER_WORDS = 624
# In the twister: the count of words left plus one, the next word's place, and the words.
TWISTER_FIELDS = (8, 16, 20)


class GeneratorFields(NamedTuple):
    mutex: int
    twister: int


def generator_address(generator: Any) -> int:
    return generator._cdata


@assumption("Torch draws dropout's masks.")
def generator_fields() -> GeneratorFields:
    """Where a CPU generator has its Mersenne Twister, and the mutex that every draw holds."""
    seed, what = 0x0123_4567_89AB_CDEF, "where a generator has its state"
    generator = torch.Generator("cpu").manual_seed(seed)
    impl = generator_address(generator)
    twister = _find(impl, seed, what)
    left, following, first = (
        ctypes.c_uint32.from_address(impl + twister + field).value for field in TWISTER_FIELDS
    )
    expect((left, following, first) == (1, 0, seed & 0xFFFF_FFFF), what)

    # The mutex follows the vtable and the counts. Then come the device and the keys.
    mutex, what = 16, "where a generator has its mutex"
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU).raw_repr()
    size = _find(impl, keys, what) - 8 - mutex
    expect(size == system.MUTEX_BYTES, what)
    addresses = [system.c_function(name) for name in (system.TRY_MUTEX, system.UNLOCK_MUTEX)]
    expect(all(addresses), what)
    take, release = map(ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_size_t), addresses)
    expect(take(impl + mutex) == 0, what)
    is_held = take(impl + mutex) != 0
    expect(release(impl + mutex) == 0 and is_held, what)
    return GeneratorFields(mutex, twister)


@functools.cache
def default_twister() -> Any:
    """The default generator's place and first words, if known. Each draw changes its `raw`."""
    if (fields := generator_fields()) is None:
        return None
    start = generator_address(torch.default_generator) + fields.twister
    return (ctypes.c_char * (TWISTER_FIELDS[2] + 16)).from_address(start)

"""Torch's operators, by its private names: their schemas, and dispatch modes that see them."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

_C: Any = torch._C

# What stock encoder layers and attention become in inference.
ENCODER_LAYER = torch.ops.aten._transformer_encoder_layer_fwd.default
SELF_ATTENTION = torch.ops.aten._native_multi_head_attention.default
# The autograd kernel of any op of `torch.library`. It has `op`, `args` and `keyword_only_args`.
(LIBRARY_OP_CALL,) = (
    code
    for code in torch._library.autograd.make_autograd_impl.__code__.co_consts
    if inspect.iscode(code) and code.co_name == "autograd_impl"
)
_KEYS = _C.DispatchKey
_LAZY_FLAGS = _C.DispatchKeySet(_KEYS.Conjugate).add(_KEYS.Negative).add(_KEYS.ZeroTensor)
_VMAP = _C.DispatchKeySet(_C._parse_dispatch_key("VmapMode"))
# Entering a mode with `with` also sets flags of the whole process, which threads would mix up.
push_mode: Callable[[Any], None] = _C._push_on_torch_dispatch_stack


class DispatchMode(torch.utils._python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import torch._dynamo, which takes a second.


def schema_of(overload: Any) -> Any:
    return overload._schema


def gives_size(overload: Any, position: int) -> bool:
    """Whether that one of several results is a number which the operands' sizes alone decide."""
    by_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*overload.tags}
    kinds = [result.real_type.kind() for result in schema_of(overload).returns]
    is_size = len(kinds) > 1 and kinds[position] == "SymIntType"
    return is_size and overload.namespace == "aten" and not by_values


def kernel_of(overload: Any) -> Any:
    """What calling an overload comes down to, without the Python frame around it."""
    return overload._op


def default_of(argument: Any) -> Any:
    """The default of a schema's argument. Schemas give dtypes and memory formats as numbers."""
    if not argument.has_default_value():
        return inspect.Parameter.empty
    default, kind = argument.default_value, str(argument.real_type)
    if "ScalarType" in kind and default == 4:
        return torch.int64
    if "MemoryFormat" in kind and default == 0:
        return torch.contiguous_format
    return default


def is_dispatched(overload: Any) -> bool:
    """False for TorchScript's own functions, such as `aten.add.t` on lists."""
    return _C._dispatch_has_kernel(overload.name())


def is_operator(function: Any) -> bool:
    """False for a higher-order op such as `cond`."""
    return isinstance(function, torch._ops.OpOverload)


@functools.cache
def is_composite(overload: Any) -> bool:
    """Whether it is only ever a sequence of other ops. Inference mode lets these arrive whole."""
    name, has = overload.name(), _C._dispatch_has_kernel_for_dispatch_key
    if not _C._dispatch_has_kernel(name) or not has(name, "CompositeImplicitAutograd"):
        return False
    return not any(has(name, key) for key in ("CPU", "CUDA", "CompositeExplicitAutograd"))


def remove_mode(mode: Any) -> bool:
    """Take a mode off this thread's stack, if it is on top. Tell whether it was."""
    count = _C._len_torch_dispatch_stack()
    is_on_top = count > 0 and _C._get_dispatch_stack_at(count - 1) is mode
    if is_on_top:
        _C._pop_torch_dispatch_stack(None)
    return is_on_top


# It counts the modes and then pops as many, so none may leave in between.
WITHOUT_MODES = inspect.unwrap(torch.utils._python_dispatch._disable_current_modes).__code__


@contextlib.contextmanager
def only_mode(mode: Any) -> Iterator[None]:
    """Put a mode in the place of all that this thread has, and leave any `vmap` for as long."""
    others = [_C._pop_torch_dispatch_stack(None) for _ in range(_C._len_torch_dispatch_stack())]
    push_mode(mode)
    try:
        with _C._ExcludeDispatchKeyGuard(_VMAP), _C._DisableFuncTorch():
            yield
    finally:
        remove_mode(mode)
        for other in reversed(others):
            push_mode(other)


def run_composite(mode: Any, overload: Any, args: Any, kwargs: Any) -> Any:
    # One such as `chunk` has a kernel above the mode, which sees to its views and versions.
    is_counted = overload.has_kernel_for_dispatch_key(_KEYS.ADInplaceOrView)
    _C._push_on_torch_dispatch_stack(mode)
    try:
        with heeding_lazy_flags(), contextlib.nullcontext() if is_counted else counting_versions():
            return overload._op_dk(_KEYS.CompositeImplicitAutograd, *args, **kwargs)
    finally:
        _C._pop_torch_dispatch_stack(None)


def heeding_lazy_flags() -> Any:
    """Below a mode, a kernel's own `conj()` of a tensor would have no effect."""
    excluded = _C._dispatch_tls_local_exclude_set() - _LAZY_FLAGS
    return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded)


def counting_versions() -> Any:
    """Below a mode, the writes that `_foreach_*_` makes would leave the version counters alone."""
    return _C._SetExcludeDispatchKeyGuard(_KEYS.ADInplaceOrView, False)

"""How autocast sits in torch's dispatcher, by its private names."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C

CAST = torch.ops.aten._to_copy.default
# Inside a dispatch mode: the modes that held when the outermost running op was called.
as_when_called: Callable[[], Any] = _C._RestorePythonTLSSnapshot


@functools.cache
def has_policy(overload: Any, device: str) -> bool:
    """Whether autocast casts this op's operands. It is then off until the op returns."""
    name, key = overload.name(), f"Autocast{device.upper()}"
    return _C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key)


def run_kernel(overload: Any, device: str, args: Any, kwargs: Any) -> Any:
    """Skip the modes for the op itself, so that they see the ops which its kernel calls."""
    backend = _C.DispatchKeySet(getattr(_C.DispatchKey, device.upper()))
    return overload.redispatch(backend, *args, **kwargs)


def operand_after_autocast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Torch has no call for this. A product with nothing costs nothing, and saves its operands."""
    shape = 0, *[1] * max(weight.ndim, 1)
    nothing = torch.empty(shape, dtype=dtype, device=weight.device, requires_grad=True)
    total: Any = torch.linalg.vecdot(weight, nothing).grad_fn
    product, _ = total.next_functions[0]
    return product._saved_self


def source_of_cast(tensor: Tensor) -> Tensor | None:
    """The leaf that the tensor is a cast of, if it is one."""
    history = tensor.grad_fn
    if history is None or history.name() != "ToCopyBackward0":
        return None
    return getattr(history.next_functions[0][0], "variable", None)

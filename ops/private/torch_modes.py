"""The modes, flags and hooks that a call runs under, by torch's private names."""

import functools
from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C

without_modes: Callable[[], Any] = torch.utils._python_dispatch._disable_current_modes
# `PROFILER[IS_PROFILING]` tells whether torch's profiler runs, for the price of one lookup.
PROFILER, IS_PROFILING = vars(torch.autograd.profiler), "_is_profiler_enabled"
FX, IS_FX_TRACING = vars(torch.fx._symbolic_trace), "_is_fx_tracing_flag"
autocast_is_on: Callable[[], bool] = _C._is_any_autocast_enabled
without_autocast: Callable[[], Any] = _C._DisableAutocast
set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled
below_autograd: Callable[[], Any] = _C._AutoDispatchBelowAutograd
without_torch_function = _C.DisableTorchFunction
torch_function_is_enabled = _C._is_torch_function_enabled
torch_function_mode_count = _C._len_torch_function_stack
_is_excluded = _C._dispatch_tls_is_dispatch_key_excluded
_AUTOGRAD = _C.DispatchKey.AutogradFunctionality
_forward_ad = torch.autograd.forward_ad
_saved_hooks = _C._autograd._top_saved_tensors_default_hooks
_dispatch_mode_count, _is_jit_tracing = _C._len_torch_dispatch_stack, _C._is_tracing
_has_transforms = _C._are_functorch_transforms_active
_has_grad, _has_anomalies = torch.is_grad_enabled, torch.is_anomaly_enabled
_MODULES: Any = torch.nn.modules.module


def compiler_flag(name: str) -> tuple[Callable[[], bool], Callable[[bool], None]]:
    """How to read and set what `torch.compiler.is_exporting()`, or `is_compiling()`, gives."""
    place = torch.compiler, f"_is_{name}_flag"
    return functools.partial(getattr, *place), functools.partial(setattr, *place)


def modes_check() -> Any:
    """A fast test that grad mode, autocast and the default dtype are what they are now."""
    return _C._dynamo.guards.GlobalStateGuard().check


def torch_function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


def is_transformed(counts_hooks: bool = True) -> bool:
    """Whether something other than plain autograd is following the ops of this thread."""
    if (
        _dispatch_mode_count()
        or _has_transforms()
        or _is_jit_tracing()
        or _forward_ad._current_level >= 0
        or (torch_function_mode_count() and not _only_default_device())
    ):
        return True
    return _has_grad() and (_has_anomalies() or (counts_hooks and _saved_hooks(False) is not None))


def is_below_autograd() -> bool:
    """As in the kernel of an op, or in a replay."""
    return _is_excluded(_AUTOGRAD) and not torch.is_inference_mode_enabled()


def _only_default_device() -> bool:
    return all(type(mode).__name__ == "DeviceContext" for mode in torch_function_modes())


def compiler_stance() -> Any:
    return torch._dynamo.eval_frame._stance


def set_compiler_stance(stance: Any) -> None:
    torch._dynamo.eval_frame._stance = stance


def eager_stance() -> Any:
    return torch._dynamo.eval_frame.DynamoStance("force_eager")


def has_call_hooks(attributes: dict[str, Any]) -> object:
    """True if calling the module with this `__dict__` runs hooks, its own or global ones."""
    return (
        attributes["_forward_hooks"]
        or attributes["_forward_pre_hooks"]
        or attributes["_backward_hooks"]
        or attributes["_backward_pre_hooks"]
        or _MODULES._global_forward_hooks
        or _MODULES._global_forward_pre_hooks
        or _MODULES._global_backward_hooks
        or _MODULES._global_backward_pre_hooks
    )


def is_accelerator_capturing() -> bool:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    has_graphs = accelerator is not None and accelerator.type in ("cuda", "xpu")
    return has_graphs and torch.accelerator.current_stream().is_capturing()


def cuda_settings() -> tuple[Any, ...]:
    """What torch reads when it chooses a kernel for a GPU. A CUDA graph keeps that choice."""
    return (
        _C._get_fp32_precision_getter("cuda", "matmul"),
        _C._get_fp32_precision_getter("cuda", "conv"),
        _C._get_fp32_precision_getter("cuda", "rnn"),
        _C._get_cublas_allow_fp16_reduced_precision_reduction(),
        _C._get_cublas_allow_bf16_reduced_precision_reduction(),
        _C._get_cublas_allow_fp16_accumulation(),
        _C._get_blas_preferred_backend(),
        _C._get_linalg_preferred_backend(),
        _C._get_cudnn_enabled(),
        _C._get_cudnn_benchmark(),
        _C._get_cudnn_deterministic(),
        _C._get_deterministic_algorithms(),
        _C._get_deterministic_algorithms_warn_only(),
        _C._get_deterministic_fill_uninitialized_memory(),
    )


def default_generator(device: torch.device | None) -> torch.Generator:
    if device is None or device.type == "cpu":
        return torch.default_generator
    if device.type == "mps":
        return torch.mps._get_default_mps_generator()
    module: Any = torch.get_device_module(device)
    index = module.current_device() if device.index is None else device.index
    return module.default_generators[index]

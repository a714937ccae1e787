"""What the watcher and the recorder know of torch's classes and C functions."""

import importlib
import inspect
import sys
from typing import Any

import torch
from torch.utils._device import DeviceContext

_C: Any = torch._C

TensorBase = _C.TensorBase
FunctionBase = _C._FunctionBase
VariableBase = _C._LegacyVariableBase
MODULE_REGISTRIES = ("_modules", "_parameters", "_buffers")
MODULE_CALL = torch.nn.Module._call_impl.__code__
sparse_adam = importlib.import_module("torch.optim._functional").sparse_adam
MODULE_ENTRY: Any = torch.nn.Module._wrapped_call_impl  # It is `__call__`, and calls that.
# What lies between the call of a module and its `forward`, or of `backward` and the engine.
PLUMBING = [MODULE_ENTRY.__code__, MODULE_CALL, *filter(inspect.iscode, MODULE_CALL.co_consts)]
PLUMBING += [torch.Tensor.backward.__code__, torch.autograd.backward.__code__]
PLUMBING += [torch.autograd.grad.__code__, torch.autograd.graph._engine_run_backward.__code__]
# It runs whenever a hook of `register_backward_hook` is put on a result.
OLD_BACKWARD_HOOK = torch.nn.Module._maybe_warn_non_full_backward_hook
CAPTURE_CHECK = torch.optim.Optimizer._accelerator_graph_capture_health_check
DEFAULT_DEVICE = DeviceContext.__torch_function__.__code__
SIZE_METHODS = (TensorBase.size, TensorBase.numel)
GRAD_NAMES = ("grad", "_grad")
GRAD_FN_NAMES = ("grad_fn", "_grad_fn")
# Attributes of a tensor that its metadata does not decide.
TENSOR_STATE_NAMES = frozenset(
    {"_version", "_base", "_cdata", "_backward_hooks", "_post_accumulate_grad_hooks", "name"}
    | {"is_leaf", "retains_grad", "output_nr", "names", "grad_dtype", "__dict__", "__weakref__"}
)
# Functions whose answer and effect the guards on modes and on tensor metadata already cover.
COVERED_FUNCTIONS = frozenset(
    {"is_grad_enabled", "_set_grad_enabled", "is_inference_mode_enabled", "get_default_dtype"}
    | {"_set_default_dtype", "autocast_increment_nesting", "autocast_decrement_nesting"}
    | {"is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype"}
    | {"is_autocast_cache_enabled", "set_autocast_cache_enabled", "_is_torch_function_enabled"}
    | {"clear_autocast_cache", "_is_autocast_available", "_is_any_autocast_enabled"}
    | {"_is_torch_function_mode_enabled", "_len_torch_function_stack", "_log_api_usage_once"}
    | {"_get_tracing_state", "_is_tracing", "_are_functorch_transforms_active", "unwrap_if_dead"}
    | {"peek_interpreter_stack", "maybe_current_level", "is_functorch_wrapped_tensor"}
    | {"is_batchedtensor", "is_legacy_batchedtensor", "is_gradtrackingtensor", "_infer_size"}
    | {"is_functionaltensor", "_parse_to", "_get_privateuse1_backend_name", "_add_docstr"}
    | {"_stash_obj_in_tls", "_remove_obj_from_tls", "_is_key_in_tls", "_dispatch_keys"}
    | {"_len_torch_dispatch_stack", "_get_dispatch_mode", "_get_dispatch_stack_at"}
    | {"_peek_should_skip_torch_function"}
    | {"_pop_torch_function_stack", "_push_on_torch_function_stack", "_get_function_stack_at"}
    | {"set_eval_frame", "_group_tensors_by_device_and_dtype", "_has_storage"}
)
# The getters that go with setters, where their names do not tell.
GETTERS = {
    "_set_sdp_use_flash": "_get_flash_sdp_enabled",
    "_set_sdp_use_mem_efficient": "_get_mem_efficient_sdp_enabled",
    "_set_sdp_use_math": "_get_math_sdp_enabled",
    "_set_sdp_use_cudnn": "_get_cudnn_sdp_enabled",
    "_set_sdp_use_overrideable": "_get_overrideable_sdp_enabled",
}
ATTENTION_SWITCHES = [getattr(_C, name) for name in GETTERS.values() if "_sdp_" in name]
_MODE_BLOCKS = [_C._InferenceMode, _C.DisableTorchFunction, _C.DisableTorchFunctionSubclass]
_MODE_BLOCKS += [_C._DisableFuncTorch, _C._DisableAutocast, _C._profiler._RecordFunctionFast]
# Tensor methods that hand out memory or its address, or that touch it without an op.
BYPASSING = frozenset(
    {"numpy", "data_ptr", "const_data_ptr", "untyped_storage", "storage_offset", "is_set_to"}
    | {"apply_", "map_", "map2_", "retain_grad", "frombuffer", "_make_subclass"}
    | {"_use_count", "_is_view", "_lazy_clone", "_version", "_base", "_cdata", "from_file"}
)
# How the names start of the functions that fill tensors through pointers, between their ops.
RAW_WRITERS = ("_sobol_engine_", "fbgemm_", "_rowwise_prune", "_saturate_weight_to_fp16")
PACK = "_pack_padded_sequence"  # Its backward reads the second result without an op.


def is_harmless(cls: type) -> bool:
    """Whether this C class has no state that matters: an enumeration, or a block with a mode."""
    is_enumeration = type(cls) is type(_C.DispatchKey) and "__entries" in vars(cls)
    return is_enumeration or cls in _MODE_BLOCKS or cls in (_C.DispatchKeySet, _C._ImperativeEngine)


def never_changes(cls: type, method: str) -> bool:
    """Whether a C method gives one answer for the whole life of its object."""
    return cls is getattr(torch.distributed, "ProcessGroup", None) and method in ("size", "rank")


def is_bound_class(cls: type) -> bool:
    """Whether torch has bound it with pybind, as it has the properties of a GPU."""
    return type(cls) is type(_C.DispatchKey) and cls.__module__.partition(".")[0] == "torch"


def housekeeping_code() -> list[Any]:
    """Python that torch runs for its own books or the profiler, and that no result depends on."""
    scope = torch.profiler.record_function
    functions = [scope.__init__, scope.__enter__, scope.__exit__]
    functions += [each.__getattr__ for each in (torch._ops._Ops, torch._ops._OpNamespace)]
    functions += [torch._ops.OpOverloadPacket.__getattr__, type(torch.autograd.Function).__init__]
    functions += [torch._library.simple_registry.find_torch_dispatch_rule]
    if dynamo := sys.modules.get("torch._dynamo.eval_frame"):  # Optimizers switch it off and on.
        functions.append(dynamo._callback_from_stance)
    if guard := sys.modules.get("torch._dynamo.mutation_guard"):
        # Once torch.compile has been used, it tags each new module until that dies.
        functions += [guard.GenerationTracker.tag, guard.ExactWeakKeyDictionary.__setitem__]
    codes = [function.__code__ for function in functions]
    return codes + [each for code in codes for each in code.co_consts if inspect.iscode(each)]


def starts_compiler(code: Any) -> bool:
    """Whether this is what `torch.compile` has made of a function."""
    return code.co_name == "compile_wrapper" and code.co_filename.endswith("eval_frame.py")


def tensor_functions() -> list[Any]:
    """The C functions that make or use tensors, apart from methods and `torch.ops`."""
    spaces = [_C._VariableFunctions, _C._nn, _C._linalg, _C._fft]
    spaces += [_C._special, _C._sparse, _C._nested]
    found = [getattr(space, name) for space in spaces for name in dir(space) if name[:2] != "__"]
    static = [each.__func__ for each in vars(TensorBase).values() if type(each) is staticmethod]
    return [each for each in found + static if callable(each) and each is not _C._nn._parse_to]


def is_op_class(cls: type) -> bool:
    """Whether it is that of an object of `torch.ops`, or of what one calls from torch 2.14 on."""
    is_dispatcher = cls.__name__ == "_PyObjectDispatchFunc"
    return is_dispatcher or issubclass(cls, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))


def is_op_kernel(function: Any) -> bool:
    """Whether this is the C function that an object of `torch.ops` calls."""
    return str(function.__module__).startswith("torch._ops.")


def applied_function(function: Any) -> type | None:
    """The class, if this is the `apply` of an autograd function as it is written in C."""
    cls = getattr(function, "__self__", None)
    is_function = isinstance(cls, type) and issubclass(cls, FunctionBase)
    return cls if is_function and function.__name__ == "apply" else None


def is_engine(owner: type) -> bool:
    return owner is _C._ImperativeEngine


def is_autograd_node(cls: type) -> bool:
    """Whether this is the class of a `grad_fn` that torch defines in C."""
    return hasattr(cls, "_register_hook_dict") and not issubclass(cls, FunctionBase)

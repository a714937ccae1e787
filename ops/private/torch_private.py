"""Every private name of torch that eagertrace relies on. Each has a test of its behaviour."""

import ctypes
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C

# Schemas


def schema_of(overload: Any) -> Any:
    return overload._schema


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


# Tensors without data, whose sizes may be symbols

python_dispatcher: Callable[[], Any] = _C._EnablePythonDispatcher
without_python_dispatcher: Callable[[], Any] = _C._DisablePythonDispatcher
without_modes: Callable[[], Any] = torch.utils._python_dispatch._disable_current_modes


def fake_mode(shapes: Any) -> Any:
    mode = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True, shape_env=shapes)
    mode.cache_enabled = False  # A kernel that is skipped would not ask about sizes.
    return mode


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def symbolic_size(shapes: Any, symbol: Any, example: int) -> Any:
    """A size of at least 1 that is this SymPy symbol."""
    from torch.utils._sympy.numbers import int_oo
    from torch.utils._sympy.value_ranges import ValueRanges

    shapes.add_backed_var_to_val(symbol, example)
    shapes.var_to_range[symbol] = ValueRanges(1, int_oo)
    return shapes.create_symintnode(symbol, hint=example)


def needs_data(error: Exception) -> bool:
    """Whether an op failed on fake tensors because its result's shape depends on values."""
    return isinstance(error, torch._subclasses.DynamicOutputShapeException)


def compiler_flag(name: str) -> tuple[Callable[[], bool], Callable[[bool], None]]:
    """How to read and set what `torch.compiler.is_exporting()`, or `is_compiling()`, gives."""
    place = torch.compiler, f"_is_{name}_flag"
    return functools.partial(getattr, *place), functools.partial(setattr, *place)


# Memory

lazy_clone: Callable[[Tensor], Tensor] = torch._lazy_clone
read_pointer: Callable[[Tensor], int] = _C.TensorBase.const_data_ptr
bump_versions: Callable[[Sequence[Tensor]], None] = _C._increment_version
# Takes tuples of sizes and strides, and a dtype. It skips the dispatcher.
empty_on_cpu: Callable[..., Tensor] = _C._dynamo.guards._empty_strided_cpu


def storage_id(tensor: Tensor) -> int:
    return _C._storage_id(tensor)


# What stock encoder layers and attention become in inference.
ENCODER_LAYER = torch.ops.aten._transformer_encoder_layer_fwd.default
SELF_ATTENTION = torch.ops.aten._native_multi_head_attention.default

version_of: Callable[[Tensor], int] = operator.attrgetter("_version")


def backward_number() -> int:
    """Tells the backward pass that is running from all others."""
    return torch._C._current_graph_task_id()


is_view = torch.Tensor._is_view


def unviewed(tensor: torch.Tensor) -> torch.Tensor:
    """Autograd restricts writes to what it takes for a view. This is the tensor as no view."""
    return tensor.detach() if tensor._is_view() and not tensor.requires_grad else tensor


backward_keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph


def have_hooks(tensors: Any) -> bool:
    """Whether Python is to be called when a gradient reaches any of them."""
    return any(x._backward_hooks or x._post_accumulate_grad_hooks for x in tensors)


def wanted_inputs(node: Any) -> list[bool]:
    """For each input of an autograd node, whether the running backward pass needs its gradient."""

    def is_wanted(following: Any) -> bool:
        try:
            return following is not None and _C._will_engine_execute_node(following)
        except RuntimeError:  # That is its answer for a leaf that `autograd.grad` asks for.
            return True

    return [is_wanted(following) for following, _ in node.next_functions]


def saved_slots(context: Any) -> Any:
    """What an autograd function saved. `unpack()` checks a slot's version, and `data` does not."""
    return context._raw_saved_tensors


def has_plain_memory(storage: torch.UntypedStorage) -> bool:
    """Whether the memory comes from torch's allocator."""
    return _deleter(storage) in _deleters()


def _deleter(storage: torch.UntypedStorage) -> int:
    # A StorageImpl starts with its vtable, its reference counts, the data and the deleter.
    return ctypes.c_size_t.from_address(storage._cdata + 3 * ctypes.sizeof(ctypes.c_size_t)).value


@functools.cache
def _deleters() -> tuple[int, ...]:
    plain, lazy = torch.empty(2, device="cpu"), lazy_clone(torch.empty(2, device="cpu"))
    return _deleter(plain.untyped_storage()), _deleter(lazy.untyped_storage())


HANDLE_OFFSET = object.__basicsize__  # Where a tensor holds what torch's C interface takes.


def version_words(tensor: Tensor) -> list[tuple[int, int]]:
    """Addresses and contents of words that change if `version_of` does.

    Each lies in an object that the words before it lead to.
    """
    field = tensor._cdata + 40
    addresses = [id(tensor) + HANDLE_OFFSET, field]
    return _with_contents([*addresses, counter + 16] if (counter := _word(field)) else addresses)


def metadata_words(tensor: Tensor) -> list[tuple[int, int]]:
    """Like `version_words`, for `tensor_metadata`. There are none for an unusual tensor."""
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        return []
    with without_torch_function():
        rank, is_dense = tensor.dim(), tensor.layout is torch.strided and not tensor.is_nested
        # Longer shapes lie elsewhere, and a view requires a gradient whenever its base does.
        if not is_dense or rank > 5 or tensor._is_view():
            return []
    impl = tensor._cdata
    offset, autograd = impl + _offset_field(), _word(impl + 24)
    addresses = [id(tensor) + 8, id(tensor) + HANDLE_OFFSET, impl + 24]
    # The rank, five sizes and five strides precede the offset. Dtype, device and keys follow it.
    addresses += [offset - 88, offset + 16, offset + 24]
    addresses += [offset - before + 8 * dim for before in (80, 40) for dim in range(rank)]
    addresses += [autograd + field for field in _gradient_fields() if autograd]
    return _with_contents(addresses)


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _with_contents(addresses: list[int]) -> list[tuple[int, int]]:
    return [(address, _word(address)) for address in addresses]


@functools.cache
def _gradient_fields() -> tuple[int, int]:
    """Where an AutogradMeta keeps the `grad_fn` and the flag, either of which means a gradient."""
    with torch.inference_mode(False):
        probe, grad = (torch.empty(0, device="cpu", requires_grad=True) for _ in range(2))
        start, fields = _word(probe._cdata + 24), range(0, 160, 8)
        probe.grad = grad
        before = [_word(start + at) for at in fields]
        probe.requires_grad_(False)
    flag = next(at for at, word in zip(fields, before) if _word(start + at) != word)
    return fields[before.index(grad._cdata) + 1], flag


@functools.cache
def _offset_field() -> int:
    """Where a TensorImpl keeps its storage offset, which releases have moved."""
    probe = torch.empty(1000, dtype=torch.uint8, device="cpu")[777:]
    fields = range(0, 208, 8)
    return next(at for at in fields if _word(probe._cdata + at) == 777)


def metadata_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A fast test that tensors have the type, dtype, device, sizes, strides and flags of these."""
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    return _C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    ).check


def native_library() -> ctypes.CDLL:
    """Resolves the symbols of everything that torch links against, such as its OpenMP."""
    return ctypes.CDLL(_C.__file__)


# Modes

# `PROFILER[IS_PROFILING]` tells whether torch's profiler runs, for the price of one lookup.
PROFILER, IS_PROFILING = vars(torch.autograd.profiler), "_is_profiler_enabled"
FX, IS_FX_TRACING = vars(torch.fx._symbolic_trace), "_is_fx_tracing_flag"
autocast_is_on: Callable[[], bool] = _C._is_any_autocast_enabled
without_autocast: Callable[[], Any] = _C._DisableAutocast
set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled
below_autograd: Callable[[], Any] = _C._AutoDispatchBelowAutograd
set_versions: Callable[[Sequence[Tensor], Sequence[int]], None] = (
    _C._autograd._unsafe_set_version_counter
)


_MODULES: Any = torch.nn.modules.module


def has_call_hooks(attributes: dict[str, Any]) -> bool:
    """Whether calling the module with this `__dict__` runs hooks, its own or global ones."""
    return bool(
        attributes["_forward_hooks"]
        or attributes["_forward_pre_hooks"]
        or attributes["_backward_hooks"]
        or attributes["_backward_pre_hooks"]
        or _MODULES._global_forward_hooks
        or _MODULES._global_forward_pre_hooks
        or _MODULES._global_backward_hooks
        or _MODULES._global_backward_pre_hooks
    )


# What the watcher of Python state needs to know of torch's C side.

TensorBase = _C.TensorBase
FunctionBase = _C._FunctionBase
VariableBase = _C._LegacyVariableBase
without_torch_function = _C.DisableTorchFunction
torch_function_is_enabled = _C._is_torch_function_enabled
torch_function_mode_count = _C._len_torch_function_stack
MODULE_REGISTRIES = ("_modules", "_parameters", "_buffers")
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
    | {"_has_torch_function", "_has_torch_function_unary", "_has_torch_function_variadic"}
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


def is_harmless(cls: type) -> bool:
    """Whether this C class has no state that matters: an enumeration, or a block with a mode."""
    is_enumeration = type(cls) is type(_C.DispatchKey) and "__entries" in vars(cls)
    return is_enumeration or cls in _MODE_BLOCKS or cls in (_C.DispatchKeySet, _C._ImperativeEngine)


def never_changes(cls: type, method: str) -> bool:
    """Whether a C method gives one answer for the whole life of its object."""
    return cls is getattr(torch.distributed, "ProcessGroup", None) and method in ("size", "rank")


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
    return is_dispatcher or issubclass(cls, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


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


def tensor_metadata(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Class, dtype, device, shape, strides, requires_grad and dispatch keys."""
    with without_torch_function():
        is_dense = tensor.layout is torch.strided and not tensor.is_nested
        shape, strides = (tuple(tensor.shape), tensor.stride()) if is_dense else (None, None)
        keys = _C._dispatch_keys(tensor).raw_repr()
        return type(tensor), tensor.dtype, tensor.device, shape, strides, tensor.requires_grad, keys


def modes_check() -> Any:
    """A fast test that grad mode, autocast and the default dtype are what they are now."""
    return _C._dynamo.guards.GlobalStateGuard().check


def torch_function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


# What the recorder needs.

DispatchMode = torch.utils._python_dispatch.TorchDispatchMode
MODULE_CALL = torch.nn.Module._call_impl.__code__
# The autograd kernel of any op of `torch.library`. It has `op`, `args` and `keyword_only_args`.
(LIBRARY_OP_CALL,) = (
    code
    for code in torch._library.autograd.make_autograd_impl.__code__.co_consts
    if inspect.iscode(code) and code.co_name == "autograd_impl"
)
# Tensor methods that hand out memory or its address, or that touch it without an op.
BYPASSING = frozenset(
    {"numpy", "data_ptr", "const_data_ptr", "untyped_storage", "storage_offset", "is_set_to"}
    | {"apply_", "map_", "map2_", "retain_grad", "frombuffer", "_make_subclass"}
    | {"_use_count", "_is_view", "_lazy_clone", "_version", "_base", "_cdata", "from_file"}
)
# How the names start of the functions that fill tensors through pointers, between their ops.
RAW_WRITERS = ("_sobol_engine_", "fbgemm_", "_rowwise_prune", "_saturate_weight_to_fp16")
PACK = "_pack_padded_sequence"  # Its backward reads the second result without an op.
_KEYS = _C.DispatchKey


def is_transformed() -> bool:
    """Whether something other than plain autograd is following the ops of this thread."""
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or _forward_ad._current_level >= 0
        or (_C._len_torch_function_stack() and not _only_default_device())
        or (torch.is_grad_enabled() and (_saved_hooks(False) or torch.is_anomaly_enabled()))
    )


_forward_ad = torch.autograd.forward_ad
_saved_hooks = _C._autograd._top_saved_tensors_default_hooks


def _only_default_device() -> bool:
    return all(type(mode).__name__ == "DeviceContext" for mode in torch_function_modes())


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


# Entering a mode with `with` also sets flags of the whole process, which threads would mix up.
push_mode: Callable[[Any], None] = _C._push_on_torch_dispatch_stack


def remove_mode(mode: Any) -> None:
    """Take a mode off this thread's stack, if it is on top."""
    count = _C._len_torch_dispatch_stack()
    if count and _C._get_dispatch_stack_at(count - 1) is mode:
        _C._pop_torch_dispatch_stack(None)


def compiler_stance() -> Any:
    return torch._dynamo.eval_frame._stance


def set_compiler_stance(stance: Any) -> None:
    torch._dynamo.eval_frame._stance = stance


def eager_stance() -> Any:
    return torch._dynamo.eval_frame.DynamoStance("force_eager")


def run_composite(mode: Any, overload: Any, args: Any, kwargs: Any) -> Any:
    _C._push_on_torch_dispatch_stack(mode)
    try:
        return overload._op_dk(_KEYS.CompositeImplicitAutograd, *args, **kwargs)
    finally:
        _C._pop_torch_dispatch_stack(None)


def counting_versions() -> Any:
    """Below a mode, the writes that `_foreach_*_` makes would leave the version counters alone."""
    return _C._SetExcludeDispatchKeyGuard(_KEYS.ADInplaceOrView, False)


def is_zero_tensor(tensor: Tensor) -> bool:
    return tensor._is_zerotensor()


def follows_its_base(view: Tensor) -> bool:
    """A view made under `no_grad` says that it requires a gradient if its base does."""
    return view._base is not None and view._base.requires_grad


def is_freed(node: Any) -> bool:
    """Whether a backward has released the tensors that an autograd node had saved."""
    return "second time" in _unpacking_error(node)


def is_overwritten(node: Any) -> bool:
    """Whether a tensor that an autograd node has saved was changed in place since."""
    return "modified by an inplace" in _unpacking_error(node)


def _unpacking_error(node: Any) -> str:
    try:
        for name in _saved_names(node.__class__):
            getattr(node, name)
    except RuntimeError as error:
        return str(error)
    return ""


@functools.cache
def _saved_names(cls: type) -> list[str]:
    names = [name.removeprefix("_raw") for name in dir(cls) if name.startswith("_raw_saved_")]
    return [
        "saved_tensors" if name == "_saved_tensors" and issubclass(cls, FunctionBase) else name
        for name in names
    ]


LEAF_STATE = ("grad", "is_leaf", "_backward_hooks", "_post_accumulate_grad_hooks")

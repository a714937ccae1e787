"""What the methods that every `nn.Module` inherits read, by their private names."""

import collections
from types import CodeType

import torch

GET_ATTRIBUTE = torch.nn.Module.__getattr__.__code__
REGISTRIES = ("_parameters", "_buffers", "_modules")  # In the order in which it looks.
COMPILED_CALL, PLAIN_CALL = "_compiled_call_impl", "_call_impl"
TRACING_STATE = ("_C", "_get_tracing_state")  # The way from `torch` to this function:
tracing_state = torch._C._get_tracing_state
HOOKS = ("_backward_hooks", "_backward_pre_hooks", "_forward_hooks", "_forward_pre_hooks")
GLOBAL_HOOKS = (
    "_global_backward_pre_hooks",
    "_global_backward_hooks",
    "_global_forward_hooks",
    "_global_forward_pre_hooks",
)
DICTS = (dict, collections.OrderedDict)

# The names in each method, up to the first that comes after its usual return.
_NAMES = {
    "Module.__getattr__": ("__dict__", "AttributeError"),
    "Module._wrapped_call_impl": (COMPILED_CALL, PLAIN_CALL),
    "Module._call_impl": (
        *("torch", *TRACING_STATE, "_slow_forward", "forward"),
        *(*HOOKS, *GLOBAL_HOOKS, "set"),
    ),
}


def is_known(code: CodeType) -> bool:
    """Whether one of those methods still names what is listed here, and nothing more."""
    names = _NAMES.get(code.co_qualname)
    if code.co_qualname == "Module._wrapped_call_impl":
        return code.co_names == names
    keys = tuple(each for each in code.co_consts if type(each) is str and each.isidentifier())
    has_keys = code is not GET_ATTRIBUTE or keys == REGISTRIES
    return names is not None and code.co_names[: len(names)] == names and has_keys

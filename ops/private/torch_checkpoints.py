"""Non-reentrant activation checkpointing, which is known by its saved-tensor hooks."""

from collections.abc import Callable
from typing import Any

import torch

from eagertrace.ops.private.torch_autograd import saving_hooks
from eagertrace.ops.private.torch_modes import autocast_is_on, is_transformed

_FORWARD = "torch.utils.checkpoint", "_checkpoint_hook.__init__.<locals>.pack_hook"
_AGAIN = "torch.utils.checkpoint", "_recomputation_hook.__init__.<locals>.pack_hook"
# Functions that save other tensors under a dispatch mode, such as the recorder.
SAVE_OTHERWISE = ("ctc_loss",)


def _hook_name() -> tuple[Any, Any] | None:
    hooks = saving_hooks() if torch.is_grad_enabled() else None
    return hooks and (getattr(hooks[0], "__module__", ""), getattr(hooks[0], "__qualname__", ""))


def is_checkpointing() -> bool:
    """Whether a checkpoint's hooks are all that follows this thread's ops, besides autograd."""
    if _hook_name() not in (_FORWARD, _AGAIN):
        return False
    return not (autocast_is_on() or is_transformed(counts_hooks=False))


def is_recomputing() -> bool:
    return _hook_name() == _AGAIN


def wrap_recomputation(wrapper: type[Any], *args: Any) -> None:
    """Have the checkpoint whose forward is running recompute by `wrapper(function, *args)`."""
    if _hook_name() == _FORWARD:
        for cell in saving_hooks()[0].__closure__ or ():
            frame = cell.cell_contents
            function: Callable[..., Any] | None = getattr(frame, "recompute_fn", None)
            if function is not None and type(function) is not wrapper:
                frame.recompute_fn = wrapper(function, *args)

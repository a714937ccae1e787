"""The modes of torch that every graph depends on."""

from typing import Any

import torch

from eagertrace.ops.private import torch_modes


def current_modes() -> dict[str, Any]:
    stack = torch_modes.torch_function_modes()
    found = {
        "torch.is_grad_enabled()": torch.is_grad_enabled(),
        "torch.is_inference_mode_enabled()": torch.is_inference_mode_enabled(),
        "torch.get_default_dtype()": torch.get_default_dtype(),
        "the default device": tuple(str(getattr(mode, "device", type(mode))) for mode in stack),
        "__torch_function__ is enabled": torch_modes.torch_function_is_enabled(),
        "torch.is_autocast_cache_enabled()": torch.is_autocast_cache_enabled(),
    }
    for device in ("cpu", "cuda", "mps", "xpu"):
        found[f"torch.is_autocast_enabled({device!r})"] = torch.is_autocast_enabled(device)
        found[f"torch.get_autocast_dtype({device!r})"] = torch.get_autocast_dtype(device)
    return found

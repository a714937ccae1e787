"""Results that a backward inside the call has already been through."""

from typing import Any

import torch
from torch import Tensor


class Spent(torch.autograd.Function):
    """Marks a result whose autograd graph a backward inside the call has already freed."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, result: list[Tensor]) -> Tensor:
        return result[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise RuntimeError(
            "Trying to backward through the graph a second time. The traced function has already "
            "called backward on it; specify retain_graph=True there."
        )

    @staticmethod
    def mark(result: Tensor) -> Tensor:
        with torch.enable_grad():
            return Spent.apply(_ANCHOR, [result])


with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)

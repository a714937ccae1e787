"""Ops that draw from torch's random stream."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eagertrace.ops.creation import Device
from eagertrace.ops.registry import CREATION, OTHER, Args, op
from eagertrace.ops.samples import call, floats, positives


@op(CREATION, "rand", random=True, samples=lambda: [call([2, 3])])
def rand(size: Sequence[int], *, dtype: torch.dtype | None = None, device: Device = None) -> Tensor:
    """Random numbers, uniform on [0, 1)."""
    return torch.rand(size, dtype=dtype, device=device)


@op(CREATION, "rand_like", random=True, samples=lambda: [call(floats(2, 3))])
def rand_like(input: Tensor) -> Tensor:
    """Random numbers, uniform on [0, 1), in the shape and layout of `input`."""
    return torch.rand_like(input)


@op(CREATION, "randn", random=True, samples=lambda: [call([2, 3])])
def randn(
    size: Sequence[int], *, dtype: torch.dtype | None = None, device: Device = None
) -> Tensor:
    """Random numbers, standard normal."""
    return torch.randn(size, dtype=dtype, device=device)


@op(CREATION, "randn_like", random=True, samples=lambda: [call(floats(2, 3))])
def randn_like(input: Tensor) -> Tensor:
    """Random numbers, standard normal, in the shape and layout of `input`."""
    return torch.randn_like(input)


@op(CREATION, "randint.low", random=True, samples=lambda: [call(2, 9, [4])])
def randint(
    low: int,
    high: int,
    size: Sequence[int],
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
) -> Tensor:
    """Random integers from `low` to below `high`."""
    return torch.randint(low, high, size, dtype=dtype, device=device)


@randint.stands_for("randint")
def _(high: int, size: Sequence[int], **placement: Any) -> Args | None:
    fits = placement.keys() <= {"dtype", "device"}
    return randint.bind(0, high, size, **placement) if fits else None


@op(CREATION, "randperm", random=True, samples=lambda: [call(5)])
def randperm(n: int, *, dtype: torch.dtype | None = None, device: Device = None) -> Tensor:
    """The integers below `n` in random order."""
    return torch.randperm(n, dtype=dtype or torch.int64, device=device)


@op(OTHER, "bernoulli", random=True, may_raise=True, samples=lambda: [call(torch.rand(9))])
def bernoulli(input: Tensor) -> Tensor:
    """Draw 1 with each element as its probability, else 0."""
    return torch.bernoulli(input)


@op(OTHER, "multinomial", random=True, may_raise=True, samples=lambda: [call(positives(2, 5), 3)])
def multinomial(input: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    """Draw positions, with each row as their weights."""
    return torch.multinomial(input, num_samples, replacement)


@op(
    OTHER,
    random=lambda args: args["training"],
    views="input",
    samples=lambda: [call(floats(4, 5), 0.3), call(floats(4), training=False)],
)
def dropout(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """Zero elements with probability `p` and scale up the rest; if not training, return `input`."""
    return torch.dropout(input, p, training)


dropout.exports(lambda onnx, x, p, training: x)  # In training it is random, and so refused.

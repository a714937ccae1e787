"""What all templates ask of a node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from eagertrace.graph.ir.nodes import Value
from eagertrace.ops.variables.expressions import varies


def unsupported_dtype(*values: Value | None) -> str | None:
    dtypes = {value.dtype for value in values if value is not None}
    if dtypes in ({torch.float32}, {torch.float64}):
        return None
    return "its operands are not all float32 or all float64"


def unsupported_variables(*numbers: Any) -> str | None:
    """For the sizes and options that shape a template's code."""
    return "its channels or its options vary" if varies(numbers) else None


def per_dimension(sizes: int | Sequence[int], rank: int) -> tuple[int, ...]:
    sizes = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
    return sizes * rank if len(sizes) == 1 else sizes


def channels_last(value: Value, rank: int) -> tuple[int, ...]:
    """The order for a value with `rank` spatial dimensions, with or without a batch."""
    channel = len(value.shape) - rank - 1
    return (*range(channel), *range(channel + 1, len(value.shape)), channel)

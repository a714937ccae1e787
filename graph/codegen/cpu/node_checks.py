"""What all templates ask of a node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from eagertrace.graph.ir.nodes import Value
from eagertrace.ops.variables.expressions import typical, varies

_MANY_ROWS, _MANY_PRODUCTS = 128, 1 << 24
_HALF_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("amx_fp16",),
}


def unsupported_dtype(*values: Value | None) -> str | None:
    dtype, *others = {value.dtype for value in values if value is not None}
    return (
        "its operands are not floats of one dtype"
        if others or not dtype.is_floating_point
        else None
    )


def quicker_in_half(dtype: torch.dtype, rows: int, products: int) -> str | None:
    """For a product that is bound by arithmetic, which native code does in float32."""
    has = torch.cpu.get_capabilities()
    is_large = typical(rows) >= _MANY_ROWS and typical(products) >= _MANY_PRODUCTS
    if is_large and any(map(has.get, _HALF_INSTRUCTIONS.get(dtype, ()))):
        return f"torch has this processor's instructions for large products in {dtype}"
    return None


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

"""Functions that conditions are made of, besides Python's comparisons."""

import functools
import math
from typing import Any

import torch


def identical(a: Any, b: Any) -> bool:
    """Unlike `==`, this matches NaN and tells -0.0 from 0.0."""
    return type(a) is type(b) and repr(a) == repr(b)


def has_type(value: Any, cls: type) -> bool:
    return type(value) is cls


def fits(number: Any, dtype: torch.dtype) -> bool:
    """Torch raises for a scalar that its tensor's dtype cannot hold."""
    if dtype is torch.bool:
        return True
    least, most = _limits(dtype)
    return not most < abs(number) < math.inf if dtype.is_floating_point else least <= number <= most


@functools.cache
def _limits(dtype: torch.dtype) -> tuple[Any, Any]:
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return limits.min, limits.max

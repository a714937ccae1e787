"""Functions that conditions are made of, besides Python's comparisons."""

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
    if dtype.is_floating_point:
        return not torch.finfo(dtype).max < abs(number) < math.inf
    return dtype is torch.bool or torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max

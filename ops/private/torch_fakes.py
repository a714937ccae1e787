"""Torch's tensors without data, whose sizes may be symbols."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C

python_dispatcher: Callable[[], Any] = _C._EnablePythonDispatcher
without_python_dispatcher: Callable[[], Any] = _C._DisablePythonDispatcher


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

"""The few functions written in Python that have a rule, and are not watched as they run."""

import types
from typing import Any

from eagertrace.ops.private import cpython_private, torch_catalog
from eagertrace.tracing.watch import (
    draws,
    effects,
    output,
)
from eagertrace.tracing.watch.builtin_rules import Rule

DRAWS = {id(method): method for method in draws.methods()}
PYTHON_RULES: dict[Any, Rule] = {
    **{method: draws.draw for method in DRAWS.values() if type(method) is types.FunctionType},
    cpython_private.LOG_METHOD: output.logged,
    torch_catalog.CAPTURE_CHECK: effects.capture_check,
}


def is_followed(function: Any) -> bool:
    """Whether it is Python that is watched as it runs, and so needs no rule."""
    return type(function) is types.FunctionType and function not in PYTHON_RULES

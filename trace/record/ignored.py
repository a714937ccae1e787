"""The functions of eagertrace itself that may run inside a recorded call, but are no part of it."""

from types import CodeType
from typing import Any

from eagertrace.ops import symbolic
from eagertrace.tracing.record import second_formulas

# Frames that the watcher of Python state skips, with all that they call.
IGNORED: set[CodeType] = {symbolic.active_recorder.__code__, *second_formulas.HOOKS}


def ignored(function: Any) -> Any:
    IGNORED.add(function.__code__)
    return function

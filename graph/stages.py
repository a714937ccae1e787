"""Printing the compiler's stages, for those that `EAGERTRACE_PRINT` names."""

import os
import sys
import warnings
from collections.abc import Callable

from eagertrace.ops.warning import TraceWarning

STAGES = ("recorded", "optimized", "regions", "loops", "program", "llvm")


def show(stage: str, text: Callable[[], object]) -> None:
    """Write a stage to standard error if it is asked for. `text` is called only then."""
    if is_shown(stage):
        print(f"# {stage}\n{text()}\n", file=sys.stderr)


def is_shown(stage: str) -> bool:
    wanted = os.environ.get("EAGERTRACE_PRINT", "").replace(",", " ").split()
    if unknown := set(wanted) - {"all", *STAGES}:
        known = ", ".join(STAGES)
        message = f"EAGERTRACE_PRINT takes all, or some of {known}; not {min(unknown)!r}."
        warnings.warn(message, TraceWarning, stacklevel=1)  # The same place, so it shows once.
    return stage in wanted or "all" in wanted

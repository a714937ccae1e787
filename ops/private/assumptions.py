"""What is assumed of torch's and CPython's insides is tried on live objects before first use."""

import platform
import warnings
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

from eagertrace.ops.private import system
from eagertrace.ops.warning import TraceWarning

Finding = TypeVar("Finding")
_LOCK = system.new_lock()


class Mismatch(Exception):
    """A live object is not as was assumed."""


def expect(holds: object, what: str) -> None:
    if not holds:
        raise Mismatch(what)


class Assumption(Generic[Finding]):
    """Calling it gives what its probe has found, or None after one warning."""

    def __init__(self, probe: Callable[[], Finding], consequence: str | None) -> None:
        self.probe, self._consequence = probe, consequence
        self._findings: list[Finding | None] = []
        self.mismatch = ""

    def __call__(self) -> Finding | None:
        if not self._findings:
            with _LOCK:
                if not self._findings:
                    self._try()
        return self._findings[0]

    def _try(self) -> None:
        try:
            self._findings.append(self.probe())
        except Mismatch as mismatch:
            self.mismatch = f"it does not know {mismatch}"
            self._findings.append(None)
            if self._consequence is not None:
                warnings.warn(self._message(), TraceWarning, stacklevel=3)

    def _message(self) -> str:
        versions = f"Python {platform.python_version()} with torch {torch.__version__}"
        return (
            f"eagertrace is slower on {versions}, because {self.mismatch}.\n"
            f"{self._consequence} Results are not affected."
        )


def assumption(consequence: str | None) -> Callable[[Callable[[], Finding]], Assumption[Finding]]:
    """Declare a probe. With no consequence to tell, it is for the caller to report a mismatch."""
    return lambda probe: Assumption(probe, consequence)

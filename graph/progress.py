"""One line that says how far slow work has come, where a person is there to read it."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TextIO, TypeVar

from eagertrace.graph.ir.printer import printable

PATIENCE = 1.0  # Seconds of silence before the line appears.
_INTERVAL = 0.1  # Seconds between two versions of it.
_Item = TypeVar("_Item")
_local = threading.local()


class _Line:
    def __init__(self, verb: str, name: str, stream: TextIO) -> None:
        self.verb, self.stream = verb, stream
        self.name = printable(name)[:24]  # A line that wraps could not be written over.
        self.start = time.monotonic()
        self.due = self.start + PATIENCE
        self.width = 0

    def update(self, stage: str, count: str) -> None:
        now = time.monotonic()
        if now >= self.due:
            self.due = now + _INTERVAL
            seconds = now - self.start
            self.write(f"eagertrace {self.verb} {self.name}: {stage} {count}, {seconds:.1f} s")

    def write(self, text: str, end: str = "") -> None:
        print(f"\r{text:{self.width}}", end=end, file=self.stream, flush=True)
        self.width = len(text)


def compiling(name: str) -> contextlib.AbstractContextManager[None]:
    return working("compiles", name)


@contextlib.contextmanager
def working(verb: str, name: str) -> Iterator[None]:
    """Show the progress of the loops in this block that go through `counted`, then wipe it."""
    outer = getattr(_local, "line", None)
    line = _local.line = None if (stream := _audience()) is None else _Line(verb, name, stream)
    try:
        yield
    finally:
        _local.line = outer
        if line is not None and line.width:
            line.write("", end="\r")


def counted(items: Iterable[_Item], stage: str) -> Iterator[_Item]:
    """The line is that of the calling thread, whichever thread takes the items."""
    return _counted(items, stage, getattr(_local, "line", None))


def _counted(items: Iterable[_Item], stage: str, line: _Line | None) -> Iterator[_Item]:
    total = 0
    with contextlib.suppress(TypeError):  # A loader of a stream has a `__len__` that raises.
        total = len(items)  # type: ignore[arg-type]
    for number, item in enumerate(items, 1):
        if line is not None:
            line.update(stage, f"{number}/{total}" if total else str(number))
        yield item


def _audience() -> TextIO | None:
    """A notebook's cell or a terminal, but never a log."""
    if type(sys.stdout).__module__.startswith("ipykernel."):
        return sys.stdout  # There, standard error would leave a red bar behind.
    stream = sys.stderr
    is_open = hasattr(stream, "isatty") and not getattr(stream, "closed", False)
    return stream if is_open and stream.isatty() else None

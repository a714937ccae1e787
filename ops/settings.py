"""Settings of the whole process that are changed for as long as any thread captures."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

from eagertrace.ops.private import system


def recover(lock: Any) -> None:
    """On 3.14, Ctrl-C can come between taking a lock and entering its block, which keeps it."""
    with contextlib.suppress(RuntimeError):  # This thread does not hold it, as is usual.
        lock.release()


class SharedSetting:
    """Releasing twice does no harm, so a release that was interrupted can be repeated."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        self._read, self._write = read, write
        self._holders: set[int] = set()
        self._before: list[Any] = []  # The user's value, while it is replaced.
        self.lock = system.new_lock()
        system.at_fork(after_in_child=self._forget_other_threads)

    def hold(self, holder: object, value: Any) -> None:
        with self.lock:
            self._before = self._before or [self._read()]
            self._holders.add(id(holder))
            self._write(value)

    def release(self, holder: object) -> None:
        with self.lock:
            self._holders.discard(id(holder))
            if self._before and not self._holders:
                self._write(self._before[0])
                self._before = []

    @contextlib.contextmanager
    def held(self, value: Any) -> Iterator[None]:
        holder = object()
        try:
            try:
                self.hold(holder, value)
                yield
            finally:
                self.release(holder)
        except BaseException:  # Ctrl-C may have cut the release short.
            recover(self.lock)
            self.release(holder)
            raise

    def _forget_other_threads(self) -> None:
        self._holders = set()
        self.release(None)


COLLECTOR = SharedSetting(gc.isenabled, lambda is_on: gc.enable() if is_on else gc.disable())

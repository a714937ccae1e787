"""Putting off signals. An exception raised inside llvmlite can crash it or leave it locked."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from eagertrace.ops.private import system

_SIGNALS = signal.valid_signals() & set(signal.Signals)


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Python's handlers, such as that of Ctrl-C, run when the block has ended."""
    is_main = threading.current_thread() is threading.main_thread()  # Only it runs handlers.
    handlers = {number: signal.getsignal(number) for number in _SIGNALS if is_main}
    replaced = {number: handler for number, handler in handlers.items() if callable(handler)}
    with ExitStack() as delivery, ExitStack() as restoring:

        def put_off(number: Any, frame: Any) -> None:
            delivery.callback(replaced[number], number, frame)

        for number, handler in replaced.items():
            restoring.callback(system.swap_handler, number, handler)
            system.swap_handler(number, put_off)
        yield

"""The flags by which libraries ask whether they are being captured. All threads share them."""

import contextlib
from collections.abc import Iterator

from eagertrace.ops.private import torch_private
from eagertrace.tracing.watch.settings import SharedSetting

EXPORTING = SharedSetting(*torch_private.compiler_flag("exporting"))
COMPILING = SharedSetting(*torch_private.compiler_flag("compiling"))


@contextlib.contextmanager
def raised(flag: SharedSetting) -> Iterator[None]:
    holder = object()
    try:
        flag.hold(holder, True)
        yield
    finally:
        flag.release(holder)

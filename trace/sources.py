"""The user's line behind an op, a warning or an error."""

import functools
import inspect
import os
import sys
import traceback
from types import CodeType, FrameType

Line = tuple[str, int]
_STANDARD = (os.path.dirname(os.__file__), "<frozen")
STUB_MARK = "eagertrace: diverted"  # The first constant of a stub of parts/diversions.py.


def own_code(code: CodeType) -> CodeType:
    """The code that a stub stands for. Any other stands for itself."""
    constants = code.co_consts
    return constants[1] if constants and constants[0] is STUB_MARK else code


def user_line(start: FrameType | None = None, *, until: str | None = None) -> Line | None:
    """The innermost running line that is not in torch, eagertrace or the standard library.

    `until` names a function whose callers do not count.
    """
    frame = start or inspect.currentframe()
    while frame is not None and frame.f_code.co_qualname != until:
        if _is_users(frame):
            return frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno
        frame = frame.f_back
    return None


def raising_line(error: BaseException) -> Line | None:
    """The innermost of the user's lines that an error has passed through."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if _is_users(frame):
            return frame.f_code.co_filename, line
    return None


def _is_users(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__")  # Generated code has none.
    return module is not None and not _is_library(str(module), frame.f_code.co_filename)


def is_library(frame: FrameType) -> bool:
    """Whether it runs code of torch, eagertrace or the standard library."""
    return _is_library(str(frame.f_globals.get("__name__")), frame.f_code.co_filename)


@functools.lru_cache(1024)
def _is_library(module: str, file: str) -> bool:
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return file.startswith(_STANDARD)
    return package in ("torch", "eagertrace")

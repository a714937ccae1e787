"""A traced module's other methods, where one calls the module in a loop, as text generation does.

Such a method is found on the stack once the module has been replayed often. It stays Python, and
so does all that leads from it to the module. What it calls beside the module becomes parts.
"""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

from eagertrace.graph.passes.pipeline import PASSES
from eagertrace.tracing.parts.caches import Whole
from eagertrace.tracing.parts.callees import Parts
from eagertrace.tracing.parts.routing import PythonCall, innermost
from eagertrace.tracing.parts.survey import owner_of
from eagertrace.tracing.sources import own_code

FIRST_SEARCH = 16  # Replays of the module. The method has parts from its next call on.


class Methods:
    def __init__(self, cache: Whole, is_followed: Callable[[], bool]) -> None:
        self._cache, self._is_followed = cache, is_followed
        # A user's own passes are meant for the module, and not for the code around it.
        is_usual = not cache.reporter.strict and cache.passes == PASSES
        self._next_search = FIRST_SEARCH if is_usual else math.inf
        self.due = self._next_search  # From so many replays on, the module's calls come to `call`.

    def call(self, traced: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        cache, outer = self._cache, innermost.call
        if outer is not None and outer.parts is cache.parts and outer.survey is not None:
            return outer.survey.past(cache.call, args, kwargs)
        if cache.stats.replays >= self._next_search:
            self._search(traced)
        return cache.call(args, kwargs)

    def _search(self, traced: Any) -> None:
        cls, parts = type(self._cache.function), self._cache.parts
        name = _calling_method(traced, cls)
        if name is not None and name not in vars(type(traced)):
            parts.around = id(traced)
            type.__setattr__(type(traced), name, _with_parts(cls, name, parts, self._is_followed))
        self._next_search *= 2
        self.due = self._next_search if parts.around is None else 0


def _calling_method(module: Any, cls: type) -> str | None:
    """The name of the outermost method that is running for this module."""
    found = None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if _is_method(frame, cls) and owner_of(frame) is module:
            found = frame.f_code.co_name
        frame = frame.f_back
    return found


def _is_method(frame: FrameType, cls: type) -> bool:
    name = frame.f_code.co_name
    method = inspect.getattr_static(cls, name, None)
    if type(method) is not FunctionType or name.startswith("__") or name == "forward":
        return False
    code = getattr(inspect.unwrap(method), "__code__", None)
    return code is not None and own_code(code) is own_code(frame.f_code)


def _with_parts(cls: type, name: str, parts: Parts, is_followed: Callable[[], bool]) -> Any:
    """The method as it is at each call. Its calls 1, 4, 16, 64... are surveyed."""
    calls = 0

    @functools.wraps(getattr(cls, name))
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal calls
        if is_followed():
            return getattr(cls, name)(self, *args, **kwargs)
        calls += 1
        is_due = calls.bit_count() == 1 and calls.bit_length() % 2 == 1
        return PythonCall(parts, None).run(getattr(cls, name), (self, *args), kwargs, is_due)

    return method

"""Catching the calls of a Python function, whoever makes them, for the length of a traced call.

The function's code is exchanged for a stub with the same parameters, name and source line, which
asks a router what to call. Nothing is stored on a module, a class or a namespace, and the code
between the traced function and the diverted one runs as it is, at full speed.
"""

from __future__ import annotations

import inspect
import keyword
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from eagertrace.tracing.sources import STUB_MARK, own_code

# It takes the function's own code, a lambda with its globals and cells, and its first argument.
Router = Callable[[CodeType, FunctionType, Any], Callable[..., Any]]

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_STUB = """\
def enclosing({cells}):
    def stub({parameters}): {mark!r}; {code} = "<code>"; {router} = "<router>"; \
return {router}({code}, lambda: ({cells}), {first})({arguments})
"""


class Diversion:
    """The function is diverted while anybody holds this. Releasing twice does no harm.

    It needs no lock: whoever lets go last puts the code back, and a call that a race sends to the
    function's own code is merely not replayed.
    """

    def __init__(self, function: FunctionType, router: Router) -> None:
        self.function = weakref.ref(function)
        self.code = own_code(function.__code__)
        self._stub = _stub_for(self.code, router)
        self._holders: set[object] = set()

    def hold(self, holder: object) -> None:
        self._holders.add(holder)
        function = self.function()
        if function is not None and function.__code__ is self.code:
            function.__code__ = self._stub

    def release(self, holder: object) -> None:
        self._holders.discard(holder)
        function = self.function()
        if function is not None and not self._holders and function.__code__ is self._stub:
            function.__code__ = self.code


_diversions: weakref.WeakKeyDictionary[FunctionType, Diversion] = weakref.WeakKeyDictionary()


def diversion_of(function: FunctionType, router: Router) -> Diversion:
    """All traced functions share it."""
    found = _diversions.get(function)
    if found is None or found.code is not own_code(function.__code__):
        found = _diversions[function] = Diversion(function, router)
    return found


def undiverted(code: CodeType, like: FunctionType) -> FunctionType:
    """A function that does what the diverted one did. The stub has filled in the defaults."""
    return FunctionType(code, like.__globals__, None, None, like.__closure__)


def can_divert(code: CodeType) -> bool:
    """Class bodies, generators and comprehensions cannot be."""
    names = (*_parameters(code), *code.co_freevars)
    return (
        code.co_flags & (inspect.CO_OPTIMIZED | _RESUMABLE) == inspect.CO_OPTIMIZED
        and all(name.isidentifier() and not keyword.iskeyword(name) for name in names)
        and list(code.co_freevars) == sorted(code.co_freevars)  # As the stub's will be.
    )


def _parameters(code: CodeType) -> tuple[str, ...]:
    starred = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred.bit_count()]


def _stub_for(code: CodeType, router: Router) -> CodeType:
    enclosing, *_ = compile(_stub_source(code), code.co_filename, "exec", optimize=0).co_consts
    (stub,) = filter(inspect.iscode, enclosing.co_consts)
    filled: dict[Any, Any] = {STUB_MARK: STUB_MARK, "<code>": code, "<router>": router}
    return stub.replace(
        co_consts=tuple(filled.get(each, each) for each in stub.co_consts),
        co_name=code.co_name,
        co_qualname=code.co_qualname,
        co_firstlineno=code.co_firstlineno,
    )


def _stub_source(code: CodeType) -> str:
    names = list(_parameters(code))
    longest = max([*names, *code.co_freevars, ""], key=len)
    more_keywords = [f"**{names.pop()}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    rest = names.pop() if code.co_flags & inspect.CO_VARARGS else ""
    positional, keywords = names[: code.co_argcount], names[code.co_argcount :]
    parameters = positional.copy()
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    if rest or keywords:
        parameters.append(f"*{rest}")
    arguments = [*positional, *([f"*{rest}"] if rest else [])]
    arguments += [f"{name}={name}" for name in keywords]
    return _STUB.format(
        mark=STUB_MARK,
        code=f"{longest}_code",
        router=f"{longest}_router",
        cells="".join(f"{name}, " for name in code.co_freevars),
        parameters=", ".join([*parameters, *keywords, *more_keywords]),
        first=positional[0] if positional else f"{rest}[0] if {rest} else None" if rest else None,
        arguments=", ".join([*arguments, *more_keywords]),
    )

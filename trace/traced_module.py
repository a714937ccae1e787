"""A traced module: a second object with the plain one's `__dict__`, which can stand in its place.

It has a class to itself, derived from the plain module's. The two objects compare equal, and so do
the two classes, since libraries key tables by both.
"""

from __future__ import annotations

import copy
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import fx, nn
from torch.compiler import is_dynamo_compiling

from eagertrace.graph.passes.pipeline import Passes
from eagertrace.ops.private.torch_modes import FX, IS_FX_TRACING, has_call_hooks
from eagertrace.ops.symbolic import slot
from eagertrace.tracing.entry import Entry
from eagertrace.tracing.graph import Graph
from eagertrace.tracing.parts.caches import Whole
from eagertrace.tracing.parts.methods import Methods
from eagertrace.tracing.record.ignored import ignored
from eagertrace.tracing.traced import TRACING, Traced, tracing_of
from eagertrace.tracing.watch.interpreter import WATCHERS
from eagertrace.tracing.watch.named_sizes import Dynamic

# A module has these of `Traced`, unless it has its own.
_REPORTS = frozenset({"stats", "graph", "captured", "explain", "_repr_html_"})
_set_class = vars(object)["__class__"].__set__


def traced_module(
    module: nn.Module, strict: bool, passes: Passes, dynamic: Dynamic | None = None
) -> nn.Module:
    cache = Whole(module, type(module).__name__, strict, passes, dynamic, Graph)
    traced: nn.Module = object.__new__(_class_for(ModuleTracing(cache)))
    object.__setattr__(traced, "__dict__", module.__dict__)
    return traced


class ModuleTracing(Traced):
    """The graphs of a module's calls, and those of its `forward`, under one set of counters."""

    def __init__(self, cache: Whole) -> None:
        self._cache = self.last_used = cache
        self.plain: Any = cache.function
        self._forward: Whole | None = None
        self.methods = Methods(cache, _is_followed)

    @property
    def _latest(self) -> Entry | None:
        caches = self.last_used, self._cache, self._forward
        return next((cache.latest for cache in caches if cache and cache.latest), None)

    @property
    def _entries(self) -> list[Entry]:
        return [*self._cache.entries, *(self._forward.entries if self._forward else ())]

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        method = types.MethodType(type(self.plain).forward, self.plain)
        cache = self._forward
        if cache is None or cache.function != method:
            cache = self._forward = self._cache.sibling(method)
        self.last_used = cache
        return cache.call(args, kwargs)


@ignored
def _is_followed() -> bool:
    """Whether a tracer, ours or torch's, is after the plain module's code."""
    if is_dynamo_compiling() or FX[IS_FX_TRACING]:
        return True
    return slot.recorder is not None if WATCHERS else False  # A thread's own state is slow to read.


def _traced_forward(cls: Any) -> Callable[..., Any]:
    """A true function, since libraries take `forward` apart and bind it anew."""
    is_followed, tracing_for = _is_followed, tracing_of

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        tracing: Any = None if is_followed() else tracing_for(self)
        if tracing is None:
            return cls.forward(self, *args, **kwargs)
        return tracing.forward(args, kwargs)

    # TorchScript reads the source of the wrapped function, but the globals of this one.
    moved = types.FunctionType(
        forward.__code__, cls.forward.__globals__, None, None, forward.__closure__
    )
    return functools.update_wrapper(moved, cls.forward)


class TracedModule:
    """The first base of a traced module's class. The second is the plain module's class."""

    __slots__ = ()
    __eagertrace__: ModuleTracing

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Further instances, such as the replicas of `DataParallel`, are plain."""
        plain_class = _plain_class(cls)
        return plain_class.__new__(plain_class, *args, **kwargs)

    def __init_subclass__(cls) -> None:
        """A registry of the module's subclasses is not to hear of this one."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tracing = type(self).__eagertrace__
        if _is_followed() or (has_call_hooks(self.__dict__) and _has_traced_forward(self)):
            # Hooks run as Python, with this very object, and around the traced `forward`.
            return type(tracing.plain).__call__(self, *args, **kwargs)
        cache = tracing.last_used = tracing._cache
        if cache.rest > 0:  # It is given up on, and each further call of Python would show.
            cache.rest -= 1
            cache.stats.eager_calls += 1
            return tracing.plain(*args, **kwargs)
        if cache.stats.replays >= tracing.methods.due:
            return tracing.methods.call(self, args, kwargs)
        return cache.call(args, kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Parametrizations and lazy modules give a module another class. This one follows."""
        tracing = self.__eagertrace__
        if type(tracing.plain) is not _plain_class(type(self)):
            _set_class(self, _class_for(tracing))
        return type(self)

    def __getattr__(self, name: str) -> Any:
        tracing = self.__eagertrace__
        if name in _REPORTS and not hasattr(tracing.plain, name):
            return getattr(tracing, name)
        return getattr(tracing.plain, name)

    def __setattr__(self, name: str, value: Any) -> None:
        tracing = self.__eagertrace__
        setattr(tracing.plain, name, _plain_class(value) if name == "__class__" else value)
        if name == "__class__":
            _set_class(self, _class_for(tracing))
        elif name == "__dict__":
            object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__eagertrace__.plain, name)

    def __eq__(self, other: object) -> bool:
        plain = self.__eagertrace__.plain
        return other is plain or other is self or plain == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.__eagertrace__.plain)

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        """IPython looks for this in the class."""
        tracing = self.__eagertrace__
        shown = tracing._shown or tracing.plain
        printer.pretty(tracing.plain if hasattr(tracing.plain, "_repr_pretty_") else shown)

    def __reduce_ex__(self, protocol: object) -> Any:
        cache = self.__eagertrace__._cache
        return traced_module, (cache.function, cache.reporter.strict, cache.passes, cache.dynamic)

    def __copy__(self) -> Any:
        rebuild, (plain, *options) = self.__reduce_ex__(None)
        return rebuild(copy.copy(plain), *options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        rebuild, (plain, *options) = self.__reduce_ex__(None)
        plain = copy.deepcopy(plain, memo)
        # If its attributes lead back to this object, the copy has been made on the way.
        return memo[id(self)] if id(self) in memo else rebuild(plain, *options)


def _has_traced_forward(module: TracedModule) -> bool:
    return "forward" in vars(type(module)) and "forward" not in vars(module)


class _TracedClass(type):
    """Whatever is done with `type(traced)` is done with the plain class."""

    def __new__(meta, name: str, bases: tuple[type, ...], members: Any, **options: Any) -> Any:
        return type(name, tuple(map(_plain_class, bases)), members, **options)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return _plain_class(cls)(*args, **kwargs)

    @property
    def __bases__(cls) -> tuple[type, ...]:  # type: ignore[override]
        return _plain_class(cls).__bases__

    @property
    def __deepcopy__(cls) -> Any:
        """A parametrization asks whether the class has one. `copy` asks the instance."""
        return _plain_class(cls).__deepcopy__

    def __setattr__(cls, name: str, value: Any) -> None:
        setattr(_plain_class(cls), name, value)

    def __delattr__(cls, name: str) -> None:
        delattr(_plain_class(cls), name)

    def __eq__(cls, other: object) -> bool:
        return _plain_class(cls) is _plain_class(other)

    def __ne__(cls, other: object) -> bool:
        return not cls == other

    def __hash__(cls) -> int:
        return hash(_plain_class(cls))

    def __instancecheck__(cls, instance: object) -> bool:
        return issubclass(type(instance), cls)

    def __subclasscheck__(cls, other: type) -> bool:
        return _plain_class(cls) in other.__mro__


def _plain_class(cls: Any) -> Any:
    return cls.__mro__[2] if isinstance(cls, _TracedClass) else cls


@functools.cache
def _metaclass_for(metaclass: type) -> type:
    if metaclass is type:
        return _TracedClass
    return type(metaclass.__name__, (_TracedClass, metaclass), {})


def _class_for(tracing: ModuleTracing) -> type:
    cls: Any = type(tracing.plain)
    members = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    members[TRACING] = tracing
    if type(inspect.getattr_static(cls, "forward")) is types.FunctionType:
        members["forward"] = _traced_forward(cls)
    if issubclass(cls, fx.GraphModule):  # It writes code that is tied to the object's very class.
        members["recompile"] = tracing.plain.recompile
    metaclass: Any = type(cls)
    return type.__new__(_metaclass_for(metaclass), cls.__name__, (TracedModule, cls), members)

"""The record of which outside objects a call has reached, and what it found in them.

An object counts as outside if a chain of noted places leads to it from the function, its arguments
or its globals. Any other object was made by the call, and needs no guard.
"""

import collections
import gc
import sys
import threading
import types
import warnings
from collections.abc import Callable, Hashable
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from eagertrace.ops.private import cpython_private, torch_tensors
from eagertrace.ops.variables.open_scope import OpenScope
from eagertrace.ops.variables.scope import Scope
from eagertrace.tracing import sources
from eagertrace.tracing.watch import places
from eagertrace.tracing.watch.deferred import Deferred
from eagertrace.tracing.watch.lessons import Lessons
from eagertrace.tracing.watch.listener import After, Listener, Obstacle
from eagertrace.tracing.watch.objects import (
    ABSENT,
    C_FUNCTIONS,
    CLASS,
    COLLECTION,
    DICT,
    FROZEN,
    OPAQUE,
    PLAIN,
    PLAIN_CLASSES,
    TENSOR,
    VIEWS,
    Refused,
    contents,
    kind_of,
    native_base,
    same,
    title,
)
from eagertrace.tracing.watch.places import Known, Place, Reader
from eagertrace.tracing.watch.readings import Reading, Route
from eagertrace.tracing.watch.tracking import MAY_VARY
from eagertrace.tracing.watch.variables import Variables

MAX_CONTAINER_SIZE = 100_000
_INERT = (types.FunctionType, types.GeneratorType, types.FrameType, types.TracebackType)


def watched_line(start: types.FrameType | None = None) -> sources.Line | None:
    """The user's innermost line inside the call that is watched."""
    return sources.user_line(start, until="FrameWatcher.run")


class Notes:
    def __init__(self, listener: Listener, lessons: Lessons, *, guards: bool) -> None:
        scope = (OpenScope if lessons.named and not guards else Scope)(watched_line)
        self.variables = Variables(scope, lessons)
        self.tracked = self.variables.tracked
        self.deferred = Deferred()
        self.handed_arrays: set[int] = set()  # C code has had them, and may have made views.
        self.after: After | None = None  # What the listener wants done with a tensor's attribute.
        self.listener = listener
        self.guards = guards  # Without them, Python state is no obstacle.
        self.overlooked: Obstacle | None = None  # The first that it would have been.
        self.changed_reads = 0  # Reads of what the call itself has changed.
        self.settings: dict[tuple[Any, Any], Any] = {}  # Torch's, by getter, as they first were.
        self.outside: dict[int, Known] = {}  # By id.
        self.pinned: set[Known] = set()  # Nothing but the very same object will do.
        self.places: dict[Hashable, Place] = {}
        self.written: dict[Place, None] = {}  # In the order of their first writes.
        self.kinds: dict[type, str] = dict.fromkeys(PLAIN_CLASSES, PLAIN)
        self.seen: set[Hashable] = set()  # Reads that would note nothing new.
        self.entered: set[int] = set()  # Outside functions that have run.
        # Ids will do: one that is used again can only go to another object made by the call.
        self.fresh_functions: set[int] = set()
        self.fresh_classes: dict[int, type] = {}
        self.readings: list[Reading] = []
        self.route: Callable[[], Route | None] | None = None  # The watcher's, while it runs.
        self.getters: dict[Any, Any] = {}
        self.lines: dict[Hashable, tuple[str, int] | None] = {}  # Where things were written.
        self.exception = sys.exception()
        self.is_inference = torch.is_inference_mode_enabled()
        self.filters = list(warnings.filters)
        self.filling = 0  # How many functions are running that may fill a cache.
        self.activity = 0  # Counts tensor operations and effects.
        self._namespace_places: dict[type, tuple[Reader | None, Any]] = {}

    @property
    def is_unsettled(self) -> bool:
        """Whether this instruction's result has to be looked at, and so will the next one's."""
        return self.after is not None or bool(self.variables.unclaimed)

    def kind(self, cls: type) -> str:
        """The kind of a class's instances. The class is guarded from now on."""
        kind = self.kinds.get(cls)
        if kind is None:
            kind = self.kinds[cls] = kind_of(cls)
            if not cpython_private.is_immutable(cls):
                self.note(places.protocol, self.register(cls, cls.__name__))
        return kind

    def reach(self, value: Any, parent: Known | None, reader: Reader | None, key: Any) -> Known:
        known = self.outside.get(id(value))
        if known is not None:
            return known
        kind = self.kinds.get(type(value))
        if kind is None:
            self.kind(type(value))
            return self.reach(value, parent, reader, key)  # A class may hold its own instances.
        if kind is CLASS:
            self.check_class(value)
            parent, reader, key = None, None, value.__name__
        known = self.outside[id(value)] = Known(value, kind, parent, reader, key)
        if kind is CLASS:
            self.pinned.add(known)
            self.kind(value)
        elif kind is TENSOR:
            if self.guards and self.listener.made(value):
                raise Refused(
                    f"it keeps a new tensor in {places.name_of(known)}",
                    "A replay would not put it there.",
                    may_settle=True,
                )
            if torch.nn.parameter.is_lazy(value):
                advice = "A replay would not. Call the module once before."
                raise Refused("it initialises a lazy module", advice, may_settle=True)
            known.metadata = torch_tensors.tensor_metadata(value)
            self.variables.find_sizes(known)
        elif kind is FROZEN:
            self.whole(known)
        elif known.cls is types.FunctionType:
            self.fresh_functions.discard(id(value))  # A cache has kept it.
        if not cpython_private.is_immutable(known.cls) or known.cls is types.ModuleType:
            self.note(places.type_of, known)
        return known

    def check_class(self, cls: type) -> None:
        """A class counts as outside, so the call may define one only if it then leaves it alone."""
        if id(cls) in self.fresh_classes and self.guards:
            raise defines_class(cls.__name__)

    def register(self, value: Any, name: str) -> Known:
        """Reach an object that no place leads to, such as a class or a module's globals."""
        known = self.reach(value, None, None, name)
        self.pinned.add(known)
        return known

    def note(self, reader: Reader, owner: Known, key: Any = None, token: Hashable = None) -> Any:
        """Guard a place, unless the call has overwritten it. Returns what it held at first."""
        address = (reader, owner, key if token is None else token)
        place = self.places.get(address)
        if place is None:
            place = self.places[address] = Place(reader, owner, key, reader(owner.value, key))
        elif place.guarded or place in self.written:
            if self.lines and (
                place in self.written or not same(reader(owner.value, key), place.value)
            ):
                self.changed_reads += 1
            return place.value
        value = place.value
        cls = type(value)
        if cls in MAY_VARY and self.variables.is_variable(place):
            return value
        place.guarded = True
        if cls in PLAIN_CLASSES or reader is places.type_of:
            return value
        if reader is contents:
            self._reach_contents(owner, value)
        elif reader is places.protocol:
            self._reach_protocol(owner, value)
        elif reader is not places.raising_filters:
            self.reach(value, owner, reader, key)
        return value

    def _reach_contents(self, owner: Known, items: tuple[Any, ...]) -> None:
        if len(items) > MAX_CONTAINER_SIZE and self.guards:
            raise Refused(
                f"it goes through {places.name_of(owner)}, which has very many items",
                "Checking them on each call would be slow. Keep them in a tensor.",
            )
        if PLAIN_CLASSES.issuperset(map(type, items)):
            return
        for index, value in enumerate(items):
            if type(value) in PLAIN_CLASSES:
                continue
            if owner.kind is DICT and index % 2:
                self.reach(value, owner, places.item, items[index - 1])
            elif owner.kind is DICT:
                self.register(value, places.describe(value))
            elif owner.cls is types.MethodType or owner.cls in C_FUNCTIONS:
                self.reach(value, owner, None, None)
            elif hasattr(owner.cls, "_fields") and index < len(owner.cls._fields):
                self.reach(value, owner, places.lookup, owner.cls._fields[index])
            else:
                self.reach(value, owner, places.element, index)

    def _reach_protocol(self, owner: Known, entries: tuple[Any, ...]) -> None:
        for name, value in pairwise(entries):
            # Functions are registered if they run. Any other object could hide state.
            if type(name) is str and type(value) not in (types.FunctionType, type(None)):
                self.reach(value, owner, places.lookup, name)
                holder = getattr(value, "__self__", None) if type(value) in C_FUNCTIONS else None
                if holder is not None and name not in ("__new__", "__call__"):
                    self.hand(holder)

    def write(self, reader: Reader, owner: Known, key: Any = None) -> None:
        """The call is about to overwrite a place, whose old value then no longer matters."""
        self.effect(owner, key)
        if reader is places.item:
            self.before_change(owner)
            if owner in self.deferred.owners:
                self.whole(owner)
            if owner.whole:
                return
        address = (reader, owner, key)
        if address not in self.places:
            self.places[address] = Place(reader, owner, key, reader(owner.value, key))
        self.written[self.places[address]] = None

    def effect(self, owner: Known, key: Any = None) -> None:
        """The call may be about to change an object."""
        self.activity += 1
        self.seen.clear()
        if (owner, key) not in self.lines:
            self.lines[owner, key] = watched_line()
            self.lines.setdefault(owner, self.lines[owner, key])

    def before_change(self, owner: Known) -> None:
        """Keep what a container holds, in case the call goes through all of it later."""
        if (contents, owner, None) not in self.places:
            self.places[contents, owner, None] = Place(contents, owner, None, contents(owner.value))

    def before_growing(self, owner: Known) -> None:
        """Keep its length, in case the call asks for that later."""
        self._note_bound(owner)
        key = native_base(owner.cls)
        if (places.length, owner, key) not in self.places:
            self.places[places.length, owner, key] = Place(
                places.length, owner, key, len(owner.value)
            )

    def has_read(self, owner: Known) -> bool:
        return any(place.owner is owner for place in self.places.values())

    def forget_objects(self) -> None:
        """Let go of the call's objects now. The notes are in cycles, which could wait long."""
        for held in (self.outside, self.places, self.written, self.readings):
            held.clear()
        self.tracked.forget()
        self.deferred.effects.clear()

    def whole(self, known: Known) -> None:
        """Guard all that a container holds. Whatever then changes it is found after the call."""
        self.changed_reads += known in self.lines
        if known in self.deferred.owners:
            self.tracked.pin(tuple(self.deferred.cancel(known)))
        if not known.whole:
            known.whole = True
            self.note(contents, known)
            self._note_bound(known)

    def _note_bound(self, known: Known) -> None:
        if issubclass(known.cls, collections.deque):
            self.note(places.field, known, collections.deque.maxlen)

    def as_it_was(self, known: Known) -> Any:
        """A copy of a container from outside, without what the call has appended to it."""
        copy = known.value.copy()
        if known in self.deferred.appended:
            copy.clear()
            copy.extend(self.places[contents, known, None].value)
        return copy

    def token(self, key: Any) -> tuple[Any, ...] | int | None:
        """A stand-in for a key that finds the same entry on every call, if there is one."""
        cls = type(key)
        self.tracked.pin(key)
        if cls in PLAIN_CLASSES:
            return (cls, repr(key)) if cls is not str else (cls, key)
        if cls is tuple:
            tokens = tuple(map(self.token, key))
            return None if None in tokens else (cls, tokens)
        known = (
            self.register(key, key.__name__) if issubclass(cls, type) else self.outside.get(id(key))
        )
        if known is None or known.kind is FROZEN or known.kind is OPAQUE:
            return None
        self.pinned.add(known)
        return id(key)

    def by_key(self, known: Known, key: Any) -> bool:
        """Guard one entry of a dict. If the key does not allow that, guard them all."""
        if self.tracked.objects:
            self.tracked.pin(key)
        is_keyed = type(key) is str or self.token(key) is not None
        if known.whole or known in self.deferred.owners or not is_keyed:
            self.whole(known)
            return False
        self.note(places.item, known, key)
        return True

    def size(self, value: Any) -> None:
        """C code takes a value's length or its truth."""
        known = self.outside.get(id(value))
        if known is None or known.kind not in (DICT, COLLECTION):
            has_size = known is None or known.kind is not OPAQUE
            if has_size or hasattr(known.cls, "__len__") or hasattr(known.cls, "__bool__"):  # type: ignore[union-attr]
                self.look(value)
        elif (contents, known, None) in self.places and known not in self.deferred.appended:
            self.whole(known)
        else:
            self.note(places.length, known, native_base(known.cls))

    def look(self, value: Any) -> None:
        """C code goes through a value's items, but not into them."""
        known = self.outside.get(id(value))
        if type(value) in VIEWS:
            self.look(contents(value)[0])
        elif known is None:
            if id(value) in self.tracked.objects:
                self.tracked.pin(value)
        elif known.kind is DICT or known.kind is COLLECTION:
            self.whole(known)
        elif known.kind is TENSOR:
            known.inspected = True
        elif known.kind is OPAQUE and self.guards:
            raise hidden_state(known)
        elif known.kind is OPAQUE:
            self.overlooked = self.overlooked or hidden_state(known).obstacle

    def hand(self, *values: Any, pins: bool = True) -> None:
        """C code may go through these values, and through all that they contain."""
        pending, visited = list(values), {}
        pins = pins and bool(self.tracked.objects)
        while pending:
            value = pending.pop()
            kind = self.kinds.get(type(value)) or self.kind(type(value))
            if pins and (kind is PLAIN or type(value) is np.ndarray):
                self.tracked.pin(value)
            if type(value) is np.ndarray:
                self.handed_arrays.add(id(value))
            if kind is PLAIN or id(value) in visited:
                continue
            visited[id(value)] = value
            if id(value) in self.outside:
                self.look(value)
            if kind is TENSOR:
                self.activity += 1
            elif kind is DICT or kind is COLLECTION or kind is FROZEN:
                if type(value) not in C_FUNCTIONS:
                    items = contents(value)
                    if pins or not PLAIN_CLASSES.issuperset(map(type, items)):
                        pending += items
            elif pins and type(value) is map and _maps_python(value):
                self.hand(value, pins=False)
            elif kind is OPAQUE and type(value) not in _INERT:
                # An iterator made by the call leads to what it goes through.
                pending += (each for each in gc.get_referents(value) if each is not type(value))
            elif issubclass(type(value), BaseException):
                pending.append(self.field(value, places.lookup(BaseException, "args")))
            elif issubclass(type(value), types.SimpleNamespace):
                pending.append(self.namespace(value))  # It compares and prints its attributes.

    def decide(self, *values: Any) -> None:
        """A branch is about to depend on these."""
        for value in values:
            self.tracked.decisive(value)

    def field(self, instance: Any, descriptor: Any) -> Any:
        known = self.outside.get(id(instance))
        if known is not None:
            self.note(places.field, known, descriptor)
        return places.field(instance, descriptor)

    def namespace(self, instance: Any) -> Any:
        """An object's `__dict__`, or ABSENT."""
        cls, known = type(instance), self.outside.get(id(instance))
        if cls not in self._namespace_places:
            self._namespace_places[cls] = namespace_place(cls)
        reader, key = self._namespace_places[cls]
        if reader is None:
            return ABSENT
        return reader(instance, key) if known is None else self.note(reader, known, key)


def _maps_python(iterator: Any) -> bool:
    """Then the items go to code that is watched."""
    return type(iterator.__reduce__()[1][0]) is types.FunctionType


def namespace_place(cls: type) -> tuple[Reader | None, Any]:
    if issubclass(cls, threading.local):
        return places.thread_namespace, None
    descriptor = places.lookup(cls, "__dict__")
    if descriptor is ABSENT:
        return None, None
    if type(descriptor) not in (types.GetSetDescriptorType, types.MemberDescriptorType):
        raise Refused(
            f"it uses a {title(cls)}, which redefines __dict__",
            "Its attributes cannot be guarded. Read them outside the traced function.",
        )
    return places.field, descriptor


def defines_class(name: str) -> Refused:
    return Refused(
        f"it defines the class {name}",
        "A replay would not make a new one. Define it outside the traced function.",
    )


def hidden_state(known: Known) -> Refused:
    name = places.name_of(known)
    if known.cls.__module__ == "numpy":
        advice = (
            "A replay would not see changes to it. First make it a tensor, with torch.as_tensor."
        )
        return Refused(f"it reads the NumPy array {name}", advice)
    return Refused(
        f"it uses {name}, a {title(known.cls)} whose state cannot be seen",
        "A replay would neither follow nor advance it. Use it outside the traced function.",
        may_settle=known.cls.__module__ == "_thread",  # Locks mostly protect work done once.
    )

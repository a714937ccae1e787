"""How a graph's inputs lie in a call's arguments, and its outputs in the result, as plain data."""

from __future__ import annotations

import collections
import dataclasses
import enum
import inspect
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eagertrace.graph.ir.substitutes import Fields, NamedItems, Record
from eagertrace.ops.containers import TooLarge, Walk, items_of

PLAIN = (type(None), bool, int, float, complex, str, torch.dtype, torch.device)
_CONTAINERS: dict[str, Any] = {"tuple": tuple, "list": list, "dict": dict}
_WHOLE = (type, enum.Enum, types.ModuleType, torch.nn.Module, torch.optim.Optimizer)


@dataclass(frozen=True)
class Slot:
    """An input or an output, by its position. In a result, the inputs follow the outputs."""

    position: int


@dataclass
class Nest:
    """A tuple, list, dict or object. Its parts are nests, slots and constant values."""

    kind: str
    items: dict[Any, Any]  # By position or by key.
    fields: dict[str, Any] = field(default_factory=dict)  # A named tuple's are among its items.
    name: str = ""  # Of its class, unless that is the plain one of its kind.
    cls: Any = None  # That class, except in a loaded graph.


@dataclass(frozen=True)
class Opaque:
    """Stands for what is neither plain nor can be taken apart, so as not to keep it alive."""

    name: str  # Of its class.
    text: str | None = None  # Tells it from others, where a text can.
    module: weakref.ref[torch.nn.Module] | None = None


def opaque(value: Any) -> Opaque:
    name = type(value).__name__
    if type(value) in weakref.ProxyTypes:  # It passes for what it leads to, or raises.
        return Opaque(name)
    if isinstance(value, torch.nn.Module):
        return Opaque(name, module=weakref.ref(value))
    if isinstance(value, enum.Enum):
        return Opaque(name, f"{name}.{value.name}")
    if isinstance(value, np.generic | slice | range | bytes):
        return Opaque(name, f"{name} {value!s}")
    is_named = isinstance(value, type) or inspect.isroutine(value)
    return Opaque(name, getattr(value, "__name__", None) if is_named else None)


def itself(value: Any) -> Any:
    return value


def describe(
    whole: Any, *, other: Callable[[Any], Any] = opaque, number: Callable[[Any], Any] = itself
) -> Any:
    """A value as a nest around its tensors.

    `number` is asked about each plain value, and `other` about what cannot be taken apart.
    """
    return _Description(other, number).visit(whole)


class _Description(Walk):
    def __init__(self, other: Callable[[Any], Any], number: Callable[[Any], Any]) -> None:
        super().__init__()
        self._other, self._number = other, number

    def visit(self, value: Any) -> Any:
        if type(value) in PLAIN:
            return self._number(value)
        if type(value) in weakref.ProxyTypes:
            return self._other(value)
        if isinstance(value, Tensor):
            return value
        if isinstance(value, _WHOLE) or callable(value):
            return self._other(value)
        cls, fields = type(value), _fields(value)
        kind = next((kind for kind, base in _CONTAINERS.items() if issubclass(cls, base)), "object")
        if kind == "object" and not fields:
            return self._other(value)
        try:
            return self._nest(value, kind, fields)
        except TooLarge:
            return self._other(value)

    def _nest(self, value: Any, kind: str, fields: dict[str, Any]) -> Nest:
        # A field may also be the item of its name, and is then one part.
        shared = {name for name, part in fields.items() if _is_item(value, name, part)}
        others = [(name, part) for name, part in fields.items() if name not in shared]
        items, described = map(dict, self.enter(value, others))
        described |= {name: items[name] for name in shared}
        nest = Nest(kind, items, {name: described[name] for name in fields})
        cls = type(value)
        if cls is not _CONTAINERS.get(kind):
            nest.name, nest.cls = cls.__name__, cls
        if kind == "tuple" and len(names := getattr(cls, "__match_args__", ())) == len(items):
            nest.items = dict(zip(names, items.values()))
        return nest


def _is_item(owner: Any, key: str, part: Any) -> bool:
    return issubclass(type(owner), dict) and dict.get(owner, key, object()) is part


def _fields(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(type(value)) and not type(value).__dictoffset__:
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return dict(vars(value)) if type(value).__dictoffset__ else {}


def parts(tree: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The slots and constant values, each with the keys that lead to it."""
    if not isinstance(tree, Nest):
        yield path, tree
        return
    for key, part in (*tree.items.items(), *tree.fields.items()):
        yield from parts(part, (*path, key))


def map_parts(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same nest, with a function applied to each of its slots and constant values."""
    if not isinstance(tree, Nest):
        return function(tree)
    items = {key: map_parts(function, part) for key, part in tree.items.items()}
    fields = {
        name: items[name] if tree.items.get(name, ...) is part else map_parts(function, part)
        for name, part in tree.fields.items()
    }
    return dataclasses.replace(tree, items=items, fields=fields)


def build(tree: Any, tensors: Sequence[Any]) -> Any:
    """The reverse of `describe`. Where a class is not at hand, a substitute takes its place."""
    if isinstance(tree, Slot):
        return tensors[tree.position]
    if not isinstance(tree, Nest):
        return tree
    items = {key: build(part, tensors) for key, part in tree.items.items()}
    fields = {
        name: items[name] if tree.items.get(name, ...) is part else build(part, tensors)
        for name, part in tree.fields.items()
    }
    if tree.cls is not None:
        return _instance(tree.cls, items, fields)
    if tree.kind == "object":
        return Record(tree.name, fields)
    if tree.kind == "tuple" and any(type(key) is str for key in items):
        return NamedItems(tree.name, items)
    if tree.kind == "dict" and tree.name:
        return Fields(items, fields)
    return items if tree.kind == "dict" else _CONTAINERS[tree.kind](items.values())


def _instance(cls: Any, items: dict[Any, Any], fields: dict[str, Any]) -> Any:
    """An instance with these parts, made without the class's own constructor."""
    if cls is torch.Size or hasattr(cls, "n_sequence_fields"):  # As torch.max returns.
        return cls(items.values())
    bases: Any = (tuple, list, collections.OrderedDict, dict, types.SimpleNamespace, object)
    base = next(base for base in bases if issubclass(cls, base))
    made = base.__new__(cls, items.values()) if base is tuple else base.__new__(cls)
    if base is list:
        list.extend(made, items.values())
    if issubclass(base, dict):
        for key, item in items.items():
            base.__setitem__(made, key, item)
    for name, item in fields.items():
        object.__setattr__(made, name, item)
    return made


@dataclass
class Signature:
    inputs: list[str]  # The names of the graph's inputs.
    arguments: dict[str, Any]  # By parameter, in order.
    result: Any
    # Gives the inputs that are no arguments, such as an optimizer's rate, as they are now.
    numbers: Callable[[], Mapping[str, float]] = dict
    problem: str | None = None  # Why it does not tell all that a call does.

    def feed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The inputs, by name, for a call with these arguments."""
        given = dict(zip(self.arguments, args)) | kwargs
        missing = [tree for name, tree in self.arguments.items() if name not in given]
        lacks_input = any(type(part) is Slot for tree in missing for _, part in parts(tree))
        is_given_once = len(given) == len(args) + len(kwargs)
        if lacks_input or not is_given_once or given.keys() - self.arguments.keys():
            raise TypeError(f"expected the arguments ({', '.join(self.arguments)})")
        feed: dict[str, Any] = dict(self.numbers())
        for name, value in given.items():
            self._match(self.arguments[name], value, name, feed)
        return feed

    def check_fixed(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], varying: Collection[str] = ()
    ) -> None:
        """What is no input is part of the graph, so it must be as it was.

        Unlike `feed`, this lets containers grow and objects change, as the call itself may do.
        `varying` are the paths of numbers that the graph works with.
        """
        feed: dict[str, Any] = {}

        def check(tree: Any, value: Any, path: str) -> None:
            if path in varying and type(value) is type(tree):
                return None
            if not isinstance(tree, Nest):
                return self._match(tree, value, path, feed)
            is_data = tree.kind == "object" and dataclasses.is_dataclass(value)
            known, given = (
                (tree.fields, _fields(value)) if is_data else (tree.items, dict(items_of(value)))
            )
            if tree.kind == "tuple":
                given = dict(zip(known, given.values()))
            for key in filter(given.__contains__, known):
                check(known[key], given[key], f"{path}[{key!r}]")

        for name, value in (*zip(self.arguments, args), *kwargs.items()):
            check(self.arguments.get(name, ...), value, name)

    def call(self, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        feed = self.feed(args, kwargs)
        return build(self.result, [*run(feed), *map(feed.get, self.inputs)])

    def _match(self, tree: Any, value: Any, path: str, feed: dict[str, Any]) -> None:
        if isinstance(tree, Slot):
            if feed.setdefault(self.inputs[tree.position], value) is not value:
                name = self.inputs[tree.position]
                raise ValueError(f"{path} must be the same tensor as {name}, as when captured.")
        elif isinstance(tree, Nest):
            for key, part, found in _paired(tree, value, path):
                self._match(part, found, f"{path}[{key!r}]", feed)
        elif isinstance(tree, Opaque):
            if tree.text is not None and opaque(value).text != tree.text:
                raise ValueError(
                    f"{path} was {tree.text} when captured, so it cannot be {value!r:.60}."
                )
            if tree.module is not None and not _is_same_module(tree.module(), value):
                raise ValueError(f"{path} must be the {tree.name} whose weights were captured.")
        elif type(tree) in PLAIN and (type(value), repr(value)) != (type(tree), repr(tree)):
            raise ValueError(f"{path} was {tree!r} when captured, so it cannot be {value!r:.60}.")


def _is_same_module(module: Any, other: Any) -> bool:
    """A traced module is another object with the very same attributes."""
    return module is not None and vars(module) is getattr(other, "__dict__", None)


def _paired(nest: Nest, value: Any, path: str) -> list[tuple[Any, Any, Any]]:
    """Each part of a nest with that of a value. A dict may stand for anything that has names."""
    if isinstance(value, tuple | list) and nest.kind in ("tuple", "list"):
        if len(value) != len(nest.items):
            raise ValueError(f"{path} must have {len(nest.items)} items, not {len(value)}.")
        return [(*pair, item) for pair, item in zip(nest.items.items(), value)]
    wanted = nest.items or nest.fields
    if isinstance(value, Mapping) and nest.kind == "object" and "data" in wanted:
        value = getattr(value, "__dict__", value)  # A UserDict, such as a tokenizer's result.
    if isinstance(value, Mapping):
        given = dict(value)
    else:
        given = {key: getattr(value, key) for key in wanted if hasattr(value, str(key))}
    if given.keys() != wanted.keys():
        found = list(given) if isinstance(value, Mapping) else type(value).__name__
        raise ValueError(f"{path} must be a {nest.name or nest.kind} of {[*wanted]}, not {found}.")
    return [(key, part, given[key]) for key, part in wanted.items()]

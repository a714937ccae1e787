"""The keys of the disk cache: one for a module's text, and one for the recipe that writes it.

A recipe's key is known without writing the text, which takes a tenth of the time of compiling it.
"""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import importlib.metadata
import os
import time
import types
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import torch

import eagertrace.graph
import eagertrace.ops
from eagertrace.graph.codegen.llvm.target import Target

# Only code from here may be named by a recipe. Besides its arguments it looks only at the target.
_GENERATORS = "eagertrace.graph.codegen."
_PRINTED = frozenset({int, float, bool, str, type(None), torch.dtype})
_IMPORTED_AT = time.time_ns()


class _NotPlain(Exception):
    """A recipe holds something that has no name which another process would know it by."""


def text_key(text: str, target: Target, options: object) -> bytes:
    """Sizes of caches, dtypes and settings all reach the code through its text."""
    return _digest(_versions(), options, tuple(target), text)


def recipe_key(define: object, surroundings: bytes) -> bytes | None:
    """For a function of ours that is bound to plain data. None for any other."""
    try:
        return _digest(surroundings, _spelled(define))
    except _NotPlain:
        return None


def surroundings_of(target: Target) -> bytes | None:
    """All else that decides which text a recipe writes. None if that cannot be known."""
    facts = {name: getattr(target, name) for name in dir(target) if name[0] != "_"}
    facts = {name: fact for name, fact in facts.items() if not callable(fact)}
    source = _source_digest()
    return source and _digest(source, _versions(), _capabilities(), facts)


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


def _spelled(item: Any) -> str:
    cls = type(item)
    if cls in _PRINTED:
        return repr(item)
    if cls is types.FunctionType and not item.__closure__:
        return _name(item)
    if isinstance(item, enum.Enum):
        return f"{_name(cls)}.{item.name}"
    parts: Any
    if cls is functools.partial and not item.keywords:
        parts = item.func, *item.args
    elif cls is types.MethodType:
        parts = item.__func__, item.__self__
    elif issubclass(cls, tuple):
        parts = item
    elif dataclasses.is_dataclass(cls):
        parts = [getattr(item, field.name) for field in dataclasses.fields(cls)]
    else:
        raise _NotPlain
    name = cls.__name__ if cls in (tuple, functools.partial, types.MethodType) else _name(cls)
    return f"{name}({', '.join(map(_spelled, parts))})"


def _name(named: Any) -> str:
    """Lambdas, and what a function defines, have no name of their own."""
    if not named.__module__.startswith(_GENERATORS) or "<" in named.__qualname__:
        raise _NotPlain
    return f"{named.__module__}.{named.__qualname__}"


@functools.cache
def _versions() -> tuple[object, ...]:
    own = None
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        own = importlib.metadata.version("eagertrace")
    return own, llvmlite.__version__, llvm.llvm_version_info, torch.__version__


def _capabilities() -> list[tuple[str, object]]:
    return sorted(torch.cpu.get_capabilities().items())


@functools.cache
def _source_digest() -> bytes | None:
    """Of all that the generators can import. None if the files may not be what is running."""
    digest = hashlib.sha256()
    for package in (eagertrace.graph, eagertrace.ops):
        folders = os.walk(package.__path__[0])
        paths = [os.path.join(at, x) for at, _, names in folders for x in names if x[-3:] == ".py"]
        if not paths:
            return None
        for path in sorted(paths):
            try:
                with open(path, "rb", buffering=0) as file:
                    digest.update(file.read())
                    status = os.fstat(file.fileno())
            except OSError:
                return None
            if max(status.st_mtime_ns, status.st_ctime_ns) > _IMPORTED_AT:
                return None
    return digest.digest()

"""Entries of the disk cache that lead from a kernel's recipe to its code, without its text.

A manifest is JSON. It has the key of the object code, the names of the functions in that, and for
each symbol that it imports, the key of the callee's manifest. The code stays under the key of its
text, so that an edit of our source, which changes every recipe's key, compiles only what differs.
"""

from __future__ import annotations

import json
from typing import NamedTuple

from eagertrace.graph.codegen.llvm.builder import Module, SharedFunction
from eagertrace.graph.codegen.llvm.disk_cache import DiskCache
from eagertrace.graph.codegen.llvm.keys import recipe_key, surroundings_of
from eagertrace.graph.codegen.llvm.object_code import cache_key
from eagertrace.graph.codegen.llvm.target import Target


class Manifest(NamedTuple):
    image: bytes
    functions: list[str]
    callees: dict[str, bytes]


class Manifests:
    def __init__(self, disk: DiskCache, target: Target, surroundings: bytes) -> None:
        self._disk, self.target, self._surroundings = disk, target, surroundings
        self._keys: dict[object, bytes | None] = {}

    @classmethod
    def open(cls, target: Target) -> Manifests | None:
        disk = DiskCache.open()
        surroundings = disk and surroundings_of(target)
        return cls(disk, target, surroundings) if disk and surroundings else None

    def key(self, define: object) -> bytes | None:
        if define not in self._keys:
            self._keys[define] = recipe_key(define, self._surroundings)
        return self._keys[define]

    def read(self, key: bytes) -> Manifest | None:
        if (entry := self._disk.read(key)) is None:
            return None
        code, functions, callees = json.loads(entry)
        image = self._disk.read(bytes.fromhex(code))
        keys = {symbol: bytes.fromhex(callee) for symbol, callee in callees.items()}
        return None if image is None else Manifest(image, functions, keys)

    def write(self, define: object, module: Module, text: str) -> bytes | None:
        """Gives its key. There is none for a module that imports an address of this process."""
        callees = {}
        for symbol, callee in module.imports.items():
            key = self.key(callee.define) if isinstance(callee, SharedFunction) else None
            if key is None:
                return None
            callees[symbol] = key.hex()
        if (key := self.key(define)) is not None:
            manifest = cache_key(text, self.target).hex(), list(module.functions), callees
            self._disk.write(key, json.dumps(manifest).encode())
        return key

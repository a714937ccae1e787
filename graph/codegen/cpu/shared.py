"""Functions that are compiled once in a process, and that any number of kernels call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from eagertrace.graph.codegen.llvm.builder import Builder, SharedFunction
from eagertrace.graph.codegen.llvm.values import Index


def call_shared(
    b: Builder, emit: Callable[[Builder, Any], None], spec: Hashable, arguments: Sequence[Index]
) -> None:
    """Call the function whose body `emit(builder, spec)` writes."""
    types = tuple(b.value(argument).type for argument in arguments)
    name = emit.__module__.rpartition(".")[2]
    b.call(b.imported(name, SharedFunction(emit, spec, types)), arguments)

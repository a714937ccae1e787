"""Functions that are compiled once in a process, and that any number of kernels call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.builder import Builder, Module
from eagertrace.graph.codegen.llvm.values import Index


def call_shared(
    b: Builder, emit: Callable[[Builder, Any], None], spec: Hashable, arguments: Sequence[Index]
) -> None:
    """Call the function whose body `emit(builder, spec)` writes."""
    types = tuple(b.value(argument).type for argument in arguments)

    def define(module: Module) -> None:
        emit(module.function("shared", types), spec)

    code = jit.compile((emit, spec, types), define, b.target)
    b.module.linked.append(code)
    b.call(code.address("shared"), arguments)

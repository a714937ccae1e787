"""Numbers in a kernel's spec that are known only when it runs.

A template writes sizes into a spec whether or not they vary. Those that do become further
arguments of the step, and the kernel finds a register in their place while it is emitted.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from eagertrace.graph.codegen.kernel import Kernel, KernelCall
from eagertrace.graph.codegen.llvm.builder import Module
from eagertrace.graph.codegen.llvm.values import I64, pointer
from eagertrace.ops.variables.expressions import Expr


@dataclass(frozen=True)
class Loose:
    """A number that is to be an argument even if it is fixed, so that more kernels are equal."""

    number: Any


@dataclass(frozen=True)
class _Word:
    position: int  # Among the step's arguments.


def with_loose_numbers(kernel: Kernel, arguments: Sequence[Any]) -> tuple[Kernel, list[Any]]:
    """Move those numbers from the spec to the end of the arguments."""
    words = list(arguments)

    def moved(item: Any) -> Any:
        if not isinstance(item, Loose | Expr):
            return item
        words.append(item.number if isinstance(item, Loose) else item)
        return _Word(len(words) - 1)

    return kernel._replace(spec=_mapped(moved, kernel.spec)), words


def define_kernel(kernel: Kernel, module: Module) -> None:
    builder = module.function("kernel", [pointer(I64), I64, I64, I64])
    kernel.emit(builder, KernelCall(builder), *filled_in(kernel, builder.arguments[0]))


def filled_in(kernel: Kernel, words: Any) -> tuple[Any, ...]:
    """The spec to emit from, given the pointer to the arguments."""
    return _mapped(lambda x: words[x.position] if type(x) is _Word else x, kernel.spec)


def _mapped(function: Callable[[Any], Any], item: Any) -> Any:
    """With the function applied to all in nested tuples, except for plain integers."""
    if not isinstance(item, tuple):
        return function(item)
    mapped = [each if type(each) is int else _mapped(function, each) for each in item]
    return tuple.__new__(type(item), mapped)

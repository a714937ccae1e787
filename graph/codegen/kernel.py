"""What a kernel is, and how a template turns a node into steps that run kernels.

A program is a list of steps. As many threads as its work repays run each step as

    void kernel(int64 *words, int64 thread, int64 threads, int64 shares)

and does its own share of the work, which may be none. `shares` is 1, except that `bands.py` asks
for several in a row. A barrier separates steps that depend on each other, and there is none inside
one. `words` holds the step's arguments in order: addresses and run-time integers.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch

from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import Register, pointer
from eagertrace.graph.codegen.loops.primitives import TYPES
from eagertrace.graph.ir.nodes import Node, Value


class Kernel(NamedTuple):
    """Machine code by description: `emit(builder, call, *spec)` writes its body.

    Equal kernels are compiled once, so whatever need not shape the code (row counts, outer
    strides) belongs among the arguments and not in `spec`.
    """

    emit: Callable[..., None]
    spec: tuple[Hashable, ...]

    @property
    def name(self) -> str:
        """That of the file which emits it, such as "gemm"."""
        return self.emit.__module__.rpartition(".")[2]


class KernelCall:
    """A kernel's view of its caller. `integer` and `pointer` each consume the next argument."""

    def __init__(self, builder: Builder) -> None:
        self._words, self.thread, self.threads, self._shares = builder.arguments
        self._count = 0

    def integer(self) -> Any:
        """The next argument, an int64."""
        self._count += 1
        return self._words[self._count - 1]

    def pointer(self, dtype: torch.dtype) -> Any:
        """The next argument, an `Operand`, as the address of its first element."""
        self._count += 1
        return self._words.to(pointer(pointer(TYPES[dtype])))[self._count - 1]

    def remaining(self) -> Register:
        """The address of the other arguments. They are this thread's own copy."""
        return self._words + self._count

    def share(self, count: Any) -> tuple[Any, Any]:
        """The start and stop of this thread's part of `range(count)`."""
        following = self.thread + self._shares
        return self.thread * count // self.threads, following * count // self.threads


@dataclass(frozen=True, eq=False)
class Operand:
    """A strided window on memory whose address is known only when the program runs."""

    memory: Any
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def shifted(self, steps: int) -> Operand:
        return replace(self, offset=self.offset + steps)


class Store(Protocol):
    def __call__(self, vector: Any, row: Any, column: Any, mask: Any = None) -> None:
        """Finish and write the lanes that start at `column`. Masked-off lanes touch no memory."""


class Epilogue(Protocol):
    """The pointwise work fused after a template. It is hashable, and goes in the kernel's spec."""

    @property
    def cost(self) -> int:
        """Roughly how many instructions each use of the `Store` emits."""

    def __hash__(self) -> int: ...

    def bind(self, builder: Builder, call: KernelCall) -> Store:
        """Consume the `Result.arguments`, once, at the top of the kernel."""


class Result(NamedTuple):
    """Where a template's output goes, seen as rows whose columns are adjacent in memory."""

    epilogue: Epilogue
    arguments: tuple[Operand | int, ...]
    operand: Operand
    """The destination itself, for partial sums. The epilogue never reads it."""


class Reach(NamedTuple):
    """Which lines of its first argument each part of a step reads, image after image."""

    line: int  # Elements.
    lines: int  # In an image.
    parts: int  # For an image.
    stride: int
    padding: int  # The first part starts so many lines before the image.
    extent: int  # Lines for a part. Some of them lie on the image.


class Banding(NamedTuple):
    """How to cut a step into bands, if it writes only through its epilogue.

    With `parts` threads, each would make one part of the result, in order.
    """

    parts: int
    part: int | None  # Elements of the result in each but the last. None if they lie scattered.
    reach: Reach | None


class Planner(Protocol):
    """What a template may ask of the program being built. `RegionBuilder` is the only one.

    An `order` lists dimensions from outermost to innermost: (0, 2, 3, 1) is channels-last.
    """

    def read(self, value: Value) -> Operand:
        """The value in memory, with whatever strides it has there. Halves are copied to float32."""

    def read_stored(self, value: Value, is_dense: bool = False) -> Operand:
        """Like `read` or `read_dense`, for a kernel that widens halves as it loads them."""

    def read_dense(self, value: Value, order: Sequence[int] | None = None) -> Operand:
        """The value without gaps in `order` (row-major by default), copied only if need be."""

    def derive(self, fn: Callable[..., torch.Tensor], *weights: Value, **options: Any) -> Operand:
        """`fn(*weights, **options)` of constants. It is kept if they are cheap to check."""

    def scratch(self, dtype: torch.dtype, count: int, per_thread: bool = False) -> Operand:
        """Uninitialised elements, aligned to 64 bytes, that last as long as steps name them."""

    def write(self, value: Value, order: Sequence[int] | None = None) -> Operand:
        """Dense memory in `order` that the template's steps will fill with `value`.

        For halves it is float32, and is rounded afterwards.
        """

    def result(
        self, value: Value, order: Sequence[int] | None = None, bias: Value | None = None
    ) -> Result:
        """Like `write`, through an epilogue that adds `bias` and does the work fused after it.

        The last dimension in `order` gives the columns, and the others, flattened, the rows.
        `bias` has one element to a column, or broadcasts to `value`.
        """

    def step(
        self,
        kernel: Kernel,
        arguments: Sequence[Operand | int],
        work: int,
        banding: Banding | None = None,
        is_replicated: bool = False,
    ) -> None:
        """Run `kernel` next. `work` counts vector instructions; a small step gets one thread.

        Each thread does all of a replicated step, which may write only `per_thread` scratch.
        """


class Template(NamedTuple):
    declines: Callable[[Node], str | None]
    """Why the node is better left to torch, if it is."""

    lower: Callable[[Node, Planner], None]


TEMPLATES: dict[Any, Template] = {}


def template(
    *ops: Any, declines: Callable[[Node], str | None] = lambda node: None
) -> Callable[[Callable[[Node, Planner], None]], Callable[[Node, Planner], None]]:
    """Register the function that turns nodes of these ops into steps."""

    def register(lower: Callable[[Node, Planner], None]) -> Callable[[Node, Planner], None]:
        TEMPLATES.update(dict.fromkeys(ops, Template(declines, lower)))
        return lower

    return register

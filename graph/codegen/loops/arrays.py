"""The tensors that formulas compute with. Views cost nothing, and operators add statements."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from eagertrace.graph.codegen.kernel import Operand
from eagertrace.graph.codegen.loops.primitives import widened
from eagertrace.graph.codegen.loops.statements import Buffer, Unsupported
from eagertrace.graph.ir.memory import dense_strides
from eagertrace.ops.variables.expressions import Expr, Undecided, hint, is_one, same

Dims = int | Sequence[int] | None


def _operator(primitive: str, swapped: bool = False) -> Callable[[Array, Any], Array]:
    def apply(self: Array, other: Any) -> Array:
        return self.writer.apply(primitive, *((other, self) if swapped else (self, other)))

    return apply


class Array:
    """A strided window on a buffer."""

    __slots__ = ("memory", "offset", "shape", "strides", "writer")

    def __init__(
        self,
        writer: Any,  # The `StatementWriter` that its operators add to.
        memory: Buffer,
        shape: Sequence[int],
        strides: Sequence[int],
        offset: int = 0,
    ) -> None:
        # Loops are ordered, and empty pieces dropped, by the recorded call's sizes.
        for size in shape:
            if type(size) is not int and isinstance(size, Expr) and (size.hint < 2 or size < 1):
                raise Unsupported("it works on a length that varies, and was 0 or 1")
        self.writer, self.memory, self.offset = writer, memory, offset
        self.shape, self.strides = tuple(shape), tuple(strides)

    @property
    def dtype(self) -> torch.dtype:
        """What it computes in."""
        return widened(self.memory.dtype)

    @property
    def stored(self) -> torch.dtype:
        return self.memory.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def operand(self) -> Operand:
        return Operand(self.memory, self.stored, self.shape, self.strides, self.offset)

    @property
    def is_spread(self) -> bool:
        """Whether it is broadcast, or else has no memory, and so has no layout to speak of."""
        return not self.memory.is_memory or any(
            not is_one(size) and same(stride, 0) for size, stride in zip(self.shape, self.strides)
        )

    @property
    def order(self) -> list[int]:
        """Dimensions from the outermost in memory to the innermost. Those of size 1 stay put."""
        order = list(range(self.ndim))
        shape, strides = hint(self.shape), hint(self.strides)
        placed = [dim for dim in order if shape[dim] > 1 and strides[dim]]
        for slot, dim in zip(placed, sorted(placed, key=lambda dim: -strides[dim])):
            order[slot] = dim
        return order

    def has_strides(self, strides: Sequence[int]) -> bool:
        return all(is_one(n) or same(a, b) for n, a, b in zip(self.shape, self.strides, strides))

    def window(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Array:
        return Array(self.writer, self.memory, shape, strides, self.offset + offset)

    def expand(self, shape: Sequence[int]) -> Array:
        if same(self.shape, shape):
            return self
        added = len(shape) - self.ndim
        if added < 0 or any(
            not is_one(size) and size != to for size, to in zip(self.shape, shape[added:])
        ):
            raise ValueError(f"{self.shape} does not broadcast to {tuple(shape)}")
        kept = [0 if is_one(size) else stride for size, stride in zip(self.shape, self.strides)]
        return self.window(shape, [0] * added + kept)

    def permute(self, dims: Sequence[int]) -> Array:
        return self.window([self.shape[dim] for dim in dims], [self.strides[dim] for dim in dims])

    def unsqueeze(self, dim: int) -> Array:
        dim %= self.ndim + 1
        shape, strides = list(self.shape), list(self.strides)
        shape.insert(dim, 1)
        strides.insert(dim, 0)
        return self.window(shape, strides)

    def narrow(self, dim: int, start: int, length: int) -> Array:
        shape = list(self.shape)
        if not 0 <= start < start + length <= shape[dim]:
            raise ValueError(f"{length} elements from {start} do not lie within {shape[dim]}")
        shape[dim] = length
        return self.window(shape, self.strides, start * self.strides[dim])

    def reshape(self, shape: Sequence[int]) -> Array:
        shape = [self.count // -math.prod(shape) if same(size, -1) else size for size in shape]
        if math.prod(shape) != self.count:
            raise ValueError(f"{self.shape} cannot be reshaped to {shape}")
        strides = dense_strides(shape, range(len(shape)))
        found = self.seen_as(dense_strides(self.shape, range(self.ndim)), shape, strides, 0)
        if found is None:
            found = self.writer.copy(self, range(self.ndim)).window(shape, strides)
        return found

    def seen_as(
        self, layout: Sequence[int], shape: Sequence[int], strides: Sequence[int], offset: int
    ) -> Array | None:
        """The view that the arguments would describe if this array had the dense `layout`.

        None if that view's elements do not lie at regular strides in the real layout.
        """
        if self.has_strides(layout):
            return self.window(shape, strides, offset)
        try:
            return self._translated(layout, shape, strides, offset)
        except Undecided:
            return None

    def _translated(
        self, layout: Sequence[int], shape: Sequence[int], strides: Sequence[int], offset: int
    ) -> Array | None:
        blocks: list[list[int]] = []  # Runs of dimensions that are adjacent in both layouts.
        for assumed, real, size in sorted(zip(layout, self.strides, self.shape), key=hint):
            if not is_one(size) and blocks and same(blocks[-1][1] * blocks[-1][2], real):
                blocks[-1][2] *= size
            elif not is_one(size):
                blocks.append([assumed, real, size])
        reached = [offset // assumed % size for assumed, _, size in blocks]
        start = sum(index * real for index, (_, real, _) in zip(reached, blocks))
        found = []
        for length, stride in zip(shape, strides):
            found.append(0)
            for i, (assumed, real, size) in enumerate(() if is_one(length) else blocks):
                step = stride // assumed % size
                found[-1] += step * real
                reached[i] += step * (length - 1)
        fits = all(index < size for index, (_, _, size) in zip(reached, blocks))
        return self.window(shape, found, start) if fits else None

    def to(self, dtype: torch.dtype) -> Array:
        return self if dtype is self.stored else self.writer.compute("cast", dtype, self)

    def computed_in(self, dtype: torch.dtype) -> Array:
        """Like `to`, except that halves may stay where they are."""
        return self if dtype is self.dtype else self.to(dtype)

    def _dims(self, dims: Dims) -> set[int]:
        listed = [dims] if isinstance(dims, int) else dims or range(self.ndim)
        return {dim % self.ndim for dim in listed if self.ndim}

    def size(self, dims: Dims = None) -> int:
        """How many elements a reduction along `dims` combines."""
        return math.prod(self.shape[dim] for dim in self._dims(dims))

    def sum(self, dims: Dims = None, dtype: torch.dtype | None = None) -> Array:
        """A wider `dtype` is taken on as the terms are added, with no copy."""
        if is_one(self.size(dims)):
            return self.to(dtype or self.dtype) + 0  # A sum starts from zero, so is never -0.0.
        return self.writer.reduce("sum", self, self._dims(dims), dtype)

    def mean(self, dims: Dims = None, dtype: torch.dtype | None = None) -> Array:
        return self.sum(dims, dtype) / self.size(dims)

    def amax(self, dims: Dims = None) -> Array:
        return self.writer.reduce("amax", self, self._dims(dims))

    def amin(self, dims: Dims = None) -> Array:
        return self.writer.reduce("amin", self, self._dims(dims))

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise Unsupported("its formula branches on a value")

    def __neg__(self) -> Array:
        return self.writer.apply("neg", self)

    def __invert__(self) -> Array:
        return self.writer.apply("invert", self)

"""The `Math` that formulas are given. It writes down a statement for each primitive."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from eagertrace.graph.codegen.loops.arrays import Array
from eagertrace.graph.codegen.loops.ordered import scan, scatter
from eagertrace.graph.codegen.loops.primitives import BY_LANE, HALVES, PRIMITIVES, TYPES, cost
from eagertrace.graph.codegen.loops.statements import (
    ERRORS,
    Access,
    Buffer,
    KernelSteps,
    Statement,
    Storage,
    Unsupported,
    access,
)
from eagertrace.graph.codegen.loops.visits import Visits, broadcast_shape
from eagertrace.graph.ir.memory import dense_strides
from eagertrace.ops.variables.expressions import Expr, hint, is_one, typical, varies

_MOST_BY_LANE = 256  # Elements. On more, torch's vectorised functions beat the C library's.
_MOST_TERMS = 24  # In an expression of numbers that every kernel which needs it recomputes.
_SMALL_REDUCTION = 1 << 15  # Elements. One thread does as well as several.
_COMPARISONS = ("lt", "le", "eq", "ne")
_KINDS = ("bool", "int", "float")


def kind(item: Any) -> int:
    """0 for bools, 1 for integers and 2 for floats; of a dtype or of a Python number."""
    if isinstance(item, torch.dtype):
        return 2 if item.is_floating_point else int(item is not torch.bool)
    item = hint(item)
    if not isinstance(item, int | float):
        raise Unsupported(f"an operand is a {type(item).__name__}")
    return 2 if isinstance(item, float) else int(not isinstance(item, bool))


def _primitive(name: str) -> Callable[..., Array]:
    return lambda self, *operands: self.apply(name, *operands)


class StatementWriter:
    def __init__(self, matmul: Callable[[Array, Array], Array]) -> None:
        self.matmul = matmul
        self.statements: list[Statement | KernelSteps] = []
        self.dtype, self.shape = torch.float32, tuple[int, ...]()
        self.stored = torch.float32  # Unlike `dtype`, this may be a half.
        self.working = torch.float32  # What numbers become when no array decides it.
        self.node: Any = None  # The node whose statements are being written.
        self._visits = Visits()

    abs, sqrt, exp, expm1, log, log1p = map(
        _primitive, ("abs", "sqrt", "exp", "expm1", "log", "log1p")
    )
    tanh, erf, sin, cos = map(_primitive, ("tanh", "erf", "sin", "cos"))
    floor, ceil, trunc, round = map(_primitive, ("floor", "ceil", "trunc", "round"))
    maximum, minimum = map(_primitive, ("maximum", "minimum"))

    def fma(self, a: Any, b: Any, c: Any) -> Array:
        a, b, c = self._promoted((a, b, c))
        return self.apply("fma", a, b, c) if a.dtype.is_floating_point else a * b + c

    def sigmoid(self, x: Array) -> Array:
        return 1 / (1 + self.exp(-x))

    def library(self, name: str, *operands: Any) -> Array:
        return self.apply(name, *operands)

    def where(self, condition: Any, then: Any, otherwise: Any) -> Any:
        if not isinstance(condition, Array):
            return then if condition else otherwise
        then, otherwise = self._promoted((then, otherwise))
        return self.compute("where", then.dtype, condition.to(torch.bool), then, otherwise)

    def apply(self, primitive: str, *operands: Any) -> Array:
        arrays = self._promoted(operands)
        dtype = arrays[0].dtype
        if _KINDS[kind(dtype)] not in PRIMITIVES[primitive].kinds:
            raise Unsupported(f"there is no {primitive} for {dtype}")
        result = self.compute(
            primitive, torch.bool if primitive in _COMPARISONS else dtype, *arrays
        )
        if cost(primitive, dtype) >= BY_LANE and typical(result.count) > _MOST_BY_LANE:
            raise Unsupported(f"torch's {primitive} is faster at this size")
        return result

    def _promoted(self, operands: Sequence[Any]) -> list[Array]:
        dtypes = {operand.dtype for operand in operands if isinstance(operand, Array)}
        kinds = [kind(operand) for operand in operands if not isinstance(operand, Array)]
        if len(dtypes) == 1 and not kinds:
            return list(operands)
        dtype = functools.reduce(torch.promote_types, dtypes) if dtypes else self.working
        needed = max(kinds, default=0)
        if needed > kind(dtype):
            dtype = self.working if kind(self.working) or needed == 2 else torch.int64
            if needed > kind(dtype):
                raise Unsupported(f"a float meets {dtype}")
        return [
            x.computed_in(dtype) if isinstance(x, Array) else self.full((), x, dtype)
            for x in operands
        ]

    def compute(self, primitive: str, dtype: torch.dtype, *operands: Array) -> Array:
        """Broadcast the operands, which have the dtypes that the primitive takes."""
        buffers = tuple([operand.memory for operand in operands])
        if {buffer.place for buffer in buffers} == {Storage.NUMBER}:
            terms = 1 + sum(buffer.terms for buffer in buffers)
            if terms <= _MOST_TERMS:
                shape = broadcast_shape([operand.shape for operand in operands])
                number = Buffer(Storage.NUMBER, dtype, formula=(primitive, buffers), terms=terms)
                return Array(self, number, shape, (0,) * len(shape))
        visit = self._visits.of(operands, is_row_major=primitive == "take")
        result = self._new_buffer(dtype, visit.total)
        offsets = [operand.offset for operand in operands]
        sources = tuple(map(Access, buffers, offsets, visit.source_axes))
        target = Access(result, 0, visit.target_axes)
        self.statements.append(Statement(primitive, target, sources, visit.total, node=self.node))
        return Array(self, result, visit.shape, visit.strides)

    def _add(
        self,
        primitive: str,
        target: Array | None,
        operands: Sequence[Array],
        order: Sequence[int],
        depth: int = 1,
        inner: int = 1,
    ) -> None:
        sources = tuple(access(operand, order) for operand in operands)
        written = None if target is None else access(target, order)
        total = operands[0].count
        self.statements.append(
            Statement(primitive, written, sources, total, depth, inner, self.node)
        )

    def allocate(self, dtype: torch.dtype, shape: Sequence[int], order: Sequence[int]) -> Array:
        buffer = self._new_buffer(dtype, math.prod(shape))
        return Array(self, buffer, shape, dense_strides(shape, order))

    def _new_buffer(self, dtype: torch.dtype, count: int) -> Buffer:
        if dtype not in TYPES:
            raise Unsupported(f"it computes in {dtype}")
        return Buffer(Storage.ARENA, dtype, count, age=len(self.statements))

    def empty(self, shape: Sequence[int], like: Array | None = None) -> Array:
        if like is None:
            return self.allocate(self.dtype, shape, range(len(shape)))
        return self.allocate(like.stored, shape, like.order)

    def full(self, shape: Sequence[int], number: Any, dtype: torch.dtype | None = None) -> Array:
        dtype = dtype or self.dtype
        if isinstance(number, Array):
            return number.to(dtype).expand(shape)
        if dtype in HALVES:
            return self.full(shape, number, torch.float32).to(dtype)
        if isinstance(number, Expr):
            number = number.scope.calculate((bool, int, float)[kind(dtype)], number)
            return Array(
                self, Buffer(Storage.NUMBER, dtype, number=number), shape, (0,) * len(shape)
            )
        if kind(number) < 2 and kind(dtype) == 1:
            limits = torch.iinfo(dtype)
            if not limits.min <= number <= limits.max:
                raise Unsupported(f"{number} does not fit {dtype}")
        number = (lambda x: int(bool(x)), int, float)[kind(dtype)](number)
        return Array(self, Buffer(Storage.NUMBER, dtype, number=number), shape, (0,) * len(shape))

    def positions(self, shape: Sequence[int], dim: int) -> Array:
        sizes = [size if each == dim % len(shape) else 1 for each, size in enumerate(shape)]
        return Array(self, Buffer(Storage.INDEX, torch.int64), sizes, (1,) * len(shape))

    def copy(self, x: Array, order: Sequence[int] | None = None) -> Array:
        result = self.allocate(x.stored, x.shape, x.order if order is None else order)
        self.write(result, x)
        return result

    def write(self, target: Array, x: Any) -> None:
        x = self.full(target.shape, x, target.stored)
        order = target.order
        # Gathering is kinder to the cache than scattering, unless it leaves the vectors empty.
        innermost = next(
            (size for dim in order[::-1] if (size := typical(target.shape[dim])) > 1), 1
        )
        self._add("copy", target, [x], x.order if innermost < 8 and not x.is_spread else order)

    def cat(self, pieces: Sequence[Array], dim: int) -> Array:
        pieces = [piece for piece in pieces if piece is not None and hint(piece.count)]
        dim %= pieces[0].ndim
        shape = list(pieces[0].shape)
        shape[dim] = sum(piece.shape[dim] for piece in pieces)
        widest = max(pieces, key=lambda piece: (not piece.is_spread, typical(piece.shape[dim])))
        order = widest.order
        stretch = widest.shape[dim] * dense_strides(shape, order)[dim]
        if (
            typical(stretch) < 4 and typical(widest.count) >= 16
        ):  # Thin pieces would interleave lane by lane.
            order = [dim, *(other for other in order if other != dim)]
        result, start = self.allocate(self.stored, shape, order), 0
        for piece in pieces:
            self.write(result.narrow(dim, start, piece.shape[dim]), piece)
            start += piece.shape[dim]
        return result

    def require(self, condition: Array, error: type[Exception]) -> None:
        code = self.full(condition.shape, 1 << list(ERRORS).index(error), torch.int64)
        self._add("require", None, [condition, code], condition.order)

    def fence(self) -> None:
        self.statements.append(KernelSteps())

    def take(self, x: Array, indices: Mapping[int, Array]) -> Array:
        x = x if x.memory.is_memory else self.copy(x)
        return self.compute("take", x.stored, *self._located(x, indices))

    def put(self, target: Array, indices: Mapping[int, Array], x: Array, *, add: bool) -> None:
        table, offsets = self._located(target, indices)
        shape = broadcast_shape([table.shape, offsets.shape])
        self.statements.append(scatter(table, offsets, self.full(shape, x, target.stored), add))

    def _located(self, x: Array, indices: Mapping[int, Array]) -> tuple[Array, Array]:
        """`x` with the indexed dimensions cut to their start, and the checked offsets from it."""
        table, offsets = x, []
        for dim, index in indices.items():
            index = index.to(torch.int64)
            is_inside = (index >= 0) & (index < x.shape[dim])
            self.require(is_inside, IndexError)
            offsets.append(self.where(is_inside, index, 0) * x.strides[dim])
            table = table.narrow(dim, 0, 1)
        return table, functools.reduce(Array.__add__, offsets)

    def cumsum(self, x: Array, dim: int) -> Array:
        x = self.dense(x.to(x.dtype), x.order)
        result = self.empty(x.shape, like=x)
        self.statements.append(scan(x, result, dim))
        return result

    def dense(self, x: Array, order: Sequence[int]) -> Array:
        is_dense = x.memory.is_memory and x.has_strides(dense_strides(x.shape, order))
        return x if is_dense else self.copy(x, order)

    def reduce(
        self, primitive: str, x: Array, dims: set[int], dtype: torch.dtype | None = None
    ) -> Array:
        order = [dim for dim in x.order if not is_one(x.shape[dim])]
        reduced = [dim for dim in order if dim in dims]
        if not reduced:
            return x.to(dtype or x.dtype)
        inside = order[order.index(reduced[-1]) + 1 :]
        outside = [dim for dim in order if dim not in dims and dim not in inside]
        depth, inner = (math.prod(x.shape[dim] for dim in part) for part in (reduced, inside))
        shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
        if split := _split(x, reduced, depth, inner):
            dim, block = split
            if rest := x.shape[dim] % block:
                whole = x.shape[dim] - rest
                parts = x.narrow(dim, 0, whole), x.narrow(dim, whole, rest)
                combine = {"sum": "add", "amax": "maximum", "amin": "minimum"}[primitive]
                return self.apply(combine, *(self.reduce(primitive, p, dims, dtype) for p in parts))
            sizes, strides = list(x.shape), list(x.strides)
            sizes[dim : dim + 1] = sizes[dim] // block, block
            strides[dim : dim + 1] = strides[dim] * block, strides[dim]
            first = {each + (each >= dim) for each in reduced[reduced.index(dim) :]}
            partial = self.reduce(primitive, x.window(sizes, strides), first, dtype)
            second = {dim, *(each + (each > dim) for each in reduced)}
            return self.reduce(primitive, partial, second).reshape(shape)
        result = self.allocate(dtype or x.dtype, shape, outside + inside)
        self._add(primitive, result.expand(x.shape), [x], outside + reduced + inside, depth, inner)
        return result


def _split(x: Array, reduced: list[int], depth: int, inner: int) -> tuple[int, int] | None:
    """Where to cut a long reduction into blocks, for threads to share and caches to hold.

    The answer does not depend on the number of threads, so neither does the rounding.
    """
    if varies([x.shape[dim] for dim in reduced]):
        return None
    count, inner = typical(x.count), typical(inner)
    is_narrow = count // depth < (8 if inner == 1 else 1024)
    longest = 4096 if inner == 1 else 64
    if count <= _SMALL_REDUCTION or depth <= longest * (4 if is_narrow or inner > 1 else 16):
        return None
    within = 1
    for dim in reversed(reduced):
        size = x.shape[dim]
        if within * size > longest:
            most = longest // within
            return dim, next((n for n in range(most, most // 4, -1) if size % n == 0), most)
        within *= size
    return None

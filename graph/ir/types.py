"""The types of values."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from eagertrace.ops.variables.expressions import Expr, hint, same


@dataclass(frozen=True, slots=True, eq=False)
class TensorType:
    """What is known of a value. A shape of None is an unknown rank, and () a scalar.

    In a recorded graph, sizes, strides and the offset may be expressions.
    """

    dtype: torch.dtype | None = None
    shape: tuple[int | None, ...] | None = None
    strides: tuple[int, ...] | None = None
    device: torch.device | None = None
    offset: int = 0  # Of the first element, in elements, from the first of the value's `root`.
    names: tuple[str | None, ...] = ()  # Of the sizes that are None, if they have any: "batch".

    @staticmethod
    def of(tensor: Tensor, offset: int = 0) -> TensorType:
        """Strides are known only for tensors whose memory holds their values as they read."""
        if tensor.is_nested:
            return TensorType(tensor.dtype, device=tensor.device)
        strides = tensor.stride() if reads_as_stored(tensor) else None
        return TensorType(tensor.dtype, tuple(tensor.shape), strides, tensor.device, offset)

    @staticmethod
    def contiguous(dtype: torch.dtype, shape: Sequence[int], device: Any) -> TensorType:
        strides = (math.prod(max(n, 1) for n in shape[dim + 1 :]) for dim in range(len(shape)))
        return TensorType(dtype, tuple(shape), tuple(strides), device)

    @staticmethod
    def named(dtype: Any, sizes: Sequence[int | str | None], device: Any) -> TensorType:
        """The reverse of `sizes`."""
        shape = tuple(size if isinstance(size, int) else None for size in sizes)
        names = tuple(size if isinstance(size, str) else None for size in sizes)
        return TensorType(dtype, shape, device=device, names=names if any(names) else ())

    @property
    def sizes(self) -> list[int | str | None]:
        """The shape, with its name for each size that has one."""
        pairs = itertools.zip_longest(self.shape or (), self.names)
        return [name if size is None else size for size, name in pairs]

    @property
    def has_layout(self) -> bool:
        """Whether it is plain memory whose sizes and strides are known, if only as expressions."""
        return self.strides is not None

    @property
    def is_dense(self) -> bool:
        """Whether its elements lie without gaps or overlap, in any order of dimensions."""
        assert self.shape is not None and self.strides is not None
        span: Any = 1
        for _, stride, size in sorted(
            zip(hint(self.strides), self.strides, self.shape), key=_first
        ):
            if size != 1 and size != 0:
                if not same(stride, span):
                    return False
                span *= size
        return True

    @property
    def numbers(self) -> tuple[Any, ...]:
        return (*(self.shape or ()), *(self.strides or ()), self.offset)

    @property
    def varies(self) -> bool:
        return self.strides is not None and not _PLAIN.issuperset(map(type, self.numbers))

    def mapped(self, function: Callable[[Any], Any]) -> TensorType:
        """With a function applied to each size and stride, and to the offset."""
        if self.shape is None or self.strides is None or not self.varies:
            return self
        shape, strides = tuple(map(function, self.shape)), tuple(map(function, self.strides))
        return TensorType(self.dtype, shape, strides, self.device, function(self.offset))

    def __eq__(self, other: object) -> bool:
        """Expressions count as equal only if they are written alike."""
        return isinstance(other, TensorType) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[Any, ...]:
        numbers = [(id(each),) if isinstance(each, Expr) else each for each in self.numbers]
        return self.dtype, self.device, self.names, self.shape is None, self.has_layout, *numbers

    def looks_like(self, other: TensorType) -> bool:
        """Whether both are fully known and equal, but for the offset."""
        is_alike = self.has_layout and (self.dtype, self.device) == (other.dtype, other.device)
        return is_alike and same((self.shape, self.strides), (other.shape, other.strides))

    def __str__(self) -> str:
        dtype = str(self.dtype or "?").removeprefix("torch.")
        for long, short in (("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c")):
            dtype = dtype.replace(long, short)
        if self.shape is None:
            return "size" if self is SIZE else f"{dtype}[...]"
        return f"{dtype}[{', '.join('?' if size is None else str(size) for size in self.sizes)}]"


def reads_as_stored(tensor: Tensor) -> bool:
    """Whether it is strided memory that holds its values as they read."""
    is_lazy = tensor.is_neg() or tensor.is_conj()
    is_strided = tensor.layout is torch.strided and not tensor.is_nested
    return is_strided and not is_lazy and not tensor.is_quantized


_first = operator.itemgetter(0)
_PLAIN = frozenset({int, type(None)})  # Any other size is an expression.
# The type of a Python number that is an input, such as a learning rate.
NUMBER = TensorType()
# The type of a named size, and of a Python number that was worked out from some: see ops/sizes.py.
SIZE = TensorType()

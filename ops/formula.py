"""What an op's formula is written against. The native back end fills it in.

A formula takes a `Math` and then the op's arguments, each tensor as an `Array`, and returns the
op's results, or NotImplemented to leave the call to torch. Results are cast and broadcast to the
types that the op gave, and may keep dimensions of size 1 that it drops.

A pointwise op's operands arrive in the dtype that it computes in, except that bools stay bools.
So its formula reads as one on scalars. A creation op's tensors arrive as None.

To a formula, bfloat16 and float16 tensors are float32. Only what it returns or writes is rounded
to them, and an array's `stored` tells the dtype of its memory.

Each operator rounds by itself. Where torch's kernel for the op rounds once, say `math.fma`.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, Protocol

import torch

# A tensor, not yet computed. It takes Python's arithmetic, comparison and bitwise operators, also
# with numbers, and broadcasts. It has torch's shape, ndim, dtype, to, reshape, expand, permute,
# unsqueeze and narrow; and sum, mean, amax and amin, which keep the dimensions that they reduce.
Array = Any

_LONGEST_STEP = 64  # No vector loop of torch's takes more elements at a time.


class Math(Protocol):
    # Of the op's first result, or of the tensor that it writes to.
    dtype: torch.dtype
    shape: tuple[int, ...]

    def where(self, condition: Array, then: Array, otherwise: Array) -> Array: ...
    def abs(self, x: Array) -> Array: ...
    def sqrt(self, x: Array) -> Array: ...
    def exp(self, x: Array) -> Array: ...
    def expm1(self, x: Array) -> Array: ...
    def log(self, x: Array) -> Array: ...
    def log1p(self, x: Array) -> Array: ...
    def tanh(self, x: Array) -> Array: ...
    def sigmoid(self, x: Array) -> Array: ...
    def erf(self, x: Array) -> Array: ...
    def sin(self, x: Array) -> Array: ...
    def cos(self, x: Array) -> Array: ...
    def floor(self, x: Array) -> Array: ...
    def ceil(self, x: Array) -> Array: ...
    def trunc(self, x: Array) -> Array: ...

    def fma(self, a: Array, b: Array, c: Array) -> Array:
        """`a * b + c`, rounded once where the processor can. Operators round one by one."""

    def round(self, x: Array) -> Array:
        """To the nearest integer, ties to even."""

    def maximum(self, a: Array, b: Array) -> Array:
        """NaN if either is, and `b` if they are equal."""

    def minimum(self, a: Array, b: Array) -> Array:
        """NaN if either is, and `b` if they are equal."""

    def library(self, name: str, *operands: Array) -> Array:
        """A function of the C library, such as "atan2". Large tensors then stay with torch."""

    def full(
        self, shape: Sequence[int], number: Any, dtype: torch.dtype | None = None
    ) -> Array: ...

    def positions(self, shape: Sequence[int], dim: int) -> Array:
        """Each element's index along `dim`, with size 1 in the other dimensions."""

    def cat(self, pieces: Sequence[Array], dim: int) -> Array: ...

    def take(self, x: Array, indices: Mapping[int, Array]) -> Array:
        """Look up some dimensions of `x` by indices of its rank. One out of range raises."""

    def empty(self, shape: Sequence[int], like: Array = None) -> Array:
        """Memory to `write` to, with the dtype and the order of dimensions of `like`, if any."""

    def write(self, target: Array, x: Array) -> None:
        """Store in place. Whatever reads `target` afterwards sees the new values."""

    def put(self, target: Array, indices: Mapping[int, Array], x: Array, *, add: bool) -> None:
        """The reverse of `take`: store or add in place, in the row-major order of the indices."""

    def cumsum(self, x: Array, dim: int) -> Array: ...

    def matmul(self, a: Array, b: Array) -> Array:
        """Of matrices, whose leading dimensions broadcast."""

    def fence(self) -> None:
        """Keep what follows out of earlier loops, which would each take only a piece of it."""

    def require(self, condition: Array, error: type[Exception]) -> None:
        """Raise `CheckFailed`, `IndexError` or `ValueError` unless every element is true."""


def torch_gives(math: Math, kernel: Callable[..., torch.Tensor], *numbers: float) -> float:
    """What a pointwise kernel makes of these numbers, in tensors as long as the op's result.

    At NaN and at a tie of zeros, some of torch's vector loops answer otherwise than their scalar
    loops, which take short tensors. Which are short depends on the op and the processor.
    """
    length = min(prod(math.shape), _LONGEST_STEP)
    return _first_result(kernel, math.dtype, length, *map(repr, numbers))


@functools.cache
def _first_result(kernel: Any, dtype: torch.dtype, length: int, *numbers: str) -> float:
    """The numbers come as text, since 0.0 and -0.0 are one key."""
    tensors = (torch.full([length], float(x), dtype=dtype, device="cpu") for x in numbers)
    return kernel(*tensors)[0].item()


def larger(math: Math, a: Array, b: Array) -> Array:
    """The maximum, and of two zeros the one that torch picks."""
    return math.maximum(b, a) if _keeps_first_zero(math, torch.maximum) else math.maximum(a, b)


def smaller(math: Math, a: Array, b: Array) -> Array:
    """The minimum, and of two zeros the one that torch picks."""
    return math.minimum(b, a) if _keeps_first_zero(math, torch.minimum) else math.minimum(a, b)


def _keeps_first_zero(math: Math, kernel: Any) -> bool:
    return math.dtype.is_floating_point and repr(torch_gives(math, kernel, -0.0, 0.0)) == "-0.0"


def clip(math: Math, x: Array, low: Any, high: Any) -> Array:
    """Limit to a range, keeping NaN and the sign of a zero. A bound may be None."""
    if low is not None:
        is_plain = isinstance(low, int | float) and low == low
        x = math.where(x < low, low, x) if is_plain else larger(math, x, low)
    if high is not None:
        is_plain = isinstance(high, int | float) and high == high
        if is_plain and x.dtype.is_floating_point:
            high = math.full((), high, x.dtype)  # One number used twice makes it one instruction.
        x = math.where(x > high, high, x) if is_plain else smaller(math, x, high)
    return x


def centre(math: Math, x: Array, dims: Any) -> Array:
    """The mean in float64. Of equal elements it is exactly that element, however large.

    Torch gets that from Welford's method. A plain mean is an ULP off, which a norm then magnifies.
    """
    if x.dtype is not torch.float64:
        return x.mean(dims, torch.float64)
    largest = torch.finfo(x.dtype).max
    rough = clip(math, (x * (1 / x.size(dims))).sum(dims), -largest, largest)
    return rough + (x - rough).mean(dims)


def along(vector: Array, dim: int, rank: int) -> Array:
    """Shape a vector so that it broadcasts along one dimension."""
    return vector.reshape([-1 if each == dim % rank else 1 for each in range(rank)])

"""What an op's ONNX form is written against. The exporter fills it in.

A form takes an `Onnx` and then the op's arguments, each tensor and each named size as a `Wire`. It
returns the op's results, or NotImplemented if ONNX cannot say that call. Results are cast to the
dtypes that the op gave. An op that only writes, such as `copy_`, returns what it stores.

A form need not mind which dtypes an operator takes: its inputs are widened to one that it does.
Arithmetic on halves gives float32, so they are rounded once, when the op ends.

A pointwise op's operands arrive in the dtype that it computes in. Where it has no form that fits,
it is exported by its formula, and an in-place op by its out-of-place twin. An op that works along
a `dim` of a scalar is given a vector of one element.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from eagertrace.ops.formula import Math

OPSET = 22  # The first in which `ceil_mode` counts windows as torch does.
END = 2**63 - 1  # A slice bound beyond any size.

# An ONNX value. It takes Python's arithmetic, comparison and bitwise operators, but `/` on integers
# rounds towards zero. It has a dtype, ndim, and a shape with None for each size that varies; and
# torch's to, unsqueeze, squeeze, permute, movedim, flatten, sum and mean.
Wire = Any
Form = Callable[..., Any]

FALLBACK_FORMS: dict[str, Form | str] = {}  # By ATen overload, as in `registry.DECLARED_FORMS`.


class Onnx(Math, Protocol):
    """Of `Math` it has the functions of scalars."""

    results: int  # How many the op gave.

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> Wire:
        """Add a node. Among the inputs a list is int64, and a number is like the wires of its type.

        `outputs=n` gives a list of results, and `dtype=` casts them.
        """

    def cast(self, x: Any, dtype: torch.dtype | None = None) -> Wire:
        """A wire, a number or a list of numbers in a dtype; by default in that of the result."""

    def constant(self, tensor: torch.Tensor, name: str) -> Wire: ...

    def known(self, x: Wire) -> torch.Tensor | None:
        """The values of a constant, such as a weight."""

    def size(self, x: Wire, dim: int) -> Any:
        """An int if the size is fixed, else a wire."""

    def sizes(self, x: Wire) -> list[Any]: ...

    def reshape(self, x: Wire, shape: Sequence[Any]) -> Wire: ...

    def expand(self, x: Wire, shape: Sequence[Any]) -> Wire: ...

    def filled(self, shape: Sequence[Any] | Wire, value: Any) -> Wire:
        """In the result's dtype."""

    def count(self, length: Any) -> Wire:
        """The int64 numbers from 0 to below `length`."""

    def fmod(self, a: Any, b: Any) -> Wire:
        """The remainder with the sign of `a`."""

    def scan(self, step: Form, first: Wire, x: Wire, dim: int) -> tuple[Wire, Wire]:
        """`state = step(state, item)` along `dim`. It gives the last state, and all of them."""

    def insist(self, condition: Wire, message: str) -> None:
        """Make a run fail, with the message in its error, unless every element is true."""


def aten_exports(overloads: str) -> Callable[[Any], Any]:
    """Give an ONNX form to ATen overloads that have no public op."""

    def declare(form: Form | str) -> Any:
        FALLBACK_FORMS.update(dict.fromkeys(overloads.split(), form))
        return form

    return declare


def listed(sizes: Any, length: int = 1) -> list[Any]:
    """Torch lets one number stand for as many as are needed."""
    items = list(sizes) if isinstance(sizes, list | tuple | range) else [sizes]
    return items * length if len(items) == 1 else items


def is_number(item: Any, number: float) -> bool:
    """Unlike `==`, this gives a plain answer for a wire too."""
    return isinstance(item, int | float) and item == number


def along(vector: Wire, dim: int, rank: int) -> Wire:
    """Shape a vector so that it broadcasts along one dimension."""
    return vector.unsqueeze(*(each for each in range(rank) if each != dim % rank))


def sliced(onnx: Onnx, x: Wire, dim: int, start: Any, end: Any, step: Any = 1) -> Wire:
    bounds = 0 if start is None else start, END if end is None else end
    return onnx("Slice", x, *([each] for each in (*bounds, dim, step)))


def batched(onnx: Onnx, operator: str, rank: int, x: Wire, *rest: Any, **attributes: Any) -> Wire:
    """An operator on images of `rank` dimensions. Torch also takes one image without a batch."""
    if x.ndim == rank + 2:
        return onnx(operator, x, *rest, **attributes)
    return onnx(operator, x.unsqueeze(0), *rest, **attributes).squeeze(0)


def dims_of(x: Wire, dims: Any) -> list[int]:
    """None or an empty list means all of them."""
    given = listed(dims) if dims is not None and x.ndim else []
    return [dim % x.ndim for dim in given] or list(range(x.ndim))


def count_along(onnx: Onnx, x: Wire, dims: Any) -> Any:
    return math.prod(onnx.size(x, dim) for dim in dims_of(x, dims))


def reduced(onnx: Onnx, operator: str, x: Wire, dims: Any = None, keepdim: bool = False) -> Wire:
    """ReduceSum and its kin, with torch's answers for NaN and for no elements."""
    dims = dims_of(x, dims)
    if operator == "Mean" and not all(x.shape[dim] for dim in dims):
        return x.sum(dims, keepdim) / count_along(onnx, x, dims)
    if not dims:
        return x
    result = onnx(f"Reduce{operator}", x, dims, keepdims=int(keepdim))
    if operator in ("Max", "Min") and x.dtype.is_floating_point:
        return onnx.where(has_any(onnx, onnx("IsNaN", x), dims, keepdim), math.nan, result)
    return result


def has_any(onnx: Onnx, flags: Wire, dims: Any = None, keepdim: bool = False) -> Wire:
    return reduced(onnx, "Max", flags.to(torch.int32), dims, keepdim) > 0

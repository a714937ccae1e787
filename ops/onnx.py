"""What an op's ONNX form is written against. The exporter fills it in.

A form takes an `Onnx` and then the op's arguments, each tensor and each named size as a `Wire`. It
returns the op's results, or NotImplemented if ONNX cannot say that call. Results are cast to the
dtypes that the op gave. An op that only writes, such as `copy_`, returns what it stores.

A pointwise op's operands arrive in the dtype that it computes in. Without a form of its own it is
exported by its formula, and an in-place op by its out-of-place twin.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from eagertrace.ops.formula import Math

OPSET = 21
END = 2**63 - 1  # A slice bound beyond any size.

# An ONNX value. It has a dtype, and takes Python's arithmetic, comparison and bitwise operators.
# An argument of the op also has ndim, and a shape with None for each size that varies.
Wire = Any
Form = Callable[..., Any]

FALLBACK_FORMS: dict[str, Form | str] = {}  # By ATen overload, as in `registry.DECLARED_FORMS`.


class Onnx(Math, Protocol):
    """Of `Math` it has the functions of scalars."""

    results: int  # How many the op gave.

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> Wire:
        """Add a node. Among the inputs a list is int64, and a number is like the first wire.

        The result is taken to be like that wire too, unless `dtype=` says otherwise. `outputs=n`
        gives a list of results.
        """

    def cast(self, x: Any, dtype: torch.dtype | None = None) -> Wire:
        """A wire, a number or a list of numbers in a dtype; by default in that of the result."""

    def size(self, x: Wire, dim: int) -> Any:
        """An int if the size is fixed, else a wire."""

    def sizes(self, x: Wire) -> list[Any]: ...

    def reshape(self, x: Wire, shape: Sequence[Any]) -> Wire: ...

    def filled(self, shape: Sequence[Any] | Wire, value: Any) -> Wire:
        """In the result's dtype."""

    def count(self, length: Any) -> Wire:
        """The int64 numbers from 0 to below `length`."""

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
    items = list(sizes) if isinstance(sizes, list | tuple) else [sizes]
    return items * length if len(items) == 1 else items


def batched(onnx: Onnx, operator: str, rank: int, x: Wire, *rest: Any, **attributes: Any) -> Wire:
    """An operator on images of `rank` dimensions. Torch also takes one image without a batch."""
    if x.ndim == rank + 2:
        return onnx(operator, x, *rest, **attributes)
    return onnx("Squeeze", onnx(operator, onnx("Unsqueeze", x, [0]), *rest, **attributes), [0])

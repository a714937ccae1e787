"""What a shape rule is, and what the rules share.

A rule takes the overload's arguments, each tensor as a `Layout`. It returns a shape, or a `View` of
its first argument, or a list of those. There None stands for a result that is missing, and a number
for one that is a size. It is asked only about a call that has succeeded, and must state all that
the op demands of sizes: native code relies on it. Comparing sizes is enough for that, since the
answer becomes a condition of the graph.

An op with no rule runs on torch's kernel, and the sizes of its results are read afterwards.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from eagertrace.ops.registry import SHAPE_RULES

Shape = tuple[Any, ...]  # Of integers and expressions.


UNKNOWN_SHAPE: Any = object()  # For a result that only another of torch's kernels ever looks at.


class Layout(Protocol):
    @property
    def dtype(self) -> Any: ...
    @property
    def device(self) -> Any: ...
    @property
    def shape(self) -> Any: ...
    @property
    def strides(self) -> Any: ...


class View(NamedTuple):
    shape: Sequence[Any]
    strides: Sequence[Any]
    offset: Any = 0  # In elements, from the first of the tensor that it is a view of.


class NoRule(Exception):
    """The rule does not cover these arguments."""


def shape_rule(overloads: str) -> Callable[[Any], Any]:
    """Declare the rule of ATen overloads, such as "cat" or "sum.dim_IntList"."""

    def declare(rule: Any) -> Any:
        SHAPE_RULES.update(dict.fromkeys(overloads.split(), rule))
        return rule

    return declare


def require(*conditions: bool) -> None:
    if not all(conditions):
        raise NoRule


def alike(*shapes: Sequence[Any]) -> Shape:
    """The shape that all of these have to be."""
    first = tuple(shapes[0])
    require(*(tuple(shape) == first for shape in shapes[1:]))
    return first


def broadcast(*shapes: Sequence[Any]) -> Shape:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                require(result[dim] == 1 or result[dim] == size)
                result[dim] = size
    return tuple(result)


def fits(x: Layout | None, shape: Sequence[Any]) -> None:
    """A tensor, if there is one, has to broadcast to the shape."""
    if x is not None:
        alike(broadcast(x.shape, shape), shape)


def have_shape(shape: Sequence[Any], *tensors: Layout | None) -> None:
    alike(shape, *(x.shape for x in tensors if x is not None))


def wrapped(dim: int, x: Layout, added: int = 0) -> int:
    return int(dim) % max(len(x.shape) + added, 1)


def replaced(items: Sequence[Any], dim: int, *new: Any) -> Shape:
    """With any number of items in the place of one."""
    return (*items[:dim], *new, *items[dim + 1 :])


def per_dimension(option: Sequence[Any], rank: int) -> list[int]:
    """A stride, a padding or the like. Kernels are compiled for its value, so it is pinned."""
    return [int(each) for each in option] * (rank if len(option) == 1 else 1)

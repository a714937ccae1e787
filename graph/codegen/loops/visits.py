"""How a pointwise statement goes through its operands, and lays out its result.

The result takes the layout of the newest operand, so that channels-last images stay so, and so that
a chain of statements visits memory in one order and can share a loop.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from eagertrace.graph.codegen.loops.arrays import Array
from eagertrace.graph.codegen.loops.statements import Axes, access, merged
from eagertrace.graph.ir.memory import dense_strides
from eagertrace.ops.variables.expressions import is_one, same


class Visit(NamedTuple):
    shape: tuple[int, ...]  # The result's.
    strides: tuple[int, ...]
    total: int
    target_axes: Axes
    source_axes: list[Axes]


class Visits:
    """Each is worked out once: the layers of a model, and the turns of a loop, have the same."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Visit] = {}

    def of(self, operands: Sequence[Array], *, is_row_major: bool) -> Visit:
        ages = [-operand.memory.age for operand in operands]
        newest_first = sorted(range(len(ages)), key=ages.__getitem__)
        layouts = [(x.shape, x.strides, x.memory.is_memory) for x in operands]
        key = is_row_major, *newest_first, *layouts
        visit = self._known.get(key)
        if visit is None:
            visit = self._known[key] = _visit(operands, () if is_row_major else newest_first)
        return visit


def _visit(operands: Sequence[Array], leaders: Sequence[int]) -> Visit:
    """The order is that of the first of the `leaders` that has a layout."""
    shape = broadcast_shape([operand.shape for operand in operands])
    expanded = [operand.expand(shape) for operand in operands]
    orders = (expanded[n].order for n in leaders if not expanded[n].is_spread)
    order = next(orders, range(len(shape)))
    strides = dense_strides(shape, order)
    target_axes = merged([(shape[dim], strides[dim]) for dim in reversed(order)])
    source_axes = [access(operand, order).axes for operand in expanded]
    return Visit(shape, strides, math.prod(shape), target_axes, source_axes)


def broadcast_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    result = max(shapes, key=len)
    for shape in shapes:
        if shape and not same(shape, result):
            padded = (1,) * (len(result) - len(shape)) + shape
            result = tuple(new if is_one(old) else old for old, new in zip(result, padded))
    return result

"""Pooling and resizing as lookups, for the calls that ONNX's own operators cannot say.

A table of positions has a row for each window. Dimensions are counted from the end, and are dealt
with one after another.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from eagertrace.ops.onnx import END, Onnx, Wire, listed, reduced

Windows = tuple[Wire, Wire]  # A table of positions, and which of them count.


def spread(table: Wire, dim: int) -> Wire:
    """So that its last dimension broadcasts along `dim`."""
    return table.unsqueeze(*range(dim + 1, 0))


def looked_up(onnx: Onnx, x: Wire, dim: int, positions: Wire) -> Wire:
    """The table's dimensions take the place of `dim`. A position outside gives the nearest edge."""
    nearest = onnx.maximum(onnx.minimum(positions, onnx.size(x, dim) - 1), 0)
    return onnx("Gather", x, nearest, axis=dim)


def in_windows(onnx: Onnx, x: Wire, dim: int, windows: Windows, filler: Any) -> Wire:
    positions, counts = windows
    return onnx.where(spread(counts, dim), looked_up(onnx, x, dim, positions), filler)


def sliding(onnx: Onnx, sizes: Sequence[Any], *geometry: Any, ceil_mode: bool) -> list[Windows]:
    """For each of the sizes, by the window's size, stride, padding and dilation."""
    found = []
    for size, window, stride, padding, dilation in zip(
        sizes, *(listed(each, len(sizes)) for each in geometry)
    ):
        room = size + 2 * padding - dilation * (window - 1) - 1
        last = room // stride
        if ceil_mode:  # No window starts in the padding at the end.
            last = onnx.minimum((room + stride - 1) // stride, (size + padding - 1) // stride)
        starts = onnx.count(last + 1) * stride - padding
        positions = starts.unsqueeze(1) + onnx.count(window) * dilation
        found.append((positions, (positions >= 0) & (positions < size)))
    return found


def adaptive(onnx: Onnx, x: Wire, wanted: Sequence[Any]) -> list[Windows]:
    found = []
    for size, count in zip(onnx.sizes(x)[-len(wanted) :], wanted):
        window = onnx.count(count).unsqueeze(1)
        start, end = window * size / count, ((window + 1) * size + count - 1) / count
        positions = start + onnx.count((size + count - 1) // count + 1)
        found.append((positions, positions < end))
    return found


def means(onnx: Onnx, x: Wire, windows: Sequence[Windows], divisor: Any = None) -> Wire:
    """By default each sum is divided by the number of its terms."""
    for dim, each in enumerate(windows, -len(windows)):
        x = in_windows(onnx, x, dim, each, 0).sum(dim)
    return x / (count_of([counts for _, counts in windows]) if divisor is None else divisor)


def count_of(tables: Sequence[Wire]) -> Any:
    """How many places count in each window."""
    dims = enumerate(tables, -len(tables))
    return math.prod(spread(counts.to(torch.int64).sum(1), dim) for dim, counts in dims)


def maxima(onnx: Onnx, x: Wire, windows: Sequence[Windows]) -> tuple[Wire, Wire]:
    """The largest value in each window, and where in its image it first occurs, or NaN last."""
    sizes = onnx.sizes(x)[-len(windows) :]
    places = onnx.reshape(onnx.count(math.prod(sizes)), sizes)
    lowest = -math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).min
    corner: Any = 0  # It is what torch gives for a dilated window that misses the image.
    for dim, (positions, counts) in enumerate(windows, -len(windows)):
        values = in_windows(onnx, x, dim, (positions, counts), lowest)
        x = reduced(onnx, "Max", values, dim)
        is_nan, candidates = values != values, looked_up(onnx, places, dim, positions)
        is_largest = (values == x.unsqueeze(dim)) & spread(counts, dim)
        last_nan = reduced(onnx, "Max", onnx.where(is_nan, candidates, -1), dim)
        places = reduced(onnx, "Min", onnx.where(is_largest, candidates, END), dim)
        places = onnx.where(last_nan < 0, places, last_nan)
        first = reduced(onnx, "Min", onnx.where(positions < 0, END, positions), 1)
        corner = corner * sizes[dim] + spread(first, dim)
    return x, onnx.where(places == END, corner, places)

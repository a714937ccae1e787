"""Passes take a graph's inputs and constants for separate memory. If it writes, that is checked."""

import bisect
import itertools
from collections.abc import Callable, Sequence

from torch import Tensor

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.memory import extent, span
from eagertrace.graph.ir.nodes import Value
from eagertrace.ops.private.torch_tensors import read_pointer

Span = tuple[int, int, bool]  # The first byte, the end, and whether the graph writes there.


def overlap_check(graph: Graph) -> Callable[[Sequence[Tensor]], bool] | None:
    """A test of whether memory that the graph writes is also another input or constant."""
    if not any(value.is_written for value in (*graph.inputs, *graph.constants)):
        return None
    inputs = [
        (n, None if v.type.varies else _bytes(v), v.is_written)
        for n, v in enumerate(graph.inputs)
        if v.type.varies or _bytes(v)
    ]
    constants = [v for v in graph.constants if isinstance(v.data, Tensor) and _bytes(v)]
    tensors = [value.data for value in constants if isinstance(value.data, Tensor)]
    known: tuple[list[int], _Spans] | None = None

    def overlaps(arguments: Sequence[Tensor]) -> bool:
        nonlocal known
        pointers = list(map(read_pointer, tensors))
        if known is None or known[0] != pointers:
            spans = [(at, at + _bytes(v), v.is_written) for at, v in zip(pointers, constants)]
            known = pointers, _Spans(spans)
        fixed = known[1]
        spans = [
            (at := read_pointer(arguments[n]), at + (size or extent(arguments[n])), writes)
            for n, size, writes in inputs
        ]
        return fixed.clash or any(map(fixed.meets, spans)) or _clash(sorted(spans))

    return overlaps


class _Spans:
    def __init__(self, spans: list[Span]) -> None:
        spans.sort()
        self.clash = _clash(spans)
        self._starts = [start for start, _, _ in spans]
        # How far the first n spans reach: all of them, and those that are written.
        self._reach = [0, *itertools.accumulate((end for _, end, _ in spans), max)]
        self._written = [0, *itertools.accumulate((end * w for _, end, w in spans), max)]

    def meets(self, other: Span) -> bool:
        start, end, writes = other
        return (self._reach if writes else self._written)[
            bisect.bisect_left(self._starts, end)
        ] > start


def _clash(ordered: list[Span]) -> bool:
    reach = written = 0
    for start, end, writes in ordered:
        if start < (reach if writes else written):
            return True
        reach, written = max(reach, end), max(written, end * writes)
    return False


def _bytes(value: Value) -> int:
    if value.type.strides is None or 0 in value.shape:
        return 0
    return span(value.shape, value.type.strides) * value.dtype.itemsize

"""Scatters and scans. They visit their positions in order, and so cannot be part of a loop."""

from __future__ import annotations

import math

import torch

from eagertrace.graph.codegen.kernel import Kernel, KernelCall
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import F64
from eagertrace.graph.codegen.loops.arrays import Array
from eagertrace.graph.codegen.loops.primitives import TYPES, widened
from eagertrace.graph.codegen.loops.statements import KernelSteps, Step, Unsupported
from eagertrace.ops.variables.expressions import is_one, same, typical

_MOST_SINGLES = 1 << 14  # Elements placed one at a time. On more, torch's threads may win.


def scatter(table: Array, offsets: Array, values: Array, add: bool) -> KernelSteps:
    """Put each value at its place in `table`, moved by its offset. The three broadcast."""
    writer, shape, order = values.writer, values.shape, range(values.ndim)
    if add and values.dtype is torch.bool:
        raise Unsupported("it adds bools")
    table, offsets = table.expand(shape), offsets.expand(shape)
    # The last dimensions form rows, if they are adjacent in the table and share their offset.
    rank, width = len(shape), 1
    while rank and (
        is_one(shape[rank - 1])
        or same((table.strides[rank - 1], offsets.strides[rank - 1]), (width, 0))
    ):
        rank -= 1
        width *= shape[rank]
    if is_one(width) and typical(values.count) > _MOST_SINGLES:
        raise Unsupported("torch is as quick to place so many single elements")
    rows = shape[:rank]
    starts = offsets.window(rows, offsets.strides[:rank])
    for dim in range(rank):
        if not same(table.strides[dim], 0) and not is_one(rows[dim]):
            starts = starts + writer.positions(rows, dim) * table.strides[dim]
    operands = table, writer.dense(starts, order[:rank]), writer.dense(values, order)
    arguments = [*(x.operand for x in operands), math.prod(rows), width]
    kernel = Kernel(_emit_scatter, (values.stored, not is_one(width), add))
    work = values.count // 4 if typical(width) >= 64 else 0
    return KernelSteps([Step(kernel, arguments, work)], {table.memory}, node=writer.node)


def _emit_scatter(
    b: Builder, call: KernelCall, dtype: torch.dtype, is_wide: bool, add: bool
) -> None:
    """Threads share the columns, so that each element still meets its values in order."""
    table, starts, values = call.pointer(dtype), call.pointer(torch.int64), call.pointer(dtype)
    rows, width = call.integer(), call.integer()
    lanes = b.target.vector_bytes // widened(dtype).itemsize if is_wide else 1
    first, last = call.share((width + (lanes - 1)) // lanes)
    with b.loop(rows) as row, b.loop(first * lanes, last * lanes, lanes) as column:
        mask = b.first_lanes(width - column, lanes) if is_wide else None
        place = table + starts[row] + column
        value = b.load(values + row * width + column, lanes, mask)
        b.store(place, b.load(place, lanes, mask) + value if add else value, mask)


def scan(x: Array, result: Array, dim: int) -> KernelSteps:
    """Running totals. The two arrays have the same dense layout."""
    length = x.shape[dim]
    width = result.strides[dim]
    arguments = [x.operand, result.operand, x.count // (length * width), length, width]
    step = Step(
        Kernel(_emit_scan, (x.dtype, not is_one(width))),
        arguments,
        4 * x.count // min(typical(width), 8),
    )
    return KernelSteps([step], {result.memory}, node=x.writer.node)


def _emit_scan(b: Builder, call: KernelCall, dtype: torch.dtype, is_wide: bool) -> None:
    source, result = call.pointer(dtype), call.pointer(dtype)
    blocks, length, width = call.integer(), call.integer(), call.integer()
    lanes = b.target.lanes(F64) if is_wide else 1
    vectors = (width + (lanes - 1)) // lanes
    wide = F64 if dtype.is_floating_point else TYPES[dtype]  # As in torch.
    with b.loop(*call.share(blocks * vectors)) as unit:
        column = unit % vectors * lanes
        mask = b.first_lanes(width - column, lanes) if is_wide else None
        total = b.variable(0, wide.vector(lanes))
        with b.loop(length) as position:
            offset = (unit // vectors * length + position) * width + column
            total.value += b.load(source + offset, lanes, mask).to(wide)
            b.store(result + offset, total.value.to(TYPES[dtype]), mask)

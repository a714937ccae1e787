"""Lay the right operand of a product out in panels: [batch, panel, depth, width].

A tile then reads it front to back. Weights are packed once, by torch, and the rest by a kernel.
"""

from __future__ import annotations

import torch

from eagertrace.graph import pages
from eagertrace.graph.codegen.cpu.axes import Axes, Axis, ceil_div, locate, unravel, volume
from eagertrace.graph.codegen.kernel import KernelCall
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import I32, I64, Index, Register


def packed_weight(
    weight: torch.Tensor, offset: int, axes: tuple[tuple[int, int], ...], batch: int, width: int
) -> torch.Tensor:
    """The panels of a weight.

    `axes` are sizes and strides in a contiguous copy: `batch` of them, the depth, then the columns.
    """
    flat = weight.contiguous().view(-1)
    *outer, (columns, stride) = axes
    whole, rest = divmod(columns, width)
    sizes = [size for size, _ in outer]
    packed = pages.zeros([*sizes[:batch], whole + bool(rest), *sizes[batch:], width], flat.dtype)
    for first, count, filled in ((0, whole, width), (whole, 1, rest)):
        if count and filled:
            layout = (*outer[:batch], (count, width * stride), *outer[batch:], (filled, stride))
            shape, strides = zip(*layout)
            source = flat[offset + first * width * stride :].as_strided(shape, strides)
            packed.narrow(batch, first, count)[..., :filled].copy_(source)
    return packed


def emit_packing(
    b: Builder,
    call: KernelCall,
    dtype: torch.dtype,
    batch: Axes,
    depth: Axes,
    columns: Axis,
    width: int,
) -> None:
    source, packed, batches = call.pointer(dtype), call.pointer(dtype), call.integer()
    *outer, inner = depth
    lanes = b.target.vector_bytes // dtype.itemsize
    panels, runs, chunks = ceil_div(columns.size, width), volume(outer), ceil_div(inner.size, lanes)
    with b.loop(*call.share(batches * (panels * runs * chunks))) as unit:
        item, panel, run, chunk = unravel(unit, [panels, runs, chunks])
        first, column = chunk * lanes, panel * width
        start = locate(item, batch).right + locate(run, outer).right + first * inner.right
        pack_block(
            b,
            source + start + column * columns.right,
            Axis(part(b, inner.size, first, lanes), right=inner.right),
            Axis(part(b, columns.size, column, width), right=columns.right),
            packed + (unit // chunks * inner.size + first) * width,
            width,
        )


def part(b: Builder, total: Index, start: Register, size: int) -> Index:
    """How much of `total` lies in the piece of `size` at `start`."""
    return size if isinstance(total, int) and total % size == 0 else b.minimum(total - start, size)


def pack_block(
    b: Builder, source: Register, depth: Axis, columns: Axis, packed: Register, width: int
) -> None:
    """Copy up to a vector's length of `depth` into a panel. Spare columns get harmless values."""
    assert source.type.pointee is not None
    lanes = b.target.lanes(source.type.pointee)
    if _is_one(depth.right) and not _is_one(columns.right):
        mask = b.first_lanes(depth.size, lanes)
        is_full = isinstance(columns.size, int) and columns.size == width
        with b.loop(0, width, lanes) as first:
            picked = [first + i for i in range(lanes)]
            picked = picked if is_full else [b.minimum(i, columns.size - 1) for i in picked]
            rows = transposed(b, [b.load(source + i * columns.right, lanes, mask) for i in picked])
            # Rows past the end land on the last one, which is written after them.
            for step in reversed(range(lanes)):
                row = step if mask is None else b.minimum(step, depth.size - 1)
                b.store(packed + row * width + first, rows[step])
        return
    with b.loop(depth.size) as line:
        for column in range(0, width, lanes):
            address = source + line * depth.right + column * columns.right
            if not _is_one(columns.right):
                is_near = isinstance(columns.right, int) and columns.right < 2**24
                address += b.iota(lanes, I32 if is_near else I64) * columns.right
            vector = b.load(address, lanes, b.first_lanes(columns.size - column, lanes))
            b.store(packed + line * width + column, vector)


def _is_one(stride: Index) -> bool:
    return isinstance(stride, int) and stride == 1


def transposed(b: Builder, vectors: list[Register]) -> list[Register]:
    """Transpose a square by swapping its off-diagonal blocks, at each size of block."""
    lanes, vectors = len(vectors), list(vectors)
    for size in (1 << power for power in range(lanes.bit_length() - 1)):
        low = [lanes + i - size if i & size else i for i in range(lanes)]
        high = [i + size for i in low]
        for row in range(lanes):
            if not row & size:
                upper, lower = vectors[row], vectors[row + size]
                vectors[row] = b.shuffle(upper, low, lower)
                vectors[row + size] = b.shuffle(upper, high, lower)
    return vectors

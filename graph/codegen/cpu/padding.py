"""Copy images into a frame of zeros, so that a product can read windows with no tests at edges."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from eagertrace.graph.codegen.cpu.axes import dense_strides, unravel
from eagertrace.graph.codegen.cpu.nodes import channels_last
from eagertrace.graph.codegen.kernel import Kernel, KernelCall, Operand, Planner
from eagertrace.graph.codegen.llvm import values
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.ir.nodes import Value

# Up to this many channels, as in a photograph, images are read plane by plane as they come.
_FEW_CHANNELS = 4


def read_padded(
    plan: Planner, images: Value, before: Sequence[int], after: Sequence[int]
) -> Operand:
    """The images, [batch, channels, ...], whose margins may be read at indices out of range."""
    sizes, channels = images.shape[2:], images.shape[1]
    is_planar = channels <= _FEW_CHANNELS
    order = None if is_planar else channels_last(images, len(sizes))
    source = plan.read_dense(images, order)
    before, after = (tuple(max(size, 0) for size in margins) for margins in (before, after))
    if not any(before + after):
        return source
    shape = (*images.shape[:2], *map(sum, zip(before, sizes, after)))
    padded = plan.scratch(images.dtype, math.prod(shape))
    pixel = 1 if is_planar else channels
    lines = math.prod(shape[:-1]) // pixel
    kernel = Kernel(_emit, (images.dtype, sizes, before, shape[2:], pixel))
    plan.step(kernel, [source, padded, lines], math.prod(shape) // 8)
    strides = dense_strides(shape, order)
    corner = sum(margin * stride for margin, stride in zip(before, strides[2:]))
    return Operand(padded.memory, images.dtype, images.shape, strides, padded.offset + corner)


def _emit(
    b: Builder,
    call: KernelCall,
    dtype: torch.dtype,
    sizes: tuple[int, ...],
    before: tuple[int, ...],
    padded_sizes: tuple[int, ...],
    pixel: int,
) -> None:
    source, padded, lines = call.pointer(dtype), call.pointer(dtype), call.integer()
    margin, length, padded_length = (n[-1] * pixel for n in (before, sizes, padded_sizes))
    with b.loop(*call.share(lines)) as line:
        source_line, *indices = unravel(line, padded_sizes[:-1])
        is_inside = b.constant(True, values.BOOL)
        for index, first, size in zip(indices, before, sizes):
            is_inside &= (index >= first) & (index < first + size)
            source_line = source_line * size + index - first
        to = padded + line * padded_length
        for inside in b.branches(is_inside):
            if inside:
                _copy(b, to, None, margin)
                _copy(b, to + margin, source + source_line * length, length)
                _copy(b, to + margin + length, None, padded_length - margin - length)
            else:
                _copy(b, to, None, padded_length)


def _copy(b: Builder, to: values.Register, source: values.Register | None, count: int) -> None:
    """With no source, write zeros."""
    assert to.type.pointee is not None
    lanes = b.target.lanes(to.type.pointee)
    zeros, whole = b.constant(0, to.type.pointee.vector(lanes)), count - count % lanes
    with b.loop(0, whole, lanes) as i:
        b.store(to + i, zeros if source is None else b.load(source + i, lanes))
    if count > whole:
        mask = b.first_lanes(count - whole, lanes)
        b.store(to + whole, zeros if source is None else b.load(source + whole, lanes, mask), mask)

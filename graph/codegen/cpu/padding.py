"""Copy images into a frame of zeros, so that a gemm can read windows with no tests at edges."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from eagertrace.graph.codegen.cpu.axes import is_exactly, is_multiple, unravel
from eagertrace.graph.codegen.cpu.node_checks import channels_last
from eagertrace.graph.codegen.kernel import Kernel, KernelCall, Operand, Planner
from eagertrace.graph.codegen.llvm import values
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.ir.memory import dense_strides
from eagertrace.graph.ir.nodes import Value
from eagertrace.ops.variables.expressions import maximum

# Up to this many channels, as in a photograph, images are read plane by plane as they come.
_FEW_CHANNELS = 4


def read_padded(
    plan: Planner, images: Value, before: Sequence[int], after: Sequence[int], block: int = 0
) -> tuple[Operand, int]:
    """The images, [batch, channels, ...], whose margins may be read at indices out of range.

    If they have to be copied, each `block` of channels becomes an image of its own, and the stride
    of channels holds only within one. The second result is the stride from block to block.
    """
    sizes, channels = images.shape[2:], images.shape[1]
    is_planar = channels <= _FEW_CHANNELS
    source = plan.read_dense(images, None if is_planar else channels_last(images, len(sizes)))
    before, after = (tuple(maximum(size, 0) for size in margins) for margins in (before, after))
    if all(is_exactly(margin, 0) for margin in before + after):
        return source, block * source.strides[1]
    padded_sizes = tuple(map(sum, zip(before, sizes, after)))
    pixel, source_pixel = (1, 1) if is_planar else (block or channels, channels)
    shape = (images.shape[0], channels // pixel, *padded_sizes, pixel)
    padded = plan.scratch(source.dtype, math.prod(shape))
    kernel = Kernel(_emit, (source.dtype, sizes, before, padded_sizes, pixel, source_pixel))
    lines = math.prod(shape[:-2]) // (source_pixel // pixel)
    plan.step(kernel, [source, padded, lines], math.prod(shape) // 8)
    image, plane, *steps, _ = dense_strides(shape)
    corner = sum(margin * step for margin, step in zip(before, steps))
    strides = (image, plane if is_planar else 1, *steps)
    return Operand(padded.memory, source.dtype, images.shape, strides, corner), plane


def _emit(
    b: Builder,
    call: KernelCall,
    dtype: torch.dtype,
    sizes: tuple[int, ...],
    before: tuple[int, ...],
    padded_sizes: tuple[int, ...],
    pixel: int,
    source_pixel: int,
) -> None:
    source, padded, lines = call.pointer(dtype), call.pointer(dtype), call.integer()
    margin, length, padded_length = (n[-1] * pixel for n in (before, sizes, padded_sizes))
    blocks, height = source_pixel // pixel, math.prod(padded_sizes[:-1])
    with b.loop(*call.share(lines)) as line, b.loop(blocks) as block:
        source_line, *indices = unravel(line, padded_sizes[:-1])
        to = padded + (line + (source_line * (blocks - 1) + block) * height) * padded_length
        is_inside = b.constant(True, values.BOOL)
        for index, first, size in zip(indices, before, sizes):
            is_inside &= (index >= first) & (index < first + size)
            source_line = source_line * size + index - first
        for inside in b.branches(is_inside):
            if not inside:
                _copy(b, to, None, padded_length)
                continue
            _copy(b, to, None, margin)
            start = source + (source_line * (length * blocks) + block * pixel)
            pieces, piece = (sizes[-1], pixel) if blocks > 1 else (1, length)
            with b.loop(pieces) as i:
                _copy(b, to + (margin + i * pixel), start + i * source_pixel, piece)
            _copy(b, to + margin + length, None, padded_length - margin - length)


def _copy(b: Builder, to: values.Register, source: values.Register | None, count: int) -> None:
    """With no source, write zeros."""
    assert to.type.pointee is not None
    lanes = b.target.lanes(to.type.pointee)
    zeros, whole = b.constant(0, to.type.pointee.vector(lanes)), count - count % lanes
    with b.loop(0, whole, lanes) as i:
        b.store(to + i, zeros if source is None else b.load(source + i, lanes))
    if not is_multiple(count, lanes):
        mask = b.first_lanes(count - whole, lanes)
        b.store(to + whole, zeros if source is None else b.load(source + whole, lanes, mask), mask)

"""Dot products of floats with a weight's integer levels, in 16-bit integer arithmetic.

Widening each level to a float takes longer than reading it. x86 multiplies 16-bit integers twice as
fast as floats, so the few activations are converted instead. Each 32-bit lane takes a *run* of 8
steps of the depth. Their activations share a power of two, and each becomes one or two *digits*
in base 2**13:

    x = factor * (high + low / 2**13)

Two digits hold more of the run's largest number than float32 does, and one more than bfloat16. The
integer sums are exact, so the error stays of the size of a float sum's.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import torch

from eagertrace.graph.codegen.cpu.axes import ceil_div, quotient
from eagertrace.graph.codegen.cpu.dot_microkernel import Activations
from eagertrace.graph.codegen.cpu.int8_dot import pairwise_products
from eagertrace.graph.codegen.cpu.prefetching import STREAM_AHEAD
from eagertrace.graph.codegen.cpu.weight_formats import CACHE_LINE, RUN, WeightFormat, Weights
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.target import Target
from eagertrace.graph.codegen.llvm.values import BOOL, F32, I16, I32, Register, pointer

# A level is multiplied as the high byte of 16 bits. With digits below this, a run's sum fits 32.
_BASE = 1 << 13
_LARGEST = 2.0**100  # Beyond this, or its reciprocal, a factor times a sum might leave the range.
_EXPONENT = 0x7F800000
_PAIRS = RUN // 2  # Vectors for one digit.
_VECTORS = 2 * _PAIRS + 1  # For a block of runs: its factors, and then its digits.


class Shape(NamedTuple):
    format: WeightFormat
    digits: int
    is_ragged: bool  # Whether the depth may end within a block.


def digits_for(target: Target, format: WeightFormat, dtype: torch.dtype) -> int:
    """For activations of this dtype. It is 0 where floats are as quick."""
    if format.levels is None or target.isa not in ("avx2", "avx512"):
        return 0
    return 1 if dtype is torch.bfloat16 else 2


def block_size(target: Target) -> int:
    """Steps of the depth: a run for each lane."""
    return RUN * target.lanes(F32)


def row_size(target: Target, depth: Any) -> Any:
    """In 32-bit words, once it is converted."""
    return ceil_div(depth, block_size(target)) * (_VECTORS * target.lanes(F32))


def convert(
    b: Builder, shape: Shape, floats: Activations, rows: Register, depth: Register, to: Activations
) -> Register:
    """Whether they all fit. NaN, infinities and numbers near the ends of the range do not."""
    assert shape.format.levels is not None
    lanes, size = b.target.lanes(F32), block_size(b.target)
    order = shape.format.levels.order(lanes)
    fits = b.variable(True, BOOL.vector(lanes))
    with b.loop(rows) as row, b.loop(0, depth, size) as step:
        mask = b.first_lanes(depth - step, size) if shape.is_ragged else None
        block = b.load(floats.start + (row * floats.stride + step), size, mask)
        # Each has the activations for one byte of the levels' lanes.
        vectors = [b.shuffle(block, each[byte::4]) for each in order for byte in range(4)]
        peak = functools.reduce(b.maximum, [abs(x).bitcast(I32) for x in vectors]).bitcast(F32)
        fits.value &= (peak == 0) | ((peak > 1 / _LARGEST) & (peak < _LARGEST))
        power = (b.select(peak == 0, 1, peak).bitcast(I32) & _EXPONENT).bitcast(F32)
        place = _place(b, to, row, step)
        b.store(place, power * (2 / _BASE / 256))
        scale = (_BASE / 2) / power
        digits = [_digits(b, x * scale, shape.digits) for x in vectors]
        # Bytes 0 and 2 of a lane are multiplied together, and then bytes 1 and 3.
        pairs = [(digits[first], digits[first + 2]) for first in (0, 1, 4, 5)]
        for digit in range(shape.digits):
            for number, (x, y) in enumerate(pairs):
                words = (x[digit] & 0xFFFF) | (y[digit] << 16)
                b.store(_digit_place(place, digit, number), words)
    return b.reduce("and", fits.value)


def _digits(b: Builder, x: Register, count: int) -> list[Register]:
    digits = []
    for _ in range(count):
        nearest = b.minimum(b.maximum(b.intrinsic("rint", x).to(I32), 1 - _BASE), _BASE - 1)
        digits.append(nearest)
        x = (x - nearest.to(F32)) * _BASE
    return digits


def _place(b: Builder, fixed: Activations, row: Any, step: Register) -> Register:
    return fixed.start + (row * fixed.stride + quotient(step, RUN) * _VECTORS)


def _digit_place(block: Register, digit: int, number: int) -> Register:
    lanes = block.builder.target.lanes(F32)
    return block.to(pointer(I32)) + (1 + digit * _PAIRS + number) * lanes


def dots(
    b: Builder, shape: Shape, fixed: Activations, rows: int, depth: Register, streams: list[Weights]
) -> list[list[Register]]:
    """For each row of activations and each stream, a vector whose lanes add up to their product."""
    lanes, size, levels = b.target.lanes(F32), block_size(b.target), shape.format.levels
    totals = [[b.variable(0, F32.vector(lanes)) for _ in streams] for _ in range(rows)]

    def multiply(step: Register, remaining: Register | None) -> None:
        assert levels is not None
        for number, stream in enumerate(streams):
            start = stream.address() + stream.bytes(step)
            for line in range(0, size * shape.format.bits // 8, CACHE_LINE):
                b.prefetch(start + (STREAM_AHEAD + line))
            halves, scales = levels.load(stream.parts, stream.index, step, remaining)
            words = [half.bitcast(I16) for half in halves]
            factors = [each for word in words for each in (word << 8, word & -256)]
            for row, line_totals in enumerate(totals):
                total, sums = (
                    line_totals[number],
                    _sums(b, shape, factors, _place(b, fixed, row, step)),
                )
                total.value = b.fma(sums, scales, total.value)

    whole = depth & -size
    with b.loop(0, whole, size) as step:
        multiply(step, None)
    if shape.is_ragged:
        with b.when(whole < depth):
            multiply(whole, depth - whole)
    return [[total.value for total in line] for line in totals]


def _sums(b: Builder, shape: Shape, factors: list[Register], block: Register) -> Register:
    """Of the levels times the activations in each run."""
    lanes, sums = b.target.lanes(F32), []
    for digit in range(shape.digits):
        pairs = [b.load(_digit_place(block, digit, i), lanes).bitcast(I16) for i in range(_PAIRS)]
        products = [pairwise_products(b, x, y) for x, y in zip(factors, pairs)]
        sums.append(functools.reduce(operator.add, products).to(F32))
    whole = sums[0] if shape.digits == 1 else b.fma(sums[1], 1 / _BASE, sums[0])
    return whole * b.load(block, lanes)

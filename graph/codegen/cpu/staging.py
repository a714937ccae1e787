"""Lay codes out as the words that a gemm reads, within a frame of the code for zero."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from eagertrace.graph.codegen.cpu.axes import ceil_div, is_fixed, is_multiple, unravel
from eagertrace.graph.codegen.cpu.int8_dot import as_operands, code_offset, per_word
from eagertrace.graph.codegen.kernel import Kernel, KernelCall, Operand, Planner
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import BOOL, U8, Register, pointer
from eagertrace.ops.variables.expressions import same


class Frame(NamedTuple):
    """Dense channels-last images, and the margins that they get. Rows have no sizes."""

    groups: int
    members: int  # Channels in a group. Each group starts a new word.
    sizes: tuple[int, ...] = ()
    before: tuple[int, ...] = ()
    padded_sizes: tuple[int, ...] = ()

    @property
    def words(self) -> int:
        """In a group."""
        return ceil_div(self.members, per_word(jit.target()))


def read_words(plan: Planner, codes: Operand, count: int, frame: Frame, zero_point: int) -> Operand:
    """`count` images as dense words: [image, *padded_sizes, group, word]."""
    target = jit.target()
    are_words = per_word(target) == 4 and not code_offset(target)
    if (
        are_words
        and same(frame.sizes, frame.padded_sizes)
        and frame.members % 4 == 0
        and is_multiple(codes.offset, 4)
    ):
        return Operand(codes.memory, torch.int32, (), (), codes.offset // 4)
    total = count * math.prod(frame.padded_sizes) * frame.groups * frame.words
    words = plan.scratch(torch.int32, total)
    lines = count * math.prod(frame.padded_sizes[:-1])
    plan.step(Kernel(_emit, (frame,)), [codes, words, lines, zero_point], total // 8)
    return words


def _emit(b: Builder, call: KernelCall, frame: Frame) -> None:
    codes, words = call.pointer(torch.uint8), call.pointer(torch.int32)
    lines, zero = call.integer(), as_operands(b, call.integer().to(U8))
    margin = frame.before[-1] if frame.sizes else 0
    length, padded_length = math.prod(frame.sizes[-1:]), math.prod(frame.padded_sizes[-1:])
    group = frame.words * per_word(b.target)
    pixel = frame.groups * group
    with b.loop(*call.share(lines)) as line:
        source_line, *indices = unravel(line, frame.padded_sizes[:-1])
        is_inside = b.constant(True, BOOL)
        for index, first, size in zip(indices, frame.before, frame.sizes):
            is_inside &= (index >= first) & (index < first + size)
            source_line = source_line * size + index - first
        source = codes + source_line * (length * frame.groups * frame.members)
        to = words.to(pointer(zero.type)) + line * (padded_length * pixel)
        for inside in b.branches(is_inside):
            if not inside:
                _copy(b, to, zero, padded_length * pixel)
                continue
            _copy(b, to, zero, margin * pixel)
            _copy(
                b, to + (margin + length) * pixel, zero, (padded_length - margin - length) * pixel
            )
            if group == frame.members:
                _copy(b, to + margin * pixel, source, length * pixel)
                continue
            # What fills up a group's last word meets weights of zero, and so may be anything.
            with b.loop(length * frame.groups) as i:
                _copy(b, to + margin * pixel + i * group, source + i * frame.members, frame.members)


def _copy(b: Builder, to: Register, source: Register, count: int) -> None:
    """From a pointer to codes, or else fill with one operand. Pieces overlap, and need no masks."""
    assert to.type.pointee is not None
    most = b.target.lanes(to.type.pointee)
    if not is_fixed(count):
        for is_long in b.branches(b.value(count) >= most):
            _copy_pieces(b, to, source, count, most if is_long else 1)
    elif count:
        _copy_pieces(b, to, source, count, min(most, 1 << count.bit_length() - 1))


def _copy_pieces(b: Builder, to: Register, source: Register, count: int, lanes: int) -> None:
    with b.loop(0, count, lanes) as i:
        at = i if is_multiple(count, lanes) else b.minimum(i, count - lanes)
        is_copy = source.type.pointee is not None
        piece = as_operands(b, b.load(source + at, lanes)) if is_copy else b.splat(source, lanes)
        b.store(to + at, piece)

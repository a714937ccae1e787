"""The one kernel for pointwise work, gathers and reductions, and the epilogues of templates.

A nest has a vector axis, then the axes that are reduced, then the outer axes that threads share.
The vector axis is itself reduced when a row's elements are adjacent (`reduces_lanes`). A value that
needs a finished reduction belongs to a later phase: another pass over the same row, while it is in
cache. Sizes and strides are arguments, so one kernel serves every shape with the same pattern.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from eagertrace.graph.codegen.kernel import KernelCall, Store
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.strided import load_lanes, store_lanes
from eagertrace.graph.codegen.llvm.values import F64, I32, I64, Register, Type
from eagertrace.graph.codegen.loops.fusion import Instruction
from eagertrace.graph.codegen.loops.primitives import PRIMITIVES, TYPES, cost

# How an address moves along an axis: by a small stride that is part of the code, or else one of:
STILL, STRIDED = 0, -1
REDUCTIONS = {"sum": "add", "amax": "max", "amin": "min"}
ADDRESSED = ("load", "load early", "take", "index", "store")
_ONCE = ("load early", "take")
SUM_BLOCK = 16  # Terms that a lane adds up plainly, as in torch. The error grows with their number.


class LoopNest(NamedTuple):
    lanes: int
    reduced: int  # How many axes besides the vector axis. With no reduction, they are just inside.
    outer: int
    reduces_lanes: bool
    is_ragged: bool  # Whether the vector axis may end in part of a vector.
    always_masks: bool  # Instead of having the code once more for that part.
    sums_in_blocks: bool

    @property
    def depth(self) -> int:
        """The reduced axes, as bits."""
        return (1 << self.reduced + 1) - 2 + self.reduces_lanes


@functools.lru_cache(32)  # The layers of a model have the same loops.
def analyse(code: tuple[Instruction, ...], depth: int) -> tuple[list[int], list[int]]:
    """For each instruction: as bits, the axes along which it changes, and then its phase."""
    varies: list[int] = []
    phases: list[int] = []
    for primitive, _, operands, detail in code:
        axes = -1 if primitive == "accumulator" else 0
        if primitive in ADDRESSED:
            axes = sum(1 << axis for axis, move in enumerate(detail) if move != STILL)
        for operand in operands:
            axes |= varies[operand]
        phase = max((phases[operand] for operand in operands), default=0)
        varies.append(~depth if primitive in REDUCTIONS else axes)
        phases.append(phase + (primitive in REDUCTIONS))
    return varies, phases


@functools.lru_cache(32)
def carried(code: tuple[Instruction, ...], depth: int) -> list[int]:
    """The instructions whose values must wait in scratch memory for a later phase."""
    varies, phases = analyse(code, depth)

    def is_cheap_to_redo(i: int) -> bool:
        primitive, dtype, operands, _ = code[i]
        is_direct = all(code[j].primitive == "load" or not varies[j] & depth for j in operands)
        return is_direct and cost(primitive, dtype) == 1 and primitive not in _ONCE

    found = {
        operand
        for instruction, phase in zip(code, phases)
        for operand in instruction.operands
        if varies[operand] & depth
        and phases[operand] < phase - (instruction.primitive in REDUCTIONS)
        and not is_cheap_to_redo(operand)
    }
    return sorted(found)


class Body:
    """Emits instructions, each at most once in a scope."""

    def __init__(
        self, b: Builder, call: KernelCall, code: tuple[Instruction, ...], depth: int
    ) -> None:
        self.b, self.code = b, code
        self.varies, self.phases = analyse(code, depth)
        self.values: dict[int, Register] = {}
        self.origins: dict[int, Register] = {}
        self.strides: dict[int, list[Any]] = {}
        for i, (primitive, dtype, _, detail) in enumerate(code):
            if primitive in ADDRESSED:
                self.origins[i] = call.integer() if primitive == "index" else call.pointer(dtype)
                self.strides[i] = [call.integer() if move == STRIDED else move for move in detail]
            elif primitive == "require":
                self.origins[i] = call.pointer(torch.int64)
            elif primitive == "number":
                word = call.integer()
                self.values[i] = (word.bitcast(F64) if detail else word).to(TYPES[dtype])
            elif primitive == "literal":
                number = float(detail) if dtype.is_floating_point else int(detail)
                self.values[i] = b.constant(number, TYPES[dtype])

    def hoist(self, moving: int) -> None:
        """Emit what needs no reduction and does not change along the axes in `moving`."""
        for i, instruction in enumerate(self.code):
            is_ready = not self.varies[i] & moving and not self.phases[i]
            if is_ready and instruction.primitive != "store":
                self.emit(i, {}, 1, None)

    def move_origins(self, position: dict[int, Any]) -> None:
        self.origins = self.origins | {i: self._address(i, position) for i in self.strides}

    def _address(self, i: int, position: dict[int, Any]) -> Register:
        address = self.origins[i]
        for axis, index in position.items():
            if self.code[i].detail[axis] != STILL:
                address = address + self.b.value(index) * self.strides[i][axis]
        return address

    def emit(self, i: int, position: dict[int, Any], lanes: int, mask: Register | None) -> Register:
        if i not in self.values:
            self.values[i] = self._compute(i, position, lanes, mask)
        return self.values[i]

    def _compute(self, i: int, position: dict[int, Any], lanes: int, mask: Register | None) -> Any:
        b = self.b
        primitive, dtype, operands, _ = self.code[i]
        values = [self.emit(operand, position, lanes, mask) for operand in operands]
        if not self.varies[i] & 1:
            lanes, mask = 1, None
        if primitive == "cast":
            return values[0].to(TYPES[dtype])
        if primitive == "require":
            failed = ~values[0] if mask is None else ~values[0] & mask
            with b.when(b.reduce("or", failed)):
                b.atomic("or", self.origins[i], values[1])
            return None
        if primitive not in ADDRESSED:
            return PRIMITIVES[primitive].emit(*values)
        address = self._address(i, position)
        if primitive == "take":
            address = address + values[0]
        stride = self.strides[i][0]
        if primitive == "index":
            return address if lanes == 1 else address + b.iota(lanes, I64) * stride
        if primitive == "store":
            return store_lanes(address, stride, b.splat(values[0], lanes), mask)
        return load_lanes(address, stride, lanes, mask)


def emit_loop(b: Builder, call: KernelCall, nest: LoopNest, code: tuple[Instruction, ...]) -> None:
    sizes = [call.integer() for _ in range(1 + nest.reduced + nest.outer)]
    body = Body(b, call, code, nest.depth)
    scratch = {i: call.pointer(code[i].dtype) for i in carried(code, nest.depth)}
    rows = math.prod(sizes[1 + nest.reduced :], start=b.value(1))
    # Threads share vectors and not just rows, unless a row is reduced.
    vectors = 1 if nest.reduces_lanes else (sizes[0] + (nest.lanes - 1)) // nest.lanes
    start, stop = call.share(rows * vectors)
    body.hoist(-1)
    with b.loop(start // vectors, (stop + vectors - 1) // vectors) as row:
        position, rest = {}, row
        for axis in range(1 + nest.reduced, len(sizes)):
            is_last = axis == len(sizes) - 1
            position[axis] = rest if is_last else rest % sizes[axis]
            rest = rest if is_last else rest // sizes[axis]
        body.move_origins(position)
        body.hoist(nest.depth | 1)
        if nest.reduces_lanes:
            _emit_phases(body, nest, sizes, scratch, {}, None)
            return
        first = b.maximum(start - row * vectors, 0) * nest.lanes
        last = b.minimum((stop - row * vectors) * nest.lanes, sizes[0])
        for index, mask in _vectors(body, nest, first, last):
            _emit_phases(body, nest, sizes, scratch, {0: index}, mask)


def _vectors(
    body: Body, nest: LoopNest, start: Any, stop: Register
) -> Iterator[tuple[Register, Any]]:
    """Loop over the vector axis. The block is emitted twice where masks are too dear to keep."""
    b, lanes, outside = body.b, nest.lanes, body.values
    whole = stop & -lanes if nest.is_ragged and not nest.always_masks else stop
    with b.loop(start, whole, lanes) as index:
        body.values = dict(outside)
        yield index, _first_lanes(b, stop - index, lanes) if nest.always_masks else None
    if whole is not stop:
        with b.when((whole < stop) & (whole >= start)):
            body.values = dict(outside)
            yield whole, _first_lanes(b, stop - whole, lanes)
    body.values = outside


def _first_lanes(b: Builder, positive: Register, lanes: int) -> Register:
    return b.iota(lanes) < b.minimum(positive, lanes).to(I32)


def _emit_phases(
    body: Body,
    nest: LoopNest,
    sizes: list[Register],
    scratch: dict[int, Register],
    position: dict[int, Any],
    mask: Register | None,
) -> None:
    b, code, lanes = body.b, body.code, nest.lanes
    for phase in range(max(body.phases) + 1):
        inside, totals = [], {}
        for i, (primitive, dtype, _, _) in enumerate(code):
            if primitive in REDUCTIONS:
                if body.phases[i] == phase + 1:
                    totals[i] = _Total(b, primitive, TYPES[dtype], nest)
            elif body.phases[i] == phase and primitive != "store":
                if not body.varies[i] & nest.depth:
                    body.emit(i, position, lanes, mask)
                elif primitive != "load":
                    inside.append(i)
            elif body.phases[i] == phase and body.varies[i] & nest.depth:
                inside.append(i)
        if not inside and not totals:
            continue
        slot = b.variable(0)
        for deep, deep_mask in _reduced_positions(body, nest, sizes, position, mask):
            waiting = {i: start + slot.value for i, start in scratch.items()}
            for i, address in waiting.items():
                if body.phases[i] < phase:
                    body.values[i] = b.load(address, lanes if body.varies[i] & 1 else 1)
            for i in inside:
                value = body.emit(i, deep, lanes, deep_mask)
                if i in waiting:
                    b.store(waiting[i], value)
            for i, total in totals.items():
                total.add(body.emit(code[i].operands[0], deep, lanes, deep_mask), deep_mask)
            slot.value += lanes
            if blocked := [total for total in totals.values() if total.blocks]:
                with b.when((slot.value & (SUM_BLOCK * lanes - 1)) == 0):
                    for total in blocked:
                        total.end_block()
        body.values |= {i: total.result() for i, total in totals.items()}
    # Stores come last, so that an update in place has read everything that it needs.
    for i, instruction in enumerate(code):
        if instruction.primitive == "store" and not body.varies[i] & nest.depth:
            body.emit(i, position, lanes, mask)


def _reduced_positions(
    body: Body,
    nest: LoopNest,
    sizes: list[Register],
    position: dict[int, Any],
    mask: Register | None,
) -> Iterator[tuple[dict[int, Any], Register | None]]:
    outside, position = body.values, dict(position)
    with ExitStack() as loops:
        for axis in range(nest.reduced, 0, -1):
            position[axis] = loops.enter_context(body.b.loop(sizes[axis]))
        body.values = dict(outside)
        if nest.reduces_lanes:
            for index, mask in _vectors(body, nest, 0, sizes[0]):
                yield {**position, 0: index}, mask
        else:
            yield position, mask
    body.values = outside


class _Total:
    """A reduction in progress, with a partial result in each lane."""

    def __init__(self, b: Builder, primitive: str, type: Type, nest: LoopNest) -> None:
        self.b, self.how, self.nest = b, REDUCTIONS[primitive], nest
        start: float = {"float": -math.inf, "bool": 0}.get(type.kind, -(1 << type.bits - 1))
        if self.how == "min":
            start = math.inf if type.kind == "float" else ~int(start)
        elif self.how == "add":
            start = 0
        self.partial = b.variable(start, type.vector(nest.lanes))
        has_blocks = type.kind == "float" and self.how == "add" and nest.sums_in_blocks
        self.blocks = b.variable(0, type.vector(nest.lanes)) if has_blocks else None
        # Noting NaN apart keeps the chain from one turn to the next a single instruction long.
        watches_nan = type.kind == "float" and self.how != "add"
        self.nan = b.variable(start, type.vector(nest.lanes)) if watches_nan else None

    def add(self, value: Register, mask: Register | None) -> None:
        b, old = self.b, self.partial.value
        if self.how == "add":
            new = old + value.to(old.type.scalar)
        else:
            new = b.select(value > old if self.how == "max" else value < old, value, old)
        self.partial.value = new if mask is None else b.select(mask, new, old)
        if self.nan:
            is_nan = value != value if mask is None else (value != value) & mask
            self.nan.value = b.select(is_nan, value, self.nan.value)

    def end_block(self) -> None:
        """Kahan's summation: what adding this block rounds away is the start of the next."""
        assert self.blocks
        before, block = self.blocks.value, self.partial.value
        self.blocks.value = after = before + block
        lost = block - (after - before)
        self.partial.value = self.b.select(abs(lost) < math.inf, lost, 0)

    def result(self) -> Register:
        value = self.partial.value
        if self.blocks:
            value += self.blocks.value
        if self.nan:
            nan = self.nan.value
            value = self.b.select(nan != nan, nan, value)
        return self.b.reduce(self.how, value) if self.nest.reduces_lanes else value


@dataclass(unsafe_hash=True)
class Chain:
    """An epilogue. Its code is filled in once the work that follows the template is known."""

    code: tuple[Instruction, ...] = ()

    @property
    def cost(self) -> int:
        assert self.code, "an epilogue's cost is known only when the kernel is emitted"
        return code_cost(self.code)

    def bind(self, builder: Builder, call: KernelCall) -> Store:
        body = Body(builder, call, self.code, 0)
        body.hoist(-1)
        invariant = body.values

        def store(vector: Register, row: Any, column: Any, mask: Register | None = None) -> None:
            body.values = {**invariant, 0: vector}
            for i in range(len(self.code)):
                body.emit(i, {1: row, 0: column}, vector.lanes, mask)

        return store


def code_cost(code: Sequence[Instruction]) -> int:
    total = 0
    for primitive, dtype, _, detail in code:
        if primitive in ADDRESSED:
            total += 16 if detail[0] == STRIDED else 2 * max(detail[0], 1)
        elif primitive not in ("accumulator", "number", "literal"):
            total += cost(primitive, dtype)
    return total

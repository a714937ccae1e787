"""Gather statements into as few loops as their dependencies allow.

A statement joins the latest loop that it depends on if the two visit the shared memory in step.
The value then passes in a register, and a store that nothing loads is dropped. The work that
follows a template joins its epilogue in the same way. Then whole loops get the same chance,
since two chains that began apart may have met.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from eagertrace.graph.codegen.loops.statements import (
    Access,
    Buffer,
    KernelSteps,
    Statement,
    Storage,
)
from eagertrace.ops.variables.expressions import exact_quotient, hint, is_one, same, typical

LOOK_BACK = 6  # How many groups a statement may overtake, which keeps scheduling linear.
MOST_INSTRUCTIONS = 96  # Compile time and register pressure grow faster than the gain.
MOST_AXES = 8
WIDE_ENOUGH = 8  # Fusion may not cut the innermost axis shorter than this,
SMALL = 128  # unless the whole loop is no longer than this.
LONG_COLUMN, LITTLE_WORK = 64, 8  # Rows, and the instructions that may go down them with a sum.


class Instruction(NamedTuple):
    primitive: str
    dtype: torch.dtype
    operands: tuple[int, ...]  # Positions of earlier instructions.
    detail: Any = None


class Loop:
    """Statements that share a nest of loops, as instructions in SSA form."""

    def __init__(self, total: int) -> None:
        self.total, self.depth, self.inner = total, 1, 1
        self.cuts = [1]  # Its axes, as the positions that one step of each spans. See `Access`.
        self.statements: list[Statement] = []
        self.instructions: list[Instruction] = []
        self.known: dict[Access, int] = {}
        self.stores: dict[Access, int] = {}
        self.reads: dict[Buffer, set[Access | None]] = {}  # None stands for anywhere.
        self.writes: dict[Buffer, set[Access]] = {}

    @property
    def nodes(self) -> list[Any]:
        """Those that its statements are parts of."""
        return list(dict.fromkeys(statement.node for statement in self.statements))

    @property
    def is_reduction(self) -> bool:
        return not is_one(self.depth)

    @property
    def size(self) -> int:
        return max(len(self.instructions), len(self.stores))

    def clone(self) -> Loop:
        twin = copy.copy(self)
        twin.statements, twin.instructions = list(self.statements), list(self.instructions)
        twin.known, twin.stores = dict(self.known), dict(self.stores)
        twin.reads = {buffer: set(accesses) for buffer, accesses in self.reads.items()}
        twin.writes = {buffer: set(accesses) for buffer, accesses in self.writes.items()}
        return twin

    def must_precede(self, statement: Statement) -> bool:
        target = statement.target
        if target and (target.buffer in self.reads or target.buffer in self.writes):
            return True
        return not self.writes.keys().isdisjoint(statement.read)

    def shares_source(self, statement: Statement) -> bool:
        shared = self.reads.keys() & statement.read
        return bool(shared) and any(hint(buffer.count) > 1 for buffer in shared)

    def take(self, statement: Statement) -> bool:
        """Add the statement if it can run in step with those already here."""
        aligned = self._aligned(statement)
        if aligned is None or self.size >= MOST_INSTRUCTIONS:
            return False
        if self.size > LITTLE_WORK and not self.is_reduction and _goes_down_columns(statement):
            return False
        cuts = self._cut_by(_cuts(aligned))
        if cuts is None or self.clashes(aligned):
            return False
        self.add(aligned, cuts)
        return True

    def _cut_by(self, others: set[int]) -> list[int] | None:
        """Its cuts together with these, if they make a nest whose innermost axis is wide enough."""
        if len(others) <= 2 and others == {*self.cuts}:
            return self.cuts  # One flat axis, as most have.
        cuts = sorted({*self.cuts, *others}, key=hint)
        if len(cuts) > MOST_AXES or any(exact_quotient(b, a) is None for a, b in pairwise(cuts)):
            return None
        if typical(self.total) > SMALL:
            widest = max(typical(self.cuts[1]), typical(sorted(others, key=hint)[1]))
            if typical(cuts[1]) < min(WIDE_ENOUGH, widest):
                return None
        return cuts

    def _aligned(self, statement: Statement) -> Statement | None:
        """The statement as one that visits this loop's positions."""
        if same(statement.total, self.total):
            same_reduction = same((statement.depth, statement.inner), (self.depth, self.inner))
            are_reductions = statement.is_reduction and self.is_reduction
            return statement if same_reduction or not are_reductions else None
        if statement.is_reduction or not same(statement.total * self.depth, self.total):
            return None
        # It has one position for each result of the reduction, and runs outside the inner loops.
        accesses = [statement.target, *statement.sources]
        repeated: list[Any] = [each and each.repeated(self.inner, self.depth) for each in accesses]
        if any(new is None and old is not None for old, new in zip(accesses, repeated)):
            return None
        target, *sources = repeated
        return statement._replace(target=target, sources=tuple(sources), total=self.total)

    def clashes(self, statement: Statement) -> bool:
        """Whether one position might touch an element that another position writes."""
        for read, buffer in _reads(statement):
            for written in self.writes.get(buffer, ()):
                if _may_overlap(read, written):
                    return True
        target = statement.target
        if target is None or not (target.buffer in self.reads or target.buffer in self.writes):
            return False
        touched = (*self.reads.get(target.buffer, ()), *self.writes.get(target.buffer, ()))
        return any(_may_overlap(other, target) for other in touched)

    def add(self, statement: Statement, cuts: list[int]) -> None:
        self.cuts = cuts
        self.statements.append(statement)
        if statement.is_reduction:
            self.depth, self.inner = statement.depth, statement.inner
        for read, buffer in _reads(statement):
            self.reads.setdefault(buffer, set()).add(read)
        primitive, target, sources = statement[:3]
        table = sources[0] if primitive == "take" else None
        operands = tuple(map(self._load, sources[1:] if table else sources))
        if primitive == "copy":
            value = operands[0]
        else:
            dtype = target.buffer.dtype if target else torch.bool
            value = self.append(Instruction(primitive, dtype, operands, table))
        if target:
            self.store(target, value)

    def append(self, instruction: Instruction) -> int:
        self.instructions.append(instruction)
        return len(self.instructions) - 1

    def store(self, target: Access, value: int) -> None:
        self.known[target] = self.stores[target] = value
        self.writes.setdefault(target.buffer, set()).add(target)

    def _load(self, source: Access) -> int:
        if (known := self.known.get(source)) is not None:
            return known
        buffer, offset, axes = source
        if buffer.formula:
            primitive, numbers = buffer.formula
            operands = tuple([self._load(Access(number, offset, axes)) for number in numbers])
            instruction = Instruction(primitive, buffer.dtype, operands)
        else:
            instruction = Instruction("load", buffer.dtype, (), source)
        self.known[source] = position = self.append(instruction)
        return position

    def loaded(self) -> list[Buffer]:
        return [each.detail.buffer for each in self.instructions if each.detail is not None]


class KernelGroup:
    """A template's steps, and the pointwise work that rides on its first result."""

    def __init__(self, template: KernelSteps) -> None:
        self.template, self.reads = template, template.reads
        self.loops = [self._start(result.access, result.columns) for result in template.results]
        self.total = (
            self.loops[0].total if self.loops else max((b.count for b in template.writes), key=hint)
        )

    def _start(self, result: Access, columns: int) -> Loop:
        loop = Loop(result.buffer.count)
        loop.cuts = sorted({1, columns, loop.total}, key=hint)
        loop.store(result, loop.append(Instruction("accumulator", result.buffer.dtype, ())))
        return loop

    @property
    def nodes(self) -> list[Any]:
        return [self.template.node, *(node for loop in self.loops for node in loop.nodes)]

    def clone(self) -> KernelGroup:
        twin = copy.copy(self)
        twin.loops = [loop.clone() for loop in self.loops]
        return twin

    def must_precede(self, statement: Statement) -> bool:
        target = statement.target
        return (
            not self.template.writes.isdisjoint(statement.read)
            or (target is not None and target.buffer in self.reads)
            or any(loop.must_precede(statement) for loop in self.loops)
        )

    @property
    def writes(self) -> set[Buffer]:
        return self.template.writes.union(*(loop.writes for loop in self.loops))

    def shares_source(self, statement: Statement) -> bool:
        return False

    def take(self, statement: Statement) -> bool:
        if not self.loops or statement.is_reduction or statement.primitive == "take":
            return False
        loop, target = self.loops[0], statement.target
        if target is None or not same(statement.total, loop.total):
            return False
        if target.buffer in self.reads or target.buffer in self.template.writes:
            return False
        has_columns = not is_one(self.template.results[0].columns)
        if not _cuts(statement).issubset(loop.cuts) or (
            has_columns and not is_one(target.stride_at(1))
        ):
            return False
        for source in statement.sources:
            if source.buffer.place is Storage.INDEX or (
                has_columns and typical(source.stride_at(1)) > 1
            ):
                return False
            if source.buffer in self.template.writes and source not in loop.known:
                return False
        if loop.size >= MOST_INSTRUCTIONS // 2 or loop.clashes(statement):
            return False
        loop.add(statement, loop.cuts)
        return True

    def loaded(self) -> list[Buffer]:
        read = self.reads - self.template.writes
        return [*read, *(buffer for loop in self.loops for buffer in loop.loaded())]


Group = Loop | KernelGroup


def fuse(statements: Sequence[Statement | KernelSteps]) -> list[Group]:
    scheduled: list[Group] = []
    for part in _checks_then_writes(_needed(statements)):
        groups: list[Group] = []
        for statement in [*part, KernelSteps()]:  # An empty one is a fence, and ends the part.
            if isinstance(statement, Statement):
                _place(statement, groups)
            elif statement.steps:
                groups.append(KernelGroup(statement))
            else:
                scheduled += _merged(groups)
                groups = []
    return scheduled


def _checks_then_writes(
    statements: list[Statement | KernelSteps],
) -> list[list[Statement | KernelSteps]]:
    """If it can be done, finish every check before the first write to a caller's tensor.

    A failure then leaves nothing to undo, so the caller need keep no copies.
    """
    checks = [i for i, s in enumerate(statements) if _is_check(s)]
    writes = [i for i, statement in enumerate(statements) if _writes_input(statement)]
    if not checks or not writes:
        return [statements]
    if checks[-1] < writes[0]:
        return [statements[: checks[-1] + 1], statements[checks[-1] + 1 :]]
    first, rest = list[Statement | KernelSteps](), list[Statement | KernelSteps]()
    needed, filled = set[Buffer](), set[Buffer]()
    for statement in reversed(statements):
        if isinstance(statement, KernelSteps):
            reads, targets = statement.reads, statement.writes
        else:
            reads = set(statement.read)
            targets = {statement.target.buffer} if statement.target else set()
        is_first = _is_check(statement) or not needed.isdisjoint(targets)
        if _writes_input(statement) if is_first else not filled.isdisjoint(reads):
            return [statements]
        (first if is_first else rest).append(statement)
        if is_first:
            needed |= reads
            filled |= targets
    return [first[::-1], rest[::-1]]


def checks_come_first(groups: Sequence[Group]) -> bool:
    has_written = False
    for group in groups:
        has_written |= any(buffer.place is Storage.INPUT for buffer in group.writes)
        is_check = isinstance(group, Loop) and any(map(_is_check, group.statements))
        if has_written and is_check:
            return False
    return True


def _is_check(statement: Statement | KernelSteps) -> bool:
    return isinstance(statement, Statement) and not statement.target


def _writes_input(statement: Statement | KernelSteps) -> bool:
    if isinstance(statement, KernelSteps):
        return any(buffer.place is Storage.INPUT for buffer in statement.writes)
    return statement.target is not None and statement.target.buffer.place is Storage.INPUT


def _candidates(statements: Sequence[Statement], groups: list[Group]) -> tuple[list[int], int]:
    """The groups that the statements might join, best first, and how many they could overtake."""
    candidates, overtaken = list[int](), 0
    for position in range(len(groups))[: -LOOK_BACK - 1 : -1]:
        if any(map(groups[position].must_precede, statements)):
            return [position, *candidates], overtaken
        overtaken += 1
        if any(map(groups[position].shares_source, statements)):
            candidates.append(position)
    return candidates, overtaken


def _place(statement: Statement, groups: list[Group]) -> None:
    candidates, overtaken = _candidates([statement], groups)
    for group in (groups[position] for position in candidates):
        # What a reduction's loop does not need itself, it could only store. It may be merged later.
        is_detour = isinstance(group, Loop) and hint(group.depth) > hint(statement.depth)
        if (not is_detour or group.must_precede(statement)) and group.take(statement):
            return
    loop = Loop(statement.total)
    loop.add(statement, sorted(_cuts(statement), key=hint))
    # Small work, such as a scale for each channel, goes first so that its users can still fuse.
    goes_first = overtaken > 0 and typical(statement.total) < typical(groups[-1].total)
    groups.insert(len(groups) - goes_first, loop)


def _merged(groups: list[Group]) -> list[Group]:
    merged: list[Group] = []
    for group in groups:
        if not (isinstance(group, Loop) and _joins(group, merged)):
            merged.append(group)
    return merged


def _joins(loop: Loop, groups: list[Group]) -> bool:
    """Put the loop into an earlier group, if one takes it whole."""
    for position in _candidates(loop.statements, groups)[0]:
        if same(groups[position].total, loop.total):
            trial = groups[position].clone()
            if all(map(trial.take, loop.statements)):
                groups[position] = trial
                return True
    return False


def _needed(statements: Sequence[Statement | KernelSteps]) -> list[Statement | KernelSteps]:
    """Drop what nothing reads, such as the statistics that only a backward pass would want."""
    read: set[Buffer] = set()
    kept: list[Statement | KernelSteps] = []
    for statement in reversed(statements):
        if isinstance(statement, KernelSteps):
            read |= statement.reads
        elif (target := statement.target) and not (
            target.buffer in read or target.buffer.outlives_call
        ):
            continue
        else:
            read.update(statement.read)
        kept.append(statement)
    return kept[::-1]


def _goes_down_columns(statement: Statement) -> bool:
    """As the gradient of a bias does. That order uses a fraction of the cache."""
    return typical(statement.depth) > LONG_COLUMN and typical(statement.inner) >= WIDE_ENOUGH


def _cuts(statement: Statement) -> set[int]:
    cuts = {1, statement.inner, statement.inner * statement.depth, statement.total}
    for each in (statement.target, *statement.sources):
        if each and len(each.axes) > 1:
            cuts.update(each.cuts())
    return cuts


def _reads(statement: Statement) -> list[tuple[Access | None, Buffer]]:
    reads: list[tuple[Access | None, Buffer]] = [(s, s.buffer) for s in statement.sources]
    if statement.primitive == "take":
        reads[0] = (None, reads[0][1])
    return reads


def _may_overlap(touched: Access | None, written: Access) -> bool:
    return touched is None or touched.may_cross(written)

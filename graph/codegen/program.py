"""A program as plain data: kernels, a table of steps and a memory plan, with no address in it.

When it runs, it has a frame of 64-bit slots: the fixed ones below, then the address of each input
and output, then the numbers that depend on the call.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from eagertrace.graph.codegen import arena
from eagertrace.graph.codegen.kernel import Kernel, Operand
from eagertrace.graph.codegen.loops.statements import Buffer, Step, Storage
from eagertrace.graph.codegen.loops.steps import FAILURE
from eagertrace.graph.ir.printer import amount
from eagertrace.ops.private import system
from eagertrace.ops.variables.expressions import Expr, expressions_in, hint

ZERO, ARENA, TABLE, THREADS, SHARED_BYTES, PRIVATE_BYTES, HOLDS_GIL, FIRST_FREE_SLOT = range(8)
PRIVATE = -1  # The thread's own part of the arena. It is not in the frame, as it differs by thread.
# The arena starts with two words, each on its own cache lines: a failed check, and the barrier.
FAILURE_OFFSET, BARRIER_OFFSET, ARENA_HEAD = 0, 128, 256

# Amounts of work, in vector instructions.
WORK_PER_THREAD = 6000  # Less does not pay for a barrier and for sharing data between cores.
WORK_FOR_A_TEAM = 24_000  # Less does not pay for waking other threads.
WORK_WITHOUT_GIL = 100_000  # For less, getting the lock back could take longer than the work.
EACH_ALONE = -1  # In the place of a count of threads: each does the whole step for itself.
_MOST_PENDING = 16  # Steps between two barriers, which keeps planning linear.


class Argument(NamedTuple):
    """What a slot of the frame holds, plus a number, an expression or a kernel's address."""

    slot: int
    addend: Any


class ProgramStep(NamedTuple):
    kernel: Kernel
    arguments: tuple[Argument, ...]
    threads: Any  # As many as its work could use, if that is more than one.
    waits: bool  # Whether a barrier comes first.


@dataclass(frozen=True)
class Program:
    steps: tuple[ProgramStep, ...]
    inputs: list[Buffer]
    shared_bytes: Any
    private_bytes: Any  # For each thread.
    threads: Any  # As many as any step could use.
    holds_gil: Any
    may_fail: bool
    fails_first: bool  # Then nothing has been written when it fails.

    @system.cached_property
    def kernels(self) -> list[Kernel]:
        named = []
        for step in self.steps:
            named += [step.kernel, *[x for _, x in step.arguments if type(x) is Kernel]]
        return list(dict.fromkeys(named))

    @property
    def numbers(self) -> list[Expr]:
        """All that has to be worked out for each call."""
        found = [self.shared_bytes, self.private_bytes, self.threads, self.holds_gil]
        for step in self.steps:
            found += [step.threads, *[x for _, x in step.arguments if isinstance(x, Expr)]]
        return list(dict.fromkeys(expressions_in(found)))

    def __str__(self) -> str:
        is_single = not isinstance(self.threads, Expr) and self.threads == 1
        threads = "one thread" if is_single else "torch's threads"
        sizes = " at the recorded sizes" if isinstance(self.shared_bytes, Expr) else ""
        return (
            f"{amount(len(self.steps), 'step')} of {amount(len(self.kernels), 'kernel')}, "
            f"on {threads}, "
            f"with an arena of {hint(self.shared_bytes):,} bytes{sizes}"
        )

    def listing(self) -> str:
        symbols = {kernel: f"{kernel.name}_{n}" for n, kernel in enumerate(self.kernels)}
        bases = {ZERO: "", ARENA: "arena + ", PRIVATE: "private + "}
        lines = [str(self)]
        for kernel, arguments, threads, waits in self.steps:
            words = [
                bases.get(slot, f"tensor{slot - FIRST_FREE_SLOT} + ")
                + (symbols[addend] if isinstance(addend, Kernel) else f"{addend!s:.40}")
                for slot, addend in arguments
            ]
            named = {0: 1, EACH_ALONE: "each alone"}
            most = threads if isinstance(threads, Expr) else named.get(threads, threads)
            if waits:
                lines.append("barrier")
            lines.append(f"{symbols[kernel]}({', '.join(words)})  # threads: {most!s:.40}")
        return "\n".join(lines)


def assemble(
    steps: Sequence[Step], inputs: Collection[Buffer], outputs: Sequence[Buffer], fails_first: bool
) -> Program:
    touched = [buffers_of(step) for step in steps]
    named = {buffer for buffers in touched for buffer in buffers}
    inputs = [buffer for buffer in inputs if buffer in named]
    shared, shared_bytes = arena.plan(_only(touched, Storage.ARENA), ARENA_HEAD)
    private, private_bytes = arena.plan(_only(touched, Storage.PRIVATE), 0)
    places = {FAILURE: Argument(ARENA, FAILURE_OFFSET)}
    places |= {x: Argument(slot, 0) for slot, x in enumerate((*inputs, *outputs), FIRST_FREE_SLOT)}
    places |= {buffer: Argument(ARENA, block.offset) for buffer, block in shared.items()}
    places |= {buffer: Argument(PRIVATE, block.offset) for buffer, block in private.items()}

    def argument(given: Any) -> Argument:
        if not isinstance(given, Operand):
            return Argument(ZERO, given)
        slot, start = places[given.memory.alias or given.memory]
        return Argument(slot, arena.added(start, given.offset * given.dtype.itemsize))

    teams = [EACH_ALONE if step.is_replicated else step.work // WORK_PER_THREAD for step in steps]
    threads, holds_gil = _team([step for step in steps if not step.is_replicated])
    is_single = not isinstance(threads, Expr) and threads == 1
    waits = [False] * len(steps) if is_single else _waits(steps, teams, touched, shared)
    table = tuple(
        ProgramStep(step.kernel, tuple(map(argument, step.arguments)), team, wait)
        for step, team, wait in zip(steps, teams, waits)
    )
    return Program(
        table,
        inputs,
        shared_bytes,
        private_bytes,
        threads,
        holds_gil,
        FAILURE in named,
        fails_first,
    )


def buffers_of(step: Step) -> dict[Buffer, None]:
    operands = (argument for argument in step.arguments if isinstance(argument, Operand))
    return {operand.memory.alias or operand.memory: None for operand in operands}


def _only(touched: Sequence[Collection[Buffer]], place: Storage) -> list[list[Buffer]]:
    return [[x for x in buffers if x.place is place and x is not FAILURE] for buffers in touched]


def _team(steps: Sequence[Step]) -> tuple[Any, Any]:
    """How many threads the program could use, and whether it is short enough to keep the GIL."""
    fixed = [step.work for step in steps if not isinstance(step.work, Expr)]
    varying: Any = collections.Counter(step.work for step in steps if isinstance(step.work, Expr))
    shared = sum(work for work in fixed if work >= 2 * WORK_PER_THREAD)
    known = shared, max(fixed, default=0), tuple(varying.values())
    total = sum(fixed) + sum(work * count for work, count in varying.items())
    if not varying:
        return most_threads(*known), total < WORK_WITHOUT_GIL
    scope = next(iter(varying)).scope
    threads = scope.applied(
        most_threads, (*known, *varying), most_threads(*known, *hint([*varying]))
    )
    return threads, scope.applied(
        operator.lt, (total, WORK_WITHOUT_GIL), hint(total) < WORK_WITHOUT_GIL
    )


def most_threads(shared: int, largest: int, counts: tuple[int, ...], *works: int) -> int:
    """`shared` and `largest` sum up the steps of fixed size. `counts[i]` others have `works[i]`."""
    for work, count in zip(works, counts):
        if work >= 2 * WORK_PER_THREAD:
            shared, largest = shared + work * count, max(largest, work)
    return max(largest // WORK_PER_THREAD, 1) if shared >= WORK_FOR_A_TEAM else 1


def _waits(
    steps: Sequence[Step],
    teams: Sequence[Any],
    touched: Sequence[Collection[Buffer]],
    blocks: dict[Buffer, arena.ArenaBlock],
) -> list[bool]:
    """Which steps need a barrier first, since another thread may still be at their memory."""

    def memory(buffers: Collection[Buffer]) -> set[Any]:
        return {blocks.get(x, x) for x in buffers if x.place is not Storage.PRIVATE}

    waits: list[bool] = []
    pending: list[tuple[bool, set[Any], set[Any]]] = []  # The steps since the last barrier.
    for step, team, buffers in zip(steps, teams, touched):
        is_shared, seen = step.is_replicated or isinstance(team, Expr) or team > 1, memory(buffers)
        written = memory([x.alias or x for x in step.writes or ()]) & seen
        # Steps for one thread all run on the first, so nothing need separate them.
        clashes = any(
            FAILURE in was_written or was_written & seen or written & was_seen
            for was_shared, was_written, was_seen in pending
            if is_shared or was_shared
        )
        wait = step.writes is None or len(pending) >= _MOST_PENDING or clashes
        written = {FAILURE} if step.writes is None else written
        pending = [*(() if wait else pending), (is_shared, written, seen)]
        waits.append(wait)
    return waits

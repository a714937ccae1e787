"""A program: compiled kernels, a plan of the arena, and the table that the driver walks."""

from __future__ import annotations

import array
import itertools
import struct
from collections.abc import Collection, Sequence

from eagertrace.graph.codegen.kernel import Kernel, Operand
from eagertrace.graph.codegen.loops.statements import Buffer, Step, Storage
from eagertrace.graph.codegen.loops.steps import FAILURE
from eagertrace.graph.ir.printer import amount
from eagertrace.graph.progress import counted
from eagertrace.graph.runtime import driver

# Amounts of work, in vector instructions.
WORK_PER_THREAD = 6000  # Less does not pay for a barrier and for sharing data between cores.
WORK_FOR_A_TEAM = 24_000  # Less does not pay for waking other threads.
WORK_WITHOUT_GIL = 100_000  # For less, getting the lock back could take longer than the work.
ALIGNMENT = 64
_MOST_PENDING = 16  # Steps between two barriers, which keeps planning linear.


class Program:
    def __init__(
        self,
        steps: Sequence[Step],
        inputs: Collection[Buffer],
        outputs: Sequence[Buffer],
        fails_first: bool,
    ) -> None:
        self.fails_first = fails_first  # Then nothing has been written when it fails.
        self._steps = steps
        touched = [_buffers(step) for step in steps]
        named = {buffer for buffers in touched for buffer in buffers}
        self.inputs = [buffer for buffer in inputs if buffer in named]
        self.may_fail = FAILURE in named
        self.steps = len(steps)
        teams = [max(step.work // WORK_PER_THREAD, 1) for step in steps]
        shared_work = sum(step.work for step, team in zip(steps, teams) if team > 1)
        is_parallel = shared_work >= WORK_FOR_A_TEAM and driver.has_team()
        self.most_threads = max(teams, default=1) if is_parallel else 1
        self.holds_gil = sum(step.work for step in steps) < WORK_WITHOUT_GIL

        places = {FAILURE: (driver.ARENA, driver.FAILURE_OFFSET)}
        for slot, buffer in enumerate((*self.inputs, *outputs), driver.FIRST_FREE_SLOT):
            places[buffer] = slot, 0
        shared, self.shared_bytes = _plan(touched, Storage.ARENA, driver.ARENA_HEAD)
        private, self.private_bytes = _plan(touched, Storage.PRIVATE, 0)
        places |= {buffer: (driver.ARENA, offset) for buffer, offset in shared.items()}
        places |= {buffer: (driver.PRIVATE, offset) for buffer, offset in private.items()}

        mentioned = (each for step in steps for each in (step.kernel, *step.arguments))
        kernels = dict.fromkeys(each for each in mentioned if isinstance(each, Kernel))
        self.code = {kernel: driver.compile_kernel(kernel) for kernel in counted(kernels, "kernel")}
        self.table = array.array("q", [len(steps), self.shared_bytes, self.private_bytes])
        waits = _waits(steps, teams, touched, shared) if is_parallel else [False] * len(steps)
        for (kernel, arguments, *_), team, wait in zip(steps, teams, waits):
            assert len(arguments) <= driver.MOST_ARGUMENTS
            self.table.extend((self.code[kernel].address("kernel"), team, wait, len(arguments)))
            for argument in arguments:
                if isinstance(argument, Operand):
                    slot, offset = places[argument.memory.alias or argument.memory]
                    self.table.extend((slot, offset + argument.offset * argument.dtype.itemsize))
                elif isinstance(argument, Kernel):
                    self.table.extend((driver.ZERO, self.code[argument].address("kernel")))
                elif isinstance(argument, float):
                    self.table.extend(
                        (driver.ZERO, *struct.unpack("q", struct.pack("d", argument)))
                    )
                else:
                    self.table.extend((driver.ZERO, argument))

    def __str__(self) -> str:
        threads = "one thread" if self.most_threads == 1 else "torch's threads"
        return (
            f"{amount(self.steps, 'step')} of {amount(len(self.code), 'kernel')}, on {threads}, "
            f"with an arena of {self.shared_bytes:,} bytes"
        )

    def listing(self) -> str:
        return "\n".join([str(self), *(step.kernel.name for step in self._steps)])


def _buffers(step: Step) -> dict[Buffer, None]:
    operands = (argument for argument in step.arguments if isinstance(argument, Operand))
    return {operand.memory.alias or operand.memory: None for operand in operands}


def _waits(
    steps: Sequence[Step],
    teams: Sequence[int],
    touched: Sequence[Collection[Buffer]],
    offsets: dict[Buffer, int],
) -> list[bool]:
    """Which steps need a barrier first, since another thread may still be at their memory."""

    def overlap(a: Buffer, b: Buffer) -> bool:
        if a in offsets and b in offsets:
            return -_size(a) < offsets[a] - offsets[b] < _size(b)
        return a is b and a.place is not Storage.PRIVATE

    def clash(writes: Collection[Buffer], buffers: Collection[Buffer]) -> bool:
        return any(overlap(a, b) for a in writes for b in buffers)

    waits: list[bool] = []
    pending: list[tuple[int, Collection[Buffer], Collection[Buffer]]] = []
    for step, team, buffers in zip(steps, teams, touched):
        writes = [b.alias or b for b in step.writes or () if (b.alias or b) in buffers]
        # Steps for one thread all run on the first, so nothing need separate them.
        rivals = [each for each in pending if max(team, each[0]) > 1]
        is_unknown = step.writes is None
        wait = (
            is_unknown
            or len(pending) >= _MOST_PENDING
            or any(
                FAILURE in written or clash(written, buffers) or clash(writes, seen)
                for _, written, seen in rivals
            )
        )
        pending = [*(() if wait else pending), (team, [FAILURE] if is_unknown else writes, buffers)]
        waits.append(wait)
    return waits


def _plan(
    touched: Sequence[Collection[Buffer]], place: Storage, start: int
) -> tuple[dict[Buffer, int], int]:
    """Give each buffer an offset for the steps from its first to its last, and tell the top."""
    last = {buffer: number for number, buffers in enumerate(touched) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    heap = _Heap(start)
    for number, buffers in enumerate(touched):
        here = [buffer for buffer in buffers if buffer.place is place and buffer is not FAILURE]
        for buffer in here:
            if buffer not in offsets:
                offsets[buffer] = heap.allocate(_size(buffer))
        for buffer in here:
            if last[buffer] == number:
                heap.release(offsets[buffer], offsets[buffer] + _size(buffer))
    return offsets, heap.top


def _size(buffer: Buffer) -> int:
    return -(-max(buffer.count, 1) * buffer.dtype.itemsize // ALIGNMENT) * ALIGNMENT


class _Heap:
    """Best fit among the holes made last, which are the likeliest to be in cache."""

    def __init__(self, top: int) -> None:
        self.top = top
        self._ends: dict[int, int] = {}
        self._starts: dict[int, int] = {}

    def allocate(self, size: int) -> int:
        recent = itertools.islice(reversed(self._ends.items()), 32)
        fitting = [(end - start, start) for start, end in recent if end - start >= size]
        start = min(fitting)[1] if fitting else self._starts.get(self.top, self.top)
        end = self._close(start) if start in self._ends else start
        if start + size < end:
            self.release(start + size, end)
        self.top = max(self.top, start + size)
        return start

    def release(self, start: int, end: int) -> None:
        if end in self._ends:
            end = self._close(end)
        if start in self._starts:
            start = self._starts[start]
            self._close(start)
        self._ends[start], self._starts[end] = end, start

    def _close(self, start: int) -> int:
        end = self._ends.pop(start)
        del self._starts[end]
        return end

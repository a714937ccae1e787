"""Run a chain of steps band by band, so that what they hand on never leaves a core's cache.

Each thread takes its share of the last step's result a band at a time, and has each earlier step
make just what that band needs, in a small buffer of the thread's own. The kernels are the usual
ones, given addresses that are shifted to match. No thread waits for another within a chain.
"""

from __future__ import annotations

import bisect
import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from eagertrace.graph.codegen.cpu.axes import ceil_div, unravel
from eagertrace.graph.codegen.kernel import Kernel, KernelCall, Operand, Reach
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import I8, I64, Register, pointer
from eagertrace.graph.codegen.loops.statements import Buffer, Step, Storage
from eagertrace.graph.codegen.loops.steps import FAILURE
from eagertrace.ops.variables.expressions import varies

_MOST_STAGES = 8
_LARGE = 0.5  # Bands pay if each thread's share of a buffer would fill more of its cache.
_ROOM = 0.4  # How much of that cache the bands of a chain may fill.
# For each thread. Where two threads' shares meet, both make the lines that their windows share.
_FEWEST_PARTS = 12


def in_bands(steps: Sequence[Step]) -> list[Step]:
    uses = collections.Counter(buffer for step in steps for buffer in _buffers(step))
    done: list[Step] = []
    chain: list[Step] = []
    between: list[Step] = []  # Since the end of the chain, such as the packing of the next weight.
    for step in steps:
        if not step.banding or varies(step.work):
            between.append(step)
            continue
        if not (chain and _continues(chain, step, uses) and _can_precede(between, chain)):
            done += _finished(chain)
            chain = []
        done += between
        chain, between = [*chain, step], []
    return [*done, *_finished(chain), *between]


def _finished(chain: list[Step]) -> list[Step]:
    return [_joined(chain)] if len(chain) > 1 else chain


def _can_precede(steps: list[Step], chain: list[Step]) -> bool:
    """Whether the steps only fill scratch memory, from nothing that the chain makes."""
    made = {buffer for step in chain for buffer in _written(step)}
    touched = {buffer for step in chain for buffer in _buffers(step)}
    for step in steps:
        if step.writes is None or not made.isdisjoint(_buffers(step)):
            return False
        for buffer in _written(step).intersection(_buffers(step)):
            if buffer.outlives_call or buffer is FAILURE or buffer in touched:
                return False
    return True


def _buffer(argument: Any) -> Buffer | None:
    return argument.memory.alias or argument.memory if isinstance(argument, Operand) else None


def _buffers(step: Step) -> list[Buffer]:
    return [buffer for buffer in map(_buffer, step.arguments) if buffer]


def _written(step: Step) -> set[Buffer]:
    """Any step that is given the failure word may set it."""
    return {*(step.writes or ()), *({FAILURE} & {*_buffers(step)})}


def _continues(chain: list[Step], step: Step, uses: collections.Counter[Buffer]) -> bool:
    """Whether the step alone reads the chain's result, and nothing else comes between them."""
    maker, reader, threads = chain[-1].banding, step.banding, torch.get_num_threads()
    if not (maker and maker.part and reader and reader.reach) or len(chain) == _MOST_STAGES:
        return False
    source = step.arguments[0]
    handed: Any = _buffer(source)
    return (
        _written(chain[-1]) == {handed}
        and handed.place is Storage.ARENA
        and uses[handed] == 2
        and source.offset == 0
        and ceil_div(handed.count, maker.part) == maker.parts
        and handed.count * handed.dtype.itemsize > threads * _LARGE * jit.target().cache_bytes
        and reader.parts >= threads * _FEWEST_PARTS
        and all(_written(step).isdisjoint(_buffers(earlier)) for earlier in chain)
    )


class _Link(NamedTuple):
    """The words by which the kernel of a chain knows one of its steps. Sizes are in bytes."""

    kernel: Any
    first_word: Any  # Where its own arguments start.
    parts: Any
    # The last stage has none of the rest.
    result_word: Any = 0
    part: Any = 0
    buffer: Any = 0


_WORDS_PER_STAGE = len(_Link._fields) + len(Reach._fields)


def _joined(chain: list[Step]) -> Step:
    bandings: list[Any] = [step.banding for step in chain]
    handed: list[Any] = [_buffer(step.arguments[0]) for step in chain[1:]]
    sizes = [banding.part * buffer.dtype.itemsize for banding, buffer in zip(bandings, handed)]
    reaches = [
        banding.reach._replace(line=banding.reach.line * step.arguments[0].dtype.itemsize)
        for step, banding in zip(chain[1:], bandings[1:])
    ]

    def rooms(band: int) -> list[int]:
        """For each buffer, the most bytes that so many parts of the last step can need."""
        found = []
        for size, reach in zip(reversed(sizes), reversed(reaches)):
            skipped = max(reach.lines - reach.parts * reach.stride, 0)  # At the end of each image.
            lines = (band - 1) * reach.stride + reach.extent
            lines += ceil_div(band - 1, reach.parts) * skipped
            band = ceil_div(lines * reach.line, size) + 1
            found.append(band * size)
        return found[::-1]

    bands, room = range(1, bandings[-1].parts), _ROOM * jit.target().cache_bytes
    band = max(bisect.bisect(bands, room, key=lambda band: sum(rooms(band))), 1)
    table: list[Any] = []
    words: list[Any] = []
    for number, (step, banding) in enumerate(zip(chain, bandings)):
        first = len(chain) * _WORDS_PER_STAGE + len(words)
        stage, reach = _Link(step.kernel, first, banding.parts), Reach(0, 0, 0, 0, 0, 0)
        if number < len(handed):
            position = [*map(_buffer, step.arguments)].index(handed[number])
            own = Operand(
                Buffer(Storage.PRIVATE, torch.uint8, rooms(band)[number]), torch.uint8, (), ()
            )
            stage = stage._replace(result_word=first + position, part=sizes[number], buffer=own)
            reach = reaches[number]
        table += [*stage, *reach]
        words += [0 if _buffer(argument) in handed else argument for argument in step.arguments]
    nodes = [node for step in chain for node in step.nodes]
    work, arguments = sum(step.work for step in chain), [len(chain) - 1, band, *table, *words]
    return Step(Kernel(_emit, ()), arguments, work, nodes, chain[-1].writes)


def _emit(b: Builder, call: KernelCall) -> None:
    last, band, words = call.integer(), call.integer(), call.remaining()
    # In parts of each stage: where its buffer begins, and what it makes for the present band.
    bases, starts, stops = (b.stack(I64, _MOST_STAGES) for _ in range(3))

    def read(number: Register) -> tuple[_Link, Reach]:
        """A stage, and how the next one reads its result."""
        start = words + number * _WORDS_PER_STAGE
        fields: list[Any] = [start[i] for i in range(_WORDS_PER_STAGE)]
        return _Link(*fields[: len(_Link._fields)]), Reach(*fields[len(_Link._fields) :])

    with b.loop(last) as number:
        bases[number] = stops[number] = b.value(0)
    start, stop = call.share(read(last)[0].parts)
    with b.loop(start, stop, band) as first:
        starts[last], stops[last] = first, b.minimum(first + band, stop)
        with b.loop(last) as turn:
            number = last - 1 - turn
            stage, reach = read(number)
            low = _line(b, reach, starts[number + 1], 0) * reach.line // stage.part
            high = _line(b, reach, stops[number + 1] - 1, reach.extent) * reach.line
            low, high = (b.minimum(n, stage.parts) for n in (low, ceil_div(high, stage.part)))
            # What the last band made, and this one needs too, moves to the front.
            made = b.maximum(stops[number], low)
            with b.when(made > low):
                kept = stage.buffer + (low - bases[number]) * stage.part
                b.call("memmove", [stage.buffer, kept, (made - low) * stage.part])
            bases[number], starts[number], stops[number] = low, made, b.maximum(high, made)
            origin = stage.buffer - low * stage.part
            words[stage.result_word] = words[read(number + 1)[0].first_word] = origin
        with b.loop(last + 1) as number:
            stage, count = read(number)[0], stops[number] - starts[number]
            own = words + stage.first_word
            b.call(stage.kernel.to(pointer(I8)), [own, starts[number], stage.parts, count])


def _line(b: Builder, reach: Reach, part: Register, offset: Register | int) -> Register:
    """The line at some offset into what a part reads, or the nearest end of its image."""
    image, place = unravel(part, [reach.parts])
    line = place * reach.stride - reach.padding + offset
    return image * reach.lines + b.minimum(b.maximum(line, 0), reach.lines)

"""The small native function that walks a program's table of steps, alone or in a team.

Its one argument is the program's frame. A word of the table is a slot of that frame, a second slot
and a constant, which are added up. So the table holds neither a tensor's address nor a size.

    table:  the count of steps, and then for each step
            its kernel, whether a barrier comes first, the count of its arguments,
            the word for how many threads it could use, and a word for each argument

If that word is `EACH_ALONE`, every thread runs the step as if it were the only one.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterable
from typing import Any

from eagertrace.graph.codegen.kernel import Kernel
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.builder import Builder, Module
from eagertrace.graph.codegen.llvm.values import BOOL, I8, I32, I64, Register, pointer
from eagertrace.graph.codegen.program import (
    ARENA,
    BARRIER_OFFSET,
    EACH_ALONE,
    FAILURE_OFFSET,
    PRIVATE,
    PRIVATE_BYTES,
    SHARED_BYTES,
    TABLE,
    THREADS,
)
from eagertrace.graph.codegen.specs import define_kernel
from eagertrace.ops.private import system
from eagertrace.ops.private.assumptions import Mismatch, assumption

MOST_ARGUMENTS = 4096
_SPINS = 1000  # Then a waiting thread gives its core away, in case the awaited one has none.
_WORDS = pointer(I64)
# Intel's `ident_t`: four numbers, of which the second says that C calls, and a place in no source.
_NO_SOURCE = ctypes.create_string_buffer(b";unknown;unknown;0;0;;")
_SOURCE_PLACE = (ctypes.c_uint64 * 3)(2 << 32, 0, ctypes.addressof(_NO_SOURCE))


def compile_kernels(kernels: Iterable[Kernel]) -> dict[Kernel, jit.Code]:
    definitions: dict[Any, jit.Define] = {x: functools.partial(define_kernel, x) for x in kernels}
    codes = jit.compile_all(definitions)
    return {kernel: codes[kernel] for kernel in definitions}


@assumption("Native code runs on one thread.")
def _team() -> dict[str, int]:
    """The addresses of torch's own OpenMP functions. GCC's has one way in, and Intel's another."""
    common = ["omp_get_thread_num", "omp_get_num_threads", system.YIELD]
    intel = ["__kmpc_fork_call", "__kmpc_global_thread_num", "__kmpc_push_num_threads"]
    for names in (["GOMP_parallel"], intel):
        team = {name: system.c_function(name) for name in (*common, *names)}
        if all(team.values()):
            return team
    raise Mismatch("how to start torch's threads")


def has_team() -> bool:
    return bool(_team())


@functools.cache
def _code() -> jit.Code:
    return jit.compile("driver", _define)


def launch_address() -> int:
    """The function that runs a frame, and returns the failure word."""
    return _code().address("launch")


def _define(module: Module) -> None:
    team, walk = _team(), module.function("walk", [_WORDS, I64, I64])
    _emit_walk(walk)

    b = module.function("launch", [_WORDS], I32)
    (frame,) = b.arguments
    head = frame[ARENA].to(_WORDS)
    head[FAILURE_OFFSET // 8] = head[BARRIER_OFFSET // 8] = 0
    for is_parallel in b.branches(frame[THREADS] > 1):
        if is_parallel and team:
            _emit_team(b, walk, team)
        else:
            b.call(walk, [frame, 0, 1])
    b.ret(head[FAILURE_OFFSET // 8].to(I32))


def _emit_team(b: Builder, walk: Builder, team: dict[str, int]) -> None:
    def symbol(name: str) -> Register:
        return b.imported(name, team[name])

    (frame,) = b.arguments
    is_gnu = "GOMP_parallel" in team
    member = b.module.function("member", [_WORDS] if is_gnu else [I64, I64, _WORDS])
    # The team may be smaller than was asked for.
    thread = member.call(symbol("omp_get_thread_num"), [], I32).to(I64)
    threads = member.call(symbol("omp_get_num_threads"), [], I32).to(I64)
    member.call(walk, [member.arguments[-1], thread, threads])
    size, start = frame[THREADS].to(I32), b.address_of(member)
    if is_gnu:
        b.call(symbol("GOMP_parallel"), [start, frame, size, b.constant(0, I32)])
        return
    place = b.imported("source_place", ctypes.addressof(_SOURCE_PLACE))
    caller = b.call(symbol("__kmpc_global_thread_num"), [place], I32)
    b.call(symbol("__kmpc_push_num_threads"), [place, caller, size])
    fork = symbol("__kmpc_fork_call")
    b.do(f"call void (ptr, i32, ptr, ...) {fork.name}({place}, i32 1, {start}, {frame})")


def _emit_walk(b: Builder) -> None:
    frame, thread, threads = b.arguments
    table = frame[TABLE].to(_WORDS)
    private = frame[ARENA] + frame[SHARED_BYTES] + thread * frame[PRIVATE_BYTES]
    words = b.stack(I64, MOST_ARGUMENTS)
    cursor, arrivals = b.variable(table + 1), b.variable(0)
    # Between steps that all turn out to be for the first thread alone, a barrier can be put off.
    is_owed, has_shared = b.variable(False, BOOL), b.variable(False, BOOL)

    def word(at: Register) -> Register:
        base = b.select(at[0] == PRIVATE, private, frame[b.maximum(at[0], 0)])
        return base + frame[at[1]] + at[2]

    with b.loop(table[0]):
        step = cursor.value
        wanted, count = word(step + 3), step[2]
        is_alone = wanted == EACH_ALONE
        team = b.select(is_alone, threads, b.minimum(b.maximum(wanted, 1), threads))
        is_owed.value |= step[1] != 0
        with b.when(is_owed.value & (has_shared.value | (team > 1))):
            arrivals.value += threads
            _emit_barrier(b, (frame[ARENA] + BARRIER_OFFSET).to(_WORDS), arrivals.value)
            is_owed.value = has_shared.value = False
        has_shared.value |= team > 1
        # After a failure the threads skip the work, but still meet at every barrier.
        has_failed = b.atomic_load((frame[ARENA] + FAILURE_OFFSET).to(_WORDS)) != 0
        with b.when((thread < team) & ~has_failed):
            with b.loop(count) as i:
                words[i] = word(step + 6 + 3 * i)
            number, sharers = b.select(is_alone, 0, thread), b.select(is_alone, 1, team)
            b.call(step[0].to(pointer(I8)), [words, number, sharers, 1])
        cursor.value = step + (6 + 3 * count)


def _emit_barrier(b: Builder, counter: Register, everyone: Register) -> None:
    """The counter only grows, so a thread that runs ahead cannot confuse one that lags."""
    b.atomic("add", counter, 1)
    spins = b.variable(0)
    with b.forever() as waiting:
        b.leave(waiting, b.atomic_load(counter) >= everyone)
        spins.value += 1
        b.pause()
        if team := _team():
            with b.when(spins.value > _SPINS):
                b.call(b.imported(system.YIELD, team[system.YIELD]), [], I32)

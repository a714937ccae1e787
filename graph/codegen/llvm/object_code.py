"""From LLVM's text to object code: read from the disk cache, or compiled on several threads."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence

import llvmlite.binding as llvm
import torch

from eagertrace.graph.codegen.llvm.disk_cache import DiskCache
from eagertrace.graph.codegen.llvm.keys import text_key
from eagertrace.graph.codegen.llvm.signals import signals_deferred
from eagertrace.graph.codegen.llvm.target import Target
from eagertrace.graph.progress import counted
from eagertrace.ops.private import llvmlite_private, system
from eagertrace.ops.settings import COLLECTOR

# Kernels arrive vectorised and unrolled, so a few cheap passes are all that they need.
# Not NewGVN: on some kernels it never converges, and LLVM then aborts the process.
_PASSES = ("sroa", "simplify_cfg")
_OPTIMISATION_LEVEL = 2
_MOST_THREADS = 8  # An eighth of the work is done under llvmlite's lock.

_idle_machines: dict[Target, list[llvm.TargetMachine]] = collections.defaultdict(list)

# Loading LLVM runs the constructors of all its passes and targets, which touch 35 MB of it.
system.release_library_pages(llvmlite_private.CODE_ADDRESS)


def object_code(texts: Sequence[str], target: Target) -> list[bytes]:
    """The object file for the text of each module."""
    disk = DiskCache.open()
    keys = {text: cache_key(text, target) for text in texts}
    found = {text: code for text, key in keys.items() if disk and (code := disk.read(key))}

    def build(text: str) -> None:
        found[text] = _compile(text, target)
        if disk is not None:
            disk.write(keys[text], found[text])

    # The longest come first, so that no thread is left with one at the end.
    _share_out(build, sorted(keys.keys() - found.keys(), key=len, reverse=True))
    return [found[text] for text in texts]


def cache_key(text: str, target: Target) -> bytes:
    return text_key(text, target, (_PASSES, _OPTIMISATION_LEVEL))


def assembly(text: str, target: Target) -> str:
    """The module's instructions, for any target that LLVM knows."""
    with _borrowed_machine(target) as machine, _optimised(text, machine) as parsed:
        return str(machine.emit_assembly(parsed))


@signals_deferred()
def _compile(text: str, target: Target) -> bytes:
    with _borrowed_machine(target) as machine, _optimised(text, machine) as parsed:
        return llvmlite_private.emit_object(machine, parsed)


def new_machine(triple: str, cpu: str = "", features: str = "") -> llvm.TargetMachine:
    _initialise_llvm(triple)
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features, opt=_OPTIMISATION_LEVEL, jit=True
    )


@functools.cache
def _initialise_llvm(triple: str) -> None:
    if triple == llvm.get_process_triple():  # The other targets would take up 6 MB.
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()


@contextlib.contextmanager
def _borrowed_machine(target: Target) -> Iterator[llvm.TargetMachine]:
    """A machine serves one thread at a time, and is slow in its first use."""
    idle = _idle_machines[target]
    try:
        machine = idle.pop()
    except IndexError:
        machine = new_machine(target.triple, target.cpu, target.features)
    yield machine
    idle.append(machine)


@contextlib.contextmanager
def _optimised(text: str, machine: llvm.TargetMachine) -> Iterator[llvm.ModuleRef]:
    header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{machine.triple}"\n'
    # LLVM keeps constants until their context goes, so each module gets one of its own.
    with llvm.create_context() as context, llvm.parse_assembly(header + text, context) as parsed:
        parsed.verify()
        with (
            llvm.create_pipeline_tuning_options() as options,
            llvm.create_pass_builder(machine, options) as builder,
            llvm.create_new_module_pass_manager() as passes,
        ):
            for name in _PASSES:
                getattr(passes, f"add_{name}_pass")()
            passes.run(parsed, builder)
        yield parsed


def _share_out(work: Callable[[str], None], texts: Sequence[str]) -> None:
    """Work through them on as many threads as torch may use. None of those outlives this call."""
    pending = counted(texts, "kernel")
    turn = threading.Lock()
    errors: list[BaseException] = []

    def take() -> str | None:
        with turn:
            return None if errors else next(pending, None)

    def serve() -> None:
        try:
            while (text := take()) is not None:
                work(text)
        except BaseException as error:  # It is raised below, in the caller's thread.
            errors.append(error)

    count = min(torch.get_num_threads(), _MOST_THREADS, len(texts))
    # A finalizer that ran in a helper could wait for a lock that this thread holds.
    with COLLECTOR.held(False), contextlib.ExitStack() as helpers:
        with signals_deferred(), contextlib.suppress(RuntimeError):  # No more threads can start.
            for _ in range(count - 1):
                helper = threading.Thread(target=serve, name="eagertrace-compile")
                helper.start()
                helpers.callback(helper.join)
        serve()
    if errors:
        raise errors[0]

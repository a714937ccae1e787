"""Turn modules into machine code that lives exactly as long as something refers to it."""

from __future__ import annotations

import os
import signal
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import torch

from eagertrace.graph.codegen.llvm.builder import Module
from eagertrace.graph.codegen.llvm.target import Target
from eagertrace.ops.private import system

_SIGNALS = signal.valid_signals() & set(signal.Signals)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """An exception such as Ctrl-C's, raised inside llvmlite, can crash it or leave it locked."""
    is_main = threading.current_thread() is threading.main_thread()  # Only it runs handlers.
    handlers = {number: signal.getsignal(number) for number in _SIGNALS if is_main}
    replaced = {number: handler for number, handler in handlers.items() if callable(handler)}
    with ExitStack() as delivery, ExitStack() as restoring:

        def put_off(number: Any, frame: Any) -> None:
            delivery.callback(replaced[number], number, frame)

        for number, handler in replaced.items():
            restoring.callback(system.swap_handler, number, handler)
            system.swap_handler(number, put_off)
        yield


def target() -> Target:
    """The host, or the narrower instruction set that EAGERTRACE_ISA names."""
    return _target(os.environ.get("EAGERTRACE_ISA", ""))


@cache
@_signals_deferred()
def available_targets() -> dict[str, Target]:
    """What this machine can run, widest first."""
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    if triple.startswith(("aarch64", "arm64")):
        features = "+neon,+dotprod" if torch.cpu.get_capabilities().get("dot") else "+neon"
        return {"neon": Target("neon", 16, 32, triple, cpu, features)}
    if not triple.startswith("x86_64"):
        return {"generic": Target("generic", 16, 16, triple, cpu, "")}
    has = llvm.get_host_cpu_features()
    # Processors since VAES came divide quickly. LLVM would still guard each division with a branch
    # to a shorter one, which takes a tenth of the time to compile a kernel.
    features = has.flatten() + ",-idivq-to-divl" * bool(has.get("vaes"))
    targets = {}
    if all(has.get(f"avx512{part}") for part in ("f", "vl", "dq", "bw")):
        targets["avx512"] = Target("avx512", 64, 32, triple, cpu, features)
    if has.get("avx2") and has.get("fma"):
        narrow = ("x86-64-v3", "") if targets else (cpu, features)
        targets["avx2"] = Target("avx2", 32, 16, triple, *narrow)
    targets["generic"] = Target("generic", 16, 16, triple, "x86-64", "")
    return targets


def _target(isa: str) -> Target:
    targets = available_targets()
    if isa and isa not in targets:
        raise ValueError(f"EAGERTRACE_ISA is {isa!r}, but this machine runs {', '.join(targets)}")
    return targets[isa or next(iter(targets))]


class Code:
    """The machine code of one module. Its addresses are valid while this object lives."""

    def __init__(self, engine: llvm.ExecutionEngine, module: Module) -> None:
        self._engine, self._linked = engine, module.linked
        self._addresses = {name: engine.get_function_address(name) for name in module.functions}
        weakref.finalize(self, _close, engine).atexit = False

    def address(self, name: str) -> int:
        return self._addresses[name]


@_signals_deferred()
def _close(engine: llvm.ExecutionEngine) -> None:
    engine.close()


_compiled: weakref.WeakValueDictionary[Hashable, Code] = weakref.WeakValueDictionary()
_lock = threading.RLock()


# A child must not inherit LLVM in the middle of a call. Any thread may be freeing code under
# llvmlite's own lock. Those registered last are taken first.
for _each in (llvm.ffi.lib._lock._lock, _lock):
    system.at_fork(
        before=_each.acquire, after_in_parent=_each.release, after_in_child=_each.release
    )


def compile(spec: Hashable, define: Callable[[Module], object], isa: Target | None = None) -> Code:
    """Return the live code for `spec`, or compile the functions that `define` adds to a module.

    Equal specs must define equal code. An interrupted compilation leaves nothing behind.
    """
    isa = isa or target()
    with _lock:
        code = _compiled.get((spec, isa))
        if code is None:
            module = Module(isa)
            define(module)
            code = _compiled[spec, isa] = _load(module)
        return code


def assembly(module: Module) -> str:
    """The module's instructions as text, for any target that LLVM knows."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    with _lock, llvm.create_context() as context, _optimised(module, context) as parsed:
        return str(_shared_machine(module.target).emit_assembly(parsed))


def _machine(isa: Target) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(isa.triple).create_target_machine(
        cpu=isa.cpu, features=isa.features, opt=2, jit=True
    )


_shared_machine = cache(_machine)


def _optimised(module: Module, context: llvm.ContextRef) -> llvm.ModuleRef:
    """Kernels arrive vectorised and unrolled, so a few cheap passes are all that they need."""
    machine = _shared_machine(module.target)
    header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{machine.triple}"\n'
    parsed = llvm.parse_assembly(header + str(module), context)
    try:
        parsed.verify()
        with (
            llvm.create_pipeline_tuning_options() as options,
            llvm.create_pass_builder(machine, options) as builder,
            llvm.create_new_module_pass_manager() as passes,
        ):
            # Not NewGVN: on some kernels it never converges, and LLVM then aborts the process.
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            passes.run(parsed, builder)
    except BaseException:
        parsed.close()  # It must go before its context does.
        raise
    return parsed


@_signals_deferred()
def _load(module: Module) -> Code:
    # LLVM keeps constants until their context goes, so each module gets one of its own.
    with llvm.create_context() as context, _optimised(module, context) as parsed:
        image = _shared_machine(module.target).emit_object(parsed)
    # An engine owns its pages, and frees them when it is collected.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(module.target))
    engine.add_object_file(llvm.ObjectFileRef.from_data(image))
    engine.finalize_object()
    return Code(engine, module)

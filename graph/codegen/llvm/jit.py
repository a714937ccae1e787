"""Link modules into this process, as machine code that lives as long as something refers to it."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cache

import llvmlite.binding as llvm
import torch

from eagertrace.graph.codegen.llvm import object_code
from eagertrace.graph.codegen.llvm.builder import Module, SharedFunction
from eagertrace.graph.codegen.llvm.manifests import Manifests
from eagertrace.graph.codegen.llvm.signals import signals_deferred
from eagertrace.graph.codegen.llvm.target import Target
from eagertrace.graph.stages import is_shown, show
from eagertrace.ops.private import llvmlite_private, system
from eagertrace.ops.private.assumptions import Mismatch, assumption

Define = Callable[[Module], object]  # Adds functions to a module.


def target() -> Target:
    """The host, or the narrower instruction set that EAGERTRACE_ISA names."""
    return _target(os.environ.get("EAGERTRACE_ISA", ""))


@cache
@signals_deferred()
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
    features = has.flatten() + (",-idivq-to-divl" if has.get("vaes") else "")
    # For Intel's, LLVM would split VNNI's 16-bit dot product in two, to shorten a chain of them.
    # Our kernels keep many chains under way.
    features += ",+fast-dpwssd"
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


@assumption("Graphs run on torch's kernels.")
def may_execute() -> bool:
    """A system's policy can forbid new machine code. Calling it would end the process."""
    try:
        with signals_deferred():
            llvm.check_jit_execution()
    except OSError:
        raise Mismatch("how to get executable memory on this system") from None
    return True


class Code:
    """The machine code of one module. Its addresses are valid while this object lives."""

    def __init__(
        self, engine: llvm.ExecutionEngine, functions: Iterable[str], callees: list[Code]
    ) -> None:
        self._engine, self._callees = engine, callees
        self._addresses = {name: engine.get_function_address(name) for name in functions}
        weakref.finalize(self, _close, engine).atexit = False

    def address(self, name: str) -> int:
        return self._addresses[name]


@signals_deferred()
def _close(engine: llvm.ExecutionEngine) -> None:
    engine.close()


# By target and spec, and also by target and the key of a manifest.
_compiled: weakref.WeakValueDictionary[Hashable, Code] = weakref.WeakValueDictionary()
_lock = threading.RLock()


# A child must not inherit LLVM in the middle of a call. Any thread may be freeing code under
# llvmlite's own lock. Those registered last are taken first.
for _each in (llvmlite_private.LOCK, _lock):
    system.at_fork(
        before=_each.acquire, after_in_parent=_each.release, after_in_child=_each.release
    )


def compile(spec: Hashable, define: Define, isa: Target | None = None) -> Code:
    return compile_all({spec: define}, isa)[spec]


def compile_all(
    definitions: Mapping[Hashable, Define], isa: Target | None = None
) -> dict[Hashable, Code]:
    """The live code for each spec, or else new code, for it and the shared functions that it calls.

    Equal specs must define equal code. An interrupted compilation leaves nothing behind.
    """
    isa = isa or target()
    codes: dict[Hashable, Code] = {}
    modules: dict[Hashable, Module] = {}  # Each comes after those that it calls.
    defines: dict[Hashable, Define] = {}
    wants_text = is_shown("llvm") or isa not in available_targets().values()
    manifests = None if wants_text else Manifests.open(isa)

    def require(spec: Hashable, define: Define) -> None:
        if code := _compiled.get((spec, isa)):
            codes[spec] = code
        elif spec not in modules:
            define(module := Module(isa))
            for callee in module.shared_functions:
                require(callee, callee.define)
            modules[spec], defines[spec] = module, define

    with _lock:
        if manifests is not None:
            codes |= _restore_all(definitions, manifests)
        for spec, define in definitions.items():
            require(spec, define)
        if modules:
            texts = [str(module) for module in modules.values()]
            show("llvm", lambda: "\n\n".join(map(_titled, modules, texts)))
            images = object_code.object_code(texts, isa)
            with signals_deferred():
                for (spec, module), image in zip(modules.items(), images):
                    codes[spec] = _compiled[spec, isa] = _load(module, image, codes)
            for (spec, module), text in zip(modules.items(), texts):
                if manifests is not None and (key := manifests.write(defines[spec], module, text)):
                    _compiled[key, isa] = codes[spec]
    return codes


@signals_deferred()
def _restore_all(
    definitions: Mapping[Hashable, Define], manifests: Manifests
) -> dict[Hashable, Code]:
    """Link what the disk has all of, and this process does not have yet."""
    isa, codes = manifests.target, {}
    for spec, define in definitions.items():
        key = None if (spec, isa) in _compiled else manifests.key(define)
        if key is not None and (code := _restore(key, manifests)):
            codes[spec] = _compiled[spec, isa] = code
    return codes


def _restore(key: bytes, manifests: Manifests) -> Code | None:
    isa = manifests.target
    if code := _compiled.get((key, isa)):
        return code
    if (manifest := manifests.read(key)) is None:
        return None
    callees: dict[str, Code | int] = {}
    for symbol, callee in manifest.callees.items():
        if (found := _restore(callee, manifests)) is None:
            return None
        callees[symbol] = found
    code = _compiled[key, isa] = _link(manifest.image, manifest.functions, callees, isa)
    return code


def _titled(spec: Hashable, text: str) -> str:
    """A module's text, under a comment that names the function which wrote it."""
    emit = getattr(spec, "emit", None)
    return f"; {emit.__module__}.{emit.__qualname__}\n{text}" if emit else text


def assembly(module: Module) -> str:
    """The module's instructions as text, for any target that LLVM knows."""
    with _lock:
        return object_code.assembly(str(module), module.target)


def _load(module: Module, image: bytes, codes: Mapping[Hashable, Code]) -> Code:
    imports = {
        symbol: codes[meaning] if isinstance(meaning, SharedFunction) else meaning
        for symbol, meaning in module.imports.items()
    }
    return _link(image, module.functions, imports, module.target)


def _link(
    image: bytes, functions: Iterable[str], imports: Mapping[str, Code | int], isa: Target
) -> Code:
    """Bind an object file's symbols, and link it. LLVM has one table for all symbols."""
    for symbol, meaning in imports.items():
        llvm.add_symbol(symbol, meaning if isinstance(meaning, int) else meaning.address("shared"))
    # An engine owns its pages. It has to start with a module, which it would go on to compile.
    with llvm.parse_assembly("") as empty:
        engine = llvm.create_mcjit_compiler(empty, object_code.new_machine(isa.triple))
        engine.remove_module(empty)
    engine.add_object_file(llvm.ObjectFileRef.from_data(image))
    engine.finalize_object()
    return Code(engine, functions, [each for each in imports.values() if not isinstance(each, int)])

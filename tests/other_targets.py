"""Compiling for a processor and a system that this machine is not. The code is never run."""

import contextlib
import re
from unittest import mock

from eagertrace.graph import compile as pipeline
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.runtime import driver

ARM_TARGETS = {
    "linux-arm64": jit.Target("neon", 16, 32, "aarch64-unknown-linux-gnu", "generic", "+neon"),
    "apple-arm64": jit.Target("neon", 16, 32, "arm64-apple-darwin23", "apple-m1", "+neon,+dotprod"),
}
TARGETS = ARM_TARGETS | {
    "windows-sse2": jit.Target("generic", 16, 16, "x86_64-pc-windows-msvc-elf", "x86-64", "")
}
# What compiled code may call by name: functions that each system's C library has.
_MATH = "pow fmod tan atan atan2 log2 erf sin cos exp log exp2 tanh log1p expm1"
_MATH += " rint floor ceil trunc fma"
C_FUNCTIONS = ["memcmp", "memcpy", "memmove", "memset", "bzero", "__chkstk"]
C_FUNCTIONS += [name + suffix for name in _MATH.split() for suffix in ("", "f")]
_KNOWN = re.compile(f"_?({'|'.join(C_FUNCTIONS)})")


class Listings(dict):
    """The instructions of each module, by what stands for its code."""

    def load(self, module, image, codes):
        assert image
        listing = jit.assembly(module)
        called = set(re.findall(r"\t(?:bl|adrp\tx\d+,)\s(?::got:)?([a-z_]\w*)", listing))
        called |= set(re.findall(r":abs_g0_nc:([a-z_]\w*)", listing))
        called |= set(re.findall(r"\tmovabsq\t\$([a-z_]\w*)", listing))
        own = {prefix + name for name in module.functions for prefix in ("", "_")}
        unknown = [name for name in called - own if not name.startswith(("lCPI", "lJTI"))]
        unknown = [name for name in unknown if name.lstrip("_") != "eagertrace"]  # Its imports.
        assert all(map(_KNOWN.fullmatch, unknown)), unknown
        self[code := mock.Mock(address=lambda name: 64)] = listing
        return code


def _compile_kernels(calls):
    driver.compile_kernels(kernel for program in calls.values() for kernel in program.kernels)


@contextlib.contextmanager
def compiling_for(name, listings):
    """Graphs are planned and compiled for that target, and not loaded."""
    target, load = TARGETS[name], jit._load
    with (
        mock.patch.object(jit, "target", lambda: target),
        mock.patch.object(
            jit, "_load", lambda m, *rest: (listings.load if m.target is target else load)(m, *rest)
        ),
        mock.patch.multiple(pipeline, load=_compile_kernels, use_quick_draws=mock.DEFAULT),
    ):
        yield


@contextlib.contextmanager
def also_compiling_for(name, listings):
    """Each graph is first compiled for that target too."""
    first_stage, errors = pipeline.plan_cuda_graphs, []

    def both(graph):
        with compiling_for(name, listings), mock.patch.object(pipeline, "plan_cuda_graphs"):
            try:
                pipeline.lower(graph.copy())
            except Exception as error:  # A traced function would only warn of it.
                errors.append(error)
        first_stage(graph)

    with mock.patch.object(pipeline, "plan_cuda_graphs", both):
        yield
    if errors:
        raise ExceptionGroup(f"compiling for {name} failed", errors)

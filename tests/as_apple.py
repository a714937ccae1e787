"""A plugin for Linux on Arm: all code is compiled for an Apple M1, linked as Mach-O, and run."""

import ctypes

import llvmlite.binding as llvm
from other_targets import C_FUNCTIONS, TARGETS

from eagertrace.graph.codegen.llvm import jit

_add_symbol = llvm.add_symbol


def pytest_configure():
    jit.available_targets = lambda: {"neon": TARGETS["apple-arm64"]}
    # Mach-O's names start with an underscore. LLVM takes it off only on macOS.
    llvm.add_symbol = lambda name, address: _add_symbol(f"_{name}", address)
    library = ctypes.CDLL("libm.so.6")
    for name in filter(lambda name: hasattr(library, name), C_FUNCTIONS):
        llvm.add_symbol(name, ctypes.cast(library[name], ctypes.c_void_p).value)

"""The insides of llvmlite that we rely on: the lock around its calls, and a way past it."""

import ctypes

import llvmlite.binding as llvm
from llvmlite.binding import ffi

LOCK = ffi.lib._lock._lock
_emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory
_emit_unlocked = getattr(_emit, "_cfn", _emit)
CODE_ADDRESS = ctypes.cast(_emit_unlocked, ctypes.c_void_p).value or 0  # Some place in the library.


def emit_object(machine: llvm.TargetMachine, module: llvm.ModuleRef) -> bytes:
    """`machine.emit_object(module)` without the lock, which would let only one thread compile.

    LLVM allows that if no other thread uses this machine or the module's context.
    """
    with ffi.OutputString() as error:
        if not (buffer := _emit_unlocked(machine, module, 1, error)):
            raise RuntimeError(str(error))
    try:
        start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)

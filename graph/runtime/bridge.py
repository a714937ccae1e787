"""Native functions that Python calls as it calls `len`, for a tenth of the cost of ctypes.

Each is compiled once, and bound to a table of 64-bit words that says what to do.
"""

from __future__ import annotations

import array
import ctypes
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.builder import Builder, Module
from eagertrace.graph.codegen.llvm.values import F64, I8, I32, I64, Register, pointer
from eagertrace.graph.codegen.program import FIRST_FREE_SLOT, HOLDS_GIL
from eagertrace.graph.runtime import driver
from eagertrace.ops.private import cpython_private, torch_catalog, torch_layout, torch_tensors

READ, WRITTEN, NUMBER = range(3)  # What a program takes in a slot.
_WORDS = pointer(I64)


def stamp(
    words: Iterable[tuple[int, int]], spans: Sequence[tuple[int, bytes]] = ()
) -> Callable[[], bool]:
    """A test that words, and then spans of bytes, hold what is given with their addresses.

    It stops at the first difference, so a pointer may be followed by what it points to.
    """
    if not jit.may_execute():
        expected = [*((at, word.to_bytes(8, sys.byteorder)) for at, word in words), *spans]
        return lambda: all(ctypes.string_at(at, len(held)) == held for at, held in expected)
    pairs = [each for pair in words for each in pair]
    bounds = [each for address, content in spans for each in (address, len(content))]
    table = array.array("Q", [len(pairs) // 2, len(spans), *pairs, *bounds]).tobytes()
    return _bound("stamp", table + b"".join(content for _, content in spans))


def launcher(slots: Sequence[int]) -> Callable[..., int]:
    """Takes a frame's address and an operand for each free slot, and gives the failure word."""
    if torch_layout.data_getters() is None:
        return functools.partial(_launch_through_ctypes, slots)
    table = [driver.launch_address(), *slots]
    return _bound("enter", array.array("q", table).tobytes())


def _launch_through_ctypes(slots: Sequence[int], frame: int, *operands: Any) -> int:
    first = frame + 8 * FIRST_FREE_SLOT
    # Asking to write may move memory that is shared copy-on-write, so it comes first.
    for position in sorted(range(len(slots)), key=lambda position: slots[position] != WRITTEN):
        kind, operand, slot = slots[position], operands[position], first + 8 * position
        if kind == NUMBER:
            ctypes.c_double.from_address(slot).value = operand
        else:
            address = operand.data_ptr() if kind == WRITTEN else torch_tensors.read_pointer(operand)
            ctypes.c_size_t.from_address(slot).value = address
    return ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_size_t)(driver.launch_address())(frame)


def _bound(name: str, table: bytes) -> Any:
    return cpython_private.builtin(name, _code().address(name), table)


@functools.cache
def _code() -> jit.Code:
    return jit.compile("bridge", _define)


def _define(module: Module) -> None:
    emitters = {"stamp": _emit_stamp}
    if torch_layout.data_getters() is not None:
        emitters["enter"] = _emit_enter
    for name, emit in emitters.items():
        b = module.function(name, [I64, _WORDS, I64], I64)
        emit(b, _python(b, "PyBytes_AsString", b.arguments[0], returns=_WORDS))


def _python(b: Builder, name: str, *arguments: Any, returns: Any = I64) -> Register:
    return b.call(b.imported(name, cpython_private.c_function(name)), arguments, returns)


def _emit_stamp(b: Builder, table: Register) -> None:
    with b.loop(table[0]) as i, b.when(table[2 + 2 * i].to(_WORDS)[0] != table[3 + 2 * i]):
        b.ret(_python(b, "PyBool_FromLong", 0))
    spans = table + (2 + 2 * table[0])
    content = b.variable((spans + 2 * table[1]).to(pointer(I8)))
    with b.loop(table[1]) as i:
        address, size = spans[2 * i].to(pointer(I8)), spans[2 * i + 1]
        with b.when(b.call("memcmp", [address, content.value, size], I32) != 0):
            b.ret(_python(b, "PyBool_FromLong", 0))
        content.value += size
    b.ret(_python(b, "PyBool_FromLong", 1))


def _handle(tensor: Register) -> Register:
    return (tensor + torch_layout.HANDLE_OFFSET).to(_WORDS)


def _emit_type_checks(b: Builder, kinds: Register, operands: Register, count: Register) -> None:
    """A model's hundreds of tensors are out of cache, so this also fetches them all at once."""
    with b.loop(count) as i, b.when(kinds[i] != NUMBER):
        base = b.imported("TensorBase", id(torch_catalog.TensorBase))
        cls = (operands[i] + cpython_private.TYPE_OFFSET).to(_WORDS)[0]
        with b.when(_python(b, "PyType_IsSubtype", cls, base, returns=I32) == 0):
            _python(b, "PyErr_BadArgument", returns=I32)
            b.ret(0)
        for offset in range(0, torch_layout.TENSOR_BYTES, 64):
            b.prefetch((_handle(operands[i])[0] + offset).to(_WORDS))
    with b.loop(count) as i, b.when(kinds[i] != NUMBER):
        storage = (_handle(operands[i])[0] + torch_layout.STORAGE_OFFSET).to(_WORDS)[0]
        for offset in range(0, torch_layout.STORAGE_BYTES, 64):
            b.prefetch((storage + offset).to(_WORDS))


def _emit_enter(b: Builder, table: Register) -> None:
    _, arguments, count = b.arguments
    frame = _python(b, "PyLong_AsVoidPtr", arguments[0], returns=_WORDS)
    slots, getters = frame + FIRST_FREE_SLOT, torch_layout.data_getters()
    assert getters is not None
    _emit_type_checks(b, table + 1, arguments + 1, count - 1)
    # Asking to write may move memory that is shared copy-on-write, so it comes first.
    for kind, getter in ((WRITTEN, "mutable"), (READ, "const")):
        with b.loop(count - 1) as i, b.when(table[1 + i] == kind):
            handle = _handle(arguments[1 + i])
            get = b.imported(f"get_{getter}_data", getters[getter])
            with b.when(b.call(get, [handle, slots + i], I32) != 0):
                b.ret(_python(b, "PyErr_NoMemory"))
            if kind == READ:
                with b.when(slots[i] == 0):  # Its memory was released, as a sharded weight's is.
                    b.ret(_python(b, "PyErr_NoMemory"))
    with b.loop(count - 1) as i, b.when(table[1 + i] == NUMBER):
        slots[i] = _python(b, "PyFloat_AsDouble", arguments[1 + i], returns=F64).bitcast(I64)
    thread = b.variable(0)
    with b.when(frame[HOLDS_GIL] == 0):
        thread.value = _python(b, "PyEval_SaveThread")
    failure = b.call(table[0].to(pointer(I8)), [frame], I32).to(I64)
    with b.when(frame[HOLDS_GIL] == 0):
        _python(b, "PyEval_RestoreThread", thread.value, returns=None)
    b.ret(_python(b, "PyLong_FromLong", failure))

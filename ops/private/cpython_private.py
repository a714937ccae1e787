"""Everything that eagertrace knows of CPython's insides: frames, bytecode and object layouts.

`cpython_checks` tries it. Memory is written only to exchange a number for an equal one.
A *word* is the index of eight bytes of it in `WORDS` and `OBJECTS`.
"""

import ctypes
import dis
import functools
import importlib
import inspect
import logging
import os
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, MemberDescriptorType
from typing import Any

VERSION = sys.version_info[:2]
IS_TESTED = (
    sys.implementation.name == "cpython"
    and (3, 11) <= VERSION <= (3, 14)
    and object.__basicsize__ == 16
    and not sysconfig.get_config_var("Py_GIL_DISABLED")
)
TYPE_OFFSET = object.__basicsize__ - 8  # An object's header ends with its class.

# Memory starts at 8, since buffers at address 0 count as missing.
_LENGTH = sys.maxsize >> 10
WORDS = memoryview((ctypes.c_uint64 * _LENGTH).from_address(8)).cast("B").cast("Q")


class _TaggedObjects:
    """From 3.14 on, the low bits of a reference in a frame say who owns it."""

    def __getitem__(self, word: int) -> Any:
        return ctypes.cast(WORDS[word] & ~3, ctypes.py_object).value


OBJECTS: Any = (ctypes.py_object * _LENGTH).from_address(8)
NULL = 0
if VERSION >= (3, 14):
    OBJECTS, NULL = _TaggedObjects(), 1


def word_at(address: int) -> int:
    return (address >> 3) - 1


def address_of(word: int) -> int:
    return (word + 1) << 3


# Frames

FUNCTION_OFFSET = 0 if VERSION == (3, 11) else 2
LOCALS_OFFSET = 10 if VERSION >= (3, 14) else 9
STACK_TOP_OFFSET = 8  # On 3.11 its low half counts the locals and the operands.
KNOWS_STACK_TOP = VERSION == (3, 11)


def frame_word(frame: FrameType) -> int:
    """Where the interpreter's data for a running frame begin."""
    return (WORDS[(id(frame) >> 3) + 2] >> 3) - 1


def function_of(frame: FrameType) -> FunctionType:
    return OBJECTS[frame_word(frame) + FUNCTION_OFFSET]


def local_count(code: CodeType) -> int:
    return len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)


def locals_of(frame: FrameType) -> list[Any]:
    """By position, with None for one that is not set. `f_locals` would write to the cells."""
    first = frame_word(frame) + LOCALS_OFFSET
    words = range(first, first + frame.f_code.co_nlocals)
    return [None if WORDS[word] == NULL else OBJECTS[word] for word in words]


def reference_words(holder: FrameType | tuple[Any, ...]) -> list[int]:
    """Where a tuple has its items, or a running frame the variables that are set."""
    if isinstance(holder, tuple):
        first, count = word_at(id(holder) + tuple.__basicsize__), tuple.__len__(holder)
    elif VERSION >= (3, 14) and holder.f_code.co_flags & inspect.CO_GENERATOR:
        return []  # Its operands may borrow from them for as long as it is suspended.
    else:
        first, count = frame_word(holder) + LOCALS_OFFSET, local_count(holder.f_code)
    return [word for word in range(first, first + count) if WORDS[word] != NULL]


def arguments_of(frame: FrameType, count: int) -> list[Any]:
    """The first arguments of a frame that is just starting."""
    code, first = frame.f_code, frame_word(frame) + LOCALS_OFFSET
    values = [OBJECTS[word] for word in range(first, first + count)]
    if not (cells := code.co_cellvars):
        return values
    return [x.cell_contents if name in cells else x for name, x in zip(code.co_varnames, values)]


# Bytecode

_JUMPS = frozenset(dis.hasjrel)
_ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD"}
_ENDS |= {"JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_LEAVING = {dis.opmap.get(name) for name in ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE")}


def instructions(code: CodeType) -> Iterator[tuple[int, str, int]]:
    """The offset at which each instruction is reported, its name and its argument."""
    raw, extension, first = code.co_code, 0, None
    for offset, opcode, low in zip(range(0, len(raw), 2), raw[::2], raw[1::2]):
        if opcode == dis.EXTENDED_ARG:
            extension = (extension | low) << 8
            if first is None and VERSION == (3, 11):  # It reports only the first prefix.
                first = offset
        elif opcode:
            yield offset if first is None else first, dis.opname[opcode], extension | low
            extension, first = 0, None


def name_of(code: CodeType, instruction: str, argument: int) -> str:
    """The name that an instruction refers to. Some keep flags in their argument's low bits."""
    if instruction == "LOAD_SUPER_ATTR":
        argument >>= 2
    elif instruction == "LOAD_GLOBAL" or (instruction == "LOAD_ATTR" and VERSION >= (3, 12)):
        argument >>= 1
    return code.co_names[argument]


def stack_effect(name: str, argument: int, *, jump: bool = False) -> int:
    """How many more operands there are after an instruction."""
    opcode = dis.opmap[name]
    has_argument = opcode >= dis.HAVE_ARGUMENT or VERSION >= (3, 13)
    return dis.stack_effect(opcode, argument if has_argument else None, jump=jump)


def stack_depths(code: CodeType) -> dict[int, int]:
    """How many operands there are before each instruction that can be reached."""
    raw, depths = code.co_code, {}
    handlers = dis._parse_exception_table(code)  # type: ignore[attr-defined]
    pending = [(entry.target, entry.depth + 1 + entry.lasti) for entry in handlers] + [(0, 0)]
    while pending:
        offset, depth = pending.pop()
        extension = 0
        while offset < len(raw) and offset not in depths:
            depths[offset] = depth
            opcode, argument = raw[offset], extension | raw[offset + 1]
            name = dis.opname[opcode]
            extension = argument << 8 if opcode == dis.EXTENDED_ARG else 0
            offset += 2
            while offset < len(raw) and not raw[offset]:
                offset += 2
            if opcode in _JUMPS:
                target = offset + 2 * (-argument if "BACKWARD" in name else argument)
                pending.append((target, depth + stack_effect(name, argument, jump=True)))
            if name in _ENDS:
                break
            if name == "RETURN_GENERATOR":  # Resuming pushes the value that was sent.
                depth += 1
            else:
                depth += stack_effect(name, argument)
    return depths


def has_raised(frame: FrameType) -> bool:
    """Whether a frame that is being left is left by an exception."""
    return frame.f_code.co_code[frame.f_lasti] not in _LEAVING


def replace_operand(word: int, value: object, *, is_in_frame: bool = True) -> None:
    """Put an object in the place of an equal one, in a tuple or in a frame that is stopped."""
    old = WORDS[word]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    # From 3.14 on an immortal object is always borrowed, and branches know False by that very word.
    is_borrowed = is_in_frame and VERSION >= (3, 14) and sys.getrefcount(value) >= 2**31
    WORDS[word] = id(value) | is_borrowed
    if not old & 3:  # Else the frame had only borrowed it.
        ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(old))


def unshared_int(value: int) -> int:
    """An equal int at a new address. CPython shares the small ones, so another is made over."""
    twin = -(-value)  # noqa: B002
    if twin is not -(-value):  # noqa: B002
        return twin
    twin, sign = int("1000"), (value > 0) - (value < 0)
    size = sign % 2**64 if VERSION == (3, 11) else abs(sign) << 3 | 1 - sign
    WORDS[word_at(id(twin)) + 2] = size
    ctypes.c_uint32.from_address(id(twin) + 24).value = abs(value)
    return twin


def comparison_of(argument: int) -> str:
    """The operator of a COMPARE_OP. Its argument's low bits are flags."""
    return dis.cmp_op[argument >> (0 if VERSION == (3, 11) else 4 if VERSION == (3, 12) else 5)]


# Classes

_IMMUTABLE = 1 << 8
_DEALLOCATOR = 52  # Py_tp_dealloc


def _function(name: str, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, *arguments)((name, ctypes.pythonapi))


_slot_of = _function("PyType_GetSlot", ctypes.c_void_p, ctypes.c_int)


class _Ordinary:
    pass


_ORDINARY_DEALLOCATOR = _slot_of(id(_Ordinary), _DEALLOCATOR)
_flags_of = type.__dict__["__flags__"].__get__


def is_immutable(cls: type) -> bool:
    return bool(_flags_of(cls) & _IMMUTABLE)


def is_written_in_python(cls: type) -> bool:
    return not is_immutable(cls) and _slot_of(id(cls), _DEALLOCATOR) == _ORDINARY_DEALLOCATOR


# Words that change whenever something does. Each lies inside the object that it speaks for.

_private_function = functools.cache(_function)  # A later Python may lack it.


def class_word(cls: type) -> int | None:
    """A class's version, which changes when it or one of its bases is edited."""
    _private_function("_PyType_Lookup", ctypes.c_void_p, ctypes.py_object)(id(cls), "__doc__")
    word = word_at(id(cls)) + 48
    return word if WORDS[word] & 0xFFFFFFFF else None  # A lookup assigns one, while they last.


def dict_word(mapping: dict[Any, Any]) -> int | None:
    """A dict's version. From 3.13 on, attributes are stored without moving it."""
    return word_at(id(mapping)) + 3 if VERSION <= (3, 12) else None


def namespace_word(instance: object) -> int | None:
    address = _private_function("_PyObject_GetDictPtr", ctypes.c_void_p)(id(instance))
    return word_at(address) if address else None


def type_word(instance: object) -> int:
    return word_at(id(instance) + TYPE_OFFSET)


def field_word(instance: object, descriptor: Any) -> int | None:
    """Where an attribute that a class defines in C is kept, if that is known."""
    if type(descriptor) is MemberDescriptorType:
        definition = word_at(WORDS[word_at(id(descriptor)) + _MEMBER_DEFINITION])
        return word_at(id(instance) + WORDS[definition + 2])
    if type(instance) is FunctionType and descriptor.__name__ in _FUNCTION_FIELDS:
        return word_at(id(instance)) + _FUNCTION_FIELDS[descriptor.__name__]
    return None


def is_member_known(descriptor: Any, cls: type) -> bool:
    """Whether `field_word` would follow the right pointer. A class holds its slots' definitions."""
    definition = WORDS[word_at(id(descriptor)) + _MEMBER_DEFINITION]
    return 0 < definition - id(cls) <= type.__basicsize__ + 8 * type.__itemsize__


_MEMBER_DEFINITION = 5
_FUNCTION_FIELDS = {"__name__": 4, "__qualname__": 5, "__code__": 6}


def size_word(container: object) -> int:
    """The length of a list or a dict."""
    return word_at(id(container)) + 2


def cell_word(cell: object) -> int:
    return word_at(id(cell)) + 2


def function_words(function: FunctionType) -> list[int]:
    """A function's code, defaults and keyword defaults."""
    return [word_at(id(function)) + offset for offset in (6, 7, 8)]


# Native code as a builtin function

_FAST_CALL = 0x80
_definitions: dict[tuple[str, int], Any] = {}  # A builtin points to its definition for good.
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, *[ctypes.py_object] * 2)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class _Definition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def builtin(name: str, address: int, bound: object) -> Any:
    """A function around native code that takes `bound`, the arguments' array and its length."""
    definition = _Definition(name.encode(), address, _FAST_CALL, None)
    definition = _definitions.setdefault((name, address), definition)
    return _new_builtin(ctypes.addressof(definition), bound, "eagertrace")


def c_function(name: str) -> int:
    """The address of a function of Python's C interface."""
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0


# `time.perf_counter_ns` for a thread without the GIL. From 3.13 on it stores through a pointer.
CLOCK_STORES = VERSION >= (3, 13)
CLOCK = "PyTime_PerfCounterRaw" if CLOCK_STORES else "_PyTime_GetPerfCounter"


# Private parts of the standard library

_abc = importlib.import_module("_abc")
abc_instance_check = _abc._abc_instancecheck
abc_subclass_check = _abc._abc_subclasscheck
LOG_METHOD = logging.Logger._log
LOGGING_LOCK = logging._lock  # type: ignore[attr-defined]
current_frame = sys._getframe
IMPORT_CODE = importlib._bootstrap._find_and_load.__code__  # type: ignore[attr-defined]
SHOW_WARNING_CODE = warnings._showwarnmsg.__code__  # type: ignore[attr-defined]
# The modules, by their own names, that hold the standard library's C functions.
PURE_MODULES = frozenset(
    {"math", "cmath", "itertools", "_operator", "_functools", "_bisect", "_heapq", "_struct"}
    | {"_string", "_json", "_sre", "unicodedata", "_typing", "_statistics", "_collections"}
)
_HARMLESS = {
    "_warnings": "_filters_mutated _filters_mutated_lock_held _acquire_lock _release_lock",
    os.name: "fspath _path_normpath _path_splitroot _path_splitroot_ex",
}
HARMLESS_FUNCTIONS = [
    function
    for module, names in _HARMLESS.items()
    for name in names.split()
    if (function := getattr(importlib.import_module(module), name, None))
]

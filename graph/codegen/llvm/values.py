"""The types and values of generated code. Python's operators on a value emit instructions."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, TypeAlias

from eagertrace.graph.codegen.llvm.target import Target


class Type(NamedTuple):
    """A scalar, or a vector of `lanes` scalars. Integers are signed, but for "unsigned" ones."""

    kind: str  # "float", "int", "unsigned", "bool" or "pointer"; in memory also "bfloat" or "half"
    bits: int
    lanes: int = 1
    pointee: Type | None = None

    def vector(self, lanes: int) -> Type:
        if lanes == self.lanes:
            return self
        return Type(self.kind, self.bits, lanes, self.pointee)

    @property
    def scalar(self) -> Type:
        return self.vector(1)

    @property
    def size(self) -> int:
        """Bytes of one element in memory."""
        return max(self.bits // 8, 1)

    @property
    def is_half(self) -> bool:
        return self.kind in ("bfloat", "half")

    @property
    def suffix(self) -> str:
        """As it stands in the name of an intrinsic."""
        element = "p0" if self.pointee else f"{'f' if self.kind == 'float' else 'i'}{self.bits}"
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    @functools.cache  # noqa: B019 - there are few types.
    def __str__(self) -> str:
        if self.kind == "float":
            element = "float" if self.bits == 32 else "double"
        else:
            element = "ptr" if self.pointee else f"i{self.bits}"
        return element if self.lanes == 1 else f"<{self.lanes} x {element}>"


F32, F64 = Type("float", 32), Type("float", 64)
I8, I16, I32, I64 = (Type("int", bits) for bits in (8, 16, 32, 64))
U8 = Type("unsigned", 8)  # To move, compare and convert. Arithmetic is done in a wider type.
BOOL = Type("bool", 1)
BF16, F16 = Type("bfloat", 16), Type("half", 16)  # In a register, each is an F32: `to` only rounds.


def pointer(pointee: Type) -> Type:
    return Type("pointer", 64, 1, pointee)


def literal(number: float, type: Type) -> str:
    """One element as text. A float is rounded to its type, as a C cast would."""
    if type.kind == "float":
        number = ctypes.c_float(number).value if type.bits == 32 else float(number)
        return "0x" + struct.pack(">d", number).hex()
    if type.kind == "bool":
        return "true" if number else "false"
    if not isinstance(number, int):
        raise TypeError(f"{number!r} is not of type {type}")
    if type.kind == "pointer":
        if number:
            raise TypeError("an address cannot be a constant: use Builder.imported")
        return "null"
    half = 1 << (type.bits - 1)
    return str((number + half) % (2 * half) - half)


class Emitter(Protocol):
    """What a register knows of its `Builder`, which lies above and explains these."""

    target: Target

    def emit(self, type: Type, instruction: str) -> Register: ...
    def do(self, instruction: str) -> None: ...
    def constant(self, numbers: float | Sequence[float], type: Type) -> Register: ...
    def value(self, operand: Source, type: Type = I64) -> Register: ...
    def convert(self, operand: Source, type: Type) -> Register: ...
    def unify(self, *operands: Source, lanes: int = 1) -> list[Register]: ...
    def splat(self, value: Register, lanes: int) -> Register: ...
    def insert(self, vector: Register, lane: Index, element: Source) -> Register: ...
    def shuffle(
        self, first: Register, lanes: Sequence[int], second: Register | None = None
    ) -> Register: ...
    def joined(self, vectors: Sequence[Register]) -> Register: ...
    def pieces(self, vector: Register, lanes: int) -> list[Register]: ...
    def first_lanes(self, count: Index, lanes: int) -> Register | None: ...
    def iota(self, lanes: int, type: Type = I32) -> Register: ...
    def intrinsic(self, name: str, *operands: Source) -> Register: ...
    def fma(self, a: Source, b: Source, c: Source) -> Register: ...
    def select(self, condition: Register, if_true: Source, if_false: Source) -> Register: ...
    def minimum(self, a: Source, b: Source) -> Register: ...
    def maximum(self, a: Source, b: Source) -> Register: ...
    def reduce(self, how: str | Combine, vector: Register) -> Register: ...
    def widened(self, bits: Register, half: Type) -> Register: ...
    def narrowed(self, value: Register, half: Type) -> Register: ...
    def variable(self, initial: Source, type: Type | None = None) -> Local: ...
    def stack(self, element: Type, length: int) -> Register: ...
    def load(
        self, address: Register, lanes: int = 1, mask: Register | None = None, other: Source = 0
    ) -> Register: ...
    def store(self, address: Register, value: Source, mask: Register | None = None) -> None: ...
    def when(self, condition: Register | bool) -> AbstractContextManager[None]: ...
    def branches(self, condition: Register) -> Iterator[bool]: ...
    def loop(
        self, start: Index, stop: Index | None = None, step: Index = 1
    ) -> AbstractContextManager[Register]: ...
    def declare(
        self, name: str, returns: Type | None, parameters: Sequence[Type | str]
    ) -> None: ...
    def call(
        self, callee: Register | str, arguments: Sequence[Source], returns: Type | None = None
    ) -> Register: ...


class Register:
    """A typed result. Numbers take the other operand's type, and scalars spread over vectors.

    Integer `//` and `%` truncate, as in C, and are undefined for a zero divisor.
    """

    __slots__ = ("builder", "name", "type")

    def __init__(self, builder: Emitter, type: Type, name: str) -> None:
        self.builder = builder  # That of its function.
        self.type, self.name = type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value is known only at run time: use Builder.when or Builder.select")

    __hash__ = object.__hash__

    @property
    def lanes(self) -> int:
        return self.type.lanes

    def _binary(self, on_floats: str, on_integers: str, left: Source, right: Source) -> Register:
        a, b = self.builder.unify(left, right)
        opcode = on_floats if a.type.kind == "float" else on_integers
        if not opcode or a.type.kind == "pointer":
            raise TypeError(f"{on_floats or on_integers} does not apply to {a.type}")
        return self.builder.emit(a.type, f"{opcode} {a}, {b.name}")

    def _compare(self, on_floats: str, on_integers: str, other: Source) -> Register:
        a, b = self.builder.unify(self, other)
        if a.type.kind in ("unsigned", "bool", "pointer"):
            on_integers = on_integers.replace("s", "u")
        test = f"fcmp {on_floats}" if a.type.kind == "float" else f"icmp {on_integers}"
        return self.builder.emit(BOOL.vector(a.lanes), f"{test} {a}, {b.name}")

    def _is_unchanged_by(self, other: Source, neutral: int) -> bool:
        return self.type.kind != "float" and isinstance(other, int) and other == neutral

    def __add__(self, other: Source) -> Register:
        """On a pointer, step by elements. A vector of steps gives pointers to gather from."""
        if self._is_unchanged_by(other, 0):
            return self
        if self.type.pointee is None:
            return self._binary("fadd", "add", self, other)
        steps = self.builder.value(other, I64)
        element = I8 if self.type.pointee.kind == "bool" else self.type.pointee
        result = self.type.vector(max(self.lanes, steps.lanes))
        return self.builder.emit(result, f"getelementptr {element}, {self}, {steps}")

    __radd__ = __add__

    def __sub__(self, other: Source) -> Register:
        if self.type.pointee is not None or self._is_unchanged_by(other, 0):
            return self + -other
        return self._binary("fsub", "sub", self, other)

    def __rsub__(self, other: Source) -> Register:
        return self._binary("fsub", "sub", other, self)

    def __mul__(self, other: Source) -> Register:
        return self if self._is_unchanged_by(other, 1) else self._binary("fmul", "mul", self, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Source) -> Register:
        return self._binary("fdiv", "", self, other)

    def __rtruediv__(self, other: Source) -> Register:
        return self._binary("fdiv", "", other, self)

    def __floordiv__(self, other: Source) -> Register:
        return self if self._is_unchanged_by(other, 1) else self._binary("", "sdiv", self, other)

    def divide_unsigned(self, other: Source) -> Register:
        return self if self._is_unchanged_by(other, 1) else self._binary("", "udiv", self, other)

    def __rfloordiv__(self, other: Source) -> Register:
        return self._binary("", "sdiv", other, self)

    def __mod__(self, other: Source) -> Register:
        return self._binary("frem", "srem", self, other)

    def __rmod__(self, other: Source) -> Register:
        return self._binary("frem", "srem", other, self)

    def __and__(self, other: Source) -> Register:
        return self._binary("", "and", self, other)

    def __or__(self, other: Source) -> Register:
        return self._binary("", "or", self, other)

    def __xor__(self, other: Source) -> Register:
        return self._binary("", "xor", self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __lshift__(self, other: Source) -> Register:
        return self._binary("", "shl", self, other)

    def __rshift__(self, other: Source) -> Register:
        return self._binary("", "ashr", self, other)

    def shift_right_unsigned(self, other: Source) -> Register:
        return self._binary("", "lshr", self, other)

    def __invert__(self) -> Register:
        return self ^ -1

    def __neg__(self) -> Register:
        if self.type.kind == "float":
            return self.builder.emit(self.type, f"fneg {self}")
        return 0 - self

    def __abs__(self) -> Register:
        if self.type.kind == "float":
            return self.builder.intrinsic("fabs", self)
        return self.builder.select(self < 0, -self, self)

    def __lt__(self, other: Source) -> Register:
        return self._compare("olt", "slt", other)

    def __le__(self, other: Source) -> Register:
        return self._compare("ole", "sle", other)

    def __gt__(self, other: Source) -> Register:
        return self._compare("ogt", "sgt", other)

    def __ge__(self, other: Source) -> Register:
        return self._compare("oge", "sge", other)

    def __eq__(self, other: Source) -> Register:  # type: ignore[override]
        return self._compare("oeq", "eq", other)

    def __ne__(self, other: Source) -> Register:  # type: ignore[override]
        return self._compare("une", "ne", other)

    def to(self, element: Type) -> Register:
        """Convert each lane. A float that does not fit an integer gives some arbitrary integer."""
        if element.is_half:
            return self.builder.widened(self.builder.narrowed(self.to(F32), element), element)
        source, result = self.type, element.vector(self.lanes)
        if str(source) == str(result):  # LLVM tells neither pointees nor signs apart.
            return Register(self.builder, result, self.name)
        if result.kind == "bool":
            return self != 0
        if {source.kind, result.kind} == {"unsigned", "float"}:
            return self.to(I32).to(element)
        widens = result.bits > source.bits
        opcode = {
            ("float", "float"): "fpext" if widens else "fptrunc",
            ("float", "int"): "fptosi",
            ("int", "float"): "sitofp",
            ("int", "int"): "sext" if widens else "trunc",
            ("int", "unsigned"): "trunc",
            ("unsigned", "int"): "zext",
            ("bool", "float"): "uitofp",
            ("bool", "int"): "zext",
            ("int", "pointer"): "inttoptr",
            ("pointer", "int"): "ptrtoint",
        }[source.kind, result.kind]
        converted = self.builder.emit(result, f"{opcode} {self} to {result}")
        return self.builder.emit(result, f"freeze {converted}") if opcode == "fptosi" else converted

    def bitcast(self, element: Type) -> Register:
        """Read the same bits as lanes of another type."""
        result = element.vector(self.type.bits * self.lanes // element.bits)
        return self.builder.emit(result, f"bitcast {self} to {result}")

    def __getitem__(self, index: Index) -> Register:
        """Load an element through a pointer, or take a lane of a vector."""
        if self.lanes > 1:
            lane = self.builder.value(index, I64)
            return self.builder.emit(self.type.scalar, f"extractelement {self}, {lane}")
        return self.builder.load(self + index)

    def __setitem__(self, index: Index, value: Source) -> None:
        self.builder.store(self + index, value)


Source: TypeAlias = Register | float
Index: TypeAlias = Register | int
Combine: TypeAlias = Callable[[Register, Register], Register]


class Local:
    """A mutable local, which ends up in a register. Read and assign its `value`."""

    def __init__(self, slot: Register, type: Type) -> None:
        self._slot, self.type = slot, type

    @property
    def value(self) -> Register:
        return self._slot.builder.emit(self.type, f"load {self.type}, {self._slot}")

    @value.setter
    def value(self, new: Source) -> None:
        builder = self._slot.builder
        builder.do(f"store {builder.convert(new, self.type)}, {self._slot}")

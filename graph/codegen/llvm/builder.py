"""A typed builder of LLVM functions, so that kernels read as loops and vectors.

    b = module.function("double", [pointer(F32), I64])
    data, count = b.arguments
    with b.loop(0, count, 16) as i:
        mask = b.first_lanes(count - i, 16)
        b.store(data + i, 2 * b.load(data + i, 16, mask), mask)

It writes text, which is several times faster than building llvmlite's objects.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

from eagertrace.graph.codegen.llvm.target import Target
from eagertrace.graph.codegen.llvm.values import (
    BF16,
    BOOL,
    F32,
    I8,
    I16,
    I32,
    I64,
    Combine,
    Index,
    Local,
    Register,
    Source,
    Type,
    literal,
    pointer,
)


class SharedFunction(NamedTuple):
    """One that is compiled once in a process, for any number of modules to call."""

    emit: Callable[[Builder, Any], None]  # Writes its body, given the spec.
    spec: Hashable
    parameters: tuple[Type, ...]

    def define(self, module: Module) -> None:
        self.emit(module.function("shared", self.parameters), self.spec)


class Module:
    """Functions that are compiled together. Its text holds no address, so it can be cached."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.functions: dict[str, Builder] = {}
        self.globals: dict[str, str] = {}
        self.imports: dict[str, int | SharedFunction] = {}  # What each symbol is to be linked to.

    @property
    def shared_functions(self) -> list[SharedFunction]:
        return [each for each in self.imports.values() if isinstance(each, SharedFunction)]

    def function(
        self, name: str, parameters: Sequence[Type], returns: Type | None = None
    ) -> Builder:
        if not (name.isascii() and name.isidentifier()) or name in self.functions:
            raise ValueError(f"{name!r} cannot name a new function")
        self.functions[name] = Builder(self, name, parameters, returns)
        return self.functions[name]

    def __str__(self) -> str:
        return "\n".join([*self.globals.values(), *map(str, self.functions.values())])


class Builder:
    """Appends instructions to one function."""

    def __init__(
        self, module: Module, name: str, parameters: Sequence[Type], returns: Type | None
    ) -> None:
        self.module, self.target, self.name, self.returns = module, module.target, name, returns
        self.arguments = [Register(self, type, f"%a{i}") for i, type in enumerate(parameters)]
        self._stack: list[str] = []
        self._lines: list[str] = []
        self._numbers = count()
        self._halves: dict[tuple[str, Type], Register] = {}  # The bits of floats that were widened.

    def __str__(self) -> str:
        width = self.target.vector_bytes * 8
        head = (
            f"define {self.returns or 'void'} @{self.name}({', '.join(map(str, self.arguments))})"
            f' nounwind "min-legal-vector-width"="{width}" "prefer-vector-width"="{width}" {{'
        )
        end = "unreachable" if self.returns else "ret void"
        return "\n".join([head, *self._stack, *self._lines, end, "}"])

    def emit(self, type: Type, instruction: str) -> Register:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return Register(self, type, name)

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    # Constants and vectors

    def constant(self, numbers: float | Sequence[float], type: Type) -> Register:
        """One number in every lane of `type`, or a vector of the given numbers."""
        element = type.scalar
        if isinstance(numbers, (int, float)):
            text = literal(numbers, element)
            return Register(self, type, text if type.lanes == 1 else f"splat ({element} {text})")
        if len(numbers) == 1:
            return self.constant(numbers[0], element)
        text = ", ".join(f"{element} {literal(number, element)}" for number in numbers)
        return Register(self, type.vector(len(numbers)), f"<{text}>")

    def value(self, operand: Source, type: Type = I64) -> Register:
        """Make a number a constant of `type`, and leave a value as it is."""
        return operand if isinstance(operand, Register) else self.constant(operand, type)

    def convert(self, operand: Source, type: Type) -> Register:
        """Give a number or a scalar exactly this type. Elements are never cast silently."""
        value = operand if isinstance(operand, Register) else self.constant(operand, type)
        if value.type == type:
            return value
        value = self.splat(value, type.lanes)
        if value.type != type:
            raise TypeError(f"expected {type}, not {value.type}")
        return value

    def unify(self, *operands: Source, lanes: int = 1) -> list[Register]:
        """Bring operands to one type. Numbers alone are 64-bit integers."""
        first = None
        for operand in operands:
            if isinstance(operand, Register):
                first, lanes = first or operand.type, max(lanes, operand.type.lanes)
        common = (first or I64).vector(lanes)
        return [self.convert(operand, common) for operand in operands]

    def splat(self, value: Register, lanes: int) -> Register:
        if value.lanes > 1 or lanes == 1:
            return value
        first = self.insert(Register(self, value.type.vector(lanes), "poison"), 0, value)
        mask = f"<{lanes} x i32> zeroinitializer"
        return self.emit(first.type, f"shufflevector {first}, {first.type} poison, {mask}")

    def insert(self, vector: Register, lane: Index, element: Source) -> Register:
        element = self.convert(element, vector.type.scalar)
        return self.emit(vector.type, f"insertelement {vector}, {element}, {self.value(lane)}")

    def shuffle(
        self, first: Register, lanes: Sequence[int], second: Register | None = None
    ) -> Register:
        """Pick lanes from `first` followed by `second`."""
        both = f"{first}, {first if second is None else second}"
        result = first.type.vector(len(lanes))
        return self.emit(result, f"shufflevector {both}, {self.constant(lanes, I32)}")

    def joined(self, vectors: Sequence[Register]) -> Register:
        """A power of two of equal vectors, end to end."""
        if len(vectors) == 1:
            return vectors[0]
        pairs = zip(vectors[::2], vectors[1::2])
        return self.joined([self.shuffle(x, range(2 * x.lanes), y) for x, y in pairs])

    def pieces(self, vector: Register, lanes: int) -> list[Register]:
        """The reverse of `joined`."""
        return [self.shuffle(vector, range(i, i + lanes)) for i in range(0, vector.lanes, lanes)]

    def iota(self, lanes: int, type: Type = I32) -> Register:
        return self.constant(range(lanes), type)

    def first_lanes(self, count: Index, lanes: int) -> Register | None:
        """The mask of the first `count` lanes, for any `count`. None stands for all of them."""
        if isinstance(count, int):
            return (
                None if count >= lanes else self.constant([i < count for i in range(lanes)], BOOL)
            )
        return self.iota(lanes) < self.minimum(self.maximum(count, 0), lanes).to(I32)

    # Arithmetic

    def intrinsic(self, name: str, *operands: Source) -> Register:
        """An LLVM intrinsic whose operands and result share a type: sqrt, floor, copysign, ..."""
        values = self.unify(*operands)
        return self.call(f"llvm.{name}.{values[0].type.suffix}", values, values[0].type)

    def fma(self, a: Source, b: Source, c: Source) -> Register:
        """a * b + c, rounded once where the processor can. Nothing else is ever contracted."""
        return self.intrinsic("fmuladd", a, b, c)

    def select(self, condition: Register, if_true: Source, if_false: Source) -> Register:
        a, b = self.unify(if_true, if_false, lanes=condition.lanes)
        return self.emit(a.type, f"select {condition}, {a}, {b}")

    def minimum(self, a: Source, b: Source) -> Register:
        """The smaller operand, and NaN if either is."""
        a, b = self.unify(a, b)
        return self.select((a < b) | (a != a) if a.type.kind == "float" else a < b, a, b)

    def maximum(self, a: Source, b: Source) -> Register:
        """The larger operand, and NaN if either is."""
        a, b = self.unify(a, b)
        return self.select((a > b) | (a != a) if a.type.kind == "float" else a > b, a, b)

    def reduce(self, how: str | Combine, vector: Register) -> Register:
        """Fold a power of two of lanes by "add", "mul", "min", "max", "and", "or" or a function."""
        named: dict[str, Combine] = {
            "add": Register.__add__,
            "mul": Register.__mul__,
            "and": Register.__and__,
            "or": Register.__or__,
            "min": self.minimum,
            "max": self.maximum,
        }
        combine = named[how] if isinstance(how, str) else how
        if vector.lanes == 1:
            return vector
        if vector.type.kind == "bool" and how in ("and", "or"):
            return self.call(f"llvm.vector.reduce.{how}.{vector.type.suffix}", [vector], BOOL)
        while (half := vector.lanes // 2) > 1:
            low, high = (self.shuffle(vector, range(i, i + half)) for i in (0, half))
            vector = combine(low, high)
        return combine(vector[0], vector[1])

    # Half precision

    def widened(self, bits: Register, half: Type) -> Register:
        """The float32 that the 16 bits of a bfloat16 or a float16 stand for."""
        if half == BF16:
            result = (bits.to(I32) << 16).bitcast(F32)
        else:
            halves, wide = _halves(bits.lanes), F32.vector(bits.lanes)
            source = self.emit(bits.type, f"bitcast {bits} to {halves}")
            result = self.emit(wide, f"fpext {halves} {source.name} to {wide}")
        self._halves[result.name, half] = bits
        return result

    def narrowed(self, value: Register, half: Type) -> Register:
        """The 16 bits nearest to a float32. Ties go to even."""
        if (known := self._halves.get((value.name, half))) is not None:
            return known
        if half == BF16:  # The instructions for this would flush subnormal numbers.
            bits = value.bitcast(I32)
            nearest = (bits + 0x7FFF + ((bits >> 16) & 1)).shift_right_unsigned(16)
            return self.select(value != value, 0x7FC0, nearest).to(I16)
        halves, type = _halves(value.lanes), I16.vector(value.lanes)
        rounded = self.emit(type, f"fptrunc {value} to {halves}")
        return self.emit(type, f"bitcast {halves} {rounded.name} to {type}")

    # Memory

    def variable(self, initial: Source, type: Type | None = None) -> Local:
        """A mutable local, set to `initial` each time that control passes here."""
        type = type or self.value(initial).type
        variable = Local(self.stack(type, 1), type)
        variable.value = initial
        return variable

    def stack(self, element: Type, length: int) -> Register:
        """An uninitialised array that lives until the function returns."""
        name = f"%v{next(self._numbers)}"
        shape = element if length == 1 else f"[{length} x {element}]"
        self._stack.append(f"{name} = alloca {shape}, align {min(64, self.target.vector_bytes)}")
        return Register(self, pointer(element), name)

    def table(self, numbers: Sequence[float], element: Type) -> Register:
        """A pointer to constant data."""
        items = ", ".join(f"{element} {literal(number, element)}" for number in numbers)
        name = f"@table.{len(self.module.globals)}"
        data = f"[{len(numbers)} x {element}] [{items}]"
        self.module.globals[name] = f"{name} = private constant {data}, align 64"
        return Register(self, pointer(element), name)

    def load(
        self, address: Register, lanes: int = 1, mask: Register | None = None, other: Source = 0
    ) -> Register:
        """Read consecutive elements, or gather through a vector of pointers.

        Lanes outside `mask` touch no memory and are `other`. A bool is a byte in memory, and a
        half is widened to float32.
        No alignment is assumed, since weights mapped from a file may have none.
        """
        assert address.type.pointee is not None
        if address.type.pointee.kind == "bool":
            other = other.to(I8) if isinstance(other, Register) else int(other)
            return self.load(address.to(pointer(I8)), lanes, mask, other) != 0
        if address.type.pointee.is_half:
            bits = self.load(address.to(pointer(I16)), lanes, mask)
            value = self.widened(bits, address.type.pointee)
            is_zero = isinstance(other, int) and not other
            return value if mask is None or is_zero else self.select(mask, value, other)
        type = address.type.pointee.vector(max(lanes, address.lanes))
        if mask is None and address.lanes == 1:
            return self.emit(type, f"load {type}, {address}, align 1")
        if mask is not None and type.lanes == 1:
            result = self.variable(other, type)
            with self.when(mask):
                result.value = self.load(address)
            return result.value
        name = "load" if address.lanes == 1 else "gather"
        mask = self.convert(True if mask is None else mask, BOOL.vector(type.lanes))
        name = f"llvm.masked.{name}.{type.suffix}.{address.type.suffix}"
        return self.call(name, [address, mask, self.convert(other, type)], type)

    def store(self, address: Register, value: Source, mask: Register | None = None) -> None:
        """Write consecutive elements, or scatter through a vector of pointers."""
        assert address.type.pointee is not None
        if address.type.pointee.is_half:
            value = self.narrowed(self.value(value, F32), address.type.pointee)
            address = address.to(pointer(I16))
        assert address.type.pointee is not None
        lanes = max(v.lanes for v in (address, value, mask) if isinstance(v, Register))
        value = self.convert(value, address.type.pointee.vector(lanes))
        if value.type.kind == "bool":
            value = value.to(I8)
        if mask is None and address.lanes == 1:
            self.do(f"store {value}, {address}, align 1")
        elif mask is not None and lanes == 1:
            with self.when(mask):
                self.do(f"store {value}, {address}, align 1")
        else:
            name = "store" if address.lanes == 1 else "scatter"
            mask = self.convert(True if mask is None else mask, BOOL.vector(lanes))
            if self.target.isa == "avx512" and value.type.kind != "float" and value.type.bits < 64:
                # If LLVM sees that one lane is stored, it forgets a truncation and writes too much.
                mask &= self.emit(I32, 'call i32 asm "", "=r,0"(i32 0) memory(none)') == 0
            name = f"llvm.masked.{name}.{value.type.suffix}.{address.type.suffix}"
            self.call(name, [value, address, mask])

    def prefetch(self, address: Register, level: int = 1) -> None:
        """Hint that a line is wanted in cache `level`. Any address will do: it cannot fault."""
        hints = [self.constant(hint, I32) for hint in (0, 4 - level, 1)]
        self.call("llvm.prefetch.p0", [address, *hints])

    def atomic(self, how: str, address: Register, operand: Source) -> Register:
        """Apply "add", "xchg", "max", "or", ... in memory, and return what was there before."""
        assert address.type.pointee is not None
        value = self.convert(operand, address.type.pointee)
        return self.emit(value.type, f"atomicrmw {how} {address}, {value} acq_rel")

    def atomic_load(self, address: Register) -> Register:
        type = address.type.pointee
        assert type is not None
        return self.emit(type, f"load atomic {type}, {address} acquire, align {type.size}")

    def pause(self) -> None:
        """Tell the processor that this loop is waiting for another thread."""
        if self.target.is_x86:
            self.call("llvm.x86.sse2.pause", [])
        elif self.target.isa == "neon":
            self.call("llvm.aarch64.hint", [self.constant(1, I32)])

    # Control

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(count)]

    @contextmanager
    def when(self, condition: Register | bool) -> Iterator[None]:
        """Run the block if `condition` holds. For an else, follow with `when(~condition)`."""
        body, end = self._labels(2)
        self.do(f"br {self.convert(condition, BOOL)}, label %{body}, label %{end}\n{body}:")
        yield
        self.do(f"br label %{end}\n{end}:")

    def branches(self, condition: Register) -> Iterator[bool]:
        """If and else: `for holds in b.branches(condition)` emits one arm on each turn."""
        *arms, end = self._labels(3)
        self.do(f"br {condition}, label %{arms[0]}, label %{arms[1]}")
        for arm, holds in zip(arms, (True, False)):
            self.do(f"{arm}:")
            yield holds
            self.do(f"br label %{end}")
        self.do(f"{end}:")

    @contextmanager
    def forever(self) -> Iterator[str]:
        """A while loop: `with b.forever() as loop`, and `b.leave(loop, condition)` inside."""
        body, end = self._labels(2)
        self.do(f"br label %{body}\n{body}:")
        yield end
        self.do(f"br label %{body}\n{end}:")

    def leave(self, loop: str, condition: Register | bool = True) -> None:
        (rest,) = self._labels(1)
        self.do(f"br {self.convert(condition, BOOL)}, label %{loop}, label %{rest}\n{rest}:")

    @contextmanager
    def loop(self, start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Register]:
        """Count like `range`, with a positive step."""
        if stop is None:
            start, stop = 0, start
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):  # noqa: SIM102
            if len(range(start, stop, step)) == 1:
                yield self.value(start)
                return
        counter = self.variable(start, I64)
        with self.when(self.value(start) < stop), self.forever() as loop:
            index = counter.value
            yield index
            counter.value = following = self.emit(I64, f"add nsw {index}, {self.value(step).name}")
            self.leave(loop, following >= stop)

    def turns(self, count: Any, unrolled: bool) -> Iterator[Index]:
        """`for i in b.turns(...)` emits its body for each number, or once in a loop."""
        if unrolled:
            yield from range(count)
        else:
            with self.loop(count) as index:
                yield index

    def ret(self, value: Source | None = None) -> None:
        result = "void" if value is None or not self.returns else self.convert(value, self.returns)
        self.do(f"ret {result}\n{self._labels(1)[0]}:")

    def address_of(self, function: Builder) -> Register:
        return Register(self, pointer(I8), f"@{function.name}")

    def imported(self, name: str, meaning: int | SharedFunction) -> Register:
        """A pointer to something outside the module. It is a symbol until the code is linked."""
        imports = self.module.imports
        symbol = next((symbol for symbol, known in imports.items() if known == meaning), None)
        if symbol is None:
            symbol = f"eagertrace.{name}.{len(imports)}"
            imports[symbol] = meaning
            self.module.globals[symbol] = f"@{symbol} = external global i8"
        return Register(self, pointer(I8), f"@{symbol}")

    def declare(self, name: str, returns: Type | None, parameters: Sequence[Type | str]) -> None:
        types = ", ".join(map(str, parameters))
        self.module.globals[name] = f"declare {returns or 'void'} @{name}({types})"

    def call(
        self,
        callee: Builder | Register | str,
        arguments: Sequence[Source],
        returns: Type | None = None,
    ) -> Register:
        """Call a function of this module, a pointer, or a C or LLVM name."""
        if isinstance(callee, Builder):
            arguments = [self.convert(a, p.type) for a, p in zip(arguments, callee.arguments)]
            returns = callee.returns
            callee = self.address_of(callee)
        values = [self.value(argument) for argument in arguments]
        if isinstance(callee, str):
            self.declare(callee, returns, [value.type for value in values])
            callee = Register(self, pointer(I8), f"@{callee}")
        listed = ", ".join(map(str, values))
        call = f"call {returns or 'void'} {callee.name}({listed})"
        if returns:
            return self.emit(returns, call)
        self.do(call)
        return Register(self, I64, "poison")


def _halves(lanes: int) -> str:
    return "half" if lanes == 1 else f"<{lanes} x half>"

"""An executable: a program bound to this process, behind a function from tensors to fresh tensors.

The function is generated, because a loop over the arguments would cost more than a small program.
"""

from __future__ import annotations

import array
import struct
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from eagertrace.graph import pages
from eagertrace.graph.codegen.kernel import Kernel
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.loops.statements import ERRORS
from eagertrace.graph.codegen.program import (
    ARENA,
    FIRST_FREE_SLOT,
    TABLE,
    THREADS,
    ZERO,
    Argument,
    Program,
)
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.types import TensorType
from eagertrace.graph.runtime import bridge, driver
from eagertrace.graph.runtime.threads import team_size
from eagertrace.ops.private import torch_tensors
from eagertrace.ops.variables.expressions import Expr, expressions_in
from eagertrace.ops.variables.text import ExpressionWriter

Head = tuple[
    int, int, int, bool
]  # Threads, shared and private bytes, and whether it holds the GIL.
_HEAD = struct.Struct("4q")


def load(calls: Mapping[Node, Program]) -> None:
    """Give each node the function that runs its program."""
    kernels = (kernel for program in calls.values() for kernel in program.kernels)
    code = driver.compile_kernels(kernels)
    for node, program in calls.items():
        # No guard has seen a tensor that a torch op makes during the replay.
        unverified = {x for x in node.inputs if x.node is not None and x.node not in calls}
        executable = Executable(program, code, len(node.inputs) + len(node.outputs))
        node.op.kernel = _entry(executable, node, unverified)


class Arena:
    """Scratch memory that the programs of one Python thread share, and that dies with the last."""

    _latest = threading.local()

    def __init__(self, size: int) -> None:
        self.size = size
        self.tensor = pages.zeros([size], torch.uint8)

    @classmethod
    def of_at_least(cls, size: int) -> Arena:
        arena = getattr(cls._latest, "reference", lambda: None)()
        if arena is None or arena.size < size:
            # Programs keep the arena that they have, so doubling bounds the sum of them all.
            arena = cls(max(size, 2 * arena.size if arena else 0))
            cls._latest.reference = weakref.ref(arena)
        return arena


class _Frame(threading.local):
    """One thread's frame for one program, with the arena that it points to."""

    held: tuple[int, Head | None, Any, Arena | None] = (0, None, None, None)  # Its address first.


class Executable:
    def __init__(self, program: Program, code: Mapping[Kernel, jit.Code], tensors: int) -> None:
        self.program = program
        self.code = {kernel: code[kernel] for kernel in program.kernels}
        self.first_number = FIRST_FREE_SLOT + tensors
        self.slots: dict[Expr, int] = {}
        self.table = array.array("q", [len(program.steps)])
        for kernel, arguments, threads, waits in program.steps:
            assert len(arguments) <= driver.MOST_ARGUMENTS
            self.table.extend((self.code[kernel].address("kernel"), waits, len(arguments)))
            for argument in (Argument(ZERO, threads), *arguments):
                self.table.extend(self._word(*argument))
        self.frame = _Frame()

    def _word(self, slot: int, addend: Any) -> tuple[int, int, int]:
        if isinstance(addend, Expr):
            return slot, self.slots.setdefault(addend, self.first_number + len(self.slots)), 0
        if isinstance(addend, Kernel):
            addend = self.code[addend].address("kernel")
        elif isinstance(addend, float):
            (addend,) = struct.unpack("q", struct.pack("d", addend))
        return slot, ZERO, addend

    def fit_frame(self, head: Head) -> tuple[int, Head | None, Any, Arena | None]:
        """This thread's frame, with that head and an arena that is large enough for it."""
        threads, shared, private, _ = head
        _, _, words, arena = self.frame.held
        if arena is None or arena.size < shared + threads * private:
            arena = Arena.of_at_least(shared + threads * private)
            words = array.array("q", [0] * (self.first_number + len(self.slots)))
            words[ARENA], words[TABLE] = arena.tensor.data_ptr(), self.table.buffer_info()[0]
        _HEAD.pack_into(words, 8 * THREADS, *head)
        self.frame.held = held = words.buffer_info()[0], head, words, arena
        return held


def _entry(executable: Executable, node: Node, unverified: set[Value]) -> Callable[..., Any]:
    """Write the function that allocates the results, fills the frame and launches the program."""
    program, slots = executable.program, executable.slots
    targets = set(node.written)
    kinds = [_kind(value, targets) for value in node.inputs] + [bridge.WRITTEN] * len(node.outputs)
    formats = "".join("d" if type(number.hint) is float else "q" for number in slots)
    scope: dict[str, Any] = {
        "frame": executable.frame,
        "fit_frame": executable.fit_frame,
        "fill_numbers": struct.Struct(f"={formats}").pack_into,
        "launch": bridge.launcher(kinds),
        "team_size": team_size if driver.has_team() else lambda most: 1,
        "empty": torch_tensors.empty_on_cpu,
        "read": torch_tensors.read_pointer,
        "bump": torch_tensors.bump_versions,
        "conform": _conform,
        "failure": _failure,
    }
    lines: list[str] = []

    def bind(item: Any) -> str:
        scope[name := f"k{len(scope)}"] = item
        return name

    numbers = ExpressionWriter(lines.append, bind)
    if variables := node.args["numbers"]:
        numbers.names |= {variable: f"n{variable.number}" for variable in variables}
        lines.append(f"{numbers.sequence(variables)} = numbers")
        types = [value.type.numbers for value in (*node.inputs, *node.outputs)]
        needs = [program.threads, program.shared_bytes, program.private_bytes, program.holds_gil]
        numbers.remember([*expressions_in([types, needs])], also=slots)

    def layout(type: Any) -> str:
        return (
            f"{numbers.sequence(type.shape)}, {numbers.sequence(type.strides)}, {bind(type.dtype)}"
        )

    inputs = [f"x{n}" for n in range(len(node.inputs))]
    results = [f"y{n}" for n in range(len(node.outputs))]
    for name, value in zip(inputs, node.inputs):
        if value in unverified:
            wanted = layout(value.type)
            found = f"{name}.shape, {name}.stride(), {name}.dtype"
            lines.append(f"if ({found}) != ({wanted}) or not read({name}):")
            lines.append(f"    {name} = conform({name}, {wanted}, {value in targets})")
    for name, value in zip(results, node.outputs):
        lines.append(f"{name} = empty({layout(value.type)})")
    most, shared, private, holds_gil = map(
        numbers.name,
        (program.threads, program.shared_bytes, program.private_bytes, program.holds_gil),
    )
    values = ", ".join(map(numbers.name, slots))
    written = [name for name, value in zip(inputs, node.inputs) if value in targets]
    lines += [
        f"head = {1 if most == '1' else f'team_size({most})'}, {shared}, {private}, {holds_gil}",
        "address, fitted, words, arena = frame.held",
        "if fitted != head:",
        "    address, fitted, words, arena = fit_frame(head)",
        *([f"fill_numbers(words, {8 * executable.first_number}, {values})"] if slots else []),
        f"if failed := launch(address, {', '.join(inputs + results)}):",
        "    raise failure(failed)",
        *([f"bump(({', '.join(written)},))"] if written else []),
        f"return ({''.join(f'{name}, ' for name in results)})",
    ]
    source = "\n    ".join([f"def native({', '.join([*inputs, 'numbers'])}):", *lines])
    exec(compile(source, "<native>", "exec"), scope)
    return scope.pop("native")  # Left in its own globals, it would wait for the cycle collector.


def _kind(value: Value, written: set[Value]) -> int:
    if value.is_number:
        return bridge.NUMBER
    return bridge.WRITTEN if value in written else bridge.READ


def _conform(tensor: Tensor, shape: Any, strides: Any, dtype: Any, is_written: bool) -> Tensor:
    """Deal with a tensor whose layout is not the one that was seen when recording."""
    found = TensorType.of(tensor)
    fits = tensor.shape == shape and tensor.dtype is dtype
    is_in_place = all(size == 1 or a == b for size, a, b in zip(shape, strides, tensor.stride()))
    if fits and is_in_place and torch_tensors.read_pointer(tensor):
        return tensor
    if not fits or is_written:
        raise RuntimeError(
            f"a tensor that should be {TensorType(dtype, shape)} with strides {strides} "
            f"is {found} with strides {found.strides}"
        )
    return torch_tensors.empty_on_cpu(shape, strides, dtype).copy_(tensor)


def _failure(bits: int) -> Exception:
    errors = enumerate(ERRORS.items())
    return next(error(message) for bit, (error, message) in errors if bits >> bit & 1)

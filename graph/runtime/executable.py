"""The Python function through which a program is called: tensors in, fresh tensors out.

It is generated, because a loop over the arguments would cost more than a small program does.
"""

from __future__ import annotations

import array
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eagertrace.graph import pages
from eagertrace.graph.codegen.program import Program
from eagertrace.graph.ir.nodes import Node
from eagertrace.graph.ir.types import NUMBER, TensorType
from eagertrace.graph.runtime import bridge, driver, threads
from eagertrace.ops.private import torch_tensors


class Parameter(NamedTuple):
    type: TensorType
    is_written: bool
    is_unverified: bool  # A torch op makes it during the replay, so no guard has seen it.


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


class _Seat(threading.local):
    """One thread's frame for one program: its address, its team's size, and what it points to."""

    held: tuple[int, int, Any] = (0, 0, None)


def load(calls: Mapping[Node, Program]) -> None:
    """Give each node the executable of its program."""
    for node, program in calls.items():
        parameters = [
            Parameter(value.type, value in node.written, value.node not in (None, *calls))
            for value in node.inputs
        ]
        node.op.kernel = entry(program, parameters, [value.type for value in node.outputs])


def entry(
    program: Program, parameters: Sequence[Parameter], outputs: Sequence[TensorType]
) -> Callable[..., tuple[Tensor, ...]]:
    seat = _Seat()
    slots = [_slot(parameter) for parameter in parameters] + [bridge.WRITTEN] * len(outputs)

    def take_seat(threads: int) -> tuple[int, int, Any]:
        arena = Arena.of_at_least(program.shared_bytes + threads * program.private_bytes)
        fixed = [0, arena.tensor.data_ptr(), program.table.buffer_info()[0], threads]
        frame = array.array("q", fixed + [0] * len(slots))
        seat.held = frame.buffer_info()[0], threads, (frame, arena)
        return seat.held

    scope: dict[str, Any] = {
        "seat": seat,
        "take_seat": take_seat,
        "launch": bridge.launcher(slots, program.holds_gil),
        "team_size": threads.team_size,
        "empty": torch_tensors.empty_on_cpu,
        "read": torch_tensors.read_pointer,
        "bump": torch_tensors.bump_versions,
        "conform": _conform,
        "failure": _failure,
    }
    names, lines = [f"x{i}" for i in range(len(parameters))], []
    for name, parameter in zip(names, parameters):
        type = parameter.type
        if parameter.is_unverified:
            scope[f"{name}_is"], scope[f"{name}_dtype"] = parameter, type.dtype
            lines += [
                f"if {name}.shape != {type.shape} or {name}.stride() != {type.strides}"
                f" or {name}.dtype is not {name}_dtype or not read({name}):",
                f"    {name} = conform({name}, {name}_is)",
            ]
    written = [name for name, parameter in zip(names, parameters) if parameter.is_written]
    results = [f"y{i}" for i in range(len(outputs))]
    for name, type in zip(results, outputs):
        scope[f"{name}_dtype"] = type.dtype
        lines.append(f"{name} = empty({type.shape}, {type.strides}, {name}_dtype)")
    most = program.most_threads
    lines += [
        f"threads = {1 if most == 1 else f'team_size({most})'}",
        "frame, team, kept = seat.held",
        "if team != threads:",
        "    frame, team, kept = take_seat(threads)",
        f"if failed := launch(frame, {', '.join(names + results)}):",
        "    raise failure(failed)",
        *[f"bump(({', '.join(written)},))"] * bool(written),
        f"return ({''.join(f'{name}, ' for name in results)})",
    ]
    source = "\n    ".join([f"def native({', '.join(names)}):", *lines])
    exec(compile(source, "<native>", "exec"), scope)
    return scope.pop("native")  # Left in its own globals, it would wait for the cycle collector.


def _slot(parameter: Parameter) -> int:
    if parameter.type is NUMBER:
        return bridge.NUMBER
    return bridge.WRITTEN if parameter.is_written else bridge.READ


def _conform(tensor: Tensor, parameter: Parameter) -> Tensor:
    """Deal with a tensor whose layout is not the one that was seen when recording."""
    type: Any = parameter.type
    if tensor.shape != type.shape or tensor.dtype is not type.dtype or parameter.is_written:
        found = TensorType.of(tensor)
        raise RuntimeError(
            f"a tensor that was {type} with strides {type.strides} when recorded "
            f"is now {found} with strides {found.strides}"
        )
    return torch_tensors.empty_on_cpu(type.shape, type.strides, type.dtype).copy_(tensor)


def _failure(bits: int) -> Exception:
    errors = enumerate(driver.ERRORS.items())
    return next(error(message) for bit, (error, message) in errors if bits >> bit & 1)

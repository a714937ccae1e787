"""Fused loops as text."""

import collections
import itertools
from collections.abc import Iterator, Sequence

from eagertrace.graph.codegen.loops.fusion import Group, Loop
from eagertrace.graph.codegen.loops.nests import Instruction
from eagertrace.graph.codegen.loops.statements import Access, Buffer, Storage
from eagertrace.graph.codegen.loops.steps import loaded_buffers, pruned

_Names = dict[Buffer, int]


def loops_text(groups: Sequence[Group]) -> str:
    """An access reads `arena2[offset, size:stride, ...]`, with the outermost axis first."""
    names: _Names = collections.defaultdict(itertools.count().__next__)
    loaded, lines = loaded_buffers(groups), []
    for group in groups:
        lines.append(_heading(group))
        for loop in [group] if isinstance(group, Loop) else group.loops:
            lines += _body(pruned(loop, loaded), names)
    return "\n".join(lines)


def _heading(group: Group) -> str:
    nodes = ", ".join(dict.fromkeys(node.name for node in group.nodes if node is not None))
    if isinstance(group, Loop):
        reduced = f", reducing {group.depth}" if group.is_reduction else ""
        return f"loop over {group.total}{reduced}:  # {nodes}"
    kernels = ", ".join(step.kernel.name for step in group.template.steps)
    epilogue = ", then for each result:" if group.loops else ""
    return f"{kernels}{epilogue}  # {nodes}"


def _body(code: Sequence[Instruction], names: _Names) -> Iterator[str]:
    for number, (primitive, _, operands, access) in enumerate(code):
        values = [f"v{operand}" for operand in operands]
        memory = [] if access is None else [_access_text(access, names)]
        if primitive == "store":
            yield f"    {memory[0]} = {values[0]}"
        else:
            yield f"    v{number} = {primitive}({', '.join(values + memory)})"


def _access_text(access: Access, names: _Names) -> str:
    buffer = access.buffer
    if buffer.place is Storage.NUMBER and buffer.number is not None:
        return str(buffer.number)
    axes = "".join(f", {size}:{stride}" for size, stride in reversed(access.axes))
    return f"{buffer.place.name.lower()}{names[buffer]}[{access.offset}{axes}]"

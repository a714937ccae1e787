"""Fused loops as text."""

import collections
import itertools
from collections.abc import Iterator, Sequence

from eagertrace.graph.codegen.loops.fusion import Group, Loop
from eagertrace.graph.codegen.loops.statements import Access, Buffer, Storage

_Names = dict[Buffer, int]


def loops_text(groups: Sequence[Group]) -> str:
    """An access reads `arena2[offset, size:stride, ...]`, with the outermost axis first."""
    names: _Names = collections.defaultdict(itertools.count().__next__)
    return "\n".join(line for group in groups for line in _group_lines(group, names))


def _group_lines(group: Group, names: _Names) -> Iterator[str]:
    nodes = ", ".join(node.name for node in group.nodes if node is not None)
    if isinstance(group, Loop):
        reduced = f", reducing {group.depth}" if group.is_reduction else ""
        yield f"loop over {group.total}{reduced}:  # {nodes}"
        yield from _body(group, names)
        return
    kernels = ", ".join(step.kernel.name for step in group.template.steps)
    yield f"{kernels}{', then for each result:' if group.loops else ''}  # {nodes}"
    for loop in group.loops:
        yield from _body(loop, names)


def _body(loop: Loop, names: _Names) -> Iterator[str]:
    for number, (primitive, _, operands, access) in enumerate(loop.instructions):
        arguments = [f"v{operand}" for operand in operands]
        arguments += [_access_text(access, names)] if access is not None else []
        yield f"    v{number} = {primitive}({', '.join(arguments)})"
    for target, number in loop.stores.items():
        yield f"    {_access_text(target, names)} = v{number}"


def _access_text(access: Access, names: _Names) -> str:
    buffer = access.buffer
    if buffer.place is Storage.NUMBER and buffer.number is not None:
        return str(buffer.number)
    axes = "".join(f", {size}:{stride}" for size, stride in reversed(access.axes))
    return f"{buffer.place.name.lower()}{names[buffer]}[{access.offset}{axes}]"

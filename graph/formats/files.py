"""What both formats share: their error, writing atomically, and a graph that stands alone."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node
from eagertrace.graph.ir.opening import opened
from eagertrace.graph.ir.printer import location, printable
from eagertrace.graph.ir.signature import Nest, Signature, Slot, map_parts, parts
from eagertrace.graph.ir.types import TensorType

FilePath = str | os.PathLike[str]


class FormatError(ValueError):
    """A graph cannot be written in a format, or a file does not hold a graph that can be opened."""


def place(node: Node) -> str:
    """How a message points at a node."""
    return printable(location(node.source) if node.source else f"the node {node.name}")


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """A new file to write. It takes the place of `path` once it is whole and on the disk."""
    target = Path(path).resolve()
    if os.fspath(path).endswith(os.sep) or (target.exists() and not target.is_file()):
        raise OSError(f"{path} is not a regular file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder of {path} does not exist.")
    draft = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.tmp")
    draft.touch(exist_ok=False)
    try:
        mode = (target if target.exists() else draft).stat().st_mode
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def standing_alone(source: Graph) -> Graph:
    """A copy that needs no Python around it: its outputs are all the tensors of its result.

    Numbers that it took from an optimizer become defaults.
    """
    graph = source.copy() if source.scope is None else opened(source, checks_strides=False)
    for name, value in zip(graph.interface.output_names, graph.outputs):
        if name not in graph.named and value.node is not None and value is value.node.outputs[0]:
            graph.rename(value.node, name)
    signature = graph.interface.signature if graph.interface.call is not None else None
    if graph.interface.output_labels:
        inputs = {value.name: Slot(position) for position, value in enumerate(graph.inputs)}
        labelled = {
            label: Slot(position) for position, label in enumerate(graph.interface.output_labels)
        }
        signature = Signature(list(inputs), inputs, Nest("dict", labelled))
    graph.interface.signature = signature
    if signature is None:
        return graph
    if signature.problem is not None:
        raise FormatError(f"{graph.name} cannot leave its Python, because {signature.problem}.")
    numbers = signature.numbers()
    for value in graph.inputs:
        value.default = numbers.get(value.name, value.default)  # type: ignore[assignment]
    known, outputs = [*graph.outputs, *graph.inputs], list(graph.outputs)

    def among_outputs(tree: Any) -> Any:
        if isinstance(tree, Tensor):
            held = [value for value in graph.constants if value.data is tree]
            value = held[0] if held else graph.add_constant(tree, TensorType.of(tree), "returned")
        elif isinstance(tree, Slot) and tree.position >= len(graph.outputs):
            value = known[tree.position]
        else:
            return tree
        outputs.append(value)
        return Slot(len(outputs) - 1)

    graph.interface.signature = dataclasses.replace(
        signature, result=map_parts(among_outputs, signature.result)
    )
    graph.outputs = outputs
    return graph


def named_results(graph: Graph) -> list[tuple[str, int]]:
    """The key and the position of each tensor in the result of a graph that stands alone."""
    if graph.interface.signature is None:
        names = graph.interface.output_names or [value.name for value in graph.outputs]
        return [(name, position) for position, name in enumerate(names)]
    found = []
    for path, part in parts(graph.interface.signature.result):
        if isinstance(part, Slot):
            keys = path if path and isinstance(path[0], str) and path[0] else ("output", *path)
            found.append((".".join(map(str, keys)), part.position))
    return list(dict.fromkeys(found))  # A part may be an item and a field.


def output_names(graph: Graph) -> list[str]:
    """A name for each output of a graph that stands alone: its key in the result, if it has one."""
    names = {position: name for name, position in reversed(named_results(graph))}
    return [names.get(position, value.name) for position, value in enumerate(graph.outputs)]

"""What a picture says around its boxes: the names of results, variables, and Python's effects."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from eagertrace.graph.ir.graph import Graph, values_of
from eagertrace.graph.ir.signature import Nest, Slot
from eagertrace.ops.variables.expressions import Variable, expressions_in

_MOST_LINES = 6  # Of each kind.


def legend(graph: Graph) -> list[str]:
    """The lines under a picture's title."""
    effects = [f"each replay also {effect}" for effect in graph.interface.effects]
    origins = _named_sizes(graph) | {each.name: each.origin for each in variables_of(graph)}
    variables = [f"{name} = {origin}" for name, origin in origins.items()]
    return [*_few(variables), *_few(effects)]


def _named_sizes(graph: Graph) -> dict[str, str]:
    """In an open graph: the first tensor that has each. Others are worked out from these."""
    origins: dict[str, str] = {}
    for value in values_of(graph):
        for dim, name in enumerate(value.type.names):
            if name is not None and name.isidentifier():
                origins.setdefault(name, f"{value.name}.shape[{dim}]")
    return origins


def variables_of(graph: Graph) -> list[Variable]:
    """The sizes and numbers that vary between calls, but for those that only an optimizer takes."""
    numbers = list(expressions_in([value.type.numbers for value in graph.inputs]))
    numbers += [number for node in graph if node.outputs for number in node.numbers]
    used = {variable for number in numbers for variable in number.variables}
    return sorted(used, key=lambda variable: variable.number)


def _few(lines: list[str]) -> list[str]:
    more = len(lines) - _MOST_LINES
    return lines if more < 2 else [*lines[:_MOST_LINES], f"and {more} more"]


def result_names(graph: Graph) -> dict[int, list[str]]:
    """By position, the keys that lead to each output in a call's result, such as ["logits"]."""
    interface = graph.interface
    if fetched := interface.output_labels or interface.output_names:
        return {position: [name] for position, name in enumerate(fetched)}
    if interface.signature is None:
        return {}
    stored = {position: ["stored"] for position in range(len(graph.outputs))}
    return stored | dict(reversed(list(_slots(interface.signature.result, []))))


def _slots(tree: Any, path: list[str]) -> Iterable[tuple[int, list[str]]]:
    if isinstance(tree, Slot):
        yield tree.position, path or ["output"]
    elif isinstance(tree, Nest):
        for key, part in (*tree.items.items(), *tree.fields.items()):
            if not isinstance(key, str):
                steps = [*(path or ["output"]), f"[{key!r}]"]
            elif path:
                steps = [*path, f".{key}" if key.isidentifier() else f"[{key!r}]"]
            else:
                steps = [key]
            yield from _slots(part, steps)


def input_path(name: str) -> list[str]:
    """The argument that an input is, and then the steps into it."""
    return list(filter(None, re.split(r"(?=[.\[])", name))) or [name]


def bundle_name(paths: Sequence[list[str]]) -> str:
    """One name for several inputs or results: what their paths share, or else their first keys."""
    alike = itertools.takewhile(lambda keys: len(set(keys)) == 1, zip(*paths))
    shared = "".join(keys[0] for keys in alike)
    return shared or ", ".join(dict.fromkeys(path[0] for path in paths))

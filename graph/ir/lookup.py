"""From what a user calls a value (a name, a module's path, a glob) to a place in the graph."""

from __future__ import annotations

import difflib
import fnmatch
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value


class Location(NamedTuple):
    """A value as it was made, or as it is just after a node has written to its memory."""

    value: Value
    after: Node | None = None


def expand(graph: Graph, wanted: str) -> str | dict[str, str]:
    """The name to give `resolve`; for a glob, one for each match.

    An input comes before a module of the same name, and that before a node. "relu:0" is the node.
    """
    if any(value.name == wanted for value in graph.inputs):
        return wanted
    if wanted not in graph.modules and _find(graph, wanted) is not None:
        return wanted.removesuffix(":0")
    paths = module_paths(graph)
    if name := _module_result(graph, wanted, paths):
        return name
    if matches := matching(wanted, paths):
        found = {path: _module_result(graph, path, paths, is_optional=True) for path in matches}
        return {path: name for path, name in found.items() if name}
    nodes = (node.name for node in graph if node.outputs or node.written)
    if matches := matching(wanted, [*nodes, *(v.name for v in (*graph.inputs, *graph.constants))]):
        return {name: name for name in matches}
    hint = did_you_mean(wanted, [*paths, *graph.named])
    raise KeyError(f"{graph.name} has no value or module named {wanted!r}.{hint}")


def resolve(graph: Graph, name: str) -> Location:
    """Takes a value's name, "node:1", the name of a node that only writes, or "value@writer"."""
    found = _find(graph, name)
    if found is None:
        hint = did_you_mean(name, graph.named)
        raise KeyError(f"{graph.name} has no value named {name!r}.{hint}")
    return found


def _find(graph: Graph, name: str) -> Location | None:
    if (item := _named(graph, name)) is not None:
        return _result(item, 0)
    owner, _, index = name.rpartition(":")
    if index.isdecimal() and (item := _named(graph, owner)) is not None:
        return _result(item, int(index))
    value, _, writer = name.rpartition("@")
    if value and isinstance(node := _named(graph, writer), Node) and (made := _find(graph, value)):
        return Location(made.value, node)
    return None


def _named(graph: Graph, name: str) -> Node | Value | None:
    seen = set[str]()
    while name not in graph.named and name in graph.aliases and name not in seen:
        seen.add(name)
        name = graph.aliases[name]
    owner, _, index = name.rpartition(":")
    if seen and isinstance(node := graph.named.get(owner), Node):
        return graph.named.get(name) or node.outputs[int(index)]
    return graph.named.get(name)


def _result(item: Node | Value, index: int) -> Location:
    if isinstance(item, Value):
        results = [Location(item)]
    else:
        results = [*map(Location, item.outputs)] or [
            Location(value, item) for value in item.written
        ]
    if index >= len(results):
        name = f"{item.name}:{index}"
        raise KeyError(f"{item.name} has {len(results)} outputs, so there is no {name!r}.")
    return results[index]


def module_paths(graph: Graph) -> dict[str, None]:
    """Every module that ran or holds one that did, in the order in which they ended."""
    paths = dict.fromkeys(graph.modules)
    for path in [*paths, *dict.fromkeys(node.module for node in graph)]:
        while path:
            paths.setdefault(path)
            path = path.rpartition(".")[0]
    return paths


def is_within(path: str, module: str) -> bool:
    return not module or path == module or path.startswith(f"{module}.")


def common_parent(*paths: str) -> str:
    """The path of the innermost module that holds all of these, or is one of them."""
    levels = zip(*(path.split(".") for path in paths))
    shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, levels)
    return ".".join(parts[0] for parts in shared)


def common_caller(graph: Graph, paths: Collection[str]) -> str:
    """Like `common_parent`, but it skips a container, such as a `ModuleList`, that nobody calls."""
    path = common_parent(*paths)
    while path and graph.modules and path not in graph.modules and path not in paths:
        path = path.rpartition(".")[0]
    return path


def _module_result(
    graph: Graph, wanted: str, paths: Collection[str], is_optional: bool = False
) -> str | None:
    """Takes "path", "path#1" for its second call, and ":1" after either for its second tensor."""
    path, index = _split_number(wanted, ":", paths)
    path, call = _split_number(path, "#", paths)
    if path not in paths:
        return None
    calls = graph.modules[path].results if path in graph.modules else [_last_result(graph, path)]
    if call >= len(calls):
        raise KeyError(f"{path} was called {len(calls)} times, so there is no {wanted!r}.")
    if index < len(calls[call]) and _find(graph, calls[call][index]):
        return calls[call][index]
    if is_optional:
        return None
    if index < len(calls[call]):
        raise KeyError(f"{wanted!r} is not in the graph, as nothing used it.")
    raise KeyError(f"{path} returned {len(calls[call])} tensors, so there is no {wanted!r}.")


def _split_number(text: str, mark: str, paths: Collection[str]) -> tuple[str, int]:
    start, _, number = text.rpartition(mark)
    return (start, int(number)) if text not in paths and start and number.isdecimal() else (text, 0)


def _last_result(graph: Graph, path: str) -> list[str]:
    """Stands in for the result of a module that nobody saw return, such as a `ModuleList`."""
    for inner in reversed(graph.modules):
        if is_within(inner, path):
            return graph.modules[inner].results[-1]
    nodes = [node for node in graph if is_within(node.module, path)]
    return [node.name for node in nodes if node.outputs or node.written][-1:]


def matching(glob: str, names: Iterable[str]) -> list[str]:
    """`*`, `?` and `[0-3]` match within one part of a dotted name, and `**` any number of parts."""
    if not any(mark in glob for mark in "*?["):
        return []
    return [name for name in names if _matches(glob.split("."), name.split("."))]


def _matches(patterns: Sequence[str], parts: Sequence[str]) -> bool:
    reached = {0}  # How many parts the patterns so far can have matched.
    for pattern in patterns:
        if pattern == "**" and reached:
            reached = set(range(min(reached), len(parts) + 1))
        else:
            open_ends = (count for count in reached if count < len(parts))
            reached = {n + 1 for n in open_ends if fnmatch.fnmatchcase(parts[n], pattern)}
    return len(parts) in reached


def did_you_mean(wanted: str, names: Collection[str]) -> str:
    """A sentence with the nearest names, or nothing. Paths that lack only their start lead."""
    longer = [name for name in names if name.endswith(f".{wanted}")]
    nearest = list(dict.fromkeys(longer + difflib.get_close_matches(wanted, names)))[:3]
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""

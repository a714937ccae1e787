"""A graph as readable Python, which runs in the namespace that goes with it."""

from __future__ import annotations

import collections
import itertools
import keyword
import linecache
import math
import os
import re
import sys
from typing import Any

import torch

from eagertrace import ops
from eagertrace.graph.ir.graph import Graph, values_of
from eagertrace.graph.ir.nodes import Node, Value, tensor_of
from eagertrace.ops.registry import REGISTRY, Op
from eagertrace.ops.variables.expressions import Expr, same
from eagertrace.ops.variables.text import text as expression_text

_COMMENT_COLUMN = 72
_MODES = {False: "with torch.no_grad():", True: "with torch.enable_grad():"}


def to_python(graph: Graph) -> str:
    return _write(graph, Names(graph))


def namespace(graph: Graph) -> dict[str, Any]:
    """The globals of `to_python`'s function: modules, constants, and what has no literal."""
    _write(graph, names := Names(graph))
    found = {"ops": ops, "torch": torch} | dict(names.objects.values())
    for value, name in names.items():
        if value.data is not None:
            found[name] = tensor_of(value)
    return found


def _write(graph: Graph, names: Names) -> str:
    signature = ", ".join(names[value] for value in graph.inputs)
    types = ", ".join(f"{names[value]}: {type_text(value)}" for value in graph.inputs)
    rows = [(f"def {names.function}({signature}):", types)]
    for mode, nodes in itertools.groupby(graph, lambda node: node.grad_enabled):
        if mode is not None:
            rows.append((f"    {_MODES[mode]}", ""))
        indent = " " * (4 if mode is None else 8)
        rows += [(indent + _statement(node, names), _comment(node)) for node in nodes]
    rows.append((f"    return {', '.join(names[value] for value in graph.results)}".rstrip(), ""))
    width = min(max(len(code) for code, _ in rows), _COMMENT_COLUMN)
    return "\n".join(
        f"{code:{width}}  # {printable(comment)}" if comment else code for code, comment in rows
    )


def identifier(text: str) -> str:
    name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_") or "value"
    return f"_{name}" if name[0].isdigit() or keyword.iskeyword(name) else name


def printable(text: str) -> str:
    """Users' text on one line, so that it cannot leave a comment."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def location(source: tuple[str, int]) -> str:
    return f"{file_name(source[0])}:{source[1]}"


def quoted(source: tuple[str, int]) -> str:
    """The place, and the code there if it has a source file."""
    code = linecache.getline(*source).strip()
    return f"{printable(location(source))}  {printable(code)}".rstrip()


def file_name(file: str) -> str:
    return cell_name(file) or os.path.basename(file)


def cell_name(file: str) -> str | None:
    """What IPython's tracebacks call a notebook's cell, "In[3]". Its file's name is a hash."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    labels = shell.compile.format_code_name(file) if shell else None
    return labels[1] if labels else None


def amount(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def type_text(value: Value) -> str:
    if value.defines is not None:
        return type(value.defines.hint).__name__
    return "float" if value.is_number else str(value.type)


class Names(dict[Value, str]):
    """A distinct identifier for each value, as near to its name as Python allows."""

    def __init__(self, graph: Graph) -> None:
        self._taken = {"ops", "torch", "float", "complex"}
        self._counts = collections.Counter[str]()
        self.function = self._free(graph.name)
        self.defined = {v.defines: v for v in values_of(graph) if v.defines is not None}
        self.objects: dict[int, tuple[str, Any]] = {}

    def __missing__(self, value: Value) -> str:
        self[value] = self._free(value.name)
        return self[value]

    def of_object(self, item: Any, wanted: str) -> str:
        if id(item) not in self.objects:
            self.objects[id(item)] = self._free(wanted), item
        return self.objects[id(item)][0]

    def _free(self, text: str) -> str:
        name = wanted = identifier(text)
        while name in self._taken:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted] if self._counts[wanted] > 1 else ''}"
        self._taken.add(name)
        return name


def call_text(node: Node, names: Names) -> str:
    """The call, without the arguments that have their defaults."""
    op = node.op
    texts = {key: _literal(value, names) for key, value in node.args.items()}
    given = [
        key
        for key, default in op.defaults.items()
        if default is op.signature.empty
        or (texts[key] != _literal(default, names) and not _repeats(node.args[key], default))
    ]
    positional = [key for key in texts if key not in op.keyword_only]
    # Settings read best by name, but an overload's schema may have other names than its op.
    count = 0
    for position, key in enumerate(positional):
        is_operand = op.defaults[key] is op.signature.empty or type(node.args[key]) is Value
        if key in given and (op.overload is not None or (is_operand and count == position)):
            count = position + 1
    written = [texts[key] for key in positional[:count]]
    written += [f"{key}={texts[key]}" for key in given if key not in positional[:count]]
    return f"{_function(op, names)}({', '.join(written)})"


def _repeats(value: Any, default: Any) -> bool:
    """Torch repeats a setting such as `stride=1` for each dimension."""
    return (
        type(default) is int
        and isinstance(value, list | tuple)
        and same(value, [default] * len(value))
        and bool(value)
    )


def _statement(node: Node, names: Names) -> str:
    call = call_text(node, names)
    targets = ", ".join(names[value] for value in node.outputs)
    if node.unpacks and len(node.outputs) == 1:
        targets += ","
    return f"{targets} = {call}" if targets else call


def _function(op: Op, names: Names) -> str:
    path = f"ops.{op.name}" if op.overload is None else f"torch.ops.{op.overload}"
    is_reachable = op.overload is not None or REGISTRY.get(op.name) is op
    if is_reachable and all(p.isidentifier() and not keyword.iskeyword(p) for p in path.split(".")):
        return path
    return names.of_object(op.overload or op, f"{op.name}_op")


def _literal(value: Any, names: Names) -> str:
    if isinstance(value, Value):
        return names[value]
    if isinstance(value, Expr):
        return expression_text(value, lambda part: _part_name(part, names))
    if isinstance(value, list | tuple):
        return f"[{', '.join(_literal(item, names) for item in value)}]"
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f'float("{value}")'
    if isinstance(value, complex):
        return f"complex({_literal(value.real, names)}, {_literal(value.imag, names)})"
    if isinstance(value, torch.device):
        return repr(str(value))
    if value is None or type(value) in (bool, int, str):
        return repr(value)
    if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
        return str(value)
    return names.of_object(value, getattr(value, "__name__", type(value).__name__))


def _part_name(part: Any, names: Names) -> str | None:
    if not isinstance(part, Expr):
        return _literal(part, names)
    if part in part.scope.settled:
        return _literal(part.hint, names)
    return names[names.defined[part]] if part in names.defined else None


def _comment(node: Node) -> str:
    parts = [
        ", ".join(map(type_text, node.outputs[:3])) + (", ..." if len(node.outputs) > 3 else ""),
        node.module,
        location(node.source) if node.source else "",
        f"in {node.kernel}" if node.kernel else "",
        node.note,
    ]
    return "  ".join(part for part in parts if part)

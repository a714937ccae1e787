"""Replay as generated Python: one line for each node, on any device and dtype."""

import heapq
from collections.abc import Callable
from typing import Any

import torch

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.runtime.blame import blame
from eagertrace.graph.runtime.undo import Journal, undo_points
from eagertrace.graph.weights.derived import Constants, Derived
from eagertrace.ops.private import torch_modes
from eagertrace.ops.variables.expressions import Expr
from eagertrace.ops.variables.text import ExpressionWriter

Run = Callable[..., Any]  # Takes a graph's inputs; gives a tuple of its outputs.


def generate(
    graph: Graph, *, autograd: bool, failed: Callable[[Exception], Any] | None = None
) -> Run:
    """A function that runs the graph. If a node raises, it undoes all and returns `failed(error)`.

    Without `failed`, or where it cannot be undone, the error passes. No text of the user's enters
    the code: every argument that is not a value is bound to a made-up name.
    """
    writer = _PythonWriter(graph)
    constants = [value.data for value in graph.constants if value.data is not None]
    if any(isinstance(data, Derived) for data in constants):
        current = writer.bound(Constants(constants).current)
        writer.line(f"{writer.targets(graph.constants)} = {current}()")
    else:
        writer.names |= {value: writer.bound(value.data) for value in graph.constants}
    has_journal = writer.body(undoes=failed is not None)
    lines = writer.lines
    if any(map(_obeys_modes, graph)):
        guards = [] if autograd else [torch_modes.below_autograd]
        # A recorded graph holds the casts that autocast made. One built by hand leaves it on.
        if graph.is_recorded:
            guards.append(torch_modes.without_autocast)
        if guards:
            lines = [f"with {', '.join(writer.bound(g) + '()' for g in guards)}:", *_indent(lines)]
    switches = any(_obeys_modes(node) and node.grad_enabled is not None for node in graph)
    source = [
        *(["journal = Journal()"] if has_journal else []),
        *["ambient = is_grad_enabled()"] * switches,
        "try:",
        *_indent(lines),
        "except Exception as error:",
        "    annotate(error)",
        *(["    if not journal.undo():", "        raise"] if has_journal else []),
        "    raise" if failed is None else "    return failed(error)",
        *["finally:", "    set_grad_enabled(ambient)"] * switches,
    ]
    # The writer's lines end just before the `except`, and the function's header is line 1.
    offset = source.index("except Exception as error:") - len(writer.lines) + 2
    namespace: dict[str, Any] = writer.namespace | {
        "annotate": blame(graph.name, writer.calls, offset),
        "Journal": Journal,
        "failed": failed,
        "is_grad_enabled": torch.is_grad_enabled,
        "set_grad_enabled": torch_modes.set_grad_enabled,
    }
    header = f"def replay({', '.join(f'x{n}' for n in range(len(graph.inputs)))}):"
    exec(compile("\n".join([header, *_indent(source)]), "<replay>", "exec"), namespace)
    return namespace.pop("replay")


def reraise(error: Exception) -> None:
    """As `failed`: undo all, and then let the error pass."""
    raise error


def _obeys_modes(node: Node) -> bool:
    return node.op.obeys_modes and not node.op.on_sizes


def _indent(lines: list[str]) -> list[str]:
    return ["    " + line for line in lines]


class _PythonWriter:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.lines: list[str] = []
        self.calls: dict[int, Node] = {}  # By the index of the line that calls it.
        self.namespace: dict[str, Any] = {}
        self.names = {value: f"x{position}" for position, value in enumerate(graph.inputs)}
        self._bound: dict[int, str] = {}
        self._free: list[int] = []  # Variables are reused, so a huge graph has few locals.
        self._variables = 0
        self.numbers = ExpressionWriter(self.line, self.bound)
        self.numbers.names |= {
            v.defines: self.names[v] for v in graph.inputs if v.defines is not None
        }

    def body(self, undoes: bool) -> bool:
        """Write the nodes and the return. Tell whether they use a journal."""
        last_use = {value: node for node in self.graph for value in node.inputs}
        undoable, point_of_no_return = undo_points(self.graph) if undoes else (set(), None)
        grad_enabled = None
        for node in self.graph:
            if _obeys_modes(node) and node.grad_enabled is not grad_enabled:
                grad_enabled = node.grad_enabled
                mode = "ambient" if grad_enabled is None else grad_enabled
                self.line(f"set_grad_enabled({mode})")
            if node in undoable:
                self._remember(node)
            if node is point_of_no_return and not node.op.raises_first:
                self.line("journal.close()")
            self._call(node)
            if node in undoable and node.is_random:
                self.line(f"journal.note_draw(*{self.bound(node.stream)})")
            if node is point_of_no_return and node.op.raises_first:
                self.line("journal.close()")
            self._release(
                [
                    v
                    for v in (*dict.fromkeys(node.inputs), *node.outputs)
                    if last_use.get(v, node) is node
                ]
            )
        self.line(f"return ({''.join(self.names[value] + ', ' for value in self.graph.outputs)})")
        return bool(undoable) or point_of_no_return is not None

    def _remember(self, node: Node) -> None:
        for value in node.written:
            if value.is_outside:
                self.line(f"journal.keep({self.names[value]})")
        if node.is_random:
            self.line(f"journal.keep_stream(*{self.bound(node.stream)})")

    def _call(self, node: Node) -> None:
        positional, keywords = node.op.split(node.args)
        arguments = [self._argument(value) for value in positional]
        if keywords:
            defaults = node.op.defaults
            arguments += [
                f"{key}={self._argument(value)}"
                for key, value in keywords.items()
                if value is not defaults[key]
            ]
        call = f"{self.bound(node.op.kernel)}({', '.join(arguments)})"
        self.calls[len(self.lines)] = node
        if not node.outputs:
            self.line(call)
        elif node.unpacks:
            self.line(f"{self.targets(node.outputs)} = {call}")
        else:
            self.line(f"{self._fresh(node.output)} = {call}")

    def _release(self, values: list[Value]) -> None:
        """Let go of results as early as eager would, so that their memory is reused."""
        names = [
            self.names[v]
            for v in values
            if v.node is not None and not v.is_output and v.defines is None
        ]
        for name in names:
            heapq.heappush(self._free, int(name[1:]))
        if names:
            self.line(f"del {', '.join(names)}")

    def _argument(self, argument: Any) -> str:
        if isinstance(argument, Value):
            return self.names[argument]
        if isinstance(argument, Expr):
            return self.numbers.name(argument)
        if isinstance(argument, list | tuple) and any(
            isinstance(x, Value | Expr) for x in argument
        ):
            items = "".join(self._argument(item) + ", " for item in argument)
            return f"[{items}]" if isinstance(argument, list) else f"({items})"
        return (
            repr(argument)
            if argument is None or type(argument) in (bool, int)
            else self.bound(argument)
        )

    def _fresh(self, value: Value) -> str:
        if value.defines is not None:
            self.names[value] = self.numbers.names[value.defines] = f"n{value.defines.number}"
            return self.names[value]
        if not self._free:
            self._free.append(self._variables)
            self._variables += 1
        self.names[value] = f"v{heapq.heappop(self._free)}"
        return self.names[value]

    def targets(self, values: list[Value]) -> str:
        return " ".join(self._fresh(value) + "," for value in values)

    def bound(self, item: Any) -> str:
        name = self._bound.setdefault(id(item), f"k{len(self._bound)}")
        self.namespace[name] = item
        return name

    def line(self, text: str) -> None:
        self.lines.append(text)

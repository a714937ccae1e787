"""Which module ran each node, and what each module returned, under the modules' own paths."""

from __future__ import annotations

import collections
from typing import Any

from torch import nn

from eagertrace.graph.ir.graph import ModuleCalls
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.containers import tensors_in
from eagertrace.tracing.record.tape import Tape


class _ModuleCall:
    """One call of a module."""

    def __init__(self, module: nn.Module, caller: _ModuleCall | None) -> None:
        self.module, self.caller = module, caller
        self.path = ""
        self.is_named = True  # False for a module that is nobody's child: it has its caller's path.
        self.end = 0  # How many nodes there were when it returned.
        self.values: list[Value] = []  # What it returned.


class Modules:
    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self._started: list[_ModuleCall] = []
        self._ended: list[_ModuleCall] = []
        self._paths: dict[int, dict[int, str]] = {}  # By a module's id: those of all inside it.

    def enter(self, module: nn.Module) -> None:
        outermost, caller = self.tape.module or (module, None)
        self._started.append(call := _ModuleCall(module, caller))
        self.tape.module = outermost, call

    def leave(self, result: Any) -> None:
        tape, (outermost, call) = self.tape, self.tape.module
        call.values = [value for value in map(tape.find, tensors_in(result)) if value is not None]
        call.end = len(tape.nodes)
        tape.module = call.caller and (outermost, call.caller)
        self._ended.append(call)

    def name_nodes(self) -> None:
        """Paths start within the outermost module. If there are several, they start with it."""
        outermost = {id(call.module): call.module for call in self._started if call.caller is None}
        names, taken = dict[int, str](), collections.Counter[str]()
        for key, module in outermost.items():
            name = self._name(module) if len(outermost) > 1 else ""
            names[key] = f"{name}_{taken[name]}" if taken[name] else name
            taken[name] += 1
        for call in self._started:
            if call.caller is None:
                call.path = names[id(call.module)]
            else:
                path = self._path(call)
                call.path, call.is_named = path or call.caller.path, path is not None
        for node, running in zip(self.tape.nodes, self.tape.modules):
            if running is not None:
                node.module = running[1].path

    def _path(self, call: _ModuleCall) -> str | None:
        """By way of the nearest caller that holds it, as a shared module has several paths."""
        holder = call.caller
        while holder is not None:
            if (key := id(holder.module)) not in self._paths:
                self._paths[key] = {id(part): path for path, part in holder.module.named_modules()}
            inner = self._paths[key].get(id(call.module))
            if inner is not None and holder.is_named:
                return ".".join(filter(None, [holder.path, inner]))
            holder = holder.caller
        return None

    def _name(self, root: nn.Module) -> str:
        """What the user's code calls it, which the names of its weights tell; else its class."""
        for path, weight in root.named_parameters():
            value = self.tape.find(weight)
            if value is not None and value.name.endswith(f".{path}"):
                return value.name.removesuffix(f".{path}").removeprefix("self.")
        return type(root).__name__

    def name_results(self) -> None:
        """Fill the graph's `modules`, once its nodes have their final names."""
        tape, graph = self.tape, self.tape.graph
        writers: dict[Value, Node] = {}  # By root: the last so far.
        made: dict[Value, Node | None] = {}  # Which that was when each value was made.

        def name(value: Value) -> str:
            if (owner := value.node or value) is not graph.named.get(owner.name):
                return ""  # Nothing used it, so it is gone.
            writer = writers.get(value.root)
            if writer is None or writer is made.get(value) or writer.name not in graph.named:
                return value.name
            return f"{value.name}@{writer.name}"

        position = 0
        for call in self._ended:
            for node in tape.nodes[position : call.end]:
                writers.update((value.root, node) for value in node.written)
                made.update((value, writers.get(value.root)) for value in node.outputs)
            position = call.end
            if call.path and call.is_named:
                kind = type(call.module).__name__
                calls = graph.modules.setdefault(call.path, ModuleCalls(kind, []))
                calls.results.append(list(map(name, call.values)))

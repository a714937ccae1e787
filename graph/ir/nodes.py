"""Values and nodes, the parts of a graph."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Protocol

import torch
from torch import Tensor

from eagertrace.graph.ir.operators import Operators
from eagertrace.graph.ir.types import NUMBER, TensorType
from eagertrace.ops.fallback import out_of_place
from eagertrace.ops.registry import CREATION, Args, Op, holds, leaves
from eagertrace.ops.state import initialized
from eagertrace.ops.variables.expressions import Expr, expressions_in, varies


class Recipe(Protocol):
    """How to compute a constant from other tensors."""

    def evaluate(self) -> Tensor: ...


class Value(Operators):
    """An input, a constant, or a result of a node."""

    __slots__ = (
        "base",
        "data",
        "default",
        "defines",
        "graph",
        "name",
        "node",
        "requires_grad",
        "type",
        "uses",
        "writers",
    )

    def __init__(self, graph: Any, type: TensorType, name: str = "") -> None:
        self.graph = graph
        self.type = type
        self.name = name
        self.node: Node | None = None
        self.data: Any = None  # What a constant stands for: a tensor, or a `Recipe`.
        self.default: Tensor | None = None  # What an input is when it is not fed.
        self.base: Value | None = None  # The owner of the memory, if that is another value.
        self.defines: Expr | None = None  # For a number: what expressions know it as.
        self.requires_grad = False
        self.uses: dict[Node, None] = {}  # An ordered set. Being an output is not listed.
        self.writers = 0  # On a root: how many nodes write to its memory.

    @property
    def dtype(self) -> Any:
        return self.type.dtype

    @property
    def shape(self) -> Any:
        return self.type.shape

    @property
    def device(self) -> Any:
        return self.type.device

    @property
    def is_number(self) -> bool:
        return self.type is NUMBER

    @property
    def root(self) -> Value:
        """The value that owns this one's memory."""
        root = self
        while root.base is not None:
            root = root.base
        return root

    @property
    def is_written(self) -> bool:
        """Whether any node of the graph writes to this value's memory, through any view."""
        return self.root.writers > 0

    @property
    def is_outside(self) -> bool:
        """Whether its memory belongs to an input or a constant."""
        return self.root.node is None

    @property
    def is_output(self) -> bool:
        return self in self.graph.output_positions

    @property
    def is_used(self) -> bool:
        """By a node, or as an output."""
        return bool(self.uses) or self.is_output

    def views(self) -> list[Value]:
        """The later values that were made from this one and share its memory."""
        root, found = self.root, [self]
        seen = {self}
        for value in found:
            for node in value.uses:
                fresh = [view for view in node.outputs if view.root is root and view not in seen]
                seen.update(fresh)
                found += fresh
        return found[1:]

    def operand_of(self, op: Op) -> Value | None:
        """If `op` made this value, in a way that passes gradients on, its first operand."""
        if self.node is None or self.node.op is not op:
            return None
        same_mode = all(use.grad_enabled == self.node.grad_enabled for use in self.uses)
        return self.node.inputs[0] if same_mode else None

    def state(self, initial: Any, name: str) -> Value:
        if isinstance(initial, Tensor):
            return self.graph.add_constant(initial, TensorType.of(initial), name)
        holder = self.graph.add_constant(torch.empty(0), TensorType(), f"{name}/state")
        type = TensorType(initial.dtype, initial.shape)
        node = self.graph.add(initialized, initialized.bind(holder, initial), [type], name=name)
        node.output.base = holder
        return node.output

    def apply(self, op: Op, args: Args, name: str | None) -> Any:
        return self.graph.apply(op, args, name)

    def __repr__(self) -> str:
        return f"<{self.name}: {self.type}>"


class Node:
    """One call of an op. A node that only writes, such as `add_`, has no outputs."""

    __slots__ = (
        "_places",
        "args",
        "grad_enabled",
        "inputs",
        "is_opaque",
        "kernel",
        "module",
        "name",
        "next",
        "note",
        "op",
        "outputs",
        "previous",
        "source",
        "unpacks",
        "written",
    )

    def __init__(self, op: Op, args: Args) -> None:
        self.op = op
        self.args = args  # Change them through the graph, which keeps `uses` right.
        self.inputs: list[Value] = []  # The values among the arguments.
        self.written: list[Value] = []  # Those of them that the node writes to.
        self.outputs: list[Value] = []
        self.unpacks = False  # The kernel returns a sequence, of which these are the first items.
        self.is_opaque = False  # No rule says which sizes it takes, so only torch may run it.
        self.name = ""
        self.grad_enabled: bool | None = None  # None follows the caller.
        self.module = ""  # The path of the module that ran it, such as "layer1.0.conv1".
        self.source: tuple[str, int] | None = None  # The user's file and line.
        self.note = ""  # What a pass did here.
        self.kernel: str | None = None  # A label for readers, which `passes/fuse.py` sets.
        self.previous = self.next = self
        self._places: dict[Value, list[tuple[Any, Any]]] | None = None

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    @property
    def is_random(self) -> bool:
        return holds(self.op.random, self.args)

    @property
    def stream(self) -> tuple[torch.Generator | None, torch.device | None]:
        """What a random node draws from: its generator, or else the default one of this device."""
        devices = [v.device for v in (*self.outputs, *self.inputs) if v.device is not None]
        # An op on a GPU may take scalars from the host.
        device = max(devices, key=lambda each: each.type != "cpu", default=None)
        return self.args.get("generator"), device

    @property
    def may_raise(self) -> bool:
        if self.is_opaque or self.op.guards:
            return True
        return bool(self.inputs or self.op.foreign) and holds(self.op.may_raise, self.args)

    @property
    def numbers(self) -> list[Expr]:
        """The expressions in its arguments and in the types of its values."""
        types = [value.type.numbers for value in (*self.inputs, *self.outputs)]
        return list(expressions_in([*self.args.values(), *types]))

    @property
    def varies(self) -> bool:
        types = (value.type.numbers for value in (*self.inputs, *self.outputs))
        return varies(*self.args.values(), *types)

    @property
    def defines_variable(self) -> bool:
        """Later nodes may depend on it through their expressions, which `uses` do not show."""
        return any(value.defines is not None for value in self.outputs)

    @property
    def has_effects(self) -> bool:
        """Whether running it does more than compute its outputs or raise."""
        return bool(self.written) or self.op.foreign or self.is_random

    @property
    def has_outside_effects(self) -> bool:
        """Whether the caller could tell if it ran twice."""
        return self.op.foreign or self.is_random or any(value.is_outside for value in self.written)

    @property
    def reads_written_memory(self) -> bool:
        return self.op.kind is not CREATION and any(value.is_written for value in self.inputs)

    def functional(self) -> tuple[Op, Args] | None:
        """For `add_` and its like: the pure call that computes what this stores in `input`."""
        return out_of_place(self.op, self.args) if self.written else None

    def key(self) -> Hashable:
        """Equal for nodes that compute the same. Tells 1 from 1.0, and 0.0 from -0.0."""
        return self.op, self.grad_enabled, len(self.outputs), exact_key(list(self.args.values()))

    def link(self) -> None:
        """Enter this node in the `uses` and `writers` of its arguments."""
        self.inputs = [leaf for leaf in leaves(self.args) if type(leaf) is Value]
        for value in self.inputs:
            value.uses[self] = None
        if writes := self.op.writes:
            names = writes if isinstance(writes, tuple) else writes(self.args)
            targets = leaves({name: self.args[name] for name in names})
            self.written = [target for target in targets if target is not None]
            for value in self.written:
                value.root.writers += 1

    def unlink(self) -> None:
        for value in self.inputs:
            value.uses.pop(self, None)
        for value in self.written:
            value.root.writers -= 1
        self.written, self._places = [], None

    def become(self, op: Op, args: Args) -> None:
        """Compute the same outputs by another call."""
        self.unlink()
        self.op, self.args = op, args
        self.link()

    def substitute(self, old: Value, new: Value) -> None:
        """Use `new` wherever it uses `old`, in a time that does not grow with the other inputs."""
        places = self._places = self._places or self._find_places()
        moved = places.pop(old, [])
        for container, key in moved:
            container[key] = new
            if container is self.written:
                old.root.writers -= 1
                new.root.writers += 1
        if moved:
            places.setdefault(new, []).extend(moved)
            del old.uses[self]
            new.uses[self] = None

    def _find_places(self) -> dict[Value, list[tuple[Any, Any]]]:
        """Where each input stands: in `args` or one of its lists, in `inputs` and in `written`."""
        self.args = dict(self.args)
        for key, argument in self.args.items():
            if type(argument) in (list, tuple) and Value in map(type, argument):
                self.args[key] = list(argument)
        lists = [argument for argument in self.args.values() if type(argument) is list]
        places: dict[Value, list[tuple[Any, Any]]] = {}
        for container in (self.args, *lists, self.inputs, self.written):
            for at, item in container.items() if type(container) is dict else enumerate(container):
                if type(item) is Value:
                    places.setdefault(item, []).append((container, at))
        return places

    def __repr__(self) -> str:
        return f"<node {self.name}: {self.op.name}>"


def tensor_of(constant: Value) -> Tensor:
    """A constant's tensor as it is now. One that has a recipe is computed."""
    data = constant.data
    return data if isinstance(data, Tensor) else data.evaluate()


def exact_key(item: object) -> Any:
    if type(item) is list or type(item) is tuple:
        return tuple(map(exact_key, item))
    if type(item) in (float, complex):
        return type(item), repr(item)
    if item is None or type(item) in (int, bool, str, torch.device):
        return type(item), item
    return id(item)

"""The graph: nodes in the order in which they run, and the ways to edit them."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from torch import Tensor

from eagertrace import ops
from eagertrace.graph.ir.inference import infer
from eagertrace.graph.ir.nodes import Node, Recipe, Value
from eagertrace.graph.ir.signature import Signature
from eagertrace.graph.ir.types import TensorType
from eagertrace.ops.registry import Args, Op, map_leaves
from eagertrace.ops.variables.expressions import Expr, Variable, same
from eagertrace.ops.variables.scope import Scope


class ModuleCalls(NamedTuple):
    """What a recording saw of one module."""

    kind: str  # The name of its class.
    results: list[list[str]]  # For each call, the names that fetch the tensors it returned.


class Declined(NamedTuple):
    reason: str
    nodes: list[str]


@dataclasses.dataclass
class Lineage:
    """Where a graph came from."""

    passes: Sequence[Callable[..., bool]] = ()  # Those that made it.
    unedited: Graph | None = None  # What it was before a user's passes changed it.
    origin: Graph | None = None  # The graph that it was optimised from.
    unoptimized: Graph | None = None  # The part of `origin` with the same outputs.
    replayed: Graph | None = None  # For a traced function's open graph: the one that it runs.
    held_back: str = ""  # Why it has had only the passes that keep gradients, if so.


@dataclasses.dataclass
class Interface:
    """How a call's arguments become a graph's inputs, and its outputs the call's result."""

    call: Any = None  # Takes a way to run the graph and the arguments, and gives the result.
    feed: Any = None  # Takes the arguments, and gives the inputs by name.
    signature: Signature | None = None  # The same as plain data, which a file can hold.
    output_names: list[str] = dataclasses.field(default_factory=list)  # If they were fetched.
    output_labels: list[str] = dataclasses.field(default_factory=list)  # Their keys in a dict.
    effects: Sequence[str] = ()  # What a traced call's replay does in Python: "sets self.steps".


class Graph:
    """The plain IR. Users get a subclass, which can also be run, drawn and saved."""

    def __init__(self, name: str = "graph") -> None:
        self.name = name
        self.inputs: list[Value] = []
        self.constants: list[Value] = []
        self.output_positions: dict[Value, list[int]] = {}
        self.named: dict[str, Node | Value] = {}
        self.aliases: dict[str, str] = {}  # Names that a rule took away, and what they now mean.
        self.modules: dict[str, ModuleCalls] = {}  # By path.
        self.log: list[str] = []  # What each pass did, and what it declined to do.
        self.declined: dict[str, Declined] = {}  # What some of those lines stand for, in full.
        self.left_to_torch: dict[Node, str] = {}  # Once it is compiled: why each is not native.
        self.lineage = Lineage()
        self.interface = Interface()
        self.is_recorded = False  # Then every value's type is known.
        self.is_open = False  # Loaded, or with named sizes: strides are learnt when it is run.
        self.scope: Scope | None = None  # Of its expressions, if it has any.
        self.version = 0  # Moves with every edit.
        self.cursor: Node | None = None  # Calls of ops add their nodes before this, or at the end.
        self._outputs: list[Value] = []
        self._end = Node(ops.identity, {})  # Closes the ring of nodes.
        self._name_counts = collections.Counter[str]()
        self._constant_of: dict[int, Value] = {}

    # Looking

    def __iter__(self) -> Iterator[Node]:
        """The nodes in order. The current one may be removed, and others put before it."""
        node = self._end.next
        while node is not self._end:
            yield node
            node = node.next

    @property
    def nodes(self) -> list[Node]:
        """The nodes, in the order in which they run."""
        return list(self)

    @property
    def outputs(self) -> list[Value]:
        return self._outputs

    @outputs.setter
    def outputs(self, values: Sequence[Value]) -> None:
        self._outputs, self.output_positions = list(values), {}
        for position, value in enumerate(values):
            self.output_positions.setdefault(value, []).append(position)
        self.version += 1

    @property
    def results(self) -> list[Value]:
        """What a call computes: the outputs, or if none were set, the values that nothing uses."""
        if self._outputs or self.is_recorded or self.is_open:
            return self._outputs
        return [value for node in self for value in node.outputs if not value.uses]

    def count(self, op: Op | str) -> int:
        """How many nodes call an op."""
        return sum(node.op is op or node.op.name == op for node in self)

    def last_writer(self, value: Value) -> Node | None:
        """The last node that writes to a value's memory, if any does."""
        nodes = reversed(self.nodes) if value.is_written else ()
        return next((n for n in nodes if any(v.root is value.root for v in n.written)), None)

    def escaping(self) -> set[Value]:
        """The roots of the memory that the caller gets to see."""
        return {value.root for value in self.outputs}

    def constant_for(self, tensor: Tensor, name: str | None = None) -> Value:
        """The constant that stands for a tensor. With a name, it is always a new one."""
        first = self._constant_of.get(id(tensor))
        if name is None and first is not None:
            return first
        constant = self.add_constant(tensor, TensorType.of(tensor), name or self._name_for(tensor))
        constant.requires_grad, constant.base = tensor.requires_grad, first
        self._constant_of.setdefault(id(tensor), constant)
        return constant

    def _name_for(self, tensor: Tensor) -> str:
        return "constant"

    def apply(self, op: Op, args: Args, name: str | None = None) -> Any:
        """Add a call of `op`, with its tensors as constants, and work out what it returns."""

        def own(leaf: Any) -> Any:
            if isinstance(leaf, Value) and leaf.graph is not self:
                raise ValueError(f"{op.name} was given {leaf!r}, which is from another graph.")
            return self.constant_for(leaf) if isinstance(leaf, Tensor) else leaf

        args = map_leaves(own, args)
        types, bases, unpacks = infer(op, args)
        node = self.add(op, args, types, before=self.cursor, name=name)
        node.unpacks = unpacks
        for value, base in zip(node.outputs, bases):
            value.base = base
        return list(node.outputs) if unpacks else next(iter(node.outputs), None)

    # Editing

    def add_input(self, type: TensorType, name: str) -> Value:
        self.inputs.append(value := Value(self, type))
        self.rename(value, name)
        return value

    def add_constant(self, data: Tensor | Recipe, type: TensorType, name: str) -> Value:
        self.constants.append(value := Value(self, type))
        value.data = data
        self.rename(value, name)
        return value

    def add(
        self,
        op: Op,
        args: Args,
        types: Sequence[TensorType],
        *,
        before: Node | None = None,
        name: str | None = None,
    ) -> Node:
        """Add a node: at the end, or before another, whose module, line and grad mode it takes."""
        node = Node(op, args)
        node.link()
        for type in types:
            node.outputs.append(value := Value(self, type))
            value.node = node
        node.unpacks = len(types) > 1
        if before is not None:
            node.module, node.source = before.module, before.source
            node.grad_enabled = before.grad_enabled
        self._insert(node, before)
        self.rename(node, name or op.name)
        return node

    def remove(self, node: Node) -> None:
        node.unlink()
        self._cut(node)
        if self.named.get(node.name) is node:
            del self.named[node.name]

    def move(self, node: Node, *, before: Node | None = None) -> None:
        """Put a node before another, or at the end."""
        self._cut(node)
        self._insert(node, before)

    def replace(self, old: Value, new: Value) -> None:
        """Make all that used `old`, views and outputs included, use `new`."""
        if old.base is None and not same(new.type.offset, 0):
            for view in old.views():
                view.type = dataclasses.replace(
                    view.type, offset=view.type.offset + new.type.offset
                )
        for node in list(old.uses):
            node.substitute(old, new)
        if old.base is None and new.root is not old:
            new.root.writers += old.writers
            old.writers, old.base = 0, new.root
        for position in self.output_positions.pop(old, ()):
            self._outputs[position] = new
            self.output_positions.setdefault(new, []).append(position)
        self.version += 1

    def drop_unused_constants(self) -> None:
        roots = {value.root for value in self.constants if value.is_used}
        kept = []
        for value in self.constants:
            if value.is_used or value in roots:
                kept.append(value)
            elif self.named.get(value.name) is value:
                del self.named[value.name]
        self.constants = kept
        self._constant_of = {id(value.data): value for value in kept if value.base is None}

    def count_writers(self) -> None:
        """Set `writers` anew, after values were moved to other memory."""
        for value in (*self.constants, *values_of(self)):
            value.writers = 0
        for node in self:
            for value in node.written:
                value.root.writers += 1

    def rename(self, item: Node | Value, wanted: str) -> None:
        """Give a node, an input or a constant the wanted name, with a number if that is taken."""
        if self.named.get(item.name) is item:
            del self.named[item.name]
        name = wanted
        while name in self.named:
            self._name_counts[wanted] += 1
            name = f"{wanted}_{self._name_counts[wanted]}"
        self.named[name], item.name = item, name
        for index, value in enumerate(item.outputs if isinstance(item, Node) else ()):
            value.name = f"{name}:{index}" if index else name

    def claim(self, value: Value, name: str) -> None:
        """Give an input or a constant a name, even if a node has to make way."""
        holder = self.named.get(name)
        if isinstance(holder, Node):
            del self.named[name]
        self.rename(value, name)
        if isinstance(holder, Node):
            self.rename(holder, name)

    def copy(self) -> Self:
        """A graph of its own with the same names. The constants' tensors are shared."""
        twin = type(self)(self.name)
        twin.is_recorded, twin.is_open = self.is_recorded, self.is_open
        twin.log, twin.aliases, twin.modules = list(self.log), dict(self.aliases), self.modules
        twin.scope = self.scope
        twin.lineage = Lineage(self.lineage.passes, self.lineage.unedited)
        twin.interface = dataclasses.replace(self.interface)
        twins: dict[Value, Value] = {}

        def pair(old: Value, new: Value) -> None:
            new.default, new.requires_grad = old.default, old.requires_grad
            new.defines = old.defines
            new.base = None if old.base is None else twins[old.root]
            twins[old] = new

        for value in self.inputs:
            pair(value, twin.add_input(value.type, value.name))
        for value in self.constants:
            assert value.data is not None
            pair(value, twin.add_constant(value.data, value.type, value.name))
        for node in self:
            args = map_leaves(lambda leaf: twins[leaf] if type(leaf) is Value else leaf, node.args)
            new = twin.add(node.op, args, [value.type for value in node.outputs], name=node.name)
            new.unpacks, new.grad_enabled, new.kernel = node.unpacks, node.grad_enabled, node.kernel
            new.is_opaque = node.is_opaque
            new.module, new.source, new.note = node.module, node.source, node.note
            for old_value, new_value in zip(node.outputs, new.outputs):
                pair(old_value, new_value)
        twin.outputs = [twins[value] for value in self.outputs]
        twin._name_counts = self._name_counts.copy()
        return twin

    def _insert(self, node: Node, before: Node | None) -> None:
        following = self._end if before is None else before
        node.previous, node.next = following.previous, following
        node.previous.next = following.previous = node
        self.version += 1

    def _cut(self, node: Node) -> None:
        node.previous.next, node.next.previous = node.next, node.previous
        self.version += 1


AnyGraph = TypeVar("AnyGraph", bound=Graph)


def values_of(graph: Graph) -> list[Value]:
    """Its inputs, and then the outputs of its nodes. Constants are left out."""
    return [*graph.inputs, *(value for node in graph for value in node.outputs)]


def input_sizes(graph: Graph) -> dict[Expr, tuple[Value, int]]:
    """For each variable that is the size of an input: the first such input, and the dimension."""
    return {
        size: (value, dim)
        for value in reversed(graph.inputs)
        for dim, size in enumerate(value.shape or ())
        if type(size) is Variable
    }

"""The graph: nodes in the order in which they run, and the ways to build, edit and run them."""

from __future__ import annotations

import collections
import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from eagertrace import ops
from eagertrace.eager.data import as_tensor
from eagertrace.eager.names import name_of, scoped
from eagertrace.graph.ir.inference import infer
from eagertrace.graph.ir.nodes import Node, TensorType, Value
from eagertrace.graph.ir.printer import namespace, to_python
from eagertrace.graph.ir.signature import Signature
from eagertrace.graph.weights.derived import Derived
from eagertrace.ops.registry import Args, Op, map_leaves

if TYPE_CHECKING:
    from eagertrace.graph.passes.rules import Pass
    from eagertrace.graph.view.changes import Changes
    from eagertrace.graph.view.picture import Picture
    from eagertrace.graph.view.profile import Profile

Fetch = Value | str


class ModuleCalls(NamedTuple):
    """What a recording saw of one module."""

    kind: str  # The name of its class.
    results: list[list[str]]  # For each call, the names that fetch the tensors it returned.


class Declined(NamedTuple):
    reason: str
    nodes: list[str]


class Graph:
    """One program over tensors, recorded by `capture` or built by hand from placeholders."""

    def __init__(self, name: str = "graph") -> None:
        self.name = name
        self.inputs: list[Value] = []
        self.constants: list[Value] = []
        self.output_positions: dict[Value, list[int]] = {}
        self.named: dict[str, Node | Value] = {}
        self.aliases: dict[str, str] = {}  # Names that a rule took away, and what they now mean.
        self.log: list[str] = []  # What each pass did, and what it declined to do.
        self.declined: dict[str, Declined] = {}  # What some of those lines stand for, in full.
        self.modules: dict[str, ModuleCalls] = {}  # By path.
        self.passes: Sequence[Pass] = ()  # Those that made this graph.
        self.unedited: Graph | None = None  # What it was before a user's passes changed it.
        self.origin: Graph | None = None  # The graph that this one was optimised from.
        self.unoptimized: Graph | None = None  # The part of `origin` with the same outputs.
        self.output_names: list[str] = []  # What they were fetched as, if they were.
        self.output_labels: list[str] = []  # Their keys in a call's result, if that is a dict.
        self.is_recorded = False  # Then its sizes are fixed, and every value's type is known.
        self.calling: Any = None  # How a captured function's arguments and result are nested.
        self.feeding: Any = None  # Gives the feed for such arguments.
        self.signature: Signature | None = None  # The same as plain data, which a file can hold.
        self.is_open = False  # Loaded, or with named sizes: strides are learnt when it is run.
        self.plans: dict[Any, Any] = {}  # Ways to run it; any edit drops them.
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
        self.plans.clear()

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

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Graph cannot be pickled or deep-copied. Use save and load, or graph.copy(), which "
            "shares the weights."
        )

    def __str__(self) -> str:
        return to_python(self)

    def namespace(self) -> dict[str, Any]:
        """The globals that the printed graph needs: `exec(str(graph), graph.namespace())`."""
        return namespace(self)

    def __repr__(self) -> str:
        from eagertrace.graph.view.outline import outline

        return outline(self)

    def _repr_html_(self) -> str:
        return self.show()._repr_html_()

    def show(self, depth: int | None = None, module: str | None = None) -> Picture:
        """A picture of the graph, or of the modules with this path or glob.

        `depth` levels of boxes are open; by default, as many as fit on a page.
        """
        from eagertrace.graph.view.picture import Picture

        return Picture(self, depth, module)

    def changes(self) -> Changes:
        """Before and after: what each pass did to make this graph, or would do to it."""
        from eagertrace.graph.view.changes import Changes

        return Changes(self if self.origin else self.optimize())

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Time, FLOPs and bytes of each kernel and module, when optimised, on these arguments.

        Tensors that the graph writes to, and the random stream, are left as they were.
        """
        from eagertrace.graph.view.profile import Profile

        return Profile(self if self.origin else self.optimize(), args, kwargs)

    # Building by hand

    def placeholder(
        self,
        name: str = "placeholder",
        shape: Sequence[int | None] | None = None,
        dtype: torch.dtype | None = None,
        default: Any = None,
    ) -> Value:
        """Add an input. None stands for an unknown size, or as the shape for an unknown rank."""
        if default is not None:
            default = as_tensor(default, dtype)
            dtype = default.dtype
        value = self.add_input(
            TensorType(dtype, None if shape is None else tuple(shape)), scoped(name)
        )
        value.default = default
        return value

    def constant(self, value: Any, name: str | None = None) -> Value:
        """Add a constant. A tensor is not copied: the graph follows later changes to it."""
        tensor = as_tensor(value)
        if name is None and id(tensor) in self._constant_of:
            return self._constant_of[id(tensor)]
        full_name = scoped(name) if name else name_of(tensor) or scoped("constant")
        constant = self.add_constant(tensor, TensorType.of(tensor), full_name)
        constant.requires_grad = tensor.requires_grad
        constant.base = self._constant_of.setdefault(id(tensor), constant)
        if constant.base is constant:
            constant.base = None
        return constant

    def apply(self, op: Op, args: Args, name: str | None = None) -> Any:
        """Add a call of `op`, with its tensors as constants, and work out what it returns."""

        def own(leaf: Any) -> Any:
            if isinstance(leaf, Value) and leaf.graph is not self:
                raise ValueError(f"{op.name} was given {leaf!r}, which is from another graph.")
            return self.constant(leaf) if isinstance(leaf, Tensor) else leaf

        args = map_leaves(own, args)
        types, bases, unpacks = infer(op, args)
        node = self.add(op, args, types, before=self.cursor, name=scoped(name or op.name))
        node.unpacks = unpacks
        for value, base in zip(node.outputs, bases):
            value.base = base
        return list(node.outputs) if unpacks else next(iter(node.outputs), None)

    # Running

    def run(self, fetch: Fetch | Sequence[Fetch], feed: Mapping[Any, Any] | None = None) -> Any:
        """Compute the fetched values, given by value, name, module path or glob.

        A list gives a list, and a glob a dict. `feed` may set any value, and what lies behind it
        is then not run.
        """
        from eagertrace.graph.runtime.fetching import run

        if isinstance(fetch, Value | str):
            return run(self, [fetch], {} if feed is None else feed)[0]
        return run(self, _listed(fetch), {} if feed is None else feed)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the whole graph, with the arguments of the function that was captured."""
        from eagertrace.graph.runtime.fetching import call

        return call(self, args, kwargs)

    def optimize(
        self,
        fetch: Fetch | Sequence[Fetch] | None = None,
        feed: Fetch | Sequence[Fetch] = (),
        passes: Sequence[Pass] | None = None,
    ) -> Graph:
        """A new, faster graph that computes the fetched values, or else all results.

        The values named in `feed` become its first inputs. `passes` is as for `trace`.
        """
        from eagertrace.graph.runtime.fetching import optimized

        return optimized(self, None if fetch is None else _listed(fetch), _listed(feed), passes)

    # Shipping

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph and its tensors, as they are now, to one file that `load` opens."""
        from eagertrace.graph.formats.saving import save

        save(self, path)

    def to_onnx(self, path: str | os.PathLike[str], *, keep_checks: bool = False) -> None:
        """Write an ONNX model. It needs the `onnx` package.

        A graph with a check on its inputs' values is refused, unless `keep_checks`: then the model
        fails where the graph would raise.
        """
        from eagertrace.graph.formats.onnx import export

        export(self, path, keep_checks)

    # Editing

    def add_input(self, type: TensorType, name: str) -> Value:
        self.inputs.append(value := Value(self, type))
        self.rename(value, name)
        return value

    def add_constant(self, data: Tensor | Derived, type: TensorType, name: str) -> Value:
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
        if old.base is None and new.type.offset:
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
        self.plans.clear()

    def drop_unused_constants(self) -> None:
        roots = {value.root for value in self.constants if value.uses or value.is_output}
        kept = []
        for value in self.constants:
            if value.uses or value.is_output or value in roots:
                kept.append(value)
            elif self.named.get(value.name) is value:
                del self.named[value.name]
        self.constants = kept
        self._constant_of = {id(value.data): value for value in kept if value.base is None}

    def count_writers(self) -> None:
        """Set `writers` anew, after values were moved to other memory."""
        for value in (*self.inputs, *self.constants, *(v for node in self for v in node.outputs)):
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

    def copy(self) -> Graph:
        """A graph of its own with the same names. The constants' tensors are shared."""
        twin = Graph(self.name)
        twin.is_recorded, twin.calling, twin.log = self.is_recorded, self.calling, list(self.log)
        twin.output_names, twin.output_labels = self.output_names, self.output_labels
        twin.feeding, twin.aliases = self.feeding, dict(self.aliases)
        twin.modules, twin.passes, twin.unedited = self.modules, self.passes, self.unedited
        twin.signature, twin.is_open = self.signature, self.is_open
        twins: dict[Value, Value] = {}

        def pair(old: Value, new: Value) -> None:
            new.default, new.requires_grad, new.volatile = (
                old.default,
                old.requires_grad,
                old.volatile,
            )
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
        self.plans.clear()

    def _cut(self, node: Node) -> None:
        node.previous.next, node.next.previous = node.next, node.previous
        self.plans.clear()


def _listed(fetch: Any) -> list[Fetch]:
    is_several = isinstance(fetch, Iterable) and not isinstance(fetch, Value | str | Tensor)
    return list(fetch) if is_several else [fetch]

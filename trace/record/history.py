"""What autograd does around the recorded ops: flags, backward passes, and live results."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from eagertrace import ops
from eagertrace.graph.autodiff.packing import Saves
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.types import TensorType
from eagertrace.ops.private import torch_autograd, torch_tensors
from eagertrace.ops.registry import Op
from eagertrace.tracing.record.tape import Tape, Unrecordable
from eagertrace.tracing.watch.watch import Watch

aten = torch.ops.aten


def requires_grad_(input: Tensor, flag: bool) -> None:
    input.requires_grad_(flag)


SET_FLAG = Op(requires_grad_, writes=("input",))
SET_FLAG.needs_autograd = True


class History:
    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.has_backward = False
        self.saves: Saves | None = None  # What it hands to a checkpoint, if it runs in one.
        self.unseen_context: str | None = None  # An op that prepared its backward unwatched.
        self.flag_nodes: list[Node] = []
        self.flags: dict[Value, tuple[bool, bool]] = {}  # Outside: first flag; used before set.
        self.rebound: dict[int, tuple[Value, Value]] = {}  # By `.data =`: the first and last value.
        self._histories: dict[Value, Any] = {}  # The `grad_fn` of each outside tensor.
        self._made_leaves: set[Value] = set()

    def before_use(self, tensor: Tensor) -> None:
        """Account for a `requires_grad` that the ops before do not explain."""
        value = self.tape.value(tensor)
        if value.node is None:
            if value not in self._histories:
                self._histories[value] = tensor.grad_fn if tensor.requires_grad else None
        elif value in self._made_leaves:
            if not tensor.requires_grad:
                self._set_flag(value, False)
        elif tensor.requires_grad and not value.requires_grad and torch.is_grad_enabled():
            if tensor.grad_fn is not None:
                self._reconnect(tensor, value)
            elif not torch_tensors.follows_its_base(tensor):
                self._set_flag(value, True)

    def after_op(self, node: Node) -> None:
        source = node.inputs[0] if node.args.get("storage_offset") is not None else None
        if source is not None and source.is_outside and source.requires_grad:
            self.unseen_context = node.op.name  # It saves where the tensor lies in its storage.
        if (
            node.grad_enabled is False
            or node.op is ops.data
            or node.op.overload is aten.detach.default
        ):
            return
        if node.op.name.endswith("_like") or node.op.name.startswith("new_"):
            return
        if any(value.requires_grad for value in node.inputs):
            for value in (*node.outputs, *node.written):
                if value.dtype and (value.dtype.is_floating_point or value.dtype.is_complex):
                    value.requires_grad = True

    def _set_flag(self, value: Value, flag: bool) -> None:
        value.requires_grad = flag
        (self._made_leaves.add if flag else self._made_leaves.discard)(value)
        self.flag_nodes.append(self.tape.add(SET_FLAG, SET_FLAG.bind(value, flag), []))

    def _reconnect(self, tensor: Tensor, value: Value) -> None:
        """Autograd saves a result detached, and gives it its history back when it is needed."""
        _refuse_compiled_function(tensor, value)
        source = value
        while source.node is not None and source.node.op.overload is aten.detach.default:
            source = source.node.inputs[0]
        self.tape.bind(tensor, source)
        source.requires_grad = True

    def before_flag_is_set(self, tensor: Tensor, flag: bool = True) -> None:
        known = self.tape.find(tensor)
        if bool(flag) != tensor.requires_grad and (known is None or known.node is None):
            value = self.tape.value(tensor)
            first, _ = self.flags.get(value, (tensor.requires_grad, False))
            self.flags[value] = first, bool(value.uses) or value in self.flags
            value.requires_grad = bool(flag)

    def detached_in_place(self, tensor: Tensor, result: Any) -> None:
        value = self.tape.value(tensor)
        if value.node is None:
            if value.requires_grad:
                raise Unrecordable("it calls detach_() on a tensor from outside", "Use detach().")
            return
        self.tape.bind(tensor, self.tape.detached(value))

    def before_data_is_set(self, tensor: Tensor, data: Tensor) -> None:
        old, new = self.tape.value(tensor), self.tape.value(data)
        if new.root is old.root and new.type == old.type:
            return  # `p.data -= step` stores back what it has changed in place.
        first = self.rebound.get(id(tensor), (old,))[0]
        if first.node is not None or new.is_outside or not TensorType.of(data).looks_like(old.type):
            raise Unrecordable("it points a tensor's .data at other memory", "Use .data.copy_().")
        self.rebound[id(tensor)] = first, new
        self.tape.bind(tensor, new)

    def before_backward(
        self,
        watch: Watch,
        tensors: Sequence[Any],
        grad_tensors: Any,
        keep_graph: bool,
        create_graph: bool,
        inputs: Sequence[Any] = (),
        allow_unreachable: bool = False,
        **options: Any,
    ) -> list[Any]:
        """The engine reads and writes the leaves' state in C, so the watcher has to be told.

        Gives the nodes of autograd that may run.
        """
        self.has_backward = True
        if self.unseen_context is not None:
            raise Unrecordable(
                f"it runs a backward after calling {self.unseen_context}",
                "What that op saves for its backward is unknown. Call backward outside.",
            )
        if not all(isinstance(item, Tensor) for item in (*tensors, *inputs)):
            raise Unrecordable("it differentiates with respect to a graph edge", "Pass tensors.")
        for tensor in (*tensors, *inputs):
            self.before_use(tensor)
        earlier = {node for node in self._histories.values() if node is not None}
        ends = {tensor.grad_fn for tensor in inputs if not options.get("accumulate_grad")}
        leaves = [tensor for tensor in (*tensors, *inputs) if tensor.is_leaf]
        nodes = list(walk([tensor.grad_fn for tensor in tensors], earlier.__contains__))
        for node in nodes:
            if node in earlier and node not in ends:
                raise Unrecordable(
                    "it runs a backward through ops that ran before the call",
                    "Trace the forward pass in the same function, or call backward outside.",
                )
            if hasattr(node, "variable"):
                leaves.append(node.variable)
        for leaf in leaves:
            if self.tape.value(leaf).node is None:
                for name in torch_autograd.LEAF_STATE:
                    watch.touch(leaf, name)
        return nodes

    def classify(self, outputs: Sequence[Tensor]) -> tuple[list[int], list[int]]:
        """The outputs that a backward can follow, and those that one has been through already."""
        for value, history in self._histories.items():
            tensor = self.tape.outside[value]
            if value.is_written and tensor.requires_grad and tensor.grad_fn is not history:
                raise Unrecordable(
                    "it changes the autograd history of a tensor from outside, in place",
                    "Use an out-of-place op.",
                )
        histories = [tensor.grad_fn for tensor in outputs] if self.tape.reshapes_in_place else []
        if any(map(torch_autograd.is_overwritten, walk(histories, lambda _: False))):
            raise Unrecordable(
                "it reshapes a tensor in place, and has changed one that its backward needs",
                "That backward raises, but a replay's might not. Use ops without the underscore.",
            )
        live, spent = list[int](), list[int]()
        for position, tensor in enumerate(outputs):
            if not tensor.requires_grad:
                continue
            if tensor.grad_fn is None:
                if torch_tensors.follows_its_base(tensor):
                    continue
                if tensor.grad is not None:
                    raise Unrecordable(
                        "it returns a new tensor that has a .grad", "Return the gradient itself."
                    )
                if self.tape.value(tensor) not in self._made_leaves:
                    self._set_flag(self.tape.value(tensor), True)
            _refuse_compiled_function(tensor, self.tape.value(tensor))
            (spent if self.has_backward and _is_spent(tensor) else live).append(position)
        return live, spent


def _refuse_compiled_function(tensor: Tensor, value: Value) -> None:
    """An autograd function in C++ looks like a `no_grad` block, and no event tells of it."""
    history = tensor.grad_fn
    if history and value.node and value.node.grad_enabled is False and "CppNode" in history.name():
        raise Unrecordable(
            f"{value.node.op.name} takes its gradient from an autograd function in C++",
            "A replay could not give it that backward. Under torch.no_grad() it is replayed.",
        )


def _is_spent(tensor: Tensor) -> bool:
    nodes = list(walk([tensor.grad_fn], torch_autograd.is_freed))
    if not any(map(torch_autograd.is_freed, nodes)):
        return False
    if any(hasattr(node, "variable") for node in nodes):
        raise Unrecordable(
            "a backward inside it has freed a part of the history of its result",
            "Detach the result.",
        )
    return True


def walk(roots: Sequence[Any], is_end: Callable[[Any], bool]) -> Iterator[Any]:
    """The autograd nodes behind these, up to and including those that are ends."""
    pending = [root for root in roots if root is not None]
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        if not is_end(node):
            for following, _ in node.next_functions:
                if following is not None and following not in seen:
                    seen.add(following)
                    pending.append(following)

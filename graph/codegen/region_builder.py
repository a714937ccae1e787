"""Lower the nodes of one region to statements: where each value lies, and what fills it.

Views need no code. A value is a window on its owner, the value from which views led to it, and its
observed strides are translated into whatever layout the owner has been given here.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from eagertrace import ops
from eagertrace.graph.codegen.cpu.node_checks import quicker_in_half
from eagertrace.graph.codegen.kernel import TEMPLATES, Banding, Kernel, Operand, Result, Template
from eagertrace.graph.codegen.loops.arrays import Array
from eagertrace.graph.codegen.loops.nests import Chain
from eagertrace.graph.codegen.loops.primitives import HALVES, TYPES, widened
from eagertrace.graph.codegen.loops.statements import (
    Buffer,
    KernelSteps,
    Step,
    Storage,
    Unsupported,
    access,
    memory_order,
)
from eagertrace.graph.codegen.loops.steps import Awaited
from eagertrace.graph.codegen.loops.writer import StatementWriter
from eagertrace.graph.codegen.lowerable import check_lowerable
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.inference import promoted_dtype
from eagertrace.graph.ir.memory import dense_strides
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.types import TensorType
from eagertrace.graph.weights.derived import Derived, derive, recipe
from eagertrace.graph.weights.snapshots import is_plain
from eagertrace.ops.formula import along
from eagertrace.ops.registry import CREATION, POINTWISE, Args, Op, leaves, map_leaves
from eagertrace.ops.shapes.common import broadcast
from eagertrace.ops.variables.expressions import Expr, Undecided, hint, is_one, same


class RegionBuilder:
    """An `OpenRegion` for the partitioner, and the `Planner` that templates are given."""

    def __init__(self, owners: dict[Value, Value]) -> None:
        self.owners = owners
        self.writer = StatementWriter(self._matmul)
        self.nodes: list[Node] = []
        self.inputs: dict[Buffer, Value | Derived] = {}
        self.written: dict[Value, None] = {}  # Owners from outside the region.
        self._arrays: dict[Value, Array] = {}
        self._copies: dict[tuple[Value, tuple[int, ...]], Array] = {}
        self._read: set[Value] = set()  # The roots of all that its nodes take,
        self._filled: set[Value] = set()  # and of all that they make or write.
        self._before: dict[Value, Array] = {}  # What the current node has moved elsewhere.
        self._derived: dict[Derived, Operand] = {}
        self._fresh_from = 0  # The first statement of the current formula.
        self._template_steps = KernelSteps()
        self._biases: list[tuple[Value, Array]] = []

    def add(self, node: Node) -> None:
        """Take the node, or raise `Unsupported` and stay as before."""
        mark, self._before = len(self.writer.statements), {}
        self.writer.node = node
        try:
            check_lowerable(node, self.owners)
            self._add(node)
        except (Unsupported, Undecided) as reason:
            del self.writer.statements[mark:]
            self._arrays |= self._before
            self._copies = {k: x for k, x in self._copies.items() if x.memory.age < mark}
            raise Unsupported(*reason.args) from None
        self.nodes.append(node)
        self._read.update(value.root for value in node.inputs)
        self._filled.update(value.root for value in (*node.outputs, *node.written))
        for value in node.written:
            if self._arrays[self._owner(value)].memory.place is Storage.INPUT:
                self.written[self._owner(value)] = None

    def is_independent_of(self, node: Node) -> bool:
        """Whether the node could just as well come before the region."""
        if node.op.foreign or any(v.is_outside or v.root in self._read for v in node.written):
            return False
        return not any(value.root in self._filled for value in node.inputs)

    def _add(self, node: Node) -> None:
        if not node.outputs and any(value.is_outside for value in node.written):
            # State is updated in the order of its memory, so that only this copy is strided.
            for value in node.inputs:
                if not value.is_outside and not self.array(self._owner(value)).is_spread:
                    self._restore_layout(self._owner(value))
        template = TEMPLATES.get(node.op) or TEMPLATES.get(node.op.overload and node.op.name)
        reason = template.declines(node) if template else "it has no formula"
        if template and not reason:
            self._add_template(template, node)
        elif node.op.formula is not None:
            self._bind(node.outputs, node.op, node.args)
        elif (pure := node.functional()) and pure[0].formula and len(node.written) == 1:
            self._update(node.written[0], *pure)
        else:
            raise Unsupported(reason)

    def _add_template(self, template: Template, node: Node) -> None:
        self._template_steps, self._biases = KernelSteps(node=self.writer.node), []
        template.lower(node, self)
        self.writer.statements.append(self._template_steps)
        for value, bias in self._biases:
            self._arrays[value] = self._arrays[value] + bias
        for value in node.outputs:
            if value in self._arrays:
                self._arrays[value] = self._arrays[value].to(value.dtype)

    def _matmul(self, left: Array, right: Array) -> Array:
        """A product within a formula, by the template for nodes."""
        batch = broadcast(left.shape[:-2], right.shape[:-2])
        shapes = left.shape, right.shape, (*batch, left.shape[-2], right.shape[-1])
        graph, cpu = Graph(), torch.device("cpu")
        *types, result = (TensorType.contiguous(left.dtype, shape, cpu) for shape in shapes)
        operands = [graph.add_input(type, "x") for type in types]
        self._arrays.update(zip(operands, (left, right)))
        node = graph.add(ops.matmul, ops.matmul.bind(*operands), [result])
        rows = left.count // left.shape[-1]
        reason = quicker_in_half(left.stored, rows, left.count * right.shape[-1])
        if reason := reason or TEMPLATES[ops.matmul].declines(node):
            raise Unsupported(reason)
        self._add_template(TEMPLATES[ops.matmul], node)
        return self._arrays[node.output]

    def _owner(self, value: Value) -> Value:
        return self.owners.get(value, value)

    # Formulas

    def _evaluate(self, op: Op, args: Args, result: TensorType | None) -> Any:
        writer = self.writer
        if result is not None and result.has_layout:
            writer.stored, writer.shape = result.dtype, result.shape  # type: ignore[assignment]
        writer.dtype = widened(writer.stored)
        is_test = op.kind is POINTWISE and writer.dtype is torch.bool
        common = promoted_dtype(leaves(args)) if is_test else writer.stored
        writer.working = widened(common)
        if writer.working not in TYPES:
            raise Unsupported(f"it computes in {writer.working}")

        # Taking a view may move its owner to another layout. That is over with first, so that all
        # operands see the same memory, and so that the copy does not pass for a fresh result.
        for leaf in leaves(args):
            if type(leaf) is Value and leaf in self.owners and op.kind is not CREATION:
                self.array(leaf)
        self._fresh_from = len(writer.statements)

        def operand(leaf: Any) -> Any:
            if type(leaf) is not Value:
                return leaf
            if not leaf.is_number and (op.kind is CREATION or 0 in hint(leaf.shape)):
                return None
            array = self.array(leaf)
            is_cast = op.kind is POINTWISE and array.dtype is not torch.bool
            return array.computed_in(writer.working) if is_cast else array

        operands = map_leaves(operand, args)
        if op.kind is POINTWISE and common in HALVES:
            operands = {k: _rounded_operand(writer, op, k, x, common) for k, x in operands.items()}
        assert op.formula is not None
        found = op.formula(writer, *operands.values())
        if found is NotImplemented:
            raise Unsupported("its formula does not cover these arguments")
        return found

    def _bind(self, outputs: list[Value], op: Op, args: Args) -> None:
        writer = self.writer
        typed = (value for value in (*outputs, *leaves(args)) if type(value) is Value)
        found = self._evaluate(op, args, next((v.type for v in typed if v.type.has_layout), None))
        is_touched = any(type(v) is Value and v.is_written for v in (*outputs, *leaves(args)))
        taken = set()
        for value, x in zip(outputs, found if isinstance(found, tuple) else (found,)):
            if not value.is_used:
                continue
            if 0 in hint(value.shape):
                x = writer.allocate(value.dtype, value.shape, range(len(value.shape)))
            if (
                isinstance(x, Array)
                and not same(x.shape, value.shape)
                and hint(x.count) == hint(_count(value))
            ):
                x = x.reshape(value.shape)
            x = writer.full(value.shape, x, value.dtype)
            # A mere copy shares its source's memory, unless either of them is going to change.
            is_fresh = x.memory.age >= self._fresh_from and x.memory not in taken
            is_own = is_fresh and same(x.memory.count, x.count) and not x.is_spread
            if not is_own and (is_touched if x.memory.is_memory else value.is_written):
                x = writer.copy(x)
            taken.add(x.memory)
            self._arrays[value] = x

    def _update(self, target: Value, op: Op, args: Args) -> None:
        if op.kind is POINTWISE and promoted_dtype(leaves(args)) is not target.dtype:
            raise Unsupported("it computes in another dtype than it writes")
        found = self._evaluate(op, args, target.type)
        self.writer.write(self.array(target), found)

    def array(self, value: Value) -> Array:
        owner = self._owner(value)
        if owner not in self._arrays:
            place = Storage.NUMBER if owner.is_number else Storage.INPUT
            count = 0 if owner.is_number else _count(owner)
            buffer = Buffer(place, owner.dtype or torch.float64, count)
            self.inputs[buffer] = owner
            shape, strides = owner.shape or (), owner.type.strides or ()
            self._arrays[owner] = Array(self.writer, buffer, shape, strides)
        whole = self._arrays[owner]
        if owner is value:
            return whole
        layout: Any = owner.type.strides
        view: Any = value.shape, value.type.strides, value.type.offset - owner.type.offset
        found = whole.seen_as(layout, *view)
        if found is None:
            found = self._restore_layout(owner).window(*view)
        return found

    def _restore_layout(self, owner: Value) -> Array:
        """Move a value to the strides that eager gave it."""
        whole, layout = self._arrays[owner], owner.type.strides
        assert layout is not None
        if not whole.has_strides(layout):
            self._before.setdefault(owner, whole)
            self._arrays[owner] = whole = self.writer.copy(whole, memory_order(layout))
        return whole

    def export(self, value: Value) -> Buffer:
        """Have a value end up in a fresh tensor with the strides that eager gave it."""
        x, strides = self._arrays[value], value.type.strides
        self.writer.node = value.node
        assert strides is not None
        is_whole = x.memory.place is Storage.ARENA and same(x.memory.count, x.count)
        if not is_whole or not x.has_strides(strides):
            x = self.writer.copy(x, memory_order(strides))
        x.memory.place = Storage.OUTPUT
        return x.memory

    # What templates may ask

    def read(self, value: Value) -> Operand:
        x = self.array(value)
        if x.stored in HALVES:
            return self.read_dense(value, x.order)
        return x.operand if x.memory.is_memory else self.read_dense(value)

    def read_stored(self, value: Value, is_dense: bool = False) -> Operand:
        x = self.array(value)
        if is_dense or not x.memory.is_memory:
            x = self.writer.dense(x, range(x.ndim))
        return x.operand

    def read_dense(self, value: Value, order: Sequence[int] | None = None) -> Operand:
        x = self.array(value)
        order = tuple(range(x.ndim) if order is None else order)
        strides = dense_strides(x.shape, order)
        if not x.memory.is_memory or not x.has_strides(strides) or x.stored in HALVES:
            if value.is_written or (value, order) not in self._copies:
                self._copies[value, order] = self.writer.copy(x.to(x.dtype), order)
            x = self._copies[value, order]
        return dataclasses.replace(x.operand, strides=strides)

    def derive(self, fn: Callable[..., torch.Tensor], *values: Value, **options: Any) -> Operand:
        recipes = [None if value is None else recipe(value, is_plain) for value in values]
        derived = derive(_call_with, fn, list(options.items()), *recipes)
        if derived not in self._derived:
            tensor = derived.current()
            buffer = Buffer(Storage.INPUT, tensor.dtype, tensor.numel())
            self.inputs[buffer] = derived
            shape = tuple(tensor.shape)
            self._derived[derived] = Operand(buffer, tensor.dtype, shape, tensor.stride())
        return self._derived[derived]

    def scratch(self, dtype: torch.dtype, count: int, per_thread: bool = False) -> Operand:
        buffer = Buffer(Storage.PRIVATE if per_thread else Storage.ARENA, dtype, count)
        self._template_steps.writes.add(buffer)
        return Operand(buffer, dtype, (count,), (1,))

    def write(self, value: Value, order: Sequence[int] | None = None) -> Operand:
        order = range(len(value.shape)) if order is None else order
        x = self._arrays[value] = self.writer.allocate(widened(value.dtype), value.shape, order)
        self._template_steps.writes.add(x.memory)
        return x.operand

    def result(
        self, value: Value, order: Sequence[int] | None = None, bias: Value | None = None
    ) -> Result:
        order = range(len(value.shape)) if order is None else order
        operand = self.write(value, order)
        columns = value.shape[order[-1]] if order else 1
        if bias is not None:
            added = self.array(bias)
            if same(added.shape, (columns,)):
                added = along(added, order[-1], len(order))
            self._biases.append((value, added))
        awaited: Any = Awaited(Chain(), access(self._arrays[value], order), columns)
        self._template_steps.results.append(awaited)
        return Result(awaited.chain, (awaited,), operand)

    def step(
        self,
        kernel: Kernel,
        arguments: Sequence[Operand | int],
        work: int,
        banding: Banding | None = None,
        is_replicated: bool = False,
    ) -> None:
        step = Step(kernel, arguments, work, banding=banding, is_replicated=is_replicated)
        self._template_steps.steps.append(step)


def _rounded_operand(writer: StatementWriter, op: Op, name: str, x: Any, half: torch.dtype) -> Any:
    """Torch brings a pointwise op's operands to half precision first, but not its options."""
    if name in op.unrounded and (not isinstance(x, Array) or is_one(x.count)):
        return x
    if isinstance(x, Array):
        return x if x.dtype is torch.bool else x.to(half)
    if name not in op.operands or not isinstance(x, int | float | Expr):
        return x
    if isinstance(x, Expr):
        return writer.full((), x, half)
    return torch.tensor(x, dtype=torch.float32, device="cpu").to(half).item()


def _call_with(function: Callable[..., torch.Tensor], options: Any, *args: Any) -> torch.Tensor:
    return function(*args, **dict(options))


def _count(value: Value) -> int:
    return math.prod(value.shape)

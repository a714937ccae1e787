"""The types of a recording's values, with expressions for the sizes that vary.

The tape keeps the types that were seen. These are kept beside it until the call has returned.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from eagertrace import ops
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.types import TensorType
from eagertrace.ops.fallback import shape_rule_of
from eagertrace.ops.registry import Args, leaves, map_leaves
from eagertrace.ops.shapes.common import UNKNOWN_SHAPE, NoRule, View
from eagertrace.ops.variables.expressions import Expr, expressions_in, hint, varies
from eagertrace.ops.variables.predicates import fits
from eagertrace.tracing.record.tape import Tape
from eagertrace.tracing.variables.events import Event, Unfollowed
from eagertrace.tracing.watch.variables import Variables

# The ops that give as many copies as the sizes make pieces.
_CUTTING = ("unbind_copy", "split_copy")


class VaryingTypes:
    def __init__(self, tape: Tape, variables: Variables) -> None:
        self.tape, self.variables, self.scope = tape, variables, variables.scope
        self.types: dict[Value, TensorType] = {}
        self.args: dict[Node, Args] = {}  # Of the nodes that take expressions.
        # Nodes with no rule, and the results whose sizes are read after them.
        self.opaque: dict[Node, list[Value]] = {}
        self.followed: set[Node] = set()

    def of(self, value: Value) -> TensorType:
        if value not in self.types:
            self.types[value] = self._derived(value)
        known = self.types[value]
        return known if known is value.type else known.mapped(self.scope.resolve)

    def varies(self, value: Value) -> bool:
        return self.of(value).varies

    def _derived(self, value: Value) -> TensorType:
        """For a value that no op of torch's has made."""
        node = value.node
        if node is None:
            layout = self.variables.layouts.get(id(self.tape.outside.get(value, value)))
            return (
                value.type
                if layout is None
                else dataclasses.replace(value.type, **layout._asdict())
            )
        if node.op is ops.detach and self.varies(node.inputs[0]):
            return self.of(node.inputs[0])
        if node.op is ops.clone and self.varies(node.inputs[0]):
            return self._fresh(value, self.of(node.inputs[0]).shape or (), node.inputs)
        return value.type

    def pin(self, *items: Any) -> None:
        """Hold these values' sizes, and these numbers, to what they are in the recorded call."""
        for item in items:
            numbers = self.of(item).numbers if type(item) is Value else item
            for number in expressions_in(numbers):
                self.scope.pin(number)

    def follow(self, event: Event, args: Args) -> None:
        """Type an op's results. `args` are the event's, with expressions for numbers that vary."""
        node, numbers = event.node, list(expressions_in(leaves(args)))
        depends = bool(numbers) or any(map(self.varies, event.values))
        if node is None:
            return self._follow_reading(event)
        self.followed.add(node)
        if event.op.foreign:  # No check may come after it, so its results have to be as they were.
            return self.pin(*event.values, *numbers)
        if numbers:
            self.args[node] = args
            self._check_scalars(event, args)
        if not depends and not self.may_differ(event):
            return None
        rule = shape_rule_of(node.op)
        try:
            if rule is None:
                raise NoRule
            found = rule(*map_leaves(self._layout, args).values())
            types = self._typed(node, found if isinstance(found, list) else [found])
        except NoRule:
            tensors = [value for value in node.outputs if value.type.has_layout]
            is_dense = all(value.base is None and value.type.is_dense for value in tensors)
            gives_sizes = any(value in self.tape.sizes for value in node.outputs)
            if not is_dense or gives_sizes or node.op.name.endswith(_CUTTING):
                return self.pin(*event.values, *numbers)
            has_sizes = any(type(each.hint) is int for each in numbers) or self.may_differ(event)
            return self.read_after(
                node, tensors, has_sizes=has_sizes or any(map(self.varies, event.values))
            )
        self.types.update(types)
        return None

    def size(self, value: Value) -> Any:
        """For a result that is a size."""
        node = value.node
        assert node is not None
        if not any(map(self.varies, node.inputs)):
            return self.tape.sizes[value]
        if (rule := shape_rule_of(node.op)) is None:
            raise NoRule
        return rule(*map_leaves(self._layout, node.args).values())[node.outputs.index(value)]

    def _follow_reading(self, event: Event) -> None:
        if event.values and self.varies(event.values[0]):  # It has to have just one element.
            self.pin(event.values[0])

    def may_differ(self, event: Event) -> bool:
        """Whether its sizes depend on values, in a function that has been seen to meet others."""
        tags = event.op.overload.tags
        return self.variables.lessons.values_vary and torch.Tag.dynamic_output_shape in tags

    def _check_scalars(self, event: Event, args: Args) -> None:
        assert event.node is not None
        dtypes = [v.dtype for v in (*event.node.outputs, *event.node.written) if v.dtype]
        for name in event.op.scalars:
            if dtypes and not dtypes[0].is_complex and dtypes[0] is not torch.bool:
                for number in expressions_in([args[name]]):
                    self.scope.require(self.scope.applied(fits, (number, dtypes[0]), True))

    def _layout(self, leaf: Any) -> Any:
        return self.of(leaf) if type(leaf) is Value else leaf

    def _typed(self, node: Node, found: Sequence[Any]) -> dict[Value, TensorType]:
        if not node.outputs:
            if len(node.written) == 1 and tuple(found[0]) != self.of(node.written[0]).shape:
                raise NoRule
            return {}
        if len(found) != len(node.outputs):
            raise NoRule
        types = {}
        for value, result in zip(node.outputs, found):
            if value.type.has_layout and result is UNKNOWN_SHAPE:
                types[value] = TensorType(value.dtype, device=value.device)
            elif value.type.has_layout:
                is_view = isinstance(result, View)
                shape = tuple(result.shape if is_view else result)
                if hint(shape) != value.shape or (value.base is not None and not is_view):
                    raise NoRule
                for size in shape:
                    self.scope.require_size(size)
                if is_view:
                    types[value] = self._view(value, result, node.inputs)
                else:
                    types[value] = self._fresh(value, shape, node.inputs)
        return types

    def _view(self, value: Value, view: View, sources: Sequence[Value]) -> TensorType:
        source = self.of(sources[0])
        offset = source.offset * source.dtype.itemsize // value.dtype.itemsize + view.offset  # type: ignore[union-attr]
        found = dataclasses.replace(
            value.type, shape=tuple(view.shape), strides=tuple(view.strides), offset=offset
        )
        if found.mapped(hint) != value.type:
            raise NoRule
        return found

    def _fresh(self, value: Value, shape: Sequence[Any], sources: Sequence[Value]) -> TensorType:
        """Without gaps, and with its dimensions in the order that they were seen to have."""
        seen: Any = value.type.strides
        if not varies(shape):
            return value.type
        if 0 in value.shape:
            self.pin(shape)
            return value.type
        strides, spans = list(seen), [1]
        for dim in sorted(range(len(seen)), key=seen.__getitem__):
            if value.shape[dim] > 1:
                strides[dim] = spans[-1]
                spans.append(spans[-1] * shape[dim])
        # A dimension of size 1 may have any stride, and some ops pass on that of their operand.
        others = [*spans, *(step for x in sources for step in self.of(x).strides or ())]
        for dim in (dim for dim, size in enumerate(value.shape) if size == 1):
            strides[dim] = next((step for step in others if hint(step) == seen[dim]), seen[dim])
        if hint(tuple(strides)) != seen:
            raise NoRule
        return dataclasses.replace(value.type, shape=tuple(shape), strides=tuple(strides))

    def forget(self, nodes: Sequence[Node]) -> None:
        """These are going to be one node, so no size can be read between them."""
        for node in nodes:
            for value in self.opaque.pop(node, ()):
                for size in expressions_in(self.types.get(value, value.type).shape):
                    self.scope.settle(size)  # type: ignore[arg-type]
            self.followed.discard(node)
            self.args.pop(node, None)
            self.types.update((value, value.type) for value in node.outputs)

    def read_after(self, node: Node, tensors: list[Value], *, has_sizes: bool) -> None:
        """With no rule, torch's kernel checks the operands, and the results' sizes are read."""
        self.opaque[node] = tensors
        if not (has_sizes or self.variables.lessons.values_vary):
            return None  # Only floats vary, and a check on the sizes will do.
        for value in tensors:
            shape = list(value.shape)
            for dim, size in enumerate(value.shape):
                if size > 1 and 0 not in value.shape:
                    shape[dim] = self.scope.size(size, f"{value.name}.shape[{dim}]", is_late=True)
            self.types[value] = self._fresh(value, shape, ())
        return None


def with_numbers(seen: Any, shown: Any) -> Any:
    """An argument as the recorder saw it, with the expressions that stand-ins' run had in it."""
    if (
        isinstance(seen, list | tuple)
        and isinstance(shown, list | tuple)
        and len(seen) == len(shown)
    ):
        return type(seen)(map(with_numbers, seen, shown))
    if isinstance(shown, Expr) and type(seen) is float and type(shown.hint) is int:
        shown = shown.scope.calculate(float, shown)
    value = hint(shown)
    if type(value) is not type(seen) or not (value == seen or repr(value) == repr(seen)):
        raise Unfollowed(f"{seen!r} became {value!r}")
    return shown

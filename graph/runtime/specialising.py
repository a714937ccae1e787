"""Running an open graph: one that was loaded or has named sizes, so that no stride is known.

It runs op by op on torch's kernels, which check their arguments. For input sizes that keep coming
it is specialised: a rehearsal shows every value's real type, and only these reach native code.
"""

from __future__ import annotations

import collections
import contextlib
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from eagertrace import ops
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.memory import strided_copy
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.types import SIZE, TensorType
from eagertrace.graph.runtime.python import Run, generate, reraise
from eagertrace.ops import allowlist
from eagertrace.ops.private import system, torch_modes, torch_tensors
from eagertrace.ops.registry import REGISTRY, Op, holds, map_leaves
from eagertrace.ops.streams import PrivateStreams
from eagertrace.ops.symbolic import is_observed

MAX_SIZES = 16  # Sets of input sizes that have a plan at one time.
CALLS_TO_EARN = 3  # The calls with which further sizes earn a plan,
CALLS_TO_EVICT = 32  # and those with which they push out the plan that was used longest ago.
MAX_COUNTED = 1024


class Specialiser:
    """`prepare` makes a plan of a graph whose types are all known."""

    def __init__(
        self, graph: Graph, prepare: Callable[[Graph], Run], *, is_optimized: bool
    ) -> None:
        self.graph, self.prepare = _tolerant(graph), prepare
        self.plans = collections.OrderedDict[Hashable, Run]()
        self._plain = generate(self.graph, autograd=True, failed=reraise)
        self._calls = collections.Counter[Hashable]()
        self._lock = system.new_lock()
        self._first_calls = 1 if is_optimized else 2
        # Native code rounds otherwise, which state would carry on. So only `optimize` asks for it.
        has_state = any(value.is_written for value in graph.constants)
        is_foreign = any(node.op.foreign for node in graph)
        self._stays_plain = is_foreign or (has_state and not is_optimized)
        self._loose = [
            position
            for position, value in enumerate(graph.inputs)
            if not (value.is_number or value.type.has_layout or value.is_written)
        ]

    def __call__(self, *given: Any) -> Any:
        inputs = list(given)
        for position in self._loose:
            inputs[position] = inputs[position].contiguous()
        if not self._stays_plain and not is_observed():
            plan = self._plan(inputs)
            if plan is not None:
                return plan(*inputs)
        _check_named_sizes(self.graph, inputs)
        with torch_modes.without_autocast():  # The graph holds the casts that autocast made.
            return self._plain(*inputs)

    def _plan(self, inputs: list[Any]) -> Run | None:
        key = tuple([(x.shape, x.stride()) for x in inputs if type(x) is not float])
        with self._lock:
            if (plan := self.plans.get(key)) is not None:
                self.plans.move_to_end(key)
                return plan
            if len(self._calls) >= MAX_COUNTED:
                self._calls.clear()
            self._calls[key] += 1
            is_full = len(self.plans) >= MAX_SIZES
            needed = CALLS_TO_EVICT if is_full else CALLS_TO_EARN
            if self._calls[key] < (needed if self.plans else self._first_calls):
                return None
        try:
            typed = _specialised(self.graph, inputs)
        except Exception:
            return None  # These inputs fail a check or an op, as the plain run will now report.
        plan = self.prepare(typed)
        with self._lock:
            self.plans[key] = plan
            self._calls.pop(key, None)
            while len(self.plans) > MAX_SIZES:
                self.plans.popitem(last=False)
        return plan


def specialise(graph: Graph, inputs: Sequence[Any]) -> Graph:
    """An open graph as it would have been recorded on these inputs. No tensor is changed."""
    return _specialised(_tolerant(graph), inputs)


def _check_named_sizes(graph: Graph, inputs: Sequence[Any]) -> None:
    first: dict[str, tuple[int, str]] = {}
    for value, tensor in zip(graph.inputs, inputs):
        for name, size in zip(value.type.names, tensor.shape if value.type.names else ()):
            if name is None:
                continue
            if size == 0:
                raise ValueError(f"{name} is 0 in {value.name!r}, but must be at least 1.")
            expected, other = first.setdefault(name, (size, value.name))
            if size != expected:
                raise ValueError(
                    f"{name} is {expected} in {other!r}, but {size} in {value.name!r}."
                )


def _tolerant(graph: Graph) -> Graph:
    """A copy that relies neither on any layout nor on its arguments being good."""
    graph = graph.copy()
    for node in graph:
        if node.op is ops.view and not node.output.is_written:
            node.become(ops.reshape, ops.reshape.bind(*node.args.values()))
        node.op = allowlist.guarded(node.op)
    return graph


def _specialised(source: Graph, inputs: Sequence[Any]) -> Graph:
    _check_named_sizes(source, inputs)
    graph = source.copy()
    numbers = _rehearse(graph, inputs)
    graph.is_recorded, graph.is_open = True, False
    for node in graph.nodes:
        op = node.op
        if op.overload is None and op.name in allowlist.CONDITIONS:
            op = REGISTRY[op.name]  # Its condition held, and shapes are now fixed.
        is_settled = all(value in numbers for value in node.outputs or node.inputs)
        if op.on_sizes and is_settled and not any(value.is_output for value in node.outputs):
            graph.remove(node)
            continue
        node.become(
            op, map_leaves(lambda x: numbers.get(x, x) if type(x) is Value else x, node.args)
        )
        if op is ops.reshape:
            _spell_as_view(graph, node)
        for value in node.outputs if holds(op.data_shaped, node.args) else ():
            if value.shape:
                args = ops.check_shape.bind(value, list(value.shape))
                graph.add(ops.check_shape, args, [], before=node.next).source = node.source
    graph.count_writers()
    return graph


def _spell_as_view(graph: Graph, node: Node) -> None:
    x, result = node.args["input"], node.output
    if result.base is None:
        args = ops.clone.bind(x, memory_format=torch.contiguous_format)
        type = TensorType.contiguous(x.dtype, x.shape, x.device)
        result.base = x = graph.add(ops.clone, args, [type], before=node).output
    node.become(ops.view, ops.view.bind(x, list(result.shape)))


def _rehearse(graph: Graph, inputs: Sequence[Any]) -> dict[Value, Any]:
    """Run a twin of the graph, and give each value the type and base that it really has.

    Returns the sizes. Whatever would be written is copied first.
    """
    twin, numbers = graph.copy(), dict[Value, Any]()
    given = list(inputs)
    for position, (value, tensor) in enumerate(zip(graph.inputs, inputs)):
        if not value.is_number:
            value.type = TensorType.of(tensor)
            given[position] = strided_copy(tensor.detach()) if value.is_written else tensor
    for value, stand_in in zip(graph.constants, twin.constants):
        tensor = value.data if isinstance(value.data, Tensor) else value.data.evaluate()
        value.type = TensorType.of(tensor)
        stand_in.data = strided_copy(tensor.detach()) if value.is_written else tensor
    for node, stand_in_node in zip(graph.nodes, twin.nodes):
        values = {"inputs": stand_in_node.inputs, "outputs": stand_in_node.outputs}
        twin.add(_observer(node, numbers), values, [], before=stand_in_node.next)
    with contextlib.ExitStack() as stack:
        if any(node.is_random for node in graph):
            stack.enter_context(PrivateStreams())
        stack.enter_context(torch_modes.without_autocast())
        generate(twin, autograd=False, failed=reraise)(*given)
    return numbers


def _observer(node: Node, numbers: dict[Value, Any]) -> Op:
    def observe(inputs: list[Any], outputs: list[Any]) -> None:
        seen = [(x, value) for x, value in zip(inputs, node.inputs) if isinstance(x, Tensor)]
        if any(TensorType.of(x, value.type.offset) != value.type for x, value in seen):
            raise RuntimeError(f"{node.op.name} changes the shape or the layout of a tensor")
        for result, value in zip(outputs, node.outputs):
            if value.type is SIZE:
                numbers[value] = result
            elif isinstance(result, Tensor):
                value.type, value.base = _place(result, seen)
                seen.append((result, value))
            elif result is None or isinstance(result, int | float | complex):
                value.type, value.base = TensorType(), None
            else:
                raise RuntimeError(f"{node.op.name} gives a {type(result).__name__}")

    return Op(observe, signature=_OBSERVING)


_OBSERVING = inspect.signature(lambda inputs, outputs: None)


def _place(tensor: Tensor, others: list[tuple[Tensor, Value]]) -> tuple[TensorType, Value | None]:
    """A tensor's type, and the owner of its memory if it shares that of one of the others."""
    storage = torch_tensors.storage_id(tensor)
    for other, source in others:
        if torch_tensors.storage_id(other) == storage:
            start = (other.storage_offset() - source.type.offset) * other.itemsize
            offset = int(tensor.storage_offset() - start // tensor.itemsize)
            return TensorType.of(tensor, offset), source.root
    return TensorType.of(tensor), None

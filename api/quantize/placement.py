"""Where a graph is quantized: its layers, its residual adds, and the points between them.

A model has a graph for each mode and size of input, and all of them share one set of ranges. So a
range is named after a layer that it serves, such as "layer1.0.conv1/input", and not after a node.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from eagertrace import ops
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.registry import CREATION, POINTWISE, VIEW, holds
from eagertrace.quantize.skipping import is_among
from eagertrace.tracing.graph import Graph


@dataclass
class Layer:
    """A convolution or a linear layer, and the batch norm that is folded into it."""

    name: str  # The path of its module. The second call there is "path#2".
    node: Node
    norm: Node | None
    input_gains: str | None = None  # See `Point.gains`.

    @property
    def result(self) -> Value:
        return (self.norm or self.node).output


@dataclass
class Point:
    """A value that is quantized."""

    ranges: list[str]  # All have the same numbers: there is one for each operand that it becomes.
    # If a layer or a residual add can give codes for it at once: that one's result, the nodes that
    # lead from there to here, and what they clip to. Then no node gets to see the float.
    source: Value | None = None
    path: list[Node] = field(default_factory=list)
    bounds: tuple[float, float] = (-math.inf, math.inf)
    # The slot with a factor for each channel, by which an outsized one is shrunk before rounding.
    # That is free between layers: the weights before it take the factors, those after it undo them.
    gains: str | None = None
    # If it goes only to an add and a ReLU, the other operand's range. What lies further below zero
    # than that one reaches above it makes no difference.
    partner: str | None = None


def readers(value: Value) -> list[Node]:
    """The nodes that need its elements, and not only its sizes."""
    return [node for node in value.uses if node.op.kind is not CREATION]


class Placement:
    """The only change that it makes to the graph is to copy layers' inputs that are written to."""

    def __init__(
        self, graph: Graph, skip: Sequence[str], *, per_channel: bool, training: bool
    ) -> None:
        self.layers: dict[Node, Layer] = {}
        self.skipped: list[str] = []
        self.adds: set[Node] = set()
        self.points: dict[Value, Point] = {}
        self.carriers: set[Node] = set()  # They lead from a point to an operand, on its grid.
        self.origins: dict[Value, str] = {}  # The results of layers and adds, and their names.
        self._fixed = _independent_of_inputs(graph)
        self._masks = _dropout_masks(graph) if training else set()
        self._counts = collections.Counter[str]()
        self._find_layers(graph, skip)
        self._find_adds(graph)
        self._find_points(graph)
        self._find_partners()
        if per_channel:
            self._find_gains()

    def slots(self) -> dict[str, list[float]]:
        """The names of the ranges and the gains, in the graph's order, and their first values."""
        found: dict[str, list[float]] = {}
        for value, point in reversed(self.points.items()):
            found |= {name: [0.0] * 3 for name in point.ranges}
            if point.gains is not None:
                found[point.gains] = [1.0] * value.shape[1]
        return found

    def _numbered(self, name: str) -> str:
        self._counts[name] += 1
        return name if self._counts[name] == 1 else f"{name}#{self._counts[name]}"

    def _is_fixed(self, *values: Value | None) -> bool:
        return all(v is None or self._fixed.issuperset((v, v.root)) for v in values)

    def _find_layers(self, graph: Graph, skip: Sequence[str]) -> None:
        for node in filter(self._is_layer, graph.nodes):
            weight, x = node.args["weight"], node.args["input"]
            name = self._numbered(node.module or weight.root.name)
            if is_among(name, skip):
                self.skipped.append(name)
                continue
            if x.is_written:
                copy = graph.add(ops.clone, ops.clone.bind(x), [x.type], before=node)
                node.substitute(x, copy.output)
            layer = self.layers[node] = Layer(name, node, self._norm_after(node))
            self.origins[layer.result] = name

    def _is_layer(self, node: Node) -> bool:
        if node.op.channels is None or node.op.channels(node.args).transposed_groups is not None:
            return False
        x, weight, bias = (node.args[name] for name in ("input", "weight", "bias"))
        is_plain = x.dtype.is_floating_point and len(weight.shape) > 1 and 0 not in weight.shape
        has_bias_to_fit = bias is None or bias.shape == weight.shape[:1]
        has_weights = self._is_fixed(weight, bias) and not self._is_fixed(x)
        return is_plain and has_bias_to_fit and has_weights

    def _norm_after(self, layer: Node) -> Node | None:
        x, users = layer.output, readers(layer.output)
        if x.is_output or x.is_written or [user.op for user in users] != [ops.batch_norm]:
            return None
        (norm,) = users
        assert layer.op.channels is not None
        is_aligned = len(x.shape) + layer.op.channels(layer.args).result == 1
        has_statistics = norm.args["running_mean"] is not None
        return norm if is_aligned and has_statistics and self._is_fixed(*norm.inputs[1:]) else None

    def _find_adds(self, graph: Graph) -> None:
        """An add of two activations is named after the latest layer that leads to it."""
        latest = {layer.result: (n, layer.name) for n, layer in enumerate(self.layers.values())}
        for node in graph:
            found = max((latest[value] for value in node.inputs if value in latest), default=None)
            passes_on = node.op.kind in (VIEW, POINTWISE) or node.op is ops.batch_norm
            if found is None or not (passes_on or node.is_random) or not node.outputs:
                continue
            latest[node.outputs[0]] = found
            if node.op is ops.add and node.args["alpha"] == 1 and len(node.inputs) == 2:
                types = {(v.dtype, *v.type.sizes) for v in (*node.inputs, node.output)}
                are_activations = not any(v.is_written or v in self._fixed for v in node.inputs)
                if len(types) == 1 and are_activations:
                    self.origins[node.output] = self._numbered(f"{found[1]}/add")

    def _find_points(self, graph: Graph) -> None:
        """Go backwards, so that an add is quantized only if something takes its result as codes."""
        wanted = collections.defaultdict[Value, list[str]](list)
        sources: set[Value | None] = set()
        for node in reversed(graph.nodes):
            for value in node.outputs:
                ranges = wanted.pop(value, [])
                if ranges and self._carries(node):
                    self.carriers.add(node)
                    wanted[node.args["input"]][:0] = ranges
                elif ranges or _bounds(node):
                    point = self._point(value, ranges)
                    if not ranges and point.source is not None and point.source not in sources:
                        ranges.append(f"{self.origins[point.source]}/output")
                    if ranges:
                        self.points[value] = point
                        sources.add(point.source)
            if node in self.layers:
                wanted[node.args["input"]].insert(0, f"{self.layers[node].name}/input")
            elif node.op is ops.add and node.output in sources:
                self.adds.add(node)
                for value, side in zip(node.inputs, ("left", "right")):
                    wanted[value].insert(0, f"{self.origins[node.output]}/{side}")
        self.points |= {value: Point(ranges) for value, ranges in wanted.items()}

    def _find_partners(self) -> None:
        for total in self.points.values():
            add = None if total.source is None else total.source.node
            if add is not None and add in self.adds and total.bounds[0] == 0:
                for value, other in zip(add.inputs, ("right", "left")):
                    point = self.points.get(value)
                    if (
                        point
                        and len(point.ranges) == len(readers(value)) == 1
                        and not value.is_output
                    ):
                        point.partner = f"{self.origins[add.output]}/{other}"

    def _find_gains(self) -> None:
        makers = {layer.result: layer for layer in self.layers.values()}
        for value, point in self.points.items():
            maker = makers.get(point.source) if point.source is not None else None
            scales_freely = all(bound == 0 or math.isinf(bound) for bound in point.bounds)
            if maker and scales_freely and all(map(_keeps_channels, (maker.node, *point.path))):
                for taker in self._takers(value):
                    point.gains = taker.input_gains = f"{maker.name}/gains"

    def _takers(self, value: Value) -> list[Layer]:
        """The layers that take a value channel by channel, or none if anything else sees it."""
        layers, values = [], [value]
        for each in values:
            for node in readers(each):
                if not (node in self.layers or node in self.carriers) or not _keeps_channels(node):
                    return []
                if node in self.layers:
                    layers.append(self.layers[node])
                else:
                    values.append(node.output)
        return [] if any(each.is_output for each in values) else layers

    def _carries(self, node: Node) -> bool:
        """Whether quantizing its input is as good as quantizing its result."""
        x = node.args.get("input")
        if type(x) is not Value or len(node.outputs) != 1 or x.dtype is not node.output.dtype:
            return False
        if x.is_written or node.output.is_written:
            return False
        # Dropout is gone by the time of conversion, so its scaling must not widen a range.
        is_dropout = node.op is ops.mul and node.args["other"] in self._masks
        is_view = node.op.kind is VIEW and node.op.overload is None
        return is_dropout or is_view or holds(node.op.selects, node.args)

    def _point(self, value: Value, ranges: list[str]) -> Point:
        path: list[Node] = []
        low, high = -math.inf, math.inf
        while value not in self.origins:
            node = value.node
            if node is None or not ((bounds := _bounds(node)) or self._carries(node)):
                return Point(ranges)
            if bounds:
                low, high = max(low, bounds[0]), min(high, bounds[1])
            path.append(node)
            value = node.args["input"]
            if len(readers(value)) > 1 or value.is_output:
                return Point(ranges)
        is_written = value.is_written or any(node.output.is_written for node in path)
        return Point(ranges) if is_written else Point(ranges, value, path, (low, high))


def _independent_of_inputs(graph: Graph) -> set[Value]:
    """The constants and what is computed from them alone. Moving statistics count as constant."""
    fixed = set(graph.constants)
    for node in graph:
        if fixed.issuperset(node.inputs) and not node.is_random:
            fixed.update(node.outputs)
        elif node.op is not ops.batch_norm:
            fixed.difference_update(value.root for value in node.written)
    return fixed


def _dropout_masks(graph: Graph) -> set[Value]:
    """The tensors that were filled by draws with a probability `p`, and what is made of them."""
    masks = set[Value]()
    for node in graph:
        if node.is_random and "p" in node.args:
            masks.update(node.written)
        elif node.inputs and masks.issuperset(node.inputs):
            masks.update(node.outputs)
    return masks


def _keeps_channels(node: Node) -> bool:
    """For a layer or a node on a grid: whether dimension 1 holds channels, before and after it."""
    rank = len(node.inputs[0].shape or ())
    if node.op.channels is not None:
        return rank + node.op.channels(node.args).result == 1
    is_spatial = node.op is ops.max_pool2d and rank == 4
    return is_spatial or (node.op.kind is POINTWISE and node.output.shape == node.inputs[0].shape)


def _bounds(node: Node) -> tuple[float, float] | None:
    """What a ReLU or its like clips to. Such a limit on codes is free."""
    if node.op.clips is None:
        return None
    given: Any = node.op.clips(node.args)
    low, high = (end if x is None else x for x, end in zip(given, (-math.inf, math.inf)))
    are_numbers = {type(low), type(high)} <= {int, float}
    return (low, high) if are_numbers and low <= 0 <= high else None

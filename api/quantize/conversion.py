"""From a prepared model to a graph that computes on 8-bit codes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from eagertrace import ops
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.types import TensorType
from eagertrace.graph.passes.dead_code import remove_dead_code
from eagertrace.graph.weights.snapshots import own
from eagertrace.ops.onnx import listed
from eagertrace.ops.quantization import Grid, nudged
from eagertrace.ops.registry import VIEW, Op
from eagertrace.ops.weight_only import BLOCK, quantize_weight
from eagertrace.quantize.model_calls import ModelCall
from eagertrace.quantize.model_graph import record
from eagertrace.quantize.placement import Layer, Placement, Point
from eagertrace.quantize.prepared import Prepared, expect_prepared, expect_seen
from eagertrace.quantize.simulation import Norm, along, gains_by_weight
from eagertrace.quantize.skipping import is_among
from eagertrace.tracing.graph import Graph

_MAXIMA = {ops.max_pool1d: 1, ops.max_pool2d: 2, ops.max_pool3d: 3}
# Other runtimes add a bias to their 32-bit sums, in units of the two scales' product.
_LARGEST_BIAS = 2.0**30


def convert(
    prepared: Prepared,
    /,
    *args: Any,
    dynamic: Mapping[str, Mapping[int, str]] | None = None,
    **kwargs: Any,
) -> Graph:
    """The optimised int8 graph of this call in evaluation. It shares nothing with `prepared`.

    `dynamic` names the sizes that may vary, as for `capture`.
    """
    expect_prepared("convert", prepared)
    with prepared.evaluating():
        graph = record(prepared.model, ModelCall(args, kwargs), dynamic).graph
        placement = prepared.place(graph)
    expect_seen(prepared, (point.ranges[0] for point in reversed(placement.points.values())))
    for value, point in placement.points.items():
        if value.dtype is not torch.float32:
            raise TypeError(f"convert needs float32, but {point.ranges[0]} is {value.dtype}.")
    with torch.inference_mode(False), torch.no_grad():
        _Converter(graph, placement, prepared).convert()
        _narrow_embeddings(graph, prepared.skip)
        _stand_alone(graph)
    return graph.optimize()


def _narrow_embeddings(graph: Graph, skip: Sequence[str]) -> None:
    """Store each table that is only looked up in as int8, with a scale for each row."""
    remove_dead_code(graph)
    for table in list(graph.constants):
        nodes = list(table.uses)
        if table.is_output or not nodes or any(node.op is not ops.embedding for node in nodes):
            continue
        is_skipped = any(is_among(f"{node.module}.weight", skip) for node in nodes)
        if is_skipped or table.dtype is not torch.float32 or table.shape[1] < BLOCK:
            continue
        assert isinstance(table.data, Tensor)
        if not table.data.isfinite().all():
            raise ValueError(
                f"The weights of {nodes[0].module or table.name} hold NaN or infinity."
            )
        columns = table.shape[1]
        codes, scales = quantize_weight(table.data, 8, group_size=columns + BLOCK)
        parts = [
            graph.add_constant(x, TensorType.of(x), f"{table.name}/{name}")
            for name, x in (("int8", codes), ("scales", scales))
        ]
        for node in nodes:
            args = ops.weight_only_embedding.bind(node.args["input"], *parts, columns)
            node.become(ops.weight_only_embedding, args)


def _stand_alone(graph: Graph) -> None:
    """Give it constants of its own, and let it learn its strides when it runs."""
    remove_dead_code(graph)
    for value in graph.constants:
        assert isinstance(value.data, Tensor)
        value.data = nn.Parameter(value.data.detach().clone(), requires_grad=False)
        own(value.data)
        value.type, value.requires_grad = TensorType.of(value.data), False
    for node in graph:
        for value in node.outputs:
            if value.type.has_layout:
                value.type = TensorType(value.dtype, value.shape, device=value.device)
    graph.is_recorded, graph.is_open = False, True
    graph.modules = {
        path: calls
        for path, calls in graph.modules.items()
        if all(name in graph.named for names in calls.results for name in names)
    }


class _Converter:
    """Adds nodes on codes beside those on floats, which are then left with no users."""

    def __init__(self, graph: Graph, placement: Placement, prepared: Prepared) -> None:
        self.graph, self.placement, self.scheme = graph, placement, prepared.scheme
        self.codes: dict[Value, tuple[Value, Grid]] = {}
        self.grids = {  # By the value that is first to have each.
            value if point.source is None else point.source: self._grid(
                prepared.ranges[point.ranges[0]], point
            )
            for value, point in placement.points.items()
        }
        self.points = {point.source: point for point in placement.points.values()}
        self.slots = prepared.ranges
        self.tensors = _weights(graph, placement)
        self.constants: dict[str, Value] = {}

    def _grid(self, state: Tensor, point: Point) -> Grid:
        steps = 2**self.scheme.bits - 1
        low, high, _ = state.float().cpu()
        scale, zero_point = nudged(low, high, steps)
        bounds = (scale.new_tensor(point.bounds) / scale).round() + zero_point
        return Grid(scale.item(), int(zero_point), *bounds.clamp(0, steps).int().tolist())

    def convert(self) -> None:
        placement, nodes = self.placement, self.graph.nodes
        on_paths = {node for point in placement.points.values() for node in point.path}
        layers = {layer.result.node: layer for layer in placement.layers.values()}
        for value in placement.points:
            if value.node is None:
                self._quantize(value, nodes[0])
        for node in nodes:
            if node in layers:
                self._layer(layers[node])
            elif node in placement.adds:
                (x, x_grid), (y, y_grid) = (self.codes[value] for value in node.inputs)
                grids = list(x_grid), list(y_grid), list(self.grids[node.output])
                self._give_codes(node, ops.quantized_add, x, y, *grids)
            elif node in placement.carriers or node in on_paths:
                self._carry(node)
            for value in node.outputs:
                if value in placement.points and value not in self.codes:
                    self._quantize(value, node.next)
        for value, point in placement.points.items():
            if point.source is not None:
                self._dequantize(value)
        for value, (codes, _) in self.codes.items():
            for user in [user for user in value.uses if user.op.on_sizes and value.node]:
                user.substitute(value, codes)

    def _add(self, before: Node, like: Value, op: Op, /, *args: Any, **kwargs: Any) -> Value:
        """Add a call that gives codes, or floats if that is what `dtype` says."""
        type = TensorType.named(kwargs.pop("dtype", torch.uint8), like.type.sizes, like.device)
        node = self.graph.add(op, op.bind(*args, **kwargs), [type], before=before)
        if like.node is not None:
            node.module, node.source = like.node.module, like.node.source
        node.grad_enabled = False
        return node.output

    def _give_codes(self, node: Node, op: Op, *args: Any, **kwargs: Any) -> None:
        value = node.output
        self.codes[value] = self._add(node, value, op, *args, **kwargs), self.grids[value]

    def _quantize(self, value: Value, before: Node) -> None:
        grid = self.grids[value]
        self.codes[value] = self._add(before, value, ops.quantize, value, *grid), grid

    def _dequantize(self, value: Value) -> None:
        codes, grid = self.codes[value]
        assert value.node is not None
        value.node.become(ops.dequantize, ops.dequantize.bind(codes, *grid[:2]))

    def _carry(self, node: Node) -> None:
        (x, grid), result = self.codes[node.args["input"]], node.output
        if node.op.clips is not None:
            codes = x  # The grid has no codes beyond the bounds.
        elif node.op.kind is VIEW:
            codes = self._add(node, result, node.op, **node.args | {"input": x})
            codes.base = x.root
        elif node.op in _MAXIMA and len(x.shape) == (rank := _MAXIMA[node.op]) + 2:
            _, window, stride, padding, dilation, ceil_mode = node.args.values()
            geometry = (
                listed(sizes, rank) for sizes in (window, stride or window, padding, dilation)
            )
            codes = self._add(node, result, ops.quantized_max_pool, x, *geometry, ceil_mode)
        else:
            # Native code does all three in one loop, and the codes come out as they went in.
            floats = self._add(node, x, ops.dequantize, x, *grid[:2], dtype=torch.float32)
            args = node.args | {"input": floats, "dtype": torch.float32}
            codes = self._add(
                node, result, ops.quantize, self._add(node, result, node.op, **args), *grid
            )
        self.codes[result] = codes, grid

    def _layer(self, layer: Layer) -> None:
        node, result = layer.node, layer.result
        assert result.node is not None
        x, op, options = node.args["input"], ops.quantized_linear, dict[str, Any]()
        if node.op is not ops.linear:
            op, (x, options) = ops.quantized_conv, self._geometry(node)
        codes, grid = self.codes[x]
        operands = codes, *self._integer_weights(layer, grid.scale), list(grid[:2])
        if result in self.points:
            self._give_codes(result.node, op, *operands, **options, grid=list(self.grids[result]))
            made = self.codes[result][0].node
        else:
            made = result.node
            made.become(op, op.bind(*operands, **options))
        assert made is not None
        made.module, made.source = node.module, node.source
        made.note = "batch norm folded in" if layer.norm is not None else ""

    def _geometry(self, node: Node) -> tuple[Value, dict[str, Any]]:
        """A convolution's input and options. It takes over the zeros that were put around that."""
        x = node.args["input"]
        rank = len(x.shape) - 2
        options = {key: listed(node.args[key], rank) for key in ("stride", "padding", "dilation")}
        options["padding"] *= 2
        maker = x.node
        if maker in self.placement.carriers and maker.op is ops.pad:
            widths = maker.args["pad"]
            are_margins = all(type(width) is int and width >= 0 for width in widths)
            if maker.args["mode"] == "constant" and are_margins and len(widths) <= 2 * rank:
                x = maker.args["input"]
                for position, width in enumerate(widths):
                    options["padding"][position % 2 * rank + rank - 1 - position // 2] += width
        return x, options | {"groups": node.args["groups"]}

    def _integer_weights(self, layer: Layer, input_scale: float) -> list[Value | None]:
        """The constants for the int8 weight, its scales, and the bias."""
        weight, bias = (self.tensors.get(layer.node.args[name]) for name in ("weight", "bias"))
        assert weight is not None
        if layer.norm is not None:
            given = [layer.norm.args[name] for name in Norm._fields]
            weight, bias = Norm._make(self.tensors.get(x, x) for x in given).folded(weight, bias)
        if layer.input_gains is not None:
            weight = weight / gains_by_weight(self.slots[layer.input_gains], weight)
        if (point := self.points.get(layer.result)) and point.gains is not None:
            gains = self.slots[point.gains]
            weight = weight * along(gains, weight.ndim)
            bias = None if bias is None else bias * gains
        if not (weight.isfinite().all() and (bias is None or bias.isfinite().all())):
            raise ValueError(f"The weights of {layer.name} hold NaN or infinity.")
        bits, (low, high) = self.scheme.bits, self.scheme.weight_range(weight)
        rounded = ops.fake_quantize(weight, low, high, bits, narrow=True)
        scale = nudged(low, high, 2**bits - 2)[0].flatten().expand(len(weight))
        if bias is not None:
            scale = scale.maximum(bias.abs() / (input_scale * _LARGEST_BIAS))
        integers = (rounded.flatten(1) / scale[:, None]).round().to(torch.int8).view(weight.shape)
        name = layer.name.partition("#")[0]
        tensors = {"weight": integers, "weight_scale": scale.contiguous(), "bias": bias}
        return [None if x is None else self._constant(f"{name}.{k}", x) for k, x in tensors.items()]

    def _constant(self, name: str, tensor: Tensor) -> Value:
        """A layer that runs twice has its weights once."""
        earlier: Any = self.constants.get(name)
        if earlier is None or not torch.equal(earlier.data, tensor):
            value = self.graph.add_constant(tensor, TensorType.of(tensor), f"{name}/int8")
            earlier = self.constants[name] = value
        return earlier


def _weights(graph: Graph, placement: Placement) -> dict[Any, Tensor]:
    """The tensors of all layers and their norms. Some are computed, as with `weight_norm`."""
    nodes = [
        node for layer in placement.layers.values() for node in (layer.node, layer.norm) if node
    ]
    values = list(dict.fromkeys(value for node in nodes for value in node.inputs[1:]))
    unchecked = graph.copy()
    for node in unchecked:
        if node.op.guards:
            unchecked.remove(node)
    return dict(zip(values, unchecked.run([value.name for value in values]))) if values else {}

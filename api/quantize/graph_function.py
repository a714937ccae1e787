"""A model's graph, rewritten to call a `Simulation` wherever it is quantized."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from eagertrace import ops
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.types import TensorType
from eagertrace.graph.passes.dead_code import remove_dead_code
from eagertrace.graph.runtime.python import generate, reraise
from eagertrace.graph.runtime.undo import Journal
from eagertrace.ops.checks import CheckFailed, check_shape
from eagertrace.ops.registry import Op
from eagertrace.quantize.model_calls import ModelCall
from eagertrace.quantize.model_graph import ModelRun
from eagertrace.quantize.placement import Layer, Placement
from eagertrace.quantize.simulation import Norm, Simulation, Site
from eagertrace.tracing.graph import Graph
from eagertrace.tracing.record.ignored import ignored

# A traced function around us need not replay this. If a check fails, it undoes its draws.
ignored(Journal.keep_stream)
ignored(Journal.note_draw)


def _calling(name: str) -> Op:
    """An op that calls a method of its first argument. It stays, even if its result is not used."""
    declared = inspect.signature(getattr(Simulation, name)).parameters.values()
    parameters = [each.replace(annotation=each.empty) for each in declared]
    return Op(
        lambda simulation, *args: getattr(simulation, name)(*args),
        name=name,
        signature=inspect.Signature(parameters),
        may_raise=True,
    )


_ACTIVATION, _LAYER, _NORM, _COUNT = map(_calling, ("activation", "layer", "norm", "count"))


class GraphFunction:
    """The model's tensors are among its inputs, so it outlasts any that are replaced."""

    def __init__(self, run: ModelRun, placement: Placement) -> None:
        recording, graph = run.recording, run.recording.graph
        self.footprint, self._hooked = run.footprint, run.hooked
        self.layers = [layer.name for layer in placement.layers.values()]
        self.ranges = [point.ranges[0] for point in reversed(placement.points.values())]
        self._inputs = [value.name for value in graph.inputs]
        _Rewriter(graph, placement).rewrite()
        state = {v: recording.state[v] for v in graph.constants if v in recording.state}
        self._state = list(state.values())
        graph.constants = [value for value in graph.constants if value not in state]
        graph.inputs += state
        graph.is_recorded = False  # It holds no casts, and so autocast is to apply.
        has_checks = any(node.op.guards for node in graph)
        self._run = generate(graph, autograd=True, failed=reraise if has_checks else None)
        self._calling = graph.interface.call
        self._run_unchecked = self._run
        if has_checks:
            graph = graph.copy()
            for node in graph:
                if node.op.guards and node.op is not check_shape:
                    graph.remove(node)
            self._run_unchecked = generate(graph, autograd=True, failed=None)
        if run.effect is not None:  # It serves only the call that was recorded.
            self._run = self._run_unchecked

    def __call__(
        self,
        simulation: Simulation,
        state: Mapping[str, Tensor],
        call: ModelCall,
        *,
        has_run: bool = False,
    ) -> Any:
        """If the model's Python `has_run` for this call, the way that it went stands."""

        def run(feed: Mapping[str, Any]) -> Any:
            inputs = [feed[name] for name in self._inputs]
            inputs += [simulation, *[state[name] for name in self._state]]
            try:
                outputs = self._run(*inputs)
            except CheckFailed:
                if not has_run:
                    raise
                simulation.updates.clear()  # Rounding has changed a value that Python read.
                outputs = self._run_unchecked(*inputs)
            return list(map(_through, outputs, self._hooked)) if self._hooked else outputs

        return self._calling(run, *call)


def _through(rounded: Tensor, exact: Tensor | None) -> Tensor:
    """The rounded values, whose gradient goes to the float ones."""
    if exact is None:
        return rounded
    result = exact.clone()
    result.data.copy_(rounded.detach())
    return result


class _Rewriter:
    def __init__(self, graph: Graph, placement: Placement) -> None:
        self.graph, self.placement = graph, placement
        self.simulation = graph.add_input(TensorType(), "simulation")
        self.rounded: dict[Value, Value] = {}

    def rewrite(self) -> None:
        placement, nodes = self.placement, self.graph.nodes
        folded = {layer.norm: layer for layer in placement.layers.values() if layer.norm}
        norms = {node.module for node in nodes if _tracks_statistics(node)}
        for value in placement.points:
            if value.node is None:
                self._round(value, nodes[0])
        for node in nodes:
            following = node.next
            if node in folded:
                self._layer(folded[node])
            elif node in placement.layers and placement.layers[node].norm is None:
                self._layer(placement.layers[node])
            elif _tracks_statistics(node):
                node.become(
                    _NORM, _NORM.bind(self.simulation, node.args["input"], _norm_args(node))
                )
            elif node.module in norms and _counts_batches(node):
                node.become(_COUNT, _COUNT.bind(self.simulation, node.written[0]))
            elif node in placement.adds:
                node.become(node.op, node.op.bind(*(self.rounded[v] for v in node.inputs)))
            elif node in placement.carriers:
                args = node.args | {"input": self.rounded[node.args["input"]]}
                twin = self.graph.add(node.op, args, [node.output.type], before=following)
                twin.grad_enabled = node.grad_enabled
                self.rounded[node.output] = twin.output
            for value in node.outputs:
                if value in placement.points:
                    self._round(value, following)
        remove_dead_code(self.graph)
        for node in self.graph:
            if node.op is ops.view and not node.output.is_written:  # Inputs may have any layout.
                node.become(ops.reshape, ops.reshape.bind(*node.args.values()))

    def _layer(self, layer: Layer) -> None:
        x, weight, bias, *geometry = layer.node.args.values()
        operands = self.rounded[x], weight, bias
        norm_args = [] if layer.norm is None else _norm_args(layer.norm)
        description = Site(layer.name, layer.input_gains), layer.node.op.kernel, geometry, norm_args
        (layer.norm or layer.node).become(
            _LAYER, _LAYER.bind(self.simulation, *operands, *description)
        )

    def _round(self, value: Value, before: Node) -> None:
        point, users = self.placement.points[value], list(value.uses)
        source = None if point.source is None else self.placement.origins[point.source]
        args = _ACTIVATION.bind(
            self.simulation,
            value,
            Site(source, point.gains, tuple(point.ranges), point.bounds, point.partner),
        )
        node = self.graph.add(_ACTIVATION, args, [value.type], before=before)
        node.grad_enabled = None if value.node is None else value.node.grad_enabled
        rounded = self.rounded[value] = self.rounded[node.output] = node.output
        if source is not None:
            for user in users:
                user.substitute(value, rounded)
            self.graph.outputs = [rounded if v is value else v for v in self.graph.outputs]


def _norm_args(node: Node) -> list[Any]:
    return [node.args[name] for name in Norm._fields]


def _tracks_statistics(node: Node) -> bool:
    """Whether it is a batch norm in training. An instance norm's writes to a copy are not."""
    is_direct = all(value.node is None for value in node.written)
    return node.op is ops.batch_norm and bool(node.written) and is_direct


def _counts_batches(node: Node) -> bool:
    """Whether it is the `num_batches_tracked += 1` of a batch norm, and nothing reads that."""
    unread = [value.name for value in node.written if len(value.uses) == 1]
    return any(name.endswith("num_batches_tracked") for name in unread)

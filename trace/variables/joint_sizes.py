"""Following a general graph's sizes and numbers through its joint graph.

The joint graph is recorded at one call's sizes. The same forward and backward passes then run on
stand-ins. The joint graph has a scope of its own, since autograd's formulas may add conditions.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eagertrace import ops
from eagertrace.graph.autodiff.joint_graph import GradientRequest, Joint
from eagertrace.graph.autodiff.layouts import strides_in
from eagertrace.graph.autodiff.segments import AutogradGraph, edge_of
from eagertrace.graph.autodiff.trial import saving
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.types import TensorType
from eagertrace.ops.private import torch_autograd
from eagertrace.ops.private.torch_symbols import StandIn, number_of, symbol
from eagertrace.ops.registry import map_leaves
from eagertrace.ops.variables.algebra import is_integer
from eagertrace.ops.variables.expressions import Applied, Expr, Polynomial
from eagertrace.ops.variables.scope import COMPARISONS
from eagertrace.tracing.variables.events import Event, Unfollowed
from eagertrace.tracing.variables.follower import Follower, TorchCall
from eagertrace.tracing.variables.settling import Settling
from eagertrace.tracing.variables.shadow import Shadow


class JointSizes:
    def __init__(self, graph: Graph, inputs: Sequence[Any], follower: Follower) -> None:
        self._graph, self._follower, self._types = graph, follower, follower.types
        self._scope = follower.scope
        self._runs: list[TorchCall] = []  # The forward, and then each backward pass.
        self._twins: dict[Expr, Any] = {}  # From the graph's scope to the joint graph's.
        given = dict(zip(graph.inputs, inputs))
        for value, number in given.items():
            self._declare(value, number)
        self._reads = [node for node in graph if _reads_an_input(node)]
        for node in self._reads:
            self._declare(node.output, given[node.args["input"]].shape[node.args["dim"]])
        self._inherit_conditions()

    def _declare(self, value: Value, number: Any) -> None:
        if value.defines is not None:
            if type(number) not in (int, float):
                raise Unfollowed(f"it takes a {type(number).__name__} that varies")
            self._twins[value.defines] = self._scope.variable(number, value.name)

    def _inherit_conditions(self) -> None:
        """The guards see to these, so the joint graph may rely on them with no check."""
        assert self._graph.scope is not None
        for test in self._graph.scope.conditions:
            if type(test) is Applied and test.variables <= self._twins.keys():
                self._assume(test)
        self._scope.conditions.clear()

    def _assume(self, test: Applied) -> None:
        if test.function in COMPARISONS and all(map(is_integer, test.args)):
            self._scope.compare(test.function, *map(self._twin, test.args))

    def _twin(self, number: Any) -> Any:
        if not isinstance(number, Expr):
            return number
        if number not in self._twins:
            if type(number) is Polynomial:
                terms = number.terms.items()
                twin = sum(factor * math.prod(map(self._twin, each)) for each, factor in terms)
            elif type(number) is Applied:
                twin = self._scope.calculate(number.function, *map(self._twin, number.args))
            else:
                assert number in number.scope.settled
                twin = number.hint
            self._twins[number] = twin
        return self._scope.resolve(self._twins[number])

    def listen(self) -> None:
        """The ops that are recorded from now on are those of the next pass."""
        self._runs.append(TorchCall(None, (), {}))
        self._follower.running = self._runs[-1]

    def follow(self, joint: Joint) -> None:
        """Find the joint graph's types. It may raise `Unfollowed`."""
        if any(run.is_lost for run in self._runs):
            raise Unfollowed("an op runs under autocast")
        forward, *backwards = (run.events for run in self._runs)
        with saving(lambda tensor: tensor, lambda tensor: tensor):
            given = self._sources(joint)
            edges = list(map(edge_of, given.values()))
            results = self._shadowed(forward, self._forward, given)
        autograd = AutogradGraph(edges, results, (), joint.skeleton.per_weight)
        with torch.no_grad():
            for request, events in zip(joint.passes, backwards):
                seeds = self._seeds(joint, request, autograd)
                wanted = joint.skeleton.segments[request.segment].wanted(request.unwanted)
                self._shadowed(events, autograd.backward, request.segment, seeds, wanted, {})
        for _, _, pinned in self._scope.conditions.values():
            if pinned is not None and not pinned.stage:
                raise Unfollowed("one of its ops needs a size to be a constant")

    def _shadowed(self, events: list[Event], function: Any, *args: Any) -> Any:
        shadow = Shadow(self._types, events, skips=True)
        shadow.passed_over = self._follower.without_its_caller
        result = shadow.run(function, *args)
        shadow.finish()
        return result

    def _sources(self, joint: Joint) -> dict[Value, Any]:
        given: dict[Value, Any] = {}
        originals = *self._graph.inputs, *self._graph.constants
        for original, value, flag in zip(originals, joint.sources, joint.skeleton.requires_grad):
            if value.is_number:
                given[original] = None
                continue
            type = self._types.types[value] = original.type.mapped(self._twin)
            anchor = torch.empty(0, device="cpu", requires_grad=flag)
            given[original] = _WithHistory.apply(anchor, type, value)
        return given

    def _forward(self, known: dict[Value, Any]) -> list[Tensor]:
        def shown(leaf: Any) -> Any:
            return known[leaf] if type(leaf) is Value else symbol(self._twin(leaf))

        for node in self._graph:
            if node.op is ops.check_size:
                self._assume(node.args["condition"])
            elif not _reads_an_input(node):
                with torch.set_grad_enabled(node.grad_enabled is not False):
                    result = node.op.run(map_leaves(shown, node.args))
                known.update(zip(node.outputs, result if node.unpacks else [result]))
                if node.defines_variable:
                    self._twins[node.output.defines] = number_of(result)  # type: ignore[index]
        return [known[value] for value in self._graph.outputs]

    def _seeds(
        self, joint: Joint, request: GradientRequest, autograd: AutogradGraph
    ) -> dict[int, Tensor]:
        seeds: dict[int, Tensor] = {}
        layouts = request.seed_layouts(joint.skeleton)
        for (port, layout), value in zip(layouts.items(), joint.passes[request].seeds):
            shape = tuple(map(number_of, torch_autograd.gradient_type(*autograd.edges[port])[0]))
            type = TensorType(value.dtype, shape, strides_in(layout, shape), value.device)
            self._types.types[value] = type
            seeds[port] = StandIn.of(type, value)
        return seeds

    def settle(self, joint: Joint) -> None:
        """Put the types in place, and read each variable where the graph itself reads it."""
        settling = Settling(self._types, {})
        settling.apply_types()
        sources = dict(zip(self._graph.inputs, joint.sources))
        for original, value in sources.items():
            if original.defines is not None:
                settling.define(self._twins[original.defines], value)
        sizes = {
            self._twins[node.output.defines]: (sources[node.args["input"]], node.args["dim"])  # type: ignore[index]
            for node in self._reads
        }
        settling.start_with(sizes)


class _WithHistory(torch.autograd.Function):
    """It would take an op to find the node of a leaf, and only a shadow can run one."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, type: TensorType, value: Value) -> Tensor:
        return StandIn.of(type, value)


def _reads_an_input(node: Node) -> bool:
    return node.op is ops.size and node.defines_variable and node.args["input"].node is None

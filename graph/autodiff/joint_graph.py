"""The joint graph, and its partition into one forward graph and a backward one for each request."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from eagertrace import ops
from eagertrace.graph.autodiff.layouts import (
    Layout,
    give_channels_last,
    is_planar,
    take_channels_last,
)
from eagertrace.graph.autodiff.subgraphs import Subgraphs
from eagertrace.graph.autodiff.trial import Skeleton
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.variables.expressions import same

# Cheaper than a trip through memory, and the same to the bit anywhere: `max` looks for its equal.
_EXACT = (ops.add, ops.sub, ops.mul, ops.neg, ops.relu, ops.clone)


class GradientRequest(NamedTuple):
    """What a backward pass has asked of one segment."""

    segment: int
    layouts: tuple[Layout | None, ...]  # For each entry, None if it got no gradient.
    unwanted: tuple[int, ...]  # Ports among the exits.

    def seed_layouts(self, skeleton: Skeleton) -> dict[int, Layout]:
        """By port, for the entries that got a gradient."""
        entries = zip(skeleton.segments[self.segment].entries, self.layouts)
        return {port: layout for port, layout in entries if layout is not None}


class BackwardPass(NamedTuple):
    """The part of a joint graph that serves one request."""

    seeds: list[Value]
    gradients: dict[int, Value]  # By port.
    nodes: list[Node]


class Joint(NamedTuple):
    """A graph's ops as they run under autograd, followed by backward passes."""

    graph: Graph
    skeleton: Skeleton
    sources: list[Value]  # The inputs and constants, by port.
    forward: list[Node]
    results: list[Value]
    saved: dict[int, Value]  # By slot.
    passes: dict[GradientRequest, BackwardPass]


# Takes a graph, its inputs, `per_weight`, and the requests. It may raise `StaysUnderAutograd`.
Differentiate = Callable[[Graph, Sequence[Any], bool, Collection[GradientRequest]], Joint]


class Partition:
    """The forward hands over its sizes and what eager saves, less what is quicker to compute again.

    Joints of one graph give the same forward, so a later joint's backward fits an earlier one's.
    """

    def __init__(self, joint: Joint) -> None:
        self.joint, self._subgraphs = joint, Subgraphs(joint.graph)
        self._visible = [value.root for value in (*joint.sources, *joint.results)]  # By port.
        self._numbers = [value for value in joint.sources if value.is_number]
        self._packs = joint.skeleton.packs  # Then it hands over just what eager saves, in order.
        self._has_convolutions = any(node.op is ops.conv2d for node in joint.forward)
        self._stems = {} if self._packs else self._find_stems()
        slots = [segment.slots for segment in joint.skeleton.segments]
        self._sizes = [node.output for node in joint.forward if node.defines_variable]
        self._held = [[*self._sizes, *self._stems_of(each)] for each in slots]
        packed = self._stems_of(sorted(joint.saved)) if self._packs else []
        self.handed = list(dict.fromkeys(itertools.chain(packed, *self._held)))

    def forward(self, weights: Sequence[int]) -> Graph:
        """It takes those weights after its inputs, so that nothing is folded from them.

        It gives the results, their memories, and what it hands over.
        """
        joint = self.joint
        inputs = [value for value in joint.sources if value.data is None]
        given = inputs + [joint.sources[port] for port in weights]
        memories = result_memories(joint.results, joint.skeleton)
        outputs = [*joint.results, *memories, *self.handed]
        graph = self._subgraphs.between(given, outputs, joint.forward)
        for position, value in enumerate(self.handed, len(outputs) - len(self.handed)):
            if self._is_image(value):
                give_channels_last(graph, position)
        return graph

    def held_by_segment(self) -> list[list[int]]:
        """Positions in `handed`."""
        positions = {value: position for position, value in enumerate(self.handed)}
        return [[positions[value] for value in held] for held in self._held]

    def backward(self, request: GradientRequest) -> Graph:
        """It takes the seeds, the numbers, the segment's origins, and what the segment holds."""
        seeds, gradients, nodes = self.joint.passes[request]
        origins = [self._visible[port] for port in self.joint.skeleton.origins_of(request.segment)]
        # A later joint may have conditions that the one of the forward did not have.
        checks = [node for node in self.joint.forward if node.op is ops.check_size]
        checks += [node for node in nodes if node.op.guards]
        given = [*seeds, *self._numbers, *origins]
        return self._from_held(request.segment, given, list(gradients.values()), checks)

    def saved(self, segment: int) -> Graph:
        """From the numbers and what a segment holds, to the tensors of its own slots."""
        slots = self.joint.skeleton.private_slots(segment)
        return self._from_held(segment, self._numbers, [self.joint.saved[each] for each in slots])

    def _from_held(
        self, segment: int, given: list[Value], wanted: list[Value], checks: Sequence[Node] = ()
    ) -> Graph:
        held = self._held[segment]
        graph = self._subgraphs.between([*given, *held], wanted, checks)
        for position, value in enumerate(held, len(given)):
            if self._is_image(value):
                take_channels_last(graph, position)
        return graph

    def _stems_of(self, slots: Sequence[int]) -> list[Value]:
        if self._packs:
            return [self.joint.saved[slot] for slot in slots]
        roots = (self.joint.saved[slot].root for slot in slots)
        return list(dict.fromkeys(stem for root in roots for stem in self._stems.get(root, ())))

    def _find_stems(self) -> dict[Value, list[Value]]:
        """For each root that can be had in the backward, the saved ones that it is made from."""
        visible = set(self._visible)  # The caller may have changed these by then.
        saved = {value.root for value in self.joint.saved.values()} - visible
        stems: dict[Value, list[Value]] = {}
        for node in self.joint.forward:
            operands = [value.root for value in node.inputs if not value.is_number]
            is_cheap = self._may_repeat(node) and all(root in stems for root in operands)
            for value in node.outputs:
                is_stable = value.base is None and not value.is_written and value not in visible
                if is_cheap and operands and is_stable:
                    stems[value] = list(dict.fromkeys(x for root in operands for x in stems[root]))
                elif value in saved:
                    stems[value] = [value]
        return {root: stems[root] for root in saved}

    def _may_repeat(self, node: Node) -> bool:
        if node.op not in _EXACT or node.may_raise or not same(node.args.get("alpha", 1), 1):
            return False
        position, writers = self._subgraphs.positions, self._subgraphs.writers
        later = (each for value in node.inputs for each in writers.get(value.root, ()))
        return all(position[writer] < position[node] for writer in later)

    def _is_image(self, value: Value) -> bool:
        return self._has_convolutions and not self._packs and is_planar(value)


def result_memories(results: Sequence[Value], skeleton: Skeleton) -> list[Value]:
    """For each result, all of its memory if autograd saves any of that."""
    origins = set(skeleton.origins.values())
    ports = enumerate(results, len(skeleton.requires_grad))
    return [value.root if port in origins else value for port, value in ports]

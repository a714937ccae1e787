"""Record a graph together with the backward passes that autograd would run through it."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from eagertrace.graph.autodiff.joint_graph import BackwardPass, GradientRequest, Joint
from eagertrace.graph.autodiff.layouts import Layout, strides_in
from eagertrace.graph.autodiff.limits import Refusal, StaysUnderAutograd
from eagertrace.graph.autodiff.packing import Saves
from eagertrace.graph.autodiff.segments import Edge
from eagertrace.graph.autodiff.trial import Skeleton, Trial, on_the_side
from eagertrace.graph.ir.graph import Graph, values_of
from eagertrace.graph.ir.nodes import Value
from eagertrace.graph.ir.types import NUMBER
from eagertrace.ops.private import torch_autograd, torch_modes
from eagertrace.ops.private.torch_catalog import is_autograd_node
from eagertrace.ops.registry import VIEW
from eagertrace.tracing.record import naming
from eagertrace.tracing.record.ignored import ignored
from eagertrace.tracing.record.recorder import Recorder
from eagertrace.tracing.record.tape import Unrecordable
from eagertrace.tracing.variables.events import Unfollowed
from eagertrace.tracing.variables.joint_sizes import JointSizes
from eagertrace.tracing.watch.lessons import Lessons

_PAD = "Pad its inputs to a fixed size."


def differentiate(
    graph: Graph,
    inputs: Sequence[Any],
    per_weight: bool,
    requests: Collection[GradientRequest],
    saves: Saves | None = None,
) -> Joint:
    """The joint graph. Making it changes nothing."""
    if any(isinstance(node.args.get("expected"), list) for node in graph):
        _refuse("Python reads a list from one of its tensors")
    if any(value.is_number and value.uses for value in graph.inputs):
        _refuse("an op takes a number as an operand")
    try:
        trial = Trial(graph, inputs, per_weight, saves)
        joint = _JointRecording(graph, inputs, trial, requests).joint()
    except Unfollowed as reason:
        _refuse(f"its sizes vary and cannot be followed through its backward ({reason})", _PAD)
    except Unrecordable as refusal:
        _refuse(f"in its backward, {refusal.args[0]}")
    for node in joint.graph:
        is_view = node.op.kind is VIEW or getattr(node.op.overload, "is_view", False)
        if not is_view and any(value.base is not None for value in node.outputs):
            _refuse(f"{node.op.name} shares memory other than as a plain view")
    return joint


class _JointRecording:
    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Any],
        trial: Trial,
        requests: Collection[GradientRequest],
    ) -> None:
        self._graph, self._trial, self._requests = graph, trial, requests
        self._recorder = Recorder(Graph(graph.name), (self._run, (), {}), Lessons(), guards=False)
        self._tape = self._recorder.tape
        values = values_of(graph)
        is_general = any(value.defines is not None for value in values)
        self._sizes = JointSizes(graph, inputs, self._recorder.follower) if is_general else None

    def joint(self) -> Joint:
        recorder = self._recorder
        with contextlib.closing(recorder), on_the_side():
            joint = recorder.run()
            if recorder.watch.obstacle is not None:
                _refuse(f"in its backward, {recorder.watch.obstacle.reason}")
            if not all(is_autograd_node(type(node)) for node in self._trial.autograd.nodes):
                _refuse("one of its ops has a backward that is written in Python")
            recorder.uninitialised.settle_all()
            joint = joint._replace(sources=self._declare_sources())
            joint.graph.inputs += [seed for each in joint.passes.values() for seed in each.seeds]
            with _sorting_nodes(joint):
                if self._sizes is not None:
                    self._sizes.follow(joint)
                    self._sizes.settle(joint)
                naming.use_declared_ops(joint.graph)
        return joint

    @ignored  # A graph reads no Python state.
    def _run(self) -> Joint:
        trial, tape, recorder = self._trial, self._tape, self._recorder
        self._start_pass()
        skeleton = trial.run()
        results = list(map(tape.value, trial.results))
        saved = {slot: tape.value(tensor) for slot, tensor in trial.saved.items()}
        forward = list(tape.nodes)
        recorder.attempt(recorder.second_formulas.follow, trial.autograd.nodes, False)
        passes = {request: self._backward(skeleton, request) for request in self._requests}
        return Joint(tape.graph, skeleton, [], forward, results, saved, passes)

    def _start_pass(self) -> int:
        if self._sizes is not None:
            self._sizes.listen()
        return len(self._tape.nodes)

    def _backward(self, skeleton: Skeleton, request: GradientRequest) -> BackwardPass:
        autograd, tape = self._trial.autograd, self._tape
        with torch_modes.without_modes():
            layouts = request.seed_layouts(skeleton).items()
            seeds = {port: _seed(autograd.edges[port], layout) for port, layout in layouts}
        wanted = skeleton.segments[request.segment].wanted(request.unwanted)
        start, finished = self._start_pass(), dict[int, Tensor | None]()
        with torch.no_grad():
            autograd.backward(request.segment, seeds, wanted, finished)
        gradients = {port: tape.value(each) for port, each in finished.items() if each is not None}
        return BackwardPass(list(map(tape.value, seeds.values())), gradients, tape.nodes[start:])

    def _declare_sources(self) -> list[Value]:
        joint, sources = self._tape.graph, []
        originals = *self._graph.inputs, *self._graph.constants
        for original, stand_in in zip(originals, self._trial.stand_ins):
            value = Value(joint, NUMBER) if original.is_number else self._tape.first_value(stand_in)
            value.data = original.data
            (joint.inputs if original.data is None else joint.constants).append(value)
            joint.claim(value, original.name)
            sources.append(value)
        return sources


def _seed(edge: Edge, layout: Layout) -> Tensor:
    shape, dtype = torch_autograd.gradient_type(*edge)
    return torch.empty_strided(shape, strides_in(layout, shape), dtype=dtype, device="cpu").fill_(1)


@contextlib.contextmanager
def _sorting_nodes(joint: Joint) -> Iterator[None]:
    """For edits that add and drop nodes. A new one belongs to the pass of the node before it."""
    graph, passes = joint.graph, joint.passes.values()
    gradients = [value for each in passes for value in each.gradients.values()]
    graph.outputs = [*joint.results, *joint.saved.values(), *gradients]
    lists = [joint.forward, *(each.nodes for each in passes)]
    homes = {node: nodes for nodes in lists for node in nodes}
    yield
    for nodes in lists:
        nodes.clear()
    home = joint.forward
    for node in graph:
        home = homes.get(node, home)
        home.append(node)


def _refuse(*refusal: str) -> NoReturn:
    raise StaysUnderAutograd(Refusal(*refusal))

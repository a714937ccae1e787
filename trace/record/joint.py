"""Record a graph together with the backward passes that autograd would run through it."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from eagertrace.graph.autodiff.joint_graph import BackwardPass, GradientRequest, Joint
from eagertrace.graph.autodiff.layouts import Layout, strides_in
from eagertrace.graph.autodiff.limits import Refusal, StaysUnderAutograd
from eagertrace.graph.autodiff.segments import Edge
from eagertrace.graph.autodiff.trial import Skeleton, Trial, on_the_side
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.private import torch_autograd
from eagertrace.ops.private.torch_catalog import is_autograd_node
from eagertrace.ops.registry import VIEW
from eagertrace.tracing.record import naming
from eagertrace.tracing.record.recorder import Recorder, ignored
from eagertrace.tracing.record.tape import Tape
from eagertrace.tracing.watch.lessons import Lessons


def differentiate(
    graph: Graph, inputs: Sequence[Any], per_weight: bool, requests: Collection[GradientRequest]
) -> Joint:
    """The joint graph. Making it changes nothing."""
    if any(isinstance(node.args.get("expected"), list) for node in graph):
        raise StaysUnderAutograd(Refusal("Python reads a list from one of its tensors"))
    if any(value.is_number and value.uses for value in graph.inputs):
        raise StaysUnderAutograd(Refusal("it takes numbers that vary"))
    trial = Trial(graph, inputs, per_weight)

    @ignored  # A graph reads no Python state.
    def both() -> Joint:
        tape = recorder.tape
        skeleton = trial.run()
        results = list(map(tape.value, trial.results))
        saved = {slot: tape.value(tensor) for slot, tensor in trial.saved.items()}
        forward = list(tape.nodes)
        recorder.attempt(recorder.second_formulas.follow, trial.autograd.nodes, False)
        passes = {request: _backward(trial, skeleton, request, tape) for request in requests}
        return Joint(tape.graph, skeleton, [], forward, results, saved, passes)

    recorder = Recorder(Graph(graph.name), (both, (), {}), Lessons(), guards=False)
    with contextlib.closing(recorder), on_the_side():
        joint = recorder.run()
        if recorder.watch.obstacle is not None:
            raise StaysUnderAutograd(Refusal(f"in its backward, {recorder.watch.obstacle.reason}"))
        recorder.uninitialised.settle_all()
        joint = joint._replace(sources=_declare_sources(graph, trial, recorder.tape))
    if not all(is_autograd_node(type(node)) for node in trial.autograd.nodes):
        raise StaysUnderAutograd(Refusal("one of its ops has a backward that is written in Python"))
    _use_declared_ops(joint)
    for node in joint.graph:
        if node.op.kind is not VIEW and any(value.base is not None for value in node.outputs):
            raise StaysUnderAutograd(
                Refusal(f"{node.op.name} shares memory other than as a plain view")
            )
    return joint


def _backward(
    trial: Trial, skeleton: Skeleton, request: GradientRequest, tape: Tape
) -> BackwardPass:
    segment, autograd = skeleton.segments[request.segment], trial.autograd
    entries = zip(segment.entries, request.layouts)
    seeds = {port: _seed(autograd.edges[port], each) for port, each in entries if each is not None}
    wanted = {port: None for port in segment.exits if port not in request.unwanted}
    start, finished = len(tape.nodes), dict[int, Tensor | None]()
    with torch.no_grad():
        autograd.backward(request.segment, seeds, wanted, finished)
    gradients = {port: tape.value(each) for port, each in finished.items() if each is not None}
    return BackwardPass(list(map(tape.value, seeds.values())), gradients, tape.nodes[start:])


def _seed(edge: Edge, layout: Layout) -> Tensor:
    shape, dtype = torch_autograd.gradient_type(*edge)
    return torch.empty_strided(shape, strides_in(layout, shape), dtype=dtype, device="cpu").fill_(1)


def _declare_sources(graph: Graph, trial: Trial, tape: Tape) -> list[Value]:
    joint, sources = tape.graph, []
    for original, stand_in in zip((*graph.inputs, *graph.constants), trial.stand_ins):
        value = tape.number(original.name) if original.is_number else tape.first_value(stand_in)
        value.data = original.data
        (joint.inputs if original.data is None else joint.constants).append(value)
        joint.claim(value, original.name)
        sources.append(value)
    return sources


def _use_declared_ops(joint: Joint) -> None:
    """That adds and drops nodes. A new one belongs to the pass of the node before it."""
    graph, passes = joint.graph, joint.passes.values()
    ends = [value for each in passes for value in (*each.seeds, *each.gradients.values())]
    graph.outputs = [*joint.results, *joint.saved.values(), *ends]
    lists = [joint.forward, *(each.nodes for each in passes)]
    homes: dict[Node, list[Node]] = {node: [] for node in graph}
    homes |= {node: nodes for nodes in lists for node in nodes}
    naming.use_declared_ops(graph)
    for nodes in lists:
        nodes.clear()
    home = joint.forward
    for node in graph:
        home = homes.get(node, home)
        home.append(node)

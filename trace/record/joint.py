"""Record a graph together with the backward pass that autograd would run through it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eagertrace.graph.autodiff.partition import Joint
from eagertrace.graph.autodiff.recompute import run_with_autograd
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.memory import strided_copy
from eagertrace.ops.streams import PrivateStreams
from eagertrace.tracing.record import naming
from eagertrace.tracing.record.history import walk
from eagertrace.tracing.record.recorder import Recorder, ignored
from eagertrace.tracing.watch.lessons import Lessons


def differentiate(graph: Graph, position: int, inputs: Sequence[Tensor]) -> Joint | str:
    """The joint graph for a gradient of one output, or why there is none. It changes nothing."""
    originals = [*graph.inputs, *graph.constants]
    tensors = [*inputs, *(value.data for value in graph.constants)]
    stand_ins = [
        strided_copy(x) if value.is_written else x.detach().requires_grad_(x.requires_grad)
        for value, x in zip(originals, tensors)
        if isinstance(x, Tensor)
    ]
    weights = [x for x in stand_ins if x.requires_grad]
    result: Any = graph.outputs[position].type
    like = torch.empty_strided(result.shape, result.strides, device="meta")
    seed = torch.zeros_like(like, dtype=result.dtype, device=result.device)

    @ignored  # A graph reads no Python state.
    def both() -> tuple[Sequence[Tensor], int, Sequence[Tensor | None]]:
        outputs = run_with_autograd(graph, stand_ins)
        cut = len(recorder.tape.nodes)
        nodes = walk([outputs[position].grad_fn], lambda _: False)
        recorder.attempt(recorder.second_formulas.follow, nodes, False)
        gradients = torch.autograd.grad(outputs[position], weights, seed, allow_unused=True)
        return outputs, cut, gradients

    recorder = Recorder(Graph(graph.name), (both, (), {}), Lessons(), guards=False)
    try:
        with PrivateStreams():
            outputs, cut, gradients = recorder.run()
    except Exception as error:
        return f"a trial of its backward raised {error!r}"
    if recorder.watch.obstacle is not None:
        return f"in its backward, {recorder.watch.obstacle.reason}"

    tape, joint = recorder.tape, recorder.tape.graph
    recorder.uninitialised.settle_all()
    for original, stand_in in zip(originals, stand_ins):
        value = tape.first_value(stand_in)
        value.data = original.data
        (joint.inputs if original.data is None else joint.constants).append(value)
        joint.claim(value, original.name)
    joint.inputs.append(tape.first_value(seed))
    joint.rename(joint.inputs[-1], "gradient")
    reached = {tape.first_value(x).data: g for x, g in zip(weights, gradients) if g is not None}
    joint.outputs = [tape.value(x) for x in (*outputs, *reached.values())]
    naming.use_declared_ops(joint)
    later = set(tape.nodes[cut:])
    backward = {node.name for node in itertools.dropwhile(lambda node: node not in later, joint)}
    recorder.close()
    return Joint(joint, backward, list(reached))

"""A stock LSTM layer is one opaque op. Decomposed, it is gemms and loops."""

from __future__ import annotations

import torch

from eagertrace import ops
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node
from eagertrace.graph.passes.decompositions.decomposer import Decomposer
from eagertrace.ops.variables.expressions import hint, varies

LONGEST = 256  # Time steps. Beyond this, lowering takes longer than it is likely to save.
_LSTM = 2  # The `mode` that ATen gives it.


def decompose_lstms(graph: Graph) -> None:
    for node in graph:
        if node.op.overload is torch.ops.aten.mkldnn_rnn_layer.default and _can_unroll(node):
            _unroll(graph, node)


def _can_unroll(node: Node) -> bool:
    x = node.args["input"]
    return (
        node.args["mode"] == _LSTM
        and not node.args["batch_sizes"]
        and not node.is_opaque
        and not varies(x.shape[0])
        and all(value.type.has_layout and 0 not in hint(value.shape) for value in node.inputs)
        and x.dtype is torch.float32
        and x.shape[0] <= LONGEST
        and not any(value.is_used for value in node.outputs[3:])  # A backward pass's workspace.
    )


def _unroll(graph: Graph, node: Node) -> None:
    x, input_weight, hidden_weight, input_bias, hidden_bias, hidden, cell = node.inputs
    biases = (input_bias, hidden_bias) if node.args["has_biases"] else (None, None)
    length, batch, width = x.shape[0], x.shape[1], node.args["hidden_size"]
    decomposer, wide = Decomposer(graph, node), (batch, 4 * width)
    call = decomposer.call
    steps = decomposer.unbind(call(ops.linear, x, input_weight, biases[0], shape=(length, *wide)))
    direction = -1 if node.args["reverse"] else 1
    states = []
    for step in steps[::direction]:
        recurrent = call(ops.linear, hidden, hidden_weight, biases[1], shape=wide)
        gates = call(ops.add, recurrent, step)
        admit, keep, fresh, show = decomposer.chunk_columns(gates, 4)
        admitted = call(ops.mul, call(ops.sigmoid, admit), call(ops.tanh, fresh))
        cell = call(ops.add, call(ops.mul, call(ops.sigmoid, keep), cell), admitted)
        hidden = call(ops.mul, call(ops.sigmoid, show), call(ops.tanh, cell))
        states.append(hidden)
    sequence = call(ops.stack, states[::direction], shape=(length, batch, width))
    decomposer.finish(sequence, hidden, cell)

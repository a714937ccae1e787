"""Sparse gradients, as an embedding gives them and `SparseAdam` takes them.

A graph passes them from one of torch's kernels to the next, and never looks inside.
"""

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.private.torch_catalog import sparse_adam
from eagertrace.ops.registry import Op
from eagertrace.tracing.record.tape import NOT_DENSE, Unrecordable

SPARSE_ADAM = Op(sparse_adam, writes=("params", "exp_avgs", "exp_avg_sqs"))
_TAKERS = ("clone", "add", "sparse_adam", "sgd_update")


def settle(graph: Graph, sparse: set[Value]) -> None:
    """Drop autograd's looks at their parts, and refuse any other use."""
    for node in graph.nodes[::-1]:
        if _is_look(node, sparse) and not any(x.uses or x.is_output for x in node.outputs):
            graph.remove(node)
    shared: set[Value] = set()  # Memory that a sparse tensor may be made of.
    for node in graph:
        is_taken = node.op.name in _TAKERS or sparse.isdisjoint(node.inputs)
        if not is_taken or any(value.root in shared for value in node.written):
            raise Unrecordable(*NOT_DENSE, node.source)
        if not sparse.isdisjoint(node.outputs):
            shared.update(value.root for value in node.inputs if value.root.node is not None)


def _is_look(node: Node, sparse: set[Value]) -> bool:
    if node.op.name == "detach":
        source = node.inputs[0].node
        return source is not None and _is_look(source, sparse)
    return node.op.name in ("_indices", "_values") and node.inputs[0] in sparse

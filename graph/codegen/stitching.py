"""Put programs into a graph, each as one node in the place of its region."""

import collections
import math
from collections.abc import Sequence

from eagertrace.graph.codegen.loops.statements import Buffer
from eagertrace.graph.codegen.partition import collapse, numbers_at_hand, remove_unused_views
from eagertrace.graph.codegen.program import Program
from eagertrace.graph.codegen.regions import Region
from eagertrace.graph.ir.graph import Graph, values_of
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.printer import amount
from eagertrace.graph.ir.types import TensorType
from eagertrace.ops.registry import VIEW, Args, compiled_op
from eagertrace.ops.variables.expressions import same


def stitch(
    graph: Graph, regions: Sequence[Region], programs: Sequence[Program]
) -> dict[Node, Program]:
    """The new nodes. They cannot run until their programs have been loaded."""
    calls = {_replace(graph, *pair): pair[1] for pair in zip(regions, programs)}
    remove_unused_views(graph, lambda node: node.op.kind is VIEW)
    defined = {value.defines for value in values_of(graph)}
    for node, program in calls.items():
        _absorb_views(graph, node)
        node.args["numbers"] = numbers_at_hand([*program.numbers, *node.numbers], defined)
    graph.drop_unused_constants()
    for note, count in collections.Counter(node.note for node in calls).items():
        graph.log.append(f"native: {note}" + (f" ({count} times)" if count > 1 else ""))
    return calls


def _replace(graph: Graph, region: Region, program: Program) -> Node:
    def argument(buffer: Buffer) -> Value:
        source = region.inputs[buffer]
        if isinstance(source, Value):
            return source
        return graph.add_constant(source, TensorType.of(source.current()), "packed")

    args: Args = {f"x{i}": argument(buffer) for i, buffer in enumerate(program.inputs)}
    args["numbers"] = []
    op = compiled_op(
        "native",
        args,
        writes=tuple(
            name for name, value in args.items() if type(value) is Value and value in region.written
        ),
        may_raise=program.may_fail,
        raises_first=program.fails_first,
    )
    op.obeys_modes = False
    node = collapse(graph, region.nodes, op, args, list(region.results))
    node.note = f"{amount(len(region.nodes), 'node')} in {program}"
    checked = next((old for old in region.nodes if old.may_raise), node)
    node.module, node.source = checked.module, checked.source  # Where an error will point.
    return node


def _absorb_views(graph: Graph, node: Node) -> None:
    """Where a result is wanted only in another shape, allocate it in that shape."""
    for i, value in enumerate(node.outputs):
        while not value.is_output and len(value.uses) == 1:
            (user,) = value.uses
            if user.op.kind is not VIEW or len(user.outputs) != 1:
                break
            view = user.output
            if not same(math.prod(view.shape), math.prod(value.shape)) or not view.type.is_dense:
                break
            graph.remove(user)
            view.node, view.base, view.writers = node, None, value.writers
            value.base = node.outputs[i] = view
            value = view

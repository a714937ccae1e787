"""Results that share memory are made under autograd itself, so that writes to one reach all."""

import collections
from collections.abc import Collection

from eagertrace.graph.autodiff.limits import OVERLAPPING, StaysUnderAutograd
from eagertrace.graph.autodiff.subgraphs import Subgraphs
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Value
from eagertrace.ops.registry import VIEW


def without_shared_results(
    graph: Graph, differentiable: Collection[int]
) -> tuple[Graph, Graph | None]:
    """The graph up to where such results part, and one from its inputs and outputs to the results.

    The second is None if there are no such results.
    """
    live = {graph.outputs[position] for position in differentiable}
    groups = collections.defaultdict(list)
    for value in graph.outputs:
        groups[value.root].append(value)
    outputs = [value for group in groups.values() for value in _stems(group, live)]
    if len(outputs) == len(graph.outputs) and set(outputs) == set(graph.outputs):
        return graph, None
    subgraphs = Subgraphs(graph)
    core = graph.copy()
    twins = {value.name: value for node in core for value in node.outputs}
    twins |= {value.name: value for value in (*core.inputs, *core.constants)}
    core.outputs = [twins[value.name] for value in outputs]
    views = subgraphs.between([*graph.inputs, *outputs], graph.outputs)
    if any(node.op.kind is not VIEW and not node.defines_variable for node in views):
        raise StaysUnderAutograd(OVERLAPPING)  # A size of theirs is read from another tensor.
    return core, views


def _stems(results: list[Value], live: set[Value]) -> list[Value]:
    """What to compute in the place of results that share memory."""
    is_outside = results[0].is_outside
    if live.isdisjoint(results) or (len(results) == 1 and not is_outside):
        return results
    paths = list(map(_path_from_root, results))
    common = [first for first, *rest in zip(*paths) if all(each is first for each in rest)]
    depth = 1 if is_outside else len(common)
    branches = [path[depth:] for path in paths]
    if not common or any(value.node.op.kind is not VIEW for each in branches for value in each):
        raise StaysUnderAutograd(OVERLAPPING)
    if not any(is_computed_with(x) for x in results if x in live and x not in common[:depth]):
        return [] if is_outside else common[-1:]
    # The pieces of one `split` have no element in common, so they may as well be strangers.
    pieces = {branch[0] for branch in branches if branch}
    if is_outside or len(pieces) < len(results) or len({piece.node for piece in pieces}) > 1:
        raise StaysUnderAutograd(OVERLAPPING)
    return results


def _path_from_root(value: Value) -> list:
    path = [value]
    while value.base is not None and value.node is not None:
        sources = [each for each in value.node.inputs if each.root is value.root]
        if not sources:
            break
        path.append(value := sources[0])
    return path[::-1]


def is_computed_with(value: Value) -> bool:
    return any(node.op.kind is not VIEW for view in (value, *value.views()) for node in view.uses)

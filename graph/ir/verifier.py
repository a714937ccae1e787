"""The rules that every graph keeps."""

import collections

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Value


class InvalidGraph(AssertionError):
    pass


def verify(graph: Graph) -> None:
    defined = {*graph.inputs, *graph.constants}
    nodes = set(graph)
    writers = collections.Counter[Value]()
    for node in graph:
        if list(node.args) != list(node.op.defaults):
            raise InvalidGraph(f"{node.name} has other arguments than {node.op.name} takes")
        if graph.named.get(node.name) is not node:
            raise InvalidGraph(f"the name {node.name} is not that node's own")
        for value in node.inputs:
            if value not in defined:
                raise InvalidGraph(f"{node.name} uses {value.name} before it is defined")
            if node not in value.uses:
                raise InvalidGraph(f"{value.name} does not list its use by {node.name}")
        for value in node.written:
            writers[value.root] += 1
        for value in node.outputs:
            if value.node is not node or value in defined:
                raise InvalidGraph(f"{value.name} is defined twice")
            defined.add(value)
    for value in defined:
        if value.base is not None and value.root not in defined:
            raise InvalidGraph(f"{value.name} is a view of {value.root.name}, which is gone")
        if value.writers != writers.get(value, 0):
            raise InvalidGraph(f"{value.name} has a wrong count of writers")
        if not nodes.issuperset(value.uses):
            raise InvalidGraph(f"{value.name} lists a use by a node that is gone")
    for value in graph.outputs:
        if value not in defined:
            raise InvalidGraph(f"the output {value.name} is not defined")

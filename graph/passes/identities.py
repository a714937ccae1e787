"""Identity elimination."""

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.registry import VIEW
from eagertrace.ops.variables.expressions import same, varies


def eliminate_identities(graph: Graph) -> bool:
    """Drop views that change nothing, and copies that nobody could tell from their source."""
    escaping = graph.escaping()
    offsets_matter = any(map(_sees_offsets, graph))
    changed = False
    for node in graph:
        sources = _sources(node)
        for result, source in zip(node.outputs, sources):
            is_view = result.root is source.root
            if (
                offsets_matter
                and not is_view
                and (source.is_outside or not same(source.type.offset, 0))
            ):
                continue  # The copy starts where its storage does, but the source may not.
            if (_view_can_go if is_view else _copy_can_go)(node, result, source, escaping):
                if result in escaping:
                    escaping.add(source.root)
                graph.replace(result, source)
                changed = True
        if sources and not any(value.is_used for value in node.outputs):
            graph.remove(node)
    return changed


def _sees_offsets(node: Node) -> bool:
    """`as_strided` counts from the start of a storage, and a wider dtype has to be aligned."""
    widens = (
        v.dtype.itemsize > v.root.dtype.itemsize for v in node.outputs if v.dtype and v.root.dtype
    )
    return "storage_offset" in node.args or any(widens)


def _sources(node: Node) -> list[Value]:
    """For each output, the value with the same elements."""
    if node.op.neutral is not None:
        if varies(*node.args.values()):
            return []
        found = node.op.neutral(node.args)
        if isinstance(found, Value):
            return [found]
        return found if isinstance(found, list) else []
    if node.op.kind is VIEW and len(node.outputs) == 1:
        source = node.inputs[0]
        if source.type.has_layout and source.type == node.output.type:
            return [source]
    return []


def _view_can_go(node: Node, view: Value, source: Value, escaping: set[Value]) -> bool:
    if node.op.stops_gradient and source.is_outside and source.root in escaping:
        return False  # A returned view of a weight would ask for gradients again.
    return not view.is_output or not (source.is_outside or source.is_output)


def _copy_can_go(node: Node, copy: Value, source: Value, escaping: set[Value]) -> bool:
    is_own = source.base is None and not source.is_outside
    if source.type.has_layout:
        # An infinite complex number times one has a NaN in it.
        if not source.type.looks_like(copy.type) or source.dtype.is_complex:
            return False
    elif len(node.args) > 1 or not is_own or source.device is not None:
        return False  # Of an unknown type, only a plain copy of a fresh result is surely alike.
    if is_own and len(source.uses) == 1 and not source.is_output:
        return True
    if source.is_written or copy.is_written:
        return False
    return copy not in escaping or (is_own and source not in escaping)

"""Compute only the rows that are used, such as the last token's in a decoder's last layer."""

import math

from eagertrace import ops
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.types import TensorType
from eagertrace.ops.registry import POINTWISE, VIEW

FEWEST_SAVED = 1 << 12  # Elements of a result. Fewer do not repay the views.


def narrow_rows(graph: Graph) -> bool:
    """Move a selection of rows ahead of each op that treats its rows separately."""
    if any("storage_offset" in node.args for node in graph):
        return False  # It would count from the start of a storage that has shrunk.
    changed, escaping = False, graph.escaping()
    for node in reversed(graph.nodes):
        if any(user.op.kind is not VIEW for value in node.outputs for user in value.uses):
            continue  # That user takes all rows.
        operands = _operands_with_rows(node)
        if not operands or node.output.is_written or node.output in escaping:
            continue
        views = node.output.views()
        wanted = [v for v in (node.output, *views) if any(u.op.kind is not VIEW for u in v.uses)]
        selections = {_rows_in(view, node.output) for view in wanted}
        if len(selections) != 1 or not (rows := selections.pop()) or not _pays(node.output, rows):
            continue
        narrowed = _narrowed(graph, node, operands, rows)
        for view in wanted:
            new = _view(graph, narrowed, view.shape, node)
            for user in [user for user in view.uses if user.op.kind is not VIEW]:
                user.substitute(view, new)
        for old in (*dict.fromkeys(view.node for view in views), node):
            assert old is not None
            graph.remove(old)
        assert narrowed.node is not None
        graph.rename(narrowed.node, node.name)
        changed = True
    return changed


def _operands_with_rows(node: Node) -> list[str]:
    """The parameters to narrow along with the result, or none if it cannot be."""
    if len(node.outputs) != 1 or node.has_effects or node.may_raise or node.output.base is not None:
        return []
    if node.varies or any(view.type.varies for view in node.output.views()):
        return []
    if not _is_contiguous(node.output) or len(node.output.shape) < 2 or 0 in node.output.shape:
        return []
    if not all(value.is_number or value.type.has_layout for value in node.inputs):
        return []
    names = list(node.args) if node.op.kind is POINTWISE else node.op.by_rows(node.args)
    tensors = {name: value for name in names if isinstance(value := node.args[name], Value)}
    own = {name: x for name, x in tensors.items() if math.prod((x.shape or ())[:-1]) > 1}
    fit = (x.shape[:-1] == node.output.shape[:-1] and _is_contiguous(x) for x in own.values())
    return list(own) if all(fit) else []


def _is_contiguous(x: Value) -> bool:
    if not x.type.has_layout:
        return False
    dense = TensorType.contiguous(x.dtype, x.shape, x.device)
    return _steps(x.type) == _steps(dense)


def _steps(type: TensorType) -> list[tuple[int, int]]:
    """The sizes and strides of a walk over the elements, in as few dimensions as possible."""
    steps: list[tuple[int, int]] = []
    for size, stride in zip(type.shape or (), type.strides or ()):
        assert size is not None
        if steps and steps[-1][1] == size * stride:
            steps[-1] = (steps[-1][0] * size, stride)
        elif size != 1:
            steps.append((size, stride))
    return steps


def _rows_in(view: Value, whole: Value) -> range | None:
    """The evenly spaced rows that the view reads in order, if its users see nothing but values."""
    users = [user for user in view.uses if user.op.kind is not VIEW]
    if any(user.op.foreign or any(out.root is whole for out in user.outputs) for user in users):
        return None
    if not view.type.has_layout or view.dtype != whole.dtype or view.type.offset % whole.shape[-1]:
        return None
    width = whole.shape[-1]
    first = view.type.offset // width
    match _steps(view.type):
        case []:
            return range(first, first + 1) if width == 1 else None
        case [(length, 1)] if length % width == 0:
            return range(first, first + length // width)
        case [(count, stride), *rest] if stride and stride % width == 0:
            is_row = rest == ([] if width == 1 else [(width, 1)])
            return (
                range(first, first + count * stride // width, stride // width) if is_row else None
            )
    return None


def _pays(whole: Value, rows: range) -> bool:
    count = math.prod(whole.shape[:-1])
    is_feeding = whole.shape[-1] == 1  # A statistic of wider rows, which can be narrowed next.
    saved = (count - len(rows)) * whole.shape[-1]
    return 2 * len(rows) <= count and (is_feeding or saved >= FEWEST_SAVED)


def _narrowed(graph: Graph, node: Node, operands: list[str], rows: range) -> Value:
    result, args = node.output, dict(node.args)
    ones = (1,) * (len(result.shape) - 2)
    for name in operands:
        *outer, width = args[name].shape
        x = _view(graph, args[name], (*ones, math.prod(outer), width), node)
        assert x.type.strides is not None
        shape, strides = (*ones, len(rows), width), (*x.type.strides[:-2], rows.step * width, 1)
        type = TensorType(x.dtype, shape, strides, x.device, x.type.offset + rows.start * width)
        bound = ops.slice.bind(x, -2, rows.start, rows.stop, rows.step)
        args[name] = graph.add(ops.slice, bound, [type], before=node).output
        args[name].base = x.root
    type = TensorType.contiguous(result.dtype, (*ones, len(rows), result.shape[-1]), result.device)
    new = graph.add(node.op, args, [type], before=node)
    new.note = f"only {len(rows)} of {math.prod(result.shape[:-1])} rows are used"
    return new.output


def _view(graph: Graph, x: Value, shape: tuple[int, ...], before: Node) -> Value:
    strides = TensorType.contiguous(x.dtype, shape, x.device).strides
    type = TensorType(x.dtype, shape, strides, x.device, x.type.offset)
    view = graph.add(ops.view, ops.view.bind(x, list(shape)), [type], before=before).output
    view.base = x.root
    return view

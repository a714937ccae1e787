"""A call of torch that stand-ins cannot go through becomes one node, which makes the same call."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.private import torch_modes
from eagertrace.ops.registry import Op
from eagertrace.ops.variables.expressions import Expr
from eagertrace.tracing.record.compounds import Compound
from eagertrace.tracing.variables.follower import TorchCall
from eagertrace.tracing.variables.typing import VaryingTypes
from eagertrace.tracing.watch.objects import PLAIN_CLASSES

_OPERAND = object()  # Marks the place of a tensor or of a number that varies.


def whole_call(
    types: VaryingTypes, call: TorchCall, nodes: list[Node], result: Any
) -> Compound | None:
    """None if the call does more than compute new tensors from its arguments."""
    unpacks = isinstance(result, tuple | list)
    results = list(result) if unpacks else [result]
    if not nodes or not all(isinstance(each, Tensor) for each in results):
        return None
    outputs, inner = [types.tape.value(each) for each in results], set(nodes)
    if any(value.root.node not in inner or not value.type.is_dense for value in outputs):
        return None
    if any(value.root.node not in inner for node in nodes for value in node.written):
        return None
    operands: list[Any] = []
    pattern = _without_operands((call.args, tuple(call.kwargs.items())), operands)
    if torch_modes.autocast_is_on() or not all(isinstance(x, Value | Expr) for x in operands):
        return None
    function = call.function

    def kernel(*given: Any) -> Any:
        args, kwargs = _with_operands(pattern, iter(given))
        return function(*args, **dict(kwargs))

    names = [f"operand{n}" for n in range(len(operands))]
    parameters = [
        inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names
    ]
    op = Op(
        kernel,
        name=getattr(function, "__name__", "attribute").strip("_"),
        signature=inspect.Signature(parameters),
        random=any(node.is_random for node in nodes),
        may_raise=True,
        whole=True,
    )
    types.forget(nodes)
    types.read_after(nodes[-1], outputs, has_sizes=True)
    compound = Compound(op, op.bind(*operands), nodes, outputs, unpacks, None, nodes[0].source)
    compound.grad_enabled, compound.is_torchs = types.tape.grad_mode(), True
    return compound


def _without_operands(item: Any, operands: list[Any]) -> Any:
    if type(item) in (tuple, list):
        return type(item)(_without_operands(each, operands) for each in item)
    if type(item) is slice:
        return slice(*_without_operands((item.start, item.stop, item.step), operands))
    if type(item) in PLAIN_CLASSES:
        return item
    operands.append(item)
    return _OPERAND


def _with_operands(item: Any, operands: Iterator[Any]) -> Any:
    if type(item) in (tuple, list):
        return type(item)([_with_operands(each, operands) for each in item])
    if type(item) is slice:
        return slice(*_with_operands((item.start, item.stop, item.step), operands))
    return next(operands) if item is _OPERAND else item

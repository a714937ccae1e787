"""What native code demands of any node, whether it has a formula or a template."""

import collections
from typing import Any

import torch

from eagertrace import ops
from eagertrace.graph.codegen.cpu.matmul import is_large_lone_product
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.loops.primitives import TYPES
from eagertrace.graph.codegen.loops.statements import Access, Unsupported, merged
from eagertrace.graph.codegen.partition import Owners
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.registry import CREATION
from eagertrace.ops.variables.expressions import hint, same


def check_lowerable(node: Node, owners: Owners) -> None:
    """Raise `Unsupported`, with the reason, if the node has to stay with torch."""
    if node.op.foreign:
        raise Unsupported("it is not torch's own")
    if serves_a_draw(node):
        raise Unsupported("it draws numbers")
    if node.is_opaque or node.op.on_sizes:
        raise Unsupported("its sizes vary, and it has no shape rule")
    inputs = [] if node.op.kind is CREATION else node.inputs
    results = [value for value in node.outputs if value.is_used]
    for value in (*inputs, *results):
        is_number_input = value.is_number and value.node is None
        if not is_number_input:
            _check_tensor(node, value, owners.get(value, value))
    if node.written:
        _check_writes(node, inputs, owners)
    if is_large_lone_product(node):
        raise Unsupported("it stands alone, and is so large that torch is as quick")


def _check_tensor(node: Node, value: Value, owner: Value) -> None:
    is_result, dtype = value.node is node, value.dtype
    if is_result and value.is_number:
        raise Unsupported("its result is a Python number")
    if not value.type.has_layout or value.device.type != "cpu":
        raise Unsupported("a tensor is not plain memory on the CPU")
    is_code = dtype in (torch.uint8, torch.int8)
    if not (node.op.on_codes if is_code else dtype in TYPES):
        raise Unsupported(f"a tensor is {dtype}")
    if dtype is torch.float16 and jit.target().isa == "generic":
        raise Unsupported("this processor has no instructions for float16")
    is_piece = node.op is ops.cat and not is_result  # Such as a new cache.
    if 0 in hint(value.shape) and not is_piece and not _stands_for_none(value):
        raise Unsupported("a tensor is empty")
    if owner.base is not None and (is_result or owner.is_written):
        raise Unsupported("a tensor shares memory other than through a plain view")
    if is_result and not value.type.is_dense:
        raise Unsupported("a result has gaps")


def _check_writes(node: Node, inputs: list[Value], owners: Owners) -> None:
    """What torch does with a partial overlap depends on the order in which it goes."""
    by_owner = collections.defaultdict(list)
    for value in inputs:
        by_owner[owners.get(value, value)].append(value)
    for target in node.written:
        others = [value for value in by_owner[owners.get(target, target)] if value is not target]
        if any(_visit(value.type).may_cross(_visit(target.type)) for value in others):
            raise Unsupported("it writes to memory that it also reads elsewhere")
        if not _is_free_of_overlap(target.type):
            raise Unsupported("it writes to a tensor whose elements may overlap")


def serves_a_draw(node: Node) -> bool:
    """Whether it draws numbers, or makes a tensor for a node that does."""
    users = (user for value in node.outputs for user in value.uses)
    return node.is_random or (node.op.kind is CREATION and any(map(serves_a_draw, users)))


def _stands_for_none(value: Value) -> bool:
    """Outside training, batch norm saves empty statistics, which its backward does not look at."""
    nodes = [*value.uses, *filter(None, [value.node])]
    return same(value.shape, (0,)) and all(n.op.name.startswith("native_batch_norm") for n in nodes)


def _visit(type: Any) -> Access:
    return Access(None, type.offset, merged([*zip(type.shape, type.strides)][::-1]))  # type: ignore[arg-type]


def _is_free_of_overlap(type: Any) -> bool:
    reach = 0
    for stride, size in sorted(zip(type.strides, type.shape), key=hint):
        if size > 1 and stride <= reach:
            return False
        reach += stride * (size - 1)
    return True

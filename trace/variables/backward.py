"""Following numbers that vary through a backward pass, whose formulas use the sizes they saved.

The forward ops are run again on stand-ins, which gives autograd the same graph with symbols in it.
"""

from collections.abc import Sequence
from typing import Any

import torch

from eagertrace import ops
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.private import torch_modes
from eagertrace.ops.private.torch_symbols import StandIn, gradients_of, symbol
from eagertrace.ops.registry import leaves, map_leaves
from eagertrace.ops.variables.expressions import expressions_in
from eagertrace.tracing.variables import composites
from eagertrace.tracing.variables.events import Unfollowed
from eagertrace.tracing.variables.shadow import Shadow
from eagertrace.tracing.variables.typing import VaryingTypes


class Backward:
    """One run of autograd's engine, with values in the place of its tensors."""

    def __init__(
        self,
        types: VaryingTypes,
        roots: Sequence[Value],
        seeds: Sequence[Value | None],
        wanted: Sequence[Value],
        keeps_graph: bool,
        creates_graph: bool,
    ) -> None:
        self.types, self.roots, self.seeds, self.wanted = types, roots, seeds, wanted
        self.keeps_graph, self.creates_graph = keeps_graph, creates_graph
        self.nodes = _history(types.tape.nodes, roots)

    def numbers(self) -> list[Any]:
        """All that varies in the ops that it goes through."""
        values = {*self.roots, *(seed for seed in self.seeds if seed is not None)}
        values.update(value for node in self.nodes for value in (*node.inputs, *node.outputs))
        found: list[Any] = [self.types.of(value).numbers for value in values]
        found += [leaves(self.types.args[node]) for node in self.nodes if node in self.types.args]
        return list(expressions_in(found))

    def run(self, shadow: Shadow) -> None:
        stand_ins: dict[Value, Any] = {}
        made_leaves: list[Any] = []

        def stand_in(leaf: Any) -> Any:
            if type(leaf) is not Value:
                return symbol(leaf)
            if leaf not in stand_ins:
                # One that a differentiable op writes counts too, as with batch norm.
                wants = self.types.tape.outside.get(leaf, leaf).requires_grad
                wants = wants and leaf.dtype.is_floating_point | leaf.dtype.is_complex
                stand_ins[leaf] = StandIn.of(self.types.of(leaf), leaf, requires_grad=wants)
                made_leaves.extend([stand_ins[leaf]] * wants)
            return stand_ins[leaf]

        with torch.enable_grad(), torch_modes.without_autocast():
            for node in self.nodes:
                if node.op.overload is None or node.op.foreign:
                    raise Unfollowed(f"its backward goes through {node.op.name}")
                if node not in self.types.followed and any(map(self.types.varies, node.inputs)):
                    raise Unfollowed(f"its backward goes through {node.op.name}")
                shadow.known = node
                args = self.types.args.get(node, node.args)
                _, args, _ = composites.without_passed_numbers(node.op.name, (), args)
                args = map_leaves(stand_in, args)
                result = shadow.run(node.op.run, args)
                stand_ins.update(zip(node.outputs, result if node.unpacks else [result]))
        shadow.known = None
        roots, seeds = tuple(map(stand_in, self.roots)), tuple(map(stand_in, self.seeds))
        wanted = tuple(map(stand_in, self.wanted)) or tuple(made_leaves)
        shadow.run(gradients_of, roots, seeds, wanted, self.keeps_graph, self.creates_graph)


def _history(nodes: Sequence[Node], roots: Sequence[Value]) -> list[Node]:
    """The ops that autograd has noted on the way to these values, in order."""
    needed, memory = set(roots), {value.root for value in roots}
    found = []
    for node in reversed(nodes):
        if node.grad_enabled is False or node.op.needs_autograd or node.op.name == "detach":
            continue
        is_written = any(v.root in memory and v.requires_grad for v in node.written)
        if node.op is not ops.data and (
            is_written or any(v in needed and v.requires_grad for v in node.outputs)
        ):
            found.append(node)
            needed.update(node.inputs)
            memory.update(value.root for value in node.inputs)
    return found[::-1]

"""The signature of a recorded call, by which its graph can be called without the function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.signature import Opaque, Signature, Slot, describe, opaque, parts
from eagertrace.tracing.guards.binding import Unguarded


def signature_of(
    graph: Graph,
    unguarded: Unguarded,
    call: tuple[tuple[Any, ...], dict[str, Any], Any],
    inputs: Sequence[Any],
    outputs: Sequence[Tensor],
) -> Signature:
    """`call` holds the arguments, by position and by keyword, and the result."""
    args, kwargs, result = call
    given = {id(tensor): Slot(position) for position, tensor in enumerate(inputs)}
    returned = {id(x): Slot(len(graph.outputs) + position) for position, x in enumerate(inputs)}
    made = {id(tensor): Slot(position) for position, tensor in enumerate(outputs)}
    stored = Opaque("result")

    def in_arguments(tensor: Tensor) -> Any:
        return given.get(id(tensor)) or (stored if id(tensor) in made else opaque(tensor))

    def in_result(tensor: Tensor) -> Any:
        return made.get(id(tensor)) or returned.get(id(tensor)) or tensor

    numbers = [value.name for value in graph.inputs if value.is_number]
    signature = Signature(
        [value.name for value in graph.inputs],
        {name: describe(x, in_arguments) for name, x in unguarded.by_name(args, kwargs).items()},
        describe(result, in_result),
        lambda: dict(zip(numbers, unguarded.outside_numbers())),
    )
    found = [part for tree in signature.arguments.values() for _, part in parts(tree)]
    reached = {part.position for part in found if isinstance(part, Slot)}
    others = [v.name for n, v in enumerate(graph.inputs) if n not in reached and not v.is_number]
    if any(part is stored for part in found):
        signature.problem = "it stores tensors in its arguments. Return them instead"
    elif others:
        signature.problem = (
            f"{others[0]} is Python state. Use et.capture, and pass it as an argument"
        )
    return signature

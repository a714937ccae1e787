"""The signature of a recorded call, by which its graph can be called without the function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.signature import Signature, Slot, describe, map_parts, opaque, parts
from eagertrace.tracing.guards.binding import Unguarded


class CallTrees:
    """A call's arguments as they were before it, and its result, with the tensors still in them."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._given = args, kwargs
        self._args = tuple(map(describe, args))
        self._kwargs = {name: describe(value) for name, value in kwargs.items()}
        self._result: Any = None
        self._left: list[Any] = []  # What is in the arguments that the result does not hand back.

    def returned(self, result: Any, expression_for: Callable[[Any], Any]) -> None:
        self._result = describe(result, number=expression_for)
        items: Any = dict.values(result) if isinstance(result, dict) else ()
        items = result if isinstance(result, tuple | list) else items
        handed_back = {id(result), *map(id, items)}
        args, kwargs = self._given
        kept = [each for each in (*args, *kwargs.values()) if id(each) not in handed_back]
        self._left = [part for each in kept for _, part in parts(describe(each))]

    def signature(
        self, graph: Graph, unguarded: Unguarded, inputs: Sequence[Any], outputs: Sequence[Tensor]
    ) -> Signature:
        given = {id(tensor): Slot(position) for position, tensor in enumerate(inputs)}
        returned = {id(x): Slot(len(graph.outputs) + position) for position, x in enumerate(inputs)}
        made = {id(tensor): Slot(position) for position, tensor in enumerate(outputs)}

        def in_arguments(part: Any) -> Any:
            return given.get(id(part)) or opaque(part) if isinstance(part, Tensor) else part

        def in_result(part: Any) -> Any:
            return made.get(id(part)) or returned.get(id(part)) or part

        numbers = [value.name for value in graph.inputs if value.is_number]
        arguments = unguarded.by_name(self._args, self._kwargs)
        signature = Signature(
            [value.name for value in graph.inputs],
            {name: map_parts(in_arguments, tree) for name, tree in arguments.items()},
            map_parts(in_result, self._result),
            lambda: dict(zip(numbers, unguarded.outside_numbers())),
        )
        found = [part for tree in signature.arguments.values() for _, part in parts(tree)]
        reached = {part.position for part in found if isinstance(part, Slot)}
        others = [v for n, v in enumerate(graph.inputs) if n not in reached and not v.is_number]
        if any(id(part) in made for part in self._left):
            signature.problem = "it stores tensors in its arguments. Return them instead"
        elif others:
            signature.problem = (
                f"{others[0].name} is Python state. Use et.capture, and pass it as an argument"
            )
        return signature

"""Looking into nested tuples, lists and dicts.

An op's arguments nest only one deep, and have the quicker `leaves` in `registry.py`.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

MAX_DEPTH = 40  # Real data is far shallower. The limit keeps these searches off the stack's end.
SEQUENCES = (tuple, list)
CONTAINERS = (*SEQUENCES, dict)


def items_of(value: Any) -> dict[Any, Any]:
    """What a container holds, by key or by position. Anything else holds nothing."""
    if isinstance(value, dict):
        return dict(value.items())
    return dict(enumerate(value)) if isinstance(value, SEQUENCES) else {}


def flatten(value: Any, containers: tuple[type, ...] = CONTAINERS) -> Iterator[Any]:
    """All in a value that is no container, in order. One that holds itself is entered once."""

    def visit(container: Any, around: tuple[int, ...]) -> Iterator[Any]:
        for item in dict.values(container) if isinstance(container, dict) else container:
            if not isinstance(item, containers):
                yield item
            elif id(item) not in around and len(around) < MAX_DEPTH:
                yield from visit(item, (*around, id(item)))

    return visit([value], ())


def tensors_in(value: Any, containers: tuple[type, ...] = CONTAINERS) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [item for item in flatten(value, containers) if isinstance(item, Tensor)]

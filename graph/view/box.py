"""A box of a picture: one op, or the boxes inside it."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from eagertrace.graph.ir.nodes import Node


class BoxKind(enum.Enum):
    OP = "op"
    MODULE = "module"
    REPEAT = "repeat"
    RUN = "run"


@dataclass(eq=False)
class Box:
    kind: BoxKind
    nodes: list[Node]  # In a repeat, those of every turn; `children` has only the first turn's.
    name: str = ""  # Of its module, within the box around it.
    path: str = ""
    children: list[Box] = field(default_factory=list)
    count: int = 1
    is_open: bool = False

    @property
    def first_turn(self) -> list[Node]:
        return self.nodes[: len(self.nodes) // self.count]

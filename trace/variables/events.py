"""What the recorder saw of one op, and what following it has found out."""

from dataclasses import dataclass
from typing import Any

from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.registry import Args, Op, leaves


class Unfollowed(Exception):
    """Torch went another way with sizes that vary, or could not take them at all."""


@dataclass(eq=False, slots=True)
class Event:
    op: Op  # For the ATen overload that was dispatched.
    args: Args  # With values in the place of tensors.
    node: Node | None  # None if it gave a number, which is checked.
    result: Any = None  # That number.

    @property
    def values(self) -> list[Value]:
        return [leaf for leaf in leaves(self.args) if type(leaf) is Value]

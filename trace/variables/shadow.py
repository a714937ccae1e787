"""Making a call of torch again, on stand-ins, to see what its ops do with numbers that vary.

The real call has already run. Each op of the second has to be the one that the real call dispatched
next, with the same arguments at that call's values. Else nothing is learnt from it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.fallback import fallback_op
from eagertrace.ops.private import torch_ops
from eagertrace.ops.private.torch_symbols import StandIn, number_of, symbol
from eagertrace.ops.registry import Args, Op, leaves, map_leaves
from eagertrace.tracing.variables.events import Event, Unfollowed
from eagertrace.tracing.variables.typing import VaryingTypes, with_numbers

aten = torch.ops.aten


def _undetached(value: Any) -> Any:
    """Autograd detaches what it saves."""
    while value is not None and value.node is not None and value.node.op.name == "detach":
        value = value.node.inputs[0]
    return value


class Shadow(torch_ops.DispatchMode):
    """Gives each op the stand-ins for what the real one gave."""

    def __init__(
        self, types: VaryingTypes, events: Sequence[Event], *, skips: bool = False
    ) -> None:
        super().__init__()
        self.types = types
        self.pending = list(reversed(events))
        self.known: Node | None = None  # A node that is being run again, and is typed already.
        self.passed_numbers: Args = {}  # Expressions for parameters that were given their values.
        self._skips = skips  # The real call has had ops of its own between those of this one.
        self.passed_over: Callable[[Event], None] = lambda event: None

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        torch_ops.push_mode(self)
        try:
            return function(*args, **kwargs)
        except Exception as error:  # Most of torch's C++ that knows no symbols says so.
            raise Unfollowed(str(error).partition("\n")[0]) from None
        finally:
            torch_ops.remove_mode(self)

    def finish(self) -> None:
        """What the real call did beyond this has to be autograd's own."""
        while self.pending:
            self._pass_over()

    def __torch_dispatch__(
        self, overload: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch_ops.is_composite(overload):
            return torch_ops.run_composite(self, overload, args, kwargs)
        if overload is aten.lift_fresh.default:
            return args[0]
        if overload is aten.detach.default and self._is_autograds_detach():
            return StandIn.of(args[0].layout_type, args[0].value)
        op = fallback_op(overload)
        shown = map_leaves(number_of, op.bind(*args, **kwargs))
        if self.known is not None:
            return self._again(op, shown)
        shown |= {name: number for name, number in self.passed_numbers.items() if name in shown}
        event, symbolic = self._next_event(op, shown)
        self.types.follow(event, symbolic)
        return self._results(event, shown)

    def _is_autograds_detach(self) -> bool:
        is_next = bool(self.pending) and self.pending[-1].op.overload is aten.detach.default
        return self._skips or not is_next

    def _again(self, op: Op, shown: Args) -> Any:
        assert self.known is not None
        if op is self.known.op:
            return self._results(Event(op, self.known.args, self.known), shown)
        if op.overload is aten.clone.default:  # Autograd keeps what an op is about to write over.
            return StandIn.of(shown["input"].layout_type)
        raise Unfollowed(f"autograd calls {op.name}")

    def _next_event(self, op: Op, shown: Args) -> tuple[Event, Args]:
        while self.pending:
            event = self.pending[-1]
            if event.op is op and self._has_operands(event, shown):
                self.pending.pop()
                return event, {key: self._merged(x, shown[key]) for key, x in event.args.items()}
            self._pass_over()
        raise Unfollowed(f"it goes on to {op.name}")

    def _pass_over(self) -> None:
        event = self.pending.pop()
        if event.op.overload in (aten.detach.default, aten.clone.default):  # To save a tensor.
            self.types.follow(event, event.args)
        elif self._skips:
            self.passed_over(event)
        else:
            raise Unfollowed(f"it leaves out {event.op.name}")

    def _has_operands(self, event: Event, shown: Args) -> bool:
        tensors = [leaf for leaf in leaves(shown) if isinstance(leaf, Tensor)]
        return len(tensors) == len(event.values) and all(
            map(self._stands_for, tensors, event.values)
        )

    def _stands_for(self, tensor: Tensor, value: Value) -> bool:
        if type(tensor) is not StandIn:  # Torch has made it from a list or a number.
            return tuple(tensor.shape) == value.shape and not self.types.varies(value)
        if tensor.value is None:
            return tensor.layout_type.shape == self.types.of(value).shape
        return _undetached(tensor.value) is _undetached(value)

    def _merged(self, seen: Any, shown: Any) -> Any:
        if shown is None and seen == [0]:  # Autograd notes a missing bias's sizes in either way.
            return seen
        items = seen if isinstance(seen, list | tuple) else [seen]
        has_values = any(type(item) is Value for item in items)
        return (
            seen if has_values or isinstance(seen, torch.Generator) else with_numbers(seen, shown)
        )

    def _results(self, event: Event, shown: Args) -> Any:
        node, op = event.node, event.op
        if node is None:
            return event.result
        if op.writes and node.op is not op:  # It changes a tensor's shape in place.
            tensor, twin = shown["input"], self._stand_in(node.output)
            tensor.data, tensor.layout_type, tensor.value = twin, twin.layout_type, node.output
            return tensor
        if not node.outputs:
            names = op.writes if isinstance(op.writes, tuple) else ()
            written = tuple(shown[name] for name in names)
            count = len(torch_ops.schema_of(op.overload).returns)
            return None if not count else written[0] if count == 1 else written
        results = [self._stand_in(value) for value in node.outputs]
        if not node.unpacks:
            return event.result if results[0] is None else results[0]
        return results if len(torch_ops.schema_of(op.overload).returns) == 1 else tuple(results)

    def _stand_in(self, value: Value) -> Any:
        if value in self.types.tape.sizes:
            return symbol(self.types.size(value))
        type = self.types.of(value)
        return StandIn.of(type, value) if type.has_layout else None

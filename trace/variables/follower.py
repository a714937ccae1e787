"""Follows numbers that vary into each call of torch, and the sizes of its results back out."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.types import TensorType
from eagertrace.ops.containers import tensors_in
from eagertrace.ops.fallback import shape_rule_of
from eagertrace.ops.private.torch_symbols import StandIn, number_of, symbol
from eagertrace.ops.shapes.elements import pointwise
from eagertrace.ops.variables.expressions import Expr, hint, varies
from eagertrace.ops.variables.scope import Asker
from eagertrace.tracing.record.python_data import Arrays
from eagertrace.tracing.record.tape import Tape
from eagertrace.tracing.variables import composites
from eagertrace.tracing.variables.backward import Backward
from eagertrace.tracing.variables.events import Event, Unfollowed
from eagertrace.tracing.variables.shadow import Shadow
from eagertrace.tracing.variables.typing import VaryingTypes
from eagertrace.tracing.watch.listener import RAISED
from eagertrace.tracing.watch.objects import COLLECTION, DICT, contents, kind_of
from eagertrace.tracing.watch.variables import Variables

SIZES: dict[str, Callable[..., Any]] = {
    "shape": lambda shape: shape,
    "size": lambda shape, dim=None: shape if dim is None else shape[dim],
    "numel": math.prod,
    "nelement": math.prod,
}
_COPIES = ("detach", "alias", "clone", "_to_copy")


@dataclass
class TorchCall:
    """A call of torch that is running. Its arguments hold values and expressions."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    gradients: dict[Value, bool] = field(default_factory=dict)  # Which operands require one.
    numbers: list[Expr] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    backward: Backward | None = None
    has_other_containers: bool = False  # Than lists and tuples. Stand-ins cannot be put in those.
    is_lost: bool = False  # Python has run inside it, and has seen tensors before they were typed.
    # A mode, such as that of a default device, makes the call again. This is what that has given.
    relayed: list[Any] | None = None

    def is_relayed_by(self, inner: TorchCall) -> bool:
        is_untouched = self.relayed is None and self.backward is None and not self.events
        is_same = [*map(id, self.numbers)] == [*map(id, inner.numbers)]
        return is_untouched and is_same and self.gradients == inner.gradients


class FinishedCall(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Value]
    nodes: list[Node]


class Follower:
    def __init__(self, tape: Tape, variables: Variables, arrays: Arrays) -> None:
        self.arrays = arrays
        self.tape, self.variables, self.scope = tape, variables, variables.scope
        self.types = VaryingTypes(tape, variables)
        self.running: TorchCall | None = None
        self.on_finish: Callable[[FinishedCall], None] | None = None
        self._remembered: dict[Hashable, Any] = {}
        tape.on_resize = self._resized

    def _resized(self, value: Value, type: TensorType) -> None:
        """A replay gives a tensor from outside one fixed shape. This is its type in the graph."""
        self.lose(self.running)
        self.types.pin(value)
        self.types.types[value] = type

    def start(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TorchCall:
        outer, call = self.running, TorchCall(function, (), {})
        is_index = getattr(function, "__name__", "") in ("__getitem__", "__setitem__")
        if is_index and self.tape.is_for_replay:
            args = args[0], self._with_index_tensor(*args[:2]), *args[2:]
        call.args = self._abstract(args, call)
        call.kwargs = {key: self._abstract(value, call) for key, value in kwargs.items()}
        if outer is not None and outer.is_relayed_by(call):
            outer.relayed = []
        else:
            self.lose(outer)
        self.running = call
        if getattr(function, "__name__", "") == "run_backward":
            call.backward = self._backward(*call.args[1:], **call.kwargs)
        return call

    def _with_index_tensor(self, tensor: Tensor, key: Any) -> Any:
        """A list of integers that vary is an input of the graph, as an array of them is."""
        parts = key if type(key) is tuple else (key,)
        lists = [part for part in parts if isinstance(part, (list, tuple, range))]
        if len(lists) != 1 or not tensor.is_cpu or {*map(type, lists[0])} != {int}:
            return key
        number = self.variables.tracked.expression(lists[0])
        if not isinstance(number, Expr) or number.stage:
            return key
        index = self.arrays.expect_index(number)
        parts = tuple(index if part is lists[0] else part for part in parts)
        return parts if type(key) is tuple else index

    def _backward(
        self, roots: Any, seeds: Any, keeps: bool, creates: bool, *rest: Any, **named: Any
    ) -> Backward:
        wanted = rest[0] if rest else named.get("inputs", ())
        return Backward(self.types, roots, seeds, wanted, keeps, creates)

    def _abstract(self, item: Any, call: TorchCall) -> Any:
        if isinstance(item, Tensor):
            value = self.tape.value(item)
            call.gradients[value] = item.requires_grad
            return value
        if type(item) is Value:
            call.gradients[item] = False
            return item
        if isinstance(item, (list, tuple)):
            cls = list if isinstance(item, list) else tuple
            return cls(self._abstract(each, call) for each in contents(item))
        if kind_of(type(item)) in (COLLECTION, DICT):
            self._abstract(contents(item), call)
            call.has_other_containers = True
        if type(item) is slice:
            return slice(*self._abstract((item.start, item.stop, item.step), call))
        number = self.variables.tracked.decisive(item)
        if not isinstance(number, Expr):
            return item
        if type(item) is np.ndarray:
            value = self.arrays.expect(item, number)
            call.gradients[value] = False
            return value
        if type(item) not in (int, float):
            if not isinstance(item, np.float64 | np.integer):
                return self.scope.pin(number)
            number = self.scope.calculate(float if isinstance(item, float) else int, number)
        call.numbers.append(number)
        return number

    def saw(self, event: Event) -> None:
        """An op has been put on the tape."""
        if self.running is not None and not self.running.is_lost:
            self.running.events.append(event)
        else:
            self.without_its_caller(event)

    def without_its_caller(self, event: Event) -> None:
        """The C code that chose this op is unknown. It may have looked at any size."""
        is_elementwise = shape_rule_of(event.op) is pointwise or event.op.name in _COPIES
        if not is_elementwise:
            self.types.pin(*event.values)
        with self.scope.asked_by(Asker.TORCH):
            self.types.follow(event, event.args)

    def lose(self, call: TorchCall | None) -> None:
        """Hold all that goes into a call to its present value, so its ops stay as they are."""
        if call is not None and not call.is_lost:
            call.is_lost = True
            self.types.pin(*call.gradients, *call.numbers)
            self.types.pin(*(call.backward.numbers() if call.backward else ()))
            for event in call.events:
                if event.node not in self.types.followed:
                    self.types.pin(*event.values)
                    self.types.follow(event, event.args)

    def size_of(
        self, name: str, tensor: Tensor, *args: Any, **kwargs: Any
    ) -> Callable[[Any], None] | None:
        """What to do with the result of `size()` and the like, which need no second call."""
        shape = self.types.of(self.tape.value(tensor)).shape
        self.variables.tracked.pin((*args, *kwargs.values()))
        if not varies(shape):
            return None
        return lambda result: self._give(result, SIZES[name](shape, *args, **kwargs))

    def _give(self, result: Any, numbers: Any) -> None:
        """Have the user's code get tracked numbers in the place of a result."""
        tracked = self.variables.tracked
        if result is RAISED or not varies(numbers):
            return
        if hint(numbers) != (tuple(result) if isinstance(numbers, tuple) else result):
            raise Unfollowed(f"it gives {result!r} and not {hint(numbers)!r}")
        if isinstance(numbers, tuple):
            tracked.replacement = type(result)(map(tracked.track, result, numbers))
        else:
            tracked.replace_result(result, numbers)

    def end(self, call: TorchCall, outer: TorchCall | None, result: Any) -> bool:
        """False if stand-ins could not go through it. It then has to be lost or made whole."""
        self.running = outer
        self.arrays.check_index()
        if self.on_finish is not None:
            results = [self.tape.value(tensor) for tensor in tensors_in(result)]
            nodes = [event.node for event in call.events if event.node is not None]
            self.on_finish(FinishedCall(call.function, call.args, call.kwargs, results, nodes))
        if outer is not None and outer.relayed is not None:
            outer.relayed.append(result)
        if call.relayed is not None:
            if call.events or result is RAISED or not any(x is result for x in call.relayed):
                self.lose(call)
            return True
        is_foreign = any(event.op.foreign for event in call.events)
        if call.is_lost or call.has_other_containers or result is RAISED or is_foreign:
            self.lose(call)
            return True
        if not self._depends(call):
            for event in call.events:
                self.types.follow(event, event.args)
            return True
        try:
            with self.scope.asked_by(Asker.TORCH):
                self._give(result, self._follow(call))
        except Unfollowed as reason:
            name = getattr(call.function, "__name__", "a call")
            self.tape.graph.log.append(f"sizes could not be followed through {name}: {reason}")
            return False
        return True

    def _depends(self, call: TorchCall) -> bool:
        if call.backward is not None:
            return bool(call.backward.numbers())
        if call.numbers or any(map(self.types.varies, call.gradients)):
            return True
        return len(call.events) > 1 and any(map(self.types.may_differ, call.events))

    def _follow(self, call: TorchCall) -> Any:
        """Make the call again on stand-ins, unless one just like it has been. Gives its numbers."""
        if call.backward is not None:
            shadow = Shadow(self.types, call.events, skips=True)
            shadow.passed_over = self.without_its_caller
            call.backward.run(shadow)
            return shadow.finish()
        key = self._key(call)
        if key in self._remembered:
            return self._recall(call, *self._remembered[key])
        # Stand-ins are leaves, which autograd would not let an op write to.
        written = {v.root for event in call.events if event.node for v in event.node.written}
        wanting = {v for v, wants in call.gradients.items() if wants and v.root not in written}
        stand_ins = {
            value: StandIn.of(self.types.of(value), value, requires_grad=value in wanting)
            for value in call.gradients
        }
        shadow = Shadow(self.types, call.events)
        args, kwargs, shadow.passed_numbers = composites.without_passed_numbers(
            getattr(call.function, "__name__", ""), call.args, call.kwargs
        )
        args = _shown(args, stand_ins)
        kwargs = {name: _shown(item, stand_ins) for name, item in kwargs.items()}
        numbers = _numbers_in(shadow.run(composites.with_symbols(call.function), *args, **kwargs))
        shadow.finish()
        if key is not None and not any(event.node in self.types.opaque for event in call.events):
            nodes = [event.node for event in call.events if event.node is not None]
            found = [(self.types.args.get(n), [*map(self.types.of, n.outputs)]) for n in nodes]
            self._remembered[key] = found, numbers
        return numbers

    def _recall(self, call: TorchCall, found: list[Any], numbers: Any) -> Any:
        nodes = [event.node for event in call.events if event.node is not None]
        for node, (args, types) in zip(nodes, found):
            self.types.followed.add(node)
            self.types.types.update(zip(node.outputs, types))
            if args is not None:
                self.types.args[node] = {
                    k: x if varies(x) else node.args[k] for k, x in args.items()
                }
        return numbers

    def _key(self, call: TorchCall) -> Hashable:
        """Equal for calls that torch cannot tell apart, or None."""
        order = {value: position for position, value in enumerate(call.gradients)}

        def frozen(item: Any) -> object:
            if type(item) is Value:
                return order[item], self.types.of(item), call.gradients[item]
            if type(item) is slice:
                return slice, frozen((item.start, item.stop, item.step))
            if type(item) in (tuple, list):
                return type(item), *map(frozen, item)
            if isinstance(item, Expr):
                return id(item)
            if type(item) not in _HASHED:
                raise TypeError
            return type(item), repr(item)

        try:
            arguments = frozen(call.args), frozen([*call.kwargs.items()])
        except TypeError:
            return None
        results = tuple((event.op, repr(event.result)) for event in call.events)
        return call.function, arguments, results, torch.is_grad_enabled()


_HASHED = (
    int,
    float,
    bool,
    str,
    type(None),
    type(...),
    torch.dtype,
    torch.device,
    torch.memory_format,
)


def _shown(item: Any, stand_ins: dict[Value, Any]) -> Any:
    if type(item) in (tuple, list):
        return type(item)(_shown(each, stand_ins) for each in item)
    if type(item) is slice:
        return slice(*_shown((item.start, item.stop, item.step), stand_ins))
    return stand_ins[item] if type(item) is Value else symbol(item)


def _numbers_in(result: Any) -> Any:
    """The expression, or the tuple of them, that a call has given. Tensors are typed already."""
    if type(result) in (tuple, torch.Size) and not any(isinstance(x, Tensor) for x in result):
        return tuple(map(number_of, result))
    number = number_of(result)
    return number if isinstance(number, Expr) else None

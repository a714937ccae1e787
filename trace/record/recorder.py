"""Seeing a call's tensor ops, below autograd, while the call really runs."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Collection
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eagertrace import ops
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Value
from eagertrace.ops import autocast, symbolic
from eagertrace.ops.fallback import fallback_op
from eagertrace.ops.private import torch_autograd, torch_catalog, torch_modes, torch_ops
from eagertrace.ops.registry import Args, Op, leaves
from eagertrace.ops.settings import SharedSetting, recover
from eagertrace.ops.variables.expressions import Expr, Variable
from eagertrace.tracing.record import second_formulas
from eagertrace.tracing.record.autocast import AutocastReach, has_effect
from eagertrace.tracing.record.bypass import Bypass
from eagertrace.tracing.record.casts import CastFinder
from eagertrace.tracing.record.compounds import Compounds
from eagertrace.tracing.record.history import History
from eagertrace.tracing.record.ignored import IGNORED, ignored
from eagertrace.tracing.record.intercepts import Intercepts
from eagertrace.tracing.record.long_loops import LongLoops
from eagertrace.tracing.record.modules import Modules
from eagertrace.tracing.record.python_data import Arrays
from eagertrace.tracing.record.restored_settings import check_settings
from eagertrace.tracing.record.signatures import CallTrees
from eagertrace.tracing.record.tape import Tape, Unrecordable, refuse
from eagertrace.tracing.record.uninitialised import UninitialisedTensors
from eagertrace.tracing.sources import user_line
from eagertrace.tracing.variables.events import Event
from eagertrace.tracing.variables.follower import SIZES, Follower, TorchCall
from eagertrace.tracing.variables.whole_calls import whole_call
from eagertrace.tracing.watch.lessons import Lessons
from eagertrace.tracing.watch.listener import BUG, RAISED, After, Call, Obstacle
from eagertrace.tracing.watch.watch import Watch

aten = torch.ops.aten
# A function under torch.compile has to run as it is written, for its ops to be recorded.
_STANCE = SharedSetting(torch_modes.compiler_stance, torch_modes.set_compiler_stance)

_CONVERTERS = ("tensor", "as_tensor", "new_tensor", "from_numpy")
# The attributes of a tensor that depend on its sizes.
_SHAPED_ATTRIBUTES = {
    name: operator.attrgetter(name)
    for name in ("shape", "nbytes", "T", "mT", "H", "mH", "real", "imag")
}


class Recorder(torch_ops.DispatchMode):
    """Puts each op on the tape. As the watcher's listener it also learns what bypasses dispatch."""

    supports_higher_order_operators = True  # They are refused, which is better than an error.

    def __init__(
        self, graph: Graph, call: tuple[Any, Any, Any], lessons: Lessons, *, guards: bool
    ) -> None:
        super().__init__()
        self.tape = Tape(graph)
        self.arguments = call[1:]
        self.history = History(self.tape)
        self.modules = Modules(self.tape)
        self.uninitialised = UninitialisedTensors(self.tape)
        self.bypass = Bypass(self.tape, self.history, self.uninitialised, self.then)
        self.casts = CastFinder(self.tape, self.history)
        self.reach = AutocastReach()
        self.second_formulas = second_formulas.SecondFormulas(self)
        self.tape.is_for_replay = guards
        self.serves_later_calls = guards  # A graph that is only captured does not.
        self.readings: dict[Variable, Value] = {}  # Numbers that Python has taken out of tensors.
        self.paused = 0
        self.inference: set[bool] = set()  # Whether the ops ran in inference mode.
        self.on_step_aside: Callable[[], None] = lambda: None  # The rest of the call is Python.
        self.long_loops: LongLoops | None = None  # If parts can take such a loop's place.
        self._reads_data = False
        self._running = 0  # Ops, one inside the other.
        self._backward = torch_autograd.backward_number()
        self._default_dtype = torch.get_default_dtype()
        self.ignored: Collection[CodeType] = IGNORED
        self.intercepts = Intercepts(self).by_code()
        self.watch: Watch = Watch(*call, self, lessons, guards=guards)
        self.trees: CallTrees = self.watch.attempt(CallTrees, *self.arguments)
        self.variables = self.watch.notes.variables
        self.compounds = Compounds(self.tape, self.variables.tracked)
        self.arrays = Arrays(self.tape, self.variables)
        self.follower = Follower(self.tape, self.variables, self.arrays)

    def run(self) -> Any:
        """Make the call."""
        is_multithreaded = torch.autograd.is_multithreading_enabled()
        try:
            try:
                self._install()
                return self.watch.run()
            finally:
                self._remove(is_multithreaded)
        except BaseException:  # Ctrl-C may have cut the removal short.
            recover(_STANCE.lock)
            self._remove(is_multithreaded)
            raise

    def _install(self) -> None:
        if "torch._dynamo" in sys.modules:
            _STANCE.hold(self, torch_modes.eager_stance())
        symbolic.slot.recorder = self
        # A backward on a GPU would run hooks in another thread, which nothing watches.
        torch.autograd.set_multithreading_enabled(False)
        torch_ops.push_mode(self)

    def _remove(self, is_multithreaded: bool) -> None:
        torch_ops.remove_mode(self)
        self.second_formulas.remove()
        torch.autograd.set_multithreading_enabled(is_multithreaded)
        symbolic.slot.recorder = None
        _STANCE.release(self)

    def step_aside(self) -> bool:
        """Parts of torch go another way under any mode, so a refused call goes on without this."""
        if self._running or torch_autograd.backward_number() != self._backward:
            return False  # Torch would put the mode back.
        if torch_ops.remove_mode(self):
            symbolic.slot.recorder = None
            self.on_step_aside()
        return True

    def close(self) -> None:
        """Let go of the call's arguments now. Its parts are in cycles, which could wait long."""
        for part in (self.watch, self.follower, self):
            vars(part).clear()

    def attempt(self, work: Callable[..., Any], *args: Any) -> Any:
        """Do a piece of recording. Whatever goes wrong in it, the call itself must go on."""
        if self.paused or self.watch.obstacle is not None:
            return None
        self.paused += 1  # The recorder's own ops are not the call's.
        try:
            return work(*args)
        except Unrecordable as refusal:
            self.watch.refuse(Obstacle(*refusal.args))
        except Exception as error:
            self.watch.refuse(Obstacle(f"recording it failed with {error!r}", BUG))
        finally:
            self.paused -= 1
        return None

    def then(self, work: Callable[..., Any], *args: Any) -> After:
        """What to do with the result of a call that is about to start, unless it raises."""
        return lambda result: None if result is RAISED else self.attempt(work, *args, result)

    # Dispatch

    @ignored
    def __torch_dispatch__(
        self, overload: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self._running += 1
        try:
            return self.watch.unwatched(self._dispatch, overload, args, kwargs or {})
        finally:
            self._running -= 1

    def _dispatch(self, overload: Any, args: Any, kwargs: Any) -> Any:
        if not torch_ops.is_operator(overload):
            self.attempt(refuse, f"it calls {overload}", "Higher-order ops are not replayed.")
            return overload(*args, **kwargs)
        if overload.namespace == "profiler":
            return overload(*args, **kwargs)
        reached = self.reach.into(overload)
        if torch_ops.is_composite(overload):
            with self.reach.inside(reached):
                return torch_ops.run_composite(self, overload, args, kwargs)
        op = fallback_op(overload)
        noted = self.attempt(self.before_op, op, args, kwargs)
        has_casts = reached and self.attempt(has_effect, op, args, kwargs, reached)
        try:
            with torch_ops.heeding_lazy_flags():
                result = _run(op, args, kwargs, reached)
        except Exception as error:
            reason = f"it carries on after {op.name} has raised {type(error).__name__}"
            self.attempt(refuse, reason, "A graph holds only ops that succeed.", None, True)
            raise
        if noted is not None:
            self.attempt(self.after_op, op, *noted, result, reached if has_casts else ())
        return result

    def before_op(self, op: Op, args: Any, kwargs: Any) -> tuple[Args, Args]:
        if torch.get_default_dtype() is not self._default_dtype:
            raise Unrecordable(
                "it changes the default dtype", "Change it outside the traced function."
            )
        self.tape.source = user_line(self.watch.frame)
        self.inference.add(torch.is_inference_mode_enabled())
        given = op.bind(*args, **kwargs)
        if self.serves_later_calls:
            check_settings(self.watch.notes.settings, op, given)
        if op.overload is aten.lift_fresh.default and self.tape.find(args[0]) is None:
            return given, {}
        for leaf in leaves(given):
            if isinstance(leaf, Tensor):
                self.bypass.consumed.update((id(leaf), id(self.casts.before_use(leaf))))
                self.history.before_use(leaf)
                self.uninitialised.before_use(op, value := self.tape.value(leaf))
                self.arrays.before_use(value)
        return given, self.tape.values(given)

    def after_op(self, op: Op, given: Args, args: Args, result: Any, state: autocast.State) -> None:
        if op.overload is aten.lift_fresh.default:
            if not args:
                self.arrays.record(result, is_copied=self.bypass.copies_data)
        elif _gives_number(op) and len(args) == 1:
            if not self.bypass.only_validates:
                self.tape.check(args["input"], result)
                if self.long_loops is not None:
                    self.long_loops.value_is_read()
            self._follow(Event(op, args, None, result))
        else:
            node = self.tape.call(op, given, args, result)
            if self._reads_data and op.overload is aten.detach.default:
                node.become(ops.data, node.args)
            self._reads_data = False
            self.history.after_op(node)
            self.uninitialised.after_op(node, result)
            if state:
                node.become(autocast.under_autocast(node.op, state), node.args)
                self.follower.lose(self.follower.running)
            is_number = isinstance(result, (int, float, complex))
            self._follow(Event(op, node.args, node, result if is_number else None))

    def _follow(self, event: Event) -> None:
        if self.variables.is_active:
            self.follower.saw(event)

    # What the watcher tells

    def made(self, tensor: Tensor) -> bool:
        value = self.tape.find(tensor)
        return (
            value is not None and value.node is not None and id(tensor) not in self.history.rebound
        )

    def converts_array(self, tensor: Tensor) -> None:
        self.arrays.followed = tensor

    def snapshot(self, tensor: Tensor) -> Tensor:
        copy = self.attempt(self.tape.snapshot, tensor)
        return tensor if copy is None else copy

    def torch_call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> After | None:
        if cls := torch_catalog.applied_function(function):
            return self.attempt(self._function_starts, cls, args, kwargs)
        waiting = Call(function, args, kwargs)
        waiting.after = self.attempt(self._before_call, function, args, kwargs)
        if self.variables.is_active and (after := self.attempt(self._call_starts, waiting)):
            waiting.then(after)
        return self.reach.calls(getattr(function, "__name__", ""), waiting.after)

    def _before_call(self, function: Any, args: tuple[Any, ...], kwargs: Args) -> After | None:
        name = getattr(function, "__name__", "").partition(".")[0]  # Without an overload's.
        if name != "run_backward":
            return self.bypass.before_call(name, args, kwargs)
        self.uninitialised.is_asked_for = self.bypass.copies_data = False
        nodes = self.history.before_backward(self.watch, *args[1:], **kwargs)
        return self.second_formulas.follow(nodes if self.serves_later_calls else (), args[4])

    def _call_starts(self, call: Call) -> After | None:
        name, tracked = getattr(call.function, "__name__", ""), self.variables.tracked
        if name in SIZES and call.args and isinstance(call.args[0], Tensor):
            return self.follower.size_of(name, *call.args, **call.kwargs)
        data = _converted_data(name, call.args)
        if name in _CONVERTERS and not isinstance(data, Tensor):
            number = tracked.expression(data)
            if isinstance(number, Expr) and type(data) is np.ndarray:
                self.arrays.expect(data, number)
                return None
            if isinstance(number, Expr):
                self.arrays.data = number
                return lambda _: setattr(self.arrays, "data", None)
        outer, start = self.follower.running, len(self.tape.nodes)
        running = self.follower.start(call.function, call.args, call.kwargs)
        return lambda result: self.attempt(self._call_ends, running, outer, start, result)

    def _call_ends(self, call: TorchCall, outer: TorchCall | None, start: int, result: Any) -> None:
        was_on = torch_ops.remove_mode(self)
        try:
            is_followed = self.follower.end(call, outer, result)
        finally:
            if was_on:
                torch_ops.push_mode(self)
        if not is_followed:
            nodes = self.tape.nodes[start:]
            if compound := whole_call(self.follower.types, call, nodes, result):
                self.compounds.add(start, compound)
            else:
                self.follower.lose(call)

    def lose_track(self) -> None:
        for variable in self.variables.scope.variables:
            if type(variable.hint) is int:
                self.variables.scope.pin(variable)

    def read_number(self, tensor: Tensor, *, is_list: bool) -> Any:
        return self.attempt(self._read_number, tensor, is_list)

    def _read_number(self, tensor: Tensor, is_list: bool) -> Variable:
        copy, variables = self.tape.value(tensor), self.variables
        assert copy.node is not None
        if not is_list:
            self.follower.types.pin(copy)
        origin = f"{copy.node.inputs[0].name or 'input'}.{'tolist' if is_list else 'item'}()"
        value = tensor.tolist() if is_list else tensor.item()
        variable = variables.scope.variable(value, origin, is_late=True)
        self.readings[variable] = copy
        if not (tensor.is_floating_point() or variables.lessons.values_vary):
            variables.tracked.reluctant.add(variable)
        return variable

    def tensor_attribute(
        self, tensor: Tensor, name: str, *, store: bool, value: Any = None
    ) -> After | None:
        self._reads_data = name == "data" and not store and not self.paused
        self.attempt(self.bypass.before_attribute, tensor, name, store, value)
        if store or not self.variables.is_active or name not in _SHAPED_ATTRIBUTES:
            return None
        if name in SIZES:
            return self.attempt(self.follower.size_of, name, tensor)
        return self.attempt(self._call_starts, Call(_SHAPED_ATTRIBUTES[name], (tensor,), {}))

    def _function_starts(self, cls: type, args: tuple[Any, ...], kwargs: Args) -> After:
        self.compounds.enter(self.watch.changed_reads)
        return lambda result: self.attempt(
            self.compounds.leave_function, self.watch.changed_reads, cls, args, kwargs, result
        )

    # What ops tell

    @ignored
    def enter(self) -> None:
        self.compounds.enter(self.watch.changed_reads)

    @ignored
    def leave(
        self, op: Op, args: tuple[Any, ...], kwargs: Args, name: str | None, result: Any
    ) -> None:
        self.attempt(
            self.compounds.leave_op, self.watch.changed_reads, op, args, kwargs, name, result
        )


def _converted_data(name: str, args: tuple[Any, ...]) -> Any:
    position = 1 if name == "new_tensor" else 0  # That is a method.
    return args[position] if position < len(args) else None


@functools.cache
def _gives_number(op: Op) -> bool:
    return torch.Tag.data_dependent_output in op.overload.tags


def _run(op: Op, args: Any, kwargs: Any, state: autocast.State) -> Any:
    if state:
        with autocast.switched_on(state):
            return _run(op, args, kwargs, ())
    if op.writes and not torch_ops.schema_of(op.overload).returns:
        with torch_ops.counting_versions():
            return op.overload(*args, **kwargs)
    return op.overload(*args, **kwargs)

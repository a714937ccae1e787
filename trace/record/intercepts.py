"""The Python functions of torch that are not recorded op by op, or that the recorder must know of.

The watcher tells when the frame of one starts. What is returned to it is run when the frame ends.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from types import CodeType, FrameType
from typing import Any, Protocol

import torch

from eagertrace import ops
from eagertrace.graph.runtime.fetching import Session
from eagertrace.graph.runtime.undo import Journal
from eagertrace.ops import autocast
from eagertrace.ops.collectives import collectives
from eagertrace.ops.fallback import fallback_op
from eagertrace.ops.private import torch_catalog, torch_ops
from eagertrace.ops.registry import Args, Op, leaves, map_leaves
from eagertrace.tracing.record import optimizers
from eagertrace.tracing.record.history import History
from eagertrace.tracing.record.modules import Modules
from eagertrace.tracing.record.sparse import SPARSE_ADAM
from eagertrace.tracing.record.tape import Tape, refuse
from eagertrace.tracing.watch.listener import RAISED, After
from eagertrace.tracing.watch.variables import Variables
from eagertrace.tracing.watch.watch import Watch

_INFERENCE_BLOCK = (torch.inference_mode.__enter__.__code__, torch.inference_mode.__exit__.__code__)
_GRAPH_CALLS = (Session.call.__code__, Session.run.__code__)  # The first one makes a plan.
# What a graph that is run inside the call does to be able to undo itself. So will the new graph.
_JOURNAL_CALLS = [f.__code__ for f in (Journal.keep, Journal.keep_stream, Journal.note_draw)]


class InterceptingRecorder(Protocol):
    """The recorder, as far as it is used here."""

    tape: Tape
    history: History
    modules: Modules
    variables: Variables
    watch: Watch
    paused: int

    def attempt(self, work: Callable[..., Any], *args: Any) -> Any: ...
    def before_op(self, op: Op, args: Any, kwargs: Any) -> tuple[Args, Args]: ...
    def after_op(
        self, op: Op, given: Args, args: Args, result: Any, state: autocast.State
    ) -> None: ...


class Intercepts:
    def __init__(self, recorder: InterceptingRecorder) -> None:
        self.recorder = recorder
        self._after_closure: dict[int, Callable[[], None]] = {}  # By the id of an optimizer.

    def by_code(self) -> Mapping[CodeType, Callable[[FrameType], After | None]]:
        return {
            torch_catalog.MODULE_CALL: self._module_starts,
            torch_ops.LIBRARY_OP_CALL: self._library_op_starts,
            **dict.fromkeys(_INFERENCE_BLOCK, self._block_switches),
            **dict.fromkeys(_GRAPH_CALLS, lambda _: self.recorder.watch.may_fill_cache()),
            **dict.fromkeys(optimizers.step_codes(), self._step_starts),
            **dict.fromkeys(optimizers.group_codes(), self._group_starts),
            **dict.fromkeys(collectives(), self._collective_starts),
            **dict.fromkeys(_effect_ops(), self._effect_starts),
            **dict.fromkeys(_JOURNAL_CALLS, lambda _: self._unwatched("a journal", lambda _: None)),
        }

    def _block_switches(self, frame: FrameType) -> After | None:
        """Leaving inference mode puts back the dispatch keys that entering it has found.

        Those must not say that there is a mode, as this one may have stepped aside by then.
        """
        return (
            (lambda _: torch_ops.push_mode(self.recorder))
            if torch_ops.remove_mode(self.recorder)
            else None
        )

    def _module_starts(self, frame: FrameType) -> After:
        self.recorder.modules.enter(frame.f_locals["self"])
        return self.recorder.modules.leave

    def _library_op_starts(self, frame: FrameType) -> After | None:
        """Record such an op above its Python autograd kernel, which each replay runs again."""
        overload, args, kwargs = (frame.f_locals[n] for n in ("op", "args", "keyword_only_args"))
        op = fallback_op(overload)
        noted = self.recorder.attempt(self.recorder.before_op, op, args, kwargs)
        if noted is None:
            return None
        return self._unwatched(op.name, self._library_op_ends, op, *noted)

    def _library_op_ends(self, op: Op, given: Args, args: Args, result: Any) -> None:
        self.recorder.after_op(op, given, args, result, autocast.current())
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in leaves(given)):
            self.recorder.history.unseen_context = op.name

    def _collective_starts(self, frame: FrameType) -> After | None:
        if frame.f_locals["async_op"]:
            self.recorder.attempt(
                refuse, "it starts a collective without waiting", "Drop async_op=True."
            )
        return self._as_one_node(collectives()[frame.f_code], frame)

    def _effect_starts(self, frame: FrameType) -> After | None:
        return self._as_one_node(_effect_ops()[frame.f_code], frame)

    def _as_one_node(self, op: Op, frame: FrameType) -> After | None:
        """The frame is the kernel of an op that has no result."""
        given = {name: frame.f_locals[name] for name in op.defaults}
        noted = self.recorder.attempt(self.recorder.before_op, op, (), given)
        if noted is None:
            return None
        self.recorder.watch.watched(_read_lists, given)
        args = map_leaves(self.recorder.variables.tracked.find, noted[1])
        return self._unwatched(op.name, lambda _: self.recorder.tape.add(op, args, []))

    def _unwatched(self, what: str, work: Callable[..., Any], *args: Any) -> After:
        """See nothing of the frame that is starting, and then do `work` with its result."""
        self.recorder.paused += 1
        self.recorder.watch.pause()

        def ends(result: Any) -> None:
            self.recorder.paused -= 1
            self.recorder.watch.resume()
            if result is RAISED:
                self.recorder.attempt(
                    refuse, f"it carries on after {what} has raised", "Let it raise."
                )
            self.recorder.attempt(work, *args, result)

        return ends

    def _step_starts(self, frame: FrameType) -> After | None:
        optimizer, code = frame.f_locals["self"], frame.f_code
        if frame.f_locals["closure"] is None:
            return self._update_starts(optimizer, code)
        # The closure comes first, and is recorded like any other code.
        ends: list[After | None] = []
        self._after_closure[id(optimizer)] = lambda: ends.append(
            self._update_starts(optimizer, code)
        )

        def step_ends(result: Any) -> None:
            self._after_closure.pop(id(optimizer), None)
            for end in filter(None, ends):
                end(result)

        return step_ends

    def _group_starts(self, frame: FrameType) -> None:
        if start := self._after_closure.pop(id(frame.f_locals["self"]), None):
            start()

    def _update_starts(self, optimizer: Any, code: CodeType) -> After | None:
        updates = self.recorder.attempt(optimizers.describe, self.recorder.watch, optimizer, code)
        if updates is None:
            return None
        has_left = torch_ops.remove_mode(self.recorder)  # Its ops are many, and none is recorded.
        ends = self._unwatched(
            "its optimizer",
            lambda _: optimizers.record(self.recorder.tape, self.recorder.history, updates),
        )

        def update_ends(result: Any) -> None:
            if has_left:
                torch_ops.push_mode(self.recorder)
            ends(result)

        return update_ends


@functools.cache
def _effect_ops() -> dict[CodeType, Op]:
    """Recording what their kernels do would take them apart, or make values of theirs constants."""
    updates = [op for _, op in optimizers.step_codes().values()]
    return {op.kernel.__code__: op for op in (ops.check, SPARSE_ADAM, *updates)}


def _read_lists(args: Args) -> list[Any]:
    return [[*value] for value in args.values() if isinstance(value, list)]

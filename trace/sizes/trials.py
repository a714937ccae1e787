"""Recording a call on inputs of other sizes than the example's, and taking back what it did."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Value
from eagertrace.graph.ir.signature import build, describe, itself, map_parts, parts
from eagertrace.ops.streams import PrivateStreams
from eagertrace.ops.variables.open_scope import OpenScope
from eagertrace.tracing.guards.guard_plan import find_changes
from eagertrace.tracing.record.recorder import Recorder
from eagertrace.tracing.record.recording import finish
from eagertrace.tracing.record.rollback import Rollback
from eagertrace.tracing.record.tape import Unrecordable
from eagertrace.tracing.sizes.layout_dependence import layout_shows
from eagertrace.tracing.sources import raising_line
from eagertrace.tracing.variables.follower import FinishedCall
from eagertrace.tracing.watch import places
from eagertrace.tracing.watch.arguments import parameter_names
from eagertrace.tracing.watch.lessons import Lessons
from eagertrace.tracing.watch.named_sizes import Dynamic, named_inputs, stands_for, tensors_by_name

KEEP_GENERAL = (
    "Keep sizes out of range() and of loops over tensors, or leave this size out of `dynamic`."
)


class SizeTrial(NamedTuple):
    graph: Graph
    sizes: Mapping[str, int]
    scope: OpenScope
    calls: list[FinishedCall]
    outside: dict[Value, Tensor]
    layout_shows: bool  # In the values that it computes.


class ExampleCall:
    """A call as it was given, before the function could change its arguments."""

    def __init__(self, graph: Graph, call: tuple[Any, Any, Any], dynamic: Dynamic) -> None:
        self.empty_graph, self.dynamic = graph, dynamic
        self.target, args, kwargs = call
        self._positional = parameter_names(self.target, len(args))
        given = dict(zip(self._positional, args)) | kwargs
        inputs = tensors_by_name(given)
        for key in dynamic:
            if not any(stands_for(key, input) for input in inputs):
                raise ValueError(f"dynamic names {key!r}, but the inputs are {', '.join(inputs)}.")
        self._named = named_inputs(dynamic, given)
        self.sizes: dict[str, int] = {}
        for input, tensor, dims in self._named.values():
            for dim, name in dims.items():
                size = tensor.shape[dim]
                if not size:
                    raise ValueError(f"{name} is 0 in {input}, but a named size is at least 1.")
                if self.sizes.setdefault(name, size) != size:
                    raise ValueError(f"{name} is {self.sizes[name]}, but {size} in {input}.")
        self._given = given
        self._trees = {key: describe(x, other=itself) for key, x in given.items()}

    def record(self, sizes: Mapping[str, int]) -> SizeTrial:
        """Tensors, random streams and attributes are left as they were."""
        graph = self.empty_graph.copy()
        call = self.target, *self._arguments(sizes)
        recorder = Recorder(graph, call, Lessons(self.dynamic), guards=False)
        rollback, calls = Rollback(recorder.tape), list[FinishedCall]()
        recorder.follower.on_finish = calls.append
        with contextlib.ExitStack() as undo:
            undo.callback(rollback.go_back)
            # Stand-ins are in no cache, so a call of torch has to cast its weights each time too.
            undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            try:
                with rollback, PrivateStreams():
                    result = recorder.run()
            except Exception as error:
                raise _refusal(error) from error
            finally:
                _put_back_later(recorder, undo)
            recording = finish(recorder, result, standalone=True)
        if recording is None:
            assert recorder.watch.obstacle is not None
            raise Unrecordable(*dataclasses.astuple(recorder.watch.obstacle))
        scope = cast(OpenScope, recording.scope)
        shows = layout_shows(calls, {*map(recorder.tape.find, recorder.variables.compared)})
        return SizeTrial(graph, sizes, scope, calls, recorder.tape.outside, shows)

    def _arguments(self, sizes: Mapping[str, int]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        resized = {key: _resized(x, dims, sizes) for key, (_, x, dims) in self._named.items()}
        given = dict(self._given)
        for key, tree in self._trees.items():
            if any(isinstance(part, Tensor) for _, part in parts(tree)):
                given[key] = build(map_parts(lambda x: resized.get(id(x), x), tree), ())
        return tuple(given.pop(key) for key in self._positional), given


def _resized(tensor: Tensor, dims: Mapping[int, str], sizes: Mapping[str, int]) -> Tensor:
    """The example's own values, repeated, so that indices and masks stay valid."""
    resized = tensor.detach()
    for dim, name in dims.items():
        indices = torch.arange(sizes[name], device=tensor.device) % tensor.shape[dim]
        resized = resized.index_select(dim, indices)
    return resized.contiguous().requires_grad_(tensor.requires_grad)


def _put_back_later(recorder: Recorder, undo: contextlib.ExitStack) -> None:
    """What a module keeps of a trial, such as a table for its length, has to go again."""
    if recorder.watch.obstacle is None:
        for place in find_changes(recorder.watch.notes, recorder.watch.arguments.roots):
            if (write := places.writer_of(place)) is not None:
                undo.callback(write, place.owner.value, place.key, place.value)


def _refusal(error: Exception) -> Unrecordable:
    """The real call went well, so the error comes of the sizes."""
    cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.200}"
    return Unrecordable(f"it fixes a size ({cause})", KEEP_GENERAL, raising_line(error))

"""One call, recorded: from the tape and the watcher's findings to a graph that can be replayed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from eagertrace.eager.names import name_of
from eagertrace.graph.autodiff.packing import Saves
from eagertrace.graph.autodiff.spent import Spent
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.signature import Signature
from eagertrace.graph.ir.verifier import verify
from eagertrace.graph.runtime.python import Run
from eagertrace.ops.private.torch_tensors import version_of
from eagertrace.ops.settings import COLLECTOR
from eagertrace.ops.variables.scope import Scope
from eagertrace.ops.variables.text import by_origins
from eagertrace.tracing.explain import TraceError, message
from eagertrace.tracing.guards.assembly import bind
from eagertrace.tracing.guards.binding import Binding, Unguarded
from eagertrace.tracing.guards.numbers import ComputedInput
from eagertrace.tracing.record import naming, optimizers, reshaping, sparse
from eagertrace.tracing.record.casts import CachedCasts
from eagertrace.tracing.record.recorder import Recorder
from eagertrace.tracing.record.tape import Unrecordable
from eagertrace.tracing.variables.settling import Settling
from eagertrace.tracing.watch.variables import TensorLayout


@dataclass
class Recording:
    """All that a recorded call leaves behind."""

    graph: Graph
    binding: Binding
    scope: Scope
    differentiable: list[int] = field(default_factory=list)  # Outputs that a backward can follow.
    followed_by: set[bool] = field(default_factory=set)  # The `create_graph` of those that do.
    spent: list[int] = field(default_factory=list)  # Outputs that one has been through.
    unversioned: set[str] = field(default_factory=set)  # Written without autograd knowing.
    enabled: list[int] = field(default_factory=list)  # Inputs that it makes require a gradient.
    rebound: list[Tensor] = field(default_factory=list)  # Their `.data` are the last outputs.
    reshaped: list[reshaping.ShapeChange] = field(default_factory=list)
    casts: CachedCasts | None = None
    saves: Saves | None = None  # What it has handed to a checkpoint, if it ran in one.
    inference: bool | None = None  # The mode of its results, if that is not the caller's.

    @property
    def has_effects(self) -> bool:
        """Besides draws from torch's generators."""
        is_written = any(x.is_written for x in (*self.graph.inputs, *self.graph.constants))
        return (
            is_written
            or self.binding.has_effects
            or bool(self.enabled or self.rebound or self.reshaped)
        )

    def around(self, run: Run) -> Run:
        """Add to a plan what the call did to tensors without an op."""
        if self.inference is not None:
            run = torch.inference_mode(self.inference)(run)
        if self.casts is not None:
            run = self.casts.around(run)
        if self.reshaped:
            run = reshaping.with_changes(run, self.reshaped)
        spent, enabled, rebound = self.spent, self.enabled, self.rebound
        if not (spent or enabled or rebound):
            return run

        def with_effects(*inputs: Any) -> Any:
            for position in enabled:
                inputs[position].requires_grad_(True)
            outputs = run(*inputs)
            if outputs is None:
                for position in enabled:
                    inputs[position].requires_grad_(False)
                return None
            outputs = list(outputs)
            for tensor in reversed(rebound):
                tensor.data = outputs.pop()
            for position in spent:
                outputs[position] = Spent.mark(outputs[position])
            return outputs

        return with_effects


@COLLECTOR.held(False)  # The notes are all in use until this ends.
def finish(recorder: Recorder, result: Any, *, standalone: bool) -> Recording | None:
    """The recording of a call that has returned, or None if the watcher has an obstacle.

    A `standalone` graph may later be run with gradients that this call did not ask for.
    """
    recorder.attempt(lambda: recorder.trees.returned(result, recorder.variables.tracked.find))
    binding = bind(recorder.watch, result, list(recorder.tape.outside.values()))
    if binding is None:
        return None
    return recorder.attempt(_complete, recorder, binding, standalone)


def finish_or_raise(
    recorder: Recorder, result: Any, outcome: str, *, standalone: bool
) -> Recording:
    """For a caller that has no use for an eager call. `outcome` is such as "cannot be captured"."""
    recording = finish(recorder, result, standalone=standalone)
    if recording is None:
        assert recorder.watch.obstacle is not None
        raise TraceError(message(recorder.tape.graph.name, recorder.watch.obstacle, outcome))
    return recording


def _complete(recorder: Recorder, binding: Binding, standalone: bool) -> Recording:
    """Give the tape's graph its inputs and outputs, its expressions, and its declared ops."""
    tape, history, graph = recorder.tape, recorder.history, recorder.tape.graph
    recorder.uninitialised.settle_all()
    inputs, fixed, outputs, numbers = binding.take_examples()
    recording = Recording(graph, binding, recorder.variables.scope)
    recording.saves = history.saves
    _declare_outside(recorder, inputs, fixed)
    with_numbers = recorder.follower.types.args
    recording.reshaped = reshaping.changes_of(tape, with_numbers, standalone=standalone)
    recording.differentiable, recording.spent = history.classify(outputs)
    _note_backwards([outputs[n] for n in recording.differentiable], recording.followed_by)
    _declare_outputs(recorder, recording, outputs, standalone)
    if tape.sparse:
        sparse.settle(graph, tape.sparse)
    recorder.arrays.check_all()
    _settle_flags(recorder, recording)
    recording.inference = _inference_mode(recorder, outputs, recording)
    recording.unversioned = {
        value.name
        for value, version in tape.versions.items()
        if value.is_written and version_of(tape.outside[value]) == version
    }
    recorder.modules.name_nodes()

    keeps_functions = bool(recording.differentiable) or (standalone and not history.has_backward)
    settling = Settling(recorder.follower.types, recorder.readings)
    if keeps_functions:
        for compound in recorder.compounds.functions():
            settling.hide(compound.nodes)
    settling.apply_types()
    recorder.compounds.collapse(settling.pin, functions=keeps_functions)
    naming.use_declared_ops(graph, tape.sparse)
    returned, rebound = graph.outputs[: len(outputs)], graph.outputs[len(outputs) :]
    graph.outputs = [*returned, *settling.place_conditions(numbers), *rebound]
    binding.computed += _computed_tensors(recorder)
    binding.computed += map(ComputedInput, settling.take_inputs())
    try:
        binding.verify()
    except LookupError as error:
        raise Unrecordable(f"it uses a number that a replay could not get: {error}", "") from None

    recorder.modules.name_results()
    graph.drop_unused_constants()
    _refuse_risks_after_foreign_ops(graph)
    verify(graph)
    recording.casts = recorder.casts.found()

    unguarded = binding.unguarded()
    signature = recorder.trees.signature(graph, unguarded, list(inputs.values()), outputs)
    graph.interface.signature = signature
    graph.interface.effects = [] if standalone else binding.effects
    graph.interface.call = functools.partial(_call, unguarded, signature)
    graph.interface.feed = functools.partial(_feed, unguarded, signature)
    return recording


def _note_backwards(results: list[Tensor], seen: set[bool]) -> None:
    """What follows the recorded call will probably follow its replays."""
    for node in {result.grad_fn for result in results if result.grad_fn is not None}:
        node.register_prehook(lambda _: seen.add(torch.is_grad_enabled()))


def _call(
    unguarded: Unguarded,
    signature: Signature,
    run: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Run a graph on arguments that are nested as the recorded call's were."""
    signature.check_fixed(args, kwargs, unguarded.varying)
    return unguarded.call(lambda *inputs: run(dict(zip(signature.inputs, inputs))), args, kwargs)


def _feed(
    unguarded: Unguarded, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    signature.check_fixed(args, kwargs, unguarded.varying)
    return dict(zip(signature.inputs, unguarded.inputs(args, kwargs)))


def _declare_outside(
    recorder: Recorder, inputs: dict[str, Tensor], fixed: dict[str, Tensor]
) -> None:
    tape, graph = recorder.tape, recorder.tape.graph
    for name, example in inputs.items():
        graph.inputs.append(value := tape.first_value(example))
        graph.claim(value, name)
    for made, value in recorder.arrays.computed.items():
        graph.inputs.append(value)
        graph.claim(value, by_origins(made)[:80])
    for name, tensor in fixed.items():
        value = tape.first_value(tensor)
        value.data = tensor
        graph.constants.append(value)
        graph.claim(value, name_of(tensor) or name)
    optimizers.name_state(tape)


def _declare_outputs(
    recorder: Recorder, recording: Recording, outputs: list[Tensor], standalone: bool
) -> None:
    tape = recorder.tape
    results = [tape.value(tensor) for tensor in outputs]
    for position in recording.spent:
        results[position] = tape.detached(results[position])
    for first, last in recorder.history.rebound.values():
        if first.data is None or recording.differentiable or standalone:
            raise Unrecordable("it points a tensor's .data at other memory", "Use .data.copy_().")
        recording.rebound.append(tape.outside[first])
        results.append(last)
    recording.graph.outputs = results


def _computed_tensors(recorder: Recorder) -> list[ComputedInput]:
    found = []
    for made, value in recorder.arrays.computed.items():
        seen = TensorLayout(tuple(made.hint.shape), made.hint.stride())
        found.append(ComputedInput(made, recorder.variables.layouts.get(id(value), seen)))
    return found


def _settle_flags(recorder: Recorder, recording: Recording) -> None:
    """Flags matter to a replay only if autograd follows it, or if the caller sees them."""
    tape, history, graph = recorder.tape, recorder.history, recording.graph
    if not recording.differentiable:
        for node in history.flag_nodes:
            graph.remove(node)
    for value, (first, is_late) in history.flags.items():
        now = tape.outside[value].requires_grad
        if recording.differentiable and is_late:
            raise Unrecordable(
                "it switches requires_grad of a tensor that it has used",
                "Set it outside the traced function.",
            )
        if now and not first and value in graph.inputs:
            recording.enabled.append(graph.inputs.index(value))
        elif now != first:
            raise Unrecordable(
                "it leaves requires_grad of a tensor changed",
                "Set it outside the traced function.",
                None,
                True,
            )


def _inference_mode(recorder: Recorder, outputs: list[Tensor], recording: Recording) -> bool | None:
    ambient = torch.is_inference_mode_enabled()
    if recorder.inference <= {ambient}:
        return None
    modes = {
        tensor.is_inference() for tensor in outputs if not recorder.tape.value(tensor).is_outside
    }
    modes |= {
        True
        for value, tensor in recorder.tape.outside.items()
        if value.is_written and tensor.is_inference()
    }
    if len(modes) > 1 or recording.differentiable or recorder.history.has_backward:
        raise Unrecordable("only a part of it runs in inference mode", "Use torch.no_grad() there.")
    return next(iter(modes - {ambient}), None)


def _refuse_risks_after_foreign_ops(graph: Graph) -> None:
    """A failed check makes the call start again, but an unknown op must not run twice."""
    foreign = None
    for node in graph:
        if foreign is not None and node.op.guards:
            raise Unrecordable(
                f"it depends on a value or a shape after calling {foreign.op.name}",
                "That op's effects are unknown, so they could not be undone if the value changed.",
                node.source,
            )
        foreign = foreign or (node if node.op.foreign else None)

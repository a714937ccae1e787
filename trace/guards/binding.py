"""What ties a recorded graph to the Python around it: guards, inputs, effects and the result."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eagertrace.ops.checks import CheckFailed
from eagertrace.ops.private import system, torch_modes
from eagertrace.ops.variables.expressions import Expr, evaluated
from eagertrace.ops.variables.scope import Condition
from eagertrace.tracing.guards import differences, fast_checks
from eagertrace.tracing.guards.numbers import ComputedInput, NumberWriter
from eagertrace.tracing.guards.source import ReplaySource, unless
from eagertrace.tracing.watch.places import Place

MISS: Any = object()  # What a replay returns when it does not apply. Nothing has happened then.
Replayer = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Examples(NamedTuple):
    """What the recorded call had, in the places that its graph is to fill."""

    inputs: dict[str, Tensor]
    fixed: dict[str, Tensor]
    outputs: list[Tensor]
    numbers: list[Expr]  # Further outputs.


class Ending(NamedTuple):
    """The lines that follow a run of the graph."""

    values: list[str]
    stores_in_arguments: list[str]
    effects: list[str]  # All stores, and then all that was put off.
    result: str
    described: list[str]  # Draws, stores and effects, in words.


class Binding:
    """Its `replay` is generated Python, since a loop over the guards would be too slow."""

    def __init__(
        self,
        source: ReplaySource,
        modes: dict[str, Any],
        ending: Ending,
        examples: Examples,
        models: list[Any],
        parameters: tuple[list[str], list[str]],
    ) -> None:
        self.computed: list[ComputedInput] = []  # The graph's inputs after the tensors.
        self.failed_condition: Condition | None = None  # By the latest call that missed.
        self.has_effects = bool(ending.effects or source.plan.variables.draws)
        self.effects = ending.described
        self._source, self._modes, self._ending = source, modes, ending
        self._examples: Examples | None = examples
        self._models = [weakref.ref(model) for model in models]
        self._positional, self._keywords = parameters

    def when_obsolete(self, callback: Callable[[Any], object]) -> None:
        """Have this called when a model dies without which there can be no replay."""
        alive = [model for each in self._models if (model := each()) is not None]
        self._models = [weakref.ref(model, callback) for model in alive]

    @property
    def pinned_places(self) -> list[Place]:
        return self._source.plan.pinned_places

    def take_examples(self) -> Examples:
        """Only once, so that they are not kept alive."""
        examples, self._examples = self._examples, None
        assert examples is not None
        return examples

    def differences(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
        """What keeps these arguments, in the present state, from being replayed."""
        found = differences.differences(self._source.plan, self._modes, args, kwargs)
        condition = self.failed_condition
        return found or ([] if condition is None else [differences.unmet(condition)])

    def verify(self) -> None:
        """Raise `LookupError` if the replay could not get one of its variables."""
        numbers = NumberWriter(self._source)
        numbers.sizes()
        numbers.inputs(self.computed)

    @system.cached_property
    def replay(self) -> Replayer:
        """`replay(run, args, kwargs)` gives the result of a call, or MISS if a guard fails.

        `run(*inputs)` returns the outputs, or None, which is a miss too.
        """
        source, numbers = self._source, NumberWriter(self._source)
        lines = [*source.loads(guarded=True), *self._tensor_guards(), *numbers.sizes()]
        lines.append("pinned_places.calls += 1")
        lines.append(unless("pinned_places.fast() or pinned_places.slow()"))  # It may fill a cache.
        arithmetic, computed = numbers.inputs(self.computed)
        inputs = source.names(source.plan.inputs) + ", ".join(computed)
        if arithmetic:  # If it raises, so will the call itself, in its own words.
            arithmetic = ["try:", *_indented(arithmetic), "except Exception:", "    return MISS"]
        attempt = [*arithmetic, f"outputs = run({inputs})", "if outputs is None: return MISS"]
        attempt = _rewinding(numbers, attempt)
        reference = weakref.ref(self)

        def failed(position: int) -> Any:
            reference().failed_condition = numbers.conditions[position]  # type: ignore[union-attr]
            return MISS

        ending = [*self._ending.values, *self._ending.effects, f"return {self._ending.result}"]
        return source.function(
            "run, args, kwargs", lines + attempt + ending, MISS=MISS, failed=failed
        )

    def _tensor_guards(self) -> list[str]:
        plan, source = self._source.plan, self._source
        loose = [known for known in plan.inspected if known in plan.loose]
        pinned = [known for known in plan.inspected if known not in plan.loose]
        modes = fast_checks.Modes(self._modes)
        source.scope.update(
            modes=modes,
            is_inference=torch.is_inference_mode_enabled,
            mode_count=torch_modes.torch_function_mode_count,
            metadata=fast_checks.Metadata(loose, plan.layouts),
            pinned=fast_checks.PinnedMetadata(pinned),
            pinned_places=fast_checks.PinnedPlaces(plan.pinned_places),
        )
        usual = f"modes.fast() and is_inference() is {modes.is_inference} and not mode_count()"
        tests = [f"{usual} or modes.slow()"]
        if tensors := source.names(loose):
            tests.append(f"metadata.fast({tensors}) or metadata.slow({tensors})")
        if pinned:
            tests.append("pinned.fast() or pinned.slow()")
        return list(map(unless, tests))

    def unguarded(self) -> Unguarded:
        ending = self._ending
        lines = [*ending.values, *ending.stores_in_arguments, f"return {ending.result}"]
        return Unguarded(self._source, self.computed, lines, self._positional, self._keywords)


class Unguarded:
    """A call of the graph itself: where its inputs are, and how its result is built."""

    def __init__(
        self,
        source: ReplaySource,
        computed: list[ComputedInput],
        ending: list[str],
        positional: list[str],
        keywords: list[str],
    ) -> None:
        self._source, self._computed, self._ending = source, computed, ending
        self._positional, self._keywords = positional, keywords
        self.varying = {variable.origin for variable in source.plan.variables.places.values()}

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self._positional, args)) | kwargs

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        found: list[Any] = []
        self.call(lambda *inputs: found.extend(inputs), args, kwargs)
        return found

    def call(self, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What the recorded call stored in its arguments is stored too."""
        expected = self._positional + self._keywords
        given = dict(zip(expected, args)) | kwargs
        if len(args) + len(kwargs) != len(expected) or given.keys() != set(expected):
            raise TypeError(f"expected the arguments ({', '.join(expected)})")
        result = self._function(run, tuple(given[name] for name in self._positional), given)
        if result is MISS:
            raise CheckFailed("the sizes and numbers of this call are not such as the graph needs")
        return result

    def outside_numbers(self) -> list[Any]:
        """The computed inputs as they are now, or as recorded where they depend on arguments."""
        values = self._source.plan.values_without_arguments()
        return [evaluated(each.number, values) for each in self._computed if each.layout is None]

    @system.cached_property
    def _function(self) -> Replayer:
        source, numbers = self._source, NumberWriter(self._source)
        lines = [*source.loads(guarded=False), *numbers.sizes()]
        attempt, computed = numbers.inputs(self._computed, self._idle_variables())
        attempt.append(f"outputs = run({source.names(source.plan.inputs)}{', '.join(computed)})")
        lines += [*_rewinding(numbers, attempt), "if outputs is None: return", *self._ending]
        return source.function("run, args, kwargs", lines, MISS=MISS, failed=lambda position: MISS)

    def _idle_variables(self) -> set[Expr]:
        """Draws and outside numbers, such as a scheduler's count, that only chose this graph."""
        plan = self._source.plan
        outside = {*plan.values_without_arguments(), *(d.variable for d in plan.variables.draws)}
        return outside.difference(*(each.number.variables for each in self._computed))


def _rewinding(numbers: NumberWriter, attempt: list[str]) -> list[str]:
    """If these lines end with no `outputs`, what they have drawn is put back."""
    keep, restore = numbers.generators()
    if not keep:
        return attempt
    undo = ["finally:", "    if outputs is None:", *_indented(_indented(restore))]
    return [*keep, "outputs = None", "try:", *_indented(attempt), *undo]


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]

"""What ties a recorded graph to the Python around it: guards, inputs, stores and the result."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from eagertrace.ops.private import torch_modes
from eagertrace.tracing.guards import differences, fast_checks
from eagertrace.tracing.guards.plan import GuardPlan, Lessons, Number
from eagertrace.tracing.guards.source import Source
from eagertrace.tracing.watch import effects

MISS: Any = object()  # What a replay returns when it does not apply. Nothing has happened then.

Examples = tuple[list[Any], dict[str, Tensor], list[Tensor]]


class Layout:
    """Where a call's inputs are in its arguments, and how its result is built. It has no guards."""

    def __init__(
        self, source: Source, names: list[str], keywords: list[str], ending: list[str]
    ) -> None:
        self._source, self._names, self._keywords, self._ending = source, names, keywords, ending
        self._functions: tuple[Any, Any] | None = None

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The values of `Binding.names` for these arguments."""
        return self._compiled()[0](*self._as_captured(args, kwargs))

    def result(
        self, outputs: Sequence[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """The result, around these outputs. What the call stored in its arguments is stored."""
        return self._compiled()[1](outputs, *self._as_captured(args, kwargs))

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self._names, args)) | kwargs

    def numbers(self) -> list[float]:
        """The numbers that are inputs, as they are now."""
        checks = [check for check in self._source.plan.checks if type(check.expected) is Number]
        return [check.reader(check.owner.value, check.key) for check in checks]

    def _compiled(self) -> tuple[Any, Any]:
        if self._functions is None:
            source = self._source
            loads = source.loads(guarded=False)
            inputs = f"return [{source.names(source.plan.inputs)}]"
            self._functions = (
                source.function("args, kwargs", [*loads, inputs]),
                source.function("outputs, args, kwargs", loads + self._ending),
            )
        return self._functions

    def _as_captured(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        expected = self._names + self._keywords
        given = dict(zip(expected, args)) | kwargs
        if len(args) + len(kwargs) != len(expected) or given.keys() != set(expected):
            raise TypeError(f"expected the arguments ({', '.join(expected)})")
        return tuple(given[name] for name in self._names), given


class Binding:
    """`replay(run, args, kwargs)` gives the result of a call, or MISS if a guard fails.

    `run(*inputs)` returns the outputs, or None, which is a miss too.
    """

    replay: Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

    def __init__(
        self,
        plan: GuardPlan,
        source: Source,
        modes: dict[str, Any],
        lessons: Lessons,
        *,
        names: list[str],
        examples: Examples,
        ending: list[str],
        has_effects: bool,
        models: list[Any],
        layout: Layout,
    ) -> None:
        self.names, self.has_effects, self.layout = names, has_effects, layout
        self._plan, self._source, self._modes, self._lessons = plan, source, modes, lessons
        self._examples: Examples | None = examples
        self._ending = ending
        self._models = [weakref.ref(model) for model in models]

    def when_obsolete(self, callback: Callable[[Any], object]) -> None:
        """Have this called when a model dies without which there can be no replay."""
        alive = [model for each in self._models if (model := each()) is not None]
        self._models = [weakref.ref(model, callback) for model in alive]

    def take_examples(self) -> Examples:
        """The inputs, the fixed tensors and the outputs of the captured call. Only once."""
        examples, self._examples = self._examples, None
        assert examples is not None
        return examples

    def differences(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
        """What keeps these arguments, in the present state, from being replayed."""
        return differences.differences(self._plan, self._modes, self._lessons, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name != "replay":
            raise AttributeError(name)
        self.replay = self._compile()  # Many captures are never replayed.
        return self.replay

    def _compile(self) -> Any:
        plan, source = self._plan, self._source
        loose = [known for known in plan.inspected if known in plan.loose]
        pinned = [known for known in plan.inspected if known not in plan.loose]
        modes = fast_checks.Modes(self._modes)
        source.scope.update(
            MISS=MISS,
            modes=modes,
            is_inference=torch.is_inference_mode_enabled,
            mode_count=torch_modes.torch_function_mode_count,
            metadata=fast_checks.Metadata(loose),
            pinned=fast_checks.PinnedMetadata(pinned),
            pinned_places=fast_checks.PinnedPlaces(plan.pinned_places),
            warn_again=effects.warn_again,
        )
        lines = source.loads(guarded=True)
        usual = f"modes.fast() and is_inference() is {modes.is_inference} and not mode_count()"
        tests = [f"{usual} or modes.slow()"]
        if tensors := source.names(loose):
            tests.append(f"metadata.fast({tensors}) or metadata.slow({tensors})")
        if pinned:
            tests.append("pinned.fast() or pinned.slow()")
        tests.append(
            "pinned_places.fast() or pinned_places.slow()"
        )  # Last, as it may have to fill a cache.
        lines += [f"if not ({test}): return MISS" for test in tests]
        lines += [f"outputs = run({source.names(plan.inputs)})", "if outputs is None: return MISS"]
        return source.function("run, args, kwargs", lines + self._ending)

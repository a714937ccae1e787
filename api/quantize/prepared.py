"""`prepare`, and the module that it returns."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from eagertrace.eager.names import named
from eagertrace.eager.slots import create_slot
from eagertrace.graph.variants import ByKind, Variants
from eagertrace.ops.checks import CheckFailed
from eagertrace.ops.symbolic import active_recorder
from eagertrace.quantize.graph_function import GraphFunction
from eagertrace.quantize.model_calls import Example, ModelCall
from eagertrace.quantize.model_graph import copy_of, record, run, unrecorded
from eagertrace.quantize.placement import Placement
from eagertrace.quantize.python_state import state_of
from eagertrace.quantize.simulation import Quantizing, Scheme, Simulation
from eagertrace.quantize.skipping import check_patterns, patterns_of
from eagertrace.tracing.cache import SETTLING_CALLS
from eagertrace.tracing.explain import Reporter
from eagertrace.tracing.graph import Graph
from eagertrace.tracing.record.ignored import ignored
from eagertrace.tracing.watch.listener import Obstacle

MAX_KINDS = 128  # Modes and sizes of input whose graphs are kept.
MAX_VARIANTS = 4  # For each of those: graphs for other values of what the model's Python reads.
_ADVICE = (
    "That is slow. Its Python and its hooks see the float model's tensors, and with backward hooks "
    "the gradient is the float model's. Return the tensors that you need, keep state in buffers, "
    "and draw random numbers with torch."
)


def prepare(
    model: nn.Module,
    /,
    *args: Any,
    bits: int = 8,
    quant_delay: int = 0,
    freeze_bn_delay: int | None = None,
    per_channel: bool = True,
    skip: str | Iterable[str] = (),
    **kwargs: Any,
) -> Prepared:
    """A copy of the model that computes as if quantized, to train or to calibrate.

    The other arguments are an example call. Quantization starts at training step `quant_delay`,
    and batch norms keep their statistics from step `freeze_bn_delay` on. `skip` names the layers
    that stay in float: by their paths, those of modules around them, or globs.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"prepare takes a module, not {type(model).__name__}.")
    if isinstance(model, Prepared):
        raise ValueError("This model is prepared already. To start again, prepare its `.model`.")
    if type(bits) is not int or not 2 <= bits <= 8:
        raise ValueError(f"bits is an integer from 2 to 8, not {bits!r}.")
    freezing = 0 if freeze_bn_delay is None else freeze_bn_delay
    for name, delay in (("quant_delay", quant_delay), ("freeze_bn_delay", freezing)):
        if type(delay) is not int or delay < 0:
            raise ValueError(f"{name} is a number of steps, not {delay!r}.")
    patterns = patterns_of(skip)
    scheme, example = Scheme(bits, bool(per_channel)), Example.of(ModelCall(args, kwargs))
    with torch.inference_mode(False):
        prepared = Prepared(copy_of(model), example, scheme, quant_delay, freeze_bn_delay, patterns)
    with prepared.evaluating():
        placement = prepared.place(record(prepared.model, ModelCall(args, kwargs)).graph)
    layers = [layer.name for layer in placement.layers.values()]
    if not layers and not placement.skipped:
        raise ValueError(f"{type(model).__name__} runs no convolution and no linear layer.")
    check_patterns(model, patterns, [*layers, *placement.skipped])
    return prepared


class Ranges(nn.Module):
    """The slots of the layers: `ranges["conv1/input"]`, `ranges["conv1/gains"]`."""

    def __getitem__(self, name: str) -> Tensor:
        return getattr(self, _key(name))

    def add(self, slots: Mapping[str, Any], device: torch.device) -> None:
        """Make those that are missing, from their first values."""
        for name, value in slots.items():
            if not hasattr(self, _key(name)):
                layer, _, slot = name.rpartition("/")
                primary = named(torch.empty(0, device=device), layer)
                with torch.inference_mode(False):
                    self.register_buffer(_key(name), create_slot(primary, value, slot))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to()` only moves them. In 16 bits, an average would stop following its batches."""
        return super()._apply(lambda slot: slot.to(fn(slot).device), recurse)


def _key(name: str) -> str:
    return name.replace(".", "/")  # A buffer's name may have no dot.


class Prepared(nn.Module):
    """Runs the graph of `model`, with its layers and activations rounded as `convert` will."""

    step: Tensor  # How many calls it has had in training.

    def __init__(
        self,
        model: nn.Module,
        example: Example,
        scheme: Scheme,
        quant_delay: int,
        freeze_bn_delay: int | None,
        skip: tuple[str, ...],
    ) -> None:
        super().__init__()
        self.model, self.ranges, self.training = model, Ranges(), model.training
        self.example, self.scheme, self.skip = example, scheme, skip
        self.quant_delay, self.freeze_bn_delay = quant_delay, freeze_bn_delay
        device = next((tensor.device for tensor in state_of(model).values()), None)
        self.register_buffer("step", torch.zeros((), dtype=torch.int64, device=device))
        self.register_load_state_dict_pre_hook(_make_room_for_ranges)
        self._functions = ByKind[Variants[GraphFunction]](MAX_KINDS)
        self._calls_with_effects = 0  # In a row. A few may only be filling caches.
        self._reporter = Reporter(type(model).__name__, strict=False)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        simulation = Quantizing(self.scheme, self.ranges.__getitem__, tracks=self.training)
        step = self.step + 1 if self.training else self.step
        if self.quant_delay:
            simulation.is_on = step >= self.quant_delay
        if self.freeze_bn_delay is not None:
            simulation.is_frozen = step >= self.freeze_bn_delay
        result = self.simulate(simulation, ModelCall(args, kwargs))
        simulation.commit()
        if self.training:
            self.step.add_(1)
        return result

    def simulate(self, simulation: Simulation, call: ModelCall) -> Any:
        state = state_of(self.model)
        try:
            function, has_run = self.graph_function(call)
            return function(simulation, state, call, has_run=has_run)
        except CheckFailed:
            # The model's Python reads a tensor's value, and now has to go another way.
            simulation.updates.clear()
            function, _ = self.graph_function(call, anew=True)
            return function(simulation, state, call, has_run=True)

    def graph_function(self, call: ModelCall, *, anew: bool = False) -> tuple[GraphFunction, bool]:
        """The rewritten graph for this call as things are now, and whether the model had to run."""
        modes = self.training, self.skip, torch.is_grad_enabled()
        return self._find(call, modes, self.model, anew)

    @ignored
    def _find(
        self, call: ModelCall, modes: tuple[Any, ...], model: nn.Module, anew: bool
    ) -> tuple[GraphFunction, bool]:
        """A traced function need not guard this cache, since it guards all that keys depend on."""

        def find() -> tuple[GraphFunction, bool, Obstacle | None]:
            types = [(name, x.shape, x.dtype, x.device) for name, x in state_of(model).items()]
            key = modes, id(model), call.key(), *types
            variants = self._functions.get(key, lambda: Variants(MAX_VARIANTS))
            function = variants.find(lambda each: each.footprint.holds())
            if function is not None and not anew:
                return function, False, None
            recorded = run(model, call, gradients=modes[-1])
            variants.drop([function])
            function = GraphFunction(recorded, self.place(recorded.recording.graph))
            if recorded.effect is None:
                variants.add(function)
            return function, True, recorded.effect

        function, has_run, effect = unrecorded(find)
        self._report(function, effect)
        return function, has_run

    def _report(self, function: GraphFunction, effect: Obstacle | None) -> None:
        """Tell the user of an effect that lasts, and a traced function around us what to guard."""
        self._calls_with_effects = self._calls_with_effects + 1 if effect else 0
        outer: Any = active_recorder()
        if effect is None:
            if outer is not None:
                outer.watch.attempt(function.footprint.add_to, outer.watch.notes)
            return
        obstacle = Obstacle(effect.reason, _ADVICE, effect.where, may_settle=True)
        if outer is not None:
            outer.watch.refuse(obstacle)
        if self._calls_with_effects >= SETTLING_CALLS:
            self._reporter.warn(obstacle, "is recorded anew for each prepared call")

    def place(self, graph: Graph) -> Placement:
        """Where a graph of the model is quantized. It gets the slots that it needs."""
        placement = Placement(
            graph, self.skip, per_channel=self.scheme.per_channel, training=self.training
        )
        self.ranges.add(placement.slots(), self.step.device)
        return placement

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = {module: module.training for module in self.modules()}
        try:
            self.eval()
            yield
        finally:
            self.train(modes[self])
            for module, is_training in modes.items():
                module.training = is_training

    def extra_repr(self) -> str:
        delays = f"quant_delay={self.quant_delay}, freeze_bn_delay={self.freeze_bn_delay}"
        return f"bits={self.scheme.bits}, {delays}"


def _make_room_for_ranges(module: Prepared, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A layer that the example call did not reach got its ranges when it first ran."""
    start = f"{prefix}ranges."
    own = {key.removeprefix(start): x for key, x in state.items() if key.startswith(start)}
    module.ranges.add({key: x for key, x in own.items() if "/" in key}, module.step.device)


def expect_prepared(function: str, module: object) -> None:
    if not isinstance(module, Prepared):
        raise TypeError(f"{function} takes what prepare returns, not {type(module).__name__}.")


def expect_seen(prepared: Prepared, names: Iterable[str]) -> None:
    if unseen := [name for name in names if not prepared.ranges[name][2] > 0]:
        others = " and others" if len(unseen) > 1 else ""
        raise RuntimeError(
            f"No range has been seen for {unseen[0]}{others}. "
            "First train the prepared model, or call et.quantize.calibrate(prepared, batches)."
        )

"""A replayed call as autograd sees it: one node for each segment of eager's graph."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from eagertrace.graph.autodiff import packing
from eagertrace.graph.autodiff.backwards import (
    CHANGED,
    DIFFERENTIATED,
    UNUSUAL,
    Backwards,
    CompiledBackward,
    Detour,
)
from eagertrace.graph.autodiff.handover import Handover, Wiring, union
from eagertrace.graph.autodiff.joint_graph import GradientRequest
from eagertrace.graph.autodiff.layouts import made_dense
from eagertrace.graph.autodiff.rebuild import (
    FREED,
    Origin,
    RebuiltGraph,
    Remains,
    Rerun,
    alias_with_history,
    with_version_of,
)
from eagertrace.graph.autodiff.recompute import passing_sources, results_to_compare
from eagertrace.graph.autodiff.segments import accumulated
from eagertrace.graph.autodiff.trial import Skeleton
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.runtime.python import Run
from eagertrace.ops.checks import CheckFailed
from eagertrace.ops.private import torch_autograd, torch_modes
from eagertrace.ops.private.torch_autograd import backward_number
from eagertrace.ops.private.torch_tensors import is_ordinary, read_pointer, version_of

ByPort = dict[int, Any]


class Differentiable:
    """Runs a forward, and gives its results a history.

    After the results, `forward` gives their memories. Then come the tensors that it hands over, or
    without `handovers`, those that it keeps for `rerun`.
    """

    def __init__(
        self,
        graph: Graph,
        skeleton: Skeleton,
        forward: Run,
        rerun: Callable[[], Rerun],
        handovers: Sequence[Handover] | None = None,
    ) -> None:
        self.skeleton, self.rerun, self.backwards = skeleton, functools.cache(rerun), Backwards()
        self.saves = handovers is not None
        self._forward, self._count = forward, len(graph.outputs)
        self._constants = [value.data for value in graph.constants]
        self.weights = [tensor for tensor in self._constants if tensor.requires_grad]
        sources = [*graph.inputs, *graph.constants]
        self._numbers = [port for port, value in enumerate(sources) if value.is_number]
        passing = passing_sources(graph)
        if skeleton.packs:  # A checkpoint is there to keep no second copy of an activation.
            passing = {value: not value.dtype.is_floating_point for value in passing}
        self._passing = [
            (port, Tensor.clone if passing[value] else alias_with_history)
            for port, value in enumerate(sources)
            if value in passing
        ]
        compared = [len(sources) + n for n in ([] if self.saves else results_to_compare(graph))]
        self._compared = [port for port in compared if port in skeleton.origins.values()]
        self._results = slice(len(sources), len(sources) + self._count)
        constants = dict(enumerate(self._constants, len(graph.inputs)))
        self._wirings = [
            Wiring(skeleton, number, constants, self._results.stop, handover)
            for number, handover in enumerate(handovers or [None] * len(skeleton.segments))
        ][::-1]
        self._hidden = [None for wiring in self._wirings for _ in wiring.hidden_entries]

    def __call__(self, *inputs: Any) -> Sequence[Tensor] | None:
        sources = [*inputs, *self._constants]
        call, kept = _Call(self), _Kept()
        for port in self._numbers:
            call.numbers[port] = sources[port]
        for port, keep in self._passing:
            tensor = sources[port]
            kept.sources[port], call.layouts[port] = keep(tensor), (tensor.shape, tensor.stride())
        outputs = self._forward(*inputs)
        if outputs is None:
            return None
        count = self._count
        if not self.saves:
            kept.tensors = outputs[2 * count :]
        memories = [*sources, *outputs[count:]]
        if self.skeleton.packs:
            memories[self._results.stop :] = packing.packed(outputs[2 * count :])
        for port in self._compared:
            kept.results[port] = memories[port].clone()
        ports: list[Any] = [*sources, *outputs[:count], *self._hidden]
        parts = [_Part(wiring, call, kept) for wiring in self._wirings]
        for part in parts:
            segment = part.wiring.segment
            _apply(part, ports, *map(ports.__getitem__, segment.exits))
            for port in segment.apart:
                ports[port] = result = torch_autograd.with_node_of_its_own(ports[port])
                is_whole = memories[port] is outputs[port - len(sources)]
                memories[port] = result if is_whole else with_version_of(result, memories[port])
        for part in parts:
            part.take(memories)
        call.parts = [*map(weakref.ref, parts)]
        return ports[self._results]


class _Kept:
    """What it takes to rebuild a call's graph. It goes with the last node that may still run."""

    def __init__(self) -> None:
        self.sources: ByPort = {}
        self.results: ByPort = {}
        self.tensors: Sequence[Tensor] = ()
        self.rebuilt: tuple[int, RebuiltGraph] | None = None  # With the number of its pass.


class _Call:
    """What the nodes of one call share. It holds no memory to speak of."""

    def __init__(self, function: Differentiable) -> None:
        self.function = function
        self.numbers: ByPort = {}
        self.layouts: ByPort = {}
        self.parts: list[weakref.ref[_Part]] = []
        # Gradients on their way to hidden ports, by the number of their pass and the port.
        self.pending: dict[tuple[int, int], Tensor | None] = {}

    def rebuilt(self) -> RebuiltGraph:
        """One for each backward pass, from what the nodes that are alive have not yet freed."""
        parts = [part for each in self.parts if (part := each()) and part.kept]
        kept = next((part.kept for part in parts if part.kept), _Kept())
        rebuilt = kept.rebuilt
        if rebuilt is None or rebuilt[0] != backward_number():
            origins = {slot: each for part in parts for slot, each in part.origins().items()}
            saved = {slot: each for part in parts for slot, each in part.private().items()}
            sources = kept.sources | self.numbers
            remains = Remains(sources, self.layouts, kept.tensors, kept.results, origins, saved)
            graph = RebuiltGraph(self.function.rerun(), self.function.skeleton, remains)
            rebuilt = kept.rebuilt = backward_number(), graph
        return rebuilt[1]


class _Part:
    """One segment of one call."""

    def __init__(self, wiring: Wiring, call: _Call, kept: _Kept) -> None:
        self.wiring, self.call = wiring, call
        self.freed = 0  # Bits, as in `Segment.needs`.
        self.kept: _Kept | None = kept

    def take(self, memories: list[Any]) -> None:
        wiring, at = self.wiring, memories.__getitem__
        self.whole = [*map(at, wiring.whole)]
        # An alias keeps its shape and its memory whatever becomes of the original.
        self.aliases = [*map(Tensor.detach, map(at, wiring.aliased))]
        self.held = [*map(at, wiring.held)]
        self.state = self._state()

    def _state(self) -> list[int]:
        aliases = self.aliases
        return [*map(version_of, self.whole + aliases), *map(read_pointer, aliases)]

    def _is_unchanged(self) -> bool:
        if not self.wiring.segment.slots:
            return True
        if self.kept is None or self._state() != self.state:
            return False
        return all(map(Tensor.is_set_to, self.whole, self.aliases))

    def origins(self) -> dict[int, Origin]:
        watched = list(map(Origin, self.whole + self.aliases, self.state))
        return {slot: watched[position] for slot, position in self.wiring.watched.items()}

    def private(self) -> dict[int, Tensor]:
        if self.wiring.handover is None:
            return {}
        tensors = self.wiring.handover.restorer()(*self.call.numbers.values(), *self._held())
        return dict(zip(self.wiring.private_slots, tensors))

    def _held(self) -> list[Any]:
        return packing.unpacked(self.held) if self.wiring.packs else self.held

    def backward(self, node: Any, seeds: list[Tensor | None]) -> ByPort:
        wiring, pending, number = self.wiring, self.call.pending, backward_number()
        if fail := self.call.function.backwards.fail:
            fail()
        needs, unwanted = wiring.needs, _NONE
        if not torch_autograd.wants_all_gradients():
            wanted = torch_autograd.wanted_inputs(node)
            unwanted = tuple(port for port, yes in zip(wiring.segment.exits, wanted) if not yes)
            needs = union(list(itertools.compress(wiring.segment.needs, wanted)))
        if self.freed & needs:
            raise RuntimeError(FREED)
        for position, port in enumerate(wiring.hidden_entries, len(wiring.results)):
            seeds[position] = pending.pop((number, port), None)
        found = self._gradients(node, seeds, unwanted)
        if wiring.packs:
            packing.release(self.held)
        if not torch_autograd.backward_keeps_graph():
            self.freed |= needs
            if self.freed == wiring.needs:
                self._free()
        for port in wiring.hidden_exits:
            pending[number, port] = accumulated(pending.get((number, port)), found.pop(port, None))
        if wiring.weights and torch_autograd.have_hooks(wiring.weights):
            torch_autograd.accumulate_in_order(node)
        return found

    def _free(self) -> None:
        self.kept = None
        if self.wiring.segment.slots:  # Otherwise it holds only sizes, and may run again.
            self.whole, self.aliases, self.held = [], [], []

    def _gradients(self, node: Any, seeds: list[Any], unwanted: tuple[int, ...]) -> ByPort:
        """They come from a compiled backward if there is one, and it would be right."""
        backwards, layouts, given = self.call.function.backwards, [], []
        detour = _detour_by_mode()
        for seed in seeds:
            layout = None
            if seed is not None and is_ordinary(seed):
                layout, seed = made_dense(seed)
                given.append(seed)
            elif seed is not None:
                detour = detour or UNUSUAL
            layouts.append(layout)
        if len(unwanted) == len(self.wiring.segment.exits) or all(x is None for x in seeds):
            return {}
        if detour is None:
            request = GradientRequest(self.wiring.number, tuple(layouts), unwanted)
            found = self._compiled(backwards.compiled.get(request, ()), given)
            if isinstance(found, dict):
                backwards.count(None)
                return found
            if isinstance(found, CheckFailed):
                backwards.missing[request] = None
                return self._as_in_eager(node, seeds, unwanted)
        finished = self._as_in_eager(node, seeds, unwanted)
        backwards.count(detour or CHANGED)
        return finished

    def _compiled(
        self, candidates: Sequence[CompiledBackward], seeds: list[Tensor]
    ) -> ByPort | Exception | None:
        """The gradients from the first of these whose conditions hold, or else what went wrong."""
        if candidates and not self._is_unchanged():
            return None
        found: Any = _NOT_COMPILED
        for compiled in candidates:
            found = compiled.run(*seeds, *self.call.numbers.values(), *self.aliases, *self._held())
            if not isinstance(found, Exception):
                return dict(zip(compiled.ports, found))
        return found

    def _as_in_eager(self, node: Any, seeds: list[Any], unwanted: Sequence[int]) -> ByPort:
        segment = self.wiring.segment
        given = {port: seed for port, seed in zip(segment.entries, seeds) if seed is not None}
        edges = zip(segment.exits, node.next_functions)
        wanted = {port: following for port, (following, _) in edges if port not in unwanted}
        graph, finished = self.call.rebuilt(), ByPort()
        try:
            graph.backward(self.wiring.number, given, wanted, finished)
        except RuntimeError as error:
            done = [following for port, following in wanted.items() if port in finished]
            done = list(filter(torch_autograd.will_accumulate, done))
            waiting = [each for port, each in wanted.items() if each and port not in finished]
            if not done or not waiting:
                raise
            # In eager, the weights on the way to the fault have their gradients by then.
            torch_autograd.accumulate_in_order(node)
            self.call.function.backwards.fail_later(error, done[-1], waiting)
        return finished


def _detour_by_mode() -> Detour | None:
    if torch.is_grad_enabled():
        return DIFFERENTIATED
    return UNUSUAL if torch_modes.is_transformed() or torch_modes.autocast_is_on() else None


class Replayed(torch.autograd.Function):
    """For each hidden port it gives an empty tensor, which only tells the engine of the edge."""

    @staticmethod
    def forward(ctx: Any, part: _Part, ports: list[Any], *exits: Tensor) -> tuple[Tensor, ...]:
        ctx.part = part
        ctx.set_materialize_grads(False)
        for port in part.wiring.results:
            ports[port] = ports[port].detach()
        for port in part.wiring.hidden_entries:
            ports[port] = _EMPTY.detach()
        return tuple(map(ports.__getitem__, part.wiring.segment.entries))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        found = ctx.part.backward(ctx, list(gradients))
        return None, None, *map(found.get, ctx.part.wiring.segment.exits)


_apply = torch_autograd.plain_apply(Replayed)
_NOT_COMPILED = CheckFailed("no backward has been compiled for it")
_NONE: tuple[int, ...] = ()
with torch.inference_mode(False):
    _EMPTY = torch.empty(0, dtype=torch.float32, device="cpu")

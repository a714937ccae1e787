"""Running a graph under autograd on the side, to learn what eager's backward pass would be."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from eagertrace.graph.autodiff.limits import OVERWRITES, SAVES_OTHERWISE, StaysUnderAutograd
from eagertrace.graph.autodiff.packing import Saves, saves_of
from eagertrace.graph.autodiff.segments import AutogradGraph, SavedSlot, Segment, edge_of
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.memory import strided_copy
from eagertrace.graph.runtime.python import Run, generate
from eagertrace.ops.private import torch_modes, torch_ops
from eagertrace.ops.private.torch_tensors import storage_id, version_of
from eagertrace.ops.streams import PrivateStreams


class Skeleton(NamedTuple):
    """What holds for the autograd graph of every call."""

    per_weight: bool
    requires_grad: list[bool]  # Of the inputs and constants.
    segments: list[Segment]
    origins: dict[int, int]  # For a slot in memory that the caller can change: that tensor's port.
    whole: set[int]  # Slots that hold an input or a constant itself, and so follow its `.data`.
    packs: bool = False  # All slots go to a checkpoint's hooks, and so none has an origin.

    def origins_of(self, segment: int) -> list[int]:
        """The ports of a segment's slots. Those that it holds whole come first."""
        slots = [slot for slot in self.segments[segment].slots if slot in self.origins]
        slots.sort(key=lambda slot: slot not in self.whole)
        return list(dict.fromkeys(self.origins[slot] for slot in slots))

    def private_slots(self, segment: int) -> list[int]:
        """Those whose memory the caller cannot reach."""
        return [slot for slot in self.segments[segment].slots if slot not in self.origins]


class TrialFailed(Exception):
    """One of the graph's checks or ops has raised on these inputs. Others may do."""


class Trial:
    """One run on stand-ins for the inputs and constants. It leaves no trace."""

    def __init__(
        self, graph: Graph, inputs: Sequence[Any], per_weight: bool, saves: Saves | None = None
    ) -> None:
        """`saves` are what the recorded call has handed to a checkpoint, if it ran in one."""
        self._per_weight, self._saves = per_weight, saves
        self._run = on_any_constants(graph)
        self.stand_ins = _stand_ins(graph, inputs)
        self._sources = list(map(edge_of, self.stand_ins))

    def run(self) -> Skeleton:
        # Eager drops those that no result needs.
        slots = weakref.WeakValueDictionary[int, SavedSlot]()
        versions: list[int] = []
        ports = {id(tensor): port for port, tensor in enumerate(self.stand_ins)}
        whole: set[int] = set()
        packed: list[SavedSlot] = []  # A checkpoint counts those too.
        # If `pack` referred to self, that would close a cycle through autograd which nothing frees.
        is_checkpointed = self._saves is not None

        def pack(tensor: Tensor) -> SavedSlot:
            slot = slots[len(versions)] = SavedSlot(len(versions), tensor.detach())
            versions.append(version_of(tensor))
            if id(tensor) in ports:
                whole.add(slot.index)
            if is_checkpointed:
                packed.append(slot)
            return slot

        with saving(pack, lambda slot: slot.tensor):
            try:
                self.results = self._run(*self.stand_ins)
            except Exception as error:
                raise TrialFailed from error
        self.saved = {index: slot.tensor for index, slot in slots.items()}
        if any(version_of(tensor) != versions[index] for index, tensor in self.saved.items()):
            raise StaysUnderAutograd(OVERWRITES)
        self.autograd = AutogradGraph(
            self._sources, self.results, list(slots.values()), self._per_weight
        )
        flags = [edge is not None for edge in self._sources]
        if self._saves is None:
            return Skeleton(self._per_weight, flags, self.autograd.segments, self._origins(), whole)
        if saves_of(slot.tensor for slot in packed) != self._saves:
            raise StaysUnderAutograd(SAVES_OTHERWISE)
        return Skeleton(self._per_weight, flags, self.autograd.segments, {}, set(), packs=True)

    def _origins(self) -> dict[int, int]:
        ports: dict[int, int] = {}
        for port, tensor in enumerate((*self.stand_ins, *self.results)):
            if isinstance(tensor, Tensor):
                ports.setdefault(storage_id(tensor), port)
        storages = {index: storage_id(tensor) for index, tensor in self.saved.items()}
        return {index: ports[storage] for index, storage in storages.items() if storage in ports}


def _stand_ins(graph: Graph, inputs: Sequence[Any]) -> list[Any]:
    """Each has a storage to itself, by which the saved tensors are told apart."""
    tensors = [*inputs, *(value.data for value in graph.constants)]
    storages: set[int] = set()
    for port, value in enumerate((*graph.inputs, *graph.constants)):
        if not value.is_number:
            tensor = tensors[port].detach()
            if value.is_written or storage_id(tensor) in storages:
                tensor = strided_copy(tensor)
            storages.add(storage_id(tensor))
            tensors[port] = tensor.requires_grad_(tensors[port].requires_grad)
    return tensors


def on_any_constants(graph: Graph) -> Run:
    """The graph as torch ops that autograd follows. It takes its constants after its inputs."""
    graph = graph.copy()
    graph.inputs, graph.constants = graph.inputs + graph.constants, []
    return generate(graph, autograd=True)


@contextlib.contextmanager
def saving(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> Iterator[None]:
    """Have autograd save through these, and the same tensors whatever the caller's settings are."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, unpack))
        if not torch.backends.cuda.flash_sdp_enabled():  # An attention node stands for that kernel.
            stack.enter_context(sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]))
        yield


@contextlib.contextmanager
def on_the_side() -> Iterator[None]:
    """Ops in here draw from streams of their own, and no mode of the caller's sees them.

    Under any mode some of torch's ops go another way, so even a run that draws nothing needs this.
    """
    with torch_modes.without_autocast(), torch_ops.only_mode(PrivateStreams()):
        yield

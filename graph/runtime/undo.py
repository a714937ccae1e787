"""A replay that fails must have done nothing, since the call is then made again."""

import ctypes

import torch
from torch import Tensor

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node
from eagertrace.ops.private import torch_layout
from eagertrace.ops.private.torch_modes import default_generator


def undo_points(graph: Graph) -> tuple[set[Node], Node | None]:
    """The nodes whose effects a later failure must undo, and the first whose effects stay."""
    nodes = graph.nodes
    last_risk = max((n for n, node in enumerate(nodes) if node.may_raise), default=-1)
    undoable: set[Node] = set()
    for position, node in enumerate(nodes):
        if node.op.foreign:
            return undoable, node
        if node.has_outside_effects:
            if position + node.op.raises_first > last_risk:
                return undoable, node
            undoable.add(node)
    return undoable, None


class Journal:
    """What one replay has changed so far."""

    def __init__(self) -> None:
        self._tensors: list[tuple[Tensor, Tensor]] = []
        self._streams: dict[torch.Generator, Tensor] = {}
        self._drawn_to: dict[torch.Generator, bytes] = {}  # The state after its latest draw.
        self._shared: set[torch.Generator] = set()  # Another thread has drawn from these since.
        self._is_open = True

    def keep(self, tensor: Tensor) -> None:
        memory = tensor.data  # Putting the values back is no write that autograd should see.
        for dim, step in enumerate(tensor.stride()):
            if step == 0 and tensor.shape[dim] > 1:
                memory = memory.narrow(dim, 0, 1)
        self._tensors.append((memory, memory.clone()))

    def keep_stream(self, generator: torch.Generator | None, device: torch.device | None) -> None:
        generator = generator or default_generator(device)
        if generator not in self._streams:
            self._streams[generator] = generator.get_state()
        self._look_for_other_draws(generator)

    def note_draw(self, generator: torch.Generator | None, device: torch.device | None) -> None:
        generator = generator or default_generator(device)
        self._drawn_to[generator] = _state_bytes(generator)

    def _look_for_other_draws(self, generator: torch.Generator) -> None:
        if generator in self._drawn_to and self._drawn_to.pop(generator) != _state_bytes(generator):
            self._shared.add(generator)

    def close(self) -> None:
        """What follows cannot be undone."""
        self._is_open = False

    def undo(self) -> bool:
        if self._is_open:
            for memory, values in reversed(self._tensors):
                memory.copy_(values)
            for generator, state in self._streams.items():
                self._look_for_other_draws(generator)
                if generator not in self._shared:  # The other thread's numbers would come again.
                    generator.set_state(state)
        return self._is_open


def _state_bytes(generator: torch.Generator) -> bytes:
    if generator is torch.default_generator and (twister := torch_layout.default_twister()):
        return twister.raw
    state = generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.nbytes)  # No op, which a recorder would see.

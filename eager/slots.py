"""Slots: state that belongs to another tensor, such as an optimizer's momentum for a weight."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from eagertrace import ops
from eagertrace.eager.data import copy_of
from eagertrace.eager.names import name_of, named, scoped
from eagertrace.ops.symbolic import Symbol


def create_slot(primary: Any, value: Any, name: str) -> Any:
    """A copy of `value` on the primary's device, named `<scope>/<primary's name>/<name>`.

    For a graph value it is state of that graph, which `ops.assign` changes. If `value` is a graph
    value too, the first run sets it.
    """
    full_name = scoped(f"{name_of(primary) or 'tensor'}/{name}")
    if isinstance(value, Symbol):
        return value.state(value, full_name)
    slot = copy_of(value, device=primary.device)
    return primary.state(slot, full_name) if isinstance(primary, Symbol) else named(slot, full_name)


def create_zeros_slot(primary: Any, name: str, dtype: torch.dtype | None = None) -> Any:
    """A slot of zeros with the primary's shape, and its dtype unless another is given."""
    is_known = primary.dtype and primary.shape is not None and None not in primary.shape
    if is_known and not isinstance(primary, Tensor):
        return create_slot(primary, torch.zeros(primary.shape, dtype=dtype or primary.dtype), name)
    return create_slot(primary, ops.zeros_like(primary, dtype=dtype), name)


class Slots:
    """A set of slots, each made when it is first asked for.

    Given a module, it names the slots of its parameters and buffers as `state_dict` names those.
    """

    def __init__(self, module: nn.Module | None = None) -> None:
        tensors = [*module.named_parameters(), *module.named_buffers()] if module else []
        self._primary_names = {tensor: name for name, tensor in tensors}
        self._slots: dict[Tensor, dict[str, Tensor]] = {}
        self._named: dict[str, Tensor] = {}
        self._loaded: dict[str, Tensor] = {}  # For slots that have not been asked for yet.

    def get(self, primary: Tensor, name: str, value: Any) -> Tensor:
        """The primary's slot of that name. It starts as a copy of `value`."""
        slot = self._slots.get(primary, {}).get(name)
        return self._create(primary, name, value) if slot is None else slot

    def zeros(self, primary: Tensor, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """The primary's slot of that name. It starts as zeros."""
        slot = self._slots.get(primary, {}).get(name)
        if slot is None:
            slot = self._create(primary, name, torch.zeros_like(primary, dtype=dtype))
        return slot

    def _create(self, primary: Tensor, name: str, value: Any) -> Tensor:
        owner = self._primary_names.get(primary) or name_of(primary) or "tensor"
        full_name, count = scoped(f"{owner}/{name}"), 0
        while full_name in self._named:
            count += 1
            full_name = scoped(f"{owner}_{count}/{name}")
        slot = named(copy_of(value, device=primary.device), full_name)
        if full_name in self._loaded:
            _check_fits(full_name, slot, self._loaded[full_name])
            slot.copy_(self._loaded.pop(full_name))
        self._named[full_name] = self._slots.setdefault(primary, {})[name] = slot
        return slot

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._named.values())

    def __len__(self) -> int:
        return len(self._named)

    def state_dict(self) -> dict[str, Tensor]:
        """The slots by name. As in a module's, the tensors share memory with the live ones."""
        return {name: slot.detach() for name, slot in (self._loaded | self._named).items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Copy values into the slots, now or when they are made. On an error nothing changes."""
        if missing := [name for name in self._named if name not in state]:
            raise KeyError(f"The state has no value for the slots {', '.join(missing)}.")
        for name, slot in self._named.items():
            _check_fits(name, slot, state[name])
        self._loaded = {name: copy_of(state[name]) for name in state if name not in self._named}
        with torch.no_grad():
            for name, slot in self._named.items():
                slot.copy_(state[name])


def _check_fits(name: str, slot: Tensor, value: Tensor) -> None:
    if value.shape != slot.shape:
        raise ValueError(
            f"The slot {name} has the shape {list(slot.shape)}, not {list(value.shape)}."
        )

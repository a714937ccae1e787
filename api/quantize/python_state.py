"""The Python side of a model, which runs only while its graph is recorded."""

from __future__ import annotations

from torch import Tensor, nn
from torch.utils.hooks import BackwardHook

from eagertrace.ops.private.torch_catalog import OLD_BACKWARD_HOOK
from eagertrace.tracing.watch import places
from eagertrace.tracing.watch.footprint import Footprint
from eagertrace.tracing.watch.listener import Obstacle
from eagertrace.tracing.watch.places import Place

_BACKWARD_HOOKS = (BackwardHook.setup_output_hook, OLD_BACKWARD_HOOK)


def put_back_derived_weights(model: nn.Module, footprint: Footprint) -> Footprint:
    """The graph makes those anew in each call, so keeping one in its module is no effect."""
    derived = [place for place in footprint.changes if _is_derived_weight(model, place)]
    for place in derived:
        place.owner.value[place.key] = place.value
    return footprint._replace(changes=[each for each in footprint.changes if each not in derived])


def effect_of(footprint: Footprint) -> Obstacle | None:
    """What a call did besides computing with tensors, so that its graph cannot stand for it."""
    if footprint.changes and footprint.overlooked is None:
        change = footprint.changes[0]
        name = places.place_name(change.owner, change.reader, change.key)
        return Obstacle(f"it changes {name or 'a global variable'}", "")
    return footprint.overlooked


def has_backward_hooks(footprint: Footprint) -> bool:
    ran = {id(read.owner) for read in footprint.reads if read.place.reader is places.definition}
    return any(id(function) in ran for function in _BACKWARD_HOOKS)


def _is_derived_weight(model: nn.Module, place: Place) -> bool:
    """The hooks of `prune` and `weight_norm` make `weight` of `weight_orig` or `weight_v`."""
    owners = (module for module in model.modules() if vars(module) is place.owner.value)
    names = (name for module in owners for name, _ in module.named_parameters(recurse=False))
    is_replaced = isinstance(place.value, Tensor)
    return is_replaced and any(name.rpartition("_")[0] == place.key for name in names)


def state_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers, and the tensors that are plain attributes."""
    return dict([*model.named_parameters(), *model.named_buffers()]) | _tensor_attributes(model)


def _tensor_attributes(model: nn.Module) -> dict[str, Tensor]:
    return {
        f"{path}.{name}".removeprefix("."): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor)
    }

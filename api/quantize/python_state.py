"""The Python side of a model, which runs only while its graph is recorded."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from eagertrace.tracing.graph import Graph
from eagertrace.tracing.guards.plan import Lessons
from eagertrace.tracing.record.recorder import Recorder
from eagertrace.tracing.watch.listener import Obstacle

_DEPTH = 3  # From a module's attributes to the items of a list in its configuration.
_PLAIN = (bool, int, float, str, type(None))
_ADVICE = (
    "A prepared model runs its graph, and neither its Python nor backward hooks. Return the "
    "tensors that you need, keep state in buffers, and draw random numbers with torch."
)


def settings_of(model: nn.Module) -> list[Any]:
    """What the modules' attributes hold, hooks and modes included, as one flat list."""
    found: list[Any] = []
    for module in model.modules():
        found.append(type(module))
        _collect(vars(module), found, _DEPTH + 1)
    return found


def _collect(value: Any, found: list[Any], depth: int) -> None:
    if not depth or isinstance(value, (*_PLAIN, Tensor, types.ModuleType)) or callable(value):
        found.append(value)
    elif isinstance(value, dict):
        found.append(len(value))
        for key, item in value.items():
            found.append(key)
            _collect(item, found, depth - 1)
    elif isinstance(value, list | tuple | set):
        found.append(len(value))
        for item in value:
            _collect(item, found, depth - 1)
    else:
        found.append(value)
        _collect(getattr(value, "__dict__", None), found, depth)


def key_of(settings: list[Any], state: Iterable[Tensor]) -> tuple[Any, ...]:
    """Equal for settings that give the same graph. It holds only while they are kept alive."""
    inputs = {id(tensor) for tensor in state}
    return tuple(
        (type(x), x) if type(x) in _PLAIN else id(x) for x in settings if id(x) not in inputs
    )


def unrepeatable(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Obstacle | None:
    """Call a model, and tell what its Python does that its graph would not."""
    before = _tensor_attributes(model)
    recorder = Recorder(Graph(type(model).__name__), (model, args, kwargs), Lessons(), guards=True)
    with contextlib.closing(recorder):
        recorder.watch.finish(recorder.run(), list(recorder.tape.outside.values()))
        obstacle = recorder.watch.obstacle
    if obstacle is not None:
        return Obstacle(obstacle.reason, _ADVICE, obstacle.where)
    for name, tensor in _tensor_attributes(model).items():
        if tensor is not before.get(name) and not _is_derived_weight(model, name):
            return Obstacle(f"it stores a new tensor in {name}", _ADVICE)
    return None


def _is_derived_weight(model: nn.Module, name: str) -> bool:
    """The hooks of `prune` and `weight_norm` make `weight` of `weight_orig` or `weight_v`."""
    return any(each.rpartition("_")[0] == name for each, _ in model.named_parameters())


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

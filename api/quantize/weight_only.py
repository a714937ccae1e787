"""Store a model's linear layers and embeddings in 8 or 4 bits. Activations stay floats."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from eagertrace.quantize.model_graph import copy_of
from eagertrace.quantize.skipping import check_patterns, is_among, patterns_of
from eagertrace.quantize.weight_only_layers import QuantizedWeight, quantized_class

_Model = TypeVar("_Model", bound=nn.Module)


def weights(
    model: _Model, bits: int = 8, group_size: int = 32, skip: str | Iterable[str] = ()
) -> _Model:
    """A copy of the model whose linear layers and embeddings are stored in 8 or 4 bits.

    Each `group_size` weights of a row share a scale. `skip` names the layers that stay in float:
    by their paths, those of modules around them, or globs. So do the layers tied to those.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"weights takes a module, not {type(model).__name__}.")
    if type(bits) is not int or bits not in (4, 8):
        raise ValueError(f"bits is 8 or 4, not {bits!r}.")
    if type(group_size) is not int or group_size < 1:
        raise ValueError(f"group_size is a positive integer, not {group_size!r}.")
    ties = _tied_layers(model, patterns_of(skip))
    with torch.inference_mode(False), torch.no_grad():
        # The large weights are shared for now, and are then taken out of the copy.
        shared = [_weight(model, name) for names in ties for name in names]
        small: Any = copy_of(model, shared)
        for names in ties:
            layers = dict.fromkeys(map(small.get_submodule, names))
            weight = _finite(_weight(model, names[0]), names[0] or type(model).__name__)
            quantized = QuantizedWeight(weight, bits, group_size, all(map(_is_transposed, layers)))
            for layer in layers:
                del layer.weight
                layer.__class__ = quantized_class(layer.__class__)
                layer.quantized_weight = quantized.train(layer.training)
    return small


def _weight(model: nn.Module, name: str) -> Any:
    return model.get_submodule(name).weight


def _tied_layers(model: nn.Module, skip: tuple[str, ...]) -> list[list[str]]:
    """For each weight to quantize, the paths of the layers that have it."""
    holders = collections.defaultdict[Hashable, list[tuple[str, str]]](list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        if nn.parameter.is_lazy(weight) or weight.is_meta:
            raise ValueError(f"{name} has no values yet. Load or initialise the model first.")
        path, _, key = name.rpartition(".")
        holders[_identity(weight)].append((path, key))
    layers = [name for name, each in model.named_modules(remove_duplicate=False) if _is_layer(each)]
    if not layers:
        raise ValueError(f"{type(model).__name__} has no linear layer and no embedding in float.")
    check_patterns(model, skip, layers)
    wanted = {(name, "weight") for name in layers if not is_among(f"{name}.weight", skip)}
    return [[path for path, _ in tie] for tie in holders.values() if wanted.issuperset(tie)]


def _identity(weight: Tensor) -> Hashable:
    """Two parameters may also be tied by their memory."""
    if weight.layout is not torch.strided:
        return id(weight)
    return weight.device, weight.data_ptr(), weight.dtype, weight.shape, weight.stride()


def _is_layer(module: nn.Module) -> bool:
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if weight is None or weight.ndim != 2 or not weight.is_floating_point() or not weight.numel():
        return False
    if isinstance(module, nn.Embedding):
        return module.max_norm is None  # With one, it writes to its weight.
    return isinstance(module, nn.Linear) or _is_transposed(module)


def _is_transposed(module: nn.Module) -> bool:
    """Whether it has the parameters of `x @ weight + bias`, and no others."""
    shapes = {name: each.shape for name, each in module.named_parameters()}
    is_affine = shapes.keys() == {"weight", "bias"} and shapes["bias"] == shapes["weight"][1:]
    return is_affine and not isinstance(module, nn.Linear | nn.Embedding)


def _finite(weight: Tensor, name: str) -> Tensor:
    if not torch.stack(weight.aminmax()).float().isfinite().all():
        raise ValueError(f"The weight of {name} is not finite: it holds NaN or infinity.")
    return weight

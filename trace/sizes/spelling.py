"""Torch functions that would fix a symbolic size, or fall into pieces on one, spelled otherwise.

Being there at all, this mode also keeps transformer layers off their fused paths.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from eagertrace.ops.private import torch_fakes

_DTYPES = {torch.SymInt: torch.int64, torch.SymFloat: None}
# Torch's Python stand-ins for these call other ops than a real call does.
_KEPT_WHOLE = (
    *(F.batch_norm, F.instance_norm, F.dropout),
    *(torch.batch_norm, torch.instance_norm, torch.dropout),
)
_UPSAMPLING = {
    ("nearest", 1): "upsample_nearest1d",
    ("nearest", 2): "upsample_nearest2d",
    ("nearest", 3): "upsample_nearest3d",
    ("linear", 1): "upsample_linear1d",
    ("bilinear", 2): "upsample_bilinear2d",
    ("bicubic", 2): "upsample_bicubic2d",
    ("trilinear", 3): "upsample_trilinear3d",
}


class Spelling(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, result = kwargs or {}, None
        if function is Tensor.__getitem__:
            result = _index(*args)
        elif function in (torch.tensor, torch.as_tensor) and _is_lone_size(args):
            dtype = kwargs.get("dtype") or _DTYPES[type(args[0])] or torch.get_default_dtype()
            result = torch.full((), args[0], dtype=dtype, device=kwargs.get("device"))
        elif function is F.interpolate:
            result = _interpolate(*args, **kwargs)
        elif function in _KEPT_WHOLE:
            with torch_fakes.without_python_dispatcher():
                result = function(*args, **kwargs)
        return function(*args, **kwargs) if result is None else result


def _is_lone_size(args: tuple[Any, ...]) -> bool:
    return len(args) == 1 and type(args[0]) in _DTYPES


def _index(x: Tensor, key: Any) -> Tensor | None:
    """`x[:, length - 1]` as a slice of everything, and then a selection."""
    parts = list(key) if isinstance(key, tuple) else [key]
    places = [n for n, part in enumerate(parts) if isinstance(part, torch.SymInt)]
    kinds = (int, slice, torch.SymInt, type(None), type(...))
    if not places or not all(type(part) in kinds for part in parts):
        return None
    place = places[0]
    before, after = parts[:place], parts[place + 1 :]
    if any(part is ... for part in before):
        dim = -1 - sum(part is None or type(part) is slice for part in after)
    else:
        dim = sum(part is None or type(part) is slice for part in before)
    rest = (*before, slice(None), *after)
    kept = _index(x, rest) if len(places) > 1 else x[rest]
    assert kept is not None
    return kept.select(dim, parts[place])


def _interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor | None:
    rank = input.ndim - 2
    if antialias or (mode, rank) not in _UPSAMPLING:
        return None
    given = scale_factor if size is None else size
    listed = list(given) if isinstance(given, list | tuple) else [given] * rank
    scales: list[Any] = [None] * rank
    if size is None:
        scales = scales if recompute_scale_factor else [float(scale) for scale in listed]
        listed = [_scaled(length, scale) for length, scale in zip(input.shape[2:], listed)]
    corners = [] if mode == "nearest" else [bool(align_corners)]
    overload = getattr(torch.ops.aten, _UPSAMPLING[mode, rank]).default
    with torch_fakes.without_python_dispatcher():
        return overload(input, listed, *corners, *scales)


def _scaled(length: Any, scale: float) -> Any:
    return length * int(scale) if scale == int(scale) else math.floor(length * scale)


def lstm_layer(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """As torch's C++ calls it. Its Python stand-in gives the states one more dimension."""
    states = [state.squeeze(0) for state in rest[4:6]]
    layer = torch.ops.aten.mkldnn_rnn_layer.default
    sequence, hidden, cell, workspace = layer(x, *rest[:4], *states, *rest[6:])
    return sequence, hidden.unsqueeze(0), cell.unsqueeze(0), workspace

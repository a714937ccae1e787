"""Every op, under torch's name. Tensors in: it runs now. Graph values in: it adds a node."""

import torch

from eagertrace.ops import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    checks,
    comparison,
    convolution,
    copies,
    creation,
    elementary,
    foreach,
    gradients,
    indexing,
    layer_gradients,
    losses,
    matrix,
    normalisation,
    optimizers,
    pooling,
    quantization,
    randomness,
    rearranging,
    reduction,
    sizes,
    state,
    views,
    weight_only,
)
from eagertrace.ops.custom import define
from eagertrace.ops.registry import REGISTRY, Op

__all__ = ["Op", "define", *REGISTRY]
# An op is public as soon as it is declared, so adding one touches only its family's file.
globals().update(REGISTRY)


def __getattr__(name: str) -> Op:
    """Users' ops, which are defined later."""
    if name not in REGISTRY:
        advice = (
            f" On tensors, use torch.{name}: it is traced too." if name in torch.__all__ else ""
        )
        raise AttributeError(f"eagertrace.ops has no op {name!r}.{advice}")
    return REGISTRY[name]

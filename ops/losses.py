"""Loss functions."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eagertrace.ops.formula import Array, Math, along
from eagertrace.ops.onnx import Onnx, Wire, aten_exports
from eagertrace.ops.registry import FALLBACK_FACTS, OTHER, POINTWISE, Args, aten, op
from eagertrace.ops.samples import Call, call, floats, integers, positives

REDUCTIONS = ("none", "mean", "sum")  # By the numbers that ATen gives them.


def _pairs() -> list[Call]:
    return [call(floats(3, 19), floats(3, 19), reduction=reduction) for reduction in REDUCTIONS]


def _classes() -> list[Call]:
    return [
        call(floats(6, 5), integers(5, 6)),
        call(floats(6, 5), integers(5, 6), positives(5), ignore_index=2, reduction="sum"),
    ]


def _reduced(losses: Array, reduction: str | int) -> Array:
    name = REDUCTIONS[reduction] if isinstance(reduction, int) else reduction
    return losses if name == "none" else losses.mean() if name == "mean" else losses.sum()


@op(OTHER, samples=_pairs)
def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The squared error."""
    return F.mse_loss(input, target, reduction=reduction)


@mse_loss.scalar
def _(math: Math, x: Array, target: Array, reduction: str) -> Array:
    error = x - target
    return _reduced(error * error, reduction)


@mse_loss.stands_for("mse_loss")
def _(input: Any, target: Any, reduction: int) -> Args | None:
    fits = input.shape == target.shape  # F.mse_loss would warn about others.
    return mse_loss.bind(input, target, reduction=REDUCTIONS[reduction]) if fits else None


@op(OTHER, samples=_pairs)
def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The absolute error."""
    return F.l1_loss(input, target, reduction=reduction)


l1_loss.scalar(lambda math, x, target, reduction: _reduced(math.abs(x - target), reduction))


@op(OTHER, samples=_pairs)
def smooth_l1_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """The squared error below `beta`, and the absolute error above."""
    return F.smooth_l1_loss(input, target, reduction=reduction, beta=beta)


@smooth_l1_loss.scalar
@aten(OTHER, "smooth_l1_loss")
def _(math: Math, x: Array, target: Array, reduction: str | int, beta: float) -> Array:
    error = math.abs(x - target)
    losses = math.where(error < beta, 0.5 * error * error / beta, error - 0.5 * beta)
    return _reduced(losses, reduction)


@aten(POINTWISE, "xlogy.Tensor")
def _(math: Math, x: Array, y: Array) -> Array:
    """The Kullback-Leibler divergence is made of this."""
    return math.where((x == 0) & (y == y), 0, x * math.log(y))


@aten(OTHER, "huber_loss")
def _(math: Math, x: Array, target: Array, reduction: int, delta: float) -> Array:
    error = math.abs(x - target)
    losses = math.where(error < delta, 0.5 * error * error, delta * (error - 0.5 * delta))
    return _reduced(losses, reduction)


@op(OTHER, samples=_pairs)
def binary_cross_entropy_with_logits(
    input: Tensor, target: Tensor, *, reduction: str = "mean"
) -> Tensor:
    """The cross entropy between the sigmoid of `input` and target probabilities."""
    return F.binary_cross_entropy_with_logits(input, target, reduction=reduction)


@aten(OTHER, "binary_cross_entropy_with_logits")
def _logistic_loss(
    math: Math, x: Array, target: Array, weight: Any, positive: Any, reduction: str | int
) -> Array:
    log_sigmoid = math.minimum(x, 0) - math.log1p(math.exp(-math.abs(x)))
    if positive is not None:
        log_sigmoid = log_sigmoid * ((positive - 1) * target + 1)
    losses = (1 - target) * x - log_sigmoid
    return _reduced(losses if weight is None else losses * weight, reduction)


@binary_cross_entropy_with_logits.scalar
def _(math: Math, x: Array, target: Array, reduction: str) -> Array:
    return _logistic_loss(math, x, target, None, None, reduction)


@aten(OTHER, "binary_cross_entropy", may_raise=True)
def _(math: Math, x: Array, target: Array, weight: Array | None, reduction: int) -> Array:
    if x.shape != target.shape:
        return NotImplemented
    math.require((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1), ValueError)
    return _cross_entropy_of_two(math, x, target, weight, reduction)


def _cross_entropy_of_two(
    math: Math, x: Array, target: Array, weight: Any, reduction: int
) -> Array:
    hit, miss = (math.maximum(log, -100) for log in (math.log(x), math.log1p(-x)))
    losses = (target - 1) * miss - target * hit
    return _reduced(losses if weight is None else losses * weight, reduction)


@op(OTHER, may_raise=True, samples=_classes)
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """The negated log-probability of each target class."""
    return F.nll_loss(input, target, weight, ignore_index=ignore_index, reduction=reduction)


def class_weights(
    math: Math, x: Array, target: Array, weight: Array | None, ignore_index: int
) -> tuple[Array, Array, Array]:
    """For each target, in the rank of `x`: whether it counts, a valid class, and its weight."""
    target = target.unsqueeze(1)
    counts = target != ignore_index
    classes = math.where(counts, target, 0)
    if weight is not None:
        return counts, classes, math.take(along(weight, 1, x.ndim), {1: classes})
    math.require((classes >= 0) & (classes < x.shape[1]), IndexError)
    return counts, classes, math.full((), 1, x.dtype)


@aten(OTHER, "nll_loss_forward nll_loss2d_forward", may_raise=True)
def _nll(
    math: Math, x: Array, target: Array, weight: Any, reduction: int, ignore_index: int
) -> tuple[Array, Array]:
    """The loss, and the weight of the targets that count."""
    if x.ndim < 2:
        return NotImplemented
    counts, classes, weights = class_weights(math, x, target, weight, ignore_index)
    losses = math.where(counts, -math.take(x, {1: classes}) * weights, 0)
    if REDUCTIONS[reduction] == "none":
        return losses, 0
    total, total_weight = losses.sum(), math.where(counts, weights, 0).sum()
    return total / total_weight if REDUCTIONS[reduction] == "mean" else total, total_weight


@nll_loss.scalar
def _(math: Math, x: Array, target: Array, weight: Any, ignore_index: int, reduction: str) -> Any:
    return _nll(math, x, target, weight, REDUCTIONS.index(reduction), ignore_index)


@nll_loss.stands_for("nll_loss_forward")
def _(input: Any, target: Any, weight: Any, reduction: int, ignore_index: int) -> Args:
    return nll_loss.bind(
        input, target, weight, ignore_index=ignore_index, reduction=REDUCTIONS[reduction]
    )


@op(OTHER, may_raise=True, samples=_classes)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross entropy between the softmax of `input` and target classes."""
    return F.cross_entropy(
        input,
        target,
        weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )


# These formulas read the same on wires.
for _loss in mse_loss, l1_loss, smooth_l1_loss, binary_cross_entropy_with_logits:
    _loss.exports(_loss.formula)
aten_exports("mse_loss")(mse_loss.formula)
for _name in "smooth_l1_loss", "huber_loss", "binary_cross_entropy_with_logits":
    aten_exports(_name)(FALLBACK_FACTS[_name]["formula"])
aten_exports("binary_cross_entropy")(_cross_entropy_of_two)


@aten_exports("soft_margin_loss")
def _(onnx: Onnx, x: Wire, target: Wire, reduction: int) -> Wire:
    return _reduced(onnx.log1p(onnx.exp(-x * target)), reduction)


@aten_exports("nll_loss_forward nll_loss2d_forward")
def _export_nll(
    onnx: Onnx, x: Wire, target: Wire, weight: Wire, reduction: int, ignore_index: int
) -> Any:
    if x.ndim < 2:
        x, target = x.unsqueeze(0), target.flatten()
    counts = target != ignore_index
    classes = onnx.where(counts, target.to(torch.int64), 0)
    picked = onnx("GatherElements", x, classes.unsqueeze(1), axis=1).squeeze(1)
    weights = onnx.where(counts, 1 if weight is None else onnx("Gather", weight, classes), 0)
    losses = onnx.where(counts, -picked * weights, 0)
    if REDUCTIONS[reduction] == "none":
        return losses if onnx.shape else losses.squeeze(0)
    return losses.sum() / weights.sum() if REDUCTIONS[reduction] == "mean" else losses.sum()


@nll_loss.exports
def _(onnx: Onnx, x: Wire, target: Wire, weight: Wire, ignore_index: int, reduction: str) -> Any:
    return _export_nll(onnx, x, target, weight, REDUCTIONS.index(reduction), ignore_index)

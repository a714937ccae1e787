"""The updates of torch's stock optimizers, each for a group of parameters.

Parameters are named as in the optimizer's state and groups. State that the options do not call
for is an empty list. In the formulas a number may be an array, since a rate can be an input,
and so they branch on none: a momentum can fall to zero, which in torch turns its buffer off.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.rmsprop import rmsprop
from torch.optim.sgd import sgd

from eagertrace.ops.arithmetic import lerp
from eagertrace.ops.formula import Array, Math
from eagertrace.ops.registry import OTHER, Args, op
from eagertrace.ops.samples import Call, call, floats, positives
from eagertrace.ops.variables.expressions import Expr


def _pair(make: Any = floats) -> list[Tensor]:
    return [make(3, 19), make(5)]


def _steps() -> list[Tensor]:
    return [torch.tensor(3.0), torch.tensor(0.0)]


def _like(math: Math, number: Any, x: Array) -> Array:
    """Numbers are combined in float64, as Python does, and only then rounded to a tensor's type."""
    return math.full(
        (), number if isinstance(number, int | float | Expr) else number.reshape([]), x.dtype
    )


def _option(math: Math, number: Any) -> Any:
    """A number that varies is compared as an array."""
    return math.full((), number, torch.float64) if isinstance(number, Expr) else number


def _plus(math: Math, x: Array, alpha: Any, other: Array) -> Array:
    """`x.add(other, alpha=alpha)`."""
    return math.fma(other, _like(math, alpha, x), x)


def _has_repeats(*lists: Sequence[Array]) -> bool:
    """Torch takes each stage through all tensors, or each tensor through all stages. With one
    that is listed twice that matters, and so the update is left to torch."""
    arrays = [id(array) for each in lists for array in each]
    return len(set(arrays)) < len(arrays)


def _towards(math: Math, average: Array, x: Array, decay: Any) -> Array:
    assert lerp.formula is not None
    return lerp.formula(math, average, x, _like(math, 1 - decay, x))


def _mean_square(math: Math, average: Array, x: Array, decay: Any) -> Array:
    return math.fma(x * _like(math, 1 - decay, x), x, average * _like(math, decay, x))


def _decayed(math: Math, grad: Array, param: Array, weight_decay: Any, maximize: bool) -> Array:
    grad = -grad if maximize else grad
    return math.where(
        _option(math, weight_decay) == 0, grad, _plus(math, grad, weight_decay, param)
    )


def _stored(math: Math, state: Array, x: Array) -> Array:
    math.write(state, x)
    return x


def _sgd_writes(args: Args) -> tuple[str, ...]:
    """Torch's foreach code adds Nesterov's term to the gradient itself, unless it has a copy."""
    spoils = args["nesterov"] and args["foreach"] is not False and not args["maximize"]
    return "params", "momentum_buffer", *["grads"] * spoils


def _sgd_samples() -> list[Call]:
    return [
        call(_pair(), _pair(), [], 0.1, 0, 0.0, 0),
        call(_pair(), _pair(), _pair(), 0.1, 0.9, 0.0, 0.01, nesterov=True),
        call(_pair(), _pair(), _pair(), 0.1, 0.9, 0.2, 0, maximize=True),
    ]


@op(OTHER, writes=_sgd_writes, samples=_sgd_samples)
def sgd_update(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    momentum_buffer: Sequence[Tensor],
    lr: float,
    momentum: float,
    dampening: float,
    weight_decay: float,
    *,
    nesterov: bool = False,
    maximize: bool = False,
    foreach: bool | None = None,
    fused: bool | None = None,
) -> None:
    """A step of `torch.optim.SGD`."""
    sgd(
        list(params),
        list(grads),
        list(momentum_buffer),
        foreach=foreach,
        fused=fused,
        weight_decay=weight_decay,
        momentum=momentum,
        lr=lr,
        dampening=dampening,
        nesterov=nesterov,
        maximize=maximize,
    )


@sgd_update.scalar
def _(math: Math, params: Array, grads: Array, velocities: Array, *options: Any) -> Any:
    lr, momentum, dampening, weight_decay, nesterov, maximize, foreach, _ = options
    if _has_repeats(params, velocities, grads if nesterov else ()):
        return NotImplemented
    for n, param in enumerate(params):
        math.fence()
        direction = grad = _decayed(math, grads[n], param, weight_decay, maximize)
        if velocities:
            inertia = velocities[n] * _like(math, momentum, param)
            velocity = _plus(math, inertia, 1 - dampening, grad)
            math.write(
                velocities[n], math.where(_option(math, momentum) == 0, velocities[n], velocity)
            )
            ahead = _plus(math, grad, momentum, velocity) if nesterov else velocity
            direction = math.where(_option(math, momentum) == 0, grad, ahead)
        if nesterov and foreach and not maximize:
            math.write(grads[n], math.where(_option(math, weight_decay) == 0, direction, grads[n]))
        math.write(param, _plus(math, param, -lr, direction))
    return None


def _adam_samples() -> list[Call]:
    def tensors(amsgrad: bool) -> tuple[Any, ...]:
        return _pair(), _pair(), _pair(), _pair(positives), _pair(positives) * amsgrad, _steps()

    return [
        call(*tensors(False), 0.1, 0.9, 0.999, 0, 1e-8),
        call(*tensors(True), 0.1, 0.4, 0.9, 0.1, 1e-3, amsgrad=True, maximize=True),
        call(*tensors(False), 0.1, 0.0, 0.9, 0.1, 1e-8, decoupled_weight_decay=True),
    ]


@op(
    OTHER,
    writes=("params", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step"),
    samples=_adam_samples,
)
def adam_update(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avg: Sequence[Tensor],
    exp_avg_sq: Sequence[Tensor],
    max_exp_avg_sq: Sequence[Tensor],
    step: Sequence[Tensor],
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    *,
    amsgrad: bool = False,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
    foreach: bool | None = None,
    fused: bool | None = None,
) -> None:
    """A step of `torch.optim.Adam` or `AdamW`."""
    adam(
        list(params),
        list(grads),
        list(exp_avg),
        list(exp_avg_sq),
        list(max_exp_avg_sq),
        list(step),
        foreach=foreach,
        fused=fused,
        has_complex=any(param.is_complex() for param in params),
        decoupled_weight_decay=decoupled_weight_decay,
        amsgrad=amsgrad,
        beta1=beta1,
        beta2=beta2,
        lr=lr,
        weight_decay=weight_decay,
        eps=eps,
        maximize=maximize,
    )


@adam_update.scalar
def _(math: Math, params: Array, grads: Array, means: Array, squares: Array, *args: Any) -> Any:
    peaks, steps, lr, beta1, beta2, weight_decay, eps, _, maximize, is_decoupled, *_ = args
    if _has_repeats(params, means, squares, peaks, steps):
        return NotImplemented
    corrections = []
    for step, param in zip(steps, params):
        count = _stored(math, step, step + 1).to(torch.float64)
        first, second = (
            1 - math.exp(count * math.log(_like(math, beta, count))) for beta in (beta1, beta2)
        )
        corrections.append([_like(math, x, param) for x in (lr / first, 1 / math.sqrt(second))])
    for n, (param, (rate, correction)) in enumerate(zip(params, corrections)):
        math.fence()
        grad = _decayed(math, grads[n], param, 0 if is_decoupled else weight_decay, maximize)
        mean = _stored(math, means[n], _towards(math, means[n], grad, beta1))
        square = _stored(math, squares[n], _mean_square(math, squares[n], grad, beta2))
        if peaks:
            square = _stored(math, peaks[n], math.maximum(peaks[n], square))
        change = mean * rate / math.fma(math.sqrt(square), correction, _like(math, eps, param))
        kept = param * _like(math, 1 - lr * weight_decay, param) if is_decoupled else param
        math.write(param, kept - change)
    return None


def _rmsprop_samples() -> list[Call]:
    small = [tensor * 0.1 for tensor in _pair()]
    return [
        call(_pair(), _pair(), _pair(positives), [], [], _steps(), 0.1, 0.99, 1e-8, 0, 0),
        call(
            _pair(),
            _pair(),
            _pair(positives),
            small,
            _pair(),
            _steps(),
            0.1,
            0.9,
            1e-8,
            0.1,
            0.5,
            centered=True,
            maximize=True,
        ),
    ]


@op(
    OTHER,
    writes=("params", "square_avg", "grad_avg", "momentum_buffer", "step"),
    samples=_rmsprop_samples,
)
def rmsprop_update(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    square_avg: Sequence[Tensor],
    grad_avg: Sequence[Tensor],
    momentum_buffer: Sequence[Tensor],
    step: Sequence[Tensor],
    lr: float,
    alpha: float,
    eps: float,
    weight_decay: float,
    momentum: float,
    *,
    centered: bool = False,
    maximize: bool = False,
    foreach: bool | None = None,
) -> None:
    """A step of `torch.optim.RMSprop`."""
    rmsprop(
        list(params),
        list(grads),
        list(square_avg),
        list(grad_avg),
        list(momentum_buffer),
        list(step),
        foreach=foreach,
        maximize=maximize,
        has_complex=any(param.is_complex() for param in params),
        lr=lr,
        alpha=alpha,
        eps=eps,
        weight_decay=weight_decay,
        momentum=momentum,
        centered=centered,
    )


@rmsprop_update.scalar
def _(math: Math, params: Array, grads: Array, squares: Array, means: Array, *args: Any) -> Any:
    velocities, steps, lr, alpha, eps, weight_decay, momentum, _, maximize, _ = args
    if _has_repeats(params, squares, means, velocities, steps):
        return NotImplemented
    for step in steps:
        math.write(step, step + 1)
    for n, param in enumerate(params):
        math.fence()
        grad = _decayed(math, grads[n], param, weight_decay, maximize)
        square = _stored(math, squares[n], _mean_square(math, squares[n], grad, alpha))
        if means:
            mean = _stored(math, means[n], _towards(math, means[n], grad, alpha))
            square = math.fma(-mean, mean, square)
        direction = grad / (math.sqrt(square) + _like(math, eps, param))
        if velocities:
            velocity = velocities[n] * _like(math, momentum, param) + direction
            math.write(
                velocities[n], math.where(_option(math, momentum) > 0, velocity, velocities[n])
            )
            direction = math.where(_option(math, momentum) > 0, velocity, direction)
        math.write(param, _plus(math, param, -lr, direction))
    return None

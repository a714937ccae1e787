"""What quantization does to a layer, a batch norm and an activation, simulated on floats."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eagertrace import ops

DECAY = 0.999  # Of the moving average of an activation's extremes.


class Scheme(NamedTuple):
    bits: int
    per_channel: bool

    def weight_range(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        dims = list(range(self.per_channel, weight.ndim))
        low, high = weight.detach().amin(dims, True), weight.detach().amax(dims, True)
        if self.bits < 8:
            return low, high
        # Integer kernels take a weight less its zero point, and now only this way is that an int8.
        high = torch.maximum(-low, high)
        return -high, high


class Site(NamedTuple):
    """Where a weight or an activation is rounded. Its fields are those of a `Point`."""

    layer: str | None  # That has the weight, or that makes the activation.
    gains: str | None
    ranges: tuple[str, ...] = ()
    bounds: tuple[float, float] = (-torch.inf, torch.inf)
    partner: str | None = None


def gains_by_weight(gains: Tensor, weight: Tensor) -> Tensor:
    """The gain of the input channel that each element of a weight meets, ready to broadcast."""
    by_group = gains.view(-1, 1, weight.shape[1])
    by_output = by_group.expand(-1, len(weight) // len(by_group), -1)
    return by_output.reshape(*weight.shape[:2], *[1] * (weight.ndim - 2))


class Norm(NamedTuple):
    """The arguments of a batch norm."""

    running_mean: Tensor
    running_var: Tensor
    weight: Tensor | None
    bias: Tensor | None
    training: bool
    momentum: float
    eps: float

    def gain(self, variance: Tensor) -> Tensor:
        scale = (variance + self.eps).rsqrt()
        return scale if self.weight is None else scale * self.weight

    def shift(self, mean: Tensor, gain: Tensor, earlier: Tensor | None = None) -> Tensor:
        """It takes in a bias that was added before the norm."""
        shift = (-mean if earlier is None else earlier - mean) * gain
        return shift if self.bias is None else shift + self.bias

    def folded(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """The weight and the bias of a layer that includes the norm, by its moving statistics."""
        gain = self.gain(self.running_var)
        return weight * along(gain, weight.ndim), self.shift(self.running_mean, gain, bias)


def along(vector: Tensor, rank: int) -> Tensor:
    """Shaped to broadcast along the first of the last `rank` dimensions."""
    return vector.view([-1] + [1] * (rank - 1))


class Simulation:
    """One run of a rewritten graph, whose nodes call these methods. This one quantizes nothing.

    State changes only on `commit`, so a run that fails leaves no trace.
    """

    is_frozen: Tensor | None = None  # Of batch norms. As a tensor it needs no second trace.

    def __init__(self) -> None:
        self.updates: list[tuple[Tensor, Tensor, Any]] = []  # State, a target, how far to go.

    def activation(self, x: Tensor, site: Site) -> Tensor:
        return x

    def weight(self, weight: Tensor, site: Site) -> Tensor:
        return weight

    def layer(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        site: Site,
        kernel: Callable[..., Tensor],
        geometry: Sequence[Any],
        norm_args: Sequence[Any],
    ) -> Tensor:
        if not norm_args:
            return kernel(x, self.weight(weight, site), bias, *geometry)
        norm = Norm(*norm_args)
        folded, shift = norm.folded(weight, bias)
        if not norm.training:
            return kernel(x, self.weight(folded, site), shift, *geometry)
        # The weight is quantized as it will be shipped, and the result corrected to this batch.
        mean, variance = self._statistics(kernel(x, weight, bias, *geometry), norm)
        y = kernel(x, self.weight(folded, site), None, *geometry)
        correction = ((norm.running_var + norm.eps) / (variance + norm.eps)).sqrt()
        shift = norm.shift(mean, norm.gain(variance), bias)
        return (y * along(correction, y.ndim - 1) + along(shift, y.ndim - 1)).to(y.dtype)

    def norm(self, x: Tensor, norm_args: Sequence[Any]) -> Tensor:
        """A batch norm in training that is not folded. It is frozen with the others."""
        norm = Norm(*norm_args)
        mean, variance = self._statistics(x, norm)
        gain = norm.gain(variance)
        shift = norm.shift(mean, gain)
        return (x * along(gain, x.ndim - 1) + along(shift, x.ndim - 1)).to(x.dtype)

    def count(self, batches: Tensor) -> None:
        """A batch norm counts the batches that its statistics have seen."""
        self.updates.append((batches, batches, 1 if self.is_frozen is None else ~self.is_frozen))

    def _statistics(self, x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        x, dims, count = x.to(norm.running_mean.dtype), [0, *range(2, x.ndim)], x.numel()
        count //= x.shape[1]
        mean = x.mean(dims)
        deviation = x - along(mean, x.ndim - 1)
        variance = (deviation * deviation).mean(dims)
        targets = mean, variance * (count / (count - 1))
        for running, target in zip((norm.running_mean, norm.running_var), targets):
            self.updates.append((running, self._unless_frozen(target, running), norm.momentum))
        return (
            self._unless_frozen(mean, norm.running_mean),
            self._unless_frozen(variance, norm.running_var),
        )

    def _unless_frozen(self, fresh: Tensor, moving: Tensor) -> Tensor:
        return fresh if self.is_frozen is None else torch.where(self.is_frozen, moving, fresh)

    def commit(self) -> None:
        for tensor, target, share in self.updates:
            state = tensor.data  # As in a batch norm, whose backward has saved the statistics.
            if state.is_floating_point():
                state.lerp_(target.detach(), share)
            else:
                state.add_(share)


class Quantizing(Simulation):
    """A range is three numbers: its ends, and the weight of all that they are an average of."""

    def __init__(
        self, scheme: Scheme, slots: Callable[[str], Tensor], *, tracks: bool = False
    ) -> None:
        super().__init__()
        self.scheme, self.slots, self.tracks = scheme, slots, tracks
        self.is_on: Tensor | None = None

    def weight(self, weight: Tensor, site: Site) -> Tensor:
        gains = 1 if site.gains is None else gains_by_weight(self.slots(site.gains), weight)
        wide = _at_least_float32(weight) / gains
        ends = self.scheme.weight_range(wide)
        rounded = ops.fake_quantize(wide, *ends, self.scheme.bits, narrow=True)
        rounded = (rounded * gains).to(weight.dtype)
        return rounded if self.is_on is None else torch.where(self.is_on, rounded, weight)

    def activation(self, x: Tensor, site: Site) -> Tensor:
        gains = 1 if site.gains is None else along(self.slots(site.gains), x.ndim - 1)
        wide, state = _at_least_float32(x) * gains, self.slots(site.ranges[0])
        if self.tracks and x.numel():
            state = _averaged(state, wide.detach())
            self.updates += [(self.slots(name), state, 1.0) for name in site.ranges]
        low, high, seen = state.to(wide.dtype).unbind()
        rounded = ops.fake_quantize(wide, low, high, self.scheme.bits) / gains
        is_on = seen > 0 if self.is_on is None else self.is_on & (seen > 0)
        return torch.where(is_on, rounded.to(x.dtype), x)


def _at_least_float32(x: Tensor) -> Tensor:
    return x if x.dtype is torch.float64 else x.float()


def _averaged(state: Tensor, x: Tensor) -> Tensor:
    """The range after one more batch. Dividing by the weight takes out the bias towards zero."""
    ends = torch.stack([x.amin().clamp(max=0), x.amax().clamp(min=0)]).to(state.dtype)
    weight = state[2:] * DECAY + (1 - DECAY)
    averaged = torch.cat([state[:2] + (ends - state[:2]) * ((1 - DECAY) / weight), weight])
    # A batch that overflows must not spoil the range for good.
    return torch.where(ends[1] - ends[0] < torch.inf, averaged, state)

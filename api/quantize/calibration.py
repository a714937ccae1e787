"""Setting the ranges from a few batches, with no training."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from eagertrace.graph.progress import counted, working
from eagertrace.quantize.prepared import Prepared, expect_prepared
from eagertrace.quantize.simulation import DECAY, Simulation, Site, along, gains_by_weight

_DROPPED_BITS = 17  # A float32 without them is its bin, which is then at most 1/64 of it wide.
_BINS = 1 << 32 - _DROPPED_BITS
_CANDIDATES = 128  # For each end of a range.
_CEILINGS = 9
# A few batches do not show the largest values that a layer will give. So a share of the data to
# come is taken to be larger. At 8 bits room for that is cheap, and at 4 bits little is made.
_LARGER_SHARE, _LARGER = 0.1, 1.5


def calibrate(prepared: Prepared, batches: Iterable[Any], *, clips: bool = True) -> Prepared:
    """Set each range to the one that loses least of these batches' activations, in squared error.

    With `clips=False` it is the one that holds them all. Between two layers, channels that are far
    larger than the rest first get gains that shrink them. The model runs in float and in
    evaluation, and nothing else of it changes.

    A batch is a tensor, a dict of keyword arguments, or a tuple of arguments. Items that the
    example call did not have, such as labels, are left out. That call's keyword arguments
    without tensors apply to every batch.
    """
    expect_prepared("calibrate", prepared)
    if isinstance(batches, Tensor | Mapping):
        batches = [batches]
    if isinstance(batches, Iterator):
        batches = list(batches)  # They are run twice.

    def run(observer: _Observer, stage: str) -> None:
        for batch in counted(batches, stage):
            observer.batches += 1
            prepared.simulate(observer, prepared.example.call_for(batch).copied())
        if not observer.has_data and (prepared.ranges.state_dict() or not observer.batches):
            raise ValueError("calibrate found no batches with data, on one of its two passes.")

    with (
        prepared.evaluating(),
        torch.no_grad(),
        working("calibrates", type(prepared.model).__name__),
    ):
        run(channels := _ChannelObserver(), "batch")
        gains = {name: seen.best_gains() for name, seen in channels.channels.items()}
        run(observer := _RangeObserver(gains), "second pass, batch")
        for name, ends in observer.ranges(prepared.scheme.bits, clips).items():
            prepared.ranges[name].copy_(torch.tensor([*ends, 1 - DECAY**observer.batches]))
        for name, values in gains.items():
            prepared.ranges[name].copy_(values)
    return prepared


class _Histogram:
    """Its bins are the leading bits of floats, so it needs no range in advance."""

    def __init__(self, site: Site) -> None:
        self.site, self.extremes = site, (0.0, 0.0)
        self.counts = torch.zeros(_BINS, dtype=torch.int64, device="cpu")

    def add(self, x: Tensor) -> None:
        low, high = (end.item() for end in x.aminmax())
        self.extremes = min(self.extremes[0], low), max(self.extremes[1], high)
        bins = x.flatten().view(torch.int32) >> _DROPPED_BITS & _BINS - 1
        self.counts += bins.bincount(minlength=_BINS).cpu()

    def best_range(self, bits: int, floor: float) -> tuple[float, float]:
        """Values below `floor` are as good as it."""
        bins = self.counts.nonzero().flatten()
        middles = (bins << _DROPPED_BITS | 1 << _DROPPED_BITS - 1).int().view(torch.float32)
        x, counts = middles.double().clamp(*self.extremes), self.counts[bins].double()
        extremes = x.new_tensor(self.extremes)
        if self.site.layer is not None:
            x = torch.cat([x, (x * _LARGER).clamp(*self.site.bounds)])
            counts = torch.cat([counts, counts * _LARGER_SHARE])
            extremes = (extremes * _LARGER).clamp(*self.site.bounds)
        x, extremes = x.clamp(min=floor), extremes.clamp(min=floor)
        shares = torch.linspace(0, -7, _CANDIDATES, dtype=x.dtype, device="cpu").exp2()[:, None]
        ends = list(extremes)
        for side in (1, 0, 1):
            ends[side] = shares * extremes[side]
            step = (ends[1] - ends[0]) / (2**bits - 1)
            errors = (x - x.clamp(*ends)) ** 2 + torch.minimum(step**2 / 12, x**2)
            ends[side] = ends[side][(errors @ counts).argmin()]
        return ends[0].item(), ends[1].item()


class _ChannelStatistics:
    """What was seen of each channel of an activation, and the weights that it goes on to."""

    def __init__(self, x: Tensor) -> None:
        self.peaks = self.powers = x.new_zeros(x.shape[1])
        self.sides = 1  # Of zero that it has values on.
        self.weights: dict[str | None, Tensor] = {}

    def add(self, x: Tensor, batches: int) -> None:
        dims = [0, *range(2, x.ndim)]
        self.peaks = self.peaks.maximum(x.abs().amax(dims))
        self.powers = self.powers.lerp(x.square().mean(dims), 1 / batches)
        self.sides = max(self.sides, 1 + bool((x < 0).any()))

    def best_gains(self) -> Tensor:
        """Shrink the channels above a ceiling to it, which gives the others finer steps."""
        live = self.peaks[self.peaks > 0]
        if not len(live):
            return torch.ones_like(self.peaks)
        # Most channels stay as they are, since a few batches tell little of each one's peak.
        shares = torch.linspace(0, 1, _CEILINGS, device=live.device)
        ceilings = live.max() * (live.quantile(0.75) / live.max()) ** shares
        return min(((ceiling / self.peaks).clamp(max=1) for ceiling in ceilings), key=self._noise)

    def _noise(self, gains: Tensor) -> float:
        """What rounding this activation and those weights adds to the next layers' results."""
        total, span = 0.0, self.sides * (self.peaks * gains).max()
        for weight in self.weights.values():
            grown = (weight / gains_by_weight(gains, weight)).flatten(1)
            powers = gains_by_weight(self.powers * gains**2, weight).expand_as(weight).flatten(1)
            spans = 2 * grown.abs().amax(1)
            total += (span**2 * grown.square().sum() + spans**2 @ powers.sum(1)).item()
        return total


class _Observer(Simulation):
    batches = 0  # So far, with the present one.
    has_data = False

    def activation(self, x: Tensor, site: Site) -> Tensor:
        if not x.isfinite().all():
            raise ValueError(f"Batch {self.batches} gives NaN or infinity at {site.ranges[0]}.")
        if x.numel():
            self.has_data = True
            self.observe(x.float(), site)
        return x

    def observe(self, x: Tensor, site: Site) -> None:
        raise NotImplementedError


class _ChannelObserver(_Observer):
    def __init__(self) -> None:
        super().__init__()
        self.channels: dict[str, _ChannelStatistics] = {}

    def observe(self, x: Tensor, site: Site) -> None:
        if site.gains is not None:
            self.channels.setdefault(site.gains, _ChannelStatistics(x)).add(x, self.batches)

    def weight(self, weight: Tensor, site: Site) -> Tensor:
        if site.gains in self.channels:
            self.channels[site.gains].weights[site.layer] = weight.float()
        return weight


class _RangeObserver(_Observer):
    def __init__(self, gains: dict[str, Tensor]) -> None:
        super().__init__()
        self.gains = gains
        self.histograms: dict[Site, _Histogram] = {}

    def observe(self, x: Tensor, site: Site) -> None:
        if site.gains is not None:
            # With random batches, a branch may be taken only in this pass.
            x = x * along(self.gains.setdefault(site.gains, x.new_ones(x.shape[1])), x.ndim - 1)
        self.histograms.setdefault(site, _Histogram(site)).add(x)

    def ranges(self, bits: int, clips: bool) -> dict[str, tuple[float, float]]:
        highs = {name: h.extremes[1] for site, h in self.histograms.items() for name in site.ranges}
        found: dict[str, tuple[float, float]] = {}
        for site, histogram in self.histograms.items():
            floor = -math.inf if site.partner is None else -_LARGER * highs[site.partner]
            ends = histogram.best_range(bits, floor) if clips else histogram.extremes
            found |= dict.fromkeys(site.ranges, ends)
        return found

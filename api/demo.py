"""Trace a small residual network, and show what that did and what it gained."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from eagertrace.tracing.decorator import trace


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = _normalised(channels, channels), _normalised(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.second(self.first(x).relu())).relu()


def _normalised(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def _network() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 32), (32, 64), (64, 128)):
        layers += [_normalised(inputs, outputs, stride=2), nn.ReLU(), ResidualBlock(outputs)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def _milliseconds(model: Callable[[Tensor], Tensor], x: Tensor) -> float:
    times = []
    for _ in range(100):
        start = time.perf_counter()
        model(x)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def demo() -> None:
    torch.manual_seed(0)
    model = _network()
    with torch.no_grad():
        for batch in torch.randn(8, 4, 3, 64, 64):  # Gives the batch norms real statistics.
            model(batch)
        traced = trace(model.eval())
        images = torch.randn(5, 1, 3, 64, 64)
        difference = max((traced(x) - model(x)).abs().max().item() for x in images)
        print(traced.explain())
        print(f"\nlargest difference from eager: {difference:.1e}")
        eager, replayed = _milliseconds(model, images[0]), _milliseconds(traced, images[0])
    print(
        f"eager:  {eager:.3f} ms\ntraced: {replayed:.3f} ms ({eager / replayed:.1f} times as fast)"
    )

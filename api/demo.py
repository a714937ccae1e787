"""Two small jobs as people write them, each run eagerly and traced."""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagertrace.tracing.decorator import trace

Serve = Callable[[int], Tensor]  # Does request number `i`.
Job = Callable[[Callable[..., Any]], tuple[Any, Serve]]  # Given the decorator to use.


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = _normalised(channels, channels), _normalised(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.second(self.first(x).relu())).relu()


def _normalised(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def pictures(wrap: Callable[..., Any]) -> tuple[Any, Serve]:
    """A residual network on pictures of ever new sizes"""
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 32), (32, 64), (64, 128)):
        layers += [_normalised(inputs, outputs, stride=2), nn.ReLU(), ResidualBlock(outputs)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))
    model = wrap(model.eval())

    @torch.no_grad()
    def serve(i: int) -> Tensor:
        return model(torch.randn(1, 3, 48 + i % 41, 48 + i % 43))

    return model, serve


def training(wrap: Callable[..., Any]) -> tuple[Any, Serve]:
    """A training step with a scheduler and a list of losses, on batches of changing size"""
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU())
    model.append(nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10_000)
    losses: list[float] = []

    @wrap
    def step(x: Tensor, y: Tensor) -> None:
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())

    def serve(i: int) -> Tensor:
        x = torch.randn(16 + i % 33, 16)
        step(x, x.sin().mean(1, keepdim=True))
        return torch.tensor(losses[-1])

    return step, serve


def _run(job: Job, wrap: Callable[..., Any], calls: int) -> tuple[Any, Tensor, list[float]]:
    torch.manual_seed(0)
    wrapped, serve = job(wrap)
    results, seconds = [], []
    for i in range(calls):
        start = time.perf_counter()
        results.append(serve(i))
        seconds.append(time.perf_counter() - start)
    return wrapped, torch.stack(results), seconds


def _compare(job: Job, calls: int) -> None:
    print(f"{job.__doc__}, {calls:,} calls:", flush=True)
    _, expected, eager = _run(job, lambda plain: plain, calls)
    traced, results, ours = _run(job, trace, calls)
    for name, seconds in ("eager", eager), ("traced", ours):
        steady = 1e3 * sum(seconds[calls // 2 :]) / (calls - calls // 2)
        print(f"  {name:7}{sum(seconds):5.2f} s in all, and {steady:.3f} ms a call once under way")
    gain = sum(eager[calls // 2 :]) / sum(ours[calls // 2 :])
    difference = (results - expected).abs().max().item()
    print(f"  {gain:.1f} times as fast, with {traced.stats.summary()}")
    print(f"  The largest difference from eager is {difference:.0e}.\n")


def demo() -> None:
    _compare(pictures, 1000)
    _compare(training, 3000)

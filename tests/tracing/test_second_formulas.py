"""Where torch goes another way under a dispatch mode, such as the recorder."""

import pytest
import torch
from compiled import has_native_backward
from observing import assert_agree, observe
from torch import nn

import eagertrace as et

FUNCTIONS = {
    "max": torch.max,
    "min": torch.min,
    "median": torch.median,
    "nanmedian": torch.nanmedian,
    "masked_select": lambda x: x.masked_select(torch.eye(4, 3, dtype=torch.bool)).sum(),
    "prod": lambda x: x.contiguous().prod(),
    "prod of rows": lambda x: x.contiguous().prod(-1).sum(),
}


def gradient_of(function):
    return lambda x, seed: torch.autograd.grad(function(x), x, seed)[0]


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("seed", [torch.nan, torch.inf, -1.0])
def test_a_backward_inside_the_call(name, seed):
    plain = gradient_of(FUNCTIONS[name])
    traced = et.trace(plain, strict=True)
    for corner in (1.0, 0.0, torch.nan, 2.0):
        x = torch.randn(3, 4).T
        x[0, 0] = corner
        arguments = x.requires_grad_(), torch.tensor(seed)
        assert_agree(observe(traced, arguments), observe(plain, arguments), zeros=True)
    assert traced.stats.replays >= 2


def test_a_native_backward_after_the_call():
    weight = nn.Parameter(torch.randn(5))

    def peak(x):
        for _ in range(12):
            x = (x * weight).sin() + x
        return x.max()

    traced = et.trace(peak, strict=True)
    for x in torch.randn(6, 5):
        seed = torch.tensor(torch.inf)
        found, wanted = (torch.autograd.grad(f(x), weight, seed)[0] for f in (traced, peak))
        assert torch.equal(found == 0, wanted == 0)
    assert has_native_backward(traced)


def test_a_late_backward_finds_the_maximum_that_it_has_recomputed():
    weight = nn.Parameter(torch.randn(50))

    def peaks(x):
        return (x * weight).sin().amax(1)

    traced, x = et.trace(peaks, strict=True), torch.randn(200, 50)
    traced(x)
    found, wanted = (torch.autograd.grad(f(x).sum(), weight)[0] for f in (traced, peaks))
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize(
    "function",
    [
        gradient_of(lambda x: x.T.prod()),
        lambda x, seed: torch.autograd.grad(x.max(), x, seed, create_graph=True),
        gradient_of(lambda x: torch.linalg.svd(x * 1j + x.flip(0))[0].imag.sum()),
    ],
)
def test_what_one_op_cannot_stand_for_runs_eagerly(function):
    traced, arguments = et.trace(function), (torch.randn(3, 3).requires_grad_(), torch.tensor(1.0))
    sightings = [observe(traced, arguments) for _ in range(5)]
    for sighting in sightings:
        assert_agree(sighting, observe(function, arguments))
    assert not traced.stats.replays


def test_no_hook_stays_on_a_graph_that_is_kept():
    def step(x):
        peak = x.max()
        torch.autograd.grad(peak, x, retain_graph=True)
        return peak

    traced = et.trace(step)
    for _ in range(4):
        x = torch.arange(3.0, requires_grad=True)
        traced(x).backward()
        assert x.grad.tolist() == [0, 0, 1]


def test_quantiles_are_checked():
    traced = et.trace(torch.quantile)
    for q in (1.1, 0.5, 0.5, 0.5, 1.1):
        arguments = torch.arange(3.0), torch.tensor(q)
        assert_agree(observe(traced, arguments), observe(torch.quantile, arguments))
    assert traced.stats.replays


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("function", [torch.linalg.pinv, torch.fft.hfft2])
def test_a_kernel_that_conjugates_a_view(function, mode):
    traced = et.trace(function, strict=True)
    for x in torch.randn(3, 4, 3, dtype=torch.complex64):
        with mode():
            torch.testing.assert_close(traced(x), function(x))


def test_a_composite_op_counts_its_writes_in_inference_mode():
    traced = et.trace(torch.nn.functional.instance_norm, strict=True)
    for _ in range(3):
        arguments = torch.randn(2, 3, 4), torch.zeros(3), torch.ones(3)
        found, wanted = (
            observe(torch.inference_mode()(function), arguments)
            for function in (traced, torch.nn.functional.instance_norm)
        )
        assert_agree(found, wanted)


@pytest.mark.parametrize("view", [lambda x: x.chunk(2), lambda x: x.narrow(0, 1, 2), torch.flatten])
def test_a_composite_view_of_an_ordinary_tensor_in_inference_mode(view):
    traced = et.trace(view, strict=True)
    for _ in range(3):
        arguments = (torch.randn(4, 3),)
        assert_agree(*(observe(torch.inference_mode()(f), arguments) for f in (traced, view)))

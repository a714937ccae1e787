"""Chains of steps that run band by band give the very same bits as whole steps do."""

import math
import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from looped import lowered, threads
from tiled import as_tuple, fenced, fenced_copy, isa  # noqa: F401
from torch import nn, randn

from eagertrace.graph.codegen.cpu import bands
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.runtime import executable
from eagertrace.ops.private import torch_tensors


def _fenced_arena(size):
    return SimpleNamespace(size=size, tensor=fenced([size], [1], torch.uint8))


@torch.no_grad()
def chains_of(fn, *args, rooms=(0, 0.05)):
    """Hold bands of several sizes to whole steps and to eager. Gives the lengths of the chains."""
    expected = [x.clone() for x in args]
    expected += as_tuple(fn(*expected))
    whole = [x.clone() for x in args]
    with mock.patch.object(bands, "_LARGE", math.inf):
        _, run_whole = lowered(fn, *args)
    whole += run_whole(*whole)
    torch.testing.assert_close(whole, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    for room in rooms:
        with (
            mock.patch.multiple(bands, _LARGE=0, _FEWEST_PARTS=0, _ROOM=room),
            mock.patch.object(bands, "_joined", wraps=bands._joined) as joined,
            mock.patch.object(torch_tensors, "empty_on_cpu", fenced),
        ):
            _, run = lowered(fn, *args, always_parallel=True)
        for count in (1, 2, 5):
            found = [fenced_copy(x, at_start=count == 2) for x in args]
            with threads(count), mock.patch.object(executable.Arena, "of_at_least", _fenced_arena):
                found += run(*found)
            torch.testing.assert_close(found, whole, rtol=0, atol=0, equal_nan=True)
    return [len(call.args[0]) for call in joined.call_args_list]


def inverted_residual(channels, wide, stride=1):
    depthwise = nn.Conv2d(wide, wide, 3, stride, 1, groups=wide)
    expand, project = nn.Conv2d(channels, wide, 1), nn.Conv2d(wide, channels, 1)
    return nn.Sequential(expand, nn.ReLU6(), depthwise, nn.ReLU6(), project)


def test_an_inverted_residual_with_values_that_are_not_finite(isa):  # noqa: F811
    block, images = inverted_residual(9, 35), randn(2, 9, 19, 23)
    images[0, 0, 0, 0], images[0, 3, 9, 11], images[1, 8, -1, -1] = math.nan, math.inf, math.nan
    assert chains_of(lambda x: x + block(x), images) == [3]


def test_a_stem_and_its_pooling_in_float64():
    stem = nn.Sequential(nn.Conv2d(3, 10, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)).double()
    assert chains_of(stem, randn(3, 3, 37, 29).double()) == [2]


def test_a_long_chain_of_matrices_is_cut():
    layers = nn.Sequential(*(layer for _ in range(11) for layer in (nn.Linear(7, 7), nn.ReLU())))
    assert chains_of(layers, randn(301, 7)) == [8, 3]


def test_volumes():
    layers = nn.Sequential(nn.Conv3d(5, 6, 1), nn.AvgPool3d(3, 2, 1), nn.MaxPool3d(2, 1))
    assert chains_of(layers, randn(2, 5, 11, 6, 7)) == [3]


@pytest.mark.parametrize("seed", range(6))
def test_random_windows(seed):
    pick, channels = random.Random(seed).randint, 5 + seed
    layers = [nn.Conv2d(6, channels, 1)]
    for _ in range(2):
        kernel, stride, dilation = pick(1, 4), pick(1, 3), pick(1, 2)
        geometry = (kernel, 1), (stride, 1), (pick(0, kernel // 2), 0), (dilation, 1)
        depthwise = nn.Conv2d(channels, channels, *geometry, groups=channels)
        layers.append(depthwise if pick(0, 1) else nn.MaxPool2d(*geometry, ceil_mode=True))
    images = randn(pick(2, 4), 6, pick(30, 40), pick(5, 9))
    assert chains_of(nn.Sequential(*layers), images, rooms=(0, 0.01, 1)) == [3]


def test_a_result_that_is_needed_elsewhere_stays_whole():
    first, second, rows = nn.Linear(8, 8), nn.Linear(8, 8), randn(400, 8)
    assert chains_of(lambda x: (y := first(x), second(y)), rows) == []
    assert chains_of(lambda x: second(y := first(x)) + y, rows) == []
    assert chains_of(lambda x: second(first(x)[7:]), rows) == []
    assert chains_of(lambda x: first(x).view(8, 400).T @ second.weight, rows) == []
    expand = nn.Conv2d(8, 8, 1)
    with_indices = lambda x: F.max_pool2d(expand(x), 2, return_indices=True)  # noqa: E731
    assert chains_of(with_indices, randn(1, 8, 20, 20)) == []


def test_a_chain_does_not_overwrite_what_its_later_bands_read():
    block = inverted_residual(8, 16)
    images = randn(1, 8, 20, 20).contiguous(memory_format=torch.channels_last)
    assert chains_of(lambda x: x.add_(block(x)) * 2, images) == [2]


def test_small_results_and_many_threads_get_no_bands(monkeypatch):
    monkeypatch.setattr(jit.Target, "cache_bytes", 2 << 20)
    block = inverted_residual(8, 256)
    for side, count, expected in ((96, 2, 1), (96, 16, 0), (20, 1, 0)):
        with (
            torch.no_grad(),
            threads(count),
            mock.patch.object(bands, "_joined", wraps=bands._joined) as joined,
        ):
            lowered(block, randn(1, 8, side, side))
        assert joined.call_count == expected

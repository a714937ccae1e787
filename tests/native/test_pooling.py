import math

import pytest
import torch
from tiled import check, isa, reason_for_declining  # noqa: F401
from torch import randn

from eagertrace import ops
from eagertrace.ops.fallback import fallback_op

pytestmark = pytest.mark.usefixtures("isa")


def awkward(*shape, dtype=torch.float32):
    """Channels-last images full of ties, NaN and minus infinity."""
    values = torch.tensor([-math.inf] * 6 + [-1, 0, 0, 1, 1, 2, math.nan], dtype=dtype)
    return values[torch.randint(len(values), shape)].movedim(-1, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "window", [(2, 2, 0, 1, False), (3, 2, 1, 1, True), ((2, 3), 1, 1, 2, False)]
)
def test_maxima_their_indices_and_their_gradients(dtype, window):
    images = awkward(2, 6, 21, 19, dtype=dtype)
    check(ops.max_pool2d_with_indices, images, *window)
    pooled, indices = ops.max_pool2d_with_indices(images, *window)
    check(ops.max_pool2d_with_indices_backward, torch.randn_like(pooled), images, *window, indices)


def test_maxima_of_other_ranks():
    check(ops.max_pool1d, randn(2, 16, 35), 3, 2, 1)
    check(ops.max_pool2d, randn(5, 7, 9), 2)
    check(ops.max_pool3d, awkward(1, 5, 4, 7, 17), 3, 2, 1)


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("counts_padding", [False, True])
def test_averages_at_the_edges(ceil_mode, counts_padding):
    check(ops.avg_pool2d, randn(2, 6, 20, 19).movedim(-1, 1), 3, 2, 1, ceil_mode, counts_padding)


def test_other_averages():
    check(ops.avg_pool1d, randn(2, 5, 11).double(), 2)
    check(ops.avg_pool3d, randn(1, 16, 4, 5, 6), 2, divisor_override=3)
    check(ops.adaptive_avg_pool2d, randn(2, 8, 6, 8), (3, 2))


def test_what_is_left_to_torch_and_why():
    assert "differ in size" in reason_for_declining(ops.adaptive_avg_pool2d, randn(1, 8, 7, 7), 3)
    assert "differ in size" in reason_for_declining(ops.adaptive_avg_pool2d, randn(1, 8, 2, 2), 4)
    assert "may miss" in reason_for_declining(ops.max_pool2d, randn(1, 8, 2, 2), 2, 1, 1, 3)


@pytest.mark.parametrize(
    ("size", "aligns", "scales"),
    [([10, 14], False, ()), ([3, 19], True, ()), ([5, 1], True, ()), ([8, 4], False, (1.7, 0.6))],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bilinear_resizing(size, aligns, scales, dtype):
    images = randn(2, 5, 7, 19, dtype=dtype).movedim(-1, 1)
    images[0, 0, 2, 3], images[1, 5, -1, -1], images[1, 6, 0, 1] = math.nan, math.inf, -math.inf
    check(fallback_op(torch.ops.aten.upsample_bilinear2d.default), images, size, aligns, *scales)

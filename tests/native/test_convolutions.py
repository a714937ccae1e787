import math
import random
from unittest import mock

import pytest
import torch
from tiled import check, isa, reason_for_declining  # noqa: F401
from torch import randn

from eagertrace import ops
from eagertrace.graph.codegen.cpu import convolution
from eagertrace.graph.codegen.llvm import jit

pytestmark = pytest.mark.usefixtures("isa")
FORWARD = [ops.conv1d, ops.conv2d, ops.conv3d]
TRANSPOSED = [ops.conv_transpose1d, ops.conv_transpose2d, ops.conv_transpose3d]


def random_convolution(seed, depthwise=False):
    """An input, a weight, and the options."""
    draw = random.Random(seed)
    rank, dtype = 1 + seed % 3, draw.choice([torch.float32, torch.float32, torch.float64])
    kernel, stride, padding, dilation = (
        [draw.choice(sizes) for _ in range(rank)]
        for sizes in ([1, 2, 3, 5], [1, 1, 2, 3], [0, 1, 3], [1, 1, 2])
    )
    groups = draw.choice([2, 16, 21, 40] if depthwise else [1, 1, 2])
    inputs, outputs = (1, 1) if depthwise else (draw.choice([1, 3, 17]), draw.choice([4, 16, 37]))
    sizes = [(k - 1) * d + draw.randint(1, 30 // rank) for k, d in zip(kernel, dilation)]
    input = randn(draw.randint(1, 2), groups * inputs, *sizes, dtype=dtype)
    if seed % 2:
        input = input.movedim(1, -1).contiguous().movedim(-1, 1)
    weight = randn(groups * outputs, inputs, *kernel, dtype=dtype)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return input, weight, options


@pytest.mark.parametrize("depthwise", [False, True])
@pytest.mark.parametrize("seed", range(9))
def test_convolution(seed, depthwise):
    input, weight, options = random_convolution(seed, depthwise)
    bias, constants = randn(len(weight), dtype=weight.dtype), ["weight"] * (seed % 4 > 0)
    check(FORWARD[seed % 3], input, weight, bias, constants=constants, **options)


@pytest.mark.parametrize("seed", range(10, 16))
def test_transposed_convolution(seed):
    input, weight, options = random_convolution(seed)
    small = FORWARD[seed % 3](input, weight, **options)
    extra = [stride - 1 for stride in options["stride"]]
    bias, constants = randn(input.shape[1], dtype=weight.dtype), ["weight"] * (seed % 4 > 0)
    options |= {"output_padding": extra, "constants": constants}
    check(TRANSPOSED[seed % 3], small, weight, bias, **options)


@pytest.mark.parametrize("seed", range(20, 26))
def test_gradients(seed):
    input, weight, options = random_convolution(seed)
    gradient = torch.randn_like(FORWARD[seed % 3](input, weight, **options))
    options |= {"transposed": False, "output_padding": [0] * (1 + seed % 3)}
    mask = [seed != 20, seed != 21, seed % 2 == 1]
    check(
        ops.convolution_backward,
        gradient,
        input,
        weight,
        [len(weight)],
        output_mask=mask,
        **options,
    )


@pytest.mark.parametrize(
    ("channels", "groups", "kernel", "stride", "transposed"),
    [(19, 19, 3, 1, False), (32, 32, 5, 2, False), (6, 2, 4, 2, True), (5, 1, 3, 3, True)],
)
def test_depthwise_and_transposed_gradients(channels, groups, kernel, stride, transposed):
    input = randn(2, channels, 7, 10)
    weight = randn(channels, channels // groups + transposed, kernel, kernel - 1)
    geometry = [stride, 1], [1, 0], [1, 1], transposed, [int(transposed), 0], groups
    gradient = torch.randn_like(torch.convolution(input, weight, None, *geometry))
    bias = [gradient.shape[1]]
    check(ops.convolution_backward, gradient, input, weight, bias, *geometry, [True] * 3)


def test_every_remainder_of_a_depthwise_line():
    for width in range(1, 18):
        check(
            ops.conv1d,
            randn(1, 16, width),
            randn(16, 1, 3),
            None,
            1,
            1,
            1,
            16,
            constants=["weight"],
        )


@pytest.mark.parametrize(("members", "groups", "stride"), [(2, 3, 1), (4, 9, 2), (8, 3, 1)])
def test_groups_narrower_than_a_vector(members, groups, stride):
    images, weight = randn(2, members * groups, 4, 11), randn(members * groups, members, 2, 3)
    images[0, 1, 2, 3], images[1, -1, 0, 0] = math.inf, math.nan
    constants = ["weight"] * (stride == 1)
    check(ops.conv2d, images, weight, None, stride, 1, 1, groups, constants=constants)


def test_a_window_deeper_than_a_slab():
    check(ops.conv2d, randn(1, 301, 5, 4), randn(64, 301, 3, 3), padding=1, constants=["weight"])


@pytest.fixture(params=[1 << 20, 1 << 12], ids=["small weights", "large weights"])
def _cache(request, monkeypatch):
    """Weights that do not fit the cache are packed or transformed a slab at a time."""
    monkeypatch.setattr(jit.Target, "cache_bytes", request.param)


@pytest.mark.usefixtures("_cache")
@pytest.mark.parametrize(
    ("shape", "weight", "options"),
    [
        ((2, 80, 7, 9), (70, 80, 3, 3), {"stride": 2, "padding": 1}),
        ((1, 64, 6, 5), (48, 32, 2, 3), {"groups": 2, "padding": (0, 2), "dilation": 2}),
        ((1, 48, 9, 8), (33, 48, 3, 2), {}),
    ],
)
def test_weights_are_packed_from_either_layout(shape, weight, options):
    for layout in (torch.contiguous_format, torch.channels_last):
        laid_out = randn(weight).contiguous(memory_format=layout)
        check(ops.conv2d, randn(shape), laid_out, constants=["weight"], **options)


@pytest.mark.usefixtures("_cache")
@pytest.mark.parametrize(
    ("shape", "outputs", "padding", "dtype"),
    [
        ((1, 32, 10, 10), 32, 1, torch.float32),
        ((2, 77, 13, 18), 131, 0, torch.float32),
        ((3, 33, 5, 7), 35, (1, 2), torch.float64),
    ],
)
def test_winograd(shape, outputs, padding, dtype):
    images, weight = randn(shape, dtype=dtype), randn(outputs, shape[1], 3, 3, dtype=dtype)
    if outputs == 35:
        weight = weight.contiguous(memory_format=torch.channels_last)
    arguments = (images, weight, randn(outputs, dtype=dtype), 1, padding)
    with mock.patch.object(convolution, "add_winograd", wraps=convolution.add_winograd) as added:
        check(ops.conv2d, *arguments, constants=["weight"])
        images[0, 0, 0, 0], images[0, 5, 4, 3], images[-1, 9, -1, -1] = (
            math.inf,
            -math.inf,
            math.nan,
        )
        check(ops.conv2d, *arguments, constants=["weight"])
    assert added.call_count == 2


def test_what_is_left_to_torch_and_why():
    images = randn(2, 16, 40, 40)
    assert "narrow groups" in reason_for_declining(ops.conv2d, images, randn(24, 2, 3, 3), groups=8)
    alone = randn(8, 16, 112, 112), randn(16, 16, 1, 1)
    assert "stands alone" in reason_for_declining(ops.conv2d, *alone)
    assert "no batch" in reason_for_declining(ops.conv2d, images[0], randn(4, 16, 3, 3))
    assert "stride is very long" in reason_for_declining(
        ops.conv_transpose2d, images[..., :2, :2], randn(16, 4, 9, 9), stride=9
    )
    assert "too wide" in reason_for_declining(
        ops.conv1d, randn(1, 2, 99), randn(2, 1, 70), groups=2
    )

import pytest
import torch
import torch.nn.functional as F
from tiled import check, isa, reason_for_declining  # noqa: F401
from torch import randn

import eagertrace as et
from eagertrace import ops
from eagertrace.ops.weight_only import quantize_weight

BITS = pytest.mark.parametrize("bits", [8, 4])


def call(x, columns, bits, group_size=32):
    weight = quantize_weight(randn(columns, x.shape[-1]), bits, group_size)
    return ops.weight_only_linear, x, *weight, x.shape[-1], randn(columns)


@BITS
def test_few_rows_and_many(bits, isa):  # noqa: F811
    if (bits, isa.isa) == (4, "generic"):
        assert "no instruction to look up" in reason_for_declining(*call(randn(1, 64), 5, bits))
        return
    for rows, depth in ((1, 5), (2, 128), (3, 95), (4, 1100), (5, 1100), (9, 513), (200, 64)):
        check(*call(randn(rows, depth), 133, bits))


@BITS
@pytest.mark.parametrize("group_size", [4, 8, 96])
def test_other_group_sizes(bits, group_size):
    for x in (randn(200), randn(2, 200, 3).mT):
        check(*call(x, 7, bits, group_size))


def test_groups_that_straddle_blocks_stay_with_torch():
    assert "group size is neither" in reason_for_declining(*call(randn(1, 96), 5, 8, 48))


@BITS
def test_the_widest_vectors(bits, avx512):
    for rows, depth, group_size in ((1, 160, 32), (3, 200, 16), (2, 190, 64)):
        check(*call(randn(rows, depth), 7, bits, group_size))


def test_several_panels_of_a_streamed_weight():
    check(*call(randn(1, 5), 2101, 8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_activations_in_half_precision(dtype):
    op, x, codes, scales, columns, bias = call(randn(1, 128).to(dtype), 9, 4)
    check(op, x, codes, scales, columns, bias.to(dtype))


def test_values_that_are_not_finite_spread_as_in_eager():
    x = randn(3, 95)
    x[0, 39], x[0, 38], x[1, 0] = torch.inf, -torch.inf, torch.nan
    check(*call(x, 133, 4))


@BITS
def test_the_error_is_of_the_size_of_eagers_at_any_scale(bits):
    codes, scales = quantize_weight(randn(64, 256), bits, 32)
    weight = ops.dequantize_weight(codes, scales, 256).double()
    traced = et.trace(lambda x: ops.weight_only_linear(x, codes, scales, 256))
    spread = randn(1, 256) * (3 * randn(256)).exp()
    for x in (randn(1, 256), randn(1, 256), spread, *(spread * x for x in (1e-36, 1e-20, 1e31))):
        exact, eager = F.linear(x.double(), weight), F.linear(x, weight.float())
        assert (traced(x) - exact).norm() <= 2 * (eager - exact).norm()
    assert traced.stats.replays == 5


def test_the_largest_sums_in_fixed_point_do_not_overflow():
    codes, scales = torch.full((3, 64), -128, dtype=torch.int8), torch.ones(3, 2).bfloat16()
    for sign in (1, -1):
        check(ops.weight_only_linear, torch.full((1, 64), sign * (2 - 2**-23)), codes, scales, 64)

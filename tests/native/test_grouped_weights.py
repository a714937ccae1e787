import pytest
import torch
from tiled import check, isa, reason_for_declining  # noqa: F401
from torch import randn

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
    for rows, depth in ((1, 5), (4, 1100), (5, 1100), (9, 513), (200, 64)):
        check(*call(randn(rows, depth), 133, bits))


@BITS
@pytest.mark.parametrize("group_size", [8, 96])
def test_other_group_sizes(bits, group_size):
    for x in (randn(200), randn(2, 200, 3).mT):
        check(*call(x, 7, bits, group_size))


def test_groups_that_straddle_blocks_stay_with_torch():
    assert "group size is neither" in reason_for_declining(*call(randn(1, 96), 5, 8, 48))


def test_values_that_are_not_finite_spread_as_in_eager():
    x = randn(3, 40)
    x[0, 39], x[1, 0] = torch.inf, torch.nan
    check(*call(x, 50, 4))

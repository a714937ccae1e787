import math

import pytest
import torch
from tiled import check, isa, lowered, reason_for_declining  # noqa: F401
from torch import randn

from eagertrace import ops, trace
from eagertrace.graph.codegen.cpu import matmul
from eagertrace.graph.codegen.llvm import jit

pytestmark = pytest.mark.usefixtures("isa")


def test_every_remainder_of_rows():
    weight, bias = randn(64, 5), randn(64)
    for rows in [*range(1, 27), *range(199, 205), 400]:
        check(ops.linear, randn(rows, 5), weight, bias, constants=["weight"])


def test_every_remainder_of_columns():
    for columns in range(1, jit.target().vector_bytes + 3):
        check(ops.linear, randn(1, 3), randn(columns, 3), randn(columns), constants=["weight"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (7, 19), (16, 64), (33, 131)])
def test_a_right_operand_that_changes_is_packed_or_read_in_place(dtype, depth, columns):
    left, right = randn(9, depth, dtype=dtype), randn(depth, 2 * columns, dtype=dtype)
    check(ops.mm, left, right[:, :columns])
    check(ops.mm, left, right[:, ::2])
    check(ops.mm, left.T.contiguous().T, right[:, :columns].T.contiguous().T)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(13, 2311, 70), (260, 600, 512)])
def test_long_sums_are_cut_into_slabs(rows, depth, columns):
    check(ops.mm, randn(rows, depth), randn(depth, columns), constants=["mat2"])
    check(ops.mm, randn(rows, depth), randn(depth, columns))


@pytest.mark.parametrize(("depth", "columns"), [(1, 4), (24, 13), (160, 24), (33, 47), (7, 96)])
def test_shallow_tiles_are_finished_from_their_registers(depth, columns):
    left, weight = randn(299, depth), randn(columns, depth)
    left[5, 0], left[-1, -1] = math.nan, math.inf
    check(ops.linear, left, weight, randn(columns), constants=["weight"])


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(100, 9, 100), (290, 600, 72), (99, 5, 131)]
)
def test_the_last_panel_may_have_narrower_tiles(rows, depth, columns):
    check(ops.mm, randn(rows, depth), randn(depth, columns), constants=["mat2"])
    check(ops.mm, randn(rows, depth), randn(depth, columns))


def test_an_overlapping_last_tile_finishes_each_row_once():
    linear, x = torch.nn.Linear(5, 64).requires_grad_(False), randn(199, 5)
    traced, total = trace(lambda total: total.add_(linear(x))), torch.zeros(199, 64)
    for _ in range(3):
        traced(total)
    assert traced.stats.replays == 2
    torch.testing.assert_close(total, 3 * linear(x))


def test_a_large_operand_that_changes_goes_to_mkl_only_with_avx2(monkeypatch):
    monkeypatch.setattr(matmul, "_has_tuned_blas", lambda: True)
    operands, declined = (randn(16, 800), randn(800, 800)), "change on both sides"
    assert (declined in reason_for_declining(ops.mm, *operands)) == (jit.target().isa == "avx2")
    assert declined not in reason_for_declining(ops.mm, *operands, constants=["mat2"])


def test_a_weight_large_enough_for_huge_pages():
    check(ops.linear, randn(2, 600), randn(1001, 600), constants=["weight"])


def test_batches_and_broadcasting():
    check(ops.bmm, randn(3, 7, 5), randn(3, 5, 20))
    check(ops.bmm, randn(3, 7, 5), randn(3, 5, 20), constants=["mat2"])
    check(ops.bmm, randn(3, 7, 5), randn(5, 16).expand(3, 5, 16))
    check(ops.matmul, randn(2, 1, 7, 5), randn(3, 5, 4))
    check(ops.linear, randn(3, 4, 5).transpose(0, 1), randn(6, 5))
    check(ops.linear, randn(5), randn(6, 5), randn(6))
    check(ops.addmm, randn(7, 1), randn(7, 5), randn(5, 7))


def test_nan_and_infinity_stay_in_their_rows_and_columns():
    left, right = randn(9, 20), randn(20, 21)
    left[2, 3], left[8, 19], right[0, 20] = math.nan, math.inf, -math.inf
    check(ops.mm, left, right)


def test_lengths_share_a_kernel():
    weight = torch.nn.Parameter(randn(64, 8))
    graphs = [
        lowered(ops.linear, randn(rows, 8), weight, constants=["weight"])[0] for rows in (70, 89)
    ]
    compiled = len(jit._compiled)
    graphs.append(lowered(ops.linear, randn(137, 8), weight, constants=["weight"])[0])
    assert len(jit._compiled) <= compiled


def test_what_is_left_to_torch_and_why():
    half = randn(4, 4).bfloat16()
    assert "left to torch" in reason_for_declining(ops.mm, half, half)
    assert "not all float32" in reason_for_declining(ops.mm, *torch.ones(2, 4, 4).long())
    assert "few rows" in reason_for_declining(ops.linear, randn(9, 800), randn(800, 800))

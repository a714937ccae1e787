import functools
import math

import pytest
import torch
from sweeping import left_to_torch, sweep
from tiled import check, isa, lowered, reason_for_declining  # noqa: F401
from torch import randn

from eagertrace import ops, trace
from eagertrace.graph.codegen.cpu import dot_gemm, matmul, panel_gemm
from eagertrace.graph.codegen.llvm import jit

pytestmark = pytest.mark.usefixtures("isa")


def linear(rows, depth, columns, dtype=torch.float32):
    """With a weight that is [out, in], and with one that is [in, out]."""
    left, bias = randn(rows, depth, dtype=dtype), randn(columns, dtype=dtype)
    check(ops.linear, left, randn(columns, depth, dtype=dtype), bias, constants=["weight"])
    check(ops.addmm, bias, left, randn(depth, columns, dtype=dtype), constants=["mat2"])


@pytest.mark.parametrize(("depth", "columns"), [(5, 64), (97, 300)])
def test_every_remainder_of_rows(depth, columns):
    for rows in [*range(1, 27), 57, *range(199, 205), 400]:
        linear(rows, depth, columns)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_weights_that_are_streamed_from_memory(dtype):
    for rows in (1, 2, 3, 4, 5, 7, 9, 35):
        linear(rows, 1100 + rows % 2, 261, dtype)


def test_many_rows_meet_several_spans_and_slabs(monkeypatch):
    monkeypatch.setattr(panel_gemm, "_PACKING_BLOCK", 8)
    monkeypatch.setattr(panel_gemm, "_TALL_BLOCK", 8)
    linear(163, 1030, 421)


def test_long_rows_of_a_streamed_weight_are_cut():
    check(ops.mm, randn(2, 3, 257)[:, 0], randn(257, 9001), constants=["mat2"])


def test_every_remainder_of_the_depth_of_dot_products(monkeypatch):
    monkeypatch.setattr(dot_gemm, "STREAMED", 0)
    for depth in range(96, 130):
        check(ops.linear, randn(1 if depth % 3 else 9, depth), randn(5, depth))


def test_dot_products_in_batches_and_on_scattered_rows():
    check(ops.bmm, randn(3, 11, 100), randn(3, 20, 100).mT)
    check(ops.linear, randn(3, 7, 120).transpose(0, 1)[..., :99], randn(9, 200)[:, 1:100])


def test_one_program_takes_any_number_of_rows():
    for weight in (randn(700, 300), randn(300, 700).T, randn(40, 30)):
        weight /= 16
        layer = functools.partial(torch.nn.functional.linear, weight=weight)
        rows = (4, 6, 2, 3, 5, 17, 64, 333, 2000)
        assert not left_to_torch(sweep(layer, lambda n, w=weight: randn(n, w.shape[1]), rows))


def test_every_remainder_of_columns():
    for columns in range(1, jit.target().vector_bytes + 3):
        linear(1 + columns % 2 * 8, 3, columns)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (7, 19), (16, 64), (33, 131)])
def test_a_right_operand_that_changes_is_packed_or_read_in_place(dtype, depth, columns):
    left, right = randn(9, depth, dtype=dtype), randn(depth, 2 * columns, dtype=dtype)
    check(ops.mm, left, right[:, :columns])
    check(ops.mm, left, right[:, ::2])
    check(ops.mm, left.T.contiguous().T, right[:, :columns].T.contiguous().T)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(13, 2311, 70), (250, 600, 512)])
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


def test_a_last_tile_that_is_part_empty_finishes_each_row_once():
    linear, x = torch.nn.Linear(5, 64).requires_grad_(False), randn(199, 5)
    traced, total = trace(lambda total: total.add_(linear(x))), torch.zeros(199, 64)
    for _ in range(3):
        traced(total)
    assert traced.stats.replays == 2
    torch.testing.assert_close(total, 3 * linear(x))


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="it is measured against MKL")
def test_a_large_product_that_stands_alone_is_left_to_torch():
    square = randn(256, 256)
    assert "stands alone" in reason_for_declining(ops.mm, square, square.clone())
    assert "stands alone" not in reason_for_declining(ops.mm, square, square, constants=["mat2"])


def test_huge_operands_that_both_change_go_to_a_tuned_blas(monkeypatch):
    monkeypatch.setattr(matmul, "_has_tuned_blas", lambda: True)
    monkeypatch.setattr(matmul, "_LARGE", 1000)
    operands, declined = (randn(800, 800), randn(800, 800)), "change on both sides"
    assert declined in reason_for_declining(ops.mm, *operands)
    assert declined not in reason_for_declining(ops.mm, *operands, constants=["mat2"])


def test_batches_and_broadcasting():
    check(ops.bmm, randn(3, 7, 5), randn(3, 5, 20))
    check(ops.bmm, randn(3, 7, 5), randn(3, 5, 20), constants=["mat2"])
    check(ops.bmm, randn(3, 7, 5), randn(5, 16).expand(3, 5, 16))
    check(ops.matmul, randn(2, 1, 7, 5), randn(3, 5, 4))
    check(ops.linear, randn(3, 4, 5).transpose(0, 1), randn(6, 5))
    check(ops.linear, randn(5), randn(6, 5), randn(6))
    check(ops.addmm, randn(7, 1), randn(7, 5), randn(5, 7))


def test_nan_and_infinity_stay_in_their_rows_and_columns():
    left, right = randn(9, 101), randn(101, 21)
    left[2, 3], left[8, -1], right[0, 20], right[0, 5] = math.nan, math.inf, -math.inf, math.nan
    check(ops.mm, left, right)
    check(ops.linear, left, right.T.contiguous())


def test_what_is_left_to_torch_and_why():
    assert "not floats of one dtype" in reason_for_declining(ops.mm, *torch.ones(2, 4, 4).long())

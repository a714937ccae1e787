"""Products that skip the zeros which a ReLU leaves."""

import math
from unittest import mock

import pytest
import torch
from sweeping import left_to_torch, sweep
from tiled import check
from torch import nn, randn

from eagertrace import ops, trace
from eagertrace.graph.codegen.cpu import gemm, sparse_gemm
from eagertrace.graph.codegen.llvm import jit

pytestmark = pytest.mark.skipif(jit.target().isa not in ("avx2", "avx512"), reason="x86 only")


@pytest.fixture
def added():
    torch.manual_seed(0)
    with mock.patch.object(gemm, "add_sparse_gemm", wraps=gemm.add_sparse_gemm) as added:
        yield added


@pytest.fixture
def forced(added, monkeypatch):
    """Every operand counts as rectified, and every case has to get this kernel."""
    monkeypatch.setattr(sparse_gemm, "_is_rectified", lambda value: True)
    monkeypatch.setattr(sparse_gemm, "_MOST_WIDE_ROWS", math.inf)

    def run(op, *args, **options):
        added.reset_mock()
        check(op, *args, **options)
        assert added.call_count == 1

    return run


def sparse(*shape, dtype=torch.float32):
    return randn(shape, dtype=dtype) * (torch.rand(shape) < 0.4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_remainders_of_rows_depth_and_columns(forced, dtype):
    for rows, depth, columns in (32, 64, 128), (37, 72, 251), (515, 184, 128):
        weight, bias = randn(columns, depth, dtype=dtype), randn(columns, dtype=dtype)
        if dtype is not torch.bfloat16 or rows < 64:  # Torch may be quicker at many halves.
            forced(ops.linear, sparse(rows, depth, dtype=dtype), weight, bias)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_windows(forced, layout):
    for window, stride, padding in ((3, 3), 1, 1), ((3, 3), 2, 2), ((1, 1), 2, 0), ((1, 5), 1, 2):
        weight = randn(128, 72, *window).contiguous(memory_format=layout)
        forced(ops.conv2d, sparse(2, 72, 9, 8), weight, None, stride, padding)


def test_zero_times_a_weight_that_is_not_finite_is_nan(forced):
    left, weight = sparse(40, 136), randn(256, 136)
    left[:, [3, 135]], left[7], left[5, 9], left[6, 70] = 0, 0, math.nan, math.inf
    weight[1, 3], weight[255, 135], weight[130, 64] = math.inf, math.nan, -math.inf
    forced(ops.linear, left, weight)


@pytest.mark.parametrize(
    ("activation", "skips"),
    [(nn.ReLU(inplace=True), True), (nn.ReLU6(), True), (nn.Hardtanh(), False), (nn.GELU(), False)],
)
@torch.no_grad()
def test_only_what_follows_a_relu_skips(added, activation, skips):
    model = nn.Sequential(nn.Linear(8, 64), activation, nn.Linear(64, 128), nn.SiLU())
    traced = trace(model)
    for x in randn(30, 48, 8):
        torch.testing.assert_close(traced(x), model(x))
    assert added.called == skips


@torch.no_grad()
def test_one_program_takes_any_size_of_image(added):
    model = nn.Sequential(nn.ReLU(), nn.Conv2d(64, 128, 3, stride=2, padding=1), nn.ReLU())
    assert not left_to_torch(sweep(model, lambda n: randn(2, 64, n, n + 2), (12, 14, 3, 9, 37)))
    assert added.called

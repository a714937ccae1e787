"""Opaque stock layers that are decomposed for native code, and copies that transpose."""

import math

import pytest
import torch
from compiled import left_to_torch
from tiled import check, isa  # noqa: F401
from torch import nn, randn

from eagertrace import ops, trace


@torch.no_grad()
def assert_native_and_equal(fn, *args):
    traced = trace(fn, strict=True)
    for _ in range(2):
        torch.testing.assert_close(traced(*args), fn(*args), equal_nan=True)
    assert traced.stats.replays == 1
    assert not left_to_torch(traced)


@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_an_encoder_layer(norm_first, activation):
    options = {"activation": activation, "norm_first": norm_first, "batch_first": True}
    assert_native_and_equal(
        nn.TransformerEncoderLayer(16, 2, 24, **options).eval(), randn(2, 5, 16)
    )


def test_masks_and_a_query_that_sees_nothing():
    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True).eval()
    padding = torch.arange(5) >= torch.tensor([[3], [0]])
    assert_native_and_equal(lambda x, m: layer(x, src_key_padding_mask=m), randn(2, 5, 16), padding)
    assert_native_and_equal(layer, randn(2, 5, 16), torch.full((5, 5), -math.inf).triu(1))


def test_self_attention():
    attend = nn.MultiheadAttention(16, 2, batch_first=True).eval()
    assert_native_and_equal(lambda x: attend(x, x, x, need_weights=False)[0], randn(2, 5, 16))


def test_an_empty_piece_adds_nothing():
    assert_native_and_equal(lambda x, y: torch.cat([x, y + 1], -2), torch.empty(0), randn(2, 3, 4))


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_remainder_of_a_transposition(dtype):
    for rest in range(17):
        images = randn(4, 130 + rest, 32 - rest, dtype=dtype).mT
        check(ops.clone, images, memory_format=torch.contiguous_format)

import math

import pytest
import torch
from tiled import check, isa, reason_for_declining  # noqa: F401
from torch import randn

from eagertrace.graph.codegen.llvm import jit
from eagertrace.ops import scaled_dot_product_attention as attend

pytestmark = pytest.mark.usefixtures("isa")


@pytest.mark.parametrize("is_causal", [False, True])
def test_every_remainder_of_queries_and_keys(is_causal):
    for queries, keys in [*((n % 13 + 1, n) for n in range(1, 34)), (70, 127), (127, 64)]:
        check(attend, randn(1, 2, queries, 16), *randn(2, 1, 2, keys, 16), is_causal=is_causal)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("features", [5, 80])
def test_grouped_heads_cut_from_one_projection(dtype, features):
    query, key, value = randn(2, 9, 8, features, dtype=dtype).transpose(1, 2).split([4, 2, 2], 1)
    check(attend, query, key, value, scale=0.2, enable_gqa=True)


@pytest.mark.parametrize("shape", [(7, 19), (2, 1, 1, 19), (1, 3, 7, 19)])
def test_masks_broadcast(shape):
    operands = randn(2, 3, 7, 8), *randn(2, 2, 3, 19, 8)
    check(attend, *operands, randn(shape))
    check(attend, *operands, randn(shape) > 0)


@pytest.mark.parametrize("keys", [3, 40])
def test_masked_rows_and_nan_are_as_in_torch(keys):
    query, (key, value), mask = randn(1, 1, 6, 4), randn(2, 1, 1, keys, 4), torch.zeros(6, keys)
    mask[0], mask[1, 0], mask[2, 0] = -math.inf, math.nan, math.inf
    mask[3] = torch.finfo(torch.float32).min
    check(attend, query, key, value, mask)
    query[..., 4, :] = math.nan
    check(attend, query, key, value)


def test_several_blocks_and_slabs_with_a_value_that_causality_hides():
    query, key, value = randn(3, 1, 1, 210, 16)
    check(attend, query, key, value, is_causal=True)
    value[..., 200, 3], key[..., 150, 0] = math.inf, math.nan
    check(attend, query, key, value, is_causal=True)


def test_infinite_operands_spread_as_in_torch():
    query, key, value = randn(3, 1, 3, 20, 16)
    query[:, 0, 2, 0], key[:, 1, 3, 0], value[:, 2, 4, 5] = math.inf, -math.inf, math.inf
    check(attend, query, key, value)
    # On Arm, torch keeps a subnormal weight that it drops on x86.
    faint = -100.0 if jit.target().is_x86 else -200.0
    check(attend, query, key, value, torch.full((20, 20), faint).triu(1))


def test_what_is_left_to_torch_and_why():
    assert "not [batch, heads" in reason_for_declining(attend, *randn(3, 2, 5, 8))
    assert "broadcasts" in reason_for_declining(attend, randn(2, 2, 5, 8), *randn(2, 1, 2, 5, 8))
    assert "same for all keys" in reason_for_declining(attend, *randn(3, 1, 2, 5, 8), randn(5, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_a_few_queries_to_a_long_cache(dtype):
    query, cache = randn(2, 6, 2, 70).to(dtype), randn(2, 2, 2, 400, 70).to(dtype)
    for keys in (128, 129, 300):
        key, value = cache[..., :keys, :]
        check(attend, query, key, value, randn(2, 6, 2, keys) > 0, enable_gqa=True)


def test_chunks_of_a_cache_that_are_masked_whole_or_not_finite():
    query, (key, value), mask = randn(1, 1, 5, 4), randn(2, 1, 1, 300, 4), torch.zeros(5, 300)
    mask[0], mask[1, :200], mask[2, 290], mask[3, 7] = -math.inf, -math.inf, math.nan, math.inf
    mask[4, 128:] = torch.finfo(torch.float32).min
    check(attend, query, key, value, mask)

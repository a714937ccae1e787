"""Dropout's own draw gives torch's masks, and leaves the generator as torch does."""

import pytest
import torch

from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.runtime import dropout


def draws_like_torch(dtype, p, counts, skipped_words=0):
    op = dropout._bernoulli(dtype, jit.target())
    if op is None:
        pytest.skip("this build of torch draws in another way")
    outcomes = []
    for draw in (op.kernel, torch.Tensor.bernoulli_):
        generator = torch.Generator().manual_seed(3)
        torch.rand(skipped_words, generator=generator)
        memory = torch.full([len(counts), max(counts) + 20], 7, dtype=dtype)
        for row, count in zip(memory, counts):
            draw(row[:count], p, generator=generator)
        outcomes.append((memory, generator.get_state()))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("skipped_words", [0, 1, 623])
def test_every_place_in_the_stream(dtype, skipped_words):
    draws_like_torch(dtype, 0.6, [0, 311, 1, 312, 313, 15, 16, 17, 2000], skipped_words)


@pytest.mark.parametrize("step", [-1, 0, 1])
def test_a_draw_whose_top_bits_are_those_of_the_probability(step):
    fractions = torch.rand(50, dtype=torch.float64, generator=torch.Generator().manual_seed(3))
    draws_like_torch(torch.float32, fractions[37].item() + step * 2.0**-53, [50])


@pytest.mark.parametrize("p", [0.0, 1.0])
def test_certainties(p):
    draws_like_torch(torch.float32, p, [700])

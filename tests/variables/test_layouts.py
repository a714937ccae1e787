"""A general graph meets other strides, overlaps and failing checks than it was recorded with."""

import pytest
import torch
from fences import fenced_allocations, fenced_copies
from observing import assert_agree, observe
from sweeping import stop_capturing

from eagertrace import trace


def agrees_on(function, recorded, others):
    traced = trace(function, strict=True)
    with fenced_allocations():
        for turn, arguments in enumerate([*recorded, recorded[-1], *others]):
            if turn == len(recorded):
                stop_capturing(traced)
            sightings = (
                observe(f, fenced_copies(arguments), copy=False) for f in (traced, function)
            )
            assert_agree(*sightings)
    assert traced.stats.replays > 1, traced.explain()


@pytest.mark.parametrize("function", [lambda x: x * 2, lambda x: x.contiguous().add_(1)])
def test_strides_that_change_their_order_or_close_their_gaps(function):
    def strided(*layout):
        return [torch.randn(400).as_strided(layout[:2], layout[2:])]

    others = [(4, 5, 31, 4), (4, 5, 2, 9), (4, 5, 10, 2), (4, 5, 5, 1), (4, 5, 3, 3), (4, 5, 0, 2)]
    agrees_on(function, [strided(3, 4, 20, 2), strided(5, 6, 30, 3)], [strided(*x) for x in others])


def test_arguments_that_overlap_only_at_a_larger_size():
    def windows(length):
        memory = torch.randn(100)
        return memory[:length], memory[20 : 20 + length]

    def step(a, b):
        a.mul_(2)
        return b + 1

    agrees_on(step, [windows(4), windows(7)], [windows(n) for n in (19, 20, 21, 50)])


def test_a_write_is_undone_at_any_size_when_a_later_check_fails():
    def step(x):
        x[1:].add_(1)
        return x * 2 if x.sum() > 0 else x * 3

    others = [[torch.full([n, 3], value)] for n in (9, 40) for value in (1.0, -5.0)]
    agrees_on(step, [[torch.ones(3, 3)], [torch.ones(4, 3)]], others)


def test_as_strided_stays_inside_a_smaller_tensor():
    others = [[torch.randn(n)] for n in (30, 12, 11, 4)]
    agrees_on(
        lambda x: x.as_strided((4, 3), (3, 1)) * 2, [[torch.randn(20)], [torch.randn(14)]], others
    )


def test_a_size_that_is_a_difference_is_tuned_for_as_at_least_what_it_was():
    def product(x):
        rows = x[x.shape[1] :, None]
        return rows.mT @ rows

    calls = [[torch.randn(shape)] for shape in ((9, 2), (11, 4), (16, 3), (40, 5))]
    agrees_on(product, calls[:2], calls[2:])


@pytest.mark.parametrize(("length", "captures"), [(5, 2), (4, 3)])
def test_a_cache_as_long_as_the_prompt_varies_at_once(length, captures):
    """If its width is that too, the guess is of no use, and a further recording finds out."""

    def step(x, cache):
        cache["keys"] = torch.cat([cache["keys"], x]) if cache else x * 1
        return (x @ cache["keys"].T).softmax(-1) @ cache["keys"]

    traced, ours, theirs = trace(step, strict=True), {}, {}
    for rows in (length, 1, 1, 1, 1, 1):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(traced(x, ours), step(x, theirs))
    assert (traced.stats.captures, traced.stats.replays) == (captures, 6 - captures)

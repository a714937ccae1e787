"""`is` gives eager's answer for a number that varies, also once the call is no longer watched."""

import collections
import contextlib
import operator
import time
from types import SimpleNamespace

import pytest
import torch

from eagertrace import trace

pytestmark = pytest.mark.filterwarnings("ignore::eagertrace.TraceWarning")

SMALL = list(range(10))
Pair = collections.namedtuple("Pair", "first second")


class Slotted:
    __slots__ = ("number",)


def held_everywhere(number):
    slotted = Slotted()
    slotted.number = number
    return [number], Pair(0, (number,)), {"a": number}, SimpleNamespace(a=number), slotted


def taken_out(holders):
    items, pair, mapping, namespace, slotted = holders
    return items[0], pair.second[0], mapping["a"], namespace.a, slotted.number


def test_after_an_obstacle():
    def obstacle_from_4_on(k):
        return time.time() if k > 3 else None

    @trace
    def compare(x, k):
        rows, holders = len(x), held_everywhere(k + 1)
        obstacle_from_4_on(k)
        return [rows is SMALL[k], *(each is SMALL[k + 1] for each in taken_out(holders))]

    for k in range(2, 8):
        assert compare(torch.ones(k), k) == [True] * 6


def test_in_a_result():
    alone, nested = trace(lambda x: len(x) + 1), trace(lambda x: held_everywhere(len(x) + 1))
    for k in range(2, 8):
        x = torch.ones(k)
        assert all(each is SMALL[k + 1] for each in (alone(x), *taken_out(nested(x))))
    assert alone.stats.replays and nested.stats.replays


@pytest.mark.parametrize("raises", [False, True])
def test_in_the_state_that_a_call_leaves(raises):
    state, counts = SimpleNamespace(count=0), []

    @trace
    def count(x):
        state.count += 1
        counts.append(state.count)
        return x[raises and state.count]

    for k in range(1, 8):
        with contextlib.suppress(IndexError):
            count(torch.ones(2))
        assert state.count is counts[-1] is SMALL[k]


def test_through_the_operator_module():
    is_same = trace(lambda k: (operator.is_(k, SMALL[k]), operator.is_not(k, SMALL[k])))
    assert [is_same(k) for k in range(2, 8)] == [(True, False)] * 6

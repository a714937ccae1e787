"""No stage recurses along a graph. benchmarks/growth.py measures that none is quadratic."""

import inspect
import runpy
import sys
from pathlib import Path

import pytest
import torch
from compiled import native_programs

import eagertrace as et

SHAPES = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "growth.py"))["SHAPES"]
FRAMES = 150


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_graph_may_be_much_longer_than_the_stack_is_deep(shape):
    function, x = shape(6 * FRAMES)
    traced = et.trace(function, strict=True)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + FRAMES)
    try:
        results = [traced(x.clone()) for _ in range(2)]
    finally:
        sys.setrecursionlimit(limit)
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-4)
    assert traced.stats.replays == 1 and native_programs(traced)

"""Call a traced function at one size after another, and hold it to the plain one."""

import copy

import torch
from compiled import compiled_graphs
from harness import assert_same

from eagertrace import trace
from eagertrace.tracing.traced import tracing_of


def left_to_torch(traced):
    """Why ops of the latest graph do not run natively, if any does not."""
    (compiled,) = compiled_graphs(traced)
    names = {node.op.name for node in compiled if all(v.base is None for v in node.outputs)}
    others = names - {"native", "size"}
    return others and (others, [line for line in compiled.log if "torch" in line or "not" in line])


def stop_capturing(traced):
    """From now on a call is replayed by a graph that there is, or else is the plain one."""
    cache = tracing_of(traced)._cache
    cache._may_capture = lambda *_: False
    cache._eager = lambda args, kwargs: cache.function(*args, **kwargs)


def sweep(function, make, sizes, *, captures=2, twin=None):
    """`make(*size)` gives the arguments. A function with state needs a `twin` that has its own."""
    traced = trace(function, strict=True)
    for size in sizes:
        args = make(*size) if isinstance(size, tuple) else make(size)
        args = args if isinstance(args, tuple) else (args,)
        copies, state = copy.deepcopy(args), torch.get_rng_state()
        expected = (twin or function)(*copies), copies
        torch.set_rng_state(state)
        assert_same((traced(*args), args), expected)
    assert traced.stats.captures <= captures, traced.explain()
    assert traced.stats.replays == len(sizes) - traced.stats.captures, traced.explain()
    return traced

"""Every declared op on its own samples: eagerly, in a graph built by hand, replayed and fused."""

import copy
import pydoc

import pytest
import torch
from compiled import is_all_native
from harness import assert_same

import eagertrace as et
from eagertrace.ops.registry import REGISTRY, leaves, map_leaves

pytestmark = pytest.mark.usefixtures("on_device")
BUILT_IN = {name: op for name, op in REGISTRY.items() if not op.on_sizes}
OPS = pytest.mark.parametrize("op", BUILT_IN.values(), ids=BUILT_IN)


def outcome(function, args):
    """The result, what became of the arguments, and the state of the random stream."""
    args = copy.deepcopy(args)
    torch.manual_seed(1)
    result = function(args)
    return list(result) if isinstance(result, tuple) else result, args, torch.rand(1)


def samples(op):
    return [op.bind(*args, **kwargs) for args, kwargs in op.samples()]


@OPS
def test_eager_call_is_the_kernel(op):
    assert samples(op)
    for args in samples(op):
        assert_same(outcome(lambda args: op(**args), args), outcome(op.run, args))


@OPS
def test_replay_on_other_values(op):
    for first, second in zip(samples(op), samples(op)):
        traced = et.trace(lambda args: op(**args), strict=True)
        for args in (first, second, first):
            assert_same(outcome(traced, args), outcome(op.run, args))
        assert traced.stats.replays >= 1


@OPS
def test_recorded_graph_gives_the_same(op):
    for args in samples(op):
        graph = et.capture(lambda args: op(**args), copy.deepcopy(args))
        assert_same(outcome(graph, args), outcome(op.run, args))


@OPS
def test_built_by_hand(op):
    for args in samples(op):
        expected = outcome(op.run, args)[0]
        if expected is None or not any(isinstance(leaf, torch.Tensor) for leaf in leaves(args)):
            continue
        graph, feed = et.Graph(), {}

        def fed(leaf, graph=graph, feed=feed):
            if not isinstance(leaf, torch.Tensor):
                return leaf
            feed[value := graph.placeholder("x", leaf.shape, leaf.dtype)] = leaf
            return value

        fetch = op(**map_leaves(fed, args))
        torch.manual_seed(1)
        torch.testing.assert_close(graph.run(fetch, feed), expected, equal_nan=True)


FUSING = {name: op for name, op in BUILT_IN.items() if op.formula and op.results == 1}


@pytest.mark.parametrize("op", FUSING.values(), ids=FUSING)
def test_fused_with_a_neighbour(op):
    """Some sample of each op with a formula becomes one native program."""
    if op.name == "erf" and not torch.erf(torch.full([16], 1e-20)).all():
        pytest.skip("torch's erf rounds tiny numbers to zero here, as it does on Arm")

    def chain(args):
        result = op(**args)
        if op.on_codes and result.dtype is torch.uint8:  # Only such ops take codes natively.
            result = et.ops.dequantize(result, 1.0, 0)
        return torch.where(result != 0, 2.0, 3.0) + result

    fused = 0
    for args in samples(op):
        traced = et.trace(chain, strict=True)
        for _ in range(2):
            assert_same(outcome(traced, args), outcome(chain, args))
        fused += is_all_native(traced)
    assert fused or torch.get_default_device().type != "cpu"


@OPS
def test_help_shows_signature_and_docstring(op):
    text = pydoc.render_doc(op, renderer=pydoc.plaintext)
    assert f"{op.name}({next(iter(op.defaults))}" in "".join(text.split())
    assert op.__doc__.splitlines()[0] in text
    assert op.name in dir(et.ops)

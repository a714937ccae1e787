"""What is exact in eager stays exact."""

import math
import platform

import pytest
import torch
import torch.nn.functional as F
from compiled import left_to_torch, native_programs
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import eagertrace as et

TENTHS = torch.tensor([0.1, 0.3, 0.7])
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def replayed(function, *inputs):
    traced = et.trace(function, strict=True)
    traced(*inputs)
    result = traced(*inputs)
    assert traced.stats.replays and native_programs(traced)
    assert not left_to_torch(traced)
    return result


def assert_identical(found, wanted):
    assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found[wanted == 0].signbit(), wanted[wanted == 0].signbit())


REPLAYS = {
    "constant row": (lambda x: F.layer_norm(x, [768]), torch.full((2, 768), 1000.1)),
    "masked row": (lambda x: F.layer_norm(x, [768]), torch.full((2, 768), -1e9)),
    "blank image": (lambda x: F.group_norm(x, 1), torch.full((1, 3, 32, 32), 254.3)),
    "equal squares": (lambda a, b: (a * a - b * b).sqrt(), TENTHS, TENTHS.clone()),
    "bin edge": (lambda x: (x * 10 - 7).floor(), TENTHS),
    "opposite products": (lambda a, b: (a * b).sum(0), TENTHS, torch.stack([TENTHS, -TENTHS])),
    "after a product": (lambda x, w: (x @ w) * 0.3 - x * 0.3, torch.rand(8, 8), torch.eye(8)),
}


@pytest.mark.parametrize("name", REPLAYS)
def test_replay(name):
    function, *inputs = REPLAYS[name]
    assert torch.equal(replayed(function, *inputs), function(*inputs))


STEPS = {
    "+": torch.add,
    "-": torch.sub,
    "*": torch.mul,
    "/": torch.div,
    "scale": lambda a, b: a * 0.7,
    "shift": lambda a, b: 0.3 - a,
    "square": lambda a, b: a**2,
    "floor": lambda a, b: (a * 10).floor(),
    "less": lambda a, b: torch.where(a < b, a, b),
    "widen": lambda a, b: a.double(),
    "narrow": lambda a, b: a.float(),
}
BACK = st.integers(1, 3)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from([*STEPS]), BACK, BACK), min_size=8, max_size=16))
def test_separate_ops_round_separately(steps):
    def program(*values):
        for name, left, right in steps:
            values = *values, STEPS[name](values[-left], values[-right])
        return values[-1] * 3 + values[-2] * values[-3]

    inputs = [torch.randn(70) for _ in range(3)]
    assert_close(replayed(program, *inputs), program(*inputs), rtol=0, atol=0, equal_nan=True)


NORMS = {
    "layer": lambda x: F.layer_norm(x, x.shape[1:]),
    "group": lambda x: F.group_norm(x, 3),
    "batch": lambda x: F.batch_norm(x, None, None, training=True),
    "instance": F.instance_norm,
    "variance": lambda x: x.var([1, 2, 3]),
}


@DTYPES
@pytest.mark.parametrize("name", NORMS)
def test_equal_elements_do_not_deviate(name, dtype):
    limits = torch.finfo(dtype)
    for layout in (torch.contiguous_format, torch.channels_last):
        traced = et.trace(NORMS[name], strict=True)
        x = torch.ones(2, 9, 11, 13, dtype=dtype).contiguous(memory_format=layout)
        traced(x)
        for number in (0.1, 1000.1, -1e9, 1e30 / 3, limits.min, limits.max / 3, limits.tiny):
            assert not traced(x.fill_(number)).any(), number
        assert native_programs(traced)


@DTYPES
@pytest.mark.parametrize("shape", [(100, 5), (4000, 5), (30_001, 1), (200_003, 1)], ids=str)
def test_long_sums_of_equal_terms(shape, dtype):
    """Here the errors of a plain running total all have one sign."""
    x = torch.full(shape, 0.1, dtype=dtype)
    exact = math.fsum(x[:, 0].tolist())
    found = replayed(lambda x: x.sum(0), x)
    assert (found.double() - exact).abs().max() <= 4 * torch.finfo(dtype).eps * exact


@pytest.mark.parametrize("special", [math.inf, -math.inf, math.nan])
def test_a_long_sum_keeps_what_is_not_finite(special):
    x = torch.ones(100, 100)
    x.diagonal().fill_(special)
    assert_identical(replayed(lambda x: x.sum(0), x), x.sum(0))


ON_ZEROS = {
    "minimum": torch.minimum,
    "maximum": torch.maximum,
    "clamp_min": torch.clamp_min,
    "clamp_max": torch.clamp_max,
    "clamp": lambda a, b: a.clamp(b, b + 1),
    "foreach": lambda a, b: torch._foreach_maximum([a.repeat(64), a], [b.repeat(64), b])[1],
}
AT_NAN = [F.elu, F.hardswish, F.hardtanh, F.relu6, F.hardsigmoid, F.leaky_relu, F.relu, F.softplus]
# Torch's scalar loops take the first two, and its vector loops the last.
LENGTHS = pytest.mark.parametrize("length", [1, 3, 128])


@LENGTHS
@pytest.mark.parametrize("name", ON_ZEROS)
@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="Arm orders zeros")
def test_the_same_zero_wins(name, length):
    def both_ways(a, b):
        return torch.stack([ON_ZEROS[name](a, b), ON_ZEROS[name](b, a)])

    zeros = torch.zeros(length), -torch.zeros(length)
    assert_identical(replayed(both_ways, *zeros), both_ways(*zeros))


def test_an_extreme_is_the_element_at_its_index():
    x = torch.tensor([[-1, -0.0, 0.0, -1], [-1, 0.0, -0.0, -1], [0.0, -0.0, -0.0, -0.0]])
    assert_identical(replayed(lambda x: x.max(1).values, x), x.max(1).values)
    assert_identical(replayed(lambda x: x.min(1).values, -x), (-x).min(1).values)


@LENGTHS
@pytest.mark.parametrize("function", AT_NAN, ids=lambda function: function.__name__)
def test_gradient_at_nan(function, length):
    def gradient(x, seed):
        return torch.autograd.grad(function(x), x, seed)[0]

    inputs = torch.full([length], math.nan, requires_grad=True), torch.full([length], 2.0)
    assert_identical(replayed(gradient, *inputs), gradient(*inputs))


OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "weight_decay": 0.5, "nesterov": True},
    "Adam": {"weight_decay": 0.5},
    "AdamW": {"weight_decay": 0.5},
    "RMSprop": {"momentum": 0.9, "centered": True},
}


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_parameter_that_is_listed_twice(name, foreach):
    def trained(wrap):
        weight = nn.Parameter(torch.linspace(-1, 1, 5))
        optimizer = getattr(torch.optim, name)(
            [weight, weight], 0.1, **OPTIMIZERS[name], foreach=foreach
        )

        @wrap
        def step(x):
            optimizer.zero_grad()
            (weight * x).square().sum().backward()
            optimizer.step()

        for _ in range(6):
            step(torch.arange(5.0))
        return weight, step

    found, step = trained(et.trace)
    assert_close(found, trained(lambda step: step)[0])
    assert step.stats.replays


@pytest.mark.parametrize("special", [math.inf, math.nan])
def test_a_weight_that_is_not_finite_spoils_only_the_gradients_that_it_reaches(special):
    weight, x = torch.randn(16, 16, 3, 3), torch.randn(2, 16, 8, 8, requires_grad=True)

    def gradient(x):
        y = F.conv2d(x, weight * 2)
        return torch.autograd.grad(y, x, torch.ones_like(y))[0]

    traced = et.trace(gradient, strict=True)
    for _ in range(3):
        traced(x)
    weight[0, 0, 0, 0] = special
    assert_identical(traced(x), gradient(x))
    assert traced.stats.replays >= 2

import numpy as np
import pytest
import torch
from support import floats, replays_like_eager
from torch.testing import assert_close

import eagertrace as et
from eagertrace import ops
from eagertrace.ops.fallback import fallback_op
from eagertrace.ops.registry import REGISTRY


@pytest.fixture(autouse=True)
def _forget_defined_ops():
    before = dict(REGISTRY)
    yield
    REGISTRY.clear()
    REGISTRY.update(before)


def test_arrays_lists_and_numbers_are_taken():
    backwards = np.arange(3.0)[::-1]
    assert_close(ops.add(backwards, 1), torch.tensor([3.0, 2.0, 1.0], dtype=torch.float64))
    assert_close(ops.relu(-2.0), torch.tensor(0.0))
    assert_close(ops.cat([[1.0], torch.ones(1)]), torch.ones(2))
    assert_close(ops.mul(input=torch.ones(2), other=np.float32(2)), torch.full([2], 2.0))
    assert type(ops.exp(np.broadcast_to(np.zeros(1), 3))) is torch.Tensor


def test_numbers_do_not_promote():
    assert ops.mul(torch.ones(2, dtype=torch.float16), 2.5).dtype == torch.float16


def test_autograd_follows():
    x = torch.ones(2, requires_grad=True)
    ops.sum(ops.mul(x, x)).backward()
    assert x.grad.tolist() == [2.0, 2.0]


def test_wrong_arguments_name_the_op():
    with pytest.raises(TypeError, match=r"relu\(\).*slope"):
        ops.relu([1.0], slope=2)
    with pytest.raises(AttributeError, match="no op 'nothing'"):
        _ = ops.nothing


def test_identity_shares_memory_and_snapshot_does_not():
    x = torch.zeros(2)
    same, (listed,), copied = ops.identity(x), ops.identity_n([x]), ops.snapshot(x)
    x += 1
    assert (same.sum(), listed.sum(), copied.sum()) == (2, 2, 0)


def test_undeclared_op_gets_a_fallback_op():
    traced = replays_like_eager(lambda x: torch.special.bessel_j0(x).cummax(0), floats(5))
    assert traced.graph.count("cummax") == 1


def test_fallback_op_knows_writes_that_its_schema_hides():
    norm = fallback_op(torch.ops.aten.native_batch_norm.default)
    assert norm.writes({"training": True}) == ("running_mean", "running_var")
    assert norm.writes({"training": False}) == ()


def test_defined_op_is_one_node_with_a_gradient():
    @ops.define
    def swish(x: torch.Tensor, beta: float = 1.0):
        """A sigmoid gate."""
        return x * torch.sigmoid(beta * x)

    assert ops.swish is swish
    assert_close(swish(np.ones(2, np.float32)), torch.ones(2).sigmoid())
    traced = replays_like_eager(lambda x: swish(x, beta=2.0) + 1, floats(4, requires_grad=True))
    assert (traced.graph.count("swish"), traced.graph.count("sigmoid")) == (1, 0)
    x = torch.randn(4, requires_grad=True)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (traced(x), swish(x, 2.0))))

    graph = et.Graph()
    assert_close(graph.run(swish(graph.placeholder("x")), {"x": x}), swish(x))


def test_defined_op_with_a_formula_fuses():
    @ops.define(pointwise=True)
    def cube(x):
        return x * x * x

    @cube.scalar
    def _(math, x):
        return x * x * x

    traced = replays_like_eager(lambda x: cube(x + 1).relu(), floats(3, 37))
    assert traced.graph.count(cube) == 1
    assert len({node.kernel for node in traced.graph} - {None}) == 1


def test_defined_op_follows_python_state_and_hidden_tensors():
    settings, weight = {"gain": 2.0}, torch.ones(3)

    @ops.define
    def amplify(x):
        return x * settings["gain"] * weight

    traced = replays_like_eager(lambda x: amplify(x), floats(3))
    assert "not among its arguments" in traced.explain()
    settings["gain"] = 3.0
    weight.mul_(2)
    assert_close(traced(torch.ones(3)), torch.full([3], 6.0))


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (lambda x: x, {"name": "relu"}, "built-in"),
        (lambda *xs: xs, {}, "named parameters"),
        (lambda x, name: x, {}, "names the node"),
        (lambda x: x, {"writes": ("y",)}, "no parameter 'y'"),
    ],
)
def test_bad_definitions(kernel, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.define(kernel, **options)


def test_foreign_op_is_never_merged_or_removed():
    calls = []

    @torch.library.custom_op("eagertrace_test::noisy", mutates_args=())
    def noisy(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x + 1

    def function(x):
        noisy(x)
        return noisy(x) + noisy(x)

    traced = et.trace(function, strict=True)
    for x in torch.randn(4, 3):
        assert_close(traced(x), 2 * x + 2)
    assert (len(calls), traced.stats.replays) == (12, 3)

    with pytest.raises(et.TraceError, match=r"after calling eagertrace_test\.noisy"):
        et.trace(lambda x: 1 if noisy(x).sum() > 0 else 2, strict=True)(torch.ones(3))


def test_library_op_keeps_its_gradient_and_its_writes():
    @torch.library.custom_op("eagertrace_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.detach().numpy() * 2)

    @torch.library.custom_op("eagertrace_test::count", mutates_args=["x"])
    def count(x: torch.Tensor) -> None:
        x.numpy()[:] += 1

    twice.register_autograd(lambda context, gradient: gradient * 7)
    traced = replays_like_eager(lambda x: twice(x + 1) * 3, floats(2, requires_grad=True))
    traced(x := torch.ones(2, requires_grad=True)).sum().backward()
    assert x.grad.tolist() == [21, 21]
    replays_like_eager(lambda x: (x + 1, count(x), x + 1), floats(2))
    with pytest.raises(et.TraceError, match="backward after calling eagertrace_test"):
        et.trace(lambda x: twice(x).sum().backward(), strict=True)(x)

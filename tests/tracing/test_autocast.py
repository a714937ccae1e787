"""Autocast inside kernels, and its cache of cast weights."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from compiled import left_to_torch, native_programs
from torch import nn
from torch.testing import assert_close

import eagertrace as et

GRAD_MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


@torch.library.custom_op("test_autocast::gram", mutates_args=())
def gram(x: torch.Tensor) -> torch.Tensor:
    return x @ x.T


def encoder():
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()


def theta_grid(theta):
    return F.affine_grid(theta, [2, 1, 3, 3], align_corners=False)


# A function, and the shapes of its arguments.
KERNELS = {
    "encoder": lambda: (encoder(), [(2, 3, 8)]),
    "bilinear": lambda: (nn.Bilinear(3, 4, 5), [(2, 3), (2, 4)]),
    "affine_grid": lambda: (theta_grid, [(2, 2, 3)]),
    "pinv": lambda: (torch.linalg.pinv, [(4, 3)]),
    "gru": lambda: (nn.GRU(3, 4), [(2, 2, 3)]),
    "library op": lambda: (gram, [(4, 3)]),
    # Autocast is off inside these two, although it would reach into their parts.
    "pinverse": lambda: (torch.pinverse, [(4, 3)]),
    "cdist": lambda: (torch.cdist, [(30, 3), (30, 3)]),
}


@pytest.mark.parametrize("mode", GRAD_MODES, ids=lambda mode: mode.__name__)
@pytest.mark.parametrize("name", KERNELS)
def test_autocast_reaches_where_it_does_in_eager(name, mode):
    function, shapes = KERNELS[name]()
    traced = et.trace(function, strict=True)
    for _ in range(4):
        inputs = [torch.rand(shape) for shape in shapes]
        with mode(), torch.autocast("cpu"):
            assert_close(traced(*inputs), function(*inputs))
    assert traced.stats.replays


def test_a_block_of_the_calls_own_leaves_no_cast_behind():
    layer, x = encoder(), torch.rand(2, 3, 8)

    @torch.no_grad()
    @torch.autocast("cpu")
    def infer(x):
        return layer(x)

    traced = et.trace(infer, strict=True)
    for _ in range(4):
        assert_close(traced(x), infer(x))
        traced(x)
        layer.linear1.weight.data.neg_()


@pytest.mark.parametrize(
    "obstacle", [lambda x: torch.random.get_rng_state(), torch.Tensor.to_sparse]
)
def test_a_refused_call_goes_on_as_eager_does(obstacle):
    def function(x):
        obstacle(x)
        return torch.pinverse(x), torch.linalg.pinv(x)

    x = torch.rand(4, 3)
    with torch.autocast("cpu"), pytest.warns(et.TraceWarning):
        assert_close(et.trace(function)(x), function(x), rtol=0, atol=0)


def test_ops_that_autocast_does_not_change_stay_native():
    traced = et.trace(lambda x: F.layer_norm(x.roll(1, 0), [3]).softmax(1), strict=True)
    with torch.autocast("cpu"):
        for x in torch.rand(3, 4, 3):
            traced(x)
    assert native_programs(traced)
    assert not left_to_torch(traced)


def losses(wrap, blocks, whole_step, *, fused=False, clears=False, eager_steps=0):
    """Train for so many steps in each of several autocast blocks."""
    torch.manual_seed(0)
    model, x = nn.Linear(8, 3), torch.randn(4, 8)
    optimizer, found = torch.optim.SGD(model.parameters(), 0.1, fused=fused), []

    def step(forward=model):
        optimizer.zero_grad()
        loss = forward(x).float().square().mean()
        loss.backward()
        optimizer.step()
        if clears:
            torch.clear_autocast_cache()
        return loss.detach()

    traced = wrap(step if whole_step else model)
    for steps in blocks:
        with torch.autocast("cpu"):
            found += [step() for _ in range(eager_steps)]
            found += [traced() if whole_step else step(traced) for _ in range(steps)]
            found.append(model(x).float().sum())
    return torch.stack(found), traced


@pytest.mark.parametrize("whole_step", [False, True])
@pytest.mark.parametrize("blocks", [[5], [3, 3], [1, 1, 1, 1, 4]], ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"fused": True}, {"clears": True}, {"eager_steps": 1}], ids=str
)
def test_a_loop_inside_one_autocast_block(blocks, whole_step, options):
    found, traced = losses(lambda f: et.trace(f, strict=True), blocks, whole_step, **options)
    assert_close(found, losses(lambda f: f, blocks, whole_step, **options)[0], rtol=0.01, atol=0)
    assert et.stats(traced).replays >= sum(blocks) - 2


@pytest.mark.parametrize("mode", GRAD_MODES[1:], ids=lambda mode: mode.__name__)
@pytest.mark.parametrize("weight_is_argument", [False, True])
def test_a_weight_that_changes_inside_the_block_in_inference(mode, weight_is_argument):
    def results(wrap):
        weight, x = nn.Parameter(torch.ones(2, 2)), torch.ones(2, 2)
        function = wrap(torch.mm if weight_is_argument else lambda x, _: x @ weight)
        for steps in (1, 1, 1, 3, 2):
            with mode(), torch.autocast("cpu"):
                for _ in range(steps):
                    yield function(x, weight if weight_is_argument else None)
                    weight.data.add_(1)

    assert_close([*results(lambda f: et.trace(f, strict=True))], [*results(lambda f: f)])


def test_a_cast_that_the_user_made_is_not_taken_for_a_cached_one():
    weight, x = nn.Parameter(torch.ones(2, 2)), torch.ones(2, 2)
    traced = et.trace(lambda x: x @ weight.bfloat16(), strict=True)
    with torch.autocast("cpu"):
        for step in range(1, 5):
            assert traced(x)[0, 0] == 2 * step
            weight.data.add_(1)


def test_a_write_before_the_first_cast_runs_eagerly():
    def results(wrap):
        layer = copy.deepcopy(original)

        @wrap
        def halved(x):
            layer.weight.detach().mul_(0.5)
            return layer(x)

        for _ in range(4):
            with torch.autocast("cpu"):
                yield halved(torch.ones(3))

    original = nn.Linear(3, 3)
    with pytest.warns(et.TraceWarning, match="writes to a weight"):
        assert_close([*results(et.trace)], [*results(lambda f: f)])


@pytest.mark.parametrize("block", [contextlib.nullcontext, lambda: torch.autocast("cpu")])
def test_the_graph_that_is_shown_holds_its_own_casts(block):
    layer, x = nn.Linear(3, 3), torch.ones(2, 3)
    traced = et.trace(layer)
    with torch.no_grad(), torch.autocast("cpu"):
        expected = [traced(x) for _ in range(3)][-1]
    with torch.no_grad(), block():
        assert_close(traced.graph(x), expected)

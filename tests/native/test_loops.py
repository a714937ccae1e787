"""Fused loops: pointwise work, reductions, gathers, joins and writes."""

import pytest
import torch
import torch.nn.functional as F
from looped import check, is_one_program, lowered
from tiled import isa  # noqa: F401

from eagertrace.ops.samples import specials

pytestmark = pytest.mark.usefixtures("isa")


def steps(graph):
    return len(graph.programs[0].steps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_remainder_of_the_vector_width(dtype):
    def mixed(x, scale):
        y = x * scale + 1
        return y, y.softmax(1), y.sum(0), (x > 0).any(1)

    for width in range(1, 35):
        check(mixed, torch.randn(3, width, dtype=dtype), torch.randn(width, dtype=dtype))


def test_a_norm_and_all_around_it_are_one_pass():
    def gated_norm(x, gate, weight):
        y = x * F.silu(gate) + x
        return y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6) * weight

    graph = check(gated_norm, torch.randn(7, 100), torch.randn(7, 100), torch.randn(100))
    assert steps(graph) == 1


def test_bias_residual_and_activation_ride_on_the_product():
    def block(x, weight, bias):
        return F.gelu(torch.addmm(bias, x, weight) * 0.5 + x)

    graph = check(block, torch.randn(5, 64), torch.randn(64, 64) / 8, torch.randn(64))
    assert steps(graph) == 1


@pytest.mark.parametrize(
    "fn",
    [
        torch.relu,
        torch.neg,
        F.relu6,
        F.hardswish,
        lambda x: x.clamp(min=0.0),
        lambda x: x.clamp(max=0.0),
        lambda x: x * 0,
        lambda x: x[:, None].sum(1),
        lambda x: torch.where(x > 0, x, -0.0),
    ],
)
def test_zeros_keep_their_sign(fn):
    x = specials()
    _, run = lowered(fn, x)
    assert repr(run(x)[0].tolist()) == repr(fn(x).tolist())


@pytest.mark.parametrize("dim", [0, 1])
def test_reductions_of_nan_and_infinities(dim):
    def reductions(x):
        extremes = x.amax(dim), x.amin(dim), x.argmax(dim), *x.min(dim)
        return *extremes, x.sum(dim), x.logsumexp(dim), x.softmax(dim), x.log_softmax(dim)

    values = specials()
    pairs = torch.cartesian_prod(values, values).repeat(1, 9)
    check(reductions, pairs if dim else pairs.T.contiguous())


def test_types_are_promoted_as_in_eager():
    def mixed(floats, integers, flags, scalar):
        sums = floats + integers, integers * 0.5, flags + integers, floats * scalar, flags.sum()
        return *sums, integers > 2.5, integers / 3, flags * 2.5, (floats * 3).long(), flags & True

    integers = torch.randint(-9, 9, (37,), dtype=torch.int32)
    check(mixed, torch.randn(37), integers, torch.rand(37) < 0.5, torch.tensor(0.1).double())


@pytest.mark.parametrize(
    ("shape", "dim"),
    [((1 << 20,), 0), ((1_000_003,), 0), ((200_000, 5), 0), ((50, 7, 900), (0, 2))],
)
def test_long_sums_stay_accurate(shape, dim):
    x = torch.full(shape, 0.1)
    _, run = lowered(lambda x: x.sum(dim), x)
    torch.testing.assert_close(run(x)[0], x.double().sum(dim).float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_norms_in_both_image_layouts(layout):
    def norms(x, weight, bias, mean, variance):
        batch = F.batch_norm(x, mean, variance, weight, bias, training=True)
        return batch, F.group_norm(x, 4, weight, bias), x.var((0, 2, 3)), x.mean((2, 3))

    x = torch.randn(9, 20, 14, 15).contiguous(memory_format=layout)
    check(norms, x, *torch.rand(4, 20).unbind())


def test_thin_columns_are_unbound_and_stacked():
    def slope(state):
        x, y, z = state.unbind(-1)
        return torch.stack([y - x, x * z, x * y - z], -1)

    check(lambda state: slope(state + 0.1 * slope(state)), torch.randn(50, 3))


def test_padding_rolling_and_upsampling():
    def moved(x):
        larger = F.interpolate(x, scale_factor=2)
        return F.pad(x, (1, 2, 0, 3), value=1.5), x.roll((2, -1), (2, 3)), larger, x.triu(1)

    check(moved, torch.randn(2, 3, 5, 19))
    check(moved, torch.randn(2, 19, 5, 3).contiguous(memory_format=torch.channels_last))


LOOKUPS = [
    lambda table, ids: F.embedding(ids, table) * 2,
    lambda table, ids: table.T.index_select(1, ids.flatten()),
    lambda table, ids: table.gather(0, ids),
    lambda table, ids: table[ids, ids[:1]],
    lambda table, ids: table.view(7, 3, 7)[ids, :, ids],
    lambda table, ids: F.nll_loss(table.T, ids.flatten()[:21]),
]


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_lookups_check_their_indices(lookup):
    table, ids = torch.randn(7, 21), torch.randint(7, (2, 19))
    check(lookup, table, ids)
    _, run = lowered(lookup, table, ids)
    for outside in (7, -8, 1 << 40, -(1 << 63)):
        ids[0, 18] = outside
        with pytest.raises(IndexError):
            run(table, ids)


def test_negative_indices_count_from_the_end():
    check(lambda x, i: x[:, i], torch.randn(3, 9), torch.arange(-9, 9))


def test_writes_in_place_see_earlier_reads_and_writes():
    def update(x, y):
        before = x + 1
        x -= x.mean(1, keepdim=True)
        y.T[1:].mul_(2)
        x /= y.sum(0)
        y[0].zero_()
        return before, x.T @ y

    check(update, torch.randn(5, 21), torch.rand(5, 21))


def test_a_write_that_overlaps_its_operand_stays_with_torch():
    graph = check(
        lambda x: x[:, 1:].mul_(x[:, :1] > 9).add_(x[:, :1]) * 2, torch.randn(5, 4), whole=False
    )
    assert not is_one_program(graph)
    assert "writes to memory that it also reads elsewhere" in str(graph.log)


def test_chunks_of_one_tensor_are_written_in_one_pass():
    def gates(x):
        first, second, third = x.chunk(3, 1)
        return third.mul_(first.sigmoid_()).add_(second).sum(1)

    assert steps(check(gates, torch.randn(5, 60))) == 1


def test_large_tensors_keep_the_functions_that_torch_vectorises():
    assert is_one_program(check(torch.atan, torch.randn(9)))
    assert "torch's atan is faster" in str(check(torch.atan, torch.randn(900), whole=False).log)


PLACEMENTS = [
    lambda table, ids: table.scatter_add(0, ids, table[:2].cos()),
    lambda table, ids: table.scatter(1, ids[:, :1], 2.5),
    lambda table, ids: table.T.index_add(1, ids[0, :7], table.T.sin(), alpha=2),
    lambda table, ids: table.index_add_(0, ids[0, :7], table.sin()) * 2,
    lambda table, ids: table.index_put((ids,), table[0].cos(), accumulate=True),
    lambda table, ids: table.index_put_((ids[0, :1], ids[1, :1] - 9), table[0, 0].cos()) + 1,
]


@pytest.mark.parametrize("place", PLACEMENTS)
def test_scatters_check_their_indices_before_they_write(place):
    table, ids = torch.randn(7, 21), torch.randint(7, (2, 19))
    check(place, table, ids)
    _, run = lowered(place, table, ids)
    before, ids[0, 0] = table.clone(), 21
    with pytest.raises(IndexError):
        run(table, ids)
    assert torch.equal(table, before)


def test_assignment_through_a_mask():
    def assigned(x):
        x[x[:, 0] > 0] = 3.0
        return x + 1

    check(assigned, torch.randn(7, 21))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_running_totals_and_flips(dtype):
    def moved(x):
        return x.cumsum(0), x.cumsum(-1), (x > 0).cumsum(1), x.permute(2, 0, 1).flip(0, 2)

    check(moved, (9 * torch.randn(3, 5, 19)).to(dtype))


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_borders_from_within(mode):
    check(
        lambda x: (F.pad(x, (1, 2, 3, 0), mode), F.pad(x[0], (0, 2), mode)), torch.randn(2, 3, 5, 9)
    )


def test_foreach_ops():
    def updates(a, b):
        steps = torch._foreach_div(torch._foreach_add([a, b], [a * a, b], alpha=0.5), [2.0, 3.0])
        torch._foreach_lerp_([a, b], steps, 0.7)
        torch._foreach_addcmul_([a, b], steps, steps, 0.1)
        torch._foreach_clamp_max_(steps, 0.5)
        torch._foreach_copy_(steps[:1], [b])
        return tuple(steps)

    check(updates, torch.randn(3, 19), torch.randn(19))


def test_products_that_the_template_declines():
    def products(x, weight):
        batched = torch.baddbmm(x[0, :2], x[None, :9], weight.T[None], beta=0.5, alpha=2)
        return F.linear(x, weight, weight[:, 0]), x @ weight.T[:, :1], batched

    check(products, *(torch.randn(n, 40, dtype=torch.float64) for n in (900, 2)))


def test_chains_that_begin_apart_share_a_loop():
    assert steps(check(lambda a, b: a.exp() * 2 + b.sin(), *torch.randn(2, 50).unbind())) == 1


def test_draws_move_ahead_of_the_program():
    def noisy(x):
        hidden = F.dropout(x.exp().T, 0.3)
        return F.dropout(hidden + torch.randn_like(hidden), 0.5).sum(0)

    x = torch.randn(5, 19)
    graph, run = lowered(noisy, x)
    assert graph.count("native") == 1
    results = []
    for each in (lambda x: run(x)[0], noisy):
        torch.manual_seed(1)
        results.append((each(x), torch.rand(1)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_masks_follow_torchs_stream_from_any_position(dtype):
    def dropped(x):
        return F.dropout(x.T, 0.3), F.dropout(x, 1e-3)

    x = torch.ones(37, 45, dtype=dtype)
    _, run = lowered(dropped, x)
    for skipped in (0, 1, 2, 311, 623, 624):
        results = []
        for each in (run, dropped):
            torch.manual_seed(skipped)
            torch.rand(skipped), torch.randn(1)
            results.append((*each(x), torch.get_rng_state()))
        torch.testing.assert_close(*results)


def test_a_weights_gradient_with_rows_far_apart():
    check(lambda a, b: a.T @ b, *(torch.randn(33, n, dtype=torch.float64) for n in (256, 130)))

import pytest
import torch
from support import as_if_trained, floats, replays_like_eager
from torch import nn

import eagertrace as et
from eagertrace import ops

IMAGES = floats(2, 4, 6, 6)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def names(graph):
    return [node.op.name for node in graph]


@pytest.mark.parametrize(
    ("layer", "norm", "shape"),
    [
        (nn.Conv1d(4, 6, 3), nn.BatchNorm1d(6), (2, 4, 9)),
        (nn.Conv2d(4, 6, 3, groups=2, bias=False), nn.BatchNorm2d(6), (2, 4, 6, 5)),
        (nn.Conv3d(4, 6, 2), nn.BatchNorm3d(6, affine=False), (1, 4, 3, 4, 5)),
        (nn.ConvTranspose1d(4, 6, 3, 2), nn.BatchNorm1d(6), (2, 4, 5)),
        (nn.ConvTranspose2d(4, 6, 3, groups=2), nn.BatchNorm2d(6), (2, 4, 3, 3)),
        (nn.ConvTranspose3d(4, 4, 2, groups=4), nn.BatchNorm3d(4), (1, 4, 2, 3, 2)),
        (nn.Linear(4, 6), nn.BatchNorm1d(6), (5, 4)),
        (nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), (5, 4)),
    ],
)
def test_batch_norm_folds(layer, norm, shape):
    traced = replays_like_eager(as_if_trained(nn.Sequential(layer, norm)), floats(*shape))
    assert len(traced.graph.nodes) == 1
    assert "fold_batch_norm: removed 1 batch_norm" in traced.explain()


def test_folded_weights_keep_their_layout():
    model = as_if_trained(nn.Sequential(nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6)))
    replays_like_eager(model.to(memory_format=torch.channels_last), IMAGES)


def test_batch_norm_stays_apart_when_the_convolution_is_also_returned():
    conv, norm = nn.Conv2d(4, 6, 3), as_if_trained(nn.BatchNorm2d(6))
    traced = replays_like_eager(lambda x: (y := conv(x), norm(y)), IMAGES)
    assert names(traced.graph) == ["conv2d", "mul", "add"]
    assert "also needed without normalisation" in traced.explain()


def test_batch_norm_stays_apart_from_a_weight_that_is_an_input():
    norm = as_if_trained(nn.BatchNorm2d(6))
    traced = replays_like_eager(lambda x, w: norm(ops.conv2d(x, w)), IMAGES, floats(6, 4, 1, 1))
    assert "a weight is not constant" in traced.explain()


@pytest.mark.parametrize(
    ("norm", "make", "reason"),
    [
        (nn.BatchNorm2d(4, track_running_stats=False), IMAGES, "statistics of the batch"),
        (nn.BatchNorm2d(4).bfloat16(), floats(2, 4, 3, 3, dtype=torch.bfloat16), "narrow dtype"),
        (nn.BatchNorm2d(4), lambda: torch.randn(2, 4, 3, 5).transpose(2, 3), "layout"),
    ],
)
def test_batch_norm_stays(norm, make, reason):
    traced = replays_like_eager(norm.eval(), make)
    assert traced.graph.count("batch_norm") == 1
    assert reason in traced.explain()


def statistics(channels):
    return [torch.rand(channels) + 0.5 for _ in range(4)]


def optimised_alike(graph, result, feed):
    optimised = graph.optimize(result)
    torch.testing.assert_close(optimised.run(result.name, feed), graph.run(result, feed))
    return optimised


@pytest.mark.parametrize("shape", [(5, 4), (2, 5, 4), (2, 3, 5, 4)])
def test_nhwc_batch_norm_folds_into_a_linear_layer(shape):
    graph = et.Graph()
    features = ops.linear(graph.placeholder("x", shape, torch.float32), torch.randn(6, 4))
    result = ops.batch_norm(features, *statistics(6), data_format="NHWC")
    assert names(optimised_alike(graph, result, {"x": torch.randn(shape)})) == ["linear"]


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_lone_batch_norm_becomes_a_scale_and_a_shift(data_format):
    vectors = statistics(4)

    def norm(x):
        return ops.batch_norm(x, *vectors, data_format=data_format)

    graph = et.Graph()
    result = norm(graph.placeholder("x", [None, 4, None, 4]))
    assert names(optimised_alike(graph, result, {"x": torch.randn(2, 4, 3, 4)})) == ["mul", "add"]
    assert replays_like_eager(norm, floats(2, 4, 3, 4)).graph.count("batch_norm") == 0


def test_batch_norm_over_another_dimension_is_not_folded():
    graph = et.Graph()
    image = ops.conv2d(graph.placeholder("x", [2, 4, 6, 6], torch.float32), torch.randn(4, 4, 3, 3))
    result = ops.batch_norm(image, *statistics(4), data_format="NHWC")
    optimised = optimised_alike(graph, result, {"x": IMAGES()})
    assert names(optimised) == ["conv2d", "mul", "add"]


def test_batch_norm_over_the_rows_of_a_linear_layer_is_not_folded():
    graph = et.Graph()
    features = ops.linear(graph.placeholder("x", [2, 4, 4], torch.float32), torch.randn(4, 4))
    optimised = optimised_alike(
        graph, ops.batch_norm(features, *statistics(4)), {"x": torch.randn(2, 4, 4)}
    )
    assert names(optimised) == ["linear", "mul", "add"]
    assert "normalises another dimension" in "".join(optimised.log)


def test_batch_norm_of_an_unknown_rank_stays():
    graph = et.Graph()
    result = ops.batch_norm(graph.placeholder("x"), *statistics(4))
    assert "rank of its input" in "".join(optimised_alike(graph, result, {"x": IMAGES()}).log)


def test_batch_norm_with_statistics_that_are_inputs_stays():
    traced = replays_like_eager(lambda x, v: ops.batch_norm(x, v, v.exp()), IMAGES, floats(4))
    assert "batch_norm_to_scale_and_shift left batch_norm: a weight is not" in traced.explain()


def test_scale_that_grows_too_large_is_not_folded():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2, eps=1e-44)).eval()
    traced = replays_like_eager(model, floats(3, 2))
    model[1].running_var.zero_()
    for x in torch.randn(5, 3, 2):
        torch.testing.assert_close(traced(x), model(x))
    assert "so large" in replays_like_eager(model, floats(3, 2)).explain()


def test_neutral_ops_go():
    def function(x):
        return ((x.exp() * 1).clone().view(x.shape).detach() / 1.0 - 0).to(x.dtype, copy=True)

    assert names(replays_like_eager(function, floats(3, 4)).graph) == ["exp"]


@pytest.mark.parametrize(
    "function",
    [lambda x: x.clone(), lambda x: x.detach(), lambda x: (y := x.exp(), ops.snapshot(y))],
)
def test_results_stay_distinct_tensors(function):
    traced = replays_like_eager(function, floats(3))
    assert names(traced.graph) == names(traced.captured)


def test_snapshot_stays_before_a_write():
    def function(x):
        before = ops.snapshot(x)
        return x.add_(1) - before

    assert replays_like_eager(function, floats(3)).graph.count("snapshot") == 1


def test_view_of_a_removed_copy_keeps_its_place():
    replays_like_eager(lambda x: x.exp()[1].clone()[1:].sin(), floats(3, 5))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[1].clone().as_strided([2], [1], 1) * 2,
        lambda x: torch.view_as_complex(x[0, 1:].clone().view(2, 2)).abs(),
        lambda x: x[0, 1:].clone().view(torch.int64) + 1,
    ],
)
def test_copy_stays_where_its_place_in_the_storage_matters(function):
    traced = replays_like_eager(function, floats(3, 5))
    assert (traced.graph.count("clone"), traced.stats.captures) == (1, 1)


def test_repeats_merge_but_only_exact_ones():
    def function(x):
        return x.exp() + x.exp() + 1 / (x * 0.0) + 1 / (x * -0.0)

    graph = replays_like_eager(function, floats(3)).graph
    assert (graph.count("exp"), graph.count("reciprocal")) == (1, 2)


def test_dead_code_goes():
    traced = replays_like_eager(lambda x: (x.exp().sum(), x.sin())[1], floats(3))
    assert (names(traced.captured), names(traced.graph)) == (["exp", "sum", "sin"], ["sin"])


def test_constants_fold_and_follow_their_weights():
    weight = nn.Parameter(torch.randn(4))

    def function(x):
        return x * (weight.softmax(0) + torch.arange(4)) if torch.ones(2).all() else x

    traced = replays_like_eager(function, floats(4))
    assert names(traced.graph) == ["mul"]
    weight.data[0] += 1
    torch.testing.assert_close(traced(torch.ones(4)), function(torch.ones(4)))


def test_large_or_returned_constants_are_made_anew():
    traced = replays_like_eager(lambda x: (x + torch.ones(600, 600), torch.zeros(2)), floats(1))
    assert (traced.graph.count("ones"), traced.graph.count("zeros")) == (1, 1)


def test_in_place_ops_become_pure():
    layer = nn.Linear(3, 3)

    def function(x):
        y = layer(x).relu_()
        y += x
        return y.mul_(2)[0]

    graph = replays_like_eager(function, floats(2, 4, 3)).graph
    assert not any(node.written for node in graph)


def test_in_place_op_stays_when_a_view_sees_it():
    def function(x):
        y = x.exp()
        row = y[0]
        y.add_(1)
        return row * y

    assert replays_like_eager(function, floats(2, 3)).graph.count("add_") == 1


def test_in_place_op_keeps_its_dtype_and_layout():
    replays_like_eager(lambda x: x.exp().add_(x.double()).lt_(2.0), floats(2, 3))
    replays_like_eager(lambda x: x.T.exp().masked_fill_(x.T > 0, 1.0), floats(2, 3))

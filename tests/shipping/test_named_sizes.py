"""A graph with named sizes is right at every size, or says which line stands in the way."""

import contextlib
import copy
import functools
import itertools
import logging
import math
import threading

import pytest
import torch
import torch.nn.functional as F
from shipped import exported, plans, reloaded
from torch import nn
from torch.testing import assert_close

import eagertrace as et
from eagertrace import ops

BOTH = {"x": {0: "batch", 1: "length"}}
SIZES = [(1, 1), (1, 6), (3, 1), (2, 2), (5, 9)]
TABLE = torch.randn(16, 4)


def written_through_a_view(x):
    y = x * 2
    y[:, -1] = 0
    y[..., 1:3] += x[..., :2]
    return y


def heads(x):
    batch, length, _ = x.shape
    q = x.view(batch, length, 2, 2).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(q, q, q, is_causal=True)
    return mixed.transpose(1, 2).reshape(batch, length, -1)


def same_either_way(x):
    is_long = bool(x.shape[1] > 1)
    return x.softmax(1) if is_long and x.ndim == 2 else x + 1


GENERAL = {
    "flatten": lambda x: x.transpose(0, 1).reshape(-1, 4).sum(0),
    "divide by a size": lambda x: x.sum(1) / x.shape[1] * x.size(0) ** -0.5,
    "tensor of a size": lambda x: x / torch.tensor(x.shape[1]).sqrt(),
    "arange": lambda x: x + torch.arange(x.shape[1])[:, None],
    "table": lambda x: x + TABLE[: x.shape[1]],
    "mask": lambda x: (x @ x.mT).masked_fill(torch.ones(x.shape[1], x.shape[1]).triu(1) > 0, 0),
    "cat": lambda x: torch.cat([x.new_zeros(x.shape[0], 1, 4), x, x.flip(1)], 1),
    "every other": lambda x: F.pad(x, (0, 0, 0, x.shape[1] % 2))[:, ::2],
    "expand": lambda x: x + TABLE[0].expand(x.shape[0], 1, -1),
    "last": lambda x: x[:, x.shape[1] - 1] + x[:, -1] * torch.tensor([1.0, 2, 3, 4]),
    "interpolate": lambda x: F.interpolate(x[:, None], scale_factor=2.0, mode="bilinear"),
    "group norm": lambda x: F.group_norm(x.mT, 2),
    "chunk": lambda x: math.prod(x.chunk(2, -1)),
    "squeeze": lambda x: x[..., :1].squeeze(-1) * 2,
    "expand unless 1": lambda x: (
        x + (TABLE[:1].expand(x.shape[0], 4) if x.shape[0] != 1 else TABLE[:1])[:, None]
    ),
    "len": lambda x: x.view(len(x), -1) * 2,
    "square root": lambda x: x / math.sqrt(x.shape[1]),
    "short tail": lambda x: x[:, -2:].sum(1) / x[:, -2:].shape[1],
    "type of a size": lambda x: x * isinstance(x.shape[0], int),
    "writes": written_through_a_view,
    "heads": heads,
    "branch that does not matter": same_either_way,
}


@pytest.mark.parametrize("function", GENERAL.values(), ids=GENERAL)
def test_right_at_every_size(function, tmp_path):
    graph = et.capture(function, torch.randn(1, 4, 4), dynamic=BOTH)
    loaded, model = reloaded(graph, tmp_path), exported(graph, tmp_path)
    for size in SIZES:
        x = torch.randn(*size, 4)
        assert_close([graph(x), loaded(x), *model(x)], [function(x)] * 3, rtol=1e-4, atol=1e-5)
    for _ in range(3):
        assert_close(graph(x), function(x))
    assert plans(graph)


@pytest.mark.parametrize("layer", [nn.GRU, nn.RNN])
def test_an_unrolled_recurrent_layer_takes_any_batch(layer, tmp_path):
    rnn = layer(4, 3, 2, batch_first=True)
    graph = et.capture(rnn, torch.randn(2, 5, 4), dynamic={"input": {0: "batch"}})
    loaded = reloaded(graph, tmp_path)
    for x in torch.randn(1, 5, 4), torch.randn(6, 5, 4):
        assert_close(loaded(x), rnn(x))


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_stock_lstm_takes_any_batch_and_length(has_gradients, tmp_path):
    lstm = nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True)
    with torch.set_grad_enabled(has_gradients):
        graph = et.capture(lambda x: lstm(x), torch.randn(2, 5, 4), dynamic=BOTH)
        loaded, model = reloaded(graph, tmp_path), exported(graph, tmp_path)
        for size in (1, 1), (1, 1), (3, 7):
            x = torch.randn(*size, 4)
            sequence, states = lstm(x)
            assert_close((loaded(x), model(x)), ((sequence, states), [sequence, *states]))
        assert_close(loaded(x := torch.randn(4, 9, 4)), lstm(x))
        assert loaded.session.whole.cache.stats.captures == 2


def by_loop(x):
    return sum(x[:, i] for i in range(x.shape[1]))


def by_iteration(x):
    return torch.stack([row.sum() for row in x])


def by_operand(x):
    return x + torch.ones(3, 1, 1)


def by_shape(x):
    return x.reshape(3, 5, 4).relu()


@pytest.mark.parametrize("function", [by_loop, by_iteration, by_operand, by_shape])
def test_the_line_that_fixes_a_size_is_named(function):
    line = function.__code__.co_firstlineno + 1
    with pytest.raises(et.TraceError, match=rf"fixes (the|a) size(.|\n)*sizes.py:{line}  return"):
        et.capture(function, torch.randn(3, 5, 4), dynamic=BOTH)


def branching(x):
    if x.shape[0] > 4:
        return x * 2
    return x * 3


def clipped(x):
    head = x[:, :3]
    return head.sum(1) / head.shape[1]


def squeezed(x):
    y = x.squeeze()
    return y.sum(0)


def bounded(x):
    return x + TABLE[: x.shape[1]].mean(0) * TABLE[: x.shape[1]].shape[0]


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (branching, (1, 2), (5, 2)),
        (clipped, (1, 3), (2, 2)),
        (squeezed, (2, 2), (1, 2)),
        (bounded, (1, 16), (1, 17)),
    ],
)
def test_a_size_beyond_a_condition_is_right_or_names_the_line(function, good, bad, tmp_path):
    graph = et.capture(function, torch.randn(3, 5, 4), dynamic=BOTH)
    model = exported(graph, tmp_path)
    x, other = torch.randn(*good, 4), torch.randn(*bad, 4)
    for run in (graph, graph.optimize(), reloaded(graph, tmp_path), lambda x: model(x)[0]):
        assert_close(run(x), function(x))
        try:
            found = run(other)
        except Exception as error:
            assert f"test_named_sizes.py:{function.__code__.co_firstlineno + 1}" in str(error)
        else:
            assert function in (clipped, bounded)
            assert_close(found, function(other))


def test_sizes_of_one_name_must_agree_and_others_stay_fixed():
    dynamic = {"a": {0: "n"}, "b": {0: "n"}}
    graph = et.capture(lambda a, b: a + b, torch.ones(3, 2), torch.ones(3, 2), dynamic=dynamic)
    assert "a: f32[n, 2]" in str(graph)
    with pytest.raises(ValueError, match="n is 4 in 'a', but 1 in 'b'"):
        graph(torch.ones(4, 2), torch.ones(1, 2))
    with pytest.raises(ValueError, match=r"must be f32\[n, 2\], but f32\[4, 3\]"):
        graph(torch.ones(4, 3), torch.ones(4, 3))
    with pytest.raises(ValueError, match="at least 1"):
        graph(torch.ones(0, 2), torch.ones(0, 2))
    with pytest.raises(ValueError, match=r"must be f32\[3\], but f32\[4\]"):
        et.capture(torch.relu, torch.ones(3))(torch.ones(4))


@pytest.mark.parametrize(
    ("dynamic", "error", "text"),
    [
        ({"y": {0: "n"}}, ValueError, "the inputs are x"),
        ({"x": {2: "n"}}, ValueError, "x has 2 dimensions"),
        ({"x": {0: "n", 1: "n"}}, ValueError, "n is 2, but 3"),
        ({"x": [0]}, TypeError, "is a dict"),
        (["x"], TypeError, "is a dict"),
    ],
)
def test_a_wrong_request_says_what_is_wrong(dynamic, error, text):
    with pytest.raises(error, match=text):
        et.capture(lambda x: x + 1, torch.ones(2, 3), dynamic=dynamic)


def test_values_that_python_reads_are_checked_and_shapes_from_values_followed():
    def signed(x):
        return x if x.sum() > 0 else -x

    graph = et.capture(signed, torch.ones(1, 2), dynamic={"x": {0: "n"}})
    assert_close(graph(torch.ones(5, 2)), torch.ones(5, 2))
    with pytest.raises(et.CheckFailed):
        graph(-torch.ones(5, 2))
    graph = et.capture(lambda x: x[x > 0] * 2, torch.ones(3), dynamic={"x": {0: "n"}})
    assert graph(torch.tensor([1.0, -1, 2, -2, 3, 4])).tolist() == [2, 4, 6, 8]


def test_nested_arguments_and_sizes_as_results(tmp_path):
    def function(batch, scale):
        return {"sum": batch["a"] * scale + batch["b"], "shape": batch["a"].shape}

    example = {"a": torch.ones(2, 3), "b": torch.ones(2, 1)}
    graph = et.capture(function, example, 2, dynamic={"batch": {0: "n"}})
    batch = {"a": torch.randn(5, 3), "b": torch.randn(5, 1)}
    for run in (graph, graph, reloaded(graph, tmp_path)):
        assert_close(run(batch, 2), function(batch, 2))


def test_a_starred_parameter_stands_for_all_its_tensors():
    graph = et.capture(lambda *xs: xs[0] + xs[1], *torch.ones(2, 3), dynamic={"xs": {0: "n"}})
    assert graph(*torch.ones(2, 4)).tolist() == [2] * 4


def test_a_loaded_graph_compiles_once_for_all_its_sizes(tmp_path):
    graph = et.capture(lambda x: x.relu() + 1, torch.ones(2), dynamic={"x": {0: "n"}})
    loaded = reloaded(graph, tmp_path)
    for x in map(torch.randn, range(2, 60)):
        assert_close(loaded(x), x.relu() + 1)
    stats = loaded.session.whole.cache.stats
    assert (len(plans(loaded)), stats.captures, stats.replays) == (1, 1, 57)


def written_after_contiguous(x):
    y = x.contiguous()
    y += 1
    return x * 1


def written_through_a_transpose(x):
    y = x + 0
    y.T.contiguous().add_(1)  # With one row this is no copy.
    return y


def written_through_a_part(x):
    y = x.new_zeros(2, 9)
    y[:, : x.shape[0]].reshape(-1).add_(1)  # With all nine columns this is no copy.
    return y


def copied_when_long(x):
    y = x.contiguous() if len(x) > 7 else x
    y += 1
    return x * 1


def narrow_when_long(x):
    with torch.autocast("cpu", enabled=len(x) > 3):
        return x @ TABLE[:2]


def written_after_a_sum(x):
    x.sum_to_size(1, 2).add_(1)  # With one row this is no copy.
    return x * 1


DELICATE = {
    "identity": lambda x: x * (x.contiguous() is x),
    "copy on one side of a branch": copied_when_long,
    "autocast on one side of a branch": narrow_when_long,
    "alias of one row": written_after_a_sum,
    "reshaped after a write": lambda x: x.mul_(2).reshape(-1) * 1,
    "rank by size": lambda x: x.cov(),
    "even split": lambda x: x.tensor_split(2)[0] * 2,
    "chunks": lambda x: x.chunk(3)[-1] * 2,
    "rounded size": lambda x: x * round(x.shape[0], -1),
    "alias at size one": written_through_a_transpose,
    "caller's tensor": written_after_contiguous,
    "alias at one size": written_through_a_part,
    "long tail": lambda x: x[-4:].sum() / x[-4:].shape[0],
    "only the shape": lambda x: x.sum() / x[:4].shape[0],
    "from the end": lambda x: x[x.shape[0] - 2 :].sum() * x[x.shape[0] - 2 :].shape[0],
    "float arithmetic": lambda x: x * (x.shape[0] // 0.1),
    "truth of a size": lambda x: x * (2 if x.shape[0] - 1 else 3),
    "two branches": lambda x: x * (2 if x.shape[0] > 1 or x.shape[0] % 2 == 0 else 3),
    "strides": lambda x: x * x.T.is_contiguous(),
    "squeezed": lambda x: x.squeeze().sum(0),
    "selected": lambda x: x[x[:, 0] > 0].sum(0) * len(x[x[:, 0] > 0]),
}


@pytest.mark.parametrize("function", DELICATE.values(), ids=DELICATE)
def test_at_any_size_and_strides_it_is_right_or_fails_a_check(function):
    example = torch.arange(14.0).view(7, 2) - 3
    graph = et.capture(function, example.clone(), dynamic={"x": {0: "n"}})
    assert_close(graph(example.clone()), function(example.clone()))
    for size, is_transposed in itertools.product(range(10), (False, True)):
        x = torch.randn(2, size).T if is_transposed else torch.randn(size, 2)
        given, twin = x.clone(), x.clone()
        with contextlib.suppress(et.CheckFailed):
            assert_close((graph(given), given), (function(twin), twin))


def test_a_strided_input_never_misses_a_write_to_its_memory():
    def function(a, b):
        a.add_(1)
        return b * 1

    dynamic = {"a": {0: "n"}, "b": {0: "n"}}
    graph = et.capture(function, torch.ones(3, 4), torch.ones(3, 4), dynamic=dynamic)
    with pytest.raises(et.CheckFailed, match="'b' shares memory that is written"):
        graph(x := torch.zeros(4, 4), x.T)


def test_a_function_may_add_to_a_dict_that_it_returns(tmp_path):
    def doubled(features):
        features["y"] = features["x"] * 2
        return features

    for dynamic in None, {"features": {0: "batch"}}:
        graph = et.capture(doubled, {"x": torch.ones(2, 3)}, dynamic=dynamic)
        x = torch.randn(5 if dynamic else 2, 3)
        for run in graph, reloaded(graph, tmp_path):
            assert_close(run({"x": x}), {"x": x, "y": x * 2})


def test_the_general_graph_of_a_traced_function_runs_and_ships(tmp_path):
    layer = nn.Linear(4, 3).requires_grad_(False)

    def function(x):
        return layer(x).relu().sum(0) / len(x), len(x) + 1

    traced = et.trace(function)
    for x in map(torch.randn, [(2, 4), (3, 4), (5, 4)]):
        traced(x)
    x = torch.randn(9, 4)
    for graph in traced.graph, traced.captured:
        for run in graph, graph, reloaded(graph, tmp_path):
            assert_close(run(x), function(x))
        assert graph.profile(x).kernels


def network():
    layers = nn.Conv2d(1, 4, 3, stride=2), nn.BatchNorm2d(4), nn.ReLU(True), nn.Dropout(0.2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))


def test_a_graph_trains_at_any_batch_size_like_its_model():
    model = network()
    graph = et.capture(model, torch.randn(4, 1, 9, 9), dynamic={"input": {0: "batch"}})
    assert model[1].num_batches_tracked == 1
    assert {value.name for value in graph.constants} == set(model.state_dict())
    twin = copy.deepcopy(model)
    for batch in (1, 5, 5, 5, 5, 2):
        x = torch.randn(batch, 1, 9, 9)
        for run, owner in (graph, model), (twin, twin):
            torch.manual_seed(batch)
            owner.zero_grad()
            run(x).square().sum().backward()
            torch.optim.SGD(owner.parameters(), 0.1).step()
        assert_close(model.state_dict(), twin.state_dict())


def test_a_graph_with_named_sizes_can_be_traced():
    model = network().eval()
    graph = et.capture(model, torch.randn(4, 1, 9, 9), dynamic={"input": {0: "batch"}})
    graph(torch.randn(2, 1, 9, 9))  # Its first call prepares it, which is no work to replay.
    traced = et.trace(lambda x: graph(x) + 1, strict=True)
    for x in torch.randn(6, 3, 1, 9, 9):
        assert_close(traced(x), model(x) + 1)
    assert traced.stats.replays >= 3, traced.explain()


def test_fetching_and_feeding_at_another_size():
    model = network().eval()
    graph = et.capture(model, torch.randn(4, 1, 9, 9), dynamic={"input": {0: "batch"}})
    x = torch.randn(3, 1, 9, 9)
    features = graph.run("2", {"input": x})
    assert_close(features, model[:3](x))
    assert_close(graph.run("6", {"2": features}), model(x))


def test_a_users_op_is_one_node_and_the_model_keeps_no_fake_tensor():
    @ops.define
    def shipped_halve(x: torch.Tensor) -> torch.Tensor:
        return x.view(x.shape[0], -1) / 2

    class Keeping(nn.Module):
        def forward(self, x):
            self.last = shipped_halve(x)
            return self.last + 1

    model = Keeping()
    graph = et.capture(model, torch.ones(2, 3), dynamic={"x": {0: "n"}})
    assert graph.count(shipped_halve) == 1
    assert type(model.last) is torch.Tensor
    assert_close(graph(torch.ones(7, 3)), torch.full((7, 3), 1.5))


def test_a_custom_gradient_is_kept_and_cannot_be_saved(tmp_path):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: -grad)

    layer, dynamic = nn.Linear(2, 2), {"x": {0: "n"}}
    graph = et.capture(lambda x: Reverse.apply(layer(x)), torch.ones(3, 2), dynamic=dynamic)
    graph(torch.ones(5, 2)).sum().backward()
    assert layer.bias.grad.tolist() == [-5, -5]
    with pytest.raises(et.FormatError, match="is Python that autograd needs"):
        graph.save(tmp_path / "reverse.graph")


def test_a_whole_training_step_takes_any_batch(tmp_path):
    def step(model, optimizer, x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    models = [model := nn.Sequential(nn.Linear(2, 3), nn.ReLU(True)), copy.deepcopy(model)]
    own, twin = (functools.partial(step, m, torch.optim.Adam(m.parameters())) for m in models)
    graph = et.capture(own, x := torch.randn(3, 2), dynamic={"x": {0: "n"}})
    twin(x)
    assert_close(models[0].state_dict(), models[1].state_dict())
    loaded = reloaded(graph, tmp_path)
    for x in map(torch.randn, [(5, 2), (1, 2), (4, 2)]):
        assert_close([graph(x), loaded(x)], [twin(x)] * 2)


def test_batch_norm_called_by_hand_can_be_shipped(tmp_path):
    def norm(x):
        return torch.batch_norm(x, None, None, TABLE[0], TABLE[1].abs(), False, 0.1, 1e-5, True)

    graph = et.capture(norm, torch.randn(2, 4), dynamic={"x": {0: "batch"}})
    assert_close(reloaded(graph, tmp_path)(x := torch.randn(1, 4)), norm(x))
    assert_close(exported(graph, tmp_path)(x), [norm(x)])


def test_a_traced_function_does_not_keep_the_flags_of_anothers_capture():
    traced, x = et.trace(lambda x: x + torch.compiler.is_exporting()), torch.zeros(2)

    def meanwhile(y):
        thread = threading.Thread(target=lambda: (et.capture(torch.neg, x), traced(x)))
        thread.start()
        thread.join()
        assert torch.compiler.is_exporting()
        return y + 1

    et.capture(meanwhile, x, dynamic={"y": {0: "batch"}})
    assert traced.stats.captures > 0
    assert traced(x).tolist() == [0, 0]


def test_a_refusal_leaves_nothing_in_torchs_log(monkeypatch):
    logged = []
    monkeypatch.setattr(logging.Logger, "callHandlers", lambda _, record: logged.append(record))
    with pytest.raises(et.TraceError, match="it fixes the size width"):
        et.capture(nn.Linear(4, 2), torch.ones(3, 4), dynamic={"input": {1: "width"}})
    assert not logged

"""However a weight is changed, the next call sees it. And it stays as and where the user has it."""

import copy
import ctypes
import functools
import gc
import weakref

import pytest
import torch
from support import as_if_trained
from torch import nn
from torch.testing import assert_close

import eagertrace as et
from eagertrace import ops, trace
from eagertrace.graph.weights.derived import Derived

X = torch.randn(2, 64, 9, 9)


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


class Model(nn.Module):
    """A folded batch norm, a large linear layer, and a small weight from which something folds."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64)
        self.linear, self.log_gain = nn.Linear(64 * 49, 8), nn.Parameter(torch.randn(8, 8) / 4)

    def forward(self, x):
        return self.linear(self.norm(self.conv(x)).flatten(1)) @ self.log_gain.exp()


@pytest.fixture
def model():
    return as_if_trained(Model()).requires_grad_(False)


def warmed(function, x=X):
    traced = trace(function, strict=True)
    for _ in range(3):
        traced(x)
    return traced


def agree(traced, model, x=X):
    expected = model(x)  # Its sums cancel, so rounding goes by the largest.
    assert_close(traced(x), expected, rtol=1e-4, atol=1e-5 * max(expected.abs().max().item(), 10))


def fused_adam(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.Adam([weight], 0.1, fused=True).step()


def last(weight):
    return (-1,) * weight.ndim


WRITES = {
    "in place": lambda weight: weight.mul_(2),
    "one element through data": lambda weight: weight.data[last(weight)].add_(3),
    "through numpy": lambda weight: weight.numpy().fill(0.1),
    "through dlpack": lambda weight: torch.from_dlpack(weight).fill_(0.1),
    "new data": lambda weight: setattr(weight, "data", weight * 2),
    "swapped": lambda weight: torch.utils.swap_tensors(weight, copy.deepcopy(weight).mul_(2)),
    "fused optimizer": fused_adam,
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_is_seen_and_costs_no_new_graph(model, write):
    traced = warmed(model)
    assert (traced.graph.count("batch_norm"), traced.graph.count("exp")) == (0, 0)
    for weight in [*model.parameters(), model.norm.running_mean] * 2:
        write(weight)
        agree(traced, model)
    # A swap also exchanges the tensors' own attributes.
    assert traced.stats.captures == 1 + (write is WRITES["swapped"])


def test_data_in_another_layout_is_seen(model):
    traced = warmed(model)
    for weight in (model.conv.weight, model.log_gain):
        weight.data = weight.transpose(0, 1)
        for _ in range(5):
            agree(traced, model)


def test_a_write_through_an_earlier_view_or_pointer_is_seen(model):
    weights = [*model.parameters(), model.norm.running_var]
    arrays, pointers = [w.numpy() for w in weights], [w.data_ptr() for w in weights]
    traced = warmed(model)
    for array, pointer in zip(arrays, pointers):
        array[last(array)] += 1
        agree(traced, model)
        ctypes.memset(pointer, 0, array.nbytes // 2 * (array is not arrays[-1]))
        agree(traced, model)
    assert [w.data_ptr() for w in weights] == pointers


def test_memory_that_moves_between_weights_is_followed(model):
    other = as_if_trained(Model()).requires_grad_(False)
    first, second = warmed(model), warmed(other)
    for a, b in zip(model.parameters(), other.parameters()):
        a.data, b.data = b.data, a.data
        a.data.mul_(2)
        agree(first, model)
        a.data, b.data = b.data, a.data
        agree(second, other)


def test_a_mapped_checkpoint_stays_mapped_and_unchanged(model, tmp_path):
    torch.save(model.state_dict(), path := tmp_path / "weights.pt")
    saved = path.read_bytes()
    model.load_state_dict(torch.load(path, mmap=True), assign=True)
    pointers = [weight.data_ptr() for weight in model.parameters()]
    traced = warmed(model)
    model.conv.weight.data.mul_(2)
    agree(traced, model)
    assert [weight.data_ptr() for weight in model.parameters()] == pointers
    assert path.read_bytes() == saved


def test_a_loaded_weight_can_be_written_while_a_backward_is_pending(model, tmp_path):
    torch.save(model.state_dict(), path := tmp_path / "weights.pt")
    loaded = Model().eval()
    loaded.load_state_dict(torch.load(path), assign=True)
    with torch.enable_grad():
        pending = warmed(loaded)(X)
    loaded.conv.weight.data.mul_(2)
    assert_close(pending, model(X), rtol=1e-4, atol=1e-4)


def test_a_weight_can_grow_after_tracing():
    layer, x = nn.Linear(8, 3, bias=False).requires_grad_(False), torch.ones(4, 8)
    traced = warmed(lambda x: layer(x) * layer.weight.sum(), x)
    layer.weight.resize_(400, 8).normal_()
    for _ in range(5):
        agree(traced, lambda x: layer(x) * layer.weight.sum(), x)
    layer.weight.untyped_storage().resize_(1 << 20)
    agree(traced, lambda x: layer(x) * layer.weight.sum(), x)


@pytest.mark.parametrize("dynamic", [None, {"x": {0: "batch"}}])
def test_an_optimised_graph_follows_a_weight_that_shrinks(dynamic):
    weight = nn.Parameter(torch.randn(4000), requires_grad=False)
    graph = et.capture(lambda x: x * weight.exp(), torch.ones(2, 1), dynamic=dynamic).optimize()
    for _ in range(3):
        graph(torch.ones(2, 1))
    weight.data = torch.randn(3)
    assert_close(graph(torch.ones(2, 1)), weight.exp().expand(2, 3))


def test_a_weight_whose_memory_was_released_is_an_error(model):
    traced = warmed(model)
    model.linear.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError):
        traced(X)


def test_nothing_is_kept_of_a_large_weight(model):
    large = nn.Parameter(torch.randn(200, 200))
    traced = warmed(lambda x: model(x).sum() * large.exp().sum())
    assert traced.graph.count("exp") == 1
    derived = [value.data for value in traced.graph.constants if isinstance(value.data, Derived)]
    kept = [each._kept.result.numel() for each in derived if each._kept is not None]
    assert kept == [model.log_gain.numel()]


def test_a_view_that_reaches_past_its_weight_is_not_folded():
    whole = torch.randn(12)
    part = whole[2:4]
    traced = warmed(lambda x: x * part.as_strided([4], [2], 3).exp(), torch.ones(4))
    whole.normal_()
    assert_close(traced(torch.ones(4)), whole[3:11:2].exp())


def test_graphs_of_one_model_share_what_they_derive(model):
    traced, derived = trace(model), []
    for batch in (1, 2):
        traced(X[:batch])
        derived.append({v.data for v in traced.graph.constants if isinstance(v.data, Derived)})
    assert derived[0] == derived[1] != set()


def test_the_int8_weights_of_a_graph_are_followed(tmp_path):
    x = torch.randn(4, 400)
    prepared = et.quantize.calibrate(et.quantize.prepare(nn.Linear(400, 200), x), [x])
    converted = et.quantize.convert(prepared, x)
    converted.save(path := tmp_path / "int8.graph")
    for graph in (converted, et.load(path)):
        codes = next(value.data for value in graph.constants if value.dtype is torch.int8)
        for write in (functools.partial(codes[7, 9].fill_, 127), codes.data.neg_):
            before = [graph(x) for _ in range(3)][-1]
            write()
            assert not torch.equal(graph(x), before)
            graph.save(path.with_name("changed.graph"))
            assert_close(graph(x), et.load(path.with_name("changed.graph"))(x))


def test_large_int8_weights_of_the_users_are_not_packed():
    codes = nn.Parameter(torch.randint(-128, 128, (300, 300), dtype=torch.int8), False)
    scale, x = torch.rand(300), torch.randint(256, (2, 300), dtype=torch.uint8)

    def layer(x):
        return ops.quantized_linear(x, codes, scale, None, (0.1, 3))

    traced = warmed(layer, x)
    codes.data[7, 9] += 100
    agree(traced, layer, x)


@pytest.fixture
def _no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("_no_collector")
@pytest.mark.parametrize("whole_layer", [False, True])
def test_replaced_weights_are_freed(whole_layer):
    model = nn.Sequential(nn.Linear(64, 64))
    traced, old = trace(model), []
    for _ in range(6):
        old.append(weakref.ref(model[0].weight))
        if whole_layer:
            model[0] = nn.Linear(64, 64)
        else:
            model[0].load_state_dict(nn.Linear(64, 64).state_dict(), assign=True)
        for call in range(70):
            traced(torch.ones(4 + call % 2, 64))
        assert all(reference() is None for reference in old)
    assert traced.stats.replays > 400


def test_weights_that_take_turns_keep_their_graphs():
    layer, x = nn.Linear(8, 8), torch.ones(2, 8)
    traced, weights = trace(layer), [nn.Parameter(torch.randn(8, 8)) for _ in range(2)]
    for turn in range(20):
        layer.weight = weights[turn % 2]
        for _ in range(2):
            agree(traced, layer, x)
    assert (traced.stats.captures, traced.stats.eager_calls) == (4, 0)

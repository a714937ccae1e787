"""What a graph keeps on its way through a file."""

import collections
import copy
import dataclasses
import enum
import math
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from shipped import plans, read_file, reloaded
from support import as_if_trained
from torch import nn
from torch.testing import assert_close

import eagertrace as et
from eagertrace import ops
from eagertrace.ops.registry import REGISTRY

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Report:
    pair: Pair
    extra: dict
    label: str = "fine"


def test_the_first_version_of_the_format_still_opens():
    graph = et.load(Path(__file__).with_name("version1.graph"))
    weight, bias = torch.arange(6.0).view(2, 3) / 4, torch.tensor([1.0, -2.0])
    for calls, batch in enumerate((1, 4, 4, 4), start=1):
        x = torch.rand(batch, 3)
        y = F.linear(x, weight, bias).relu()
        result = graph({"x": x}, 0.5)
        assert_close(result["pair"].low, (y @ weight).view(batch * 3) * 0.5)
        assert_close(result["pair"].high, y.sum(0).clamp(max=torch.inf).double() / batch)
        assert result["calls"] == calls
    with pytest.raises(et.CheckFailed):
        graph({"x": -x}, 0.5)
    with pytest.raises(et.CheckFailed, match="batch <= 100"):
        graph({"x": torch.rand(101, 3)}, 0.5)


def test_names_sources_and_weights_are_kept(tmp_path):
    model = as_if_trained(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True)))
    x = torch.randn(2, 3, 6, 6)
    graph = et.capture(lambda x: model(x).flatten(1), x)
    loaded = reloaded(graph, tmp_path)
    assert str(loaded) == str(graph)
    assert_close(loaded.run("1", {"x": x}), model[:2](x))
    assert loaded.optimize().count("batch_norm") == 0
    stored = safetensors.torch.load_file(tmp_path / "saved.graph")
    assert_close(stored["0.weight"], model[0].weight)
    assert str(Path(__file__).parent) not in str(read_file(tmp_path / "saved.graph")[0])
    for _ in range(3):
        assert_close(loaded(x), graph(x), rtol=1e-4, atol=1e-5)
    assert len(plans(loaded)) == 1
    loaded(x).sum().backward()
    graph(x).sum().backward()
    assert_close(loaded.named["0.weight"].data.grad, model[0].weight.grad)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_an_optimised_graph_is_saved_with_its_batch_norm_folded(layout, tmp_path):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = as_if_trained(nn.Sequential(*layers)).to(memory_format=layout)
    x = torch.randn(2, 3, 6, 6).contiguous(memory_format=layout)
    graph = et.capture(model, x).optimize()
    loaded = reloaded(graph, tmp_path)
    assert loaded.count("batch_norm") == 0
    with torch.no_grad():
        torch.testing.assert_close(loaded(x), graph(x))  # That scales sums, and not weights.
        assert torch.equal(reloaded(loaded, tmp_path)(x), loaded(x))
        assert_close(loaded(x.contiguous()), model(x), rtol=1e-4, atol=1e-5)


def test_a_traced_functions_graphs_can_be_saved(tmp_path):
    traced, x = et.trace(nn.Linear(3, 2)), torch.randn(4, 3)
    expected = traced(x)
    for graph in traced.captured, traced.graph:
        assert_close(reloaded(graph, tmp_path)(x), expected)


def test_tied_and_overlapping_tensors_stay_so(tmp_path):
    first, second, flat = nn.Linear(64, 64), nn.Linear(64, 64), torch.arange(8.0)
    second.weight = first.weight
    head, tail = flat[:6].view(2, 3).T, flat[4:]

    def function(x):
        tail.add_(1)
        return second(first(x)), head * 1

    x = torch.randn(64)
    loaded = reloaded(et.capture(function, x), tmp_path)
    assert (tmp_path / "saved.graph").stat().st_size < 1.5 * first.weight.nbytes
    for run in (loaded, loaded, loaded.optimize(), loaded.optimize()):
        assert_close(run(x), function(x))


def test_the_structure_of_arguments_and_result_is_kept(tmp_path):
    weight = torch.ones(2)

    def function(batch, pair, *, flag):
        total = batch["a"] + batch["rest"][0] * pair.high
        extra = {"max": total.max(0), 3: [None, 2.5, batch["a"], weight, torch.float16]}
        return Report(Pair(total, pair.low.neg()), extra)

    def arguments():
        return {"a": torch.randn(2), "rest": [torch.randn(2)]}, Pair(*torch.randn(2, 2))

    graph = et.capture(function, *arguments(), flag=True)
    loaded, (batch, pair) = reloaded(graph, tmp_path), arguments()
    found, expected = loaded(batch, pair, flag=True), function(batch, pair, flag=True)
    assert_close((found.pair.low, found.pair[1]), tuple(expected.pair))
    assert_close(found.extra["max"].indices, expected.extra["max"].indices)
    assert_close(found.extra[3][2:4], [batch["a"], weight])
    assert (found.label, found.extra[3][:2], found.extra[3][4]) == ("fine", [None, 2.5], torch.half)
    assert repr(copy.deepcopy(found)).startswith("Report(pair=Pair(low=tensor(")
    for run in graph, loaded:
        with pytest.raises(ValueError, match="flag was True when captured"):
            run(batch, pair, flag=False)
    with pytest.raises(ValueError, match=r"batch must be a dict of \['a', 'rest'\]"):
        loaded({"a": batch["a"]}, pair)
    with pytest.raises(TypeError, match=r"expected the arguments \(batch, pair, flag\)"):
        loaded(batch)


Mode = enum.Enum("Mode", "UP DOWN")


@pytest.mark.parametrize(
    ("function", "captured", "other"),
    [
        (lambda x, k: x * k[0], [2], [3]),
        (lambda x, k: x * k["a"].high, {"a": Pair(1, 2)}, {"a": Pair(1, 3)}),
        (lambda x, k: x * len(k.label), Report(None, {}), Report(None, {}, "other")),
        (lambda x, k: x if k is Mode.UP else -x, Mode.UP, Mode.DOWN),
        (lambda x, k: x * float(k), np.float32(2), np.float32(3)),
        (lambda x, k: x[k], slice(1), slice(2)),
        (lambda x, k: k(x), torch.sin, torch.cos),
    ],
)
def test_an_argument_that_is_part_of_the_graph_cannot_change(function, captured, other, tmp_path):
    x = torch.ones(2)
    graph = et.capture(function, x, captured)
    for run in graph, reloaded(graph, tmp_path):
        assert_close(run(x * 2, copy.deepcopy(captured)), function(x * 2, captured))
        with pytest.raises(ValueError, match="when captured, so it cannot be"):
            run(x, other)


def test_what_was_captured_as_one_thing_stays_that_thing():
    x, layer = torch.ones(2), nn.Linear(2, 2)
    graph = et.capture(lambda model, a, b: model(a) + b, layer, x, x)
    assert_close(graph(layer, y := x * 2, y), layer(y) + y)
    with pytest.raises(ValueError, match="b must be the same tensor as a"):
        graph(layer, x, y)
    with pytest.raises(ValueError, match="model must be the Linear whose weights were captured"):
        graph(nn.Linear(2, 2), x, x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2)).eval(),
        lambda: lambda x, layer=nn.Bilinear(4, 4, 2): layer(x, x),  # noqa: B008
        lambda: lambda x, bag=nn.EmbeddingBag(2, 3): bag((x > 0).long()),  # noqa: B008
        lambda: lambda x: torch.fft.irfft(torch.fft.fft(torch.fft.rfft(x))),
        lambda: lambda x: torch.linalg.solve(a := x + 9 * torch.eye(4), x) * a.det().sign(),
    ],
    ids=["weight_norm", "spectral_norm", "bilinear", "bag", "fft", "solve"],
)
def test_less_common_layers_can_be_saved(make, tmp_path):
    function = make()
    loaded = reloaded(et.capture(function, torch.randn(4, 4)), tmp_path)
    with torch.no_grad():
        for x in torch.randn(3, 4, 4):
            assert_close(loaded(x), function(x))


def test_checks_on_values_are_kept(tmp_path):
    graph = et.capture(lambda x: x[x > 0] * 2 if x.sum() > 0 else x, torch.tensor([3.0, -1.0]))
    loaded = reloaded(graph, tmp_path)
    for _ in range(3):
        assert loaded(torch.tensor([-1.0, 2.0])).tolist() == [4]
        for bad in ([1.0, -3.0], [1.0, 1.0]):
            with pytest.raises(et.CheckFailed):
                loaded(torch.tensor(bad))


OPTIMIZERS = {
    "adam": lambda weights: torch.optim.AdamW(weights, 0.01),
    "fused": lambda weights: torch.optim.Adam(weights, 0.01, fused=True),
    "sgd": lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9),
}


@pytest.mark.parametrize(
    ("kind", "optimized"), [("adam", False), ("adam", True), ("fused", False), ("sgd", True)]
)
def test_a_training_step_resumes_exactly(kind, optimized, tmp_path):
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    model = nn.Sequential(*layers, nn.Dropout(0.1), nn.Linear(8, 3))
    optimizer = OPTIMIZERS[kind](model.parameters())

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    batches = [(torch.randn(4, 1, 6, 6), torch.randint(3, (4,))) for _ in range(4)]
    step(*batches[0])
    graph = et.capture(step, *batches[0])
    graph = graph.optimize() if optimized else graph
    graph(*batches[1])
    optimizer.param_groups[0]["lr"] = 0.003
    loaded = reloaded(graph, tmp_path)
    losses = []
    for run in graph, loaded:
        torch.manual_seed(1)
        losses.append([run(*batch).item() for batch in batches])
    assert losses[0] == losses[1]
    for name, tensor in model.state_dict().items():
        assert torch.equal(loaded.named[name].data, tensor)


def test_a_graph_built_by_hand_keeps_defaults_slots_and_counters(tmp_path):
    graph = et.Graph()
    x = graph.placeholder("x", dtype=torch.float32, default=[1.0, 2.0])
    total = et.create_zeros_slot(x, "total")
    ops.assign(total, total + x, name="accumulate")
    early = reloaded(graph, tmp_path)
    graph.run("accumulate")
    assert reloaded(graph, tmp_path).run("accumulate").tolist() == [2, 4]
    assert early.run("accumulate", {"x": torch.ones(3)}).tolist() == [1, 1, 1]
    part = reloaded(graph.optimize("accumulate"), tmp_path)
    assert part.run("accumulate").tolist() == [2, 4]


def test_a_users_op_is_needed_at_load_time(tmp_path):
    @ops.define
    def shipped_scale(x: torch.Tensor, factor: float) -> torch.Tensor:
        return x * factor

    loaded = reloaded(et.capture(lambda x: shipped_scale(x, 3.0), torch.ones(2)), tmp_path)
    assert [loaded(torch.ones(2)).tolist() for _ in range(3)] == [[3, 3]] * 3
    del REGISTRY["shipped_scale"]
    with pytest.raises(et.FormatError, match="the op 'shipped_scale' is not defined"):
        et.load(tmp_path / "saved.graph")


def test_a_later_built_in_op_is_not_taken_for_a_users(tmp_path, monkeypatch):
    late = ops.define(lambda input: input + 1, name="shipped_late")
    et.capture(late, torch.ones(2)).save(tmp_path / "saved.graph")
    del REGISTRY["shipped_late"]
    monkeypatch.setitem(REGISTRY, "shipped_late", built_in := copy.copy(ops.relu))
    built_in.name = "shipped_late"
    with pytest.raises(et.FormatError, match="the op 'shipped_late' is not defined"):
        et.load(tmp_path / "saved.graph")


def storing(state):
    state["x"] = state["x"] + 1


@pytest.mark.parametrize(
    ("function", "example", "text"),
    [
        (lambda x: torch.linalg.eigvals(x), torch.eye(2), r"linalg_eig.*saving.py:\d+.*ops.define"),
        (lambda x: x.as_strided([1], [1], 1) + 1, torch.ones(2), "as_strided.*not safe"),
        (lambda x: (x + 1, int), torch.ones(2), "its result holds a type"),
        (lambda x: (x + 1, 2**70), torch.ones(2), "no form for the int"),
        (storing, {"x": torch.ones(2)}, "stores tensors in its arguments"),
    ],
)
def test_what_a_file_cannot_hold_is_refused_on_saving(function, example, text, tmp_path):
    with pytest.raises(et.FormatError, match=text):
        et.capture(function, example).save(tmp_path / "refused.graph")
    assert not os.listdir(tmp_path)


def test_a_function_of_a_size_that_a_file_lacks_is_named(tmp_path):
    graph = et.capture(lambda x: x * math.log(len(x)), torch.ones(3), dynamic={"x": {0: "n"}})
    with pytest.raises(et.FormatError, match=r"log \(.*\) is a function of a named size"):
        graph.save(tmp_path / "refused.graph")


def test_a_full_disk_leaves_the_old_file_whole(tmp_path):
    resource = pytest.importorskip("resource")  # Windows has none.
    path, x = tmp_path / "model.graph", torch.ones(256)
    et.capture(torch.relu, x).save(path)
    path.chmod(0o640)
    before, large = path.read_bytes(), et.capture(nn.Linear(256, 256), x)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        for write in large.save, large.to_onnx:
            with pytest.raises(OSError, match="too large"):
                write(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (before, ["model.graph"])
    (tmp_path / "link").symlink_to(path)
    large.save(tmp_path / "link")
    assert (path.stat().st_mode & 0o777, et.load(path).count("linear")) == (0o640, 1)


def test_a_loaded_graph_does_not_depend_on_its_file(tmp_path):
    model, x = nn.Linear(64, 64), torch.ones(64)
    loaded = reloaded(et.capture(model, x), tmp_path)
    assert et.load(tmp_path / "saved.graph", device="meta")(x.to("meta")).is_meta
    (tmp_path / "saved.graph").write_bytes(b"")
    assert_close(loaded(x), model(x))

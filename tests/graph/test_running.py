import ast
import copy
import pickle

import numpy as np
import pytest
import torch
from support import as_if_trained
from torch import nn
from torch.testing import assert_close

import eagertrace as et
from eagertrace import ops
from eagertrace.graph.ir.verifier import InvalidGraph, verify
from eagertrace.graph.passes.pipeline import optimize


@pytest.fixture
def model():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Conv2d(8, 2, 1)
    return as_if_trained(nn.Sequential(*layers))


def test_operators_and_subscripts():
    def formula(a, b):
        mixed = (2 - a) * b / 3 + 1 / b - (-a) ** 2 + abs(a) @ b + a % 2 + 2**a + a // b
        return mixed[..., 1:, None][0] + ((a < b) & ~(a >= 1))[torch.tensor([0])][0, -1]

    graph, (a, b) = et.Graph(), torch.randn(2, 3, 3)
    result = formula(graph.placeholder("a"), graph.placeholder("b"))
    assert_close(graph.run(result, {"a": a, "b": b}), formula(a, b))
    assert_close(graph(a, b=b), formula(a, b))
    assert_close(graph.optimize()(a, b), formula(a, b))


def test_a_value_is_no_tensor():
    x = et.Graph().placeholder("x")
    with pytest.raises(TypeError, match="truth value"):
        bool(x)
    with pytest.raises(ValueError, match="another graph"):
        x + et.Graph().placeholder("y")
    with pytest.raises(ValueError, match="depends on sizes"):
        ops.unbind(x)
    assert (np.ones(2) + x).node.op is ops.add


def test_unknown_rank_unknown_size_and_scalar_differ():
    graph = et.Graph()
    types = [graph.placeholder("x", shape, torch.float32).type for shape in (None, (None, 2), ())]
    assert [str(each) for each in types] == ["f32[...]", "f32[?, 2]", "f32[]"]
    assert [value.name for value in graph.inputs] == ["x", "x_1", "x_2"]


def test_bad_feeds_and_fetches_say_what_is_wrong():
    graph = et.Graph()
    ops.relu(graph.placeholder("x", (None, 2), torch.float32), name="hidden")
    with pytest.raises(ValueError, match=r"'x' must be f32\[\?, 2\], but f32\[3\]"):
        graph.run("hidden", {"x": torch.ones(3)})
    with pytest.raises(ValueError, match="but i64"):
        graph.run("hidden", {"x": torch.ones(1, 2).long()})
    with pytest.raises(KeyError, match="Did you mean 'hidden'"):
        graph.run("hiden")
    with pytest.raises(KeyError, match="has 1 outputs"):
        graph.run("hidden:1")
    assert graph.run("hidden", {"x": [[-1, 2]]}).tolist() == [[0.0, 2.0]]


def test_results_share_no_memory_with_feeds_constants_or_later_runs():
    graph = et.Graph()
    x, weight = graph.placeholder("x"), torch.ones(2)
    fetches = [ops.identity(x), graph.constant(weight) * 2, ops.identity(graph.constant(weight))]
    for runnable in (graph, graph.optimize(fetches)):
        fed = torch.ones(2)
        for _ in range(2):
            results = runnable.run(fetches, {"x": fed})
            assert [result.sum().item() for result in results] == [2, 4, 2]
            for result in results:
                result.zero_()


def test_several_outputs_by_name():
    graph = et.Graph()
    ops.split(graph.constant([1.0, 2.0, 3.0]), 2, name="parts")
    assert [part.tolist() for part in graph.run(["parts:1", "parts"])] == [[3.0], [1.0, 2.0]]
    assert graph.run("parts:1", {"parts:1": [5.0]}).item() == 5.0


def test_every_name_answers_after_optimising():
    graph = et.Graph()
    x = graph.placeholder("x", default=1.0)
    doubled = ops.mul(ops.identity(x, name="same"), graph.constant(2.0, name="two") + 0, name="a")
    ops.add(doubled, x, name="out")
    optimized = graph.optimize("out")
    assert optimized.count("identity") == 0
    assert optimized.run("out").item() == 3.0
    assert optimized.run("same", {"x": 4.0}).item() == 4.0
    assert optimized.run("out", {"same": 5.0}).item() == 11.0
    assert optimized.run("out", {"two": 7.0}).item() == 8.0


def test_stop_gradient_survives_optimising():
    graph = et.Graph()
    x = graph.placeholder("x")
    fetch = ops.detach(x) * x
    fed = torch.tensor(3.0, requires_grad=True)
    graph.optimize(fetch).run(fetch, {"x": fed}).backward()
    assert fed.grad == 3.0


def test_captured_graph_keeps_weights_live_and_gives_gradients(model):
    x = torch.randn(2, 3, 6, 6)
    graph = et.capture(model, x)
    assert [value.name for value in graph.inputs] == ["input"]
    assert {"0.weight", "1.running_var"} <= {value.name for value in graph.constants}
    for runnable in (graph, graph.optimize()):
        for _ in range(2):
            model[0].weight.data.mul_(1.5)
            with torch.no_grad():
                assert_close(runnable(x), model(x))
        results = runnable(x).sum(), model(x).sum()
        assert_close(*(torch.autograd.grad(result, model[0].weight) for result in results))


def test_fetch_and_feed_inside_a_captured_graph(model):
    x = torch.randn(2, 3, 6, 6)
    graph = et.capture(model, x)
    assert_close(graph.run("batch_norm", {"input": x}), model[:2](x))
    assert_close(graph.run("relu_", {"input": x}), model[:3](x))
    features = torch.randn(2, 8, 4, 4)
    kept = features.clone()
    assert_close(graph.run("conv2d_1", {"batch_norm": features}), model[3](features.relu()))
    assert_close(features, kept)
    assert_close(graph.optimize("batch_norm").run("batch_norm", {"input": x}), model[:2](x))


def test_captured_graph_has_fixed_sizes_but_takes_other_strides():
    graph = et.capture(lambda x: {"flat": x.view(-1) * 2}, torch.ones(2, 3)).optimize()
    turned = torch.randn(3, 2).T
    assert_close(graph(x=turned), {"flat": turned.reshape(-1) * 2})
    with pytest.raises(ValueError, match=r"must be f32\[2, 3\], but f32\[4, 3\]"):
        graph(torch.ones(4, 3))


def test_checks_of_a_captured_graph_raise_and_undo():
    def function(x):
        x.add_(1)
        return x * 2 if x.sum() > 0 else x

    graph = et.capture(function, torch.ones(2))
    for runnable in (graph, graph.optimize()):
        x = torch.full([2], -5.0)
        with pytest.raises(et.CheckFailed):
            runnable(x)
        assert x.tolist() == [-5.0, -5.0]


def test_capture_ignores_python_state_but_not_unseen_tensor_work(capsys):
    def noisy(x):
        print("called")
        return x + 1

    assert et.capture(noisy, torch.ones(1))(torch.zeros(1)).item() == 1
    assert capsys.readouterr().out == "called\n"
    with pytest.raises(et.TraceError, match="numpy"):
        et.capture(lambda x: torch.tensor(x.numpy()), torch.ones(1))


def test_printed_graph_names_modules_and_lines(model):
    text = str(et.capture(model, torch.randn(2, 3, 6, 6)))
    ast.parse(text)
    assert text.startswith("def Sequential(input):")
    (line,) = (line for line in text.splitlines() if "ops.batch_norm" in line)
    assert "# f32[2, 8, 4, 4]  1  test_running.py:" in line


def test_odd_names_stay_text():
    graph = et.Graph("a b\nimport os")
    name = "x\n__import__('os').abort()#\"'"
    ops.relu(graph.placeholder(name), name="class").node.module = name
    (function,) = ast.parse(str(graph)).body
    assert len(function.body) == 2
    assert graph.run("class", {name: -1.0}).item() == 0


def test_verifier_names_the_pass_that_broke_the_graph():
    def reverse(graph):
        graph.move(graph.nodes[0])
        return True

    graph = et.capture(lambda x: x.exp().sin(), torch.ones(2))
    verify(graph)
    with pytest.raises(InvalidGraph, match="reverse broke the graph: sin uses exp before"):
        optimize(graph, [reverse])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_pickling_a_graph_names_the_way(duplicate):
    with pytest.raises(TypeError, match="Use save and load"):
        duplicate(et.capture(torch.relu, torch.ones(2)))

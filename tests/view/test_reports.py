"""Before and after, profiles, and finding a difference."""

import copy
import random
import re

import numpy as np
import pytest
import torch
from drawn import captured, image, net, texts
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import eagertrace as et
from eagertrace import ops
from eagertrace.graph.runtime import timing
from eagertrace.graph.view.costs import Costs
from eagertrace.ops.registry import REGISTRY


@et.rule(ops.gelu)
def gelu_to_relu(graph, node):
    return ops.relu(node.args["input"])


def test_changes_list_what_each_pass_did_and_declined():
    model = net()
    model.blocks[1].norm.train()
    traced = et.trace(model, passes=et.PASSES.adding(gelu_to_relu))
    with pytest.warns(et.TraceWarning):
        traced(image())
    changes = traced.graph.changes()
    found = {(c.by, c.verb): ([node.module for node in c.nodes], c.why) for c in changes.changes}
    assert found["gelu_to_relu", "removed"] == found["gelu_to_relu", "added"] == (["stem.1"], "")
    assert found["fold_batch_norm", "removed"][0] == ["blocks.0.norm", "blocks.2.norm"]
    assert found["fold_batch_norm", "rewrote"][1] == "batch norm folded in"
    reason = "it uses the statistics of the batch"
    assert found["fold_batch_norm", "declined"] == (["blocks.1.norm"], reason)
    assert "stem.0" in found["fuse", "fused"][0]
    assert [node.op for node in changes.after] == [node.op for node in traced.graph]
    assert reason in repr(changes)
    assert reason in changes._repr_html_()
    shown = changes.show(depth=2)
    assert {"removed", "declined"} <= set(texts(shown.before))
    assert {"added", "rewritten", "declined"} <= set(texts(shown.after))


def test_changes_say_why_a_call_with_gradients_had_no_passes():
    traced = et.trace(net().requires_grad_().train())
    traced(image())
    reason = re.search(r"because (.*)", traced.explain())[1]
    assert f"autograd has to follow this call: {reason}." in repr(traced.graph.changes())
    assert "torch.no_grad()" in traced.graph.changes().html()


def test_changes_to_a_graph_for_all_sizes_are_those_that_its_replays_have():
    def f(x):
        return (x.sin().clone() * 1).tanh()

    traced = et.trace(f)
    for rows in (2, 3, 4):
        traced(torch.ones(rows, 3))
    done = {(change.by, str(change)) for change in traced.graph.changes().changes}
    assert done == {
        ("eliminate_identities", "1 clone, 1 mul"),
        ("fuse", "1 sin, 1 tanh: into 1 kernel"),
    }
    assert "run again" not in repr(traced.graph.changes())
    named = et.capture(f, torch.ones(2, 3), dynamic={"x": {0: "rows"}})
    assert "the passes run again when it is called" in repr(named.changes())


def test_the_counts_on_a_page_agree():
    layer = nn.Linear(3, 3).requires_grad_(False)
    changes = et.capture(lambda x: x.sin() @ layer.weight[1:].T + 0, torch.ones(2, 3)).changes()
    before, after = map(int, re.findall(r"\d+", changes.headline()))
    assert (before, after) == (len(changes.before.nodes), len(changes.after.nodes))
    assert texts(changes.show().before)[1] == f"before: {before} ops (3 drawn)"
    assert texts(changes.show().after)[1].startswith(f"after: {after} ops")


def with_times(monkeypatch, seconds):
    """Every kernel takes these times, one in each run."""

    def measure(graph, inputs):
        timings, values = timing.measure(graph, inputs)
        return [each._replace(seconds=np.array(seconds)) for each in timings], values

    monkeypatch.setattr("eagertrace.graph.view.profile.measure", measure)


def test_a_profile_has_every_module_with_its_self_time_and_spread(monkeypatch):
    with_times(monkeypatch, [1e-3, 1.5e-3, 2e-3, 2.5e-3, 9e-3])
    layers = [nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)) for _ in range(3)]
    x = torch.ones(1, 64)
    profile = et.capture(nn.Sequential(*layers).requires_grad_(False), x).profile(x)
    headline, _, modules = repr(profile).split("\n\n")
    rows = {name: cells for name, *cells in (re.split(r"\s\s+", x) for x in modules.splitlines())}
    assert rows["module"][:3] == ["self", "time", "±"]
    assert rows["0"][:3] == rows["1"][:3] == rows["2"][:3] == ["0", "4 ms", "25%"]
    assert rows["0.0"][:3] == rows["2.1"][:3] == ["2 ms", "2 ms", "25%"]
    assert rows["Sequential"][:2] == ["2 ms", "14 ms"]  # Its own is the call into native code.
    assert headline.startswith("Sequential: 14 ms ± 3.5 ms, 49.2 kFLOP")

    shown = texts(profile.show(depth=1))
    assert shown[1] == "14 ms, 49.2 kFLOP (14% between the boxes)"
    assert [text for text in shown[2:] if "%" in text] == ["86% · 12 ms", *["14% · 2 ms"] * 2]
    assert rows["0.0"][3] == "14.3%"


def test_a_profile_adds_up():
    graph = captured()
    profile = graph.profile(image())
    kernels = {row.module: row for row in profile.kernels if row.name.startswith("conv2d")}
    assert len(kernels) == 4
    stem = kernels["stem.0"]
    assert stem.name.startswith("conv2d + gelu")
    assert profile.modules["stem.0"].flops == 2 * (2 * 4 * 36) * 3
    assert profile.modules["stem.0"].bytes == 4 * (2 * 3 * 36 + 12 + 4)  # Its result is not stored.
    assert all(row.seconds > 0 for row in kernels.values())
    blocks = [profile.modules[f"blocks.{n}"] for n in range(3)]
    assert profile.modules["blocks"].seconds == pytest.approx(sum(row.seconds for row in blocks))
    assert profile.flops == sum(map(Costs(profile.graph, {}).flops, profile.graph))
    assert "blocks.0.conv" in repr(profile)
    assert 'class="heat"' in profile.svg()
    assert "<table" in profile.html()
    with pytest.raises(ValueError, match=r"'image' must be f32\[2, 3, 6, 6\]"):
        graph.profile(torch.ones(1))


def test_a_profile_covers_torch_ops_and_graphs_built_by_hand():
    profile = et.capture(lambda x: x.sort().values * 2, torch.ones(5)).profile(torch.ones(5))
    assert [row.name for row in profile.kernels][:2] == ["sort (torch)", "mul"]
    graph = et.Graph()
    ops.relu(graph.placeholder("x"))
    assert [row.name for row in graph.profile(x=torch.ones(2)).kernels] == ["relu (torch)"]


@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "linear", "conv2d", "conv_transpose1d"])
def test_flops_are_what_torch_counts(name):
    op = REGISTRY[name]
    for args, kwargs in op.samples():
        with FlopCounterMode(display=False) as counter:
            result = op(*args, **kwargs)
        assert op.flops(op.bind(*args, **kwargs), result) == counter.get_total_flops()


def training_step():
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return model, step


def test_a_profile_changes_nothing_and_a_comparison_is_one_call():
    x, models = torch.randn(4, 3), []
    for is_traced in (False, True):
        torch.manual_seed(0)
        model, step = training_step()
        step = et.trace(step) if is_traced else step
        for _ in range(4):
            step(x)
        if is_traced:
            step.graph.profile(x)
            assert et.compare(step, x).agrees
        else:
            step(x)
        step(x)
        models.append((copy.deepcopy(model.state_dict()), torch.rand(1)))
    assert_close(*models)


def test_a_profile_times_the_program_for_all_sizes_at_the_given_ones():
    layer = nn.Linear(4, 3).requires_grad_(False)
    traced = et.trace(lambda x, scale: layer(x[x[:, 0] > 0]) * scale, dynamic={"x": {0: "rows"}})
    for rows in range(3, 9):
        traced(torch.cat([torch.ones(rows, 4), -torch.ones(2, 4)]), 1 / rows)
    profile = traced.graph.profile(torch.cat([torch.ones(20, 4), -torch.ones(5, 4)]), 0.7)
    assert repr(profile).startswith("<lambda> at rows = 25, ")
    assert 2 * 20 * 4 * 3 <= profile.flops < 2 * 25 * 4 * 3
    assert "f32[rows, 4]" in texts(profile.show())


def test_a_step_with_effects_is_profiled_and_has_none():
    model, step = training_step()
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(model.parameters(), 0.1), 2)
    scheduler.optimizer.step()
    traced = et.trace(lambda x: (step(x * random.random()), scheduler.step()))
    for rows in range(2, 9):
        traced(torch.ones(rows, 3))
    before = random.getstate(), scheduler.state_dict()
    assert traced.graph.profile(torch.ones(20, 3)).flops > 2 * 20 * 3 * 8
    assert (random.getstate(), scheduler.state_dict()) == before


def test_a_comparison_names_the_pass_and_the_node():
    model, x = net(), image()
    assert repr(et.compare(model, x)).startswith("Net agrees with eager")
    edited = et.trace(model, passes=et.PASSES.adding(gelu_to_relu))
    found = et.compare(edited, x)
    assert (found.agrees, found.stage, found.node.module) == (False, "gelu_to_relu", "stem.1")
    first, line, detail = repr(found).splitlines()
    assert first.startswith("Net parts from eager in the pass gelu_to_relu, at the node gelu")
    assert line.endswith("x = self.stem(image)")
    assert "of 288 elements differ" in detail
    assert et.compare(edited, x, tolerance=10).agrees


def test_a_comparison_finds_a_wrong_formula_in_native_code():
    @ops.define(pointwise=True)
    def squash(x: torch.Tensor) -> torch.Tensor:
        return x / (1 + x.abs())

    @squash.scalar
    def _(math, x):
        return x / (1 + x)

    def function(x):
        return squash(x.sin()).exp()

    assert et.compare(function, torch.rand(5)).agrees
    found = et.compare(function, -torch.rand(5))
    assert (found.stage, found.node.op) == ("native code", squash)


def test_a_comparison_finds_a_recording_that_no_longer_holds():
    traced, x = et.trace(lambda x: (x.exp() * 2).sin()), torch.randn(4)
    traced(x)
    traced.captured.named["mul"].args["other"] = 3  # As if a guard had missed a change.
    found = et.compare(traced, x)
    assert (found.stage, found.node.name) == ("an earlier recording", "mul")


def test_a_comparison_sees_writes_and_nan():
    drop_log = et.rule(ops.log)(lambda graph, node: node.inputs[0].__abs__())
    traced = et.trace(lambda x: x.copy_(x.log()).shape, passes=[drop_log])
    x = -torch.ones(2)
    found = et.compare(traced, x)
    assert found.node.name == "log"
    assert "it is 1 and not nan" in found.detail
    assert x.isnan().all()


def test_loaded_graphs_with_named_sizes_are_drawn_fetched_and_profiled(tmp_path):
    model, x = net(), torch.randn(5, 3, 6, 6)
    for block in model.blocks:
        block.norm = nn.Identity()
    et.capture(model, image(), dynamic={"image": {0: "batch"}}).save(tmp_path / "net.et")
    graph = et.load(tmp_path / "net.et")
    assert {"blocks.0–2", "f32[batch, 4, 6, 6]"} <= set(texts(graph.show()))
    assert "Net: " in graph.changes().html()
    assert_close(graph.optimize("blocks.0")(x), model.blocks[0](model.stem(x)))
    assert_close(graph.optimize(feed="stem")(model.stem(x)), model(x))
    assert graph.profile(x).modules["stem.0"].flops == 2 * (5 * 4 * 36) * 3
    exec(str(graph), scope := graph.namespace())
    assert_close(scope["Net"](x), model(x))

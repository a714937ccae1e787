"""A picture says what the graph does: who feeds whom, what repeats, and what things are called."""

import collections
import io
import logging
import random
import re

import pytest
import torch
import transformers
from drawn import captured, image, net, texts
from IPython.core.formatters import DisplayFormatter
from torch import nn

import eagertrace as et
from eagertrace.graph.view.boxes import Boxes


def counts(graph):
    """The repeats, as the outermost level shows them."""
    return [(box.name, box.count) for box in Boxes(graph, None).root.children if box.count > 1]


def holding(forward, **modules):
    model = type("Model", (nn.Module,), {"forward": forward})()
    for name, module in modules.items():
        model.add_module(name, module)
    return model


def tower():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh())


class Act(nn.Module):
    def forward(self, x):
        return x.sin().cos()


class Other(Act):
    pass


@pytest.fixture(scope="module")
def bert():
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=11, num_hidden_layers=3, **sizes)
    traced = et.trace(transformers.BertModel(config).eval().requires_grad_(False))
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])
    traced(input_ids=torch.ones(2, 5, dtype=torch.long), attention_mask=mask)
    return traced.graph


def test_a_shared_node_belongs_to_its_users_common_parent(bert):
    projections = [n for n in bert if n.op.name == "linear" and ".0.attention.self." in n.module]
    assert [node.module.rpartition(".")[2] for node in projections] == ["query", "key", "value"]
    assert {node.inputs[0].node.module for node in projections} == {
        "encoder.layer.0.attention.self"
    }
    shown = texts(bert.show(depth=1))
    assert [text for text in shown if text.startswith("layer.")] == ["layer.0–2"]


def test_a_module_stays_one_box_around_a_shared_node():
    class Masked(nn.Module):
        def forward(self, x, mask):
            return x.sin() * mask.float().neg()

    def forward(self, x, mask):
        return self.second(self.first(x, mask), mask)

    model = holding(forward, first=Masked(), second=Masked())
    graph = et.capture(model, torch.ones(2), torch.ones(2).bool()).optimize()
    assert [box.name for box in Boxes(graph, None).root.children] == ["", "", "first", "second"]


def test_an_embedding_shows_its_table(bert):
    picture = bert.lineage.origin.show(module="embeddings")
    notes = [text.split(" · ")[0] for text in texts(picture) if "×" in text]
    assert sorted(notes) == ["11×8", "2×8", "512×8"]


def test_results_have_their_keys(bert):
    assert {"last_hidden_state", "pooler_output"} <= set(texts(bert.show()))

    def nested(x):
        return {"loss": x.sum(), "parts": [x.sin(), x.cos()], "states": [x + n for n in range(6)]}

    assert {"loss", "parts", "states"} <= set(texts(et.capture(nested, torch.ones(2)).show()))
    pair = et.capture(lambda x: (x.sin(), {"a b": x.cos()}), torch.ones(2))
    assert {"output[0]", "output[1]['a b']"} <= set(texts(pair.show()))
    assert {"blocks.0", "blocks.2"} <= set(texts(captured().optimize("blocks.*").show(depth=0)))


def test_a_folded_batch_norm_is_marked():
    graph = captured().optimize()
    for depth in (0, 1):
        assert "batch norm folded in" in texts(graph.show(depth))
    assert "batch norm folded in" in repr(graph)


def test_towers_side_by_side_are_no_repeat():
    def forward(self, q, d):
        return self.tower1(q) @ self.tower2(d).T

    x = torch.ones(2, 4)
    assert not counts(et.capture(holding(forward, tower1=tower(), tower2=tower()), x, x + 1))
    stacked = holding(lambda self, x: self.t2(self.t1(x)), t1=tower(), t2=tower())
    assert counts(et.capture(stacked, x)) == [("t1–2", 2)]


def test_heads_on_one_input_are_no_repeat():
    heads = nn.ModuleList(tower() for _ in range(12))
    model = holding(lambda self, x: torch.cat([head(x) for head in self.heads]), heads=heads)
    assert not counts(et.capture(model, torch.ones(2, 4)))
    heads = nn.ModuleList(nn.Linear(4, 4) for _ in range(12))
    model = holding(lambda self, x: [head(x).tanh() for head in self.heads], heads=heads)
    assert not counts(et.capture(model, torch.ones(2, 4)))


def test_modules_of_different_classes_are_no_repeat():
    assert not counts(et.capture(nn.Sequential(Act(), Other(), Act()), torch.ones(2)))
    inside = [nn.Sequential(each, nn.Tanh()) for each in (Act(), Other())]
    assert not counts(et.capture(nn.Sequential(*inside), torch.ones(2)))


def test_only_the_same_code_is_called_a_loop():
    layers = [layer for _ in range(7) for layer in tower()]
    named = nn.Sequential(collections.OrderedDict(zip("abcdefghijklmn", layers)))
    assert not counts(et.capture(named, torch.ones(1, 4)))
    numbered = et.capture(nn.Sequential(*layers), torch.ones(1, 4))
    assert counts(numbered) == [("0–13", 7)]
    assert "loop" not in texts(numbered.show())


def test_a_loop_need_not_carry_anything():
    rows = et.capture(lambda x: [row.sin().cos() for row in x], torch.ones(8, 2))
    assert counts(rows) == [("", 8)]


def test_sizes_and_numbers_that_vary_have_names():
    traced = et.trace(lambda x, scale: x.sin().flatten() * scale, dynamic={"x": {0: "rows"}})
    for length in (2, 3, 4):
        traced(torch.ones(length, 5), 1.0 / length)
    shown = texts(traced.graph.show())
    assert {"rows = x.shape[0]", "f32[rows, 5]", "f32[5 * rows]"} <= set(shown)
    assert any(text.startswith("scale · test_truth.py") for text in shown)
    assert "rows = x.shape[0]" in repr(traced.graph)


def test_a_number_from_a_tensor_is_wired_to_its_user():
    traced = et.trace(lambda x, y: y * x.sum().item())
    for n in range(4):
        traced(torch.full((2,), n + 0.5), torch.ones(2))
    flows = Boxes(traced.graph, None).flows
    (product,) = (node for node in flows.nodes if node.op.name == "mul")
    assert any(flow.value.defines is not None for flow in flows.reads[product])


def test_the_effects_of_a_replay_are_listed(monkeypatch):
    logger = logging.getLogger("model")
    monkeypatch.setattr(logger, "propagate", False)  # Pytest's handlers and streams are its own.
    monkeypatch.setattr("sys.stdout", io.StringIO())
    monkeypatch.setattr("sys.stderr", io.StringIO())

    class Counting(nn.Module):
        calls = 0

        def forward(self, x, seen):
            self.calls += 1
            seen.append(self.calls)
            print("call", self.calls)
            logger.error("call")
            return x * random.random()

    traced, seen = et.trace(Counting()), []
    for _ in range(6):
        traced(torch.ones(2), seen)
    assert traced.stats.replays
    lines = [text for text in texts(traced.graph.show()) if text.startswith("each replay also")]
    assert [line.removeprefix("each replay also ") for line in lines] == [
        "draws random.random()",
        "sets self.calls",
        "calls seen.append()",
        "prints",
        "logs to model",
    ]


def test_a_call_with_an_obstacle_shows_which_parts_replay(tmp_path):
    model = net()

    def serve(x):
        (tmp_path / "log").write_text("called")
        return model(x)

    serve.__name__ = "<b>serve"
    traced = et.trace(serve)
    with pytest.warns(et.TraceWarning):
        for _ in range(8):
            traced(image())
    shown, _ = DisplayFormatter().format(traced)
    _, _, whole, part = (re.split(r"\s\s+", line) for line in shown["text/plain"].splitlines())
    assert whole[2:4] == ["0", "8"] and re.match(r"as Python: it calls .*test_truth.py", whole[4])
    assert (part[0], part[2]) == ("Net.forward", str(traced.stats.part_replays))
    assert part[4].startswith("as a graph of ")
    assert (
        shown["text/html"].count("data-eagertrace='") == 1 and "<b>serve" not in shown["text/html"]
    )

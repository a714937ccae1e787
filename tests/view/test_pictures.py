import itertools
import random
import re
import subprocess
import sys
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import pytest
import torch
from drawn import SVG, captured, image, net, texts, tooltips
from IPython.core.formatters import DisplayFormatter
from torch import nn

import eagertrace as et
from eagertrace import ops
from eagertrace.graph.ir.types import TensorType


def test_modules_are_boxes_and_repeats_show_once():
    shown = texts(captured().show(depth=0))
    assert {"stem", "Sequential", "blocks.0–2", "×3", "Block", "image"} <= set(shown)
    assert "conv2d" not in shown
    assert shown.count("f32[2, 4, 6, 6]") == 2  # On the wires into and out of the blocks.
    assert texts(captured().show(depth=1)).count("batch_norm") == 1


def test_a_block_that_differs_is_no_repeat():
    model = net()
    model.blocks[2].conv.dilation = model.blocks[2].conv.padding = (2, 2)
    assert {"blocks.0–1", "blocks.2"} <= set(texts(et.capture(model, image()).show(depth=0)))


def test_a_node_shows_its_source_line():
    picture = captured().show(module="blocks.1")
    assert any(re.fullmatch(r"4×4×3×3 · drawn.py:\d+", text) for text in texts(picture))
    assert any(re.search(r"blocks\.1\ndrawn.py:\d+  y \+= x", tip) for tip in tooltips(picture))
    assert "head" not in texts(picture)


def test_bad_requests_say_what_is_wrong(tmp_path):
    graph = captured()
    with pytest.raises(KeyError, match=r"Did you mean 'blocks\.1'"):
        graph.show(module="block.1")
    for name, way in (
        ("net.html", r"show\(\)\.save"),
        ("net.SVG", "picture"),
        ("n.onnx", "to_onnx"),
    ):
        with pytest.raises(ValueError, match=way):
            graph.save(tmp_path / name)
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match="depth is a number"):
        graph.show(depth=-1)
    with pytest.raises(ValueError, match=r"must end in \.html or \.svg"):
        graph.show().save(tmp_path / "graph.png")


def test_files_need_no_network(tmp_path):
    picture = captured().show()
    for name in ("graph.svg", "graph.HTML"):
        picture.save(tmp_path / name)
        text = (tmp_path / name).read_text(encoding="utf-8")
        assert set(re.findall(r"https?://[^\"' ]*", text)) <= {"http://www.w3.org/2000/svg"}
    assert ElementTree.parse(tmp_path / "graph.svg").getroot().tag == f"{SVG}svg"


def test_a_notebook_gets_html_and_a_terminal_text():
    traced, formatter = et.trace(net()), DisplayFormatter()
    assert "text/html" not in formatter.format(traced)[0]
    traced(image())
    for item in (traced, traced.graph, traced.graph.show()):
        data, _ = formatter.format(item)
        assert "data-eagertrace" in data["text/html"]
        assert data["text/plain"].startswith("Net(image: f32[2, 3, 6, 6]) -> f32[2, 2]")
        assert "blocks.0–2 ×3 Block" in data["text/plain"]
        assert len(data["text/plain"].splitlines()) < 20


def test_an_unrolled_loop_shows_once():
    def loop(x):
        state = x[0]
        for step in x:
            state = (state * step).tanh() + 1
        return state

    shown = texts(et.capture(loop, torch.ones(200, 3)).show())
    assert "×200" in shown
    assert shown.count("tanh") == 1


def test_several_outermost_modules_keep_their_names():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = (nn.Sequential(nn.Linear(2, 2)) for _ in range(2))

        def forward(self, x):
            return self.decoder(self.encoder(x))

    graph = et.capture(Pair().forward, torch.ones(1, 2))
    assert [node.module for node in graph] == ["encoder.0", "decoder.0"]


def test_shared_and_stray_modules_stay_in_their_callers_box():
    shared, stray = nn.Tanh(), nn.Sequential(nn.Sigmoid())

    class Part(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = shared

        def forward(self, x):
            return stray(self.act(x))

    graph = et.capture(nn.Sequential(Part(), Part()), torch.ones(2))
    assert [node.module for node in graph] == ["0.act", "0", "1.act", "1"]
    assert list(graph.modules) == ["0.act", "0", "1.act", "1"]


def test_graphs_with_little_known_are_drawn():
    graph = et.Graph()
    assert texts(graph.show()) == ["graph", "0 ops"]
    named = graph.add_input(TensorType.named(torch.float32, ("batch", 3), None), "named")
    doubled = graph.add(ops.neg, ops.neg.bind(named), [named.type]).output
    graph.outputs = [named, ops.relu(graph.placeholder("x")), doubled, graph.constant(1.0)]
    assert {"f32[batch, 3]", "?[...]", "relu"} <= set(texts(graph.show()))
    assert "neg" in repr(graph)


def random_graph(seed, size):
    rng, graph = random.Random(seed), et.Graph()
    values, path = (
        [graph.placeholder("x", (2,), torch.float32) for _ in range(rng.randint(1, 7))],
        [],
    )
    for number in range(size):
        path = path[: rng.randint(0, 9)] + [rng.choice("abc")] * (
            len(path) < 3 and rng.random() < 0.4
        )
        args = ops.add.bind(rng.choice(values[-4:]), rng.choice(values), alpha=number)
        node = graph.add(ops.add, args, [values[0].type])
        node.module = ".".join(path)
        values.append(node.output)
    return graph


def cards(element, x=0, y=0):
    """The boxes and the frames of one level, each with those inside it."""
    found = []
    for group in element.findall(f"{SVG}g"):
        dx, dy = map(int, re.findall(r"-?\d+", group.get("transform", "0 0")))
        rect, inner = group.find(f"{SVG}rect"), cards(group, x + dx, y + dy)
        if rect is None:
            found += inner
        else:
            size = int(rect.get("width")), int(rect.get("height"))
            found.append((x + dx, y + dy, x + dx + size[0], y + dy + size[1], inner))
    return found


def check_apart(boxes, left, top, right, bottom):
    for a, b in itertools.combinations(boxes, 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]
    for *edges, inner in boxes:
        assert left <= edges[0] and top <= edges[1] and edges[2] <= right and edges[3] <= bottom
        check_apart(inner, *edges)


@pytest.mark.parametrize("seed", range(8))
def test_boxes_never_overlap_and_every_op_has_one(seed):
    graph = random_graph(seed, 60)
    for depth in (None, 1, 9):
        root = ElementTree.fromstring((picture := graph.show(depth)).svg())
        check_apart(cards(root), 0, 0, int(root.get("width")), int(root.get("height")))
    assert texts(picture).count("add") == 60


def test_a_large_tangled_graph_starts_folded(capfd):
    graph = random_graph(0, 1500)
    for node in graph:
        node.module = ""
    root = ElementTree.fromstring(graph.show(depth=1).svg())
    check_apart(cards(root), 0, 0, int(root.get("width")), int(root.get("height")))
    assert len(texts(graph.show())) < 200
    assert not capfd.readouterr().err
    assert len(repr(graph).splitlines()) < 45


def test_the_picture_in_the_readme_is_current(tmp_path):
    docs = Path(__file__).parents[2] / "docs"
    subprocess.run([sys.executable, docs / "graph.py", tmp_path / "graph.svg"], check=True)
    made, kept = (
        sorted(text.text for text in ElementTree.parse(folder / "graph.svg").iter(f"{SVG}text"))
        for folder in (tmp_path, docs)
    )
    assert made == kept, "run python docs/graph.py"


def test_an_optimizers_numbers_are_not_drawn():
    layer = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)

    def step(x):
        optimizer.zero_grad()
        layer(x).sum().backward()
        optimizer.step()

    graph = et.capture(step, torch.ones(2))
    assert any(value.is_number for value in graph.inputs)
    shown = texts(graph.show())
    assert "sgd_update" in shown and not any(text.startswith("optimizer.") for text in shown)

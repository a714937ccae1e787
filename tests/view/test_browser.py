"""Pictures in a real browser: they fold, they suit the theme, and users' names stay text."""

import ast
import html
import json
import os
import re
import shutil
import subprocess

import pytest
import torch
from drawn import captured, texts, tooltips, wide
from torch import nn

import eagertrace as et
from eagertrace.graph.view import layout

NAME = "</script><script>window.hit=1</script>\"'\\\n<img src=x onerror=window.hit=1>]]>&\0\ud800"
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--dump-dom"),
    *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),  # Root has no sandbox.
]


@pytest.fixture
def browse(tmp_path):
    """Load a page, run the body of a function on it, and give what that returns."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("chromium is not on PATH, and only root can have `make test` install it")

    def load(body, script):
        page = tmp_path / "page.html"
        page.write_text(
            f"""<!doctype html><meta charset="utf-8"><body>{body}<script>
            const all = (selector, root = document) => [...root.querySelectorAll(selector)];
            const words = (root) => all("text", root).map((text) => text.textContent);
            const box = (root, name) => all(".toggle", root).find((t) => words(t)[0] === name);
            const click = (element) => element.dispatchEvent(new MouseEvent("click"));
            const run = () => {{ {script} }};
            onload = () => {{ document.body.textContent = JSON.stringify(run()); }};
            </script>""",
            encoding="utf-8",
        )
        command = [chromium, *FLAGS, f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
        dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
        return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))

    return load


def test_boxes_fold_in_each_picture_of_a_page(browse):
    graph = captured()
    folded, opened = graph.show(depth=0), graph.show(depth=1)
    dark = '<div style="color: rgb(250, 251, 252); background: black">{}</div>'
    body = folded._repr_html_() + dark.format(folded._repr_html_()) + opened.svg() + folded.svg()
    found = browse(
        body,
        """
        const picture = (n) => all("svg")[n];
        const drawing = (n) => picture(n).getAttribute("width")
          + picture(n).lastChild.outerHTML.replace(/ (role|tabindex|aria-expanded)="\\w+"/g, "");
        const same = (a, b) => drawing(a) === drawing(b);
        const found = { start: same(0, 3) };
        click(box(picture(1), "blocks.0–2"));
        found.clicked = [words(picture(0)), words(picture(1))];
        box(picture(1), "stem").dispatchEvent(new KeyboardEvent("keydown", { key: "Enter" }));
        found.opened = same(1, 2);
        found.inks = [0, 1].map((n) => getComputedStyle(all("text", picture(n))[0]).fill);
        found.spilling = all(".card").filter((card) => all(":scope > text", card.parentNode).some(
          (text) => text.getBBox().x + text.getBBox().width > card.getBBox().width + 24)).length;
        for (const name of ["stem", "blocks.0–2"]) click(box(picture(1), name));
        return { ...found, folded: same(1, 3), images: all("img").length };
        """,
    )
    untouched, clicked = found.pop("clicked")
    assert "batch_norm" in clicked
    assert untouched == texts(folded)
    assert found == {
        "start": True,  # The browser draws just what Python does,
        "opened": True,  # in any state.
        "folded": True,
        "inks": ["rgb(0, 0, 0)", "rgb(250, 251, 252)"],
        "spilling": 0,
        "images": 0,
    }


def test_a_wide_picture_scrolls_and_a_box_that_is_opened_stays_in_view(browse):
    """The rule for `svg` is JupyterLab's. `make jupyter` tries the real one."""
    body = wide().changes().show(depth=0)._repr_html_()
    style = "<style>svg { max-width: 100%; height: auto; }</style>"
    found = browse(
        f'{style}<div id="cell" style="width: 1100px">{body}</div>',
        """
        const edges = (element) => element.getBoundingClientRect();
        const within = (a, b) => a.left >= b.left && a.right <= b.right && a.bottom <= b.bottom;
        const after = () => all("svg")[1], title = () => all("text", box(after(), "branches.5"))[0];
        const holder = after().parentNode, top = edges(holder).top - edges(cell).top;
        for (let n = 0; n < 6; n++) click(box(after(), `branches.${n}`));
        return {
          moved: edges(holder).top - edges(cell).top - top,
          scrolls: holder.scrollWidth > holder.clientWidth,
          inView: within(edges(title()), edges(holder)) && within(edges(holder), edges(cell)),
          cutOff: all("rect", after()).filter((c) => !within(edges(c), edges(after()))).length,
        };
        """,
    )
    assert found == {"moved": 0, "scrolls": True, "inView": True, "cutOff": 0}


def test_without_scripts_there_is_an_image_and_text(browse):
    stripped = re.sub(r"<script>.*?</script>", "", captured()._repr_html_(), flags=re.DOTALL)
    width, text = browse(
        stripped, "return [all('img')[0].naturalWidth, all('pre')[0].textContent];"
    )
    assert width > 200
    assert "blocks.0–2 ×3 Block" in text


def with_odd_names():
    inner = type("<script>'\"\\\n", (nn.Sequential,), {})(nn.Linear(2, 2), nn.Tanh())
    graph = et.capture(nn.Sequential().append(inner).append(nn.ReLU()), torch.ones(1, 2))
    graph.name, graph.modules = NAME, {NAME: graph.modules["0"]}
    graph.interface.call = graph.interface.feed = None
    for item in (*graph.inputs, *graph.constants, *graph):
        graph.rename(item, NAME)
    for node in graph:
        node.module = NAME if node.module.startswith("0") else ""
        node.source, node.note = (f"{NAME}py".replace("\0\ud800", ""), 1), NAME
    return graph


def test_odd_names_stay_text_in_a_browser(browse):
    graph = with_odd_names()
    refuse = et.rule(et.ops.tanh)(lambda graph, node: et.Skip(NAME))
    optimized = graph.optimize(passes=et.PASSES.adding(refuse))
    reports = graph.show(depth=0), optimized.changes(), optimized.profile(torch.ones(1, 2))
    found = browse(
        "".join(report.html() for report in reports) + graph.show().svg(),
        """
        click(all(".toggle")[0]);
        return [window.hit ?? 0, all("script").length, all("img").length, words(all("svg")[0])];
        """,
    )
    assert found[:3] == [0, 5, 0]  # A script for each of four pictures, and this test's.
    assert "tanh" in found[3]
    assert found[3][0].startswith("</script><script>window")


def test_odd_names_stay_text_in_dot_svg_and_python(monkeypatch):
    graph, sources, columns = with_odd_names(), [], layout._columns
    monkeypatch.setattr(layout, "_columns", lambda dot: sources.append(dot) or columns(dot))
    picture = graph.show(depth=2)
    assert any(
        repr(NAME)[1:-1].replace("\\'", "'").replace("\\\\", "\\") in tip
        for tip in tooltips(picture)
    )
    # Graphviz is told of no name at all.
    assert sources
    assert not re.search(r"script|hit|[\\'<&]", "".join(sources))
    assert "\0" not in repr(graph)
    (function,) = ast.parse(str(graph)).body
    exec(str(graph), scope := graph.namespace())
    x = torch.randn(1, 2)
    torch.testing.assert_close(scope[function.name](x), graph(x))

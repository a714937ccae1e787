"""Pictures in a real JupyterLab, whose styles a saved page lacks. `make jupyter` runs this."""

import json
import os
import shutil
import subprocess
import sys
import time

import nbformat
import pytest
from drawn import wide
from nbformat.sign import NotebookNotary
from playwright.sync_api import sync_playwright

OPTIONS = [
    *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]
# Scrolls a picture to its far end. Gives the boxes that are cut off, and how far it is hidden.
FAR_END = """(svg) => {
  const holder = svg.parentNode, edges = (element) => element.getBoundingClientRect();
  holder.scrollLeft = holder.scrollWidth;
  const whole = edges(svg), cell = edges(svg.closest(".jp-OutputArea-output"));
  const cutOff = [...svg.querySelectorAll(".card, .frame")].map(edges).filter(
    (box) => box.right > whole.right || box.bottom > whole.bottom);
  const hidden = Math.max(0, Math.floor(whole.right - Math.min(cell.right, innerWidth)));
  return { cutOff: cutOff.length, hidden, scrolls: holder.scrollLeft > 0 };
}"""


def address_of(server, folder):
    for _ in range(600):
        assert server.poll() is None, "JupyterLab has ended"
        for path in folder.glob("jpserver-*.json"):
            if text := path.read_text():
                found = json.loads(text)
                return f"{found['url']}lab/tree/x.ipynb?token={found['token']}"
        time.sleep(0.1)
    raise TimeoutError("JupyterLab has not started")


def write_notebook(folder):
    """A trusted one, whose cells have run."""
    graph, v4 = wide(), nbformat.v4
    shown = [graph.show(depth=1), graph.changes().show(depth=0)]
    outputs = [v4.new_output("display_data", {"text/html": x._repr_html_()}) for x in shown]
    cells = [v4.new_code_cell("graph", outputs=[output]) for output in outputs]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(notebook := v4.new_notebook(cells=cells, metadata=kernel), folder / "x.ipynb")
    NotebookNotary(data_dir=str(folder)).sign(notebook)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """That notebook in a window 860 pixels wide."""
    write_notebook(folder := tmp_path_factory.mktemp("lab"))
    env = os.environ | {
        f"JUPYTER_{kind}_DIR": str(folder) for kind in ("CONFIG", "DATA", "RUNTIME")
    }
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    command = [sys.executable, "-m", "jupyterlab", *OPTIONS]
    with subprocess.Popen(command, cwd=folder, env=env) as server, sync_playwright() as playwright:
        try:
            browser = playwright.chromium.launch(executable_path=chromium)
            page = browser.new_page(viewport={"width": 860, "height": 900})
            page.set_default_timeout(60_000)
            page.goto(address_of(server, folder))
            page.add_style_tag(content=".Toastify { display: none; }")
            page.locator("svg.eagertrace").first.wait_for()
            yield page
        finally:
            server.terminate()


def test_all_of_a_wide_picture_can_be_seen(page):
    picture = page.locator("svg.eagertrace").first
    picture.scroll_into_view_if_needed()
    assert picture.evaluate(FAR_END) == {"cutOff": 0, "hidden": 0, "scrolls": True}


@pytest.mark.parametrize("width", [860, 1700])
def test_a_box_that_is_opened_after_the_passes_stays_in_view(page, width):
    page.set_viewport_size({"width": width, "height": 900})
    page.locator(".jp-CodeCell").last.scroll_into_view_if_needed()  # Cells out of sight are empty.
    for number in range(6):
        box = page.locator("svg.eagertrace").last.locator(".toggle", has_text=f"branches.{number}")
        title, was_open = box.locator(".title"), box.get_attribute("aria-expanded")
        title.click()
        assert box.get_attribute("aria-expanded") != was_open
        assert title.evaluate("""(title) => {
          const { x, y, width, height } = title.getBoundingClientRect();
          const seen = document.elementFromPoint(x + width / 2, y + height / 2);
          return title.parentNode.contains(seen);
        }""")

"""Each tutorial runs and meets its own assertions, and is saved fit to be read."""

import os
import re

import nbformat
import pytest
from runner import NOTEBOOKS, run

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def warnings_in(notebook):
    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    return "".join(output.text for output in outputs if output.get("name") == "stderr")


@each_notebook
def test_it_runs_and_falls_back_only_where_it_says_so(path):
    saved = nbformat.read(path, as_version=4)
    assert any("assert" in cell.source for cell in code_cells(saved))
    if path.stem == "8_chat_in_4_bits" and os.environ.get("EAGERTRACE_FULL") != "1":
        pytest.skip("it takes a minute")
    assert warnings_in(run(path)).count("TraceWarning") == warnings_in(saved).count("TraceWarning")


@each_notebook
def test_it_is_saved_from_one_clean_run(path):
    cells = code_cells(nbformat.read(path, as_version=4))
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert path.stat().st_size < 500_000
    for output in (output for cell in cells for output in cell.outputs):
        assert output.output_type != "error"
        text = output.get("text") or output.data["text/plain"] + output.data.get("text/html", "")
        assert not re.search(r"/(tmp|home|root|Users)/|site-packages|ipykernel|\r", text)


@each_notebook
def test_its_links_lead_somewhere(path):
    assert f"({path.name})" in (path.parent / "README.md").read_text()
    cells = nbformat.read(path, as_version=4).cells
    prose = "".join(cell.source for cell in cells if cell.cell_type == "markdown")
    for target in re.findall(r"\]\((?!https:)([^)#]+)", prose):
        assert (path.parent / target).is_file(), target

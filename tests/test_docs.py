"""The manual's code runs, its links lead somewhere, and its generated pages are current."""

import copy
import re
import runpy
from pathlib import Path

import pytest

import eagertrace as et
from eagertrace.graph.codegen.cpu import templates  # noqa: F401 - registers them.
from eagertrace.graph.codegen.kernel import TEMPLATES
from eagertrace.ops.registry import DECLARED_FORMS, REGISTRY, SHAPE_RULES

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path
    for pattern in ("*.md", "docs/**/*.md", "tutorials/*.md")
    for path in sorted(ROOT.glob(pattern))
}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def text(path):
    return path.read_text(encoding="utf-8")


@pytest.fixture
def _registry_as_before():
    tables = REGISTRY, DECLARED_FORMS, SHAPE_RULES, TEMPLATES
    before = copy.deepcopy(tables)  # Ops and functions are their own copies.
    yield
    for table, entries in zip(tables, before):
        table.clear()
        table.update(entries)


@pytest.mark.usefixtures("_registry_as_before")
@pytest.mark.parametrize(
    "page", [name for name, path in PAGES.items() if "```python" in text(path)]
)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = [code for kind, code in FENCED.findall(text(PAGES[page])) if kind == "python"]
    (script := tmp_path / "example.py").write_text("\n".join(blocks), encoding="utf-8")
    assert "__builtins__" in runpy.run_path(str(script))


@pytest.mark.parametrize("page", PAGES)
def test_links_and_paths_exist(page):
    prose = FENCED.sub("", text(PAGES[page]))
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", text(path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    for path in re.findall(r"`((?:ops|eager|graph|trace|api|tests|benchmarks)/[\w/.]*)`", prose):
        assert (ROOT / path).exists(), path


def test_generated_pages_are_current():
    for name, write in runpy.run_path(str(ROOT / "docs/generate.py"))["PAGES"].items():
        assert text(PAGES[f"docs/{name}"]).splitlines() == write(), "run python docs/generate.py"


def test_every_public_name_and_page_is_listed():
    assert [
        name for name in et.__all__ if f"et.{name}" not in text(PAGES["docs/reference.md"])
    ] == []
    readme = text(PAGES["README.md"])
    assert [page for page in PAGES if page.startswith("docs/") and page not in readme] == []

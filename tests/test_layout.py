"""Imports run one way, a name means one thing, and heavy packages load on first use."""

import ast
import collections
import graphlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import eagertrace

ROOT = Path(__file__).parents[1]
FOLDERS = ["ops", "eager", "graph", "trace", "api"]
PACKAGES = ["ops", "eager", "graph", "tracing"]
SOURCES = [path for folder in FOLDERS for path in sorted((ROOT / folder).rglob("*.py"))]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", FOLDERS[:-1])
def test_a_layer_imports_only_those_below(folder):
    allowed = PACKAGES[: FOLDERS.index(folder) + 1]
    for path in (ROOT / folder).rglob("*.py"):
        for top, *rest in (name.split(".") for name in imported(path)):
            assert top != "eagertrace" or (rest and rest[0] in allowed), f"{path} imports {rest}"


def test_the_ir_imports_only_itself_and_the_ops():
    for path in (ROOT / "graph/ir").glob("*.py"):
        ours = [name for name in imported(path) if name.startswith("eagertrace.")]
        assert all(re.match(r"eagertrace\.(ops|graph\.ir)\b", name) for name in ours), path


def module_name(path):
    folder, *rest = path.relative_to(ROOT).with_suffix("").parts
    package = dict(zip(FOLDERS, PACKAGES)).get(folder)
    return ".".join(filter(None, ["eagertrace", package, *rest])).removesuffix(".__init__")


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    modules = {module_name(path): path for path in SOURCES}
    needs = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imported(path)}
        for module, path in modules.items()
    }
    assert "eagertrace.ops.registry" in needs["eagertrace.graph.ir.nodes"]
    graphlib.TopologicalSorter(needs).prepare()  # Its error lists the circle.


def test_no_two_classes_have_one_name():
    homes = collections.defaultdict(list)
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(path.relative_to(ROOT).as_posix())
    # The public class is the IR's own, with methods added.
    assert homes.pop("Graph") == ["graph/ir/graph.py", "trace/graph.py"]
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_private_names_of_torch_are_in_one_folder():
    for path in SOURCES:
        if path.parent.name != "private":
            nodes = [n for n in ast.walk(ast.parse(path.read_text())) if type(n) is ast.Attribute]
            names = [*map(ast.unparse, nodes), *imported(path)]
            assert not [name for name in names if re.match(r"torch(\.\w+)*\._[^_]", name)], path


def test_type_checkers_see_the_public_names():
    stubs = {name.rpartition(".")[2]: name for name in imported(ROOT / "api/__init__.pyi")}
    assert sorted(stubs) == eagertrace.__all__ == dir(eagertrace)
    for name, path in stubs.items():
        assert getattr(eagertrace, name) is pkgutil.resolve_name(path)


def test_heavy_packages_load_only_when_needed():
    program = """
import sys, torch, eagertrace
assert "llvmlite" not in sys.modules and "eagertrace.graph.runtime.threads" in sys.modules
traced = eagertrace.trace(torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU()), strict=True)
for _ in range(3):
    traced(torch.ones(2, 3))
assert "llvmlite" in sys.modules
assert not {"torch._dynamo", "sympy", "onnx", "pygraphviz"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)

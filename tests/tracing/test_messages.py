"""The words that a new user meets first."""

import sys

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from torch import nn
from traitlets.config import Config

import eagertrace as et
from eagertrace import ops

CELL = """import time, torch, eagertrace as et
double = et.trace(lambda x: x * 2)
jitter = et.trace(lambda x: x * time.time())
"""


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell(config=Config({"HistoryManager": {"enabled": False}}))
    monkeypatch.setattr("IPython.get_ipython", lambda: shell)
    return shell


def test_a_place_in_a_notebook_is_named_by_its_cell(shell, tmp_path):
    shell.run_cell(CELL, store_history=True).raise_error()
    double, jitter = shell.user_ns["double"], shell.user_ns["jitter"]
    double(torch.ones(2))
    assert "(In[1]:2)" in double.explain()
    double.captured.save(tmp_path / "double.graph")
    assert "  In[1]:2" in str(et.load(tmp_path / "double.graph"))
    with pytest.warns(et.TraceWarning, match=r"In\[1\]:3  jitter = ") as warned:
        jitter(torch.ones(2))
    assert warned[0].filename == "In[1]"


def test_a_capture_for_another_branch_names_the_line():
    def scale(x):
        return x / 16 if x.max() > 1 else x + 0

    traced = et.trace(scale)
    for value in (0.0, 0.0, 5.0):
        traced(torch.full([3], value))
    assert f"(read at test_messages.py:{scale.__code__.co_firstlineno + 1})" in traced.explain()


def test_like_native_programs_are_told_once():
    traced = et.trace(lambda x: x.exp().sort().values.exp())
    for _ in range(2):
        traced(torch.randn(8))
    (line,) = [line for line in traced.explain().splitlines() if "arena" in line]
    assert "native: 1 node in 1 step of 1 kernel, " in line and line.endswith("(2 times)")


def test_settings_that_repeat_their_default_are_not_printed():
    layer, x = nn.Conv2d(1, 1, 3, stride=(1, 2)), torch.randn(1, 1, 8, 8)
    graph = et.capture(layer, x)
    assert "ops.conv2d(input, weight, bias, stride=[1, 2])" in str(graph)
    exec(str(graph), scope := graph.namespace())
    torch.testing.assert_close(scope["Conv2d"](x), layer(x))


def test_a_function_that_only_torch_has_is_pointed_to():
    with pytest.raises(AttributeError, match=r"no op 'kron'. On tensors, use torch.kron"):
        _ = ops.kron
    with pytest.raises(AttributeError, match=r"no op 'nothing'.$"):
        _ = ops.nothing


def test_a_users_op_has_the_line_of_its_call():
    @ops.define
    def squared_plus_one(x: torch.Tensor) -> torch.Tensor:
        return x * x + 1

    def caller(x):
        return squared_plus_one(x)

    (node,) = et.capture(caller, torch.ones(2)).nodes
    assert node.source == (__file__, caller.__code__.co_firstlineno + 1)


def test_passes_are_picked_by_name():
    picked = et.PASSES.only("fuse", "fold_constants")
    assert repr(picked) == "Passes([fold_constants, fuse])"
    with pytest.raises(ValueError, match="Did you mean fuse"):
        et.PASSES.only("fuze")

"""`EAGERTRACE_PRINT` shows each stage of the compiler."""

import re

import llvmlite.binding as llvm
import pytest
import torch
from compiled import native_programs
from support import floats, replays_like_eager

from eagertrace import TraceWarning
from eagertrace.graph.stages import STAGES


def unusual(x):
    """No other test has its kernel, which is printed only when it is new to the process."""
    return torch.erf(x.clone().sin().abs()).cos().sum(1).sort().values


def printed(wanted, monkeypatch, capsys):
    monkeypatch.setenv("EAGERTRACE_PRINT", wanted)
    assert native_programs(replays_like_eager(unusual, floats(3, 40))) == 1
    _, *parts = re.split(r"^# (\w+)\n", capsys.readouterr().err, flags=re.MULTILINE)
    texts = dict.fromkeys(parts[::2], "")
    for stage, text in zip(parts[::2], parts[1::2]):
        texts[stage] += text
    return texts


def test_every_stage_prints(monkeypatch, capsys):
    texts = printed("all", monkeypatch, capsys)
    assert texts.keys() == set(STAGES)
    assert "ops.clone(" in texts["recorded"] and "ops.clone(" not in texts["optimized"]
    assert texts["regions"].strip() == "(x) -> (sum): sin, abs, erf, cos, sum"
    assert texts["loops"].splitlines()[:8] == [
        "loop over 120, reducing 40:  # sin, abs, erf, cos, sum",
        "    v0 = load(input0[0, 120:1])",
        "    v1 = sin(v0)",
        "    v2 = abs(v1)",
        "    v3 = erf(v2)",
        "    v4 = cos(v3)",
        "    v5 = sum(v4)",
        "    output1[0, 3:1, 40:0] = v5",
    ]
    assert re.search(r"^nests_0\(.*tensor0.*tensor1.*\)  # threads: 1$", texts["program"], re.M)
    (kernel,) = re.findall(r"^; \S*nests.emit_loop\n.*?^}", texts["llvm"], re.M | re.S)
    llvm.parse_assembly(kernel).verify()


def test_only_the_stages_that_are_named_print(monkeypatch, capsys):
    assert list(printed("program,regions", monkeypatch, capsys)) == ["regions", "program"]
    assert printed("", monkeypatch, capsys) == {}


def test_a_stage_that_does_not_exist_is_reported(monkeypatch, capsys):
    with pytest.warns(TraceWarning, match="EAGERTRACE_PRINT takes all, or some of .*not 'loop'"):
        assert printed("loop", monkeypatch, capsys) == {}

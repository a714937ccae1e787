"""What a replay tells of itself: errors, names in torch's profiler, and a compile's progress."""

import io
import sys

import pytest
import torch
from torch import nn

import eagertrace as et
from eagertrace.graph import progress
from eagertrace.ops.private.torch_modes import IS_PROFILING, PROFILER


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Embedding(9, 4), nn.Embedding(3, 4)

    def forward(self, ids):
        wide = self.first(ids).relu()
        return wide + self.second(ids)


@pytest.mark.parametrize("is_optimized", [False, True])
def test_an_error_in_a_graph_points_at_the_users_line(is_optimized):
    graph = et.capture(Lookup(), torch.tensor([1, 2]))
    graph = graph.optimize() if is_optimized else graph
    with torch.no_grad(), pytest.raises(IndexError) as raised:
        graph(torch.tensor([1, 5]))
    (note,) = raised.value.__notes__
    assert note.splitlines() == [
        "In the replay of Lookup, at the node embedding_1 in second",
        f'  File "{__file__}", line {Lookup.forward.__code__.co_firstlineno + 2}',
        "    return wide + self.second(ids)",
    ]


def test_an_error_in_a_traced_call_has_the_users_own_frame():
    traced = et.trace(Lookup(), strict=True)
    for _ in range(3):
        traced(torch.tensor([1, 2]))
    with pytest.raises(IndexError) as raised:
        traced(torch.tensor([1, 5]))
    assert any("self.second(ids)" in str(entry.statement) for entry in raised.traceback)


def test_replays_have_a_name_in_torchs_profiler():
    def wave(x):
        return x.sin() * 2

    traced, x = et.trace(wave, strict=True), torch.ones(4)
    graph = et.capture(wave, x).optimize()
    traced(x)
    assert not PROFILER[IS_PROFILING]
    with torch.profiler.profile() as profile:
        assert PROFILER[IS_PROFILING]
        for _ in range(4):
            traced(x)
        graph(x)
    assert not PROFILER[IS_PROFILING]
    assert [event.name for event in profile.events()].count("eagertrace::wave") == 5
    assert traced.stats.replays == 4


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Cell(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize(
    ("stream", "patience", "is_shown"),
    [(Terminal, 0, True), (Cell, 0, True), (io.StringIO, 0, False), (Terminal, 1e9, False)],
)
def test_a_slow_compile_shows_progress_to_a_person_only(monkeypatch, stream, patience, is_shown):
    monkeypatch.setattr(sys, "stdout" if stream is Cell else "stderr", output := stream())
    monkeypatch.setattr(progress, "PATIENCE", patience)
    monkeypatch.setattr(progress, "_INTERVAL", 0)
    traced = et.trace(lambda x: x.cos() + 1, strict=True)
    for _ in range(3):
        traced(torch.ones(4))
    text = output.getvalue()
    assert ("eagertrace compiles <lambda>: node 1/2" in text) is is_shown
    assert text.endswith(" \r") if is_shown else not text

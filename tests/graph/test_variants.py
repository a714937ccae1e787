"""The one store of variants, and the one walk through containers."""

import collections
import copy

import torch
from torch import nn

import eagertrace as et
from eagertrace.graph.runtime import feeding
from eagertrace.graph.variants import ByKind, Variants
from eagertrace.ops.containers import flatten


def test_the_kind_unused_for_longest_goes_first():
    kept = ByKind(2)
    for kind in "abac":
        kept.get(kind, kind.upper)
    assert kept.values() == ["A", "C"]
    assert not copy.deepcopy(kept)


def test_the_latest_variant_whose_guard_holds_is_found():
    variants = Variants(3)
    for number in (5, 2, 4, 7):
        variants.add(number)
    assert variants.find(lambda number: number % 2 == 0) == 4
    assert variants.find(lambda number: number == 5) is None


def test_a_graph_keeps_its_plans_while_a_weight_is_frozen_and_thawed(monkeypatch):
    model, x, made = nn.Linear(3, 2), torch.randn(4, 3), []
    graph, replay = et.capture(model, x).optimize(), feeding.Replay
    monkeypatch.setattr(feeding, "Replay", lambda *a, **k: made.append(1) or replay(*a, **k))
    for is_trained in (True, False) * 3:
        weights = [*model.parameters()][: 1 + is_trained]
        model.bias.requires_grad_(is_trained)
        found, wanted = (torch.autograd.grad(f(x).sum(), weights) for f in (graph, model))
        torch.testing.assert_close(found, wanted)
    assert len(made) == 2


def test_a_walk_runs_no_code_of_a_container_and_enters_a_cycle_once():
    class Loud(list):
        __iter__ = __len__ = None

    ordered = collections.OrderedDict(a=1, b=2)
    ordered.move_to_end("a")
    whole = [Loud([3]), ordered]
    whole.append(whole)
    assert flatten(whole) == [3, 2, 1]

"""Arguments are guarded by structure, and named as the user would name them."""

import collections
import dataclasses
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from state.reference import Tape, Traced
from torch import nn

from eagertrace.tracing.guards.assembly import bind
from eagertrace.tracing.guards.binding import MISS
from eagertrace.tracing.watch.arguments import signature
from eagertrace.tracing.watch.lessons import Lessons
from eagertrace.tracing.watch.watch import Watch

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Batch:
    values: torch.Tensor
    extra: dict


def ones(*shape):
    return torch.ones(shape or (2,))


def test_tensors_are_named_after_the_way_to_them():
    def function(x, batch, *rest, **options):
        pass

    x, batch = ones(), Batch(ones(), {"mask": [1, ones()]})
    args, kwargs = (x, batch, Point(x, ones())), {"bias": ones()}
    names = Watch(function, args, kwargs, Tape(), Lessons()).arguments.tensors
    assert list(names) == ["x", "batch.values", "batch.extra['mask'][1]", "rest[0].y", "bias"]


def test_weights_are_named_as_in_a_state_dict():
    model, scale = nn.Sequential(nn.Sequential(nn.Linear(2, 2))), ones()
    traced = Traced(lambda x: model(x) * scale)
    traced(ones())
    assert set(traced.fixed) == {*model.state_dict(), "scale"}


@pytest.mark.parametrize(
    ("before", "after", "line"),
    [
        (ones(8, 2), ones(5, 2), "x.shape[0]  8 -> 5"),
        (ones(), ones().double(), "x.dtype  torch.float32 -> torch.float64"),
        (ones(2, 2), ones(2, 2).T, "x.stride()  (2, 1) -> (1, 2)"),
        (ones(), ones().requires_grad_(), "x.requires_grad  False -> True"),
        (ones(), nn.Parameter(ones()), "x  <Tensor> -> <Parameter>"),
        (1, True, "x  1 -> True"),
        (0.0, -0.0, "x  0.0 -> -0.0"),
        ((1, 2), (1, 2.0), "x  (1, 2) -> (1, 2.0)"),
        ([ones()], [ones(), ones()], "len(x)  1 -> 2"),
        ([ones()], (ones(),), "x  <list> -> <tuple>"),
        (nn.ReLU(), nn.Tanh(), "x  <ReLU> -> <Tanh>"),
        (torch.relu, torch.tanh, "x  relu -> tanh"),
    ],
)
def test_a_different_argument_misses_and_is_explained(before, after, line):
    traced = Traced(lambda x: None)
    for value in (before, before, before, after):
        traced(value)
    assert (traced.stats.replays, traced.differences) == (2, [line])


def test_another_model_misses_and_is_explained():
    traced, models = Traced(lambda model, x: model(x)), [nn.Linear(2, 2) for _ in range(2)]
    for model in (models[0], *models):
        traced(model, ones())
    assert (traced.stats.replays, traced.differences) == (1, ["model  is another Linear"])


class Token:
    pass


@pytest.mark.parametrize(
    ("table", "key"),
    [
        (dict, lambda each: each),
        (dict, lambda each: id(each)),
        (dict, lambda each: hash(each)),
        (dict, lambda each: (each, 1)),
        (dict, lambda each: frozenset([each])),
        (weakref.WeakKeyDictionary, lambda each: each),
    ],
)
def test_an_argument_that_is_looked_up_is_told_from_its_like(table, key):
    listed, other, gains = Token(), Token(), table()
    gains[key(listed)] = 2
    traced = Traced(lambda each: gains.get(key(each), 1))
    assert [traced(each) for each in (other, other, listed, listed, other)] == [1, 1, 2, 2, 1]
    assert traced.stats.replays == 3


def test_nan_equals_itself():
    traced = Traced(lambda x, fill: x + fill)
    for _ in range(2):
        traced(ones(), float("nan"))
    assert traced.stats.replays == 1
    assert signature((float("nan"),), {}) == signature((float("nan"),), {})
    assert len({signature((value,), {}) for value in (1, 1.0, True, 0.0, -0.0)}) == 5


def test_what_is_never_read_may_differ():
    traced = Traced(lambda batch: batch["x"] + 1)
    batches = [{"x": ones(), "names": [str(n)]} for n in range(3)]
    for batch in batches:
        traced(batch)
    assert traced.stats.replays == 2
    assert len({signature((batch,), {}) for batch in batches}) == 1


def test_which_objects_are_the_same_is_guarded():
    default = [0]

    def count(first, second):
        return (first is second) + 2 * (first is default)

    traced, one = Traced(count), [0]
    for pair in (([0], [0]), (one, one), (default, [0]), ([0], [0])):
        assert traced(*pair) == traced(*pair) == count(*pair)


def test_an_argument_whose_id_is_taken_has_to_be_the_same():
    first, second = ones(), ones()
    table = {id(first): 1, id(second): 2}
    traced = Traced(lambda x: table[id(x)])
    assert [traced(x) for x in (first, first, second)] == [1, 1, 2]


def test_the_bound_of_a_deque_is_guarded():
    traced = Traced(lambda items: items.append(2) or len(items))
    assert [traced(collections.deque([1], bound)) for bound in (2, 2, 1)] == [2, 2, 1]


def test_a_tensor_that_keeps_being_replaced_becomes_an_input():
    state = SimpleNamespace()
    traced = Traced(lambda x: x + state.bias)
    for n in range(5):
        state.bias = ones() * n
        assert traced(ones())[0] == n + 1
    assert (traced.stats.captures, traced.names) == (2, ["x", "state.bias"])


def test_a_trainer_as_argument_is_not_searched():
    trainer = SimpleNamespace(model=nn.Linear(2, 2), losses=[])
    traced = Traced(lambda self, x: self.model(x))
    for _ in range(3):
        trainer.losses.append(traced(trainer, ones()))
    assert traced.stats.replays == 2


def test_huge_and_deep_arguments_are_obstacles():
    deep = []
    for _ in range(5000):
        deep = [deep]
    for value in (deep, [0] * 10**6):
        traced = Traced(len)
        assert traced(value) == len(value)
        assert traced.obstacle.reason.startswith("the items of its arguments are")
        hash(signature((value,), {}))


def test_the_binding_keeps_no_argument_alive():
    tape, batch = Tape(), Batch(ones(), {})
    watch = Watch(lambda batch: batch.values + 1, (batch,), {}, tape, Lessons())
    with tape:
        result = watch.run()
    binding = bind(watch, result, [batch.values])
    binding.take_examples()
    references = [weakref.ref(each) for each in (batch, batch.values, result)]
    gc.disable()
    try:
        del tape, batch, watch, result
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()
    assert binding.replay(lambda x: [x], (Batch(ones(), {}),), {}) is not MISS


def test_without_guards_state_is_no_obstacle(capsys):
    state, tape = SimpleNamespace(calls=0, bias=ones()), Tape()

    def noisy(x, scale):
        print("call")
        state.calls += 1
        state.bias = state.bias.add(x)
        return {"sum": state.bias * scale, "x": x}

    watch = Watch(noisy, (ones(),), {"scale": 2}, tape, Lessons(), guards=False)
    with tape:
        result = watch.run()
    binding = bind(watch, result, list(tape.used.values()))
    inputs, fixed, outputs, _ = binding.take_examples()
    assert (list(inputs), list(fixed), len(outputs)) == (["x"], ["state.bias"], 1)
    assert "add" in tape.told
    x, unguarded = ones(), binding.unguarded()
    assert unguarded.inputs((x, 2), {})[0] is x
    assert unguarded.call(lambda x: ["out"], (), {"x": x, "scale": 2}) == {"sum": "out", "x": x}
    with pytest.raises(TypeError, match=r"expected the arguments \(x, scale\)"):
        unguarded.inputs((x,), {})

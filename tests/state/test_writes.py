"""What a call stores, returns and warns of is replayed, or else the call runs eagerly."""

import collections
import contextvars
import dataclasses
import functools
import io
import logging
import warnings
from types import SimpleNamespace

import pytest
import torch
from state.reference import Traced

from eagertrace import trace


@dataclasses.dataclass(frozen=True, slots=True)
class Pair:
    first: object
    second: object


class Slotted:
    __slots__ = ("total",)


class Dotted(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__


def run(setup, body, state, trace):
    scope = {**globals(), "contextvars": contextvars, "zero": torch.zeros(2)}
    exec(f"{setup}\ndef step(x):\n {body}", scope)
    step = trace(scope["step"])
    return step, [repr((step(torch.full((2,), n)), eval(state, scope))) for n in range(6)]


STORES = {
    "attribute": ("a = SimpleNamespace(h=zero + 0)", "a.h = a.h + x", "a"),
    "new attribute": ("a = SimpleNamespace()", "a.h = x * 2", "a"),
    "argument itself": ("a = SimpleNamespace()", "a.h = x", "a"),
    "none at first": ("a = SimpleNamespace(h=None)", "a.h = x if a.h is None else a.h + x", "a"),
    "tuple of states": ("a = {0: (zero, zero + 1)}", "h, c = a[0]; a[0] = c + x, h", "a"),
    "exchange": ("a = [zero + 1, zero + 2]", "a.reverse(); return a[0] * x", "a"),
    "list item": ("a = [zero + 0, 1]", "a[0] = a[0] + x", "a"),
    "window": ("a = collections.deque([zero + 0] * 2, 2)", "a.append(a[0] + x)", "a"),
    "update": ("a = {'h': zero + 0, 'k': 1}", "a.update(h=a['h'] + x)", "a"),
    "store, then all": ("a = {'h': zero + 0}", "a['h'] = x + 1; return sum(a.values())", "a"),
    "global": ("h = zero + 0", "global h; h = h + x", "h"),
    "cell": (
        "def make(h):\n def add(x):\n  nonlocal h; h = h + x; return h\n return add\n"
        "add = make(zero + 0)",
        "add(x)",
        "add(zero)",
    ),
    "slot": ("a = Slotted(); a.total = zero + 0", "a.total = a.total + x", "a.total"),
    "dict as attributes": ("a = Dotted(h=zero + 0)", "a.h = a.h + x", "a"),
    "new object": ("a = {}", "a['p'] = Pair(x + 1, [x + 2])", "a"),
    "grad": ("p = torch.zeros(2, dtype=torch.int64)", "p.grad = x * 2", "p.grad"),
    "number never read": ("a = {'n': 0}", "a['n'] = len(x)", "a.copy(), a.update(n=0)"),
    "undone key": ("a = {}", "a[0] = 1; n = len(a); del a[0]; return x * n", "a"),
    "undone push": ("a = [1]", "a.append(2); n = sum(a); a.pop(); return x * n", "a"),
    "undone class attribute": ("class A: n = 1", "A.n = 2; n = A.n; A.n = 1; return x * n", "A.n"),
    "undone context variable": (
        "a = contextvars.ContextVar('a', default=1)",
        "token = a.set(2); n = a.get(); a.reset(token); return x * n",
        "a.get()",
    ),
}
EFFECTS = {
    "counter": ("a = {'n': 0}", "a['n'] += 1", "a"),
    "in-place operator": ("a = []", "b = a; b += [x]", "a"),
    "set": ("a = set()", "a.add(len(a))", "a"),
    "default dict": ("a = collections.defaultdict(list)", "a[0].append(1)", "a"),
    "finalizer": ("a = []\nclass A:\n def __del__(self): a.append(1)", "A()", "a"),
    "cache of no size": ("a = []; g = functools.lru_cache(0)(lambda: a.append(1))", "g()", "a"),
}
OTHER_WRITES = {
    "flag": ("a = {'on': False}", "a['on'] = not a['on']", "a"),
    "in-place repetition": ("a = [1]", "b = a; b *= 2", "a"),
    "member taken out": ("a = set(range(9))", "a.discard(len(a) - 1)", "a"),
    "append from C": ("a = []", "[*map(a.append, [x])]", "a"),
    "class counter": ("class A: n = 0", "A.n += 1", "A.n"),
    "default dict": ("a = collections.defaultdict(list)", "a[0].insert(0, 1)", "a"),
    "order": ("a = collections.OrderedDict(p=1, q=2)", "a.move_to_end(next(iter(a)))", "a"),
    "context variable": (
        "a = contextvars.ContextVar('a', default=1)",
        "a.set(a.get() + 1)",
        "a.get()",
    ),
    "finalizer": ("a = []\nclass A:\n def __del__(self): a.insert(0, 1)", "A()", "a"),
    "seed": ("", "torch.manual_seed(1); return torch.rand(2)", "torch.rand(1)"),
    "cache of no size": ("a = []; g = functools.lru_cache(0)(lambda: a.insert(0, 1))", "g()", "a"),
    "shape": ("a = zero + 0", "a.unsqueeze_(0)", "a"),
}


@pytest.mark.parametrize("name", STORES)
def test_the_store_is_replayed(name):
    traced, seen = run(*STORES[name], Traced)
    assert seen == run(*STORES[name], lambda step: step)[1]
    assert traced.stats.replays >= 3, (traced.obstacle, traced.explained)


@pytest.mark.parametrize("name", EFFECTS)
def test_the_effect_is_replayed(name):
    traced, seen = run(*EFFECTS[name], trace)
    assert seen == run(*EFFECTS[name], lambda step: step)[1]
    assert traced.stats.replays >= 3, traced.explain()


@pytest.mark.parametrize("body", ["print(n, file=stream)", "stream.write(f'{n}')", "log.error(n)"])
@pytest.mark.filterwarnings("ignore::eagertrace.TraceWarning")
def test_replacing_the_write_of_a_stream_is_guarded(body):
    stream, log, state = io.StringIO(), logging.Logger("own"), SimpleNamespace(gain=1)
    log.addHandler(logging.StreamHandler(stream))
    scope = {"stream": stream, "log": log, "state": state}
    exec(f"def step(x, n):\n {body}\n return x * state.gain", scope)
    traced, x = trace(scope["step"]), torch.ones(())
    assert [traced(x, 7) for _ in range(4)] == [1] * 4
    assert (stream.getvalue().count("7"), traced.stats.replays >= 2) == (4, True)
    stream.write = lambda text: setattr(state, "gain", state.gain + ("7" in text))
    assert [traced(x, 7) for _ in range(3)] == [2, 3, 4]


@pytest.mark.parametrize("name", OTHER_WRITES)
def test_the_write_is_an_obstacle(name):
    traced, seen = run(*OTHER_WRITES[name], Traced)
    assert seen == run(*OTHER_WRITES[name], lambda step: step)[1]
    assert traced.stats.captures == 0


def test_a_refused_write_names_its_line():
    clock = SimpleNamespace(is_odd=False)

    def tick():
        clock.is_odd = not clock.is_odd

    traced = Traced(tick)
    traced()
    assert traced.obstacle.reason == "it changes clock.is_odd"
    assert traced.obstacle.where == (__file__, tick.__code__.co_firstlineno + 1)
    assert traced.obstacle.may_settle


def test_a_cached_function_has_its_effects_once():
    count = torch.zeros(())
    prepare = functools.cache(lambda: count.add_(1) is None)
    traced = Traced(lambda x: x + prepare())
    for _ in range(4):
        traced(torch.ones(1))
    assert (count.item(), traced.stats.replays) == (1, 2)


def test_stores_go_into_each_new_argument():
    class Cache:
        def __init__(self, keys):
            self.layers, self.length = [SimpleNamespace(keys=keys)], 0

    def extend(x, cache):
        cache.layers[0].keys = torch.cat([cache.layers[0].keys, x])
        cache.layers.append(None)
        cache.length += len(x)
        return cache

    traced = Traced(extend)
    for n in range(3):
        cache = Cache(torch.tensor([n]))
        assert traced(torch.tensor([7]), cache) is cache
        assert (cache.layers[0].keys.tolist(), len(cache.layers), cache.length) == ([n, 7], 2, 1)
    assert traced.stats.replays == 2
    assert traced.names == ["x", "cache.layers[0].keys"]


def test_a_miss_of_the_graph_stores_nothing():
    state = SimpleNamespace(last=None)

    def keep(x):
        state.last = x + 1

    traced = Traced(keep)
    traced(torch.ones(1))
    state.last = None
    traced.binding.replay(lambda x: None, (torch.ones(1),), {})
    assert state.last is None
    assert traced.binding.has_effects


def test_results_are_built_anew_with_their_sharing():
    outside = [1]

    def build(x):
        shared, ring = [x + 1], []
        ring.append(ring)
        table = collections.defaultdict(list, {Pair(1, 2): collections.deque([x], 3)})
        return Pair(shared, shared), ring, outside, table, x.max(0), {1.5}, slice(x, None)

    traced = Traced(build)
    first, _, x = traced(torch.zeros(2)), traced(torch.zeros(2)), torch.ones(2)
    pair, ring, same_list, table, peak, _, part = result = traced(x)
    assert repr(result) == repr(build(x))
    assert pair.first is pair.second is not first[0].first
    assert ring[0] is ring
    assert same_list is outside
    assert table[Pair(1, 2)][0] is part.start is x
    assert peak.values == 1
    assert traced.stats.replays == 2


@pytest.mark.parametrize(
    "make", [lambda x: lambda: x, lambda x: iter([x]), lambda x: torch.nn.ReLU()]
)
def test_a_result_that_cannot_be_built_is_an_obstacle(make):
    traced = Traced(make)
    traced(torch.ones(1))
    assert traced.obstacle.reason.startswith("what it returns or stores")


def old(x):
    warnings.warn("old", FutureWarning, stacklevel=1)
    return x + 1


def test_warnings_are_issued_again_from_their_line():
    traced = Traced(old)
    with pytest.warns(FutureWarning, match="old") as caught:
        for _ in range(3):
            traced(torch.ones(1))
    assert [each.lineno for each in caught] == [old.__code__.co_firstlineno + 1] * 3
    assert traced.stats.replays == 2


def test_a_warning_that_becomes_an_error_can_be_caught():
    def careful(x):
        try:
            return old(x)
        except FutureWarning:
            return -x

    traced = Traced(careful)
    for action, expected in (("ignore", 2), ("error", -1)):
        with warnings.catch_warnings(action=action):
            assert [traced(torch.ones(1)).item() for _ in range(2)] == [expected] * 2


def test_a_silenced_warning_stays_silent(recwarn):
    def quiet(x):
        with warnings.catch_warnings(action="ignore"):
            return old(x)

    traced = Traced(quiet)
    for _ in range(3):
        traced(torch.ones(1))
    assert (len(recwarn), traced.stats.replays) == (0, 2), traced.obstacle

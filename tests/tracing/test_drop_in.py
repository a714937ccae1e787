"""A traced module in the place of a plain one."""

import abc
import copy
import gc
import inspect
import pickle
import types
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import eagertrace as et

pytestmark = pytest.mark.filterwarnings("error::eagertrace.TraceWarning")
X = torch.linspace(-1, 1, 8).view(2, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x, gain: float = 2.0):
        """The layer, scaled."""
        return torch.relu(self.layer(x)) * gain


def replays(traced, expected, call=None):
    before = et.stats(traced).replays
    for _ in range(6):
        assert_close((call or traced)(X), expected(X))
    assert et.stats(traced).replays >= before + 2, et.explain(traced)


def test_calling_forward_is_traced_too():
    f = et.trace(model := Net())
    replays(f, model, lambda x: f.forward(x))
    assert (f.stats.captures, f.stats.replays) == (1, 5)
    assert_close(f.graph(X), model(X))
    assert et.stats(f.forward) is f.stats


def test_the_graph_is_that_of_the_latest_call_either_way():
    f = et.trace(Net())
    f(X), f.forward(X[:1])
    assert f.captured.inputs[0].shape == (1, 4)
    f(X)
    assert f.captured.inputs[0].shape == (2, 4)


def test_forward_keeps_its_face():
    f = et.trace(model := Net())
    assert inspect.signature(f.forward) == inspect.signature(model.forward)
    assert (f.forward.__name__, f.forward.__doc__) == ("forward", "The layer, scaled.")
    assert inspect.unwrap(f.forward) is Net.forward and f.forward.__self__ is f
    assert_close(f.forward.__func__(other := Net(), X), other(X))


def test_forward_can_be_wrapped_and_put_back():
    f, plain = et.trace(model := Net()), copy.deepcopy(model)
    f.old = old = f.forward
    f.forward = types.MethodType(lambda self, x: self.old(x) + 1, f)
    for each in (f, copy.deepcopy(f)):
        replays(each, lambda x: plain(x) + 1)
        replays(each, lambda x: plain(x) + 1, each.forward)
    f.forward = old
    replays(f, plain)
    del f.forward
    with mock.patch.object(Net, "forward", lambda _, x: -x):
        replays(f, torch.neg, f.forward)
    replays(f, plain, f.forward)


@pytest.mark.parametrize("name", ["graph", "stats", "captured", "explain", "_cache"])
def test_a_modules_own_attribute_is_not_hidden(name):
    model = nn.Linear(4, 4)
    model.register_buffer(name, torch.eye(4))
    f = et.trace(model)
    assert getattr(f, name) is getattr(model, name)
    setattr(later := et.trace(nn.ReLU()), name, 3)
    assert getattr(later, name) == 3
    replays(f, model)
    assert et.explain(f).startswith("Linear: 1 captured, 5 replayed")


def test_stats_and_explain_take_whatever_is_traced():
    class Agent:
        @et.trace
        def act(self, x):
            return x + 1

    Agent().act(X)
    assert et.stats(Agent().act) is et.stats(Agent.act) is Agent.act.stats
    assert et.explain(Agent().act) == Agent.act.explain()
    with pytest.raises(TypeError, match="this Net is not traced"):
        et.stats(Net())


def test_hooks_get_the_module_that_they_were_put_on():
    f = et.trace(nn.Sequential(nn.Linear(4, 4)))
    names, seen = {m: name for name, m in f.named_modules()}, {}
    for module in names:
        module.register_forward_hook(lambda m, _, out: seen.update({names[m]: out}))
    f(X)
    assert set(seen) == {"", "0"}


def test_a_table_keyed_by_the_plain_module_finds_the_traced_one():
    model = Net()
    gains = weakref.WeakKeyDictionary({model: 3.0})
    model.register_forward_hook(lambda module, _, out: out * gains[module])
    replays(et.trace(model), model)
    assert len({model, et.trace(model), et.trace(model)}) == 1 and et.trace(model) != Net()


def test_hooks_of_every_kind_run_on_every_call():
    def log_of(wrap):
        torch.manual_seed(0)
        module, log = wrap(Net()), []

        def before(m, args, kwargs):
            log.append((m is module, dict(kwargs)))
            return args, {"gain": 5.0}

        module.register_forward_pre_hook(before, with_kwargs=True)
        module.register_forward_hook(lambda m, _, kwargs, y: y + kwargs["gain"], with_kwargs=True)
        module.register_full_backward_hook(lambda m, grads, _: log.append((m is module, grads[0])))
        for _ in range(5):
            log.append(y := module(X.clone().requires_grad_(), gain=1.0))
            y.sum().backward()
        return module, log

    traced, log = log_of(et.trace)
    assert_close(log, log_of(lambda module: module)[1])
    assert (traced.stats.captures, traced.stats.replays, traced.stats.eager_calls) == (1, 4, 0)
    assert_close(traced.forward(X), traced.layer(X).relu() * 2)


def test_global_hooks_see_the_traced_module():
    f, seen = et.trace(nn.Linear(4, 4)), []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m is f)):
        replays(f, f.forward)
    assert seen == [True] * 6


@pytest.mark.parametrize("changed", ["traced", "plain"])
def test_a_traced_layer_can_be_parametrized(changed):
    f = et.trace(model := nn.Linear(4, 4))
    replays(f, model)
    parametrizations.weight_norm(f if changed == "traced" else model)
    f.weight = torch.eye(4) * 3
    assert parametrize.is_parametrized(f) and repr(f) == repr(model)
    for each in (f, copy.deepcopy(f)):
        replays(each, lambda x: x @ f.weight.T + f.bias)
    assert_close(f(X), X * 3 + model.bias)
    parametrize.remove_parametrizations(f, "weight")
    assert f.__class__ == nn.Linear
    replays(f, lambda x: x * 3 + model.bias)


def test_a_traced_layer_can_be_pruned_and_trained():
    f = prune.l1_unstructured(et.trace(model := nn.Linear(4, 4)), "weight", 0.5)
    replays(f, model)
    f(X).sum().backward()
    assert_close(f.weight_orig.grad, X.sum(0) * f.weight_mask)
    replays(prune.remove(f, "weight"), model)


def test_a_lazy_module_becomes_its_class():
    f = et.trace(model := nn.LazyLinear(3))
    replays(f, model)
    assert type(model) is nn.Linear and not isinstance(f, nn.LazyLinear)
    assert f.stats.eager_calls == 0


def test_a_shallow_copy_has_its_own_attributes():
    f = et.trace(nn.Sequential(nn.Linear(4, 4)))
    twin = copy.copy(f)
    twin.training = False
    assert f.training and twin[0] is f[0]
    replays(twin, f)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_leads_back_to_itself(duplicate):
    f = et.trace(Net())
    f.layer.owners, f.old = [f], f.forward
    twin = duplicate(f)
    assert twin.layer.owners[0] is twin and twin.old.__self__ == twin
    replays(twin, f)


def test_a_replica_is_plain_and_has_its_own_weights():
    f = et.trace(nn.Linear(4, 4))
    replica = f._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.eye(4), None
    assert type(replica) is nn.Linear
    assert_close(replica(X), X)
    replays(f, f.forward, nn.DataParallel(f))


def test_the_class_passes_for_the_plain_one():
    f = et.trace(nn.Linear(4, 4))
    cls = type(f)
    assert f.__class__ is cls and cls == nn.Linear and cls in {nn.Linear} and cls != Net
    assert repr(cls) == repr(nn.Linear) and isinstance(nn.Linear(1, 1), cls)
    assert type(cls(2, 3)) is nn.Linear

    class Negated(cls):
        def forward(self, x):
            return -super().forward(x)

    expected = -f(X)
    f.__class__ = Negated
    replays(f, lambda _: expected)


def test_a_class_with_a_registry_a_metaclass_and_slots():
    class Registered(nn.Module, abc.ABC):
        known = []  # noqa: RUF012

        def __init_subclass__(cls, *, name):
            cls.known.append(name)

    class Scale(Registered, name="scale"):
        __slots__ = ("gain",)

        def forward(self, x):
            return x * self.gain

    f = et.trace(model := Scale())
    f.gain = 3.0
    replays(f, model)
    assert Registered.known == ["scale"] and f.gain == 3.0
    assert isinstance(f, Registered) and not isinstance(Net(), Registered)


def test_a_traced_graph_module_can_be_edited():
    f = et.trace(torch.fx.symbolic_trace(nn.Sequential(nn.ReLU())))
    replays(f, torch.relu)
    (node,) = f.graph.find_nodes(op="call_module")
    node.op, node.target = "call_function", torch.neg
    f.recompile()
    replays(f, torch.neg)


TOOLS = {
    "fx": torch.fx.symbolic_trace,
    "script": torch.jit.script,
    "jit.trace": lambda module: torch.jit.trace(module, X),
    "export": lambda module: torch.export.export(module, (X,)).module(),
    "compile forward": lambda module: torch.compile(lambda x: module.forward(x), backend="eager"),
    "compile": lambda module: torch.compile(module, backend="eager", fullgraph=True),
}


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("is_part", [False, True], ids=["whole", "part"])
@pytest.mark.parametrize("make", [Net, lambda: nn.Linear(4, 4)], ids=["own", "leaf"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchs_tracers_take_it(tool, is_part, make):
    f = et.trace(model := make())
    with warnings.catch_warnings():
        if tool == "jit.trace":  # It really makes the call, and that is eager.
            warnings.simplefilter("ignore", et.TraceWarning)
        made = TOOLS[tool](nn.Sequential(f) if is_part else f)
    assert_close(made(X * 2), model(X * 2))


def test_fx_goes_through_a_traced_function():
    f = et.trace(lambda x: x.sin() + 1, strict=True)
    assert_close(torch.fx.symbolic_trace(lambda x: f(f(x)))(X), f(f(X)))


def test_a_traced_part_keeps_its_paths_in_an_outer_graph():
    outer = nn.Sequential(et.trace(Net()), nn.Tanh())
    assert_close(et.capture(outer, X).run("0.layer", {"input": X}), outer[0].layer(X))
    replays(et.trace(outer), outer)


def test_a_module_whose_forward_was_traced_is_freed():
    f = et.trace(Net())
    replays(f, f.forward)
    weight = weakref.ref(f.layer.weight)
    del f
    gc.collect()
    assert weight() is None

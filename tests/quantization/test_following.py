"""A prepared model follows later changes to its copy of the model, and the example call's form."""

import random
import types
import warnings

import pytest
import torch
from quantizable import distance
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import eagertrace as et
from eagertrace.quantize import calibrate, prepare
from eagertrace.quantize.model_calls import ModelCall


class Tunable(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.activation = nn.Linear(3, 3), nn.LeakyReLU(0.1)
        self.table, self.config = torch.randn(3), types.SimpleNamespace(scales=[1.0])

    def forward(self, x, scale=1.0, mask=None):
        x = x * scale if mask is None else x * mask
        return self.activation(self.layer(x)) * self.table * self.config.scales[0]


CHANGES = [
    lambda model: model.layer.register_forward_hook(lambda module, args, y: y - 1),
    lambda model: setattr(model.activation, "negative_slope", 0.5),
    lambda model: setattr(model, "activation", nn.Tanh()),
    lambda model: model.config.scales.insert(0, 2.0),
    lambda model: model.table.add_(1),
    lambda model: setattr(model, "table", torch.randn(3)),
    lambda model: prune.l1_unstructured(model.layer, "weight", 0.5),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_traced", [False, True])
def test_changes_after_prepare_are_followed(is_traced):
    prepared = prepare(Tunable(), x := torch.randn(8, 3), quant_delay=99).eval()
    run = et.trace(prepared, strict=True) if is_traced else prepared
    with torch.no_grad():
        for change in CHANGES:
            before = run(x)
            change(prepared.model)
            assert_close(run(x), prepared.model(x))
            assert not torch.allclose(run(x), before)


GAIN = 1.0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_traced", [False, True])
def test_globals_closures_and_classes_are_followed(is_traced, monkeypatch):
    class Shifted(nn.Linear):
        shift = 0.0

        def forward(self, x):
            return super().forward(x) * GAIN + self.shift + table * options["gain"]

    table, options = torch.ones(3), {"gain": 1.0}

    def replace_table():
        nonlocal table
        table = torch.randn(3)

    prepared = prepare(Shifted(3, 3), x := torch.randn(8, 3), quant_delay=99)
    run = et.trace(prepared, strict=True) if is_traced else prepared
    for change in (
        lambda: monkeypatch.setitem(globals(), "GAIN", 2.0),
        lambda: options.update(gain=3.0),
        lambda: setattr(Shifted, "shift", 1.0),
        replace_table,
    ):
        before = [run(x) for _ in range(3)][-1]
        change()
        assert_close(run(x), prepared.model(x))
        assert not torch.allclose(run(x), before)
    assert not is_traced or run.stats.replays >= 8


def test_an_unchanged_model_is_not_recorded_again():
    prepared = prepare(Tunable(), x := torch.randn(8, 3))
    prune.l1_unstructured(prepared.model.layer, "weight", 0.5)
    have_run = []
    for is_training in (True, False, True, False):
        prepared.model.train(is_training)
        prepared.model.layer.bias.data.neg_()
        have_run.append(prepared.graph_function(ModelCall((x,), {}))[1])
    assert have_run[0] and have_run[2:] == [False, False]


class Busy(nn.Module):
    """It counts, draws, logs, and keeps a loss and a result."""

    def __init__(self, log):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout())
        self.layers[0].register_forward_hook(lambda module, args, y: log(y.mean().item()))
        self.last = torch.zeros(4)
        self.calls, self.total = 0, torch.zeros(())

    def forward(self, x):
        self.calls += 1
        self.total += 1
        y = self.layers(x) * random.random() + self.last + self.total
        self.loss, self.last = y.square().mean(), y.detach().mean(0)
        return y * self.calls


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_model_with_effects_has_each_of_them_once_in_each_call(is_traced):
    batches = torch.randn(6, 8, 3)

    def outcome(wrap):
        torch.manual_seed(0)
        log = []
        run, model = wrap(Busy(lambda value: log.append(value)))
        random.seed(0), log.clear()
        for x in batches:
            log.append(y := run(x))
            (y.sum() + model.loss).backward()
        gradients = [weight.grad for weight in model.layers[1].parameters()]
        return log, model.calls, model.total, model.state_dict(), gradients, torch.rand(1)

    def prepared(model):
        module = prepare(model, batches[0], quant_delay=99)
        return et.trace(module) if is_traced else module, module.model

    with pytest.warns(et.TraceWarning) as caught:
        found = outcome(prepared)
    assert sum("Busy is recorded anew" in str(each.message) for each in caught) == 1
    assert_close(found, outcome(lambda model: (model, model)), rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("ignore::eagertrace.TraceWarning")
def test_a_model_with_effects_is_still_quantized():
    model, x, seen = (
        nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 3)),
        torch.randn(8, 3),
        [],
    )
    quiet, logging = (prepare(model, x, bits=3) for _ in range(2))
    logging.model[0].register_forward_hook(lambda module, args, y: seen.append(y.sum().item()))
    for _ in range(3):
        assert_close(logging(x), quiet(x))
    assert len(seen) == 3 and not torch.allclose(quiet(x), model(x))


@pytest.mark.filterwarnings("ignore::eagertrace.TraceWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["register_full_backward_hook", "register_backward_hook"])
def test_backward_hooks_are_called(kind):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)), torch.randn(8, 3)
    quiet, hooked = (prepare(model, x, bits=3) for _ in range(2))
    for layer in (model[1], hooked.model[1]):
        getattr(layer, kind)(lambda module, gradients, _: (-gradients[0],))
    assert_close(y := hooked(x), quiet(x))
    (y.sum() + model(x).sum()).backward()
    assert_close(hooked.model[0].weight.grad, model[0].weight.grad)


@pytest.mark.filterwarnings("error")
def test_filling_a_cache_is_no_lasting_effect():
    class Caching(nn.Linear):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(3.0)
            return super().forward(x) + self.table

    prepared = prepare(Caching(3, 3), x := torch.randn(8, 3), quant_delay=99)
    assert_close([prepared(x) for _ in range(5)], [prepared.model(x)] * 5)
    assert not prepared.graph_function(ModelCall((x,), {}))[1]


def test_ranges_keep_their_precision_in_a_narrower_model():
    wide, narrow = (prepare(nn.Linear(2, 2), torch.ones(1, 2)) for _ in "ab")
    narrow.bfloat16()
    for size in (1.0, 3.0, 7.0):
        wide(x := torch.full((1, 2), size))
        narrow(x.bfloat16())
    assert torch.equal(narrow.ranges["weight/input"], wide.ranges["weight/input"])


def test_skipping_a_module_without_a_layer_is_an_error():
    with pytest.raises(ValueError, match="no layer 'activation' to skip"):
        prepare(Tunable(), torch.ones(1, 3), skip="activation")


def test_batches_take_the_form_of_the_example_call():
    model, x = Tunable(), torch.randn(8, 3)
    for batch in (x, (x, "label"), {"x": x}):
        prepared = calibrate(prepare(model, x, scale=10), [batch])
        assert distance(prepared.eval()(x, scale=10), model(x, scale=10)) < 0.05
    with pytest.raises(ValueError, match="no batches with data"):
        calibrate(prepared, [x[:0]])
    with pytest.raises(ValueError, match="1 of the example call's 2 arguments"):
        calibrate(prepare(model, x, 10), [x])
    masked = prepare(model, x, mask=x)
    for batch, message in [((x, x), "passed mask by name"), ({"x": x}, "lacks mask")]:
        with pytest.raises(ValueError, match=message):
            calibrate(masked, [batch])


def test_a_branch_after_dropout_is_traced_and_draws_once():
    model, x = nn.Sequential(nn.Dropout(), nn.Linear(3, 3)), torch.rand(8, 3)
    model.register_forward_hook(lambda module, args, y: y if args[0].sum() > 0 else -y)
    traced = et.trace(prepare(model, x, quant_delay=99))

    def check(x):
        stream = torch.get_rng_state()
        expected = model(x), torch.rand(1)
        torch.set_rng_state(stream)
        assert_close((traced(x), torch.rand(1)), expected)

    for _ in range(3):
        check(x)
    assert traced.stats.replays == 2
    with warnings.catch_warnings(action="ignore"):
        for sign in (-1, -1, -1, 1, 1, -1, 1):
            check(sign * x)
    assert traced.step == 10

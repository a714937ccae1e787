"""The module that `prepare` returns: what it computes, how it trains, and what it leaves alone."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from quantizable import Residual, calibrated, distance, images
from support import as_if_trained
from torch import nn
from torch.testing import assert_close

import eagertrace as et
from eagertrace import ops
from eagertrace.graph import progress
from eagertrace.quantize import calibrate, prepare, report


def training_step(module, rate=0.05):
    optimizer = torch.optim.SGD(module.parameters(), rate)

    def step(x):
        optimizer.zero_grad()
        loss = F.cross_entropy(module(x), x.flatten(1)[:, :5].argmax(1))
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def test_fake_quantize_nudges_rounds_to_even_and_stops_gradients_outside():
    x = torch.tensor([-2.0, -1.0, -0.5, 0.0, 0.5, 1.5, 2.0, 2.25], requires_grad=True)
    y = ops.fake_quantize(x, torch.tensor(-0.8), torch.tensor(2.2), 2)
    y.sum().backward()
    assert y.tolist() == [-1, -1, 0, 0, 0, 2, 2, 2]
    assert x.grad.tolist() == [0, 1, 1, 1, 1, 1, 1, 0]
    assert ops.fake_quantize(x, torch.tensor(1.0), torch.tensor(3.0), 2).min() == 0


def test_ranges_go_after_activations_and_around_adds():
    prepared = prepare(Residual(), images())
    assert [name for name, _ in prepared.ranges.named_buffers()] == [
        *("stem/input", "depthwise/input", "mix/add/right", "depthwise#2/input", "depthwise/gains"),
        *("mix/input", "mix/add/left", "hidden/input", "head/input", "hidden/gains"),
    ]
    assert et.name_of(prepared.ranges["stem/input"]) == "stem/input"


def test_before_the_delay_it_trains_as_the_model_does():
    model = Residual(dropout=0.3)
    prepared = prepare(model, images(), bits=2, quant_delay=4)
    plain, simulated = training_step(model), training_step(prepared)
    for count in (4, 1, 7, 4):
        x, stream = images(count), torch.get_rng_state()
        expected = plain(x)
        torch.set_rng_state(stream)
        assert torch.isclose(simulated(x), expected, rtol=1e-5) == (prepared.step < 4)
        if prepared.step == 3:
            assert_close(prepared.model.state_dict(), model.state_dict(), rtol=1e-4, atol=1e-5)
            assert prepared.ranges["head/input"][1] > 0


@pytest.mark.parametrize("is_frozen", [False, True])
def test_batch_norm_is_folded_with_its_correction(is_frozen):
    conv, norm = model = as_if_trained(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))).train()
    x = images()
    prepared = prepare(model, x, bits=3, freeze_bn_delay=1 if is_frozen else 2)
    found = prepared(x)

    x = ops.fake_quantize(x, x.min(), x.max(), 3)
    moving = (norm.running_var + norm.eps).sqrt()
    variance, mean = torch.var_mean(conv(x), (0, 2, 3), correction=0)
    mean, spread = (
        (norm.running_mean, moving) if is_frozen else (mean, (variance + norm.eps).sqrt())
    )
    weight = conv.weight * (norm.weight / moving).view(4, 1, 1, 1)
    ends = weight.amin((1, 2, 3), True), weight.amax((1, 2, 3), True)
    y = F.conv2d(x, ops.fake_quantize(weight, *ends, 3, narrow=True))
    shift = norm.bias + norm.weight * (conv.bias - mean) / spread
    assert_close(found, y * (moving / spread).view(4, 1, 1) + shift.view(4, 1, 1))
    for name, buffer in prepared.model[1].named_buffers():
        assert torch.equal(buffer, getattr(norm, name)) == is_frozen


def test_a_range_is_a_debiased_average_that_survives_an_overflow():
    prepared = prepare(nn.Linear(2, 2), torch.ones(1, 2))
    for row in ([-1.0, 2.0], [torch.inf, 0.0], [3.0, 4.0]):
        prepared(torch.tensor([row]))
    expected = torch.tensor([-0.999, 2 * 0.999 + 4]) / 1.999
    assert_close(prepared.ranges["weight/input"][:2], expected)


def test_dropout_does_not_widen_a_range():
    model = nn.Sequential(nn.Linear(9, 9), nn.Tanh(), nn.Dropout(0.9), nn.Linear(9, 2))
    prepared = prepare(model, x := torch.randn(50, 9))
    prepared(x)
    assert 0.5 < prepared.ranges["3/input"][1] <= 1


@pytest.mark.parametrize("bits", [2, 5])
@pytest.mark.parametrize("per_channel", [False, True])
def test_bits_bound_the_levels(bits, per_channel):
    eye, layer = torch.eye(64), nn.Linear(64, 64, bias=False)
    weight = calibrated(layer, eye, bits=bits, per_channel=per_channel)(eye).T
    assert all(1 < len(row.unique()) < 2**bits for row in weight)
    assert (len(weight.unique()) >= 2**bits) == per_channel
    activated = calibrated(nn.Sequential(layer, nn.ReLU()), x := torch.randn(9, 64), bits=bits)
    assert len(activated(x).unique()) <= 2**bits


def test_nothing_else_is_touched():
    model, x = Residual(dropout=0.5), images()
    before, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    prepared = calibrate(prepare(model, x), [x])
    report(prepared, x)
    et.quantize.convert(prepared, x)
    assert torch.equal(stream, torch.get_rng_state())
    assert prepared.step == 0 and all(module.training for module in prepared.modules())
    assert_close(prepared.model.state_dict(), before, rtol=0, atol=0)
    training_step(prepared)(x)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and all(weight.grad is None for weight in model.parameters())

    state = copy.deepcopy(prepared.state_dict())
    prepared.eval()(images(1))
    assert_close(prepared.state_dict(), state, rtol=0, atol=0)


def test_it_resumes_exactly():
    def make():
        return prepare(Residual(), images(), bits=4, quant_delay=2, freeze_bn_delay=4)

    first, second, batches = make(), make(), [images() for _ in range(5)]
    step = training_step(first)
    for x in batches[:2]:
        step(x)
    torch.save(first.state_dict(), file := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    modules = [first, second, copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
    for module in modules:
        list(map(training_step(module), batches[2:]))
        assert module.step == 5
        assert_close(module.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_a_traced_step_passes_both_delays_with_no_new_capture():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(144, 5),
    )
    eager, replayed = (prepare(model, images(1), quant_delay=3, freeze_bn_delay=5) for _ in "ab")
    plain, traced = training_step(eager), et.trace(training_step(replayed), strict=True)
    for x in [images() for _ in range(7)]:
        stream = torch.get_rng_state()
        expected = plain(x)
        torch.set_rng_state(stream)
        assert_close(traced(x), expected, rtol=2e-3, atol=0)
    # The second capture comes before either delay, and is for gradients that are no longer None.
    assert traced.stats.captures <= 2 and traced.stats.replays >= 5, traced.explain()
    assert_close(replayed.state_dict(), eager.state_dict(), rtol=1e-2, atol=1e-3)
    assert replayed.model[1].num_batches_tracked == 4


class Moody(nn.Module):
    """It has a head only in training, a plain tensor, an option, and a branch on a value."""

    def __init__(self):
        super().__init__()
        self.main, self.extra, self.table = nn.Linear(3, 3), nn.Linear(3, 3), torch.randn(3)

    def forward(self, x, scale=1.0):
        y = self.main(x) * self.table * torch.tensor(scale)
        y[:, 0] = 0
        return {"y": y if x.sum() > 0 else -y, "extra": self.extra(y) if self.training else None}


def test_it_follows_the_models_python():
    model, x = Moody(), torch.rand(4, 3)
    prepared = prepare(model, x, quant_delay=99)
    for args, kwargs in [((x,), {}), ((-x,), {}), ((), {"x": x, "scale": 2.0})]:
        assert_close(prepared(*args, **kwargs), model(*args, **kwargs))
    assert prepared.step == 3
    prepare(model, x).load_state_dict(prepared.state_dict())

    traced = et.trace(prepared, strict=True)
    with torch.no_grad():
        for _ in range(3):
            before = traced.stats.replays
            for is_training, scale in [(True, 2.0), (False, 2.0), (False, 3.0)]:
                expected = model.train(is_training)(x, scale)
                assert_close(traced.train(is_training)(x, scale), expected)
    assert traced.stats.replays == before + 3


def test_layers_that_are_not_quantized_train_as_before():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.up = nn.Conv1d(3, 4, 1), nn.ConvTranspose1d(4, 4, 2)
            self.norms = nn.Sequential(
                nn.InstanceNorm1d(4, track_running_stats=True),
                nn.BatchNorm1d(4, momentum=None),
                nn.BatchNorm1d(4, track_running_stats=False),
            )
            self.lstm = nn.LSTM(4, 5, batch_first=True)

        def forward(self, x):
            return self.lstm(self.norms(self.up(self.first(x.flatten(2)))).mT)[0][:, -1]

    model = Mixed()
    prepared = prepare(model, images(), quant_delay=9)
    for x in (images(), images(), images(1)):
        assert_close(training_step(prepared)(x), training_step(model)(x))
    assert_close(prepared.model.state_dict(), model.state_dict(), rtol=1e-4, atol=1e-5)


def test_other_dtypes_and_layouts():
    prepared = calibrated(as_if_trained(Residual()), x := images())
    expected = prepared(x)
    assert distance(prepared(x.contiguous(memory_format=torch.channels_last)), expected) < 0.01
    with torch.autocast("cpu"):
        assert prepared(x).dtype is torch.bfloat16
    with torch.inference_mode():
        assert distance(prepared(x[:2].clone()), expected[:2]) < 0.01
    assert distance(prepared.double()(x.double()), expected) < 0.01
    with pytest.raises(TypeError, match="needs float32"):
        et.quantize.convert(prepared, x.double())


def test_calibration_clips_an_outlier_unless_told_not_to():
    x = torch.randn(4000, 8)
    x[0, 0] = 50
    prepared = prepare(nn.Linear(8, 2), x, bits=4)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x[:, 0]), 1000)
    low, high, _ = calibrate(prepared, loader).ranges["weight/input"]
    assert -4 < low < -2 and 2 < high < 5
    ends = calibrate(prepared, iter(x.split(1000)), clips=False).ranges["weight/input"][:2]
    assert ends.tolist() == [x.min(), 50]


def test_no_range_is_spent_on_what_a_relu_hides_after_an_add():
    model = as_if_trained(Residual())
    model.mix_norm.bias.data[0] = -500
    prepared = calibrated(model, x := images())
    assert prepared.ranges["mix/add/left"][0] > -2 * prepared.ranges["mix/add/right"][1]
    assert distance(prepared(x), model(x)) < 0.02


def test_calibration_shows_progress(monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(progress, "_audience", lambda: screen)
    monkeypatch.setattr(progress, "PATIENCE", 0)
    calibrate(prepare(nn.Linear(2, 2), x := torch.ones(1, 2)), [x, x])
    assert "eagertrace calibrates Linear: batch 1/2" in screen.getvalue()


def test_the_report_points_at_the_layer_to_skip():
    model, x = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3))), torch.randn(64, 16)
    x[:, 0] *= 1000
    model[0].weight.data[:, 0] = 0
    errors = report(calibrated(model, x), x)
    worst, *others = errors
    assert worst == "0" and errors[worst] > 10 * max(map(errors.get, others))
    assert f"{errors.total:.3%}" in str(errors).splitlines()[-1]
    assert report(calibrated(model, x, skip=worst), x).total < errors.total / 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 9}, "from 2 to 8"),
        ({"bits": 1}, "from 2 to 8"),
        ({"quant_delay": -1}, "number of steps"),
        ({"skip": ["haed"]}, "no layer 'haed' to skip. Some are head"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        prepare(Residual(), images(), **options)


def test_bad_uses():
    prepared = prepare(Residual(), x := images())
    for function in (et.quantize.convert, report):
        with pytest.raises(RuntimeError, match="No range has been seen for stem/input"):
            function(prepared, x)
        with pytest.raises(TypeError, match="what prepare returns"):
            function(Residual(), x)
    with pytest.raises(ValueError, match="no batches"):
        calibrate(prepared, [])
    with pytest.raises(ValueError, match="Batch 2 gives NaN or infinity at stem/input"):
        calibrate(prepared, [x, x / 0])
    assert prepared.ranges["stem/input"][2] == 0
    with pytest.raises(ValueError, match="no convolution and no linear layer"):
        prepare(nn.ReLU(), x)


def test_the_step_is_saved_with_its_graph(tmp_path):
    graph = et.Graph()
    with et.scope("outer"):
        assert graph.run(et.quantize.step(graph)) == 1
    graph.save(tmp_path / "step.graph")
    loaded = et.load(tmp_path / "step.graph")
    assert loaded.run(et.quantize.step(loaded)) == 2
    assert len(loaded.nodes) == len(graph.nodes)

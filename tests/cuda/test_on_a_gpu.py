"""CUDA graphs on a real GPU. `pytest --device cuda` also runs the contract and the op samples."""

import copy

import pytest
import torch
from compiled import native_programs
from support import as_if_trained, floats, replays_like_eager
from torch import nn
from torch.testing import assert_close

import eagertrace as et
from eagertrace import ops, trace

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("error::eagertrace.TraceWarning"),
]


def busy(x):
    return (x.sin() * 2 + 1).cos().exp()


def is_graphed(traced):
    return "read in place" in traced.explain() or "copied in" in traced.explain()


def test_eager_ops_variables_and_slots():
    weight = et.variable(torch.ones(3, device="cuda"), name="weight")
    assert et.create_zeros_slot(weight, "momentum").is_cuda
    assert ops.add(weight, [1.0, 2.0, 3.0]).tolist() == [2, 3, 4]


@torch.no_grad()
def test_model_follows_its_weights():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 2)
    model = as_if_trained(nn.Sequential(*layers)).cuda()
    traced, inputs = trace(model), torch.randn(4, 2, 3, 8, 8, device="cuda")
    for change in (lambda w: w.data.mul_(2), lambda w: setattr(w, "data", -w), lambda w: None):
        assert_close([traced(x) for x in inputs], [model(x) for x in inputs], rtol=1e-3, atol=1e-3)
        change(model[0].weight)
    assert is_graphed(traced)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_of_varying_length_is_one_graph(dtype):
    layer = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True).cuda()

    def gradients(x):
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype is torch.bfloat16):
            loss = layer(x).square().mean()
        return torch.autograd.grad(loss, list(layer.parameters()))

    def run(function):
        torch.manual_seed(0)
        return [function(torch.randn(2, length, 64, device="cuda")) for length in [8, 24] * 6]

    traced = trace(gradients)
    assert_close(run(traced), run(gradients), rtol=2e-2, atol=1e-3)
    assert is_graphed(traced) and "attention" not in traced.explain()


def test_mix_of_devices():
    traced = replays_like_eager(lambda x: busy(busy(busy(x).cuda()).cpu()), floats(4, 5))
    assert is_graphed(traced) and native_programs(traced)


def test_random_stream_is_eagers():
    def noisy(x):
        return busy(nn.functional.dropout(x, 0.5)) + torch.randn_like(x)

    def run(function):
        torch.manual_seed(0)
        x = torch.ones(1000, device="cuda")
        return [function(x) for _ in range(5)], torch.rand(3, device="cuda")

    assert_close(run(trace(noisy)), run(noisy))


def test_callers_stream_is_respected():
    traced, results = trace(busy), []
    for n in range(8):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros(1 << 20, device="cuda")
            for _ in range(200):
                x += n
            results.append((traced(x), busy(x)))
    torch.cuda.synchronize()
    assert_close(*zip(*results))


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam, torch.optim.RMSprop])
def test_training_step(optimizer):
    def train(model, decorate):
        torch.manual_seed(0)
        stepper = optimizer(model.parameters(), 0.01)

        @decorate
        def step(x):
            stepper.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            stepper.step()
            return loss.detach()

        for x in torch.randn(10, 16, 4, device="cuda"):
            step(x)
            stepper.param_groups[0]["lr"] *= 0.8
        return model.state_dict(), stepper.state_dict()["state"]

    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 1)).cuda()
    expected = train(copy.deepcopy(model), lambda step: step)
    assert_close(train(model, trace), expected, rtol=1e-3, atol=1e-4)


def test_shapes_share_their_working_memory():
    traced = trace(lambda x: busy(x[:, None] * x).sum(1))
    for size in range(4096, 4088, -1):
        for _ in range(4):
            traced(torch.ones(size, device="cuda"))
        if size == 4096:
            after_one = torch.cuda.memory_reserved()
    assert torch.cuda.memory_reserved() < 1.5 * after_one


def test_saved_graph_loads_onto_the_gpu(tmp_path):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(5, 3)
    with torch.no_grad():
        et.capture(model, x).save(path := tmp_path / "model.safetensors")
        graph = et.load(path, device="cuda")
        for _ in range(3):
            assert_close(graph(x.cuda()).cpu(), model(x), rtol=1e-3, atol=1e-3)

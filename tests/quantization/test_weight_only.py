import copy
import io
import math
import pickle

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from compiled import left_to_torch
from torch import nn
from torch.testing import assert_close

import eagertrace as et
from eagertrace.ops.weight_only import quantize_weight

BITS = pytest.mark.parametrize("bits", [8, 4])


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 3


class Affine(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) / 8)
        self.bias = nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return torch.addmm(self.bias, x.flatten(0, -2), self.weight).view(*x.shape[:-1], -1)


class Model(nn.Module):
    def __init__(self, words=50, width=70):
        super().__init__()
        self.embed, self.head = Scaled(words, width), nn.Linear(width, words, bias=False)
        self.body = nn.Sequential(nn.Linear(width, 33), nn.SiLU(), Affine(33, width))
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.body(self.embed(ids)).to(self.head.weight.dtype))


def ids(*shape):
    return torch.randint(50, shape)


def saved(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return file


def as_floats(model, small):
    """The float model, with the weights that the small one has."""
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        path, _, key = name.rpartition(".")
        weight.data = getattr(small.get_submodule(path), key).detach().contiguous()
    return model


@BITS
def test_it_is_the_same_model_with_rounded_weights(bits):
    model, x = Model(), ids(2, 5)
    before, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    small = et.quantize.weights(model, bits)
    assert type(small) is Model and isinstance(small.embed, Scaled)
    assert small.head.quantized_weight is small.embed.quantized_weight
    assert all(weight.ndim == 1 for weight in small.parameters())
    assert_close(small(x), as_floats(model, small)(x), rtol=1e-4, atol=1e-4)
    assert small.head(small.embed(ids(0, 5))).shape == (0, 5, 50)
    small.body[0].bias.data.zero_()
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert type(model.head) is nn.Linear and torch.equal(torch.get_rng_state(), stream)


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
@pytest.mark.parametrize(("bits", "error"), [(8, 0.0057), (4, 0.08)])
def test_the_error_on_normal_weights(bits, error, size):
    """Sixteen even levels would lose 0.086."""
    weight = torch.randn(200, 256)
    weight[0] = 0
    found = et.ops.dequantize_weight(*quantize_weight(weight * size, bits, 32), 256) / size
    assert not found[0].any()
    assert (found - weight).norm() < error * weight.norm()


@BITS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@torch.no_grad()
def test_one_native_program_serves_all_lengths(bits, dtype):
    small = et.quantize.weights(Model().to(dtype), bits)
    traced = et.trace(small, strict=True)
    for length in (2, 2, 3, 4, 5, 6, 7, 9, 40):
        wanted = small(x := ids(1, length))
        tolerance = (1e-5 if dtype is torch.float32 else 0.02) * wanted.abs().max().item()
        assert_close(traced(x), wanted, rtol=0, atol=tolerance)
    assert traced.stats.captures == 2 and not left_to_torch(traced)
    optimized = traced.graph.optimize()
    assert optimized.count("weight_only_linear") == 3 and not optimized.count("dequantize_weight")
    with pytest.raises(IndexError):
        traced(ids(1, 5) + 50)


@BITS
def test_it_saves_and_loads_at_the_narrow_size(bits, tmp_path):
    model, x = Model(4000, 128), ids(2, 5)
    small, limit = et.quantize.weights(model, bits), (bits + 1) / 32
    limit *= len(saved(model.state_dict()).getvalue())
    assert len(saved(small.state_dict()).getvalue()) < limit
    other = et.quantize.weights(Model(4000, 128), bits)
    other.load_state_dict(torch.load(saved(small.state_dict())))
    for twin in (other, pickle.loads(pickle.dumps(small)), copy.deepcopy(small)):
        assert torch.equal(twin(x), small(x))
        assert twin.head.quantized_weight is twin.embed.quantized_weight

    with torch.no_grad():
        et.capture(small, x, dynamic={"ids": {1: "length"}}).save(path := tmp_path / "small.graph")
        assert path.stat().st_size < limit
        assert_close(et.load(path)(x := ids(2, 7)), small(x), rtol=1e-4, atol=1e-3)


@BITS
@torch.no_grad()
def test_it_exports_to_onnx_at_the_narrow_size(bits, tmp_path):
    model, x = Model(8192, 64), ids(2, 5)
    small = et.quantize.weights(model, bits)
    et.capture(small, x).to_onnx(path := tmp_path / "small.onnx")
    assert path.stat().st_size < (bits + 1) / 32 * model.embed.weight.nbytes
    (found,) = onnxruntime.InferenceSession(path).run(None, {"ids": x.numpy()})
    assert_close(torch.from_numpy(found), small(x), rtol=1e-4, atol=1e-3)


@torch.no_grad()
def test_the_quiet_columns_of_a_vocabulary_are_rounded_finely():
    model, x, hidden = Model(8192, 32), ids(2, 5), torch.randn(3, 32)
    model.embed.weight[:, 7:9] *= 0.003
    model.embed.weight[:, 7] += 3
    hidden[:, 7:9] = 1000
    small = et.quantize.weights(model, 4)
    assert (small.head(hidden) - model.head(hidden)).std() < 2
    assert_close(small(x), as_floats(model, small)(x), rtol=1e-4, atol=1e-3)

    traced = et.trace(lambda x: F.linear(x, small.embed.weight), strict=True)
    for _ in range(2):
        assert_close(traced(hidden), small.head(hidden), rtol=1e-5, atol=1e-3)
    assert not traced.graph.optimize().count("dequantize_weight")


def test_loading_other_weights_shows_in_the_next_replay():
    small, other = (et.quantize.weights(nn.Linear(40, 9), 4) for _ in range(2))
    traced, x = et.trace(small, strict=True), torch.randn(2, 40)
    traced(x), traced(x)
    small.load_state_dict(other.state_dict())
    assert_close(traced(x), other(x))


def test_it_follows_the_dtype_of_the_model():
    small = et.quantize.weights(Model()).double()
    assert small(ids(3)).dtype is small.head.weight.dtype is torch.float64


def test_gradients_reach_the_parameters_that_are_left():
    model = Model()
    small, x = et.quantize.weights(model, 4), ids(2, 5)

    def gradient(model, x):
        return torch.autograd.grad(model(x).square().mean(), model.body[0].bias)

    traced = et.trace(gradient, strict=True)
    for _ in range(3):
        assert_close(traced(small, x), gradient(as_floats(model, small), x), rtol=1e-3, atol=1e-2)


def test_layers_that_read_their_childrens_weights():
    layer, x = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(), torch.randn(2, 5, 32)
    small = et.quantize.weights(layer)
    traced = et.trace(small, strict=True)
    with torch.no_grad():
        for _ in range(3):
            assert_close(traced(x), as_floats(layer, small)(x))


def test_a_skipped_layer_and_those_tied_to_it_stay_in_float():
    small = et.quantize.weights(Model(), 4, skip=["head", "body.[0]"])
    assert small.head.weight is small.embed.weight and type(small.body[0]) is nn.Linear
    mixed = et.quantize.weights(small, 8)
    assert (mixed.body[2].quantized_weight.bits, mixed.head.quantized_weight.bits) == (4, 8)


def test_an_embedding_that_writes_to_its_weight_stays_in_float():
    small = et.quantize.weights(nn.Sequential(nn.Embedding(9, 4, max_norm=1), nn.Linear(4, 4)))
    assert type(small[0]) is nn.Embedding


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"bits": 5}, ValueError, "bits is 8 or 4, not 5"),
        ({"bits": 8.0}, ValueError, "bits is 8 or 4, not 8.0"),
        ({"group_size": 0}, ValueError, "group_size is a positive integer"),
        ({"skip": "haed"}, ValueError, "no layer 'haed' to skip. Some are head"),
        ({"skip": [0]}, TypeError, "skip takes the names of layers"),
        ({"model": F.relu}, TypeError, "weights takes a module"),
        ({"model": nn.ReLU()}, ValueError, "ReLU has no linear layer"),
        ({"model": nn.Linear(2, 2, device="meta")}, ValueError, "weight has no values yet"),
    ],
)
def test_bad_arguments(options, error, text):
    with pytest.raises(error, match=text):
        et.quantize.weights(**{"model": Model()} | options)


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
def test_a_weight_that_is_not_finite_is_named(special):
    model = Model()
    model.body[0].weight.data[3, 4] = special
    with pytest.raises(ValueError, match=r"weight of body\.0 is not finite"):
        et.quantize.weights(model)


def test_codes_and_scales_that_do_not_match_are_refused():
    codes, scales = quantize_weight(torch.randn(5, 64), 4, 32)
    for args in ((codes[:4], scales, 64), (codes[:, :9], scales, 9), (codes, scales, 65)):
        with pytest.raises(ValueError, match=r"[cC]odes"):
            et.ops.dequantize_weight(*args)

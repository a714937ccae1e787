"""Converted graphs: what they hold, how close they are to the simulation, and their files."""

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import transformers
from quantizable import Residual, calibrated, distance, images, names
from support import as_if_trained
from torch import nn
from torch.testing import assert_close

import eagertrace as et
from eagertrace.quantize import calibrate, convert, prepare


def test_activations_stay_codes_between_layers():
    prepared = calibrated(as_if_trained(Residual(dropout=0.5)), x := images())
    graph = convert(prepared, x)
    assert [name.removeprefix("quantized_") for name in names(graph)] == [
        *("quantize", "conv", "max_pool", "conv", "conv", "conv", "add", "view", "linear", "linear")
    ]
    assert {node.output.dtype for node in graph.nodes[:-1]} == {torch.uint8}
    weights = [value for value in graph.constants if len(value.shape) > 1]
    assert [value.dtype for value in weights] == [torch.int8] * 5
    expected = graph.run(graph.outputs[0].name, {"x": x})
    assert distance(expected, prepared(x)) < 0.005
    for _ in range(3):
        assert torch.equal(graph(x), expected)
    (entry,) = graph.session.whole.cache.entries
    assert (entry.hits, {node.op.name for node in entry.replay.compiled[0]}) == (3, {"native"})

    for weight in prepared.parameters():
        weight.data.zero_()
    assert torch.equal(graph(x), expected)


class Calling(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


LAYERS = {
    "conv1d": lambda: (nn.Conv1d(3, 6, 4, padding="same", groups=3), (2, 3, 9)),
    "conv3d": lambda: (nn.Conv3d(2, 4, 2, stride=2), (1, 2, 4, 5, 6)),
    "unbatched": lambda: (nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), (3, 6, 6)),
    "norm": lambda: (nn.Sequential(nn.Linear(7, 9), nn.BatchNorm1d(9)), (30, 7)),
    "sequence": lambda: (nn.Linear(7, 9), (2, 5, 7)),
    "weight_norm": lambda: (nn.utils.parametrizations.weight_norm(nn.Linear(7, 9)), (9, 7)),
    "product": lambda: (Calling(lambda x, layer: x @ layer.weight, nn.Linear(9, 7)), (9, 7)),
    "pool": lambda: (nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2)), (2, 3, 9, 9)),
    "copy": lambda: (Calling(lambda x, f: f(x).T.contiguous(), nn.Linear(7, 9)), (9, 7)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("bits", "name"), [*zip([8, 4, 2] * 3, LAYERS)])
def test_a_layer_is_within_one_step_of_its_simulation(bits, name):
    layer, shape = LAYERS[name]()
    model = as_if_trained(nn.Sequential(layer, nn.ReLU6(inplace=True)))
    prepared = calibrated(model, x := torch.randn(shape), bits=bits)
    (state,) = (state for name, state in prepared.ranges.named_buffers() if "output" in name)
    graph = convert(prepared, x)
    assert names(graph)[-1] == "dequantize" and "hardtanh" not in names(graph)
    steps = (graph(x) - prepared(x)).abs() / (state[1] / (2**bits - 1))
    assert steps.max() < 1.001 and steps.mean() < 0.01


def test_skipped_layers_stay_in_float():
    prepared = calibrated(as_if_trained(Residual()), x := images(), skip=["stem", "h*"])
    graph = convert(prepared, x)
    assert [graph.count(name) for name in ("conv2d", "linear", "quantized_conv")] == [1, 2, 3]
    assert distance(graph(x), prepared(x)) < 0.005


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_an_outsized_channel_is_shrunk_between_layers(groups):
    first, second = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=groups, bias=False)
    model = nn.Sequential(first, nn.ReLU(), nn.MaxPool2d(2), second)
    first.weight.data[5] *= 100
    second.weight.data.view(groups, -1, 8 // groups, 9)[5 * groups // 8, :, 5 % (8 // groups)] /= (
        100
    )
    prepared = calibrated(model, x := images())
    assert prepared.ranges["0/gains"].argmin() == 5
    assert distance(convert(prepared, x)(x), prepared(x)) < 0.002
    assert distance(prepared(x), model(x)) < 0.02
    assert distance(calibrated(model, x, per_channel=False)(x), model(x)) > 0.1


def test_a_dead_channel_and_a_dead_layer():
    model = as_if_trained(Residual())
    model.mix_norm.weight.data[0] = 0
    model.hidden.bias.data.fill_(-99)
    prepared = calibrated(model, x := images())
    assert_close(convert(prepared, x)(x), model(x))


def test_dropout_that_stays_on_in_evaluation_is_not_clipped():
    model = Calling(
        lambda x, a, b: b(F.dropout(a(x).relu(), 0.8)), nn.Linear(9, 9), nn.Linear(9, 9)
    )
    prepared = calibrated(model, x := torch.randn(200, 9))
    graph, stream = convert(prepared, x), torch.get_rng_state()
    expected = model(x)
    torch.set_rng_state(stream)
    assert distance(graph(x), expected) < 0.03


def test_torchs_attention_layers():
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval().requires_grad_(False)
    prepared = calibrated(model, x := torch.randn(1, 5, 16))
    graph = convert(prepared, x)
    assert (graph.count("quantized_linear"), graph.count("quantized_add")) == (4, 0)
    assert distance(graph(x), model(x)) < 0.02
    assert torch.backends.mha.get_fastpath_enabled()


def test_files_at_any_batch_size(tmp_path):
    def forward(x, first, norm, second, head):
        y = norm(first(x)).relu_()
        y += second(F.pad(y, [0, 1, 0, 1]))
        return head(F.max_pool2d(y.relu_(), 2).mean((2, 3)))

    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 2), nn.Linear(8, 5)
    prepared = calibrated(as_if_trained(Calling(forward, *layers)), images(), bits=6)
    graph = convert(prepared, images(), dynamic={"x": {0: "batch"}})
    graph.save(tmp_path / "int8.graph")
    graph.to_onnx(tmp_path / "int8.onnx")
    onnx.checker.check_model(tmp_path / "int8.onnx", full_check=True)
    operators = {node.op_type for node in onnx.load(tmp_path / "int8.onnx").graph.node}
    assert {"QuantizeLinear", "DequantizeLinear", "Conv"} <= operators
    loaded = et.load(tmp_path / "int8.graph")
    session = onnxruntime.InferenceSession(tmp_path / "int8.onnx")
    assert names(loaded) == names(graph) and graph.count("quantized_add") == 1
    for x in (images(1), images(9)):
        assert distance(graph(x), prepared(x)) < 0.01
        assert_close(loaded(x), graph(x))
        assert distance(torch.tensor(session.run(None, {"x": x.numpy()})[0]), graph(x)) < 0.02


@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("weight_scale", torch.ones(3)),
        ("bias", torch.ones(4, 1)),
        ("bias", torch.ones(4).double()),
        ("weight", torch.ones(4, 3, 3, 3)),
        ("weight", torch.ones(4, 5, 3, 3, dtype=torch.int8)),
        ("padding", [-1, 0, 1, 0]),
        ("padding", [0, 0]),
        ("stride", [0, 1]),
        ("dilation", [1]),
        ("groups", 3),
        ("input_grid", [1.0, 256]),
        ("grid", [0.0, 0]),
        ("grid", [1.0, 0, 9, 3]),
    ],
)
def test_a_file_with_arguments_that_do_not_fit_is_never_compiled(name, argument, tmp_path):
    graph = convert(calibrated(nn.Conv2d(3, 4, 3), x := images()), x)
    node = graph.nodes[-1]
    argument = graph.constant(argument) if torch.is_tensor(argument) else argument
    node.become(node.op, node.args | {name: argument})
    graph.save(tmp_path / "wrong.graph")
    loaded = et.load(tmp_path / "wrong.graph")
    for _ in range(2):
        with pytest.raises((TypeError, ValueError, RuntimeError)):
            loaded(x)
    assert not loaded.session.whole.cache.entries


def test_a_file_cannot_pass_a_result_off_as_a_list_of_smaller_ones(tmp_path):
    graph = convert(calibrated(nn.Conv2d(3, 4, 3), x := images(1)), x)
    graph.nodes[-1].unpacks = True
    graph.save(tmp_path / "wrong.graph")
    with pytest.raises(et.FormatError, match="quantized_conv does not have 1 results"):
        et.load(tmp_path / "wrong.graph")


def resnet():
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 16], "depths": [1, 1], "num_labels": 40}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    return model, {"pixel_values": torch.randn(2, 3, 32, 32)}


def bert():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 50}
    config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    mask = (torch.arange(7) < torch.tensor([[7], [4]])).long()
    inputs = {"input_ids": torch.randint(50, (2, 7)), "attention_mask": mask}
    return transformers.BertForSequenceClassification(config), inputs


@pytest.mark.parametrize("make", [resnet, bert])
def test_hugging_face_models(make):
    model, inputs = make()
    prepared = prepare(model, **inputs)
    prepared(**inputs, labels=torch.tensor([0, 1])).loss.backward()
    assert all(weight.grad is not None for weight in prepared.parameters())
    calibrate(prepared, [inputs]).eval()
    graph, expected = convert(prepared, **inputs), prepared.model(**inputs)
    assert {"conv2d", "linear", "batch_norm", "relu"}.isdisjoint(names(graph))
    for found in (prepared(**inputs), graph(**inputs)):
        assert type(found) is type(expected)
        assert distance(found.logits, expected.logits) < 0.05


@pytest.mark.parametrize("skip", [(), ["0"]])
def test_an_embedding_is_stored_narrow_unless_it_is_skipped(skip, tmp_path):
    model, ids = (
        nn.Sequential(nn.Embedding(2000, 60), nn.Linear(60, 4)),
        torch.randint(2000, [9, 9]),
    )
    prepared = et.quantize.prepare(model, ids, skip=skip)
    et.quantize.calibrate(prepared, [ids])
    et.quantize.convert(prepared, ids).save(path := tmp_path / "int8.graph")
    assert (path.stat().st_size < 0.3 * model[0].weight.nbytes) == (not skip)
    assert (et.load(path)(ids) - model(ids)).norm() < 0.03 * model(ids).norm()

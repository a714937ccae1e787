"""Small inputs on which an ONNX file easily differs from eager. Each stands for a kind of fault."""

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from shipped import exported
from torch import nn, tensor
from torch.testing import assert_close

import eagertrace as et
from eagertrace import ops


def zeroed_columns(x):
    y = x.clone()
    y[:, tensor([0, 2])] = 0
    return y


def compared_in_place(x):
    y = x.long()
    return y.lt_(x)


TENTHS = tensor([0.1, 0.3, 0.7])
RAMP = torch.arange(32.0).view(1, 2, 4, 4)
WITH_NAN = tensor([[1.0, torch.nan, torch.inf, 2.0], [-torch.inf, 3.0, 3.0, 0.0]])
EXPORTS = {
    "nearest": (lambda x: F.interpolate(x, 64), torch.arange(14.0).view(1, 1, 14)),
    "bilinear, scaled": (
        lambda x: F.interpolate(x, scale_factor=0.7, mode="bilinear"),
        torch.rand(1, 1, 90, 90),
    ),
    "floor division": (lambda x: x // 0.1, tensor([1, 0.5, 6])),
    "dilated transpose": (
        nn.ConvTranspose1d(1, 1, 3, dilation=2, output_padding=1),
        torch.rand(1, 1, 5),
    ),
    "integer relu": (torch.relu, tensor([-1, 2])),
    "unsigned negation": (torch.neg, tensor([1, 2], dtype=torch.uint8)),
    "half over a large number": (lambda x: x / 1e5, tensor([6e4]).half()),
    "last window": (
        lambda x: F.group_norm(F.max_pool2d(x, 2, 2, 1, ceil_mode=True), 1),
        torch.rand(1, 1, 5, 5),
    ),
    "any of nothing": (lambda x: (x[:0] > 0).any(0), torch.ones(3, 2)),
    "log of sigmoid": (lambda x: x.sigmoid().log(), tensor([-20.0])),
    "assigned columns": (zeroed_columns, torch.ones(2, 3)),
    "windows": (lambda x: x.unfold(2, 2, 1) * 2, RAMP),
    "patches": (lambda x: F.unfold(x, 2), RAMP),
    "grid": (lambda x: F.grid_sample(x, x.movedim(1, 3).sin(), align_corners=False), RAMP),
    "diagonal": (lambda x: x.diagonal(0, 2, 3) * 2, RAMP),
    "unshuffle": (lambda x: F.pixel_unshuffle(x, 2), RAMP),
    "segment maximum": (lambda x: x.scatter_reduce(0, tensor([0, 0, 1]), x, "amax"), TENTHS),
    "nearest, exact": (lambda x: F.interpolate(x, (7, 3), mode="nearest-exact"), RAMP),
    "running product": (lambda x: x.cumprod(0), TENTHS),
    "norm of halves": (lambda x: x.norm(), tensor([300.0, 400.0]).half()),
    "rms of halves": (lambda x: F.rms_norm(x, [2]), tensor([300.0, 300.0]).half()),
    "groups of halves": (lambda x: F.group_norm(x, 1), tensor([[300.0, -300.0]]).half()),
    "one infinite pixel": (lambda x: F.adaptive_avg_pool2d(x, 3), RAMP.log()),
    "large correction": (lambda x: x.var(correction=5), TENTHS),
    "blank image": (lambda x: F.group_norm(x, 1), torch.full((1, 3, 32, 32), 254.3)),
    "sorted bools": (lambda x: x.sort().indices, tensor([True, False, True, False])),
    "maximum with NaN": (lambda x: x.amax(1) + x.argmax(1), WITH_NAN),
    "pooled NaN": (lambda x: F.max_pool1d(x[None], 2, 1), WITH_NAN),
    "infinity above a bound": (lambda x: x.clamp(min=0), WITH_NAN),
    "log softmax with NaN": (lambda x: x.log_softmax(1), WITH_NAN.double()),
    "order with NaN": (lambda x: x.argsort(descending=True), WITH_NAN),
    "large sum": (torch.sum, tensor([2**62 + 1, 2])),
    "large product": (torch.prod, tensor([3**19, 3**19, 3**19])),
    "large power": (lambda x: x**39, tensor([3, -1])),
    "tail of erfc": (lambda x: x.erfc().log(), tensor([1.0, 2.0, 6.0])),
    "reciprocal in a product": (lambda x: (x + 0) * (1 / x.exp()), TENTHS),
    "compared in place": (compared_in_place, tensor([1.5, 2.0])),
}


@pytest.mark.filterwarnings("ignore:var.*degrees of freedom")
@pytest.mark.parametrize("name", EXPORTS)
def test_export(name, tmp_path):
    function, x = EXPORTS[name]
    with torch.no_grad():
        (result,) = exported(et.capture(function, x), tmp_path)(x)
        exact = {"rtol": 0, "atol": 0} if not result.is_floating_point() else {}
        assert_close(result, function(x), **{"rtol": 1e-4, "atol": 1e-4} | exact, equal_nan=True)


ON_NO_ROWS = {
    "any": lambda x: (x > 0).any(0),
    "all": lambda x: (x > 0).all(0),
    "mean": lambda x: x.mean(0),
    "var": lambda x: x.var(0),
    "sum": lambda x: x.sum(-2),
    "prod": lambda x: x.prod(0),
    "logsumexp": lambda x: x.logsumexp(0),
    "roll": lambda x: x.roll(1, 0),
    "cumprod": lambda x: x.cumprod(0),
}


@pytest.mark.filterwarnings("ignore:var.*degrees of freedom")
@pytest.mark.parametrize("name", ON_NO_ROWS)
def test_a_named_size_may_leave_nothing(name, tmp_path):
    def function(x):
        return ON_NO_ROWS[name](x[1:])

    graph = et.capture(function, torch.randn(5, 2), dynamic={"x": {0: "n"}})
    run, x = exported(graph, tmp_path), torch.randn(1, 2)
    try:
        graph(x)
    except et.CheckFailed:
        with pytest.raises(Exception, match=r"test_onnx_answers\.py"):
            run(x)
    else:
        assert_close(run(x), [function(x)], equal_nan=True)


@pytest.mark.parametrize("wanted", [{"scale_factor": 0.7}, {"size": (7, 9)}], ids=["scale", "size"])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bicubic", "antialiased"])
def test_images_of_any_size_are_resized(mode, wanted, tmp_path):
    how = {"mode": "bilinear", "antialias": True} if mode == "antialiased" else {"mode": mode}

    def function(x):
        return F.interpolate(x, **wanted, **how)

    graph = et.capture(function, torch.ones(1, 2, 8, 5), dynamic={"x": {2: "height", 3: "width"}})
    run = exported(graph, tmp_path)
    for x in torch.rand(1, 2, 3, 90), torch.rand(1, 2, 14, 9):
        assert_close([graph(x), *run(x)], [function(x)] * 2, rtol=1e-4, atol=1e-4)


def test_a_shape_that_was_taken_as_fixed_is_checked(tmp_path):
    graph = et.capture(
        lambda x: torch.linalg.inv(x), torch.ones(0, 3, 3), dynamic={"x": {1: "n", 2: "n"}}
    )
    with pytest.raises(et.FormatError, match="linalg_inv_ex"):
        graph.to_onnx(tmp_path / "model.onnx")


def test_a_size_that_depends_on_values_is_a_check_on_them(tmp_path):
    graph = et.capture(lambda x: x[x > 0.2] * 2, TENTHS, dynamic={"x": {0: "n"}})
    with pytest.raises(et.FormatError, match="keep_checks"):
        graph.to_onnx(tmp_path / "model.onnx")
    run = exported(graph, tmp_path, keep_checks=True)
    assert_close(run(tensor([1.0, 0, 2, 3, 0])), [tensor([2.0, 4, 6])])


def test_a_mean_over_channels_last_images_serves_a_batch_of_one(tmp_path):
    def function(x):
        return F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1)

    graph, x = (
        et.capture(function, torch.ones(3, 4, 5, 2), dynamic={"x": {0: "n"}}),
        torch.rand(1, 4, 5, 2),
    )
    assert_close([graph(x), *exported(graph, tmp_path)(x)], [function(x)] * 2)


@pytest.mark.parametrize("is_branch", [False, True])
def test_a_named_size_may_be_the_sum_of_others(is_branch, tmp_path):
    def function(old, new, mask):
        if is_branch and mask.shape[0] != old.shape[0] + new.shape[0]:
            raise ValueError
        scale = 2 if new.shape[0] > 1 and mask is None else 3
        return torch.cat([old, new]) * scale * (mask.sum() if is_branch else mask)

    dynamic = {name: {0: name} for name in ("old", "new", "mask")}
    graph = et.capture(function, *map(torch.ones, (5, 3, 8)), dynamic=dynamic)
    run, inputs = exported(graph, tmp_path), [torch.rand(size) for size in (9, 1, 10)]
    assert_close([graph(*inputs), *run(*inputs)], [function(*inputs)] * 2)
    with pytest.raises(et.CheckFailed):
        graph(*map(torch.ones, (5, 3, 7)))


def test_results_keep_their_order_and_number(tmp_path):
    def function(x):
        y = x + 1
        return x, y, y

    assert_close(exported(et.capture(function, TENTHS), tmp_path)(TENTHS), list(function(TENTHS)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.interpolate(x, (5, 1), mode="bilinear", antialias=True),
        lambda x: F.grid_sample(x, x.movedim(1, 3), "nearest", "reflection", align_corners=False),
    ],
)
def test_sampling_that_a_runtime_would_do_otherwise_is_refused(function, tmp_path):
    with pytest.raises(et.FormatError, match=r"test_onnx_answers\.py:\d+"):
        et.capture(function, torch.rand(1, 2, 4, 4)).to_onnx(tmp_path / "model.onnx")


def test_a_size_that_decides_the_count_of_copies_is_fixed():
    with pytest.raises(et.TraceError, match="fixes the size n"):
        et.capture(lambda x: torch.unbind_copy(x)[-1], torch.ones(3, 2), dynamic={"x": {0: "n"}})


def test_a_dtype_that_no_runtime_has_is_refused(tmp_path):
    x = torch.ones(1, 1, 3, dtype=torch.float64)
    graph = et.capture(lambda x: F.conv1d(x, x), x)
    with pytest.raises(et.FormatError, match=r"test_onnx_answers\.py:\d+.*Conv .* torch.float64"):
        graph.to_onnx(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("Softsine", "no operator 'Softsine'"),
        ("Not", "Not does not run in torch.float32"),
        (lambda onnx, x: onnx("Elu", x, beta=1.0), "rejects the Elu"),
        (lambda onnx, x: x.unsqueeze(0), r"would give the shape \(1, 3\)"),
    ],
)
def test_a_form_is_checked_against_the_schema(form, text, tmp_path):
    @ops.define
    def badly_exported(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    badly_exported.exports(form)
    with pytest.raises(et.FormatError, match=text):
        et.capture(lambda x: badly_exported(x), TENTHS).to_onnx(tmp_path / "model.onnx")


def test_a_model_in_float16_multiplies_in_float16(tmp_path):
    model, x = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 3)).half(), tensor([1, 8])
    assert_close(exported(et.capture(model, x), tmp_path)(x), [model(x)], rtol=2e-3, atol=2e-3)
    assert "Cast" not in {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node}


@pytest.mark.parametrize("layer", [nn.Linear(2, 1, bias=False), nn.Conv1d(2, 1, 1, bias=False)])
def test_exported_int8_does_not_saturate(layer, tmp_path):
    """Without VNNI two full-range products overflow int16, but only if the weights are signed."""
    x = torch.ones(layer.weight.shape)
    nn.init.ones_(layer.weight)
    prepared = et.quantize.prepare(layer.eval(), x)
    et.quantize.calibrate(prepared, [x])
    (result,) = exported(et.quantize.convert(prepared, x), tmp_path)(x)
    assert_close(result.flatten(), tensor([2.0]), rtol=0.02, atol=0)
    initializers = onnx.load(tmp_path / "model.onnx").graph.initializer
    assert onnx.TensorProto.INT8 not in {each.data_type for each in initializers}
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.x64quantprecision", "1")
    onnxruntime.InferenceSession(tmp_path / "model.onnx", settings)

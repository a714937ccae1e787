"""Integer kernels give exactly the codes of the ops' own kernels, on every instruction set."""

import random
from unittest import mock

import pytest
import torch
from compiled import left_to_torch
from tiled import check, lowered, reason_for_declining
from torch.nn import Parameter

import eagertrace as et
from eagertrace import ops
from eagertrace.graph.codegen.cpu.int8_dot import per_word
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.loops.steps import steps_of
from eagertrace.graph.codegen.region_builder import RegionBuilder
from eagertrace.graph.runtime import driver

WEIGHTS = ["weight", "weight_scale", "bias"]
TARGETS = dict(jit.available_targets())
HOST = next(iter(TARGETS.values()))
if HOST.isa == "avx512" and per_word(HOST) == 4:
    TARGETS["avx512 without vnni"] = HOST._replace(cpu="x86-64-v4", features="")
    TARGETS["vnni on 256 bits"] = HOST._replace(isa="avx2", vector_bytes=32, registers=16)


def on(names):
    @pytest.fixture(params=names)
    def fixture(request):
        with mock.patch.object(jit, "target", lambda: TARGETS[request.param]):
            yield

    return fixture


main_targets, all_targets = on(list(TARGETS)[:2]), on(list(TARGETS))


def codes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def layer(*shape, fill=None):
    """A weight, its scales and a bias, whose results spread over a grid with a scale of 1."""
    weight = torch.randint(-128, 128, shape, dtype=torch.int8)
    weight = weight if fill is None else weight.fill_(fill)
    scale = (torch.rand(shape[0]) + 0.5) / weight[0].numel() ** 0.5 / 10
    return [Parameter(x, False) for x in (weight, scale, torch.randn(shape[0]))]


def random_convolution(seed, depthwise):
    draw, rank = random.Random(seed), 1 + seed % 3
    kernel, stride, before, after, dilation = (
        [draw.choice(sizes) for _ in range(rank)]
        for sizes in ([1, 2, 3, 5], [1, 1, 2, 3], [0, 1, 3], [0, 1, 2], [1, 1, 2])
    )
    groups = draw.choice([2, 16, 21, 40] if depthwise else [1, 1, 2])
    inputs, outputs = (
        (1, 1) if depthwise else (draw.choice([1, 3, 8, 71]), draw.choice([4, 16, 37]))
    )
    sizes = [(k - 1) * d + draw.randint(1, 24 // rank) for k, d in zip(kernel, dilation)]
    input = codes(draw.randint(1, 2), groups * inputs, *sizes)
    if seed % 2:
        input = input.movedim(1, -1).contiguous().movedim(-1, 1)
    options = {"stride": stride, "padding": before + after, "dilation": dilation, "groups": groups}
    options["grid"] = draw.choice([None, [1.0, 131, 0, 255], [8.0, 3, 3, 15]])
    return [input, *layer(groups * outputs, inputs, *kernel), [0.1, draw.randrange(256)]], options


@pytest.mark.parametrize("depthwise", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_convolution(main_targets, seed, depthwise):
    args, options = random_convolution(seed, depthwise)
    check(ops.quantized_conv, *args, constants=WEIGHTS, **options)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [((), 1, 1), ((3,), 8, 17), ((1,), 2048, 70), ((2, 9), 19, 5), ((250,), 700, 64)],
)
def test_linear(main_targets, rows, inputs, outputs):
    args = codes(*rows, inputs), *layer(outputs, inputs), [0.1, 120]
    check(ops.quantized_linear, *args, grid=[1.0, 128], constants=WEIGHTS)


@pytest.mark.parametrize(("code", "zero_point", "weight"), [(255, 0, -128), (0, 255, 127)])
def test_the_largest_sums_neither_saturate_nor_wrap(all_targets, code, zero_point, weight):
    depth = 65_792
    weights, scale, _ = layer(3, depth, fill=weight)
    args = codes(2, depth).fill_(code), weights, Parameter(scale * 0 + 1, False), None
    exact = depth * (code - zero_point) * weight
    assert (ops.quantized_linear(*args, [1.0, zero_point]) == exact).all()
    check(ops.quantized_linear, *args, [1.0, zero_point], constants=WEIGHTS[:2])


def test_every_target_pads_with_the_zero_point(all_targets):
    args = codes(1, 6, 5, 7), *layer(19, 6, 3, 3), [0.1, 200]
    options = {"stride": [1, 1], "padding": [1, 1, 1, 1], "dilation": [1, 1], "grid": [1.0, 128]}
    check(ops.quantized_conv, *args, constants=WEIGHTS, **options)


@pytest.mark.parametrize("channels", [1, 32, 70])
def test_max_pool(main_targets, channels):
    check(ops.quantized_max_pool, codes(2, channels, 9, 12), [3, 2], [2, 2], [1, 0], [1, 2], True)


def test_pointwise_ops(main_targets):
    halves = torch.arange(-300, 301) / 4
    specials = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0, 1e30])
    check(ops.quantize, torch.cat([halves, specials]), 0.5, 101, 3, 250)
    check(ops.quantize, torch.randn(5, 37).T, 0.013, 120)
    check(ops.dequantize, codes(3, 37), 0.1, 200)
    every = torch.arange(256, dtype=torch.uint8)
    check(ops.quantized_add, every[:, None], every, [0.11, 9], [0.07, 131], [0.13, 40, 40, 255])


def test_what_is_declined():
    args = codes(1, 65_800), *layer(1, 65_800), [1.0, 0]
    assert "32 bits" in reason_for_declining(ops.quantized_linear, *args, constants=WEIGHTS)
    args = codes(1, 8), *layer(1, 8), [1.0, 0]
    assert "not constant" in reason_for_declining(ops.quantized_linear, *args)


def test_other_ops_on_bytes_stay_with_torch():
    traced, x = et.trace(lambda x: (x + x > 100, x.amax(0)), strict=True), codes(4, 40)
    for _ in range(3):
        torch.testing.assert_close(traced(x), (x + x > 100, x.amax(0)))
    assert "a tensor is torch.uint8" in left_to_torch(traced).values()


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (jit.Target("neon", 16, 32, "aarch64-linux-gnu", "generic", "+neon,+dotprod"), "sdot"),
        (jit.Target("neon", 16, 32, "aarch64-linux-gnu", "generic", "+neon"), "smull"),
        (jit.Target("avx2", 32, 16, "x86_64-linux-gnu", "alderlake", "+avxvnni"), "{vex}"),
    ],
)
def test_it_compiles_for_other_processors(target, instruction, monkeypatch):
    listings, load = [], jit._load

    def list_instead(module, *rest):
        if module.target != target:
            return load(module, *rest)
        listings.append(jit.assembly(module))
        return mock.Mock(address=lambda name: 64)

    for_target = mock.patch.object(jit, "target", lambda: target)
    monkeypatch.setattr(jit, "_load", list_instead)
    monkeypatch.setattr(driver, "compile_kernels", for_target(driver.compile_kernels))
    monkeypatch.setattr(RegionBuilder, "add", for_target(RegionBuilder.add))
    monkeypatch.setattr("eagertrace.graph.compile.steps_of", for_target(steps_of))
    lowered(ops.quantized_linear, codes(9, 64), *layer(19, 64), [0.1, 3], constants=WEIGHTS)
    assert instruction in "".join(listings)

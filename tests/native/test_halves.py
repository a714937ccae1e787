"""bfloat16 and float16: loaded, widened, computed in float32, and rounded where eager rounds."""

import copy
import math

import looped
import pytest
import torch
import torch.nn.functional as F
from compiled import left_to_torch
from tiled import check, isa, reason_for_declining  # noqa: F401
from torch import nn

import eagertrace as et
from eagertrace import ops
from eagertrace.graph.codegen.cpu import node_checks

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
EXACTLY = {"rtol": 0, "atol": 0, "team_sizes": [2]}


def every_number(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype).clone()


@HALVES
def test_every_number_is_widened_exactly_and_every_tie_goes_to_even(dtype, isa):  # noqa: F811
    numbers, whole = every_number(dtype), isa.isa != "generic" or dtype is torch.bfloat16
    looped.check(lambda x: x.float(), numbers, whole=whole, **EXACTLY)
    ties = (numbers[1:].double() / 2 + numbers[:-1].double() / 2).float()
    near = [ties.nextafter(torch.tensor(side)) for side in (-math.inf, math.inf)]
    largest = torch.finfo(torch.float32).max
    floats = torch.cat([ties, *near, torch.tensor([largest, -largest, 1e-45])])
    looped.check(lambda x: x.to(dtype), floats, whole=whole, **EXACTLY)


@HALVES
def test_separate_ops_round_separately(dtype):
    def program(a, b, single, counts):
        results = [(a * b + a) / b - a * a, (a.abs().sqrt() * b).float() * 3, a.double().to(dtype)]
        results += [a + 0.3337, 0.3337 - a, a + 1001, a * 0.3337, a / 0.3337, 0.3337 / a, a * 1001]
        results += [a * single, single * a, a + single, a / single, a * counts, a * counts[:1]]
        results += [a <= 0.3337, a == 0.3337, a == single, a.clamp(-0.3337, 0.3337), a % 0.3337]
        return *results, torch.where(a < b, a, 0.3337), a.mul_(0.3337).add_(0.3337) * b

    a, b = torch.randn(2, 203).to(dtype)
    a[0] = single = torch.tensor(0.3337)
    looped.check(program, a.clone(), b.clone(), single, torch.arange(1001, 1204), **EXACTLY)


@HALVES
def test_a_number_that_varies_is_rounded_like_a_fixed_one(dtype):
    def function(x, number):
        return x + number, x * number, x <= number

    traced, x = et.trace(function, strict=True), torch.randn(99).to(dtype)
    for number in torch.rand(12).tolist():
        x[0] = number
        torch.testing.assert_close(traced(x, number), function(x, number), rtol=0, atol=0)
    assert traced.stats.replays > 6


@HALVES
def test_elements_are_moved_as_they_are(dtype):
    def program(x, index):
        copy = x.clone().index_add_(0, index[:1], x[:1])
        return torch.cat([x, x[:, :5]], 1), x[index], x[:, ::2] + 0, x.T.contiguous(), copy

    looped.check(program, torch.randn(90, 101).to(dtype), torch.tensor([3, 0, 7]), **EXACTLY)


@HALVES
def test_a_long_sum_is_rounded_once(dtype):
    looped.check(lambda x: (x.sum(1), x.mean(0)), torch.full((3, 5000), 0.1, dtype=dtype))


@HALVES
@pytest.mark.parametrize("rows", [1, 4, 9, 200])
def test_products_read_half_weights_in_place(dtype, rows, monkeypatch):
    monkeypatch.setattr(node_checks, "_HALF_INSTRUCTIONS", {})  # Or some hosts leave it to torch.
    left, bias = torch.randn(rows, 601).to(dtype), torch.randn(261).to(dtype)
    check(ops.linear, left, torch.randn(261, 601).to(dtype), bias, constants=["weight"])
    check(ops.addmm, bias, left, torch.randn(601, 261).to(dtype), constants=["mat2"])


@HALVES
def test_attention(dtype):
    query, (key, value) = torch.randn(2, 4, 9, 24).to(dtype), torch.randn(2, 2, 2, 37, 24).to(dtype)
    mask = torch.randn(9, 37).to(dtype)
    check(ops.scaled_dot_product_attention, query, key, value, mask, enable_gqa=True)


def test_large_products_stay_with_torch_where_it_has_instructions_for_them(monkeypatch):
    has = dict(torch.cpu.get_capabilities(), amx_bf16=True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: has)
    x, weight = torch.ones(128, 512).bfloat16(), torch.ones(256, 512).bfloat16()
    assert "processor's instructions" in reason_for_declining(ops.linear, x, weight)
    assert "left to torch" not in reason_for_declining(ops.linear, x[:8], weight)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_training_step_is_native_and_as_accurate_as_eager(autocast):
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.Conv2d(8, 8, 3, groups=8)]
    model = nn.Sequential(*layers, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(32, 5)).bfloat16()
    x, labels = torch.randn(16, 3, 8, 8).bfloat16(), torch.randint(5, [16])

    def gradients(model, x):
        with torch.autocast("cpu", enabled=autocast):
            loss = F.cross_entropy(model(x), labels)
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, [*model.parameters()])])

    exact = gradients(copy.deepcopy(model).double(), x.double())
    model, x = (model.float(), x.float()) if autocast else (model, x)
    traced = et.trace(gradients, strict=True)
    *_, ours = (traced(model, x) for _ in range(3))
    assert traced.stats.replays and not left_to_torch(traced)
    assert (ours - exact).norm() < 2 * (gradients(model, x) - exact).norm()

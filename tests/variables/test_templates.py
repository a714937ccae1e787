"""One program serves every size, with each kind of kernel."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fences import fenced_allocations, fenced_copies, team_of
from support import as_if_trained
from sweeping import left_to_torch, sweep
from torch import nn

LENGTHS = [(3, 9), (2, 14), (5, 2), (2, 3), (4, 16), (3, 17), (7, 33), (2, 64), (6, 131)]
PICTURES = [(2, 20, 27), (3, 33, 18), (2, 16, 16), (2, 9, 41), (4, 31, 8), (2, 10, 65)]


@pytest.fixture(autouse=True)
def _next_to_unreadable_pages_and_on_several_threads():
    with fenced_allocations(), team_of(3):
        yield


def layers(**named):
    return pytest.mark.parametrize("make", named.values(), ids=list(named))


def text(batch, length):
    return fenced_copies(torch.randn(batch, length, 96))


def pictures(batch, height, width):
    return fenced_copies(torch.randn(batch, 32, height, width))


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.project, self.attend = nn.Linear(96, 3 * 96), attend

    def forward(self, x):
        batch, length, _ = x.shape
        heads = self.project(x).view(batch, length, 3, 4, 24).permute(2, 0, 3, 1, 4)
        return self.attend(*heads.unbind()).transpose(1, 2).reshape(batch, length, 96)


def by_products(query, key, value):
    return (query @ key.mT / 5).softmax(-1) @ value


def masked(query, key, value):
    mask = key[:, :1, None, :, 0] > -1
    return F.scaled_dot_product_attention(query, key, value, mask)


def causal(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


TEXT = {
    "deep linear": lambda: nn.Sequential(nn.Linear(96, 70), nn.GELU()),
    "shallow linear": lambda: nn.Sequential(nn.Linear(96, 20), nn.Linear(20, 130)),
    "layer norm": lambda: nn.LayerNorm(96),
    "products": lambda: Attention(by_products),
}
CONVOLUTIONS = {
    "pointwise": lambda: nn.Conv2d(32, 40, 1),
    "strided pointwise": lambda: nn.Conv2d(32, 40, 1, 2),
    "winograd": lambda: nn.Conv2d(32, 48, 3, padding=1),
    "strided": lambda: nn.Conv2d(32, 20, 3, 2, 1),
    "dilated": lambda: nn.Conv2d(32, 8, 3, dilation=2),
    "grouped": lambda: nn.Conv2d(32, 32, 3, padding=1, groups=2),
    "depthwise": lambda: nn.Conv2d(32, 32, 3, padding=1, groups=32),
    "strided depthwise": lambda: nn.Conv2d(32, 32, 5, 2, 2, groups=32),
    "transposed": lambda: nn.ConvTranspose2d(32, 16, 4, 2, 1),
    "maximum": lambda: nn.MaxPool2d(3, 2, 1),
    "average": lambda: nn.AvgPool2d(2),
    "padded average": lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    "global average": lambda: nn.AdaptiveAvgPool2d(1),
    "batch norm": lambda: nn.Sequential(nn.Conv2d(32, 16, 1), nn.BatchNorm2d(16)),
    "group norm": lambda: nn.GroupNorm(4, 32),
    "nearest": lambda: nn.Upsample(scale_factor=2),
}


@layers(
    **TEXT,
    attention=lambda: Attention(F.scaled_dot_product_attention),
    masked=lambda: Attention(masked),
    causal=lambda: Attention(causal),
    encoder=lambda: nn.TransformerEncoderLayer(96, 4, 64, batch_first=True),
)
def test_text_of_any_length(make):
    with torch.no_grad():
        assert not left_to_torch(sweep(make().eval(), text, LENGTHS))


@layers(**CONVOLUTIONS, bilinear=lambda: nn.Upsample(scale_factor=1.5, mode="bilinear"))
def test_pictures_of_any_size(make):
    with torch.no_grad():
        assert not left_to_torch(sweep(as_if_trained(make()), pictures, PICTURES))


def gradients_of(model):
    def gradients(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(model(x).tanh().mean(), [x, *model.parameters()])

    return gradients


@layers(**TEXT, causal=lambda: Attention(causal))
def test_gradients_for_text_of_any_length(make):
    assert not left_to_torch(sweep(gradients_of(make()), text, LENGTHS))


def test_gradients_of_attention_leave_long_texts_to_torch():
    sizes = [*LENGTHS[:4], (2, 400), (2, 411), (2, 390), (2, 380)]
    assert left_to_torch(sweep(gradients_of(Attention(causal)), text, sizes, captures=3))


@layers(**CONVOLUTIONS)
def test_gradients_for_pictures_of_any_size(make):
    model = make()
    twin = gradients_of(copy.deepcopy(model))
    assert not left_to_torch(sweep(gradients_of(model), pictures, PICTURES, twin=twin))


def test_gradients_of_a_convolution_without_a_bias_for_pictures_of_any_size():
    sweep(gradients_of(nn.Conv2d(32, 4, 3, bias=False)), pictures, PICTURES)


def test_a_minimum_that_gives_back_its_operand_does_not_follow_that_operand():
    def function(x):
        return x * min(len(x), 16) if len(x) >= 16 else x

    sweep(function, torch.randn, [17, 16, 18, 19, 40])


def test_a_short_last_batch_leaves_the_usual_size_its_own_graph():
    traced = sweep(torch.relu, torch.randn, [*[8] * 6, 3] * 5 + [8])
    assert traced.graph.inputs[0].shape == (8,)

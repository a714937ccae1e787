"""Code as people write it can be captured with named sizes, saved, and run at other sizes."""

import io
import warnings
from collections.abc import Sequence

import pytest
import torch
import torch.nn.functional as F
from shipped import exported, reloaded
from torch import nn
from torch.testing import assert_close

import eagertrace as et

BOTH = {"x": {0: "batch", 1: "length"}}
PICTURE = {"x": {0: "batch", 2: "height", 3: "width"}}
TABLE = torch.randn(8, 4)
BILINEAR, BAG = nn.Bilinear(4, 4, 2), nn.EmbeddingBag(4, 3).requires_grad_(False)


def reported(x):
    print(f"{x.shape} {list(x.shape)}", "%s" % (tuple(x.shape),), file=io.StringIO())  # noqa: UP031
    warnings.warn(f"{len(x)} rows", stacklevel=1)
    return x + 1


def rotated(x):
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (2, 2))) * 1j)


def spectrum(x):
    window = torch.ones(2)
    return torch.stft(x.flatten(1), 4, 2, 2, window, normalized=True, return_complex=True).abs()


def in_blocks(x):
    return F.pad(x, (0, 0, 0, -x.shape[1] % 4)).view(len(x), -1, 16) * 2


SHIPPED = {
    "shifted": lambda x: torch.cat([x[:, :1] * 0, x[:, :-1]], 1),
    "differences": lambda x: x.diff(dim=1),
    "deviation": lambda x: x.std(1, correction=0),
    "bilinear": lambda x: BILINEAR(x, x),
    "bags": lambda x: BAG(x.argmax(-1)),
    "one-hot": lambda x: F.one_hot(x.argmax(-1), 4),
    "pooled": lambda x: F.max_pool1d(x.mT, 3, 2, 1),
    "evenly spaced": lambda x: torch.linspace(0, 1, x.shape[1]),
    "bits": lambda x: x.view(torch.int32) + 1,
    "extremes of a shape": lambda x: x * max(x.shape) + min(x.shape[:2]),
    "class of a shape": lambda x: x * isinstance(x.shape, Sequence),
    "reported": reported,
    "rotated": rotated,
    "spectrum": spectrum,
    "in blocks": in_blocks,
}


@pytest.mark.filterwarnings("ignore:.* rows")
@pytest.mark.parametrize("function", SHIPPED.values(), ids=SHIPPED)
def test_it_is_saved_and_right_at_other_sizes(function, tmp_path):
    loaded = reloaded(et.capture(function, torch.randn(3, 5, 4), dynamic=BOTH), tmp_path)
    for size in (1, 1), (1, 6), (4, 2), (2, 9):
        x = torch.randn(*size, 4)
        assert_close(loaded(x), function(x))


def test_a_square_example_does_for_code_that_needs_multiples(tmp_path):
    def skip(x):
        return x + F.interpolate(F.avg_pool2d(x, 4), scale_factor=4)

    graph = et.capture(skip, torch.randn(2, 1, 16, 16), dynamic=PICTURE)
    traced = et.trace(skip, dynamic=PICTURE)
    traced(torch.randn(2, 1, 16, 12))
    assert "needs height == 4 * (height // 4)" in traced.explain()
    x, model = torch.randn(3, 1, 8, 20), exported(graph, tmp_path)
    for run in graph, reloaded(graph, tmp_path), lambda x: model(x)[0], traced.graph:
        assert_close(run(x), skip(x))
    with pytest.raises(et.CheckFailed, match="width == 4"):
        graph(torch.randn(3, 1, 8, 9))


@pytest.mark.parametrize("length", [1, 8])
def test_the_example_may_be_as_short_or_as_long_as_a_table_allows(length):
    table = TABLE[: max(length, 4)]
    example, dynamic = torch.ones(length, 4), {"x": {0: "length"}}
    graph = et.capture(lambda x: x + table[: len(x)], example, dynamic=dynamic)
    assert_close(graph(torch.zeros(3, 4)), table[:3])


def test_two_names_may_stand_for_one_size():
    dynamic = {"a": {0: "n"}, "b": {0: "m"}}
    graph = et.capture(lambda a, b: a + b, torch.ones(3), torch.ones(3), dynamic=dynamic)
    assert graph(torch.ones(5), torch.ones(5)).tolist() == [2] * 5


def test_it_is_captured_inside_an_autocast_block():
    layer, x = nn.Linear(4, 3), torch.randn(5, 4)
    with torch.autocast("cpu"), torch.no_grad():
        graph = et.capture(layer, torch.randn(3, 4), dynamic={"input": {0: "batch"}})
        assert torch.is_autocast_cache_enabled()
        assert_close(graph(x), layer(x))


def test_a_feed_spares_the_input_whose_sizes_are_only_checked():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    graph = et.capture(model, torch.randn(2, 1, 8, 9), dynamic={"input": PICTURE["x"]})
    x = torch.randn(3, 1, 5, 6)
    assert_close(graph.run("2", {"0": model[0](x)}), model(x))

"""Every template compiles for 64-bit Arm, whatever this machine is."""

from unittest import mock

import pytest
import torch
from tiled import lowered
from torch import randn

from eagertrace import ops
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.runtime import bridge
from eagertrace.ops.fallback import fallback_op

NEON = jit.Target("neon", 16, 32, "aarch64-unknown-linux-gnu", "generic", "+neon")
IMAGES, LARGE = randn(1, 10, 5, 5), randn(1, 32, 17, 17)
CALLS = {
    "product": (ops.linear, randn(9, 7), randn(19, 7)),
    "float64": (ops.linear, randn(9, 7).double(), randn(19, 7).double()),
    "convolution": (ops.conv2d, IMAGES, randn(7, 10, 3, 3), None, 1, 1),
    "groups": (ops.conv2d, IMAGES, randn(10, 2, 3, 3), None, 1, 1, 1, 5),
    "winograd": (ops.conv2d, LARGE, randn(33, 32, 3, 3)),
    "pooling": (ops.avg_pool2d, IMAGES, 2),
    "resizing": (fallback_op(torch.ops.aten.upsample_bilinear2d.default), IMAGES, [7, 9], False),
    "attention": (ops.scaled_dot_product_attention, IMAGES, IMAGES, IMAGES, randn(5, 5) > 0),
    "gelu": (ops.gelu, IMAGES),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_compiles_to_vector_instructions(name, monkeypatch):
    listings = []

    def list_instead(module):
        listings.append(jit.assembly(module))
        return mock.Mock(address=lambda name: 64)

    lowered(*CALLS[name], constants=["weight"])  # What is compiled once is then this machine's.
    monkeypatch.setattr(jit, "_load", list_instead)
    monkeypatch.setattr(jit, "target", lambda: NEON)
    monkeypatch.setattr(bridge, "stamp", lambda words, spans: lambda: False)
    lowered(*CALLS[name], constants=["weight"])
    assert (".2d" if name == "float64" else ".4s") in "".join(listings)

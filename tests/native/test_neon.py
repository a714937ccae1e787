"""Code compiles for 64-bit Arm and for other systems, whatever this machine is."""

import functools

import pytest
import torch
from other_targets import ARM_TARGETS, TARGETS, Listings, compiling_for
from tiled import lowered
from torch import randn

from eagertrace import ops
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.values import F32, F64, pointer
from eagertrace.graph.codegen.loops.primitives import PRIMITIVES
from eagertrace.graph.runtime import bridge, driver, dropout
from eagertrace.ops.fallback import fallback_op
from eagertrace.ops.weight_only import quantize_weight

IMAGES, LARGE = randn(1, 10, 5, 5), randn(1, 32, 17, 17)
BINARY = ("div", "copysign", "pow", "fmod", "atan2")
CALLS = {
    "product": (ops.linear, randn(9, 7), randn(19, 7)),
    "dot products": (ops.linear, randn(11, 299), randn(300, 299)),
    "streamed": (ops.linear, randn(1, 299), randn(300, 299)),
    "streamed rows": (ops.mm, randn(1, 299), randn(299, 300)),
    "float64": (ops.linear, randn(9, 7).double(), randn(19, 7).double()),
    "convolution": (ops.conv2d, IMAGES, randn(7, 10, 3, 3), None, 1, 1),
    "groups": (ops.conv2d, IMAGES, randn(10, 2, 3, 3), None, 1, 1, 1, 5),
    "winograd": (ops.conv2d, LARGE, randn(33, 32, 3, 3)),
    "pooling": (ops.avg_pool2d, IMAGES, 2),
    "resizing": (fallback_op(torch.ops.aten.upsample_bilinear2d.default), IMAGES, [7, 9], False),
    "attention": (ops.scaled_dot_product_attention, IMAGES, IMAGES, IMAGES, randn(5, 5) > 0),
    "gelu": (ops.gelu, IMAGES),
    "bfloat16": (ops.linear, randn(1, 37).bfloat16(), randn(19, 37).bfloat16()),
    "float16": (ops.linear, randn(1, 37).half(), randn(19, 37).half()),
    "4 bits": (ops.weight_only_linear, randn(1, 37), *quantize_weight(randn(19, 37), 4, 32), 37),
}


@pytest.mark.parametrize("target", ARM_TARGETS)
@pytest.mark.parametrize("name", CALLS)
def test_it_compiles_to_vector_instructions(name, target):
    with compiling_for(target, listings := Listings()):
        lowered(*CALLS[name], constants=["weight"])
    assert (".2d" if name == "float64" else ".4s") in "".join(listings.values())


@pytest.mark.parametrize("target", ARM_TARGETS)
def test_the_code_around_the_kernels_compiles(target):
    definitions = driver._define, bridge._define, functools.partial(dropout._define, torch.float32)
    with compiling_for(target, listings := Listings()):
        for define in definitions:
            jit.compile(("around", define), define)
    assert len(listings) == 3


@pytest.mark.parametrize("target", TARGETS)
def test_primitives_call_only_what_every_c_library_has(target):
    def define(module):
        for element in F32, F64:
            b = module.function(f"all_{element}", [pointer(element)])
            (memory,) = b.arguments
            for n, (name, primitive) in enumerate(PRIMITIVES.items()):
                if primitive.kinds == "float":
                    count = {"fma": 3}.get(name, 1 + (name in BINARY))
                    b.store(memory + 4 * n, primitive.emit(*[b.load(memory + 4 * n, 2)] * count))

    with compiling_for(target, listings := Listings()):
        jit.compile("primitives", define)
    assert "atan2f" in "".join(listings.values())

"""The machine code of the microkernels, for processors that this one need not be."""

import re
from unittest import mock

import pytest
from tiled import lowered
from torch import randn

from eagertrace import ops
from eagertrace.graph.codegen.cpu import sparse_gemm
from eagertrace.graph.codegen.llvm import jit
from eagertrace.ops.weight_only import quantize_weight


@pytest.mark.parametrize(
    "target",
    [
        ("avx512", 64, 32, "icelake-server"),
        ("avx512", 64, 32, "znver4"),
        ("avx2", 32, 16, "znver2"),
    ],
)
def test_microkernels_keep_their_sums_in_registers(target, monkeypatch):
    """LLVM's choices turn on small things, and a loop that spills is less than half as fast."""
    *shape, cpu = target
    spills = []

    def inspect(module, *rest):
        for block in re.split(r"\n\.LBB|\n\tj", jit.assembly(module)):
            if block.count("vfmadd") >= 8:
                spills.append(len(re.findall(r"mm\d.*%rsp|%rsp.*mm\d", block)))
        return mock.Mock(address=lambda name: 64)

    lowered(ops.linear, randn(2, 3), randn(4, 3))  # What is compiled once is then this machine's.
    monkeypatch.setattr(jit, "_load", inspect)
    monkeypatch.setattr(jit, "target", lambda: jit.Target(*shape, "x86_64-linux-gnu", cpu, ""))
    lowered(ops.linear, randn(51, 512), randn(512, 512))
    lowered(ops.mm, randn(48, 512), randn(512, 512))
    lowered(ops.linear, randn(3000, 24), randn(128, 24))  # Its microkernel is inlined.
    monkeypatch.setattr(sparse_gemm, "_is_rectified", lambda value: True)
    lowered(ops.linear, randn(48, 128), randn(384, 128))
    assert len(spills) >= 4 and not any(spills)


def test_narrow_weights_use_the_instructions_of_avx512(monkeypatch):
    listings = []

    def inspect(module, *rest):
        listings.append(jit.assembly(module))
        return mock.Mock(address=lambda name: 64)

    lowered(ops.linear, randn(2, 3), randn(4, 3))
    target = jit.Target("avx512", 64, 32, "x86_64-linux-gnu", "znver4", "+avx512bf16")
    monkeypatch.setattr(jit, "_load", inspect)
    monkeypatch.setattr(jit, "target", lambda: target)
    lowered(ops.linear, randn(8, 256).bfloat16(), randn(16, 256).bfloat16())
    lowered(ops.weight_only_linear, randn(1, 160), *quantize_weight(randn(5, 160), 4, 32), 160)
    for instruction in ("vdpbf16ps", "vpmaddwd", "vpshufb"):
        assert re.search(f"{instruction}.*zmm", "".join(listings))

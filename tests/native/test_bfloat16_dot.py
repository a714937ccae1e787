"""The gemm on pairs of bfloat16. Where the processor lacks the instruction, it is imitated."""

import torch
from tiled import check, wide  # noqa: F401
from torch import randn

from eagertrace import ops
from eagertrace.graph.codegen.cpu import bfloat16_dot
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.values import F32, I32


def test_pairs_are_multiplied_as_the_instruction_does(wide, monkeypatch):  # noqa: F811
    uses = []

    def imitation(left, right, sums):
        uses.append(sums.lanes)
        for half in (lambda x: x & -65536, lambda x: x << 16):
            sums = sums.builder.fma(
                *(half(x.bitcast(I32)).bitcast(F32) for x in (left, right)), sums
            )
        return sums

    monkeypatch.setenv("EAGERTRACE_CACHE", "")
    monkeypatch.setattr(bfloat16_dot, "has_quick_pairs", lambda target: True)
    monkeypatch.setattr(bfloat16_dot, "PAIRS", bfloat16_dot.PAIRS._replace(multiply_add=imitation))
    for x in (randn(2, 5, 1102), randn(199, 9).T[:, 1:]):
        weight, bias = randn(37, x.shape[-1]), randn(37)
        check(ops.linear, x.bfloat16(), weight.bfloat16(), bias.bfloat16())
    assert set(uses) == {16}


def test_it_is_not_used_where_it_is_slower_than_float32():
    target = jit.Target("avx512", 64, 32, "x86_64-linux-gnu", "", "+avx512f,+avx512bf16")
    assert bfloat16_dot.has_quick_pairs(target)
    assert not bfloat16_dot.has_quick_pairs(target._replace(features="+avx512bf16,+amx-bf16"))
    assert not bfloat16_dot.has_quick_pairs(target._replace(features="-avx512bf16"))


def test_it_on_this_processor():
    check(ops.linear, randn(9, 202).to(torch.bfloat16), randn(37, 202).to(torch.bfloat16))

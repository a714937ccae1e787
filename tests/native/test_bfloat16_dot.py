"""The gemm on pairs of bfloat16. Where the processor lacks the instruction, it is imitated."""

from unittest import mock

import torch
from tiled import check
from torch import randn

from eagertrace import ops
from eagertrace.graph.codegen.cpu import bfloat16_dot, matmul
from eagertrace.graph.codegen.llvm import jit


def test_pairs_are_multiplied(avx512, monkeypatch):
    spy = mock.Mock(wraps=matmul.add_paired_linear)
    monkeypatch.setattr(matmul, "add_paired_linear", spy)
    for x in (randn(2, 5, 1102), randn(199, 9).T[:, 1:]):
        weight, bias = randn(37, x.shape[-1]), randn(37)
        check(ops.linear, x.bfloat16(), weight.bfloat16(), bias.bfloat16())
    assert spy.call_count == 2


def test_it_is_not_used_where_it_is_slower_than_float32():
    target = jit.Target("avx512", 64, 32, "x86_64-linux-gnu", "", "+avx512f,+avx512bf16")
    assert bfloat16_dot.has_quick_pairs(target)
    assert not bfloat16_dot.has_quick_pairs(target._replace(features="+avx512bf16,+amx-bf16"))
    assert not bfloat16_dot.has_quick_pairs(target._replace(features="-avx512bf16"))


def test_it_on_this_processor():
    check(ops.linear, randn(9, 202).to(torch.bfloat16), randn(37, 202).to(torch.bfloat16))

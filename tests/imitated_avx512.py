"""Runs the kernels for AVX-512 on a processor with AVX2.

LLVM splits wide vectors and masks by itself. The few instructions that kernels ask for by name are
written out here. So this tests what a kernel computes, and not LLVM's code for AVX-512.
"""

import contextlib
import re
from unittest import mock

import pytest

from eagertrace.graph.codegen.llvm import jit, object_code
from eagertrace.graph.codegen.llvm.builder import Module
from eagertrace.graph.codegen.llvm.values import F32, F64, I8, I16, I32, U8

_CPU, _FEATURES = "x86-64-v3", "+avx512vnni,+avx512bf16"


def _sums_of_neighbours(b, products, count):
    first, *others = (b.shuffle(products, range(i, products.lanes, count)) for i in range(count))
    return sum(others, first)


def _pairwise(b, left, right):
    return _sums_of_neighbours(b, left.to(I32) * right.to(I32), 2)


def _bytes(b, sums, codes, weights):
    products = codes.bitcast(U8).to(I32) * weights.bitcast(I8).to(I32)
    return sums + _sums_of_neighbours(b, products, 4)


def _look_up(b, table, codes):
    halves = zip(b.pieces(table, 32), b.pieces(codes, 32))
    return b.joined([b.call("llvm.x86.avx2.pshuf.b", pair, I8.vector(32)) for pair in halves])


def _pairs(b, sums, left, right):
    for half in (lambda x: x & -65536, lambda x: x << 16):
        sums = b.fma(*(half(x.bitcast(I32)).bitcast(F32) for x in (left, right)), sums)
    return sums


def _scale(b, x, power, *unused):
    steps = b.minimum(b.maximum(b.intrinsic("floor", power), -5000), 5000).to(I32)
    scaled = b.call(f"llvm.ldexp.{x.type.suffix}.{steps.type.suffix}", [x, steps], x.type)
    return b.select(power != power, power, scaled)


_WORDS, _FLOATS, _DOUBLES = I32.vector(16), F32.vector(16), F64.vector(8)
_INSTRUCTIONS = {
    "avx512.pmaddw.d.512": (_pairwise, _WORDS, [I16.vector(32)] * 2),
    "avx512.vpdpbusd.512": (_bytes, _WORDS, [_WORDS] * 3),
    "avx512.pshuf.b.512": (_look_up, I8.vector(64), [I8.vector(64)] * 2),
    "avx512bf16.dpbf16ps.512": (_pairs, _FLOATS, [_FLOATS, *[I16.vector(32)] * 2]),
    "avx512.mask.scalef.ps.512": (_scale, _FLOATS, [*[_FLOATS] * 3, I16, I32]),
    "avx512.mask.scalef.pd.512": (_scale, _DOUBLES, [*[_DOUBLES] * 3, I8, I32]),
}


def _written_out(text, target):
    module = Module(target)
    for number, (name, (write, result, parameters)) in enumerate(_INSTRUCTIONS.items()):
        if f"@llvm.x86.{name}(" in text:
            b = module.function(f"imitation{number}", parameters, result)
            b.ret(write(b, *b.arguments))
            text = re.sub(rf"declare .*@llvm.x86.{name}\(.*\n", "", text)
            text = text.replace(f"@llvm.x86.{name}(", f"@imitation{number}(")
    text = re.sub(r'call <.*> asm "", "=v,0"\((.*)\) memory\(none\)', r"freeze \1", text)
    added = str(module).replace("define ", "define private ").splitlines()
    new = [line for line in added if not (line.startswith("declare") and line in text)]
    return "\n".join([text.replace(" x bfloat>", " x i16>"), *new])


@contextlib.contextmanager
def imitating_avx512():
    targets = jit.available_targets()
    if "avx2" not in targets:
        pytest.skip("it needs AVX2")
    wide = jit.Target("avx512", 64, 32, targets["avx2"].triple, _CPU, _FEATURES)
    others = {name: target for name, target in targets.items() if name != "avx512"}
    compile = object_code._compile

    def imitated(text, target):
        if target == wide:
            text, target = _written_out(text, wide), wide._replace(features="")
        return compile(text, target)

    with (
        mock.patch.object(jit, "available_targets", lambda: {"avx512": wide} | others),
        mock.patch.object(object_code, "_compile", imitated),
    ):
        yield

"""The int8 dot product, on 32-bit words, each of which holds several steps of the depth.

To the gemm a word is one element, so tiles, panels and slabs are those of float32. With
a dot-product instruction a word is four bytes. Without one it is two 16-bit integers, since
multiplying bytes would add pairs of products in 16 bits, and saturate.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F

from eagertrace.graph import pages
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.jit import Target
from eagertrace.graph.codegen.llvm.values import I8, I16, I32, Register

_PAIRWISE = {  # Each instruction, and the lanes of its result.
    "generic": ("sse2.pmadd.wd", 4),
    "avx2": ("avx2.pmadd.wd", 8),
    "avx512": ("avx512.pmaddw.d.512", 16),
}


def per_word(target: Target) -> int:
    """How many codes, or weights, a word holds."""
    has_dot = {"+avx512vnni", "+avxvnni", "+dotprod"} & {*target.features.split(",")}
    return 4 if has_dot else 2


def code_offset(target: Target) -> int:
    """What is taken from each code in a word. Arm's instruction has no unsigned operand."""
    return 128 if per_word(target) == 4 and not target.is_x86 else 0


def as_operands(b: Builder, codes: Register) -> Register:
    """Codes as words hold them."""
    return codes.to(I8 if per_word(b.target) == 4 else I16) - code_offset(b.target)


def add_products(b: Builder, codes: Register, weights: Register, sums: Register) -> Register:
    """Add to each lane the products within its words. Nothing saturates."""
    size = b.target.vector_bytes
    if per_word(b.target) == 4 and b.target.is_x86:
        return b.call(f"llvm.x86.avx512.vpdpbusd.{8 * size}", [sums, codes, weights], sums.type)
    if per_word(b.target) == 4:
        operands = [sums, weights.bitcast(I8), codes.bitcast(I8)]
        return b.call("llvm.aarch64.neon.sdot.v4i32.v16i8", operands, sums.type)
    return sums + pairwise_products(b, codes.bitcast(I16), weights.bitcast(I16))


def pairwise_products(b: Builder, left: Register, right: Register) -> Register:
    """Multiply 16-bit integers, and add each two neighbours in 32 bits."""
    if b.target.is_x86:
        name, lanes = _PAIRWISE[b.target.isa]
        pieces = zip(b.pieces(left, 2 * lanes), b.pieces(right, 2 * lanes))
        return b.joined([b.call(f"llvm.x86.{name}", pair, I32.vector(lanes)) for pair in pieces])
    products = left.to(I32) * right.to(I32)
    even, odd = (b.shuffle(products, range(first, products.lanes, 2)) for first in (0, 1))
    return even + odd


def packed_words(weight: torch.Tensor, count: int, groups: int, width: int) -> torch.Tensor:
    """The panels of an int8 weight, [group, panel, *taps, word, width], with `count` to a word."""
    items = weight.movedim(1, -1).to(torch.int8 if count == 4 else torch.int16)
    items = F.pad(items, [0, -items.shape[-1] % count])
    words = items.flatten().clone().view(torch.int32).view(groups, len(weight) // groups, -1)
    words = F.pad(words, [0, 0, 0, -words.shape[1] % width])
    panels = words.unflatten(1, (-1, width)).mT
    return pages.zeros(list(panels.shape), torch.int32).copy_(panels)

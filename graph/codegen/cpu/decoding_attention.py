"""Attention of a few queries to many keys, as in decoding. It is bound by memory.

Keys and values are read in place and once, for all the heads that share them. Threads share chunks
of the keys, and each chunk gets a softmax of its own. A second step weighs those together. The
chunks do not depend on the number of threads, and so neither does the rounding.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from eagertrace.graph.codegen.cpu.attention_softmax import Softmax, larger, normaliser
from eagertrace.graph.codegen.cpu.axes import ceil_div, steps_with_tail, unravel
from eagertrace.graph.codegen.cpu.dot_microkernel import summed
from eagertrace.graph.codegen.kernel import Kernel, KernelCall, Operand, Planner
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import Index, Register
from eagertrace.graph.codegen.loops.primitives import TYPES

MOST_ROWS = 16  # Queries that share keys. More repay packing those.
_CHUNK = 128  # Keys.
_VALUES_AT_ONCE = 16  # All rows use these while they are in the nearest cache.
_MOST_SUMS = 8  # Vectors.


class _Spec(NamedTuple):
    softmax: Softmax
    features: int
    width: int  # The same, in whole vectors. After a row's sums come their peak and their total.


class _Sizes(NamedTuple):
    batch: Any
    key_heads: Any
    group: Any  # Of heads, for each of those.
    queries: Any
    keys: Any


class _Strided(NamedTuple):
    """A tensor that is [batch, head, token, ...], or a part of one."""

    start: Register
    strides: list[Register]

    @staticmethod
    def take(call: KernelCall, dtype: torch.dtype) -> _Strided:
        return _Strided(call.pointer(dtype), [call.integer() for _ in range(3)])

    def at(self, *indices: Index) -> Register:
        return self.start + sum(stride * index for stride, index in zip(self.strides, indices))


def add_decoding_attention(
    plan: Planner, softmax: Softmax, operands: list[Operand], mask: list[Any], output: Operand
) -> None:
    """The query, key and value run along their features. `mask` is empty, or has its strides."""
    batch, heads, queries, features = operands[0].shape
    _, key_heads, keys, _ = operands[1].shape
    lanes = jit.target().lanes(TYPES[softmax.dtype])
    spec = _Spec(softmax, features, ceil_div(features, lanes) * lanes)
    sizes = _Sizes(batch, key_heads, heads // key_heads, queries, keys)
    rows = batch * heads * queries
    partial = plan.scratch(softmax.dtype, rows * ceil_div(keys, _CHUNK) * (spec.width + lanes))
    scores = plan.scratch(softmax.dtype, MOST_ROWS * _CHUNK, per_thread=True)
    strided: list[Any] = [part for operand in operands for part in (operand, *operand.strides[:3])]
    work = rows * (4 * features + 30) // lanes
    plan.step(
        Kernel(_emit_chunks, (spec,)), [*sizes, partial, scores, *strided, *mask], work * keys
    )
    plan.step(
        Kernel(_emit_totals, (spec,)), [*sizes, partial, output], work * ceil_div(keys, _CHUNK)
    )


def _emit_chunks(b: Builder, call: KernelCall, spec: _Spec) -> None:
    softmax, sizes = spec.softmax, _Sizes(*(call.integer() for _ in _Sizes._fields))
    partial, scores = call.pointer(softmax.dtype), call.pointer(softmax.dtype)
    query, key, value = (_Strided.take(call, x) for x in (softmax.dtype, *[softmax.stored] * 2))
    mask = _Strided.take(call, softmax.mask_dtype) if softmax.mask_dtype else None
    lanes = b.target.lanes(TYPES[softmax.dtype])
    chunks, rows = ceil_div(sizes.keys, _CHUNK), sizes.group * sizes.queries
    with b.loop(*call.share(sizes.batch * sizes.key_heads * chunks)) as unit:
        item, key_head, chunk = unravel(unit, [sizes.key_heads, chunks])
        first, first_head = chunk * _CHUNK, key_head * sizes.group
        length = b.minimum(sizes.keys - first, _CHUNK)
        keys, values = (_Strided(x.at(item, key_head, first), x.strides[2:]) for x in (key, value))
        with b.loop(0, length, lanes) as token:
            lines = [keys.at(b.minimum(token + i, length - 1)) for i in range(lanes)]
            with b.loop(sizes.group) as member, b.loop(sizes.queries) as number:
                products = _dots(b, spec, query.at(item, first_head + member, number), lines)
                b.store(scores + ((member * sizes.queries + number) * _CHUNK + token), products)

        sums = _Strided(partial + unit * rows * (spec.width + lanes), [b.value(spec.width + lanes)])
        with b.loop(rows) as row:
            member, number = unravel(row, [sizes.queries])
            terms = mask.at(item, first_head + member, number) + first if mask else None
            own, to = scores + row * _CHUNK, sums.at(row)
            to[spec.width] = peak = softmax.mask(own, length, length, terms)
            to[spec.width + 1] = softmax.exponentiate(own, length, peak, sizes.keys)
            b.store(to, b.constant(0, TYPES[softmax.dtype].vector(spec.width)))

        with b.loop(0, length, _VALUES_AT_ONCE) as token, b.loop(rows) as row:
            span = token, b.minimum(token + _VALUES_AT_ONCE, length)
            _accumulate(b, spec, scores + row * _CHUNK, values, span, sums.at(row))


def _dots(b: Builder, spec: _Spec, query: Register, keys: list[Register]) -> Register:
    """A vector of the query's products with as many keys."""
    lanes = len(keys)
    totals = [b.variable(0, TYPES[spec.softmax.dtype].vector(lanes)) for _ in keys]
    for step, mask in steps_with_tail(b, spec.features, lanes, spec.features != spec.width):
        vector = b.load(query + step, lanes, mask)
        for key, total in zip(keys, totals):
            total.value = b.fma(vector, b.load(key + step, lanes, mask), total.value)
    return summed(b, [total.value for total in totals], lanes)[0]


def _accumulate(
    b: Builder,
    spec: _Spec,
    weights: Register,
    values: _Strided,
    span: tuple[Register, Register],
    sums: Register,
) -> None:
    lanes = b.target.lanes(TYPES[spec.softmax.dtype])
    for start in range(0, spec.width, _MOST_SUMS * lanes):
        offsets = range(start, min(start + _MOST_SUMS * lanes, spec.width), lanes)
        totals = [b.variable(b.load(sums + offset, lanes)) for offset in offsets]
        with b.loop(*span) as token:
            weight, value = b.splat(weights[token], lanes), values.at(token)
            for offset, total in zip(offsets, totals):
                vector = b.load(value + offset, lanes, b.first_lanes(spec.features - offset, lanes))
                total.value = b.fma(weight, vector, total.value)
        for offset, total in zip(offsets, totals):
            b.store(sums + offset, total.value)


def _emit_totals(b: Builder, call: KernelCall, spec: _Spec) -> None:
    """The output is [batch, query, head, feature]."""
    softmax, sizes = spec.softmax, _Sizes(*(call.integer() for _ in _Sizes._fields))
    partial, output = call.pointer(softmax.dtype), call.pointer(softmax.dtype)
    element, chunks = TYPES[softmax.dtype], ceil_div(sizes.keys, _CHUNK)
    rows, stride = sizes.group * sizes.queries, spec.width + b.target.lanes(element)
    with b.loop(*call.share(sizes.batch * sizes.key_heads * rows)) as unit:
        item, number, key_head, member = unravel(
            unit, [sizes.queries, sizes.key_heads, sizes.group]
        )
        row = (item * sizes.key_heads + key_head) * chunks * rows + member * sizes.queries + number
        parts = _Strided(partial + row * stride, [rows * stride])
        peak, total = b.variable(-math.inf, element), b.variable(0, element)
        with b.loop(chunks) as chunk:
            peak.value = larger(parts.at(chunk)[spec.width], peak.value)
        level = b.select(peak.value == -math.inf, 0, peak.value)
        sums = b.variable(0, element.vector(spec.width))
        with b.loop(chunks) as chunk:
            factor = softmax.exp(parts.at(chunk)[spec.width] - level)
            total.value += factor * parts.at(chunk)[spec.width + 1]
            sums.value = b.fma(factor, b.load(parts.at(chunk), spec.width), sums.value)
        result = b.shuffle(sums.value, range(spec.features)) if spec.features > 1 else sums.value[0]
        b.store(output + unit * spec.features, result * normaliser(peak.value, total.value))

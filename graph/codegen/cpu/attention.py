"""Attention, a block of queries at a time, so that the scores never leave the cache."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from eagertrace import ops
from eagertrace.graph.codegen.cpu.attention_softmax import Softmax, normaliser
from eagertrace.graph.codegen.cpu.axes import Axis, ceil_div, is_fixed, pieces, unravel
from eagertrace.graph.codegen.cpu.decoding_attention import MOST_ROWS, add_decoding_attention
from eagertrace.graph.codegen.cpu.microkernel import (
    Sums,
    element_type,
    multiply,
    tile_height,
    tile_width,
)
from eagertrace.graph.codegen.cpu.node_checks import unsupported_dtype, unsupported_variables
from eagertrace.graph.codegen.cpu.packing import Destination, Packer, part
from eagertrace.graph.codegen.cpu.prefetching import Pacing
from eagertrace.graph.codegen.cpu.weight_formats import Weights
from eagertrace.graph.codegen.kernel import Kernel, KernelCall, Operand, Planner, template
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.builder import Builder
from eagertrace.graph.codegen.llvm.values import BOOL, Index, Register
from eagertrace.graph.codegen.loops.primitives import widened
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.attention import hides_nan_below
from eagertrace.ops.variables.expressions import is_one, minimum, typical

# The tiles of a block share each piece of the keys and values while it is in the nearest cache.
_MOST_TILES, _KEYS_IN_A_SLAB = 8, 96
# Up to this many keys, a wide panel would be mostly padding.
_FEW_KEYS, _NARROW_PANEL = 128, 32


class _Attention(NamedTuple):
    """What shapes the code. Lengths, batch, heads and their strides are arguments."""

    dtype: torch.dtype
    softmax: Softmax
    features: int
    strides: tuple[int, ...]  # Of query, key and value, along the features.
    key_width: int
    value_width: int
    height: int
    is_causal: bool
    packs_values: bool


def _declines(node: Node) -> str | None:
    query, key, value, mask = (node.args[name] for name in ("query", "key", "value", "attn_mask"))
    if node.args["dropout_p"]:
        return "it has dropout"
    if len(query.shape) != 4 or len(key.shape) != 4 or key.shape != value.shape:
        return "its operands are not [batch, heads, tokens, features] alike"
    if query.shape[0] != key.shape[0] or query.shape[1] % key.shape[1]:
        return "it broadcasts its operands"
    if mask is not None and mask.shape[-1:] != key.shape[2:3]:
        return "its mask is the same for all keys"
    if reason := unsupported_variables(query.shape[3], node.args["scale"]):
        return reason
    is_added = mask is not None and mask.dtype != torch.bool
    return unsupported_dtype(query, key, value, node.output, mask if is_added else None)


@template(ops.scaled_dot_product_attention, declines=_declines)
def attention(node: Node, plan: Planner) -> None:
    query, key, value, mask, _, is_causal, scale, _ = node.args.values()
    (_, heads, queries, features), (_, key_heads, keys, _) = query.shape, key.shape
    softmax = Softmax(
        query.dtype,
        features**-0.5 if scale is None else scale,
        None if mask is None else widened(mask.dtype),
        hides_nan_below(query.dtype, keys) if mask is None else 0,
    )
    masks, output = _mask_arguments(plan, mask), plan.write(node.output, (0, 2, 1, 3))
    rows = heads // key_heads * queries
    if is_fixed(rows) and rows <= MOST_ROWS and not is_causal:
        operands = [plan.read(query), plan.read_stored(key), plan.read_stored(value)]
        if all(is_one(x.strides[3]) for x in operands):
            add_decoding_attention(plan, softmax, operands, masks, output)
            return
    _add_tiles(plan, softmax, [*map(plan.read, (query, key, value))], masks, output, is_causal)


def _mask_arguments(plan: Planner, mask: Value | None) -> list[Operand | int]:
    if mask is None:
        return []
    operand = plan.read(mask)
    if not is_one(operand.strides[-1]):
        operand = plan.read_dense(mask)
    strides = [0 if is_one(size) else step for size, step in zip(operand.shape, operand.strides)]
    return [operand, *[0, 0, 0, *strides[:-1]][-3:]]


def _add_tiles(
    plan: Planner,
    softmax: Softmax,
    operands: list[Operand],
    masks: list[Operand | int],
    output: Operand,
    is_causal: bool,
) -> None:
    (query, key, value), dtype = operands, softmax.dtype
    (batch, heads, queries, features), keys = query.shape, key.shape[2]
    target, element = jit.target(), element_type(dtype.itemsize)
    key_width = tile_width(target, element, _NARROW_PANEL if typical(keys) <= _FEW_KEYS else 1024)
    value_width = tile_width(target, element, features)
    has_tiles = not is_fixed(queries) or queries > 2
    height = tile_height(target, element, max(key_width, value_width)) if has_tiles else queries
    spec = _Attention(
        dtype,
        softmax,
        features,
        tuple(operand.strides[3] for operand in (query, key, value)),
        key_width,
        value_width,
        height,
        is_causal,
        has_tiles or not is_one(value.strides[3]) or features % value_width != 0,
    )
    padded_keys = ceil_div(keys, key_width) * key_width
    # The odd cache line keeps the rows of a tile in different cache sets.
    score_stride = padded_keys + 64 // dtype.itemsize
    sizes = (
        padded_keys * features,
        keys * ceil_div(features, value_width) * value_width * spec.packs_values,
        score_stride * height * minimum(ceil_div(queries, height), _MOST_TILES),
    )
    arguments: list[Operand | int] = [
        *(part for operand in (query, key, value) for part in _with_strides(operand)),
        output,
        *(plan.scratch(dtype, size, per_thread=True) for size in sizes),
        *(batch, heads, heads // key.shape[1], queries, keys, score_stride),
        *masks,
    ]
    work = (
        batch * heads * (queries + 8) * padded_keys * (2 * features + 30) // target.lanes(element)
    )
    plan.step(Kernel(_emit, (spec,)), arguments, work)


def _with_strides(operand: Operand) -> list[Operand | int]:
    return [operand, *operand.strides[:3]]


class _Matrix(NamedTuple):
    start: Register
    stride: Index  # From one token to the next.

    def row(self, token: Index) -> Register:
        return self.start + token * self.stride


class _QueryBlock(NamedTuple):
    """Consecutive queries of one head, in tiles, and a row of scores for each."""

    first: Register
    size: Register
    tiles: Register
    keys: Register
    sight: Register  # How many keys past its own position a query takes part in products with.
    scores: _Matrix

    def seen(self, tile: Register, height: int) -> Register:
        reach = self.first + (tile + 1) * height + self.sight
        return self.first.builder.minimum(reach, self.keys)

    def rows(self, tile: Register, height: int) -> list[Register]:
        """A tile that reaches past the last query repeats it, and the repeats are dropped."""
        return [tile.builder.minimum(tile * height + i, self.size - 1) for i in range(height)]


def _emit(b: Builder, call: KernelCall, spec: _Attention) -> None:
    operands = [[call.pointer(spec.dtype), *(call.integer() for _ in range(3))] for _ in range(3)]
    output, key_panels, value_panels, scores = (call.pointer(spec.dtype) for _ in range(4))
    batch, heads, group, queries, keys, score_stride = (call.integer() for _ in range(6))
    if spec.softmax.mask_dtype is not None:
        masks, *mask_strides = (
            call.pointer(spec.softmax.mask_dtype),
            *(call.integer() for _ in range(3)),
        )
    features, height = spec.features, spec.height
    tiles, packed_head, sight = ceil_div(queries, height), b.variable(-1), b.variable(keys)

    with pieces(b, *call.share(batch * heads * tiles), tiles, _MOST_TILES) as (unit, tile, count):
        item, head = unravel(unit, [heads])
        query, key, value = (
            _Matrix(start + item * across_batch + which * across_heads, across_tokens)
            for (start, across_batch, across_heads, across_tokens), which in zip(
                operands, (head, head // group, head // group)
            )
        )
        with b.when(packed_head.value != unit // group):
            packed_head.value = unit // group
            along, across = Axis(features, right=spec.strides[1]), Axis(keys, right=key.stride)
            _pack(b, key.start, along, across, key_panels, spec.key_width)
            if spec.packs_values:
                along = Axis(keys, right=value.stride)
                across = Axis(features, right=spec.strides[2])
                _pack(b, value.start, along, across, value_panels, spec.value_width)
            if spec.is_causal and spec.packs_values:
                # As in torch, a hidden value that is not finite still spoils the sum.
                size = keys * (ceil_div(features, spec.value_width) * spec.value_width)
                sight.value = b.select(_is_finite(b, value_panels, size), 0, keys)

        first = tile * height
        length = b.minimum(queries - first, count * height)
        block = _QueryBlock(first, length, count, keys, sight.value, _Matrix(scores, score_stride))
        mask = None
        if spec.softmax.mask_dtype is not None:
            mask = _Matrix(masks + item * mask_strides[0] + head * mask_strides[1], mask_strides[2])
        _score(b, spec, block, query, key_panels)
        factors = _exponentiate(b, spec, block, mask)
        results = _Matrix(output + (item * queries * heads + head) * features, heads * features)
        values = _Matrix(value_panels, spec.value_width) if spec.packs_values else value
        _average(b, spec, block, values, factors, results)


def _pack(
    b: Builder, source: Register, depth: Axis, columns: Axis, panels: Register, width: int
) -> None:
    start = Weights.at(source)
    packer = Packer.of(start.format, width, depth, columns)
    with b.loop(0, columns.size, width) as column:
        piece = columns._replace(size=part(b, columns.size, column, width))
        to = Destination(panels + column * depth.size, width, width)
        packer.pack(b, start + column * columns.right, depth, piece, to)


def _is_finite(b: Builder, start: Register, count: Register) -> Register:
    assert start.type.pointee is not None
    lanes = b.target.lanes(start.type.pointee)
    found = b.variable(True, BOOL.vector(lanes))
    with b.loop(0, count, lanes) as i:
        found.value &= abs(b.load(start + i, lanes)) < math.inf
    return b.reduce("and", found.value)


def _score(
    b: Builder, spec: _Attention, block: _QueryBlock, query: _Matrix, panels: Register
) -> None:
    width, height, features = spec.key_width, spec.height, spec.features
    pacing = Pacing(b, features * width * spec.dtype.itemsize, features, block.tiles)
    with (
        b.loop(0, block.seen(block.tiles - 1, height), width) as column,
        b.loop(block.tiles) as tile,
        b.when(column < block.seen(tile, height)),
    ):
        panel = panels + column * features
        rows = [query.row(block.first + i) for i in block.rows(tile, height)]
        ahead = pacing.share(panel + features * width, tile)
        scores = Sums(block.scores.row(tile * height) + column, block.scores.stride)
        multiply(b, rows, panel, width, [Axis(features, spec.strides[0], width)], scores, ahead)


def _exponentiate(
    b: Builder, spec: _Attention, block: _QueryBlock, mask: _Matrix | None
) -> Register:
    """Turn products into a softmax's numerators, and give what to multiply each row by."""
    element = element_type(spec.dtype.itemsize)
    peaks, factors = (b.stack(element, _MOST_TILES * spec.height) for _ in range(2))
    # Each pass has its own loop over the rows, so that the processor can overlap short ones.
    with b.loop(block.size) as i:
        visible = b.minimum(block.keys, block.first + i + 1) if spec.is_causal else block.keys
        seen, terms = block.seen(i // spec.height, spec.height), mask and mask.row(block.first + i)
        peaks[i] = spec.softmax.mask(block.scores.row(i), seen, visible, terms)
    with b.loop(block.size) as i:
        seen = block.seen(i // spec.height, spec.height)
        total = spec.softmax.exponentiate(block.scores.row(i), seen, peaks[i], block.keys)
        factors[i] = normaliser(peaks[i], total)
    return factors


def _average(
    b: Builder,
    spec: _Attention,
    block: _QueryBlock,
    values: _Matrix,
    factors: Register,
    results: _Matrix,
) -> None:
    width, height, features = spec.value_width, spec.height, spec.features
    element = element_type(spec.dtype.itemsize)
    lanes = b.target.lanes(element)
    pacing = Pacing(b, _KEYS_IN_A_SLAB * width * element.size, _KEYS_IN_A_SLAB, block.tiles)
    sums = b.stack(element, _MOST_TILES * height * width)
    with b.loop(0, features, width) as column:
        panel = values.start + (column * block.keys if spec.packs_values else column)
        with (
            b.loop(0, block.seen(block.tiles - 1, height), _KEYS_IN_A_SLAB) as first,
            b.loop(block.tiles) as tile,
        ):
            rows = [block.scores.row(i) + first for i in block.rows(tile, height)]
            slab, tile_sums = panel + first * values.stride, sums + tile * (height * width)
            length = b.minimum(block.seen(tile, height) - first, _KEYS_IN_A_SLAB)
            ahead = pacing.share(slab + _KEYS_IN_A_SLAB * width, tile)
            depth = [Axis(length, 1, values.stride)]
            multiply(b, rows, slab, width, depth, Sums(tile_sums, width, first > 0), ahead)
        with b.loop(block.size) as i:
            for offset in range(0, width, lanes):
                left = features - column - offset if features > width else features - offset
                mask = b.first_lanes(left, lanes) if features % width else None
                total = b.load(sums + i * width + offset, lanes) * factors[i]
                b.store(results.row(block.first + i) + column + offset, total, mask)

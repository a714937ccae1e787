"""Dropout's masks, from torch's own random stream, a vector of words at a time.

Torch steps its Mersenne Twister word by word, which can take longer than the rest of a step.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.builder import Builder, Module
from eagertrace.graph.codegen.llvm.values import I32, I64, Register, pointer
from eagertrace.graph.codegen.loops.primitives import TYPES
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node
from eagertrace.ops.private import system, torch_layout, torch_tensors
from eagertrace.ops.registry import CREATION, Op
from eagertrace.ops.variables.expressions import typical

_FEWEST = 1024  # Elements that repay the call through ctypes.
_WORDS, _LAG, _LANES = torch_layout.TWISTER_WORDS, 397, 16


def use_quick_draws(graph: Graph) -> None:
    for node in graph:
        _take_over_draw(node)


def _take_over_draw(node: Node) -> bool:
    """Give a node that fills a mask a quicker kernel, if it is such a node."""
    if node.op.overload is not torch.ops.aten.bernoulli_.float:
        return False
    mask = node.args["input"]
    is_plain = mask.type.has_layout and mask.device.type == "cpu" and mask.type.is_dense
    if not is_plain or mask.is_outside or mask.dtype not in (torch.float32, torch.float64):
        return False
    if typical(math.prod(mask.shape)) < _FEWEST:
        return False
    if (op := _bernoulli(mask.dtype, jit.target())) is None:
        return False
    node.become(op, node.args)
    if mask.node is not None and mask.node.op.overload is torch.ops.aten.empty_like.default:
        mask.node.become(_EMPTY, _EMPTY.bind(mask.shape, mask.type.strides, mask.dtype))
    return True


def empty_mask(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Through the dispatcher, making a mask takes about as long as filling it."""
    return torch_tensors.empty_on_cpu(shape, strides, dtype)


_EMPTY = Op(empty_mask, CREATION)


@functools.cache
def _bernoulli(dtype: torch.dtype, target: jit.Target) -> Op | None:
    """None if this build of torch draws in another way, as it does through MKL."""
    if torch_layout.generator_fields() is None:
        return None
    code = jit.compile(("bernoulli", dtype), functools.partial(_define, dtype), target)
    fill = ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 4)(code.address("fill"))
    fill.code = code  # type: ignore[attr-defined]  # That keeps it loaded.

    def bernoulli_(input: Tensor, p: float, *, generator: torch.Generator | None = None) -> None:
        source = torch_layout.generator_address(generator or torch.default_generator)
        fill(source, input.data_ptr(), input.numel(), math.ceil(p * 2**53))

    def outcome(draw: Callable[..., object]) -> list[object]:
        generator = torch.Generator("cpu").manual_seed(1)
        mask = torch.empty(31, 33, dtype=dtype, device="cpu").T
        draw(mask, 0.7, generator=generator)
        return [mask.tolist(), generator.get_state().tolist()]

    if outcome(bernoulli_) != outcome(Tensor.bernoulli_):
        return None
    return Op(bernoulli_, writes=("input",), random=True)


def _define(dtype: torch.dtype, module: Module) -> None:
    b = module.function("fill", [I64, pointer(TYPES[dtype]), I64, I64])
    generator, mask, count, threshold = b.arguments
    fields = torch_layout.generator_fields()
    assert fields is not None
    left, following, saved = (
        (generator + (fields.twister + offset)).to(pointer(I32))
        for offset in torch_layout.TWISTER_FIELDS
    )
    mutex = generator + fields.mutex
    # As in torch's own draws, so that no two threads get the same words.
    b.call(b.imported("lock", system.c_function(system.LOCK_MUTEX)), [mutex], I32)
    # An element takes two words, so one may be left over. It waits just before the next round's.
    words = b.stack(I32, 2 * _WORDS + _LANES) + _LANES
    with b.loop(0, _WORDS, _LANES) as i:
        b.store(words + i, b.load(saved + i, _LANES))

    position, done = b.variable(_WORDS + 1 - left[0].to(I64)), b.variable(0)
    with b.forever() as rounds:
        b.leave(rounds, done.value == count)
        with b.when(position.value >= _WORDS - 1):
            words[-1] = words[_WORDS - 1]
            _twist(b, words)
            position.value -= _WORDS
        pairs = b.minimum((_WORDS - position.value) // 2, count - done.value)
        with b.loop(0, pairs, _LANES) as i:
            drawn = _is_below(b, words + position.value + 2 * i, threshold).to(TYPES[dtype])
            room = count - done.value - i  # What goes past the pairs, the next round overwrites.
            for is_whole in b.branches(room >= _LANES):
                is_inside = None if is_whole else b.first_lanes(room, _LANES)
                b.store(mask + done.value + i, drawn, is_inside)
        position.value += 2 * pairs
        done.value += pairs

    with b.loop(0, _WORDS, _LANES) as i:
        b.store(saved + i, b.load(words + i, _LANES))
    left[0] = (_WORDS + 1 - position.value).to(I32)
    following[0] = position.value.to(I32)
    b.call(b.imported("unlock", system.c_function(system.UNLOCK_MUTEX)), [mutex], I32)


def _is_below(b: Builder, pairs: Register, threshold: Register) -> Register:
    """A pair is a fraction of 53 bits. Its first word has the top 21, which nearly always tell."""
    both = b.load(pairs, 2 * _LANES)
    top = _tempered(b.shuffle(both, range(0, 2 * _LANES, 2))) & 2**21 - 1
    limit = (threshold >> 32).to(I32)
    is_below = b.variable(top < limit)
    with b.when(b.reduce("or", top == limit)):
        rest = _tempered(b.shuffle(both, range(1, 2 * _LANES, 2))).to(I64) & 2**32 - 1
        is_below.value = (top.to(I64) << 32 | rest) < threshold
    return is_below.value


def _twist(b: Builder, words: Register) -> None:
    """The next words follow the old ones in memory, and then take their place."""
    with b.loop(0, _WORDS, _LANES) as i:
        first, second, far = (b.load(words + i + ahead, _LANES) for ahead in (0, 1, _LAG))
        joined = first & _signed(0x80000000) | second & 0x7FFFFFFF
        mixed = far ^ joined.shift_right_unsigned(1) ^ -(joined & 1) & _signed(0x9908B0DF)
        b.store(words + i + _WORDS, mixed)
    with b.loop(0, _WORDS, _LANES) as i:
        b.store(words + i, b.load(words + i + _WORDS, _LANES))


def _tempered(word: Register) -> Register:
    word ^= word.shift_right_unsigned(11)
    word ^= word << 7 & _signed(0x9D2C5680)
    word ^= word << 15 & _signed(0xEFC60000)
    return word ^ word.shift_right_unsigned(18)


def _signed(bits: int) -> int:
    return bits - 2**32

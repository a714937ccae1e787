"""Split each scheduled group into what shapes its code and what is passed at run time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from eagertrace.graph.codegen.cpu.transposition import transposition
from eagertrace.graph.codegen.kernel import Kernel, Operand
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.codegen.llvm.strided import LONGEST_SHUFFLED
from eagertrace.graph.codegen.loops.fusion import Group, Instruction, KernelGroup, Loop
from eagertrace.graph.codegen.loops.nests import (
    ADDRESSED,
    STRIDED,
    SUM_BLOCK,
    Chain,
    LoopNest,
    analyse,
    carried,
    code_cost,
    emit_loop,
)
from eagertrace.graph.codegen.loops.primitives import widened
from eagertrace.graph.codegen.loops.statements import Access, Axes, Buffer, Step, Storage
from eagertrace.graph.codegen.specs import with_loose_numbers
from eagertrace.ops.variables.expressions import (
    Expr,
    exact_quotient,
    hint,
    is_one,
    same,
    surely,
    typical,
)

# Other numbers are arguments, so that kernels which differ only in them are compiled once.
_LITERALS = (0, 1, -1, math.inf, -math.inf)
_CHEAP = 16  # The cost of code that may as well be emitted several times.
_SHORT = 100  # And of code whose long rows repay compiling it for two vectors at a time.
FAILURE = Buffer(Storage.ARENA, torch.int64)  # The word that a failed check sets.


class Awaited(NamedTuple):
    """Stands among a template's arguments for those of its epilogue, until they are known."""

    chain: Chain
    access: Access
    columns: int


def steps_of(groups: Sequence[Group]) -> list[Step]:
    loaded = loaded_buffers(groups)
    steps = []
    for group in groups:
        if isinstance(group, KernelGroup):
            nodes = group.nodes
            steps += [step._replace(nodes=nodes) for step in _template_steps(group, loaded)]
        elif code := pruned(group, loaded):
            steps.append(_transposition(group, code) or _loop_step(group, code))
    return steps


def loaded_buffers(groups: Sequence[Group]) -> set[Buffer]:
    return {buffer for group in groups for buffer in group.loaded()}


def _transposition(loop: Loop, code: list[Instruction]) -> Step | None:
    if [each.primitive for each in code] != ["load", "store"] or loop.is_reduction:
        return None
    step = transposition(code[0].detail, code[1].detail, loop.cuts)
    return step and step._replace(nodes=loop.nodes)


def pruned(loop: Loop, loaded: set[Buffer]) -> list[Instruction]:
    """The loop's instructions and stores, without those that have no effect."""
    code = loop.instructions + [
        Instruction("store", target.buffer.dtype, (value,), target)
        for target, value in loop.stores.items()
        if target.buffer in loaded or target.buffer.outlives_call
    ]
    live: set[int] = set()
    for i in reversed(range(len(code))):
        if i in live or code[i].primitive in ("store", "require", "accumulator"):
            live.update(code[i].operands, (i,))
    if len(live) == len(code):
        return code
    numbers = {old: new for new, old in enumerate(sorted(live))}
    return [
        Instruction(primitive, dtype, tuple(numbers[i] for i in operands), detail)
        for primitive, dtype, operands, detail in map(code.__getitem__, numbers)
    ]


def _abstracted(
    loop: Loop, code: list[Instruction], cuts: Sequence[int]
) -> tuple[tuple[Instruction, ...], list[Any]]:
    """Take addresses, strides and numbers out of the code. An axis is named by its cut."""
    abstract, arguments, moves = [], list[Any](), dict[Axes, Any]()
    for primitive, dtype, operands, detail in code:
        if primitive == "require":
            arguments.append(_start(FAILURE))
        elif detail is not None and detail.buffer.place is Storage.NUMBER:
            number = detail.buffer.number
            if not isinstance(number, Expr) and number in _LITERALS:
                primitive, detail = "literal", repr(number)
            else:
                arguments.append(_start(detail.buffer) if number is None else number)
                primitive, detail = "number", number is None or dtype.is_floating_point
        elif detail is not None:
            buffer = detail.buffer
            if buffer.place is Storage.INDEX:
                primitive = "index"
            elif primitive == "load" and buffer in loop.writes:
                primitive = "load early"  # A later phase would find it overwritten.
            arguments.append(
                detail.offset if primitive == "index" else _start(buffer, detail.offset)
            )
            if detail.axes not in moves:
                moves[detail.axes] = _moves(detail, cuts)
            detail, strides = moves[detail.axes]
            arguments += strides
        abstract.append(Instruction(primitive, dtype, operands, detail))
    return tuple(abstract), arguments


def _moves(access: Access, cuts: Sequence[int]) -> tuple[tuple[int, ...], list[int]]:
    """How its address moves along each axis, and the strides that are left to arguments."""
    strides = [access.stride_at(cut) for cut in cuts]
    moves = tuple(
        STRIDED
        if isinstance(stride, Expr) or stride > (0 if axis else LONGEST_SHUFFLED)
        else stride
        for axis, stride in enumerate(strides)
    )
    return moves, [stride for stride, move in zip(strides, moves) if move == STRIDED]


def _start(buffer: Buffer, offset: int = 0) -> Operand:
    return Operand(buffer, buffer.dtype, (), (), offset)


def _loop_step(loop: Loop, instructions: list[Instruction]) -> Step:
    sizes = {cut: following // cut for cut, following in pairwise(loop.cuts)} or {1: 1}
    vector, inside = _inner_axes(loop, sizes, instructions)
    cuts = [vector, *inside, *(cut for cut in sizes if cut not in {vector, *inside})]
    code, arguments = _abstracted(loop, instructions, cuts)
    reduces_lanes = loop.is_reduction and same(vector, loop.inner)
    nest = LoopNest(1, len(inside), len(cuts) - len(inside) - 1, reduces_lanes, False, False, False)

    target = jit.target()
    varying = [each for each, axes in zip(code, analyse(code, nest.depth)[0]) if axes & 1]
    dtypes = {widened(each.dtype) for each in varying}
    # The narrowest float fills a vector, so that one sum in float64 does not slow the whole loop.
    floats = [dtype.itemsize for dtype in dtypes if dtype.is_floating_point]
    itemsize = min(floats) if floats else max((dtype.itemsize for dtype in dtypes), default=8)
    lanes = target.vector_bytes // itemsize
    cost = code_cost(varying)
    work = loop.total // sizes[vector] * ((sizes[vector] + lanes - 1) // lanes) * cost
    is_cheap, is_short = cost <= _CHEAP, _CHEAP < cost <= _SHORT
    if loop.is_reduction and is_cheap and itemsize > 1 and typical(sizes[vector]) >= 16 * lanes:
        lanes *= 4  # Independent accumulators hide the latency of each.
    elif is_short and floats and typical(sizes[vector]) >= 32 * lanes:
        lanes *= 2  # Two chains side by side keep the processor busy while each waits.
    turns = math.prod(sizes[cut] for cut in inside)
    turns *= (sizes[vector] + lanes - 1) // lanes if reduces_lanes else 1
    is_ragged = exact_quotient(sizes[vector], lanes) is None
    gathers = any(each.primitive in ADDRESSED and each.detail[0] == STRIDED for each in code)
    wants_plain_vectors = is_cheap or gathers or typical(turns) > 64
    nest = nest._replace(
        lanes=lanes,
        is_ragged=is_ragged,
        always_masks=is_ragged and target.isa == "avx512" and not wants_plain_vectors,
        sums_in_blocks=loop.is_reduction and not surely(lambda: turns <= SUM_BLOCK),
    )
    for i in carried(code, nest.depth):
        arguments.append(_start(Buffer(Storage.PRIVATE, code[i].dtype, turns * lanes)))
    arguments = [sizes[cut] for cut in cuts] + arguments
    writes = [*loop.writes]
    if any(each.primitive == "require" for each in code):
        writes.append(FAILURE)
    work = 0 if same(loop.total, loop.depth) else work
    return Step(Kernel(emit_loop, (nest, code)), arguments, work, loop.nodes, writes)


def _inner_axes(
    loop: Loop, sizes: dict[int, int], code: Sequence[Instruction]
) -> tuple[int, list[int]]:
    """The vector axis, and the axes to loop over for each vector, by their cuts."""
    if loop.is_reduction:
        first, end = hint(loop.inner), hint(loop.inner * loop.depth)
        return 1, [cut for cut in sizes if max(first, 2) <= hint(cut) < end]
    # Rather than leave vectors nearly empty, lay them across a short innermost axis.
    if typical(sizes[1]) <= LONGEST_SHUFFLED and typical(sizes.get(sizes[1], 0)) >= 16:
        return sizes[1], [1]
    # In a transposition, finish with the cache lines that one vector has fetched.
    for each in code:
        if (
            each.primitive == "load"
            and typical(each.detail.stride_at(1)) >= 16
            and typical(sizes[1]) >= 128
        ):
            return 1, [cut for cut in sizes if is_one(each.detail.stride_at(cut))][:1]
    return 1, []


def _template_steps(group: KernelGroup, loaded: set[Buffer]) -> list[Step]:
    filled, stores = {}, []
    for awaited, loop in zip(group.template.results, group.loops):
        code = pruned(loop, loaded)
        _lend_destination(awaited.access, loop, code)
        stores += [each.detail for each in code if each.primitive == "store"]
        # A single column has no stride of its own, and no cut beyond the total has one either.
        cuts = (loop.total if is_one(awaited.columns) else 1, awaited.columns)
        awaited.chain.code, filled[id(awaited)] = _abstracted(loop, code, cuts)

    def completed(step: Step) -> Step:
        arguments = [w for a in step.arguments for w in filled.get(id(a), (a,))]
        kernel, arguments = with_loose_numbers(step.kernel, arguments)
        step = step._replace(kernel=kernel, arguments=arguments)
        if not step.banding:
            return step._replace(writes=group.writes)
        is_dense = same([store[1:] for store in stores], [(0, ((group.total, 1),))])
        banding = (
            step.banding if is_dense and len(group.loops) == 1 else step.banding._replace(part=None)
        )
        return step._replace(writes=[store.buffer for store in stores], banding=banding)

    return [completed(step) for step in group.template.steps]


def _lend_destination(result: Access, loop: Loop, code: list[Instruction]) -> None:
    """If a template's own result is never stored, its partial sums use the memory of what is."""
    stored = [each.detail for each in code if each.primitive == "store"]
    if any(same(result, target) for target in stored):
        return
    read = loop.loaded()
    for target in stored:
        buffer = target.buffer
        if (
            same(target[1:], result[1:])
            and same((buffer.dtype, buffer.count), (result.buffer.dtype, result.buffer.count))
            and buffer not in read
        ):
            result.buffer.alias = buffer
            return

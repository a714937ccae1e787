"""One CUDA graph, which knows only addresses, behind a function of tensors."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.memory import stretch, strided_copy
from eagertrace.graph.ir.nodes import Value
from eagertrace.graph.runtime.cuda.device import Gpu
from eagertrace.graph.runtime.python import Run
from eagertrace.graph.runtime.undo import Journal
from eagertrace.ops.private.torch_tensors import bump_versions, copy_all, read_pointer

MOST_COMPARED = 1 << 16  # Elements of each tensor, evenly spread.
HEADROOM = 1.25  # For the gaps that the allocator leaves.


class Passing(enum.Enum):
    LIVE = "read in place"
    COPIED = "copied in"
    UPLOADED = "uploaded from the host"
    FROZEN = "frozen"  # A number. Each of its values needs a CUDA graph of its own.


class CaptureFailed(Exception):
    """Nothing has changed. The text completes "because"."""


class CapturedGraph:
    """With the buffers that stand for the tensors that differ between calls."""

    def __init__(
        self, gpu: Gpu, graph: Graph, run: Run, passing: Sequence[Passing], inputs: Sequence[Any]
    ) -> None:
        places = {how: [n for n, each in enumerate(passing) if each is how] for how in Passing}
        self.live = places[Passing.LIVE]
        self.pointers = [read_pointer(inputs[n]) for n in self.live]
        self.written_live = [n for n in self.live if graph.inputs[n].is_written]
        self.copied: list[tuple[int, Tensor]] = []
        self.uploaded: list[tuple[list[int], Tensor]] = []
        stand_ins = list(inputs)
        with torch.inference_mode(False), torch.no_grad():
            for n in places[Passing.COPIED]:
                stand_ins[n] = strided_copy(inputs[n])
                self.copied.append((n, stretch(stand_ins[n])))
            for dtype in {inputs[n].dtype for n in places[Passing.UPLOADED]}:
                group = [n for n in places[Passing.UPLOADED] if inputs[n].dtype is dtype]
                buffer = gpu.upload(torch.stack([inputs[n] for n in group]))
                self.uploaded.append((group, buffer))
                for n, scalar in zip(group, buffer):
                    stand_ins[n] = scalar
        self.copied_back = [(n, buffer) for n, buffer in self.copied if graph.inputs[n].is_written]
        buffers = [buffer for _, buffer in (*self.copied, *self.uploaded)]
        self.launch: Callable[[], Any]
        self.launch, self.results = gpu.capture(lambda: run(*stand_ins), buffers)
        self._copied_out = _memory_of(self.results)

    def fits(self, inputs: Sequence[Any]) -> bool:
        return [read_pointer(inputs[n]) for n in self.live] == self.pointers

    def replay(self, inputs: Sequence[Any]) -> list[Any]:
        """If memory runs out, it does before anything has changed."""
        results = [_alike(x) if isinstance(x, Tensor) else x for x in self.results]
        for n, buffer in self.copied:
            buffer.copy_(stretch(inputs[n]))
        for group, buffer in self.uploaded:
            # CUDA stages pageable memory before it returns, so the stack may go at once.
            buffer.copy_(torch.stack([inputs[n] for n in group]), non_blocking=True)
        self.launch()
        for n, buffer in self.copied_back:
            stretch(inputs[n]).copy_(buffer)
        if self.written_live:
            bump_versions([inputs[n] for n in self.written_live])
        if self._copied_out:
            copy_all(_memory_of(results), self._copied_out)
        return results


def _alike(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _memory_of(results: Sequence[Any]) -> list[Tensor]:
    return [stretch(x) for x in results if isinstance(x, Tensor)]


def capture_and_check(
    gpu: Gpu, graph: Graph, run: Run, passing: Sequence[Passing], inputs: Sequence[Any]
) -> tuple[CapturedGraph, list[Any]]:
    """Run plainly, which warms the libraries up, and then as a graph. Only that run counts.

    What is kept in between lies on the host, so this takes no more of the GPU than one call does.
    """
    written = [x.data for x, value in zip(inputs, graph.inputs) if value.is_written]
    originals = [gpu.download(stretch(tensor)) for tensor in written]
    journal = Journal()
    for stream in {node.stream for node in graph if node.is_random}:
        journal.keep_stream(*stream)

    def undo() -> None:
        journal.undo()
        for tensor, original in zip(written, originals):
            stretch(tensor).copy_(original)

    def samples(results: Sequence[Any]) -> list[Tensor]:
        compared = [x for x, value in zip(results, graph.outputs) if _has_set_contents(value)]
        return [gpu.download(_sample(x)) for x in (*compared, *written)]

    cached = gpu.empty_cache()
    try:
        expected = samples(run(*inputs))
    finally:
        undo()
    try:
        # The graph keeps its working memory for good, and all else has to fit as it did before.
        working = gpu.empty_cache()
        if gpu.free_bytes() < HEADROOM * (working + max(working, cached)):
            raise torch.OutOfMemoryError("it would leave too little memory for other work")
        captured = CapturedGraph(gpu, graph, run, passing, inputs)
        undo()
        results = captured.replay(inputs)
        is_right = all(map(_agree, samples(results), expected))
    except Exception as error:
        undo()
        raise CaptureFailed(f"capturing it failed with {error!r:.200}") from error
    if not is_right:
        undo()
        raise CaptureFailed("its first replay differed from the plain one")
    return captured, results


def _has_set_contents(value: Value) -> bool:
    """What a kernel keeps for its backward, such as a random state, it may leave unwritten."""
    node = value.node
    if node is None or value.dtype is None or "empty" in node.op.name:
        return False
    return value is node.outputs[0] or value.dtype.is_floating_point


def _sample(tensor: Tensor) -> Tensor:
    step = tensor.numel() // MOST_COMPARED + 1
    return tensor.reshape(-1)[:: step | 1]  # An even step could stay in one column.


def _agree(actual: Tensor, expected: Tensor) -> bool:
    """Equal but for rounding. Kernels that add atomically differ from one run to the next."""
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(actual, expected)
    tolerance = 1e-3 if expected.itemsize >= 4 else 2e-2
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    wide = torch.promote_types(expected.dtype, torch.float32)
    error = torch.where(same, 0, actual - expected).to(wide).norm()
    return bool(error <= tolerance * expected.nan_to_num(0, 0, 0).to(wide).norm())

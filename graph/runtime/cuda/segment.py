"""A run of nodes as a CUDA graph, which knows only addresses, behind a function of tensors."""

from __future__ import annotations

import collections
import enum
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.memory import stretch, strided_copy
from eagertrace.graph.runtime.cuda import device as devices
from eagertrace.graph.runtime.python import generate
from eagertrace.graph.runtime.undo import Journal
from eagertrace.ops.private.torch_tensors import bump_versions, read_pointer
from eagertrace.ops.warning import TraceWarning

MAX_CAPTURES = 4  # Weights that have moved this often are copied in from then on.
Tensors = Sequence[Tensor]


class Passing(enum.Enum):
    LIVE = "read in place"
    COPIED = "copied in"
    UPLOADED = "uploaded from the host"


class CudaSegment:
    def __init__(self, graph: Graph, passing: list[Passing], device: torch.device) -> None:
        self.graph, self.passing, self.device = graph, passing, device
        self.plain = generate(graph, autograd=False)
        self.is_refused = False
        self._captures = 0
        self._captured: _Captured | None = None

    def __call__(self, *tensors: Tensor) -> Tensors:
        gpu = devices.get(self.device)
        if self.is_refused or gpu.is_capturing():
            return self.plain(*tensors)
        with gpu.turn():
            if self._captured is not None and self._captured.fits(tensors):
                return self._captured.replay(tensors)
            return self._capture_and_check(tensors)

    def _capture_and_check(self, tensors: Tensors) -> Tensors:
        """Run plainly, which warms the libraries up, then as a graph. Only one run counts."""
        self._captured, self._captures = None, self._captures + 1
        if self._captures == MAX_CAPTURES:
            self.passing = [Passing.COPIED if how is Passing.LIVE else how for how in self.passing]
        written = [t for t, value in zip(tensors, self.graph.inputs) if value.is_written]
        journal = Journal()
        if any(node.is_random for node in self.graph):
            journal.keep_stream(None, self.device)
        for tensor in written:
            journal.keep(tensor)
        try:
            expected = [*self.plain(*tensors), *map(Tensor.clone, written)]
        finally:
            journal.undo()
        try:
            captured = _Captured(self, tensors)
            journal.undo()
            results = captured.replay(tensors)
            if all(map(_agree, [*results, *written], expected)):
                self._captured = captured
                return results
            reason = "its first replay differed from the plain one"
        except Exception as error:
            reason = f"capturing it failed with {error!r:.200}"
        journal.undo()
        self.is_refused = True
        file, line = next((node.source for node in self.graph if node.source), ("<graph>", 0))
        message = f"The ops from here on run one by one and not as a CUDA graph, because {reason}."
        warnings.warn_explicit(message, TraceWarning, file, line)
        return self.plain(*tensors)

    def __str__(self) -> str:
        counts = collections.Counter(self.passing)
        listed = [f"{counts[how]} {how.value}" for how in Passing if counts[how]]
        return f"of its tensors, {', '.join([*listed, f'{len(self.graph.outputs)} copied out'])}"


class _Captured:
    """One CUDA graph, and the buffers that stand for the tensors that differ between calls."""

    def __init__(self, segment: CudaSegment, tensors: Tensors) -> None:
        gpu, inputs = devices.get(segment.device), segment.graph.inputs
        places = {how: [n for n, h in enumerate(segment.passing) if h is how] for how in Passing}
        self.live = places[Passing.LIVE]
        self.pointers = [read_pointer(tensors[n]) for n in self.live]
        self.written_live = [n for n in self.live if inputs[n].is_written]
        self.copied: list[tuple[int, Tensor]] = []
        self.uploaded: list[tuple[list[int], Tensor]] = []
        stand_ins = list(tensors)
        with torch.inference_mode(False), torch.no_grad():
            for n in places[Passing.COPIED]:
                stand_ins[n] = strided_copy(tensors[n])
                self.copied.append((n, stretch(stand_ins[n])))
            for dtype in {tensors[n].dtype for n in places[Passing.UPLOADED]}:
                group = [n for n in places[Passing.UPLOADED] if tensors[n].dtype is dtype]
                buffer = gpu.upload(torch.stack([tensors[n] for n in group]))
                self.uploaded.append((group, buffer))
                for n, scalar in zip(group, buffer):
                    stand_ins[n] = scalar
        self.copied_back = [(n, buffer) for n, buffer in self.copied if inputs[n].is_written]
        buffers = [buffer for _, buffer in (*self.copied, *self.uploaded)]
        self.launch: Callable[[], Any]
        self.launch, self.results = gpu.capture(lambda: segment.plain(*stand_ins), buffers)

    def fits(self, tensors: Tensors) -> bool:
        return [read_pointer(tensors[n]) for n in self.live] == self.pointers

    def replay(self, tensors: Tensors) -> Tensors:
        for n, buffer in self.copied:
            buffer.copy_(stretch(tensors[n]))
        for group, buffer in self.uploaded:
            # CUDA stages pageable memory before it returns, so the stack may go at once.
            buffer.copy_(torch.stack([tensors[n] for n in group]), non_blocking=True)
        self.launch()
        for n, buffer in self.copied_back:
            stretch(tensors[n]).copy_(buffer)
        if self.written_live:
            bump_versions([tensors[n] for n in self.written_live])
        return [strided_copy(result) for result in self.results]


def _agree(actual: Tensor, expected: Tensor) -> bool:
    """Equal but for rounding. Kernels that add atomically differ from one run to the next."""
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(actual, expected)
    tolerance = 1e-3 if expected.itemsize >= 4 else 2e-2
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    wide = torch.promote_types(expected.dtype, torch.float32)
    error = torch.where(same, 0, actual - expected).to(wide).norm()
    return bool(error <= tolerance * expected.nan_to_num(0, 0, 0).to(wide).norm())

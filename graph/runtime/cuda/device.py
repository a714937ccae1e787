"""One GPU: capturing on it, and taking turns in the memory that its CUDA graphs share.

Results are copied out after each replay, so all graphs of a device can use one pool, and memory
does not grow with the number of shapes. In return they must never run at the same time.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from eagertrace.ops.private.torch_tensors import borrowed
from eagertrace.ops.settings import COLLECTOR


class Gpu:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._lock = threading.RLock()
        self._side = torch.cuda.Stream(device)  # The default stream cannot be captured.
        self._stream = torch.cuda.current_stream(device)  # That of the latest turn.
        self._pool = weakref.WeakSet[torch.cuda.CUDAGraph]()  # A pool dies with its last graph.
        self._buffers = weakref.WeakKeyDictionary[torch.cuda.CUDAGraph, Sequence[Tensor]]()

    def is_capturing(self) -> bool:
        """Whether the caller is making a CUDA graph of its own."""
        return torch.cuda.is_current_stream_capturing()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Work on the caller's stream, after what earlier turns have put on theirs."""
        with self._lock:
            stream = torch.cuda.current_stream(self.device)
            if stream != self._stream:
                stream.wait_stream(self._stream)
                self._stream = stream
                for buffers in list(self._buffers.values()):
                    for buffer in buffers:
                        buffer.record_stream(stream)
            yield

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device)

    def download(self, tensor: Tensor) -> Tensor:
        return tensor.to("cpu")

    def empty_cache(self) -> int:
        """Give back what the allocator keeps for reuse, and say how many bytes that was."""
        torch.cuda.synchronize(self.device)
        before = torch.cuda.memory_reserved(self.device)
        torch.cuda.empty_cache()
        return before - torch.cuda.memory_reserved(self.device)

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def capture(
        self, work: Callable[[], Any], buffers: Sequence[Tensor]
    ) -> tuple[Callable[[], None], Any]:
        """A function that launches what `work` would, and the tensors that it will fill.

        Those do not own their memory, which the next capture is free to use as well.
        """
        self.empty_cache()  # A pool cannot take that memory, nor free it while a capture is on.
        graph, sibling = torch.cuda.CUDAGraph(), next(iter(self._pool), None)
        try:
            with self._capturing(graph, sibling):
                results = work()
        except Exception:
            # A failed capture may leave its pool and the random generator in capturing mode.
            # The pool is not used again, and a capture that succeeds resets the generator.
            self._pool.clear()
            self._side = torch.cuda.Stream(self.device)  # cuBLAS kept the old one's space there.
            with self._capturing(torch.cuda.CUDAGraph(), None):
                torch.zeros(1, device=self.device)
            raise
        self._pool.add(graph)
        self._buffers[graph] = buffers
        return graph.replay, [borrowed(x) if isinstance(x, Tensor) else x for x in results]

    @contextlib.contextmanager
    def _capturing(
        self, graph: torch.cuda.CUDAGraph, sibling: torch.cuda.CUDAGraph | None
    ) -> Iterator[None]:
        """Unlike `torch.cuda.graph`, this restores the stream if ending the capture fails."""
        self._side.wait_stream(self._stream)
        # The collector could destroy an old CUDA graph, which is an error during a capture.
        with COLLECTOR.held(False), torch.cuda.stream(self._side):
            pool = None if sibling is None else sibling.pool()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                yield
            except BaseException:
                with contextlib.suppress(RuntimeError):  # It would only hide the cause.
                    graph.capture_end()
                raise
            graph.capture_end()
        self._stream.wait_stream(self._side)


get = functools.cache(Gpu)

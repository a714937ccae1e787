"""Recording a call inside activation checkpointing: what does it have autograd save?"""

from typing import Any

import torch
from torch import Tensor

from eagertrace.graph.autodiff.packing import Saves, saves_of
from eagertrace.ops.private.torch_autograd import saving_hooks
from eagertrace.ops.symbolic import active_recorder
from eagertrace.tracing.record.ignored import ignored
from eagertrace.tracing.record.tape import refuse


class NotingSaves(torch.autograd.graph.saved_tensors_hooks):
    """The checkpoint's hooks still get all of it, so this call saves memory like any other."""

    def __init__(self, recorder: Any) -> None:
        self._recorder, self._saves = recorder, Saves()
        self._pack, self._unpack = saving_hooks()
        recorder.history.saves = self._saves
        super().__init__(self.pack, self.unpack)

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        del self.pack_hook, self.unpack_hook  # A cycle would keep the checkpoint's inputs alive.

    @ignored
    def pack(self, tensor: Tensor) -> tuple[bool, Any]:
        if self._recorder.paused > self._recorder.watch.paused:
            return False, tensor  # It is one of the recorder's stand-ins.
        self._saves += saves_of([tensor])
        return True, self._pack(tensor)

    @ignored
    def unpack(self, saved: tuple[bool, Any]) -> Tensor:
        is_packed, handle = saved
        is_recording = self._recorder is active_recorder()
        if is_packed and is_recording:
            reason = "it runs a backward through a checkpoint that it has not made"
            self._recorder.attempt(refuse, reason, "Call backward outside.")
        return self._unpack(handle) if is_packed else handle

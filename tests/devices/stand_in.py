"""A device that is neither the CPU nor CUDA, and that lacks float64 as Apple's `mps` does.

Its ops are the CPU's, on the same memory. It cannot be unregistered, so it needs its own process.
"""

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
DEVICE, CPU = torch.device("standin:0"), torch.device("cpu")
aten, _CPU_KEY = torch.ops.aten, torch._C.DispatchKey.CPU
_memory = []  # Nothing is ever freed.


def _alias(tensor, device):
    memory = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), device, memory.nbytes()
    )
    if device == CPU:
        empty = torch.empty(0, dtype=tensor.dtype, device=CPU)
    else:
        empty = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return aten.set_.source_Storage_storage_offset._op_dk(_CPU_KEY, empty, storage, *layout)


def _on_device(tensor):
    if tensor.dtype is torch.float64:
        raise TypeError("This device has no float64.")
    _memory.append(tensor)
    return _alias(tensor, DEVICE)


def _run_on_cpu(op, *args, **kwargs):
    originals = {}

    def on_cpu(tensor):
        twin = tensor if tensor.is_cpu else _alias(tensor, CPU)
        originals[id(twin)] = tensor
        return twin

    args, kwargs = tree_map_only(torch.Tensor, on_cpu, (args, kwargs))
    stays = kwargs.get("device") != CPU
    results = op(*args, **kwargs | ({"device": CPU} if "device" in kwargs else {}))

    def back(tensor):
        if id(tensor) in originals:
            return originals[id(tensor)]
        return _on_device(tensor) if stays else tensor

    return tree_map_only(torch.Tensor, back, results)


_libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_libraries[0].fallback(_run_on_cpu, "PrivateUse1")
for _op in (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
):
    _libraries[1].impl(_op, lambda *args, op=_op: op._op_dk(_CPU_KEY, *args), "PrivateUse1")
_WHOLE = ["copy_", "_to_copy", "convolution", "convolution_backward"]
for _name in _WHOLE:
    _op = getattr(aten, _name).default
    _libraries[1].impl(_op, lambda *a, op=_op, **k: _run_on_cpu(op, *a, **k), "PrivateUse1")

"""PyTorch's operator samples as functions of tensors, and the runtimes that judge an ONNX file."""

import ctypes
import dataclasses
import random
import warnings
from collections.abc import Callable

import numpy as np
import onnx
import onnxruntime
import torch
from onnx.reference import ReferenceEvaluator
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

ELEMENT_TYPES = {
    torch.float32: onnx.TensorProto.FLOAT,
    torch.float64: onnx.TensorProto.DOUBLE,
    torch.float16: onnx.TensorProto.FLOAT16,
    torch.bfloat16: onnx.TensorProto.BFLOAT16,
    torch.int64: onnx.TensorProto.INT64,
    torch.int32: onnx.TensorProto.INT32,
    torch.int16: onnx.TensorProto.INT16,
    torch.int8: onnx.TensorProto.INT8,
    torch.uint8: onnx.TensorProto.UINT8,
    torch.bool: onnx.TensorProto.BOOL,
}
DTYPES = {number: dtype for dtype, number in ELEMENT_TYPES.items()}
MOST_ELEMENTS = 5000  # The reference evaluator loops over them in Python.
onnxruntime.disable_telemetry_events()


@dataclasses.dataclass
class Case:
    label: str
    function: Callable  # From a list of tensors to a list of results.
    tensors: list[torch.Tensor]

    def eager(self, tensors):
        """The results, or None if torch refuses these tensors."""
        try:
            return self.function([tensor.clone() for tensor in tensors])
        except Exception:
            return None


def cases(entry, dtype, seed, count):
    """So many of the entry's samples, chosen by the seed among those that eager accepts."""
    torch.manual_seed(seed)
    random.seed(seed)
    samples = list(enumerate(entry.sample_inputs_func(entry, "cpu", dtype, False)))
    random.Random(f"{entry.full_name} {dtype} {seed}").shuffle(samples)
    for number, sample in samples:
        case = _case(f"{dtype} #{number}", entry, sample)
        is_plain = all(x.layout is torch.strided for x in case.tensors)
        is_small = sum(x.numel() for x in case.tensors) <= MOST_ELEMENTS or len(samples) < 3
        if count and is_plain and is_small and case.eager(case.tensors) is not None:
            count -= 1
            case.tensors = [tensor.detach().clone() for tensor in case.tensors]
            yield case


def _case(label, entry, sample):
    leaves, structure = tree_flatten((sample.input, tuple(sample.args), dict(sample.kwargs)))
    rest = [_TENSOR if torch.is_tensor(leaf) else leaf for leaf in leaves]
    op = entry.op

    def function(tensors):
        given = iter(tensors)
        filled = [next(given) if leaf is _TENSOR else leaf for leaf in rest]
        input, args, kwargs = tree_unflatten(filled, structure)
        return tree_leaves(op(input, *args, **kwargs))

    return Case(label, function, [leaf for leaf in leaves if torch.is_tensor(leaf)])


_TENSOR = object()


def resized(tensor, old, new):
    """With each dimension of size `old` cut short or repeated to the size `new`."""
    for dim, size in enumerate(tensor.shape):
        if size == old:
            tensor = tensor.index_select(dim, torch.arange(new) % old)
    return tensor


def with_specials(tensor, chance):
    """A copy in which some floats are NaN, infinite or zero."""
    if not tensor.is_floating_point():
        return tensor
    flat = tensor.flatten().clone()
    for position in chance.sample(range(len(flat)), min(-(-len(flat) // 4), 8)):
        flat[position] = chance.choice([torch.nan, torch.inf, -torch.inf, 0.0])
    return flat.view(tensor.shape)


def _as_array(tensor):
    kind = onnx.helper.tensor_dtype_to_np_dtype(ELEMENT_TYPES[tensor.dtype])
    return np.frombuffer(_bytes_of(tensor), kind).reshape(tensor.shape).copy()


def _bytes_of(tensor):
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
    return dense.view(-1).view(torch.uint8).numpy().tobytes()


def _as_tensor(content, element_type, shape):
    dtype = DTYPES[element_type]
    if not content:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(bytearray(content), dtype=dtype).view(shape)


def onnx_runtime(model):
    """NumPy has no bfloat16 that ONNX Runtime knows, so tensors pass as their bytes."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    quiet = onnxruntime.RunOptions()
    quiet.log_severity_level = 4

    def run(tensors):
        arrays = [_as_array(tensor) for tensor in tensors]
        feed = {
            input.name: onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(
                array.view(f"u{array.itemsize}"), ELEMENT_TYPES[tensor.dtype]
            )
            for input, array, tensor in zip(model.graph.input, arrays, tensors, strict=True)
        }
        return [
            _as_tensor(
                ctypes.string_at(found.data_ptr(), found.tensor_size_in_bytes()),
                found.element_type(),
                found.shape(),
            )
            for found in session.run_with_ort_values(None, feed, quiet)
        ]

    return run


def reference_evaluator(model):
    evaluator = ReferenceEvaluator(model)

    def run(tensors):
        feed = {input.name: _as_array(x) for input, x in zip(model.graph.input, tensors)}
        for input, x in zip(model.graph.input, tensors):  # Unlike a runtime, it takes any shape.
            dims = input.type.tensor_type.shape.dim
            assert all(dim.dim_param or dim.dim_value == n for dim, n in zip(dims, x.shape))
        with warnings.catch_warnings(action="ignore"):
            arrays = map(np.asarray, evaluator.run(None, feed))
        to_number = onnx.helper.np_dtype_to_tensor_dtype
        return [_as_tensor(x.tobytes(), to_number(x.dtype), x.shape) for x in arrays]

    return run

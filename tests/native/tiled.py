"""Run one op through its template, on tensors that end at an unreadable page."""

import ctypes
import mmap
import os
from unittest import mock

import pytest
import torch
from torch.nn import Parameter

from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.compile import lower
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.types import TensorType
from eagertrace.graph.weights import derived, snapshots
from eagertrace.ops.private import torch_tensors
from eagertrace.ops.registry import map_leaves

# As shares of the largest result. For halves it is one unit in the last place.
TOLERANCES = {
    torch.float32: 4e-6,
    torch.float64: 1e-14,
    torch.bfloat16: 2**-7,
    torch.float16: 2**-10,
}


@pytest.fixture(params=list(jit.available_targets())[:2])
def isa(request):
    torch.manual_seed(0)
    with mock.patch.dict(os.environ, EAGERTRACE_ISA=request.param):
        yield jit.target()


def forbid(page):
    size = ctypes.c_size_t(mmap.PAGESIZE)
    if os.name == "nt":
        no_access, before = 1, ctypes.c_uint32()
        assert ctypes.windll.kernel32.VirtualProtect(page, size, no_access, ctypes.byref(before))
    else:
        assert ctypes.CDLL(None).mprotect(page, size, 0) == 0


def fenced(shape, strides, dtype, at_start=False):
    """A tensor whose last element, or its first, lies next to a page that faults."""
    size = (1 + sum((n - 1) * stride for n, stride in zip(shape, strides))) * dtype.itemsize
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = mmap.mmap(-1, room + 2 * mmap.PAGESIZE)
    pages[:] = b"\xff" * len(pages)  # NaN, which shows whatever is left unwritten.
    offset = mmap.PAGESIZE + (0 if at_start else room - size)
    flat = torch.frombuffer(pages, dtype=dtype, count=size // dtype.itemsize, offset=offset)
    for fence in (0, mmap.PAGESIZE + room):
        forbid(ctypes.c_void_p(flat.data_ptr() - offset + fence))
    return flat.as_strided(shape, strides)


def fenced_copy(tensor, at_start):
    copy = fenced(tensor.shape, tensor.stride(), tensor.dtype, at_start)
    count = copy.untyped_storage().nbytes() // tensor.itemsize
    copy.as_strided([count], [1]).copy_(tensor.as_strided([count], [1]))
    return copy


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def lowered(op, *args, constants=(), **kwargs):
    """The lowered graph of one call, and the tensors for its inputs."""
    graph, feed, bound = Graph(), {}, op.bind(*args, **kwargs)
    results = as_tuple(op.run(bound))
    for name, tensor in bound.items():
        if name in constants:
            weight = tensor if isinstance(tensor, Parameter) else Parameter(tensor)
            snapshots.own(weight)
            bound[name] = graph.add_constant(weight, TensorType.of(tensor), name)
        elif isinstance(tensor, torch.Tensor):
            bound[name] = graph.add_input(TensorType.of(tensor), name)
            feed[bound[name]] = tensor
    types = [TensorType() if result is None else TensorType.of(result) for result in results]
    outputs = graph.add(op, bound, types).outputs
    graph.outputs = [value for value, result in zip(outputs, results) if result is not None]
    lower(graph)
    return graph, feed


def reason_for_declining(op, *args, **kwargs):
    graph, _ = lowered(op, *args, **kwargs)
    return "\n".join(graph.log)


def check(op, *args, constants=(), **kwargs):
    """Hold native code to eager's result, at several numbers of threads."""
    program = "eagertrace.graph.codegen.program"
    with (
        mock.patch.object(torch_tensors, "empty_on_cpu", fenced),
        mock.patch.multiple(program, WORK_PER_THREAD=1, WORK_FOR_A_TEAM=0),
    ):
        graph, feed = lowered(op, *args, constants=constants, **kwargs)
    (node,) = graph.nodes
    assert node.op.name == "native", graph.log
    data = derived.Constants([value.data for value in graph.constants])
    expected = [result for result in as_tuple(op(*args, **kwargs)) if result is not None]
    before = torch.get_num_threads()
    try:
        for threads in (1, 2, 5):
            tensors = dict(zip(graph.constants, data.current()))
            weights = {v: x.detach() for v, x in tensors.items() if isinstance(x, Parameter)}
            tensors |= {
                value: fenced_copy(x, threads == 2) for value, x in (feed | weights).items()
            }
            torch.set_num_threads(threads)
            actual = node.op.run(map_leaves(tensors.get, node.args))
            for result, wanted in zip(actual, expected, strict=True):
                scale = wanted.nan_to_num(0, 0, 0).abs().max().item()
                tolerance = TOLERANCES.get(wanted.dtype, 0) * scale
                torch.testing.assert_close(result, wanted, rtol=0, atol=tolerance, equal_nan=True)
    finally:
        torch.set_num_threads(before)

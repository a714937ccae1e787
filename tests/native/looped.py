"""Hold a whole function, lowered to native code, to eager, on tensors next to unreadable pages."""

from contextlib import contextmanager
from unittest import mock

import torch
from tiled import as_tuple, fenced, fenced_copy

import eagertrace as et
from eagertrace.graph.codegen import program
from eagertrace.graph.compile import lower
from eagertrace.graph.runtime import executable
from eagertrace.graph.runtime.python import generate
from eagertrace.ops.private import torch_tensors
from eagertrace.ops.registry import VIEW


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _reraise(error):
    raise error


def lowered(fn, *args, always_parallel=False):
    """The lowered graph, with its `programs`, and a function that runs it."""
    graph = et.capture(fn, *[fenced_copy(x, False) for x in args]).optimize()
    graph.log.clear()
    limits = {"WORK_PER_THREAD": 1, "WORK_FOR_A_TEAM": 0} if always_parallel else {}
    loading = mock.patch.object(executable, "Executable", wraps=executable.Executable)
    with mock.patch.dict(vars(program), limits), loading as loaded:
        lower(graph)
    graph.programs = [call.args[0] for call in loaded.call_args_list]
    return graph, generate(graph, autograd=False, failed=_reraise)


def is_one_program(graph):
    return [node.op.name for node in graph if node.op.kind is not VIEW] == ["native"]


def check(fn, *args, whole=True, team_sizes=(1, 2, 5), **tolerance):
    """Compare results, strides and writes to the arguments. Returns the lowered graph."""
    with mock.patch.object(torch_tensors, "empty_on_cpu", fenced):
        graph, run = lowered(fn, *args, always_parallel=True)
    assert is_one_program(graph) or not whole, graph.log
    written = [fenced_copy(x, False) for x in args]
    expected = [*as_tuple(fn(*written)), *written]
    for count in team_sizes:
        inputs = [fenced_copy(x, at_start=count == 2) for x in args]
        with threads(count):
            actual = [*run(*inputs), *inputs]
        for found, wanted in zip(actual, expected, strict=True):
            torch.testing.assert_close(
                found, wanted, equal_nan=True, check_stride=True, **tolerance
            )
    return graph

"""Run traced functions on memory that ends at an unreadable page: inputs, results and arenas."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from native.tiled import fenced
from observing import copied, is_dense, map_tensors

from eagertrace.graph.codegen import program
from eagertrace.graph.runtime.executable import Arena
from eagertrace.ops.private import torch_tensors


def _fenced_empty(shape, strides, dtype):
    is_empty = 0 in tuple(shape)
    return (torch.empty_strided if is_empty else fenced)(shape, strides, dtype=dtype)


def _fenced_arena(size):
    return SimpleNamespace(size=size, tensor=fenced([max(size, 1)], [1], torch.uint8))


@contextlib.contextmanager
def fenced_allocations():
    with (
        mock.patch.object(torch_tensors, "empty_on_cpu", _fenced_empty),
        mock.patch.object(Arena, "of_at_least", _fenced_arena),
    ):
        yield


@contextlib.contextmanager
def team_of(count):
    """Programs that are compiled in the block share even the least work between threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with mock.patch.multiple(program, WORK_PER_THREAD=1, WORK_FOR_A_TEAM=0):
            yield
    finally:
        torch.set_num_threads(before)


def fenced_copies(tree, at_start=False):
    """Like `copied`. Each storage ends at such a page, or else starts after one."""
    storages = {}

    def move(tensor):
        if not is_dense(tensor) or not tensor.numel() or not tensor.is_cpu:
            return tensor
        old = tensor.untyped_storage()
        if id(old) not in storages:
            new = fenced([old.nbytes()], [1], torch.uint8, at_start).untyped_storage()
            storages[id(old)] = old, new.copy_(old)
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        twin = tensor.new_empty(0).set_(storages[id(old)][1], *layout)
        return twin.requires_grad_(tensor.requires_grad)

    return map_tensors(move, copied(tree))

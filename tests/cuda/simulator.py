"""A stand-in for a GPU that keeps the rules of CUDA graphs on CPU tensors.

A launch repeats the captured ops on the captured memory, with the numbers that they had then.
Reading a value during a capture fails.
"""

import dataclasses
import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from eagertrace.graph.codegen.cuda import planning
from eagertrace.graph.runtime.cuda import device


def pinned(tree):
    """Aliases that stay on the same memory whatever happens to the tensors."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.data, tree)


class Capture(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = []

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if torch.Tag.data_dependent_output in op.tags:
            raise RuntimeError("operation not permitted when stream is capturing")
        results = op(*args, **kwargs or {})
        self.launches.append((op, *pinned((args, kwargs or {}, results))))
        return results

    def launch(self):
        for op, args, kwargs, results in self.launches:
            for new, old in zip(tree_leaves(op(*args, **kwargs)), tree_leaves(results)):
                if torch.is_tensor(old) and new.data_ptr() != old.data_ptr():
                    old.copy_(new)


class Gpu:
    def __init__(self):
        self.captures = self.launches = 0
        self._lock = threading.Lock()

    def turn(self):
        return self._lock

    def is_capturing(self):
        return False

    def upload(self, tensor):
        return tensor.clone()

    def download(self, tensor):
        return tensor.clone()

    def empty_cache(self):
        return 0

    def free_bytes(self):
        return 1 << 30

    def capture(self, work, buffers):
        with Capture() as captured:
            results = work()
        self.captures += 1

        def launch():
            self.launches += 1
            captured.launch()

        return launch, results


def simulate(monkeypatch, accelerator="cpu"):
    gpu = Gpu()
    monkeypatch.setattr(device, "get", lambda _: gpu)
    monkeypatch.setattr(torch.cuda, "default_generators", (torch.default_generator,))
    monkeypatch.setattr(planning, "ACCELERATOR", accelerator)
    monkeypatch.setattr("eagertrace.graph.compile.native_regions", lambda graph: [])
    return gpu


def as_if_on_a_gpu(graph):
    """Label all as CUDA memory but what torch leaves on the host: step counts, and seeds."""
    for value in (*graph.inputs, *graph.constants, *(v for node in graph for v in node.outputs)):
        is_seed = value.node and "attention" in value.node.op.name and value.shape == ()
        if value.dtype is not None and not (is_seed or value.name.endswith("/step")):
            value.type = dataclasses.replace(value.type, device=torch.device("cuda", 0))

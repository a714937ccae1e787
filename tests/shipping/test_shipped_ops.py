"""Every declared op on its own samples, through a file and through ONNX."""

import copy
from pathlib import Path

import pytest
import torch
from shipped import exported, reloaded
from torch.testing import assert_close

import eagertrace as et
from eagertrace.ops.registry import POINTWISE, REGISTRY, holds, leaves, map_leaves

BUILT_IN = {name: op for name, op in REGISTRY.items() if not op.on_sizes}
EXPORTED = {
    name: op
    for name, op in BUILT_IN.items()
    if (op.onnx or (op.kind is POINTWISE and op.formula)) and op.results != 0
}


def calls(op):
    """For each sample: a function of tensors, and those."""
    for args, kwargs in op.samples():
        bound = op.bind(*args, **kwargs)

        def function(*tensors, bound=bound):
            given = iter(tensors)
            return op(**map_leaves(lambda x: next(given) if torch.is_tensor(x) else x, bound))

        yield bound, function, [leaf for leaf in leaves(bound) if torch.is_tensor(leaf)]


def outcome(function, tensors):
    tensors = copy.deepcopy(tensors)
    torch.manual_seed(1)
    result = function(*tensors)
    return list(result) if isinstance(result, tuple | list) else [result], tensors


@pytest.mark.parametrize("op", BUILT_IN.values(), ids=BUILT_IN)
def test_saved_and_loaded(op, tmp_path):
    for _, function, tensors in calls(op):
        loaded = reloaded(et.capture(function, *copy.deepcopy(tensors)), tmp_path)
        assert_close(outcome(loaded, tensors), outcome(function, tensors), equal_nan=True)


@pytest.mark.parametrize("op", EXPORTED.values(), ids=EXPORTED)
def test_exported(op, tmp_path):
    for bound, function, tensors in calls(op):
        if holds(op.random, bound) or (bound.get("training") and bound["running_mean"] is not None):
            continue
        # Some ops are refused in float64, and ONNX leaves open what NaN does to some.
        tensors = [t.float() if t.dtype is torch.float64 else t for t in tensors]
        tensors = [t.nan_to_num(3.0, 50.0, -50.0) for t in tensors]
        graph = et.capture(function, *copy.deepcopy(tensors))
        found = exported(graph, tmp_path, keep_checks=True)(*tensors)
        assert_close(found, outcome(function, tensors)[0], equal_nan=True, rtol=1e-4, atol=1e-5)


def test_every_op_of_the_first_version_keeps_its_parameters():
    for line in Path(__file__).with_name("version1.ops").read_text().splitlines():
        name, *parameters = line.split()
        op = REGISTRY[name]
        assert op.defaults.keys() >= set(parameters), name
        added = op.defaults.keys() - set(parameters)
        assert all(op.defaults[key] is not op.signature.empty for key in added), name

"""What eagertrace relies on each name of `torch_catalog` to do. A new release may change any."""

import sys

import pytest
import torch
from logged import Log
from torch import nn

from eagertrace.ops.private import torch_autograd, torch_catalog


def exists(name):
    spaces = [torch._C, torch._C._nn, torch._C._functorch, torch._C._dynamo.eval_frame]
    return any(hasattr(space, name) for space in spaces)


def test_base_classes():
    assert issubclass(torch.Tensor, torch_catalog.TensorBase) and "add" in vars(
        torch_catalog.TensorBase
    )
    assert issubclass(torch.autograd.function.BackwardCFunction, torch_catalog.FunctionBase)
    assert torch_catalog.is_engine(type(torch.autograd.Variable._execution_engine))
    assert torch_catalog.is_autograd_node(type(torch.ones(1, requires_grad=True).exp().grad_fn))
    assert not torch_catalog.is_autograd_node(torch.autograd.function.BackwardCFunction)


def test_module_keeps_its_parts_in_the_registries():
    model = nn.Sequential(nn.BatchNorm1d(2))
    modules, parameters, buffers = torch_catalog.MODULE_REGISTRIES
    assert vars(model)[modules]["0"] is model[0]
    assert "weight" in vars(model[0])[parameters] and "running_mean" in vars(model[0])[buffers]


def test_every_call_of_a_module_passes_through_one_frame():
    callers = []

    class Probe(nn.Module):
        def forward(self):
            callers.append((sys._getframe(1).f_code, sys._getframe(1).f_locals["self"]))

    (probe := Probe())()
    assert callers == [(torch_catalog.MODULE_CALL, probe)]


def test_names_of_gradients_and_of_leaf_state():
    x = torch.ones(1, requires_grad=True)
    (y := x.exp()).backward()
    assert all(getattr(x, name) is x.grad for name in torch_catalog.GRAD_NAMES)
    assert all(getattr(y, name) is y.grad_fn for name in torch_catalog.GRAD_FN_NAMES)
    assert all(name in vars(torch_catalog.TensorBase) for name in torch_autograd.LEAF_STATE)


def test_listed_names_exist():
    gone = {"names"}  # With named tensors, which older releases have.
    assert [
        name for name in torch_catalog.TENSOR_STATE_NAMES - gone if not hasattr(torch.Tensor, name)
    ] == []
    assert [
        name
        for name in torch_catalog.BYPASSING
        if not hasattr(torch.Tensor, name) and not hasattr(torch, name)
    ] == []
    assert [name for name in torch_catalog.COVERED_FUNCTIONS if not exists(name)] == []


@pytest.mark.parametrize(("setter", "getter"), torch_catalog.GETTERS.items())
def test_getter_reads_what_its_setter_wrote(setter, getter):
    write, read = getattr(torch._C, setter), getattr(torch._C, getter)
    before = read()
    for value in (not before, before):
        write(value)
        assert read() == value


def test_enumerations_and_blocks_are_harmless_but_a_generator_is_not():
    assert torch_catalog.is_harmless(torch.nn.attention.SDPBackend)
    assert torch_catalog.is_harmless(torch._C._InferenceMode)
    assert not torch_catalog.is_harmless(torch.Generator)


def test_housekeeping_covers_the_python_that_a_profiler_scope_starts():
    entered = set()
    here = sys._getframe()
    before = sys.getprofile()
    sys.setprofile(lambda frame, event, _: frame.f_back is here and entered.add(frame.f_code))
    with torch.profiler.record_function("scope"):
        pass
    sys.setprofile(before)
    assert entered and entered <= set(torch_catalog.housekeeping_code())


def test_tensor_functions_are_the_objects_that_users_call():
    found = set(map(id, torch_catalog.tensor_functions()))
    functions = [torch.mm, torch.spmm, torch.tensor, nn.functional.linear, torch.linalg.inv]
    functions += [torch.fft.fft, torch.special.erf, torch.Tensor._make_subclass]
    assert set(map(id, functions)) <= found


def test_some_functions_fill_tensors_without_an_op():
    data, sizes = getattr(torch, torch_catalog.PACK)(torch.ones(2, 2), torch.tensor([2, 1]), False)
    engine = torch.quasirandom.SobolEngine(1)
    with Log() as log:
        _, lengths = torch._pad_packed_sequence(data, sizes, False, 0.0, 2)
        engine.draw(2)
    assert (sizes.tolist(), lengths.tolist()) == ([2, 1], [2, 1])
    assert not any("packed" in str(each) or "sobol" in str(each) for each in log.seen)
    assert all(
        any(name.startswith(start) for name in dir(torch)) for start in torch_catalog.RAW_WRITERS
    )

"""What eagertrace relies on each name of `torch_ops` to do. A new release may change any."""

import inspect

import pytest
import torch
from logged import Log

from eagertrace.ops.private import torch_catalog, torch_ops, torch_tensors

aten = torch.ops.aten


def test_schema_tells_writes_and_kernel_runs_the_overload():
    assert torch_ops.schema_of(aten.add_.Tensor).arguments[0].alias_info.is_write
    kernel = torch_ops.kernel_of(aten.add.Tensor)
    assert kernel(torch.ones(1), torch.ones(1), alpha=2).item() == 3
    assert torch_catalog.is_op_kernel(kernel) and not torch_catalog.is_op_kernel(torch.add)


@pytest.mark.parametrize(
    ("overload", "name", "default"),
    [
        (aten.add.Tensor, "alpha", 1),
        (aten.add.Tensor, "other", inspect.Parameter.empty),
        (aten.randperm.default, "dtype", torch.int64),
        (aten.contiguous.default, "memory_format", torch.contiguous_format),
    ],
)
def test_defaults_are_python_values(overload, name, default):
    (argument,) = (each for each in torch_ops.schema_of(overload).arguments if each.name == name)
    assert torch_ops.default_of(argument) == default


def test_operators_are_told_from_higher_order_ops():
    assert torch_ops.is_operator(aten.add.Tensor)
    assert not torch_ops.is_operator(torch.ops.higher_order.cond)
    assert torch_catalog.is_op_class(type(aten.add))
    assert torch_catalog.is_op_class(type(aten.add.Tensor))


def test_a_mode_is_pushed_and_removed_at_most_once():
    with Log() as outer:
        torch_ops.push_mode(inner := Log())
        torch.ones(1)
        torch_ops.remove_mode(inner)
        torch_ops.remove_mode(inner)
        torch.ones(1)
    assert (len(inner.seen), len(outer.seen)) == (1, 2)


def test_composite_ops_arrive_whole_in_inference_mode_and_can_be_entered():
    def run(mode, overload, args, kwargs):
        if torch_ops.is_composite(overload):
            return torch_ops.run_composite(mode, overload, args, kwargs)
        return overload(*args, **kwargs)

    with torch.inference_mode():
        x = torch.ones(2, 2)
        with Log(run) as log:
            torch.matmul(x, x)
    assert log.seen == [aten.matmul.default, aten.mm.default]


def test_foreach_writes_can_be_counted_below_a_mode():
    def run(mode, overload, args, kwargs):
        with torch_ops.counting_versions():
            return overload(*args, **kwargs)

    x = torch.ones(2)
    with Log(run):
        torch._foreach_add_([x], 1)
    assert torch_tensors.version_of(x) == 1


def test_every_call_of_a_library_op_passes_through_one_frame():
    seen = []

    @torch.library.custom_op("eagertrace_test::probe", mutates_args=())
    def probe(x: torch.Tensor, *, scale: int) -> torch.Tensor:
        frames = (each.frame for each in inspect.stack(0))
        seen.extend(dict(f.f_locals) for f in frames if f.f_code is torch_ops.LIBRARY_OP_CALL)
        return x * scale

    probe(x := torch.ones(1), scale=2)
    (names,) = seen
    assert names["op"] is torch.ops.eagertrace_test.probe.default
    assert names["args"][0] is x and names["keyword_only_args"] == {"scale": 2}


def test_torchscripts_own_functions_are_not_dispatched():
    assert torch_ops.is_dispatched(aten.add.Tensor) and not torch_ops.is_dispatched(aten.add.t)

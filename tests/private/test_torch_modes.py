"""What eagertrace relies on each name of `torch_modes` to do. A new release may change any."""

import pytest
import torch
from logged import Log

from eagertrace.ops.private import torch_modes, torch_tensors


def test_autocast_is_seen_and_can_be_held_off():
    x = torch.ones(2, 2)
    assert not torch_modes.autocast_is_on()
    with torch.autocast("cpu"):
        assert torch_modes.autocast_is_on()
        with torch_modes.without_autocast():
            assert (x @ x).dtype is torch.float32
        assert (x @ x).dtype is torch.bfloat16


def test_grad_mode_can_be_set():
    with torch.enable_grad():
        torch_modes.set_grad_enabled(False)
        assert not torch.is_grad_enabled()


def test_below_autograd_there_is_no_history_but_writes_count():
    x = torch.ones(2, requires_grad=True)
    with torch_modes.below_autograd():
        assert not (x * 2).requires_grad
        x.add_(1)
    assert torch_tensors.version_of(x) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, lambda: torch.autocast("cpu")])
def test_check_of_modes_sees_a_block(mode):
    check = torch_modes.modes_check()
    with mode():
        assert not check()
    assert check()


def test_check_of_modes_sees_the_default_dtype():
    check = torch_modes.modes_check()
    torch.set_default_dtype(torch.float64)
    try:
        assert not check()
    finally:
        torch.set_default_dtype(torch.float32)


def test_torch_function_modes_are_seen_and_can_be_held_off():
    assert torch_modes.torch_function_modes() == []
    with torch.device("meta") as _:
        assert (
            torch_modes.torch_function_mode_count() == len(torch_modes.torch_function_modes()) == 1
        )
        assert torch_modes.torch_function_is_enabled() and not torch_modes.is_transformed()
        with torch_modes.without_torch_function():
            assert not torch_modes.torch_function_is_enabled() and torch.ones(1).is_cpu


@pytest.mark.parametrize(
    "block",
    [
        Log,
        torch.overrides.BaseTorchFunctionMode,
        torch.autograd.forward_ad.dual_level,
        torch.autograd.graph.save_on_cpu,
        lambda: torch.autograd.set_detect_anomaly(True),
    ],
)
def test_blocks_that_follow_ops_are_seen(block):
    assert not torch_modes.is_transformed()
    with block():
        assert torch_modes.is_transformed()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_transforms_and_the_jit_tracer_are_seen():
    seen = []

    def look(x):
        seen.append(torch_modes.is_transformed())
        return x + 1

    torch.vmap(look)(torch.ones(2))
    torch.jit.trace(look, torch.ones(2), check_trace=False)
    assert seen == [True, True]


def test_the_eager_stance_switches_torch_compile_off():
    compiled = torch.compile(lambda x: x + 1, backend=lambda *_: pytest.fail("it compiles"))
    before = torch_modes.compiler_stance()
    torch_modes.set_compiler_stance(torch_modes.eager_stance())
    try:
        assert compiled(torch.ones(1)) == 2
    finally:
        torch_modes.set_compiler_stance(before)


@pytest.mark.parametrize("name", ["exporting", "compiling"])
def test_compiler_flags_are_what_libraries_ask_for(name):
    asked = getattr(torch.compiler, f"is_{name}")
    read, write = torch_modes.compiler_flag(name)
    for value in True, False:
        write(value)
        assert asked() is read() is value

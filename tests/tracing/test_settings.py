"""Settings of torch that a call changes and puts back."""

import pytest
import torch
import torch.nn.functional as F
from support import floats, replays_like_eager
from sweeping import sweep
from torch.nn.attention import SDPBackend, sdpa_kernel

import eagertrace as et


@torch.library.custom_op("test_settings::tf32", mutates_args=())
def tf32(x: torch.Tensor) -> torch.Tensor:
    """Reads the flag when it runs, as cuDNN's ops do."""
    return x + float(torch.backends.cudnn.allow_tf32)


def without_tf32(function, x):
    torch.backends.cudnn.allow_tf32 = False
    y = function(x)
    torch.backends.cudnn.allow_tf32 = True
    return y


def test_setting_that_the_call_puts_back_holds_for_its_ops():
    traced = et.trace(lambda x: without_tf32(tf32, x))
    with pytest.warns(et.TraceWarning, match="setting cudnn_allow_tf32"):
        assert [traced(torch.zeros(1)).item() for _ in range(3)] == [0, 0, 0]


def test_deterministic_algorithms_are_in_force():
    def unwritten(x):
        torch.use_deterministic_algorithms(True)
        y = torch.empty_like(x)  # In this mode, torch fills it with NaN.
        torch.use_deterministic_algorithms(False)
        return y

    traced = et.trace(unwritten)
    with pytest.warns(et.TraceWarning):
        assert all(traced(torch.zeros(3)).isnan().all() for _ in range(5))


def test_a_setting_for_the_cpu_is_in_force():
    def product(x):
        torch.backends.mkldnn.enabled = False
        y = x @ x
        torch.backends.mkldnn.enabled = True
        return y

    with pytest.raises(et.TraceError, match="setting mkldnn_enabled"):
        et.trace(product, strict=True)(torch.ones(2, 2))


def test_a_setting_that_no_op_can_read_replays():
    replays_like_eager(lambda x: tf32(without_tf32(torch.sin, x)), floats(3))


def test_the_choice_of_an_attention_kernel_replays():
    def attend(x):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(x, x, x)

    replays_like_eager(attend, floats(1, 2, 3, 4))


UNDER_A_DEVICE = {
    "layers": torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.GELU()).requires_grad_(False),
    "shape": lambda x: x.view(x.shape[0] * 3),
    "size": lambda x: torch.arange(x.size(0)) * x.numel() + x.size()[0],
    "len": lambda x: torch.ones(len(x)),
}


@pytest.mark.parametrize("name", UNDER_A_DEVICE)
def test_sizes_vary_under_a_default_device(name):
    with torch.device("cpu"):
        sweep(UNDER_A_DEVICE[name], lambda rows: torch.randn(rows, 3), range(2, 8))

"""What eagertrace relies on each name of `torch_autograd` to do. A new release may change any."""

import pytest
import torch
from torch import nn

from eagertrace.ops.private import torch_autograd


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


@pytest.mark.parametrize("function", [torch.exp, Square.apply])
def test_freed_history_is_seen(function):
    y = function(torch.ones(1, requires_grad=True))
    y.backward(retain_graph=True)
    assert not torch_autograd.is_freed(y.grad_fn)
    y.backward()
    assert torch_autograd.is_freed(y.grad_fn)


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_hooks_show_while_they_are_registered(register):
    weight = nn.Parameter(torch.ones(1))
    with getattr(weight, register)(print):
        assert torch_autograd.have_hooks([weight])
    assert not torch_autograd.have_hooks([weight])


def test_a_node_tells_that_what_it_saved_was_overwritten():
    y = torch.ones(1, requires_grad=True).exp()
    assert not torch_autograd.is_overwritten(y.grad_fn)
    y.detach().add_(1)
    assert torch_autograd.is_overwritten(y.grad_fn)


def test_a_backward_knows_what_is_wanted_and_what_has_changed():
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a.detach())
            return a + b

        @staticmethod
        def backward(ctx, gradient):
            assert torch_autograd.wanted_inputs(ctx) == [False, True]
            (slot,) = torch_autograd.saved_slots(ctx)
            with pytest.raises(RuntimeError, match="inplace"):
                slot.unpack()
            return None, slot.data

    a, b = (torch.ones(1, requires_grad=True) for _ in range(2))
    y = Probe.apply(a, b)
    a.detach().add_(1)
    y.backward(inputs=[b], retain_graph=True)
    assert torch.autograd.grad(y, b)[0] == b.grad == 2


def test_each_backward_pass_has_a_number_of_its_own():
    x, numbers = torch.ones((), requires_grad=True), []
    y = x * 2
    for tensor in (x, y):
        tensor.register_hook(lambda _: numbers.append(torch_autograd.backward_number()))
    y.backward(retain_graph=True)
    y.backward()
    assert numbers[0] == numbers[1] != numbers[2] == numbers[3]

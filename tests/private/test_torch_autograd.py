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


class Probe(torch.autograd.Function):
    @staticmethod
    def forward(ctx, ask, *leaves):
        ctx.ask, ctx.count = ask, len(leaves)
        return sum(leaves)

    @staticmethod
    def backward(ctx, gradient):
        ctx.ask(ctx)
        return None, *[gradient] * ctx.count


def test_a_backward_knows_what_is_wanted():
    def ask(node):
        accumulates = [torch_autograd.will_accumulate(each) for each, _ in node.next_functions]
        wanted = torch_autograd.wanted_inputs(node)
        seen.append((torch_autograd.wants_all_gradients(), wanted, accumulates))

    seen, (a, b) = [], (torch.ones(1, requires_grad=True) for _ in range(2))
    y = torch_autograd.plain_apply(Probe)(ask, a, b)
    y.backward()
    y.backward(inputs=[b])
    torch.autograd.grad(y, b)
    assert seen == [
        (True, [True, True], [True, True]),
        (False, [False, True], [False, True]),
        (False, [False, True], [False, False]),
    ]


def test_leaves_can_be_served_in_order():
    leaves, order = [torch.ones(1, requires_grad=True) for _ in range(9)], []
    for position, leaf in enumerate(leaves):
        leaf.register_hook(lambda _, position=position: order.append(position))
    Probe.apply(torch_autograd.accumulate_in_order, *leaves).backward()
    assert order == list(range(9))


def test_a_node_shows_what_it_has_saved_and_what_it_takes():
    x = torch.ones(2, 3, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda _: "packed", print):
        added, squared, written = x + x, x * x, x.clone()
        written[0] *= x[1]
    nodes = added.grad_fn, squared.grad_fn, written.grad_fn
    assert list(map(torch_autograd.packed_by, nodes)) == [[], ["packed"] * 2, []]
    assert list(map(torch_autograd.runs_only_once, nodes)) == [False, True, True]
    assert list(map(torch_autograd.hides_its_slots, nodes)) == [False, False, True]
    assert sorted(nodes, key=torch_autograd.sequence_number) == list(nodes)
    assert torch_autograd.gradient_type(added.grad_fn, 0) == ([2, 3], torch.float32)


def test_the_nodes_between_two_edges_run_and_are_kept():
    x, seen = torch.ones((), requires_grad=True), []
    first = x.exp()
    second = first.exp()
    for each in (first, second):
        each.grad_fn.register_hook(lambda *_, node=each.grad_fn: seen.append(node))
    for _ in range(2):
        torch_autograd.run_backward([(second.grad_fn, 0)], [x.detach()], [(first.grad_fn, 0)])
    assert seen == [second.grad_fn] * 2 and x.grad is None


def test_each_backward_pass_has_a_number_of_its_own():
    x, numbers = torch.ones((), requires_grad=True), []
    y = x * 2
    for tensor in (x, y):
        tensor.register_hook(lambda _: numbers.append(torch_autograd.backward_number()))
    y.backward(retain_graph=True)
    y.backward()
    assert numbers[0] == numbers[1] != numbers[2] == numbers[3]

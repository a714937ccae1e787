"""A traced call with several results or with inputs that have gradients, in an untraced loop."""

import copy
import gc
import itertools

import pytest
import torch
import torch.nn.functional as F
from compiled import has_native_backward
from torch import nn
from torch.testing import assert_close

import eagertrace as et
from eagertrace.graph.autodiff import functions
from eagertrace.graph.autodiff.joint_graph import Partition


def agrees(forward, scenario, rounds=4, is_native=True):
    """By its last round, a scenario has every backward compiled."""
    original = nn.ModuleList(nn.Linear(6, 6) for _ in range(3)).double()
    outcomes = []
    for wrap in (lambda function: function, et.trace):
        net, seen = copy.deepcopy(original), []
        function = wrap(lambda *xs, net=net: forward(net, *xs))
        torch.manual_seed(1)
        for turn in range(rounds):
            net.zero_grad()
            x = torch.randn(5, 6, dtype=torch.float64, requires_grad=True)
            with pytest.MonkeyPatch.context() as patch:
                if is_native and turn == rounds - 1:
                    patch.setattr(functions, "RebuiltGraph", None)
                seen.append((scenario(function, x), x.grad, [w.grad for w in net.parameters()]))
        outcomes.append(seen)
    assert_close(*outcomes)
    assert not is_native or has_native_backward(function)
    return function


def classifier(net, x):
    features = net[0](x).tanh()
    logits = net[1](features)
    return F.cross_entropy(logits, torch.arange(5)), logits, features, net[2](features).sin()


def test_the_gradient_of_a_loss_passes_through_the_logits():
    def scenario(function, x):
        loss, logits, features, _ = function(x)
        logits.retain_grad()
        features.register_hook(lambda gradient: gradient * 3)
        slope = torch.autograd.grad(loss, features, retain_graph=True)
        (loss + logits.square().mean()).backward()
        return slope, logits.grad

    agrees(classifier, scenario)


def test_a_result_without_a_gradient_gets_no_backward(monkeypatch):
    compiled, backward = [], Partition.backward

    def noting(partition, request):
        compiled.append(graph := backward(partition, request))
        return graph

    monkeypatch.setattr(Partition, "backward", noting)
    agrees(classifier, lambda function, x: function(x)[0].backward())
    assert len(compiled) == 3 and not any(graph.count("cos") for graph in compiled)


def test_separate_branches_have_separate_backward_passes():
    def scenario(function, x):
        first, second = function(x.exp(), x.cos())
        first.sum().backward()
        second.sum().backward()
        with pytest.raises(RuntimeError, match="second time"):
            second.sum().backward()

    agrees(lambda net, x, y: (net[0](x).tanh(), net[1](y).tanh()), scenario)


def field(net, x):
    return net[1](net[0](x).tanh()).sin()


def test_many_calls_before_one_backward():
    def scenario(function, x):
        for _ in range(6):
            x = x + 0.1 * function(x)
        x.square().sum().backward()

    agrees(field, scenario)


def test_the_gradient_of_the_input_alone_has_eagers_strides():
    def scenario(function, x):
        (slope,) = torch.autograd.grad(function(x), x, torch.rand(6, 5).double().T)
        return slope, slope.stride()

    agrees(lambda net, x: (x * net[0].bias + 1).neg() + 2, scenario)


@pytest.mark.filterwarnings("ignore::eagertrace.TraceWarning")
@pytest.mark.parametrize("rows", [1, 2000])
def test_a_differentiated_gradient_follows_the_history_that_the_input_had(rows):
    turns = itertools.count()

    def scenario(function, x):
        hidden = x.sin().repeat(rows, 1)
        hidden += function(hidden)
        is_last = next(turns) % 4 == 3
        (slope,) = torch.autograd.grad(hidden.square().mean(), x, create_graph=is_last)
        return slope.square().sum().backward() if is_last else slope

    agrees(lambda net, x: field(net, x * 2), scenario, is_native=False)


def test_results_that_share_memory_share_their_history():
    def shared(net, x):
        hidden = net[2](field(net, x))
        return hidden, hidden[:, 0], hidden.detach()[1], x[0]

    def scenario(function, x):
        hidden, column, row, first = function(x)
        column.mul_(first[:5])
        hidden.square().sum().backward()
        return row, row.requires_grad

    agrees(shared, scenario)


def test_the_pieces_of_one_tensor_may_be_returned_and_used():
    def encoder(net, x):
        mean, spread = net[0](x).chunk(2, 1)
        return net[1]((mean + spread.exp()).repeat(1, 2)).tanh(), mean, spread

    def scenario(function, x):
        decoded, mean, spread = function(x)
        mean.retain_grad()
        (decoded.sum() + (mean * spread).sum()).backward()
        return mean.grad

    agrees(encoder, scenario)


def test_a_view_that_overlaps_a_result_and_is_used_stays_with_autograd():
    def overlapping(net, x):
        hidden = field(net, x)
        return hidden, (row := hidden[0]), net[2](row)

    def scenario(function, x):
        _, row, last = function(x)
        return torch.autograd.grad(last.sum(), row)

    assert "is a view of another" in agrees(overlapping, scenario, is_native=False).explain()


def test_a_call_may_turn_gradients_on():
    def scenario(function, x):
        with torch.no_grad():
            result = function(x)
        result.sum().backward()

    agrees(torch.enable_grad()(field), scenario)


def test_a_kept_loss_holds_no_tensor_after_its_backward():
    def tensors():
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    net = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
    function, losses, counts = et.trace(lambda x: classifier(net, x)), [], []
    for turn in range(6):
        losses.append(function(torch.randn(5, 6))[0])
        losses[-1].backward()
        counts += [tensors()] if turn > 3 else []
    assert counts[1] - counts[0] == 1


def test_a_language_model_with_its_cache():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=32, n_embd=16, n_layer=2, n_head=2, n_positions=8)
    original, ids, losses = GPT2LMHeadModel(config).train(), torch.randint(32, (2, 6)), []
    for model in (copy.deepcopy(original), et.trace(original, strict=True)):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(5):
            optimizer.zero_grad()
            losses.append(model(ids, labels=ids).loss)
            losses[-1].backward()
            optimizer.step()
    assert_close(losses[:5], losses[5:])
    assert has_native_backward(model)


def keys_and_values(net, x):
    key, value = (each.t().clone() for each in net[0](x).tanh().chunk(2, -1))
    return (key.t() @ value * net[1].weight[:5, :5]).sum(), key, value


def test_results_that_save_nothing_share_a_node_and_are_still_reached_alone():
    def scenario(function, x):
        loss, key, value = function(x)
        seen = []
        key.register_hook(seen.append)
        value.sum().backward(retain_graph=True)
        assert not seen and not key._is_view()
        (loss + key.square().sum()).backward()
        return seen, key.stride(), key.detach_()

    assert "autograd takes it as 2 nodes" in agrees(keys_and_values, scenario).explain()


def test_a_write_to_such_a_result_is_noticed_by_the_backward():
    def scenario(function, x):
        loss, key, _ = function(x)
        loss.backward(retain_graph=True)
        key.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()

    agrees(keys_and_values, scenario, rounds=2, is_native=False)

import pytest
import torch
from support import floats, replays_like_eager
from torch import nn
from torch.nn.utils import rnn

import eagertrace as et
from eagertrace import ops, trace
from eagertrace.tracing.record import tape


def into_an_empty_tensor(x):
    return torch.add(x, 1, out=torch.empty(0)) * 2


@pytest.mark.parametrize(
    "function",
    [
        into_an_empty_tensor,
        lambda x: x.exp().t_().unsqueeze_(0) + 1,
        lambda x: x.exp().detach_() + x.data,
        lambda x: x.as_strided([2], [2], 1) * 2,
        lambda x: x.view(torch.int32)[1:] + 1,
        lambda x: x * torch.tensor([[1.0], [2.0]]).mul_(2),
        lambda x: x * x.gt(-100).sum(1).tolist()[0],
        lambda x: x + torch.equal(x, x),
        lambda x: x.type_as(x.double()).expand_as(x[None]) + x.new_ones(3),
        torch.inference_mode()(lambda x: (x @ x.T).softmax(0)),
    ],
)
def test_replays(function):
    traced = replays_like_eager(function, floats(2, 3))
    assert traced(torch.ones(2, 3)).is_inference() == function(torch.ones(2, 3)).is_inference()


def padded_again(x, lengths):
    return rnn.pad_packed_sequence(rnn.pack_padded_sequence(x, lengths))


def gradient_through_packing(x, lengths):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(rnn.pack_padded_sequence(x, lengths).data.square().sum(), x)


@pytest.mark.parametrize(
    "function",
    [
        padded_again,
        gradient_through_packing,
        lambda x, i: x[i, list(i)],
        lambda x, i: x[(j := i[:1]), [j, j]],
        lambda x, i: torch.tensor_split(i, i),
    ],
)
def test_values_that_torch_reads_without_an_op_are_checked(function):
    traced = trace(function, strict=True)
    for lengths in [[4, 3, 1, 1, 1], [3, 3, 2, 1, 1], [2, 2, 2, 2, 2]] * 3:
        arguments = torch.randn(5, 5), torch.tensor(lengths)
        torch.testing.assert_close(traced(*arguments), function(*arguments))
    assert traced.stats.captures <= 4  # The first graph makes way for one whose sizes may vary.
    assert traced.stats.replays == 9 - traced.stats.captures


def test_tensor_that_torch_fills_through_a_pointer_is_a_literal():
    def loss(x):
        return nn.functional.ctc_loss(x.log_softmax(2), torch.tensor([1, 2, 1]), [5, 4], [2, 1])

    replays_like_eager(loss, floats(5, 2, 3))


def test_one_hot_replays_on_other_classes_and_raises_on_a_bad_one():
    traced = replays_like_eager(
        lambda x: nn.functional.one_hot(x, 99), lambda: torch.randint(99, [2])
    )
    assert traced.stats.captures == 1
    for bad, message in ((99, "smaller than num_classes"), (-1, "non-negative")):
        with pytest.raises(RuntimeError, match=message):
            traced(torch.tensor([0, bad]))


def test_calls_that_torch_gets_wrong_under_a_mode_run_under_none():
    traced = trace(lambda x, out: torch.linalg.matrix_rank(x, out=out) + 1)
    with pytest.warns(et.TraceWarning, match="matrix_rank with out="):
        assert traced(torch.eye(3), rank := torch.tensor(0)) == 4
    assert rank == 3
    with pytest.raises(RuntimeError, match="phi"):
        trace(lambda x: torch.linalg.eig(x)[1].imag.sum().backward())(
            torch.randn(4, 4, requires_grad=True)
        )
    replays_like_eager(torch.exp, floats(2))


def test_shape_that_an_op_gives_its_out_tensor_is_checked():
    def count(x):
        return len(torch.masked_select(x, x > 0, out=torch.empty(0)))

    traced = trace(count, strict=True)
    assert [traced(torch.tensor([1.0, x])) for x in (-1.0, -1.0, 1.0)] == [1, 1, 2]


def test_backward_that_depends_on_the_offset_of_an_argument_is_refused():
    traced = trace(lambda x: x.as_strided([2], [1], 3).sum().backward(), strict=True)
    with pytest.raises(et.TraceError, match="after calling as_strided"):
        traced(torch.ones(9)[2:].requires_grad_())


def test_past_the_node_limit_the_call_runs_eagerly(monkeypatch):
    monkeypatch.setattr(tape, "MAX_NODES", 1000)

    def count(x):
        for _ in range(1001):
            x = x + 1
        return x

    traced = trace(count)
    with pytest.warns(et.TraceWarning, match="runs more than 1,000 ops"):
        assert [traced(torch.zeros(())).item() for _ in range(2)] == [1001, 1001]
    assert traced.stats.eager_calls == 2


SOBOL = torch.quasirandom.SobolEngine(2).fast_forward(1)


class Loud(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.data_ptr(), "data_ptr"),
        (lambda x: x._version, "_version"),
        (lambda x: x.repeat(1000).tolist()[0], "3,000 values"),
        (lambda x: x.as_strided_([1], [1]), "in place"),
        (lambda x: x.exp().resize_(9), "resizes"),
        (lambda x: SOBOL.draw(2), "sobol"),
        (lambda x: x.to_sparse(), "sparse"),
        (lambda x: x.as_subclass(Loud) + 1, "Loud"),
        (lambda x: setattr(x, "data", x.double()), r"\.data"),
    ],
)
def test_refusals_name_the_cause(function, cause):
    with pytest.raises(et.TraceError, match=cause):
        trace(function, strict=True)(torch.ones(3))


def test_failed_check_puts_the_random_streams_back():
    generator = torch.Generator()

    def function(x):
        noise = torch.rand(2) + torch.rand(2, generator=generator)
        return noise if x.sum() > 0 else -noise

    def observe(function):
        torch.manual_seed(1), generator.manual_seed(2)
        return [function(torch.tensor(sign)) for sign in (1.0, 1.0, -1.0, -1.0, 1.0)]

    traced = trace(function, strict=True)
    torch.testing.assert_close(observe(traced), observe(function))
    assert traced.stats.replays == 3


def test_nodes_carry_module_line_and_name():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer1 = nn.Sequential(nn.Linear(2, 2))

        def forward(self, signal):
            return ops.relu(self.layer1(signal), name="hidden")

    graph = et.capture(Model(), torch.ones(1, 2))
    assert [(node.name, node.module) for node in graph] == [("linear", "layer1.0"), ("hidden", "")]
    assert graph.nodes[0].source == (__file__, Model.forward.__code__.co_firstlineno + 1)
    assert graph.inputs[0].name == "signal"

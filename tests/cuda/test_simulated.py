"""What is captured, copied and kept live, on a simulated GPU. These run on any machine."""

import copy
import functools
from unittest import mock

import pytest
import torch
from compiled import compiled_graphs
from harness import assert_same, verdict
from simulator import as_if_on_a_gpu, simulate
from support import as_if_trained, floats, replays_like_eager
from test_contract import SCENARIOS
from torch import nn
from torch.testing import assert_close

import eagertrace as et
from eagertrace import trace
from eagertrace.graph.codegen.cuda import planning
from eagertrace.graph.passes.pipeline import optimize
from eagertrace.graph.runtime.cuda import captured, segment
from eagertrace.graph.runtime.python import generate
from eagertrace.ops.registry import leaves


@pytest.fixture
def gpu(monkeypatch):
    return simulate(monkeypatch)


def busy(x):
    return (x.sin() * 2 + 1).cos().exp()


def plan(traced):
    return [line.strip() for line in traced.explain().splitlines() if "CUDA graph" in line]


@pytest.mark.parametrize("name", SCENARIOS)
def test_contract(gpu, name):
    assert verdict(SCENARIOS[name], "eagertrace") is None


@torch.no_grad()
def test_inputs_are_copied_weights_are_live_and_results_are_fresh(gpu):
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
    traced, inputs = trace(model, strict=True), torch.randn(5, 4, 3)
    assert_close([traced(x) for x in inputs], [model(x) for x in inputs])
    assert plan(traced) == [
        "CUDA graph: 3 nodes; of its tensors, 4 read in place, 1 copied in, 1 copied out"
    ]
    model[0].weight.data.mul_(2)
    assert_close(traced(inputs[0]), model(inputs[0]))
    assert (gpu.captures, gpu.launches) == (1, 5)


@torch.no_grad()
def test_weights_that_keep_moving_are_copied_in(gpu):
    layer = nn.Linear(3, 3)
    traced, kept = trace(lambda x: busy(layer(x)), strict=True), []
    for x in torch.randn(12, 3):
        kept.append(layer.weight.data)
        layer.weight.data = torch.randn(3, 3)
        assert_close(traced(x), busy(layer(x)))
    assert gpu.captures == segment.MAX_CAPTURES


@pytest.mark.parametrize(
    "make", [lambda: torch.randn(6, 8)[::2, 1::2], lambda: torch.randn(4, 3).T, floats(3, 4)]
)
def test_writes_and_views_reach_the_caller(gpu, make):
    def function(x):
        x[0].add_(busy(x[1]))
        made = busy(x)
        return x[1:], made, made[1]

    traced = trace(function, strict=True)
    for _ in range(3):
        x = make()
        twin = copy.deepcopy(x)
        view, made, row = results = traced(x)
        assert_same((x, results), (twin, function(twin)))
        assert (view.data_ptr(), row.data_ptr()) == (x[1].data_ptr(), made[1].data_ptr())
    assert gpu.launches == 2


def test_random_stream_is_eagers(gpu):
    replays_like_eager(lambda x: busy(x) + torch.rand_like(x), floats(5))
    assert gpu.launches == 4


OWN = torch.Generator()
BARRIERS = {
    "it reads a value on the host": lambda x: x if x.sum() > 0 else -x,
    "its size depends on values": lambda x: x.masked_select(x > 0),
    "masked_fill left out, because it reads a value on the host": lambda x: x.masked_fill(
        x > 1, x[0]
    ),
    "it draws from a generator of its own": lambda x: x + torch.rand(5, generator=OWN) * 0,
}


@pytest.mark.parametrize("reason", BARRIERS)
def test_what_cannot_be_captured_runs_between_two_graphs(gpu, reason):
    traced = replays_like_eager(lambda x: busy(BARRIERS[reason](busy(x))), floats(5))
    assert gpu.captures == 2
    assert any(line.endswith(reason) for line in plan(traced))


def test_a_write_through_a_mask_runs_between_two_graphs(gpu):
    def function(x, mask):
        y = busy(x)
        y[mask] = x[:1]
        return busy(y)

    traced = replays_like_eager(function, floats(5, 2), lambda: torch.randn(5) > 0)
    assert any(line.endswith("its size depends on values") for line in plan(traced))


def test_few_ops_are_not_worth_the_copies(gpu):
    replays_like_eager(lambda x, y: x * y + 1, floats(2), floats(2))
    assert gpu.captures == 0


def broken(capture, work, buffers):
    capture(work, buffers)
    raise RuntimeError("out of memory")


def idle(capture, work, buffers):
    return lambda: None, capture(work, buffers)[1]


@pytest.mark.parametrize(("fault", "told"), [(broken, "out of memory"), (idle, "differed")])
def test_plain_replay_serves_if_the_graph_cannot(gpu, fault, told):
    gpu.capture = functools.partial(fault, gpu.capture)
    with pytest.warns(et.TraceWarning, match=f"not as a CUDA graph, because .*{told}") as caught:
        replays_like_eager(lambda x: busy(x.add_(torch.rand(3))), floats(3))
    assert [warning.filename for warning in caught] == [__file__]


def test_a_capture_that_runs_out_of_memory_is_tried_again(gpu, monkeypatch):
    def once(work, buffers):
        del gpu.capture
        raise torch.OutOfMemoryError

    gpu.capture = once
    monkeypatch.setattr(segment, "FIRST_WAIT", 3)
    with pytest.warns(et.TraceWarning, match="tried again after 3 calls"):
        replays_like_eager(lambda x: busy(x.add_(torch.rand(3))), floats(3), calls=8)
    assert (gpu.captures, gpu.launches) == (1, 3)


def test_a_capture_that_would_leave_too_little_memory_is_put_off(gpu):
    gpu.empty_cache = lambda: gpu.free_bytes() // 2
    with pytest.warns(et.TraceWarning, match="too little memory.*tried again"):
        replays_like_eager(lambda x: busy(x.add_(torch.rand(3))), floats(3))
    assert gpu.captures == 0


def test_a_launch_with_no_memory_for_its_results_changes_nothing(gpu, monkeypatch):
    traced, x = replays_like_eager(lambda x: busy(x.add_(1)), floats(3)), torch.zeros(3)
    monkeypatch.setattr(captured, "_alike", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.warns(et.TraceWarning, match="no memory for its results"):
        assert_close((traced(x), x), (busy(torch.ones(3)), torch.ones(3)))


def test_memory_that_nothing_has_written_is_not_compared(gpu):
    def function(x):
        y, mask = busy(x), torch.empty(5)
        return busy(y * mask.bernoulli_(1.0, generator=OWN))

    torch.use_deterministic_algorithms(True)  # New memory then holds NaN,
    launch = gpu.capture

    def capture(work, buffers):
        run, results = launch(work, buffers)
        return lambda: (run(), [x.nan_to_num_() for x in results]), results  # but not in a graph.

    try:
        gpu.capture = capture
        replays_like_eager(function, floats(5))
    finally:
        torch.use_deterministic_algorithms(False)
    assert gpu.launches == 8


def test_what_a_capture_keeps_of_written_tensors_is_on_the_host(gpu, monkeypatch):
    state, kept, copies = torch.zeros(300, 1000), [], []
    traced = trace(lambda x: state.mul_(0.5).add_(busy(x)).sum(), strict=True)
    traced(torch.ones(1000))
    gpu.download = lambda tensor: kept.append(tensor.numel()) or tensor + 0
    clone = torch.Tensor.clone
    monkeypatch.setattr(torch.Tensor, "clone", lambda x: copies.append(x.numel()) or clone(x))
    traced(torch.ones(1000))
    assert_close(state, 1.5 * busy(torch.ones(300, 1000)))
    assert gpu.captures == 1 and max(copies) == 1000
    assert sorted(kept)[-2:] == [60_000, state.numel()]  # A sample to compare, and the originals.


SETTINGS = [
    (torch.set_float32_matmul_precision, "medium", "highest"),
    (functools.partial(setattr, torch.backends.cudnn, "allow_tf32"), False, True),
    (functools.partial(setattr, torch.backends.cudnn, "deterministic"), True, False),
    (functools.partial(setattr, torch.backends.cuda.matmul, "fp32_precision"), "tf32", "none"),
    (torch._C._set_deterministic_algorithms, True, False),
]


@pytest.mark.parametrize(("change", "new", "old"), SETTINGS)
def test_a_change_of_settings_leads_to_a_new_capture(gpu, change, new, old):
    traced = replays_like_eager(busy, floats(3))
    change(new)
    try:
        for x in torch.randn(3, 3):
            assert_close(traced(x), busy(x))
    finally:
        change(old)
    assert gpu.captures == 2


def normed():
    layers = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU()
    more = nn.Conv2d(4, 6, 1, bias=False), nn.BatchNorm2d(6), nn.Conv2d(6, 2, 1), nn.BatchNorm2d(2)
    last = nn.Flatten(), nn.Linear(72, 300), nn.BatchNorm1d(300)  # Its weight outweighs its result.
    return as_if_trained(nn.Sequential(*layers, *more, *last)).requires_grad_(False)


def launched(traced):
    (node,) = (node for node in compiled_graphs(traced)[0] if node.op.name == "cuda_graph")
    return node.op.kernel.graph


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_batch_norm_is_folded_from_the_live_weights(gpu, layout):
    model = normed().to(memory_format=layout)
    traced = trace(model, strict=True)
    for tensor in model.state_dict().values():
        tensor.data.mul_(2 if tensor.ndim < 2 else 0.5)
        x = torch.randn(2, 3, 8, 8)
        assert_close(traced(x), model(x), rtol=1e-4, atol=1e-4)
    assert "CUDA graph: 3 batch norms folded from the live weights" in plan(traced)
    assert (launched(traced).count("batch_norm"), gpu.captures) == (1, 1)


def test_batch_norm_stays_without_its_pass(gpu):
    passes = et.PASSES.without("fold_batch_norm", "batch_norm_to_scale_and_shift")
    traced = replays_like_eager(normed(), floats(2, 3, 8, 8), passes=passes)
    assert launched(traced).count("batch_norm") == 4


OPTIMIZERS = {
    "adam": functools.partial(torch.optim.Adam, amsgrad=True),
    "adamw": torch.optim.AdamW,
    "sgd": functools.partial(torch.optim.SGD, momentum=0.9, nesterov=True),
    "rmsprop": functools.partial(torch.optim.RMSprop, momentum=0.5, centered=True),
}


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_training_step_is_one_graph_with_a_live_rate(monkeypatch, make):
    def job():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
        optimizer = make(model.parameters())

        def step(x, y):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            return loss.detach()

        step(*batches[0])
        return step, optimizer, model

    batches = list(zip(torch.randn(6, 5, 4), torch.randint(3, (6, 5))))
    (step, optimizer, model), (twin_step, twin_optimizer, twin) = job(), job()
    graph = optimize(et.capture(step, *batches[0]))
    twin_step(*batches[0])
    gpu = simulate(monkeypatch, "cuda")
    as_if_on_a_gpu(graph)
    planning.plan_cuda_graphs(graph)
    assert graph.count("cuda_graph") == 1 and graph.nodes[-1].op.name == "cuda_graph"
    assert "uploaded from the host" in graph.nodes[-1].note
    # A tensor that is no value of the graph would stay on the host, and fail the capture.
    inner = graph.nodes[-1].op.kernel.graph
    assert not any(torch.is_tensor(leaf) for node in inner for leaf in leaves(node.args))
    run = generate(graph, autograd=False)
    for n, batch in enumerate(batches):
        for group in (*optimizer.param_groups, *twin_optimizer.param_groups):
            group["lr"] = 0.01 / (n + 1)
            if n == 4 and "momentum" in group:
                group["momentum"] = 0.0  # Torch then leaves the buffer as it is.
        numbers = graph.interface.signature.numbers().values()
        loss, *_ = run(*batch, *numbers)
        assert_close(loss, twin_step(*batch))
    assert_close(model.state_dict(), twin.state_dict())
    assert_close(optimizer.state_dict()["state"], twin_optimizer.state_dict()["state"])
    assert (gpu.captures, gpu.launches) == (1, 6)

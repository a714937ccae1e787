"""Whole programs: their entry, arena, threads, kernel cache and place among torch ops."""

import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from looped import check, is_one_program, lowered, threads

import eagertrace as et
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.runtime import executable
from eagertrace.ops.checks import CheckFailed


def normalised(x):
    return F.layer_norm(x.T.softmax(0).T + x, x.shape[1:]).exp()


def test_other_row_counts_compile_nothing():
    _, keeps_kernels = lowered(normalised, torch.randn(9, 40))
    with mock.patch.object(jit, "_load", side_effect=AssertionError("compiled")):
        for rows in (2, 17, 100):
            check(normalised, torch.randn(rows, 40))
    del keeps_kernels


def test_code_and_arena_go_with_the_last_graph():
    def in_a_thread_with_no_other_arena():
        known = set(jit._compiled.keys())
        x = torch.randn(3, 5)
        _, run = lowered(lambda x: (x.sin().cos().tanh().sum(0) * x).erf().amin(1), x)
        run(x)
        fresh = [weakref.ref(code) for key, code in jit._compiled.items() if key not in known]
        return [executable.Arena._latest.reference, *fresh]

    lowered(torch.neg, torch.randn(2))  # The driver is compiled once, and stays.
    with ThreadPoolExecutor(1) as pool:
        references = pool.submit(in_a_thread_with_no_other_arena).result()
        gc.collect()
        assert len(references) > 1
        assert not any(reference() for reference in references)


def test_python_threads_do_not_share_scratch_memory():
    def spread(x):
        return x.softmax(0).softmax(1)

    batches = torch.randn(24, 300, 400).unbind()
    _, run = lowered(spread, batches[0])
    with ThreadPoolExecutor(4) as pool:
        for x, (y,) in zip(batches, pool.map(run, batches)):
            torch.testing.assert_close(y, spread(x))


def test_results_do_not_depend_on_the_number_of_threads():
    x = torch.randn(700, 300)
    _, run = lowered(lambda x: (x.sum(), x.sum(0), x.sum(1)), x, always_parallel=True)
    with threads(1):
        alone = run(x)
    with threads(5):
        assert all(map(torch.equal, alone, run(x)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system has no fork.")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    x = torch.randn(30, 40)
    _, run = lowered(normalised, x, always_parallel=True)
    with threads(2):
        (expected,) = run(x)
        if (child := os.fork()) == 0:
            os._exit(run(x)[0].tolist() != expected.tolist())
    assert os.waitpid(child, 0)[1] == 0


def test_results_are_fresh_and_alias_as_in_eager():
    def parts(x):
        y = x.relu()
        return y[1:], y.T, y.clone(), (x * 2).view(-1)

    x = torch.randn(4, 5)
    check(parts, x)
    _, run = lowered(parts, x)
    first, second = run(x), run(x)
    storages = [y.untyped_storage().data_ptr() for y in first + second]
    assert storages[0] == storages[1]
    assert len(set(storages)) == 6
    assert first[0].storage_offset() == 5


def test_torch_ops_split_the_graph_and_say_why():
    def sorted_between(x):
        y = x.exp()
        return y[1:].sort().values * 2 + y[:-1]

    graph = check(sorted_between, torch.randn(4, 19), whole=False)
    assert graph.count("native") == 2
    assert "native: 1 × sort left to torch, because it has no formula" in graph.log


def test_a_torch_op_that_changes_its_layout_is_still_read_rightly():
    x = torch.randn(4, 19)
    graph, _ = lowered(lambda x: x.cumprod(0) * 2, x)
    native = graph.nodes[-1].op.kernel
    torch.testing.assert_close(native(x.T.contiguous().T, ())[0], x * 2)
    with pytest.raises(RuntimeError, match=r"should be f32\[4, 19\].* is f32\[3, 19\]"):
        native(x[1:], ())


@pytest.mark.parametrize(("seen", "other"), [(1.5, 2.5), (0.0, -0.0), (torch.nan, 1.0)])
def test_a_value_that_python_read_is_checked(seen, other):
    graph, run = lowered(lambda x: x + len(str((x * 2).item())), torch.tensor(seen))
    assert is_one_program(graph)
    run(torch.tensor(seen))
    with pytest.raises(CheckFailed):
        run(torch.tensor(other))


def test_indices_are_checked_before_anything_is_written():
    def step(state, ids):
        state += 1
        return F.embedding(ids, state)

    state = torch.zeros(4, 3)
    graph, _ = lowered(step, state, torch.tensor([1, 3]))
    (node,) = graph.nodes
    assert node.op.may_raise and node.op.raises_first
    feed = dict(zip(graph.inputs, (state, torch.tensor([1, 4]))))
    with pytest.raises(IndexError):
        node.op.kernel(*map(feed.get, node.inputs), ())
    assert not state.any()


def test_a_check_that_needs_an_earlier_write_is_undone_instead():
    def step(ids, table):
        return F.embedding(ids.add_(1), table)

    ids, table = torch.tensor([3]), torch.randn(4, 3)
    graph, run = lowered(step, ids - 1, table)
    assert not graph.nodes[0].op.raises_first
    with pytest.raises(IndexError):
        run(ids, table)
    assert ids.item() == 3


def test_writes_move_the_version_and_spare_lazy_clones():
    x = torch.zeros(20)
    _, run = lowered(lambda x: x.add_(1).sum(), x)
    clone, version = torch._lazy_clone(x), x._version
    run(x)
    assert x._version > version
    assert x.all() and not clone.any()


def test_a_long_chain_shares_a_few_bounded_kernels():
    def chain(x):
        for i in range(1000):
            x = x * 0.999 + i / 1000
        return x

    graph = check(chain, torch.randn(20), team_sizes=[1], rtol=1e-4, atol=0)
    assert len(graph.programs[0].kernels) <= 4


def test_fused_groups_are_labelled_in_the_printed_graph():
    def layer(x, weight):
        return F.linear(x, weight).relu().cumprod(0).exp().sum(1)

    graph = et.capture(layer, torch.randn(3, 4), torch.randn(5, 4)).optimize()
    assert [node.kernel for node in graph] == ["fused_0", "fused_0", None, "fused_1", "fused_1"]
    assert "in fused_1" in str(graph)


@pytest.mark.parametrize(
    "build",
    [
        lambda: torch.nn.LSTM(5, 19, 2, batch_first=True, bidirectional=True),
        lambda: torch.nn.LSTM(5, 8, bias=False),
        lambda: torch.nn.GRU(5, 19),
    ],
)
def test_stock_recurrent_layers_are_one_program(build):
    layer = build().requires_grad_(False)

    def flat(x):
        sequence, state = layer(x)
        return sequence, *state

    check(flat, torch.randn(3, 4, 5))

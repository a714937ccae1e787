"""Files that are damaged, foreign or made to mislead: each gives an error, or a harmless graph."""

import contextlib
import copy
import json
import os
import random
import struct
import subprocess
import sys
import warnings

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from shipped import plans, read_file, write_file
from torch import nn
from torch.testing import assert_close

import eagertrace as et
from eagertrace.graph.formats import schema
from eagertrace.ops import allowlist

ROUNDS = int(os.environ.get("EAGERTRACE_FUZZ", "300"))
SEED = int(os.environ.get("EAGERTRACE_SEED", "0"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.graph"


@pytest.fixture
def parts(path):
    """The graph, header and data of a small good file."""
    et.capture(nn.Sequential(nn.Linear(3, 2), nn.ReLU()), torch.ones(4, 3)).save(path)
    return read_file(path)


def refused(path, text):
    with pytest.raises(et.FormatError, match=text) as caught:
        et.load(path)
    assert str(path) in str(caught.value)
    assert "\n" not in str(caught.value)


def calling(path, op, args, inputs, results=1):
    """A file with one node, whose arguments may be the inputs."""
    document = {
        "version": 1,
        "name": "made",
        "recorded": True,
        "optimized": True,
        "inputs": [
            {"name": f"x{n}", "dtype": schema.torch_name(x.dtype), "shape": list(x.shape)}
            for n, x in enumerate(inputs)
        ],
        "constants": [],
        "nodes": [{"name": "node", "op": op, "args": args}],
        "outputs": [len(inputs)] * bool(results),
        "arguments": {f"x{n}": {"input": n} for n in range(len(inputs))},
        "result": {"output": 0} if results else None,
    }
    if results:
        document["nodes"][0] |= {"result": {}} if results == 1 else {"results": [{}] * results}
    return write_file(path, document, {}, b"")


def test_every_truncation_is_refused(path, parts):
    whole = path.read_bytes()
    for length in (*range(0, len(whole), 37), len(whole) - 1):
        path.write_bytes(whole[:length])
        refused(path, "truncated")


def test_foreign_files_are_named_for_what_they_are(path):
    torch.save({"a": torch.ones(2)}, path)
    refused(path, "pickle")
    safetensors.torch.save_file({"a": torch.ones(2)}, path)
    refused(path, "no graph in it")
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    refused(path, "not a safetensors file, but a Git LFS pointer")
    refused(path.parent, "not a regular file")
    if hasattr(os, "mkfifo"):
        os.mkfifo(path.with_name("pipe"))
        refused(path.with_name("pipe"), "not a regular file")
    with pytest.raises(FileNotFoundError):
        et.load(path.with_name("absent"))


def test_a_module_path_has_a_limit(path, parts):
    document, *rest = parts
    document["nodes"][0]["module"] = "a." * 64 + "b"
    refused(write_file(path, document, *rest), "module path .* longer than the limit")


def test_newer_and_oversized_files_are_refused(path, parts, monkeypatch):
    document, *rest = parts
    refused(write_file(path, {"version": 2}, *rest), "version 2.*newer")
    refused(write_file(path, "[" * 100_000, *rest), "not valid JSON")
    refused(write_file(path, "9" * 100_000, *rest), "not valid JSON")
    refused(write_file(path, "[" + "[]," * 2_000_000 + "0]", *rest), "larger than the limit")
    path.write_bytes(struct.pack("<Q", 1 << 40) + b"{")
    refused(path, "larger than the limit")
    renamed = document | {"nodes": [document["nodes"][0] | {"name": "n" * 999}]}
    refused(write_file(path, renamed, *rest), "than the limit")
    monkeypatch.setattr(schema, "MAX_NODES", 1)
    refused(write_file(path, document, *rest), "than the limit")


@pytest.mark.parametrize(
    "name",
    [
        "aten.from_file.default",
        "aten.save.default",
        "aten._print.default",
        "aten.set_.source_Tensor",
        "aten.resize_.default",
        "aten.as_strided_.default",
        "aten._reshape_alias.default",
        "aten._unsafe_index.Tensor",
        "aten.max_unpool2d.default",
        "aten._embedding_bag_dense_backward.default",
        "user.relu",
        "aten._sparse_coo_tensor_unsafe.default",
        "aten._fused_adam_.default",
        "aten._foreach_add.List_out",
        "aten.mm.out",
        "aten.mul.left_t",
        "aten.add.__class__",
        "aten.__class__.mro",
        "aten.name.upper",
        "c10d.allreduce_.default",
        "os.system",
        "define",
    ],
)
def test_only_vetted_ops_can_be_named(name, path):
    refused(calling(path, name, {}, []), "not among the ops|not defined")


def test_every_vetted_name_is_an_op():
    for name in allowlist._NAMES | allowlist.CONDITIONS.keys():
        known = [hasattr(torch.ops.aten, name + end) for end in ("", "_")]
        assert any(known) or hasattr(et.ops, name), name


@pytest.mark.parametrize(
    "window",
    [
        {"shape": [3], "strides": [1], "offset": 0},
        {"shape": [2], "strides": [1], "offset": 1},
        {"shape": [2], "strides": [1], "offset": -1},
        {"shape": [2], "strides": [-1], "offset": 1},
        {"shape": [3], "strides": [1 << 63], "offset": 0},
        {"shape": [2, 1], "strides": [1], "offset": 0},
    ],
)
def test_a_window_must_lie_within_its_tensor(window, path, parts):
    next(each for each in parts[0]["constants"] if "bias" in each["name"])["window"] = window
    refused(write_file(path, *parts), "window|strides")


def test_untrue_types_never_reach_native_code(path, parts):
    x, expected = torch.ones(4, 3), et.load(path)(torch.ones(4, 3))
    for node in parts[0]["nodes"]:
        node["result"] = {"dtype": "float64", "shape": [1 << 30, 1 << 20], "strides": [9, 9]}
    loaded = et.load(write_file(path, *parts))
    for graph in loaded, loaded, loaded, loaded.optimize():
        assert_close(graph(x), expected)
    assert len(plans(loaded)) == 1


def value(number):
    return {"value": number}


POOLING = {"kernel_size": [2], "stride": [2], "padding": [0], "dilation": [1], "ceil_mode": False}
NORM = {"weight": None, "bias": None, "training": False, "momentum": 0.1, "eps": 1e-5}


@pytest.mark.parametrize(
    ("op", "args", "inputs", "results"),
    [
        (
            "aten.as_strided.default",
            {"input": value(0), "size": [9], "stride": [1]},
            [torch.ones(9)[:2]],
            1,
        ),
        (
            "aten.native_batch_norm.default",
            {"input": value(0), "running_mean": value(1), "running_var": value(1), **NORM},
            [torch.ones(1, 64), torch.ones(1)],
            3,
        ),
        (
            "max_pool2d_with_indices_backward",
            {"grad_output": value(0), "input": value(1), "indices": value(2), **POOLING},
            [torch.ones(1, 1, 1, 1), torch.ones(1, 1, 2, 2), torch.full((1, 1, 1, 1), 1 << 30)],
            1,
        ),
        (
            "scaled_dot_product_attention",
            {"query": value(0), "key": value(0), "value": value(1)},
            [torch.ones(1, 1, 64, 8), torch.ones(1, 1, 1, 8)],
            1,
        ),
        (
            "aten._upsample_bilinear2d_aa.default",
            {"input": value(0), "output_size": [8, 8], "align_corners": False, "scales_w": 1.0},
            [torch.ones(4, 1, 3, 2)],
            1,
        ),
        (
            "aten.replication_pad1d_backward.default",
            {"grad_output": value(0), "input": value(1), "padding": [-2, 3]},
            [torch.ones(4, 4, 2, 2), torch.ones(8, 8, 1)],
            1,
        ),
        ("aten.neg.out", {"input": value(0), "out": value(1)}, [torch.ones(9), torch.ones(1)], 0),
        (
            "aten._weight_norm_interface.default",
            {"v": value(0), "g": value(1)},
            [torch.ones(64, 2), torch.ones(1)],
            2,
        ),
        (
            "aten._embedding_bag.default",
            {"weight": value(0), "indices": value(1), "offsets": value(2), "mode": 2},
            [torch.ones(2, 2), torch.tensor([0, 1]), torch.tensor([0, 9, 1])],
            4,
        ),
        (
            "aten._fft_c2c.default",
            {"input": value(0), "dim": [0, 0, 5], "normalization": 0, "forward": True},
            [torch.ones(4, dtype=torch.complex64)],
            1,
        ),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_kernels_that_trust_their_arguments_are_not_given_bad_ones(op, args, inputs, results, path):
    graph = et.load(calling(path, op, args, inputs, results))
    for _ in range(2):
        with pytest.raises((RuntimeError, IndexError), match=r"do not fit|out of range"):
            graph(*inputs)


def test_a_tensor_cannot_stand_for_a_size(path):
    args = {"input": value(0), "dim": 0, "start": value(1)}
    refused(calling(path, "slice", args, [torch.ones(9), torch.tensor(1)]), "a tensor for start")


def test_fresh_memory_is_cleared(path):
    graph = et.load(calling(path, "aten.empty.memory_format", {"size": [999]}, []))
    for _ in range(3):
        torch.ones(999)
        assert not graph().any()


def test_text_stays_text(path, parts, tmp_path):
    document, text = parts[0], "\"'); import shipped_nothing #\n{0}"
    document["name"] = document["inputs"][0]["name"] = text
    document["result"] = {"kind": "tuple", "class": text, "items": [[text, {"output": 0}]]}
    (tmp_path / "private.txt").write_text("private words")
    for position, node in enumerate(document["nodes"]):
        source = [str(tmp_path / "private.txt"), 1]
        node |= {"name": f"{text}{position}", "module": text, "source": source}
    graph = et.load(write_file(path, *parts))
    for _ in range(3):
        assert getattr(graph(torch.ones(4, 3)), text).shape == (4, 2)
    assert len(str(graph).splitlines()) == len(graph.nodes) + 2
    assert not any(os.path.exists(node.source[0]) for node in graph)
    assert "shipped_nothing" not in sys.modules


def corpus():
    """Graphs with many kinds of node, each with its inputs."""
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten()
    model = nn.Sequential(*layers, nn.LayerNorm(16), nn.Linear(16, 3))
    optimizer, table = torch.optim.Adam(model.parameters()), torch.randn(12)

    def step(x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    def mixed(x, y):
        q = x.view(x.shape[0], 2, 12, 3) + table[None, :, None]
        q[:, 0] = q[:, 1] * table[2:5]
        first, second = F.scaled_dot_product_attention(q, q, q).split(1, 1)
        return {"a": torch.cat([first, second], 2).softmax(-1), "b": (table[y], q.amax(2))}

    inputs = torch.randn(3, 2, 6, 6), torch.randint(3, (3,))
    step(*inputs)
    yield et.capture(step, *inputs).optimize(), inputs
    yield et.capture(mixed, *inputs, dynamic={"x": {0: "n"}, "y": {0: "n"}}), inputs
    yield et.capture(model.eval(), inputs[0]).optimize(), inputs[:1]


def places(data):
    for key in range(len(data)) if isinstance(data, list) else data:
        yield data, key
        if isinstance(data[key], list | dict):
            yield from places(data[key])


ODD = [None, True, -1, 0, 1, 2, 7, 1 << 64, 0.5, "", "relu", "aten.sum.default", [], [1], [[]], {}]


def mutate(document, chance):
    """Mostly a change that keeps the file well formed, so that it gets as far as running."""
    everywhere = list(places(document))
    numbers = [(holder, key) for holder, key in everywhere if type(holder[key]) is int]
    holder, key = chance.choice(numbers if (is_gentle := chance.random() < 0.5) else everywhere)
    other_holder, other_key = chance.choice(everywhere)
    if is_gentle:
        holder[key] += chance.choice([-3, -2, -1, 1, 2, 3])
    elif chance.random() < 0.2:
        del holder[key]
    else:
        holder[key] = copy.deepcopy(chance.choice([*ODD, *[other_holder[other_key]] * 8]))


def test_fuzzing(path):
    """Loading gives a graph or a `FormatError`. Running may raise, but the process lives on."""
    chance, outcomes = random.Random(SEED), []
    for graph, inputs in corpus():
        graph.save(path)
        whole, (good, header, data) = path.read_bytes(), read_file(path)
        for turn in range(ROUNDS // 3):
            document, shapes = json.loads(json.dumps([good, header]))
            if turn % 8 == 0:
                damaged = bytearray(whole)
                damaged[chance.randrange(len(whole) - len(data))] = chance.randrange(256)
                path.write_bytes(damaged)
            else:
                for _ in range(chance.choice([1, 1, 2])):
                    mutate(shapes if turn % 8 == 1 and shapes else document, chance)
                write_file(path, document, shapes, data)
            try:
                loaded = et.load(path)
            except et.FormatError:
                outcomes.append("refused")
                continue
            str(loaded)
            outcomes.append("raised")
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                # A rehearsal and a compile take long, so only some get them.
                (loaded if turn % 20 == 2 else loaded.lineage.origin or loaded)(*inputs)
                outcomes[-1] = "ran"
    assert min(map(outcomes.count, ["refused", "raised", "ran"])) > ROUNDS / 30


SHORT_OF_MEMORY = """
import resource, sys, safetensors, torch
from eagertrace import load

torch.set_num_threads(1)
for megabytes in (30, 90):  # Too little to map the file, and to map it twice or copy it.
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), resource.RLIM_INFINITY))
    try:
        load(sys.argv[1])
    except MemoryError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It limits a process's address space.")
def test_a_file_that_does_not_fit_in_memory_is_not_called_damaged(path):
    weight = torch.zeros(16 << 20)
    et.capture(lambda x: x + weight[:2], torch.ones(2)).save(path)
    command = [sys.executable, "-c", SHORT_OF_MEMORY, path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.count("does not fit in memory: it has 67,") == 2, done.stderr


def test_a_tensor_that_cannot_be_allocated_is_not_called_damaged(path, monkeypatch):
    et.capture(nn.Linear(2, 2), torch.ones(2)).save(path)
    monkeypatch.setattr(torch, "empty_strided", lambda *_, **__: torch.empty(1 << 50))
    with pytest.raises(MemoryError, match="does not fit in memory"):
        et.load(path)

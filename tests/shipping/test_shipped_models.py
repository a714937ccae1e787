"""Models through a file and through ONNX. EAGERTRACE_FULL=1 adds the pretrained ones."""

import os
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from shipped import exported, plans, reloaded
from support import as_if_trained
from torch.testing import assert_close

import eagertrace as et

WORKLOADS = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "workloads.py")["WORKLOADS"]
FULL = pytest.mark.skipif(os.environ.get("EAGERTRACE_FULL") != "1", reason="set EAGERTRACE_FULL=1")
TEXT = {0: "batch", 1: "length"}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def close(found, expected):
    assert_close(found, expected, rtol=0, atol=2e-4 * expected.abs().max().item())


def tiny_bert():
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(vocab_size=99, num_hidden_layers=1, **sizes)
    return transformers.BertModel(config).eval()


def tiny_gpt2():
    config = transformers.GPT2Config(vocab_size=99, n_embd=16, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config).eval()


def tiny(name):
    if name == "minilm":
        net = tiny_bert()
        return lambda ids, mask: net(ids, attention_mask=mask).last_hidden_state
    if name == "gpt2":
        net = tiny_gpt2()
        return lambda ids: net(ids, use_cache=False, logits_to_keep=1).logits
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1])
    net = as_if_trained(transformers.ResNetForImageClassification(config))
    return lambda x: net(x).logits


def tokens(batch, length):
    """Random ids, and a mask that keeps a random start of each row."""
    kept = torch.randint(1, length + 1, (batch, 1))
    return torch.randint(99, (batch, length)), (torch.arange(length) < kept).long()


LARGE = ["resnet50", "mobilenet", "minilm", "gpt2"]


@pytest.mark.parametrize(
    "name", ["policy", "ode", "lstm", "gated_norm", *(pytest.param(n, marks=FULL) for n in LARGE)]
)
def test_workloads_export(name, tmp_path):
    workload = WORKLOADS[name]()
    run = exported(et.capture(workload.fn, *workload.args), tmp_path)
    close(*run(*workload.args), workload.fn(*workload.args))
    if name == "minilm":
        for mask in torch.ones(1, 32).long(), tokens(1, 32)[1]:
            close(*run(workload.args[0], mask), workload.fn(workload.args[0], mask))


CASES = {
    "resnet50": (
        lambda batch, height, width: (torch.randn(batch, 3, height, width),),
        {0: "batch", 2: "height", 3: "width"},
        [(1, 224, 224), (1, 1, 1), (3, 33, 70), (17, 32, 32), (2, 64, 1)],
    ),
    "minilm": (tokens, TEXT, [(1, 32), (1, 1), (3, 1), (1, 512), (2, 7)]),
    "gpt2": (lambda *size: tokens(*size)[:1], TEXT, [(1, 64), (1, 1), (3, 1), (1, 130), (2, 7)]),
}


@pytest.mark.parametrize("is_full", [False, pytest.param(True, marks=FULL)], ids=["tiny", "full"])
@pytest.mark.parametrize("name", CASES)
def test_named_sizes(name, is_full, tmp_path):
    make, dims, (example, *sizes) = CASES[name]
    model = WORKLOADS[name]().fn if is_full else tiny(name)
    dynamic = {"args": dims}
    graph = et.capture(lambda args: model(*args), make(*example), dynamic=dynamic)
    loaded, run = reloaded(graph, tmp_path), exported(graph, tmp_path)
    for size in (example, *sizes):
        inputs = make(*size)
        for found in graph(inputs), loaded(inputs), *run(*inputs):
            close(found, model(*inputs))
    close(loaded(inputs), model(*inputs))
    assert loaded.session.whole.cache.latest in plans(loaded)
    if name == "minilm":
        with pytest.raises(Exception, match=r"modeling_bert.py:\d+"):
            loaded(tokens(1, 513))


@pytest.mark.parametrize("kept", [4, 6])
def test_an_encoder_of_fixed_sizes_is_right_for_every_mask(kept, tmp_path):
    model, (ids, _) = tiny("minilm"), tokens(1, 6)
    run = exported(et.capture(model, ids, (torch.arange(6) < kept).long()[None]), tmp_path)
    for mask in torch.tensor([[1, 1, 1, 1, 1, 1], [1, 0, 0, 0, 0, 0], [0, 1, 0, 1, 1, 0], [0] * 6]):
        close(*run(ids, mask[None]), model(ids, mask[None]))


@pytest.mark.parametrize("dynamic", [None, {"input_ids": TEXT}], ids=["fixed", "named"])
def test_hugging_face_outputs_keep_their_shape(dynamic, tmp_path):
    model, (ids, _) = tiny_gpt2(), tokens(2, 5)
    graph, expected = et.capture(model, input_ids=ids, dynamic=dynamic), model(ids)
    assert type(graph(input_ids=ids)) is type(expected)
    found = reloaded(graph, tmp_path)(input_ids=ids)
    assert (list(found), found.loss) == (list(expected), None)
    assert found.logits is found["logits"] is found[0]
    close(found.logits, expected.logits)
    close(found[1].layers[0].keys, expected[1].layers[0].keys)

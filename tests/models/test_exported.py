"""Hugging Face architectures export with named sizes, and match in ONNX Runtime at other sizes."""

import pytest
import torch
import transformers
from models.survey import chosen
from models.test_transformers import DECODERS, ENCODERS, TRANSLATORS, VISION, build
from shipping.shipped import exported
from torch.utils._pytree import tree_leaves

import eagertrace as et

TEXT = {0: "batch", 1: "length"}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def tokens(batch, length):
    return torch.randint(3, 64, (batch, length))


def padding(batch, length):
    return (torch.arange(length) < torch.randint(1, length + 1, (batch, 1))).long()


def matches(function, make, dynamic, sizes, folder):
    """It is captured at the first of the sizes."""
    run = exported(et.capture(function, *make(*sizes[0]), dynamic=dynamic), folder)
    for size in sizes:
        inputs = make(*size)
        expected = tree_leaves(function(*inputs))
        for found, wanted in zip(run(*tree_leaves(inputs)), expected, strict=True):
            torch.testing.assert_close(found, wanted, rtol=0, atol=2e-4 * wanted.abs().max())


@pytest.mark.parametrize("name", chosen(DECODERS.split(), "llama"))
def test_a_decoder_extends_its_cache(name, tmp_path):
    model = build(name, transformers.AutoModelForCausalLM)
    if "moe" in name or name == "mixtral":  # By default the experts are an op of that library's.
        model.set_experts_implementation("batched_mm")

    def step(ids, mask, past):
        cache = transformers.DynamicCache(past)
        logits = model(ids, attention_mask=mask, past_key_values=cache, use_cache=True).logits
        return logits, [(layer.keys, layer.values) for layer in cache.layers]

    def make(batch, length, past):
        cache = model(tokens(batch, past + 1), past_key_values=transformers.DynamicCache())
        layers = cache.past_key_values.layers
        kept = [(x.keys[:, :, :past].clone(), x.values[:, :, :past].clone()) for x in layers]
        mask = torch.ones(batch, past + length, dtype=torch.long)
        mask[0, : past // 2] = 0
        return tokens(batch, length), mask, kept

    dynamic = {"ids": TEXT, "mask": {0: "batch", 1: "total"}, "past": {0: "batch", 2: "past"}}
    sizes = [(2, 3, 5), (1, 1, 9), (3, 1, 1), (1, 7, 2)]
    empty = [(2, 4, 0)] if name in ("gpt2", "llama") else []
    matches(step, make, dynamic, sizes + empty, tmp_path)


@pytest.mark.parametrize("name", chosen(ENCODERS.split(), "deberta-v2"))
def test_an_encoder(name, tmp_path):
    model = build(name, transformers.AutoModel)
    shortest = 2 if name in ("mobilebert", "modernbert") else 1  # Their graphs check for that.
    matches(
        lambda ids, mask: model(ids, mask).last_hidden_state,
        lambda *size: (tokens(*size), padding(*size)),
        {"ids": TEXT, "mask": TEXT},
        [(2, 6), (1, shortest), (3, 11)],
        tmp_path,
    )


@pytest.mark.parametrize("name", chosen(TRANSLATORS.split(), "t5"))
def test_an_encoder_decoder(name, tmp_path):
    model = build(name, transformers.AutoModelForSeq2SeqLM)
    matches(
        lambda ids, mask, out: model(ids, mask, decoder_input_ids=out, use_cache=False).logits,
        lambda batch, n, out: (tokens(batch, n), padding(batch, n), tokens(batch, out)),
        {"ids": TEXT, "mask": TEXT, "out": {0: "batch", 1: "written"}},
        [(2, 6, 3), (1, 1, 1), (3, 11, 7), (1, 4, 1)],
        tmp_path,
    )


@pytest.mark.parametrize("name", chosen(VISION.split(), "swin"))
def test_a_vision_model(name, tmp_path):
    model = build(name, transformers.AutoModel)
    matches(
        lambda x: model(x).last_hidden_state,
        lambda batch: (torch.randn(batch, 3, 32, 32),),
        {"x": {0: "batch"}},
        [(2,), (1,), (5,)],
        tmp_path,
    )


@pytest.mark.parametrize("name", chosen(["hubert", "wav2vec2", "wavlm"], ""))
def test_a_model_of_waves(name, tmp_path):
    model = build(name, transformers.AutoModel)
    matches(
        lambda x: model(x).last_hidden_state,
        lambda *size: (torch.randn(size),),
        {"x": TEXT},
        [(2, 1600), (1, 900), (3, 3001)],
        tmp_path,
    )


@pytest.mark.parametrize("name", chosen(["whisper"], ""))
def test_a_model_of_spectra(name, tmp_path):
    model = build(name, transformers.AutoModel)
    matches(
        lambda x, ids: model(x, decoder_input_ids=ids, use_cache=False).last_hidden_state,
        lambda batch, length: (torch.randn(batch, 8, 20), tokens(batch, length)),
        {"x": {0: "batch"}, "ids": TEXT},
        [(2, 3), (1, 1), (3, 7)],
        tmp_path,
    )


@pytest.mark.parametrize("name", chosen(["mamba", "rwkv"], ""))
def test_a_recurrent_model(name, tmp_path):
    """Its Python loops over the tokens, so only the batch can have a name."""
    model = build(name, transformers.AutoModelForCausalLM)
    matches(
        lambda ids: model(ids, use_cache=False).logits,
        lambda batch: (tokens(batch, 4),),
        {"ids": {0: "batch"}},
        [(2,), (1,), (3,)],
        tmp_path,
    )


@pytest.mark.parametrize(("bits", "share"), [(8, 0.32), (4, 0.19)])
def test_narrow_weights_stay_narrow_in_the_file(bits, share, tmp_path):
    sizes = {"n_embd": 128, "n_layer": 1, "n_head": 2, "n_positions": 16, "vocab_size": 512}
    config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1)
    model = transformers.GPT2LMHeadModel(config).eval()
    small = et.quantize.weights(model, bits=bits)
    matches(
        lambda ids: small(ids, use_cache=False).logits,
        lambda *size: (tokens(*size),),
        {"ids": TEXT},
        [(2, 5), (1, 1), (3, 9)],
        tmp_path,
    )
    in_floats = sum(parameter.nbytes for parameter in model.parameters())
    assert (tmp_path / "model.onnx").stat().st_size < share * in_floats

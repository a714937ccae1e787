"""`generate` gives eager's tokens, and each step of decoding is one native program."""

import pytest
import torch
import transformers as hf
from compiled import left_to_torch

import eagertrace as et

SIZES = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
T5 = {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 40, "num_layers": 1, "num_heads": 4}


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, **HEADS))


def sliding():
    return hf.MistralForCausalLM(hf.MistralConfig(**SIZES, **HEADS, sliding_window=4))


def translator():
    return hf.T5ForConditionalGeneration(hf.T5Config(**T5, decoder_start_token_id=0))


def favour_even_tokens(ids, scores):
    return scores - torch.arange(scores.shape[1]) % 2 * 0.1


CASES = {
    "sampled": (llama, {"do_sample": True, "logits_processor": [favour_even_tokens]}),
    "beams in 4 bits": (lambda: et.quantize.weights(llama(), 4), {"num_beams": 3}),
    "static cache": (llama, {"cache_implementation": "static"}),
    "sliding cache": (sliding, {}),
    "encoder-decoder": (translator, {"num_beams": 2}),
}


@pytest.mark.parametrize("name", CASES)
def test_padded_batches_give_eagers_tokens(name):
    torch.manual_seed(0)
    make, options = CASES[name]
    model, ids = make().eval(), torch.randint(3, 99, (2, 6))
    traced, ids[0, :2] = et.trace(model), 0

    def tokens(model):
        torch.manual_seed(1)
        length = {"min_new_tokens": 16, "max_new_tokens": 16}
        return model.generate(ids, attention_mask=(ids != 0).long(), **length, **options)

    assert torch.equal(tokens(traced), tokens(model))
    assert traced.stats.replays >= 10 and not left_to_torch(traced)


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


@pytest.mark.parametrize("make", [llama, translator])
def test_the_code_around_the_model_replays_and_a_streamer_gets_each_token(make):
    model = make().eval()
    traced = et.trace(model)

    def streamed(model, ids):
        torch.manual_seed(1)
        options = {"min_new_tokens": 20, "max_new_tokens": 20, "do_sample": True, "top_k": 9}
        model.generate(ids, streamer=(streamer := Streamer()), **options)
        return streamer

    for length in (5, 5, 5, 7):
        ids = torch.randint(3, 99, (1, length))
        assert streamed(traced, ids) == streamed(model, ids)
    assert traced.stats.part_replays >= 20

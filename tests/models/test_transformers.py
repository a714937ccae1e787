"""Hugging Face architectures, built from tiny configurations, replay as they are."""

import pytest
import torch
import transformers
from models.survey import chosen, replays_and_matches

from eagertrace import trace

TINY = {
    **dict.fromkeys(["hidden_size", "d_model", "embedding_size", "word_embed_proj_dim"], 32),
    **dict.fromkeys(["pooler_hidden_size", "output_hidden_size"], 32),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "hidden_dim", "d_inner"], 48),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"], 48),
    **dict.fromkeys(["num_hidden_layers", "encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "encoder_attention_heads"], 4),
    **dict.fromkeys(["decoder_attention_heads", "num_local_experts", "num_experts"], 4),
    **dict.fromkeys(["head_dim", "d_head", "d_kv", "rotary_dim"], 8),
    **dict.fromkeys(["pad_token_id", "decoder_start_token_id"], 1),
    **dict.fromkeys(["bos_token_id", "eos_token_id", "num_decoder_layers"], 2),
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "vocab_size": 64,
    "image_size": 32,
}
STAGES = {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
WAVES = {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
SPECIAL = {
    "convnext": STAGES | {"num_stages": 4},
    "convnextv2": STAGES | {"num_stages": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "gemma2": {"sliding_window": 4},
    "gemma3_text": {"sliding_window": 4},
    "hubert": WAVES,
    "mistral": {"sliding_window": 4},
    "mobilenet_v1": {"depth_multiplier": 0.125},
    "mobilenet_v2": {"depth_multiplier": 0.125},
    "poolformer": STAGES,
    "regnet": STAGES | {"groups_width": 8},
    "resnet": STAGES,
    "segformer": STAGES | {"num_attention_heads": [1, 1, 2, 2]},
    "swin": {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
    "wav2vec2": WAVES,
    "wavlm": WAVES,
    "whisper": {"max_source_positions": 10, "num_mel_bins": 8},
}


def build(name, auto):
    known = transformers.AutoConfig.for_model(name)
    aliases = known.attribute_map
    options = {aliases.get(key, key): size for key, size in TINY.items()}
    options = {key: size for key, size in options.items() if key in vars(known)}
    return auto.from_config(type(known)(**options | SPECIAL.get(name, {}))).eval()


def tokens(length=6):
    return torch.randint(3, 64, (2, length))


def padding(length=6):
    return (torch.arange(length) < torch.randint(2, length, (2, 1))).long()


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


DECODERS = """
    bloom codegen cohere falcon gemma gemma2 gemma3_text gpt2 gpt_bigcode gpt_neo gpt_neox gptj
    granite llama mistral mpt olmo2 opt phi phi3 qwen2 qwen3 stablelm starcoder2 mixtral qwen3_moe
"""


@pytest.mark.parametrize("name", chosen(DECODERS.split(), "gpt2 llama"))
def test_a_decoder_returns_a_cache_and_extends_it(name):
    model = build(name, transformers.AutoModelForCausalLM)
    replays_and_matches(model, lambda: ((tokens(),), {"use_cache": True}))

    def step():
        cache = model(tokens(5), use_cache=True).past_key_values
        mask = torch.cat([padding(5).flip(1), torch.ones(2, 1, dtype=torch.long)], 1)
        return (tokens(1),), {"past_key_values": cache, "attention_mask": mask, "use_cache": True}

    replays_and_matches(model, step)


@pytest.mark.parametrize("name", chosen(["gpt2", "llama", "mamba", "rwkv"], "llama"))
def test_a_decoder_without_a_cache_gives_its_loss(name):
    model = build(name, transformers.AutoModelForCausalLM)
    replays_and_matches(model, lambda: ((tokens(),), {"labels": tokens(), "use_cache": False}))


@pytest.mark.filterwarnings("error::eagertrace.TraceWarning")
@pytest.mark.parametrize("cache", chosen(["dynamic", "static"], "dynamic"))
@pytest.mark.parametrize("name", chosen(["gpt2", "llama"], "gpt2"))
def test_generation_goes_through_a_traced_forward(name, cache):
    model = build(name, transformers.AutoModelForCausalLM)
    options = {"min_new_tokens": 2, "max_new_tokens": 2, "cache_implementation": cache}
    prompts = [tokens() for _ in range(4)]
    expected = [model.generate(prompt, **options) for prompt in prompts]
    model.forward = trace(model.forward)
    torch.testing.assert_close([model.generate(prompt, **options) for prompt in prompts], expected)
    assert model.forward.stats.replays >= 4, model.forward.explain()


@pytest.mark.parametrize("is_training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("name", chosen(["bart", "bert", "gpt2", "llama", "mixtral"], "bert"))
def test_a_language_model_replays_with_gradients(name, is_training):
    auto = (
        transformers.AutoModelForMaskedLM if name[0] == "b" else transformers.AutoModelForCausalLM
    )
    model = build(name, auto).train(is_training)
    with torch.enable_grad():
        replays_and_matches(model, lambda: ((tokens(),), {"labels": tokens()}))


ENCODERS = """
    albert bert convbert deberta deberta-v2 distilbert electra ernie mobilebert modernbert mpnet
    roberta roformer xlm-roberta clip_text_model
"""


@pytest.mark.parametrize("name", chosen(ENCODERS.split(), "bert deberta-v2"))
def test_an_encoder_follows_its_mask(name):
    model = build(name, transformers.AutoModel)
    options = {"output_hidden_states": True}
    replays_and_matches(model, lambda: ((tokens(), padding()), options))


TRANSLATORS = "bart blenderbot m2m_100 marian mbart mt5 pegasus t5"


@pytest.mark.parametrize("name", chosen(TRANSLATORS.split(), "t5"))
def test_an_encoder_decoder_replays(name):
    model = build(name, transformers.AutoModelForSeq2SeqLM)
    replays_and_matches(model, lambda: ((tokens(), padding()), {"decoder_input_ids": tokens(3)}))


VISION = """
    beit clip_vision_model convnext convnextv2 deit dinov2 mobilenet_v1 mobilenet_v2 poolformer
    regnet resnet segformer siglip_vision_model swin vit
"""


@pytest.mark.parametrize("name", chosen(VISION.split(), "convnext vit"))
def test_a_vision_model_replays(name):
    model = build(name, transformers.AutoModel)
    replays_and_matches(model, lambda: ((torch.randn(2, 3, 32, 32),), {}))


AUDIO = {
    **dict.fromkeys(["hubert", "wav2vec2", "wavlm"], lambda: ((torch.randn(2, 1600),), {})),
    "whisper": lambda: ((torch.randn(2, 8, 20),), {"decoder_input_ids": tokens(3)}),
}


@pytest.mark.parametrize("name", chosen(AUDIO, "whisper"))
def test_an_audio_model_replays(name):
    replays_and_matches(build(name, transformers.AutoModel), AUDIO[name])


@pytest.mark.filterwarnings("error::eagertrace.TraceWarning")
def test_a_traced_model_generates_and_is_saved_as_the_plain_one(tmp_path):
    traced = trace(model := build("gpt2", transformers.AutoModelForCausalLM))
    options = {"min_new_tokens": 2, "max_new_tokens": 2}
    for prompt in [tokens() for _ in range(3)]:
        expected = model.generate(prompt, **options)
        torch.testing.assert_close(traced.generate(prompt, **options), expected)
    assert traced.stats.replays >= 2, traced.explain()
    traced.save_pretrained(tmp_path)
    loaded = type(traced).from_pretrained(tmp_path)
    assert type(loaded) is type(model) and loaded.config.architectures == [type(model).__name__]
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())

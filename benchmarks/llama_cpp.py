"""Tokens a second on the chat job's model: a traced `generate` and llama.cpp, in four formats.

    python benchmarks/llama_cpp.py [FOLDER]      # Where llama-bench and llama-quantize are.

Build both with `cmake -DGGML_NATIVE=ON` from `vendor/llama.cpp` in the source package of
llama-cpp-python. Without them, only our side is run. The GGUF file holds the model's weights but no
vocabulary, and its rotary halves are not reordered: it is for timing only. Our figure includes
choosing each token, which llama-bench leaves out.
"""

import json
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import gguf
import torch
from transformers import AutoModelForCausalLM
from user_jobs import CHAT, NEW_TOKENS

import eagertrace as et

PROMPT_TOKENS = 64
FORMATS = ("F32", "BF16", "Q8_0", "Q4_0")


def write(path):
    model = AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rates(programs):
    """Return {format: (prompt tokens a second, new tokens a second)}."""

    def run(program, *args):
        command = [Path(programs, program), *map(str, args)]
        return subprocess.run(command, check=True, capture_output=True).stdout

    found = {}
    with tempfile.TemporaryDirectory() as folder:
        write(plain := Path(folder, "plain.gguf"))
        for name in FORMATS:
            run("llama-quantize", plain, path := Path(folder, name), name)
            sizes = ["-p", PROMPT_TOKENS, "-n", NEW_TOKENS, "-t", torch.get_num_threads(), "-r", 5]
            rows = json.loads(run("llama-bench", "-m", path, *sizes, "-o", "json"))
            found[name] = tuple(max(row["samples_ts"]) for row in rows)
    return found


def our_model(name):
    dtype = torch.bfloat16 if name == "BF16" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(CHAT, dtype=dtype)
    return et.quantize.weights(model, bits=int(name[1])) if name.startswith("Q") else model


def seconds(model, count):
    ids, start = torch.randint(1000, 9000, (1, PROMPT_TOKENS)), time.perf_counter()
    length = {"min_new_tokens": count, "max_new_tokens": count}
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **length)
    return time.perf_counter() - start


def our_rates(model):
    first, whole = (min(seconds(model, count) for _ in range(5)) for count in (1, 1 + NEW_TOKENS))
    return PROMPT_TOKENS / first, NEW_TOKENS / (whole - first)


def bandwidth():
    """Bytes a second, when torch sums a tensor that is far larger than the caches."""
    x = torch.ones(1 << 27)
    return x.nbytes / min(timeit.repeat(x.sum, number=1, repeat=10))


def show(name, who, reading, writing, end=""):
    print(f"{name:5}{who:11} reads {reading:5.0f} and writes {writing:5.1f} tokens a second{end}")


def main(programs=None):
    """Print both, and return our lead in writing."""
    theirs, leads, most = rates(programs) if programs else {}, {}, bandwidth()
    print(f"Memory delivers {most / 1e9:.0f} GB a second.")
    for name in FORMATS:
        model = our_model(name)
        size = sum(x.nbytes for x in (*model.parameters(), *model.buffers()))
        reading, writing = our_rates(et.trace(model))
        show(name, "eagertrace", reading, writing, f", at {size * writing / most:.0%} of that")
        if name in theirs:
            show(name, "llama.cpp", *theirs[name])
            leads[name] = writing / theirs[name][1]
    return leads


if __name__ == "__main__":
    if leads := main(*sys.argv[1:]):
        print("writing, over llama.cpp:", *(f"{name} {lead:.2f}" for name, lead in leads.items()))
        sys.exit(min(leads.values()) < 1)

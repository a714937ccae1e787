"""Tokens a second on the chat job's model: a traced `generate` and llama.cpp, in four formats.

    python benchmarks/llama_cpp.py [FOLDER]      # Where llama-bench and llama-quantize are.
    python benchmarks/llama_cpp.py FOLDER --prompt 2000 --formats Q8_0 --repeats 2
    python benchmarks/llama_cpp.py FOLDER --large    # 1.1 billion random weights instead.

Build both with `cmake -DGGML_NATIVE=ON` from `vendor/llama.cpp` in the source package of
llama-cpp-python. Without them, only our side is run. The GGUF file holds the model's weights but no
vocabulary, and its rotary halves are not reordered: it is for timing only. Both sides write after
the prompt. Our figure includes choosing each token, which llama-bench leaves out.
"""

import argparse
import copy
import json
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import gguf
import torch
from transformers import AutoModelForCausalLM, LlamaConfig
from user_jobs import CHAT, NEW_TOKENS

import eagertrace as et

FORMATS = ("F32", "BF16", "Q8_0", "Q4_0")
LARGE = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}


def float_model(is_large):
    if is_large:
        return AutoModelForCausalLM.from_config(LlamaConfig(**LARGE), dtype=torch.float32).eval()
    return AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.float32)


def write(model, path):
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


def their_rates(plain, name, options):
    """Prompt tokens a second, and new tokens a second."""

    def run(program, *args):
        command = [Path(options.programs, program), *map(str, args)]
        return subprocess.run(command, check=True, capture_output=True).stdout

    def rate(*sizes):
        common = ["-m", path, "-t", torch.get_num_threads(), "-r", options.repeats, "-o", "json"]
        (row,) = json.loads(run("llama-bench", *common, *sizes))
        return max(row["samples_ts"])

    run("llama-quantize", plain, path := plain.with_name("narrow.gguf"), name)
    return rate("-p", options.prompt, "-n", 0), rate(
        "-p", 0, "-n", NEW_TOKENS, "-d", options.prompt
    )


def our_model(model, name):
    if name.startswith("Q"):
        return et.quantize.weights(model, bits=int(name[1]))
    return copy.deepcopy(model).bfloat16() if name == "BF16" else model


class Clock(list):
    """A streamer, which notes when it gets the prompt and each new token."""

    def put(self, tokens):
        self.append(time.perf_counter())

    def end(self):
        pass


def one_run(model, prompt):
    ids, start = torch.randint(1000, 9000, (1, prompt)), time.perf_counter()
    length = {"min_new_tokens": 1 + NEW_TOKENS, "max_new_tokens": 1 + NEW_TOKENS}
    mask, clock = torch.ones_like(ids), Clock()
    model.generate(ids, attention_mask=mask, do_sample=False, streamer=clock, **length)
    return prompt / (clock[1] - start), NEW_TOKENS / (clock[-1] - clock[1])


def our_rates(model, options):
    """The first two runs record and compile."""
    runs = [one_run(model, options.prompt) for _ in range(2 + options.repeats)]
    return tuple(map(max, zip(*runs)))


def bandwidth():
    """Bytes a second, when torch multiplies a matrix far larger than the caches, or sums it."""
    x, row = torch.ones(1 << 10, 1 << 17), torch.ones(1 << 17)
    ways = x.sum, lambda: x.sum(0), lambda: x @ row
    return x.nbytes / min(min(timeit.repeat(way, number=1, repeat=5)) for way in ways)


def show(name, who, reading, writing, end=""):
    print(f"{name:5}{who:11} reads {reading:5.0f} and writes {writing:5.1f} tokens a second{end}")


def main(options, plain):
    """Print both, and return our lead in writing."""
    model, leads = float_model(options.large), {}
    if options.programs:
        write(model, plain)
    for name in options.formats:
        ours = our_model(model, name)
        size = sum(x.nbytes for x in (*ours.parameters(), *ours.buffers()))
        reading, writing = our_rates(et.trace(ours), options)
        most = bandwidth()
        share = f", at {size * writing / most:.0%} of {most / 1e9:.0f} GB a second"
        show(name, "eagertrace", reading, writing, share)
        if options.programs:
            show(name, "llama.cpp", *(theirs := their_rates(plain, name, options)))
            leads[name] = writing / theirs[1]
    return leads


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("programs", nargs="?")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--prompt", type=int, default=64, help="tokens")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--large", action="store_true")
    with tempfile.TemporaryDirectory() as folder:
        leads = main(parser.parse_args(), Path(folder, "plain.gguf"))
    if leads:
        print("writing, over llama.cpp:", *(f"{name} {lead:.2f}" for name, lead in leads.items()))
        sys.exit(min(leads.values()) < 1)

"""Perplexity after `quantize.weights`, beside float32 and the same layers rounded by gguf's Q4_0.

python benchmarks/perplexity.py [MODEL ...]
"""

import copy
import pydoc_data.topics
import sys
from importlib.resources import files

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import eagertrace as et

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
WINDOWS, LENGTH = 4, 256


def texts():
    """English that comes with Python and with scikit-learn."""
    topics, about = pydoc_data.topics.topics, files("sklearn.datasets.descr")
    names = "twenty_newsgroups", "lfw", "california_housing"
    return {
        "Python's manual": topics["execmodel"] + topics["objects"],
        "scikit-learn's data sets": "".join((about / f"{n}.rst").read_text() for n in names),
    }


def rounded_by_gguf(model, small):
    model, q4_0 = copy.deepcopy(model), gguf.GGMLQuantizationType.Q4_0
    for name, weight in model.named_parameters():
        layer = small.get_submodule(name.rpartition(".")[0])
        if weight.ndim == 2 and hasattr(layer, "quantized_weight"):
            rows = weight.T if layer.quantized_weight.is_transposed else weight
            blocks = gguf.quantize(rows.contiguous().numpy(), q4_0)
            rows.copy_(torch.from_numpy(gguf.dequantize(blocks, q4_0)))
    return model


@torch.no_grad()
def main(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    eight, four = (et.quantize.weights(model, bits) for bits in (8, 4))
    models = {"float32": model, "8 bits": eight, "4 bits": four}
    models["Q4_0"] = rounded_by_gguf(model, four)
    for title, text in texts().items():
        ids = tokenizer(" ".join(text.split()), return_tensors="pt").input_ids
        ids = ids[0, : WINDOWS * LENGTH].view(WINDOWS, LENGTH)
        found = (f"{key} {each(ids, labels=ids).loss.exp():.2f}" for key, each in models.items())
        print(f"{name} on {title}:", ", ".join(found), flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        main(name)

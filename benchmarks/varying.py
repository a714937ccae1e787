"""Time one general graph against a graph for just one size, and against eager.

    python varying.py [MODEL ...]

`general` and `fixed` are speed-ups over eager. `first` is what the first call at a size that the
general graph has not met takes beyond a later one.
"""

import statistics
import sys
import time

import torch
import transformers
from torch import nn

from eagertrace import trace

RUNS = 7


def pictures(*sizes):
    return [(torch.randn(batch, 3, height, width),) for batch, height, width in sizes]


def texts(*sizes):
    return [(torch.randint(1000, size),) for size in sizes]


def resnet18():
    shape = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    model = transformers.ResNetModel(transformers.ResNetConfig(**shape))
    return model, pictures((1, 200, 232), (1, 232, 180), (1, 97, 131), (1, 224, 224), (1, 300, 400))


def mobilenet():
    model = transformers.MobileNetV2Model(transformers.MobileNetV2Config(tf_padding=False))
    return model, pictures((1, 200, 232), (1, 232, 180), (1, 97, 131), (1, 224, 224), (1, 300, 400))


def minilm():
    shape = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    model = transformers.BertModel(transformers.BertConfig(**shape))
    return model, texts((2, 50), (3, 41), (2, 6), (3, 60), (8, 70))


def mlp():
    model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU())
    return model, [(torch.randn(rows, 32),) for rows in (20, 30, 4, 64, 1000)]


MODELS = {make.__name__: make for make in (resnet18, mobilenet, minilm, mlp)}


def seconds(function, args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


@torch.no_grad()
def race(name):
    model, (first, second, *others) = MODELS[name]()
    general = trace(model.eval(), strict=True)
    for args in first, second, first, second:
        general(*args)
    for args in others:
        fixed = trace(model, strict=True)
        for _ in range(3):
            fixed(*args)
        unmet = seconds(general, args)
        times = [[seconds(each, args) for each in (model, general, fixed)] for _ in range(RUNS)]
        eager, ours, alone = map(statistics.median, zip(*times))
        figures = f"general {eager / ours:5.2f}x   fixed {eager / alone:5.2f}x"
        extra = f"first {1e3 * (unmet - ours):+6.2f} ms"
        print(f"{name:10}{list(args[0].shape)!s:20}{figures}   {extra}", flush=True)
    print(f"{name:10}{general.stats}")


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        race(name)

"""Every layer of torch.nn replays, on the samples with which torch tests it."""

import copy
from contextlib import nullcontext

import pytest
import torch
from models.survey import IS_FULL, chosen, replays_and_matches
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_map_only

from eagertrace import TraceWarning

LAYERS = {each.name.removeprefix("nn."): each for each in module_db}
REPRESENTATIVE = """
    BatchNorm2d Bilinear ConvTranspose1d CrossEntropyLoss CTCLoss Embedding FractionalMaxPool2d GRU
    InstanceNorm1d LazyConv2d LocalResponseNorm LSTM MultiheadAttention TransformerEncoder
"""


def fresh(tensor):
    """Other values of the same range. Sizes and indices stay, for they have to be valid."""
    if not tensor.is_floating_point():
        return tensor.clone()
    scaled = tensor.detach().clone().mul_(1 - torch.rand(()) / 10 * (tensor.abs() != 1))
    return scaled.requires_grad_(tensor.requires_grad)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("name", chosen(LAYERS, REPRESENTATIVE))
def test_the_layer_replays(name, training, autocast):
    if name == "LSTM" and autocast and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("torch itself has no such kernel for this processor")
    info = LAYERS[name]
    samples = info.module_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=training, training=training
    )
    samples = [each for each in samples if each.forward_input is not None]
    for sample in samples[:: max(len(samples) // 3, 1)] if IS_FULL else samples[:1]:
        made, given = sample.constructor_input, sample.forward_input
        layer = info.module_cls(*made.args, **made.kwargs).float().train(training)
        if info.is_lazy:  # Its copy would draw other weights.
            layer(*copy.deepcopy(given.args), **given.kwargs)

        def make(given=given):
            return tree_map_only(torch.Tensor, fresh, (given.args, given.kwargs))

        # Such a batch norm divides by its count of batches, in Python.
        reads_count = training and "BatchNorm" in name and layer.momentum is None
        expected = pytest.raises(TraceWarning, match="differs on each call")
        with (
            torch.set_grad_enabled(training),
            torch.autocast("cpu", enabled=autocast),
            expected if reads_count else nullcontext(),
        ):
            replays_and_matches(layer, make, calls=6 if reads_count else 4)

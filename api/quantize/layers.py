"""The layers that `weights` leaves in a model. Each is still an instance of its old class."""

from __future__ import annotations

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from eagertrace import ops
from eagertrace.ops.weight_only import padded_columns, quantize_weight

_VOCABULARY = 8192  # Rows. A matrix with so many gets offsets.
_STEADY = 8  # A column whose mean is this many deviations from zero has that as its offset.


class QuantizedWeight(nn.Module):
    """A matrix in 8 or 4 bits. Layers that were tied share one.

    A vocabulary may have nearly constant columns, which meet huge activations. Rounding those would
    drown the logits in noise, so their means are kept apart, as a row of `offsets`.
    """

    codes: Tensor
    scales: Tensor
    offsets: Tensor | None
    like: Tensor  # It is empty, and only follows `.to(dtype)`.

    def __init__(self, weight: Tensor, bits: int, group_size: int, is_transposed: bool) -> None:
        """Groups run along the inputs of a layer, so a weight that is [in, out] is transposed."""
        super().__init__()
        matrix = weight.T if is_transposed else weight
        self.bits, self.columns, self.is_transposed = bits, matrix.shape[1], is_transposed
        offsets = _offsets(matrix) if len(matrix) >= _VOCABULARY and not is_transposed else None
        rest = matrix if offsets is None else matrix - offsets
        codes, scales = quantize_weight(rest, bits, group_size)
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales)
        self.register_buffer("offsets", offsets)
        self.register_buffer("like", weight.new_empty(0), persistent=False)

    def dequantize(self) -> Tensor:
        matrix = ops.dequantize_weight(self.codes, self.scales, self.columns, dtype=self.like.dtype)
        matrix = matrix if self.offsets is None else matrix + self.offsets
        return matrix.t() if self.is_transposed else matrix

    def look_up(self, ids: Tensor) -> Tensor:
        table = self.codes, self.scales, self.columns
        rows = ops.weight_only_embedding(ids, *table, dtype=self.like.dtype)
        return rows if self.offsets is None else rows + self.offsets[0]

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        product = ops.weight_only_linear(x, self.codes, self.scales, self.columns, bias)
        return product if self.offsets is None else product + F.linear(x, self.offsets)

    def extra_repr(self) -> str:
        return f"bits={self.bits}, group_size={padded_columns(self.codes) // self.scales.shape[1]}"


def _offsets(matrix: Tensor) -> Tensor:
    mean = matrix.mean(0, keepdim=True)
    return mean.where(mean.abs() > _STEADY * matrix.std(0), 0)


class QuantizedLayer(nn.Module):
    quantized_weight: QuantizedWeight
    float_class: type

    @property
    def weight(self) -> Tensor:
        """A fresh float copy, for code that uses the weight itself."""
        return self.quantized_weight.dequantize()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle could not find a class that is made at run time."""
        return _blank_layer, (self.float_class,), self.__getstate__()


class _Linear(QuantizedLayer, nn.Linear):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        return self.quantized_weight.multiply(input, self.bias)


class _Embedding(QuantizedLayer, nn.Embedding):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        return self.quantized_weight.look_up(input)


@functools.cache
def quantized_class(cls: type) -> type[QuantizedLayer]:
    """A subclass's own `forward` stays, and its `super().forward` is the quantized one."""
    bases: tuple[type, ...] = (QuantizedLayer, cls)
    for plain, quantized in ((nn.Linear, _Linear), (nn.Embedding, _Embedding)):
        if issubclass(cls, plain):
            bases = (quantized,) if cls is plain else (cls, quantized)
    return type(f"Quantized{cls.__name__}", bases, {"float_class": cls})


def _blank_layer(cls: type) -> QuantizedLayer:
    return object.__new__(quantized_class(cls))

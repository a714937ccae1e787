"""The layers that `weights` leaves in a model. Each is still an instance of its old class."""

from __future__ import annotations

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from eagertrace import ops
from eagertrace.ops.weight_only import padded_columns, quantize_weight

_VOCABULARY = 8192  # Rows. A matrix with so many has its columns evened out.
_STEADY = 8  # A column whose mean is this many deviations from zero has that as its offset.
_LEAST_FACTOR = 2.0**-8


class QuantizedWeight(nn.Module):
    """A matrix in 8 or 4 bits. Layers that were tied share one.

    A vocabulary may have columns that hardly vary, and that meet huge activations. Rounding them
    like their neighbours would drown the logits in noise. So its matrix is what the codes stand
    for, times a row of `factors`, plus a row of `offsets`.
    """

    codes: Tensor
    scales: Tensor
    factors: Tensor | None
    offsets: Tensor
    like: Tensor  # It is empty, and only follows `.to(dtype)`.

    def __init__(self, weight: Tensor, bits: int, group_size: int, is_transposed: bool) -> None:
        """Groups run along the inputs of a layer, so a weight that is [in, out] is transposed."""
        super().__init__()
        matrix, factors, offsets = weight.T if is_transposed else weight, None, None
        self.bits, self.columns, self.is_transposed = bits, matrix.shape[1], is_transposed
        if len(matrix) >= _VOCABULARY and not is_transposed:
            factors, offsets = _factors_and_offsets(matrix)
            matrix = (matrix - offsets).div_(factors)
        codes, scales = quantize_weight(matrix, bits, group_size)
        for name, x in dict(codes=codes, scales=scales, factors=factors, offsets=offsets).items():
            self.register_buffer(name, x)
        self.register_buffer("like", weight.new_empty(0), persistent=False)

    def dequantize(self) -> Tensor:
        matrix = ops.dequantize_weight(self.codes, self.scales, self.columns, dtype=self.like.dtype)
        matrix = matrix if self.factors is None else matrix * self.factors + self.offsets
        return matrix.t() if self.is_transposed else matrix

    def look_up(self, ids: Tensor) -> Tensor:
        table = self.codes, self.scales, self.columns
        rows = ops.weight_only_embedding(ids, *table, dtype=self.like.dtype)
        return rows if self.factors is None else rows * self.factors[0] + self.offsets[0]

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        rest = self.codes, self.scales, self.columns, bias
        if self.factors is None:
            return ops.weight_only_linear(x, *rest)
        return ops.weight_only_linear(x * self.factors, *rest) + F.linear(x, self.offsets)

    def extra_repr(self) -> str:
        return f"bits={self.bits}, group_size={padded_columns(self.codes) // self.scales.shape[1]}"


def _factors_and_offsets(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Only quiet columns are amplified, by powers of two, which round nothing."""
    mean, deviation = matrix.mean(0, keepdim=True), matrix.std(0, keepdim=True).float()
    offsets = mean.where(mean.abs() > _STEADY * deviation, 0)
    sizes = deviation.hypot((mean - offsets).float())
    shares = (sizes / sizes.median()).nan_to_num(1).clamp(_LEAST_FACTOR, 1)
    return shares.log2().ceil().exp2().to(matrix.dtype), offsets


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

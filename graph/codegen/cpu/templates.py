"""Importing this registers the templates: gemms, convolutions, pooling and attention."""

from eagertrace.graph.codegen.cpu import (
    attention,
    convolution,
    convolution_gradients,
    matmul,
    pooling,
    quantized,
    resizing,
    weight_only,
)

__all__ = [
    "attention",
    "convolution",
    "convolution_gradients",
    "matmul",
    "pooling",
    "quantized",
    "resizing",
    "weight_only",
]

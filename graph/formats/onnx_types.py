"""The dtype in which an ONNX operator runs: one that its schema allows and that runtimes have.

An operand of another dtype is widened, which loses nothing. If none is wide enough, it is refused.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from onnx import TensorProto, defs

from eagertrace.ops.onnx import OPSET

DTYPES: dict[Any, int] = {
    torch.bool: TensorProto.BOOL,
    torch.uint8: TensorProto.UINT8,
    torch.int8: TensorProto.INT8,
    torch.int16: TensorProto.INT16,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.float32: TensorProto.FLOAT,
    torch.float64: TensorProto.DOUBLE,
}
TORCH_DTYPES = {number: dtype for dtype, number in DTYPES.items()}
HALVES = (torch.float16, torch.bfloat16)

# What ONNX Runtime's kernels for the CPU take: `_USUAL`, unless the operator is listed below.
# Halves are left out on purpose wherever torch computes them in float32.
_USUAL = {torch.int32, torch.int64, torch.float32, torch.float64}
_KERNELS = {
    operator: dtypes
    for operators, dtypes in {
        """Cast Compress Concat DequantizeLinear Gather GatherElements GatherND Identity IsInf IsNaN
        QuantizeLinear Reshape Shape Slice Split Squeeze Transpose Unsqueeze BitwiseAnd BitwiseNot
        BitwiseOr BitwiseXor And Not Or Xor""": set(DTYPES),
        "Expand": set(DTYPES) - {torch.bfloat16},
        "Equal NonZero": _USUAL | {torch.bool},
        "Clip Pad": _USUAL | {torch.uint8, torch.int8},
        "MaxPool": {torch.uint8, torch.int8, torch.float32, torch.float64},
        "Gemm": {torch.float16, torch.float32, torch.float64},
        "MatMul": _USUAL | {torch.float16},
        "Conv ConvTranspose": {torch.float16, torch.float32},
        "Relu": _USUAL - {torch.int64},
        """Acos Acosh Asin Asinh Atan Atanh AveragePool Celu Col2Im Cosh Det Elu Erf Gelu GRU
        GridSample HardSigmoid HardSwish InstanceNormalization LeakyRelu LRN LSTM Mish PRelu Resize
        Selu Sinh Softplus Softsign Tan ThresholdedRelu""": {torch.float32},
    }.items()
    for operator in operators.split()
}


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype that torch computes in."""
    return torch.float32 if dtype in HALVES else dtype


@functools.cache
def schema_of(operator: str) -> defs.OpSchema:
    if not defs.has(operator, OPSET):
        raise NotImplementedError(f"opset {OPSET} has no operator {operator!r}")
    return defs.get_schema(operator, OPSET)


@functools.cache
def running_dtype(operator: str, type_name: str, given: torch.dtype) -> torch.dtype:
    """For the inputs that the operator's schema gives this type, such as "T"."""
    constraints = {c.type_param_str: c for c in schema_of(operator).type_constraints}
    names = constraints[type_name].allowed_type_strs if type_name in constraints else [type_name]
    allowed = {dtype for dtype in DTYPES if _type_text(dtype) in names}
    if len(allowed) > 1:
        allowed &= _KERNELS.get(operator, _USUAL)
    for dtype in given, *_wider_than(given):
        if dtype in allowed:
            return dtype
    raise NotImplementedError(f"{operator} does not run in {given}")


def _wider_than(dtype: torch.dtype) -> list[torch.dtype]:
    if dtype.is_floating_point:
        return [widened(dtype)]
    return [torch.int64] if dtype is torch.int64 else [torch.int32, torch.int64]


def _type_text(dtype: torch.dtype) -> str:
    return f"tensor({TensorProto.DataType.Name(DTYPES[dtype]).lower()})"

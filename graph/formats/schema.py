"""The vocabulary and the limits of a graph file, which docs/format.md describes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from eagertrace.graph.formats.files import FormatError
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.types import SIZE
from eagertrace.ops.custom import is_built_in
from eagertrace.ops.private import torch_ops
from eagertrace.ops.registry import POINTWISE, Op, leaves

KEY = "eagertrace"  # Of the graph, in the file's metadata.
VERSION = 1
MAX_HEADER_BYTES = 32 << 20
MAX_ITEMS = 3_000_000  # Commas and opening brackets, which bound what parsing allocates.
MAX_NODES = 100_000
MAX_VALUES = 500_000
MAX_NAME = 256  # Of a node. Each of its results repeats it.
MAX_PATH = 1024  # Of a module. Each module around it repeats a part.
MAX_RANK = 64
MAX_NESTING = 64

_DTYPES = """
    bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64
    float8_e4m3fn float8_e5m2 complex64 complex128
"""
_MEMORY_FORMATS = "contiguous_format preserve_format channels_last channels_last_3d"
NAMED: dict[str, dict[str, Any]] = {
    "dtype": {name: getattr(torch, name) for name in _DTYPES.split()},
    "memory_format": {name: getattr(torch, name) for name in _MEMORY_FORMATS.split()},
    "layout": {"strided": torch.strided},
    "float": {"inf": math.inf, "-inf": -math.inf, "nan": math.nan},
}
_REQUIRED: Any = object()


def torch_name(item: Any) -> str:
    return str(item).removeprefix("torch.")


def encode(item: Any, number_of: Callable[[Value], int]) -> Any:
    """An argument as JSON."""
    if item is None or type(item) in (bool, str):
        return item
    if isinstance(item, Value):
        return {"value": number_of(item)}
    if isinstance(item, list | tuple):
        return [encode(each, number_of) for each in item]
    if isinstance(item, int) and -(2**63) <= item < 2**64:
        return int(item)
    if isinstance(item, float):
        return float(item) if math.isfinite(item) else {"float": str(float(item))}
    if isinstance(item, complex):
        return {"complex": encode([item.real, item.imag], number_of)}
    if isinstance(item, torch.device):
        return {"device": item.type}
    kind = type(item).__name__
    if kind in NAMED and torch_name(item) in NAMED[kind]:
        return {kind: torch_name(item)}
    raise FormatError(f"a file has no form for the {kind} {shown(item)}.")


def decode(data: Any, values: Sequence[Value], device: torch.device, depth: int = 0) -> Any:
    if type(data) is list and depth < MAX_NESTING:
        return [decode(each, values, device, depth + 1) for each in data]
    if data is None or type(data) in (bool, str, float):
        return data
    if type(data) is int and -(2**63) <= data < 2**64:
        return data
    match [*data.items()] if type(data) is dict else None:
        case [("value", number)] if depth <= 1:
            return item_at(values, number)
        case [("device", str())]:
            return device
        case [("complex", [real, imaginary])]:
            parts = [decode(part, (), device, MAX_NESTING) for part in (real, imaginary)]
            if all(type(part) is float for part in parts):
                return complex(*parts)
        case [(kind, str(name))] if name in NAMED.get(kind, ()):
            return NAMED[kind][name]
    raise FormatError(f"{shown(data)} is not a valid argument")


def item_at(items: Sequence[Any], number: Any) -> Any:
    if type(number) is not int or not 0 <= number < len(items):
        raise FormatError(f"it refers to the value {shown(number)}, which is not defined there")
    return items[number]


def field(record: Any, key: str, kind: type, default: Any = _REQUIRED) -> Any:
    """An entry of a JSON object, which must be of exactly that kind."""
    if type(record) is not dict:
        raise FormatError(f"{shown(record)} stands where an object with {key!r} should")
    if key not in record and default is not _REQUIRED:
        return default
    if type(record.get(key)) is not kind:
        found = shown(record[key]) if key in record else "missing"
        raise FormatError(f"{key!r} should be of type {kind.__name__}, but is {found}")
    return record[key]


def integers(record: Any, key: str, default: Any = _REQUIRED) -> Any:
    found = field(record, key, list, default)
    is_good = found is default or all(type(each) is int and 0 <= each < 2**63 for each in found)
    if not is_good or len(found or ()) > MAX_RANK:
        raise FormatError(f"{key!r} should be a short list of sizes, but is {shown(found)}")
    return found


def shown(data: Any) -> str:
    """Something from a file, short and on one line."""
    return f"{data!r:.60}" if type(data) not in (list, dict) else f"a {type(data).__name__}"


def is_header_too_large(text: str) -> bool:
    return len(text) > MAX_HEADER_BYTES or sum(map(text.count, ",[{")) > MAX_ITEMS


def check_path(path: str) -> str:
    if len(path) > MAX_PATH or path.count(".") >= MAX_NESTING:
        raise FormatError(f"the module path {shown(path)} is longer than the limit")
    return path


def misplaced_operand(node: Node) -> str | None:
    """A parameter that decides a shape or a place, and is given a value that can change.

    Torch takes a tensor for a number. A shape could then differ from the one that was recorded.
    """
    op = node.op
    if op.results == 0 or op.kind is POINTWISE or (op.whole and not is_built_in(op)):
        return None
    for name, argument in node.args.items():
        given = [leaf for leaf in leaves({name: argument}) if type(leaf) is Value]
        has_tensor = any(value.type is not SIZE and not value.is_number for value in given)
        if has_tensor and not _takes_tensors(op, name):
            return name
    return None


def _takes_tensors(op: Op, name: str) -> bool:
    if op.overload is None:
        annotation = str(op.signature.parameters[name].annotation)
    else:
        arguments = torch_ops.schema_of(op.overload).arguments
        annotation = str(arguments[list(op.defaults).index(name)].type)
    return "Tensor" in annotation or "Operand" in annotation

"""Writing an ONNX file. onnx_lowering.py makes its nodes, and each op says what it becomes."""

from __future__ import annotations

import contextlib
import importlib.metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

try:
    import onnx
except ImportError as error:
    raise ImportError("to_onnx needs the onnx package: pip install onnx") from error

from eagertrace.graph.formats.files import (
    FilePath,
    FormatError,
    named_results,
    replacing,
    standing_alone,
)
from eagertrace.graph.formats.onnx_lowering import Lowering, exported_type
from eagertrace.graph.formats.onnx_types import DTYPES
from eagertrace.graph.formats.onnx_wire import Wire
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Value
from eagertrace.graph.ir.printer import printable
from eagertrace.graph.passes.dead_code import remove_dead_code
from eagertrace.ops.onnx import OPSET

IR_VERSION = 10
MAX_INLINE_BYTES = 1800 << 20  # A protobuf message holds 2 GiB.
SMALL_BYTES = 1024  # Such tensors stay in the model, since shape inference reads them.


def export(source: Graph, path: FilePath, keep_checks: bool) -> None:
    try:
        graph = standing_alone(source)
        graph.outputs = graph.results
        remove_dead_code(graph)
        model, tensors = _model(graph, keep_checks)
    except FormatError as error:
        raise FormatError(f"{source.name} cannot be exported to ONNX: {error}") from None
    with contextlib.ExitStack() as stack:
        draft = stack.enter_context(replacing(path))
        data, beside = None, Path(f"{Path(path).resolve()}.data")
        if sum(tensor.nbytes for _, tensor in tensors) > MAX_INLINE_BYTES:
            data = stack.enter_context(stack.enter_context(replacing(beside)).open("wb"))
        for wire, tensor in tensors:
            proto = model.graph.initializer.add(name=wire.name, dims=wire.shape)
            proto.data_type = DTYPES[wire.dtype]
            content = _bytes_of(tensor)
            if data is None or len(content) <= SMALL_BYTES:
                proto.raw_data = content
                continue
            proto.data_location = onnx.TensorProto.EXTERNAL
            where = {"location": beside.name, "offset": data.tell(), "length": data.write(content)}
            for key, entry in where.items():
                proto.external_data.add(key=key, value=str(entry))
        draft.write_bytes(model.SerializeToString())


def _model(graph: Graph, keep_checks: bool) -> tuple[Any, list[tuple[Wire, Tensor]]]:
    """A model without its constants, and those."""
    lowering = Lowering(graph, keep_checks)
    builder = lowering.builder
    inputs = [_described(value, wire.name) for value, wire in lowering.inputs.items()]
    results = {builder.fresh(name): graph.outputs[at] for name, at in named_results(graph)}
    for node in graph:
        lowering.add(node)
    if not results:
        raise FormatError("it returns no tensor.")
    for name, value in results.items():
        wire = lowering.result(value)
        builder.nodes.append(onnx.helper.make_node("Identity", [wire.name], [name]))
    outputs = [_described(value, name) for name, value in results.items()]
    nodes, constants = builder.needed(list(results))
    model = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, printable(graph.name) or "graph", inputs, outputs),
        ir_version=IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        producer_name="eagertrace",
        producer_version=importlib.metadata.version("eagertrace"),
    )
    return model, [(wire, builder.tensors[wire.name]) for wire in constants]


def _described(value: Value, name: str) -> Any:
    dtype, _ = exported_type(value)
    sizes = [printable(size) if isinstance(size, str) else size for size in value.type.sizes]
    return onnx.helper.make_tensor_value_info(name, DTYPES[dtype], sizes)


def _bytes_of(tensor: Tensor) -> bytes:
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return dense.view(-1).view(torch.uint8).numpy().tobytes()

"""Opening a graph file, which may be a stranger's.

No op is run here, no module imported, and no text becomes code. The types in a file serve to print,
draw and export its graph. Native code gets only those that a recording has seen.
"""

from __future__ import annotations

import json
import os
import re
import stat
from typing import Any, cast

import torch
from torch import nn

from eagertrace.eager.names import named
from eagertrace.graph.formats import schema, tensors
from eagertrace.graph.formats.files import FilePath, FormatError
from eagertrace.graph.formats.schema import field, item_at, shown
from eagertrace.graph.ir.graph import AnyGraph, Graph, ModuleCalls
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.printer import printable
from eagertrace.graph.ir.signature import PLAIN, Nest, Opaque, Signature, Slot
from eagertrace.graph.ir.types import NUMBER, SIZE, TensorType
from eagertrace.graph.ir.verifier import verify
from eagertrace.graph.passes.pipeline import PASSES
from eagertrace.graph.weights.snapshots import own
from eagertrace.ops import allowlist
from eagertrace.ops.custom import is_built_in
from eagertrace.ops.private import torch_ops
from eagertrace.ops.private.system import is_out_of_memory
from eagertrace.ops.registry import VIEW, Op, leaves

# What is often found under a model's name, by its first bytes.
_FOREIGN = {
    (b"PK\x03\x04", b"\x80"): "a zip archive or a pickle, as torch.save writes",
    (b"\x1f\x8b",): "compressed with gzip",
    (b"version h",): "a Git LFS pointer, whose file has not been pulled",
    (b"<!", b"<html"): "a web page",
}


def read_graph(graph: AnyGraph, path: FilePath, device: torch.device | str | None) -> AnyGraph:
    """Fill an empty graph from a file. What is returned may be its optimised copy."""
    import safetensors

    path = os.fspath(path)
    target = torch.empty(0, device="cpu" if device is None else device).device
    try:
        _check_container(path)
        with safetensors.safe_open(path, "pt") as file, torch.inference_mode(False):
            document = _parse((file.metadata() or {}).get(schema.KEY))
            reader = tensors.Reader(set(file.keys()), file.get_tensor, target)
            return cast(AnyGraph, _GraphReader(graph, document, reader, target).finish())
    except FormatError as error:
        cause = str(error)
    except (safetensors.SafetensorError, RuntimeError, MemoryError, OSError) as error:
        detail = str(error).partition("\n")[0][:200]
        if isinstance(error, MemoryError) or is_out_of_memory(error):
            size = f"{os.path.getsize(path):,} bytes"
            raise MemoryError(f"{path} does not fit in memory: it has {size} ({detail}).") from None
        if isinstance(error, OSError):
            raise
        cause = f"it is truncated or damaged ({detail})"
    raise FormatError(f"{path} cannot be loaded: {printable(cause)}.")


def _check_container(path: FilePath) -> None:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise FormatError("it is not a regular file")
    with open(path, "rb") as file:
        start = file.read(9)
    length = int.from_bytes(start[:8], "little")
    if len(start) < 9:
        raise FormatError("it is empty or truncated")
    if start[8:] != b"{" or length >= 1 << 48:
        hint = next((f", but {what}" for x, what in _FOREIGN.items() if start.startswith(x)), "")
        raise FormatError(f"it is not a safetensors file{hint}")
    if length > schema.MAX_HEADER_BYTES:
        raise FormatError(
            f"its header is larger than the limit of {schema.MAX_HEADER_BYTES:,} bytes"
        )
    if 8 + length > status.st_size:
        raise FormatError("it is truncated")


def _parse(text: str | None) -> Any:
    if text is None:
        raise FormatError("it is a safetensors file with no graph in it")
    if schema.is_header_too_large(text):
        raise FormatError(f"its graph is larger than the limit of {schema.MAX_ITEMS:,} items")
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"its graph is not valid JSON ({error})") from None
    version = field(document, "version", int)
    if not 1 <= version <= schema.VERSION:
        raise FormatError(
            f"it has format version {shown(version)}, and this release reads up to version "
            f"{schema.VERSION}. A newer eagertrace may open it"
        )
    return document


class _GraphReader:
    def __init__(
        self, graph: Graph, document: Any, reader: tensors.Reader, device: torch.device
    ) -> None:
        self.document, self.reader, self.device = document, reader, device
        self.graph = graph
        graph.name = field(document, "name", str)
        self.graph.is_open = field(document, "recorded", bool)
        self.values: list[Value] = []
        self._constants: dict[str, Value] = {}  # The first for each stored tensor or window.
        self._ops: dict[str, Op] = {}

    def finish(self) -> Graph:
        document, graph = self.document, self.graph
        for key, add in (
            ("inputs", self._input),
            ("constants", self._constant),
            ("nodes", self._node),
        ):
            records = field(document, key, list)
            if len(records) > schema.MAX_NODES:
                raise FormatError(f"it has more {key} than the limit of {schema.MAX_NODES:,}")
            for record in records:
                name = field(record, "name", str)
                if not name or name in graph.named:
                    raise FormatError(f"the name {shown(name)} is empty or given twice")
                try:
                    add(name, record)
                except FormatError as error:
                    raise FormatError(f"at {shown(name)}, {error}") from None
        graph.outputs = [item_at(self.values, n) for n in field(document, "outputs", list)]
        for path, record in field(document, "modules", dict, {}).items():
            graph.modules[schema.check_path(path)] = _module_calls(record)
        verify(graph)
        if "arguments" not in document:
            return graph
        arguments = field(document, "arguments", dict)
        graph.interface.signature = signature = Signature(
            [value.name for value in graph.inputs],
            {name: self._tree(tree, "input") for name, tree in arguments.items()},
            self._tree(document.get("result"), "output"),
        )
        graph.interface.call, graph.interface.feed = signature.call, signature.feed
        if not field(document, "optimized", bool):
            return graph
        optimized = graph.copy()
        optimized.lineage.origin = optimized.lineage.unoptimized = graph
        optimized.lineage.passes = PASSES
        return optimized

    def _type(self, record: Any) -> TensorType:
        name, sizes = field(record, "dtype", str, None), field(record, "shape", list, None)
        dtype = schema.NAMED["dtype"].get(name)
        if name is not None and dtype is None:
            raise FormatError(f"the dtype {shown(name)} is unknown")
        device = self.device if self.graph.is_open and dtype else None
        if sizes is None:
            return TensorType(dtype, device=device)
        fixed = [size for size in sizes if size is not None and type(size) is not str]
        schema.integers({"shape": fixed}, "shape")
        if len(sizes) > schema.MAX_RANK:
            raise FormatError(f"a shape has more than {schema.MAX_RANK} dimensions")
        return TensorType.named(dtype, sizes, device)

    def _input(self, name: str, record: Any) -> None:
        if "number" in record:
            value = self.graph.add_input(NUMBER, name)
            value.default = schema.decode(record["number"], (), self.device)
            if value.default is not None and type(value.default) not in (int, float):
                raise FormatError("'number' is not a number")
        else:
            known = self._type(record)
            shape: Any = known.shape
            if self.graph.is_open and (known.dtype is None or shape is None):
                raise FormatError("an input of a recorded graph lacks its dtype or shape")
            if self.graph.is_open and None not in shape:
                strides = tensors.strides_of(shape, record)
                known = TensorType(known.dtype, shape, strides, self.device)
            value = self.graph.add_input(known, name)
            if "default" in record:
                value.default = self.reader(record["default"])
        self.values.append(value)

    def _constant(self, name: str, record: Any) -> None:
        tensor = self.reader(record)
        trainable = field(record, "trainable", bool, False)
        if trainable and not (tensor.is_floating_point() or tensor.is_complex()):
            raise FormatError(f"a tensor of {tensor.dtype} cannot be trainable")
        key = f"{record['tensor']!r} {tensor.shape} {tensor.stride()} {tensor.storage_offset()}"
        first = self._constants.get(key)
        data: Any = (
            first.data if first is not None else named(nn.Parameter(tensor, trainable), name)
        )
        own(data)
        # State that the first run sets is empty until then.
        known = TensorType.of(data) if data.numel() or self.graph.is_open else TensorType()
        value = self.graph.add_constant(data, known, name)
        value.requires_grad, value.base = data.requires_grad, first
        self._constants.setdefault(key, value)
        self.values.append(value)

    def _op(self, name: str) -> Op:
        op = self._ops.get(name) or allowlist.find(name)
        if op is None and name.startswith("aten."):
            raise FormatError(f"{shown(name)} is not among the ops that a file may name")
        if op is None and name.startswith(allowlist.USER):
            raise FormatError(
                f"the op {shown(name.removeprefix(allowlist.USER))} is not defined. Import the "
                "module that defines it with ops.define before loading"
            )
        if op is None:
            raise FormatError(
                f"the op {shown(name)} is not defined. A newer eagertrace may have it"
            )
        return self._ops.setdefault(name, op)

    def _node(self, name: str, record: Any) -> None:
        op, given = self._op(field(record, "op", str)), field(record, "args", dict)
        args = op.defaults | {
            k: schema.decode(x, self.values, self.device) for k, x in given.items()
        }
        if len(args) > len(op.defaults) or any(x is op.signature.empty for x in args.values()):
            raise FormatError(f"{op.name} takes the arguments {', '.join(op.defaults)}")
        if isinstance(args.get("device"), str):
            args["device"] = self.device
        writes = op.writes if isinstance(op.writes, tuple) else op.writes(args)
        written = leaves({parameter: args[parameter] for parameter in writes})
        if any(x is not None and type(x) is not Value for x in written):
            raise FormatError(f"{op.name} is told to write to something that is not a tensor")
        unpacks = "results" in record
        results = field(record, "results", list, [record["result"]] if "result" in record else [])
        if len(self.values) + len(results) > schema.MAX_VALUES or len(name) > schema.MAX_NAME:
            raise FormatError("the name is longer, or the values are more, than the limit")
        types = [SIZE if op.on_sizes else self._type(result) for result in results]
        is_declared = op.overload is None and is_built_in(op)
        if (
            is_declared
            and types
            and (unpacks != op.unpacks or op.results not in (None, len(types)))
        ):
            raise FormatError(f"{op.name} does not have {len(types)} results")
        node = self.graph.add(op, args, types, name=name)
        if (parameter := schema.misplaced_operand(node)) is not None:
            raise FormatError(f"{op.name} is given a tensor for {parameter}")
        node.unpacks, node.grad_enabled = unpacks, field(record, "grad", bool, None)
        node.module = schema.check_path(field(record, "module", str, ""))
        node.source = _source(record)
        for value, shared in zip(node.outputs, _shared(node)):
            value.base = shared.root
        self.values += node.outputs

    def _tree(self, data: Any, slot: str, depth: int = 0) -> Any:
        if type(data) is dict and slot in data:
            item_at(self.graph.inputs if slot == "input" else self.graph.outputs, data[slot])
            return Slot(data[slot])
        if type(data) is dict and "any" in data and slot == "input":
            return Opaque("", None if data["any"] is None else field(data, "any", str))
        if type(data) is not dict or "kind" not in data:
            return self._plain(data)
        kind = field(data, "kind", str)
        if kind not in ("tuple", "list", "dict", "object") or depth > schema.MAX_NESTING:
            raise FormatError("its arguments or result are nested in an unknown way, or too deeply")
        nest = Nest(kind, {}, name=field(data, "class", str, ""))
        for pair in field(data, "items", list, []):
            if type(pair) is not list or len(pair) != 2:
                raise FormatError(f"an item is {shown(pair)}, and not a key with its value")
            nest.items[self._plain(pair[0])] = self._tree(pair[1], slot, depth + 1)
        for name, part in field(data, "fields", dict, {}).items():
            nest.fields[name] = self._tree(part, slot, depth + 1)
        return nest

    def _plain(self, data: Any) -> Any:
        value = schema.decode(data, (), self.device)
        if type(value) not in PLAIN:
            raise FormatError(f"{shown(data)} is not a plain value")
        return value


def _shared(node: Node) -> list[Value]:
    """For each result, the value whose memory it may share, as the op's own facts say."""
    op = node.op
    if op.views is not None:
        found = [leaf for leaf in leaves({"": node.args[op.views]}) if type(leaf) is Value]
        return found if op.unpacks else found[:1]
    returns = torch_ops.schema_of(op.overload).returns if op.overload else ()
    if op.kind is VIEW or any(result.alias_info is not None for result in returns):
        return node.inputs[:1] * len(node.outputs)
    return []


def _source(record: Any) -> tuple[str, int] | None:
    match field(record, "source", list, None):
        case None:
            return None
        case [str(file), int(line)] if 0 <= line < 2**31:
            # Whatever shows source lines must not be led to a file of this machine.
            return "<saved>/" + re.sub(r"[/\\\0]", "_", file[:255]), line
    raise FormatError("'source' is not a file name and a line")


def _module_calls(record: Any) -> ModuleCalls:
    results = field(record, "results", list)
    if not all(map(_are_names, results)):
        raise FormatError("the results of a module are not lists of names")
    return ModuleCalls(field(record, "class", str), results)


def _are_names(names: Any) -> bool:
    return type(names) is list and all(type(name) is str for name in names)

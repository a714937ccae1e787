"""Writing a graph file."""

from __future__ import annotations

import json
from typing import Any

from torch import Tensor

from eagertrace.graph.formats import schema, tensors
from eagertrace.graph.formats.files import FilePath, FormatError, place, replacing, standing_alone
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.inference import on_meta
from eagertrace.graph.ir.nodes import Node, Value, tensor_of
from eagertrace.graph.ir.printer import file_name
from eagertrace.graph.ir.signature import PLAIN, Nest, Opaque, Slot
from eagertrace.graph.ir.types import TensorType
from eagertrace.ops import allowlist
from eagertrace.ops.registry import REGISTRY, map_leaves


def save(source: Graph, path: FilePath) -> None:
    import safetensors.torch

    try:
        writer = _FileWriter(standing_alone(source), is_optimized=source.lineage.origin is not None)
        document, stored = writer.document()
    except FormatError as error:
        raise FormatError(f"{source.name} cannot be saved: {error}") from None
    text = json.dumps(document, separators=(",", ":"), allow_nan=False)
    # The header holds the text as a string, and an entry for each tensor.
    header = json.dumps(text) + "".join(json.dumps(key) + " " * 200 for key in stored)
    if schema.is_header_too_large(header):
        raise FormatError(f"{source.name} cannot be saved: it is larger than a file may hold.")
    with replacing(path) as draft:
        try:
            safetensors.torch.save_file(stored, draft, {schema.KEY: text})
        except safetensors.SafetensorError as error:
            raise OSError(f"{path} could not be written: {error}") from None


class _FileWriter:
    def __init__(self, graph: Graph, is_optimized: bool) -> None:
        self.graph, self.is_optimized = graph, is_optimized
        results = (value for node in graph for value in node.outputs)
        self.numbers = {v: n for n, v in enumerate([*graph.inputs, *graph.constants, *results])}

    def document(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        graph = self.graph
        counts = len(graph.inputs), len(graph.constants), len(graph.nodes)
        if max(counts) > schema.MAX_NODES or len(self.numbers) > schema.MAX_VALUES:
            raise FormatError("it has more nodes than a file may hold.")
        held = {value: tensor_of(value) for value in graph.constants}
        held |= {v: v.default for v in graph.inputs if isinstance(v.default, Tensor)}
        stored, records = tensors.store([(value.name, tensor) for value, tensor in held.items()])
        record_of = {value: records[id(tensor)] for value, tensor in held.items()}
        document = {
            "version": schema.VERSION,
            "name": graph.name,
            "recorded": graph.is_recorded or graph.is_open,
            "optimized": self.is_optimized,
            "inputs": [self._input(value, record_of.get(value)) for value in graph.inputs],
            "constants": [
                {"name": value.name, **record_of[value]} | self._trainable(held[value])
                for value in graph.constants
            ],
            "nodes": [self._node(node) for node in graph],
            "outputs": [self.numbers[value] for value in graph.outputs],
            "modules": {
                schema.check_path(path): {"class": calls.kind, "results": calls.results}
                for path, calls in graph.modules.items()
            },
        }
        if graph.interface.signature is not None:
            arguments = graph.interface.signature.arguments.items()
            document["arguments"] = {name: self._tree(tree, True) for name, tree in arguments}
            document["result"] = self._tree(graph.interface.signature.result, False)
        return document, stored

    def _trainable(self, tensor: Tensor) -> dict[str, bool]:
        return {"trainable": True} if tensor.requires_grad and not self.is_optimized else {}

    def _input(self, value: Value, default: Any) -> dict[str, Any]:
        if value.is_number:
            return {"name": value.name, "number": self._literal(value.default)}
        record = {"name": value.name, **_type(value.type)}
        if value.type.strides is not None:
            record |= tensors.order_of(value.shape, value.type.strides)
        return record if default is None else record | {"default": default}

    def _node(self, node: Node) -> dict[str, Any]:
        op = node.op
        saved_as = allowlist.name_in_file(op)
        name = saved_as.removeprefix(allowlist.USER)
        if allowlist.find(saved_as) is not op:
            raise FormatError(f"{name} ({place(node)}) {_why_not(node)}")
        if len(node.name) > schema.MAX_NAME:
            raise FormatError(f"the name of {name} ({place(node)}) is too long.")
        if not _meets_condition(node) or schema.misplaced_operand(node):
            raise FormatError(f"{name} ({place(node)}) is not safe to load with its arguments.")
        try:
            args = {key: self._literal(argument) for key, argument in node.args.items()}
        except FormatError as error:
            raise FormatError(f"in {name} ({place(node)}), {error}") from None
        record: dict[str, Any] = {"name": node.name, "op": saved_as, "args": args}
        types = [_type(value.type) for value in node.outputs]
        if types:
            record |= {"results": types} if node.unpacks else {"result": types[0]}
        # The passes keep values but not gradients.
        grad = False if self.is_optimized else node.grad_enabled
        source = node.source and [file_name(node.source[0]), node.source[1]]
        optional = {
            "grad": grad,
            "module": schema.check_path(node.module) or None,
            "source": source,
        }
        return record | {key: entry for key, entry in optional.items() if entry is not None}

    def _literal(self, item: Any) -> Any:
        return schema.encode(item, self.numbers.__getitem__)

    def _tree(self, tree: Any, is_argument: bool) -> Any:
        if isinstance(tree, Slot):
            return {"input" if is_argument else "output": tree.position}
        if type(tree) in PLAIN:
            return self._literal(tree)
        if not isinstance(tree, Nest):
            if is_argument:
                return {"any": tree.text if isinstance(tree, Opaque) else None}
            kind = tree.name if isinstance(tree, Opaque) else type(tree).__name__
            raise FormatError(f"its result holds a {kind}. Return tensors and plain values.")
        if not all(type(key) in PLAIN for key in tree.items):
            raise FormatError("a dict in its arguments or result has a key that is not plain.")
        items = [[self._literal(k), self._tree(x, is_argument)] for k, x in tree.items.items()]
        # Objects also carry classes, functions and the like, which are no part of a result.
        fields = {
            name: self._tree(part, is_argument)
            for name, part in tree.fields.items()
            if is_argument or isinstance(part, (Slot, Nest, *PLAIN))
        }
        return {"kind": tree.kind, "class": tree.name, "items": items, "fields": fields}


def _type(type: TensorType) -> dict[str, Any]:
    dtype = {} if type.dtype is None else {"dtype": schema.torch_name(type.dtype)}
    return dtype if type.shape is None else dtype | {"shape": type.sizes}


def _why_not(node: Node) -> str:
    if node.op.needs_autograd:
        return "is Python that autograd needs. Capture under torch.no_grad(), or use ops.define."
    if node.op.on_sizes:
        return "is a function of a named size that a file cannot hold. Apply it to a tensor."
    if node.op.overload is None and node.op.name in REGISTRY:
        return "is no longer the op that is defined under that name."
    return "is not among the ops that a file may name. Wrap its call in an op with ops.define."


def _meets_condition(node: Node) -> bool:
    """Find out now, where the types tell, what the loaded graph would refuse to run."""
    condition = allowlist.condition_of(node.op)
    if condition is None or not all(v.type.has_layout or v.is_number for v in node.inputs):
        return True

    def stand_in(leaf: Any) -> Any:
        return on_meta(leaf.type) if type(leaf) is Value and not leaf.is_number else leaf

    positional, keywords = node.op.split(map_leaves(stand_in, node.args))
    return condition(*positional, **keywords)

"""The nodes and constants of an ONNX graph, each checked against its schema as it is added."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnx import NodeProto, TensorProto, checker, helper, shape_inference
from torch import Tensor

from eagertrace.graph.formats.onnx_types import (
    DTYPES,
    TORCH_DTYPES,
    running_dtype,
    schema_of,
    widened,
)
from eagertrace.graph.formats.onnx_wire import Wire
from eagertrace.ops.onnx import OPSET

_LONGEST_LIST = 16  # Of sizes or dimensions. Shape inference is given constants up to this long.


class Nodes:
    """What cannot be added raises NotImplementedError with the reason."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.tensors: dict[str, Tensor] = {}
        self.constants: list[Wire] = []
        self.scope = ""  # What the next names start with.
        self.result_dtype: Any = None  # Of the op that is being exported.
        self._counts: dict[str, int] = {}
        self._literals: dict[tuple[str, torch.dtype], Wire] = {}
        self._lists: dict[str, TensorProto] = {}

    @property
    def dtype(self) -> Any:
        return widened(self.result_dtype)

    def fresh(self, wanted: str) -> str:
        name = wanted = wanted.encode(errors="replace").decode()
        while name in self._counts:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._counts[name] = 0
        return name

    def __call__(
        self, operator: str, *inputs: Any, dtype: Any = None, outputs: int = 0, **attributes: Any
    ) -> Any:
        schema = schema_of(operator)
        if any(isinstance(x, Wire) for a in attributes.values() for x in _spread(a)):
            raise NotImplementedError(f"{operator} needs a fixed number where this call's varies")
        operands = [self.cast(list(x), torch.int64) if _is_list(x) else x for x in inputs]
        while operands and operands[-1] is None:
            operands.pop()  # ONNX Runtime crashes on some inputs that are named "" to be left out.
        kinds = [_type_name(schema.inputs, at) for at in range(len(operands))]
        given = self._dtypes_by_kind(kinds, operands)
        running = {kind: running_dtype(operator, kind, each) for kind, each in given.items()}
        wires = [x if x is None else self.cast(x, running[k]) for k, x in zip(kinds, operands)]
        results = self._add(operator, wires, outputs or 1, attributes)
        for at, result in enumerate(results):
            wanted = given.get(_type_name(schema.outputs, at), result.dtype)
            if dtype or not wanted.is_floating_point:  # A float stays wide, to be rounded once.
                results[at] = self.cast(result, dtype or wanted)
        return results if outputs else results[0]

    def _dtypes_by_kind(self, kinds: list[str], operands: list[Any]) -> dict[str, torch.dtype]:
        """The inputs to which the schema gives one type are promoted. A number follows them."""
        given: dict[str, torch.dtype] = {}
        for kind, x in zip(kinds, operands):
            if isinstance(x, Wire):
                given[kind] = _promoted(given.get(kind, x.dtype), x.dtype)
        first = next(iter(given.values()), self.dtype)
        for kind, x in zip(kinds, operands):
            if x is not None:
                given.setdefault(kind, torch.int64 if kind == "Tind" else first)
        return given

    def _add(self, operator: str, wires: list[Any], count: int, attributes: Any) -> list[Wire]:
        inputs = ["" if wire is None else wire.name for wire in wires]
        names = [self.fresh(f"{self.scope}/{operator}") for _ in range(count)]
        node = helper.make_node(operator, inputs, names, names[0], **attributes)
        types = {wire.name: described(wire).type for wire in wires if wire is not None}
        lists = {name: self._lists[name] for name in types if name in self._lists}
        opsets = [helper.make_opsetid("", OPSET)]
        # Older versions of onnx infer nothing for GreaterOrEqual and LessOrEqual.
        schema = schema_of(operator.removesuffix("OrEqual"))
        try:
            found = shape_inference.infer_node_outputs(schema, node, types, lists, None, opsets)
        except (checker.ValidationError, shape_inference.InferenceError) as error:
            raise NotImplementedError(f"ONNX rejects the {operator}: {error}") from None
        self.nodes.append(node)
        if not found:
            return [Wire(self, name, wires[0].dtype, None) for name in names]
        return [self._wire_of(name, found[name].tensor_type) for name in names]

    def _wire_of(self, name: str, inferred: Any) -> Wire:
        sizes = [dim.dim_value if dim.HasField("dim_value") else None for dim in inferred.shape.dim]
        shape = tuple(sizes) if inferred.HasField("shape") else None
        return Wire(self, name, TORCH_DTYPES[inferred.elem_type], shape)

    def constant(self, tensor: Tensor, name: str) -> Wire:
        if tensor.dtype not in DTYPES or tensor.layout is not torch.strided:
            raise NotImplementedError(f"{name} is {tensor.dtype} and {tensor.layout}")
        self.tensors[name := self.fresh(name)] = tensor
        if tensor.dtype is torch.int64 and tensor.numel() <= _LONGEST_LIST:
            numbers = tensor.flatten().tolist()
            self._lists[name] = helper.make_tensor(name, TensorProto.INT64, tensor.shape, numbers)
        self.constants.append(Wire(self, name, tensor.dtype, tuple(tensor.shape)))
        return self.constants[-1]

    def known(self, x: Wire) -> Tensor | None:
        return self.tensors.get(x.name)

    def cast(self, x: Any, dtype: torch.dtype | None = None) -> Wire:
        if isinstance(x, Wire):
            dtype = dtype or self.result_dtype
            if x.dtype is dtype:
                return x
            return self._add("Cast", [x], 1, {"to": DTYPES[dtype]})[0]
        dtype = dtype or self.dtype
        if isinstance(x, list) and any(isinstance(item, Wire) for item in x):
            return self("Concat", *(self._as_vector(item, dtype) for item in x), axis=0)
        if any(isinstance(item, complex) for item in _spread(x)):
            raise NotImplementedError("a number is complex")
        if (key := (repr(x), dtype)) not in self._literals:
            is_float = any(isinstance(item, float) for item in _spread(x))
            tensor = torch.tensor(x, dtype=torch.float64 if is_float else None, device="cpu")
            self._literals[key] = self.constant(tensor.to(dtype), "literal")
        return self._literals[key]

    def _as_vector(self, item: Any, dtype: torch.dtype) -> Wire:
        if isinstance(item, Wire):
            return self.cast(item, dtype).unsqueeze(0)
        return self.cast([item], dtype)

    def _scan(self, step: Callable[[Wire, Wire], Wire], first: Wire, x: Wire) -> Wire:
        """The state after each item along the first dimension."""
        state, item = (Wire(self, self.fresh("scanned"), y.dtype, None) for y in (first, x))
        state.shape, item.shape = first.shape, x.shape[1:]
        start = len(self.nodes)
        result = step(state, item).to(first.dtype)
        results = [self("Identity", result) for _ in range(2)]
        steps, self.nodes[start:] = self.nodes[start:], []
        inputs, outputs = ([described(y) for y in each] for each in ((state, item), results))
        names = [self.fresh(f"{self.scope}/Scan") for _ in range(2)]
        options: Any = {"body": helper.make_graph(steps, names[0], inputs, outputs)}
        self.nodes.append(
            helper.make_node("Scan", [first.name, x.name], names, num_scan_inputs=1, **options)
        )
        return Wire(self, names[1], first.dtype, (x.shape[0], *first.shape))

    def needed(self, outputs: Sequence[str]) -> tuple[list[NodeProto], list[Wire]]:
        """The nodes and the constants that these outputs depend on."""
        names, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if not names.isdisjoint(node.output):
                inner = [each for attribute in node.attribute for each in attribute.g.node]
                names.update(name for each in (node, *inner) for name in each.input)
                nodes.append(node)
        return nodes[::-1], [wire for wire in self.constants if wire.name in names]


def described(wire: Wire) -> Any:
    return helper.make_tensor_value_info(wire.name, DTYPES[wire.dtype], wire.shape)


@functools.cache
def _promoted(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    return a if a is b else torch.promote_types(a, b)


def _type_name(parameters: Sequence[Any], position: int) -> str:
    return parameters[min(position, len(parameters) - 1)].type_str  # The last may be variadic.


def _is_list(item: Any) -> bool:
    return isinstance(item, list | tuple | range)


def _spread(item: Any) -> Sequence[Any]:
    return item if _is_list(item) else [item]

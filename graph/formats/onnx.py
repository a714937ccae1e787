"""Exporting to ONNX. This file walks the graph; each op says for itself what it becomes."""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib.metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

try:
    import onnx
except ImportError as error:
    raise ImportError("to_onnx needs the onnx package: pip install onnx") from error

from eagertrace import ops
from eagertrace.graph.formats.files import (
    FilePath,
    FormatError,
    output_names,
    place,
    replacing,
    standing_alone,
)
from eagertrace.graph.formats.onnx_nodes import DTYPES, OnnxBuilder, Wire
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.printer import printable
from eagertrace.graph.ir.types import SIZE
from eagertrace.graph.passes.dead_code import remove_dead_code
from eagertrace.ops import allowlist
from eagertrace.ops.fallback import pure_twin
from eagertrace.ops.onnx import FALLBACK_FORMS, OPSET
from eagertrace.ops.registry import POINTWISE, VIEW, Args, Op, leaves, map_leaves

IR_VERSION = 10
MAX_INLINE_BYTES = 1800 << 20  # A protobuf message holds 2 GiB.
SMALL_BYTES = 1024  # Such tensors stay in the model, since shape inference reads them.


def export(source: Graph, path: FilePath, keep_checks: bool) -> None:
    try:
        graph = standing_alone(source)
        graph.outputs = graph.results
        remove_dead_code(graph)
        model, tensors = _Exporter(graph, keep_checks).model()
    except FormatError as error:
        raise FormatError(f"{source.name} cannot be exported to ONNX: {error}") from None
    with contextlib.ExitStack() as stack:
        draft = stack.enter_context(replacing(path))
        data, beside = None, Path(f"{Path(path).resolve()}.data")
        if sum(tensor.nbytes for tensor in tensors.values()) > MAX_INLINE_BYTES:
            data = stack.enter_context(stack.enter_context(replacing(beside)).open("wb"))
        for name, tensor in tensors.items():
            proto = model.graph.initializer.add(name=name, dims=tensor.shape)
            proto.data_type = DTYPES[tensor.dtype]
            dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(
                tensor.detach()
            )
            content = dense.view(-1).view(torch.uint8).numpy().tobytes()
            if data is None or len(content) <= SMALL_BYTES:
                proto.raw_data = content
                continue
            proto.data_location = onnx.TensorProto.EXTERNAL
            where = {"location": beside.name, "offset": data.tell(), "length": data.write(content)}
            for key, entry in where.items():
                proto.external_data.add(key=key, value=str(entry))
        draft.write_bytes(model.SerializeToString())


class _Exporter:
    def __init__(self, graph: Graph, keep_checks: bool) -> None:
        self.graph, self.keep_checks = graph, keep_checks
        self.builder = OnnxBuilder()
        self.wires: dict[Value, Wire] = {}
        self._views = collections.defaultdict[Value, list[Value]](list)  # By root.
        self._fixed = {value for value in graph.constants if not value.is_written}
        self._tensors: dict[Value, Any] = {}  # Those of the fixed values that were needed.

    def model(self) -> tuple[Any, dict[str, Tensor]]:
        graph, builder = self.graph, self.builder
        inputs = []
        for value in graph.inputs:
            if value.is_number:
                self.wires[value] = builder.cast(value.default, torch.float64)
                continue
            inputs.append(_described(value, builder.fresh(value.name)))
            self.wires[value] = Wire(builder, inputs[-1].name, value.dtype, value.shape)
        names = [builder.fresh(name) for name in output_names(graph)]
        for node in graph:
            self._add(node)
        builder.scope = "result"
        for value, name in zip(graph.outputs, names):
            wire = self._wire(value)
            if builder.tokens:  # A runtime may skip whatever no result depends on.
                shape = builder("Shape", wire, dtype=torch.int64)
                wire = builder("Reshape", wire, sum(builder.tokens, shape), allowzero=1)
            builder.nodes.append(onnx.helper.make_node("Identity", [wire.name], [name]))
        outputs = [_described(value, name) for value, name in zip(graph.outputs, names)]
        if not outputs:
            raise FormatError("it returns no tensor.")
        needed, nodes = set(names), []
        for proto in reversed(builder.nodes):
            if not needed.isdisjoint(proto.output):
                needed.update(proto.input)
                nodes.append(proto)
        model = onnx.helper.make_model(
            onnx.helper.make_graph(nodes[::-1], printable(graph.name) or "graph", inputs, outputs),
            ir_version=IR_VERSION,
            opset_imports=[onnx.helper.make_opsetid("", OPSET)],
            producer_name="eagertrace",
            producer_version=importlib.metadata.version("eagertrace"),
        )
        return model, {name: tensor for name, tensor in builder.tensors.items() if name in needed}

    def _add(self, node: Node) -> None:
        if state := [value.root.name for value in node.written if value.root.data is not None]:
            raise FormatError(
                f"{node.op.name} ({place(node)}) changes {printable(state[0])}, and an ONNX model "
                "has no state. Is the model in training mode?"
            )
        if node.op is ops.check_shape and not _is_shaped_by_data(node.inputs[0].node):
            return
        is_unused = not any(value.uses or value.is_output for value in node.outputs)
        if node.outputs and is_unused and node.op.overload and not node.has_effects:
            return  # It was kept since it may raise, as torch's own tests of its arguments do.
        is_fixed = not node.has_effects and self._fixed.issuperset(node.inputs)
        if is_fixed and not any(value.is_written for value in node.outputs):
            self._fixed.update(node.outputs)
        if is_fixed and not node.outputs:
            self._evaluate(node)  # A check on weights alone is settled now.
        elif node.op.guards and not node.op.on_sizes and not self.keep_checks:
            raise FormatError(
                f"Python read a tensor's values or data-dependent shape at {place(node)}, so the "
                "graph holds only for inputs that give the same. Use tensor ops such as "
                "torch.where, or pass keep_checks=True for a model that fails on other inputs."
            )
        elif node.written:
            self._write(node)
        elif is_fixed and _form_of(node.op) is None:
            for value, tensor in zip(node.outputs, self._evaluate(node)):
                if isinstance(tensor, Tensor):
                    self.wires[value] = self.builder.constant(tensor, value.name)
        else:
            self._compute(node)

    def _evaluate(self, node: Node) -> list[Any]:
        """Run a node that depends on constants alone, and all that it needs."""
        pending, wanted = [node], {node}
        while pending:
            makers = {v.node for v in pending.pop().inputs if v.node and v not in self._tensors}
            pending += makers - wanted
            wanted |= makers
        for each in (each for each in self.graph if each in wanted):
            args = map_leaves(lambda x: self._tensor(x) if type(x) is Value else x, each.args)
            with torch.no_grad():
                result = allowlist.guarded(each.op).run(args)
            self._tensors.update(zip(each.outputs, result if each.unpacks else [result]))
        return [self._tensors[value] for value in node.outputs]

    def _tensor(self, value: Value) -> Any:
        if value.data is not None and value not in self._tensors:
            data = value.data
            self._tensors[value] = data if isinstance(data, Tensor) else data.evaluate()
        return self._tensors[value]

    def _wire(self, value: Value) -> Wire:
        if value not in self.wires:
            if value.node is None:
                _described(value, "")
                self.wires[value] = self.builder.constant(self._tensor(value), value.name)
            elif value.base is not None:
                self._compute(value.node)  # A view, of memory that has since been written.
            if value not in self.wires:
                raise FormatError(f"ONNX has no form for the result {printable(value.name)}.")
        return self.wires[value]

    def _compute(self, node: Node) -> None:
        if node.op.kind is not VIEW and any(
            v.base is not None and v.is_written for v in node.outputs
        ):
            raise FormatError(f"a result of {node.op.name} ({place(node)}) is written in place.")
        for value, wire in zip(node.outputs, self._call(node, node.op, node.args, node.outputs)):
            self.wires[value] = wire
            if value.base is not None:
                self._views[value.root].append(value)

    def _call(
        self, node: Node, op: Op, args: Args, results: list[Value], first: Wire | None = None
    ) -> list[Wire]:
        """The wires for `results`, by the op's form. `first` replaces the first argument."""
        builder, form = self.builder, _form_of(op)
        if form is None or node.is_random:
            raise FormatError(f"{node.op.name} ({place(node)}) has no ONNX form.")
        wired = map_leaves(lambda leaf: self._wire(leaf) if type(leaf) is Value else leaf, args)
        if first is not None:
            wired[next(iter(wired))] = first
        typed = [value for value in results if value.type is not SIZE]
        for value in typed[:1]:
            _described(value, "")
        builder.scope, builder.results = node.name, len(results)
        builder.dtype = (
            first.dtype if first is not None else typed[0].dtype if typed else torch.int64
        )
        builder.shape = typed[0].shape if typed else ()
        if op.kind is POINTWISE:
            wired = self._promoted(args, wired, keeps_bools=not isinstance(form, str))
        try:
            if isinstance(form, str):
                found = builder(form, *wired.values())
            else:
                found = form(builder, *wired.values())
        except NotImplementedError:
            found = NotImplemented
        if found is NotImplemented:
            raise FormatError(f"{node.op.name} ({place(node)}) has no ONNX form for its arguments.")
        wires = []
        for value, wire in zip(results, found if isinstance(found, list | tuple) else [found]):
            if not isinstance(wire, Wire):  # A formula may give a number.
                like = next(leaf for leaf in leaves(wired) if isinstance(leaf, Wire))
                wire = builder.filled(builder("Shape", like), wire)
            if value.type is not SIZE and first is None:
                wire = builder.cast(wire, value.dtype)
            wires.append(Wire(builder, wire.name, wire.dtype, value.shape or ()))
        return wires

    def _promoted(self, args: Args, wired: Args, keeps_bools: bool) -> Args:
        """The operands of a pointwise op in the dtype that it computes in."""
        builder = self.builder
        if builder.dtype is torch.bool:
            samples = [_sample(leaf, wire) for leaf, wire in zip(leaves(args), leaves(wired))]
            common = functools.reduce(torch.add, [x for x in samples if x is not None])
            builder.dtype = common.dtype

        def promoted(leaf: Any) -> Any:
            stays = not isinstance(leaf, Wire) or (keeps_bools and leaf.dtype is torch.bool)
            return leaf if stays else builder.cast(leaf)

        return map_leaves(promoted, wired)

    def _write(self, node: Node) -> None:
        """ONNX values never change, so the memory's owner gets a new one."""
        twin = pure_twin(node.op) if _form_of(node.op) is None else None
        op, args = node.functional() or (twin or node.op, node.args)
        if len(node.written) != 1 or node.outputs:
            raise FormatError(f"{node.op.name} ({place(node)}) has no ONNX form where it writes.")
        builder, (target,) = self.builder, node.written
        (stored,) = self._call(node, op, args, [target])
        root, steps = target.root, []
        while target is not root:
            assert target.node is not None
            steps.append(target)
            target = target.node.inputs[0]
        if steps:
            old = self._wire(root)
            shape = builder("Shape", old, dtype=torch.int64)
            # The same views, taken of each element's position, tell which elements are written.
            positions = builder(
                "Reshape", builder.count(builder("Size", old, dtype=torch.int64)), shape
            )
            positions.shape = root.shape
            for view in reversed(steps):
                maker: Any = view.node
                wires = self._call(maker, maker.op, maker.args, maker.outputs, positions)
                positions = wires[maker.outputs.index(view)]
            flat = [builder.reshape(wire, [-1]) for wire in (old, positions, stored)]
            stored = builder("Reshape", builder("ScatterElements", *flat), shape)
        self.wires[root] = Wire(builder, stored.name, root.dtype, root.shape)
        for view in self._views.pop(root, ()):
            self.wires.pop(view, None)


def _form_of(op: Op) -> Any:
    overload = str(op.overload).removeprefix("aten.").removesuffix(".default")
    form = op.onnx or FALLBACK_FORMS.get(overload)
    return form or (op.formula if op.kind is POINTWISE else None)


def _is_shaped_by_data(node: Node | None) -> bool:
    """A recording suspects any fallback op on integers. If one has a form, its tags count."""
    if node is None or node.op.overload is None or _form_of(node.op) is None:
        return True
    return torch.Tag.dynamic_output_shape in node.op.overload.tags


def _sample(leaf: Any, wire: Any) -> Any:
    """Something that takes part in type promotion as this operand does."""
    if type(leaf) is not Value:
        return leaf if isinstance(leaf, int | float) else None
    if leaf.type is SIZE:
        return 1.0 if wire.dtype.is_floating_point else 1
    return torch.ones([1] * bool(leaf.shape), dtype=leaf.dtype, device="cpu")


def _described(value: Value, name: str) -> Any:
    where = f" ({place(value.node)})" if value.node else ""
    if value.dtype is None or value.shape is None:
        raise FormatError(
            f"the dtype or rank of {printable(value.name)}{where} is not known. Give placeholders "
            "a dtype and fixed sizes, or capture with dynamic=."
        )
    if value.dtype not in DTYPES:
        raise FormatError(
            f"{printable(value.name)}{where} is {value.dtype}, which is not exported."
        )
    sizes = [printable(size) if isinstance(size, str) else size for size in value.type.sizes]
    return onnx.helper.make_tensor_value_info(name, DTYPES[value.dtype], sizes)

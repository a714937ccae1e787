"""From a graph's nodes to ONNX's. It calls each op's form, and turns writes into new values."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from eagertrace.graph.formats.files import FormatError, place
from eagertrace.graph.formats.onnx_builder import OnnxBuilder
from eagertrace.graph.formats.onnx_types import DTYPES
from eagertrace.graph.formats.onnx_wire import Wire
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value, tensor_of
from eagertrace.graph.ir.printer import printable
from eagertrace.graph.ir.types import SIZE, TensorType
from eagertrace.ops import allowlist, checks, sizes
from eagertrace.ops.fallback import pure_twin
from eagertrace.ops.onnx_forms.finding import forms_of
from eagertrace.ops.registry import POINTWISE, VIEW, Args, Op, holds, leaves, map_leaves


class Lowering:
    def __init__(self, graph: Graph, keep_checks: bool) -> None:
        self.graph, self.keep_checks = graph, keep_checks
        self.builder = builder = OnnxBuilder()
        self.inputs = {
            value: Wire(builder, builder.fresh(value.name), *exported_type(value))
            for value in graph.inputs
            if not value.is_number
        }
        self._wires = dict(self.inputs)
        self._views = collections.defaultdict[Value, list[Value]](list)  # By root.
        self._fixed = {value for value in graph.constants if not value.is_written}
        self._tensors: dict[Value, Any] = {}  # Those of the fixed values that were needed.
        self._from_data: set[Value] = set()  # Sizes that depend on the values in tensors.
        for value in graph.inputs:
            if value.is_number:
                self._wires[value] = builder.cast(value.default, torch.float64)
            elif _is_empty(value):
                self._settle_empty(value)

    def add(self, node: Node) -> None:
        if state := [value.root.name for value in node.written if value.root.data is not None]:
            raise FormatError(
                f"{node.op.name} ({place(node)}) changes {printable(state[0])}, and an ONNX model "
                "has no state. Is the model in training mode?"
            )
        if node.op is checks.check_shape and _has_sure_shapes(node.inputs[0].node):
            return
        if self._is_about_data(node):
            self._from_data.update(node.outputs)
        is_unused = not any(value.is_used for value in node.outputs)
        if node.outputs and is_unused and node.op.overload and not node.has_effects:
            return  # It was kept since it may raise, as torch's own tests of its arguments do.
        is_fixed = not node.has_effects and self._fixed.issuperset(node.inputs)
        if is_fixed and not any(value.is_written for value in node.outputs):
            self._fixed.update(node.outputs)
        if is_fixed and not node.outputs:
            self._evaluate(node)  # A check on weights alone is settled now.
        elif node.op.guards and self._is_about_data(node) and not self.keep_checks:
            raise FormatError(
                f"Python read a tensor's values or data-dependent shape at {place(node)}, so the "
                "graph holds only for inputs that give the same. Use tensor ops such as "
                "torch.where, or pass keep_checks=True for a model that fails on other inputs."
            )
        elif node.written:
            self._write(node)
        else:
            empty = [v for v in node.outputs if _is_empty(v) and _has_sure_shapes(node)]
            if not empty or empty != node.outputs:
                (self._compute_or_settle if is_fixed else self._compute)(node)
            for value in empty:
                self._settle_empty(value)

    def result(self, value: Value) -> Wire:
        """A runtime may skip whatever no result depends on, so each depends on every check."""
        builder, wire = self.builder, self._wire(value)
        builder.scope = "result"
        if not builder.tokens:
            return wire
        return builder("Reshape", wire, sum(builder.tokens, builder("Shape", wire)), allowzero=1)

    def _is_about_data(self, node: Node) -> bool:
        """Of a check or a size: whether more than the inputs' shapes goes into it."""
        if node.op in (checks.check_shape, sizes.size):
            maker = node.inputs[0].node
            return maker is not None and _is_shaped_by_data(maker)
        return not self._from_data.isdisjoint(node.inputs) if node.op.on_sizes else node.op.guards

    # What is known now

    def _settle_empty(self, value: Value) -> None:
        """A tensor without elements is a constant, and runtimes need not cope with it."""
        self._tensors[value] = torch.empty(value.shape, dtype=value.dtype, device=value.device)
        self._fixed.add(value)

    def _compute_or_settle(self, node: Node) -> None:
        """A form is preferred, since its result may be far larger than its inputs."""
        if not any(map(_is_empty, node.inputs)):
            with contextlib.suppress(FormatError):
                return self._compute(node)
        self._evaluate(node)

    def _evaluate(self, node: Node) -> None:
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

    def _tensor(self, value: Value) -> Any:
        if value.data is not None and value not in self._tensors:
            self._tensors[value] = tensor_of(value)
        return self._tensors[value]

    # What is computed by the model

    def _wire(self, value: Value) -> Wire:
        if value in self._wires:
            return self._wires[value]
        is_settled = value in self._fixed or value.base is None
        if value.node is None or (is_settled and isinstance(self._tensors.get(value), Tensor)):
            exported_type(value)
            self._wires[value] = self.builder.constant(self._tensor(value), value.name)
        elif value.base is not None:
            self._compute(value.node)  # A view, of memory that has since been written.
        if value not in self._wires:
            raise _refusal(value.node, f" for its result {printable(value.name)}")
        return self._wires[value]

    def _operand(self, value: Value) -> Wire:
        wire, known = self._wire(value), value.type
        if known.strides is not None and not known.varies:
            plain = TensorType.contiguous(value.dtype, value.shape, value.device)
            wire.is_contiguous = known.strides == plain.strides
        return wire

    def _compute(self, node: Node) -> None:
        is_aliased = any(value.base is not None and value.is_written for value in node.outputs)
        if is_aliased and node.op.kind is not VIEW:
            raise FormatError(f"a result of {node.op.name} ({place(node)}) is written in place.")
        for value, wire in zip(node.outputs, self._call(node, node.op, node.args, node.outputs)):
            if wire is not None:
                self._wires[value] = wire
            if value.base is not None:
                self._views[value.root].append(value)

    def _call(
        self, node: Node, op: Op, args: Args, results: list[Value], first: Wire | None = None
    ) -> list[Any]:
        """The wires for `results`, by the op's form. `first` replaces the first argument."""
        if not (forms := forms_of(op)) or node.is_random:
            raise _refusal(node)
        wired = map_leaves(lambda leaf: self._operand(leaf) if type(leaf) is Value else leaf, args)
        is_tensor = results and results[0].type is not SIZE
        dtype, shape = exported_type(results[0]) if is_tensor else (torch.int64, ())
        if first is not None:
            wired[next(iter(wired))], dtype = first, first.dtype
        builder = self.builder
        builder.scope, builder.results = node.name, len(results)
        builder.result_dtype, builder.shape = dtype, shape
        for form in forms[:-1]:
            with contextlib.suppress(FormatError), _refusing(node):
                return self._apply(form, node, op, wired, results, first is None)
        with _refusing(node):
            return self._apply(forms[-1], node, op, wired, results, first is None)

    def _apply(
        self, form: Any, node: Node, op: Op, wired: Args, results: list[Value], casts: bool
    ) -> list[Any]:
        builder, tensors = self.builder, [x for x in leaves(wired) if isinstance(x, Wire)]
        is_along_scalar = False
        if op.kind is POINTWISE:
            wired = self._promoted(node, wired, keeps_bools=form is op.formula)
        elif is_along_scalar := _is_along_a_scalar(op, wired):
            wired = map_leaves(_as_vector, wired)
        operands = wired.values()
        found = builder(form, *operands) if isinstance(form, str) else form(builder, *operands)
        if found is NotImplemented:
            raise NotImplementedError
        wires: list[Any] = []
        for value, wire in zip(results, found if isinstance(found, list | tuple) else [found]):
            if wire is None or value.type is SIZE:
                wires.append(wire)
                continue
            dtype, shape = exported_type(value)
            if not isinstance(wire, Wire):  # A formula may give a number.
                wire = builder.filled(builder("Shape", tensors[0]), wire)
            if is_along_scalar:
                wire = builder.reshape(wire, [-1 if size is None else size for size in shape])
            wire = builder.cast(wire, dtype) if casts else wire
            wires.append(Wire(builder, wire.name, wire.dtype, _agreed_shape(wire.shape, shape)))
        return wires

    def _promoted(self, node: Node, wired: Args, keeps_bools: bool) -> Args:
        """The operands of a pointwise op in the dtype that it computes in."""
        builder = self.builder
        compares = builder.result_dtype is torch.bool
        if compares or node.written:
            numbers = {self._wires[v].name for v in node.inputs if v.type is SIZE or v.is_number}
            samples = [_sample(leaf, numbers) for leaf in leaves(wired)]
            builder.result_dtype = functools.reduce(torch.add, filter(_is_given, samples)).dtype

        def promoted(leaf: Any) -> Any:
            if not isinstance(leaf, Wire) or (keeps_bools and leaf.dtype is torch.bool):
                return leaf
            is_factor = not (leaf.ndim or compares or leaf.dtype is builder.result_dtype)
            return builder.cast(leaf, builder.dtype if is_factor else None)

        return map_leaves(promoted, wired)

    def _write(self, node: Node) -> None:
        """ONNX values never change, so the memory's owner gets a new one."""
        twin = None if forms_of(node.op) else pure_twin(node.op)
        op, args = node.functional() or (twin or node.op, node.args)
        if len(node.written) != 1 or node.outputs:
            raise _refusal(node, " where it writes")
        builder, (target,) = self.builder, node.written
        if _is_empty(target) and forms_of(op):
            return
        (stored,) = self._call(node, op, args, [target])
        root, steps = target.root, []
        while target is not root:
            assert target.node is not None
            steps.append(target)
            target = target.node.inputs[0]
        if steps:
            with _refusing(node):
                stored = self._written_through(steps[::-1], self._wire(root), stored)
        self._wires[root] = Wire(builder, stored.name, *exported_type(root))
        for view in self._views.pop(root, ()):
            self._wires.pop(view, None)

    def _written_through(self, views: list[Value], old: Wire, stored: Wire) -> Wire:
        """The same views, taken of each element's position, tell which elements are written."""
        builder, shape = self.builder, self.builder.sizes(old)
        positions = builder.reshape(builder.count(builder.size(old.flatten(), 0)), shape)
        for view in views:
            maker: Any = view.node
            wires = self._call(maker, maker.op, maker.args, maker.outputs, positions)
            positions = wires[maker.outputs.index(view)]
        flat = builder("ScatterElements", old.flatten(), positions.flatten(), stored.flatten())
        return builder.reshape(flat.to(old.dtype), shape)


def exported_type(value: Value) -> tuple[torch.dtype, tuple[int | None, ...]]:
    nodes = [value.node] if value.node else list(value.uses)
    where = f" ({place(nodes[0])})" if nodes else ""
    if value.dtype is None or value.shape is None:
        raise FormatError(
            f"the dtype or rank of {printable(value.name)}{where} is not known. Give placeholders "
            "a dtype and fixed sizes, or capture with dynamic=."
        )
    if value.dtype not in DTYPES:
        raise FormatError(
            f"{printable(value.name)}{where} is {value.dtype}, which is not exported."
        )
    return value.dtype, value.shape


def _refusal(node: Any, detail: str = "") -> FormatError:
    user = node
    while not user.source and (uses := [use for value in user.outputs for use in value.uses]):
        user = uses[0]  # What is worked out from sizes has no line of its own.
    where = place(user if user.source else node)
    return FormatError(f"{node.op.name} ({where}) has no ONNX form{detail}.")


@contextlib.contextmanager
def _refusing(node: Node) -> Iterator[None]:
    try:
        yield
    except NotImplementedError as reason:
        cause = f": {reason}" if reason.args else ""
        raise _refusal(node, f" for its arguments{cause}") from None


def _agreed_shape(inferred: Any, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
    if inferred is not None and (
        len(inferred) != len(shape)
        or any(None not in pair and pair[0] != pair[1] for pair in zip(inferred, shape))
    ):
        raise NotImplementedError(f"ONNX would give the shape {inferred}, and torch gives {shape}")
    return shape


def _is_empty(value: Value) -> bool:
    return value.shape is not None and None not in value.shape and 0 in value.shape


def _has_sure_shapes(node: Node | None) -> bool:
    """Whether its results are shaped as they were recorded, whatever the inputs."""
    if node is None or _is_shaped_by_data(node):
        return False
    return all(value.type is not SIZE and None not in (value.shape or ()) for value in node.inputs)


def _is_shaped_by_data(node: Node) -> bool:
    """A recording suspects any fallback op on integers. If one has a form, its tags count."""
    if node.op.overload is None or not forms_of(node.op):
        return holds(node.op.data_shaped, node.args)
    return torch.Tag.dynamic_output_shape in node.op.overload.tags


def _is_along_a_scalar(op: Op, wired: Args) -> bool:
    first = next(iter(wired.values()), None)
    has_dim = op.kind is not VIEW and not op.on_sizes and not {"dim", "dims"}.isdisjoint(wired)
    return has_dim and isinstance(first, Wire) and not first.ndim


def _as_vector(leaf: Any) -> Any:
    return leaf.unsqueeze(0) if isinstance(leaf, Wire) and not leaf.ndim else leaf


def _sample(leaf: Any, numbers: set[str]) -> Any:
    """Something that takes part in type promotion as this operand does."""
    if not isinstance(leaf, Wire):
        return leaf if isinstance(leaf, int | float) else None
    if leaf.name in numbers:
        return 1.0 if leaf.dtype.is_floating_point else 1
    return torch.ones([1] if leaf.shape else [], dtype=leaf.dtype, device="cpu")


def _is_given(item: Any) -> bool:
    return item is not None

"""The graph of a call as it grows, and which of its values each live tensor is."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from eagertrace import ops
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.types import TensorType
from eagertrace.ops.fallback import fallback_op, pure_twin
from eagertrace.ops.private import torch_autograd, torch_ops, torch_tensors
from eagertrace.ops.private.torch_tensors import storage_id
from eagertrace.ops.registry import Args, Op, leaves, map_leaves
from eagertrace.tracing.sources import user_line

MAX_NODES = 250_000
NOT_DENSE = "it uses a sparse, nested, quantized or meta tensor", "Only dense tensors are replayed."
_RESIZING = ("resize_", "resize_as_")
_RESIZE = torch.ops.aten.resize_.default
_PLAIN = frozenset({int, float, bool, type(None)})
_UNRECORDABLE = (torch.ScriptObject, torch.UntypedStorage, list, tuple)


class Unrecordable(Exception):
    """Something that a graph cannot stand for. The arguments are those of an `Obstacle`."""


def refuse(*obstacle: Any) -> NoReturn:
    raise Unrecordable(*obstacle)


class Reshaping(NamedTuple):
    """An op such as `unsqueeze_`, and the view that stands for it."""

    value: Value
    op: Op
    args: Args
    view: Node | None  # None if the graph knows the tensor only as it is afterwards.


class Tape:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.graph.is_recorded = True
        self.outside: dict[Value, Tensor] = {}  # The tensors that were there before the call.
        self.versions: dict[Value, int] = {}  # Theirs, when they were first seen.
        self.nodes: list[Node] = []
        self.sizes: dict[Value, int] = {}  # Results that are sizes, as attention has on a GPU.
        self.source: tuple[str, int] | None = None  # For the next nodes.
        self.module: Any = None
        self.modules: list[Any] = []  # For each node.
        self.reshapes_in_place = False  # That is recorded as a view, which counts as no write.
        self.reshaped: list[Reshaping] = []  # Where that was done to tensors from outside.
        self.on_resize: Callable[[Value, TensorType], None] = lambda value, type: None
        self.is_for_replay = False  # A graph that stands alone has to be one that a file can hold.
        self.sparse: set[Value] = set()  # The gradients that are.
        self._first: dict[int, Value] = {}
        self._ambient_grad = torch.is_grad_enabled()
        # Weak, since autograd decides by reference counts whether to copy a gradient.
        self._values: dict[int, tuple[weakref.ref[Tensor], Value]] = {}

    def find(self, tensor: Tensor) -> Value | None:
        reference, value = self._values.get(id(tensor), (None, None))
        return value if reference is not None and reference() is tensor else None

    def bind(self, tensor: Tensor, value: Value) -> None:
        self._values[id(tensor)] = weakref.ref(tensor), value

    def value(self, tensor: Tensor) -> Value:
        """The tensor's value. One that no op has made comes from outside."""
        value = self.find(tensor)
        if value is None:
            value = Value(self.graph, _type_of(tensor))
            value.requires_grad = tensor.requires_grad
            self.outside[value], self._first[id(tensor)] = tensor, value
            if not tensor.is_inference():
                self.versions[value] = torch_tensors.version_of(tensor)
            self.bind(tensor, value)
        return value

    def first_value(self, tensor: Tensor) -> Value:
        """What an outside tensor was when the call began."""
        return self._first[id(tensor)] if id(tensor) in self._first else self.value(tensor)

    def values(self, args: Args) -> Args:
        return map_leaves(self._operand, args)

    def _operand(self, leaf: Any) -> Any:
        if type(leaf) in _PLAIN:
            return leaf
        if isinstance(leaf, _UNRECORDABLE):
            raise Unrecordable(
                f"it gives an op a {type(leaf).__name__}", "A graph cannot hold one."
            )
        return self.value(leaf) if isinstance(leaf, Tensor) else leaf

    def add(self, op: Op, args: Args, types: list[TensorType]) -> Node:
        if len(self.nodes) >= MAX_NODES:
            raise Unrecordable(
                f"it runs more than {MAX_NODES:,} ops", "Trace the body of its loop instead."
            )
        node = self.graph.add(op, args, types)
        node.grad_enabled, node.source = self.grad_mode(), self.source
        self.nodes.append(node)
        self.modules.append(self.module)
        return node

    def grad_mode(self) -> bool | None:
        """None where the caller had gradients on and the call left them so."""
        return None if self._ambient_grad and torch.is_grad_enabled() else torch.is_grad_enabled()

    def check(self, value: Value, expected: Any) -> None:
        self.add(ops.check, ops.check.bind(value, expected), [])

    def detached(self, source: Value) -> Value:
        view = self.add(ops.detach, ops.detach.bind(source), [source.type]).output
        view.base = source.root
        return view

    def snapshot(self, tensor: Tensor) -> Tensor:
        """A copy that the call itself does not make."""
        source, copy = self.value(tensor), tensor.detach().clone()
        node = self.add(ops.clone, ops.clone.bind(source), [_type_of(copy)])
        node.grad_enabled, node.source = False, user_line()
        self.bind(copy, node.output)
        return copy

    def literal(self, tensor: Tensor) -> Node:
        """A tensor made from Python data, which every replay gets a fresh copy of."""
        with torch.inference_mode(False):
            constant = self.graph.add_constant(tensor.clone(), _type_of(tensor), "literal")
        node = self.add(ops.clone, ops.clone.bind(constant), [constant.type])
        self.bind(tensor, node.output)
        return node

    def call(self, op: Op, given: Args, args: Args, result: Any) -> Node:
        """Note that `op` gave `result` for the tensors `given`, whose values were `args`."""
        pairs = [(t, v) for t, v in zip(leaves(given), leaves(args)) if type(v) is Value]
        if op.writes:
            if op.name in _RESIZING and (view := self._resized_as_view(*pairs[0])):
                return view
            if torch.Tag.inplace_view in op.overload.tags and op.name not in _RESIZING:
                return self._view_in_place(op, args, *pairs[0], pairs)
            op, args, pairs = self._after_resizing(op, args, pairs)
        unpacks = isinstance(result, (list, tuple))
        results = list(result) if unpacks else [result]
        if result is None or (op.writes and {*map(id, results)} <= {id(t) for t, _ in pairs}):
            results = []
        if len(results) == 1 and self._is_sparse_gradient(result):
            node = self.add(op, args, [TensorType.of(result)])
            self.sparse.add(node.output)
            self.bind(result, node.output)
            return node
        node = self.add(
            op, args, [_type_of(r) if isinstance(r, Tensor) else TensorType() for r in results]
        )
        node.unpacks = unpacks
        # Schemas do not always say what a result shares memory with, but storages do.
        holders = {
            storage_id(tensor): (tensor, value)
            for tensor, value in reversed(pairs)
            if isinstance(tensor, Tensor) and value not in self.sparse
        }
        for position, (item, value) in enumerate(zip(results, node.outputs)):
            if isinstance(item, Tensor):
                holder, source = holders.setdefault(storage_id(item), (item, value))
                if source is not value:
                    _share_memory(item, value, holder, source)
                if self.find(item) is None:
                    self.bind(item, value)
            elif type(item) is int and torch_ops.gives_size(op.overload, position):
                self.sizes[value] = item
            elif isinstance(item, int | float | complex):
                self.check(value, item)
            elif item is not None:
                raise Unrecordable(
                    f"{op.name} returns a {type(item).__name__}", "A graph cannot hold one."
                )
        return node

    def _is_sparse_gradient(self, result: Any) -> bool:
        is_sparse = type(result) is Tensor and result.layout is torch.sparse_coo
        return is_sparse and self.is_for_replay and torch_autograd.backward_number() >= 0

    def _view_in_place(
        self, op: Op, args: Args, tensor: Tensor, old: Value, pairs: list[tuple[Tensor, Value]]
    ) -> Node:
        """After `x.t_()`, the tensor `x` stands for a view of what it was."""
        twin = pure_twin(op)
        is_outside = id(tensor) in self._first and self.outside[self._first[id(tensor)]] is tensor
        needs_history = is_outside and tensor.requires_grad
        if needs_history or twin is None or len(pairs) > 1 or op.name == "set_":
            raise Unrecordable(
                f"it changes the shape or memory of a tensor in place, with {op.name}",
                "Use the op without the underscore.",
            )
        node = self.add(twin, args, [_type_of(tensor, old.type.offset)])
        node.output.base, self.reshapes_in_place = old.root, True
        self.bind(tensor, node.output)
        if is_outside:
            self.reshaped.append(Reshaping(self.first_value(tensor), op, node.args.copy(), node))
        return node

    def _resized_as_view(self, tensor: Tensor, old: Value) -> Node | None:
        """A tensor from outside that has been used may be given a shape within its elements."""
        is_used = old.node is None and old.uses and old.type.shape != tensor.shape
        if (
            not is_used
            or not _is_contiguous(old.dtype, old.shape, old.type.strides)
            or not _may_resize(tensor)
        ):
            return None
        if tensor.numel() > math.prod(old.shape):
            return None
        view = fallback_op(torch.ops.aten.as_strided.default)
        args = view.bind(old, [*tensor.shape], [*tensor.stride()])
        node = self.add(view, args, [_type_of(tensor)])
        node.output.base, self.reshapes_in_place = old, True
        self.bind(tensor, node.output)
        self._note_resize(tensor, old, node)
        return node

    def _note_resize(self, tensor: Tensor, value: Value, view: Node | None) -> None:
        op = fallback_op(_RESIZE)
        self.reshaped.append(Reshaping(value, op, op.bind(value, [*tensor.shape]), view))
        self.on_resize(value, value.type if view else _type_of(tensor))

    def _after_resizing(
        self, op: Op, args: Args, pairs: list[tuple[Tensor, Value]]
    ) -> tuple[Op, Args, list[tuple[Tensor, Value]]]:
        """An empty tensor that an op has resized, as `out=` does, is a new tensor."""
        for position, (tensor, old) in enumerate(pairs):
            type = _type_of(tensor, old.type.offset)
            if type == old.type:
                continue
            is_untouched = old.node is None and not old.uses
            if is_untouched and _may_resize(tensor) and (op.name in _RESIZING or 0 in old.shape):
                self._note_resize(tensor, old, None)
                old.type = type
                continue
            if old.node is None or old.base is not None or old.uses or 0 not in old.shape:
                raise Unrecordable(
                    f"{op.name} resizes a tensor in place", "Make a new tensor instead."
                )
            empty = fallback_op(torch.ops.aten.empty_strided.default)
            layout = empty.bind(type.shape, type.strides, dtype=type.dtype, device=type.device)
            new = self.add(empty, layout, [type]).output
            self.bind(tensor, new)
            pairs[position] = tensor, new
            args = map_leaves(lambda leaf, old=old, new=new: new if leaf is old else leaf, args)  # type: ignore[misc]
        return op, args, pairs


def _is_contiguous(dtype: torch.dtype, shape: Sequence[int], strides: Any) -> bool:
    return strides == TensorType.contiguous(dtype, shape, None).strides


def _may_resize(tensor: Tensor) -> bool:
    """Whether a plain `resize_` leaves a tensor as this one is now."""
    return _is_contiguous(tensor.dtype, tensor.shape, tensor.stride()) and not tensor.requires_grad


def _type_of(tensor: Tensor, offset: int = 0) -> TensorType:
    if type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter:
        raise Unrecordable(
            f"it uses a {type(tensor).__name__}", "A subclass of Tensor can redefine any op."
        )
    odd = tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized
    if odd or tensor.is_meta or torch_tensors.is_zero_tensor(tensor):
        raise Unrecordable(*NOT_DENSE)
    return TensorType.of(tensor, offset)


def _share_memory(view: Tensor, value: Value, holder: Tensor, source: Value) -> None:
    start = (holder.storage_offset() - source.type.offset) * holder.itemsize
    if offset := int(view.storage_offset() - start // view.itemsize):
        value.type = TensorType.of(view, offset)
    value.base = source.root

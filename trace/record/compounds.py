"""Runs of recorded ops that become one node: a user's op, or a custom autograd function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.ops.fallback import declared_form
from eagertrace.ops.private import torch_modes
from eagertrace.ops.registry import Args, Op, holds, leaves, map_leaves
from eagertrace.ops.variables.expressions import Expr, same
from eagertrace.tracing.record.tape import Tape, Unrecordable
from eagertrace.tracing.sources import Line, user_line
from eagertrace.tracing.watch.listener import RAISED
from eagertrace.tracing.watch.tracking import Tracked

_PLAIN = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, Value, Expr)


@dataclass
class Compound:
    op: Op
    args: Args
    nodes: list[Node]
    outputs: list[Value]
    unpacks: bool
    name: str | None
    source: Line | None  # Of the call, and not of the ops inside it.
    grad_enabled: bool | None = None
    problem: str | None = None  # Why a replay could not run its Python again.
    is_torchs: bool = False  # One call of torch's C++, which makes its own checks.


class Compounds:
    def __init__(self, tape: Tape, tracked: Tracked) -> None:
        self.tape, self.tracked = tape, tracked
        self._open: list[tuple[int, int]] = []
        self._closed: list[tuple[int, Compound]] = []

    def enter(self, changed_reads: int) -> None:
        self._open.append((len(self.tape.nodes), changed_reads))

    def leave_op(
        self,
        changed_reads: int,
        op: Op,
        args: tuple[Any, ...],
        kwargs: Args,
        name: str | None,
        result: Any,
    ) -> None:
        if op.whole and result is not None:
            self._close(changed_reads, op, op.bind(*args, **kwargs), name, result)
            return
        start, _ = self._open.pop()
        nodes = self.tape.nodes[start:]
        if name is not None and nodes:
            # The last node may be autograd's, which detaches a result to save it.
            first = result[0] if isinstance(result, list | tuple) and result else result
            value = self.tape.find(first) if isinstance(first, Tensor) else None
            maker = next((node for node in nodes if value in node.outputs), nodes[-1])
            self.tape.graph.rename(maker, name)

    def leave_function(
        self, changed_reads: int, cls: Any, args: tuple[Any, ...], kwargs: Args, result: Any
    ) -> None:
        if result is RAISED or not torch.is_grad_enabled():
            self._open.pop()
            return

        def apply(*values: Any) -> Any:
            # A subclass's own `apply` has run already.
            return vars(torch.autograd.Function)["apply"].__get__(None, cls)(
                *values[: len(args_names)], **dict(zip(keywords, values[len(args_names) :]))
            )

        args_names, keywords = [f"arg{n}" for n in range(len(args))], list(kwargs)
        names = args_names + [f"keyword{n}" for n in range(len(keywords))]
        parameters = [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names
        ]
        op = Op(
            apply,
            name=cls.__name__,
            signature=inspect.Signature(parameters),
            may_raise=True,
            whole=True,
        )
        op.needs_autograd = True
        compound = self._close(changed_reads, op, op.bind(*args, *kwargs.values()), None, result)
        op.random = any(node.is_random for node in compound.nodes)
        for tensor, value in zip(result if compound.unpacks else [result], compound.outputs):
            value.requires_grad = isinstance(tensor, Tensor) and tensor.requires_grad

    def _close(
        self, changed_reads: int, op: Op, args: Args, name: str | None, result: Any
    ) -> Compound:
        start, changed_before = self._open.pop()
        unpacks = isinstance(result, list | tuple)
        results = result if unpacks else [result]
        values = map_leaves(
            lambda x: self.tape.value(x) if isinstance(x, Tensor) else self.tracked.find(x), args
        )
        outputs = [self.tape.value(item) for item in results if isinstance(item, Tensor)]
        compound = Compound(
            op, values, self.tape.nodes[start:], outputs, unpacks, name, user_line()
        )
        compound.grad_enabled = self.tape.grad_mode()
        if len(outputs) < len(results) or not all(isinstance(x, _PLAIN) for x in leaves(values)):
            compound.problem = "takes or returns something other than tensors and plain values"
        elif changed_reads > changed_before or torch_modes.autocast_is_on():
            compound.problem = "depends on a setting that the call changes, such as autocast"
        self._closed.append((start, compound))
        return compound

    def add(self, start: int, compound: Compound) -> None:
        self._closed.append((start, compound))

    def functions(self) -> list[Compound]:
        return [compound for _, compound in self._closed if compound.op.needs_autograd]

    def collapse(self, pin: Callable[..., None], *, functions: bool) -> None:
        """Replace the regions by single nodes. An op that cannot be one stays as it ran."""
        gone: set[Node] = set()
        for _, compound in sorted(
            reversed(self._closed), key=lambda each: (each[0], -len(each[1].nodes))
        ):
            if not gone.isdisjoint(compound.nodes) or (
                compound.op.needs_autograd and not functions
            ):
                continue
            problem = compound.problem or _problem(compound, self.tape.outside)
            if problem is None:
                self._replace(compound)
                gone.update(compound.nodes)
            elif compound.is_torchs:
                pin(*leaves(compound.args))
            elif compound.op.needs_autograd and any(
                value.requires_grad for value in compound.outputs
            ):
                where = compound.nodes[0].source if compound.nodes else None
                advice = "A replay could not give it its own backward."
                raise Unrecordable(
                    f"the autograd function {compound.op.name} {problem}", advice, where
                )
            else:
                self.tape.graph.log.append(
                    f"{compound.op.name} is not one node, because it {problem}"
                )

    def _replace(self, compound: Compound) -> None:
        graph, inner = self.tape.graph, set(compound.nodes)
        node = graph.add(compound.op, compound.args, [], before=compound.nodes[0])
        node.unpacks, node.grad_enabled = compound.unpacks, compound.grad_enabled
        node.source = compound.source
        # An op's own kernel has been followed, and so has stated what it demands of sizes.
        is_followed = not compound.is_torchs and not any(x.is_opaque for x in compound.nodes)
        node.is_opaque = node.varies and (compound.op.needs_autograd or not is_followed)
        owners: dict[Value, Value] = {}
        for value in compound.outputs:
            if value.root.node in inner:
                owners.setdefault(value.root, value)
        for old in reversed(compound.nodes):
            graph.remove(old)
        for root, owner in owners.items():
            if owner is not root:  # The result is a view of a tensor that only the op has seen.
                owner.base, owner.writers, root.base, root.writers = None, root.writers, owner, 0
        for value in compound.outputs:
            value.node = node
        node.outputs = compound.outputs
        graph.rename(node, compound.name or compound.op.name)


def _is_shaped_by_data(node: Node) -> bool:
    op, args = (node.op.overload and declared_form(node.op, node.args)) or (node.op, node.args)
    return bool(node.outputs) and holds(op.data_shaped, args)


def _problem(compound: Compound, outside: Container[Value]) -> str | None:
    inner, outputs = set(compound.nodes), set(compound.outputs)
    given = {leaf for leaf in leaves(compound.args) if isinstance(leaf, Value)}
    if len(outputs) < len(compound.outputs) or any(value.node not in inner for value in outputs):
        return "returns a tensor that it was given, or one tensor twice"
    if any(not same(value.type.offset, 0) and value.root.node in inner for value in outputs):
        return "returns a part of a larger tensor"
    for node in compound.nodes:
        if not compound.is_torchs and (
            node.op.guards or node.op.foreign or _is_shaped_by_data(node)
        ):
            return "depends on values that Python reads"
        if node.is_random and not compound.op.random:
            return "draws random numbers without declaring it"
        if any(value.root.node not in inner for value in node.written):
            return "writes to an argument"
        hidden = (v for v in node.inputs if v.node not in inner and v not in given)
        if any(value.node is not None or value in outside for value in hidden):
            return "uses a tensor that is not among its arguments"
        for value in node.outputs:
            if value not in outputs and (value.is_output or not inner.issuperset(value.uses)):
                return "keeps an intermediate result that is used later"
    return None if inner else "runs no op"

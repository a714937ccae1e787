"""One call on tensors without data, whose named sizes are symbols: its ops and its decisions."""

from __future__ import annotations

import contextlib
import inspect
import logging
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from eagertrace import ops
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.types import TensorType
from eagertrace.graph.runtime.probing import rehearsal
from eagertrace.ops import symbolic
from eagertrace.ops.fallback import fallback_op, pure_twin
from eagertrace.ops.private import (
    system,
    torch_autograd,
    torch_fakes,
    torch_modes,
    torch_ops,
    torch_tensors,
)
from eagertrace.ops.registry import Args, Op, leaves, map_leaves
from eagertrace.ops.variables.scope import Scope
from eagertrace.tracing import flags
from eagertrace.tracing.graph import Graph
from eagertrace.tracing.record.compounds import Compounds
from eagertrace.tracing.record.modules import Modules
from eagertrace.tracing.record.tape import Tape, Unrecordable
from eagertrace.tracing.sizes import terms
from eagertrace.tracing.sizes.spelling import Spelling, lstm_layer
from eagertrace.tracing.sizes.terms import Sizes, Term
from eagertrace.tracing.sources import Line, user_line
from eagertrace.tracing.watch.tracking import Tracked

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
LONGEST_NAME = 40  # Of a size that is worked out from others.
_PATCHING = system.new_lock()
_ASKING = ("torch", "torch.fx.experimental.symbolic_shapes")  # Where Python's questions pass.


class SizeCondition(NamedTuple):
    """Something about the sizes that held, and the line that asked."""

    term: Term
    line: Line | None


class Decisions(ShapeEnv):
    """Answers each question about sizes by the example, notes it, and concludes nothing from it.

    A plain `ShapeEnv` would take what a back end prefers for a fact, and no size for 1.
    """

    def __init__(self, forced: Mapping[Term, bool]) -> None:
        super().__init__(specialize_zero_one=False, allow_dynamic_output_shape_ops=False)
        self.forced = forced
        self.sizes: dict[Term, int] = {}
        self.branches: dict[Term, tuple[bool, Line | None]] = {}  # Python's, by question.
        self.required: list[SizeCondition] = []  # What torch's composite functions built on.
        self.in_kernel: list[Term] | None = None  # What the running kernel has asked.

    def named(self, name: str, size: int) -> Any:
        symbol = sympy.Symbol(name, integer=True, positive=True)
        self.sizes[symbol] = size
        return torch_fakes.symbolic_size(self, symbol, size)

    def evaluate_expr(self, term: Term, hint: Any = None, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if not term.free_symbols:
            return term
        answer = sympy.sympify(term.xreplace(self.sizes) if hint is None else hint)
        if answer not in (sympy.true, sympy.false):
            self.required.append(SizeCondition(sympy.Eq(term, answer, evaluate=False), user_line()))
        elif self.in_kernel is not None:
            self.in_kernel.append(term if answer else ~term)
        elif _is_asked_by_python():
            answer = sympy.sympify(self.forced.get(term, answer))
            self.branches.setdefault(term, (bool(answer), user_line()))
        elif not terms.is_incidental(held := term if answer else ~term):
            self.required.append(SizeCondition(held, user_line()))
        return answer


@contextlib.contextmanager
def _answering_plainly(decisions: Decisions) -> Iterator[None]:
    """Have a comparison whose answer is forced give a real bool.

    `length > 1 and flag` gives the comparison itself if it is false, and torch takes only a bool.
    """

    def plain(compare: Any) -> Any:
        def method(size: Any, other: Any) -> Any:
            result = compare(size, other)
            caller = sys._getframe(1).f_globals.get("__name__", "")
            is_ours = isinstance(result, torch.SymBool) and result.node.shape_env is decisions
            if is_ours and not caller.startswith(("torch._", "torch.fx")) and caller != "torch":
                return decisions.forced.get(result.node.expr, result)
            return result

        return method

    with _PATCHING, contextlib.ExitStack() as stack:
        for name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"):
            stack.callback(setattr, torch.SymInt, name, getattr(torch.SymInt, name))
            setattr(torch.SymInt, name, plain(getattr(torch.SymInt, name)))
        yield


def _is_asked_by_python() -> bool:
    """False for torch's C++, which calls the nodes of sizes directly, and its Python stand-ins."""
    frame: Any = inspect.currentframe()
    while frame.f_globals.get("__name__") != "torch.fx.experimental.sym_node":
        if (frame := frame.f_back) is None:
            return False
    passed = False
    while (module := str(frame.f_globals.get("__name__"))).endswith(
        ".sym_node"
    ) or module in _ASKING:
        passed |= module in _ASKING
        frame = frame.f_back
    return passed and not module.startswith("torch._")


class SymbolicTape(Tape):
    """Until the graph is finished, a size among a node's arguments is a term."""

    def __init__(self, name: str) -> None:
        super().__init__(Graph(name))
        self.shapes: dict[Value, list[Term]] = {}
        self.doubts: dict[Node, list[Term]] = {}  # What a node's shapes may depend on.
        self.custom: dict[Value, str] = {}  # The results of autograd functions, with their names.

    def value(self, tensor: Tensor) -> Value:
        if torch_fakes.is_fake(tensor) and self.find(tensor) is None:
            raise Unrecordable("it makes a tensor without an op", "Use torch ops.")
        value = super().value(tensor)
        if isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction):
            self.custom[value] = type(tensor.grad_fn).__name__.removesuffix("Backward")
        return value

    def describe(self, value: Value, tensor: Tensor) -> None:
        self.shapes[value] = shape = [term_of(size) for size in tensor.shape]
        sizes = [size if type(size) is int else _name(size) for size in shape]
        value.type = TensorType.named(tensor.dtype, sizes, tensor.device)


def term_of(leaf: Any) -> Any:
    """A plain number, where no size has a say in it."""
    if not isinstance(leaf, SYMBOLIC):
        return leaf
    term = leaf.node.expr
    return term if term.free_symbols else terms.fold(term, int, ops.calculate.kernel)


def _name(term: Term) -> str | None:
    return name if len(name := terms.text(term)) <= LONGEST_NAME or term.is_Symbol else None


class SizeFollower(torch_ops.DispatchMode):
    def __init__(self, name: str, forced: Mapping[Term, bool]) -> None:
        super().__init__()
        self.tape, self.decisions = SymbolicTape(name), Decisions(forced)
        self.modules, self.compounds = Modules(self.tape), Compounds(self.tape, Tracked(Scope()))
        self.fake_mode = torch_fakes.fake_mode(self.decisions)
        self.examples: dict[Value, Tensor] = {}  # The real tensor behind each input.
        self.roots: dict[int, nn.Module] = {}  # The outermost modules that ran.
        self._twins: dict[Value, Tensor] = {}  # Real tensors must not reach an op that writes.

    def input(self, name: str, example: Tensor, shape: list[Any]) -> Tensor:
        with self.fake_mode:
            tensor = torch.empty(shape, dtype=example.dtype, device=example.device)
        value = self.tape.graph.add_input(TensorType(), name)
        self.tape.describe(value, tensor)
        self.tape.bind(tensor.requires_grad_(example.requires_grad), value)
        self.examples[value] = example
        return tensor

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        thread = threading.get_ident()
        kept: dict[int, tuple[Any, Any]] = {}

        def starts(module: nn.Module, args: Any) -> None:
            if threading.get_ident() == thread:
                holders = [
                    vars(module),
                    *(x for x in vars(module).values() if type(x) in (dict, list)),
                ]
                for holder in holders:
                    kept.setdefault(id(holder), (holder, holder.copy()))
                self.modules.enter(module)
                self.roots[id(self.tape.module[0])] = self.tape.module[0]

        def ends(module: nn.Module, args: Any, result: Any) -> None:
            if threading.get_ident() == thread:
                self.modules.leave(result)

        def is_anothers(record: logging.LogRecord) -> bool:
            return record.thread != thread

        with contextlib.ExitStack() as stack:
            stack.callback(_put_back, kept)
            # Torch logs a traceback for each op that fails, which here is just a way not taken.
            log = logging.getLogger(type(self.fake_mode).__module__)
            log.addFilter(is_anothers)
            stack.callback(log.removeFilter, is_anothers)
            if self.decisions.forced:
                stack.enter_context(_answering_plainly(self.decisions))
            stack.enter_context(nn.modules.module.register_module_forward_pre_hook(starts))
            stack.enter_context(nn.modules.module.register_module_forward_hook(ends))
            stack.callback(setattr, symbolic.slot, "recorder", None)
            symbolic.slot.recorder = self
            stack.callback(torch.clear_autocast_cache)
            torch.clear_autocast_cache()
            stack.enter_context(flags.COMPILING.held(True))
            stack.enter_context(self.fake_mode)
            stack.enter_context(torch_fakes.python_dispatcher())
            stack.enter_context(Spelling())
            stack.enter_context(self)
            yield

    def __torch_dispatch__(
        self, overload: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not torch_ops.is_operator(overload):
            raise Unrecordable(f"it calls {overload}", "Higher-order ops are not recorded.")
        if overload.namespace in ("prim", "profiler"):
            return overload(*args, **kwargs)
        if torch_ops.is_composite(overload) and not overload.name().startswith("aten::sym_"):
            return torch_ops.run_composite(self, overload, args, kwargs)
        if torch_autograd.backward_number() >= 0:
            raise Unrecordable("it runs a backward", "Capture the forward pass, and train on that.")
        if overload is torch.ops.aten.mkldnn_rnn_layer.default and args[5].ndim == 3:
            with self:
                return lstm_layer(*args)
        op, tape = fallback_op(overload), self.tape
        tape.source = user_line()
        given = op.bind(*args, **kwargs)
        if overload is torch.ops.aten.lift_fresh.default and not torch_fakes.is_fake(args[0]):
            literal = tape.graph.add_constant(args[0], TensorType.of(args[0]), "literal")
            op = fallback_op(torch.ops.aten.clone.default)
            tape.bind(args[0], literal)
            given = op.bind(args[0])
        values = map_leaves(lambda x: tape.value(x) if isinstance(x, Tensor) else term_of(x), given)
        if torch.Tag.data_dependent_output in overload.tags and len(values) == 1:
            return self._read(values["input"])
        fakes = map_leaves(self._fake, given)
        self.decisions.in_kernel = asked = list[Term]()
        try:
            with torch_fakes.python_dispatcher():
                result = op.run(fakes)
        finally:
            self.decisions.in_kernel = None
        node = self._note(op, fakes, values, result)
        doubts = [term for term in dict.fromkeys(asked) if not terms.is_incidental(term)]
        if node is not None and doubts:
            tape.doubts[node] = doubts
        twins = zip(leaves(given), leaves(fakes))
        return next((real for real, fake in twins if fake is result and op.writes), result)

    def _fake(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or torch_fakes.is_fake(leaf):
            return leaf
        value = self.tape.value(leaf)
        if value not in self._twins:
            with torch.no_grad():
                self._twins[value] = torch.empty_strided(
                    leaf.shape, leaf.stride(), dtype=leaf.dtype, device=leaf.device
                )
        return self._twins[value]

    def _note(self, op: Op, fakes: Args, values: Args, result: Any) -> Node | None:
        tape = self.tape
        pairs = [(t, v) for t, v in zip(leaves(fakes), leaves(values)) if type(v) is Value]
        results = list(result) if isinstance(result, list | tuple) else [result]
        if torch.Tag.inplace_view in op.overload.tags:
            twin = pure_twin(op)
            if twin is None or pairs[0][1].node is None or op.name in ("set_", "resize_"):
                raise Unrecordable(f"it changes a shape with {op.name}", "Drop the underscore.")
            op = twin
        elif result is None or (op.writes and all(any(r is t for t, _ in pairs) for r in results)):
            results = []
        elif not any(isinstance(item, Tensor) for item in results):
            return None  # A question about metadata.
        node = tape.add(op, values, [TensorType()] * len(results))
        node.unpacks = isinstance(result, list | tuple)
        for tensor, value in zip(results, node.outputs):
            if isinstance(tensor, Tensor):
                tape.describe(value, tensor)
                storage = torch_tensors.storage_id(tensor)
                shared = (v.root for t, v in pairs if torch_tensors.storage_id(t) == storage)
                value.base = next(shared, None)
                tape.bind(tensor, value)
        return node

    def _read(self, value: Value) -> Any:
        """Python wants a tensor's value. It gets the example's, and the graph gets a check."""
        sizes = {
            term: size
            for each, example in self.examples.items()
            for term, size in zip(self.tape.shapes[each], example.shape)
        }
        with torch_modes.without_modes(), rehearsal(self.tape.graph, ()):
            known = {**self.examples, **self.tape.outside}
            known |= {each: each.data for each in self.tape.graph.constants}
            known = {each: x.clone() if each.is_written else x for each, x in known.items()}
            for node in self.tape.graph:
                result = node.op.run(map_leaves(lambda x: _actual(x, known, sizes), node.args))
                known.update(zip(node.outputs, result if node.unpacks else [result]))
            found = known[value].item()
        self.tape.check(value, found)
        return found

    # What ops tell

    def enter(self) -> None:
        self.compounds.enter(0)

    def leave(
        self, op: Op, args: tuple[Any, ...], kwargs: Args, name: str | None, result: Any
    ) -> None:
        self.compounds.leave_op(0, op, args, kwargs, name, result)


def _actual(leaf: Any, known: Mapping[Value, Any], sizes: Sizes) -> Any:
    if isinstance(leaf, sympy.Basic):
        return terms.fold(leaf, sizes.__getitem__, ops.calculate.kernel)
    return known[leaf] if type(leaf) is Value else leaf


def _put_back(kept: dict[int, tuple[Any, Any]]) -> None:
    """Modules must not be left holding tensors without data."""
    for holder, contents in kept.values():
        holder.clear()
        (holder.update if type(holder) is dict else holder.extend)(contents)

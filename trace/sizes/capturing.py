"""`capture(dynamic=...)`: which sizes are named, and for which values of them the graph holds."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.signature import Signature, Slot, build, describe, parts
from eagertrace.ops.private import torch_fakes
from eagertrace.tracing import flags
from eagertrace.tracing.explain import TraceError, message
from eagertrace.tracing.record.tape import Unrecordable
from eagertrace.tracing.sizes import terms
from eagertrace.tracing.sizes.finishing import fingerprint, finish
from eagertrace.tracing.sizes.following import SizeCondition, SizeFollower, term_of
from eagertrace.tracing.sizes.terms import Term
from eagertrace.tracing.sources import raising_line
from eagertrace.tracing.watch.arguments import parameter_names
from eagertrace.tracing.watch.listener import Obstacle

MAX_BRANCHES = 8  # Other ways through the code that are tried. Any further one becomes a check.
_KEEP_SYMBOLIC = (
    "Use x.shape[0] in place of len(x), keep sizes out of int(), range() and math, "
    "or leave this size out of `dynamic`."
)


Call = tuple[Any, tuple[Any, ...], dict[str, Any]]


def capture_with_named_sizes(name: str, call: Call, dynamic: Any) -> Graph:
    try:
        with flags.EXPORTING.held(True):
            return _Capture(name, call, dynamic).graph()
    except Unrecordable as refusal:
        text = message(name, Obstacle(*refusal.args), "cannot be captured with named sizes")
        raise TraceError(text) from refusal.__cause__


@dataclass
class _Followed:
    follower: SizeFollower
    results: list[Any]  # Values and terms.
    tree: Any

    def key(self, pinned: terms.Sizes) -> Hashable:
        return fingerprint(self.follower, self.results, pinned), repr(self.tree)


class _Capture:
    def __init__(self, name: str, call: Call, dynamic: Any) -> None:
        self.name, (self.target, self.args, self.kwargs) = name, call
        self.given = (
            dict(zip(parameter_names(self.target, len(self.args)), self.args)) | self.kwargs
        )
        self.tensors: list[Tensor] = []
        self.arguments = {key: describe(x, self._slot, _itself) for key, x in self.given.items()}
        names: dict[int, str] = {}
        for key, tree in self.arguments.items():
            for path, part in parts(tree):
                if isinstance(part, Slot):
                    names.setdefault(part.position, key + "".join(f"[{step!r}]" for step in path))
        self.inputs = [names[position] for position in range(len(self.tensors))]
        self.examples: dict[str, int] = {}  # The value of each named size.
        self.dims: list[dict[int, str]] = [{} for _ in self.tensors]
        if not isinstance(dynamic, Mapping):
            raise TypeError(f'dynamic is a dict, such as {{"x": {{0: "batch"}}}}, not {dynamic!r}.')
        for key, dims in dynamic.items():
            self._name_sizes(key, dims)
        self._branches_left = MAX_BRANCHES

    def _slot(self, tensor: Tensor) -> Slot:
        if not any(tensor is known for known in self.tensors):
            self.tensors.append(tensor)
        return Slot(next(n for n, known in enumerate(self.tensors) if known is tensor))

    def _name_sizes(self, key: str, dims: Any) -> None:
        """`key` is an input, or a parameter, which then stands for all the tensors in it."""
        # The items of `*args` are parameters of their own, named "args[0]" and so on.
        trees = [tree for name, tree in self.arguments.items() if name.partition("[")[0] == key]
        found = [part.position for tree in trees for _, part in parts(tree) if type(part) is Slot]
        if not (positions := [self.inputs.index(key)] if key in self.inputs else found):
            raise ValueError(f"dynamic names {key!r}, but the inputs are {', '.join(self.inputs)}.")
        if not isinstance(dims, Mapping) or not all(
            type(dim) is int and type(name) is str and name for dim, name in dims.items()
        ):
            raise TypeError(f'dynamic[{key!r}] is a dict, such as {{0: "batch"}}, not {dims!r}.')
        for position in positions:
            shape, input = self.tensors[position].shape, self.inputs[position]
            for dim, name in dims.items():
                if not -len(shape) <= dim < len(shape):
                    raise ValueError(f"{input} has {len(shape)} dimensions, so none is {dim}.")
                if not shape[dim]:
                    raise ValueError(f"{name} is 0 in {input}, but a named size is at least 1.")
                if self.examples.setdefault(name, shape[dim]) != shape[dim]:
                    raise ValueError(
                        f"{name} is {self.examples[name]}, but {shape[dim]} in {input}."
                    )
                self.dims[position][dim % len(shape)] = name

    def graph(self) -> Graph:
        # The one real call has the effects that capturing has, and fills lazy modules and caches.
        self.target(*self.args, **self.kwargs)
        # A size of 1, or one that happens to equal another, makes torch take short cuts.
        first = {name: 7 if size == 1 else size for name, size in self.examples.items()}
        second = {name: 2 * size for name, size in self.examples.items()}
        try:
            return self._graph_from(first)
        except Unrecordable as refusal:
            try:
                return self._graph_from(second)
            except Unrecordable:
                raise refusal from refusal.__cause__

    def _graph_from(self, sizes: dict[str, int]) -> Graph:
        followed = self._follow(sizes, {})
        decisions, tape = followed.follower.decisions, followed.follower.tape
        doubts = [SizeCondition(x, node.source) for node, each in tape.doubts.items() for x in each]
        equalities = [each for each in doubts if isinstance(each.term, sympy.Equality)]
        _refuse_fixed([*decisions.required, *equalities], decisions.sizes)
        self._branches_left = MAX_BRANCHES
        conditions = [*decisions.required, *self._explore(sizes, followed, followed, {}, [])]
        _refuse_fixed(conditions, decisions.sizes)
        example = {symbol: self.examples[str(symbol)] for symbol in decisions.sizes}
        for term, line in conditions:
            if not terms.holds(term, example):
                reason = f"it treats the example unlike sizes with {terms.text(term)}"
                raise Unrecordable(reason, "Capture it on an example with larger sizes.", line)
        graph = finish(followed.follower, self.target, followed.results, conditions)
        arguments = {key: describe(value, self._slot) for key, value in self.given.items()}
        inputs = [value.name for value in graph.inputs]
        graph.interface.signature = signature = Signature(inputs, arguments, followed.tree)
        graph.interface.call, graph.interface.feed = signature.call, signature.feed
        return graph

    def _explore(
        self,
        sizes: dict[str, int],
        followed: _Followed,
        main: _Followed,
        forced: dict[Term, bool],
        turns: list[Term],
    ) -> list[SizeCondition]:
        """Take each of Python's branches on sizes the other way. It matters if the graph differs.

        `turns` are the conditions by which the way to `followed` left that of the example.
        """
        conditions, taken = [], dict(forced)
        for question, (answer, line) in followed.follower.decisions.branches.items():
            if question in forced:
                continue
            other_way, other_turns = (
                taken | {question: not answer},
                [*turns, ~question if answer else question],
            )
            self._branches_left -= 1
            try:
                other = self._follow(sizes, other_way) if self._branches_left >= 0 else None
            except Unrecordable:
                other = None
            pinned = terms.pinned_by(other_turns)
            if other is not None and other.key(pinned) == main.key(pinned):
                conditions += self._explore(sizes, other, main, other_way, other_turns)
            else:
                conditions.append(SizeCondition(sympy.Or(*(~turn for turn in other_turns)), line))
            taken[question] = answer
        return conditions

    def _follow(self, sizes: dict[str, int], forced: dict[Term, bool]) -> _Followed:
        has_gradients = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
            follower = SizeFollower(self.name, forced)
            symbols = {name: follower.decisions.named(name, size) for name, size in sizes.items()}
            fakes = [
                follower.input(
                    name, x, [symbols.get(dims.get(d, ""), n) for d, n in enumerate(x.shape)]
                )
                for name, x, dims in zip(self.inputs, self.tensors, self.dims)
            ]
            given = {
                key: build(tree, fakes) if _has_slots(tree) else self.given[key]
                for key, tree in self.arguments.items()
            }
            args = list(given.values())[: len(self.args)]
            try:
                with follower.following():
                    result = self.target(*args, **{key: given[key] for key in self.kwargs})
            except Unrecordable as refusal:
                raise Unrecordable(*refusal.args[:2], raising_line(refusal)) from None
            except Exception as error:
                raise _refusal(error) from error
        results: list[Any] = []

        def slot(item: Any) -> Any:
            found = follower.tape.value(item) if isinstance(item, Tensor) else term_of(item)
            if isinstance(found, int | float):
                return found
            if found not in results:
                results.append(found)
            return Slot(results.index(found))

        return _Followed(follower, results, describe(result, slot, _itself))


def _itself(item: Any) -> Any:
    return item


def _has_slots(tree: Any) -> bool:
    return any(isinstance(part, Slot) for _, part in parts(tree))


def _refuse_fixed(conditions: list[SizeCondition], sizes: terms.Sizes) -> None:
    for term, line in conditions:
        if (symbol := terms.fixed_by(term, sizes)) is not None:
            raise Unrecordable(f"it fixes the size {symbol}", _KEEP_SYMBOLIC, line)


def _refusal(error: Exception) -> Unrecordable:
    """The real call went well, so the error comes of the sizes or of there being no data."""
    line = raising_line(error)
    if torch_fakes.needs_data(error):
        return Unrecordable("a shape in it depends on values", "Use masks and torch.where.", line)
    cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.200}"
    return Unrecordable(
        f"it fixes a size, or cannot do without data ({cause})", _KEEP_SYMBOLIC, line
    )

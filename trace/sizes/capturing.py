"""`capture(dynamic=...)`: record with variables for the named sizes, and settle the conditions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, cast

from eagertrace.graph.ir.graph import AnyGraph, Graph
from eagertrace.graph.ir.opening import opened
from eagertrace.ops.variables.expressions import Expr, Variable, evaluated
from eagertrace.ops.variables.open_scope import OpenScope
from eagertrace.ops.variables.scope import Condition
from eagertrace.tracing import flags
from eagertrace.tracing.explain import TraceError, message
from eagertrace.tracing.record.tape import Unrecordable
from eagertrace.tracing.sizes.branches import BranchSearch, Turns, is_equation
from eagertrace.tracing.sizes.fingerprints import moved
from eagertrace.tracing.sizes.trials import KEEP_GENERAL, ExampleCall, SizeTrial
from eagertrace.tracing.watch.listener import Obstacle
from eagertrace.tracing.watch.named_sizes import Dynamic


def capture_with_named_sizes(
    empty: AnyGraph, call: tuple[Any, Any, Any], dynamic: Dynamic
) -> AnyGraph:
    example = ExampleCall(empty, call, dynamic)
    target, args, kwargs = call
    with flags.EXPORTING.held(True):
        # The one real call has the effects that capturing has, and fills lazy modules and caches.
        target(*args, **kwargs)
        try:
            with flags.COMPILING.held(True):
                return cast(AnyGraph, _general_graph(example))
        except Unrecordable as refusal:
            text = message(
                empty.name, Obstacle(*refusal.args), "cannot be captured with named sizes"
            )
            raise TraceError(text) from refusal.__cause__


def _general_graph(example: ExampleCall) -> Graph:
    """The graph of the first trial that needs no equation of sizes, or else the better of two."""
    refusals: list[Unrecordable] = []
    equations: dict[Graph, int] = {}
    for sizes in _sizes_to_try(example.sizes):
        try:
            trial = example.record(sizes)
            _refuse_fixed(trial.scope)
            graph = _settled(trial, example)
        except Unrecordable as refusal:
            refusals.append(refusal)
            continue
        equations[graph] = sum(map(is_equation, trial.scope.conditions))
        if not equations[graph] or len(equations) == 2:
            break
    if not equations:
        raise refusals[0]
    return min(reversed(equations), key=equations.__getitem__)


def _sizes_to_try(example: Mapping[str, int]) -> list[dict[str, int]]:
    """A size of 1, or one that happens to equal another, makes torch take short cuts."""
    roomy = {name: 7 if size == 1 else size for name, size in example.items()}
    least = {name: max(size, 2) for name, size in example.items()}
    halved = {name: max(size // 2, 2) for name, size in example.items()}
    trials = [
        _distinct(roomy, lambda size: size + 2),
        _distinct({name: 2 * size for name, size in roomy.items()}, lambda size: size + 2),
        _distinct(least, lambda size: 2 * size),  # For code that needs multiples of something,
        _distinct(halved, lambda size: size + 1),  # or takes nothing beyond the example,
        least,  # or needs sizes to be equal.
    ]
    return [sizes for index, sizes in enumerate(trials) if sizes not in trials[:index]]


def _distinct(sizes: Mapping[str, int], following: Callable[[int], int]) -> dict[str, int]:
    found: dict[str, int] = {}
    for name, size in sizes.items():
        while size in found.values():
            size = following(size)
        found[name] = size
    return found


def _settled(trial: SizeTrial, example: ExampleCall) -> Graph:
    graph, scope = trial.graph, trial.scope
    for turns in BranchSearch(trial, example.record).wrong_ways():
        _forbid(scope, turns)
    _refuse_fixed(scope)
    if trial.layout_shows:
        scope.conditions |= scope.layout_conditions
    values = {v: example.sizes[v.name] for v in scope.variables if v.name in example.sizes}
    for test, line, _ in scope.conditions.values():
        if not test.stage and not evaluated(test, values):
            reason = f"it treats the example unlike sizes with {test}"
            raise Unrecordable(reason, "Capture it on an example with larger sizes.", line)
    graph = opened(graph, checks_strides=trial.layout_shows)
    signature = graph.interface.signature
    assert signature is not None
    graph.interface.call, graph.interface.feed = signature.call, signature.feed
    return graph


def _forbid(scope: OpenScope, turns: Turns) -> None:
    """Add the condition that not all of these branches are taken."""
    by_name = {variable.name: variable for variable in scope.variables}
    tests = []
    for function, *operands, _ in (turn.opposite for turn in turns):
        a, b = (moved(each, scope, lambda v: by_name[v.name]) for each in operands)
        tests.append(scope.calculate(function, a, b))
    test = functools.reduce(functools.partial(scope.calculate, operator.or_), tests)
    if isinstance(test, Expr):
        scope.conditions.setdefault(test, Condition(test, turns[-1].line))


def _refuse_fixed(scope: OpenScope) -> None:
    for test, line, _ in scope.conditions.values():
        # One among three or more sizes, such as `total == past + length`, leaves them room.
        if is_equation(test) and len(test.variables) < 3:
            for variable in sorted(test.variables, key=lambda each: each.number):
                if not _leaves_room(test, variable):
                    raise Unrecordable(f"it fixes the size {variable}", KEEP_GENERAL, line)


def _leaves_room(equation: Expr, size: Variable) -> bool:
    """Whether it holds for another value of this size nearby, or with all its sizes doubled."""
    nearby = range(max(size.hint - 64, 1), size.hint + 65)
    changes = [{size: other} for other in nearby if other != size.hint]
    changes.append({each: 2 * each.hint for each in equation.variables})
    return any(evaluated(equation, change) for change in changes)

"""Python's branches on sizes. One needs no condition if its other side makes the same calls."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from eagertrace.ops.variables.expressions import Applied, Expr, evaluated, expressions_in
from eagertrace.ops.variables.open_scope import Branch
from eagertrace.tracing.record.tape import Unrecordable
from eagertrace.tracing.sizes.fingerprints import CommonSizes, fingerprint
from eagertrace.tracing.sizes.trials import SizeTrial

MAX_TRIALS = 8  # Other ways through the code that are tried. Any further one becomes a condition.
_REACH = 64  # How much larger than the example's a size may be made to get to another way.

Sizes = Mapping[str, int]
Turns = list[Branch]  # The branches by which a way through the code leaves that of the example.


class BranchSearch:
    def __init__(self, main: SizeTrial, record: Callable[[Sizes], SizeTrial]) -> None:
        self._main, self._record = main, record
        self._trials_left = MAX_TRIALS
        tests: list[Any] = [test for test in main.scope.conditions if is_equation(test)]
        self._equations = [Branch(operator.eq, test.args[0], test.args[1], None) for test in tests]

    def wrong_ways(self) -> list[Turns]:
        """The graph is right unless all the branches of one of these are taken."""
        return list(self._from(self._main, [], []))

    def _from(self, trial: SizeTrial, taken: list[Branch], turns: Turns) -> Iterator[Turns]:
        """`taken` are all the branches that lead to this trial."""
        for branch in trial.scope.branches:
            is_settled = not isinstance(branch.a - branch.b, Expr)  # By a later equation.
            if is_settled or _key(branch) in map(_key, taken):
                continue
            way, other_turns = [*taken, branch.opposite], [*turns, branch.opposite]
            other = self._try(_sizes_for(way, trial.sizes, self._equations))
            common = CommonSizes(way)
            ones = {name: 1 for name, size in (other.sizes if other else {}).items() if size == 1}
            common.fix(ones)
            if other is not None and self._serves(other, common):
                # A size of 1 is a constant in a trial, so that trial tells nothing of others.
                for name in ones.keys() - common.fixed.keys():
                    yield [*other_turns, Branch(operator.ne, self._size(name), 1, branch.line)]
                yield from self._from(other, way, other_turns)
            else:
                yield other_turns
            taken = [*taken, branch]

    def _size(self, name: str) -> Any:
        return next(each for each in self._main.scope.variables if each.name == name)

    def _try(self, sizes: Sizes | None) -> SizeTrial | None:
        if sizes is None or not self._trials_left:
            return None
        self._trials_left -= 1
        try:
            return self._record(sizes)
        except Unrecordable:
            return None

    def _serves(self, other: SizeTrial, common: CommonSizes) -> bool:
        main = self._main
        if main.layout_shows or other.layout_shows:  # Fingerprints take no account of layout.
            return False
        needed, known = ({*map(common.key, each.scope.conditions)} for each in (other, main))
        is_covered = needed <= {*known, common.key(True)}
        return is_covered and fingerprint(other, common) == fingerprint(main, common)


def is_equation(test: Expr) -> bool:
    is_on_sizes = not test.stage and all(type(each.hint) is int for each in test.variables)
    return is_on_sizes and type(test) is Applied and test.function is operator.eq


def _key(branch: Branch) -> tuple[Any, str]:
    return branch.function, str(branch.a - branch.b)


def _sizes_for(way: list[Branch], near: Sizes, equations: list[Branch]) -> Sizes | None:
    """The nearest sizes with which Python takes these branches. 1 comes last."""
    last: Expr = way[-1].a - way[-1].b
    names = sorted(variable.name for variable in last.variables if variable.name in near)
    changes = [
        {name: size}
        for name in names
        for size in sorted(range(2, near[name] + _REACH), key=lambda n: abs(n - near[name]))
    ]
    for count in range(1, len(names) + 1):
        changes += (dict.fromkeys(some, 1) for some in itertools.combinations(names, count))
    # One size may be the sum of others, as a mask's length is of the cache's and the input's.
    changes += [
        {**change, other: size}
        for change in changes
        for other in sorted(near.keys() - change.keys())
        for step in [sum(change[name] - near[name] for name in change)]
        for size in (near[other] + step, near[other] - step)
        if size > 1
    ]
    candidates = ({**near, **change} for change in changes)
    facts = [*way, *equations]
    fitting = (each for each in candidates if all(_holds(fact, each) for fact in facts))
    return next(fitting, None)


def _holds(branch: Branch, sizes: Sizes) -> bool:
    sides = branch.a, branch.b
    variables = {v for side in expressions_in(sides) for v in side.variables}
    values = {v: sizes[v.name] for v in variables if v.name in sizes}
    try:
        return branch.function(*(evaluated(side, values) for side in sides))
    except (ArithmeticError, ValueError):
        return False

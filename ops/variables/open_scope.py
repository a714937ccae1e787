"""The scope of a graph that is to stand alone, with no Python to record again at another size.

It has to serve sizes of 1 as well, so nothing is simplified on the ground that a size is larger.
It runs on torch's kernels, which lay out their results as they see fit. So two kinds of condition
are set aside, for the caller to decide on: those that only choose a layout, and Python's branches.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from eagertrace.ops.variables.algebra import is_integer
from eagertrace.ops.variables.expressions import Expr, Variable, hint
from eagertrace.ops.variables.scope import OPPOSITES, Asker, Condition, Line, Scope

Fact = tuple[Any, Any]  # A comparison, and what it compares with 0.


class Branch(NamedTuple):
    """Python has gone on as if `function(a, b)` held."""

    function: Any
    a: Any
    b: Any
    line: Line | None

    @property
    def opposite(self) -> "Branch":
        return self._replace(function=OPPOSITES[self.function])


class OpenScope(Scope):
    def __init__(self, where: Callable[[], Line | None]) -> None:
        super().__init__(where)
        self.branches: list[Branch] = []
        self.layout_conditions: dict[Expr, Condition] = {}
        self._sizes: dict[Expr, None] = {}

    def require_size(self, size: Any) -> None:
        if isinstance(size, Expr) and size.hint >= 2:
            # One that is worked out may come to 0, as that of `x[1:]` does.
            super().compare(operator.ge, size, 1 if type(size) is Variable else 0)
            self._sizes[size] = None
        else:
            self.pin(size)

    def compare(self, function: Any, a: Any, b: Any) -> bool:
        a, b = self.resolve(a), self.resolve(b)
        if not (is_integer(a) and is_integer(b)):
            return super().compare(function, a, b)
        answer = bool(function(hint(a), hint(b)))
        holding = function if answer else OPPOSITES[function]
        difference = self.simplified(operator.sub, (a, b))
        if self._proves(holding, difference):
            return answer
        if self.asker is Asker.PYTHON and not difference.stage:
            with self._supposing([(each.function, each.a - each.b) for each in self.branches]):
                is_new = not self._proves(holding, difference)
            if is_new:
                self.branches.append(Branch(holding, a, b, self.where()))
            return answer
        if self.asker is Asker.SHORT_CUT or self._only_tells_from_one(holding, difference):
            test = self.applied(holding, (a, b), True)
            self.layout_conditions.setdefault(test, Condition(test, self.where()))
            return answer
        return super().compare(function, a, b)

    def _only_tells_from_one(self, function: Any, difference: Expr) -> bool:
        """Torch asks whether a size is 1 to broadcast it or to leave its stride out of account.

        What it does otherwise is right for 1 too. The exception, `squeeze`, asks another way.
        """
        is_above_one = function is operator.gt and difference + 1 in self._sizes
        if self.asker is not Asker.TORCH or not (function is operator.ne or is_above_one):
            return False
        return self._holds_from(2, function, difference) and not (
            self._holds_from(1, function, difference)  # Then it tells a size from 0.
        )

    def _holds_from(self, least: int, function: Any, difference: Expr) -> bool:
        with self._supposing([(operator.ge, size - least) for size in self._sizes]):
            return self._proves(function, difference)

    @contextlib.contextmanager
    def _supposing(self, facts: list[Fact]) -> Iterator[None]:
        before = self._known, self._bounds, self._not_zero
        self._known, self._bounds, self._not_zero = dict(self._known), {}, set(self._not_zero)
        try:
            for function, difference in facts:
                self.suppose(function, difference)
            yield
        finally:
            self._known, self._bounds, self._not_zero = before

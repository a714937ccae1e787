"""The variables of one graph, and the conditions on them under which the graph is right."""

import contextlib
import enum
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from eagertrace.ops.variables import polynomials
from eagertrace.ops.variables.algebra import Algebra, is_integer
from eagertrace.ops.variables.expressions import (
    Applied,
    Expr,
    Polynomial,
    Undecided,
    Variable,
    hint,
)
from eagertrace.ops.variables.polynomials import Bounds, terms_of
from eagertrace.ops.variables.predicates import identical
from eagertrace.ops.variables.text import text

Line = tuple[str, int]  # The user's file and line.
OPPOSITES = {operator.lt: operator.ge, operator.le: operator.gt, operator.eq: operator.ne}
OPPOSITES |= {opposite: function for function, opposite in OPPOSITES.items()}
# Where `a - b` lies if a comparison of integers holds.
_DIFFERENCES: dict[Any, Bounds] = {
    operator.lt: (-math.inf, -1),
    operator.le: (-math.inf, 0),
    operator.eq: (0, 0),
    operator.ge: (0, math.inf),
    operator.gt: (1, math.inf),
}
COMPARISONS = frozenset(OPPOSITES)


class Asker(enum.Enum):
    """Who compares expressions. It matters only to an `OpenScope`."""

    OTHER = enum.auto()
    PYTHON = enum.auto()  # A comparison in the code that is watched.
    TORCH = enum.auto()  # Its C++, or a shape rule.
    SHORT_CUT = enum.auto()  # Its C++, about a short cut that it does not take and can do without.


class Condition(NamedTuple):
    test: Expr  # True in every call that the graph serves.
    line: Line | None
    pinned: Expr | None = None  # What it holds to one value, if that is why it is there.


def _stage_of(number: Any) -> int:
    return number.stage if isinstance(number, Expr) else 0


class Scope(Algebra):
    """Until it is closed, a question about an expression adds the condition that answers it."""

    def __init__(self, where: Callable[[], Line | None] = lambda: None) -> None:
        super().__init__()
        self.where, self.asker = where, Asker.OTHER
        self.variables: list[Variable] = []
        self.conditions: dict[Expr, Condition] = {}  # In order: one may protect the next.
        self._closed_from: float = math.inf  # The first stage that takes no further conditions.
        self.settled: set[Variable] = set()  # Late ones that are known to keep their value.
        self._stages = 0
        self._equals: dict[Expr, Any] = {}  # What conditions have shown an atom to be.
        self._resolved: dict[Expr, Any] = {}
        self._not_zero: set[Expr] = set()

    def variable(self, value: Any, origin: str, name: str = "", *, is_late: bool = False) -> Any:
        """A new variable. One that `is_late` is read while the graph runs."""
        self._stages += is_late
        name = name or f"s{len(self.variables)}"
        self.variables.append(Variable(self, value, name, origin, self._stages * is_late))
        return self.variables[-1]

    @contextlib.contextmanager
    def asked_by(self, asker: Asker) -> Iterator[None]:
        before, self.asker = self.asker, asker
        try:
            yield
        finally:
            self.asker = before

    def calculate(self, function: Any, *args: Any) -> Any:
        return self.simplified(function, tuple(map(self.resolve, args)))

    def compare(self, function: Any, a: Any, b: Any) -> bool:
        a, b = self.resolve(a), self.resolve(b)
        answer = bool(function(hint(a), hint(b)))
        if not (is_integer(a) and is_integer(b)):
            test = self.applied(function, (a, b), answer)
            self.require(test if answer else self.applied(operator.not_, (test,), True))
            return answer
        function = function if answer else OPPOSITES[function]
        difference = self.simplified(operator.sub, (a, b))
        if not self._proves(function, difference):
            is_early = difference.stage < max(_stage_of(a), _stage_of(b))  # Late parts cancel.
            self.require(self.applied(function, (difference, 0) if is_early else (a, b), True))
            self._assume(function, difference)
        return answer

    def pin(self, number: Any) -> Any:
        """The value in the recorded call, which the graph now depends on."""
        number = self.resolve(number)
        if not isinstance(number, Expr):
            return number
        function = operator.eq if type(number.hint) is int else identical
        self.require(self.applied(function, (number, number.hint), True), pinned=number)
        if function is operator.eq:
            self._assume(function, number - number.hint)
        else:
            self._equate(number, number.hint)
        return number.hint

    def settle(self, variable: Variable) -> None:
        """Something other than a condition holds a variable to its value, so nobody reads it."""
        self.settled.add(variable)
        self._equate(variable, variable.hint)

    def require_size(self, size: Any) -> None:
        """A tensor has this size. Layout and broadcasting differ at 0 and 1, so those stay."""
        if isinstance(size, Expr) and not self.compare(operator.ge, size, 2):
            self.pin(size)

    def size(self, value: int, origin: str, name: str = "", *, is_late: bool = False) -> Any:
        """A new variable for a size or a stride that is read from a tensor."""
        variable = self.variable(value, origin, name, is_late=is_late)
        self.learn(variable, (0, 2**63 - 1))
        self.require_size(variable)
        return variable

    def require(self, test: Any, pinned: Expr | None = None) -> None:
        if isinstance(test, Expr) and test not in self.conditions:
            if test.stage >= self._closed_from:
                raise Undecided(f"it depends on whether {test}")
            self.conditions[test] = Condition(test, self.where(), pinned)

    def resolve(self, number: Any) -> Any:
        """The same number, without the atoms that conditions have shown to equal others."""
        if not self._equals or not isinstance(number, Expr):
            return number
        if number not in self._resolved:
            self._resolved[number] = self._without_equals(number)
        return self._resolved[number]

    def is_free(self, variable: Variable) -> bool:
        """Whether it is neither pinned nor given by others. It may have become `4 * (h // 4)`."""
        number = self.resolve(variable)
        return isinstance(number, Expr) and variable in number.variables

    def close(self, stage: int = 0) -> None:
        """Take no further conditions from this stage on, since its checks have been written."""
        for part, limits in list(self._known.items()):
            if _stage_of(self.resolve(part)) == part.stage:  # Or it would be known too early.
                self.learn(self.resolve(part), limits)
        resolved = ((each, self.resolve(each)) for each in self._not_zero)
        self._not_zero = {new for old, new in resolved if _stage_of(new) == _stage_of(old)}
        self._closed_from, self.where = stage, lambda: None

    def text(self, number: Any) -> str:
        return text(number)

    def _without_equals(self, number: Expr) -> Any:
        if number in self._equals:
            return self.resolve(self._equals[number])
        if type(number) is Polynomial:
            return self.polynomial(polynomials.substituted(number.terms, self.resolve))
        is_fixed = type(number) is Applied and all(map(self._is_fixed, number.variables))
        return number.hint if is_fixed else number

    def _is_fixed(self, variable: Variable) -> bool:
        return variable in self._equals and not isinstance(self._equals[variable], Expr)

    def _proves(self, function: Any, difference: Any) -> bool:
        low, high = self.bounds(difference)
        if function is operator.ne:
            return low > 0 or high < 0 or not {difference, -difference}.isdisjoint(self._not_zero)
        return _DIFFERENCES[function][0] <= low and high <= _DIFFERENCES[function][1]

    def suppose(self, function: Any, difference: Any) -> None:
        """Take it as a fact that an integer compares with 0 in this way."""
        if function is operator.ne:
            low, high = self.bounds(difference)
            self._not_zero.add(difference)
            self.learn(difference, (1 if low == 0 else low, -1 if high == 0 else high))
        else:
            self.learn(difference, _DIFFERENCES[function])

    def _assume(self, function: Any, difference: Any) -> None:
        self.suppose(function, difference)
        if function is operator.eq:
            self._solve(difference)

    def _solve(self, zero: Expr) -> None:
        """Use an equation to get rid of one atom: the youngest that it gives without division."""
        terms = terms_of(zero)
        common = math.gcd(*terms.values())
        terms = {monomial: coefficient // common for monomial, coefficient in terms.items()}
        atoms = [atom for monomial in terms for atom in monomial]
        for atom in sorted(set(atoms), key=lambda each: -each.number):
            is_alone = abs(terms.get((atom,), 0)) == 1 and sum(each is atom for each in atoms) == 1
            # A number must not wait for one that is read after it.
            if is_alone and atom.stage == zero.stage:
                rest = self.polynomial(polynomials.added({(atom,): 1}, terms, -terms[atom,]))
                self._pass_on(self.bounds(atom), rest, is_early=_stage_of(rest) < atom.stage)
                return self._equate(atom, rest)

    def _pass_on(self, limits: Bounds, number: Any, *, is_early: bool) -> None:
        """Code relies on what is known of a number as soon as it has it, so it is checked then."""
        if is_early:
            for function, end in zip((operator.ge, operator.le), limits):
                if math.isfinite(end):
                    self.compare(function, number, int(end))
        self.learn(number, limits)

    def _equate(self, atom: Expr, value: Any) -> None:
        self._equals[atom] = value
        self._resolved.clear()

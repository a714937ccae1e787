"""Expressions: numbers that are known only when a graph runs.

Code that was written for plain numbers works on them. Arithmetic gives further expressions. A
comparison gives a plain bool: while a call is recorded, the answer at that call's values, which
becomes a condition of the graph; afterwards, what the conditions prove, or else `Undecided`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any


class Undecided(Exception):
    """The answer differs between calls that the graph serves."""


def _arithmetic(function: Callable[..., Any], *, swapped: bool = False) -> Callable[..., Any]:
    def apply(self: Expr, other: Any) -> Any:
        if not isinstance(other, _NUMBERS):
            return NotImplemented
        return self.scope.calculate(function, *((other, self) if swapped else (self, other)))

    return apply


def _comparison(function: Callable[..., Any]) -> Callable[..., Any]:
    def compare(self: Expr, other: Any) -> Any:
        if not isinstance(other, _NUMBERS):
            return NotImplemented
        return self.scope.compare(function, self, other)

    return compare


class Expr:
    """Within a scope, expressions that are written alike are one object."""

    __slots__ = ("hint", "number", "scope", "stage", "typical", "variables")

    def __init__(self, scope: Any, hint: Any, variables: frozenset[Variable]) -> None:
        self.scope = scope
        self.hint = hint  # Its value in the recorded call.
        self.typical: Any = None  # What `typical` gives, once it has been asked.
        self.variables = variables
        self.number: int = next(scope.numbers)  # Orders them by age.
        # 0 if it is known before the graph runs. Else the graph has to read so many numbers first.
        self.stage: int = max((each.stage for each in variables), default=0)

    @property
    def operands(self) -> tuple[Any, ...]:
        return ()

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, swapped=True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, swapped=True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, swapped=True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, swapped=True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, swapped=True)
    __truediv__ = _arithmetic(operator.truediv)
    __rtruediv__ = _arithmetic(operator.truediv, swapped=True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, swapped=True)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __hash__ = object.__hash__
    __array_ufunc__ = None

    def __neg__(self) -> Any:
        return self.scope.calculate(operator.neg, self)

    def __abs__(self) -> Any:
        return self.scope.calculate(abs, self)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return operator.index(self.scope.pin(self))

    def __int__(self) -> int:
        return int(self.scope.pin(self))

    def __float__(self) -> float:
        return float(self.scope.pin(self))

    def __repr__(self) -> str:
        return self.scope.text(self)


class Variable(Expr):
    """A number that each call supplies."""

    __slots__ = ("name", "origin")

    def __init__(self, scope: Any, hint: Any, name: str, origin: str, stage: int) -> None:
        super().__init__(scope, hint, frozenset())
        self.variables, self.stage = frozenset({self}), stage
        self.name = name
        self.origin = origin  # Where it is read, as the user would write that: "x.shape[0]".


class Applied(Expr):
    """A call of a pure function. Its arguments are expressions and constants."""

    __slots__ = ("args", "function")

    def __init__(self, scope: Any, hint: Any, function: Any, args: tuple[Any, ...]) -> None:
        super().__init__(scope, hint, _variables_of(args))
        self.function, self.args = function, args

    @property
    def operands(self) -> tuple[Any, ...]:
        return self.args


Monomial = tuple[Expr, ...]  # A product of integers that are no polynomials, the oldest first.
Terms = dict[Monomial, int]


class Polynomial(Expr):
    """Python's integers are exact, so their sums and products may be kept in one normal form."""

    __slots__ = ("terms",)

    def __init__(self, scope: Any, hint: int, terms: Terms) -> None:
        self.terms = terms
        super().__init__(scope, hint, _variables_of(self.operands))

    @property
    def operands(self) -> tuple[Any, ...]:
        return tuple(dict.fromkeys(atom for monomial in self.terms for atom in monomial))


_NUMBERS = (Expr, int, float)
_SEQUENCES = (list, tuple)
_TYPICAL = 32  # The least that a variable is taken to be, where code is tuned for its size.


def _variables_of(items: tuple[Any, ...]) -> frozenset[Variable]:
    return frozenset().union(*(item.variables for item in items if isinstance(item, Expr)))


def hint(item: Any) -> Any:
    """The value in the recorded call, also of a list or tuple. It is for choices of speed alone."""
    cls = type(item)
    if cls is int:
        return item
    if cls is tuple or cls is list:
        return cls([each if type(each) is int else hint(each) for each in item])
    return item.hint if isinstance(item, Expr) else item


def evaluated(item: Any, values: Mapping[Any, Any]) -> Any:
    """The value for these values of variables. Any other variable has its hint."""
    if type(item) is Applied:
        return item.function(*(evaluated(each, values) for each in item.args))
    if type(item) is Polynomial:
        terms = item.terms.items()
        return sum(c * math.prod(evaluated(x, values) for x in monomial) for monomial, c in terms)
    return values.get(item, item.hint) if isinstance(item, Expr) else item


def typical(number: Any) -> Any:
    """A size to tune for. The recorded call's may have been unusually small."""
    if not isinstance(number, Expr):
        return number
    if number.typical is None:
        number.typical = _typical(number)
    return number.typical


def _typical(number: Expr) -> Any:
    sizes = {v: max(v.hint, _TYPICAL) for v in number.variables if type(v.hint) is int}
    try:
        return max(evaluated(number, sizes), number.hint)  # A difference may have shrunk to 0.
    except (ArithmeticError, LookupError):
        return number.hint


def expressions_in(item: Any) -> Iterator[Expr]:
    """Those in nested lists and tuples."""
    if isinstance(item, Expr):
        yield item
    elif isinstance(item, _SEQUENCES):
        for each in item:
            if type(each) is not int:
                yield from expressions_in(each)


def varies(*items: Any) -> bool:
    return next(expressions_in(items), None) is not None


def same(a: Any, b: Any) -> bool:
    """Whether two numbers, or nested tuples of them, are written alike, and so always equal."""
    if a is b:
        return True
    if type(a) is int and type(b) is int:
        return a == b
    if isinstance(a, _SEQUENCES) and isinstance(b, _SEQUENCES):
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    return not (isinstance(a, Expr) or isinstance(b, Expr)) and bool(a == b)


def is_one(size: Any) -> bool:
    """A size that varies is treated as any other that is not 1, even if it happens to be."""
    return (type(size) is int or not isinstance(size, Expr)) and size == 1


def exact_quotient(a: Any, b: Any) -> Any:
    """`a // b` if that leaves no remainder for any values, and otherwise None."""
    holder = a if isinstance(a, Expr) else b
    if isinstance(holder, Expr):
        return holder.scope.exact_quotient(a, b)
    return None if a % b else a // b


def surely(test: Callable[[], Any]) -> bool:
    """Whether a test holds for every call of a finished graph."""
    try:
        return bool(test())
    except Undecided:
        return False


def minimum(a: Any, b: Any) -> Any:
    """`min`, with no condition on which is smaller."""
    return _extreme(min, a, b)


def maximum(a: Any, b: Any) -> Any:
    """`max`, with no condition on which is larger."""
    return _extreme(max, a, b)


def _extreme(function: Any, a: Any, b: Any) -> Any:
    holder = a if isinstance(a, Expr) else b
    return holder.scope.calculate(function, a, b) if isinstance(holder, Expr) else function(a, b)

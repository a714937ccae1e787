"""Building expressions. Only integers are simplified, and only by rules that are exact."""

import itertools
import math
import operator
from collections.abc import Hashable
from typing import Any

from eagertrace.ops.variables import polynomials
from eagertrace.ops.variables.expressions import Applied, Expr, Polynomial, Terms, hint
from eagertrace.ops.variables.polynomials import UNBOUNDED, Bounds, terms_of

# Products of long sums grow quickly, and no size is one.
_MOST_TERMS = 64
_KEEP_INTEGERS = (int, operator.index, operator.pos, round, math.floor, math.ceil, math.trunc)


def is_integer(number: Any) -> bool:
    return type(number.hint if isinstance(number, Expr) else number) in (int, bool)


class Algebra:
    """Makes each expression once, and keeps what is known of the integers among them."""

    def __init__(self) -> None:
        self.numbers = itertools.count()
        self._made: dict[Hashable, Any] = {}
        self._known: dict[Expr, Bounds] = {}  # By the `primitive` part of a polynomial.
        self._bounds: dict[Expr, Bounds] = {}  # What has been worked out from those so far.
        self._simplified: dict[Hashable, Any] = {}  # And what has been simplified with them.

    def applied(self, function: Any, args: tuple[Any, ...], value: Any) -> Any:
        """`function(*args)`, which gave `value` in the recorded call."""
        if not any(isinstance(each, Expr) for each in args):
            return value
        key = function, *map(_key, args)
        if key not in self._made:
            self._made[key] = Applied(self, value, function, args)
        return self._made[key]

    def polynomial(self, terms: Terms) -> Any:
        if not any(terms):
            return terms.get((), 0)
        key = frozenset(terms.items())
        if key not in self._made:
            (first, coefficient), *others = terms.items()
            if not others and coefficient == len(first) == 1:
                return first[0]
            ordered = {each: terms[each] for each in sorted(terms, key=polynomials.order)}
            value = sum(factor * math.prod(hint(each)) for each, factor in terms.items())
            self._made[key] = Polynomial(self, value, ordered)
        return self._made[key]

    def simplified(self, function: Any, args: tuple[Any, ...]) -> Any:
        """`function(*args)`, for one of Python's operators or functions of numbers."""
        key = function, *map(_key, args)
        if key in self._simplified:  # Each layer of a model asks what the one before has.
            return self._simplified[key]
        value = function(*hint(args))
        if type(value) is int and all(map(is_integer, args)):
            found = self._on_integers(function, *args) if len(args) <= 2 else None
            if found is not None:
                self._simplified[key] = found
                return found
        return self.applied(function, args, value)

    def _on_integers(self, function: Any, a: Any, b: Any = None) -> Any:
        left = terms_of(a)
        if b is None and function in _KEEP_INTEGERS:
            return self.polynomial(left)
        if b is None:
            return (
                self.polynomial(polynomials.added({}, left, -1))
                if function is operator.neg
                else None
            )
        right = terms_of(b)
        if function is operator.add or function is operator.sub:
            sign = 1 if function is operator.add else -1
            return self.polynomial(polynomials.added(left, right, sign))
        if function is operator.mul and len(left) * len(right) <= _MOST_TERMS:
            return self.polynomial(polynomials.multiplied(left, right))
        if function is min or function is max:
            return self._extreme(function, a, b)
        if function in (operator.floordiv, operator.mod) and self.bounds(b)[0] > 0:
            quotient = self._quotient(a, b)
            if function is operator.floordiv:
                return quotient
            whole = polynomials.multiplied(terms_of(quotient), right)
            return self.polynomial(polynomials.added(left, whole, -1))
        return None

    def _extreme(self, function: Any, a: Any, b: Any) -> Any:
        low, high = self.bounds(self.simplified(operator.sub, (a, b)))
        if low >= 0 or high <= 0:
            return a if (low >= 0) == (function is max) else b
        result = self.applied(function, (a, b), function(hint(a), hint(b)))
        for operand in (a, b):
            gap = self.simplified(operator.sub, (result, operand))
            self.learn(gap, (0, math.inf) if function is max else (-math.inf, 0))
        return result

    def exact_quotient(self, a: Any, b: Any) -> Any:
        terms = polynomials.divided(terms_of(a), terms_of(b))
        return None if terms is None else self.polynomial(terms)

    def _quotient(self, a: Any, divisor: Any) -> Any:
        """Floor division by a positive number."""
        terms = terms_of(a)
        if (exact := self.exact_quotient(a, divisor)) is not None:
            return exact
        if (digits := self._without_remainder(terms, divisor)) is not None:
            return digits
        if isinstance(divisor, Expr):
            return self.applied(operator.floordiv, (a, divisor), hint(a) // divisor.hint)
        if all(c < 0 for monomial, c in terms.items() if monomial) and isinstance(a, Expr):
            # `-(-n // 4)` rounds up. As `(n + 3) // 4` its sign shows.
            rounded_up = self._quotient(self.simplified(operator.sub, (divisor - 1, a)), divisor)
            return self.simplified(operator.neg, (rounded_up,))
        whole = {m: c // divisor for m, c in terms.items() if not m or c % divisor == 0}
        whole = {monomial: coefficient for monomial, coefficient in whole.items() if coefficient}
        rest = polynomials.added(terms, whole, -divisor)
        common = math.gcd(divisor, *(c for monomial, c in rest.items() if monomial))
        rest = {monomial: c // common for monomial, c in rest.items() if c // common}
        top, divisor = self.polynomial(rest), divisor // common
        atom = self.applied(operator.floordiv, (top, divisor), hint(top) // divisor)
        remainder = polynomials.added(rest, terms_of(atom), -divisor)
        self.learn(self.polynomial(remainder), (0, divisor - 1))
        return self.polynomial(polynomials.added(whole, terms_of(atom)))

    def _without_remainder(self, terms: Terms, divisor: Any) -> Any:
        """The quotient, if the terms that do not divide are together less than the divisor."""
        whole: Terms = {}
        rest: Terms = {}
        for monomial, coefficient in terms.items():
            part = polynomials.divided({monomial: coefficient}, terms_of(divisor))
            whole = whole if part is None else polynomials.added(whole, part)
            rest |= {monomial: coefficient} if part is None else {}
        room = self.polynomial(polynomials.added(terms_of(divisor), rest, -1))
        is_small = self.bounds(self.polynomial(rest))[0] >= 0 and self.bounds(room)[0] > 0
        return self.polynomial(whole) if is_small else None

    def learn(self, number: Any, limits: Bounds) -> None:
        """Take it as a fact that an integer lies within these limits."""
        if not isinstance(number, Expr):
            return
        terms, scale, constant = polynomials.primitive(terms_of(number))
        part = self.polynomial(terms)
        low, high = limits if scale > 0 else limits[::-1]
        old = self._known.get(part, UNBOUNDED)
        new = (
            max(old[0], -_floor(constant - low, scale)),
            min(old[1], _floor(high - constant, scale)),
        )
        if new != old:
            self._known[part] = new
            self._bounds.clear()
            self._simplified.clear()

    def bounds(self, number: Any) -> Bounds:
        if not isinstance(number, Expr):
            return number, number
        if number not in self._bounds:
            self._bounds[number] = self._work_out(number)
        return self._bounds[number]

    def _work_out(self, number: Expr) -> Bounds:
        if type(number) is not Polynomial:
            return _both(self._known.get(number, UNBOUNDED), self._of_function(number))
        terms, scale, constant = polynomials.primitive(number.terms)
        known = self._known.get(self.polynomial(terms), UNBOUNDED)
        low, high = sorted(scale * end + constant for end in known)
        return _both((low, high), polynomials.bounds(number.terms, self.bounds))

    def _of_function(self, atom: Expr) -> Bounds:
        if type(atom) is not Applied or len(atom.args) != 2 or not all(map(is_integer, atom.args)):
            return UNBOUNDED
        a, b = map(self.bounds, atom.args)
        if atom.function is min or atom.function is max:
            return atom.function(a[0], b[0]), atom.function(a[1], b[1])
        if atom.function is operator.floordiv and b[0] == b[1] > 0:
            return _floor(a[0], b[0]), _floor(a[1], b[0])
        return (
            (0, a[1]) if atom.function is operator.floordiv and min(a[0], b[0]) >= 0 else UNBOUNDED
        )


def _key(item: Any) -> object:
    """Tells 1 from 1.0, and 0.0 from -0.0."""
    if type(item) is int or type(item) is str:
        return type(item), item
    return (float, repr(item)) if type(item) is float else id(item)


def _floor(top: float, divisor: float) -> float:
    return top / divisor if top in UNBOUNDED else top // divisor


def _both(a: Bounds, b: Bounds) -> Bounds:
    return max(a[0], b[0]), min(a[1], b[1])
